"""Pixels to codes and back, on the fastest path that proves itself."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vq_decoder import checkpoint
from vq_decoder.config import VQConfig
from vq_decoder.model import VQModel, from_pixels, to_pixels


class Codec:
    def __init__(self, model: VQModel, **options: Any) -> None:
        self.config = model.config
        self._model = model.eval().requires_grad_(False)

    @classmethod
    def load(cls, folder: str | Path, device: Any = "cpu", **options: Any) -> "Codec":
        return cls(checkpoint.load(folder, device), **options)

    @classmethod
    def random(cls, config: VQConfig, device: Any = "cpu", **options: Any) -> "Codec":
        with torch.device(device):
            return cls(VQModel(config), **options)

    @property
    def device(self) -> torch.device:
        return self._model.quant_conv.weight.device

    @cached_property
    def fingerprint(self) -> str:
        table = self._model.quantize.embedding.weight
        return hashlib.sha256(table.cpu().numpy().tobytes()).hexdigest()[:16]

    def to(self, device: str | torch.device) -> "Codec":
        self._model.to(device)
        return self

    def encode(self, pixels: Tensor) -> Tensor:
        return self._model.encode(from_pixels(pixels.to(self.device))).cpu()

    def decode(self, codes: Tensor) -> Tensor:
        return to_pixels(self._model.decode(codes.to(self.device))).cpu()

    def warm_up(self, rows: int, columns: int) -> None:
        """The plain path needs none."""

    def self_check(self) -> list[tuple[str, bool, str]]:
        return []
