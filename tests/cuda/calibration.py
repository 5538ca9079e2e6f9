"""Calibrates at full size, in this process, and writes what it saw as JSON.

python -m tests.cuda.calibration GIGABYTES MODEL_FOLDER REPORT
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import torch

from emu_gen import ModelOptions
from emu_gen.calibration import run
from emu_gen.calibration.layers import LayerByLayer
from tests.cuda import null_gpu, probes
from tests.cuda.cards import CARDS
from tests.cuda.scenario import PICTURE


def replace_cusolver():
    """A Cholesky factor then allocates its result, but not the solver's workspace."""

    def cholesky(matrix, **_):
        return matrix.mT.clone(memory_format=torch.contiguous_format).mT

    torch.linalg.cholesky = cholesky


def calibrate(folder):
    """The whole model samples. Then two layers stand for all, since each takes the same memory."""
    report = {}

    def with_few_layers(checkpoint, *others):
        report["sampling"] = probes.peak_since_last_call()
        vertical = min(1, checkpoint.config.vertical_layers)
        few = {"layers": 2 - vertical, "vertical_layers": vertical, "vertical_start": 0}
        return LayerByLayer(replace(checkpoint, config=replace(checkpoint.config, **few)), *others)

    run.LayerByLayer = with_few_layers
    calibration = run.Calibration(ModelOptions(model=folder), [PICTURE], count=1)
    report["held"] = []
    for number, parts in enumerate(calibration.start()):
        assert parts["weight"].is_cuda
        if number % 4 == 0:
            report["held"].append(torch.cuda.memory_allocated() / probes.GIB)
    calibration.divergences()
    return report | {"layers": probes.peak_since_last_call()}


if __name__ == "__main__":
    gigabytes, folder, path = sys.argv[1:]
    if null_gpu.is_active():
        cudnn = null_gpu.replace_cudnn()
        replace_cusolver()
        null_gpu.skip_reading_weights()
    probes.end_text_after(32)
    probes.cap_memory(CARDS[int(gigabytes)])
    Path(path).write_text(json.dumps(calibrate(folder)))
