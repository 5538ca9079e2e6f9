import re

import pytest
import torch
import torch.nn.functional as F

from tests.kernels import ARCHITECTURES, compiled_for, interpreted
from vq_decoder import fast
from vq_decoder.blocks import Residual

kernels = pytest.importorskip("vq_decoder.kernels")


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def expected_norm(x, weight, bias, offset, silu):
    x = x.double() + (0 if offset is None else offset[:, None, None])
    x = F.group_norm(x, 32, weight.double(), bias.double(), 1e-6)
    return F.silu(x) if silu else x


def launch_on_meta(width, height, breadth, dtype=torch.float16):
    x = torch.empty(1, width, height, breadth, dtype=dtype, device="meta")
    weight = torch.empty(width, device="meta")
    kernels.group_norm(x, weight, weight, weight, True)


@pytest.mark.parametrize(
    ("shape", "dtype", "silu", "tolerance"),
    [
        ((256, 13, 11), torch.float32, True, 1e-5),  # several tiles a span, the last one short
        ((96, 5, 7), torch.float16, True, 2e-3),  # groups of 3, so lanes are left over
        ((1024, 1, 1), torch.bfloat16, False, 1e-2),
    ],
)
def test_the_kernel_is_group_norm(monkeypatch, shape, dtype, silu, tolerance):
    monkeypatch.setattr(kernels, "_SPANS", 4)
    x = (noise(1, *shape) + torch.arange(shape[1])[:, None]).to(dtype)
    weight, bias, offset = noise(3, shape[0])
    arguments = (x, weight, bias, offset if silu else None, silu)
    with interpreted():
        result = kernels.group_norm(*arguments)
    assert result.dtype == dtype
    assert result.is_contiguous(memory_format=torch.channels_last)
    expected = expected_norm(*arguments)
    torch.testing.assert_close(result.double(), expected, rtol=tolerance, atol=tolerance)


def test_statistics_survive_a_mean_far_above_the_spread():
    arguments = (noise(1, 64, 20, 20) + 3000, torch.ones(64), torch.zeros(64), None, False)
    with interpreted():
        result = kernels.group_norm(*arguments)
    torch.testing.assert_close(result.double(), expected_norm(*arguments), rtol=0, atol=2e-3)


@torch.no_grad()
def test_a_residual_block_runs_on_the_kernel():
    block, x = Residual(32, 64), noise(1, 32, 4, 5).contiguous(memory_format=torch.channels_last)
    with interpreted() as launched:
        result = fast.residual(block, x, True)
    assert launched.count("_apply") == 2
    torch.testing.assert_close(result, block(x), rtol=0, atol=1e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_kernel_compiles_within_shared_memory(architecture):
    with compiled_for(architecture) as built:
        launch_on_meta(1024, 51, 80)  # the widest needs the most
    assert len(built) == 3


def test_offsets_are_64_bit_and_a_new_size_is_the_same_kernel():
    with compiled_for(90) as built:
        launch_on_meta(256, 4096, 4096, torch.bfloat16)  # 2^32 values
        launch_on_meta(256, 3, 5, torch.bfloat16)
    assert [kernel.hash for kernel in built[:3]] == [kernel.hash for kernel in built[3:]]
    for kernel in (built[0], built[2]):
        # Whatever is added to an activation pointer, for each of the tile's 16 pixels.
        offsets = re.findall(
            r"addptr .*<16x1x!tt.ptr<bf16>>, tensor<\w+x(i\d+)>", kernel.asm["ttir"]
        )
        assert set(offsets) == {"i64"}
