"""Where the samples of a run lie: those of its result, and the sheet of its evaluations.

They show the captions and the references, so they lie beside the result, which is to be shared.
"""

import logging
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from emu_gen.batch.sheet import Entry, render
from emu_gen.errors import InputError
from emu_gen.io.files import check_writable, refuse_overwriting, write_whole, writing
from emu_gen.media.metadata import save_picture
from emu_gen.options import ModelOptions
from emu_gen.pipeline import Pipeline
from emu_gen.pipeline.events import Result
from emu_gen.pipeline.sizing import size_up
from emu_gen.request import Request
from emu_gen.training.data import SAMPLES_MARK
from emu_gen.training.examples import Example
from emu_gen.training.history import History
from emu_gen.training.options import Hyperparameters

log = logging.getLogger("emu_gen")

_GAP, _LABEL = 6, 26  # pixels
_STEPS, _SHEET = "steps", "steps.html"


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
    refuse_overwriting([*paths, *_step_pictures(folder)], inputs)


def mark(output: Path) -> None:
    write_whole(folder_for(output) / SAMPLES_MARK, b"")


def requests_for(examples: Sequence[Example], h: Hyperparameters) -> list[Request]:
    different = list({(one.prompt, one.references): one for one in examples}.values())
    return [_request(different[seed % len(different)], h.area, seed) for seed in range(h.samples)]


def save(results: Sequence[Result], paths: Sequence[Path]) -> None:
    for result, path in zip(results, paths, strict=True):
        if result.images:  # a story may end without one
            save_picture(result.images[0], path, result.settings[0])


def _request(example: Example, area: int | None, seed: int) -> Request:
    images = tuple(one.read() for one in example.references)
    return Request(
        example.prompt, task=example.task, images=images, area=area, seed=seed, max_images=1
    )


def fits(model: ModelOptions, requests: Sequence[Request], margin: float = 0) -> bool:
    """`margin` is the share of the need that must be free besides."""
    verdict = size_up(model, requests, refuse=False).judge()
    return (1 + margin) * verdict.need.total <= verdict.available


def load_pipeline(model: ModelOptions, requests: Sequence[Request]) -> Pipeline:
    """Training can shard a model over GPUs, each of which holds it whole only in int4."""
    if model.quantize is None and not fits(model, requests):
        log.info("The model does not fit one device as it is, so it samples in int4.")
        model = replace(model, quantize="int4")
    return Pipeline.load(model, requests)


def sheet_path(output: Path) -> Path:
    return folder_for(output) / _SHEET


def _step_pictures(folder: Path) -> list[Path]:
    """`steps/40-1.png` is the first sample of step 40. They are all that the sheet is made of."""
    paths = (folder / _STEPS).glob("*.png") if (folder / SAMPLES_MARK).exists() else ()
    return [path for path in paths if re.fullmatch(r"[0-9]+-[0-9]+", path.stem)]


def drawn_steps(output: Path) -> set[int]:
    return {int(path.stem.partition("-")[0]) for path in _step_pictures(folder_for(output))}


def clear_sheet(output: Path) -> None:
    """So that a new run's sheet has no step of an earlier run."""
    with writing(folder := folder_for(output)):
        if pictures := _step_pictures(folder):
            for path in (*pictures, sheet_path(output)):
                path.unlink(missing_ok=True)


def add_to_sheet(
    output: Path,
    model: str,
    requests: Sequence[Request],
    results: Sequence[Result],
    history: History,
) -> None:
    """The sheet has a row for each step that was drawn, and a column for each request."""
    folder, numbers = folder_for(output) / _STEPS, range(1, len(requests) + 1)
    mark(output)
    save(results, [folder / f"{history.step}-{number}.png" for number in numbers])
    entries: list[Entry] = []
    for step in sorted(drawn_steps(output)):
        varied = {"step": f"{step:,}"}
        if (loss := history.held_out_loss_at(step)) is not None:
            varied["step"] += f"\nheld out {loss:.4f}"
        for number, request in zip(numbers, requests, strict=True):
            name = f"{step}-{number}.png"
            entries.append(
                {
                    "row": 0,
                    "id": "",
                    "sample": 0,
                    "task": "t2i",  # any other would be shown as the task of all the columns
                    "varied": varied | {"prompt": _shortened(request.prompt)},
                    "seed": request.seed,
                    "path": name,
                    "size": None,
                    "status": "done" if (folder / name).is_file() else "missing",
                }
            )
    if entries:
        counts = Counter(entry["status"] for entry in entries)
        page = "".join(render(output.resolve().name, {"model": model}, counts, _STEPS, entries))
        write_whole(sheet_path(output), page.encode(errors="replace"))


def _shortened(prompt: str, limit: int = 80) -> str:
    return prompt if len(prompt) <= limit else f"{prompt[:limit]}…"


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
