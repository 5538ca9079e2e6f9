"""`emu-gen models`: the models that emu-gen knows by name, and what fits this machine."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from emu_gen.checkpoint.source import size_text
from emu_gen.cli import arguments, saved
from emu_gen.families.catalog import DEMOS, KNOWN_MODELS, short_name
from emu_gen.io import values
from emu_gen.io.terminal import json_line
from emu_gen.options import ModelOptions
from emu_gen.sizes import grid_for_size

if TYPE_CHECKING:
    from emu_gen.checkpoint.choices import Choice
    from emu_gen.families import Family

_JUDGED = {"t2i": "generate", "x2i": "edit"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_arguments(parser, ["device"])
    arguments.add_common_arguments(parser)


def run(args: argparse.Namespace) -> int:
    given = arguments.gather(args)
    report = _report(arguments.model_options(given))
    print(json_line(report) if arguments.read(given, "json", values.switch) else _describe(report))
    return 0


def _report(options: ModelOptions) -> dict[str, Any]:
    from emu_gen.checkpoint import choices, memory
    from emu_gen.checkpoint.fitting import Fitter
    from emu_gen.checkpoint.layout import count_parameters
    from emu_gen.model.devices import device_name
    from emu_gen.model.placement import place

    placement, models = place(options), []
    free = memory.share(placement)
    for model in KNOWN_MODELS:
        fitter = Fitter.of_known(model)
        found = {
            task: choices.choose(fitter, options, free, fitter.usual(task, placement))
            for task in _JUDGED
            if task in model.family.tasks
        }
        models.append(
            _family_facts(model.name, model.family)
            | {
                "hub_id": model.hub_id,
                "parameters": count_parameters(model.config),
                "download_bytes": sum(choices.repositories(model).values()),
                "licence": f"https://huggingface.co/{model.hub_id}",
                "fits": {
                    task: [one.remedy.to_json()] if one else [] for task, one in found.items()
                },
                "projected": found["t2i"] and projected_time(found["t2i"], options),
            }
        )
    best = choices.recommend(options, free)
    chosen = best and {"model": best.fitter.name, **best.remedy.changes}
    return {
        "device": device_name(placement.device),
        "available": free,
        "recommended": chosen and saved.as_arguments(chosen),
        "models": models,
        "demos": [_family_facts(name, family) for name, family in DEMOS.items()],
        "notes": list(notes(best, options)),
    }


def projected_time(choice: "Choice", options: ModelOptions) -> str:
    from emu_gen.checkpoint.fitting import changed
    from emu_gen.model.placement import place
    from emu_gen.parallel.projection import picture_time

    fitter, changes, stride = choice.fitter, choice.remedy.changes, choice.fitter.vq_config.stride
    placement = changed(place(options), changes)
    placement = replace(placement, quantize=fitter.scheme or placement.quantize)
    grid = fitter.usual("t2i", placement).decode_grid
    if "size" in changes:
        grid = grid_for_size(*values.size(changes["size"]), stride)
    assert grid is not None
    time = picture_time(fitter.config, placement, grid)
    return "{}×{} in {}, projected".format(*grid.pixels(stride), time)


def notes(choice: "Choice | None", options: ModelOptions) -> Iterator[str]:
    """What stands between this machine and a better choice."""
    from emu_gen.model.devices import idle_apple_gpu
    from emu_gen.model.kernels.toolchain import toolchain_warning
    from emu_gen.model.placement import place

    placement = place(options)
    for one in (*choice.passed_over, choice) if choice else ():
        name = short_name(one.fitter.name)
        if one.disk_short:
            remedy = "Make room, or set HF_HOME to a folder on a larger disk."
            yield f"{name} needs {size_text(one.disk_short)} more of disk. {remedy}"
        if one.host_short:
            yield f"{name} needs {size_text(one.host_short)} more of free host memory."
    if choice and choice.is_tight:
        yield "That leaves no room for a desktop or another program on the card."
    if not choice and placement.kind.own_memory:
        yield "No model fits this card. `emu-gen use --device cpu` chooses one for the CPU."
    if placement.kind.triton and (warning := toolchain_warning()):
        yield warning
    if idle_apple_gpu(placement.device):
        yield "`emu-gen use --device mps` takes this Mac's GPU. That path is checked only on a CPU."


def _family_facts(name: str, family: "Family") -> dict[str, Any]:
    order = "diagonal" if family.diagonal else "raster"
    return {"name": name, "decoding": order, "tasks": list(family.tasks)}


def _describe(report: dict[str, Any]) -> str:
    lines = [f"Judged for {report['device']}, which has {size_text(report['available'])} free."]
    for model in report["models"]:
        size = f"{model['parameters'] / 1e9:.0f}B parameters"
        download = f"{model['download_bytes'] / 1e9:.0f} GB to download"
        rows = {"tasks": ", ".join(model["tasks"]), "licence": model["licence"]}
        rows |= {_JUDGED[task]: _fit_text(remedies) for task, remedies in model["fits"].items()}
        rows |= {"time": model["projected"]} if model["projected"] else {}
        lines += ["", f"{model['name']}: {size}, {model['decoding']} decoding, {download}"]
        lines += [f"  {label:10}{text}" for label, text in rows.items()]
    demos = " and ".join(demo["name"] for demo in report["demos"])
    lines += ["", f"{demos} come with emu-gen, draw only shapes, and run anywhere."]
    if report["recommended"]:
        lines.append(f"`emu-gen use` chooses {report['recommended']}.")
    return "\n".join(lines + report["notes"])


def _fit_text(remedies: list[dict[str, Any]]) -> str:
    for one in remedies:
        how = f"with {one['options']}" if one["options"] else "as it is"
        return f"fits {how} ({size_text(one['total'])})"
    return "does not fit"
