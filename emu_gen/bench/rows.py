"""The VQ network's figures and the quantisation's, as rows with their targets."""

from collections.abc import Iterator

from emu_gen.bench import quality, real_weights, vq
from emu_gen.bench.report import Row
from emu_gen.bench.subject import Subject
from emu_gen.options import SCHEMES, ModelOptions
from emu_gen.sizes import Grid

MB = 1e6


def vq_rows(subject: Subject) -> Iterator[Row]:
    placement, checkpoint = subject.placement, subject.checkpoint
    source = checkpoint.fetch_vq() if checkpoint else subject.vq_config
    found = vq.measure(source, placement.device, compile=placement.compile and placement.on_gpu)
    grid = Grid(*found["grid"])
    yield Row(f"decoding {grid}, plain eager float32", found["baseline_seconds"], "s")
    yield Row(f"decoding {grid}", found["decode_seconds"], "s")
    target = ("≥", 3.0) if placement.on_gpu else (">", 1.0)
    yield Row("that against plain eager", found["speedup"], "× faster", target)
    yield Row("agreement with it", min(found["decibels_against_baseline"], 999), "dB", ("≥", 40))
    if "bfloat16_speedup" in found:
        yield Row("bfloat16 against our float32", found["bfloat16_speedup"], "× faster", (">", 1.0))
        yield Row("agreement in bfloat16", found["bfloat16_decibels"], "dB", ("≥", 40))
    yield Row(
        "extra for the first picture at a new size", found["new_size_extra_seconds"], "s", ("≤", 1)
    )
    for name in ("cold", "warm"):
        if (time := found[f"{name}_start_seconds"]) is not None:
            yield Row(f"{name} start, with the first picture", time, "s")
    yield Row("memory to decode, plain eager", found["baseline_peak_bytes"] / MB, "MB")
    yield Row("memory to decode", found["decode_peak_bytes"] / MB, "MB")
    growth = found["memory_10x"]["peak_bytes"] / found["memory_1x"]["peak_bytes"]
    yield Row("memory at 10× the pixels", growth, "×", ("≤", 10))
    search = found["search_peak_bytes"] / MB
    yield Row("memory of the codebook search at 64*64", search, "MB", ("≤", 300))


def quality_rows(options: ModelOptions) -> Iterator[Row]:
    found = quality.divergence(options)
    for scheme in [name for name in ("none", *SCHEMES) if name in found]:
        name = f"KL on {found['model']}, {'unquantised' if scheme == 'none' else scheme}"
        if scheme != "none":
            yield Row(name, found[scheme]["kl"], "nats")
        yield Row(f"{name} with int8 cache", found[scheme]["kl_int8_cache"], "nats")
    scores = quality.demo_scores(device=options.device)
    for scheme, score in scores.items():
        for task, share in score.items():
            exact = scheme == "float32"
            least = 90.0 if exact else round(100 * scores["float32"][task] - 3, 1)
            name = f"the demo's score, {task}, {scheme}{'' if exact else ' with int8 cache'}"
            yield Row(name, 100 * share, "%", ("≥", least))
    real = real_weights.measure()
    for scheme, divergence in real["kl"].items():
        target = ("<", round(real["kl"]["plain int4"], 4)) if scheme == "int4" else None
        yield Row(f"KL on {real['model']}, {scheme}", divergence, "nats", target)
