"""Validates the raw rows of a prompt file, and turns each into a `Request`."""

import hashlib
import itertools
import json
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from emu_gen.batch import columns, names, sweeps
from emu_gen.batch.adapters import VariedAdapter
from emu_gen.batch.mask_folder import MaskFolder
from emu_gen.batch.prompt_files import read_raw_rows
from emu_gen.batch.rows import (
    MAX_OUTPUTS,
    NOT_IN_DIGEST,
    PromptRow,
    RowOptions,
    read_content,
    read_count,
)
from emu_gen.defaults import overlay, with_defaults
from emu_gen.errors import InputError, OptionError
from emu_gen.io import values
from emu_gen.io.option_names import SIDES, join_sides, normalise
from emu_gen.request import Request
from emu_gen.tables import RawRow, paths
from emu_gen.tables.rows import Location, RowErrors

log = logging.getLogger("emu_gen")

_EDIT_ONLY = ("mask", "extend", "keep_size")


def read_rows(path: Path | None, options: RowOptions, errors: RowErrors) -> list[PromptRow]:
    """Returns the valid rows. The errors of the others go to `errors`."""
    raws = list(itertools.islice(read_raw_rows(path, options, errors), MAX_OUTPUTS + 1))
    combinations = list(sweeps.combinations(options.axes))
    too_many = InputError(
        f"{errors.source} gives more than the limit of {MAX_OUTPUTS:,} outputs, counting -n and "
        "--vary. Split it into several batches."
    )
    if len(raws) * len(combinations) > MAX_OUTPUTS:
        raise too_many
    parser, rows, outputs = _RowParser(path, options), [], 0
    for index, raw in enumerate(raws):  # hiding a row changes no other row's name or seed
        written = {"id": "id"}  # An id can also come from a file's name, and never from a flag.
        try:
            rows += parser.parse(index + raw.hidden_above, raw, combinations, written)
        except InputError as error:
            errors.add(raw.location, error, written)
        else:
            if (outputs := outputs + rows[-1].count * len(combinations)) > MAX_OUTPUTS:
                raise too_many
    if not raws and not errors:
        raise InputError(f"{path} holds no prompts")
    parser.report_columns(errors)
    return rows


class _RowParser:
    def __init__(self, path: Path | None, options: RowOptions) -> None:
        self._options = options
        # A pipe has no folder.
        self._folder = path.absolute().parent if path and path.is_file() else Path.cwd()
        masks = options.defaults.get("mask")
        self._masks = MaskFolder(masks) if masks and masks.is_dir() else None
        self._adapters = {k: v for axis in options.axes for k, v in axis.adapters.items()}
        self._hashes: dict[Path, str] = {}
        self._namings: dict[object, dict[str, str]] = {}  # Rows with the same columns share one.
        self._next_offset: dict[bytes, int] = {}
        self._meanings: dict[str, tuple[list[str], bool]] = {}  # by column: options, and is data
        self._unknown: dict[str, Any] = {}  # a value from each unknown column
        self._unknown_at: dict[str, list[Location]] = {}
        self._unused_pictures: dict[str, None] = {}  # columns that name pictures, in rows with none
        self._uses_prompt_flag = self._has_edits = self._has_masks = self._has_blends = False

    def parse(
        self,
        index: int,
        raw: RawRow,
        combinations: list[sweeps.Combination],
        written: dict[str, str],
    ) -> list[PromptRow]:
        """Adds to `written` the file's name for each option that the row sets, even if it fails."""
        own, data = self._sort_columns(raw, written)
        count = values.read_value("n", own.pop("n", self._options.count or 1), read_count)
        name = names.read_id(own.pop("id", raw.name))
        self._uses_prompt_flag |= "prompt" not in own
        if "prompt" not in own and not self._options.has_prompt:
            keys = [*data, *itertools.islice(self._unknown, 100)]
            remedy = columns.prompt_advice(keys) if keys else "Give one, or remove the row."
            raise InputError(f"there is no prompt. {remedy}")
        own = join_sides(own)
        if sides := [written[side] for side in SIDES if side in written]:
            written["size"] = " and ".join(sides)
        written |= {axis.option: f"--vary {axis.option}" for axis in self._options.axes}
        named = self._namings.setdefault(tuple(written.items()), written)
        rows: list[PromptRow] = []
        for varied in combinations:
            changed = dict(varied)
            adapter = self._adapters[changed.pop("lora")] if self._adapters else None
            request = self._request(overlay(own, changed))
            references = tuple(self._hash(Path(str(one))) for one in request.images)
            mask = None if request.mask is None else self._hash(Path(str(request.mask)))
            digest = _digest(request, references, mask, varied, adapter)
            # A row's combinations share its seed, so that only the varied options differ.
            offset = rows[0].offset if rows else self._offset(index, request, digest, count)
            row = PromptRow(
                index=index,
                location=raw.location,
                request=request,
                offset=offset,
                count=count,
                id=name,
                digest=digest,
                hashes=(*references, mask) if mask else references,
                columns=named,
                data=data or None,
                text=_as_json(raw, data, request) if self._options.verbatim else None,
                varied=varied,
                adapter=adapter,
            )
            rows.append(row)
        return rows

    def _offset(self, index: int, request: Request, digest: bytes, count: int) -> int:
        if request.seed is not None or (count == 1 and digest not in self._next_offset):
            return index
        # The seeds of neighbouring rows overlap, so identical rows would repeat pictures.
        offset = max(index, self._next_offset.get(digest, 0))
        self._next_offset[digest] = offset + count
        return offset

    def _sort_columns(
        self, raw: RawRow, written: dict[str, str]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Splits a row into its options and its data."""
        if isinstance(raw.value, str):
            return {"prompt": raw.value.strip()} if raw.value else {}, {}
        if not isinstance(raw.value, dict):
            raise InputError("a row must be a prompt, or `option: value` pairs with a prompt")
        own: dict[str, Any] = {}
        data, pictures = {}, []
        for key, value in zip(map(str, raw.value), raw.value.values(), strict=True):
            if key not in self._meanings:
                known = self._options.columns
                self._meanings[key] = known.options(key), known.is_data(key)
            options, is_data = self._meanings[key]
            if not options and not is_data:
                self._unknown.setdefault(key, value)
                self._unknown_at.setdefault(key, []).append(raw.location)
            if not options:
                data[key] = value
            if (is_data or options == ["id"]) and paths.is_picture(value):
                pictures.append(key)
            for name in options:
                if value is None or (value == "" and name != "negative_prompt"):
                    continue
                if name in own and name != "image":
                    raise InputError(f"{name} is given twice, under {written[name]} and {key}")
                earlier = [written[name]] if name in own else []
                written[name] = key  # An error in this cell names this column alone.
                self._set(own, name, value)
                written[name] = " and ".join([*earlier, key])
        if "image" not in own and "image" not in self._options.defaults:
            self._unused_pictures |= dict.fromkeys(pictures)
        try:
            json.dumps(data, ensure_ascii=False).encode()
        except (TypeError, ValueError):
            raise InputError("a kept column holds something other than text and numbers") from None
        return own, data

    def _set(self, own: dict[str, Any], name: str, value: Any) -> None:
        if name == "image":
            own["image"] = own.get("image", []) + self._read(name, value, paths.locate_all)
        elif name == "mask":
            own[name] = self._read(name, value, paths.locate)
        else:
            own[name] = value.strip() if isinstance(value, str) else value

    def _read(self, name: str, cell: Any, locate: Callable[[Any, Path], Any]) -> Any:
        return values.read_value(name, cell, lambda cell: locate(cell, self._folder))

    def _request(self, own: dict[str, Any]) -> Request:
        # In a file of mixed tasks, a flag applies only to the rows whose task accepts it.
        request = Request.from_options(with_defaults(own, self._options.defaults, shape_edits=True))
        if self._masks and request.mask and "mask" not in own:
            request = replace(request, mask=self._masks.mask_for(Path(str(request.images[0]))))
        if request.mask_mode and request.mask is None and "mask_mode" not in own:
            request = replace(request, mask_mode=None)
        if request.mask_padding is not None and not (request.is_blended or "mask_padding" in own):
            request = replace(request, mask_padding=None)
        self._has_edits |= request.task == "x2i" or request.is_redo
        self._has_masks |= request.mask is not None
        self._has_blends |= request.is_blended
        return request

    def _hash(self, path: Path) -> str:
        """Of the bytes, so that moving a picture changes nothing and editing it does."""
        if path not in self._hashes:
            self._hashes[path] = read_content(path).hash
        return self._hashes[path]

    def report_columns(self, errors: RowErrors) -> None:
        """What shows only once every row has been read."""
        if self._masks:
            self._masks.check_complete()
        given, seen = self._options.columns, {normalise(key) for key in self._meanings}
        if absent := [theirs for _, theirs in given.renamed if normalise(theirs) not in seen]:
            listed = ", ".join(itertools.islice(self._meanings, 20)) or "none"
            cause = f"no row has a value under {', '.join(absent)}. The file's columns: {listed}."
            raise OptionError("column", cause)
        seen |= {columns.column_name(key) for key in self._meanings}
        if unused := [name for name in given.keep if normalise(name) not in seen]:
            log.warning("--keep: no row has a value under %s.", ", ".join(unused))
        if doubtful := {} if self._options.verbatim else given.doubtful(self._unknown):
            cause = columns.describe_unknown(doubtful)
            for location in {at for key in doubtful for at in self._unknown_at[key]}:
                errors.add(location, cause)
        if errors:
            return
        if self._unknown:
            kept = ", ".join(itertools.islice(self._unknown, 20))
            log.info("Kept as data, with no effect on the pictures: %s.", kept)
        for name in _EDIT_ONLY:
            if name in self._options.defaults and not self._has_edits:
                raise OptionError(name, "applies to edits, and no row has a picture to edit")
        if "mask_mode" in self._options.defaults and not self._has_masks:
            log.warning("--mask-mode has no effect, because no row has a mask.")
        if "mask_padding" in self._options.defaults and not self._has_blends:
            log.warning("--mask-padding has no effect, because no row has a mask.")
        if "prompt" in self._options.defaults and not self._uses_prompt_flag:
            log.warning("--prompt has no effect, because every row has a prompt of its own.")
        for key in self._unused_pictures:
            log.warning(
                "The column %s names pictures, but the rows have no reference and are drawn from "
                "text alone. To edit those pictures, add %s.",
                *(key, columns.column_flag("image", key)),
            )


def _digest(
    request: Request,
    references: tuple[str, ...],
    mask: str | None,
    varied: sweeps.Combination,
    adapter: VariedAdapter | None,
) -> bytes:
    """Part of the stored format: if it changed, every earlier batch would be made again."""
    options = {name: one for name, one in request.options().items() if name not in NOT_IN_DIGEST}
    options["images"] = references
    if "logprobs" in dict(varied):  # as emu-gen 0.1.0 had it
        options["logprobs"] = request.logprobs
    if mask:
        options["mask"] = mask
    if adapter:
        options["lora"] = adapter.identity
    return hashlib.sha256(json.dumps(options, sort_keys=True).encode()).digest()[:16]


def _as_json(raw: RawRow, data: dict[str, Any], request: Request) -> str:
    """The row's own line if it has one with `prompt` spelled just so, as a scorer expects."""
    if raw.text and isinstance(raw.value, dict) and "prompt" in raw.value.keys() - data.keys():
        return raw.text
    return json.dumps({**data, "prompt": request.prompt})
