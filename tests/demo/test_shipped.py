"""The weights that ship, judged from their pixels."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from emu_gen import ModelOptions, Pipeline, Request
from emu_gen.checkpoint.locate import DEMO_FLASH_FOLDER, DEMO_FOLDER
from emu_gen.cli.main import main
from emu_gen.demo import judge, prompts, score


@pytest.fixture(scope="module")
def demo():
    with Pipeline.load(ModelOptions(model="demo", device="cpu")) as pipeline:
        yield pipeline


def things(picture):
    return sorted((shape.colour, shape.kind) for shape in judge.read(picture))


@pytest.mark.parametrize(("folder", "limit"), [(DEMO_FOLDER, 15e6), (DEMO_FLASH_FOLDER, 6e6)])
def test_it_is_small_enough_for_the_wheel(folder, limit):
    assert 0 < sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) <= limit


@pytest.mark.slow
def test_demo_flash_draws_and_edits_in_one_pass_a_diagonal():
    with Pipeline.load(ModelOptions(model="demo-flash", device="cpu")) as pipeline:
        scores = score.evaluate(pipeline)
        assert pipeline.generate(Request("a red circle", seed=0)).passes == 8 + 8 - 1
    assert min(scores.values()) >= 0.85, scores


@pytest.mark.slow
def test_nine_in_ten_prompts_that_it_never_saw_are_right(demo):
    scores = score.evaluate(demo)
    assert min(scores["draw"], scores["edit"], scores["mask"]) >= 0.9, scores


@pytest.mark.slow
def test_it_recolours_a_small_shape_in_twelve_megapixels(demo):
    assert score.evaluate_small_masks(demo) >= 0.9


@pytest.mark.slow
def test_such_a_shape_is_lost_if_the_model_sees_the_whole_picture(demo):
    [trial] = score.small_mask_trials(1)
    assert trial.is_right(demo.generate(trial.request).images[0])
    assert not trial.is_right(trial.request.images[0])
    assert not trial.is_right(demo.generate(replace(trial.request, mask_padding="all")).images[0])


@pytest.mark.slow
def test_every_single_shape(demo):
    results = demo.generate_all(Request(str(drawing), seed=0) for drawing in prompts.SINGLES)
    for drawing, result in zip(prompts.SINGLES, results, strict=True):
        assert result.images[0].size == (128, 128)
        assert judge.is_drawn(result.images[0], drawing), drawing


@pytest.mark.slow
@pytest.mark.parametrize("guidance", [1, 5])
def test_it_draws_well_with_no_guidance_and_with_the_real_models(demo, guidance):
    trials = score.drawing_trials(30)
    results = demo.generate_all(replace(trial.request, guidance=guidance) for trial in trials)
    assert sum(t.is_right(r.images[0]) for t, r in zip(trials, results, strict=True)) >= 27


def test_the_seed_moves_the_shape(demo):
    results = demo.generate_all(Request("a red circle", seed=seed) for seed in range(8))
    assert len({judge.read(result.images[0]) for result in results}) >= 6


def test_it_edits_and_describes_a_users_own_drawing(demo):
    picture = Image.new("RGB", (500, 500), "white")
    ImageDraw.Draw(picture).ellipse((30, 60, 210, 240), "red")
    ImageDraw.Draw(picture).rectangle((290, 120, 460, 290), "blue")

    def answer(prompt, **options):
        return demo.generate(Request(prompt, images=(picture,), seed=0, **options))

    green = answer("make the circle green").images[0]
    assert things(green) == [("blue", "square"), ("green", "circle")]
    assert things(answer("remove the square").images[0]) == [("red", "circle")]
    described = "".join(answer(prompts.QUESTION, task="ask").text)
    assert described.strip() == "a red circle left of a blue square"


def test_a_storys_second_picture_follows_its_text(demo):
    result = demo.generate(
        Request("a green square left of a purple triangle", task="story", seed=0)
    )
    [edit] = [edit for edit in prompts.EDITS if str(edit) == result.text[1].strip()]
    assert things(result.images[0]) == [("green", "square"), ("purple", "triangle")]
    assert judge.shows(result.images[1], edit.apply(judge.read(result.images[0])))


def test_strange_words_bring_the_list_of_known_ones(demo):
    [note] = demo.generate(Request("a red fox", seed=0)).notes
    assert [word for word in ("fox", *prompts.WORDS) if word not in note] == []


def test_the_readmes_first_command_draws_what_it_asks_for(tmp_path, monkeypatch, capsys):
    recipe = (Path(__file__).parents[2] / "Makefile").read_text()
    _, prompt, flags = recipe.partition("/emu-gen generate ")[2].partition("\n")[0].split('"')
    monkeypatch.chdir(tmp_path)
    assert main(["generate", prompt, *flags.split(), "--json"]) == 0
    [made] = json.loads(capsys.readouterr().out)["images"]
    [drawing] = [drawing for drawing in prompts.PAIRS if str(drawing) == prompt]
    assert judge.is_drawn(Image.open(made["path"]), drawing)
