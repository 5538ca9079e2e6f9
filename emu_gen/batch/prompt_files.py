"""The raw rows of a prompt file, of a folder of `.txt` files, or of a folder of pictures."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from emu_gen import tables
from emu_gen.batch import names
from emu_gen.batch.columns import prompt_advice
from emu_gen.batch.rows import RowOptions
from emu_gen.errors import InputError
from emu_gen.io import files, scripts
from emu_gen.io.text import decode_text, guess_encodings
from emu_gen.tables import RawRow, RowErrors, Schema, delimited, documents
from emu_gen.tables.headers import TableHeader
from emu_gen.tables.paths import is_picture

log = logging.getLogger("emu_gen")

_FENCED = re.compile(r"(\s*)```\w*(\n.*\n)```", re.DOTALL)
_MARKDOWN = re.compile(r"^(#+ |```|\| )", re.MULTILINE)
_ONE_A_LINE = "For one prompt a line, use a .txt file."


def read_raw_rows(path: Path | None, options: RowOptions, errors: RowErrors) -> Iterator[RawRow]:
    """An error in one row goes to `errors`. An error that spoils the whole file is raised."""
    if path is None:  # the flags give the only row
        return iter([RawRow("--prompt", {})])
    if path.is_dir():
        return _read_folder(path, options, errors)
    suffix, schema = tables.suffix_of(path), prompt_schema(options)
    if suffix in tables.WORKBOOK_SUFFIXES:
        return tables.read_table(path, schema, errors)
    text = _read_text(path, suffix, options.encoding)
    if suffix in tables.TEXT_SUFFIXES or documents.looks_like_json(text):
        return tables.parse_table(text, path, schema, errors)
    lines = text.split("\n")  # not splitlines, which also breaks at marks that a prompt may hold
    if (header := delimited.find_header(lines, schema)) and _is_header(header, lines, options):
        log.info("%s has a header on line %d, so it is read as a table.", path, header.index + 1)
        return delimited.read_lines(lines, header, errors)
    return (RawRow(number, line) for number, line in enumerate(lines, 1) if line.strip())


def prompt_schema(options: RowOptions) -> Schema:
    def advice(cells: list[str]) -> str:
        add_header = f"{prompt_advice(cells)} Otherwise add a header. " if cells else ""
        return add_header + _ONE_A_LINE

    renamed = dict(options.columns.renamed).get("prompt")
    return Schema("prompt", options.columns.options, advice, renamed, options.has_prompt)


def _is_header(header: TableHeader, lines: list[str], options: RowOptions) -> bool:
    """Excel saves tables as .txt too. But `a quick, prompt, polite waiter` is a prompt."""
    cells, columns = [name for name in header.names if name], options.columns
    if len(cells) == 1:
        return not any(line.strip() for line in lines[: header.index])
    is_known = all(columns.options(cell) or columns.is_data(cell) for cell in cells)
    return header.delimiter == "\t" or is_known or bool(columns.renamed)


def _read_text(path: Path, suffix: str, encoding: str | None) -> str:
    """Refuses the kinds of file whose lines would otherwise be taken for prompts."""
    if suffix in (".xls", ".ods", ".numbers", ".parquet"):
        raise InputError(f"{path}: {suffix} files are not read. Export the table as CSV or .xlsx.")
    if is_picture(path.name):
        raise InputError(f"{path} is a picture. Give its folder, or give it as --image.")
    text = files.read_text(path, encoding=encoding)
    if fenced := _FENCED.fullmatch(text.rstrip()):  # as copied from a chat. Line numbers stay
        text = fenced[1] + fenced[2]
    if text.startswith("{\\rtf"):
        raise InputError(f"{path} is rich text. Save it as plain text.")
    if path.suffix.lower() == ".md" and _MARKDOWN.search(text):
        raise InputError(f"{path} is a Markdown document. {_ONE_A_LINE}")
    scripts.refuse(path, text, "Put the prompts in a .txt, .csv, .json or .yaml file.")
    return text


def _read_folder(folder: Path, options: RowOptions, errors: RowErrors) -> Iterator[RawRow]:
    found = files.list_folder(folder)
    pictures = [path for path in found if is_picture(path.name) and not path.is_dir()]
    if mask := options.defaults.get("mask"):  # it may lie among the pictures
        pictures = [path for path in pictures if path.resolve() != mask.resolve()]
    if options.has_prompt:
        if not pictures:
            raise InputError(f"{folder} has no pictures to edit. Its subfolders are not searched.")
        _note_skipped(folder, "pictures", pictures, found)
        return _picture_rows(pictures, options)
    if texts := [path for path in found if path.suffix.lower() == ".txt"]:
        _note_skipped(folder, ".txt files", texts, found)
        return _text_rows(folder, texts, options, errors)
    remedy = "To edit its pictures, add --prompt TEXT" if pictures else "Give a prompt file"
    raise InputError(f"{folder} has no .txt files. {remedy}.")


def _note_skipped(folder: Path, kind: str, used: list[Path], found: list[Path]) -> None:
    if skipped := set(found) - set(used):
        log.info(
            "Only the %s in %s are read: %d of %d entries, and not %s.",
            *(kind, folder, len(used), len(found), min(skipped).name),
        )


def _text_rows(
    folder: Path, paths: list[Path], options: RowOptions, errors: RowErrors
) -> Iterator[RawRow]:
    contents = {}
    for path in paths:
        try:
            contents[path] = files.read_bytes(path)
        except InputError as error:
            errors.add(path.name, error)
    guessed = {} if options.encoding else guess_encodings(contents, str(folder))
    for path, data in contents.items():
        try:
            text = decode_text(data, str(path), options.encoding or guessed.get(path))
            yield RawRow(path.name, text, name=path.stem)
        except InputError as error:
            errors.add(path.name, error)


def _picture_rows(paths: list[Path], options: RowOptions) -> Iterator[RawRow]:
    """Each picture is its row's first reference, and those of `--image` follow it."""
    others = [str(path) for path in options.defaults.get("image", [])]
    stems = Counter(names.id_from_file_name(path.stem).casefold() for path in paths)
    for path in paths:
        name = names.id_from_file_name(path.stem)
        if stems[name.casefold()] > 1:  # as for a.jpg and a.heic
            name = names.id_from_file_name(f"{path.stem}-{path.suffix[1:]}")
        yield RawRow(path.name, {"image": [str(path.absolute()), *others]}, name=name)
