"""A few pictures made with the result, from the prompts of the examples."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from emu_gen.errors import EmuError
from emu_gen.media.metadata import save_picture
from emu_gen.messages import Message
from emu_gen.options import ModelOptions
from emu_gen.pipeline import Pipeline
from emu_gen.request import Request
from emu_gen.training.examples import Example
from emu_gen.training.options import Hyperparameters

log = logging.getLogger("emu_gen")


def make_samples(
    base: ModelOptions, examples: Sequence[Example], h: Hyperparameters, output: Path
) -> list[Path]:
    """The result is saved by now, so a failure here is only a note."""
    if not h.samples:
        return []
    different = list({(one.prompt, one.references): one for one in examples}.values())
    chosen = [different[index % len(different)] for index in range(h.samples)]
    folder = str(output.absolute())
    own = {"model": folder, "revision": None} if h.rank is None else {"lora": [folder]}
    paths = [output / "samples" / f"{index + 1}.png" for index in range(h.samples)]
    log.info("The result is saved. Making %d sample pictures with it.", h.samples)
    try:
        requests = [_request(example, h.area, seed) for seed, example in enumerate(chosen)]
        with Pipeline.load(replace(base, **own), requests) as pipeline:
            results = pipeline.generate_all(requests)
        for result, path in zip(results, paths, strict=True):
            if result.images:  # a story may end without one
                save_picture(result.images[0], path, result.settings[0])
    except EmuError as error:
        log.warning(Message("No sample pictures were made: ", error.message))
    return [path for path in paths if path.is_file()]


def _request(example: Example, area: int | None, seed: int) -> Request:
    images = tuple(one.read() for one in example.references)
    return Request(
        example.prompt, task=example.task, images=images, area=area, seed=seed, max_images=1
    )
