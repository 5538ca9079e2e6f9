"""What the arguments of diffusers' pipelines mean here, and its forms of output."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from emu_gen.errors import InputError, OptionError
from emu_gen.io import values
from emu_gen.media import arrays
from emu_gen.request import Request

log = logging.getLogger("emu_gen")

_NO_DIFFUSION = "Emu3.5 is not a diffusion model"
_NO_ENCODER = "Emu3.5 has no separate text encoder"
_SET_SCALE = "set the scales of adapters with set_adapters"
# Arguments that diffusers scripts commonly pass, and why each has no effect here.
IGNORED_WHEN_LOADING = {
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


def without_ignored(ignored: dict[str, str], given: dict[str, Any]) -> dict[str, Any]:
    for name in ignored.keys() & given.keys():
        if given[name] is not None:
            log.warning("%s has no effect: %s.", name, ignored[name])
    return {name: value for name, value in given.items() if name not in ignored}


def request_options(
    given: dict[str, Any], height: int | None, width: int | None, scale: float | None
) -> dict[str, Any]:
    """A call's arguments under the names of `Request`."""
    options = without_ignored(_IGNORED_WHEN_CALLED, given)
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


def references_of(image: Any, prompts: int) -> list[list[Any]]:
    """The references of each prompt."""
    if isinstance(image, list | tuple) and any(isinstance(one, list | tuple) for one in image):
        return [_pictures(own) for own in one_for_each("image", image, prompts)]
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


def masks_of(given: Any) -> list[Any]:
    if isinstance(given, list | tuple):
        return [mask for one in given for mask in masks_of(one)]
    if not arrays.is_array(given):
        return [given]
    first = isinstance(given, torch.Tensor)
    if given.ndim == 3 and (first or given.shape[2] > 4):  # [N, H, W], as diffusers reads it
        given = given[:, None] if first else given[..., None]
    return list(values.read_value("mask_image", given, lambda one: arrays.to_pictures(one, first)))


def one_for_each(name: str, given: Any, count: int) -> list[Any]:
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise InputError(f"{name} has {len(given)} items, and {count} are needed")
    return list(given)


def seeded(requests: list[Request], generator: Any) -> list[Request]:
    if isinstance(generator, list | tuple):
        pairs = zip(requests, one_for_each("generator", generator, len(requests)), strict=True)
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


def as_output_type(images: list[Image], kind: str) -> Any:
    """As diffusers does: floats from 0 to 1, [N, H, W, 3] for numpy and [N, 3, H, W] for torch."""
    if kind == "pil":
        return images
    floats = [arrays.to_floats(image) for image in images]
    if len({one.shape for one in floats}) != 1:  # they cannot be stacked
        return floats if kind == "np" else [torch.from_numpy(a).permute(2, 0, 1) for a in floats]
    stacked = np.stack(floats)
    return stacked if kind == "np" else torch.from_numpy(stacked).permute(0, 3, 1, 2)
