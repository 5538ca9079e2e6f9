import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from emu_gen.errors import CheckpointError
from emu_gen.stream.tokenizer import Tokenizer, read_ranks
from emu_gen.stream.vocabulary import Vocabulary
from tests.checkpoints import read_data, write_stand_in_vocabulary

BYTES = Tokenizer.of_bytes()


def test_text_ids_are_baais(real_tokenizer):
    for case in read_data("parts.json")["text"]:
        assert real_tokenizer.encode(case["text"]) == case["ids"]
        assert real_tokenizer.decode(case["ids"]) == unicodedata.normalize("NFC", case["text"])


def test_the_default_vocabulary_is_the_real_tables(real_tokenizer):
    assert real_tokenizer.vocabulary(131_072) == Vocabulary()


def test_the_byte_tokenizer_has_the_real_tables_first_ids(real_tokenizer):
    assert BYTES.to_bytes(range(256)) == real_tokenizer.to_bytes(range(256))


def test_special_ids_are_emu35s():
    v = Vocabulary()
    assert (v.padding, v.image_cot_start, v.image_cot_end) == (151643, 151696, 151697)
    assert (v.global_cot_start, v.global_cot_end) == (151706, 151707)
    assert (v.answer_start, v.answer_end, v.row_end) == (151746, 151747, 151846)
    assert (v.frame_end, v.sequence_start, v.sequence_end) == (151847, 151849, 151850)
    assert (v.header_end, v.image_start, v.image_end) == (151851, 151852, 151853)
    assert (v.first_code, v.size) == (151854, 282926)


@given(st.text())
def test_any_text_comes_back(text):
    assert BYTES.decode(BYTES.encode(text)) == unicodedata.normalize("NFC", text)


def test_a_million_spaces_do_not_crash_the_splitter():
    text = "a" + " " * 1_100_000 + "b"
    assert BYTES.decode(BYTES.encode(text)) == text


@pytest.fixture
def table(tmp_path):
    write_stand_in_vocabulary(path := tmp_path / "emu3.tiktoken", 300)
    return path


def test_a_smaller_table_has_the_same_layout(table):
    v = Tokenizer.from_file(table).vocabulary(512)
    assert (v.padding, v.image_start, v.first_code, v.size) == (300, 509, 511, 1023)


def test_a_table_saved_on_windows_is_the_same(table):
    clean = read_ranks(table)
    table.write_bytes(b"\xef\xbb\xbf" + table.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert read_ranks(table) == clean


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "incomplete"),
        (lambda data: data[:-7], "line 300"),
        (lambda data: data[:-2], "incomplete"),  # the last rank loses a digit
        (lambda data: data.split(b"\n", 1)[1], "incomplete"),
        (lambda data: b'{"vocab": {}}', "no tiktoken vocabulary"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_a_damaged_table_is_named(table, change, cause):
    table.write_bytes(change(table.read_bytes()))
    with pytest.raises(CheckpointError, match=f"emu3.tiktoken.*{cause}"):
        Tokenizer.from_file(table)
