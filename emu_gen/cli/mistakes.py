"""Advice for an argument that the command does not have."""

import argparse
import difflib
import os
from collections.abc import Sequence
from pathlib import PurePath

from emu_gen.io.declarations import lookalikes_of
from emu_gen.io.option_names import normalise
from emu_gen.messages import Option, as_flag
from emu_gen.options import ModelOptions
from emu_gen.request import Request

# What other tools call our options. The commands' own options have no declaration to say it.
_LOOKALIKES = {
    **lookalikes_of(Request, ModelOptions),
    **dict.fromkeys(("out", "outdir", "out_dir", "output_dir", "save"), "output"),
    **dict.fromkeys(("url", "base_url"), "server"),
    **dict.fromkeys(("n", "count", "num_images", "num_images_per_prompt", "batch_count"), "n"),
}
_EXAMPLES = {"--size": "1024x768", "--aspect": "16:9", "--device": "cpu"}
_PROMPT = ("--prompt", "-p", "--text")
_DIFFUSION = ("--steps", "--num-steps", "--num-inference-steps", "--sampler", "--scheduler")
_PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".heic", ".avif")


def advice(parser: argparse.ArgumentParser, args: argparse.Namespace, extra: Sequence[str]) -> str:
    """`extra` are the arguments that `parser` did not know, and `args` what it made of the rest."""
    flags = [flag for action in parser._actions for flag in action.option_strings]
    takes_prompt = "prompt" in args and "--prompt" not in flags
    if extra[0].startswith("-"):
        found = _for_flag(extra[0].partition("=")[0].replace("_", "-"), flags, takes_prompt)
    elif not takes_prompt:
        found = None
    elif "--image" in flags and (names := _pictures([*extra, args.prompt or ""])):
        found = f"Give each picture with --image, as in --image {names[0]}."
    else:
        found = "Put the prompt in quotes."
    return found or f"See `{parser.prog} --help`."


def file_as_prompt(prompt: str | None) -> str | None:
    """A note for a prompt that names a file, since the model will get only the name."""
    if not (prompt and PurePath(prompt).suffix and os.path.isfile(prompt)):  # noqa: PTH113
        return None
    if _pictures([prompt]):
        remedy = "Give a picture with --image"
    elif PurePath(prompt).suffix.lower() in (".yaml", ".yml"):
        remedy = "Give a config with --config"
    else:
        remedy = "For a file of prompts, use `emu-gen batch`. For one, give - and pipe it in"
    return f"The prompt is the text {prompt!r}, not what that file holds. {remedy}."


def _for_flag(flag: str, flags: Sequence[str], takes_prompt: bool) -> str | None:
    if takes_prompt and flag in _PROMPT:
        return "The prompt needs no flag: give it in quotes after the command."
    if "--window" in flags and flag in _DIFFUSION:
        return "Emu3.5 is not a diffusion model, and has no steps or samplers. Leave it out."
    if (name := _LOOKALIKES.get(normalise(flag))) and (ours := as_flag(Option(name))) in flags:
        example = f", as in {ours} {_EXAMPLES[ours]}" if ours in _EXAMPLES else ""
        return f"Use {ours}{example}."
    close = difflib.get_close_matches(flag, flags, n=1, cutoff=0.75)
    return f"Did you mean {close[0]}?" if close else None


def _pictures(words: Sequence[str]) -> list[str]:
    return [word for word in words if PurePath(word).suffix.lower() in _PICTURES]
