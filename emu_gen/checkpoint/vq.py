"""The VQ network's files: the config at once, and the weights only when they are needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import vq_decoder
from emu_gen.checkpoint.source import ModelSource
from emu_gen.errors import CheckpointError
from vq_decoder import VQConfig, VQError
from vq_decoder.config import CONFIG_FILES, WEIGHT_FILES


@contextmanager
def as_our_errors() -> Iterator[None]:
    try:
        yield
    except VQError as error:
        raise CheckpointError(str(error)) from error


def read_config(source: ModelSource) -> VQConfig:
    names = [name for name in CONFIG_FILES if name in source.files]
    if not names:
        raise CheckpointError(
            f"{source.where()} has no {' or '.join(CONFIG_FILES)}, so it is no VQ network, or "
            f"an unfinished one. {source.remedy()}"
        )
    with as_our_errors():
        try:
            return vq_decoder.read_config(source.fetch(names[:1]))
        except VQError:
            if not source.absent(names):
                raise
            return vq_decoder.read_config(source.fetch(names))


def weight_files(source: ModelSource) -> list[str]:
    """The weights to use. A copy that is already downloaded wins over safetensors."""
    names = [name for name in WEIGHT_FILES if name in source.files]
    if not names:
        raise CheckpointError(
            f"{source.where()} has no {' or '.join(WEIGHT_FILES)}. {source.remedy()}"
        )
    return sorted(names, key=lambda name: bool(source.absent([name])))[:1]


def find_problems(source: ModelSource, config: VQConfig) -> list[str]:
    from emu_gen.checkpoint import headers, layout
    from vq_decoder import checkpoint

    files = weight_files(source)
    if not source.absent(files):
        return checkpoint.find_problems(source.fetch(files))
    if files != [headers.SINGLE]:
        return []  # A pickle has no header. It is checked once it is here.
    wanted: layout.Wanted = {n: (s, None) for n, s in checkpoint.tensor_shapes(config).items()}
    found = headers.read_header(source, headers.SINGLE)
    # The codec judges extra tensors itself, when it loads them.
    found = {name: entry for name, entry in found.items() if name in wanted}
    return [f"{source.where(files[0])}: {one}" for one in layout.compare(found, wanted, ())]


def fetch(source: ModelSource) -> Path:
    """A folder that `Codec.load` reads."""
    read_config(source)
    return source.fetch(weight_files(source))
