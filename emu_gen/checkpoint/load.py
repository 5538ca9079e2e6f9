"""From a checked checkpoint to networks that are ready to run."""

import torch
from torch import Tensor
from tqdm import tqdm

from emu_gen.checkpoint import layout, vq
from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.checkpoint.weights import read_ahead, read_recipe, read_tensor
from emu_gen.model import linear
from emu_gen.model.placement import Placement
from emu_gen.model.transformer import Transformer
from vq_decoder.codec import Codec


def load_model(checkpoint: Checkpoint, placement: Placement) -> Transformer:
    """Each tensor reaches its device and precision before the one after the next is read."""
    folder, plan = checkpoint.fetch(), layout.recipes(checkpoint.config)
    scheme, entries = checkpoint.scheme, checkpoint.entries

    def read(name: str) -> dict[str, Tensor]:
        """The stored parts of one of our tensors."""
        if not checkpoint.is_converted:
            return {"weight": read_recipe(checkpoint, folder, plan[name])}
        if (owner := layout.linear_name(name, plan[name].shape)) is None:
            return {"weight": read_tensor(folder, entries[name])}
        parts = [part for part in entries if part.startswith(f"{owner}.")]
        return {p.removeprefix(f"{owner}."): read_tensor(folder, entries[p]) for p in parts}

    model = Transformer(checkpoint.config)
    total = sum(entry.nbytes for entry in entries.values())
    with tqdm(
        desc="Loading", total=total, unit="B", unit_scale=True, leave=False, delay=1, disable=None
    ) as progress:
        for name, parts in read_ahead(plan, read):
            size = sum(part.nbytes for part in parts.values())
            assign(model, name, parts, scheme, placement)
            parts.clear()
            progress.update(min(size, total - progress.n))  # the heads' padding is not stored
    if hollow := [name for name, tensor in model.named_buffers() if tensor.is_meta]:
        raise AssertionError(f"the layout has no place for {hollow}")
    torch.cuda.empty_cache()
    return model.eval()


def assign(
    model: Transformer,
    name: str,
    parts: dict[str, Tensor],
    scheme: str | None,
    placement: Placement,
) -> None:
    """Puts our tensor `name` in its place, on the device. A matrix gets its `Linear`."""
    torch.cuda.empty_cache()  # or the tensor could be cut from a larger block, and pin it
    owner = layout.linear_name(name, tuple(model.get_buffer(name).shape))
    if owner is None:
        device = "cpu" if name == "embedding" and placement.offload else placement.device
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, parts["weight"].to(device, placement.dtype))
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
            compile=placement.max_autotune or (placement.compile and placement.on_gpu),
            autotune=placement.max_autotune,
        )
