"""Each fast path is checked on first use. One that fails is announced and left out."""

import pytest
import torch

from tests.vq.networks import LITTLE, ONE_LEVEL, levels_apart, random_codes
from vq_decoder import Codec, VQError, fast, selection, strips
from vq_decoder.model import random_model
from vq_decoder.selection import DecoderOptions, Selection
from vq_decoder.trial import decibels

CODES = random_codes(5, 4)


def verdicts(codec):
    return {
        name.partition("decoder: ")[2]: ok for name, ok, _ in codec.self_check() if "dec" in name
    }


def network(config=LITTLE):
    return random_model(config, "cpu").requires_grad_(False)


def test_self_check_covers_both_directions(caplog):
    results = Codec.random(LITTLE).self_check()
    assert [(name, passed) for name, passed, _ in results] == [
        ("VQ encoder: channels-last", True),
        ("VQ encoder: low memory", True),
        ("VQ decoder: channels-last and folded upsample", True),
        ("VQ decoder: low memory", True),
    ]
    assert not caplog.records


def test_half_precision_is_used_above_40_db():
    codec = Codec.random(LITTLE, half=True)
    assert 40 < decibels(codec.decode(CODES), Codec.random(LITTLE).decode(CODES), 255) < 200
    assert verdicts(codec)["float16"]


def test_bfloat16_stands_in_where_float16_overflows(monkeypatch):
    monkeypatch.setattr(selection, "HALF_FLOOR", 30.0)  # Noise weights are near 40 dB in bfloat16.
    model = network()
    model.decoder.conv_in.weight *= 1e6
    found = verdicts(Codec(model, half=True))
    assert found["bfloat16"]
    assert "float16" not in found


def test_bfloat16_alone_is_used_above_40_db_and_otherwise_left_without_a_note(caplog):
    model = network(ONE_LEVEL)
    codec, exact = Codec(model, half="bfloat16"), Codec(model)
    assert 40 < decibels(codec.decode(CODES), exact.decode(CODES), 255) < 200
    assert verdicts(codec)["bfloat16"]
    model.decoder.conv_in.bias.fill_(300)
    assert torch.equal(Codec(model, half="bfloat16").decode(CODES), exact.decode(CODES))
    assert not caplog.records
    with pytest.raises(VQError, match="half must be"):
        Codec(model, half="float8")


def test_half_precision_that_loses_the_picture_is_not_used(caplog):
    model = network(ONE_LEVEL)
    model.decoder.conv_in.bias.fill_(300)  # Rounding swallows the signal, which the norm restores.
    assert torch.equal(Codec(model, half=True).decode(CODES), Codec(model).decode(CODES))
    assert caplog.text.count("stays in float32") == 1


def test_a_picture_that_overflows_is_decoded_again_in_float32(caplog):
    model = network()
    codec = Codec(model, half=True)
    codec.warm_up(5, 4)
    model.quantize.embedding.weight[CODES[0, 0, 0]] *= 1e6
    assert torch.equal(codec.decode(CODES), Codec(model).decode(CODES))
    assert "overflowed" in caplog.text


def test_a_wrong_upsample_gives_way_to_the_plain_path(monkeypatch, caplog):
    expected, fold = Codec.random(LITTLE).decode(CODES), fast.fold
    monkeypatch.setattr(fast, "fold", lambda *args: fold(*args)[::-1])
    codec = Codec.random(LITTLE, half=True)
    assert levels_apart(codec.decode(CODES), expected) <= 1
    assert verdicts(codec) == {"channels-last and folded upsample": False}
    assert caplog.text.count("failed its check") == 1


def test_strips_with_seams_are_not_used(monkeypatch):
    cut = strips._strips
    monkeypatch.setattr(strips, "STRIP_VALUES", 1)
    monkeypatch.setattr(
        strips, "_strips", lambda f, x, rows, halo, scale=1: cut(f, x, rows, 0, scale)
    )
    codec = Codec.random(LITTLE, low_memory=True)
    assert not verdicts(codec)["low memory"]
    assert levels_apart(codec.decode(CODES), Codec.random(LITTLE).decode(CODES)) == 0


def raises(*args):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("kernel", "cause"), [(raises, "no kernel image"), (lambda x, *rest: x.clone(), "dB against")]
)
def test_a_faulty_kernel_steps_aside(monkeypatch, caplog, kernel, cause):
    monkeypatch.setattr(pytest.importorskip("vq_decoder.kernels"), "group_norm", kernel)
    found = Selection(network(ONE_LEVEL), False, DecoderOptions(fused=True), verify=True)
    assert not found.fastest.fused
    assert found.checks[-1][:2] == ("VQ decoder: fused GroupNorm", False)
    assert cause in caplog.text
