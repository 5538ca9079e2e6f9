"""Greedy runs by the models' makers, replayed from the prompt ids that they hold."""

from dataclasses import replace

import numpy as np
from PIL import Image

from emu_gen import Request
from emu_gen.stream.prompt import Prompt
from emu_gen.stream.vocabulary import Vocabulary
from tests.checkpoints import DATA, read_data


def request_for(run, **options):
    grid = run["grid"]
    return Request(
        run["prompt"],
        task=run["task"],
        images=[DATA / "images" / name for name in run["references"]],
        size=grid and (16 * grid[1], 16 * grid[0]),
        area=run["area"],
        guidance=run["guidance"],
        top_k=1,
        text_top_k=1,
        max_text_tokens=run["max_text_tokens"],
        max_images=run["images"],
        **options,
    )


def without_images(ids):
    """The ids, and where the references were. Those are left for our own encoder to supply."""
    v = Vocabulary()
    if v.image_start not in ids:
        return tuple(ids), 0
    start, end = ids.index(v.image_start), len(ids) - ids[::-1].index(v.image_end)
    return (*ids[:start], *ids[end:]), start


def plan_for(pipeline, run, **options):
    """It needs no text vocabulary."""
    ids, at = zip(
        *(without_images(run[f"{branch}_ids"]) for branch in ("conditional", "unconditional")),
        strict=True,
    )
    return replace(pipeline.plan(request_for(run, **options)), prompt=Prompt(*ids, at))


def assert_wavefronts_match(pipeline):
    """These ids come from a plain loop over transformers' Qwen3, under the wavefront's mask."""
    runs, lagged = {run["name"]: run for run in read_data("runs.json")}, read_data("wavefront.json")
    plans = [plan_for(pipeline, runs[one["run"]], lag=one["lag"]) for one in lagged]
    for result, one in zip(pipeline.generate_all(plans), lagged, strict=True):
        assert result.tokens == one["generated_ids"]
        assert result.passes == runs[one["run"]]["max_text_tokens"] + one["image_passes"]


def assert_matches(result, run):
    assert result.tokens == run["generated_ids"]
    for image, name in zip(result.images, run["pictures"], strict=True):
        expected = np.asarray(Image.open(DATA / "images" / name), dtype=int)
        assert np.abs(np.asarray(image, dtype=int) - expected).max() <= 1
