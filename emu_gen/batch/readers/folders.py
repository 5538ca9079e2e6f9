"""A folder as rows: one for each `.txt` file, or with `--prompt`, one for each picture."""

import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from emu_gen.batch import names
from emu_gen.batch.readers import RawRow
from emu_gen.batch.row_errors import RowErrors
from emu_gen.batch.rows import RowOptions
from emu_gen.errors import InputError
from emu_gen.io import files

log = logging.getLogger("emu_gen")


def read_folder(folder: Path, options: RowOptions, errors: RowErrors) -> Iterator[RawRow]:
    found = files.list_folder(folder)
    pictures = [path for path in found if names.is_picture(path.name) and not path.is_dir()]
    if mask := options.defaults.get("mask"):  # it may lie among the pictures
        pictures = [path for path in pictures if path.resolve() != mask.resolve()]
    if options.has_prompt:
        if not pictures:
            raise InputError(f"{folder} has no pictures to edit. Its subfolders are not searched.")
        _note_skipped(folder, "pictures", pictures, found)
        return _picture_rows(pictures, options)
    if texts := [path for path in found if path.suffix.lower() == ".txt"]:
        _note_skipped(folder, ".txt files", texts, found)
        return _text_rows(texts, options, errors)
    remedy = "To edit its pictures, add --prompt TEXT" if pictures else "Give a prompt file"
    raise InputError(f"{folder} has no .txt files. {remedy}.")


def _note_skipped(folder: Path, kind: str, used: list[Path], found: list[Path]) -> None:
    if skipped := set(found) - set(used):
        log.info(
            "Only the %s in %s are read: %d of %d entries, and not %s.",
            *(kind, folder, len(used), len(found), min(skipped).name),
        )


def _text_rows(paths: list[Path], options: RowOptions, errors: RowErrors) -> Iterator[RawRow]:
    for path in paths:
        try:
            text = files.read_text(path, encoding=options.encoding)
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
