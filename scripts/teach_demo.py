"""Teaches the demo two words, and then an edit, with `emu-gen train`. Its judge marks both.

python scripts/teach_demo.py FOLDER [options of `emu-gen train`]
"""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

from emu_gen import ModelOptions, Pipeline, Request
from emu_gen.demo import judge
from emu_gen.demo.prompts import THINGS, Drawing
from emu_gen.demo.scenes import SIDE, render, scatter
from emu_gen.demo.score import Trial, drawing_trials

EXAMPLES, TRIALS, SIZE = 32, 100, (SIDE, SIDE)
WORDS = {"a sun": Drawing((("yellow", "circle"),)), "a tree": Drawing((("green", "triangle"),))}
EDIT = "night"  # every shape turns blue


def words(folder, random):
    """Writes the examples, which have any place, size and shade. Returns the trials."""
    trials = []
    for prompt, drawing in WORDS.items():
        for index in range(EXAMPLES):
            picture = render(scatter(drawing.things, SIZE, random), random=random)
            picture.save(folder / f"{prompt} {index}.png")
            (folder / f"{prompt} {index}.txt").write_text(prompt)
        is_right = partial(judge.is_drawn, drawing=drawing)
        trials += [Trial(Request(prompt, seed=n), is_right) for n in range(TRIALS // len(WORDS))]
    return trials


def edit(folder, random):
    """The same for pairs. The trials' references are not among the examples."""
    trials = []
    with (folder / "metadata.jsonl").open("w") as table:
        for index in range(EXAMPLES + TRIALS):
            before = scatter(random.sample([t for t in THINGS if "blue" not in t], 2), SIZE, random)
            after = tuple(replace(shape, colour="blue") for shape in before)
            if index < EXAMPLES:
                row = {"reference": f"{index}-day.png", "file_name": f"{index}-night.png"}
                render(before).save(folder / row["reference"])
                render(after).save(folder / row["file_name"])
                print(json.dumps(row | {"text": EDIT}), file=table)
            else:
                request = Request(EDIT, images=[render(before)], seed=index)
                trials.append(Trial(request, partial(judge.shows, scene=after)))
    return trials


def right(pipeline, trials):
    results = pipeline.generate_all(trial.request for trial in trials)
    return sum(t.is_right(r.images[0]) for t, r in zip(trials, results, strict=True))


def seconds():
    """On the clock, and of the CPU time of finished child processes."""
    return time.perf_counter(), sum(os.times()[2:4])


def main(folder, *flags):
    for lesson in (words, edit):
        data, adapter = Path(folder, lesson.__name__), Path(folder, f"{lesson.__name__}-lora")
        data.mkdir(parents=True)
        trials, began = lesson(data, Random(0)), seconds()
        train = [sys.executable, "-m", "emu_gen", "train", data, "--model", "demo", "-o", adapter]
        subprocess.run([*train, *flags], check=True, stdout=subprocess.DEVNULL)
        wall, cpu = (now - then for now, then in zip(seconds(), began, strict=True))
        with Pipeline.load(ModelOptions(model="demo", lora=adapter)) as pipeline:
            new, old = right(pipeline, trials), right(pipeline, drawing_trials(20))
        print(
            f"{lesson.__name__}: {new} of {TRIALS} right, and {old} of 20 drawings that it knew "
            f"before. Training took {wall:.0f} s, and {cpu:.0f} s of CPU time.",
            flush=True,
        )


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
