"""The file in a trained adapter or model that says which run and which step it comes from."""

from typing import Any, NamedTuple

from emu_gen.checkpoint.source import ModelSource, check_version
from emu_gen.errors import CheckpointError

ORIGIN_FILE = "emu_gen_training.json"
FORMAT_VERSION = 1


class Origin(NamedTuple):
    run: str  # a random id
    step: int
    steps: int  # of the whole run
    held_out_loss: float | None  # None if this step was not evaluated
    examples: str  # the digest of all their keys
    held_out: list[str]  # the examples' keys, which are digests

    def as_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **self._asdict()}


def read_origin(source: ModelSource) -> Origin | None:
    if ORIGIN_FILE not in source.files:
        return None
    stored, where = source.read_json(ORIGIN_FILE), source.where(ORIGIN_FILE)
    check_version(where, stored.get("format_version"), FORMAT_VERSION)
    kinds: list[Any] = [str, int, int, float | None, str, list]
    values: list[Any] = [stored.get(name) for name in Origin._fields]
    if not all(map(isinstance, values, kinds)):
        raise CheckpointError(f"{where} is damaged. Restore it, or delete it.")
    return Origin(*values)
