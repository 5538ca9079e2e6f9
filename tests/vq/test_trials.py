"""The probe refuses each of the VQ's fast paths when that is broken."""

import pytest
import torch

from tests.faults import broken, plant
from tests.kernels import interpreted
from tests.vq.networks import LITTLE, ONE_LEVEL
from vq_decoder import fast, norm, selection, strips
from vq_decoder.model import random_model
from vq_decoder.selection import DecoderOptions, Selection

kernels = pytest.importorskip("vq_decoder.kernels")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, under the interpreter
# Half precision lowers the floor for the paths after it, so faults are planted there.
HALF = ("float16",)


def each(faults):
    return pytest.mark.parametrize("fault", faults.values(), ids=faults)


@torch.no_grad()
def last_verdict(config=LITTLE, encode=False, in_strips=False, **options):
    found = Selection(random_model(config, "cpu"), encode, DecoderOptions(**options), verify=True)
    if in_strips:
        assert found.strips_work == found.checks[-1].passed
    *earlier, last = found.checks
    assert all(verdict.passed for verdict in earlier), earlier
    # A planted fault that only crashes would show nothing.
    assert "dB against" in last.detail or last.detail == "values overflow", last
    return last


LAYER_FAULTS = {
    "a conv's bias left out": (fast, "residual", "offset=block.conv1.bias", "offset=None"),
    "the shortcut's bias left out": (fast, "add_shortcut", " + bias_of(block.nin_shortcut)", ""),
    "attention not added": (fast, "attention", "x + conv(block.proj_out, h)", "x"),
    "a norm's scale left out": (
        norm,
        "measure",
        "weight.view(GROUPS, -1) *",
        "weight.view(GROUPS, -1) ** 0 *",
    ),
}


@each(LAYER_FAULTS)
@pytest.mark.parametrize("encode", [False, True])
def test_broken_layers_are_refused(monkeypatch, encode, fault):
    plant(monkeypatch, *fault)
    assert not last_verdict(encode=encode).passed


STRIP_FAULTS = {
    "a halo off by one": (strips, "_residual", "halo=2", "halo=1"),
    "a strip not written": (strips, "_residual", "in x.split(rows, 2)", "in x.split(rows, 2)[:-1]"),
    "one strip's statistics": (strips, "_residual", "measure(halves,", "measure([next(halves)],"),
    "the strips' means not merged": (norm, "measure", "count * (mean - group_mean).square()", "0"),
}


@each(STRIP_FAULTS)
def test_broken_strips_are_refused(monkeypatch, fault):
    sound = last_verdict(half=HALF, in_strips=True)
    whole = norm.measure
    plant(monkeypatch, *fault)
    if fault[0] is norm:  # The other routes measure one piece, and are to pass.
        faulty = norm.measure
        monkeypatch.setattr(
            norm, "measure", lambda x, *rest: (whole if isinstance(x, list) else faulty)(x, *rest)
        )
    found = last_verdict(half=HALF, in_strips=True)
    assert (sound.passed, found.name, found.passed) == (True, "VQ decoder: low memory", False)


KERNEL_FAULTS = {
    "only a span's last tile": ("_measure_spans", "square += ", "square = "),
    "only a span's first tile": ("_measure_spans", "range(start, end,", "range(start, start + 1,"),
    "the last span not added": ("_merge_spans", "(count > 0)", "((index == 0) | (count == span))"),
    "the conv's bias left out": ("_merge_spans", "(added - group_mean)", "(0 - group_mean)"),
    "no scale": ("_merge_spans", "tl.load(weight + channel, used, 0.0) /", "1 /"),
    "the last pixel lost": ("_apply", "pixel < pixels", "pixel < pixels - 1"),
    "no SiLU": ("_apply", "if SILU", "if False"),
}


@pytest.fixture
def small_tiles(monkeypatch):
    """So that a little network has several spans of several tiles, as the real one has."""
    monkeypatch.setattr(kernels, "_TILE", 32 * 4)
    monkeypatch.setattr(kernels, "_SPANS", 8)


@pytest.mark.slow
@each(KERNEL_FAULTS)
def test_a_broken_group_norm_kernel_is_refused(monkeypatch, small_tiles, fault):
    plant(monkeypatch, kernels, *fault)
    with interpreted():
        found = last_verdict(ONE_LEVEL, half=HALF, fused=True)
    assert (found.name, found.passed) == ("VQ decoder: fused GroupNorm", False)


@pytest.mark.slow
@pytest.mark.parametrize("half", [(), HALF, ("bfloat16",)], ids=str)
def test_the_sound_group_norm_kernel_passes(small_tiles, half):
    with interpreted():
        found = last_verdict(ONE_LEVEL, half=half, fused=True)
    assert (found.name, found.passed) == ("VQ decoder: fused GroupNorm", True)


COMPILED_FAULTS = {
    "sound": ("return", "return"),
    "a bias left out": ("offset=block.conv1.bias", "offset=None"),
    "no shortcut": ("add_shortcut(block, x, h)", "h"),
    "the last row lost": ("(block, x, h)", "(block, x, F.pad(h[:, :, :-1], (0, 0, 0, 1)))"),
}


@each(COMPILED_FAULTS)
def test_compiled_blocks_pass_only_when_sound(monkeypatch, fault):
    blocks = broken(fast.residual, *fault)
    blocks.failure = None
    monkeypatch.setattr(selection, "Compiled", lambda *_, **__: blocks)
    found = last_verdict(half=HALF, compile=True)
    assert (found.name, found.passed) == ("VQ decoder: compiled blocks", fault[0] == fault[1])
