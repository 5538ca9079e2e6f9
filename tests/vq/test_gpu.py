"""What only a CUDA device can show."""

import pytest
import torch
from torch._dynamo.utils import counters

from emu_gen.bench.measure import peak_bytes
from tests.vq.networks import assert_matches_reference, levels_apart, random_codes, random_pixels
from vq_decoder import EMU35, Codec, memory
from vq_decoder.blocks import attend, group_norm
from vq_decoder.norm import normalise
from vq_decoder.trial import decibels

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def full():
    codec = Codec.random(EMU35, "cuda")
    codec.warm_up(51, 80)
    return codec


@pytest.mark.parametrize("compile", [False, True])
def test_float32_gives_baais_codes_and_pictures(small, compile):
    assert_matches_reference(Codec.load(small / "vq", "cuda", compile=compile, half=False))


def test_every_fast_path_is_on_by_default_and_passes(full):
    passed = {name for name, ok, _ in full.self_check() if ok}
    paths = ["float16", "fused GroupNorm", "compiled blocks", "low memory"]
    assert passed >= {f"VQ decoder: {path}" for path in paths} | {"VQ encoder: low memory"}


def test_a_whole_picture_is_repeatable_and_above_40_db(full):
    codes = random_codes(51, 80, size=EMU35.codebook_size)
    exact = Codec.random(EMU35, "cuda", compile=False, half=False).decode(codes)
    pixels = full.decode(codes.cuda())
    assert decibels(pixels, exact, 255) > 40
    assert torch.equal(full.decode(codes), pixels)
    in_strips = Codec.random(EMU35, "cuda", compile=False, half=False, low_memory=True)
    assert levels_apart(in_strips.decode(codes), exact) <= 1


def test_a_new_size_and_a_stay_in_host_memory_compile_nothing(full):
    graphs, held = counters["stats"]["unique_graphs"], torch.cuda.memory_allocated()
    full.to("cpu")
    assert held - torch.cuda.memory_allocated() >= memory.weight_bytes(EMU35)
    full.to("cuda", only="decoder")
    for grid in [(64, 64), (41, 97), (1, 5)]:
        full.decode(random_codes(*grid))
    full.to("cuda")
    assert counters["stats"]["unique_graphs"] == graphs


def test_a_reference_is_encoded_within_2_gib_in_strips():
    codec = Codec.random(EMU35, "cuda", low_memory=True)
    assert peak_bytes(lambda: codec.encode(random_pixels(1024, 1024)), "cuda") < 2 * 2**30


def test_attention_over_the_largest_grid_holds_no_quadratic_matrix():
    x = torch.randn(1, 1024, 256, 256, device="cuda", dtype=torch.float16)
    assert peak_bytes(lambda: attend(x, x, x), "cuda") < 8 * x.nbytes  # the matrix is 64 times


@torch.no_grad()
def test_the_kernel_reaches_past_32_bit_offsets():
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB")
    row = torch.randn(1, 1, 4096, 256, device="cuda", dtype=torch.float16)
    x = row.repeat(1, 2050, 1, 1).permute(0, 3, 1, 2)
    layer = group_norm(256).cuda()
    expected = normalise(row.permute(0, 3, 1, 2), layer, fused=False)
    result = normalise(x, layer, fused=True)[:, :, -1:]
    torch.testing.assert_close(result, expected, rtol=2e-3, atol=2e-3)


def test_autotuning_is_quiet(small, capfd):
    codec = Codec.load(small / "vq", "cuda", autotune=True)
    assert ("VQ decoder: compiled blocks", True) in [check[:2] for check in codec.self_check()]
    assert len(capfd.readouterr().err.splitlines()) < 5
