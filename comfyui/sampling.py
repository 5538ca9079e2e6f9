"""Runs requests with ComfyUI's progress bar, previews and interrupts."""

import time
from collections.abc import Hashable, Sequence
from typing import cast

from comfy import model_management
from comfy.cli_args import args
from comfy.utils import ProgressBar
from PIL import Image

from emu_gen import Pipeline, Request
from emu_gen.client import RemotePipeline
from emu_gen.media.colours import to_srgb
from emu_gen.pipeline import Done, Failed, Progress, Result
from emu_gen.pipeline.previews import PreviewBudget, at_full_size, is_worth_showing
from emu_gen.pipeline.stepping import run_passes

from .models import Model


def sample(model: Model, requests: Sequence[Request]) -> list[Result]:
    """The results, in the order of the requests."""
    results: dict[Hashable, Result] = {}
    with model.opened(requests) as pipeline:
        display = _Display(pipeline, max(len(requests), requests[0].max_images or 1))
        try:
            # Not `stream`: reading a long prompt gives no events, and must be interruptible too.
            for events in run_passes(pipeline, requests):
                model_management.throw_exception_if_processing_interrupted()
                for event in events:
                    if isinstance(event, Failed):
                        raise event.error
                    if isinstance(event, Done):
                        results[event.key] = event.result
                    if isinstance(event, Progress):
                        # Previews of a batch's pictures in turn would flicker.
                        is_first = all(index in results for index in range(cast(int, event.key)))
                        display.update(event, with_preview=is_first)
        finally:
            for index in range(len(requests)):
                pipeline.cancel(index)
    if pictures := results[0].images:
        display.finish(pictures[-1])
    return [results[index] for index in range(len(requests))]


class _Display:
    """One progress bar for all the pictures of a node. It counts rows of codes, or diagonals."""

    def __init__(self, pipeline: Pipeline | RemotePipeline, pictures: int) -> None:
        self._pipeline, self._pictures = pipeline, pictures
        self._bar = ProgressBar(1)
        self._steps: dict[Hashable, int] = {}
        self._budget, self._earned_until = PreviewBudget(), time.monotonic()

    def update(self, at: Progress, with_preview: bool) -> None:
        self._steps[at.key] = at.index * at.total + at.done
        preview = self._preview(at) if with_preview else None
        self._show(sum(self._steps.values()), self._pictures * at.total, preview)

    def finish(self, picture: Image.Image) -> None:
        """ComfyUI leaves the last preview on the node, so that one is a finished picture."""
        self._show(self._bar.total, self._bar.total, to_srgb(picture))

    def _show(self, done: int, total: int, picture: Image.Image | None) -> None:
        preview = None if picture is None else ("JPEG", picture, args.preview_size)
        self._bar.update_absolute(done, total, preview)

    def _preview(self, at: Progress) -> Image.Image | None:
        began, picture = time.monotonic(), None
        self._budget.earn(began - self._earned_until)
        if is_worth_showing(at) and self._budget.affords(at):
            picture = self._pipeline.preview(at.key)
        self._earned_until = time.monotonic()
        self._budget.spend(self._earned_until - began)
        return None if picture is None else at_full_size(picture, at)
