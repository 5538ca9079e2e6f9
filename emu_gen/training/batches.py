"""Which sequences each step trains on. It depends on the seed and the step's number alone, so a
run gives the same result when it is resumed, and on any number of processes."""

import functools
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from emu_gen.sizes import Grid
from emu_gen.stream.wavefront import feeding_passes

MICRO_BATCH_TOKENS = 4096  # with padding. A longer sequence goes through alone


class TokenSequence(NamedTuple):
    ids: np.ndarray  # [length]
    answer_start: int  # the loss covers the ids from here on
    grid: Grid | None = None  # in distilling, where the answer is a picture's first to last code

    @property
    def answer(self) -> np.ndarray:
        return self.ids[self.answer_start :]


class EncodedExample(NamedTuple):
    """Both branches of guidance, as they see an example."""

    conditional: TokenSequence
    unconditional: TokenSequence
    alternatives: tuple[TokenSequence, ...] = ()  # the conditional one, with each further prompt


def split(count: int, held_out: int, seed: int) -> tuple[list[int], list[int]]:
    """The indices of the examples to train on, and of those that are held out."""
    order = _shuffled(count, f"{seed}/split")
    return sorted(order[held_out:]), sorted(order[:held_out])


def batch_for_step(
    examples: Sequence[EncodedExample], step: int, size: int, unconditional: float, seed: int | str
) -> list[TokenSequence]:
    """Each epoch has every example once, in a new order."""
    batch = []
    for position in range(step * size, (step + 1) * size):
        epoch, index = divmod(position, len(examples))
        example = examples[_shuffled(len(examples), f"{seed}/epoch/{epoch}")[index]]
        is_dropped = Random(f"{seed}/prompt/{position}").random() < unconditional
        choices = example.conditional, *example.alternatives
        conditional = Random(f"{seed}/caption/{position}").choice(choices)
        batch.append(example.unconditional if is_dropped else conditional)
    return batch


@functools.lru_cache(2)
def _shuffled(count: int, seed: str) -> list[int]:
    return Random(seed).sample(range(count), count)


def micro_batches(
    batch: Sequence[TokenSequence], rank: int, processes: int
) -> list[list[TokenSequence]]:
    """This process's share. FSDP needs as many passes from each, so some may have no targets."""
    ordered = sorted(batch, key=lambda one: -len(one.ids))
    shares = [_grouped(ordered[index::processes]) for index in range(processes)]
    filler = TokenSequence(batch[0].ids[:2], 2)
    return shares[rank] + [[filler]] * (max(map(len, shares)) - len(shares[rank]))


def _grouped(longest_first: Sequence[TokenSequence]) -> list[list[TokenSequence]]:
    groups: list[list[TokenSequence]] = []
    for sequence in longest_first:
        if groups and (len(groups[-1]) + 1) * len(groups[-1][0].ids) <= MICRO_BATCH_TOKENS:
            groups[-1].append(sequence)
        else:
            groups.append([sequence])
    return groups


def collate(
    sequences: Sequence[TokenSequence], device: torch.device, first_code: int | None = None
) -> list[Tensor]:
    """The arguments of `Network.forward`. With `first_code`, the codes are also scored apart."""
    length = max(len(one.ids) for one in sequences) - 1  # the last id is only a target
    ids, rows = np.zeros((len(sequences), length), dtype=np.int64), []
    for index, one in enumerate(sequences):
        ids[index, : len(one.ids) - 1] = one.ids[:-1]
        rows.append(index * length + np.arange(one.answer_start - 1, len(one.ids) - 1))
    targets = np.concatenate([one.answer for one in sequences])
    code_rows = np.flatnonzero([] if first_code is None else targets >= first_code)
    arrays = ids, np.concatenate(rows), targets, code_rows
    return [torch.from_numpy(one).long().to(device) for one in arrays]


def wavefront_mask(
    sequences: Sequence[TokenSequence], lag: int, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """[sequences, 1, length, length] for the ids of `collate`: 0 where a token sees another while
    decoding with that lag, and -inf elsewhere."""
    length = max(len(one.ids) for one in sequences) - 1
    passes = torch.zeros(len(sequences), length, dtype=torch.int32)
    for row, one in zip(passes, sequences, strict=True):
        if one.grid is not None:
            fed = feeding_passes(one.grid, lag)[:-1]  # the last code is only a target
            row[one.answer_start - 1 : len(one.ids) - 1] = torch.tensor(fed)
    passes = passes.to(device)
    is_seen = (passes[:, None, :] <= passes[:, :, None]).tril_()
    # On a GPU, attention copies a mask in every layer unless its rows are aligned.
    shape = len(sequences), length, -(-length // 16) * 16
    mask = torch.full(shape, -torch.inf, dtype=dtype, device=device)[..., :length]
    return mask.masked_fill_(is_seen, 0)[:, None]
