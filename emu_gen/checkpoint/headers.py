"""Which tensors a folder holds and where, from the headers of its safetensors files."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from emu_gen.checkpoint.source import LFS_ADVICE, LFS_POINTER, ModelSource, size_text, some
from emu_gen.errors import CheckpointError

INDEX = "model.safetensors.index.json"
# Under the usual name, transformers would load a converted folder, with random weights.
CONVERTED_INDEX = "emu_gen.index.json"
SINGLE = "model.safetensors"
DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "BOOL": torch.bool,
}
_FIRST_READ = 2**16  # holds the whole header of each released file, so one request is enough
_HEADER_LIMIT = 100_000_000  # the limit of the safetensors format


class StoredTensor(NamedTuple):
    """Where a tensor is stored, and in what form."""

    file: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int  # of its first byte in the file

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass
class Contents:
    entries: dict[str, StoredTensor] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    # The tensors that the index puts in unreadable shards. None if even their names are unknown.
    unread: set[str] | None = None


class _BadFile(CheckpointError):
    def __init__(self, where: str, fault: str, detail: str = "") -> None:
        super().__init__(f"{where} is {fault.format(detail)}")
        self.fault, self.detail = fault, detail


def read_contents(source: ModelSource) -> Contents:
    """Reads the headers of every shard, or of the single file."""
    try:
        index = _read_index(source)
    except CheckpointError as error:
        return Contents(problems=[error.message])
    shards = sorted(set(index.values())) if index else [SINGLE]
    contents = Contents()
    faults: dict[str, list[str]] = {}  # shards that have the same fault share one message
    lost = set()
    with ThreadPoolExecutor(8) as pool:
        headers = {shard: pool.submit(read_header, source, shard) for shard in shards}
    for shard, header in headers.items():
        try:
            entries = header.result()
        except _BadFile as error:
            faults.setdefault(error.fault, []).append(shard + error.detail)
            lost.add(shard)
            continue
        if twice := [name for name in entries if name in contents.entries]:
            contents.problems.append(
                f"{source.where(shard)} repeats {some(twice)} of another shard. Take all shards "
                "from the same release."
            )
        contents.entries |= entries
    for fault, names in faults.items():
        verb = "is" if len(names) == 1 else "are each"
        contents.problems.append(f"{source.where()}: {some(names)} {verb} {fault}")
    if index or not lost:
        contents.unread = {name for name, shard in index.items() if shard in lost}
    return contents


def _read_index(source: ModelSource) -> dict[str, str]:
    """Each tensor's shard. Empty for a single file."""
    if listing := next((name for name in (CONVERTED_INDEX, INDEX) if name in source.files), None):
        index = source.read_json(listing).get("weight_map")
        if not (isinstance(index, dict) and index and all(type(s) is str for s in index.values())):
            raise CheckpointError(f"{source.where(listing)} has no weight_map. Download it again.")
        if SINGLE in source.files and SINGLE not in index.values():  # transformers would take it
            raise CheckpointError(
                f"{source.where()} holds two sets of weights: {SINGLE}, and the shards of "
                f"{listing}. Move one of these two files to another folder."
            )
        return index
    if SINGLE in source.files:
        return {}
    if any(name.endswith(".safetensors") for name in source.files):
        raise CheckpointError(
            f"{source.where(INDEX)} is missing, or for a converted folder {CONVERTED_INDEX}. "
            f"{source.remedy()}"
        )
    if pickles := [name for name in source.files if name.endswith((".bin", ".pt", ".pth"))]:
        raise CheckpointError(
            f"{source.where()} has its weights as pickles ({some(pickles, 1)}), and only "
            "safetensors are loaded. Use the released files."
        )
    raise CheckpointError(
        f"{source.where()} has no weights: {INDEX} or {SINGLE} is missing. {source.remedy()}"
    )


def read_header(source: ModelSource, file: str) -> dict[str, StoredTensor]:
    """Raises unless the file is whole. Of a file on the hub, only the first bytes are fetched."""
    where = source.where(file)
    if file not in source.files:
        raise _BadFile(where, f"missing. {source.remedy()}")
    size, start = source.size(file), source.read_start(file, _FIRST_READ)
    if start.startswith(LFS_POINTER):
        raise _BadFile(where, LFS_ADVICE)
    if start.startswith(b"GGUF"):
        raise _BadFile(where, "a GGUF file, which is for llama.cpp. Use the released files.")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise _BadFile(where, "a web page, not the weights. Download the file that it links to.")
    cut_off, damaged = "cut off. Download it again.", "damaged. Download it again."
    data = 8 + int.from_bytes(start[:8], "little")
    if data > _HEADER_LIMIT:
        raise _BadFile(where, damaged)
    if size < data:
        raise _BadFile(where, cut_off, f" ({size_text(size)})")
    if data > len(start):
        start = source.read_start(file, data)
    try:
        header = json.loads(start[8:data])
        header.pop("__metadata__", None)
        entries = {name: _entry(file, data, fields) for name, fields in header.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise _BadFile(where, damaged) from None
    end = max((entry.offset + entry.nbytes for entry in entries.values()), default=data)
    if size < end:
        raise _BadFile(where, cut_off, f" ({size:,} of {end:,} bytes)")
    if size > end:  # as when a download was resumed from the wrong place
        raise _BadFile(where, damaged, f" ({size:,} bytes, not {end:,})")
    return entries


def _entry(file: str, data: int, fields: dict[str, Any]) -> StoredTensor:
    start, end = fields["data_offsets"]
    entry = StoredTensor(file, DTYPES[fields["dtype"]], tuple(fields["shape"]), data + start)
    counts = (start, end, *entry.shape)
    if not all(type(n) is int and n >= 0 for n in counts) or end - start != entry.nbytes:
        raise ValueError
    return entry
