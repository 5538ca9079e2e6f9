"""Passes padded to a few fixed shapes, each replayed from a CUDA graph.

A pass is about a thousand kernels, and launching them one by one takes longer than running them.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

ROW_BUCKETS = (2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
# Uses of a shape before it is captured. A capture costs several passes, and a prompt's shape or
# that of a picture's last window comes only once. The kernels, and so the results, are the same.
USES_BEFORE_CAPTURE = 2

Step = Callable[[Tensor, Tensor], Tensor]  # embedded tokens and the table -> hidden states


def bucket(rows: int, tiles: int) -> tuple[int, int] | None:
    """The padded row count. None for a pass so large that launch times do not matter."""
    if rows > ROW_BUCKETS[-1]:
        return None
    return next(size for size in ROW_BUCKETS if size >= rows), 1 << (tiles - 1).bit_length()


# The streams of finished `Graphs`. They are used again, since cuBLAS keeps a workspace for every
# stream that it has seen, and since torch hands out its 32 streams in turn, even those in use.
_spare_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class Graphs:
    """Without a GPU it keeps the static buffers and skips the capture, so tests cover the rest.

    When any graph dies, torch 2.13 and 2.14 free the cuBLAS workspace of the stream that it was
    captured on, though other graphs may point at it (pytorch issue 193402). So each `Graphs` has
    a stream to itself, and its graphs only ever die together.
    """

    def __init__(self) -> None:
        self._replays: dict[Hashable, tuple[Tensor, Tensor, Callable[[], Tensor]]] = {}
        self._uses: Counter[Hashable] = Counter()
        self.variant: Hashable = None  # Each variant of the model has graphs of its own.
        self._uses_before_capture = USES_BEFORE_CAPTURE
        self._pool: tuple[int, int] | None = None
        self._stream: torch.cuda.Stream | None = None

    def __len__(self) -> int:
        return len(self._replays)

    def clear(self) -> None:
        """Graphs hold addresses, so they have to go when the cache or a weight moves."""
        self._replays.clear()
        self._pool = None

    @contextmanager
    def capturing_at_once(self) -> Iterator[None]:
        self._uses_before_capture = 0
        try:
            yield
        finally:
            self._uses_before_capture = USES_BEFORE_CAPTURE

    def run(self, step: Step, x: Tensor, table: Tensor) -> Tensor:
        """The result lives in memory that all the graphs share: use it before the next call.

        `step` is not kept: a reference to its owner would make a cycle that holds the weights.
        """
        shape = len(x), len(table), self.variant
        if shape not in self._replays:
            self._uses[shape] += 1
            if self._uses[shape] <= self._uses_before_capture:
                return step(x, table)
            torch.cuda.empty_cache()  # or these small buffers could pin a large free block
            inputs = x.clone(), table.clone()
            self._replays[shape] = (*inputs, self._capture(step, *inputs))
        static_x, static_table, replay = self._replays[shape]
        static_x.copy_(x)
        static_table.copy_(table)
        return replay()

    def _capture(self, step: Step, x: Tensor, table: Tensor) -> Callable[[], Tensor]:
        if not x.is_cuda:
            return lambda: step(x, table)
        # Compiling and workspaces cannot start inside a capture, so the pass runs once before it.
        # That is harmless: it caches the very keys that the replay will cache.
        stream = self._own_stream(x.device)
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                step(x, table)
        finally:  # what a failed pass has launched still writes to the cache
            torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        try:
            # A server's other threads may use the card meanwhile.
            with torch.cuda.graph(graph, self._pool, stream, "thread_local"):  # type: ignore[arg-type]
                hidden = step(x, table)
        except BaseException:
            graph.reset()  # now, since the traceback could keep it alive beyond the next capture
            self.clear()
            raise
        self._pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return hidden

        return replay

    def _own_stream(self, device: torch.device) -> torch.cuda.Stream:
        if self._stream is None:
            spare = _spare_streams[device]
            # Each priority has its own 32. Other code in the process captures on the usual ones.
            self._stream = spare.pop() if spare else torch.cuda.Stream(device, priority=-1)
            weakref.finalize(self, spare.append, self._stream)
        return self._stream
