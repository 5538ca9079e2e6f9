"""`emu-gen check`: is the model complete, and will this request fit here?"""

import argparse
import textwrap
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from emu_gen.checkpoint.source import CheckpointProblems, problems_of, size_text
from emu_gen.cli import arguments, stdio
from emu_gen.errors import CheckpointError, DoesNotFitError, InputError, OptionError
from emu_gen.io import values
from emu_gen.io.terminal import json_line, printable
from emu_gen.messages import Message, as_flag
from emu_gen.options import ModelOptions
from emu_gen.request import Request

if TYPE_CHECKING:
    from emu_gen.checkpoint.fitting import MemoryVerdict
    from emu_gen.pipeline.sizing import Sizing

_MARKS = {True: "pass", False: "FAIL", None: ""}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="(default: a short one)")
    parser.add_argument(
        "--self-test",
        action="store_true",
        default=None,
        help="also load the model, try it for about a minute, and print a report for a bug tracker",
    )
    arguments.add_request_arguments(parser, without=("logprobs",))
    arguments.add_model_arguments(parser)
    arguments.add_common_arguments(parser)


def run(args: argparse.Namespace) -> int:
    given = arguments.gather(args) | stdio.piped_options(args)
    options, as_json = arguments.model_options(given), arguments.read(given, "json", values.switch)
    request = Request.from_options({"prompt": "a picture"} | arguments.request_options(given))
    if testing := arguments.read(given, "self_test", values.switch):
        request = _for_self_test(request)
    report: dict[str, Any] = {"ok": False, "problems": []}
    try:
        # The self-test loads the model, and loading checks every rank anyway.
        sizing = _examine(options, request, report, ask_ranks=not testing)
    except (CheckpointError, DoesNotFitError) as error:
        report["problems"] = [one.render(as_flag).replace("\n", " ") for one in problems_of(error)]
        if as_json or "memory" in report:
            print(json_line(report) if as_json else printable(_describe(report)), flush=True)
        raise
    report["ok"] = True
    if testing:
        from emu_gen.diagnostics.self_test import example_prompt, self_test

        if "prompt" not in given:
            examples = sizing.model.checkpoint.settings.examples
            request = replace(request, prompt=example_prompt(examples, request.task))
        report["self_test"] = self_test(sizing, request)
        report["ok"] = report["self_test"]["passed"]
    print(json_line(report) if as_json else printable(_describe(report)))
    return 0 if report["ok"] else 1


def _for_self_test(request: Request) -> Request:
    """The same rows on every run, and no text before them."""
    if request.task == "ask":
        raise OptionError("task", "the self-test draws some rows of a picture, and ask draws none")
    unset = [name for name in ("seed", "max_text_tokens") if getattr(request, name) is None]
    return Request.from_options(
        request.options() | {"images": request.images} | dict.fromkeys(unset, 0)
    )


def _examine(
    options: ModelOptions, request: Request, report: dict[str, Any], ask_ranks: bool
) -> "Sizing":
    """Fills in `report` as far as it gets, and raises what stands in the way."""
    from emu_gen.checkpoint import memory
    from emu_gen.checkpoint.refusal import refusal
    from emu_gen.pipeline.sizing import size_up

    try:
        sizing = size_up(options, [request], refuse=False)
    except CheckpointError as error:
        try:  # with no network, it is still known whether the released model would fit
            memory.refuse_early(options, request.task)
        except DoesNotFitError as too_large:
            raise CheckpointProblems(*problems_of(error), too_large.message) from None
        raise
    checkpoint = sizing.model.checkpoint
    verdict = sizing.judge()
    report |= _facts(sizing, request.task, verdict)
    faults: list[InputError] = []
    fitter = memory.fitter_for(checkpoint)
    if not verdict.fits:
        faults.append(refused := refusal(fitter, verdict, options))
        report["remedies"] = [refused.remedy.to_json()] if refused.remedy else []
    elif ask_ranks and sizing.model.placement.ranks > 1:
        from emu_gen.parallel.loading import judge_ranks

        ranks = judge_ranks(checkpoint, sizing.model.placement, sizing.demand, options)
        report["ranks"] = [{"host": r.host, "device": r.device} | _need(r.verdict) for r in ranks]
        for index, (host, _, found) in enumerate(ranks):
            if not found.fits:
                cause = refusal(fitter, found, options).message
                faults.append(DoesNotFitError(f"rank {index} on {host}: ", cause))
    try:
        checkpoint.check_disk()
    except DoesNotFitError as error:
        faults.append(error)
    if faults:
        raise DoesNotFitError(Message.joined("\n", (fault.message for fault in faults)))
    return sizing


def _need(verdict: "MemoryVerdict") -> dict[str, Any]:
    return verdict.need._asdict() | {"available": verdict.available, "fits": verdict.fits}


def _facts(sizing: "Sizing", task: str, verdict: "MemoryVerdict") -> dict[str, Any]:
    from emu_gen.model.devices import device_name

    checkpoint, placement, demand = sizing.model.checkpoint, verdict.placement, sizing.demand
    grid, stride = None if task == "ask" else demand.decode_grid, checkpoint.vq_config.stride
    return {
        "model": {
            "name": checkpoint.name,
            "parameters": checkpoint.parameters,
            "tensors": len(checkpoint.entries),
            "shards": len(checkpoint.shards),
            "stored_as": checkpoint.scheme,
            "text_ids": checkpoint.vocabulary.text_size,
            "codes": checkpoint.vocabulary.codebook_size,
            "download_bytes": checkpoint.download_bytes(),
        },
        "request": {
            "task": task,
            "size": grid and list(grid.pixels(stride)),
            "cache_tokens": demand.cache_tokens,
            "most_cache_tokens": max(sizing.slots, demand.cache_tokens),
        },
        "placement": {
            "device": str(placement.device),
            "device_name": device_name(placement.device) if placement.kind.wide else "CPU",
            "dtype": str(placement.dtype).removeprefix("torch."),
            "quantize": placement.quantize,
            "kv_cache": placement.kv_cache,
            "compile": placement.compile,
            "offload": placement.offload,
            "ranks": placement.ranks,
            "vq_in_strips": verdict.low_memory,
        },
        "memory": _need(verdict),
        "remedies": [],
    }


def _describe(report: dict[str, Any]) -> str:
    model, request, on, need = (report[k] for k in ("model", "request", "placement", "memory"))
    count = model["parameters"]
    facts = [
        f"{count / 1e9:.1f}B parameters" if count >= 1e8 else f"{count / 1e6:.1f}M parameters",
        f"{model['text_ids']:,} text ids",
        f"{model['codes']:,} codes",
        model["stored_as"] and f"stored as {model['stored_as']}",
        model["download_bytes"] and f"{size_text(model['download_bytes'])} to download",
    ]
    settings = [
        on["device_name"],
        on["dtype"],
        on["quantize"] and f"{on['quantize']} weights",
        on["kv_cache"] and f"{on['kv_cache']} cache",
        on["compile"] and "compiled",
        on["offload"] and "offload",
        on["vq_in_strips"] and "VQ in strips",
    ]
    asked = [request["task"], request["size"] and "{}×{}".format(*request["size"])]
    asked.append(f"a cache of {request['cache_tokens']:,} tokens")
    if request["most_cache_tokens"] > request["cache_tokens"]:
        asked[-1] += f" (up to {request['most_cache_tokens']:,} where memory allows)"
    rows = {
        "Model": [f"{model['name']} is complete", *facts],
        "Request": asked,
        "Runs on": settings,
    }
    lines = [f"{label:9}{', '.join(filter(None, parts))}" for label, parts in rows.items()]
    lines += ["", "Memory" if on["ranks"] == 1 else f"Memory, on the first of {on['ranks']} ranks"]
    for name in ("weights", "cache", "workspace", "VQ", "total", "available"):
        lines.append(f"  {name:11}{size_text(need[name.lower()]):>14}")
    for index, rank in enumerate(ranks := report.get("ranks", [])):
        sizes = f"{size_text(rank['total'])} of {size_text(rank['available'])}"
        lines.append(f"  rank {index}: {sizes} on {rank['host']}, {rank['device']}")
    lines.append("It fits." if all(one["fits"] for one in (need, *ranks)) else "It does not fit.")
    if "self_test" in report:
        lines += ["", *_describe_self_test(report["self_test"])]
    return "\n".join(lines)


def _describe_self_test(test: dict[str, Any]) -> list[str]:
    versions = "; ".join(f"{name} {value}" for name, value in test["environment"].items())
    lines = ["Self-test", textwrap.fill(versions, 96, initial_indent="  ", subsequent_indent="  ")]
    lines += [f"  {_MARKS[c['passed']]:6}{c['name']}: {c['detail']}" for c in test["checks"]]
    lines += [f"  {'note':6}{note}" for note in test["notes"]]
    return [*lines, f"The self-test {'passed' if test['passed'] else 'FAILED'}."]
