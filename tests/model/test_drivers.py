"""A card that torch cannot use, and one whose driver spills to host memory."""

from functools import partial

import pytest
import torch

from emu_gen import ModelOptions, Pipeline
from emu_gen.checkpoint import memory
from emu_gen.checkpoint.footprint import library_bytes
from emu_gen.model import drivers, placement
from tests.cli.commands import refuses, succeeds

CARD, GIB = torch.device("cuda", 0), 2**30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Fits a card, and a build of torch that does not see it."""

    def fit(nvidia=False, amd_gib=0, cuda=None, hip=None):
        for name in drivers._HIDING:
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(drivers, "_has_nvidia_card", lambda: nvidia)
        monkeypatch.setattr(placement, "why_no_card", partial(drivers.why_no_card, tmp_path))
        for name in ("dev/kfd", "sys/class/drm/card1/device/mem_info_vram_total"):
            (tmp_path / name).parent.mkdir(parents=True)
            (tmp_path / name).write_bytes(b"%d\n" % (amd_gib * GIB))

    placement._warn_of_unused_card.cache_clear()
    return fit


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"nvidia": True}, "NVIDIA card. Install its CUDA build"),
        ({"nvidia": True, "cuda": "13.0"}, "NVIDIA card. Update the driver"),
        ({"amd_gib": 16, "cuda": "13.0"}, "AMD card. Install its ROCm build"),
        ({"amd_gib": 16, "hip": "7.2"}, "AMD card. Join the groups"),
    ],
)
def test_a_card_that_torch_cannot_use_is_named_once(machine, capsys, parts, words):
    machine(**parts)
    command = "check", "--model", "demo"
    assert "card" not in succeeds(capsys, *command, "--device", "cpu").err
    assert succeeds(capsys, *command).err.count(words) == 1
    assert words in refuses(capsys, *command, "--device", "cuda")


def test_nothing_is_said_of_a_small_integrated_gpu_or_of_a_hidden_card(machine, monkeypatch):
    machine(amd_gib=2)
    assert placement.why_no_card() is None
    monkeypatch.setattr(drivers, "_has_nvidia_card", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert placement.why_no_card() is None


@pytest.mark.parametrize(
    ("system", "release", "own_cap", "is_capped"),
    [
        ("win32", "11", 1.0, True),
        ("linux", "6.6.87.2-microsoft-standard-WSL2", 1.0, True),
        ("linux", "6.8.0-generic", 1.0, False),
        ("win32", "11", 0.5, False),
    ],
)
def test_torch_is_capped_to_what_is_free(system, release, own_cap, is_capped, monkeypatch):
    caps = []
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", system)
        patch.setattr("platform.release", lambda: release)
        patch.setattr(torch.cuda, "mem_get_info", lambda _: (5 * GIB, 8 * GIB))
        patch.setattr(torch.cuda, "memory_reserved", lambda _: GIB)
        patch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: own_cap)
        patch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda f, _: caps.append(f))
        memory.cap(torch.device("cpu"))()
        memory.cap(CARD)()
    assert caps == [(6 * GIB - library_bytes(CARD)) / (8 * GIB), 1.0] * is_capped


def test_a_pipeline_lifts_the_cap_when_it_closes(tiny, monkeypatch):
    lifted = []
    monkeypatch.setattr(memory, "cap", lambda device: partial(lifted.append, device))
    with Pipeline.load(ModelOptions(model=tiny, device="cpu")) as pipeline:
        assert not lifted
    assert lifted == [pipeline.placement.device]
