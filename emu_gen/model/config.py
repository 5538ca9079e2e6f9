"""The shape of the language model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

HEAD_ROWS = 128  # each head is padded to a multiple of this, which every matmul kernel accepts


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    codebook_size: int  # the codes are the last ids
    width: int
    feed_forward: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    rope_theta: float = 1e6
    eps: float = 1e-6
    max_positions: int = 32_768
    # A diagonal model has more layers, which branch off before layer `vertical_start`.
    vertical_layers: int = 0
    vertical_start: int = 0
    gate_width: int = 0

    @classmethod
    def from_dict(cls, config: Mapping[str, Any], codebook_size: int) -> "ModelConfig":
        """From a `config.json`. Raises KeyError for a missing key."""
        rope = config.get("rope_parameters") or config  # transformers 5 saves it in there
        return cls(
            vocab_size=config["vocab_size"],
            codebook_size=codebook_size,
            width=config["hidden_size"],
            feed_forward=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=config["num_attention_heads"],
            kv_heads=config["num_key_value_heads"],
            head_size=config["head_dim"],
            rope_theta=float(rope["rope_theta"]),
            eps=config["rms_norm_eps"],
            max_positions=config["max_position_embeddings"],
        )

    def as_qwen3(self) -> dict[str, Any]:
        """The arguments of transformers' `Qwen3Config`. Vertical layers follow the others."""
        return {
            "vocab_size": self.vocab_size,
            "hidden_size": self.width,
            "intermediate_size": self.feed_forward,
            "num_hidden_layers": self.all_layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "rope_parameters": {"rope_type": "default", "rope_theta": self.rope_theta},
            "rms_norm_eps": self.eps,
            "max_position_embeddings": self.max_positions,
            "tie_word_embeddings": False,
        }

    @property
    def first_code(self) -> int:
        return self.vocab_size - self.codebook_size

    @property
    def all_layers(self) -> int:
        return self.layers + self.vertical_layers

    def layer_shapes(self) -> dict[str, tuple[int, int]]:
        """[outputs, inputs] of a layer's matrices, with q, k, v and gate, up fused in order."""
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_size, self.width),
            "out": (self.width, self.heads * self.head_size),
            "gate_up": (2 * self.feed_forward, self.width),
            "down": (self.width, self.feed_forward),
        }

    def head_shapes(self) -> dict[str, tuple[int, int]]:
        """The head in two parts, so that a pass reads only the one it samples from.

        A diagonal model writes no text. Its horizontal and vertical heads lie side by side.
        """
        shapes = {
            "text_head": (self.first_code, self.width),
            "code_head": (self.codebook_size, self.width),
        }
        if self.vertical_layers:
            shapes = {"code_head": (self.codebook_size, 2 * self.width)}
        return {name: (n + -n % HEAD_ROWS, inputs) for name, (n, inputs) in shapes.items()}

    def gate_shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "hidden": (self.gate_width, 2 * self.width),
            "weight": (1, self.gate_width),
            "bias": (1,),
            "corner_weight": (1, self.width),
            "corner_bias": (1,),
        }


EMU35 = ModelConfig(282_926, 131_072, 5120, 25_600, 64, 64, 8, 128)
