"""What `parse`, `encode` and `decode` share. None of them loads the language model."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from emu_gen.errors import OutOfMemoryError
from emu_gen.io import files, values
from emu_gen.options import ModelOptions
from emu_gen.sizes import PRESET_STRIDE, Grid, check_sides, grid_for_reference

if TYPE_CHECKING:
    from PIL.Image import Image

    from emu_gen.pipeline.codec import ImageCodec

OUTPUTS = Path("outputs")
SOURCES = ("model", "revision", "vq", "tokenizer")
STREAM_HELP = "a JSON list of ids, separated ids, .npy or the spelled-out form; - is standard input"
AREA_HELP = "pixels that the picture is scaled to (default: as for an edit, 1024x1024)"


def input_path(name: str) -> Path:
    return files.STANDARD_INPUT if name == "-" else values.path(name)


def output_path(value: object) -> Path:
    """Reads an option that names a file or a folder to write."""
    if value == "-":
        raise ValueError("standard output carries the paths and the report. Name a file.")
    return values.named_path(value)


def input_files(given: Mapping[str, Any], config: str | None) -> list[Path]:
    """The files that a command's options name for reading. Bytes came from standard input."""
    named = [config]
    for name in ("image", "mask", "from", "file", "tokenizer"):
        named += given[name] if isinstance(given.get(name), list) else [given.get(name)]
    return [input_path("-" if isinstance(one, bytes) else str(one)) for one in named if one]


def names_a_folder(name: object) -> bool:
    return str(name).endswith(("/", os.sep)) or values.path(str(name)).is_dir()


class ReferenceScale(NamedTuple):
    area: int  # the pixels that an edit gives each reference
    stride: int  # pixels a side of one code


def reference_grid(picture: "Image", area: int | None, scale: ReferenceScale) -> Grid:
    """The grid that an edit would give this picture. Not from the pipeline, which loads torch."""
    from emu_gen.media.metadata import stored_codes
    from emu_gen.media.pictures import ignore

    if area is None and (own := stored_codes(picture, None, ignore)):
        return own.grid
    grid = grid_for_reference(*picture.size, area or scale.area, scale.stride)
    return check_sides("area", grid, scale.stride)


def reference_scale(options: ModelOptions) -> ReferenceScale:
    """From the configs alone."""
    from emu_gen.checkpoint import locate, vq
    from emu_gen.checkpoint.settings import read_settings
    from emu_gen.families.emu35 import SINGLE

    model = None if options.model is None else locate.open_source(options.model, "model", options)
    defaults, stride = SINGLE, PRESET_STRIDE
    if model is not None:
        defaults = defaults | read_settings(model).defaults_for("x2i")
    if options.vq is not None or (model is not None and model.inner("vq")):
        stride = vq.read_config(locate.vq_source(options, model)).stride
    return ReferenceScale(int(defaults["area"]), stride)


@contextlib.contextmanager
def loaded_codec(options: ModelOptions) -> Iterator["ImageCodec"]:
    """The VQ network alone."""
    import torch

    from emu_gen.checkpoint import locate, vq
    from emu_gen.model.placement import place
    from emu_gen.pipeline.codec import ImageCodec
    from vq_decoder.codec import Codec

    placement = place(options)
    try:
        with vq.as_our_errors():
            folder = locate.find_vq(options)
            codec = Codec.load(folder, placement.device, placement.compile, placement.max_autotune)
            yield ImageCodec(codec, placement)
    except (torch.OutOfMemoryError, MemoryError) as error:
        remedy = "Use --device cpu." if placement.kind.own_memory else "Close other programs."
        raise OutOfMemoryError(f"the VQ network ran out of memory. {remedy}") from error
