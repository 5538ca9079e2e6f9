import pytest
import torch
from scipy.stats import chisquare, kstest

from emu_gen.engine.sampling import (
    NOT_FINITE,
    Sampling,
    candidates,
    gumbel,
    gumbel_from_bits,
    noise_key,
    sample,
)
from emu_gen.engine.work import Draw, Feed, Work
from emu_gen.stream.grammar import Allowed
from tests.engines import checkpoint_of, make_runner, qwen3


def keys(seeds, positions):
    return torch.tensor([noise_key(seed, position) for seed in seeds for position in positions])


def test_noise_is_finite_at_the_extreme_hashes():
    assert gumbel_from_bits(torch.tensor([0, -1, 2**63 - 1, -(2**63)])).isfinite().all()


def test_noise_is_splitmix64():
    """Its published first output for the state 0. A change here changes every user's pictures."""
    expected = gumbel_from_bits(torch.tensor([[0xE220A8397B1DCDAF - 2**64]]))
    assert torch.equal(gumbel(torch.tensor([0]), torch.tensor([[1]])), expected)


def test_noise_is_gumbel_and_unrelated_across_seeds_positions_and_ids():
    noise = gumbel(keys(range(4), range(4)), torch.arange(20_000).expand(16, -1))
    assert kstest(noise.flatten(), "gumbel_r").pvalue > 0.001
    series = torch.cat([noise[:, 1:], noise[:, :-1]])
    assert (torch.corrcoef(series) - torch.eye(32)).abs().max() < 0.035


def test_the_largest_seed_works():
    assert keys([2**64 - 1, 0], [0]).unique().numel() == 2


@pytest.mark.parametrize("vary", ["seed", "position"])
def test_frequencies_follow_the_guided_top_k_distribution(tiny, vary):
    """The expected shares come from Qwen3 and BAAI's formula, the counts from the runner."""
    v, guidance, sampling = checkpoint_of(tiny).vocabulary, 1.5, Sampling(12, temperature=2.0)
    prompts = [5, 6, 7, v.header_end], [9, v.header_end]
    cond, uncond = (qwen3(tiny)(torch.tensor([p])).logits[0, -1].log_softmax(0) for p in prompts)
    best, codes = ((uncond + guidance * (cond - uncond))[v.first_code :] / 2.0).topk(12)

    many = range(20_000)
    noise = (keys(many, [3]) if vary == "seed" else keys([3], many)).tolist()
    draw = Draw(
        [(-1,)] * len(many), noise, Allowed(range(v.first_code, v.size)), sampling, guidance
    )
    runner = make_runner(tiny)
    runner.reserve(20)
    [drawn] = runner.run([Work([Feed(prompts[0], 1, 0), Feed(prompts[1], 10, 0)], draw)])

    counts = torch.tensor(drawn.ids).bincount(minlength=v.codebook_size)[codes]
    assert counts.sum() == len(many)
    assert chisquare(counts, best.double().softmax(0) * len(many)).pvalue > 0.001


@pytest.mark.parametrize(
    "sampling", [Sampling(50, 0.9), Sampling(20, 0.5, 0.7), Sampling(999, 0.01)]
)
def test_keeps_the_ids_that_transformers_keeps(sampling):
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    scores = expected = 2 * torch.randn(8, 200, generator=torch.Generator().manual_seed(0))
    for warper in (
        TemperatureLogitsWarper(sampling.temperature),
        TopKLogitsWarper(sampling.top_k),
        TopPLogitsWarper(sampling.top_p),
    ):
        expected = warper(None, expected)
    kept, ids = candidates(scores, sampling)
    found = torch.full_like(scores, -torch.inf).scatter(1, ids, kept)
    torch.testing.assert_close(found.softmax(1), expected.softmax(1))


@pytest.mark.parametrize("sampling", [Sampling(1), Sampling(50, 1, 0), Sampling(50, 0.9, 1e-300)])
def test_greedy(sampling):
    scores = torch.randn(30, 100, generator=torch.Generator().manual_seed(0))
    assert torch.equal(sample(scores, keys([0], range(30)), sampling), scores.argmax(1))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_overflow_is_reported_and_not_sampled(bad):
    scores = torch.tensor([[0.0, bad, 1.0], [-torch.inf, -torch.inf, 1.0]])
    assert sample(scores, keys([0], [0, 1]), Sampling(3)).tolist() == [NOT_FINITE, 2]


@pytest.mark.gpu
def test_a_gpu_samples_what_a_cpu_samples():
    scores = 3 * torch.randn(64, 131_072, generator=torch.Generator().manual_seed(0))
    noise = keys([7], range(64))
    found = sample(scores.cuda(), noise.cuda(), Sampling(5120))
    assert torch.equal(found.cpu(), sample(scores, noise, Sampling(5120)))
