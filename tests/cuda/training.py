"""Runs `emu-gen train` or `distill` at full size, in this process, and writes what it saw as JSON.

python -m tests.cuda.training GIGABYTES TASK SCRATCH_FOLDER FLAGS...

TASK is t2i, x2i, distill, or sheet: t2i with the engine drawing a sample between the steps.
"""

import json
import math
import sys
from pathlib import Path

import torch

from emu_gen.cli.main import main
from emu_gen.training import digests, memory, sampler
from tests.cuda import null_gpu, probes
from tests.cuda.cards import CARDS
from tests.cuda.scenario import write_photograph

PROMPT = {"prompt": "A red fox asleep in the snow", "size": "1024x1024"}


def run(scratch, flags, task):
    write_photograph(scratch / "photo.jpg", (1024, 1024))
    row = {"file_name": "photo.jpg", "text": "A red fox asleep in the snow"}
    row |= {"reference": "photo.jpg"} if task == "x2i" else {}
    (table := scratch / "metadata.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    estimates, estimate = [], memory.estimate

    def recorded_estimate(*arguments):
        estimates.append(estimate(*arguments))
        return estimates[-1]

    memory.estimate = recorded_estimate
    # The second step is the first to run beside the optimiser's state.
    steps = ["--steps", "2", "--batch-size", "1", "--held-out", "1"]
    steps += ["--samples", "1" if task == "sheet" else "0"]
    command = ["train", str(table)]
    if task == "distill":
        (prompts := scratch / "prompts.json").write_text(json.dumps([PROMPT]))
        command = ["distill", str(prompts), "--lag", "8", "--pictures", "2", "--no-compile"]
    probes.end_text_after(0)
    sampler._SECONDS = math.inf
    exit_code = main([*command, "-o", str(scratch / "adapter"), *steps, *flags])
    peak = probes.peak_since_last_call()
    return {"exit_code": exit_code, "peak": peak, "estimate": estimates[0].total / probes.GIB}


if __name__ == "__main__":
    gigabytes, task, scratch, *flags = sys.argv[1:]
    if null_gpu.is_active():
        cudnn = null_gpu.replace_cudnn()
        torch.backends.cuda.enable_cudnn_sdp(False)  # transformers' attention would take it
        null_gpu.skip_reading_weights()
        sampler.available = lambda host: 64 * probes.GIB  # copies to the host take none
        digests.of_files = lambda paths: [path.name for path in paths]
    probes.cap_memory(CARDS[int(gigabytes)])
    report = run(Path(scratch), flags, task)
    (Path(scratch) / "report.json").write_text(json.dumps(report))
