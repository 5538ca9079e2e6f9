"""Which model to load and how to run it: the options that hold for every request."""

import os
from dataclasses import dataclass
from typing import Any

from emu_gen.io import values

DTYPES = ("bfloat16", "float16", "float32")
SCHEMES = ("fp8", "int8", "int4")
_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """An option left at None suits itself to the machine and the task."""

    model: str | None = None  # a hub id, a folder, or "demo"
    vq: str | None = None
    tokenizer: str | None = None
    device: str | None = None
    dtype: str | None = None
    quantize: str | None = None
    kv_cache: str | None = None  # "int8"
    compile: bool | None = None
    max_autotune: bool | None = None
    offload: bool | None = None  # the embedding table and the idle VQ wait in host memory
    batch_size: int | None = None  # requests that share a pass
    tensor_parallel: int | None = None  # GPUs, or processes on a CPU, that hold one model together

    def __post_init__(self) -> None:
        values.read_fields(self, _READERS)


def _name(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError(f"must be a hub id or a folder, not {value!r}")
    return os.fspath(value)


def _choice(*choices: str, aliases: dict[str, str] | None = None) -> values.Reader:
    def read(value: Any) -> str | None:
        name = str(value).strip().lower().removeprefix("torch.")
        if name in ("auto", "none"):
            return None
        return str(values.one_of(choices)((aliases or {}).get(name, name)))

    return read


def _device(value: Any) -> str | None:
    name = str(value).strip().lower()
    return None if name == "auto" else name


_READERS: dict[str, values.Reader] = {
    "model": _name,
    "vq": _name,
    "tokenizer": _name,
    "device": _device,
    "dtype": _choice(*DTYPES, aliases=_DTYPE_NAMES),
    "quantize": _choice(*SCHEMES),
    "kv_cache": _choice("int8"),
    "compile": values.switch,
    "max_autotune": values.switch,
    "offload": values.switch,
    "batch_size": values.whole(1, 256),
    "tensor_parallel": values.whole(1),
}
OPTIONS = tuple(_READERS)
