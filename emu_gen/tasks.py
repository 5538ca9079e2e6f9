"""What the model can be asked to do, and BAAI's settings for each task."""

from typing import Any

IMAGE_MODEL = "BAAI/Emu3.5-Image"
GENERAL_MODEL = "BAAI/Emu3.5"
DEFAULT_VQ = "BAAI/Emu3.5-VisionTokenizer"

SINGLE_IMAGE = ("t2i", "x2i")
INTERLEAVED = ("story", "howto", "explore", "vla")

_SAMPLING = {
    "guidance": 3.0,
    "top_p": 1.0,
    "temperature": 1.0,
    "text_top_k": 1024,
    "text_top_p": 0.9,
    "text_temperature": 1.0,
}
_SINGLE = _SAMPLING | {"top_k": 5120, "area": 1024**2, "max_text_tokens": 1024, "max_images": 1}
_INTERLEAVED = _SAMPLING | {"top_k": 10240, "area": 720**2, "aspect": "auto"}

# An `aspect` here holds only where no reference sets the shape.
TASKS: dict[str, dict[str, Any]] = {
    "t2i": _SINGLE | {"guidance": 5.0, "aspect": "4:3"},
    "x2i": _SINGLE,
    "story": _INTERLEAVED,
    "howto": _INTERLEAVED | {"text_top_k": 200, "text_top_p": 0.8, "text_temperature": 0.7},
    "explore": _INTERLEAVED,
    "vla": _INTERLEAVED,
    "ask": _INTERLEAVED,
}


def default_model(task: str) -> str:
    return IMAGE_MODEL if task in SINGLE_IMAGE else GENERAL_MODEL
