import random

from hypothesis import given
from hypothesis import strategies as st

from emu_gen.sizes import Grid
from emu_gen.stream.grammar import Phase
from emu_gen.stream.parser import ImageSegment, parse
from emu_gen.stream.rules import Answer, Rules
from emu_gen.stream.vocabulary import Vocabulary

V = Vocabulary(text_size=300, codebook_size=8)
WORD = 40


def play(rules, room, seed):
    """A model that likes special ids as much as all the text."""
    answer, chance = Answer(V, rules, room), random.Random(seed)
    while answer.ended is None:
        allowed = answer.allowed()
        assert allowed.forced is None
        answer.push(chance.choice([*allowed.ids, *allowed.span[:3]]))
    return answer


@given(
    grid=st.none() | st.builds(Grid, st.integers(1, 4), st.integers(1, 12)),
    images=st.sampled_from([(True, 1), (False, 0), (False, 2), (False, None)]),
    max_text_tokens=st.none() | st.integers(0, 6),
    digits=st.integers(1, 2),
    spare=st.integers(0, 5) | st.integers(0, 300),
    seed=st.integers(0, 99),
)
def test_whatever_the_model_picks_parses_and_fits(
    grid, images, max_text_tokens, digits, spare, seed
):
    rules = Rules(grid, *images, max_text_tokens, digits)
    room = rules.most_tokens(rules.fewest_tokens + spare)
    answer = play(rules, room, seed)
    grids = [one.grid for one in parse(answer.tokens, V) if isinstance(one, ImageSegment)]
    assert len(answer.tokens) <= room
    assert sum(one.tokens for one in grids) <= rules.most_image_tokens(room)
    assert rules.needs_image <= len(grids) <= (999 if images[1] is None else images[1])
    assert len(set(grids)) <= 1
    for one in grids:
        assert one == grid if grid else all(len(str(side)) == digits for side in one)
    if room < rules.fewest_tokens + spare:  # the reservation was all that it could ever use
        assert answer.ended != "context"


def test_no_text_starts_the_image_at_once():
    answer = Answer(V, Rules(Grid(51, 80), max_text_tokens=0), 5000)
    assert answer.tokens == [V.image_start, 20, 16, 9, 23, 15, V.header_end]


def test_an_open_block_is_closed_before_an_image_is_forced():
    answer = Answer(V, Rules(Grid(1, 1), max_text_tokens=2), 99)
    answer.push(V.global_cot_start)
    answer.push(WORD)
    assert answer.tokens[2:4] == [V.global_cot_end, V.image_start]


def test_a_single_image_task_cannot_end_before_its_image():
    allowed = Answer(V, Rules(Grid(1, 1), max_text_tokens=5), 99).allowed()
    assert set(allowed.ids) == {V.global_cot_start, V.image_cot_start, V.image_start}
    assert allowed.span == range(300)


def test_ask_allows_no_image_and_ends_at_its_limit():
    answer = Answer(V, Rules(None, False, max_images=0, max_text_tokens=1), 99)
    assert V.image_start not in answer.allowed()
    answer.push(WORD)
    assert (answer.tokens, answer.ended) == ([WORD], "max_text_tokens")


def test_an_image_that_cannot_fit_is_not_begun():
    answer = Answer(V, Rules(Grid(2, 2), False, None), Grid(2, 2).tokens)
    answer.push(WORD)
    answer.push(V.image_start)
    assert (answer.tokens, answer.ended) == ([WORD], "context")


def test_the_model_may_choose_only_a_size_that_fits():
    answer = Answer(V, Rules(None, max_text_tokens=0), Grid(20, 10).tokens)
    assert answer.grammar.phase is Phase.HEADER
    assert answer.allowed().ids == (V.digits[1], V.digits[2])
