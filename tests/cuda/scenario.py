"""Runs one case of `cards.py` at full size, in this process, and writes what it saw as JSON.

python -m tests.cuda.scenario CASE MODEL_FOLDER REPORT
"""

import gc
import io
import json
import logging
import sys
import time
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image

from emu_gen import ModelOptions, Pipeline, Request
from emu_gen.cli.main import main
from emu_gen.pipeline import Done, Picture
from tests.cuda import null_gpu, probes
from tests.cuda.cards import CARDS, CASES
from tests.cuda.probes import GIB
from tests.cuda.server_load import serve_mixed_load

PICTURE = Request("A red fox asleep in the snow", size=(1024, 1024), seed=0)


def write_photograph(path, size):
    """A JPEG of a camera's size, with detail in every channel."""
    channels = [Image.effect_noise((200, 150), 80).resize(size) for _ in range(3)]
    Image.merge("RGB", channels).save(path)
    return path


def check(flags):
    with redirect_stdout(io.StringIO()) as output:
        main(["check", "--json", "--size", "1024x1024", *flags])
    return json.loads(output.getvalue())


def pictures_made(pipeline, requests):
    events = list(pipeline.stream(requests))
    sizes = [event.image.size for event in events if isinstance(event, Picture)]
    assert set(sizes) <= {(1024, 1024)}, sizes
    return sum(isinstance(event, Done) for event in events)


def after_warm_up(pipeline, activity):
    """Three pictures whose prompts differ by 200 tokens: the stand-in table has one a letter."""
    compiled, destroyed, syncs_a_pass, made = activity.compiled, activity.destroyed, set(), 0
    for length in (1, 100, 200):
        pipeline.submit(replace(PICTURE, prompt=PICTURE.prompt + "x" * length))
        while pipeline.active:
            passes, captured = pipeline.passes, activity.captured
            with probes.counting_syncs() as syncs:
                events = pipeline.step()
            decoded = any(isinstance(event, Picture) for event in events)
            made += decoded
            if pipeline.passes > passes and activity.captured == captured and not decoded:
                syncs_a_pass.add(len(syncs))
    return {
        "pictures": made,
        "compiled": activity.compiled - compiled,
        "graphs_lost": activity.destroyed - destroyed,
        "syncs_a_pass": sorted(syncs_a_pass),
    }


def layer_launches(layers):
    """The kernels of one layer, from one attention to the next, in the last graph captured."""
    kernels = null_gpu.last_graph()
    starts = [n for n, name in enumerate(kernels) if name == "attend_split"]
    assert len(starts) == layers
    return kernels[starts[1] : starts[2]]


def run(case, folder, scratch):
    flags = ["--model", str(folder), *case.options.split()]
    words = iter(flags)
    options = ModelOptions(**{flag[2:].replace("-", "_"): next(words) for flag in words})
    photo = write_photograph(scratch / "photo.jpg", (4032, 3024))
    activity = probes.Activity()
    report = {"check": {"picture": check(flags), "edit": check([*flags, "--image", str(photo)])}}
    if not case.fits:
        report["exit_code"] = main(["generate", "a fox", "-o", str(scratch / "fox.png"), *flags])
        return report | {"peak": probes.peak_since_last_call()}

    pipeline = Pipeline.load(options, [PICTURE])
    report["stranded"] = (torch.cuda.memory_reserved() - torch.cuda.memory_allocated()) / GIB
    report["offload"] = pipeline.placement.offload
    report["fast_paths"] = {one.name: one.passed for one in pipeline.engine.runner.checks}
    if null_gpu.is_active():
        report["layer"] = layer_launches(pipeline.checkpoint.config.layers)
    probes.take_memory(0.4 * GIB)
    made = report["made"] = {"picture": pictures_made(pipeline, [PICTURE])}
    peaks = report["peaks"] = {"picture": probes.peak_since_last_call()}
    report["warm"] = after_warm_up(pipeline, activity)
    if case.edits:
        made["edit"] = pictures_made(pipeline, [replace(PICTURE, task="x2i", images=(photo,))])
        peaks["edit"] = probes.peak_since_last_call()
    eight = [replace(PICTURE, prompt=PICTURE.prompt + " again" * n, seed=n) for n in range(8)]
    made["eight"] = pictures_made(pipeline, eight)
    if case.edits:  # the cache has grown as far as it can, and a new reference needs the encoder
        other = write_photograph(scratch / "other.jpg", (3024, 4032))
        edit = replace(PICTURE, task="x2i", images=(other,))
        made["edit among others"] = pictures_made(pipeline, [eight[0], edit, eight[1]])

    gc.disable()  # closing must not depend on the collector
    pipeline.close()
    report["after_close"] = torch.cuda.memory_allocated() / GIB
    gc.enable()
    report["server"] = serve_mixed_load(flags, photo if case.edits else None)
    return report


if __name__ == "__main__":
    name, folder, path = sys.argv[1], *map(Path, sys.argv[2:])
    [case] = [case for case in CASES if str(case) == name]
    logging.basicConfig(format="%(relativeCreated)d ms: %(message)s")
    if null_gpu.is_active():
        cudnn = null_gpu.replace_cudnn()
        null_gpu.skip_reading_weights()
    probes.cap_memory(CARDS[case.gigabytes])
    began = time.perf_counter()
    report = run(case, folder, path.parent)
    path.write_text(json.dumps(report | {"seconds": time.perf_counter() - began}, indent=1))
