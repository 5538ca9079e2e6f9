"""The pictures that a model samples, in raster order, to be distilled on.

Each is cached as it is finished, so a stopped run goes on, and a run for another lag samples none.
"""

import hashlib
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from emu_gen.batch.rows import read_content
from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.errors import InputError
from emu_gen.io.progress import ProgressBar
from emu_gen.options import ModelOptions
from emu_gen.pipeline.plan import make_plan
from emu_gen.pipeline.references import read_reference
from emu_gen.pipeline.undecoded import Undecoded, sample_tokens
from emu_gen.request import SEEDS, Request
from emu_gen.sizes import Grid, grid_for_ratio
from emu_gen.stream.vocabulary import Vocabulary
from emu_gen.training.batches import EncodedExample, TokenSequence
from emu_gen.training.dataset import cache_folder, write_to_cache
from emu_gen.training.processes import Processes
from emu_gen.training.samples import load_pipeline

_BATCH_SIZE = 16


class OwnPicture(NamedTuple):
    request: Request
    digest: str  # of all in the request that decides the picture
    inputs: str  # the digest of its references and its mask
    grid: Grid  # a square, where the model chooses the shape
    tokens: int  # with the prompt, and without any text that the model writes first

    @classmethod
    def of(cls, request: Request, checkpoint: Checkpoint) -> "OwnPicture":
        request = replace(request, lag="off")
        plan = make_plan(request, checkpoint)
        options = plan.request.options() | {"seed": request.seed}
        area = plan.request.options()["area"]
        grid = plan.rules.grid or grid_for_ratio(1, area, checkpoint.vq_config.stride)
        tokens = max(plan.lengths.prompts) + grid.tokens
        inputs = _digest_inputs(request)
        return cls(request, _digest(options, inputs), inputs, grid, tokens)

    def checked_request(self) -> Request:
        """Sampling takes hours, and a picture must not be cached under another file's digest."""
        if _digest_inputs(self.request) != self.inputs:
            files = ", ".join(str(one) for one in (*self.request.images, self.request.mask) if one)
            raise InputError(f"a picture has changed since this run began ({files}). Run it again.")
        return self.request

    def variant(self, index: int, seed: int) -> "OwnPicture":
        """Picture `index` of a run. `seed` is for a request that names none."""
        seed = ((seed if self.request.seed is None else self.request.seed) + index) % SEEDS
        request = replace(self.request, seed=seed)
        return self._replace(request=request, digest=_digest(self.digest, seed))


def sample_pictures(
    model: ModelOptions,
    pictures: Sequence[OwnPicture],
    processes: Processes,
    base_digests: Mapping[str, str],
) -> list[EncodedExample]:
    """The processes share the work, each with the whole model on its own device."""
    cache = cache_folder() / f"sampled-{_digest(base_digests, model.dtype, model.quantize)[:16]}"

    def sample_share(own: Sequence[OwnPicture]) -> list[EncodedExample]:
        paths = [cache / f"{one.digest}.npz" for one in own]
        found = {index: one for index, path in enumerate(paths) if (one := _read(path))}
        missing = [index for index in range(len(own)) if index not in found]
        shown = {"initial": len(found), "unit": "picture", "disable": not processes.is_first}
        with ProgressBar(desc="Sampling", total=len(own), leave=False, **shown) as bar:
            for key, example in _sample(model, [own[index] for index in missing]):
                found[missing[key]] = example
                _write(paths[missing[key]], example)
                bar.update()
        return [found[index] for index in range(len(own))]

    return processes.share(pictures, sample_share)


def _sample(
    model: ModelOptions, pictures: Sequence[OwnPicture]
) -> Iterator[tuple[int, EncodedExample]]:
    """Each picture's index and its tokens, as they are finished."""
    if not pictures:
        return
    first = [one.request for one in pictures[:_BATCH_SIZE]]
    with load_pipeline(replace(model, batch_size=_BATCH_SIZE), first) as pipeline:
        for index, picture in sample_tokens(pipeline, (one.checked_request() for one in pictures)):
            yield index, as_example(picture, pipeline.checkpoint.vocabulary)


def as_example(picture: Undecoded, vocabulary: Vocabulary) -> EncodedExample:
    """What each guidance branch was fed, up to the picture's last code."""
    prompt, tokens, grid = picture
    answer = tokens[: tokens.index(vocabulary.image_end)]
    image = answer[answer.index(vocabulary.image_start) :]
    branches = [*prompt.conditional, *answer], [*prompt.unconditional, *image]
    return _example(grid, *(np.array(ids, np.int32) for ids in branches))


def _example(grid: Grid, conditional: np.ndarray, unconditional: np.ndarray) -> EncodedExample:
    answer = grid.codes + grid.rows - 1  # with the row ends
    return EncodedExample(
        TokenSequence(conditional, len(conditional) - answer, grid),
        TokenSequence(unconditional, len(unconditional) - answer, grid),
    )


def _read(path: Path) -> EncodedExample | None:
    try:
        with np.load(io.BytesIO(path.read_bytes())) as stored:
            grid = Grid(*stored["grid"].tolist())
            return _example(grid, stored["conditional"], stored["unconditional"])
    except (OSError, ValueError, EOFError, BadZipFile):
        return None


def _write(path: Path, example: EncodedExample) -> None:
    conditional, unconditional = example.conditional.ids, example.unconditional.ids
    grid, stored = np.array(example.conditional.grid), io.BytesIO()
    np.savez(stored, grid=grid, conditional=conditional, unconditional=unconditional)
    write_to_cache(path, stored.getvalue())


def _digest_inputs(request: Request) -> str:
    references = [read_reference(one, index) for index, one in enumerate(request.images)]
    mask = request.mask and read_content(Path(str(request.mask))).hash
    return _digest([one.origin.digest for one in references], mask)


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
