from functools import partial

import pytest
import torch

from tests.vq.networks import (
    LITTLE,
    assert_matches_reference,
    levels_apart,
    random_codes,
    random_pixels,
    reference_pictures,
)
from vq_decoder import Codec, VQError, VQModel, fast, strips, winograd
from vq_decoder.model import from_pixels, random_model, to_pixels


@pytest.fixture(scope="module")
def codec():
    return Codec.random(LITTLE)


@pytest.mark.parametrize("low_memory", [False, True])
def test_codes_and_pictures_are_baais(small, monkeypatch, low_memory):
    monkeypatch.setattr(strips, "STRIP_VALUES", 2**16)
    assert_matches_reference(Codec.load(small / "vq", low_memory=low_memory))


def test_winograd_serves_the_decoder_alone_and_keeps_baais_pictures(small, monkeypatch):
    codec, convs, conv = Codec.load(small / "vq"), [], winograd.conv
    monkeypatch.setattr(winograd, "is_faster", lambda *args: True)
    monkeypatch.setattr(winograd, "conv", lambda *args: convs.append(1) or conv(*args))
    codec.encode(random_pixels(16, 16))
    assert not convs
    codes, pixels = reference_pictures()[0]
    assert levels_apart(codec.decode(codes), pixels) <= 1
    assert len(convs) == 2 * 17


@pytest.mark.parametrize("grid", [(1, 1), (1, 7), (6, 1), (5, 3)])
def test_any_grid_and_batch_match_the_plain_model(codec, grid):
    plain = random_model(LITTLE, "cpu")
    codes, pixels = random_codes(*grid, batch=2), random_pixels(4 * grid[0], 4 * grid[1], batch=2)
    assert levels_apart(codec.decode(codes), to_pixels(plain.decode(codes))) <= 1
    assert torch.equal(codec.encode(pixels), plain.encode(from_pixels(pixels)))


def test_the_plain_model_trains():
    model = VQModel(LITTLE)
    latents = model.quant_conv(model.encoder(from_pixels(random_pixels(8, 8, batch=2))))
    mixed = latents + model.quantize(model.quantize.search(latents))
    model.decoder(model.post_quant_conv(mixed)).square().mean().backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []


@pytest.mark.parametrize(
    ("codes", "cause"),
    [
        (torch.tensor([[[0, 64]]]), "code 64 is outside the codebook, 0 to 63"),
        (torch.tensor([[[-1, 0]]]), "code -1 is outside"),
        (torch.zeros(2, 2, dtype=torch.int64), r"not int64 \[2, 2\]"),
        (torch.zeros(1, 0, 2, dtype=torch.int64), r"not int64 \[1, 0, 2\]"),
        (torch.zeros(1, 2, 2), "not float32"),
        ([[[0]]], "not list"),
    ],
)
def test_bad_codes_are_refused(codec, codes, cause):
    with pytest.raises(VQError, match=cause):
        codec.decode(codes)


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        (random_pixels(8, 10), "multiples of 4, not 10×8"),
        (random_pixels(8, 8).float(), "not float32"),
        (random_pixels(8, 8).permute(0, 3, 1, 2), r"not uint8 \[1, 3, 8, 8\]"),
    ],
)
def test_bad_pixels_are_refused(codec, pixels, cause):
    with pytest.raises(VQError, match=cause):
        codec.encode(pixels)


def test_options_that_contradict_are_refused():
    with pytest.raises(VQError, match="autotune"):
        Codec.random(LITTLE, compile=False, autotune=True)


def test_damaged_weights_give_an_error_and_not_a_black_picture():
    model = random_model(LITTLE, "cpu").requires_grad_(False)
    model.decoder.conv_in.weight[0] = torch.nan
    with pytest.raises(VQError, match="not numbers"):
        Codec(model).decode(random_codes(2, 2))


def test_encoding_is_true_float32_whatever_the_caller_has_set(monkeypatch, request):
    seen, run = set(), fast.run

    def flags():
        return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision

    def watch(layer, x, fused):
        seen.add((x.dtype, *flags()))
        return run(layer, x, fused)

    monkeypatch.setattr(fast, "run", watch)
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    with torch.inference_mode(), torch.autocast("cpu"):
        Codec.random(LITTLE, half=True).encode(random_pixels(8, 8))
    assert seen == {(torch.float32, "ieee", "ieee")}
    assert flags() == ("tf32", "tf32")


@pytest.mark.parametrize("idle", ["encoder", "decoder"])
def test_one_direction_works_while_the_other_is_elsewhere(codec, idle):
    model = random_model(LITTLE, "cpu")
    moved = Codec(model)
    codebook = model.quantize.state_dict()
    moved.to("meta", only=idle)
    assert moved.device.type == ("meta" if idle == "decoder" else "cpu")
    model.quantize.load_state_dict(codebook, assign=True)  # meta keeps no values to move back
    if idle == "encoder":
        assert torch.equal(moved.decode(random_codes(2, 3)), codec.decode(random_codes(2, 3)))
    else:
        assert torch.equal(moved.encode(random_pixels(8, 8)), codec.encode(random_pixels(8, 8)))


def test_after_a_visit_the_weights_are_the_very_tensors_that_stayed_behind():
    model = random_model(LITTLE, "cpu")
    visitor, homes = Codec(model), [weight.data_ptr() for weight in model.parameters()]
    with pytest.raises(KeyError), visitor.visiting(torch.float64, "decoder"):  # stands for a card
        assert model.post_quant_conv.weight.dtype == torch.float64
        assert model.quant_conv.weight.dtype == torch.float32
        raise KeyError
    assert [weight.data_ptr() for weight in model.parameters()] == homes
