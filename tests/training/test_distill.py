"""`emu-gen distill`: its mask and its loss against the engine, and the command."""

import json
import shutil
import signal
from dataclasses import replace

import pytest
import torch
from PIL import Image

from emu_gen import ModelOptions, Pipeline, Request
from emu_gen.bench.quality import guided_logits, kl_divergence
from emu_gen.checkpoint.preflight import inspect
from emu_gen.checkpoint.reader import read_tensor
from emu_gen.cli.main import main
from emu_gen.demo.score import evaluate
from emu_gen.engine.forward import Forward
from emu_gen.errors import InputError
from emu_gen.pipeline.undecoded import sample_tokens
from emu_gen.training import batches, digests, own_pictures
from emu_gen.training.loop import Trainer
from emu_gen.training.network import NetworkSpec, build_network
from tests.cli.commands import refuses, reports, succeeds
from tests.training.runs import assert_same_weights, command, distill_command
from tests.training.test_train import on_call

CPU = torch.device("cpu")


def trainers_scores(network, sequences, lag):
    """[codes, codebook_size] of all the sequences, from one masked pass."""
    first_code = network.spec.config.first_code
    ids, rows, _, code_rows = batches.collate(sequences, CPU, first_code)
    mask = batches.wavefront_mask(sequences, lag, CPU, torch.float32)
    with torch.no_grad():
        return network.hidden(ids, rows[code_rows], mask) @ network.lm_head.weight[first_code:].T


@pytest.mark.slow
def test_one_masked_pass_gives_the_scores_that_the_engine_sampled_from(tiny, pictures):
    shared = {"guidance": 3, "seed": 1, "logprobs": True, "max_text_tokens": 2}
    drawing = Request("a fox", size=(80, 64), **shared)
    edit = Request("a red hat", images=[pictures / "1.png"], area="64x64", **shared)
    with Pipeline.load(ModelOptions(model=tiny, device="cpu")) as pipeline:
        checkpoint, model = pipeline.checkpoint, pipeline.engine.runner.forward.model
        spec, folder = NetworkSpec(checkpoint.config, CPU, torch.float32, 4), checkpoint.fetch()
        network = build_network(spec, lambda n: read_tensor(folder, checkpoint.entries[n]), 0)
        for lag in (1, 2, 3, 9):
            requests = [replace(one, lag=lag) for one in (drawing, edit)]
            results = pipeline.generate_all(requests)
            sampled = dict(sample_tokens(pipeline, requests))
            assert [sampled[n].tokens for n in (0, 1)] == [one.tokens for one in results]
            examples = [own_pictures.as_example(sampled[n], checkpoint.vocabulary) for n in (0, 1)]
            # Both pictures share a pass, so that one of them is padded.
            conditional = trainers_scores(network, [one.conditional for one in examples], lag)
            first_code = checkpoint.vocabulary.first_code
            pairs = [p for one in results for p in zip(one.tokens, one.logprobs, strict=True)]
            codes, logprobs = zip(
                *((t - first_code, p) for t, p in pairs if t >= first_code), strict=True
            )
            found = conditional.log_softmax(1)[range(len(codes)), codes]
            assert found.tolist() == pytest.approx(logprobs, abs=1e-4)

            # Every guided score, as `bench` gets them from the engine's own forward pass.
            unconditional = trainers_scores(network, [examples[0].unconditional], lag)
            guided = torch.lerp(unconditional, conditional[: len(unconditional)], 3.0)
            forward, job = Forward(model, pipeline.placement), pipeline.plan(requests[0]).spec([])
            engine = guided_logits(forward, checkpoint.vocabulary, job, results[0].tokens)
            torch.testing.assert_close(guided, engine, atol=1e-4, rtol=0)
            raster = trainers_scores(network, [one.conditional for one in examples], 99)
            assert ((raster - conditional).abs().max() > 1e-2) == (lag < 9)


def test_the_teacher_is_the_base_and_the_student_has_the_adapter(tiny, tmp_path, capsys):
    """The held-out loss is the divergence between two models that the engine loads."""
    row = {"prompt": "a fox", "guidance": 1, "max_text_tokens": 2}
    (prompts := tmp_path / "prompts.json").write_text(json.dumps([row]))
    flags = prompts, "--pictures", 2, "--learning-rate", 0.02
    report = reports(capsys, *distill_command(tiny, tmp_path / "out", *flags))
    [_], [seed] = batches.split(2, 1, 0)
    request = Request(**row, area="64x64", seed=seed)
    with Pipeline.load(ModelOptions(model=tiny, device="cpu")) as pipeline:
        tokens = pipeline.generate(request).tokens

    def scores(lag, lora=None):
        with Pipeline.load(ModelOptions(model=tiny, device="cpu", lora=lora)) as pipeline:
            forward = Forward(pipeline.engine.runner.forward.model, pipeline.placement)
            job = pipeline.plan(replace(request, lag=lag)).spec([])
            return guided_logits(forward, pipeline.checkpoint.vocabulary, job, tokens)

    teacher, held_out = scores("off"), report["held_out"]
    assert held_out["loss_before"] == pytest.approx(kl_divergence(teacher, scores(2)), rel=1e-3)
    student = scores(None, tmp_path / "out")  # which implies the lag
    assert held_out["loss"] == pytest.approx(kl_divergence(teacher, student), rel=1e-3)
    assert held_out["loss"] != pytest.approx(held_out["loss_before"], rel=0.05)


@pytest.mark.slow
def test_the_adapter_holds_its_lag_and_none_of_the_data(tiny, pictures, tmp_path, capsys):
    prompts, out = pictures / "prompts.csv", tmp_path / "out"
    prompts.write_text("prompt,image,max_text_tokens\na secret fox,,0\na secret hat,0.png,0\n")
    shown = succeeds(capsys, *distill_command(tiny, out, prompts, "--samples", 2))
    assert "3 t2i" in shown.err and "3 x2i" in shown.err and "KL from raster order" in shown.out
    files = {path.relative_to(out).as_posix(): path for path in out.rglob("*") if path.is_file()}
    assert {name.removeprefix("best/") for name in files} - {".emu-gen-train/lock"} == {
        *("adapter_config.json", "adapter_model.safetensors", "emu_gen.json", "loss.png"),
        *("emu_gen_training.json", ".emu-gen-train/run.json"),
    }
    assert not any(b"secret" in path.read_bytes() for path in files.values())
    assert json.loads(files["emu_gen.json"].read_text())["defaults"] == {"lag": 2}
    with Image.open(tmp_path / "out-samples" / "lag.png") as sheet:
        assert sheet.height > 3 * 64

    more = distill_command(tiny, tmp_path / "more", prompts, "--lora", out, "--steps", 1)
    del more[(at := more.index("--lag")) : at + 2]
    report, last = reports(capsys, *more), json.loads(files["emu_gen_training.json"].read_bytes())
    assert report["lag"] == 2
    assert report["held_out"]["loss_before"] == pytest.approx(last["held_out_loss"], abs=1e-6)
    training = command(pictures, tiny, tmp_path / "style", "--lora", out, "--prompt", "a fox")
    assert "was distilled for lag 2" in refuses(capsys, *training)

    succeeds(capsys, "convert", "--model", tiny, "--lora", out, "-o", tmp_path / "merged")
    with Pipeline.load(ModelOptions(model=tmp_path / "merged", device="cpu")) as pipeline:
        assert pipeline.plan(Request("a fox")).request.lag == 2

    def default_lag(*adapters):
        return inspect(ModelOptions(model=tiny, lora=list(adapters))).defaults("t2i").get("lag")

    other = shutil.copytree(out, tmp_path / "other")
    (other / "emu_gen.json").write_text('{"format_version": 1, "defaults": {"lag": 3}}')
    assert default_lag(f"{out}:0") is None and default_lag(f"{out}:0", other) == 3
    with pytest.raises(InputError, match="out for 2 and other for 3"):
        default_lag(out, other)

    (pictures / "2.png").replace(pictures / "0.png")
    assert "other examples" in refuses(capsys, *distill_command(tiny, out, prompts))


@pytest.mark.slow
def test_a_run_resumes_in_sampling_and_in_training(tiny, prompts, tmp_path, capsys, monkeypatch):
    succeeds(capsys, *distill_command(tiny, tmp_path / "whole", prompts))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))

    def stop():
        signal.raise_signal(signal.SIGTERM)

    sampled = on_call(monkeypatch, own_pictures, "_write", 2, stop)
    on_call(monkeypatch, Trainer, "step", 2, stop)
    again = distill_command(tiny, tmp_path / "out", prompts)
    assert main(again) == 143 and len(sampled) == 2
    assert main(again) == 143 and "Saved step 2 of 4" in capsys.readouterr().err
    assert "a run with --lag 2" in refuses(capsys, *again, "--lag", 1)
    assert "Resuming after step 2" in succeeds(capsys, *again).err
    assert_same_weights(tmp_path / "whole", tmp_path / "out")
    succeeds(capsys, *distill_command(tiny, tmp_path / "other", prompts, "--lag", 1))
    assert len(sampled) == 6

    next((tmp_path / "empty").rglob("*.npz")).write_bytes(b"PK\3\4 damaged")
    succeeds(capsys, *distill_command(tiny, tmp_path / "mended", prompts))
    assert len(sampled) == 7


def test_a_reference_that_changes_during_the_run_is_refused(
    tiny, pictures, tmp_path, capsys, monkeypatch, cache
):
    (prompts := pictures / "edits.csv").write_text("prompt,image\na hat,0.png\n")
    on_call(
        monkeypatch, digests, "of_base", 1, lambda: (pictures / "3.png").replace(pictures / "0.png")
    )
    assert main(distill_command(tiny, tmp_path / "out", prompts)) == 2
    assert "a picture has changed" in capsys.readouterr().err
    assert not list(cache.rglob("*.npz"))


def test_what_cannot_be_distilled_is_refused_before_loading(
    tiny, tiny_flash, tmp_path, capsys, monkeypatch
):
    monkeypatch.delattr(Pipeline, "load")
    out, prompts = tmp_path / "out", tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "a fox"}\n{"prompt": "a fox", "task": "story"}')
    assert "only raster models" in refuses(capsys, *distill_command(tiny_flash, out))
    assert "--lag: is required" in refuses(capsys, "distill", "--model", tiny, "-o", out)
    assert "is raster order" in refuses(capsys, *distill_command(tiny, out, "--lag", 8))
    assert "line 2" in refuses(capsys, *distill_command(tiny, out, prompts))
    assert "--full" in refuses(capsys, *distill_command(tiny, out, "--full"))
    assert "prompt file" in refuses(capsys, *distill_command(tiny, out, "--encoding", "cp1252"))
    assert not out.exists()


@pytest.mark.slow
def test_a_4_bit_base_is_distilled(tiny, prompts, tmp_path, capsys):
    flags = prompts, "--quantize", "int4", "--learning-rate", 1e-2
    held_out = reports(capsys, *distill_command(tiny, tmp_path / "out", *flags))["held_out"]
    assert 0 < held_out["loss"] != held_out["loss_before"]


@pytest.mark.slow
def test_the_demo_wins_back_what_a_lag_of_2_loses(tmp_path, capsys):
    flags = "--model", "demo", "--lag", 2, "--samples", 0
    report = reports(capsys, "distill", *flags, "-o", tmp_path / "out")
    assert report["held_out"]["loss"] < report["held_out"]["loss_before"] / 5
    with Pipeline.load(ModelOptions(model="demo", lora=tmp_path / "out")) as pipeline:
        scores = evaluate(pipeline)
    assert min(scores["draw"], scores["edit"]) >= 0.9
