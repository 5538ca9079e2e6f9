"""`mask` and `keep_size`, from a request to its pixels, under both decoding methods."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from emu_gen import InputError, ModelOptions, Pipeline, Request
from emu_gen.engine.branch import LONGEST_FORCED_RUN
from emu_gen.media.metadata import stored_codes
from tests.photos import box_mask, changed, photo

# 451×300 gives 8 rows of 12 codes at this area, each about 37.5 pixels a side.
OPTIONS = {"area": 192 * 128, "seed": 3, "max_text_tokens": 0}
SOURCE = photo(451, 300)
MASK = box_mask(SOURCE.size, (200, 120, 260, 170))  # rows 3 and 4, columns 5 and 6
GROWN = np.zeros((8, 12), bool)
GROWN[2:6, 4:8] = True
REQUEST = Request("a fox", images=[SOURCE], mask=MASK, **OPTIONS)


@pytest.fixture(scope="module", params=["tiny", "tiny_flash"])
def pipeline(request):
    return Pipeline.load(ModelOptions(model=request.getfixturevalue(request.param), device="cpu"))


def test_only_the_grown_mask_is_sampled_and_only_the_mask_changes(pipeline):
    result = pipeline.generate(
        replace(REQUEST, window=1, embed_references=True, mask_padding="all")
    )
    [settings], [image] = result.settings, result.images
    differs = np.not_equal(settings.codes, settings.references[0].codes).reshape(8, 12)
    assert not differs[~GROWN].any() and differs[GROWN].mean() > 0.8
    assert result.passes <= GROWN.sum()
    inside = np.asarray(MASK) > 0
    assert not changed(image, SOURCE)[~inside].any()
    assert changed(image, SOURCE)[inside].mean() > 0.9


def test_long_runs_of_forced_codes_are_fed_in_prefill_chunks(pipeline, monkeypatch):
    rows, run = [], pipeline.engine.runner.run

    def counting(works):
        rows.append(sum(len(feed.tokens) for work in works for feed in work.feeds))
        return run(works)

    monkeypatch.setattr(pipeline.engine.runner, "run", counting)
    monkeypatch.setattr(pipeline.engine.scheduler, "prefill_chunk", 40)
    last_code = box_mask(SOURCE.size, (440, 290, 451, 300))
    result = pipeline.generate(replace(REQUEST, mask=last_code, window=1, guidance=1))
    assert result.passes <= 4
    assert max(rows) <= LONGEST_FORCED_RUN + 8 < 80 < sum(rows)  # 8 is the longest diagonal


@pytest.mark.slow
def test_any_window_gives_the_same_picture(pipeline):
    results = pipeline.generate_all(replace(REQUEST, window=w) for w in (1, 5, 64, "auto"))
    results.append(pipeline.generate(results[0].request))
    assert len({(tuple(one.tokens), one.images[0].tobytes()) for one in results}) == 1


@pytest.mark.parametrize(
    "size", [pytest.param((4000, 3000), marks=pytest.mark.slow), (33, 17), (1, 1), (1501, 97)]
)
def test_no_pixel_changes_outside_the_mask(pipeline, size):
    source, (width, height) = photo(*size), size
    mask = box_mask(size, (width // 3, height // 3, width // 2 + 1, height // 2 + 1))
    [image] = pipeline.generate(replace(REQUEST, images=[source], mask=mask)).images
    assert changed(image, source).any()
    assert not changed(image, source)[np.asarray(mask) == 0].any()


def test_a_picture_with_a_transparent_border_is_extended(pipeline):
    framed = Image.new("RGBA", (551, 400))
    framed.paste(SOURCE, (50, 50))
    [image] = pipeline.generate(replace(REQUEST, images=[framed], mask=framed)).images
    assert not changed(image.crop((50, 50, 501, 350)), SOURCE).any()
    assert np.asarray(image)[:40].std() > 5


def test_keep_size_resizes_the_same_edit(pipeline):
    plain = pipeline.generate(replace(REQUEST, mask=None))
    kept = pipeline.generate(replace(REQUEST, mask=None, keep_size=True))
    assert (plain.images[0].size, kept.images[0].size) == ((192, 128), (451, 300))
    assert kept.tokens == plain.tokens
    assert pipeline.generate(replace(REQUEST, mask=Image.new("1", (451, 300), 1))).tokens == (
        plain.tokens
    )


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"size": "64x64"}, "size"),
        ({"aspect": "auto"}, "aspect"),
        ({"keep_size": 0}, "keep_size=False"),
    ],
)
def test_a_mask_overrules_other_shapes_with_a_note(pipeline, options, name):
    result = pipeline.generate(replace(REQUEST, **options))
    assert result.images[0].size == SOURCE.size
    assert any(f"so {name} has no effect" in note for note in result.notes)


def test_a_masked_result_is_encoded_afresh_for_the_next_edit(pipeline):
    masked, kept = pipeline.generate_all([REQUEST, replace(REQUEST, mask=None, keep_size=True)])
    fingerprint = pipeline.codec.network.fingerprint
    assert stored_codes(masked.images[0], fingerprint) is None
    assert stored_codes(kept.images[0], fingerprint).codes == kept.settings[0].codes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": MASK}, "mask: applies to an edit"),
        ({"keep_size": True}, "keep_size: applies to an edit"),
        ({"mask": MASK, "images": [SOURCE], "task": "story"}, "the task is story"),
        ({"mask": [MASK], "images": [SOURCE]}, "mask: must be a path, bytes or a Pillow image"),
        ({"mask": "", "images": [SOURCE]}, "mask: must be a path"),
    ],
)
def test_requests_that_make_no_sense(options, message):
    with pytest.raises(InputError, match=message):
        Request("a fox", **options)
