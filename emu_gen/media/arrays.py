"""Pictures held in numpy arrays and torch tensors, as diffusers and ComfyUI pass them."""

from typing import Any

import numpy as np
from PIL import Image

from emu_gen.media.colours import to_srgb

_CHANNELS = (1, 3, 4)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or hasattr(value, "detach")


def to_pictures(given: Any, channels_first: bool) -> list[Image.Image]:
    """The pictures in an array of shape [H, W], [H, W, C] or [N, H, W, C].

    With `channels_first`, C comes before H. uint8 is from 0 to 255. Floats are from 0 to 1, or
    from -1 to 1 if any is clearly negative. Raises ValueError, with the cause, for anything else.
    """
    if not isinstance(given, np.ndarray):
        given = given.detach().cpu()
        given = (given.float() if given.is_floating_point() else given).numpy()
    array = given
    if array.ndim == 2:
        array = array[None, :, :, None]
    else:
        array = array[None] if array.ndim == 3 else array
        array = np.moveaxis(array, 1, -1) if channels_first and array.ndim == 4 else array
    if array.ndim != 4 or array.shape[3] not in _CHANNELS or not array.size:
        layout = "C, H, W" if channels_first else "H, W, C"
        raise ValueError(
            f"must have the shape [{layout}] or [N, {layout}], with 1, 3 or 4 channels, "
            f"not {list(given.shape)}"
        )
    levels = _to_uint8(array)
    return [Image.fromarray(one[:, :, 0] if one.shape[2] == 1 else one) for one in levels]


def _to_uint8(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    low, high = float(array.min()), float(array.max())
    if not -1.5 <= low <= high <= 1.5:  # resizing overshoots a little
        raise ValueError(
            f"must hold uint8, or floats from 0 to 1, not {array.dtype} from {low:g} to {high:g}"
        )
    shares = (array + 1) / 2 if low < -0.25 else array
    return np.rint(shares.astype(np.float32).clip(0, 1) * 255).astype(np.uint8)


def to_floats(picture: Image.Image) -> np.ndarray:
    """float32 [H, W, 3], from 0 to 1, in sRGB and on white."""
    return np.asarray(to_srgb(picture), dtype=np.float32) / 255
