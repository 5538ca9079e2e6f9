"""Every row against the checkpoint, before any weight is read."""

from collections.abc import Iterable

from emu_gen.batch.entries import Faults
from emu_gen.batch.layouts import Layout
from emu_gen.batch.rows import Row
from emu_gen.batch.survey import Survey
from emu_gen.errors import InputError
from emu_gen.options import ModelOptions
from emu_gen.pipeline.plan import make_plan
from emu_gen.pipeline.sizing import Sizing, size_for, size_up
from emu_gen.request import Request

# The smallest request there is: it brings the checkpoint's checks and no fault of its own.
_PROBE = Request("a", size=(1, 1))


def inspect_model(options: ModelOptions) -> Sizing:
    return size_up(options, [_PROBE])


def survey_rows(model: Sizing, rows: Iterable[Row], layout: Layout, faults: Faults) -> Survey:
    survey, checkpoint = Survey(faults), model.checkpoint
    for row in rows:
        try:
            demand = size_for(checkpoint, model.placement, [row.request], 1).demand
        except InputError as error:
            faults.add(row.place, error)
            continue
        for measure, value in demand._asdict().items():
            if isinstance(amount := getattr(value, "codes", value), int):
                survey.note(measure, amount, row.request)
        if layout.name == "dpg":
            grid = make_plan(row.request, checkpoint).rules.grid
            if grid is None or grid.rows != grid.columns:
                faults.add(row.place, "DPG-Bench scores square pictures. Give a square size.")
            else:
                survey.sides.setdefault(grid.rows * checkpoint.vq_config.stride, row)
    return survey
