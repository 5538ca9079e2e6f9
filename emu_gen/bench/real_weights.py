"""The schemes on trained weights that a laptop can hold, beside int4 by plain rounding."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from emu_gen.bench.quality import kl_divergence
from emu_gen.bench.report import Figure
from emu_gen.errors import EmuError, InputError
from emu_gen.model.linear import Dense, Linear, linear_from_stored
from emu_gen.model.lowbit.formats import group_size, quantize
from emu_gen.model.placement import Placement
from vq_decoder.compiling import first_line

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN_INT4 = "plain int4"
_CPU = Placement(torch.device("cpu"), torch.float32)
_OPENINGS = "The In A Once Why def Dear How When Our She It Water To My For This We After Each"


def plain_rounding(weight: Tensor) -> Tensor:
    """The same groups as int4, each rounded to 16 values from its least weight to its greatest."""
    groups = weight.unflatten(1, (-1, group_size(weight.shape[1])))
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    step = ((high - low) / 15).clamp(min=1e-30)
    return (((groups - low) / step).round() * step + low).flatten(1)


def figures(name: str = MODEL, tokens: int = 64) -> Iterator[Figure]:
    """Downloads the model (270 MB), which writes its own test text, `tokens` from each opening."""
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError:
        raise InputError("this needs transformers: pip install 'emu-gen[bench]'") from None
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        raise EmuError(f"cannot load {name} ({first_line(error)})") from error
    ids = torch.tensor([tokenizer(word).input_ids[:1] for word in _OPENINGS.split()])
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        length = {"min_new_tokens": tokens - 1, "max_new_tokens": tokens - 1}
        ids = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, **length)
    found = compare(model, ids)
    for scheme, divergence in found.items():
        target = ("<", round(found[PLAIN_INT4], 4)) if scheme == "int4" else None
        id_ = f"kl.language_model.{scheme.replace(' ', '_')}"
        yield Figure(id_, f"KL divergence of {name}, {scheme}", divergence, "nats", target)


@torch.no_grad()
def compare(model: Any, ids: Tensor) -> dict[str, float]:
    """KL divergence on `ids`, with a Llama-like model's layers multiplied by our own products."""
    exact = model(ids).logits.flatten(0, 1)
    found = {}
    for scheme in (PLAIN_INT4, "int4", "int8", "fp8"):
        with ExitStack() as hooks:
            for group in _fused_groups(model):
                for linear, product in zip(group, _products(group, scheme), strict=True):
                    hooks.enter_context(linear.register_forward_hook(partial(_instead, product)))
            found[scheme] = kl_divergence(exact, model(ids).logits.flatten(0, 1))
    return found


def _fused_groups(model: Any) -> Iterator[list[nn.Linear]]:
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        yield [attention.q_proj, attention.k_proj, attention.v_proj]
        yield [attention.o_proj]
        yield [mlp.gate_proj, mlp.up_proj]
        yield [mlp.down_proj]


def _products(group: list[nn.Linear], scheme: str) -> Iterator[Linear]:
    """The group is quantised as one matrix, as loading does, and then cut up again."""
    if scheme == PLAIN_INT4:
        yield from (Dense(plain_rounding(linear.weight)) for linear in group)
        return
    parts, first = quantize(torch.cat([linear.weight for linear in group]), scheme), 0
    for linear in group:
        rows = slice(first, first := first + linear.out_features)
        own = {name: part if name == "column_scale" else part[rows] for name, part in parts.items()}
        yield linear_from_stored(own, scheme, _CPU)


def _instead(product: Linear, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return product(inputs[0].flatten(0, 1)).reshape(output.shape)
