from dataclasses import replace

import pytest
import torch

from emu_gen.bench.measure import peak_bytes
from tests.vq.networks import LITTLE, levels_apart, random_codes, random_pixels
from vq_decoder import EMU35, Codec, fast, memory, strips
from vq_decoder.blocks import attend
from vq_decoder.model import Codebook

STRIDE_16 = replace(LITTLE, ch_mult=(1, 1, 1, 1, 2), resolution=256)


@pytest.fixture
def short_strips(monkeypatch):
    """Strips as short, for a small picture, as the real ones are for a large one."""
    monkeypatch.setattr(strips, "STRIP_VALUES", 2**16)


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("encode", [False, True])
def test_the_estimate_is_close_to_the_measured_peak(short_strips, encode, low_memory):
    codec = Codec.random(STRIDE_16, low_memory=low_memory)
    run, given = (
        (codec.encode, random_pixels(160, 128)) if encode else (codec.decode, random_codes(10, 8))
    )
    estimate = memory.working_bytes(
        STRIDE_16, 10, 8, encode=encode, half=False, low_memory=low_memory, device_type="cpu"
    )
    peak = peak_bytes(lambda: run(given), "cpu")
    assert estimate == pytest.approx(peak, rel=0.1)
    whole_tensor = 4 * 32 * 160 * 128
    assert peak < (1.8 if low_memory else 3.3) * whole_tensor


def test_the_estimate_counts_what_winograd_holds():
    wide = replace(LITTLE, ch=256, ch_mult=(1, 1, 1, 1), num_res_blocks=1)
    codec, mode = Codec.random(wide), {"encode": False, "half": False, "low_memory": False}
    peak = peak_bytes(lambda: codec.decode(random_codes(8, 8)), "cpu")
    assert memory.working_bytes(wide, 8, 8, **mode, device_type="cpu") == pytest.approx(
        peak, rel=0.1
    )


def test_a_full_size_reference_is_encoded_within_2_gib_when_memory_is_short():
    mode = {"encode": True, "half": False, "device_type": "cuda"}
    assert memory.working_bytes(EMU35, 64, 64, low_memory=True, **mode) < 2 * 2**30


def test_the_two_directions_share_only_the_codebook():
    parts = memory.weight_bytes(EMU35, "encoder") + memory.weight_bytes(EMU35, "decoder")
    assert parts == memory.weight_bytes(EMU35) + 4 * 131_072 * 256


def test_attention_holds_no_quadratic_matrix():
    x = torch.ones(1, 32, 64, 80)
    assert peak_bytes(lambda: attend(x, x, x), "cpu") < 8 * x.nbytes  # the matrix is 160 times


def test_the_search_of_a_64_by_64_grid_stays_under_300_mb():
    table, latents = Codebook(EMU35.codebook_size, 2), torch.ones(1, 2, 64, 64)
    assert peak_bytes(lambda: table.search(latents), "cpu") < 300e6


def test_strips_are_chosen_when_free_memory_is_short(short_strips, monkeypatch, caplog):
    codec, codes = Codec.random(STRIDE_16), random_codes(6, 6)
    ample = peak_bytes(lambda: codec.decode(codes), "cpu")
    assert not caplog.records
    monkeypatch.setattr(memory, "free_bytes", lambda device: ample)
    assert peak_bytes(lambda: codec.decode(codes), "cpu") < 0.8 * ample
    codec.decode(codes)
    assert caplog.text.count("in strips") == 1


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA"), RuntimeError("DefaultCPUAllocator: can't allocate memory")],
)
def test_running_out_of_memory_retries_in_strips(short_strips, monkeypatch, caplog, error):
    codes = random_codes(5, 4)
    expected, run = Codec.random(STRIDE_16).decode(codes), fast.run

    def cramped(layer, x, fused):
        if x.numel() > strips.STRIP_VALUES:
            raise error
        return run(layer, x, fused)

    monkeypatch.setattr(fast, "run", cramped)
    assert levels_apart(Codec.random(STRIDE_16).decode(codes), expected) <= 1
    assert "in strips" in caplog.text
    with pytest.raises(type(error)):
        Codec.random(STRIDE_16, low_memory=False).decode(codes)
