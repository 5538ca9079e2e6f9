"""Times a small request beside callers who ask for too much. Each kind gets a new server."""

import base64
import io
import json
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from load.server import ANSWER, EDIT, GENERATE, PATIENCE, Server, show, started
from PIL import Image

SMALL = {"prompt": "a red circle", "size": "16x16", "seed": 0}
MIB = 2**20
MOST_MEBIBYTES = 1.5e9 / MIB
MOST_SECONDS_TO_STOP = 10
MARGIN = 1.5  # for the small request's own time, and for the callers' share of the processor
PAUSE = 0.1  # seconds between small requests
LEAST_SAMPLES = 10


@dataclass(frozen=True)
class Callers:
    name: str
    count: int
    route: str
    body: bytes | dict[str, Any]
    statuses: set[int]  # the right ones


def _blank(width: int, height: int, level: int = 0) -> str:
    Image.new("1", (width, height), level).save(out := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(out.getvalue()).decode()}"


def _kinds(large: dict[str, Any]) -> list[Callers]:
    edit = {"prompt": "make the circle green"}
    huge = edit | {"image": [_blank(14_100, 14_100)] * 3}
    masked = edit | {"image": _blank(8192, 6144), "mask": _blank(8192, 6144, 1)}
    heavy = json.dumps(edit | {"image": "data:;base64," + "A" * 60 * MIB}).encode()
    objects = b'{"prompt": [' + b"{}," * 20 * MIB + b"{}]}"
    return [
        Callers("one request with n=8", 1, GENERATE, large | {"n": 8}, {200}),
        Callers("8 stories, which fill the batch", 8, ANSWER, large | {"max_images": 100}, {200}),
        Callers("3 edits of three 199-megapixel PNGs", 3, EDIT, huge, {200}),
        Callers("4 masked edits of 50 megapixels", 4, EDIT, masked, {200, 429}),
        Callers("48 bodies of 60 MiB that are no picture", 48, EDIT, heavy, {400, 429}),
        Callers("a body of 60 MiB of empty JSON objects", 1, GENERATE, objects, {413}),
    ]


def _seconds(server: Server, route: str, body: Any = None) -> float:
    began = time.perf_counter()
    status, text = server.call(route, body)
    assert status == 200, text
    return time.perf_counter() - began


def _watch(server: Server, name: str, busy: Callable[[], bool], limit: float) -> list[bool]:
    """Sends small requests for as long as `busy`. None may take more than `limit` seconds."""

    def probe(route: str, body: Any = None) -> list[float]:
        seconds: list[float] = []
        while busy() or len(seconds) < LEAST_SAMPLES:
            seconds.append(_seconds(server, route, body))
            time.sleep(PAUSE)
        return seconds

    with ThreadPoolExecutor(2) as pool:
        probes = pool.submit(probe, GENERATE, SMALL), pool.submit(probe, "/health")
        peak = server.mebibytes()
        while not all(one.done() for one in probes):
            peak = max(peak, server.mebibytes())
            time.sleep(0.01)
    small, health = (one.result() for one in probes)
    print(f"beside {name}")
    times = f"{statistics.median(small):.2f}, {max(small):.2f} (of {len(small)})"
    return [
        show("  seconds for a small request, median and worst", times, max(small) <= limit),
        show("  seconds for /health, worst", f"{max(health):.2f}", max(health) <= limit),
        show("  resident MiB, peak", round(peak), peak <= MOST_MEBIBYTES),
    ]


def _beside(server: Server, callers: Callers, limit: float) -> list[bool]:
    with ThreadPoolExecutor(callers.count) as pool:
        calls = [
            pool.submit(server.call, callers.route, callers.body) for _ in range(callers.count)
        ]
        results = _watch(server, callers.name, lambda: not all(c.done() for c in calls), limit)
    replies = [call.result() for call in calls]
    got = Counter(500 if "event: error" in text else status for status, text in replies)
    return [*results, show("  their statuses", dict(got), got.keys() <= callers.statuses)]


def _beside_stalled(server: Server, limit: float) -> list[bool]:
    with ExitStack() as connections:
        for _ in range(72):
            connections.enter_context(closing(server.send(GENERATE, b"{", length=1000)))
        results = _watch(server, "72 connections that send one byte", lambda: False, limit)
        began = time.perf_counter()
        server.process.terminate()
        server.process.wait(PATIENCE)
        took = time.perf_counter() - began
    return [*results, show("  seconds to stop", f"{took:.1f}", took <= MOST_SECONDS_TO_STOP)]


def unfair(model: str, size: str) -> Sequence[bool]:
    large = {"prompt": "a red circle", "size": size, "seed": 1, "window": 1}
    with started(model, ()) as server:
        _seconds(server, GENERATE, large)
        alone = _seconds(server, GENERATE, large)
        # The promise is one picture's time. That is longest in a full batch, with a story's text.
        full = _seconds(server, ANSWER, large | {"n": 8, "max_images": 1})
        limit = MARGIN * full
        show(f"seconds for {size}, alone and in a full batch", f"{alone:.2f}, {full:.2f}")
        results = _watch(server, "nobody", lambda: False, limit)
        results += _beside_stalled(server, limit)
    for callers in _kinds(large):
        with started(model, ()) as server:
            _seconds(server, GENERATE, SMALL)
            results += _beside(server, callers, limit)
    return results
