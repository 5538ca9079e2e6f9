import os
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest
import torch

from emu_gen.batch import sheet
from emu_gen.batch.folder import BatchFolder
from emu_gen.batch.layouts import OutputLayout
from emu_gen.batch.local import on_own_gpu
from emu_gen.batch.shards import BatchShard, read_shard
from emu_gen.errors import OptionError
from emu_gen.options import ModelOptions
from tests.batch.folders import contents, manifest, stamps, write_prompts, write_rows

TORCHRUN = "TORCHELASTIC_RUN_ID=x RANK=6 WORLD_SIZE=8 LOCAL_RANK=2 LOCAL_WORLD_SIZE=4"
SRUN = "SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_LOCALID=1"
SCRIPT = "SLURM_PROCID=0 SLURM_NTASKS=4"
ARRAY = "SLURM_ARRAY_TASK_ID=2 SLURM_ARRAY_TASK_MIN=1 SLURM_ARRAY_TASK_COUNT=3"


@pytest.fixture
def launched(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "TORCHELASTIC_")) or name in ("RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
    return lambda text: [monkeypatch.setenv(*pair.split("=")) for pair in text.split()]


@pytest.mark.parametrize(
    ("variables", "ranks", "shard"),
    [
        (TORCHRUN, 1, BatchShard(6, 8)),
        (TORCHRUN, 2, BatchShard(3, 4)),
        (f"{SRUN} {TORCHRUN}", 1, BatchShard(6, 8)),
        ("RANK=1 WORLD_SIZE=2", 1, BatchShard(1, 2, 0)),
        (SRUN, 2, BatchShard(5, 8, 1)),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=6", 1, BatchShard(5, 6, 1)),
        (f"{SCRIPT} SLURM_STEP_NUM_TASKS=4", 1, BatchShard(0, 4, 0)),
        (f"{SCRIPT} SLURM_STEP_ID=0", 1, BatchShard(0, 4, 0)),
        (f"{ARRAY} {SCRIPT} SLURM_NTASKS=1", 1, BatchShard(1, 3, 0)),
        (ARRAY, 1, BatchShard(1, 3)),
        (f"{ARRAY} {SRUN}", 1, BatchShard(13, 24, 1)),
        (f"{ARRAY} SLURM_ARRAY_TASK_ID=9 SLURM_ARRAY_TASK_STEP=4", 1, BatchShard(2, 3)),
    ],
)
def test_auto(launched, variables, ranks, shard):
    launched(variables)
    assert read_shard("auto", ranks) == shard


@pytest.mark.parametrize(
    ("value", "variables", "words"),
    [
        ("4/4", "", "counted from 0"),
        ("0/0", "", "counted from 0"),
        ("1", "", "I/N"),
        ("auto", "", "neither Slurm's"),
        ("auto", f"{ARRAY} SLURM_ARRAY_TASK_MAX=9", "no gaps"),
        ("auto", SCRIPT, "Put srun before it"),
        ("auto", f"{ARRAY} {SCRIPT}", "Put srun before it"),
        ("auto", f"{SCRIPT} SLURM_STEP_ID=4294967290", "Put srun before it"),
        ("auto", "RANK=x WORLD_SIZE=2", "a number in RANK"),
        ("auto", "RANK=2 WORLD_SIZE=2", "2/2, which is no shard"),
    ],
)
def test_refusals(launched, value, variables, words):
    launched(variables)
    with pytest.raises(OptionError, match=words):
        read_shard(value)


def test_torchrun_needs_the_option(batch, launched):
    launched(TORCHRUN)
    assert "Add --shard auto" in batch(write_prompts(1), "-o", "out", status=2).err


@pytest.mark.parametrize(
    ("cards", "options", "device"),
    [
        (8, {}, "cuda:3"),
        (8, {"tensor_parallel": 2}, "cuda:6"),
        (1, {}, None),  # Slurm shows each task its own
        (8, {"device": "cuda:1"}, "cuda:1"),
    ],
)
def test_shards_on_a_node_take_different_cards(monkeypatch, cards, options, device):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    assert on_own_gpu(ModelOptions(**options), BatchShard(11, 16, 3)).device == device


@pytest.mark.slow
def test_shards_that_start_at_different_times_give_the_folder_of_one_process(batch):
    rows, seen = write_prompts(7), {}
    for shard, names in (("2/3", {2, 5}), ("0/3", {0, 3, 6}), ("8/9", set()), ("1/3", {1, 4})):
        report = batch(rows, "-o", "a/out", "--shard", shard).report
        new = stamps("a/out").items() - seen.items()
        assert {int(name[:5]) for name, _ in new} == names
        seen = stamps("a/out")
    batch(rows, "-o", "b/out", "--seed", report["seed"])
    assert contents("a/out") == contents("b/out")


@pytest.mark.slow
def test_shards_that_start_together_agree_on_the_seed():
    folder, barrier = BatchFolder(Path("out"), OutputLayout()), Barrier(8)

    def start(seed):
        barrier.wait()
        return folder.create(seed, {"name": "demo", "weights": None})["seed"]

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(start, range(8)))) == 1
    assert list(contents("out")) == [".emu-gen/batch.json"]


def test_a_shard_that_ends_during_anothers_report_is_in_it(batch, monkeypatch):
    rows, render = write_prompts(2), sheet.render
    batch(rows, "-o", "other/out", "--seed", 1, "--shard", "1/2")

    def overtaken(*arguments):
        shutil.copytree("other/out", "out", dirs_exist_ok=True)
        monkeypatch.setattr(sheet, "render", render)
        return render(*arguments)

    monkeypatch.setattr(sheet, "render", overtaken)
    batch(rows, "-o", "out", "--seed", 1, "--shard", "0/2")
    assert manifest("out")["done"] == 2


def test_a_missing_reference_stops_every_shard_and_names_the_node(batch, forbid_loading):
    forbid_loading()
    rows = write_rows("a", {"prompt": "b", "image": "gone.png"})
    error = batch(rows, "-o", "out", "--shard", "0/2", status=2).err
    assert f"shard 0/2 on {socket.gethostname()}: rows.jsonl, line 2" in error
    assert "gone.png" in error
