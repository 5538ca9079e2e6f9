"""A few pictures made with the result, from the prompts of the examples.

They show the captions and the references, so they lie beside the result, which is to be shared.
"""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from emu_gen.errors import EmuError, InputError
from emu_gen.io.files import check_writable, refuse_overwriting, write_whole
from emu_gen.media.metadata import save_picture
from emu_gen.messages import Message
from emu_gen.options import ModelOptions
from emu_gen.pipeline import Pipeline
from emu_gen.request import Request
from emu_gen.training.data import SAMPLES_MARK
from emu_gen.training.examples import Example
from emu_gen.training.options import Hyperparameters

log = logging.getLogger("emu_gen")


def folder_for(output: Path) -> Path:
    named = output.resolve() if output.name in ("", "..") else output
    return named.parent / f"{named.name}-samples"


def paths_for(output: Path, count: int) -> list[Path]:
    return [folder_for(output) / f"{index + 1}.png" for index in range(count)]


def check_folder(output: Path, count: int, examples: Sequence[Example]) -> None:
    """Samples replace those of an earlier run, and never a file of the user's."""
    check_writable((folder := folder_for(output)) / SAMPLES_MARK)
    if not os.path.lexists(folder / SAMPLES_MARK) and any(folder.glob("*")):
        raise InputError(
            f"the samples would go to {folder}, which holds other files. Give -o another name, or "
            "give --samples 0."
        )
    refuse_overwriting(paths_for(output, count), (p.path for one in examples for p in one.pictures))


def make_samples(
    base: ModelOptions, examples: Sequence[Example], h: Hyperparameters, output: Path
) -> None:
    """The result is saved by now, so a failure here is only a note."""
    if not h.samples:
        return
    different = list({(one.prompt, one.references): one for one in examples}.values())
    chosen = [different[index % len(different)] for index in range(h.samples)]
    folder = str(output.absolute())
    own = {"model": folder, "revision": None} if h.rank is None else {"lora": [folder]}
    paths = paths_for(output, h.samples)
    log.info("The result is saved. Making samples in %s.", folder_for(output))
    try:
        requests = [_request(example, h.area, seed) for seed, example in enumerate(chosen)]
        with Pipeline.load(replace(base, **own), requests) as pipeline:
            results = pipeline.generate_all(requests)
        write_whole(folder_for(output) / SAMPLES_MARK, b"")
        for result, path in zip(results, paths, strict=True):
            if result.images:  # a story may end without one
                save_picture(result.images[0], path, result.settings[0])
    except EmuError as error:
        log.warning(Message("No sample pictures were made: ", error.message))


def _request(example: Example, area: int | None, seed: int) -> Request:
    images = tuple(one.read() for one in example.references)
    return Request(
        example.prompt, task=example.task, images=images, area=area, seed=seed, max_images=1
    )
