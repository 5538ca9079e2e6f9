"""`Request(logits_processor=...)`, with every decoding method."""

from dataclasses import replace

import pytest
import torch
from PIL import Image

from emu_gen import InputError, ModelOptions, Pipeline, Request, save_picture
from emu_gen.pipeline import Done, Failed
from tests.cli.commands import refuses, succeeds
from tests.engines import qwen3

REQUEST = Request("a fox", size="80x48", seed=1, top_k=20, temperature=3, max_text_tokens=2)


@pytest.fixture(scope="module")
def pipelines(tiny, tiny_flash):
    models = {"raster": tiny, "diagonal": tiny_flash}
    return {name: Pipeline.load(ModelOptions(model=m, device="cpu")) for name, m in models.items()}


@pytest.fixture(scope="module")
def pipeline(pipelines):
    return pipelines["raster"]


every_method = pytest.mark.parametrize(
    ("model", "options"),
    [
        *[("raster", {"window": window}) for window in (1, 3, 16, "auto")],
        ("raster", {"lag": 2}),
        ("diagonal", {}),
    ],
    ids=str,
)


def guide(conditional, unconditional, places):
    return unconditional + 4 * (conditional - unconditional)


def name_the_place(conditional, unconditional, places):
    """Allows only the code 10 × row + column."""
    codes = places @ torch.tensor([10, 1])
    return torch.full_like(conditional, -torch.inf).scatter(1, codes[:, None], 0)


def pictures_of(result):
    return [list(one.codes) for one in result.segments if one.kind == "image"]


@every_method
def test_one_that_only_guides_gives_the_ids_of_guidance(pipelines, model, options):
    request = replace(REQUEST, negative_prompt="a hare", logprobs=True, **options)
    guided, processed, unguided = pipelines[model].generate_all(
        replace(request, **own)
        for own in ({"guidance": 4}, {"logits_processor": guide}, {"guidance": 1})
    )
    assert processed.tokens == guided.tokens != unguided.tokens
    assert processed.logprobs == pytest.approx(guided.logprobs, abs=1e-5)
    assert processed.passes == guided.passes


@every_method
def test_it_is_told_the_place_of_each_code(pipelines, model, options):
    request = replace(REQUEST, logits_processor=name_the_place, **options)
    expected = [10 * row + column for row in range(3) for column in range(5)]
    assert pictures_of(pipelines[model].generate(request)) == [expected]


def test_places_start_again_in_each_picture_and_pass_over_a_mask(pipeline):
    request = replace(REQUEST, size="48x32", logits_processor=name_the_place)
    story = pipeline.generate(replace(request, task="story", max_images=2))
    assert pictures_of(story) == [[0, 1, 2, 10, 11, 12]] * 2
    mask = Image.new("L", (96, 96))
    mask.paste(255, (80, 80, 96, 96))
    edit = {"task": "x2i", "size": None, "area": 96 * 96, "mask": mask, "mask_padding": "all"}
    result = pipeline.generate(replace(request, images=[Image.effect_noise((96, 96), 60)], **edit))
    [codes] = pictures_of(result)
    assert codes[-1] == 55 and codes[:6] != [0, 1, 2, 3, 4, 5]


def test_it_gets_both_branches_even_at_guidance_one(pipeline, tiny):
    seen = []

    def keep(conditional, unconditional, places):
        seen.append((conditional[0], unconditional[0]))
        return conditional

    request = replace(REQUEST, guidance=1, max_text_tokens=0, logits_processor=keep)
    result = pipeline.generate(request)
    v = pipeline.checkpoint.vocabulary
    header = result.tokens[: result.tokens.index(v.header_end) + 1]
    prompt = pipeline.plan(request).prompt
    for scores, ids in zip(seen[0], (prompt.conditional, prompt.unconditional), strict=True):
        expected = qwen3(tiny)(torch.tensor([[*ids, *header]])).logits[0, -1, v.first_code :]
        torch.testing.assert_close(scores, expected, atol=1e-4, rtol=0)
    assert "guidance has no effect: logits_processor takes its place." in result.notes
    assert result.request.guidance is None


@pytest.mark.parametrize(
    ("processor", "cause"),
    [
        (lambda c, u, places: 1 // 0, "ZeroDivisionError"),
        (lambda c, u, places: None, "returned NoneType"),
        (lambda c, u, places: c[:, :7], r"returned torch.Size([1, 7])"),
        (lambda c, u, places: c * torch.nan, "hold NaN"),
        (lambda c, u, places: c - torch.inf, "all minus infinity"),
    ],
)
def test_a_faulty_one_ends_its_own_request_alone(pipeline, processor, cause):
    faulty = replace(REQUEST, window=1, logits_processor=processor)
    ends = {e.key: e for e in pipeline.stream([faulty, REQUEST]) if isinstance(e, Done | Failed)}
    error = ends[0].error
    assert isinstance(error, InputError) and error.option == "logits_processor"
    assert cause in str(error)
    assert isinstance(error.__cause__, ZeroDivisionError) == (cause == "ZeroDivisionError")
    assert ends[1].result.tokens == pipeline.generate(REQUEST).tokens


def test_its_picture_says_that_it_cannot_be_replayed(pipeline, tiny, tmp_path, capsys):
    result = pipeline.generate(replace(REQUEST, logits_processor=guide))
    save_picture(result.images[0], path := tmp_path / "a.png", result.settings[0])
    assert "guidance" not in result.settings[0].request
    assert "impossible" in succeeds(capsys, "info", path).out
    assert "cannot be replayed" in refuses(capsys, "generate", "--from", path, "--model", tiny)
    assert pipeline.generate(result.request).tokens == result.tokens


def test_where_it_is_refused(tiny):
    with pytest.raises(InputError, match="logits_processor: must be a function, not str"):
        Request("a", logits_processor="guide")
    with pytest.raises(InputError, match="logits_processor: applies to pictures"):
        Request("a", task="ask", logits_processor=guide)
    with pytest.raises(InputError, match=r"logits_processor: .* on several ranks"):
        options = ModelOptions(model=tiny, tensor_parallel=2)
        Pipeline.load(options, [REQUEST, replace(REQUEST, logits_processor=guide)])
