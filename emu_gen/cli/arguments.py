"""The options that several commands share. Values stay text here: `Request` and
`ModelOptions` validate them, as they do for every other way in."""

import argparse
from collections.abc import Collection, Mapping
from typing import Any

from emu_gen import options, request
from emu_gen.io import values
from emu_gen.options import ModelOptions
from emu_gen.request import overlay

# name: (metavar, help). No metavar makes a switch, with a --no- form.
_MODEL = {
    "model": ("MODEL", "a hub id, a folder, or demo (default: BAAI's model for the task)"),
    "vq": ("VQ", "the VQ network (default: the model's vq/ folder, else BAAI's)"),
    "tokenizer": ("FILE", "an emu3.tiktoken, or where one is (default: the model's own)"),
    "device": ("DEVICE", "cpu, cuda or cuda:N (default: a GPU if there is one)"),
    "dtype": ("DTYPE", "bfloat16, float16 or float32 (default: bfloat16, and float32 on a CPU)"),
    "quantize": ("SCHEME", "fp8, int8 or int4: smaller weights, and faster passes"),
    "kv_cache": ("int8", "halve the cache"),
    "compile": (None, "use torch.compile (default: on a GPU)"),
    "max_autotune": (None, "compile with full autotuning, which takes minutes the first time"),
    "offload": (None, "keep the embedding table and the idle VQ off the GPU (default: if needed)"),
    "batch_size": ("N", "requests that share a pass (default: 8)"),
    "tensor_parallel": ("N", "split the model over N GPUs (default: 1)"),
}
_REQUEST = {
    "task": ("TASK", "t2i (default), x2i (with --image), story, howto, explore or vla"),
    "size": ("WxH", "the output in pixels, width first"),
    "aspect": ("W:H", "the output's shape, or auto to let the model choose"),
    "area": ("N", "pixels in the output and in each reference, such as 1048576 or 1024x1024"),
    "guidance": ("X", "how closely to follow the prompt"),
    "negative_prompt": ("TEXT", "what to steer away from"),
    "seed": ("N", "fixes the result (default: drawn, and shown)"),
    "top_k": ("N", "codes to choose among; 1 is greedy"),
    "top_p": ("X", "the share of probability that those codes cover"),
    "temperature": ("X", "for codes"),
    "text_top_k": ("N", "as --top-k, for text"),
    "text_top_p": ("X", "as --top-p, for text"),
    "text_temperature": ("X", "for text"),
    "max_text_tokens": (
        "N",
        "text tokens in a row before the next image starts, or the answer ends",
    ),
    "max_images": ("N", "stop at the end of image N"),
    "window": ("N", "codes tried in a pass: 1 is serial (default: auto). Changes only the speed"),
}
_NOT_OPTIONS = ("command", "config")


def _add(group: Any, table: Mapping[str, tuple[str | None, str]], names: Collection[str]) -> None:
    for name, (metavar, text) in table.items():
        if name in names:
            kind = {"metavar": metavar} if metavar else {"action": argparse.BooleanOptionalAction}
            group.add_argument(f"--{name.replace('_', '-')}", help=text, **kind)


def add_model_arguments(parser: argparse.ArgumentParser, names: Collection[str] = _MODEL) -> None:
    """`names` are the ones that the command honours. It accepts no others."""
    _add(parser.add_argument_group("model"), _MODEL, names)


def add_request_arguments(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    group = parser.add_argument_group("request")
    if "image" not in without:
        group.add_argument(
            "--image", action="append", metavar="FILE", help="a reference; repeat for up to 3"
        )
    _add(group, _REQUEST, [name for name in _REQUEST if name not in without])


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="options in YAML; flags win over it")
    parser.add_argument(
        "--json", action="store_true", default=None, help="one JSON object on standard output"
    )


def gather(args: argparse.Namespace) -> dict[str, Any]:
    """The options that are set: those of `--config`, then the flags. Unset flags must be None."""
    flags = {name: value for name, value in vars(args).items() if name not in _NOT_OPTIONS}
    from_file: dict[str, Any] = {}
    if getattr(args, "config", None) is not None:
        from emu_gen.cli.config import read_config

        from_file = read_config(values.path(args.config), flags)
    return overlay(from_file, flags)


def read(given: Mapping[str, Any], name: str, reader: values.Reader, default: Any = None) -> Any:
    """An option of the command's own."""
    return values.read_value(name, given[name], reader) if name in given else default


def model_options(given: Mapping[str, Any]) -> ModelOptions:
    return ModelOptions(**{name: given[name] for name in options.OPTIONS if name in given})


def request_options(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in request.OPTIONS if name in given}
