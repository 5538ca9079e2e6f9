"""Qwen3's network over packed tokens: the rows of all sequences in a pass, one after another."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from emu_gen.model.cache import Cache, LayerCache
from emu_gen.model.config import ModelConfig
from emu_gen.model.gates import Gates
from emu_gen.model.linear import Dense, Linear

# queries [tokens, heads, head_size] and a layer's cache -> [tokens, heads * head_size]
Attend = Callable[[Tensor, LayerCache], Tensor]


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, device="meta")


class RMSNorm(nn.Module):
    weight: Tensor
    folded: Tensor | None = None  # the factors that `fold_key_gains` put into the weight

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.register_buffer("weight", _empty(size))

    def forward(self, x: Tensor) -> Tensor:
        """In the precision of `x`."""
        return nn.functional.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), self.eps)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x [tokens, heads, head_size]; cos, sin [tokens, 1, head_size], sin's first half negated."""
    swapped = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return (x * cos + swapped * sin).to(x.dtype)


class Layer(nn.Module):
    """Attention runs between the two halves, so that they depend on no sequence's length.

    The residual stream travels as `x` and the `update` still to be added. That puts each sum
    beside the norm that follows it, where the compiler fuses the two. `x` is float32 in every
    precision, because guidance multiplies whatever the two branches round differently.

    `partners` [tokens] is for the products: see `Linear`.
    """

    qkv: Linear
    out: Linear
    gate_up: Linear
    down: Linear

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_size = config.head_size
        self.heads = [config.heads, config.kv_heads, config.kv_heads]
        self.attention_norm = RMSNorm(config.width, config.eps)
        self.q_norm = RMSNorm(config.head_size, config.eps)
        self.k_norm = RMSNorm(config.head_size, config.eps)
        self.feed_forward_norm = RMSNorm(config.width, config.eps)
        for name, shape in config.layer_shapes().items():
            self.add_module(name, Dense(_empty(*shape)))

    def before_attention(
        self,
        x: Tensor,
        update: Tensor,
        cos: Tensor,
        sin: Tensor,
        slots: Tensor,
        partners: Tensor,
        cache: LayerCache,
    ) -> tuple[Tensor, Tensor]:
        """Caches the keys and values. Returns x and the queries [tokens, heads, head_size]."""
        x = x + update
        qkv = self.qkv(self.attention_norm(x).to(update.dtype), partners).contiguous()
        q, k, v = qkv.unflatten(1, (-1, self.head_size)).split(self.heads, dim=1)
        cache.write(slots, rotate(self.k_norm(k), cos, sin), v)
        return x, rotate(self.q_norm(q), cos, sin)

    def after_attention(
        self, x: Tensor, attended: Tensor, partners: Tensor
    ) -> tuple[Tensor, Tensor]:
        x = x + self.out(attended, partners)
        normed = self.feed_forward_norm(x).to(attended.dtype)
        gate, up = self.gate_up(normed, partners).chunk(2, dim=1)
        return x, self.down(nn.functional.silu(gate) * up, partners).contiguous()

    def fold_key_gains(self) -> None:
        """Moves the size of each large gain from the keys to the queries, and changes no score.

        An int8 cache has one scale for a whole key, so one large channel would blur the others.
        The factors are powers of two, which are exact, and equal for channels that rotate together.
        """
        # On the CPU, since CUDA would compile a kernel for `exp2` at run time.
        sizes = self.k_norm.weight.cpu().float().abs().view(2, -1).amax(0)
        ratios = (sizes / sizes.median()).nan_to_num(1, posinf=1).clamp(min=1)
        factors = ratios.log2().round().exp2().repeat(2).to(self.k_norm.weight.device)
        self.k_norm.weight = (self.k_norm.weight / factors).to(self.k_norm.weight.dtype)
        self.q_norm.weight = (self.q_norm.weight * factors).to(self.q_norm.weight.dtype)
        self.k_norm.folded, self.q_norm.folded = 1 / factors, factors


class LayerFunctions(NamedTuple):
    """The code that runs a layer. It takes the layer as an argument, so one compile serves all."""

    before: Callable[..., tuple[Tensor, Tensor]] = Layer.before_attention
    after: Callable[..., tuple[Tensor, Tensor]] = Layer.after_attention


EAGER = LayerFunctions()


class VerticalBranch(nn.Module):
    """A diagonal model's extra layers, whose output predicts the code below."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.vertical_layers))
        self.norm = RMSNorm(config.width, config.eps)


class Transformer(nn.Module):
    """Built on the meta device. The loader assigns every tensor and swaps in each `Linear`."""

    embedding: Tensor  # [vocab_size, width], on the device or in host memory
    text_head: Linear
    code_head: Linear
    gates: Gates

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("embedding", _empty(config.vocab_size, config.width))
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm = RMSNorm(config.width, config.eps)
        self.vertical = VerticalBranch(config) if config.vertical_layers else None
        if config.vertical_layers:
            self.gates = Gates(config)
        for name, shape in config.head_shapes().items():
            self.add_module(name, Dense(_empty(*shape)))
        exponents = torch.arange(0, config.head_size, 2, device="cpu").float() / config.head_size
        self._frequencies = 1.0 / config.rope_theta**exponents

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        slots: Tensor,
        partners: Tensor,
        cache: Cache,
        attend: Attend,
        functions: LayerFunctions = EAGER,
        attend_vertical: Attend | None = None,
    ) -> Tensor:
        """Embedded tokens x [tokens, width] -> hidden states [tokens, width], in float32.

        A diagonal model gives [tokens, 3 * width]: the backbone's states, the vertical branch's,
        and that branch's input.
        """
        cos, sin = self.rotations(positions)

        def run(
            layers: Sequence[nn.Module], first: int, attend: Attend, x: Tensor, update: Tensor
        ) -> tuple[Tensor, Tensor]:
            for layer, layer_cache in zip(layers, cache.layers[first:], strict=False):
                x, queries = functions.before(
                    layer, x, update, cos, sin, slots, partners, layer_cache
                )
                x, update = functions.after(layer, x, attend(queries, layer_cache), partners)
            return x, update

        layers, start = list(self.layers), self.config.vertical_start
        fork = run(layers[:start], 0, attend, torch.zeros_like(x, dtype=torch.float32), x)
        top = torch.add(*run(layers[start:], start, attend, *fork))
        if self.vertical is None:
            return self.output(top)
        assert attend_vertical is not None
        vertical = run(list(self.vertical.layers), len(layers), attend_vertical, *fork)
        return self.output(top, torch.add(*vertical), torch.add(*fork))

    def matrix_path(self, name: str) -> str:
        """The path of the `Linear` that has the tensor `name`, such as `layers.3.qkv.weight`."""
        return name.removesuffix(".weight")

    def rotations(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """positions [tokens] -> the cos and sin that `rotate` takes."""
        self._frequencies = self._frequencies.to(positions.device)
        angles = positions[:, None, None].float() * self._frequencies
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    def output(self, top: Tensor, *vertical_and_fork: Tensor) -> Tensor:
        """What `forward` returns, from the residual streams that it names."""
        if self.vertical is None:
            return self.norm(top)
        vertical, fork = vertical_and_fork
        return torch.cat([self.norm(top), self.vertical.norm(vertical), fork], 1)

    def text_logits(self, hidden: Tensor) -> Tensor:
        """[rows, width] -> [rows, first_code]: the text ids and the special ones."""
        return self.text_head.logits(hidden)[:, : self.config.first_code]

    def code_logits(self, hidden: Tensor) -> Tensor:
        """[rows, the head's inputs] -> [rows, codebook_size]."""
        return self.code_head.logits(hidden)[:, : self.config.codebook_size]
