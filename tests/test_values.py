import contextlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emu_gen.errors import InputError
from emu_gen.io import values
from emu_gen.io.option_names import option_name
from emu_gen.request import Request
from tests.systems import set_home

WHOLE, REAL = values.whole(0, 10**20), values.real(0, 100)
TOP_P, COLOUR = values.real(0, 1, above=True), values.one_of(["red", "blue"])

GOOD = [
    (WHOLE, 7, [7, 7.0, "7", " +7 ", "7.0", "7,00", np.int64(7), np.float64(7), np.float32(7)]),
    (WHOLE, 2**64 - 1, ["18446744073709551615"]),
    (REAL, 2.5, [2.5, "2.5", "2,5", " 25e-1 ", np.float32(2.5)]),
    (TOP_P, 1.0, [1, "1"]),
    (COLOUR, "red", ["red", " RED "]),
    (values.switch, True, [True, 1, "Yes", "ON", "true"]),
    (values.switch, False, [False, 0, "no", "off", "FALSE"]),
    (
        values.size,
        (1920, 1080),
        ["1920x1080", "1920X1080", "1920×1080", "1920*1080", " 1920 x 1080 ", [1920, 1080]],
    ),
    (values.area, 1024**2, [1048576, "1048576", "1024x1024", "1024²", "1024^2", "1024**2"]),
    (values.aspect, 16 / 9, ["16:9", "16/9", "16x9", "16 : 9", "16：9", 16 / 9, (16, 9), [16, 9]]),
    (values.aspect, 1.78, ["1.78", "1,78", "1.78:1"]),
    (values.aspect, 4 / 3, ["default", "4:3"]),
    (values.aspect, 0.5, ["0,5", "0.5"]),
    (values.aspect, 2.0, ["2,0", "2", 2]),
    (values.aspect, 20.0, ["20:1", 20.0]),
    (values.named_path, Path("a.png"), ["a.png", Path("a.png")]),
    (values.aspect, "auto", ["auto", " Auto"]),
]
BAD = [
    (WHOLE, [-1, 1.5, "1.5", "seven", "", True, float("nan"), float("inf"), [1], "9" * 5000]),
    # Thousands marks, and floats that have lost their last digits.
    (WHOLE, ["5,120", "1.000", "1.23E+18", 1.2345678901234567e19]),
    (REAL, [-0.1, 101, "nan", "inf", "", True, [1], 10**400, "1_0"]),
    (TOP_P, [0, 1.01]),
    (COLOUR, ["green", 1]),
    (values.switch, ["maybe", 2]),
    (values.text, [7, b"fox", "caf\udce9"]),
    (values.size, ["1024", 1024, "0x16", "-16x16", "1x2x3", "axb", "16:9", b"ab", {1: 0, 2: 0}]),
    (values.named_path, ["", 7, "a\0b"]),
    (values.area, [0, "big", "0x5"]),
    (values.aspect, ["0:1", "1:0", "-4:-3", "wide", "1:2:3", "nan", "inf", "16:", True, []]),
]


@pytest.mark.parametrize(("read", "expected", "spellings"), GOOD)
def test_every_spelling_gives_the_value(read, expected, spellings):
    for spelling in spellings:
        value = read(spelling)
        assert (value, type(value)) == (expected, type(expected)), spelling


@pytest.mark.parametrize(("read", "spellings"), BAD)
def test_a_bad_value_is_refused_briefly(read, spellings):
    for spelling in spellings:
        with pytest.raises(ValueError, match=r"must be|not UTF-8") as caught:
            read(spelling)
        assert len(str(caught.value)) < 200


@given(st.text("0123456789x:.,-e² ") | st.floats() | st.integers() | st.lists(st.floats()))
def test_a_reader_raises_only_value_errors_and_accepts_its_own_result(value):
    for read in (WHOLE, REAL, values.size, values.area, values.aspect, values.switch):
        result = None
        with contextlib.suppress(ValueError):
            result = read(value)
        assert result is None or read(result) == result


def test_paths(monkeypatch):
    set_home(monkeypatch, "/home/ann")
    assert values.path("~/a b/猫.png") == Path("/home/ann/a b/猫.png")
    assert values.path("~draft.png") == Path("~draft.png")


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("16,9", "16:9 or 16.9"),
        ("9, 16", "9:16 or 9.16"),
        ("1,1", "1:1 or 1.1"),
        ("512", "512x512"),
        (1024, "1024x1024"),
    ],
)
def test_an_aspect_that_probably_means_something_else_is_refused(value, words):
    with pytest.raises(ValueError, match=words):
        values.aspect(value)


def test_option_names():
    known = ["top_k", "seed"]
    for spelling in ("top_k", "--top-k", "Top K", " TOP-K ", "topK", "image_top_k"):
        assert option_name(spelling, known, Request) == "top_k"
    with pytest.raises(InputError, match=r"'sead'\. Did you mean seed"):
        option_name("sead", known)
    with pytest.raises(InputError, match="The options are: top_k, seed"):
        option_name(3, known)
