"""The best step, the sheet of samples, and going on from an adapter."""

import copy
import json
import math
import re
import shutil
import signal
import sys

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image

from emu_gen import ModelOptions, Pipeline
from emu_gen.checkpoint.preflight import inspect
from emu_gen.checkpoint.reader import TensorReader
from emu_gen.cli.main import main
from emu_gen.errors import CheckpointError, InputError
from emu_gen.io.terminal import shell_words
from emu_gen.training import batches, output, sampler
from emu_gen.training.loop import Trainer
from emu_gen.training.objective import NextToken
from emu_gen.training.processes import Processes
from tests.cli.commands import refuses, reports, succeeds
from tests.engines import qwen3
from tests.training.runs import assert_same_weights, command, distill_command, step_in, weights
from tests.training.test_train import held_out_example, on_call, reference_loss


def stop():
    signal.raise_signal(signal.SIGTERM)


def give_losses(monkeypatch, *losses):
    """The next evaluations find these."""
    queue = iter(losses)
    monkeypatch.setattr(NextToken, "evaluate", lambda *_: (next(queue),) * 2)


def peft_adapter(tiny, folder, **config):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = copy.deepcopy(qwen3(tiny))
        tuned = get_peft_model(model, LoraConfig(init_lora_weights=False, **config))
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return folder


def test_the_best_step_outlasts_a_stop_and_worse_steps(
    pictures, tiny, tmp_path, capsys, monkeypatch
):
    out = tmp_path / "my style"
    give_losses(monkeypatch, 5.0, 4.0, 3.0, 3.0, 3.5)
    on_call(monkeypatch, Trainer, "step", 2, stop)
    again = command(pictures, tiny, out)
    assert main(again) == 143
    second = (out / "adapter_model.safetensors").read_bytes()
    said = succeeds(capsys, *again).out
    assert "Step 2 was the best, with a held-out loss of 3.0000" in said
    assert shell_words("--lora", str(out / "best")) in said and "Use step 4 with" in said
    assert (out / "best" / "adapter_model.safetensors").read_bytes() == second
    assert (out / "adapter_model.safetensors").read_bytes() != second

    for start in (out, out / "best"):
        assert "would write over" in refuses(capsys, *again, "--lora", start)
    (out / "best").rename(tmp_path / "kept")
    assert reports(capsys, *again)["best"] == {"step": 2, "loss": 3.0, "path": None}


@pytest.mark.slow
def test_a_best_step_beyond_the_checkpoint_outlasts_a_failure(
    pictures, tiny, tmp_path, capsys, monkeypatch
):
    give_losses(monkeypatch, 5.0, 4.0, 3.0, math.nan, 5.0, 4.0, 4.0, 4.0, 4.0)
    assert main(again := command(pictures, tiny, out := tmp_path / "out")) == 1
    said = capsys.readouterr().err
    assert "no longer finite after step 3" in said and "Step 2 was the best" in said
    assert "a run with --seed 0" in refuses(capsys, *again, "--seed", 1)
    assert reports(capsys, *again)["best"] == {"step": 2, "loss": 3.0, "path": str(out / "best")}
    assert step_in(out / "best") == 2


@pytest.mark.slow
def test_a_run_may_have_no_best_step(pictures, tiny, tmp_path, capsys, monkeypatch):
    none = command(pictures, tiny, tmp_path / "none", "--held-out", 0, "--steps", 1)
    assert "No example is held out" in succeeds(capsys, *none).out
    more = command(pictures, tiny, tmp_path / "more", "--lora", tmp_path / "none")
    assert "held out 0 of these examples" in refuses(capsys, *more)
    give_losses(monkeypatch, 5.0, 5.0)
    worse = command(pictures, tiny, tmp_path / "worse", "--steps", 1)
    assert "No step had a lower held-out loss" in succeeds(capsys, *worse).out
    assert not list(tmp_path.glob("*/best"))


def test_a_model_is_replaced_whole_or_not_at_all(tiny, tmp_path):
    folder, staging = shutil.copytree(tiny, tmp_path / "model"), tmp_path / "staging"
    reader, before = TensorReader(inspect(ModelOptions(model=folder))), weights(folder)
    with pytest.raises(KeyboardInterrupt), output.staged(staging, folder, Processes()):
        shutil.copytree(tiny, staging)
        next(staging.glob("*.safetensors")).write_bytes(b"cut off")
        raise KeyboardInterrupt
    assert weights(folder).keys() == before.keys() and not staging.exists()
    reader.read("embedding")
    with output.staged(staging, folder, Processes()):
        shutil.copytree(tiny, staging, copy_function=shutil.copyfile)
    with pytest.raises(CheckpointError, match="replaced while it was being read"):
        reader.read("embedding")


@pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
def test_a_model_with_an_open_shard_stays_whole(tiny, tmp_path):
    folder, staging = shutil.copytree(tiny, tmp_path / "model"), tmp_path / "staging"
    with (
        max(folder.glob("*.safetensors")).open("rb"),
        pytest.raises(InputError, match="open in another program"),
        output.staged(staging, folder, Processes()),
    ):
        shutil.copytree(tiny, staging)
    inspect(ModelOptions(model=folder))


@pytest.mark.slow
def test_a_run_goes_on_from_an_adapter(pictures, tiny, tmp_path, capsys, monkeypatch):
    first = tmp_path / "first"
    flags = "--rank", 4, "--seed", 3, "--held-out", 2, "--steps", 2
    ended = reports(capsys, *command(pictures, tiny, first, *flags))["held_out"]
    before = (first / "adapter_model.safetensors").read_bytes()

    def more(name, *flags):
        line = command(pictures, tiny, tmp_path / name, "--lora", first, "--steps", 2, *flags)
        del line[(at := line.index("--held-out")) : at + 2]
        return line

    # Neither another seed nor a further picture changes which ones are held out.
    Image.new("RGB", (48, 48), "red").save(pictures / "00.png")
    (pictures / "00.txt").write_text("a hen")
    assert [f"{n}.png" for n in batches.split(7, 2, 0)[1]] != ended["examples"]
    orders, original = set(), batches.batch_for_step
    monkeypatch.setattr(batches, "batch_for_step", lambda *a: orders.add(a[-1]) or original(*a))
    began = reports(capsys, *more("whole"))["held_out"]
    assert began["examples"] == ended["examples"]
    assert began["loss_before"] == pytest.approx(ended["loss"], abs=1e-6)
    assert orders and 0 not in orders

    on_call(monkeypatch, Trainer, "step", 1, stop)
    assert main(more("out")) == 143 and "Saved step 1" in capsys.readouterr().err
    without = command(pictures, tiny, tmp_path / "out", "--rank", 4, "--steps", 2)
    assert "another --lora" in refuses(capsys, *without)
    assert "Resuming after step 1" in succeeds(capsys, *more("out")).err
    assert_same_weights(tmp_path / "whole", tmp_path / "out")
    assert (first / "adapter_model.safetensors").read_bytes() == before


def test_an_adapter_from_peft_keeps_its_targets_ranks_and_scale(pictures, tiny, tmp_path, capsys):
    config = {"r": 4, "lora_alpha": 3, "use_rslora": True, "rank_pattern": {"v_proj": 2}}
    targets = {"target_modules": ["q_proj", "v_proj", "up_proj"], "layers_to_transform": [1]}
    start, out = peft_adapter(tiny, tmp_path / "start", **config, **targets), tmp_path / "out"
    report = reports(capsys, *command(pictures, tiny, out, "--lora", f"{start}:0.5", "--steps", 1))
    example, held_out = held_out_example(report, pictures, tiny), report["held_out"]
    halved = PeftModel.from_pretrained(copy.deepcopy(qwen3(tiny)), start)
    for layer in (one for one in halved.modules() if hasattr(one, "scaling")):
        if isinstance(layer.scaling, dict):
            layer.scaling["default"] *= 0.5
    assert reference_loss(halved, example) == pytest.approx(held_out["loss_before"], abs=1e-4)
    assert abs(reference_loss(qwen3(tiny), example) - held_out["loss_before"]) > 1e-3
    tuned = PeftModel.from_pretrained(copy.deepcopy(qwen3(tiny)), out)
    assert reference_loss(tuned, example) == pytest.approx(held_out["loss"], abs=1e-4)
    shapes = [{name: one.shape for name, one in weights(f).items()} for f in (start, out)]
    assert shapes[0] == shapes[1]


def test_what_cannot_go_on_from_an_adapter(pictures, tiny, tmp_path, capsys):
    plain = peft_adapter(tiny, tmp_path / "plain", r=4, target_modules=["q_proj"])
    head = peft_adapter(tiny, tmp_path / "head", r=4, target_modules=["q_proj", "lm_head"])
    out = tmp_path / "out"
    for flags, cause in [
        ([plain, "--rank", 8], "has rank 4"),
        ([plain, "--full"], "Leave out --full"),
        ([plain, "--lora", plain], "from one adapter"),
        ([f"{plain}:0"], "at scale 0"),
        ([head], "also changes lm_head"),
    ]:
        assert cause in refuses(capsys, *command(pictures, tiny, out, "--lora", *flags))
    assert "was not distilled" in refuses(capsys, *distill_command(tiny, out, "--lora", plain))
    (plain / "emu_gen_training.json").write_text(json.dumps({"format_version": 1}))
    assert "is damaged" in refuses(capsys, *command(pictures, tiny, out, "--lora", plain))
    assert not out.exists()


def rows_of(sheet):
    page = sheet.read_text(encoding="utf-8")
    assert all((sheet.parent / path).is_file() for path in re.findall('src="(.*?)"', page))
    return [int(step) for step in re.findall(r"step = (\d+)", page)]


@pytest.mark.slow
def test_the_sheet_outlasts_a_stop_and_changes_no_weight(pictures, tmp_path, capsys, monkeypatch):
    def training(name, samples):
        flags = "--steps", 3, "--learning-rate", 0.02, "--samples", samples
        return command(pictures, "demo", tmp_path / name, *flags)

    succeeds(capsys, *training("plain", 0))
    monkeypatch.setattr(sampler, "_SECONDS", math.inf)
    loads = on_call(monkeypatch, Pipeline, "_load", 0, None)
    on_call(monkeypatch, Pipeline, "set_adapters", 3, stop)  # while step 2 is drawn
    assert main(training("out", 2)) == 143 and "Saved step 2 of 3" in capsys.readouterr().err
    sheet = tmp_path / "out-samples" / "steps.html"
    assert rows_of(sheet) == [0, 1]
    succeeds(capsys, *training("out", 2))
    assert rows_of(sheet) == [0, 1, 2, 3] and len(loads) == 2
    names = "steps/0-1.png", "steps/3-1.png", "1.png"
    first, last, sample = (Image.open(sheet.parent / name).tobytes() for name in names)
    assert first != last == sample
    plain, drawn = (tmp_path / name / "adapter_model.safetensors" for name in ("plain", "out"))
    assert plain.read_bytes() == drawn.read_bytes()

    shutil.rmtree(tmp_path / "out")
    monkeypatch.setattr(sampler, "_SECONDS", 0)
    monkeypatch.setattr(sampler, "_SHARE", 0)
    assert succeeds(capsys, *training("out", 1)).err.count("leaves out some steps") == 1
    assert rows_of(sheet) == [0, 3]


@pytest.mark.slow
def test_the_sheet_of_a_whole_model_shows_each_step(pictures, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sampler, "_SECONDS", math.inf)
    flags = "--full", "--steps", 2, "--learning-rate", 0.01, "--samples", 1
    succeeds(capsys, *command(pictures, "demo", tmp_path / "out", *flags))
    rows = sorted((tmp_path / "out-samples" / "steps").iterdir())
    assert [reports(capsys, "info", one)["model"]["name"] for one in rows] == ["demo", "out", "out"]


@pytest.mark.slow
def test_without_memory_the_sheet_is_left_out(pictures, tmp_path, capsys, monkeypatch):
    def fail():
        raise torch.OutOfMemoryError

    on_call(monkeypatch, Pipeline, "_load", 1, fail)
    training = command(pictures, "demo", tmp_path / "out", "--steps", 2, "--samples", 1)
    assert succeeds(capsys, *training).err.count("no memory for sampling") == 1
    assert {path.name for path in (tmp_path / "out-samples").glob("[!.]*")} == {"1.png"}
