"""`EmuPipeline`: diffusers' names and habits, as a thin layer over `Pipeline`."""

import itertools
import os
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from emu_gen.errors import InputError, OptionError
from emu_gen.io import values
from emu_gen.model.placement import choose_device
from emu_gen.options import HUB_ARGUMENTS, OPTIONS, ModelOptions
from emu_gen.pipeline import Done, Event, Failed, Pipeline, Result, Rows
from emu_gen.request import Request
from emu_gen.stream.parser import Segment

try:
    from diffusers import DiffusionPipeline
    from diffusers.utils import BaseOutput
except ImportError as error:
    raise ImportError("EmuPipeline needs diffusers: pip install 'emu-gen[diffusers]'") from error

Callback = Callable[["EmuPipeline", int, int, dict[str, Any]], Any]


@dataclass
class EmuPipelineOutput(BaseOutput):
    images: list[Image] | np.ndarray | torch.Tensor  # of all the answers, in order
    segments: list[list[Segment]]  # one list an answer
    tokens: list[list[int]]
    results: list[Result]


class EmuPipeline(DiffusionPipeline):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        self.register_to_config()
        self._options = options
        self._loaded: Pipeline | None = Pipeline.load(options)
        self._interrupt = False  # a callback sets it to stop, as in diffusers' own pipelines

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str] | None = None, **options: Any
    ) -> "EmuPipeline":
        """`options` are those of `ModelOptions`. It loads on the GPU if there is one."""
        aliases = {"torch_dtype": "dtype", "device_map": "device"}
        known = (*OPTIONS, *HUB_ARGUMENTS)
        named = {values.option_name(aliases.get(k, k), known): v for k, v in options.items()}
        model: Any = pretrained_model_name_or_path
        return cls(ModelOptions(**{"model": model} | named))

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """A self-contained folder, as `emu-gen convert` writes it, in this pipeline's scheme."""
        from emu_gen.checkpoint.convert import convert

        checkpoint, placement = self.pipeline.checkpoint, self.pipeline.placement
        convert(checkpoint, values.path(save_directory), placement.quantize, placement.device)

    @property
    def pipeline(self) -> Pipeline:
        if self._loaded is None:
            self._loaded = Pipeline.load(self._options)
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

    def to(self, *args: Any, device: Any = None, dtype: Any = None) -> "EmuPipeline":
        """Loads the weights again: their layout, the cache and the graphs belong to one device."""
        for one in args:
            device, dtype = (device, one) if isinstance(one, torch.dtype) else (one, dtype)
        name = f"cuda:{device}" if isinstance(device, int) else str(device or self.device)
        target = choose_device(name), dtype or self.dtype
        if target != (self.device, self.dtype):
            options = replace(self._options, device=str(target[0]), dtype=str(target[1]))
            self.pipeline.close()
            self._loaded = None  # two copies do not fit. If this load fails, the old one returns
            self._loaded, self._options = Pipeline.load(options), options
        return self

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
        self._interrupt, steps = False, itertools.count()
        with closing(self.stream(prompt, image, **arguments)) as events:
            for event in events:
                if isinstance(event, Failed):
                    raise event.error
                if isinstance(event, Done):
                    results[event.key] = event.result
                if isinstance(event, Rows) and event.rows and callback_on_step_end:
                    left = event.grid.rows - event.rows
                    callback_on_step_end(self, next(steps), left, {"event": event})
                if self._interrupt:
                    break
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
        negative_prompt: str | Sequence[str] | None = None,
        height: int | None = None,
        width: int | None = None,
        guidance_scale: float | None = None,
        num_images_per_prompt: int = 1,
        generator: torch.Generator | Sequence[torch.Generator] | None = None,
        **options: Any,
    ) -> Generator[Event, None, None]:
        """Events, keyed by the answer's index. `options` are any others of `Request`.

        `image` holds the references of every prompt; a list of lists gives each prompt its own.
        """
        prompts = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
        count = values.read_value("num_images_per_prompt", num_images_per_prompt, values.whole(1))
        if (height is None) != (width is None):
            raise OptionError("size", "give both height and width, or neither")
        if generator is not None and options.get("seed") is not None:
            raise OptionError("seed", "give a seed or a generator, not both")
        given = {"size": None if height is None else (width, height), "guidance": guidance_scale}
        options |= {name: value for name, value in given.items() if value is not None}
        nested = isinstance(image, list | tuple) and any(isinstance(i, list | tuple) for i in image)
        references = _each("image", image if nested else [image] * len(prompts), len(prompts))
        negatives = _each("negative_prompt", negative_prompt, len(prompts))
        requests = [
            Request.from_options(options | {"prompt": text, "image": own, "negative_prompt": away})
            for text, own, away in zip(prompts, references, negatives, strict=True)
            for _ in range(count)
        ]
        return self.pipeline.stream(_seeded(requests, generator))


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
    seed = requests[0].seeded().seed if generator is None else _seed_from(generator)
    return [replace(request, seed=seed).variant(index) for index, request in enumerate(requests)]


def _seed_from(generator: torch.Generator) -> int:
    """A generator just given `manual_seed(7)` means `--seed 7`. Using it moves it on."""
    fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    unused = torch.equal(generator.get_state(), fresh.get_state())
    drawn = int(torch.randint(2**32, (), generator=generator, device=generator.device))
    return generator.initial_seed() if unused else drawn


def _convert(images: list[Image], kind: str) -> Any:
    """As diffusers does: floats from 0 to 1, [N, H, W, 3] for numpy and [N, 3, H, W] for torch."""
    if kind == "pil":
        return images
    arrays = [np.asarray(image, dtype=np.float32) / 255 for image in images]
    if len({array.shape for array in arrays}) != 1:  # they cannot be stacked
        return arrays if kind == "np" else [torch.from_numpy(a).permute(2, 0, 1) for a in arrays]
    return (
        np.stack(arrays) if kind == "np" else torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2)
    )
