"""What travels on an EMU_MODEL link: a model in this process, or one on a server."""

import logging
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, ClassVar

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher

from emu_gen import InputError, ModelOptions, Pipeline, Request
from emu_gen.checkpoint.adapter_set import NO_ADAPTERS, AdapterSet, read_adapter_set
from emu_gen.checkpoint.preflight import inspect
from emu_gen.client import RemotePipeline
from emu_gen.client.connection import KeyRefusedError
from emu_gen.errors import DoesNotFitError
from emu_gen.io import values
from emu_gen.io.urls import (
    KEY_VARIABLE,
    SERVER_VARIABLE,
    is_on_this_machine,
    server_from_environment,
    server_url,
)

log = logging.getLogger("emu_gen")


class EmuModule(torch.nn.Module):
    """ComfyUI tracks a model by its module, and logs the name of its class. This one is empty."""


class Weights(ModelPatcher):
    """A pipeline that ComfyUI's memory manager can load and unload like one of its own models.

    The weights are read at the first use. They cannot move between devices, so unloading closes
    the pipeline, and the next use reads them again.
    """

    _by_options: ClassVar = weakref.WeakValueDictionary[ModelOptions, "Weights"]()
    # When a loader's adapters change, ComfyUI drops its old output before it runs it again.
    _last_used: ClassVar["Weights | None"] = None

    @classmethod
    def shared(cls, options: ModelOptions) -> "Weights":
        return cls._by_options.get(options) or cls._by_options.setdefault(options, cls(options))

    def __init__(self, options: ModelOptions) -> None:
        device = torch.device(options.device or "cpu")
        # The KV cache grows into whatever memory is free, so the model claims the whole device.
        size = model_management.get_total_memory(device)
        super().__init__(EmuModule(), device, torch.device("cpu"), size)
        self._options = options
        self._wanted: tuple[Sequence[Request], AdapterSet] = (), NO_ADAPTERS
        self._pipeline: Pipeline | None = None

    def load_for(self, requests: Sequence[Request], adapters: AdapterSet) -> Pipeline:
        """If the weights must be loaded, `requests` are checked first, and size the cache."""
        Weights._last_used, self._wanted = self, (requests, adapters)
        try:
            model_management.load_models_gpu([self])
        finally:
            self._wanted = (), NO_ADAPTERS
        assert self._pipeline is not None
        self._pipeline.set_adapters(adapters)
        return self._pipeline

    # ComfyUI calls the methods below.

    def loaded_size(self) -> int:
        return 0 if self._pipeline is None else int(self.size)

    def partially_load(self, *args: Any, **kwargs: Any) -> int:
        if self._pipeline is not None:
            return 0
        model_management.soft_empty_cache()
        self._pipeline = Pipeline.load(self._options, *self._wanted)
        self._close = weakref.finalize(self, self._pipeline.close)
        self.model.device = self.load_device
        return self.loaded_size()

    def partially_unload(self, *args: Any, **kwargs: Any) -> int:
        """Frees nothing, so ComfyUI goes on to `detach`."""
        return 0

    def detach(self, unpatch_all: bool = True) -> torch.nn.Module:
        # Without `unpatch_all`, ComfyUI is only moving the model to the front of its list.
        if unpatch_all and self._pipeline is not None:
            self._close()
            self._pipeline, self.model.device = None, self.offload_device
        return self.model


class LocalModel:
    """Models that differ only in their switched adapters share one copy of the weights."""

    def __init__(self, options: ModelOptions, merges: bool) -> None:
        """Raises if the model or an adapter is missing or damaged. It reads no model's weights."""
        self._options, loaded = options, options if merges else replace(options, lora=None)
        checkpoint = inspect(options)
        self._adapters = NO_ADAPTERS
        if not merges:
            bare = replace(checkpoint, adapters=())
            self._adapters = read_adapter_set(checkpoint.adapters, bare, options)
        self.weights = Weights.shared(loaded)

    @contextmanager
    def opened(self, requests: Sequence[Request]) -> Iterator[Pipeline]:
        # ComfyUI runs nodes in inference mode. The pipeline expects to start outside it.
        with torch.inference_mode(False):
            try:
                pipeline = self.weights.load_for(requests, self._adapters)
            except DoesNotFitError as error:
                if not self._adapters:
                    raise
                log.warning("The adapters are merged, so a change loads the weights: %s", error)
                self.weights.detach()
                self.weights, self._adapters = Weights.shared(self._options), NO_ADAPTERS
                pipeline = self.weights.load_for(requests, self._adapters)
            yield pipeline


class RemoteModel:
    def __init__(self, url: str, adapter: str | None) -> None:
        self._url, self._adapter = values.read_value("url", url, server_url), adapter

    def check(self) -> None:
        """Raises if the server is down, refuses the key, or lacks the adapter."""
        with self.opened(()):
            pass

    @contextmanager
    def opened(self, requests: Sequence[Request]) -> Iterator[RemotePipeline]:
        # Workflows are shared, so a URL in one must not be able to collect the user's key.
        is_trusted = is_on_this_machine(self._url) or self._url == server_from_environment()
        key = os.environ.get(KEY_VARIABLE) if is_trusted else None
        check = model_management.throw_exception_if_processing_interrupted
        try:
            pipeline = RemotePipeline(self._url, key, previews=True, on_wait=check)
        except KeyRefusedError as error:
            if is_trusted:
                raise
            raise InputError(
                error.message, f" Also set {SERVER_VARIABLE} to this address."
            ) from None
        with closing(pipeline):
            pipeline.check(ModelOptions(model=self._adapter))
            yield pipeline


Model = LocalModel | RemoteModel
