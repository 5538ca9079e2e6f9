"""What `max_autotune` measures is measured once for a card and a model, and then read from a file.

Another kernel or another window rounds differently. So a seed repeats only if every run makes the
same choices, which two races would not.
"""

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from filelock import FileLock

from emu_gen import __version__
from emu_gen.engine import race
from emu_gen.engine.cost import PassCost
from emu_gen.engine.methods.window import WINDOWS
from emu_gen.io.files import write_whole, writing
from emu_gen.model.config import ModelConfig
from emu_gen.model.kernels.toolchain import triton_version
from emu_gen.model.placement import Placement
from emu_gen.model.transformer import Transformer
from vq_decoder.compiling import use_disk_cache

if TYPE_CHECKING:
    from emu_gen.engine.runner import Runner

log = logging.getLogger("emu_gen")

VERSION = 1
Value = TypeVar("Value")


def tune_products(model: Transformer, placement: Placement) -> None:
    """Comes before the layers are compiled, since they take in each matrix's winners."""

    def measure() -> race.Winners:
        winners: dict[str, dict[int, str]] = defaultdict(dict)
        for result in race.race(model):
            if result.winner is not None:
                winners[result.matrix][result.rows] = result.winner
        return winners

    def parse(stored: Any) -> race.Winners:
        return {
            matrix: {int(rows): str(name) for rows, name in by_rows.items()}
            for matrix, by_rows in stored.items()
        }

    if placement.quantize in ("int8", "int4"):
        key = _key(model.config, placement)
        race.use(model, _stored_or_measured("products", key, measure, parse))


def measured_cost(runner: "Runner") -> PassCost:
    """The runner's cost model, with what its passes really take. Only while the cache is empty."""

    def parse(stored: Any) -> tuple[tuple[int, float], ...]:
        seconds = [float(stored[str(window)]) for window in WINDOWS]
        if not all(0 < one < torch.inf for one in seconds):
            raise ValueError("a time is not positive")
        # A disturbance only ever adds time, and no pass needs longer than a wider one.
        return tuple((window, min(seconds[index:])) for index, window in enumerate(WINDOWS))

    def measure() -> dict[int, float]:
        return dict(zip(WINDOWS, race.time_passes(runner), strict=True))

    key = _key(runner.config, runner.placement)
    key["fast_paths"] = [check.name for check in runner.checks if check.passed]
    return replace(runner.cost, measured=_stored_or_measured("passes", key, measure, parse))


def _key(config: ModelConfig, placement: Placement) -> dict[str, Any]:
    return _machine(placement.device) | {
        "model": asdict(config),
        "dtype": str(placement.dtype),
        "quantize": placement.quantize,
        "kv_cache": placement.kv_cache,
    }


def _machine(device: torch.device) -> dict[str, Any]:
    card = torch.cuda.get_device_properties(device)
    return {
        "card": card.name,
        "multiprocessors": card.multi_processor_count,  # fewer on a part of a card
        "emu-gen": __version__,
        "torch": torch.__version__,
        "triton": triton_version(),
    }


def _stored_or_measured(
    kind: str, key: dict[str, Any], measure: Callable[[], object], parse: Callable[[Any], Value]
) -> Value:
    """Of processes that start together, one measures and the others wait for its file."""
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:16]
    path = use_disk_cache() / "tuning" / f"{kind}-{digest}.json"
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(path.with_suffix(".lock")).acquire()
    with held:
        if path.exists():
            try:
                return parse(_read(path, kind))
            except (OSError, ValueError, TypeError, KeyError, AttributeError):
                log.warning("%s cannot be used. A seed may now give another picture.", path)
        log.warning("Timing the %s on this card. The results are kept in %s.", kind, path)
        stored = {"version": VERSION, "key": key, kind: measure()}
        write_whole(path, json.dumps(stored, indent=1, ensure_ascii=False).encode())
        return parse(_read(path, kind))


def _read(path: Path, kind: str) -> Any:
    stored = json.loads(path.read_bytes())
    if stored["version"] != VERSION:
        raise ValueError("another version")
    return stored[kind]
