"""Takes the pictures through the model a layer at a time, so that only one is on the device.

Between layers their hidden states wait in host memory.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from emu_gen.calibration.pictures import Sampled
from emu_gen.checkpoint import merging
from emu_gen.checkpoint.load import assign
from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.checkpoint.reader import TensorReader
from emu_gen.engine.read_out import read_out
from emu_gen.errors import EmuError
from emu_gen.model import attention
from emu_gen.model.cache import Cache
from emu_gen.model.config import ModelConfig
from emu_gen.model.linear import Dense
from emu_gen.model.lowbit import gptq
from emu_gen.model.lowbit.formats import Parts, dequantize, quantize, row_chunks
from emu_gen.model.placement import Placement
from emu_gen.model.transformer import Layer, Transformer

_ROWS = 2048  # that go through the feed-forward block at once
_CODES = 256  # that are scored at once


class Divergences(NamedTuple):
    """The guided KL divergence from the unquantised model, in nats a code, before top-k."""

    plain: float
    calibrated: float


class _States(NamedTuple):
    """The residual stream [rows, width] of each picture, in float32."""

    calibrating: list[Tensor]  # unquantised, like the next
    exact: list[Tensor]  # this and the rest are the held-out pictures'
    plain: list[Tensor]
    calibrated: list[Tensor]

    def copy(self) -> "_States":
        return _States(*map(list, self))


def host_bytes(config: ModelConfig, placement: Placement, rows: int, held_out_rows: int) -> int:
    """The pictures' states, and on a CPU also a layer's copies and its widest second moment's."""
    states = (rows + 3 * held_out_rows) * config.width * (3 if config.vertical_layers else 1)
    layer = sum(map(math.prod, config.layer_shapes().values()))
    work = 0 if placement.kind.own_memory else 3 * (layer + config.feed_forward**2)
    return 4 * (states + layer + work)


class LayerByLayer:
    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: Placement,
        pictures: Sequence[Sampled],
        held_out: Sequence[Sampled],
    ) -> None:
        self._config, self._pictures, self._held_out = checkpoint.config, pictures, held_out
        self._placement = replace(placement, quantize=None, kv_cache=None)
        self._model = Transformer(checkpoint.config)
        self._reader = TensorReader(checkpoint, hook=merging.merge_hook(checkpoint.adapters))
        embedding = self._reader.read("embedding")["weight"]
        first, others = (
            [embedding[one.packed.tokens].float() for one in some] for some in (pictures, held_out)
        )
        self._backbone = _States(first, others, [*others], [*others])

    def matrices(self) -> Iterator[Parts]:
        """Those of the layers, in the order in which they are stored, each made when asked for."""
        config = self._config
        for index in range(config.vertical_start):
            yield from self._calibrate(f"layers.{index}", self._backbone)
        if config.vertical_layers:
            self._fork, self._vertical = self._backbone.copy(), self._backbone.copy()
        for index in range(config.vertical_start, config.layers):
            yield from self._calibrate(f"layers.{index}", self._backbone)
        for index in range(config.vertical_layers):
            yield from self._calibrate(f"vertical.layers.{index}", self._vertical)

    def _calibrate(self, name: str, states: _States) -> list[Parts]:
        """One layer's matrices. It also moves `states` past that layer."""
        device, config = self._placement.device, self._config
        weights = self._load(f"{name}.")
        layer, matrices = self._model.get_submodule(name), config.layer_shapes()
        assert isinstance(layer, Layer)
        run = partial(self._run, layer, name.startswith("vertical"))
        run(self._held_out, states.exact)
        moments = {}
        for matrix, (_, inputs) in matrices.items():
            moments[matrix] = moment = torch.zeros(inputs, inputs, device=device)
            layer.get_submodule(matrix).register_forward_pre_hook(partial(_add_inputs, moment))
        run(self._pictures, states.calibrating)
        plain, calibrated = {}, {}
        for matrix in matrices:
            layer.set_submodule(matrix, nn.Identity())  # frees the weight and its hook
            weight, moment = weights.pop(f"{name}.{matrix}.weight"), moments.pop(matrix)
            plain[matrix] = quantize(weight, "int4", device=device)
            if not moment.diagonal().isfinite().all():
                raise EmuError(f"the inputs of {name}.{matrix} overflow {self._placement.dtype}")
            calibrated[matrix] = gptq.calibrated(weight, plain[matrix], moment)
        del weight, moment
        for quantised, stream in ((plain, states.plain), (calibrated, states.calibrated)):
            for matrix, parts in quantised.items():
                chunks = row_chunks(matrices[matrix], device)
                values = [dequantize(parts, rows).to(self._placement.dtype) for rows in chunks]
                layer.set_submodule(matrix, Dense(torch.cat(values)))
            run(self._held_out, stream)
        self._model.set_submodule(name, Layer(config))
        return list(calibrated.values())

    def _load(self, *prefixes: str) -> dict[str, Tensor]:
        """Puts the tensors whose names start so on the device, and returns them as stored."""
        names = (name for name in self._reader.recipes if name.startswith(prefixes))
        weights = {name: self._reader.read(name)["weight"] for name in names}
        for name, weight in weights.items():
            assign(self._model, name, {"weight": weight}, None, self._placement)
        return weights

    def _run(
        self, layer: Layer, is_vertical: bool, pictures: Sequence[Sampled], states: list[Tensor]
    ) -> None:
        placement = self._placement
        one_layer = replace(self._config, layers=1, vertical_layers=0)
        for index, (packed, *_) in enumerate(pictures):
            x = states[index].to(placement.device)
            positions, slots, partners = (
                torch.tensor(one, device=x.device)
                for one in (packed.positions, packed.slots, packed.partners)
            )
            cache = Cache(one_layer, placement, max(packed.slots) + 1)
            cache.positions[slots] = positions.int()
            update = x.new_zeros((), dtype=placement.dtype)
            x, queries = layer.before_attention(
                x, update, *self._model.rotations(positions), slots, partners, cache.layers[0]
            )
            spans = packed.vertical_spans if is_vertical else packed.spans
            attended = attention.attend(spans, cache.positions, queries, cache.layers[0])
            chunks = zip(*(one.split(_ROWS) for one in (x, attended, partners)), strict=True)
            states[index] = torch.cat([torch.add(*layer.after_attention(*c)) for c in chunks]).cpu()

    def divergences(self) -> Divergences:
        """On the held-out pictures, once every matrix has been made.

        Both are the cost of the layers' weights alone: the head and the inputs are not rounded.
        """
        self._load("norm.", "vertical.norm.", "gates.", "code_head.")
        totals = torch.zeros(2, device=self._placement.device)
        for index in range(len(self._held_out)):
            guided = (self._guided(index, stream).split(_CODES) for stream in _States._fields[1:])
            for chunks in zip(*guided, strict=True):
                exact, *others = (self._model.code_logits(one).log_softmax(1) for one in chunks)
                totals += torch.stack([(exact.exp() * (exact - one)).sum() for one in others])
        return Divergences(*(totals / sum(len(one.reads) for one in self._held_out)).tolist())

    def _guided(self, index: int, stream: str) -> Tensor:
        """[codes, the head's inputs], for one held-out picture."""
        model, device, picture = self._model, self._placement.device, self._held_out[index]
        sources = [self._backbone, *((self._vertical, self._fork) if model.vertical else ())]
        hidden = model.output(*(getattr(one, stream)[index].to(device) for one in sources))
        conditional, unconditional = (
            read_out(model, hidden, picture.ends[branch].to(device), picture.reads.to(device))
            for branch in (0, -1)
        )
        return unconditional + picture.guidance * (conditional - unconditional)


def _add_inputs(moment: Tensor, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    for x in arguments[0].split(_ROWS):
        x = x.float()
        moment.addmm_(x.T, x)
