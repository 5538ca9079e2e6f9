import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from emu_gen.model.config import EMU35
from emu_gen.training.loss import CHUNK_ROWS, summed_cross_entropy, summed_divergence


@pytest.mark.parametrize("trains_head", [False, True])
def test_the_loss_and_its_gradients_are_those_of_cross_entropy(trains_head):
    torch.manual_seed(0)
    hidden = torch.randn(2 * CHUNK_ROWS + 7, 16, requires_grad=True)
    head = (8 * torch.randn(300, 16)).requires_grad_(trains_head)  # logits that overflow exp
    targets, inputs = torch.randint(300, (len(hidden),)), (hidden, head)[: 1 + trains_head]
    ours = summed_cross_entropy(hidden, head, targets) / 3
    theirs = torch.nn.functional.cross_entropy(hidden @ head.T, targets, reduction="sum") / 3
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        torch.autograd.grad(ours, inputs), torch.autograd.grad(theirs, inputs)
    )


def test_the_divergence_and_its_gradient_are_torchs():
    torch.manual_seed(0)
    hidden, teacher = torch.randn(2, 2 * CHUNK_ROWS + 7, 16)
    head = 8 * torch.randn(300, 16)
    ours = summed_divergence(hidden.requires_grad_(), head, teacher) / 3
    logs = [(one @ head.T).log_softmax(1) for one in (hidden, teacher)]
    theirs = torch.nn.functional.kl_div(*logs, reduction="sum", log_target=True) / 3
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        torch.autograd.grad(ours, hidden), torch.autograd.grad(theirs, hidden)
    )


class PeakBytes(TorchDispatchMode):
    """The most that the tensors made under it have held at one time."""

    def __init__(self, *existing):
        super().__init__()
        self.sizes = weakref.WeakKeyDictionary({one.untyped_storage(): 0 for one in existing})
        self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.sizes.setdefault(result.untyped_storage(), result.untyped_storage().nbytes())
            self.peak = max(self.peak, sum(self.sizes.values()))
        return result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_loss_of_a_full_size_picture_takes_under_a_gibibyte(dtype):
    with torch.device("meta"):
        hidden = torch.empty(4200, EMU35.width, dtype=dtype, requires_grad=True)
        head = torch.empty(EMU35.vocab_size, EMU35.width, dtype=dtype)
        targets = torch.empty(4200, dtype=torch.long)
    with PeakBytes(hidden, head, targets) as memory:
        summed_cross_entropy(hidden, head, targets).backward()
    assert CHUNK_ROWS * EMU35.vocab_size * 4 < memory.peak < 2**29

    codes, teacher = head[EMU35.first_code :], torch.empty_like(hidden)
    with PeakBytes(hidden, head, teacher) as memory:
        summed_divergence(hidden, codes, teacher).backward()
    assert CHUNK_ROWS * len(codes) * 4 < memory.peak < 0.6 * 2**30
