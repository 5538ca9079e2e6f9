"""The shape of a VQ network, read from either released config file. Loads no torch."""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

log = logging.getLogger("vq_decoder")

GROUPS = 32
EPSILON = 1e-6
# The release holds the network twice. One file of each pair is enough.
CONFIG_FILES = ("config.json", "config.yaml")
WEIGHT_FILES = ("model.safetensors", "model.ckpt")
_HUB_ID = "BAAI/Emu3.5-VisionTokenizer"
_FIXED = {"in_channels": 3, "out_ch": 3, "double_z": False}


class VQError(Exception):
    """A VQ checkpoint, a picture or a grid of codes is not usable."""


@dataclass(frozen=True)
class VQConfig:
    """The fields carry the names of the released `config.json`."""

    codebook_size: int
    embed_dim: int
    z_channels: int
    ch: int
    ch_mult: tuple[int, ...]
    num_res_blocks: int
    attn_resolutions: tuple[int, ...]
    resolution: int

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int:
                if not _is_count(value):
                    raise VQError(f"{field.name} must be a whole number above 0, not {value!r}")
            elif isinstance(value, list | tuple) and all(map(_is_count, value)):
                object.__setattr__(self, field.name, tuple(value))
            else:
                raise VQError(f"{field.name} must list whole numbers above 0, not {value!r}")
        if not self.ch_mult:
            raise VQError("ch_mult must list at least one level")
        if self.ch % GROUPS:
            raise VQError(f"ch must be a multiple of {GROUPS}, not {self.ch}")

    @property
    def stride(self) -> int:
        """Pixels along the side of one code."""
        return 2 ** (len(self.ch_mult) - 1)

    @property
    def widths(self) -> tuple[int, ...]:
        """Channels at each level, from the full resolution down."""
        return tuple(self.ch * multiple for multiple in self.ch_mult)

    def attends(self, level: int) -> bool:
        return self.resolution // 2**level in self.attn_resolutions

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "VQConfig":
        """Read the flat keys of `config.json` or the nested ones of `config.yaml`."""
        nested = values.get("ddconfig")
        flat = {**values, **(nested if isinstance(nested, Mapping) else {})}
        _refuse_other_models(flat)
        if "n_embed" in flat:
            flat.setdefault("codebook_size", flat["n_embed"])
        names = [field.name for field in fields(cls)]
        if missing := [name for name in names if name not in flat]:
            raise VQError(f"not the config of a VQ network like {_HUB_ID}: no {', '.join(missing)}")
        for name, supported in _FIXED.items():
            if flat.get(name, supported) != supported:
                raise VQError(f"{name} is {flat[name]!r}, and only {supported!r} is supported")
        return cls(**{name: flat[name] for name in names})

    def to_dict(self) -> dict[str, Any]:
        """The flat keys of `config.json`."""
        return asdict(self) | _FIXED


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _refuse_other_models(values: Mapping[str, Any]) -> None:
    if "temporal_downsample_factor" in values:
        raise VQError(f"this is the VQ network of the older Emu3; Emu3.5's is {_HUB_ID}")
    if "vocab_size" in values or "num_hidden_layers" in values:
        raise VQError(f"this is a language model, not a VQ network; Emu3.5's is {_HUB_ID}")


EMU35 = VQConfig(
    codebook_size=131_072,
    embed_dim=256,
    z_channels=256,
    ch=256,
    ch_mult=(1, 1, 2, 2, 4),
    num_res_blocks=4,
    attn_resolutions=(16,),
    resolution=256,
)


def read_config(folder: str | Path) -> VQConfig:
    """The config in `folder`. The release has it twice, so one readable copy is enough."""
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        cause = "is a file; give the folder that holds it" if folder.exists() else "does not exist"
        raise VQError(f"the VQ folder {folder} {cause}")
    problems: list[str] = []
    for path in (folder / name for name in CONFIG_FILES if (folder / name).exists()):
        try:
            config = VQConfig.from_dict(_read_mapping(path))
        except VQError as error:
            problems.append(f"{path}: {error}")
            continue
        if problems:
            log.warning("%s; reading %s instead", problems[0], path.name)
        return config
    absent = f"{folder} has no {' or '.join(CONFIG_FILES)}; Emu3.5's VQ network is {_HUB_ID}"
    raise VQError(problems[0] if problems else absent)


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(64).startswith(b"version https://git-lfs")


def _read_mapping(path: Path) -> Mapping[str, Any]:
    import yaml

    try:
        if is_lfs_pointer(path):
            raise VQError("a Git LFS pointer, not the file itself; run `git lfs pull`")
        # Given bytes, both parsers detect UTF-16 and skip a byte-order mark.
        data = path.read_bytes()
        values = json.loads(data) if path.suffix == ".json" else yaml.safe_load(data)
    except OSError as error:
        raise VQError(f"cannot be read: {error.strerror}") from error
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())[:160]
        raise VQError(f"not valid {path.suffix[1:].upper()} ({cause})") from error
    if not isinstance(values, dict):
        raise VQError("holds no keys and values; download it again")
    return values
