"""What a switchable adapter costs: the switch, and a share of every pass."""

from collections.abc import Iterator

import torch

from emu_gen.bench.measure import seconds
from emu_gen.bench.passes import PassTimer
from emu_gen.bench.report import Figure
from emu_gen.checkpoint import layout
from emu_gen.checkpoint.adapter_set import NO_ADAPTERS, AdapterSet, read_one
from emu_gen.checkpoint.switching import added_weights

RANK = 32  # what `train` makes
ROUNDS = 3


def figures(timer: PassTimer, loading: float) -> Iterator[Figure]:
    """`loading` is the seconds that it took to make the timer's runner."""
    model, runner, tensors = timer.model, timer.runner, {}
    for name, (shape, _) in layout.released_tensors(model.config).items():
        if (module := name.removesuffix(".weight")).endswith("_proj"):
            tensors[f"{module}.lora_A.weight"] = torch.full((RANK, shape[1]), 1e-3)
            tensors[f"{module}.lora_B.weight"] = torch.full((shape[0], RANK), 1e-3)
    adapter = read_one(({"peft_type": "LORA", "r": RANK}, tensors), model.options)
    adapters, placement = AdapterSet.of([adapter], model.config), model.placement
    names = "adapter.switch", f"switching to an adapter of rank {RANK} that is in memory"
    if 1.1 * added_weights(adapters, placement) * placement.dtype.itemsize > model.room():
        yield Figure(*names, None, detail="does not fit")
        return
    switches, ratios = [], {width: [0.0] * ROUNDS for width in (1, 32)}
    for turn in range(ROUNDS):
        plain = {width: timer.one_pass(width) for width in ratios}
        switches.append(seconds(lambda: runner.use_adapters(adapters), placement.device, 1))
        for width, found in ratios.items():
            found[turn] = timer.one_pass(width) / plain[width]
        runner.use_adapters(NO_ADAPTERS)
    yield Figure(*names, 1e3 * min(switches), "ms")
    if model.checkpoint:  # Random weights are made, not loaded.
        label, share = "that switch, against loading", min(switches) / loading
        yield Figure("adapter.switch.against_loading", label, 100 * share, "%")
    for width, found in ratios.items():
        label = f"a pass of {width} with that adapter, against one without"
        yield Figure(f"adapter.pass.{width}", label, sorted(found)[ROUNDS // 2], "×")
