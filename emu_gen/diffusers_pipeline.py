"""`EmuPipeline`: diffusers' names and conventions, as a thin layer over `Pipeline`."""

import itertools
import logging
import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from emu_gen.checkpoint.adapter import Adapter
from emu_gen.checkpoint.adapter_set import read_adapter_set
from emu_gen.checkpoint.preflight import inspect
from emu_gen.diffusers_arguments import (
    IGNORED_WHEN_LOADING,
    as_output_type,
    masks_of,
    one_for_each,
    references_of,
    request_options,
    seeded,
    without_ignored,
)
from emu_gen.diffusers_lora import LoraMethods
from emu_gen.errors import EmuError, OptionError
from emu_gen.io import values
from emu_gen.io.offline_import import import_bitsandbytes
from emu_gen.io.option_names import option_name
from emu_gen.model.placement import choose_device
from emu_gen.options import HUB_ARGUMENTS, OPTIONS, ModelOptions
from emu_gen.pipeline import Event, Pipeline, Progress, Result
from emu_gen.pipeline.events import collect_results
from emu_gen.request import LogitsProcessor, Request
from emu_gen.stream.parser import Segment

import_bitsandbytes()
try:
    from diffusers import DiffusionPipeline
    from diffusers.utils import BaseOutput
except ImportError as error:
    raise ImportError("EmuPipeline needs diffusers: pip install 'emu-gen[diffusers]'") from error

Callback = Callable[["EmuPipeline", int, int, dict[str, Any]], Any]

log = logging.getLogger("emu_gen")

_SMALLER = 'To use less GPU memory, load with offload=True, quantize="int4" or kv_cache="int8"'


def _no_effect(name: str, reason: str) -> Callable[..., None]:
    """A method of diffusers' pipelines that only logs a note here."""

    def method(self: "EmuPipeline", *args: Any, **kwargs: Any) -> None:
        log.warning("%s has no effect: %s.", name, reason)

    return method


@dataclass
class EmuPipelineOutput(BaseOutput):
    images: list[Image] | np.ndarray | torch.Tensor  # of all the answers, in order
    segments: list[list[Segment]]  # one list an answer
    tokens: list[list[int]]
    results: list[Result]


class EmuPipeline(LoraMethods, DiffusionPipeline):
    """Any thread may call it. Calls from several threads run one after another."""

    enable_model_cpu_offload = _no_effect(
        "enable_model_cpu_offload", f"every step uses the whole model. {_SMALLER}"
    )
    enable_sequential_cpu_offload = _no_effect(
        "enable_sequential_cpu_offload", f"every step uses the whole model. {_SMALLER}"
    )
    enable_attention_slicing = _no_effect(
        "enable_attention_slicing", f"attention needs little memory here. {_SMALLER}"
    )
    enable_xformers_memory_efficient_attention = _no_effect(
        "enable_xformers_memory_efficient_attention", "emu-gen has its own attention kernel"
    )
    enable_vae_slicing = _no_effect("enable_vae_slicing", "pictures are decoded one at a time")
    enable_vae_tiling = _no_effect(
        "enable_vae_tiling", "pictures are decoded in strips whenever memory is short"
    )
    enable_group_offload = _no_effect(
        "enable_group_offload", f"every step uses the whole model. {_SMALLER}"
    )

    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        self.register_to_config()
        self._options = options
        self._switched_adapters: Sequence[Adapter] = ()
        self._loaded: Pipeline | None = Pipeline.load(options)
        self._interrupt = False  # a callback sets it to stop, as in diffusers' own pipelines
        self._lock = threading.Lock()
        self._holder: int | None = None  # the thread that took the lock
        self._name_merged_adapters()

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str] | None = None, **options: Any
    ) -> "EmuPipeline":
        """`options` are those of `ModelOptions`. It loads on the GPU if there is one."""
        aliases = {"torch_dtype": "dtype", "device_map": "device", "use_auth_token": "token"}
        if options.get("device_map") == "balanced":
            log.warning("device_map: one device is used. For several, give tensor_parallel.")
            del options["device_map"]
        known = (*OPTIONS, *HUB_ARGUMENTS)
        options = without_ignored(IGNORED_WHEN_LOADING, options)
        named = {option_name(aliases.get(k, k), known, ModelOptions): v for k, v in options.items()}
        model: Any = pretrained_model_name_or_path
        return cls(ModelOptions(**{"model": model} | named))

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], safe_serialization: bool = True
    ) -> None:
        """A self-contained folder, as `emu-gen convert` writes it, in this pipeline's scheme."""
        from emu_gen.checkpoint.convert import convert

        if not safe_serialization:
            raise OptionError("safe_serialization", "the weights are always saved as safetensors")
        switched, placement = self.pipeline.adapters, self.pipeline.placement
        checkpoint = switched.on(self.pipeline.checkpoint)
        checkpoint = replace(checkpoint, adapters=checkpoint.adapters + switched.adapters)
        convert(checkpoint, values.path(save_directory), placement.quantize, placement.device)

    @property
    def pipeline(self) -> Pipeline:
        if self._loaded is None:
            self._loaded = Pipeline.load(self._options, (), self._switched_adapters)
        return self._loaded

    @property
    def device(self) -> torch.device:
        return self.pipeline.placement.device

    @property
    def dtype(self) -> torch.dtype:
        return self.pipeline.placement.dtype

    @property
    def components(self) -> dict[str, Any]:
        return {}

    @property
    def interrupt(self) -> bool:
        """Set it, from a callback or from another thread, to stop the call that is running."""
        return self._interrupt

    @interrupt.setter
    def interrupt(self, value: bool) -> None:
        self._interrupt = value

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Waits for other threads. Not an RLock: a stream may be closed by another thread."""
        if self._holder == threading.get_ident():
            raise EmuError("the pipeline is busy. Finish or close the last stream first.")
        with self._lock:
            self._holder = threading.get_ident()
            try:
                yield
            finally:
                self._holder = None

    def to(
        self, *args: Any, device: Any = None, dtype: Any = None, torch_dtype: Any = None
    ) -> "EmuPipeline":
        """Loads the weights again: their layout, the cache and the graphs belong to one device."""
        for one in args:
            device, dtype = (device, one) if isinstance(one, torch.dtype) else (one, dtype)
        name = f"cuda:{device}" if isinstance(device, int) else str(device or self.device)
        target = choose_device(name), dtype or torch_dtype or self.dtype
        if target != (self.device, self.dtype):
            self._change(
                self.pipeline.adapters.adapters, device=str(target[0]), dtype=str(target[1])
            )
        return self

    def _change(self, switched: Sequence[Adapter], **options: Any) -> None:
        with self._exclusive():
            if (wanted := replace(self._options, **options)) == self._options:
                self.pipeline.set_adapters(switched)
            else:
                # First, so that a bad adapter leaves the loaded model as it is.
                read_adapter_set(switched, inspect(wanted), wanted)
                if self._loaded is not None:
                    self._loaded.close()
                # Two copies may not fit. If this load fails, the next use loads the old options.
                self._loaded = None
                self._loaded, self._options = Pipeline.load(wanted, (), switched), wanted
            self._switched_adapters = switched

    def __call__(
        self,
        prompt: str | Sequence[str],
        image: Any = None,
        *,
        output_type: str = "pil",
        callback_on_step_end: Callback | None = None,
        return_dict: bool = True,
        **arguments: Any,
    ) -> EmuPipelineOutput | tuple[Any, ...]:
        """Takes the arguments of `stream`. A step is a row of codes, and counts from 0.

        The callback gets the pipeline, the step, the rows left in that image, and `{"event": ...}`.
        """
        values.read_value("output_type", output_type, values.one_of(("pil", "np", "pt")))
        steps = itertools.count()

        def report(event: Event) -> Event:
            if isinstance(event, Progress) and event.done and callback_on_step_end:
                callback_on_step_end(self, next(steps), event.total - event.done, {"event": event})
            return event

        with closing(self.stream(prompt, image, **arguments)) as events:
            ordered = collect_results(report(event) for event in events)
        output = EmuPipelineOutput(
            as_output_type(
                [picture for result in ordered for picture in result.images], output_type
            ),
            [result.segments for result in ordered],
            [result.tokens for result in ordered],
            ordered,
        )
        return output if return_dict else output.to_tuple()

    def stream(
        self,
        prompt: str | Sequence[str],
        image: Any = None,
        *,
        mask_image: Any = None,
        negative_prompt: str | Sequence[str] | None = None,
        height: int | None = None,
        width: int | None = None,
        guidance_scale: float | None = None,
        num_images_per_prompt: int = 1,
        generator: torch.Generator | Sequence[torch.Generator] | None = None,
        logits_processor: "LogitsProcessor | None" = None,
        **options: Any,
    ) -> Generator[Event, None, None]:
        """Events, keyed by the answer's index. `options` are any others of `Request`.

        `image` holds the references of every prompt; a list of lists gives each prompt its own.
        `mask_image` is one mask for all the prompts, or one for each.
        """
        prompts = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
        count = values.read_value("num_images_per_prompt", num_images_per_prompt, values.whole(1))
        if generator is not None and options.get("seed") is not None:
            raise OptionError("seed", "give a seed or a generator, not both")
        options = request_options(options, height, width, guidance_scale)
        references = references_of(image, len(prompts))
        negatives = one_for_each("negative_prompt", negative_prompt, len(prompts))
        if mask_image is not None and options.get("mask") is not None:
            raise OptionError("mask", "is another name for mask_image. Give one of the two.")
        masks = masks_of(options.pop("mask", None) if mask_image is None else mask_image)
        masks = one_for_each("mask_image", masks[0] if len(masks) == 1 else masks, len(prompts))
        names = ("prompt", "image", "mask", "negative_prompt")
        requests = [
            Request.from_options(options | dict(zip(names, own, strict=True)))
            for own in zip(prompts, references, masks, negatives, strict=True)
            for _ in range(count)
        ]
        requests = [replace(one, logits_processor=logits_processor) for one in requests]
        return self._run(seeded(requests, generator))

    def _run(self, requests: list[Request]) -> Generator[Event, None, None]:
        with self._exclusive(), closing(self.pipeline.stream(requests)) as events:
            self._interrupt = False
            for event in events:
                yield event
                if self._interrupt:
                    return
