"""The plan of `emu-gen distill`: to match raster order with a lag, on the model's own pictures."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from random import Random

from emu_gen.batch.rows import RowOptions
from emu_gen.calibration.prompts import read_prompts
from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.demo.score import practice_edits
from emu_gen.errors import OptionError
from emu_gen.media.metadata import save_picture
from emu_gen.options import ModelOptions
from emu_gen.pipeline.events import Result
from emu_gen.request import Request
from emu_gen.training import samples, starting
from emu_gen.training.options import DistillOptions, Hyperparameters, resolve
from emu_gen.training.own_pictures import OwnPicture, sample_pictures
from emu_gen.training.processes import Processes
from emu_gen.training.run import Draw, RunPlan, inspect_base, place_base

SHEET_FILE = "lag.png"


def plan_distilling(
    prompts: Path | None,
    rows: RowOptions,
    folder: Path,
    model: ModelOptions,
    options: DistillOptions,
    processes: Processes,
) -> RunPlan:
    placement = processes.together(lambda: place_base(model, options, processes))
    checkpoint = processes.together(lambda: inspect_base(model, ["t2i"]))
    options = processes.together(lambda: starting.adopt(options, checkpoint))
    requests = processes.together(lambda: _requests(prompts, rows, checkpoint))
    own, count = checkpoint.settings.training, len(requests) if prompts else 0
    h = processes.together(lambda: resolve(options, own, count, processes.size))
    pictures = processes.together(lambda: _choose(checkpoint, requests, h))
    digests = [one.digest for one in pictures]
    split = processes.together(lambda: starting.split(digests, checkpoint, options, h))
    paths = [samples.folder_for(folder) / SHEET_FILE] if h.samples else []
    inputs = [one for r in requests for one in (*r.images, r.mask) if isinstance(one, Path)]
    processes.on_first(lambda: samples.check_paths(paths, inputs))
    base = replace(model, model=model.model or checkpoint.name)
    return RunPlan(
        model=base,
        checkpoint=checkpoint,
        placement=placement,
        hyperparameters=h,
        names=[one.request.prompt for one in pictures],
        tasks=[one.request.task for one in pictures],
        split=split,
        longest=max(one.tokens for one in pictures),
        identity={"data": hashlib.sha256("".join(digests).encode()).hexdigest()},
        encode=partial(sample_pictures, replace(base, lora=None), pictures, processes),
        own_settings={"defaults": {"lag": h.lag}},
        sample_paths=paths,
        sample_requests=lambda order: [
            replace(pictures[at].request, lag=h.lag, window=None) for at in order[: h.samples]
        ],
        save_samples=lambda *drawn: _compare(paths[0], *drawn),
    )


def _requests(prompts: Path | None, rows: RowOptions, checkpoint: Checkpoint) -> list[Request]:
    requests = read_prompts(prompts, rows, checkpoint)
    if prompts is None and checkpoint.settings.words:  # The demo can be given scenes to edit.
        edits = practice_edits(len(requests) // 3)
        requests += [replace(one, **rows.defaults) for one in edits]
        Random(0).shuffle(requests)
    return requests


def _choose(
    checkpoint: Checkpoint, requests: Sequence[Request], h: Hyperparameters
) -> list[OwnPicture]:
    """Goes round the requests, with a new seed for every picture."""
    assert h.pictures is not None and h.lag is not None
    prompts = [OwnPicture.of(request, checkpoint) for request in requests[: h.pictures]]
    if h.lag >= (columns := max(one.grid.columns for one in prompts)):
        raise OptionError(
            "lag",
            f"the pictures are {columns} codes wide, so a lag of {h.lag} is raster order, and "
            "there is nothing to learn. Give a smaller one.",
        )
    chosen = islice(cycle(prompts), h.pictures)
    return [one.variant(index, h.seed) for index, one in enumerate(chosen)]


def _compare(path: Path, lagged: Sequence[Request], adapted: Sequence[Result], draw: Draw) -> None:
    """A column for each seed: in raster order, with the lag, and with the adapter too."""
    results = {
        "Raster order": draw([replace(request, lag="off") for request in lagged]),
        f"Lag {lagged[0].lag}": draw(lagged),
        f"Lag {lagged[0].lag} with the adapter": adapted,
    }
    rows = {label: [one.images[0] for one in row] for label, row in results.items()}
    save_picture(samples.sheet(rows), path)
