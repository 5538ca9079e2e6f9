"""AMD's cards: what is concluded from torch's answers, and that every kernel compiles for them."""

import re
from types import SimpleNamespace

import pytest
import torch

from emu_gen import InputError, ModelOptions
from emu_gen.diagnostics.bug_report import environment
from emu_gen.engine import cost, fast_paths
from emu_gen.model.config import EMU35
from emu_gen.model.devices import KINDS, ROCM
from emu_gen.model.drivers import why_no_kernels
from emu_gen.model.linear import check_scheme
from emu_gen.model.placement import place
from emu_gen.parallel import traffic
from tests.kernels import AMD, compiled_for

pytest.importorskip("triton")

from tests.model.test_attention_kernel import kernel as attention
from tests.model.test_attention_kernel import real_shapes
from tests.model.test_matmul_kernel import RADEON, candidates, on_meta
from tests.model.test_matmul_kernel import kernel as matmul
from tests.vq.test_kernels import launch_on_meta

sampling = pytest.importorskip("emu_gen.engine.sampling_kernel")
CARD = torch.device("cuda", 0)


@pytest.fixture
def plug(monkeypatch):
    """Torch's answers for an AMD card. Its capability is the digits of its architecture."""

    def pretend(name):
        capability = int(name[3:-2]), int(name[-2])
        properties = SimpleNamespace(
            name="the card",
            gcnArchName=f"{name}:sramecc+:xnack-",
            major=capability[0],
            minor=capability[1],
            total_memory=2**34,
            multi_processor_count=48,
            shared_memory_per_block=65_536,
            shared_memory_per_multiprocessor=48 * 65_536,
        )
        answers = {
            "is_available": True,
            "device_count": 1,
            "current_device": 0,
            "get_arch_list": ["gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201"],
            "get_device_capability": capability,
            "get_device_name": properties.name,
            "get_device_properties": properties,
        }
        for function, answer in answers.items():
            monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)
        monkeypatch.setitem(KINDS, "cuda", ROCM)
        monkeypatch.setattr(torch.version, "hip", "7.2")
        return place(ModelOptions())

    return pretend


@pytest.mark.parametrize(
    ("name", "has_matrix_cores", "has_fp8", "rates"),
    [
        ("gfx90a", True, False, cost.AMD_RATES["gfx90a"]),  # 9.0, as an H100 is
        ("gfx942", True, False, cost.AMD_RATES["gfx94"]),
        ("gfx950", True, True, cost.AMD_RATES["gfx95"]),
        ("gfx1030", False, False, cost.GPU_RATES[7, 5]),  # 10.3, as a B300 is
        ("gfx1100", True, False, cost.AMD_RATES["gfx110"]),
        ("gfx1201", True, True, cost.AMD_RATES["gfx12"]),  # 12.0, as an RTX 5090 is
    ],
)
def test_no_capability_is_read_as_nvidias(plug, name, has_matrix_cores, has_fp8, rates):
    placement = plug(name)
    assert placement.dtype == (torch.bfloat16 if has_matrix_cores else torch.float16)
    assert (fast_paths.KERNEL in fast_paths.wanted(placement)) == has_matrix_cores
    assert matmul.card_of.__wrapped__(CARD) == RADEON._replace(has_tensor_cores=has_matrix_cores)
    assert cost.pass_cost(EMU35, placement) == cost.pass_cost(EMU35, placement, rates)
    assert traffic._interconnect(placement) == traffic.PCIE
    report = environment(CARD)
    assert (report["device"], report["rocm"]) == (f"the card, {name}, 16.0 GiB", "7.2")
    assert "cuda" not in report and why_no_kernels(CARD) is None
    if has_fp8:
        check_scheme("fp8", CARD)
    else:
        with pytest.raises(InputError, match=f"the card is {name}. It can run int8 and int4"):
            check_scheme("fp8", CARD)


def test_a_card_that_torch_has_no_kernels_for_is_named(plug):
    plug("gfx1031")
    assert "no kernels for the card (gfx1031)" in why_no_kernels(CARD)


def uses_matrix_cores(kernel):
    return bool(re.search("v_wmma|v_mfma", kernel.asm["amdgcn"]))


def compile_entrants(architecture, scheme, row_counts, dtype, monkeypatch):
    """Every candidate that would be chosen or raced. `compiled_for` checks the shared memory."""
    monkeypatch.setattr(candidates, "card_of", lambda _: RADEON)
    with compiled_for(architecture) as built:
        for rows in row_counts:
            x, weight, scale = on_meta(EMU35.layer_shapes()["down"], scheme, rows, dtype)
            for name in candidates.entrants(x, weight, dtype):
                candidates.run(name, x, weight, scale, dtype)
    return {kernel.hash: kernel for kernel in built}.values()


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("architecture", AMD)
def test_every_product_compiles_and_none_spills(architecture, scheme, monkeypatch):
    rows = candidates.RACED_ROWS
    built = compile_entrants(architecture, scheme, rows, torch.bfloat16, monkeypatch)
    assert {kernel.name for kernel in built} == {"_matmul", "_add_splits", "_expand"}
    assert sum(map(uses_matrix_cores, built)) >= len(matmul.AMD_TILES)
    assert all(re.search(r"vgpr_spill_count: +0\b", kernel.asm["amdgcn"]) for kernel in built)


@pytest.mark.slow
@pytest.mark.parametrize("kv_cache", [None, "int8"])
@pytest.mark.parametrize("architecture", AMD)
def test_attention_compiles(architecture, kv_cache):
    with compiled_for(architecture) as built:
        attention.attend(*real_shapes(torch.bfloat16, kv_cache))
    assert len(built) == 2 and uses_matrix_cores(built[0])


@pytest.mark.slow
@pytest.mark.parametrize("architecture", AMD)
def test_sampling_and_the_vq_norm_compile(architecture):
    scores = torch.empty(64, 131_072, device="meta")
    with compiled_for(architecture) as built:
        sampling.best_of_blocks(scores, scores[:, 0].long(), scores[:, 0], 0.7)
        launch_on_meta(1024, 51, 80)
    assert len(built) == 4 and all(kernel.asm["hsaco"] for kernel in built)
