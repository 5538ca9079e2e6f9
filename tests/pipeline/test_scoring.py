"""`score` and `logprobs`, against transformers' Qwen3 and against each other."""

from dataclasses import replace

import pytest
import torch
from PIL import Image

from emu_gen import ModelOptions, Pipeline, Request
from emu_gen.media.metadata import read_settings
from tests.cli.commands import refuses, reports, succeeds
from tests.engines import qwen3

PLAIN = Request("a fox", size="80x48", seed=1, top_k=20, temperature=3, max_text_tokens=0)
REQUEST = replace(PLAIN, logprobs=True)


@pytest.fixture(scope="module")
def pipeline(tiny):
    with Pipeline.load(ModelOptions(model=tiny, device="cpu")) as loaded:
        yield loaded


def code_logprobs(model, result, first_code):
    """Qwen3's value for each code of the answer, and 0 for its other tokens."""
    ids = torch.tensor([*result.prompt_tokens, *result.tokens])
    logits = qwen3(model)(ids[None]).logits[0, len(result.prompt_tokens) - 1 : -1]
    rows = zip(logits[:, first_code:].log_softmax(1), result.tokens, strict=True)
    return [row[token - first_code].item() if token >= first_code else 0 for row, token in rows]


@pytest.mark.parametrize("changes", [{"window": 1}, {"window": 8}, {"guidance": 1}])
def test_logprobs_are_unguided_and_leave_the_picture_as_it_is(pipeline, tiny, changes):
    asked, plain = pipeline.generate_all(replace(one, **changes) for one in (REQUEST, PLAIN))
    expected = code_logprobs(tiny, asked, pipeline.checkpoint.config.first_code)
    assert asked.logprobs == pytest.approx(expected, abs=1e-4)
    assert (plain.logprobs, plain.tokens, plain.settings) == (None, asked.tokens, asked.settings)


def test_a_text_token_is_normalised_over_what_may_come_next(pipeline, tiny):
    result = pipeline.generate(replace(REQUEST, max_text_tokens=1, text_temperature=2))
    v = pipeline.checkpoint.vocabulary
    allowed = [*range(v.text_size), v.image_start, v.global_cot_start, v.image_cot_start]
    logits = qwen3(tiny)(torch.tensor([result.prompt_tokens])).logits[0, -1]
    expected = logits[result.tokens[0]] - logits[allowed].logsumexp(0)
    assert result.logprobs[:2] == pytest.approx([expected.item(), 0], abs=1e-4)


def test_an_edit_is_scored_with_its_references_and_masked_codes_have_zero(pipeline, tiny):
    photo, mask = Image.effect_noise((96, 96), 60), Image.new("L", (96, 96))
    mask.paste(255, (80, 80, 96, 96))
    edit = replace(REQUEST, task="x2i", images=[photo], size=None, area=96 * 96)
    whole, masked = pipeline.generate_all([edit, replace(edit, mask=mask)])
    expected = code_logprobs(tiny, whole, pipeline.checkpoint.config.first_code)
    nats = pipeline.score(whole.images[0], "a fox", images=[photo], area=96 * 96)
    assert nats == pytest.approx(-sum(expected) / 36, abs=1e-4)
    assert sum(value != 0 for value in masked.logprobs) == 4  # the code, grown by one


@pytest.mark.slow
@pytest.mark.parametrize(("model", "ranks"), [("tiny", 2), ("tiny_flash", 1)])
def test_the_score_is_the_mean_of_the_logprobs(request, model, ranks):
    options = ModelOptions(model=request.getfixturevalue(model), device="cpu")
    with Pipeline.load(replace(options, tensor_parallel=ranks)) as pipeline:
        result = pipeline.generate(replace(REQUEST, size="192x128"))
        passes, nats = pipeline.passes, pipeline.score(result.images[0], "a fox")
        assert nats == pytest.approx(-sum(result.logprobs) / 96, abs=1e-4)
        if model == "tiny":
            expected = code_logprobs(
                request.getfixturevalue(model), result, pipeline.checkpoint.config.first_code
            )
            assert result.logprobs == pytest.approx(expected, abs=1e-4)
            assert pipeline.passes - passes == 2  # 104 tokens, in windows of 64


def test_the_commands(tmp_path, capsys):
    made = ["generate", "a red circle", "--model", "demo", "--seed", 1, "-n", 2, "-o", tmp_path]
    report = reports(capsys, *made, "--logprobs")
    first, second = report["images"]
    assert len(report["logprobs"]) == report["tokens"]
    assert sum(report["logprobs"]) == pytest.approx(first["logprob"] + second["logprob"])
    assert "logprobs" not in read_settings(tmp_path / first["path"]).request

    score = ["score", first["path"], "--model", "demo", "--prompt"]
    right = reports(capsys, *score, "a red circle")["nats_per_code"]
    assert right == pytest.approx(-first["logprob"] / 64, abs=1e-3)
    assert float(succeeds(capsys, *score, "a blue square").out.split()[0]) > 2 * right
    assert "--prompt: is required" in refuses(capsys, *score[:-1])
    assert "gone.png" in refuses(capsys, "score", tmp_path / "gone.png", "--prompt", "a fox")
