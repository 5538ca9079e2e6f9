"""How a picture was made, as our JSON and as AUTOMATIC1111's `parameters` text."""

import base64
import hashlib
import json
import os
import re
from dataclasses import dataclass, field
from typing import Any

from emu_gen import __version__
from emu_gen.errors import InputError
from emu_gen.sizes import MAX_SIDE, Grid

VERSION = 2  # raised only where an older release would misread the JSON; new keys are ignored
_CODE_BYTES = 3  # so that three references at 1024² fit the 64 KiB of a JPEG's EXIF block
_NONCE_BYTES = 16


@dataclass(frozen=True)
class StoredReference:
    """What a picture keeps of a reference."""

    grid: Grid
    digest: str | None = None  # Version 1 has none, and so neither has a replay of such a picture.
    codes: tuple[int, ...] = field(default=(), repr=False)  # only with `embed_references`


@dataclass(frozen=True)
class StoredMask:
    """A PNG that is white where the edit is.

    A mask traces what was removed, be it a person's outline or the letters on a sign. So unless
    the references are embedded, it is encrypted with a key that only the source gives.
    """

    data: bytes = field(repr=False)  # empty if it had to be encrypted, and there was no source
    is_encrypted: bool = False

    @classmethod
    def encrypt(cls, png: bytes, key: bytes | None) -> "StoredMask":
        if key is None:
            return cls(b"", True)
        # The nonce depends on the mask, so that the same edit gives the same file.
        nonce = hashlib.blake2b(png, key=key, digest_size=_NONCE_BYTES).digest()
        return cls(nonce + _xor(png, key + nonce), True)

    def decrypt(self, key: bytes) -> bytes:
        return _xor(self.data[_NONCE_BYTES:], key + self.data[:_NONCE_BYTES])


def _xor(data: bytes, seed: bytes) -> bytes:
    stream = hashlib.shake_256(seed).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))


@dataclass(frozen=True)
class Settings:
    request: dict[str, Any]  # Request.options(), with the defaults filled in
    model: dict[str, Any]  # name, vq (the fingerprint), dtype, quantize, kv_cache; lora, if any
    grid: Grid
    codes: tuple[int, ...]  # empty when read from a JPEG, a WebP or a masked edit
    references: tuple[StoredReference, ...] = ()
    index: int = 0  # which picture of its answer this is
    mask: StoredMask | None = None

    @property
    def is_blended(self) -> bool:
        """Whether only a part is new, and the rest has the pixels of the first reference."""
        return self.mask is not None or "extend" in self.request

    @property
    def can_replay(self) -> bool:
        """A picture says that a logits processor drew it, but cannot hold the function."""
        return "logits_processor" not in self.request


class NewerFormatError(InputError):
    """The settings are whole, but a later release wrote them."""


def to_json(settings: Settings, digest: str | None) -> str:
    """ASCII. `digest` ties the codes to the pixels. Without it, the codes are left out."""
    record = {
        "version": VERSION,
        "software": f"emu-gen {__version__}",
        "request": settings.request,
        "model": _public(settings.model),
        "index": settings.index,
        "grid": list(settings.grid),
        "references": [_reference_record(one) for one in settings.references],
    }
    if mask := settings.mask:
        key = "encrypted_mask" if mask.is_encrypted else "mask"
        record[key] = base64.b64encode(mask.data).decode()
    if digest and settings.codes:
        record["codes"] = _pack(settings.codes)
    if digest:
        record["sha256"] = digest
    return json.dumps(record, separators=(",", ":"))


def from_json(text: str | bytes, name: str) -> tuple[Settings, str | None]:
    """The settings, and the digest of the pixels and codes if there is one."""
    try:
        record = json.loads(text)
        if (version := _whole(record["version"], 1)) > VERSION:
            raise NewerFormatError(
                f"{name} holds settings of format version {version}, and this release reads up "
                f"to version {VERSION}. Upgrade emu-gen."
            )
        request, model, grid = record["request"], record["model"], _grid(record["grid"])
        if not isinstance(request, dict) or not isinstance(model, dict):
            raise TypeError
        if any(re.fullmatch(r"[-\s]*(images?|mask)\s*", key, re.IGNORECASE) for key in request):
            raise ValueError  # we never store a path, and a replay must not open one
        references = tuple(map(_reference, record["references"]))
        index = _whole(record["index"], 0)
        if version == 1 and "mask" in record:  # The model then always saw the whole picture.
            request["mask_padding"] = "all"
        settings = Settings(request, model, grid, _codes(record), references, index, _mask(record))
        return settings, record.get("sha256")
    except (ValueError, TypeError, LookupError, RecursionError):
        raise InputError(f"{name} holds damaged settings.") from None


# The model options in `Settings.model`. Each of them changes the picture.
PRECISION_OPTIONS = ("dtype", "quantize", "kv_cache")


def adapters_in(model: dict[str, Any]) -> list[dict[str, Any]]:
    """The adapters in `Settings.model`, which may be a stranger's."""
    records = model["lora"] if isinstance(model.get("lora"), list) else []
    return [one for one in records if isinstance(one, dict)]


def describe_adapters(model: dict[str, Any]) -> str:
    """`NAME:SCALE (DIGEST)` for each adapter in `Settings.model`."""
    named = adapters_in(model)
    text = ", ".join(f"{one.get('name')}:{one.get('scale')} ({one.get('digest')})" for one in named)
    return text[:1000]


def to_parameters(settings: Settings, size: tuple[int, int]) -> str:
    """AUTOMATIC1111's layout: the prompt, the negative prompt, and one line of `Key: value`.

    Its readers want three pairs or more, and many find that line by its leading `Steps:`.
    """
    request = settings.request
    pairs = {
        "Steps": settings.grid.codes,
        "Sampler": "Autoregressive",
        "CFG scale": request.get("guidance"),
        "Seed": request.get("seed"),
        "Size": f"{size[0]}x{size[1]}",
        "Model": _public(settings.model).get("name"),
        "Task": request.get("task"),
        "Top-k": request.get("top_k"),
        "Top-p": request.get("top_p"),
        "Temperature": request.get("temperature"),
        "Logits processor": request.get("logits_processor"),
        "Version": f"emu-gen {__version__}",
    }
    lines = [_hide_keys(request.get("prompt", ""))]
    if negative := request.get("negative_prompt"):
        lines.append(f"Negative prompt: {_hide_keys(negative)}")
    lines.append(", ".join(f"{k}: {_quote(v)}" for k, v in pairs.items() if v is not None))
    return "\n".join(lines)


def _hide_keys(prompt: str) -> str:
    """That layout has no escapes, so an invisible word joiner hides a line that looks like ours."""
    lines = prompt.replace("\0", " ").split("\n")  # PNG text cannot hold a NUL
    keys = ("Negative prompt:", "Steps:")
    return "\n".join(f"\u2060{line}" if line.lstrip().startswith(keys) else line for line in lines)


def _quote(value: Any) -> str:
    text = f"{value:g}" if isinstance(value, float) else str(value)
    return json.dumps(text, ensure_ascii=False) if re.search(r'[,:"\n]', text) else text


def _public(model: dict[str, Any]) -> dict[str, Any]:
    """A model in a folder is named by the folder alone: a path gives away the user's name."""
    name = str(model.get("name", ""))
    if not name or (re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not os.path.lexists(name)):
        return model
    folder = re.split(r"[/\\]", name.rstrip("/\\"))[-1]
    return model | {"name": folder.encode(errors="replace").decode()}


def _pack(codes: tuple[int, ...]) -> str:
    raw = b"".join(int(code).to_bytes(_CODE_BYTES, "little") for code in codes)
    return base64.b64encode(raw).decode()


def _reference_record(reference: StoredReference) -> dict[str, Any]:
    record = {"grid": reference.grid, "digest": reference.digest, "codes": _pack(reference.codes)}
    return {key: value for key, value in record.items() if value}


def _reference(record: Any) -> StoredReference:
    grid, digest = _grid(record["grid"]), record.get("digest")
    if digest is not None and not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise ValueError
    return StoredReference(grid, digest, _codes(record))


def _mask(record: Any) -> StoredMask | None:
    for key in ("mask", "encrypted_mask"):
        if key in record:
            return StoredMask(base64.b64decode(record[key], validate=True), key != "mask")
    return None


def _codes(record: Any) -> tuple[int, ...]:
    if "codes" not in record:
        return ()
    grid, raw = _grid(record["grid"]), base64.b64decode(record["codes"], validate=True)
    if len(raw) != grid.codes * _CODE_BYTES:
        raise ValueError
    starts = range(0, len(raw), _CODE_BYTES)
    return tuple(int.from_bytes(raw[at : at + _CODE_BYTES], "little") for at in starts)


def _grid(sides: Any) -> Grid:
    grid = Grid(*(_whole(side, 1) for side in sides))
    if max(grid) > MAX_SIDE:
        raise ValueError
    return grid


def _whole(value: Any, low: int) -> int:
    if type(value) is not int or value < low:
        raise ValueError
    return value
