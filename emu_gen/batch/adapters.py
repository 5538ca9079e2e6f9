"""`--vary lora=…`: the adapters that a batch switches between. Loads no torch."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from emu_gen.batch.identity import describe_adapter
from emu_gen.checkpoint.adapter_config import adapter_folder
from emu_gen.errors import InputError
from emu_gen.messages import Option
from emu_gen.options import Lora, read_lora

if TYPE_CHECKING:
    from emu_gen.checkpoint.adapter_set import AdapterSet
    from emu_gen.pipeline.sizing import UnloadedModel

BASE = "none"  # the value that stands for the model with no such adapter


class VariedAdapter(NamedTuple):
    lora: Lora
    name: str
    digest: str | None  # of its tensors when the run began, if they are on this machine

    @property
    def identity(self) -> tuple[str, float]:
        """Its part in a row's digest."""
        return self.digest or self.name, self.lora.scale


AdapterSets: TypeAlias = dict[VariedAdapter | None, "AdapterSet"]


def read_varied(texts: list[str], folder: Path) -> list[tuple[str, VariedAdapter | None]]:
    """Each value's label, such as `ink:0.5`, and its adapter. Paths may start from `folder`."""
    loras = {text: read_lora(text).located(folder) for text in texts if text != BASE}
    paths = {
        text: Path(os.path.normpath(adapter_folder(one.source))) for text, one in loras.items()
    }
    found: dict[str, tuple[str, VariedAdapter | None]] = {BASE: (BASE, None)}
    for text, lora in loras.items():
        label = f"{_short_name(paths[text], set(paths.values()))}:{lora.scale:g}"
        described = describe_adapter(lora)
        found[text] = label, VariedAdapter(lora, described["name"], described["digest"])
    return [found[text] for text in texts]


def read_sets(model: "UnloadedModel", adapters: Iterable[VariedAdapter | None]) -> AdapterSets:
    """Reads their tensors, which must be those that the rows' digests cover."""
    from emu_gen.checkpoint.adapter_set import NO_ADAPTERS

    sets: AdapterSets = {None: NO_ADAPTERS}
    for one in filter(None, dict.fromkeys(adapters)):
        sets[one] = model.read_switchable(one.lora, Option("vary", "lora"))
        if one.digest not in (None, sets[one].records[0]["digest"]):
            raise InputError(
                f"{one.lora.source} has changed since this run began. Run the command again, or "
                "give a copy that nothing writes to."
            )
    return sets


def _short_name(path: Path, paths: set[Path]) -> str:
    """Only as much of the path as tells it from the others, since the batch's folder is shared."""
    count = 1
    while any(other.parts[-count:] == path.parts[-count:] for other in paths - {path}):
        count += 1
    return Path(*path.parts[-count:]).as_posix()
