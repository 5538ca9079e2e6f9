"""A few pictures made with the result, from the prompts of the examples.

They show the captions and the references, so they lie beside the result, which is to be shared.
"""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from emu_gen.errors import InputError
from emu_gen.io.files import check_writable, refuse_overwriting, write_whole
from emu_gen.media.metadata import save_picture
from emu_gen.options import ModelOptions
from emu_gen.pipeline import Pipeline
from emu_gen.pipeline.sizing import size_up
from emu_gen.request import Request
from emu_gen.training.data import SAMPLES_MARK
from emu_gen.training.examples import Example
from emu_gen.training.options import Hyperparameters

log = logging.getLogger("emu_gen")

_GAP, _LABEL = 6, 26  # pixels


def folder_for(output: Path) -> Path:
    named = output.resolve() if output.name in ("", "..") else output
    return named.parent / f"{named.name}-samples"


def paths_for(output: Path, count: int) -> list[Path]:
    return [folder_for(output) / f"{index + 1}.png" for index in range(count)]


def check_paths(paths: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Samples replace those of an earlier run, and never a file of the user's."""
    if not paths:
        return
    check_writable((folder := paths[0].parent) / SAMPLES_MARK)
    if not os.path.lexists(folder / SAMPLES_MARK) and any(folder.glob("*")):
        raise InputError(
            f"the samples would go to {folder}, which holds other files. Give -o another name, or "
            "give --samples 0."
        )
    refuse_overwriting(paths, inputs)


def make_samples(
    base: ModelOptions, examples: Sequence[Example], h: Hyperparameters, output: Path
) -> None:
    different = list({(one.prompt, one.references): one for one in examples}.values())
    chosen = [different[index % len(different)] for index in range(h.samples)]
    folder = str(output.absolute())
    own = {"model": folder, "revision": None} if h.rank is None else {"lora": [folder]}
    requests = [_request(example, h.area, seed) for seed, example in enumerate(chosen)]
    with load_pipeline(replace(base, **own), requests) as pipeline:
        results = pipeline.generate_all(requests)
    write_whole(folder_for(output) / SAMPLES_MARK, b"")
    for result, path in zip(results, paths_for(output, h.samples), strict=True):
        if result.images:  # a story may end without one
            save_picture(result.images[0], path, result.settings[0])


def _request(example: Example, area: int | None, seed: int) -> Request:
    images = tuple(one.read() for one in example.references)
    return Request(
        example.prompt, task=example.task, images=images, area=area, seed=seed, max_images=1
    )


def load_pipeline(model: ModelOptions, requests: Sequence[Request]) -> Pipeline:
    """Training can shard a model over GPUs, each of which holds it whole only in int4."""
    if model.quantize is None and not size_up(model, requests, refuse=False).judge().fits:
        log.info("The model does not fit one device as it is, so it samples in int4.")
        model = replace(model, quantize="int4")
    return Pipeline.load(model, requests)


def sheet(rows: Mapping[str, Sequence[Image.Image]], side: int = 384) -> Image.Image:
    """Each row's label, and below it its pictures, shrunk to at most `side` pixels."""
    side = min(side, max(max(one.size) for row in rows.values() for one in row))
    width, height = side + _GAP, side + _LABEL + _GAP
    size = max(_GAP + width * max(map(len, rows.values())), 280), height * len(rows)
    page = Image.new("RGB", size, "#e4e4e4")
    for index, (label, row) in enumerate(rows.items()):
        ImageDraw.Draw(page).text((_GAP, index * height + 5), label, "black", font_size=15)
        for column, picture in enumerate(row):
            corner = _GAP + column * width, index * height + _LABEL
            page.paste(ImageOps.contain(picture, (side, side)), corner)
    return page
