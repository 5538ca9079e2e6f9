"""How much memory a request takes, from the configs alone."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch

from emu_gen.checkpoint import layout
from emu_gen.model.cache import STEP, slot_bytes
from emu_gen.model.config import ModelConfig
from emu_gen.model.cpu.processor import has_fused_kernels
from emu_gen.model.linear import linear_bytes
from emu_gen.model.parallel import shard_config
from emu_gen.model.placement import Placement
from emu_gen.sizes import Grid
from vq_decoder import VQConfig
from vq_decoder.memory import HEADROOM, weight_bytes, working_bytes

MIB = 2**20
# Held before anything is loaded: the CUDA context, or Python with torch.
_START = {"cuda": 420 * MIB, "cpu": 250 * MIB, "mps": 300 * MIB}
# Added by the first pass: the libraries' code and workspaces.
_LIBRARIES = {"cuda": 180 * MIB, "cpu": 50 * MIB, "mps": 500 * MIB}
_COMPILER = 250 * MIB  # in host memory
_LLVM = 80 * MIB  # which compiles the CPU's kernels
_NCCL = 512 * MIB
_GRAPH_ROWS = 512  # the widest pass that is captured. Its activations stay reserved
# The temporaries of a few rows.
_QUANTISING = {"cuda": 512 * MIB, "cpu": 16 * MIB, "mps": 512 * MIB}

# The search for options that fit asks the same questions many times.
_remembered = lru_cache(maxsize=64)
_weight_bytes, _working_bytes = _remembered(weight_bytes), _remembered(working_bytes)


class Demand(NamedTuple):
    cache_tokens: int  # of both guidance branches
    pass_rows: int  # the most tokens in a pass: the prefill chunk
    sampled_rows: int  # the most positions sampled in a pass
    decode_grid: Grid | None
    encode_grid: Grid | None = None  # the largest reference
    adapter_weights: int = 0  # that switchable adapters add on each rank
    task: str = "t2i"  # which a model that is offered instead must be able to do


class Estimate(NamedTuple):
    """Bytes on the device at the peak. The first four add up to `total`."""

    weights: int
    cache: int
    workspace: int  # of a pass or of loading, and the runtime's own
    vq: int  # its weights, and what its work needs beyond the idle workspace or cache
    total: int


def start_bytes(device: torch.device) -> int:
    """The part of an estimate that a process holds before it loads anything."""
    return _START[device.type]


def library_bytes(device: torch.device) -> int:
    """The part that comes later, and not from torch's allocator."""
    return _LIBRARIES[device.type]


def estimate(
    config: ModelConfig,
    vq_config: VQConfig,
    placement: Placement,
    demand: Demand,
    *,
    low_memory: bool = False,
    room: float = math.inf,
) -> Estimate:
    """For one rank. The VQ network encodes and decodes each in the fastest way that keeps the
    total within `room` bytes, or else in the smallest. With `low_memory` it never works whole."""
    config, kind = shard_config(config, placement.ranks), placement.device.type
    weights, loading = _load(config, placement)
    cache = demand.cache_tokens * slot_bytes(config, placement)
    runtime = _START[kind] + _LIBRARIES[kind]
    if placement.compile and not placement.kind.own_memory:
        runtime += _COMPILER
    if has_fused_kernels(placement):
        runtime += _LLVM
    if placement.ranks > 1 and placement.kind.collectives == "nccl":
        runtime += _NCCL
    if placement.kind.graphs:
        runtime += _activations(config, placement, min(_GRAPH_ROWS, 2 * demand.sampled_rows))
    # A row's scores exist up to three times, and top-k keeps an index beside each.
    scores = 4 * (4 * demand.sampled_rows * config.codebook_size + 3 * config.first_code)
    working = max(_activations(config, placement, demand.pass_rows), scores)
    vq = idle_vq_bytes(vq_config, placement)
    spare, vq_work = room - weights - cache - runtime - vq, 0
    releasable = max(0, cache - STEP * slot_bytes(config, placement))
    for encode, grid in ((True, demand.encode_grid), (False, demand.decode_grid)):
        if grid is not None and placement.rank == 0:
            whole, strips = _vq_work(vq_config, placement, grid, encode)
            needs = [strips] if low_memory else [whole, strips]
            if placement.kind.own_memory:  # Where an allocation fails, the cache is released.
                needs.append(strips - releasable)
            vq_work = max(vq_work, next((need for need in needs if need <= spare), needs[-1]))
    vq += max(0, vq_work - working)
    # Loading is over before the cache and the VQ network come.
    working += max(0, loading - weights - cache - working - vq)
    workspace = runtime + working
    return Estimate(weights, cache, workspace, vq, weights + cache + workspace + vq)


def idle_vq_bytes(vq_config: VQConfig, placement: Placement) -> int:
    return 0 if placement.offload or placement.rank else _weight_bytes(vq_config)


@_remembered
def _load(config: ModelConfig, placement: Placement) -> tuple[int, int]:
    """What the weights hold in the end, and the peak on the way there."""
    tensors = [(name, recipe.shape) for name, recipe in layout.recipes(config).items()]
    sizes = [math.prod(shape) for _, shape in tensors] + [0]
    held = peak = 0
    for index, (name, shape) in enumerate(tensors):
        linear = layout.linear_name(name, shape)
        dtype = placement.embedding_dtype if name == "embedding" else placement.dtype
        size = sizes[index] * dtype.itemsize
        if linear is not None:
            size = linear_bytes(shape, placement, layout.is_head(linear))
        elif name == "embedding":
            size = 0 if placement.offload else size // placement.ranks
        held, passing = held + size, 0
        if quantised := linear is not None and placement.quantize is not None:
            passing = _QUANTISING[placement.device.type] + size  # it is rearranged for its kernel
        if not placement.kind.own_memory:  # this tensor as stored, in 16 bits, and the next one
            is_kept = dtype == torch.bfloat16 and not quantised and placement.device.type == "cpu"
            passing += 2 * sizes[index] * (not is_kept) + 2 * sizes[index + 1]
        peak = max(peak, held + passing)
    return held, peak


def _activations(config: ModelConfig, placement: Placement, rows: int) -> int:
    """The feed-forward block's gate, up, SiLU and product, beside what attention left."""
    size = 4 if placement.quantize == "fp8" else placement.dtype.itemsize  # rescaled in float32
    return rows * size * (4 * config.feed_forward + 2 * config.heads * config.head_size) + (
        rows * 4 * 3 * config.width
    )


def _vq_work(
    vq_config: VQConfig, placement: Placement, grid: Grid, encode: bool
) -> tuple[int, int]:
    """Beyond its idle weights: for the whole picture at once, and in strips."""
    mode = {"encode": encode, "half": placement.kind.cuda_api, "device_type": placement.device.type}
    whole, strips = (
        _working_bytes(vq_config, *grid, **mode, low_memory=low) for low in (False, True)
    )
    if placement.kind.cuda_api:  # With memory to spare, its allocator keeps the freed blocks.
        whole = int(whole * HEADROOM)
    # With offload, only the half that works comes to the card.
    weights = _weight_bytes(vq_config, "encoder" if encode else "decoder") * placement.offload
    return whole + weights, strips + weights
