from dataclasses import replace
from random import Random

import pytest
from PIL import Image, ImageDraw

from emu_gen.demo import judge
from emu_gen.demo.prompts import THINGS, Drawing, Edit
from emu_gen.demo.scenes import RELATIONS, Shape, lay_out, paint, render, scatter

CIRCLE = Shape("red", "circle", 8, 40, 48, 48)
SQUARE = Shape("blue", "square", 72, 40, 40, 40)
ASKED = Drawing((("red", "circle"), ("blue", "square")), "left of")


@pytest.mark.parametrize("thing", THINGS)
def test_reads_every_shape_in_any_place_and_shade(thing):
    random = Random(str(thing))
    scene = scatter([thing, random.choice(THINGS)], (128, 128), random)
    assert judge.shows(render(scene, random=random), scene)


@pytest.mark.parametrize("laid", RELATIONS)
def test_only_the_relation_laid_out_is_right(laid):
    picture = render(lay_out(ASKED.things, laid, (128, 128), Random(0)))
    right = [r for r in RELATIONS if judge.is_drawn(picture, replace(ASKED, relation=r))]
    assert right == [laid]


@pytest.mark.parametrize(
    "scene",
    [
        (),
        (CIRCLE,),
        (CIRCLE, SQUARE, Shape("green", "square", 72, 90, 32, 32)),
        (replace(CIRCLE, colour="purple"), SQUARE),
        (replace(CIRCLE, colour="blue"), replace(SQUARE, colour="red")),
        (replace(CIRCLE, kind="square"), SQUARE),
        (CIRCLE, replace(SQUARE, kind="triangle")),
        (CIRCLE, replace(SQUARE, width=31, height=31)),
        (CIRCLE, replace(SQUARE, height=56)),
        (CIRCLE, replace(SQUARE, left=50)),
    ],
    ids=[
        "blank",
        "missing",
        "extra",
        "colour",
        "swapped",
        "square",
        "triangle",
        "small",
        "oblong",
        "touching",
    ],
)
def test_wrong_drawings(scene):
    assert judge.is_drawn(render((CIRCLE, SQUARE)), ASKED)
    assert not judge.is_drawn(render(scene), ASKED)


@pytest.mark.parametrize(
    ("box", "colour"),
    [
        ((72, 40, 87, 55), "white"),
        ((80, 48, 95, 63), paint("green")),
        ((100, 100, 107, 107), paint("red")),
        ((0, 100, 127, 127), (220, 220, 220)),
        ((72, 40, 111, 79), (90, 95, 110)),
        ((0, 0, 127, 127), "black"),
    ],
    ids=["bitten", "patched", "speck", "stain", "dull", "black"],
)
def test_blemishes_are_wrong(box, colour):
    picture = render((CIRCLE, SQUARE))
    ImageDraw.Draw(picture).rectangle(box, fill=colour)
    assert not judge.is_drawn(picture, ASKED)


def test_noise_is_wrong():
    assert judge.read(Image.frombytes("RGB", (64, 64), Random(0).randbytes(3 * 64 * 64))) is None


def test_an_edit_must_change_its_shape_and_leave_the_other():
    green = replace(CIRCLE, colour="green")
    wanted = Edit("circle", "green").apply((CIRCLE, SQUARE))
    assert judge.shows(render((green, SQUARE)), wanted)
    for wrong in [
        (CIRCLE, SQUARE),
        (green,),
        (green, replace(SQUARE, colour="green")),
        (green, replace(SQUARE, top=48)),
    ]:
        assert not judge.shows(render(wrong), wanted)


def test_removing_the_only_shape_leaves_white():
    wanted = Edit("circle", None).apply((CIRCLE,))
    assert judge.shows(render(()), wanted)
    assert not judge.shows(render((CIRCLE,)), wanted)
