"""From a checked checkpoint to networks that are ready to run."""

import math
from collections.abc import Callable
from typing import Literal

import torch

from emu_gen.checkpoint import layout, merging, vq
from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.checkpoint.reader import TensorReader
from emu_gen.io.progress import ProgressBar
from emu_gen.model import linear
from emu_gen.model.lowbit.formats import Parts
from emu_gen.model.parallel import shard_config
from emu_gen.model.placement import Placement
from emu_gen.model.transformer import Layer, Transformer
from vq_decoder.codec import Codec
from vq_decoder.memory import empty_cache

# Takes our tensor's name and its parts, and returns the parts to use and the scheme they are in.
Prepare = Callable[[str, Parts], tuple[Parts, str | None]]


def load_model(
    checkpoint: Checkpoint, placement: Placement, prepare: Prepare | None = None
) -> Transformer:
    """The whole model, or the share of `placement.rank`.

    Each tensor reaches its device and precision before the one after the next is read.
    """
    hook = merging.merge_hook(checkpoint.adapters)
    dtype = placement.dtype if hook and not placement.quantize else None
    reader = TensorReader(checkpoint, placement.rank, placement.ranks, hook, dtype)
    model = Transformer(shard_config(checkpoint.config, placement.ranks))
    sizes = {name: math.prod(recipe.shape) for name, recipe in reader.recipes.items()}
    with ProgressBar(
        desc="Loading",
        total=sum(sizes.values()),
        unit=" weights",
        unit_scale=True,
        leave=False,
        delay=1,
        disable=placement.rank > 0,
    ) as progress:
        for name, parts in reader:
            ready = prepare(name, parts) if prepare else (parts, checkpoint.scheme)
            assign(model, name, *ready, placement)
            del ready
            parts.clear()
            progress.update(sizes[name])
    if checkpoint.scheme is not None:
        merging.attach(checkpoint.adapters, model, reader, placement)
    for adapter in checkpoint.adapters:
        adapter.release()
    if hollow := [name for name, tensor in model.named_buffers() if tensor.is_meta]:
        raise AssertionError(f"the layout has no place for {hollow}")
    if placement.kv_cache == "int8":  # only now, since an adapter may have replaced a norm
        for layer in model.modules():
            if isinstance(layer, Layer):
                layer.fold_key_gains()
    empty_cache(placement.device)
    return model.eval()


def assign(
    model: Transformer,
    name: str,
    parts: Parts,
    scheme: str | None,
    placement: Placement,
) -> None:
    """Puts our tensor `name` in its place, on the device. A matrix gets its `Linear`."""
    empty_cache(placement.device)  # or the tensor could be cut from a larger block, and pin it
    owner = layout.linear_name(name, tuple(model.get_buffer(name).shape))
    if owner is None:
        device = "cpu" if name == "embedding" and placement.offload else placement.device
        dtype = placement.embedding_dtype if name == "embedding" else placement.dtype
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, parts["weight"].to(device, dtype))
        return
    head = layout.is_head(owner)
    if scheme is None:
        made = linear.make_linear(parts["weight"], placement, head=head)
    else:
        made = linear.linear_from_stored(parts, scheme, placement, head=head)
    model.set_submodule(owner, made)


def load_codec(checkpoint: Checkpoint, placement: Placement) -> Codec:
    """With offload it is left on the CPU, for the caller to move while it works."""
    with vq.as_our_errors():
        return Codec.load(
            checkpoint.fetch_vq(),
            device="cpu" if placement.offload else placement.device,
            compile=placement.max_autotune or (placement.compile and placement.kind.triton),
            autotune=placement.max_autotune,
            half=decoding_precision(placement),
        )


def decoding_precision(placement: Placement) -> Literal["bfloat16"] | None:
    """The codec's `half`. On a CPU, only a run that is already inexact trades bits for speed."""
    is_worth_it = placement.quantize and placement.device.type == "cpu" and cpu_has_bfloat16()
    return "bfloat16" if is_worth_it else None


def cpu_has_bfloat16() -> bool:
    """Without these instructions it is emulated, and slower than float32."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
