import importlib
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from emu_gen.engine.sampling import (
    NOT_FINITE,
    PLAIN,
    Sampling,
    SamplingKernels,
    candidates,
    gumbel,
    gumbel_from_bits,
    noise_key,
    sample,
)
from emu_gen.engine.work import Draw, Feed, Work
from emu_gen.stream.grammar import Allowed
from tests.engines import checkpoint_of, make_runner, qwen3
from tests.kernels import ARCHITECTURES, compiled_for, interpreted


def statistics():
    """Imported late, so that this file's GPU tests run without scipy."""
    return importlib.import_module("scipy.stats")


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
    assert statistics().kstest(noise.flatten(), "gumbel_r").pvalue > 0.001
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
    assert statistics().chisquare(counts, best.double().softmax(0) * len(many)).pvalue > 0.001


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


def triton_kernels():
    kernel = pytest.importorskip("emu_gen.engine.sampling_kernel")
    return SamplingKernels(best_of_blocks=kernel.best_of_blocks)


def with_all_noise_at_once(scores, noise, temperature):
    """How 0.1.0 sampled with no top-k."""
    if temperature != 1:
        scores = (scores - scores.amax(1, keepdim=True)) / max(temperature, 1e-30)
    best, ids = (scores + gumbel(noise, torch.arange(scores.shape[1]).expand_as(scores))).max(1)
    return ids.masked_fill(~best.isfinite(), NOT_FINITE)


def awkward_scores(rows, width):
    scores = 3 * torch.randn(rows, width + 2, generator=torch.Generator().manual_seed(0))
    scores[0, width // 3], scores[1, -3], scores[2, :-9] = torch.nan, torch.inf, -torch.inf
    scores[3], scores[4] = -torch.inf, 1e12  # the second swallows the noise, so all its ids tie
    return scores[:, :width]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, under the interpreter
@pytest.mark.parametrize("temperature", [1, 0.7, 1e-300])
@pytest.mark.parametrize(("fused", "shape"), [(False, (64, 20_001)), (True, (9, 5000))])
def test_noise_in_blocks_gives_the_ids_of_all_noise_at_once(fused, shape, temperature):
    scores, noise = awkward_scores(*shape), keys([2**64 - 1], range(shape[0]))
    kernels = triton_kernels() if fused else PLAIN
    with interpreted() if fused else nullcontext():
        found = sample(scores, noise, Sampling(131_072, 1, temperature), kernels)
    assert torch.equal(found, with_all_noise_at_once(scores, noise, temperature))


class LargestTensor(TorchDispatchMode):
    """Counts the elements of new tensors, and not those of views."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self.elements = max(self.elements, *(one.numel() for one in tree_leaves(result)))
        return result


@pytest.mark.parametrize("temperature", [1, 0.7])
def test_64_rows_with_no_top_k_make_no_tensor_as_large_as_the_scores(temperature):
    scores, noise = torch.zeros(64, 131_072), keys([0], range(64))
    with LargestTensor() as largest:
        sample(scores, noise, Sampling(131_072, 1, temperature))
    assert 0 < largest.elements <= scores.numel() // 32


@pytest.mark.parametrize(
    "architecture",
    [pytest.param(sm, marks=[pytest.mark.slow] * (sm != 90)) for sm in ARCHITECTURES],
)
def test_one_compiled_kernel_serves_text_and_codes_and_keeps_one_score_a_block(architecture):
    table, kernels = torch.empty(64, 4, dtype=torch.int64, device="meta"), triton_kernels()
    with compiled_for(architecture) as built, LargestTensor() as largest:
        for rows, width, temperature in ((64, 131_072, 1), (1, 151_854, 0.7)):
            scores = table.new_empty(1).float().expand(rows, width)
            sample(scores, table[:rows, 2], Sampling(width, 1, temperature), kernels)
    assert built[0].hash == built[1].hash
    assert largest.elements == 64 * 64
    assert "lg2.approx" not in built[0].asm["ptx"]  # It would round differently from torch's log.


@pytest.mark.gpu
@pytest.mark.parametrize("sampling", [Sampling(5120), Sampling(131_072), Sampling(131_072, 1, 0.7)])
def test_a_gpu_samples_what_a_cpu_samples(sampling):
    scores = 3 * torch.randn(64, 131_072, generator=torch.Generator().manual_seed(0))
    noise = keys([7], range(64))
    for kernels in (PLAIN, triton_kernels()):
        found = sample(scores.cuda(), noise.cuda(), sampling, kernels)
        assert torch.equal(found.cpu(), sample(scores, noise, sampling))
