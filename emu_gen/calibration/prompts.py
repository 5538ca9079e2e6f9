"""What a model is asked to draw when it is to learn from its own pictures."""

from pathlib import Path
from random import Random

from emu_gen.batch.row_parser import read_rows
from emu_gen.batch.rows import RowOptions
from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.demo.prompts import PAIRS, SINGLES, is_held_out
from emu_gen.errors import InputError
from emu_gen.pipeline.plan import make_plan
from emu_gen.request import Request
from emu_gen.tables.rows import RowErrors
from emu_gen.tasks import SINGLE_IMAGE

VARIED_PROMPTS = Path(__file__).with_name("prompts.txt")


def read_prompts(source: Path | None, options: RowOptions, checkpoint: Checkpoint) -> list[Request]:
    """The rows of a prompt file as `batch` reads them, or with no file the model's default prompts.

    They come in a fixed random order, so that the first few are as varied as the whole. A row with
    `n` comes that many times. Each asks for one picture, and has a seed only if its row names one.
    """
    if source is None:
        rows = ({**options.defaults, "prompt": text} for text in default_prompts(checkpoint))
        requests = [Request.from_options(row) for row in rows]
    else:
        requests = _read_file(source, options, checkpoint)
    Random(0).shuffle(requests)
    return requests


def default_prompts(checkpoint: Checkpoint) -> list[str]:
    if checkpoint.settings.words:  # The demos, and models trained from them, know only shapes.
        return [str(drawing) for drawing in (*SINGLES, *PAIRS) if not is_held_out(drawing)]
    return VARIED_PROMPTS.read_text(encoding="utf-8").splitlines()


def _read_file(source: Path, options: RowOptions, checkpoint: Checkpoint) -> list[Request]:
    errors = RowErrors(source)
    rows = read_rows(source, options, errors)
    for row in rows:
        try:
            if (task := row.request.task) not in SINGLE_IMAGE:
                raise InputError(f"each row must ask for one picture or one edit, not for {task}")
            make_plan(row.request, checkpoint)
        except InputError as error:
            errors.add(row.location, error, row.columns)
    if errors:
        raise errors.combined()
    return [
        row.request if row.request.seed is None else row.sample(number, batch_seed=0)
        for row in rows
        for number in range(row.count)
    ]
