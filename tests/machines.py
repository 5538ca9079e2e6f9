"""Machines of other sizes, for the code that only asks what would fit."""

import shutil
from types import SimpleNamespace

import torch

from emu_gen.checkpoint import choices, fitting, memory
from emu_gen.checkpoint.hub_cache import RepositoryCache

GIB = 2**30


def pretend_host(monkeypatch, free=64, disk=500, cached=None):
    """GiB of memory and of disk, and the bytes of each repository that are downloaded."""
    monkeypatch.setattr(choices, "free_bytes", lambda _: int(free * GIB))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=int(disk * GIB)))
    monkeypatch.setattr(
        RepositoryCache, "weight_bytes", lambda cache: (cached or {}).get(cache.repository, 0)
    )


def pretend_card(monkeypatch, total, free, capability=(8, 9), count=1):
    """`total` and `free` are in GiB."""
    answers = {
        "is_available": True,
        "device_count": count,
        "current_device": 0,
        "get_device_capability": capability,
        "get_device_name": "the card",
        "get_device_properties": SimpleNamespace(total_memory=int(total * GIB)),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(memory, "available", lambda _: int(free * GIB))
    monkeypatch.setattr(fitting, "IS_WINDOWS", False)  # where more cards are never offered
    pretend_host(monkeypatch)
