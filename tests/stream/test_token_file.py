import contextlib
import io
import json
import pickle
import textwrap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emu_gen.errors import InputError, StreamError
from emu_gen.sizes import Grid
from emu_gen.stream.parser import ImageSegment, TextSegment
from emu_gen.stream.spelling import spell
from emu_gen.stream.token_file import SUFFIXES, read_segments, write_tokens
from emu_gen.stream.tokenizer import Tokenizer
from emu_gen.stream.vocabulary import Vocabulary
from emu_gen.stream.writer import write

V, BYTES = Vocabulary(), Tokenizer.of_bytes()
IMAGE = ImageSegment(Grid(2, 3), (1, 2, 3, 4, 5, 131_071))
SEGMENTS = [TextSegment("text", tuple(BYTES.encode("[猫]")), "[猫]"), IMAGE]
IDS = [*write(SEGMENTS, V), V.answer_end, V.sequence_end]
SPELLED = spell(IDS, V, BYTES)


def read(content, **options):
    data = content.encode() if isinstance(content, str) else content
    return read_segments(data, "tokens", V, BYTES, **options)


def npy(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def joined(separator, form="{}"):
    return separator.join(form.format(token) for token in IDS)


TEXT_FORMS = {
    "json": json.dumps(IDS),
    "indented": json.dumps(IDS, indent=2),
    "batch of one": json.dumps([IDS], indent=1),
    "json strings": json.dumps([str(token) for token in IDS]),
    "printed by numpy": str(np.array(IDS)),
    "commas": joined(","),
    "commas and spaces": joined(", ") + ",",
    "semicolons": joined(";"),
    "tabs": joined("\t"),
    "lines": joined("\n") + "\n\n",
    "quoted": joined(",", '"{}"'),
    "pandas floats": joined("\n", "{}.0"),
    "numpy.savetxt": joined("\n", "{:.18e}"),
    "spelled": SPELLED + "\n",
    "spelled with no-break spaces": SPELLED.replace(" ", "\xa0"),
    "wrapped lines": "\n".join(textwrap.wrap(joined(" "), 30)),
    "wrapped commas": "\n".join(textwrap.wrap(joined(", "), 30)),
}


@pytest.mark.parametrize("form", TEXT_FORMS)
def test_every_text_form_gives_the_same_segments(form):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"):
        assert read(TEXT_FORMS[form].replace("\n", "\r\n").encode(encoding)) == SEGMENTS


@pytest.mark.parametrize("dtype", ["<i8", "<i4", ">u4", "<f4"])
@pytest.mark.parametrize("shape", [(-1,), (1, -1), (-1, 1)])
def test_npy(dtype, shape):
    assert read(npy(np.array(IDS, dtype).reshape(shape))) == SEGMENTS


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_what_is_written_is_read(tmp_path, suffix):
    write_tokens(path := tmp_path / f"tokens{suffix}", IDS, V)
    assert read(path.read_bytes()) == SEGMENTS


def test_with_no_table_ids_stay_ids_and_spelled_text_stays_text():
    assert read_segments(b"[1723]", "tokens", V) == [TextSegment("text", (1723,), None)]
    assert read_segments(SPELLED.encode(), "tokens", V) == SEGMENTS


def test_an_unknown_spelling_is_text():
    words = "<|extra_205|><|cat|><|visual token 42|> <|"
    assert [one.text for one in read(f"{words}<|extra_101|>")] == [words]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no tokens"),
        (" [ ]\n", "holds no tokens"),
        ("1, 2\n3, four", "line 2: 'four' is no id"),
        ("[1, 2.5]", "'2.5' is no id"),
        ("[1, null]", "'null' is no id"),
        ("1 2]", "'2]' is no id"),
        ("1.52E+05", "'1.52E\\+05' is no id"),
        ("9" * 5000, "is no id"),
        ("[1 2 ... 5]", "'...' is no id"),
        ("[-100]", "token 0: -100 is no id"),
        ("1,723\n151,852\n20", "could be one id or two"),
        ("1 723\n151\xa0852\n20", "'1 723' could be one id or two"),
        ("20;151 852;9", "'151 852' could be one id or two"),
        ("20\t151,852\t9", "'151,852' could be one id or two"),
        ("[[1, 2], [3, 4]]", "Give one stream"),
        ("[1, 2]\n[3, 4]", "Give one stream"),
        ('{"ids": [1, 2]}', "Give a JSON list"),
        ("[1, 2, 3", "cut off.*--partial"),
        (b"PK\x03\x04\0\0", "zip archive"),
        (b"\x89PNG\r\n", "is a picture"),
        (npy(np.zeros((2, 3), int)), r"shape \(2, 3\)"),
        (npy(np.array([1.5])), "float64"),
        (npy(np.array([np.nan])), "float64"),
        (npy(np.array([2048], "f2")), "float16"),
        (npy(np.array([True])), "bool"),
        (npy(np.array([{}])), "Python objects"),
        (npy(np.array(IDS))[:-9], "cut off"),
        (npy(np.array(IDS))[:20], "cut off"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_bad_file_is_named_with_its_cause(content, cause):
    with pytest.raises(InputError, match=f"^tokens.*{cause}"):
        read(content)


def test_a_cut_off_image_points_to_partial():
    with pytest.raises(
        StreamError, match=r"tokens: token 15, row 2: .*4 of 6.*--partial"
    ) as caught:
        read(json.dumps(IDS[:15]))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert caught.value.message == str(caught.value)  # which is what a command prints


@pytest.mark.parametrize(
    ("whole", "start", "stop"),
    [(json.dumps(IDS), "151858", "151853"), (SPELLED, "<|extra_200|>", "token 131071|>")],
    ids=["json", "spelled"],
)
def test_partial_reads_a_file_cut_at_any_byte_of_the_last_row(whole, start, stop):
    first_row = ImageSegment(Grid(1, 3), (1, 2, 3))
    for end in range(whole.index(start), whole.index(stop) - 2):
        assert read(whole[:end], partial=True) == [SEGMENTS[0], first_row]


def test_partial_forgives_nothing_else():
    with pytest.raises(StreamError, match="text inside an image"):
        read(json.dumps([*IDS[:15], 64]), partial=True)


PIECES = [*SPELLED.replace("><", ">\0<").split("\0"), *'[],"\n-.e ', "1", "151852", "<|", "٣"]


@given(
    st.binary()
    | st.binary().map(lambda data: b"\x93NUMPY\x01\x00" + data)
    | st.lists(st.sampled_from(PIECES)).map("".join),
    st.booleans(),
)
def test_any_file_parses_or_raises_our_error(content, partial):
    with contextlib.suppress(InputError):
        assert isinstance(read(content, partial=partial), list)
