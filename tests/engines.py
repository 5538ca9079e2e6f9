"""Engines over the test checkpoints, below the pipeline."""

import functools
from dataclasses import replace

import torch

from emu_gen.checkpoint.load import load_model
from emu_gen.checkpoint.preflight import inspect
from emu_gen.engine.engine import Engine
from emu_gen.engine.runner import Runner
from emu_gen.engine.sampling import Sampling
from emu_gen.engine.spec import JobSpec
from emu_gen.model.placement import Placement
from emu_gen.options import ModelOptions
from emu_gen.sizes import Grid
from emu_gen.stream.rules import Rules

CPU = Placement(torch.device("cpu"), torch.float32)


@functools.cache
def checkpoint_of(folder):
    return inspect(ModelOptions(model=folder))


def make_runner(folder, paths=(), **placement):
    placement = replace(CPU, **placement)
    return Runner(load_model(checkpoint_of(folder), placement), placement, paths)


def make_engine(folder, paths=(), max_slots=10_000, max_jobs=8, **placement):
    runner = make_runner(folder, paths, **placement)
    return Engine(runner, checkpoint_of(folder).vocabulary, max_slots, max_jobs)


def make_spec(folder, prompt="a fox", grid=(4, 5), rules=None, **changes):
    checkpoint = checkpoint_of(folder)
    spec = JobSpec(
        checkpoint.family.prompt(checkpoint.tokenizer, checkpoint.vocabulary, "t2i", prompt),
        rules or Rules(Grid(*grid), max_text_tokens=2),
        seed=1,
        guidance=2.0,
        # Warm, so that on noise weights some guesses hold and some do not.
        codes=Sampling(400, temperature=4.0),
        text=Sampling(50, 0.9),
        window=1,
    )
    return replace(spec, **changes)


def finish(engine, *specs):
    jobs = [engine.submit(spec) for spec in specs]
    while engine.busy:
        engine.step()
    assert [job.error for job in jobs] == [None] * len(jobs)
    return jobs


def tokens_of(engine, spec):
    return finish(engine, spec)[0].answer.tokens


@functools.cache
def qwen3(folder):
    """The oracle: transformers' own network with the folder's weights."""
    import json

    from safetensors.torch import load_file
    from transformers import Qwen3Config, Qwen3ForCausalLM

    config = json.loads((folder / "config.json").read_text())
    del config["model_type"], config["architectures"]
    model = Qwen3ForCausalLM(Qwen3Config(**config)).float().eval().requires_grad_(False)
    shards = [load_file(path) for path in folder.glob("*.safetensors")]
    model.load_state_dict({name: tensor for shard in shards for name, tensor in shard.items()})
    return model
