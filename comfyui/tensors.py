"""ComfyUI's IMAGE is float32 [B, H, W, C] and its MASK is [B, H, W]. Both are from 0 to 1."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from emu_gen import InputError
from emu_gen.media import arrays


def to_pictures(image: torch.Tensor) -> list[Image.Image]:
    return arrays.to_pictures(image.clamp(0, 1), channels_first=False)


def to_masks(mask: torch.Tensor) -> list[Image.Image]:
    """White where the MASK is above one half, which is where the picture may change."""
    masks = (mask > 0.5).reshape(-1, *mask.shape[-2:]).cpu().numpy()
    if not all(one.any() for one in masks):  # Load Image gives this if nothing was painted.
        raise InputError("the mask is empty. Paint the part that may change, or disconnect it.")
    return [Image.fromarray(one) for one in masks]


def to_image(pictures: Sequence[Image.Image]) -> torch.Tensor:
    if len({picture.size for picture in pictures}) > 1:
        raise InputError("the pictures differ in size, so they make no batch. Give a size.")
    return torch.from_numpy(np.stack([arrays.to_floats(picture) for picture in pictures]))
