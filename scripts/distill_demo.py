"""Distils the demo for each lag. Prints the judge's scores, and draws FOLDER/lags.png.

python scripts/distill_demo.py FOLDER
"""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from emu_gen import ModelOptions, Pipeline
from emu_gen.demo.score import drawing_trials, editing_trials
from emu_gen.training.samples import sheet

OPTIONS = {
    4: ["--steps", "100"],
    2: [],
    1: ["--steps", "700", "--learning-rate", "3e-3"],
}  # by lag
TRIALS, SHOWN = 100, 8


def judged(label, lag, adapter=None):
    """The label with the scores, and the first drawings, whether they are right or not."""
    trials = drawing_trials(TRIALS) + editing_trials(TRIALS)
    with Pipeline.load(ModelOptions(model="demo", lora=adapter, batch_size=32)) as pipeline:
        results = pipeline.generate_all(replace(trial.request, lag=lag) for trial in trials)
    pictures = [result.images[0] for result in results]
    right = [trial.is_right(picture) for trial, picture in zip(trials, pictures, strict=True)]
    label += f": {sum(right[:TRIALS])} drawings and {sum(right[TRIALS:])} edits right, of {TRIALS}"
    print(label, flush=True)
    return label, pictures[:SHOWN]


def main(folder):
    rows = [judged("Raster order", "off")]
    for lag, options in OPTIONS.items():
        adapter = Path(folder, f"lag-{lag}")
        distill = ["emu_gen", "distill", "--model", "demo", "--lag", str(lag), "-o", adapter]
        subprocess.run([sys.executable, "-m", *distill, *options], check=True)
        rows += [judged(f"Lag {lag}", lag), judged(f"Lag {lag}, distilled", lag, adapter)]
    sheet(dict(rows), side=80).save(Path(folder, "lags.png"), optimize=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
