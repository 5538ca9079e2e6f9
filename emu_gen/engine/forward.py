"""The one forward operation: append tokens to each of several cached sequences."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from emu_gen.checkpoint.adapter_set import AdapterSet
from emu_gen.checkpoint.switching import Switcher, rank_of
from emu_gen.engine.graphs import Graphs, bucket
from emu_gen.engine.packing import Packed, integers, pack, split_table, upload
from emu_gen.engine.work import Feed
from emu_gen.model import attention
from emu_gen.model.attention import Span
from emu_gen.model.cache import Cache
from emu_gen.model.compiled import CompiledLayer
from emu_gen.model.placement import Placement
from emu_gen.model.transformer import EAGER, Attend, LayerFunctions, Transformer

NO_TILE = Span(0, 0, 0, 0)


class Forward:
    """Starts on the plain path. `fast_paths.switch_on` adds each faster one that proves right."""

    def __init__(self, model: Transformer, placement: Placement) -> None:
        self.model, self.placement = model, placement
        self.cache = Cache(model.config, placement)
        self.switcher = Switcher(model, placement)
        self.compiled: CompiledLayer | None = None
        self.kernel = False  # Triton's attention
        self.cpu_kernels = False  # attention and the small operations, from `model.cpu`
        self.graphs: Graphs | None = None  # needs the kernel, whose lengths live on the device
        self._multiprocessors = 8  # under the interpreter, any number does
        if placement.kind.cuda_api:
            properties = torch.cuda.get_device_properties(placement.device)
            self._multiprocessors = properties.multi_processor_count

    def resize_cache(self, slots: int) -> None:
        if self.graphs is not None:
            self.graphs.clear()
        self.cache.resize(slots)

    def reserve(self, slots: int) -> None:
        if slots > self.cache.slots:
            self.resize_cache(slots)

    def use_adapters(self, adapters: AdapterSet) -> None:
        if self.graphs is not None and rank_of(adapters) > self.switcher.rank > 0:
            self.graphs.clear()
        self.switcher.use(adapters)
        if self.graphs is not None:
            self.graphs.variant = "adapted" if self.switcher.adapts_layers else None

    def __call__(self, feeds: Sequence[Feed], functions: LayerFunctions | None = None) -> Tensor:
        """The model's output: a row for each of the feeds' tokens in order, then any padding.

        A trial gives `functions` of its own for the layers, before there are any graphs.
        """
        packed, config, device = pack(feeds), self.model.config, self.placement.device
        rows = max(len(packed.tokens), 2 if self.compiled else 1)
        spans = [packed.spans, packed.vertical_spans][: 2 if self.model.vertical else 1]
        group = config.heads // config.kv_heads
        tilings = [attention.cut_into_tiles(one, group) if self.kernel else [] for one in spans]
        count = len(tilings[0])
        shape = bucket(rows, count) if self.graphs is not None else None
        if shape is not None:
            rows, count = shape
        tiles = [tile for one in tilings for tile in one + [NO_TILE] * (count - len(one))]
        x = self.embed(packed.tokens + [0] * (rows - len(packed.tokens)))
        table = upload(integers(packed.table(rows, tiles)), device)
        if self.graphs is not None and shape is not None:
            return self.graphs.run(self.step, x, table)
        return self.step(x, table, packed, functions)

    def embed(self, tokens: Sequence[int]) -> Tensor:
        embedding = self.model.embedding
        x = embedding.index_select(0, upload(integers(tokens), embedding.device))
        return upload(x, self.placement.device).to(self.placement.dtype)

    def step(
        self,
        x: Tensor,
        table: Tensor,
        packed: Packed | None = None,
        functions: LayerFunctions | None = None,
    ) -> Tensor:
        """The part of a pass that a CUDA graph captures. Triton's attention needs no `packed`."""
        tiles, positions, slots, partners = split_table(table, len(x))
        if self.kernel:
            tilings = tiles.chunk(2 if self.model.vertical else 1)
            backbone, vertical = (self.kernel_attention(tilings[n]) for n in (0, -1))
        else:
            assert packed is not None
            backbone, vertical = map(self.span_attention, (packed.spans, packed.vertical_spans))
        self.cache.positions.index_copy_(0, slots, positions.int())
        functions = functions or self.layer_functions()
        return self.model(x, positions, slots, partners, self.cache, backbone, functions, vertical)

    def layer_functions(self) -> LayerFunctions:
        if self.compiled:
            return self.compiled.functions
        if self.cpu_kernels:
            from emu_gen.model.cpu.layer import FUSED  # llvmlite may be missing

            return FUSED
        return EAGER

    def span_attention(self, spans: Sequence[Span]) -> Attend:
        if self.cpu_kernels:
            from emu_gen.model.cpu.attention import attend, tile_table

            return partial(attend, tile_table(spans, self.cache.slots), self.cache.positions)
        return partial(attention.attend, spans, self.cache.positions)

    def kernel_attention(self, tiles: Tensor, multiprocessors: int | None = None) -> Attend:
        """A trial chooses the number of splits by naming another number of multiprocessors."""
        from emu_gen.model.kernels.attention import attend  # Triton may be missing

        return partial(
            attend, tiles, multiprocessors or self._multiprocessors, self.cache.positions
        )
