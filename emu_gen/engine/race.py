"""Timing, on the card at hand, the candidates for each low-bit product and the passes they make."""

import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from emu_gen.engine.graphs import USES_BEFORE_CAPTURE, Graphs
from emu_gen.engine.methods.window import WINDOWS
from emu_gen.engine.sampling import Sampling
from emu_gen.engine.work import Draw, Feed, Work
from emu_gen.model.linear import LowBit
from emu_gen.model.lowbit.products import TRITON, Multiply, triton_parts, triton_with
from emu_gen.model.lowbit.trial import try_product
from emu_gen.stream.grammar import Allowed
from vq_decoder.trial import Verdict, attempt

if TYPE_CHECKING:
    from emu_gen.engine.runner import Runner

log = logging.getLogger("emu_gen")

BUDGET = 120.0  # seconds, most of which go to compiling. No contest starts after it
MARGIN = 0.03  # by which a candidate must beat the default, so that noise does not choose
REPEATS = 7
HEAD_ROWS = 128  # A head multiplies only the rows that are sampled.
# Bytes of weights that one timing reads. A single matrix would stay in the card's L2 cache.
TIMED_BYTES = 2**30

Clock = Callable[[], float]
Winners = Mapping[str, Mapping[int, str]]  # a matrix -> rows -> the candidate to use


class Result(NamedTuple):
    """Of one contest: the candidates for one shape of matrix at one number of rows."""

    matrix: str
    rows: int
    seconds: dict[str, float]  # for a product, by candidate. The default is first
    refused: dict[str, str]  # the candidates that failed their trial, and how
    winner: str | None  # None where none beats the default


def race(
    model: nn.Module, budget: float = BUDGET, clock: Clock = time.perf_counter
) -> Iterator[Result]:
    """The contests that matter most come first. The model is not changed."""
    if not (matrices := _triton_matrices(model)):
        return
    from emu_gen.model.kernels.candidates import RACED_ROWS  # Triton may be missing

    deadline = clock() + budget
    # Usual windows have 16 to 64 rows, and prompts the most. Heads need kernels of their own.
    rows_by_worth = sorted(RACED_ROWS, key=lambda rows: (rows > 64, -rows))
    contests = sorted(product(rows_by_worth, matrices.values()), key=lambda one: one[1][0].is_head)
    for rows, alike in contests:
        if rows <= HEAD_ROWS or not alike[0].is_head:
            yield _contest(alike, rows, clock)
            if clock() > deadline:
                return


def use(model: nn.Module, winners: Winners) -> None:
    """Like any fast path, a winner must pass its trial at every loading, which compiles it."""
    for matrix, alike in _triton_matrices(model).items():
        sound = {}
        for rows, name in winners.get(matrix, {}).items():
            if (verdict := _trial(alike[0], rows, name)).passed:
                sound[rows] = name
            else:
                log.warning("Not using '%s' for the %s (%s).", name, matrix, verdict.detail)
        if sound:
            multiply = triton_with(sound)
            for linear in alike:
                linear.multiply = multiply


def time_passes(runner: "Runner", clock: Clock = time.perf_counter) -> list[float]:
    """Seconds for a guided pass at each of `WINDOWS`, with sampling and with an empty cache."""
    config, seconds = runner.config, []
    codes = Allowed(range(config.first_code, config.vocab_size))
    sampling = Sampling(config.codebook_size // 25)  # about the share that the models keep
    runner.reserve(1 + 2 * WINDOWS[-1])
    for window in reversed(WINDOWS):  # The others fit into the memory that the widest leaves free.
        feeds = [Feed([config.first_code] * window, start, 0) for start in (1, 1 + window)]
        draw = Draw([(n,) for n in range(-window, 0)], range(window), codes, sampling, 2.0)
        seconds.append(_seconds(partial(runner.run, [Work(feeds, draw)]), clock))
    return seconds[::-1]


def _triton_matrices(model: nn.Module) -> dict[str, list[LowBit]]:
    """By name, which says the format and the shape."""
    matrices = defaultdict(list)
    for module in model.modules():
        if isinstance(module, LowBit) and module.product is TRITON:
            matrices[module.verdict.name].append(module)
    return matrices


def _contest(alike: Sequence[LowBit], rows: int, clock: Clock) -> Result:
    from emu_gen.model.kernels.candidates import entrants

    first = alike[0]
    # Not zeros, with which a card draws less power and so runs faster.
    x = torch.empty(rows, first.inputs, dtype=first.dtype, device=first.weight.device)
    x.normal_(generator=torch.Generator(x.device).manual_seed(0))
    # Many rows are bound by arithmetic, and then fewer matrices will do.
    timed = alike[: max(1, TIMED_BYTES // max(1, rows // 32) // first.weight.nbytes)]
    seconds, refused, names = {}, {}, entrants(x, first.weight, first.result_dtype)
    for name in names:
        if (verdict := _trial(first, rows, name)).passed:
            seconds[name] = _time_products(timed, x, _candidate(name), clock)
        else:
            refused[name] = verdict.detail
    to_beat = (1 - MARGIN) * seconds.get(names[0], torch.inf)
    faster = [name for name in seconds if seconds[name] < to_beat]
    winner = min(faster, key=seconds.__getitem__, default=None)
    return Result(first.verdict.name, rows, seconds, refused, winner)


def _candidate(name: str) -> Multiply:
    from emu_gen.model.kernels import candidates

    return partial(candidates.run, name)


def _trial(linear: LowBit, rows: int, name: str) -> Verdict:
    """With the fewest and the most rows that the contest decides for."""
    resident = linear.weight, linear.scale
    tried = TRITON._replace(arrange=lambda _: resident, multiply=_candidate(name))
    arguments = triton_parts(*resident), linear.dtype, linear.result_dtype, (rows // 2 + 1, rows)
    return attempt(name, partial(try_product, tried, *arguments))


def _time_products(linears: Sequence[LowBit], x: Tensor, multiply: Multiply, clock: Clock) -> float:
    """In a graph, as a pass runs them. Python would take longer to launch one than it runs."""

    def step(x: Tensor, _: Tensor) -> Tensor:
        for linear in linears:
            result = multiply(x, linear.weight, linear.scale, linear.result_dtype)
        return result

    graphs = Graphs()
    return _seconds(lambda: graphs.run(step, x, x[0])[0, 0].item(), clock) / len(linears)


def _seconds(run: Callable[[], object], clock: Clock) -> float:
    """`run` waits for the card. It is timed once its graph has been captured."""
    times = []
    for _ in range(USES_BEFORE_CAPTURE + 1 + REPEATS):
        began = clock()
        run()
        times.append(clock() - began)
    return statistics.median(times[-REPEATS:])
