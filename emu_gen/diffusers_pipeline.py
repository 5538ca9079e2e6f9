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
from emu_gen.diffusers_lora import LoraMethods
from emu_gen.errors import EmuError, InputError, OptionError
from emu_gen.io import values
from emu_gen.io.offline_import import import_bitsandbytes
from emu_gen.io.option_names import option_name
from emu_gen.media import arrays
from emu_gen.model.placement import choose_device
from emu_gen.options import HUB_ARGUMENTS, OPTIONS, ModelOptions
from emu_gen.pipeline import Done, Event, Failed, Pipeline, Progress, Result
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

_NO_DIFFUSION = "Emu3.5 is not a diffusion model"
_NO_ENCODER = "Emu3.5 has no separate text encoder"
_SET_SCALE = "set the scales of adapters with set_adapters"
_SMALLER = 'To use less GPU memory, load with offload=True, quantize="int4" or kv_cache="int8"'
# Arguments that diffusers scripts commonly pass, and why each has no effect here.
_IGNORED_WHEN_LOADING = {
    "use_safetensors": "the model's weights are always read from safetensors",
    "low_cpu_mem_usage": "weights are always read one tensor at a time",
    "trust_remote_code": "no code from the model's folder is run",
    "variant": "a model has one set of weights. Choose the precision with torch_dtype or quantize",
    "safety_checker": "there is no safety checker",
    "requires_safety_checker": "there is no safety checker",
    "add_watermarker": "pictures get no watermark",
    "force_download": "a file is downloaded only if the hub's cache does not have it",
    "resume_download": "downloads always resume",
}
_IGNORED_WHEN_CALLED = {
    "num_inference_steps": f"{_NO_DIFFUSION}, and a picture's size sets its number of steps",
    "timesteps": _NO_DIFFUSION,
    "sigmas": _NO_DIFFUSION,
    "eta": _NO_DIFFUSION,
    "strength": f"{_NO_DIFFUSION}. Say in the prompt how much is to change",
    "max_sequence_length": "the prompt is always read in full",
    "guidance_rescale": _NO_DIFFUSION,
    "clip_skip": _NO_ENCODER,
    "prompt_2": _NO_ENCODER,
    "negative_prompt_2": _NO_ENCODER,
    "callback_on_step_end_tensor_inputs": f"{_NO_DIFFUSION}, and a callback gets only the event",
}
# These would decide the picture, so ignoring them would give the wrong one.
_REFUSED_WHEN_CALLED = {
    "latents": f"{_NO_DIFFUSION}. Give a generator, or a picture as image",
    "prompt_embeds": f"{_NO_ENCODER}. Give the prompt as text",
    "negative_prompt_embeds": f"{_NO_ENCODER}. Give negative_prompt as text",
    "attention_kwargs": _SET_SCALE,
    "cross_attention_kwargs": _SET_SCALE,
    "joint_attention_kwargs": _SET_SCALE,
}


def _without(ignored: dict[str, str], given: dict[str, Any]) -> dict[str, Any]:
    for name in ignored.keys() & given.keys():
        if given[name] is not None:
            log.warning("%s has no effect: %s.", name, ignored[name])
    return {name: value for name, value in given.items() if name not in ignored}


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
        options = _without(_IGNORED_WHEN_LOADING, options)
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
        results: dict[Any, Result] = {}
        steps = itertools.count()
        with closing(self.stream(prompt, image, **arguments)) as events:
            for event in events:
                if isinstance(event, Failed):
                    raise event.error
                if isinstance(event, Done):
                    results[event.key] = event.result
                if isinstance(event, Progress) and event.done and callback_on_step_end:
                    left = event.total - event.done
                    callback_on_step_end(self, next(steps), left, {"event": event})
        ordered = [results[key] for key in sorted(results)]
        output = EmuPipelineOutput(
            _convert([picture for result in ordered for picture in result.images], output_type),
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
        options = _request_options(options, height, width, guidance_scale)
        references = _references(image, len(prompts))
        negatives = _each("negative_prompt", negative_prompt, len(prompts))
        if mask_image is not None and options.get("mask") is not None:
            raise OptionError("mask", "is another name for mask_image. Give one of the two.")
        masks = _masks(options.pop("mask", None) if mask_image is None else mask_image)
        masks = _each("mask_image", masks[0] if len(masks) == 1 else masks, len(prompts))
        names = ("prompt", "image", "mask", "negative_prompt")
        requests = [
            Request.from_options(options | dict(zip(names, own, strict=True)))
            for own in zip(prompts, references, masks, negatives, strict=True)
            for _ in range(count)
        ]
        requests = [replace(one, logits_processor=logits_processor) for one in requests]
        return self._run(_seeded(requests, generator))

    def _run(self, requests: list[Request]) -> Generator[Event, None, None]:
        with self._exclusive(), closing(self.pipeline.stream(requests)) as events:
            self._interrupt = False
            for event in events:
                yield event
                if self._interrupt:
                    return


def _request_options(
    given: dict[str, Any], height: int | None, width: int | None, scale: float | None
) -> dict[str, Any]:
    """A call's arguments under the names of `Request`."""
    options = _without(_IGNORED_WHEN_CALLED, given)
    for name, reason in _REFUSED_WHEN_CALLED.items():
        if options.pop(name, None) is not None:
            raise OptionError(name, reason)
    if (height is None) != (width is None):
        raise OptionError("size", "give both height and width, or neither")
    # Where a pipeline takes both, as Flux's and Qwen-Image's do, this one is the guidance.
    if (true_scale := options.pop("true_cfg_scale", None)) is not None:
        if scale is not None:
            log.warning("guidance_scale has no effect: true_cfg_scale sets the guidance.")
        scale = true_scale
    if scale is not None:  # in diffusers, 1 or less turns guidance off
        scale = max(values.read_value("guidance_scale", scale, values.real(-100, 100)), 1.0)
    size = None if height is None else (width, height)
    for name, other, value in (("size", "height", size), ("guidance", "guidance_scale", scale)):
        if value is not None:
            if options.get(name) is not None:
                raise OptionError(name, f"{other} sets this already. Give one of the two.")
            options[name] = value
    return options


def _references(image: Any, prompts: int) -> list[list[Any]]:
    """The references of each prompt."""
    if isinstance(image, list | tuple) and any(isinstance(one, list | tuple) for one in image):
        return [_pictures(own) for own in _each("image", image, prompts)]
    shared = _pictures(image)
    if len(shared) == prompts > 1:
        log.warning(
            "Each of the %d prompts gets all %d pictures as references. To pair them, give a list "
            "for each prompt, as in image=[[a], [b]].",
            *(prompts, prompts),
        )
    return [shared] * prompts


def _pictures(given: Any) -> list[Any]:
    """As in diffusers, a tensor has its channels first, and an array has them last."""
    if isinstance(given, list | tuple):
        return [picture for one in given for picture in _pictures(one)]
    if not arrays.is_array(given):
        return [] if given is None else [given]
    first = isinstance(given, torch.Tensor)
    return list(values.read_value("image", given, lambda one: arrays.to_pictures(one, first)))


def _masks(given: Any) -> list[Any]:
    if isinstance(given, list | tuple):
        return [mask for one in given for mask in _masks(one)]
    if not arrays.is_array(given):
        return [given]
    first = isinstance(given, torch.Tensor)
    if given.ndim == 3 and (first or given.shape[2] > 4):  # [N, H, W], as diffusers reads it
        given = given[:, None] if first else given[..., None]
    return list(values.read_value("mask_image", given, lambda one: arrays.to_pictures(one, first)))


def _each(name: str, given: Any, count: int) -> list[Any]:
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise InputError(f"{name} has {len(given)} items, and {count} are needed")
    return list(given)


def _seeded(requests: list[Request], generator: Any) -> list[Request]:
    if isinstance(generator, list | tuple):
        pairs = zip(requests, _each("generator", generator, len(requests)), strict=True)
        return [replace(request, seed=_seed_from(one)) for request, one in pairs]
    if not requests:
        return []
    seed = requests[0].seed if generator is None else _seed_from(generator)
    if seed is None:  # from torch's global generator, so that `torch.manual_seed` fixes it
        seed = int(torch.randint(2**32, (), device="cpu"))
    return [replace(request, seed=seed).variant(index) for index, request in enumerate(requests)]


def _seed_from(generator: torch.Generator) -> int:
    """A generator just given `manual_seed(7)` means seed 7. Each use advances it."""
    if not isinstance(generator, torch.Generator):
        raise OptionError("generator", "must be a torch.Generator. Give a number as seed.")
    fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    unused = torch.equal(generator.get_state(), fresh.get_state())
    drawn = int(torch.randint(2**32, (), generator=generator, device=generator.device))
    return generator.initial_seed() if unused else drawn


def _convert(images: list[Image], kind: str) -> Any:
    """As diffusers does: floats from 0 to 1, [N, H, W, 3] for numpy and [N, 3, H, W] for torch."""
    if kind == "pil":
        return images
    floats = [arrays.to_floats(image) for image in images]
    if len({one.shape for one in floats}) != 1:  # they cannot be stacked
        return floats if kind == "np" else [torch.from_numpy(a).permute(2, 0, 1) for a in floats]
    stacked = np.stack(floats)
    return stacked if kind == "np" else torch.from_numpy(stacked).permute(0, 3, 1, 2)
