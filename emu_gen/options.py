"""Which model to load and how to run it: the options that hold for every request."""

import numbers
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from emu_gen.io import values
from emu_gen.io.declarations import declared, option, read_options

DTYPES = ("bfloat16", "float16", "float32")
SCHEMES = ("fp8", "int8", "int4")
BATCH_SIZE = 8
_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def _name(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError(f"must be a hub id or a folder, not {values.shown(value)}")
    return os.fspath(value)


class Lora(NamedTuple):
    """One adapter of the option `lora`."""

    source: str  # a hub id or a folder
    scale: float = 1.0

    def __str__(self) -> str:
        return f"{self.source}:{self.scale}"

    def located(self, folder: Path) -> "Lora":
        """With an absolute path if it lies in `folder`. A hub id stays, and so does `~`."""
        path = folder / self.source
        return self._replace(source=str(path.absolute())) if os.path.lexists(path) else self


read_scale = values.real(-100, 100)


def read_lora(value: Any) -> Lora:
    """From `PATH`, `PATH:SCALE` or a pair. A folder's own name may end in a colon and a number."""
    name, scale = value if isinstance(value, list | tuple) and len(value) == 2 else (value, 1)
    if isinstance(value, str) and not os.path.lexists(values.path(value)):
        found = re.fullmatch(r"(.+):\s*([-+.,\d][-+.,\deE]*|nan|inf)\s*", value)
        name, scale = found.groups() if found else (value, 1)
    try:
        scale = read_scale(scale)
    except ValueError as error:
        raise ValueError(f"the scale {error}") from None
    return Lora(_name(name), scale)


def _loras(value: Any) -> tuple[Lora, ...] | None:
    is_list = isinstance(value, list | tuple)
    is_pair = is_list and len(value) == 2 and isinstance(value[1], numbers.Real)
    return tuple(map(read_lora, value if is_list and not is_pair else [value])) or None


def _revision(value: Any) -> str:
    """Follows git's rules for names, since the revision becomes a path in the hub's cache."""
    name = values.text(value).strip()
    if not all(re.fullmatch(r"(?!\.)[^\x00-\x20\\:?*~^]{1,200}", part) for part in name.split("/")):
        raise ValueError(f"must be a branch, a tag or a commit, not {values.shown(value)}")
    return name


def _folder(value: Any) -> str:
    return str(values.named_path(value))


def _token(value: Any) -> str | bool:
    """Neither this message nor the HTTP client's, for a malformed header, may show the token."""
    if isinstance(value, bool):
        return value
    if not (isinstance(value, str) and re.fullmatch(r"[!-~]+", value.strip())):
        raise ValueError("must be True, False, or a token in ASCII with no spaces")
    return value.strip()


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


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """An option left at None is chosen to suit the machine and the task."""

    model: str | None = option(
        _name,
        "MODEL",
        "a hub id, a folder, or a name from `emu-gen models` such as u0-4b, u0-flash or demo "
        "(default: the one that `emu-gen use` saved, else BAAI's for the task)",
        aliases="model_path",
        lookalikes="m checkpoint ckpt",
    )
    revision: str | None = option(
        _revision, "REF", "the model's branch, tag or commit on the hub (default: main)"
    )
    vq: str | None = option(
        _name,
        "VQ",
        "the VQ network (default: the model's vq/ folder, else BAAI's)",
        aliases="vq_path",
    )
    tokenizer: str | None = option(
        _name,
        "FILE",
        "an emu3.tiktoken, or where one is (default: the model's own)",
        aliases="tokenizer_path",
    )
    lora: tuple[Lora, ...] | None = option(
        _loras,
        "ADAPTER[:SCALE]",
        "a PEFT adapter's folder or hub id, at scale 1 unless given; repeat for more",
        repeats=True,
    )
    device: str | None = option(
        _device,
        "DEVICE",
        "cpu, cuda or cuda:N for NVIDIA and AMD, or mps for Apple (default: cuda if it is there)",
        lookalikes="cpu gpu cuda mps",
    )
    dtype: str | None = option(
        _choice(*DTYPES, aliases=_DTYPE_NAMES),
        "DTYPE",
        "bfloat16, float16 or float32 (default: bfloat16, and float32 on a CPU)",
    )
    quantize: str | None = option(
        _choice(*SCHEMES),
        "SCHEME",
        "fp8, int8 or int4: smaller weights, and faster passes",
        lookalikes="q quantise quant quantization",
    )
    kv_cache: str | None = option(_choice("int8"), "int8", "halve the KV cache's memory")
    compile: bool | None = option(values.switch, None, "use torch.compile (default: on a GPU)")
    max_autotune: bool | None = option(
        values.switch,
        None,
        "time kernels and passes on this GPU and keep the fastest, which takes minutes at first",
    )
    offload: bool | None = option(
        values.switch,
        None,
        "keep the embedding table and the idle VQ network off the GPU (default: if needed)",
    )
    batch_size: int | None = option(
        values.whole(1, 256), "N", f"requests that share a pass (default: {BATCH_SIZE})"
    )
    tensor_parallel: int | None = option(
        values.whole(1),
        "N",
        "split the model over N GPUs (default: 1)",
        lookalikes="tp tensor_parallel_size",
    )
    # These mean what they do in huggingface_hub. They have no flags: commands follow HF_HUB_CACHE,
    # HF_TOKEN and HF_HUB_OFFLINE, which keeps tokens out of config files and process lists.
    cache_dir: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    local_files_only: bool | None = None

    def __post_init__(self) -> None:
        read_options(self)
        for name, read in HUB_ARGUMENTS.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, values.read_value(name, value, read))


OPTIONS = tuple(declared(ModelOptions))
HUB_ARGUMENTS: dict[str, values.Reader] = {
    "cache_dir": _folder,
    "token": _token,
    "local_files_only": values.switch,
}


def with_absolute_paths(options: ModelOptions) -> ModelOptions:
    """For use in another working directory. `~` stays, so that it means each machine's home."""
    for name in ("model", "vq", "tokenizer"):
        value = getattr(options, name)
        if value not in (None, "demo") and os.path.lexists(value):
            options = replace(options, **{name: values.path(value).absolute()})  # type: ignore[arg-type]
    return replace(options, lora=tuple(one.located(Path()) for one in options.lora or ()))
