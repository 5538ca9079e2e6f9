"""The columns of a prompt file, and the spellings that their names may have."""

import re

from emu_gen.request import OPTIONS

COLUMNS = (*(name for name in OPTIONS if name != "images"), "id", "n", "width", "height")

_ALIASES = {
    "prompts": "prompt",
    "negative": "negative_prompt",
    "guidance_scale": "guidance",
    "cfg_scale": "guidance",
    "aspect_ratio": "aspect",
}


def column_name(key: object) -> str:
    """`negative_prompt` for `Negative Prompt` or `negativePrompt`, and `image` for `Image 2`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(key).strip(" \t\n\xa0\u200b\ufeff-:"))
    name = re.sub(r"[-\s]+", "_", words.lower())
    if re.fullmatch(r"(image|reference|reference_image)s?_?\d?", name):
        return "image"
    return _ALIASES.get(name, name)
