import itertools
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emu_gen.errors import InputError, StreamError
from emu_gen.sizes import Grid, grid_for_reference
from emu_gen.stream.grammar import Grammar, Phase
from emu_gen.stream.parser import ImageSegment, Parser, TextSegment, parse
from emu_gen.stream.spelling import is_spelled, spell, unspell
from emu_gen.stream.token_file import read_segments
from emu_gen.stream.tokenizer import Tokenizer
from emu_gen.stream.vocabulary import Vocabulary
from emu_gen.stream.writer import image_tokens, write
from tests.checkpoints import read_data

V, BYTES = Vocabulary(), Tokenizer.of_bytes()
STREAMS = read_data("streams.json")
IMAGE = ImageSegment(Grid(2, 3), (1, 2, 3, 4, 5, 6))


def text(words, kind="text"):
    ids = tuple(BYTES.encode(words))
    return TextSegment(kind, ids, BYTES.decode(ids))


def verdict(stream, tokenizer=None):
    return read_segments(stream.encode(), "stream", V, tokenizer)


@pytest.mark.parametrize("case", STREAMS["valid"], ids=lambda case: case["name"])
def test_valid_streams(case):
    assert [segment.kind for segment in verdict(case["stream"])] == case["segments"]


@pytest.mark.parametrize("case", STREAMS["invalid"], ids=lambda case: case["name"])
def test_invalid_streams(case):
    with pytest.raises(StreamError) as caught:
        verdict(case["stream"])
    assert case["cause"].partition(";")[0] in caught.value.cause


def test_the_verdicts_hold_with_the_real_table(real_tokenizer):
    for case in STREAMS["valid"]:
        assert [one.kind for one in verdict(case["stream"], real_tokenizer)] == case["segments"]
    for case in STREAMS["invalid"]:
        with pytest.raises(StreamError) as caught:
            verdict(case["stream"], real_tokenizer)
        assert case["cause"].partition(";")[0] in caught.value.cause


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        ("<|extra_60|>plan", "token 5: a reasoning block is not closed"),
        ("<|extra_50|>a<|image start|>", "token 2: a reasoning block is not closed"),
        ("<|extra_50|>a<|extra_61|>", "token 2: a reasoning block is not closed"),
        ("a<|extra_51|>", "token 1: the end of a reasoning block without its start"),
        ("<|extra_101|>a", "token 1: a token after the end of the answer"),
        ("<|extra_203|>You are", "token 0: a part of the prompt"),
        ("a<|extra_200|>", "token 1: a part of an image outside an image"),
        ("<|im_end|>", "token 0: the special id 151645 has no place"),
        ("<|image start|>257*1", "token 3: the size is above the limit of 256"),
        ("<|image start|>1*02", "token 3: a side is zero, or starts with a zero"),
        ("<|image start|>1*1*1", "token 4: the size is not ROWS*COLUMNS"),
        ("<|image start|>1<|image token|>", "token 2: the size is not ROWS*COLUMNS"),
        (
            "<|image start|>2*1<|image token|><|visual token 000001|><|extra_200|><|image end|>",
            "token 7, row 2: row 2 has 0 codes, the header says 1",
        ),
        (
            "<|image start|>1*1<|image token|><|visual token 000001|>",
            "token 6, row 1: the image has all its codes but no image end",
        ),
    ],
)
def test_an_error_gives_position_row_and_cause(stream, message):
    with pytest.raises(StreamError) as caught:
        parse(unspell(stream, V, BYTES), V)
    assert str(caught.value).startswith(message)


@pytest.fixture(scope="module")
def recorded():
    """The recorded edit, and its stream completed from the first ids."""
    edit = read_data("recorded-edit.json")
    grid = Grid(*edit["grid"])
    known = [token - V.first_code for token in edit["first_ids"] if token >= V.first_code]
    codes = list(itertools.islice(itertools.cycle(known), grid.codes))
    return edit, [edit["first_ids"][0], *image_tokens(V, grid, codes), V.answer_end, V.sequence_end]


def test_the_recorded_edit(recorded):
    edit, ids = recorded
    grid = grid_for_reference(1536, 992, edit["area"], 16)
    assert (str(grid), grid.pixels(16)) == ("51*80", (edit["pixels_wide"], edit["pixels_high"]))
    assert ids[:50] == edit["first_ids"]
    assert len(ids) == edit["generated_tokens"] == grid.tokens + 3
    words, image = parse(ids, V)
    assert (words, image.grid) == (TextSegment("text", (1723,), None), grid)


def test_the_recorded_edit_spelled_out(recorded, real_tokenizer):
    edit, ids = recorded
    spelled = spell(ids, V, real_tokenizer)
    assert len(spelled) == edit["decoded_characters"]
    assert spelled[:500] == edit["first_500_characters"]
    assert unspell(spelled, V, real_tokenizer) == ids
    segments = parse(ids, V, real_tokenizer)
    assert [one.kind for one in segments] == edit["segments"]
    assert segments[0].text == edit["text"]


def test_push_returns_each_segment_as_it_completes():
    segments = [text("a", "global_cot"), text("b"), IMAGE, text("c")]
    parser, ids = Parser(V, BYTES), write(segments, V)
    completed = {at: done for at, token in enumerate(ids) if (done := parser.push(token))}
    assert completed == {2: segments[0], 4: segments[1], 16: IMAGE}
    assert parser.finish() == segments[3]
    assert parser.segments == segments


def test_the_open_text_and_image_can_be_watched():
    parser = Parser(V)
    parser.push(V.image_cot_start)
    assert parser.kind == "image_cot"
    for token in [V.image_cot_end, *write([IMAGE], V)[:10]]:
        parser.push(token)
    assert (parser.kind, parser.codes, parser.grammar.row) == ("text", [1, 2, 3, 4], 1)


def test_a_refused_token_changes_nothing():
    parser = Parser(V)
    for token in write([IMAGE], V):
        with pytest.raises(StreamError):
            parser.push(V.frame_end)
        parser.push(token)
    assert parser.segments == [IMAGE]


@pytest.mark.parametrize("tokenizer", [BYTES, None])
def test_white_space_is_no_segment(tokenizer):
    ids = write([text(" \n"), IMAGE, text("\t", "image_cot"), IMAGE, text("\r\n")], V)
    assert parse(ids, V, tokenizer) == [IMAGE, IMAGE]


@pytest.mark.parametrize(("kept", "rows"), [(2, 0), (7, 0), (8, 1), (11, 1), (12, 2)])
def test_salvage_keeps_the_finished_rows(kept, rows):
    parser = Parser(V)
    for token in write([IMAGE, IMAGE], V)[: IMAGE.grid.tokens + kept]:
        parser.push(token)
    parser.salvage()
    part = [ImageSegment(Grid(rows, 3), IMAGE.codes[: 3 * rows])] if rows else []
    assert parser.segments == [IMAGE, *part]


@pytest.mark.parametrize("codes", [(), (1,), (1, -1), (1, 131_072)])
def test_the_writer_refuses_what_the_parser_would(codes):
    with pytest.raises(InputError):
        image_tokens(V, Grid(1, 2), codes)


@st.composite
def images(draw):
    grid = Grid(draw(st.integers(1, 12)), draw(st.integers(1, 12)))
    pattern = draw(st.lists(st.integers(0, V.codebook_size - 1), min_size=1, max_size=5))
    return ImageSegment(grid, tuple(itertools.islice(itertools.cycle(pattern), grid.codes)))


texts = st.builds(
    text,
    st.text(min_size=1).filter(str.strip),
    st.sampled_from(["text", "global_cot", "image_cot"]),
)
answers = st.lists(images() | texts, max_size=5).filter(  # two plain texts in a row are one
    lambda parts: all((a.kind, b.kind) != ("text", "text") for a, b in itertools.pairwise(parts))
)
# Any id at all, but mostly the ones that mean something.
MARKS = [V.image_start, V.header_end, V.row_end, V.image_end, V.image_cot_start, V.image_cot_end]
tokens = st.sampled_from([*MARKS, V.star, 16, V.first_code, V.answer_end]) | st.integers()


@given(answers)
def test_writing_then_parsing_is_the_identity(segments):
    ids = write(segments, V)
    assert parse(ids, V, BYTES) == segments
    # The spelled-out form cannot tell a special token from text that spells one.
    if not any(is_spelled(one.text) for one in segments if one.kind != "image"):
        assert unspell(spell(ids, V, BYTES), V, BYTES) == ids


@given(images(), st.integers(0, 20), st.integers(0, 2), st.lists(tokens, max_size=6))
def test_any_ids_parse_or_raise_our_error(image, at, dropped, inserted):
    ids = write([image], V)
    ids[at : at + dropped] = inserted
    try:
        segments = parse(ids, V)
    except StreamError as error:
        assert 0 <= error.position <= len(ids)
    else:
        codes = [code for one in segments if one.kind == "image" for code in one.codes]
        assert codes == [token - V.first_code for token in ids if token >= V.first_code]


@given(st.randoms(use_true_random=False))
def test_what_the_grammar_allows_can_always_go_on_and_parses(random):
    grammar, parser = Grammar(V), Parser(V)
    while grammar.position < 40 and grammar.phase is not Phase.ENDED:
        allowed = grammar.allowed()
        token = random.choice([*allowed.span[:1], *allowed.span[-1:], *allowed.ids])
        assert allowed.forced in (None, token)
        grammar.push(token)
        parser.push(token)
    assert parser.grammar.position == grammar.position


def test_a_numpy_id_is_looked_up_and_not_searched_for():
    class Counting(np.int64):
        comparisons = 0

        def __eq__(self, other):
            Counting.comparisons += 1
            return int(self) == other

    Grammar(V).push(Counting(V.text_size - 1))
    assert Counting.comparisons < 10


def lines_run(function):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize(
    "make",
    [
        lambda n: [text("word " * 10 * n)],
        lambda n: [ImageSegment(Grid(n, 50), (7,) * 50 * n)],
        lambda n: [text("a"), IMAGE] * n,
    ],
    ids=["one text", "one image", "many segments"],
)
def test_parsing_takes_linear_work(make):
    class CountingTokenizer:
        """Decoding the open text again at every token would cost few lines, but many ids."""

        decoded = 0
        encode = BYTES.encode

        def decode(self, ids):
            self.decoded += len(ids)
            return BYTES.decode(ids)

    def work(n):
        stream, tokenizer = spell([*write(make(n), V), V.answer_end], V, BYTES), CountingTokenizer()
        return lines_run(lambda: verdict(stream, tokenizer)), tokenizer.decoded

    for small, large in zip(work(10), work(80), strict=True):
        assert large <= 8 * small
