"""Runs one case of `cards.py` at full size, in this process, and writes what it saw as JSON.

python -m tests.cuda.scenario CASE MODEL_FOLDER REPORT
"""

import gc
import io
import json
import logging
import os
import sys
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageOps

from emu_gen import ModelOptions, Pipeline, Request
from emu_gen.cli import saved
from emu_gen.cli.main import main
from emu_gen.pipeline import Failed, Picture
from tests.adapters import noise_adapter
from tests.cuda import null_gpu, probes
from tests.cuda.cards import CARDS, CASES, DESKTOP_GIB
from tests.cuda.probes import GIB
from tests.cuda.server_load import serve_mixed_load
from tests.machines import pretend_host
from vq_decoder import compiling

PICTURE = Request("A red fox asleep in the snow", size=(1024, 1024), seed=0)


def write_photograph(path, size):
    """The US Navy's portrait of Grace Hopper, which is in the public domain, at a camera's size."""
    with Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)) as portrait:
        ImageOps.fit(portrait, size).save(path)
    return path


def edit_of(photograph):
    return replace(PICTURE, task="x2i", images=(photograph,))


def check(flags):
    with redirect_stdout(io.StringIO()) as output:
        main(["check", "--json", "--size", "1024x1024", *flags])
    return json.loads(output.getvalue())


def use(*arguments):
    """What `emu-gen use` saves, on a host that has the disk and the memory for any model."""
    with pytest.MonkeyPatch.context() as monkeypatch, redirect_stdout(io.StringIO()):
        pretend_host(monkeypatch)
        assert main(["use", *arguments]) == 0
    return saved.as_arguments(saved.read())


def run_stage(pipeline, activity, *batches):
    """Runs each batch of requests to its end, and says what happened on the card."""
    before, passes, outcomes, syncs_a_pass = activity.counts(), pipeline.passes, [], Counter()
    for batch in batches:
        for request in batch:
            pipeline.submit(request)
        while pipeline.active:
            earlier = pipeline.passes, activity.counts()["captured"]
            with probes.counting_syncs() as syncs:
                events = pipeline.step()
            pictures = [event.image.size for event in events if isinstance(event, Picture)]
            outcomes += ["{}x{}".format(*size) for size in pictures]
            outcomes += [str(event.error) for event in events if isinstance(event, Failed)]
            sampled = pipeline.passes > earlier[0]
            if sampled and not pictures and activity.counts()["captured"] == earlier[1]:
                syncs_a_pass[len(syncs)] += 1
    return {name: count - before[name] for name, count in activity.counts().items()} | {
        "outcomes": outcomes,
        "passes": pipeline.passes - passes,
        "syncs_a_pass": sorted(syncs_a_pass),
        "allocated": torch.cuda.max_memory_allocated() / GIB,
        "peak": probes.peak_since_last_call(),
    }


def stages(case, photograph, other_photograph):
    """Each stage's name and its batches."""
    yield "picture", [[replace(PICTURE, lag=case.lag)]]
    if case.brief:
        yield "edit", [[replace(edit_of(photograph), lag=case.lag)]]
        return
    # The stand-in vocabulary has a token for each letter.
    yield "longer prompts", [[replace(PICTURE, prompt=PICTURE.prompt + "x" * n)] for n in (1, 200)]
    if case.edits:
        yield "edit", [[edit_of(photograph)]]
    eight = [replace(PICTURE, prompt=PICTURE.prompt + " again" * n, seed=n) for n in range(8)]
    yield "eight", [eight]
    if case.edits:  # the cache has grown as far as it can, and a new reference needs the encoder
        yield "edit among others", [[eight[0], edit_of(other_photograph), eight[1]]]


def switch_adapters(pipeline, activity, folder):
    """What happens in the switches after the first, and in a small picture after each."""
    small = replace(PICTURE, size=(256, 256))
    pipeline.set_adapters(noise_adapter(folder, 16))
    pipeline.generate(small)
    before, passes = activity.counts(), pipeline.passes
    lower = noise_adapter(folder, 4, targets=("q_proj", "lm_head", "embed_tokens"))
    for adapters in (noise_adapter(folder, 16, seed=1), [], (*lower, 0.5)):
        pipeline.set_adapters(adapters)
        pipeline.generate(small)
    counts = {name: count - before[name] for name, count in activity.counts().items()}
    return counts | {"passes": pipeline.passes - passes}


def run_command(arguments, output):
    """The exit code and the size of the picture."""
    exit_code = main([*arguments, "--size", "1024x1024", "--seed", "0", "-o", str(output)])
    return exit_code, Image.open(output).size if output.exists() else None


def layer_launches():
    """The kernels of one layer, from one attention to the next, in the last graph captured."""
    kernels = null_gpu.last_graph()
    starts = [n for n, name in enumerate(kernels) if name == "attend_split"]
    return kernels[starts[1] : starts[2]]


def run(case, folder, scratch):
    flags = ["--model", str(folder), *case.options.split()]
    named = (option.split() for option in case.options.split("--")[1:])
    settings = {name.replace("-", "_"): next(iter(value), True) for name, *value in named}
    options = ModelOptions(model=str(folder), **settings)
    photo = write_photograph(scratch / "photo.jpg", (4032, 3024))
    other = write_photograph(scratch / "other.jpg", (3024, 4032))
    activity = probes.Activity()
    lag = ["--lag", str(case.lag or "off")]
    picture = check([*flags, *lag])
    # The edit runs in a pipeline that was loaded for a picture, and keeps that one's placement.
    offload = "--offload" if picture["placement"]["offload"] else "--no-offload"
    edit = check([*flags, *lag, offload, "--image", str(photo)])
    report = {"check": {"picture": picture, "edit": edit}}
    if case.chosen:  # The folder stands in for the download.
        report["chosen"] = [use(), use(str(folder)).replace(str(folder), case.model)]
    if not case.fits:
        report["exit_code"] = main(["generate", "a fox", "-o", str(scratch / "fox.png"), *flags])
        return report | {"peak": probes.peak_since_last_call()}

    pipeline = Pipeline.load(options, [replace(PICTURE, lag=case.lag)])
    report["stranded"] = (torch.cuda.memory_reserved() - torch.cuda.memory_allocated()) / GIB
    report["offload"] = pipeline.placement.offload
    report["fast_paths"] = {one.name: one.passed for one in pipeline.engine.runner.checks}
    if null_gpu.is_active() and case.has_graphs:
        report["layer"] = layer_launches()
    probes.take_memory(0.4 * GIB)
    report["stages"] = {
        name: run_stage(pipeline, activity, *batches)
        for name, batches in stages(case, photo, other)
    }
    if case.switches:
        report["switches"] = switch_adapters(pipeline, activity, folder)
    gc.disable()  # closing must not depend on the collector
    pipeline.close()
    report["after_close"] = torch.cuda.memory_allocated() / GIB
    gc.enable()
    if not case.brief:
        report["server"] = serve_mixed_load(flags, photo if case.edits else None)
    if case.commands:
        commands = ["generate", PICTURE.prompt], ["edit", "Add a red hat", "--image", str(photo)]
        report["commands"] = {
            words[0]: run_command(words, scratch / f"{words[0]}.png") for words in commands
        }
    if null_gpu.is_active():
        report["spilling"] = null_gpu.spilling_kernels()
    return report


if __name__ == "__main__":
    name, folder, path = sys.argv[1], *map(Path, sys.argv[2:])
    [case] = [case for case in CASES if str(case) == name]
    logging.basicConfig(format="%(relativeCreated)d ms: %(message)s")
    probes.log.setLevel(logging.INFO)
    if null_gpu.is_active():
        cudnn = null_gpu.replace_cudnn()
        null_gpu.skip_reading_weights()
        compiling._AUTOTUNE.clear()  # Inductor's own would take long, to choose by made-up times
    probes.end_text_after(32)
    probes.cap_memory(CARDS[case.gigabytes])
    probes.take_memory(DESKTOP_GIB * GIB * case.chosen)
    os.environ[saved.FOLDER_VARIABLE] = str(path.parent)
    report = run(case, folder, path.parent)
    path.write_text(json.dumps(report | {"seconds": sum(os.times()[:4])}, indent=1))
