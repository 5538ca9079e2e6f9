"""Post-trains the demo's language model to decode along diagonals, as FlashAR does.

Training feeds whole grids under a mask, through transformers' layers. It shares no code with the
engine's cached decoding, so good pictures from the result show that the two agree.
"""

import copy
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import Qwen3Config, Qwen3ForCausalLM

from emu_gen.demo.train.codes import Codes
from emu_gen.demo.train.examples import OBLONGS, SQUARE
from emu_gen.demo.train.flash_examples import FlashExamples, GridBatch
from emu_gen.demo.train.language import (
    HINT_VALUES,
    HINTS,
    LONGEST_SIDE,
    SHAPE,
    SMOOTHING,
    WIDTH,
    SharedRows,
    places_of,
    probe_loss,
)
from emu_gen.demo.train.muon import Muon
from emu_gen.stream.vocabulary import Vocabulary

VERTICAL_START = 3  # one vertical layer branches off before the backbone's last
GATE_WIDTH = 64
# The weight of each head's own loss. FlashAR's is 0.05, for the vertical head alone. This model
# has to learn more from it, because only that head edits the first column.
ALONE = 0.3


class SharedUpdates(SharedRows):
    """Keeps each code's trained row, and adds an update that is shared as in `SharedRows`."""

    def forward(self, table: Tensor) -> Tensor:
        count = len(self.colour_of)
        return super().forward(table) + F.pad(
            table[-count:].detach(), (0, 0, len(table) - count, 0)
        )


class FlashLearner(nn.Module):
    """Its attributes have the names that FlashAR's checkpoints give their tensors."""

    def __init__(self, raster: dict[str, Tensor], codes: Codes, vocabulary: Vocabulary) -> None:
        """`raster` has the tensors of the model to start from."""
        super().__init__()
        self.vocabulary = vocabulary
        qwen = Qwen3ForCausalLM(Qwen3Config(vocab_size=vocabulary.size, **SHAPE))
        qwen.load_state_dict(raster)
        self.backbone = qwen.model
        self.vertical_block = copy.deepcopy(qwen.model.layers[VERTICAL_START:])
        self.vertical_norm = copy.deepcopy(qwen.model.norm)
        self.horizontal_head, self.vertical_head = qwen.lm_head, copy.deepcopy(qwen.lm_head)
        last, self.hv_gate_corner = nn.Linear(GATE_WIDTH, 1), nn.Linear(WIDTH, 1)
        self.hv_gate_mlp = nn.Sequential(nn.Linear(2 * WIDTH, GATE_WIDTH, False), nn.SiLU(), last)
        for parameter in (*last.parameters(), *self.hv_gate_corner.parameters()):
            nn.init.zeros_(parameter)
        for table in (self.backbone.embed_tokens, self.horizontal_head, self.vertical_head):
            parametrize.register_parametrization(table, "weight", SharedUpdates(codes, 0))
        # As in `Learner`. A code has the hints of its right and of its lower neighbour.
        self.place_probe = nn.Linear(WIDTH, 2 * LONGEST_SIDE)
        self.hint_probe = nn.Linear(WIDTH, 2 * HINTS * HINT_VALUES)

    def logits(self, batch: GridBatch) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor, ...]]:
        """The fused logits [batch, rows, columns, codebook], each head's own, and hidden states.

        The horizontal head's lack the first column, and the vertical head's the first row.
        """
        (count, rows, columns), length = batch.shown.shape, batch.prefixes.shape[1]
        positions = batch.first_positions[:, None] + torch.arange(rows * columns)
        diagonals = (torch.arange(rows)[:, None] + torch.arange(columns)).flatten()
        # A token sees those that are no later in this order, and no padding.
        order = torch.cat([torch.arange(length), length + diagonals])
        is_real = F.pad(torch.arange(length) < batch.lengths[:, None], (0, rows * columns), value=1)
        mask = (order <= order[:, None]) & is_real[:, None, None]
        output = self.backbone(
            torch.cat([batch.prefixes, batch.shown.flatten(1)], 1),
            attention_mask=mask,
            position_ids=torch.cat([torch.arange(length).expand(count, -1), positions], 1),
            use_cache=False,
            output_hidden_states=True,
        )
        branching = output.hidden_states[VERTICAL_START]
        v = branching[:, length:]
        rotation = self.backbone.rotary_emb(v, positions)
        for layer in self.vertical_block:
            v = layer(v, attention_mask=mask[:, :, length:, length:], position_embeddings=rotation)

        # For each place, the states of its left and its upper neighbour.
        h = output.last_hidden_state[:, length:].unflatten(1, (rows, columns))
        left, above = h.roll(1, 2), self.vertical_norm(v).unflatten(1, (rows, columns)).roll(1, 1)
        prefix_end = torch.arange(count), batch.lengths - 1
        left[:, 0, 0], above[:, 0, 0] = output.last_hidden_state[prefix_end], branching[prefix_end]
        gate = self.hv_gate_mlp(torch.cat([left, above], -1)).sigmoid().clone()
        gate[:, 0], gate[:, :, 0] = 1, 0
        gate[:, 0, 0] = self.hv_gate_corner(left[:, 0, 0]).sigmoid()
        first_code = self.vocabulary.first_code
        horizontal = F.linear(left, self.horizontal_head.weight[first_code:])
        vertical = F.linear(above, self.vertical_head.weight[first_code:])
        fused = vertical.lerp(horizontal, gate)
        return fused, horizontal[:, :, 1:], vertical[:, 1:], output.hidden_states

    def forward(self, batch: GridBatch) -> tuple[Tensor, Tensor]:
        """The mean loss of the fused logits, and that of all that only helps training."""
        fused, horizontal, vertical, states = self.logits(batch)
        codes = batch.answers - self.vocabulary.first_code
        logs = fused.log_softmax(-1)
        spread = torch.where(batch.conditional, 0, SMOOTHING)[:, None, None]
        loss = -logs.gather(-1, codes[..., None])[..., 0].lerp(logs.mean(-1), spread).mean()
        wanted = codes.masked_fill(~batch.conditional[:, None, None], -100)  # which is ignored
        alone = sum(
            F.cross_entropy(logits.flatten(0, 2), labels.flatten(), reduction="sum")
            for logits, labels in ((horizontal, wanted[:, :, 1:]), (vertical, wanted[:, 1:]))
        )
        return loss, ALONE * alone / codes.numel() + 0.1 * self._probes_loss(batch, states)

    def _probes_loss(self, batch: GridBatch, states: tuple[Tensor, ...]) -> Tensor:
        (count, rows, columns), length = batch.shown.shape, batch.prefixes.shape[1]
        inside, places = places_of(batch.prefixes, self.vocabulary)
        grid = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
        inside = F.pad(inside, (0, len(grid)), value=1)
        places = torch.cat([places, grid.expand(count, -1, -1)], 1)
        loss = 2 * probe_loss(self.place_probe, states[2][inside], places[inside])
        if not batch.hints:
            return loss
        hints = torch.stack(list(batch.hints.values()))
        wanted = torch.cat([hints[:, :-1, 1:], hints[:, 1:, :-1]], -1)
        hinted = states[VERTICAL_START][list(batch.hints), length:].unflatten(1, (rows, columns))
        return loss + 5 * probe_loss(self.hint_probe, hinted[:, :-1, :-1], wanted)

    def tensors(self) -> dict[str, Tensor]:
        tensors = {
            name: tensor
            for name, tensor in self.state_dict().items()
            if "parametrizations" not in name and "probe" not in name
        }
        return tensors | {
            "backbone.embed_tokens.weight": self.backbone.embed_tokens.weight.detach(),
            "horizontal_head.weight": self.horizontal_head.weight.detach(),
            "vertical_head.weight": self.vertical_head.weight.detach(),
        }


def train(learner: FlashLearner, examples: FlashExamples, steps: int) -> Iterator[dict[str, float]]:
    """Yields each step's losses."""
    layers = nn.ModuleList([learner.backbone.layers, learner.vertical_block])
    optimiser = Muon([p for p in layers.parameters() if p.ndim == 2], learner.parameters(), 0.012)
    random = examples.random
    for step in range(steps):
        losses = {}
        for make, count in ((examples.drawing, 6), (examples.edit, 6)):
            size = random.choice(OBLONGS) if random.random() < 0.2 else SQUARE
            loss, helping = learner(examples.batch([make(size) for _ in range(count)], size))
            (loss + helping).backward()
            if size == SQUARE:
                losses[make.__name__] = loss.item()
        optimiser.step(step, steps)
        yield losses
