"""Trains the demo's language model, which is transformers' Qwen3."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import pad_sequence
from transformers import Qwen3Config, Qwen3ForCausalLM

from emu_gen.demo.scenes import CELL, COLOURS, KINDS
from emu_gen.demo.train.codes import Codes
from emu_gen.demo.train.examples import OBLONGS, SQUARE, DemoExample, Examples
from emu_gen.demo.train.muon import Muon
from emu_gen.stream.vocabulary import Vocabulary

WIDTH = 128
LONGEST_SIDE = 16  # in codes
HINTS, HINT_VALUES = 4, len(COLOURS) + 1
IGNORED = -100
# The share of the unconditional branch's targets that is spread over all ids. Guidance divides by
# that branch's chances, so without a floor under them it lifts codes that both branches rule out.
SMOOTHING = 0.5
SHAPE = {
    "hidden_size": WIDTH,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "rope_theta": 100_000.0,
    "attention_bias": False,
    "tie_word_embeddings": False,
}


class SharedRows(nn.Module):
    """While training, a code's row is the sum of rows for its colour, its kind and its patch.

    What is learnt of a red circle then holds for a blue one. The saved table is an ordinary one.
    """

    def __init__(self, codes: Codes, scale: float) -> None:
        super().__init__()
        self.colour_of, self.patch_of = torch.tensor(codes.colour_of), torch.tensor(codes.patch_of)
        self.kind_of = torch.tensor(codes.kinds)
        self.pixels = F.avg_pool2d(torch.tensor(codes.patches).view(-1, CELL, CELL), 4).flatten(1)
        self.colours = nn.Parameter(scale * torch.randn(len(COLOURS), WIDTH))
        self.kinds = nn.Parameter(scale * torch.randn(len(KINDS), WIDTH))
        self.patches = nn.Parameter(scale * torch.randn(len(codes.patches), WIDTH))
        self.looks = nn.Parameter(scale / 4 * torch.randn(self.pixels.shape[1], WIDTH))

    def forward(self, table: Tensor) -> Tensor:
        patches = self.patches + self.kinds[self.kind_of] + (self.pixels - 0.5) @ self.looks
        rows = F.embedding(self.colour_of, self.colours) + F.embedding(self.patch_of, patches)
        return torch.cat([table[: -len(rows)], rows])


class Learner(nn.Module):
    def __init__(self, codes: Codes, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.qwen = Qwen3ForCausalLM(Qwen3Config(vocab_size=vocabulary.size, **SHAPE))
        nn.init.normal_(self.qwen.model.embed_tokens.weight, std=0.25)
        for table, scale in ((self.qwen.model.embed_tokens, 0.15), (self.qwen.lm_head, 0.02)):
            parametrize.register_parametrization(table, "weight", SharedRows(codes, scale))
        for name, parameter in self.qwen.named_parameters():
            if name.endswith(("q_norm.weight", "k_norm.weight")):
                nn.init.constant_(parameter, 1.4)  # attention can be sharp from the start
        # Two probes that are never saved. One asks layer 2 for each code's row and column, which
        # drawing and copying from a reference depend on. The other asks layer 3 for the hints.
        self.place_probe = nn.Linear(WIDTH, 2 * LONGEST_SIDE)
        self.hint_probe = nn.Linear(WIDTH, HINTS * HINT_VALUES)

    def forward(self, batch: list[DemoExample]) -> tuple[Tensor, Tensor]:
        """The mean loss on the answers' tokens, and the probes'."""
        ids = _pad([[*one.prompt, *one.shown] for one in batch], self.vocabulary.padding)
        labels = _pad([[IGNORED] * len(one.prompt) + [*one.answer] for one in batch], IGNORED)
        ids, labels = ids[:, :-1], labels[:, 1:]
        states = self.qwen.model(ids, use_cache=False, output_hidden_states=True)
        scored = labels != IGNORED
        logs = self.qwen.lm_head(states.last_hidden_state[scored]).log_softmax(-1)
        spread = torch.tensor([[0.0 if one.conditional else SMOOTHING] for one in batch])
        losses = F.nll_loss(logs, labels[scored], reduction="none")
        loss = losses.lerp(-logs.mean(-1), spread.expand_as(labels)[scored]).mean()

        inside, places = places_of(ids, self.vocabulary)
        probes = probe_loss(self.place_probe, states.hidden_states[2][inside], places[inside])
        if hints := [hint for one in batch for hint in one.hints]:
            ends = [len(one.prompt) + len(one.answer) - 1 for one in batch]
            spans = zip(states.hidden_states[3], ends, batch, strict=True)
            hinted = torch.cat([row[end - len(one.hints) : end] for row, end, one in spans])
            probes = probes + 5 * probe_loss(self.hint_probe, hinted, torch.tensor(hints))
        return loss, probes

    def tensors(self) -> dict[str, Tensor]:
        """The weights under their released names."""
        tensors = {k: v for k, v in self.qwen.state_dict().items() if "parametrizations" not in k}
        tensors["model.embed_tokens.weight"] = self.qwen.model.embed_tokens.weight.detach()
        tensors["lm_head.weight"] = self.qwen.lm_head.weight.detach()
        return tensors


def train(learner: Learner, examples: Examples, steps: int) -> Iterator[dict[str, float]]:
    """Yields each step's losses."""
    matrices = [p for p in learner.qwen.model.layers.parameters() if p.ndim == 2]
    optimiser = Muon(matrices, learner.parameters(), rate=0.015)
    random = examples.random
    for step in range(steps):
        # One size and one task a batch, so that little of it is padding.
        sizes = [random.choice(OBLONGS) if random.random() < 0.2 else SQUARE for _ in range(2)]
        batches: list[tuple[Callable[..., DemoExample], tuple[int, int], int, float]] = [
            (examples.drawing, sizes[0], 7, 1.0),
            (examples.edit, sizes[1], 4, 1.0),
        ]
        if step % 3 == 0:
            batches.append((examples.story, SQUARE, 2, 0.5))
        elif step % 3 == 1:
            batches.append((examples.question, sizes[1], 4, 0.15))
        else:
            width, height = (CELL * random.randint(6, LONGEST_SIDE) for _ in range(2))
            batches.append((examples.drawing, (width, random.choice((width, height))), 1, 0.2))
        losses = {}
        for make, size, count, weight in batches:
            loss, probes = learner([make(size) for _ in range(count)])
            (weight * loss + 0.1 * min(1, 2 * weight) * probes).backward()
            if size == SQUARE:
                losses[make.__name__] = loss.item()
        optimiser.step(step, steps)
        yield losses


def probe_loss(probe: nn.Linear, states: Tensor, wanted: Tensor) -> Tensor:
    """The loss of reading classes [tokens, questions] from states [tokens, WIDTH]."""
    logits = probe(F.rms_norm(states, (WIDTH,)))
    return F.cross_entropy(logits.view(wanted.numel(), -1), wanted.flatten())


def _pad(rows: list[list[int]], value: int) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)


def places_of(ids: Tensor, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
    """Which of ids [batch, length] are codes, and the row and column [batch, length, 2] of each."""
    is_header_end, is_row_end = ids == vocabulary.header_end, ids == vocabulary.row_end
    position, rows = torch.arange(ids.shape[1]), is_row_end.cumsum(1)
    row = rows - (rows * is_header_end).cummax(1).values
    column = position - 1 - (position * (is_header_end | is_row_end)).cummax(1).values
    return ids >= vocabulary.first_code, torch.stack([row, column], -1)
