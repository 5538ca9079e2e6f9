import copy
import json
import math
import shutil
import signal

import pytest
import torch
from bitsandbytes import functional as nf4
from filelock import FileLock
from peft import PeftModel
from PIL import Image
from safetensors.torch import save_file

from emu_gen import ModelOptions
from emu_gen.checkpoint.preflight import inspect
from emu_gen.cli.main import main
from emu_gen.messages import as_flag
from emu_gen.model.config import EMU35
from emu_gen.training import batches, memory, state
from emu_gen.training.loop import Trainer
from emu_gen.training.network import NetworkSpec
from tests.cli.commands import refuses, reports, succeeds
from tests.engines import qwen3
from tests.systems import read_tensors
from tests.training.runs import assert_same_weights, command, step_in, weights
from tests.training.test_data import encoded, found, with_another_encoder


def reference_loss(model, example):
    ids = torch.from_numpy(example.conditional.ids).long()[None]
    labels = ids.clone()
    labels[:, : example.conditional.answer_start] = -100
    return model(input_ids=ids, labels=labels).loss.item()


def held_out_example(report, pictures, tiny):
    [name] = report["held_out"]["examples"]
    return encoded(pictures, tiny)[int(name.removesuffix(".png"))]


def test_peft_loads_the_adapter_and_finds_the_same_loss(pictures, tiny, tmp_path, capsys):
    report = reports(capsys, *command(pictures, tiny, tmp_path / "out", "--rank", 4))
    held_out, example = report["held_out"], held_out_example(report, pictures, tiny)
    assert reference_loss(qwen3(tiny), example) == pytest.approx(held_out["loss_before"], abs=1e-4)
    tuned = PeftModel.from_pretrained(copy.deepcopy(qwen3(tiny)), tmp_path / "out")
    assert reference_loss(tuned, example) == pytest.approx(held_out["loss"], abs=1e-4)
    assert held_out["loss"] < held_out["loss_before"] - 0.01
    count = sum(tensor.numel() for tensor in weights(tmp_path / "out").values())
    assert count == memory.adapter_parameters(inspect(ModelOptions(model=tiny)).config, 4)
    assert Image.open(tmp_path / "out" / "loss.png").width > 500


@pytest.mark.slow
def test_the_held_out_loss_of_the_codes_is_what_score_gives(pictures, tiny, tmp_path, capsys):
    held_out = reports(capsys, *command(pictures, tiny, tmp_path / "out"))["held_out"]
    picture = pictures / held_out["examples"][0]
    score = ["score", picture, "--prompt", picture.with_suffix(".txt").read_text()]
    score += ["--model", tiny, "--area", "48x48"]
    tuned = reports(capsys, *score, "--lora", tmp_path / "out")["nats_per_code"]
    assert tuned == pytest.approx(held_out["nats_per_code"], abs=1e-4)
    assert abs(reports(capsys, *score)["nats_per_code"] - tuned) > 0.01


@pytest.mark.slow
def test_full_training_writes_a_model_that_loads(pictures, tiny, tmp_path, capsys, monkeypatch):
    # With random weights, each row of the sheet would begin with a long text.
    monkeypatch.setattr("emu_gen.training.sampler.Sampler.is_due", lambda _: False)
    report = reports(capsys, *command(pictures, tiny, tmp_path / "out", "--full", "--samples", 1))
    loss = reference_loss(qwen3(tmp_path / "out"), held_out_example(report, pictures, tiny))
    assert loss == pytest.approx(report["held_out"]["loss"], abs=1e-4)
    before = weights(tiny)
    assert not any(torch.equal(v, before[k].float()) for k, v in weights(tmp_path / "out").items())
    assert inspect(ModelOptions(model=report["best"]["path"])).settings.tasks
    [sample] = report["samples"]
    assert reports(capsys, "info", sample)["model"]["name"] == "out"
    assert inspect(ModelOptions(model=tmp_path / "out")).settings.tasks["t2i"] == {"guidance": 5}


@pytest.mark.slow
def test_a_4_bit_base_is_the_model_rounded_to_nf4(pictures, tiny, tmp_path, capsys):
    report = reports(capsys, *command(pictures, tiny, tmp_path / "out", "--quantize", "int4"))
    held_out = report["held_out"]
    rounded, example = copy.deepcopy(qwen3(tiny)), held_out_example(report, pictures, tiny)
    for name, weight in rounded.named_parameters():
        if "_proj" in name:
            packed = nf4.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
            weight.copy_(nf4.dequantize_4bit(*packed))
    tuned = PeftModel.from_pretrained(rounded, tmp_path / "out")
    assert reference_loss(tuned, example) == pytest.approx(held_out["loss"], abs=1e-3)
    assert held_out["loss"] < held_out["loss_before"] - 0.01


@pytest.mark.slow
def test_how_a_step_is_divided_does_not_change_it(pictures, tiny, tmp_path, capsys, monkeypatch):
    succeeds(capsys, *command(pictures, tiny, tmp_path / "one", "--no-gradient-checkpointing"))
    monkeypatch.setattr(batches, "MICRO_BATCH_TOKENS", 1)
    succeeds(capsys, *command(pictures, tiny, tmp_path / "many"))
    assert_same_weights(tmp_path / "one", tmp_path / "many")


def test_each_epoch_has_every_example_and_a_share_lose_their_prompt():
    examples = [batches.EncodedExample((index, True), (index, False)) for index in range(10)]
    seen = [one for step in range(250) for one in batches.batch_for_step(examples, step, 4, 0.1, 0)]
    epochs = [[index for index, _ in seen[start : start + 10]] for start in (0, 10)]
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1]) == list(range(10))
    assert 70 < sum(not has_prompt for _, has_prompt in seen) < 130


def on_call(monkeypatch, owner, name, number, action):
    original, calls = getattr(owner, name), []

    def replacement(*arguments, **options):
        result = original(*arguments, **options)
        calls.append(1)
        if len(calls) == number:
            action()
        return result

    monkeypatch.setattr(owner, name, replacement)
    return calls


@pytest.mark.slow
def test_sigterm_saves_and_the_same_command_goes_on(pictures, tiny, tmp_path, capsys, monkeypatch):
    succeeds(capsys, *command(pictures, tiny, tmp_path / "whole"))
    steps = on_call(monkeypatch, Trainer, "step", 2, lambda: signal.raise_signal(signal.SIGTERM))
    again = command(pictures, tiny, tmp_path / "out")
    assert main(again) == 143 and "Saved step 2 of 4" in (said := capsys.readouterr().err)
    assert "was the best" in said and "Use it with --model" in said
    assert step_in(tmp_path / "out") == 2 and inspect(
        ModelOptions(model=tiny, lora=tmp_path / "out")
    )

    assert "a run with --seed 0" in refuses(capsys, *again, "--seed", 1)
    (pictures / "0.txt").write_text("a hound")
    assert "a run with other examples" in refuses(capsys, *again)
    (pictures / "0.txt").write_text("a fox")
    with FileLock(tmp_path / "out" / ".emu-gen-train" / "lock"):
        assert "another run" in refuses(capsys, *again)

    assert "Resuming after step 2" in succeeds(capsys, *again).err
    assert_same_weights(tmp_path / "whole", tmp_path / "out")
    assert_same_weights(tmp_path / "whole" / "best", tmp_path / "out" / "best")
    assert "finished result" in succeeds(capsys, *again).err and len(steps) == 4
    assert list((tmp_path / "out").rglob("step-*")) == []


@pytest.mark.slow
def test_a_run_that_release_0_1_stopped_goes_on(pictures, tiny, tmp_path, capsys, monkeypatch):
    on_call(monkeypatch, Trainer, "step", 2, lambda: signal.raise_signal(signal.SIGTERM))
    again = command(pictures, tiny, tmp_path / "out")
    assert main(again) == 143 and "Saved step 2" in capsys.readouterr().err
    record = json.loads((path := tmp_path / "out" / ".emu-gen-train" / "run.json").read_text())
    del record["result"], record["run"]
    for key in ("model", "vq", "vocabulary", "areas", "lora"):
        del record["identity"][key]
    path.write_text(json.dumps(record | {"format_version": 1}))
    adapter = (tmp_path / "out" / "best").rename(tmp_path / "adapter")
    for file in adapter.iterdir():  # That release wrote the adapter only at the end.
        (tmp_path / "out" / file.name).unlink()
    assert "a run with no --lora" in refuses(capsys, *again, "--lora", adapter)

    (own := tmp_path / "out" / "best").mkdir()
    (own / "favourite.png").touch()
    assert "which this run did not write" in refuses(capsys, *again)
    (own / "favourite.png").unlink()
    assert "Resuming after step 2" in succeeds(capsys, *again).err
    assert step_in(tmp_path / "out") == 4 and step_in(own) > 2


@pytest.mark.slow
def test_a_run_is_finished_only_with_its_base_and_its_result(pictures, tiny, tmp_path, capsys):
    base, out = shutil.copytree(tiny, tmp_path / "base"), tmp_path / "out"
    succeeds(capsys, *(again := command(pictures, base, out, "--steps", 1)))
    other = with_another_encoder(tiny, tmp_path / "vq")
    assert "another VQ network" in refuses(capsys, *again, "--vq", other)

    shard = max(base.glob("*.safetensors"), key=lambda path: path.stat().st_size)
    content = shard.read_bytes()
    assert len(content) > 2**17
    shard.write_bytes(content[:-2] + bytes([content[-2] ^ 1]) + content[-1:])
    assert "other weights" in refuses(capsys, *again)
    shard.write_bytes(content)
    assert "finished result" in succeeds(capsys, *again).err

    made = (adapter := out / "adapter_model.safetensors").read_bytes()
    save_file({name: 2 * one for name, one in read_tensors(adapter).items()}, adapter)
    assert "has changed since its run ended (adapter_model" in refuses(capsys, *again)
    adapter.unlink()
    assert "trained again" in succeeds(capsys, *again).err and adapter.read_bytes() == made


def test_the_adapters_folder_holds_nothing_of_the_data(pictures, tmp_path, capsys):
    data = pictures.rename(tmp_path / "holiday")
    for caption in data.glob("*.txt"):
        caption.write_text("a red Zebulon")
    out, before = data / "style", found(data)
    report = reports(capsys, *command(data, "demo", out, "--steps", 1, "--samples", 1))
    assert report["samples"] == [str(data / "style-samples" / "1.png")]
    assert report["sheet"] == str(data / "style-samples" / "steps.html")
    assert [path.name for path in out.rglob("*.png")] == ["loss.png"]
    held = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file()).lower()
    assert b"zebulon" not in held and b"holiday" not in held
    assert found(data) == before
    asking = ["generate", "a zebulon", "--model", "demo", "--size", "32x32", "-o", data / "a.png"]
    assert "does not know" not in succeeds(capsys, *asking, "--lora", out).err


def test_samples_replace_no_file_of_the_users(pictures, tiny, tmp_path, capsys):
    data = pictures.rename(tmp_path / "style-samples")
    training = command(data, tiny, tmp_path / "style", "--samples", 1)
    assert "--samples 0" in refuses(capsys, *training)
    (data / ".emu-gen-samples").touch()
    assert "1.png is an input" in refuses(capsys, *training)
    assert not (tmp_path / "style").exists()


@pytest.mark.slow
def test_a_checkpoint_counts_only_once_it_is_recorded(
    pictures, tiny, tmp_path, capsys, monkeypatch
):
    def die():
        next((tmp_path / "out").rglob("step-2/*.distcp")).write_bytes(b"cut off")
        raise SystemExit

    on_call(monkeypatch, state.dcp, "save", 2, die)
    again = command(pictures, tiny, tmp_path / "out", "--save-every", 1)
    with pytest.raises(SystemExit):
        main(again)
    assert "Resuming after step 1" in succeeds(capsys, *again).err


@pytest.mark.slow
def test_a_run_that_diverges_stops_and_writes_no_adapter(
    pictures, tiny, tmp_path, capsys, monkeypatch
):
    original = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, step, _: original(self, step, math.inf))
    assert main(command(pictures, tiny, tmp_path / "out")) == 1
    assert "--learning-rate" in capsys.readouterr().err and weights(tmp_path / "out") == {}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--full", "--rank", 4], "--rank: belongs to an adapter"),
        (["--full", "--quantize", "int4"], "Leave out --full"),
        (["--quantize", "fp8"], "only int4"),
        (["--dtype", "float16"], "bfloat16 or float32"),
        (["--held-out", 6], "only 6 examples"),
        (["--steps", 0], "--steps: must be a whole number"),
        (["--caption-lines", "both"], "one of join, alternatives"),
        (["--column", "colour=red"], "ROLE=NAME"),
    ],
)
def test_bad_options(pictures, tiny, tmp_path, capsys, flags, cause):
    assert cause in refuses(capsys, *command(pictures, tiny, tmp_path / "out", *flags))
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_output_and_the_base_must_be_of_the_right_kind(
    pictures, tiny, tiny_flash, tmp_path, capsys
):
    assert "only raster models" in refuses(capsys, *command(pictures, tiny_flash, tmp_path / "o"))
    assert "is not empty" in refuses(capsys, *command(pictures, tiny, pictures))
    succeeds(capsys, "convert", "--model", tiny, "--quantize", "int8", "-o", tmp_path / "int8")
    assert "released weights" in refuses(
        capsys, *command(pictures, tmp_path / "int8", tmp_path / "o")
    )


def test_too_little_memory_is_refused_before_loading(pictures, tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("emu_gen.training.memory.available", lambda device: 2**20)
    monkeypatch.delattr("emu_gen.training.run.build_network")
    message = refuses(capsys, *command(pictures, tiny, tmp_path / "out"))
    assert "training needs about" in message and "1.0 MiB free" in message


@pytest.mark.parametrize(
    ("rank", "checkpointing", "gigabytes", "advice"),
    [
        (32, False, 100, "It fits with --gradient-checkpointing ("),
        (None, True, 100, "It fits with --no-full ("),
        (None, False, 48, "It fits with --gradient-checkpointing --no-full --quantize int4 ("),
        (32, True, 8, "Use a smaller --area, a smaller model such as --model u0-4b"),
    ],
)
def test_the_mildest_remedy_for_the_34b_model(rank, checkpointing, gigabytes, advice):
    spec = NetworkSpec(EMU35, torch.device("cpu"), torch.bfloat16, rank, False, checkpointing)
    assert memory.advice(spec, 4200, 1, gigabytes * 2**30).render(as_flag).startswith(advice)
