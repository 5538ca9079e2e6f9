"""The schemes on trained weights that a laptop can hold, beside int4 by plain rounding."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from emu_gen.bench.quality import kl_divergence
from emu_gen.errors import EmuError, InputError
from emu_gen.model.lowbit.formats import dequantize, group_size, quantize
from emu_gen.model.lowbit.products import round_to_fp8
from vq_decoder.compiling import first_line

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OPENINGS = "The In A Once Why def Dear How When Our She It Water To My For This We After Each"


def plain_rounding(weight: Tensor) -> Tensor:
    """The same groups as int4, each rounded to 16 values from its least weight to its greatest."""
    groups = weight.unflatten(1, (-1, group_size(weight.shape[1])))
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    step = ((high - low) / 15).clamp(min=1e-30)
    return (((groups - low) / step).round() * step + low).flatten(1)


def measure(name: str = MODEL, tokens: int = 64) -> dict[str, Any]:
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
    return {"model": name, "tokens": ids.numel(), "kl": compare(model, ids)}


@torch.no_grad()
def compare(model: Any, ids: Tensor) -> dict[str, float]:
    """KL divergence on `ids` with the layers of a Llama-like model quantised, which it alters."""
    groups = list(_fused_groups(model))
    weights = [torch.cat([linear.weight for linear in group]) for group in groups]
    exact = model(ids).logits.flatten(0, 1)

    def divergence(change: Callable[[Tensor], Tensor]) -> float:
        for group, weight in zip(groups, weights, strict=True):
            pieces = change(weight).split([linear.out_features for linear in group])
            for linear, piece in zip(group, pieces, strict=True):
                linear.weight.copy_(piece)
        return kl_divergence(exact, model(ids).logits.flatten(0, 1))

    figures = {"plain int4": divergence(plain_rounding)}
    for scheme in ("int4", "int8"):
        figures[scheme] = divergence(partial(_round_trip, scheme))
    for group in groups:
        for linear in group:
            linear.register_forward_pre_hook(_fp8_inputs)
    return figures | {"fp8": divergence(partial(_round_trip, "fp8"))}


def _fused_groups(model: Any) -> Iterator[list[nn.Linear]]:
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        yield [attention.q_proj, attention.k_proj, attention.v_proj]
        yield [attention.o_proj]
        yield [mlp.gate_proj, mlp.up_proj]
        yield [mlp.down_proj]


def _round_trip(scheme: str, weight: Tensor) -> Tensor:
    return dequantize(quantize(weight, scheme))


def _fp8_inputs(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    values, scale = round_to_fp8(inputs[0].flatten(0, 1))
    return (values.float() * scale).view_as(inputs[0])
