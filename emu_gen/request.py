"""What is asked for. Every way in builds a `Request`, and it is validated here, once."""

import os
import secrets
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from emu_gen.errors import InputError, OptionError
from emu_gen.io import values
from emu_gen.sizes import Grid
from emu_gen.tasks import SINGLE_IMAGE, TASKS

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_REFERENCES = 3
MAX_WINDOW = 256
SEEDS = 2**64


@dataclass(frozen=True)
class Encoded:
    """A reference as a picture's settings keep it, so that an edit replays without its files."""

    grid: Grid
    codes: tuple[int, ...] = field(repr=False)
    vq: str  # the fingerprint of the network that the codes belong to


Reference: TypeAlias = "str | Path | bytes | Image | Encoded"  # bytes are a file's content


@dataclass(frozen=True)
class Request:
    """One answer. An option left at None takes the default of the task and the model.

    Values may be given as text, as on the command line: `size="1920x1080"`, `aspect="16:9"`.
    """

    IMAGE_ONLY: ClassVar = ("size", "aspect", "guidance", "negative_prompt", "max_images")

    prompt: str
    _: KW_ONLY
    task: str = ""  # t2i, or x2i where there are references
    images: tuple[Reference, ...] = ()
    size: tuple[int, int] | None = None  # pixels, width first
    aspect: float | str | None = None  # width / height, or "auto"
    area: int | None = None
    guidance: float | None = None
    negative_prompt: str | None = None
    seed: int | None = None
    top_k: int | None = None
    top_p: float | None = None
    temperature: float | None = None
    text_top_k: int | None = None
    text_top_p: float | None = None
    text_temperature: float | None = None
    max_text_tokens: int | None = None
    max_images: int | None = None
    window: int | str | None = None  # a number, or "auto"

    def __post_init__(self) -> None:
        object.__setattr__(self, "images", _references(self.images))
        object.__setattr__(self, "task", self.task or ("x2i" if self.images else "t2i"))
        values.read_fields(self, _READERS)
        if not isinstance(self.prompt, str):
            raise InputError(f"the prompt must be text, not {self.prompt!r}")
        try:
            values.text(self.prompt)
        except ValueError as error:
            raise InputError(f"the prompt {error}") from None
        if not self.prompt.strip():
            raise InputError("the prompt is empty. Say what you want to see.")
        self._check_together()

    def _check_together(self) -> None:
        if self.task == "x2i" and not self.images:
            raise OptionError("image", "an edit needs a reference picture")
        if self.task == "t2i" and self.images:
            raise OptionError("image", "t2i takes no reference. Use the task x2i.")
        if self.size is not None and self.aspect is not None:
            raise OptionError("aspect", "the size already sets the shape. Give one of the two.")
        if self.task in SINGLE_IMAGE and self.max_images not in (None, 1):
            raise OptionError("max_images", f"{self.task} gives one image. For several, use -n.")
        if self.task == "ask":
            for name in self.IMAGE_ONLY:
                if getattr(self, name) is not None:
                    raise OptionError(name, "applies to pictures, and ask answers in text only")

    @classmethod
    def from_options(cls, options: Mapping[Any, Any]) -> "Request":
        """From keys as files spell them (`Top-K`, `image`). An unknown key is an error."""
        known = {values.option_name(key, OPTIONS): value for key, value in options.items()}
        if "image" in known:
            known["images"] = _references(known.pop("image")) + _references(known.get("images"))
        return cls(known.pop("prompt", ""), **known)

    def variant(self, index: int) -> "Request":
        """Image `index` of several: the same request, with that much added to its seed."""
        return self if self.seed is None else replace(self, seed=(self.seed + index) % SEEDS)

    def seeded(self) -> "Request":
        """With a seed drawn if it has none. A short one, since people copy it."""
        return self if self.seed is not None else replace(self, seed=secrets.randbelow(2**32))

    def options(self) -> dict[str, Any]:
        """The options that are set, fit for JSON. References are left out: they are local."""
        names = [one.name for one in fields(self) if one.name != "images"]
        return {name: value for name in names if (value := getattr(self, name)) is not None}


def overlay(base: Mapping[str, Any], winning: Mapping[str, Any]) -> dict[str, Any]:
    """Merges two sets of options. A shape in `winning` replaces one in `base`, however given."""
    given = {name: value for name, value in winning.items() if value is not None}
    rivals = {"size": ["aspect"], "aspect": ["size"], "area": ["size"], "image": ["images"]}
    dropped = {rival for name in given for rival in rivals.get(name, [])}
    return {name: value for name, value in base.items() if name not in dropped} | given


def _references(given: Any) -> tuple[Reference, ...]:
    listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
    if len(listed) > MAX_REFERENCES:
        raise OptionError("image", f"{len(listed)} references, and the limit is {MAX_REFERENCES}")
    return tuple(_reference(one) for one in listed)


def _reference(given: Any) -> Reference:
    if isinstance(given, str | os.PathLike):
        return values.path(given)
    if isinstance(given, bytes | Encoded) or hasattr(
        given, "getbands"
    ):  # Pillow is not imported here
        return given
    raise OptionError("image", f"must be a path, bytes or a Pillow image, not {type(given)}")


def _window(value: Any) -> int | str:
    return "auto" if str(value).strip().lower() == "auto" else values.whole(1, MAX_WINDOW)(value)


_READERS: dict[str, values.Reader] = {
    "task": values.one_of(TASKS),
    "size": values.size,
    "aspect": values.aspect,
    "area": values.area,
    "guidance": values.real(0, 100),
    "negative_prompt": values.text,
    "seed": values.whole(0, SEEDS - 1),
    "top_k": values.whole(1),
    "top_p": values.real(0, 1, above=True),
    "temperature": values.real(0, 100),
    "text_top_k": values.whole(1),
    "text_top_p": values.real(0, 1, above=True),
    "text_temperature": values.real(0, 100),
    "max_text_tokens": values.whole(0),
    "max_images": values.whole(1),
    "window": _window,
}

OPTIONS = ("prompt", "image", "images", *_READERS)
