"""Our passes beside llama.cpp's, on the same shape, threads and context.

Each runs in a new process, which shows its peak memory. A pass feeds two sequences, and computes
the codes' logits for every row. Neither side samples.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from emu_gen.bench.model import BenchModel
from emu_gen.bench.passes import PassTimer
from emu_gen.bench.process import in_new_processes, median_seconds, peak_resident_bytes
from emu_gen.bench.report import Figure
from emu_gen.engine.work import Feed
from emu_gen.errors import EmuError, InputError
from emu_gen.model.devices import CPU
from emu_gen.options import ModelOptions

FORMATS = {"int8": "Q8_0", "int4": "Q4_0"}  # llama.cpp's nearest to each of our schemes
ROWS = (2, 16, 64, 128)
REPEATS = 15


def obstacle(model: BenchModel) -> str | None:
    """Why this model cannot be compared, if it cannot."""
    if model.placement.kind != CPU:
        return "needs --device cpu"
    if model.is_diagonal:
        return "llama.cpp does not decode diagonals"
    return None if model.placement.quantize in FORMATS else "needs --quantize int8 or int4"


def figures(model: BenchModel, context: int) -> Iterator[Figure]:
    try:
        from emu_gen.bench import llama
    except ImportError:
        raise InputError("this needs llama.cpp: pip install llama-cpp-python gguf") from None
    format_ = FORMATS[str(model.placement.quantize)]
    job = {"context": context, "rows": ROWS, "repeats": REPEATS, "threads": torch.get_num_threads()}
    with tempfile.TemporaryDirectory(prefix="emu-gen-bench-") as folder:
        path = Path(folder, "model.gguf")
        try:
            llama.write_model(path, model.config, format_)
        except OSError as error:
            raise EmuError(
                f"cannot write {path} ({error}). Set TMPDIR to a larger disk."
            ) from error
        [theirs] = in_new_processes(llama.__name__, job | {"path": str(path)}, 1)
    job |= {"options": asdict(model.options), "shape": model.shape}
    [ours] = in_new_processes(__name__, job, 1)
    for rows, own, other in zip(ROWS, ours["seconds"], theirs["seconds"], strict=True):
        label = f"a pass of {rows} rows"
        yield Figure(f"llama.pass.{rows}", f"{label} in llama.cpp's {format_}", 1e3 * other, "ms")
        yield Figure(f"pass.rows.{rows}", f"{label} in emu-gen", 1e3 * own, "ms")
        yield Figure(f"llama.ratio.{rows}", f"{label}, against llama.cpp", other / own, "× faster")
    yield Figure("llama.memory", "peak memory of llama.cpp", theirs["peak"] / 2**30, "GiB")
    yield Figure("pass.memory", "peak memory of emu-gen", ours["peak"] / 2**30, "GiB")


def _measure(job: dict[str, Any]) -> dict[str, Any]:
    torch.set_num_threads(job["threads"])
    model = BenchModel(ModelOptions(**job["options"]), job["shape"])
    timer, times = PassTimer(model, model.runner(), job["context"]), []
    timer.prefill()

    @torch.inference_mode()
    def one_pass(feeds: list[Feed]) -> None:
        forward = timer.runner.forward
        forward.model.code_logits(forward(feeds))

    one_pass(timer.feeds(2, 1, timer.context))
    for rows in job["rows"]:
        feeds = timer.feeds(2, rows // 2, timer.context)
        times.append(median_seconds(partial(one_pass, feeds), job["repeats"]))
    return {"seconds": times, "peak": peak_resident_bytes()}


if __name__ == "__main__":
    print(json.dumps(_measure(json.loads(sys.argv[1]))))
