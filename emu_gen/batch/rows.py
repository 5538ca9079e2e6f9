"""Entries, judged: each becomes a `Request` with its place in the batch."""

import contextlib
import difflib
import hashlib
import json
import logging
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from emu_gen.batch.entries import COLUMNS, Entry, Faults, Place, column_name
from emu_gen.batch.prompt_file import read_entries
from emu_gen.errors import InputError, OptionError
from emu_gen.io import files, values
from emu_gen.request import SEEDS, Request, overlay
from emu_gen.tasks import SINGLE_IMAGE, TASKS

log = logging.getLogger("emu_gen")

INCIDENTAL = ("seed", "window")  # each sample has its own seed, and the window changes only speed
read_count = values.whole(1, 10_000)


@dataclass(frozen=True, slots=True)
class Row:
    index: int
    place: Place
    request: Request  # with a seed only if the row names one
    offset: int  # what it adds to the batch's seed otherwise
    count: int
    id: str | None
    digest: bytes  # of all that decides its pictures, apart from the seed
    data: dict[str, Any] | None  # the columns that are no options
    text: str | None  # the entry as one line of JSON, where the layout needs it

    def seed(self, sample: int, batch_seed: int) -> int:
        own = self.request.seed
        return ((batch_seed + self.offset if own is None else own) + sample) % SEEDS

    def sample(self, number: int, batch_seed: int) -> Request:
        return replace(self.request, seed=self.seed(number, batch_seed))


@dataclass(frozen=True)
class Reading:
    """What the command says about all rows."""

    defaults: Mapping[str, Any]  # options of a request, without the seed
    count: int = 1
    keep: tuple[str, ...] = ()  # columns that are data
    verbatim: bool = False  # keeps every unknown column, and each entry's own text

    def __post_init__(self) -> None:
        """So that a bad flag is one fault, and not one for each row."""
        Request.from_options({**self.defaults, "prompt": "any", "task": "story"})
        try:
            values.one_of(TASKS)(self.defaults.get("task", "t2i"))
        except ValueError as error:
            raise OptionError("task", str(error)) from None


def read_rows(path: Path, reading: Reading, faults: Faults) -> list[Row]:
    """The rows that are sound. What is wrong with the others goes to `faults`."""
    reader, rows = _Reader(path, reading, faults), []
    for index, entry in enumerate(read_entries(path, faults)):
        try:
            rows.append(reader.row(index, entry))
        except InputError as error:
            faults.add(entry.place, error)
    if not rows and not faults:
        raise InputError(f"{path} holds no prompts")
    if unused := [name for name in reading.keep if column_name(name) not in reader.seen]:
        log.warning("--keep: no row has a value under %s.", ", ".join(unused))
    if reader.unknown:
        log.info("Kept as data, with no effect on the pictures: %s.", ", ".join(reader.unknown))
    return rows


class _Reader:
    def __init__(self, path: Path, reading: Reading, faults: Faults) -> None:
        self._reading, self._faults = reading, faults
        # A pipe has no folder of its own.
        self._folder = path.parent if path.is_file() else path if path.is_dir() else Path()
        self._kept = {column_name(name) for name in reading.keep}
        self._contents: dict[Path, str] = {}
        self._next_offset: dict[bytes, int] = {}
        self.seen: set[str] = set()
        self.unknown: dict[str, None] = {}

    def row(self, index: int, entry: Entry) -> Row:
        fields = {"prompt": entry.value} if isinstance(entry.value, str) else entry.value
        if not isinstance(fields, dict):
            raise InputError("a row must be a prompt, or `option: value` pairs with a prompt")
        own, data = self._sort_columns(entry.place, fields)
        try:
            count = read_count(own.pop("n", self._reading.count))
        except ValueError as error:
            raise OptionError("n", str(error)) from None
        name = _file_name(own.pop("id", entry.name))
        request = self._request(own)
        digest, offset = self._digest(request), index
        if request.seed is None and (count > 1 or digest in self._next_offset):
            # Seeds overlap from row to row, so a repeated row would repeat its twin's pictures.
            offset = max(index, self._next_offset.get(digest, 0))
            self._next_offset[digest] = offset + count
        text = None
        if self._reading.verbatim:  # a scorer looks for `prompt`, spelled just so
            is_fit = entry.text and isinstance(entry.value, dict) and "prompt" in fields
            text = entry.text if is_fit else json.dumps({**data, "prompt": request.prompt})
        return Row(index, entry.place, request, offset, count, name, digest, data or None, text)

    def _sort_columns(
        self, place: Place, fields: dict[Any, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The options, and the data."""
        own: dict[str, Any] = {}
        data = {}
        for key, value in fields.items():
            self.seen.add(name := column_name(key))
            if name != "prompt" and name in self._kept:
                data[str(key)] = value
            elif name not in COLUMNS and self._reading.verbatim:
                data[str(key)], self.unknown[str(key)] = value, None
            elif name not in COLUMNS:
                self._faults.add(place, _unknown(key))
            elif value is None or (value == "" and name != "negative_prompt"):
                continue
            elif name == "image":
                own["image"] = own.get("image", []) + self._references(value)
            elif name in own:
                raise InputError(f"{name} is given twice")
            else:
                own[name] = value.strip() if isinstance(value, str) else value
        try:
            json.dumps(data, ensure_ascii=False).encode()
        except (TypeError, ValueError):
            raise InputError("a kept column holds something other than text and numbers") from None
        return own, data

    def _request(self, own: dict[str, Any]) -> Request:
        if "prompt" not in own:
            raise InputError("there is no prompt. Give one, or remove the row.")
        if "width" in own or "height" in own:
            if "size" in own or not ("width" in own and "height" in own):
                raise InputError("give width and height together, or size")
            own["size"] = f"{own.pop('width')}x{own.pop('height')}"
        defaults = dict(self._reading.defaults)
        # In a file of mixed tasks, a flag holds for the rows that it can hold for.
        task = str(own.get("task") or defaults.get("task") or "t2i").lower()
        unfit = {"ask": Request.IMAGE_ONLY} | dict.fromkeys(SINGLE_IMAGE, ("max_images",))
        for name in unfit.get(task, ()):
            defaults.pop(name, None)
        return Request.from_options(overlay(defaults, own))

    def _references(self, value: Any) -> list[Path]:
        if isinstance(value, str):
            whole = os.path.lexists(self._locate(value))
            value = [value] if whole else re.split(r"[|;\n]", value)
        if not isinstance(value, list) or not all(isinstance(one, str) for one in value):
            raise OptionError("image", "must be a path, or a list of paths")
        return [self._locate(one) for one in value if one.strip()]

    def _locate(self, name: str) -> Path:
        """Also as Windows writes a path, and as its `Copy as path` quotes one."""
        spellings = [name.strip(), name.strip().strip('"').replace("\\", "/")]
        paths = [(self._folder / values.path(one)).absolute() for one in spellings]
        return next((path for path in paths if os.path.lexists(path)), paths[0])

    def _digest(self, request: Request) -> bytes:
        """Part of the stored format: if it changed, every earlier batch would be redone."""
        options = request.options()
        for name in INCIDENTAL:
            options.pop(name, None)
        options["images"] = [self._content(Path(str(one))) for one in request.images]
        return hashlib.sha256(json.dumps(options, sort_keys=True).encode()).digest()[:16]

    def _content(self, path: Path) -> str:
        """By its bytes, so that a moved reference is the same and a retouched one is not."""
        if path not in self._contents:
            data = files.read_bytes(path, 2048 * files.MIB)
            self._contents[path] = hashlib.sha256(data).hexdigest()
        return self._contents[path]


def _unknown(key: object) -> str:
    if key in ("tag", "include", "exclude"):
        return "tag, include and exclude are GenEval's. Add --layout geneval, or --keep for each."
    keep = f"If it is just data, add --keep {shlex.quote(str(key))}."
    if close := difflib.get_close_matches(column_name(key), COLUMNS, n=1, cutoff=0.7):
        return f"unknown column {key!r}. Did you mean {close[0]}? {keep}"
    if len(str(key).split()) > 1:  # YAML reads `- a sign: OPEN` as a pair
        return f"unknown column {key!r}. {keep} If it is part of a prompt, put that in quotes."
    return f"unknown column {key!r}. {keep} The columns are: {', '.join(COLUMNS)}."


def _file_name(value: Any) -> str | None:
    if value is None:
        return None
    name = str(value).strip()
    with contextlib.suppress(UnicodeEncodeError):
        is_plain = re.fullmatch(r'[^./\\:*?"<>|\0-\x1f][^/\\:*?"<>|\0-\x1f]*', name)
        if type(value) in (str, int) and is_plain and len(os.fsencode(name)) <= 150:
            return name
    raise OptionError(
        "id",
        f"names the row's files, and {name[:40]!r} cannot: use up to 150 bytes, none of "
        '/ \\ : * ? " < > |, and no dot at the start. If it is just data, add --keep id.',
    )
