"""Interleaved examples, from our story folders and from BAAI's `.pb` files."""

import itertools
import json
from pathlib import Path
from typing import Any, get_args

from emu_gen.errors import InputError
from emu_gen.io import files, values
from emu_gen.media import story
from emu_gen.media.story_file import read_story
from emu_gen.stream.parser import TextKind
from emu_gen.training.examples import Example, PictureFile, TextPart


def read_story_file(path: Path, name: str, task: str) -> Example:
    found = read_story(PictureFile(path).read(), str(path))
    pictures = (PictureFile(path, index) for index in itertools.count())
    references = tuple(next(pictures) for _ in found.references)
    answer = tuple(
        next(pictures) if isinstance(part, bytes) else TextPart(part.kind, part.text or "")
        for part in found.parts
    )
    return Example(name, task, found.prompt, references, answer)


def read_story_folder(folder: Path, name: str, task: str) -> Example:
    path = folder / story.SEGMENTS

    def part(segment: dict[str, Any]) -> TextPart | PictureFile:
        if segment["type"] == "image":
            return PictureFile(folder / segment["file"])
        if segment["type"] not in get_args(TextKind):
            raise ValueError
        return TextPart(segment["type"], values.text(segment["text"]))

    try:
        record = json.loads(files.read_text(path), strict=False)
        if (version := record.get("version", 1)) > story.VERSION:
            raise InputError(f"{path} has the newer format version {version}. Upgrade emu-gen.")
        if record.get("omitted_references"):
            raise InputError(
                f"{folder} was made from references that it does not hold. Move it out of the "
                "data, or make it again with --embed-references."
            )
        return Example(
            name,
            task,
            values.text(record["prompt"]),
            tuple(PictureFile(folder / one["file"]) for one in record.get("references", ())),
            tuple(map(part, record["segments"])),
            record.get("ended", "complete") == "complete",
        )
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise InputError(
            f"{path} is damaged. It must be JSON with a prompt, and with segments that each have "
            "a type and a text or a file."
        ) from None
