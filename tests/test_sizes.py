import pytest
from hypothesis import given
from hypothesis import strategies as st

from emu_gen.io import values
from emu_gen.sizes import MAX_SIDE, Grid, grid_for_aspect, grid_for_reference, grid_for_size
from emu_gen.stream.vocabulary import Vocabulary
from emu_gen.stream.writer import image_tokens
from tests.checkpoints import read_data

AREA = 1024**2


def test_references_are_sized_as_baai_sizes_them():
    for case in read_data("parts.json")["resize"]:
        grid = grid_for_reference(case["width"], case["height"], case["area"], 16)
        assert list(grid) == case["grid"], case


@pytest.mark.parametrize(
    ("aspect", "grid"),
    {
        "1:1": "64*64",
        "4:3": "55*73",
        "3:4": "73*55",
        "3:2": "52*78",
        "2:3": "78*52",
        "16:9": "47*85",
        "1.78": "47*85",
        "32:18": "47*85",
        "9:16": "85*47",
        "21:9": "41*97",
        "3:1": "37*111",  # no preset
    }.items(),
)
def test_aspects(aspect, grid):
    assert str(grid_for_aspect(values.aspect(aspect), AREA, 16)) == grid


def test_presets_hold_at_their_own_area_only():
    assert grid_for_aspect(16 / 9, 720**2, 16) == Grid(34, 60)


@pytest.mark.parametrize(
    ("size", "rounded"),
    [((1920, 1080), (1920, 1088)), ((1536, 1024), (1536, 1024)), ((23, 24), (16, 32))],
)
def test_sizes_round_half_up(size, rounded):
    assert grid_for_size(*size, 16).pixels(16) == rounded


def test_a_strip_keeps_its_shape_within_the_limit():
    assert grid_for_reference(12_800, 100, AREA, 16) == Grid(2, 256)
    assert grid_for_reference(100, 12_800, AREA, 16) == Grid(256, 2)


@given(st.integers(1, 100_000), st.integers(1, 100_000), st.integers(1, 4096**2))
def test_any_reference_gets_a_grid_within_the_limits(width, height, area):
    grid = grid_for_reference(width, height, area, 16)
    assert 1 <= min(grid) <= max(grid) <= MAX_SIDE


@pytest.mark.parametrize("grid", [Grid(1, 1), Grid(9, 10), Grid(51, 80), Grid(256, 3)])
def test_tokens_is_the_length_in_a_stream(grid):
    assert grid.tokens == len(image_tokens(Vocabulary(), grid, [0] * grid.codes))
