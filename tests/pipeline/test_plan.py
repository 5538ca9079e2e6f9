import io
from dataclasses import replace

import pytest
from PIL import Image

from emu_gen import InputError, Request
from emu_gen.checkpoint.settings import ModelSettings
from emu_gen.families.emu35 import by_name
from emu_gen.media.metadata import attach
from emu_gen.media.settings import Settings
from emu_gen.pipeline.plan import make_plan
from emu_gen.pipeline.references import Unencoded
from emu_gen.request import Encoded
from emu_gen.sizes import Grid
from tests.engines import checkpoint_of


@pytest.fixture
def plan(tiny):
    def make(prompt="a fox", model=None, **options):
        return make_plan(Request(prompt, **options), replace(checkpoint_of(tiny), **model or {}))

    return make


def blank(width, height):
    return Image.new("RGB", (width, height))


@pytest.mark.parametrize(
    ("options", "grid"),
    [
        ({}, (55, 73)),
        ({"aspect": "1:1"}, (64, 64)),
        *(({"aspect": spelling}, (47, 85)) for spelling in ("16:9", "16/9", "16x9", "1.78")),
        ({"aspect": "auto"}, None),
        ({"task": "story"}, None),
        ({"area": "512x512", "aspect": 1}, (32, 32)),
        ({"size": "1536x1024"}, (64, 96)),
        ({"size": "2048x2048"}, (128, 128)),
        ({"images": [blank(1536, 992), blank(100, 400)]}, (51, 80)),
        ({"images": [blank(1536, 992)], "aspect": "1:1"}, (64, 64)),
        ({"images": [blank(1536, 992)], "task": "story"}, (36, 56)),
        ({"images": [blank(6000, 400)]}, (17, 248)),
        ({"images": [blank(33, 17)]}, (46, 89)),
    ],
)
def test_the_output_grid(plan, options, grid):
    made = plan(**options)
    assert made.rules.grid == grid
    if grid:  # the token budget follows the size
        assert made.lengths.room(32_768) >= made.rules.grid.tokens


@pytest.mark.parametrize("size", ["1920x1080", "1920X1080", "1920×1080", "1920*1080"])
def test_a_rounded_size_is_noted(plan, size):
    made = plan(size=size)
    assert made.rules.grid == (68, 120)
    assert "rounded to 1920×1088" in made.notes[0]


def test_values_that_are_likely_mistakes_are_noted(plan):
    assert plan(area=512).notes == [
        "area counts all the pixels, so 512 is tiny. Did you mean 512x512?"
    ]
    assert "0 ignores it" in plan(guidance=0).notes[0]
    assert plan(area="512x512", guidance=1).notes == []


def test_the_first_reference_sets_the_shape_with_a_note(plan):
    [note] = plan(images=[blank(1536, 992), blank(100, 400)]).notes
    assert "first reference" in note and "1280×816" in note


def test_size_is_the_output_alone_and_area_sizes_references(plan):
    assert plan(images=[blank(9, 9)], size="64x32").references[0].grid == (64, 64)
    made = plan(images=[blank(9, 9)], size="64x32", area=128 * 128)
    assert (made.references[0].grid, made.rules.grid) == ((8, 8), (2, 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "4112x64"}, "size: .*limit is 256 tokens"),
        ({"aspect": "100:1"}, "aspect: .*limit is 256 tokens"),
        ({"area": 10**12}, "area: .*limit is 256 tokens"),
        ({"area": 10**12, "images": [blank(9, 9)]}, "area: .*limit is 256 tokens"),
        ({"images": [Encoded(Grid(1, 257), (0,) * 257, "")]}, "limit is 256 tokens"),
        ({"size": "4096x4096"}, "32,768 positions"),
        ({"prompt": "x" * 30_000}, "32,768 positions"),
    ],
)
def test_limits_are_stated(plan, options, message, monkeypatch):
    monkeypatch.setattr(Image.Image, "resize", lambda *_: pytest.fail("resized before refusing"))
    with pytest.raises(InputError, match=message):
        plan(**options)


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("t2i", (5, 5120, 1024, 0.9, 1, 1024**2, 1024)),
        ("x2i", (3, 5120, 1024, 0.9, 1, 1024**2, 1024)),
        *((task, (3, 10240, 1024, 0.9, 1, 720**2, None)) for task in ("story", "explore", "vla")),
        ("howto", (3, 10240, 200, 0.8, 0.7, 720**2, None)),
    ],
)
def test_each_task_has_baais_defaults(plan, task, expected):
    r = plan(task=task, images=[blank(9, 9)] * (task == "x2i")).request
    text = r.text_top_k, r.text_top_p, r.text_temperature
    assert (r.guidance, r.top_k, *text, r.area, r.max_text_tokens) == expected
    assert (r.top_p, r.temperature) == (1, 1)


def test_the_general_model_takes_less_guidance(plan):
    assert plan(model={"family": by_name("BAAI/Emu3.5")}).request.guidance == 2
    assert plan(model={"family": by_name("BAAI/Emu3.5")}, guidance=0).request.guidance == 0


def test_a_models_own_defaults_come_between_the_tasks_and_the_callers(plan):
    model = {"settings": ModelSettings({"top_k": 7, "guidance": 1.5}, {"t2i": {"top_k": 9}})}
    request = plan(model=model, guidance=4).request
    assert (request.top_k, request.guidance, request.text_top_k) == (9, 4, 1024)
    assert plan(model=model, task="ask").request.guidance is None


def test_a_model_of_few_words_lists_them(plan):
    model = {"settings": ModelSettings(words=("a", "red", "circle"))}
    [note] = plan("A red fox!", model).notes
    assert "does not know fox" in note and "a, red, circle" in note
    tidy, untidy = plan("a red circle", model), plan(" A  Red circle. ", model)
    assert untidy.notes == [] and untidy.spec([]).prompt == tidy.spec([]).prompt


def test_a_negative_prompt_goes_to_the_unconditional_branch(plan):
    plain, negative = plan().spec([]).prompt, plan(negative_prompt="blur").spec([]).prompt
    assert negative.conditional == plain.conditional
    assert len(negative.unconditional) == len(plain.unconditional) + 4


def test_later_references_shrink_to_fit_the_models_positions(plan, tiny):
    model = {"config": replace(checkpoint_of(tiny).config, max_positions=16_384)}
    images = [blank(1024, 1024)] * 3
    made = plan(model=model, images=images)
    assert [one.grid for one in made.references] == [(64, 64), (60, 60), (60, 60)]
    assert made.rules.grid == (64, 64) and "shrunk to 960×960 and 960×960" in made.notes[-1]
    assert plan(model=model, images=images[:2]).references[1].grid == (64, 64)
    for options in ({"area": 1024 * 1024}, {"size": "2048x2048"}):
        with pytest.raises(InputError, match="16,384 positions"):
            plan(model=model, images=images, **options)


def test_a_shrunk_reference_gives_no_codes_of_another_vq_network(tiny):
    own = Grid(60, 60)  # which is the grid that it is shrunk to
    attach(picture := blank(64, 64), Settings({}, {"vq": "other"}, own, (0,) * own.codes))
    checkpoint = checkpoint_of(tiny)
    checkpoint = replace(checkpoint, config=replace(checkpoint.config, max_positions=16_384))
    last = make_plan(Request("a", images=[picture] * 3), checkpoint, "ours").references[-1]
    assert isinstance(last, Unencoded) and last.grid == own


def test_notes_about_pictures_are_in_the_plan_and_not_in_the_log(plan, caplog):
    frames = [Image.new("L", (32, 32), level) for level in (255, 0)]
    frames[0].save(file := io.BytesIO(), "GIF", save_all=True, append_images=frames[1:])
    notes = plan(images=[blank(9, 9), file.getvalue()], mask=file.getvalue()).notes
    assert "image 2 has several frames. The first is used." in notes
    assert "the mask has several frames. The first is used." in notes
    assert not caplog.records
