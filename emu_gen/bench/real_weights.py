"""The schemes on trained weights that a laptop can hold, with and without guidance.

A small language model runs in our own transformer. Its two branches are a prompt with a subject and
one without, followed by the same answer.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from emu_gen.bench.quality import kl_divergence
from emu_gen.bench.report import Figure
from emu_gen.engine.branch import common_ending
from emu_gen.engine.forward import Forward
from emu_gen.engine.work import Feed
from emu_gen.errors import EmuError, InputError
from emu_gen.model.config import ModelConfig
from emu_gen.model.linear import Dense, Linear, linear_from_stored
from emu_gen.model.lowbit.formats import Parts, group_size, quantize
from emu_gen.model.lowbit.gptq import calibrated
from emu_gen.model.lowbit.products import plain_product
from emu_gen.model.placement import Placement
from emu_gen.model.transformer import EAGER, Layer, LayerFunctions, Transformer
from vq_decoder.compiling import first_line

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GUIDANCE = 5
_SUBJECTS = "fox harbour kitchen violinist glacier market robot garden dancer train owl library"
_CALIBRATION_SUBJECTS = (
    "castle bicycle desert chef whale bridge forest clock farmer rocket "
    "village storm cat museum lake soldier bakery volcano child street"
)
_CPU, _HALF = (Placement(torch.device("cpu"), dtype) for dtype in (torch.float32, torch.bfloat16))
_LABELS = {
    "bfloat16": "bfloat16",
    "int8_cache": "float32 with int8 cache",
    "int8_gpu": "int8 as a GPU multiplies it",
    "fp8": "fp8",
    "int8": "int8 on this CPU",
    "int4": "int4 on this CPU",
    "int4_calibrated": "calibrated int4 on this CPU",
    "plain_int4": "4 bits by plain rounding",
}


class Example(NamedTuple):
    conditional: list[int]
    unconditional: list[int]
    answer: list[int]


class Divergence(NamedTuple):
    unguided: float
    guided: float
    # Guided, with each branch rounded by itself, a residual stream in the model's own precision,
    # and no calibration. That is how version 0.1.0 ran.
    simple: float | None


def plain_rounding(weight: Tensor) -> Tensor:
    """The same groups as int4, each rounded to 16 values from its least weight to its greatest."""
    groups = weight.unflatten(1, (-1, group_size(weight.shape[1])))
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    step = ((high - low) / 15).clamp(min=1e-30)
    return (((groups - low) / step).round() * step + low).flatten(1)


def figures(tokens: int = 48) -> Iterator[Figure]:
    """Downloads the model (270 MB), which writes its own test text, `tokens` on each subject."""
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError:
        raise InputError("this needs transformers: pip install 'emu-gen[bench]'") from None
    try:
        tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        llama = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    except OSError as error:
        raise EmuError(f"cannot load {MODEL} ({first_line(error)})") from error
    examples, others = (
        _write_examples(llama, tokenizer, subjects.split(), tokens)
        for subjects in (_SUBJECTS, _CALIBRATION_SUBJECTS)
    )
    found = dict(compare(llama, examples, others))
    for scheme, (unguided, guided, simple) in found.items():
        target = ("<", round(found["plain_int4"].unguided, 4)) if scheme == "int4" else None
        id_, label = f"smollm2.{scheme}", f"KL divergence of SmolLM2, {_LABELS[scheme]}"
        yield Figure(f"{id_}.unguided", f"{label}, unguided", unguided, "nats", target)
        id_, label = f"{id_}.guidance{GUIDANCE}", f"{label}, at guidance {GUIDANCE}"
        yield Figure(id_, label, guided, "nats")
        if simple is not None:
            yield Figure(f"{id_}.before", f"{label}, by the method of 0.1.0", simple, "nats")
            yield Figure(f"{id_}.lower_by", f"{label}: 0.1.0's over ours", simple / guided, "×")


def _write_examples(
    llama: Any, tokenizer: Any, subjects: Sequence[str], tokens: int
) -> list[Example]:
    texts = ["Describe a picture.", *(f"Describe a picture of the {one}." for one in subjects)]
    chats = [[{"role": "user", "content": text}] for text in texts]
    unconditional, *prompts = tokenizer(
        tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    ).input_ids
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        batch = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        ids = llama.generate(**batch, do_sample=True, min_new_tokens=tokens, max_new_tokens=tokens)
    answers = ids[:, -tokens:].tolist()
    return [Example(one, unconditional, text) for one, text in zip(prompts, answers, strict=True)]


@torch.no_grad()
def compare(
    llama: Any, examples: Sequence[Example], for_calibration: Sequence[Example]
) -> Iterator[tuple[str, Divergence]]:
    """KL divergences from float32 over the answers. The head stays exact."""
    weights = _fused_weights(llama)

    def forward(make: Callable[[str], Linear], placement: Placement = _CPU) -> Forward:
        return Forward(_transformer(llama, {n: make(n) for n in weights}, placement), placement)

    def dense(name: str, dtype: torch.dtype = torch.float32) -> Linear:
        return Dense(weights[name].to(dtype))

    @cache
    def parts(scheme: str, name: str) -> Parts:
        return quantize(weights[name], scheme)

    def low_bit(scheme: str, placement: Placement = _CPU) -> Forward:
        return forward(lambda n: linear_from_stored(parts(scheme, n), scheme, placement), placement)

    def divergence(states: tuple[Tensor, Tensor], guidance: float) -> float:
        guided = (u + guidance * (c - u) for c, u in (exact, states))
        return kl_divergence(*map(llama.lm_head, guided))

    def measure(ours: Forward, with_simple: bool = True) -> Divergence:
        states = answer_states(ours, examples)
        simple = divergence(answer_states(ours, examples, True), GUIDANCE) if with_simple else None
        return Divergence(divergence(states, 1), divergence(states, GUIDANCE), simple)

    def fitted(name: str) -> Linear:
        levels = calibrated(weights[name], parts("int4", name), moments.pop(name))
        return linear_from_stored(levels, "int4", _CPU)

    exact = answer_states(forward(dense), examples)
    yield "bfloat16", measure(forward(partial(dense, dtype=_HALF.dtype), _HALF))
    with_cache = Placement(_CPU.device, _CPU.dtype, kv_cache="int8")
    yield "int8_cache", measure(forward(dense, with_cache), False)
    yield "int8_gpu", measure(forward(lambda n: _ExactInputs(parts("int8", n)), _HALF), False)
    yield "fp8", measure(low_bit("fp8", _HALF))
    yield "int8", measure(low_bit("int8"))
    yield "plain_int4", measure(forward(lambda n: Dense(plain_rounding(weights[n]))), False)
    yield "int4", (int4 := measure(low_bit("int4")))
    moments = _second_moments(forward(dense), for_calibration)
    yield "int4_calibrated", measure(forward(fitted), False)._replace(simple=int4.simple)


def answer_states(
    forward: Forward, examples: Sequence[Example], simple: bool = False
) -> tuple[Tensor, Tensor]:
    """The hidden states [tokens, width] after each token of the answers, in either branch."""
    feeds, rows, start = [], [], 1
    for *prompts, answer in examples:
        ending = common_ending(prompts)
        for branch, prompt in enumerate(prompts):
            own = range(len(prompt), len(prompt) + len(answer))
            paired = () if branch or simple else range(own.start - ending, own.stop)
            feeds.append(Feed(prompt + answer, start, 0, paired=paired))
            rows.append(torch.tensor(own) + start - 1)
            start += own.stop
    forward.reserve(start)
    hidden = forward(feeds, _HALF_RESIDUAL if simple else None)
    return hidden[torch.cat(rows[::2])], hidden[torch.cat(rows[1::2])]


def _before(layer: Layer, x: Tensor, update: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return EAGER.before(layer, x.to(update.dtype), update, *others)


def _after(layer: Layer, *arguments: Tensor) -> tuple[Tensor, Tensor]:
    x, update = EAGER.after(layer, *arguments)
    return x.float(), update  # for the last norm, which was always in float32


_HALF_RESIDUAL = LayerFunctions(_before, _after)


class _ExactInputs(Linear):
    """What the Triton kernel computes. Unlike the CPU's, it does not round its inputs."""

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.parts = parts

    def forward(self, x: Tensor, partners: Tensor | None = None) -> Tensor:
        return plain_product(x, self.parts).to(x.dtype)


def _second_moments(forward: Forward, examples: Sequence[Example]) -> dict[str, Tensor]:
    """Of each matrix's inputs, as `calibrated` takes them."""
    moments = {}

    def record(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        moments[name] = inputs[0].T @ inputs[0]

    for name, module in forward.model.layers.named_modules(prefix="layers"):
        if isinstance(module, Linear):
            module.register_forward_pre_hook(partial(record, name))
    answer_states(forward, examples)
    return moments


def _fused_weights(llama: Any) -> dict[str, Tensor]:
    """By the names of our `Linear`s."""
    weights = {}
    for index, layer in enumerate(llama.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        groups = {
            "qkv": [attention.q_proj, attention.k_proj, attention.v_proj],
            "out": [attention.o_proj],
            "gate_up": [mlp.gate_proj, mlp.up_proj],
            "down": [mlp.down_proj],
        }
        for name, group in groups.items():
            weights[f"layers.{index}.{name}"] = torch.cat([linear.weight for linear in group])
    return weights


def _transformer(llama: Any, linears: dict[str, Linear], placement: Placement) -> Transformer:
    """A Llama is a Qwen3 without the norms of queries and keys."""
    model = Transformer(ModelConfig.from_dict(llama.config.to_dict(), codebook_size=0))
    model.embedding = llama.model.embed_tokens.weight.data
    norms = {"norm": llama.model.norm}
    for index, theirs in enumerate(llama.model.layers):
        norms[f"layers.{index}.attention_norm"] = theirs.input_layernorm
        norms[f"layers.{index}.feed_forward_norm"] = theirs.post_attention_layernorm
        for name in ("q_norm", "k_norm"):
            model.set_submodule(f"layers.{index}.{name}", nn.Identity())
    for name, norm in norms.items():
        model.get_submodule(name).weight = norm.weight.data.to(placement.dtype)
    for name, linear in linears.items():
        model.set_submodule(name, linear)
    return model
