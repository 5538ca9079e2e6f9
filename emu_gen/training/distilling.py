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
from emu_gen.io.files import write_whole
from emu_gen.media.metadata import save_picture
from emu_gen.options import Lora, ModelOptions
from emu_gen.request import Request
from emu_gen.training import samples
from emu_gen.training.data import SAMPLES_MARK
from emu_gen.training.options import DistillOptions, Hyperparameters, resolve
from emu_gen.training.own_pictures import OwnPicture, sample_pictures
from emu_gen.training.processes import Processes
from emu_gen.training.run import RunPlan, inspect_base, place_base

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
    requests = processes.together(lambda: _requests(prompts, rows, checkpoint))
    own, count = checkpoint.settings.training, len(requests) if prompts else 0
    h = processes.together(lambda: resolve(options, own, count, processes.size))
    pictures = processes.together(lambda: _choose(checkpoint, requests, h))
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
        longest=max(one.tokens for one in pictures),
        identity={"data": hashlib.sha256("".join(p.digest for p in pictures).encode()).hexdigest()},
        encode=partial(sample_pictures, base, pictures, processes),
        own_settings={"defaults": {"lag": h.lag}},
        sample_paths=paths,
        make_samples=lambda order: _make_sheet(
            base, [pictures[index] for index in order[: h.samples]], h, folder
        ),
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


def _make_sheet(
    base: ModelOptions, pictures: Sequence[OwnPicture], h: Hyperparameters, folder: Path
) -> None:
    """A column for each seed: in raster order, with the lag, and with the adapter too."""
    raster, adapter = [one.request for one in pictures], (Lora(str(folder.absolute())),)
    lagged = [replace(request, lag=h.lag, window=None) for request in raster]
    with samples.load_pipeline(base, raster) as pipeline:
        results = {
            "Raster order": pipeline.generate_all(raster),
            f"Lag {h.lag}": pipeline.generate_all(lagged),
        }
    with samples.load_pipeline(replace(base, lora=adapter), lagged) as pipeline:
        results[f"Lag {h.lag} with the adapter"] = pipeline.generate_all(lagged)
    rows = {label: [one.images[0] for one in row] for label, row in results.items()}
    write_whole(samples.folder_for(folder) / SAMPLES_MARK, b"")
    save_picture(samples.sheet(rows), samples.folder_for(folder) / SHEET_FILE)
