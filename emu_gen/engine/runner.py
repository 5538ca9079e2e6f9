"""Runs one pass on the device: forward, guidance, heads and sampling, then a single host sync."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from emu_gen.checkpoint.adapter_set import AdapterSet
from emu_gen.engine import fast_paths, tuning
from emu_gen.engine.cost import pass_cost
from emu_gen.engine.forward import Forward
from emu_gen.engine.packing import integers, upload
from emu_gen.engine.processing import Processing
from emu_gen.engine.read_out import read_out
from emu_gen.engine.sampling import Sampling, log_probabilities, sample
from emu_gen.engine.work import Draw, Feed, Samples, Work
from emu_gen.model.placement import Placement
from emu_gen.model.transformer import Transformer
from emu_gen.stream.grammar import Allowed


class _SampledRow(NamedTuple):
    work: int  # its index in the pass
    conditional_end: int  # the row after that branch's feed
    unconditional_end: int
    key: int  # of the noise, or the target where the draw has targets
    reads: tuple[int, ...]


class _SamplingKind(NamedTuple):
    """Rows of one kind are sampled together."""

    allowed: Allowed
    sampling: Sampling
    guidance: float | Processing
    logprobs: bool
    has_targets: bool


class Runner:
    def __init__(
        self, model: Transformer, placement: Placement, paths: Collection[str] | None = None
    ) -> None:
        """`paths` names the fast paths to try, by default all that suit the placement."""
        self.config, self.placement = model.config, placement
        self.cost = pass_cost(model.config, placement)
        self._masks: dict[Allowed, Tensor] = {}
        tunes = placement.max_autotune and placement.kind.triton
        with self._working():
            if tunes:
                tuning.tune_products(model, placement)
            self.forward = Forward(model, placement)
            paths = fast_paths.wanted(placement) if paths is None else paths
            self.checks = fast_paths.switch_on(self.forward, paths)
        self._sampling_kernels = fast_paths.sampling_kernels(self.checks)
        # Diagonals have no window to choose, and one rank alone cannot time the exchanges.
        if tunes and not model.vertical and placement.ranks == 1:
            self.cost = tuning.measured_cost(self)

    @contextmanager
    def _working(self) -> Iterator[None]:
        # Triton and the graphs launch on the thread's current card, whatever the tensors say.
        device, kind = self.placement.device, self.placement.kind
        with torch.inference_mode(), torch.cuda.device(device) if kind.cuda_api else nullcontext():
            yield

    @property
    def slots(self) -> int:
        """The size of the KV cache."""
        return self.forward.cache.slots

    def resize(self, slots: int) -> None:
        with self._working():
            self.forward.resize_cache(slots)

    def reserve(self, slots: int) -> None:
        if slots > self.slots:
            self.resize(slots)

    def use_adapters(self, adapters: AdapterSet) -> None:
        """For the passes that follow. After a failure it must succeed once before the next pass."""
        if adapters != self.forward.switcher.in_force:
            with self._working():
                self.forward.use_adapters(adapters)

    def close(self) -> None:
        """Lets go of the weights, the cache and the graphs."""
        del self.forward
        self._masks.clear()

    def copy(self, source: int, target: int, length: int) -> None:
        with self._working():
            self.forward.cache.copy(source, target, length)

    def warm_up(self, passes: Iterable[tuple[Feed, tuple[int, ...]]]) -> None:
        """Captures the graphs for a method's `warm_up_passes`. Only while the cache is empty."""
        assert self.forward.graphs is not None
        codes = Allowed(range(self.config.first_code, self.config.vocab_size))
        for feed, reads in passes:
            self.reserve(2 * len(feed.tokens) + 1)
            feeds = [feed._replace(start=start) for start in (1, 1 + len(feed.tokens))]
            with self.forward.graphs.capturing_at_once():
                self.run([Work(feeds, Draw([reads], [0], codes, Sampling(64), 2.0))])

    def run(self, works: Sequence[Work]) -> list[Samples]:
        samples = [Samples([], []) for _ in works]
        kinds = _sort_rows(works)
        with self._working():
            hidden = self.forward([feed for work in works for feed in work.feeds])
            if not kinds:
                hidden[0, 0].item()  # so that the time of a prefill counts as its own
                return samples
            ids, logprobs = self._sample(hidden, kinds)
            drawn = torch.cat(list(ids.values())).tolist()
            for kind, values in logprobs.items():
                for row, value in zip(kinds[kind], values.tolist(), strict=True):
                    samples[row.work].logprobs.append(value)
        for row, token in zip((row for rows in kinds.values() for row in rows), drawn, strict=True):
            samples[row.work].ids.append(token)
        return samples

    def _sample(
        self, hidden: Tensor, kinds: dict[_SamplingKind, list[_SampledRow]]
    ) -> tuple[dict[_SamplingKind, Tensor], dict[_SamplingKind, Tensor]]:
        """Each kind's ids [rows], and their log-probabilities [rows] where it wants them."""
        sizes = [len(rows) for rows in kinds.values()]
        numbers = [
            (row.conditional_end, row.unconditional_end, row.key, *row.reads)
            for rows in kinds.values()
            for row in rows
        ]
        tables = upload(integers(numbers), hidden.device).split(sizes)  # one copy for all kinds
        guided, unguided, keys = {}, {}, {}
        for kind, table in zip(kinds, tables, strict=True):
            *ends, keys[kind] = table[:, :3].unbind(1)
            conditional, unconditional = (
                read_out(self.forward.model, hidden, end, reads=table[:, 3:]) for end in ends
            )
            if isinstance(kind.guidance, Processing):
                # The head rounds the difference by itself. Were each branch rounded alone, the
                # processor's guidance would multiply their errors.
                guided[kind] = torch.cat([conditional, conditional - unconditional])
            else:  # The head is linear, so guiding its inputs is guiding the scores.
                guided[kind] = unconditional + kind.guidance * (conditional - unconditional)
            if kind.logprobs and kind.guidance != 1:
                unguided[kind] = conditional
        scores = self._scores(guided)
        for kind in kinds:
            if isinstance(kind.guidance, Processing):
                conditional, difference = scores[kind].chunk(2)
                scores[kind] = kind.guidance.scores(conditional, conditional - difference)
        ids = {
            kind: keys[kind]
            if kind.has_targets
            else sample(scores[kind], keys[kind], kind.sampling, self._sampling_kernels)
            for kind in kinds
        }
        # A product of its own, since more rows in the first could change how that one rounds.
        scores |= self._scores(unguided)
        return ids, {k: log_probabilities(scores[k], ids[k]) for k in kinds if k.logprobs}

    def _scores(self, guided: dict[_SamplingKind, Tensor]) -> dict[_SamplingKind, Tensor]:
        """Scores for every kind of draw. Each head is multiplied at most once."""
        scores, model = {}, self.forward.model
        for codes, head in ((True, model.code_logits), (False, model.text_logits)):
            kinds = [k for k in guided if (k.allowed.span.start == self.config.first_code) == codes]
            if kinds:
                logits = head(torch.cat([guided[kind] for kind in kinds])).contiguous()
                for kind, part in zip(
                    kinds, logits.split([len(guided[k]) for k in kinds]), strict=True
                ):
                    scores[kind] = part if codes else part + self._mask(kind.allowed)
        return scores

    def _mask(self, allowed: Allowed) -> Tensor:
        if allowed not in self._masks:
            mask = torch.full((self.config.first_code,), -torch.inf)
            mask[allowed.span.start : allowed.span.stop] = 0
            mask[list(allowed.ids)] = 0
            self._masks[allowed] = upload(mask, self.placement.device)
        return self._masks[allowed]


def _sort_rows(works: Sequence[Work]) -> dict[_SamplingKind, list[_SampledRow]]:
    kinds: dict[_SamplingKind, list[_SampledRow]] = defaultdict(list)
    row = 0
    for index, (feeds, draw) in enumerate(works):
        ends = []
        for feed in feeds:
            row += len(feed.tokens)
            ends.append(row)
        if draw is not None:
            if draw.guidance == 1:  # The conditional branch stands in for the other too.
                del ends[1:]
            kind = draw.allowed, draw.sampling, draw.guidance, draw.logprobs, bool(draw.targets)
            kinds[_SamplingKind(*kind)] += (
                _SampledRow(index, ends[0], ends[-1], key, reads)
                for reads, key in zip(draw.reads, draw.targets or draw.keys, strict=True)
            )
    return kinds
