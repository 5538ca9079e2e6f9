import json
import logging
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from emu_gen import ModelOptions, Pipeline, Request
from emu_gen.batch.rows import RowOptions
from emu_gen.bench.quality import guided_logits, kl_divergence
from emu_gen.calibration import pictures, run
from emu_gen.calibration.layers import LayerByLayer
from emu_gen.calibration.prompts import default_prompts, read_prompts
from emu_gen.checkpoint import convert_target
from emu_gen.checkpoint.load import load_model
from emu_gen.checkpoint.preflight import inspect
from emu_gen.cli.main import main
from emu_gen.demo.prompts import PAIRS, is_held_out
from emu_gen.engine.forward import Forward
from emu_gen.model.linear import Dense
from emu_gen.model.lowbit import gptq
from emu_gen.model.lowbit.formats import dequantize
from emu_gen.pipeline.plan import make_plan
from emu_gen.pipeline.sizing import size_up
from tests.adapters import save_adapter
from tests.engines import checkpoint_of

CALIBRATE = ("--quantize", "int4", "--calibrate")
REFERENCE = Image.radial_gradient("L").resize((64, 64))
MASK = Image.linear_gradient("L").resize((64, 64)).point(lambda value: 255 * (value > 127))


def convert(model, target, *more):
    return main(["convert", "--model", str(model), "-o", str(target), *map(str, more)])


def weights_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def sampled_in_float32(folder, request, **options):
    """The model, the engine's result for a request, and the same picture as calibration has it."""
    sizing = size_up(ModelOptions(model=folder, device="cpu", **options), [request])
    with Pipeline(sizing) as pipeline:
        result = pipeline.generate(request)
    [picture] = pictures.sample(sizing, [request])
    return sizing.model, result, picture


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("tiny", {"size": (240, 160), "max_text_tokens": 3}),  # more than one window
        ("tiny", {"size": (80, 64), "max_text_tokens": 0, "guidance": 1}),
        ("tiny", {"size": (80, 64), "max_text_tokens": 2, "lag": 2}),
        ("tiny", {"images": [REFERENCE], "mask": MASK, "area": 64**2, "max_text_tokens": 0}),
        ("tiny_flash", {"size": (80, 64), "guidance": 3}),
    ],
)
def test_a_layer_at_a_time_gives_the_scores_that_the_engine_sampled_from(model, options, request):
    greedy = Request.from_options({"prompt": "a fox", "seed": 0, "top_k": 1, **options})
    model, result, picture = sampled_in_float32(request.getfixturevalue(model), greedy)
    layers = LayerByLayer(model.checkpoint, model.placement, [picture], [picture])
    assert len(list(layers.matrices())) == 4 * model.checkpoint.config.all_layers
    layers.divergences()
    best = layers._model.code_logits(layers._guided(0, "exact")).argmax(1).tolist()
    codes = result.settings[0].codes
    if "mask" in options:  # the upper rows were not sampled
        codes = codes[-len(best) :]
        assert len(best) >= 8
    assert sorted(best) == sorted(codes)  # in the order of sampling, and in raster order


@pytest.mark.slow
def test_the_moments_and_the_divergences_are_those_of_the_whole_model(tiny, tmp_path, monkeypatch):
    request = Request("a fox", seed=0, size=(80, 64), max_text_tokens=0)
    save_adapter(tiny, tmp_path)
    model, result, picture = sampled_in_float32(tiny, request, lora=[str(tmp_path)])
    checkpoint, seen, calibrated = model.checkpoint, [], gptq.calibrated

    def recording(weight, plain, moment):
        seen.append(SimpleNamespace(weight=weight, plain=plain, moment=moment))
        return calibrated(weight, plain, moment)

    monkeypatch.setattr(gptq, "calibrated", recording)
    layers = LayerByLayer(checkpoint, model.placement, [picture], [picture])
    fitted = list(layers.matrices())
    whole, inputs = load_model(checkpoint, model.placement), []
    names = [name for name, one in whole.layers.named_modules() if isinstance(one, Dense)]
    spec = make_plan(result.request, checkpoint).spec([])

    def logits(matrices):
        for name, matrix in zip(names, matrices, strict=True):
            whole.layers.get_submodule(name).weight = matrix.float()
        forward = Forward(whole, model.placement)
        return guided_logits(forward, checkpoint.vocabulary, spec, result.tokens)

    with_adapter = whole.layers[0].down.weight
    torch.testing.assert_close(seen[3].weight.float(), with_adapter, rtol=0.01, atol=1e-4)
    whole.layers[-1].down.register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
    exact = logits(one.weight for one in seen)
    *prompts, image = inputs
    both = torch.cat([*prompts, *(half[:-1] for half in image.chunk(2))])  # less the last code
    assert len(both) == len(picture.packed.tokens)
    assert (seen[-1].moment - both.T @ both).norm() < 1e-4 * seen[-1].moment.norm()
    expected = [
        kl_divergence(exact, logits(map(dequantize, parts)))
        for parts in ([one.plain for one in seen], fitted)
    ]
    assert layers.divergences() == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("model", ["demo", pytest.param("demo-flash", marks=pytest.mark.slow)])
def test_the_command_changes_only_the_levels_and_lowers_the_divergence(model, tmp_path, capsys):
    assert convert(model, tmp_path / "plain", "--quantize", "int4") == 0
    assert "With --calibrate" in capsys.readouterr().err
    assert convert(model, tmp_path / "fitted", *CALIBRATE, "--pictures", 16, "--json") == 0
    out, err = capsys.readouterr()
    assert "16 to calibrate on and 4 to measure on" in err and "--calibrate" not in err
    measured = json.loads(out)["calibration"]
    assert 0 < measured["kl"]["calibrated"] < measured["kl"]["plain"] / 1.5
    plain, fitted = weights_in(tmp_path / "plain"), weights_in(tmp_path / "fitted")
    assert {k: (v.shape, v.dtype) for k, v in plain.items()} == {
        k: (v.shape, v.dtype) for k, v in fitted.items()
    }
    changed = {name for name in plain if not torch.equal(plain[name], fitted[name])}
    assert changed == {name for name in plain if plain[name].dtype == torch.uint8}


def test_a_config_names_the_users_prompts_which_may_be_edits(tmp_path, capsys):
    REFERENCE.save(tmp_path / "source.png")
    (tmp_path / "rows.csv").write_text("words,image\na red circle,\nremove the circle,source.png\n")
    (tmp_path / "c.yaml").write_text("quantize: int4\ncalibrate: rows.csv\ncolumn: prompt=words\n")
    assert convert("demo", tmp_path / "out", "--config", tmp_path / "c.yaml", "--pictures", 2) == 0
    out, err = capsys.readouterr()
    assert "3 pictures from 2 of 2 prompts" in err
    assert "on 1 held-out" in out and "  calibrated " in out


def test_only_quantising_on_the_fly_mentions_calibrating(tiny, tmp_path, caplog):
    assert convert(tiny, tmp_path / "stored", "--quantize", "int4") == 0
    for model, scheme, notes in (
        (tiny, "int4", 1),
        (tiny, "int8", 0),
        (tmp_path / "stored", "int4", 0),
    ):
        caplog.clear()
        with caplog.at_level(logging.INFO, "emu_gen"):
            request = Request("a", size=(16, 16), max_text_tokens=0)
            Pipeline.load(ModelOptions(model=model, quantize=scheme), [request]).generate(request)
        assert caplog.text.count("--calibrate") == notes


def test_the_default_prompts(tiny):
    varied, shapes = (default_prompts(inspect(ModelOptions(model=m))) for m in (tiny, "demo"))
    assert len(set(varied)) == len(varied) > 250 and all(map(str.strip, varied))
    assert set(map(str, PAIRS)) - set(shapes) == {str(one) for one in PAIRS if is_held_out(one)}


@pytest.mark.parametrize(("side", "count"), [(1024, 16), (512, 62), (64, 128)])
def test_smaller_pictures_are_more_and_none_is_drawn_twice(tiny, side, count):
    checkpoint = checkpoint_of(tiny)
    checkpoint = replace(checkpoint, config=replace(checkpoint.config, max_positions=8192))
    prompts = read_prompts(None, RowOptions({"size": (side, side)}), checkpoint)
    chosen, held_out = pictures.choose_requests(prompts, checkpoint, None)
    assert (len(chosen), len(held_out)) == (count, count // 4)
    assert not {one.prompt for one in chosen} & {one.prompt for one in held_out}
    chosen, held_out = pictures.choose_requests([replace(prompts[0], seed=7)], checkpoint, 4)
    assert len({one.seed for one in chosen + held_out}) == 5


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    """Runs the command, which must stop before it samples. Returns what it said."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pictures, "sample", lambda *_: pytest.fail("it began to sample"))

    def error(*arguments, model="demo"):
        assert convert(model, "out", *arguments) == 2
        return capsys.readouterr().err

    return error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--calibrate"], "--calibrate: is for int4. Use it with --quantize int4"),
        (["--calibrate", "--quantize", "int8"], "is for int4"),
        (["--quantize", "int4", "--pictures", "3"], "--pictures: has an effect only with --calib"),
        ([*CALIBRATE, "--pictures", "0"], "--pictures"),
        ([*CALIBRATE, ""], "must be a path"),
        ([*CALIBRATE, "missing.txt"], "missing.txt: no such file"),
        ([*CALIBRATE, "empty.txt"], "holds no prompts"),
        ([*CALIBRATE, "rows.csv"], "line 3: each row must ask for one picture or one edit"),
    ],
)
def test_bad_input_is_refused(arguments, cause, refused, tmp_path):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "rows.csv").write_text("prompt,task\na red circle,t2i\na red square,story\n")
    assert cause in refused(*arguments)
    assert not (tmp_path / "out").exists()


def test_a_quantised_source_is_refused(refused):
    assert convert("demo", "stored", "--quantize", "int4") == 0
    assert "already quantised" in refused(*CALIBRATE, model="stored")


@pytest.mark.parametrize("name", ["out/prompts.txt", "out/emu-gen-unfinished/files/prompts.txt"])
def test_a_prompt_file_in_the_target_is_kept(name, refused, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text("a red circle")
    assert "Give -o a new or empty folder" in refused(*CALIBRATE, name)
    assert (tmp_path / name).read_text() == "a red circle"


def test_too_little_memory_or_disk_is_found_before_sampling(refused, monkeypatch):
    monkeypatch.setattr(convert_target.shutil, "disk_usage", lambda _: SimpleNamespace(free=1))
    assert "its disk has" in refused(*CALIBRATE)
    monkeypatch.setattr(run, "available", lambda _: 2**20)
    assert "Use fewer --pictures" in refused(*CALIBRATE)
    monkeypatch.setattr("emu_gen.checkpoint.memory.available", lambda _: 2**20)
    assert "Use a smaller --size." in refused(*CALIBRATE)
