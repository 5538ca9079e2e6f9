"""Validates the raw rows of a prompt file, and turns each into a `Request`."""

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

from emu_gen.batch.columns import COLUMNS, column_name
from emu_gen.batch.readers import RawRow
from emu_gen.batch.readers.source import read_source
from emu_gen.batch.row_errors import Place, RowErrors
from emu_gen.errors import InputError, OptionError
from emu_gen.io import files, values
from emu_gen.request import SEEDS, Request, overlay
from emu_gen.tasks import SINGLE_IMAGE, TASKS

log = logging.getLogger("emu_gen")

NOT_IN_DIGEST = ("seed", "window")  # each sample has its own seed; the window is a speed setting
read_count = values.whole(1, 10_000)


@dataclass(frozen=True, slots=True)
class PromptRow:
    index: int
    place: Place
    request: Request  # with a seed only if the row names one
    offset: int  # added to the batch's seed if the row names none
    count: int
    id: str | None
    digest: bytes  # of everything that affects its pictures, except the seed
    data: dict[str, Any] | None  # the columns that are no options
    text: str | None  # the row as one line of JSON, where the layout needs it

    def seed(self, sample: int, batch_seed: int) -> int:
        own = self.request.seed
        return ((batch_seed + self.offset if own is None else own) + sample) % SEEDS

    def sample(self, number: int, batch_seed: int) -> Request:
        return replace(self.request, seed=self.seed(number, batch_seed))


@dataclass(frozen=True)
class RowOptions:
    """The command's options that apply to every row."""

    defaults: Mapping[str, Any]  # options of a request, without the seed
    count: int | None = None
    keep: tuple[str, ...] = ()  # columns that are data
    verbatim: bool = False  # keeps every unknown column, and each row's own text
    encoding: str | None = None

    def __post_init__(self) -> None:
        """Checks the flags now, so that a bad one is not reported for every row."""
        Request.from_options({**self.defaults, "prompt": "any", "task": "story"})
        try:
            values.one_of(TASKS)(self.defaults.get("task", "t2i"))
        except ValueError as error:
            raise OptionError("task", str(error)) from None


def read_rows(path: Path, options: RowOptions, errors: RowErrors) -> list[PromptRow]:
    """Returns the valid rows. The errors of the others go to `errors`."""
    parser, rows = _RowParser(path, options, errors), []
    for index, raw in enumerate(read_source(path, options.encoding, errors)):
        try:
            rows.append(parser.row(index, raw))
        except InputError as error:
            errors.add(raw.place, error)
    if not rows and not errors:
        raise InputError(f"{path} holds no prompts")
    if unused := [name for name in options.keep if column_name(name) not in parser.seen]:
        log.warning("--keep: no row has a value under %s.", ", ".join(unused))
    if parser.unknown:
        log.info("Kept as data, with no effect on the pictures: %s.", ", ".join(parser.unknown))
    return rows


class _RowParser:
    def __init__(self, path: Path, options: RowOptions, errors: RowErrors) -> None:
        self._options, self._faults = options, errors
        # A pipe has no folder of its own.
        self._folder = path.parent if path.is_file() else path if path.is_dir() else Path()
        self._kept = {column_name(name) for name in options.keep}
        self._contents: dict[Path, str] = {}
        self._next_offset: dict[bytes, int] = {}
        self.seen: set[str] = set()
        self.unknown: dict[str, None] = {}

    def row(self, index: int, raw: RawRow) -> PromptRow:
        fields = {"prompt": raw.value} if isinstance(raw.value, str) else raw.value
        if not isinstance(fields, dict):
            raise InputError("a row must be a prompt, or `option: value` pairs with a prompt")
        own, data = self._sort_columns(raw.place, fields)
        try:
            count = read_count(own.pop("n", self._options.count or 1))
        except ValueError as error:
            raise OptionError("n", str(error)) from None
        name = _file_name(own.pop("id", raw.name))
        request = self._request(own)
        digest, offset = self._digest(request), index
        if request.seed is None and (count > 1 or digest in self._next_offset):
            # The seeds of neighbouring rows overlap, so identical rows would repeat pictures.
            offset = max(index, self._next_offset.get(digest, 0))
            self._next_offset[digest] = offset + count
        text = None
        if self._options.verbatim:  # a scorer looks for `prompt`, spelled just so
            is_fit = raw.text and isinstance(raw.value, dict) and "prompt" in fields
            text = raw.text if is_fit else json.dumps({**data, "prompt": request.prompt})
        return PromptRow(index, raw.place, request, offset, count, name, digest, data or None, text)

    def _sort_columns(
        self, place: Place, fields: dict[Any, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Splits a row into its options and its data."""
        own: dict[str, Any] = {}
        data = {}
        for key, value in fields.items():
            self.seen.add(name := column_name(key))
            if name != "prompt" and name in self._kept:
                data[str(key)] = value
            elif name not in COLUMNS and self._options.verbatim:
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
        defaults = dict(self._options.defaults)
        # In a file of mixed tasks, a flag applies only to the rows whose task accepts it.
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
        """Also accepts backslashes, and the quotes that Windows' `Copy as path` adds."""
        spellings = [name.strip(), name.strip().strip('"').replace("\\", "/")]
        paths = [(self._folder / values.path(one)).absolute() for one in spellings]
        return next((path for path in paths if os.path.lexists(path)), paths[0])

    def _digest(self, request: Request) -> bytes:
        """Part of the stored format: if it changed, every earlier batch would be redone."""
        options = request.options()
        for name in NOT_IN_DIGEST:
            options.pop(name, None)
        options["images"] = [self._content(Path(str(one))) for one in request.images]
        return hashlib.sha256(json.dumps(options, sort_keys=True).encode()).digest()[:16]

    def _content(self, path: Path) -> str:
        """A hash of the bytes, so that moving a reference changes nothing and editing it does."""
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
