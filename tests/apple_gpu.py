"""A stand-in for Apple's GPU: inside `AppleGpu()`, the device `mps` computes on the CPU.

Its tensors are CPU tensors whose storage is marked, and they report `mps` as their device. An
operation on them is refused, as on a Mac, if it involves float64 or a tensor of the host, or if
torch's own table has no kernel for it on MPS. So it shows what a Mac would refuse, and nothing of
what Metal computes or of how long it takes.
"""

import weakref
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
import torchgen
import yaml
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten, Tensor = torch.ops.aten, torch.Tensor
MPS, CPU = torch.device("mps", 0), torch.device("cpu")
# These may mix devices on a Mac too: copies, and indices that are on the host.
_MIXING = (aten.copy_, aten.to, aten._to_copy, aten.index, aten.index_put_)


class Refused(Exception):
    """A Mac would raise here."""


@cache
def _table():
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(path.read_bytes(), yaml.CBaseLoader)
    return {entry["func"].partition("(")[0]: entry for entry in entries}


@cache
def kernel_on_mps(name):
    """Its own, or a composite of operations that each need one too, or None."""
    if (entry := _table().get(name)) is None:
        return None
    keys = " ".join(entry.get("dispatch", ())).replace(",", " ").split()
    if "MPS" in keys or any(key.startswith("CompositeExplicit") for key in keys):
        return "own"
    if "structured_delegate" in entry:
        return kernel_on_mps(entry["structured_delegate"])
    return "composite" if not keys or "CompositeImplicitAutograd" in keys else None


# The three low-bit operations, with the demands and the layout of torch's Metal code.
def _pack_int4(weight, inner_tiles):
    assert weight.dtype == torch.uint8 and inner_tiles in (2, 4, 8)
    swapped = (weight << 4 | weight >> 4).contiguous()  # The even input goes to the low half.
    return swapped.view(torch.int32).view(len(weight) // 8, -1, 32, inner_tiles // 2)


def _int4_product(x, packed, group, pairs):
    assert x.is_contiguous() and x.dtype == pairs.dtype and group in (32, 64, 128, 256)
    assert pairs.is_contiguous() and pairs.shape == (x.shape[1] // group, 8 * len(packed), 2)
    stored = packed.view(8 * len(packed), -1).view(torch.uint8)
    levels = torch.stack([stored & 15, stored >> 4], -1).view(len(stored), -1, group)
    scale, zero = pairs.permute(2, 1, 0)[..., None]
    weight = levels * scale.float() + (zero - 8 * scale).float()
    return (x.float() @ weight.flatten(1).T).to(x.dtype)


def _int8_product(x, weight, scale):
    assert x.is_contiguous() and weight.is_contiguous() and weight.dtype == torch.int8
    assert scale.dtype == x.dtype and scale.shape == weight.shape[:1]
    assert len(weight) % 32 == 0 and x.shape[1] % 32 == 0
    return (x.float() @ weight.float().T * scale.float()).to(x.dtype)


_METAL = {
    aten._convert_weight_to_int4pack: _pack_int4,
    aten._weight_int4pack_mm: _int4_product,
    aten._weight_int8pack_mm: _int8_product,
}


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _is_mps(value):
    return isinstance(value, str | torch.device) and str(value).startswith("mps")


class AppleGpu(ExitStack):
    """`faults` maps an operation to a function that spoils its result on this device."""

    def __init__(self, faults=None, recommended=2**36):
        super().__init__()
        self.faults, self.recommended = faults or {}, recommended
        self.calls = []  # each operation that ran on it, with the shapes of its inputs
        self.storages = weakref.WeakSet()

    def __enter__(self):
        mac = {"is_available": lambda: True, "get_name": lambda: "Apple M0"}
        memory = {
            "empty_cache": lambda: None,
            "recommended_max_memory": lambda: self.recommended,
            "driver_allocated_memory": lambda: sum(one.nbytes() for one in self.storages),
        }
        self.enter_context(patch.multiple(torch.backends.mps, **mac))
        self.enter_context(patch.multiple(torch.mps, **memory))
        self.enter_context(sdpa_kernel(SDPBackend.MATH))  # The others are the CPU's or CUDA's.
        self.enter_context(_Operations(self))
        self.enter_context(_Devices(self))
        return self

    def holds(self, tensor):
        return tensor.untyped_storage() in self.storages

    def take(self, results):
        self.storages.update(one.untyped_storage() for one in _tensors([results]))
        return results


class _Devices(TorchFunctionMode):
    """Moves tensors, and answers where they are."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        gpu, kwargs = self.gpu, kwargs or {}
        is_held = bool(args) and isinstance(args[0], Tensor) and gpu.holds(args[0])
        if function.__name__ == "__get__" and is_held:
            answers = {"device": MPS, "is_cpu": False, "is_mps": True}
            if (name := getattr(function.__self__, "__name__", None)) in answers:
                return answers[name]
        if function is Tensor.numpy and is_held:
            raise Refused("numpy cannot read a tensor on mps")
        if function is Tensor.cpu:
            function, args = Tensor.to, (args[0], CPU)
        if function is Tensor.to:
            goes = self._destination([*args[1:], kwargs.get("device")], is_held)
            kwargs = kwargs | {"copy": True} if goes != is_held else kwargs
        elif kwargs.get("device") is not None:
            goes = _is_mps(kwargs["device"])
        else:
            return function(*args, **kwargs)
        args = [CPU if _is_mps(one) else one for one in args]
        kwargs = {name: CPU if _is_mps(one) else one for name, one in kwargs.items()}
        result = function(*args, **kwargs)
        if goes and result.dtype in (torch.float64, torch.float8_e4m3fn):
            raise Refused(f"mps has no {result.dtype}")
        (gpu.storages.add if goes else gpu.storages.discard)(result.untyped_storage())
        return result

    def _destination(self, arguments, stays):
        for one in arguments:
            if isinstance(one, Tensor):
                return self.gpu.holds(one)
            if isinstance(one, str | torch.device):
                return _is_mps(one)
        return stays


class _Operations(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        gpu, kwargs, packet = self.gpu, kwargs or {}, operation.overloadpacket
        inputs = list(_tensors([*args, *kwargs.values()]))
        held = [gpu.holds(one) for one in inputs]
        if not any(held):
            return operation(*args, **kwargs)
        name = operation.name().removeprefix("aten::")
        if (kernel := kernel_on_mps(name)) is None:
            raise Refused(f"{name} has no kernel for mps")
        if kernel == "composite" and packet is not aten.to:
            with self:
                return gpu.take(operation.decompose(*args, **kwargs))
        if packet not in _MIXING and any(one.ndim and not gpu.holds(one) for one in inputs):
            raise Refused(f"{name} is given tensors on mps and on the CPU")
        result = _METAL.get(packet, operation)(*args, **kwargs)
        if any(one.dtype == torch.float64 for one in _tensors([result, inputs])):
            raise Refused(f"{name} uses float64, which mps lacks")
        gpu.calls.append((packet, [one.shape for one in inputs]))
        if packet in gpu.faults:
            result = gpu.faults[packet](result)
        return result if packet is aten.copy_ else gpu.take(result)
