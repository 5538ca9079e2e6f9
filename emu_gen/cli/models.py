"""`emu-gen models`: the models that emu-gen knows by name, and what fits this machine."""

import argparse
from typing import TYPE_CHECKING, Any

from emu_gen.checkpoint.source import size_text
from emu_gen.cli import arguments
from emu_gen.io import values
from emu_gen.io.terminal import json_line
from emu_gen.messages import as_flag
from emu_gen.options import ModelOptions

if TYPE_CHECKING:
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
    from emu_gen.families.catalog import DEMOS, KNOWN_MODELS
    from emu_gen.model.devices import device_name
    from emu_gen.model.placement import place

    models = []
    for model in KNOWN_MODELS:
        fits = {
            task: [
                {"options": remedy.options.render(as_flag), "total": remedy.total}
                for remedy in choices.options_that_fit(model, task, options)
            ]
            for task in _JUDGED
            if task in model.family.tasks
        }
        models.append(
            _family_facts(model.name, model.family)
            | {
                "hub_id": model.hub_id,
                "parameters": choices.parameters(model),
                "download_bytes": choices.download_bytes(model),
                "licence": f"https://huggingface.co/{model.hub_id}",
                "fits": fits,
            }
        )
    placement = place(options)
    return {
        "device": device_name(placement.device),
        "available": memory.share(placement),
        "models": models,
        "demos": [_family_facts(name, family) for name, family in DEMOS.items()],
    }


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
        lines += ["", f"{model['name']}: {size}, {model['decoding']} decoding, {download}"]
        lines += [f"  {label:10}{text}" for label, text in rows.items()]
    demos = " and ".join(demo["name"] for demo in report["demos"])
    return "\n".join(
        [*lines, "", f"{demos} come with emu-gen, draw only shapes, and run anywhere."]
    )


def _fit_text(remedies: list[dict[str, Any]]) -> str:
    texts = [
        f"fits {'with ' + one['options'] if one['options'] else 'as it is'} "
        f"({size_text(one['total'])})"
        for one in remedies
    ]
    return f"\n{'':12}".join(texts) or "does not fit"
