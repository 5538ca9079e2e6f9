"""The methods for adapters that diffusers' pipelines have, over `Pipeline.set_adapters`."""

import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from emu_gen.checkpoint.adapter import Adapter
from emu_gen.checkpoint.adapter_config import WEIGHTS_FILE
from emu_gen.checkpoint.adapter_set import read_one
from emu_gen.errors import DoesNotFitError, InputError, OptionError
from emu_gen.io import values
from emu_gen.options import Lora, ModelOptions, read_scale
from emu_gen.pipeline import Pipeline

log = logging.getLogger("emu_gen")

Names = str | Sequence[str]


class LoraMethods:
    """Adapters are switched, unless they were given as `lora` or fused. Those are merged, so the
    first change to one of them loads the weights again."""

    _options: ModelOptions

    @property
    def pipeline(self) -> Pipeline:
        raise NotImplementedError

    def _change(self, switched: Sequence[Adapter], **options: Any) -> None:
        """Loads the weights again if the options change. A failure leaves all as it was."""
        raise NotImplementedError

    def _name_merged_adapters(self) -> None:
        given = {f"default_{index}": one for index, one in enumerate(self._options.lora or ())}
        # All of these are keyed by the adapter's name.
        self._adapters = dict(zip(given, self.pipeline.checkpoint.adapters, strict=True))
        self._sources = {name: one.source for name, one in given.items()}  # A state dict has none.
        self._scales = {name: one.scale for name, one in given.items()}  # of the active ones
        self._merged = dict(self._scales)
        self._is_enabled, self._is_fused = True, False
        self._kept: tuple[Lora, ...] = ()  # fused and then unloaded, so now part of the model

    def load_lora_weights(
        self,
        pretrained_model_name_or_path: str | os.PathLike[str] | tuple[Any, Mapping[str, Any]],
        adapter_name: str | None = None,
        *,
        scale: float = 1.0,
        weight_name: str | None = None,
        hotswap: bool = False,
    ) -> None:
        """Adds a PEFT adapter to those in use: a folder, a hub id, or a config and a state dict.

        With `hotswap` it takes the place of the adapter of that name, at that one's scale.
        """
        if weight_name not in (None, WEIGHTS_FILE):
            raise OptionError("weight_name", f"only PEFT adapters load, from {WEIGHTS_FILE}")
        unused = (f"default_{n}" for n in itertools.count() if f"default_{n}" not in self._adapters)
        name, given = adapter_name or next(unused), pretrained_model_name_or_path
        if hotswap:
            [name] = self._named(adapter_name or "default_0")
            scale = self._scales.get(name, scale)
        elif name in self._adapters:
            raise OptionError("adapter_name", f"{name} is in use. Choose another, or give hotswap.")
        adapter = read_one(
            given if isinstance(given, tuple | Mapping) else (given, 1), self._options
        )
        scales = self._scales | {name: values.read_value("scale", scale, read_scale)}
        before = self._adapters, self._sources
        self._adapters = self._adapters | {name: adapter}
        self._sources = {key: one for key, one in self._sources.items() if key != name}
        if isinstance(given, str | os.PathLike):
            self._sources[name] = os.fspath(given)
        try:
            # A replaced tensor would lose what is merged into it.
            self._use(scales, unmerge=name in self._merged or bool(adapter.replacements))
        except BaseException:
            self._adapters, self._sources = before
            raise

    def set_adapters(
        self, adapter_names: Names, adapter_weights: float | Sequence[float] | None = None
    ) -> None:
        """Uses only these of the loaded adapters, at these scales."""
        names, weights = (
            self._named(adapter_names),
            1 if adapter_weights is None else adapter_weights,
        )
        listed = weights if isinstance(weights, list | tuple) else [weights] * len(names)
        if len(listed) != len(names):
            raise InputError(
                f"adapter_weights has {len(listed)} items, and {len(names)} are needed"
            )
        scales = [values.read_value("adapter_weights", one, read_scale) for one in listed]
        self._use(dict(zip(names, scales, strict=True)))

    def get_active_adapters(self) -> list[str]:
        return list(self._scales)

    def get_list_adapters(self) -> dict[str, list[str]]:
        return {"transformer": list(self._adapters)} if self._adapters else {}

    def disable_lora(self) -> None:
        self._use(self._scales, is_enabled=False)

    def enable_lora(self) -> None:
        self._use(self._scales, is_enabled=True)

    def delete_adapters(self, adapter_names: Names) -> None:
        names = self._named(adapter_names)
        self._use({name: scale for name, scale in self._scales.items() if name not in names})
        self._adapters = {name: one for name, one in self._adapters.items() if name not in names}

    def unload_lora_weights(self) -> None:
        """As in diffusers, what `fuse_lora` has merged stays."""
        if self._is_fused:
            self._kept, self._merged, self._is_fused = self._options.lora or (), {}, False
        self._use({}, is_enabled=True)
        self._adapters = {}

    def fuse_lora(self, *, lora_scale: float = 1.0, adapter_names: Names | None = None) -> None:
        """Loads the weights again with the active adapters merged, so that they slow no pass."""
        names = self._scales if adapter_names is None else self._named(adapter_names)
        fused = self._merged | {name: self._scales.get(name, 1.0) for name in names}
        if unsaved := [name for name in fused if name not in self._sources]:
            raise InputError(f"{unsaved[0]} is a state dict. To fuse it, save it and load that.")
        factor = values.read_value("lora_scale", lora_scale, read_scale)
        self._apply(self._scales | fused, fused, factor)
        self._scales, self._is_enabled, self._is_fused = self._scales | fused, True, bool(fused)

    def unfuse_lora(self) -> None:
        self._use(self._scales, unmerge=True)

    def _named(self, given: Names) -> list[str]:
        listed = given if isinstance(given, list | tuple) else [given]
        names = [values.read_value("adapter_names", name, values.text) for name in listed]
        if unknown := [name for name in names if name not in self._adapters]:
            loaded = ", ".join(self._adapters) or "none"
            raise InputError(f"no adapter is named {unknown[0]!r}. Loaded adapters: {loaded}.")
        return names

    def _use(
        self, scales: dict[str, float], is_enabled: bool | None = None, unmerge: bool = False
    ) -> None:
        is_enabled = self._is_enabled if is_enabled is None else is_enabled
        wanted = scales if is_enabled else {}
        stays = not unmerge and self._merged.items() <= wanted.items()
        try:
            if stays:
                self._change(self._switched(wanted, self._merged))
            else:
                self._apply(wanted, {})
        except DoesNotFitError as error:
            if not wanted or not wanted.keys() <= self._sources.keys():
                raise
            log.warning("The adapters are merged, which loads the weights again: %s", error)
            self._apply(wanted, wanted)
        self._scales, self._is_enabled = scales, is_enabled

    def _apply(self, scales: dict[str, float], merged: dict[str, float], factor: float = 1) -> None:
        lora = [Lora(self._sources[name], scale * factor) for name, scale in merged.items()]
        self._change(self._switched(scales, merged), lora=[*self._kept, *lora])
        self._merged, self._is_fused = merged, False

    def _switched(self, scales: dict[str, float], merged: dict[str, float]) -> list[Adapter]:
        return [self._adapters[name].at(one) for name, one in scales.items() if name not in merged]
