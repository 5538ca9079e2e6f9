import math
from dataclasses import replace

import pytest
import torch

from emu_gen.bench import lags, quality, real_weights
from emu_gen.engine.forward import Forward
from emu_gen.model.linear import Dense
from emu_gen.options import ModelOptions
from emu_gen.pipeline import Pipeline
from emu_gen.pipeline.plan import make_plan
from emu_gen.request import Request
from tests.engines import CPU


def test_kl_divergence_of_two_coins():
    fair, biased = torch.tensor([[3.0, 3.0]]), torch.tensor([[0.0, math.log(3)]])
    assert quality.kl_divergence(fair, biased) == pytest.approx(math.log(4 / 3) / 2, rel=1e-5)


def test_the_scored_logits_are_those_that_the_engine_draws_from(tiny, monkeypatch):
    monkeypatch.setattr(quality, "_CHUNK", 16)
    pipeline = Pipeline.load(ModelOptions(model=tiny, device="cpu"))
    request = Request("a fox", size="64x48", top_k=1, guidance=4, max_text_tokens=2, seed=0)
    result, vocabulary = pipeline.generate(request), pipeline.checkpoint.vocabulary
    spec = make_plan(result.request, pipeline.checkpoint).spec([])

    def best(spec):
        forward = pipeline.engine.runner.forward
        logits = quality.guided_logits(forward, vocabulary, spec, result.tokens)
        return tuple(logits.argmax(1).tolist())

    assert best(spec) == result.segments[-1].codes != best(replace(spec, guidance=1))


def test_fewer_bits_diverge_further(tiny, monkeypatch):
    monkeypatch.setattr(quality, "PROMPTS", ["a fox"])
    figures = quality.divergences(ModelOptions(model=tiny, device="cpu"), (64, 64))
    kl = {figure.id.removeprefix("kl."): figure.value for figure in figures}
    assert 0 < kl["int8"] < kl["fp8"]
    assert 0 < kl["int8_cache"] < kl["int4"]
    assert kl["int8"] < kl["int4"] / 10


@pytest.fixture(scope="module")
def llama():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for weight in model.model.layers.parameters():  # Trained matrices have columns of many sizes.
        weight *= (torch.randn(weight.shape[-1]) / 2).exp()
    return model


def examples(count, seed):
    """The prompts differ in one token."""
    rows = torch.randint(50, (count, 32), generator=torch.Generator().manual_seed(seed)).tolist()
    return [real_weights.Example(row[:8], row[:7], row[8:]) for row in rows]


def test_our_transformer_gives_a_llamas_hidden_states(llama):
    linears = {name: Dense(one) for name, one in real_weights._fused_weights(llama).items()}
    forward = Forward(real_weights._transformer(llama, linears, CPU), CPU)
    both = examples(2, seed=0)
    for branch, states in enumerate(real_weights.answer_states(forward, both)):
        ids = torch.tensor([one[branch] + one.answer for one in both])
        expected = llama.model(ids).last_hidden_state[:, -24:].flatten(0, 1)
        torch.testing.assert_close(states, expected, atol=1e-4, rtol=0)


def test_the_comparison_on_a_llama(llama):
    kl = dict(real_weights.compare(llama, examples(8, seed=0), examples(16, seed=1)))
    order = [kl[scheme].unguided for scheme in ("int8", "fp8", "int4", "plain_int4")]
    assert order == sorted(order)
    for scheme in ("bfloat16", "fp8", "int8", "int4_calibrated"):
        assert kl[scheme].unguided < kl[scheme].guided < kl[scheme].simple, scheme


@pytest.mark.slow
def test_smaller_lags_take_fewer_passes_and_diverge_further(monkeypatch):
    monkeypatch.setattr(lags, "_SEEDS", 1)
    found = {one.id: one.value for one in lags.figures(ModelOptions(model="demo", device="cpu"))}
    # One more pass decides to start the picture.
    assert [found[f"passes.{lag}"] - 1 for lag in (4, 2, 1)] == [36, 22, 15]
    assert 0 < found["kl.4"] < found["kl.2"] < found["kl.1"]
    assert 0 < found["kl.int8"] < found["kl.int4"] and found["seconds.off"] > 0
