"""`--device mps`, on a stand-in that refuses what a Mac would."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from emu_gen import EmuError, ModelOptions, Pipeline, Request
from emu_gen.checkpoint import memory
from emu_gen.checkpoint.footprint import start_bytes
from emu_gen.demo.judge import read
from emu_gen.engine import cpu_check
from emu_gen.model import attention, linear
from emu_gen.model.config import ModelConfig
from emu_gen.model.lowbit import products, trial
from emu_gen.model.placement import place
from tests.apple_gpu import MPS, AppleGpu, Refused, aten
from tests.checkpoints import DATA
from tests.cli.commands import refuses, reports
from tests.faults import broken
from tests.systems import needs_ranks

CONFIG = ModelConfig(1024, 512, 128, 256, 2, 4, 2, 32)
ADAPTER = DATA / "adapter-v1"
GIB = 2**30
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_trials(monkeypatch):
    monkeypatch.setattr(trial, "_verdicts", {})


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (lambda x: x.double(), "float64"),
        (lambda x: x.sum(dtype=torch.float64), "float64"),
        (lambda x: x.cpu().double().to("mps"), "float64"),
        (lambda x: torch.mm(x, x, out_dtype=torch.float32), "mm.dtype has no kernel"),
        (lambda x: torch.linalg.eigvals(x), "eig.* has no kernel"),  # a composite's part
        (lambda x: x + torch.ones(2), "on the CPU"),
        (lambda x: x.numpy(), "numpy"),
    ],
)
def test_the_stand_in_refuses_what_a_mac_would(work, cause):
    with AppleGpu(), torch.inference_mode():
        x = torch.eye(2, device="mps") + 1
        assert (x.device, x.cpu().double().device.type) == (MPS, "cpu")
        with pytest.raises(Refused, match=cause):
            work(x)


def things(picture):
    return [(shape.colour, shape.kind) for shape in read(picture) or ()]


@slow
@pytest.mark.parametrize(
    ("model", "scheme", "kv_cache", "product"),
    [
        ("demo", None, None, aten.linear),
        ("demo", "int8", "int8", aten._weight_int8pack_mm),
        ("demo-flash", "int4", None, aten._weight_int4pack_mm),
    ],
)
def test_a_picture_and_an_edit(model, scheme, kv_cache, product):
    options = ModelOptions(model=model, device="mps", quantize=scheme, kv_cache=kv_cache)
    with AppleGpu() as gpu, Pipeline.load(options) as pipeline:
        runner = pipeline.engine.runner
        checks = [*runner.checks, *linear.self_check(runner.forward.model)]
        gpu.calls.clear()
        request = Request("a red circle", size=(128, 128), seed=1, top_p=0.95)
        (picture,) = pipeline.generate(request).images
        (edited,) = pipeline.generate(
            Request("make the circle blue", images=[picture], seed=1)
        ).images
    assert pipeline.placement.dtype == torch.bfloat16
    assert checks[0].name == cpu_check.NAME and all(check.passed for check in checks)
    assert {product, aten.convolution} <= {operation for operation, _ in gpu.calls}
    assert (things(picture), things(edited)) == ([("red", "circle")], [("blue", "circle")])


def check(faults, **options):
    with AppleGpu(faults), torch.inference_mode():
        return cpu_check.require_the_cpus_results(
            CONFIG, place(ModelOptions(device="mps", **options))
        )


def in_integers(spoil):
    return lambda result: spoil(result) if result.dtype == torch.int64 else result


FAULTS = {
    "products in 32 bits": ("noise", {}, {aten.mul: in_integers(lambda x: x.int().long())}),
    "a rough logarithm": ("noise", {}, {aten.log: lambda x: x.half().float()}),
    "top-k's ids": ("ids", {}, {aten.topk: lambda both: (both[0], both[1].flip(1))}),
    "no causal mask": ("layer", {}, {aten.tril: torch.ones_like}),
    "a mask off by one": ("layer", {}, {aten.tril: lambda x: x | x.roll(1, 1)}),
    "no rotation": ("layer", {}, {aten.sin: torch.zeros_like}),
    "a row lost": ("layer", {}, {aten.linear: lambda x: torch.cat([x[:-1], 0 * x[-1:]])}),
    "wrong quantising": ("layer", {"quantize": "int4"}, {aten.round_: lambda x: x.sub_(x % 2)}),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * (n % 3 > 0)) for n, name in enumerate(FAULTS)]
)
def test_a_gpu_that_differs_from_the_cpu_is_refused(name):
    subject, options, faults = FAULTS[name]
    with pytest.raises(EmuError, match=f"not give the CPU's results.*{subject}.* differs"):
        check(faults, **options)


@slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("scheme", [None, "int8", "int4"])
def test_a_sound_gpu_passes_in_every_precision(dtype, scheme):
    assert check({}, dtype=dtype, quantize=scheme, kv_cache=scheme and "int8").passed


@slow
@pytest.mark.parametrize(
    ("faults", "cause"),
    [
        ({aten.sin: torch.zeros_like}, "a layer's logits"),
        ({aten.constant_pad_nd: lambda x: x.flip(-1) if x.ndim == 4 else x}, "VQ encoder"),
        ({aten.upsample_nearest2d: lambda x: x.roll(1, 3)}, "VQ decoder"),
    ],
)
def test_loading_refuses_a_mismatch(faults, cause):
    with AppleGpu(faults), pytest.raises(EmuError, match=cause):
        Pipeline.load(ModelOptions(model="demo", device="mps"))


def test_a_wrong_int4_layout_fails_the_products_trial(monkeypatch):
    unswapped = broken(products._arrange_metal_int4, "(swapped,", '(parts["weight"],')
    monkeypatch.setattr(products, "METAL_INT4", products.METAL_INT4._replace(arrange=unswapped))
    with AppleGpu():
        placement = place(ModelOptions(device="mps", quantize="int4"))
        made = linear.make_linear(torch.randn(32, 64), placement)
    assert made.product is products.DEQUANTISING and "differs" in made.verdict.detail


def test_attention_takes_few_shapes_and_gives_the_same():
    generator = torch.Generator().manual_seed(0)
    keys, values = torch.randn(2, 2, 300, 16, generator=generator)
    keys[:, 290:] = values[:, 290:] = torch.nan
    queries, positions = torch.randn(3, 4, 16, generator=generator), torch.arange(300)

    def attend(device, cached):
        cache = attention.LayerCache(keys.to(device), values.to(device))
        spans = [attention.Span(0, 3, 1, cached)]
        return attention.attend(spans, positions.to(device), queries.to(device), cache).cpu()

    with AppleGpu() as gpu:
        for cached in (0, 9, 253, 254, 286):
            torch.testing.assert_close(attend(MPS, cached), attend("cpu", cached))
    assert {shapes[0][-1] for op, shapes in gpu.calls if op is aten._safe_softmax} == {256, 512}


@pytest.mark.parametrize(("host", "expected"), [(40, 24), (10, 10)])
def test_memory_is_the_hosts_within_metals_share(host, expected, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=host * GIB))
    with AppleGpu(recommended=24 * GIB):
        assert memory.available(MPS) == expected * GIB + start_bytes(MPS)
        assert not place(ModelOptions(device="mps", offload=True)).offload


@needs_ranks
def test_it_takes_one_rank():
    with AppleGpu(), pytest.raises(EmuError, match="mps is one GPU"):
        place(ModelOptions(device="mps", tensor_parallel=2))


def test_it_is_used_only_when_asked_for(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with AppleGpu():
        assert place(ModelOptions()).device.type == "cpu"
        placed = reports(capsys, "check", "--model", "demo", "--device", "mps")["placement"]
    assert (placed["device_name"], placed["compile"]) == ("Apple M0", False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert "Apple silicon" in refuses(capsys, "check", "--model", "demo", "--device", "mps")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("generate a --quantize fp8", "no fp8 on mps. It can run int8 and int4"),
        ("generate a --compile", "only the plain path"),
        ("generate a --max-autotune", "only the plain path"),
        ("convert -o out --quantize int4 --calibrate", "For converting, use --device cpu"),
        ("bench", "For benchmarks, use --device cpu"),
        pytest.param("distill -o out --lag 4", "For training, use --device cpu", marks=slow),
    ],
)
def test_what_cannot_work_there_is_refused(arguments, words, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with AppleGpu():
        assert words in refuses(capsys, *arguments.split(), "--model", "demo", "--device", "mps")
    assert not list(tmp_path.iterdir())


@slow
def test_adapters_and_a_logits_processor():
    def guide(conditional, unconditional, places):
        assert conditional.device == places.device == MPS
        return unconditional + 1.5 * (conditional - unconditional)

    request = Request("a red circle", seed=1, logits_processor=guide, logprobs=True)
    options = ModelOptions(model="demo", device="mps", quantize="int8", lora=(ADAPTER, 0.1))
    with AppleGpu(), Pipeline.load(options) as pipeline:
        results = []
        for adapters in ([], [(ADAPTER, 1)], []):
            pipeline.set_adapters(adapters)
            results.append(pipeline.generate(request))
    merged, switched, back = results
    assert things(merged.images[0]) == [("red", "circle")]
    assert merged.logprobs == back.logprobs != switched.logprobs
