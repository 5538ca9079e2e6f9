"""What is asked for. Every way in builds a `Request`, and it is validated here, once."""

import os
import secrets
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from emu_gen.errors import OptionError, PromptError
from emu_gen.io import values
from emu_gen.io.declarations import checked_options, declared, option, other_names, read_options
from emu_gen.io.option_names import by_option_name
from emu_gen.messages import Option
from emu_gen.sizes import MAX_SIDE, Grid
from emu_gen.tasks import SINGLE_IMAGE, TASKS

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

MAX_REFERENCES = 3
MAX_WINDOW = 256
SEEDS = 2**64
MASK_MODES = ("alpha", "white", "painted")


@dataclass(frozen=True)
class Encoded:
    """A reference that is embedded in a picture, so that an edit replays without its files."""

    grid: Grid
    codes: tuple[int, ...] = field(repr=False)
    vq: str  # the fingerprint of the network that the codes belong to
    # For `keep_size` and `mask`: the content of a picture file that has the reference's size, and
    # its pixels outside the mask. The result of such an edit is one.
    picture: bytes | None = field(default=None, repr=False)
    digest: str | None = None  # of the picture that was encoded, if it is known


PictureInput: TypeAlias = "str | Path | bytes | Image"  # bytes are a file's content
Reference: TypeAlias = "PictureInput | Encoded"
# The conditional and the unconditional scores [codes, codebook], and each code's row and column
# [codes, 2] -> the scores to sample from.
LogitsProcessor: TypeAlias = "Callable[[Tensor, Tensor, Tensor], Tensor]"


def _window(value: Any) -> int | str:
    return "auto" if str(value).strip().lower() == "auto" else values.whole(1, MAX_WINDOW)(value)


def _lag(value: Any) -> int | str:
    is_off = str(value).strip().lower() in ("off", "false")  # YAML reads a bare `off` as false
    try:
        return "off" if is_off else values.whole(1, MAX_SIDE)(value)
    except ValueError:
        raise ValueError(
            f"must be off, or from 1 to {MAX_SIDE}, not {values.shown(value)}"
        ) from None


def _padding(value: Any) -> int | str:
    if (word := str(value).strip().lower()) in ("auto", "all"):
        return word
    try:
        return int(values.whole(0, 10**6)(value))
    except ValueError:
        raise ValueError(f"must be pixels, all or auto, not {values.shown(value)}") from None


_share = values.real(0, 1, above=True)


@dataclass(frozen=True)
class Request:
    """One answer. An option left at None takes the default of the task and the model.

    Values may be given as text, as on the command line: `size="1920x1080"`, `aspect="16:9"`.
    """

    # `ask` refuses these. It accepts the codes' sampling options, which then have no effect.
    IMAGE_ONLY: ClassVar = ("size", "aspect", "guidance", "negative_prompt", "max_images")

    prompt: str
    _: KW_ONLY
    task: str = option(
        values.one_of(TASKS),
        "TASK",
        "t2i (default), x2i (with --image), story, howto, explore or vla",
        aliases="task_type",
    )
    images: tuple[Reference, ...] = field(
        default=(),
        metadata=other_names("reference_image", "i input init_image init_img reference ref img"),
    )
    # The part of the first reference that may change. See `mask_mode`, and `is_redo`.
    mask: "PictureInput | None" = field(default=None, metadata=other_names("mask_image"))
    mask_mode: str | None = option(
        values.one_of(MASK_MODES),
        "MODE",
        "what may change: alpha is the mask's transparent part, white its white part, and painted "
        "all that is not transparent. Needed only where a mask is ambiguous",
        pictures_only=True,
    )
    mask_padding: int | str | None = option(
        _padding,
        "N",
        "pixels of the source around the mask that the model sees, or all (default: auto, a "
        "quarter of the mask's longer side, and all where that would gain little detail)",
        pictures_only=True,
        aliases="padding_mask_crop",
    )
    extend: tuple[int, int, int, int] | str | None = option(
        values.extension,
        "L,T,R,B",
        "add these pixels around the first reference, or as many as reach a shape such as 16:9, "
        "and draw them",
        pictures_only=True,
        lookalikes="outpaint pad",
    )
    embed_references: bool | None = option(
        values.switch,
        None,
        "store the references in the result, so that it replays without them. Anyone who gets the "
        "result can then see them",
    )
    keep_size: bool | None = option(
        values.switch,
        None,
        "resize an edit to the first reference's own size. A mask implies it",
        pictures_only=True,
    )
    size: tuple[int, int] | None = option(
        values.size,
        "WxH",
        "the output in pixels, width first (default: from the aspect and the area)",
        pictures_only=True,
        lookalikes="width height w h resolution",
    )
    aspect: float | str | None = option(
        values.aspect,
        "W:H",
        "the output's shape, or auto to let the model choose (default: the first reference's; "
        "else 4:3, or auto in a story)",
        pictures_only=True,
        aliases="aspect_ratio",
        lookalikes="ar ratio",
    )
    area: int | None = option(
        values.area,
        "N",
        "pixels in the output and in each reference, such as 1048576 or 1024x1024 (default: that, "
        "or 720x720 in a story)",
        aliases="image_area",
    )
    guidance: float | None = option(
        values.real(0, 100),
        "X",
        "how closely to follow the prompt; 1 is none (default: 5 for t2i, else 3)",
        pictures_only=True,
        aliases="guidance_scale cfg_scale cfg classifier_free_guidance",
        lookalikes="scale g",
    )
    negative_prompt: str | None = option(
        values.text,
        "TEXT",
        "what to steer away from",
        pictures_only=True,
        aliases="negative",
        lookalikes="neg",
    )
    seed: int | None = option(
        values.whole(0, SEEDS - 1),
        "N",
        "fixes the result (default: drawn, and shown)",
        lookalikes="s",
    )
    top_k: int | None = option(
        values.whole(1),
        "N",
        "codes to choose among; 1 is greedy (default: 5120, or 10240 in a story)",
        pictures_only=True,
        aliases="image_top_k",
    )
    top_p: float | None = option(
        _share,
        "X",
        "the share of probability that those codes cover (default: 1)",
        pictures_only=True,
        aliases="image_top_p",
    )
    temperature: float | None = option(
        values.real(0, 100),
        "X",
        "for codes (default: 1)",
        pictures_only=True,
        aliases="image_temperature",
        lookalikes="temp",
    )
    text_top_k: int | None = option(values.whole(1), "N", "top-k for text (default: 1024)")
    text_top_p: float | None = option(_share, "X", "top-p for text (default: 0.9)")
    text_temperature: float | None = option(values.real(0, 100), "X", "for text (default: 1)")
    max_text_tokens: int | None = option(
        values.whole(0),
        "N",
        "text tokens in a row before the next image starts, or the answer ends (default: 1024 "
        "for t2i and x2i, else no limit)",
        lookalikes="max_tokens max_new_tokens",
    )
    max_images: int | None = option(
        values.whole(1), "N", "stop at the end of image N (default: no limit)", pictures_only=True
    )
    window: int | str | None = option(
        _window,
        "N",
        "codes tried in a pass: 1 is serial (default: auto). In float32 it changes only the "
        "speed; in lower precision it can change the picture too",
        pictures_only=True,
    )
    lag: int | str | None = option(
        _lag,
        "N",
        "draw several rows at once, each N codes behind the one above. A smaller lag is faster, "
        "and loses more quality (default: off, unless the model or an adapter has one)",
        pictures_only=True,
    )
    logprobs: bool | None = option(
        values.switch, None, "also give each token's log-probability, before guidance and top-k"
    )
    # It takes the place of guidance. It must be pure, since a code can be sampled more than once.
    logits_processor: "LogitsProcessor | None" = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "images", _references(self.images))
        if self.mask is not None:
            object.__setattr__(
                self, "mask", values.read_value("mask", self.mask, read_picture_option)
            )
        object.__setattr__(self, "task", self.task or ("x2i" if self.images else "t2i"))
        read_options(self)
        if not isinstance(self.prompt, str):
            raise PromptError(f"the prompt must be text, not {values.shown(self.prompt)}")
        try:
            values.text(self.prompt)
        except ValueError as error:
            raise PromptError(f"the prompt {error}") from None
        if not self.prompt.strip():
            raise PromptError("the prompt is empty. Say what you want to see.")
        if self.logits_processor is not None and not callable(self.logits_processor):
            found = type(self.logits_processor).__name__
            raise OptionError("logits_processor", f"must be a function, not {found}")
        self._check_together()

    def _check_together(self) -> None:
        if self.task == "x2i" and not self.images:
            raise OptionError("images", "an edit needs a reference picture")
        if self.task == "t2i" and self.images and not self.is_redo:
            raise OptionError("images", "t2i takes no reference. Use the task x2i.")
        if self.task != "x2i" and (self.extend or (self.keeps_size and not self.is_redo)):
            name = "extend" if self.extend else "keep_size" if self.mask is None else "mask"
            if self.task == "t2i" and not self.images:
                raise OptionError(
                    name, "applies to an edit. Give the picture with ", Option("images"), "."
                )
            raise OptionError(name, f"applies to an edit, and the task is {self.task}")
        _check_rivals(vars(self))
        if self.task in SINGLE_IMAGE and self.max_images not in (None, 1):
            raise OptionError(
                "max_images", f"{self.task} gives one image. For several, use ", Option("n"), "."
            )
        if self.task == "ask":
            for name in (*self.IMAGE_ONLY, "logits_processor"):
                if getattr(self, name) is not None:
                    raise OptionError(name, "applies to pictures, and ask answers in text only")

    def check_leaves_process(self, where: str) -> None:
        """Raises if other processes cannot run it. `where` completes "it cannot be used"."""
        if self.logits_processor is not None:
            cause = f"it runs in the calling process, so it cannot be used {where}"
            raise OptionError("logits_processor", cause)

    @property
    def is_redo(self) -> bool:
        """Whether the masked part of a picture is drawn again from the prompt alone, which t2i
        does if it has one picture and a mask. That picture is then no reference for the model."""
        return self.task == "t2i" and len(self.images) == 1 and self.mask is not None

    @property
    def is_blended(self) -> bool:
        """Whether only a part of the result is new, and the rest has the first picture's pixels."""
        return self.mask is not None or self.extend is not None

    @property
    def keeps_size(self) -> bool:
        return self.is_blended or bool(self.keep_size)

    @classmethod
    def from_options(cls, options: Mapping[Any, Any]) -> "Request":
        """From keys as files spell them (`Top-K`, `image`). An unknown key is an error."""
        known = by_option_name(options, OPTIONS, cls)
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
        """The options that are set, fit for JSON. Pictures and functions are left out."""
        names = ["prompt", *declared(self)]
        return {name: value for name in names if (value := getattr(self, name)) is not None}


def check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The checked values of options that belong to no one request, such as a server's defaults."""
    checked = checked_options(Request, options)
    _check_rivals(checked)
    return checked


def _check_rivals(options: Mapping[str, Any]) -> None:
    if options.get("size") is not None and options.get("aspect") is not None:
        raise OptionError("aspect", "the size already sets the shape. Give one of the two.")
    lag, window = options.get("lag"), options.get("window")
    if isinstance(lag, int) and isinstance(window, int) and window > 1:
        raise OptionError(
            "window",
            "a lag leaves no guesses for a window to try. Use ",
            *(Option("window", "auto"), " or ", Option("lag", "off"), "."),
        )


def _references(given: Any) -> tuple[Reference, ...]:
    listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
    if len(listed) > MAX_REFERENCES:
        raise OptionError("images", f"{len(listed)} references, and the limit is {MAX_REFERENCES}")
    return tuple(_reference(one) for one in listed)


def _reference(given: Any) -> Reference:
    if isinstance(given, Encoded):
        return given
    picture: PictureInput = values.read_value("images", given, read_picture_option)
    return picture


def read_picture_option(given: Any) -> PictureInput:
    if isinstance(given, str | os.PathLike):
        return values.named_path(given)
    is_image = hasattr(given, "getbands")  # so that Pillow need not be imported here
    if isinstance(given, bytes) or is_image:
        return given
    raise ValueError(f"must be a path, bytes or a Pillow image, not {type(given).__name__}")


OPTIONS = ("prompt", "image", "images", "mask", *declared(Request))
