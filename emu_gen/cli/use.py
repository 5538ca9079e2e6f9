"""`emu-gen use`: choose a model for this machine, and save it for the other commands."""

import argparse
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from emu_gen.checkpoint.source import size_text
from emu_gen.cli import arguments, models, saved
from emu_gen.errors import InputError, OptionError
from emu_gen.families.catalog import known_model, recommended_models
from emu_gen.io import files, values
from emu_gen.io.terminal import json_line, printable
from emu_gen.options import OPTIONS, ModelOptions, with_absolute_paths

if TYPE_CHECKING:
    from emu_gen.checkpoint.choices import Choice

_PARTS = ("revision", "vq", "tokenizer", "lora")  # With these, the model's files have to be read.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Options that you give are kept, and those that the model needs to fit are added."
    )
    parser.add_argument(
        "model",
        nargs="?",
        default=argparse.SUPPRESS,
        metavar="MODEL",
        help="as for --model (default: the best that fits)",
    )
    switch: dict[str, Any] = {"action": "store_true", "default": None}
    parser.add_argument("--show", **switch, help="print the saved choice, and change nothing")
    parser.add_argument("--reset", **switch, help="remove it")
    arguments.add_model_arguments(parser)
    arguments.add_common_arguments(parser)


def run(args: argparse.Namespace) -> int:
    given = arguments.gather(args)
    as_json = arguments.read(given, "json", values.switch)
    actions = [name for name in ("show", "reset") if arguments.read(given, name, values.switch)]
    settled = [name for name in OPTIONS if name in given]
    if actions and len(actions + settled) > 1:
        raise OptionError(actions[0], "stands alone. Give it no model and no other option.")
    if actions == ["reset"]:
        try:
            saved.path().unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"cannot remove {saved.path()}: {error.strerror}") from None
    facts = {} if actions else _choose_and_save(arguments.model_options(given), settled)
    report = {"path": str(saved.path()), "options": saved.read() or None} | facts
    print(json_line(report) if as_json else printable(_describe(report)))
    return 0


def _choose_and_save(options: ModelOptions, settled: Collection[str]) -> dict[str, Any]:
    if options.model is None and (parts := [name for name in _PARTS if name in settled]):
        raise OptionError(parts[0], "belongs to one model. Name it, as in: emu-gen use u0-4b")
    files.check_writable(saved.path())

    from emu_gen.checkpoint import memory
    from emu_gen.model.devices import device_name
    from emu_gen.model.placement import place

    placement = place(options)
    free = memory.share(placement)
    choice = _choose(options, free, settled)
    changes = {"model": options.model or choice.fitter.name, **choice.remedy.changes}
    notes = list(models.notes(choice, options))
    if size := changes.pop("size", None):
        notes.append(f"Only a smaller picture fits. Give each command --size {size}.")
    saved.write(with_absolute_paths(replace(options, **changes)))
    return {
        "device": device_name(placement.device),
        "available": free,
        "tasks": list(choice.fitter.family.tasks),
        "download_bytes": choice.download,
        "projected": models.projected_time(choice, options),
        "notes": notes,
    }


def _choose(options: ModelOptions, free: int, settled: Collection[str]) -> "Choice":
    from emu_gen.checkpoint import choices, memory
    from emu_gen.checkpoint.fitting import Fitter
    from emu_gen.checkpoint.preflight import inspect
    from emu_gen.checkpoint.refusal import refusal
    from emu_gen.model.placement import place

    if options.model is None:
        choice = choices.recommend(options, free, fixed=settled)
        fitter = Fitter.of_known(recommended_models("t2i")[-1])
    elif (known := known_model(options.model)) and set(_PARTS).isdisjoint(settled):
        choice = choices.choose(fitter := Fitter.of_known(known), options, free, fixed=settled)
    else:
        checkpoint = inspect(options)
        checkpoint.check_disk()
        fitter = memory.fitter_for(checkpoint)
        choice = choices.choose(fitter, options, free, fixed=settled)
        choice = choice and choice._replace(download=checkpoint.download_bytes())
    if choice is None:
        placement = place(options)
        usual = fitter.usual("t2i", placement)
        verdict = fitter.judge(placement, usual, free, options.offload is None)
        raise refusal(fitter, verdict, options, is_usual=True)
    return choice


def _describe(report: dict[str, Any]) -> str:
    if report["options"] is None:
        return "Nothing is saved. Given no --model, commands take BAAI's model for the task."
    rows = {"Model": saved.as_arguments(report["options"])}
    if "device" in report:
        from emu_gen.checkpoint.choices import download_text

        download = report["download_bytes"]
        rows |= {
            "Tasks": ", ".join(report["tasks"]),
            "Runs on": f"{report['device']}, which has {size_text(report['available'])} free",
            "Download": f"{download_text(download)}, at the first picture" if download else "none",
            "Time": report["projected"],
        }
    rows["Saved in"] = report["path"]
    return "\n".join(
        [f"{label:10}{text}" for label, text in rows.items()] + report.get("notes", [])
    )
