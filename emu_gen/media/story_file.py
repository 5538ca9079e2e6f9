"""BAAI's story files (`.pb`): an answer's texts and pictures in one protocol buffer."""

import functools
import io
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from emu_gen.errors import InputError
from emu_gen.io import files
from emu_gen.media.pictures import PictureInput, ignore, open_picture
from emu_gen.messages import Option
from emu_gen.stream.parser import TextKind, TextSegment

log = logging.getLogger("emu_gen")

_PNG = 2
# The fields in use, as name: (number, type). A type in a list is repeated.
_SCHEMA: dict[str, dict[str, tuple[int, Any]]] = {
    "Story": {
        "clips": (2, ["Clip"]),
        "summary": (11, "string"),
        "question": (12, "string"),
        "reference_images": (17, ["ImageMeta"]),
    },
    "Clip": {"clip_id": (1, "string"), "segments": (101, ["Segment"])},
    "Segment": {"asr": (2, "string"), "images": (101, ["ImageMeta"])},
    "ImageMeta": {"chain_of_thought": (7, "string"), "image": (11, "Image")},
    "Image": {
        "width": (1, "int32"),
        "height": (2, "int32"),
        "format": (3, "int32"),  # an enum, which is an int32 on the wire
        "image_data": (4, "bytes"),
    },
}


@dataclass(frozen=True)
class Story:
    """Pictures are the content of picture files. Texts have no ids."""

    prompt: str
    references: tuple[bytes, ...]
    parts: tuple[TextSegment | bytes, ...]


def write_story(
    path: Path,
    prompt: str,
    references: Iterable[PictureInput],
    parts: Iterable[TextSegment | PictureInput],
) -> None:
    """The format keeps reasoning with the whole story or with a picture, not where it stood."""
    story = _story_class()(question=prompt)
    for reference in references:
        _put_picture(story.reference_images.add(), reference)
    summaries: list[str] = []
    thoughts: list[str] = []  # about the next picture

    def new_segment() -> Any:
        return story.clips.add(clip_id=f"clip_{len(story.clips):04d}").segments.add()

    def new_picture() -> Any:
        segment = story.clips[-1].segments[-1] if story.clips else new_segment()
        meta = segment.images.add(chain_of_thought="\n".join(thoughts))
        thoughts.clear()
        return meta

    for part in parts:
        if not isinstance(part, TextSegment):
            _put_picture(new_picture(), part)
        elif part.text is None:
            either = Option("model"), " or ", Option("tokenizer")
            raise InputError(f"{path} needs the text, not its ids. Give ", *either, ".")
        elif part.kind == "text":
            new_segment().asr = part.text
        else:
            (summaries if part.kind == "global_cot" else thoughts).append(part.text)
    if thoughts:
        new_picture()  # the answer ended before the picture, and the reasoning is still kept
    story.summary = "\n".join(summaries)
    files.write_whole(path, story.SerializeToString())


def read_story(data: bytes, name: str) -> Story:
    from google.protobuf.message import DecodeError

    story = _story_class()()
    try:
        story.ParseFromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise InputError(f"{name} is cut off, or is no story file. Copy it again.") from None
    parts: list[TextSegment | bytes] = []

    def add_text(kind: TextKind, text: str) -> None:
        if text.strip():
            parts.append(TextSegment(kind, (), text))

    def pictures(meta: Any) -> list[bytes]:
        if meta.HasField("image") and not meta.image.image_data:
            log.warning("%s names a picture without holding it. That one is left out.", name)
        return [meta.image.image_data] if meta.image.image_data else []

    add_text("global_cot", story.summary)
    for segment in (segment for clip in story.clips for segment in clip.segments):
        add_text("text", segment.asr)
        for meta in segment.images:
            add_text("image_cot", meta.chain_of_thought)
            parts += pictures(meta)
    references = tuple(one for meta in story.reference_images for one in pictures(meta))
    if not (parts or references or story.question):
        raise InputError(f"{name} holds no text and no picture, so it is no story file.")
    return Story(story.question, references, tuple(parts))


def _put_picture(meta: Any, source: PictureInput) -> None:
    picture: Image.Image = open_picture(source, note=ignore)
    picture.save(out := io.BytesIO(), "PNG")
    meta.image.width, meta.image.height = picture.size
    meta.image.format, meta.image.image_data = _PNG, out.getvalue()


@functools.cache
def _story_class() -> Any:
    """Built here, since code from protoc is tied to the version of the library."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="story.proto", syntax="proto3")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            one = message.field.add(name=field_name, number=number, label=field.LABEL_OPTIONAL)
            if isinstance(kind, list):
                one.label, kind = field.LABEL_REPEATED, kind[0]
            if kind in _SCHEMA:
                one.type, one.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                one.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()  # our own, so that BAAI's module can be loaded too
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Story"))
