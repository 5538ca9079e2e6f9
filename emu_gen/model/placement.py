"""Where the model runs and in which precision, with every default resolved."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import torch

from emu_gen.errors import OptionError
from emu_gen.io import torchrun
from emu_gen.io.windows import IS_WINDOWS
from emu_gen.messages import Option
from emu_gen.model.devices import KINDS, DeviceKind, default_dtype, triton_has_tensor_cores
from emu_gen.model.drivers import why_no_card, why_no_kernels
from emu_gen.options import ModelOptions

log = logging.getLogger("emu_gen")


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype  # of activations, norms, and weights that are not quantised
    quantize: str | None = None
    kv_cache: str | None = None
    compile: bool = False
    max_autotune: bool = False
    offload: bool = False  # the embedding table and the idle VQ wait in host memory
    ranks: int = 1  # the processes that hold the model together
    rank: int = 0  # which of them this is. The first has the VQ network too

    @property
    def kind(self) -> DeviceKind:
        return KINDS[self.device.type]

    @property
    def suits_attention_kernel(self) -> bool:
        return self.kind.triton and triton_has_tensor_cores(self.device)

    @property
    def embedding_dtype(self) -> torch.dtype:
        """In float32 the table would be nearly as large as the rest of a quantised 4B model."""
        saves_memory = self.dtype == torch.float32 and self.quantize and not self.kind.own_memory
        return torch.bfloat16 if saves_memory else self.dtype

    @property
    def sharers(self) -> int:
        """The ranks that draw on this device's memory."""
        return 1 if self.kind.own_memory else self.ranks


def place(options: ModelOptions) -> Placement:
    ranks = options.tensor_parallel or 1
    device = _own_device(options.device, ranks)
    kind = KINDS[device.type]
    dtype = getattr(torch, options.dtype) if options.dtype else default_dtype(device)
    if kind.experimental and ranks > 1:
        raise OptionError("tensor_parallel", f"{device.type} is one GPU. Leave it out.")
    if kind.experimental and (options.compile or options.max_autotune):
        name = "compile" if options.compile else "max_autotune"
        raise OptionError(name, f"{device.type} runs only the plain path. Leave it out.")
    if options.max_autotune and options.compile is False:
        raise OptionError("max_autotune", "tunes compiled code, and compiling is switched off")
    compiles = options.compile
    if compiles is None:
        compiles = kind.triton or bool(options.max_autotune)
    return Placement(
        device,
        dtype,
        options.quantize,
        options.kv_cache,
        compiles,
        bool(options.max_autotune),
        kind.own_memory and bool(options.offload),
        ranks,
    )


def _own_device(name: str | None, ranks: int) -> torch.device:
    """Ranks take the cards from the named one on. Under torchrun, each process has its own."""
    if IS_WINDOWS and ranks > 1:
        raise OptionError("tensor_parallel", "torch has no NCCL on Windows. Use 1, or WSL 2.")
    first = choose_device(name)
    if (launch := torchrun.launch()) is not None:
        launch.replica(ranks)
    if not KINDS[first.type].cuda_api:
        return first
    cards, is_named = torch.cuda.device_count(), ":" in (name or "")
    start = first.index if is_named or launch is None else 0
    if launch is None:
        if start + ranks > cards:
            powers = [2**n for n in range((cards - start).bit_length())]
            raise OptionError(
                "tensor_parallel",
                f"{ranks} ranks need a GPU each from cuda:{start} on, and {cards} "
                f"{'is' if cards == 1 else 'are'} visible. Use {either(powers)}.",
            )
        return first
    if ranks == 1 and (is_named or cards == 1):  # the user has placed this process
        return first
    if start + launch.local_size > cards:
        raise OptionError(
            "device",
            f"torchrun started {launch.local_size} processes on this node, and it has "
            f"{cards - start} GPUs for them. Lower --nproc-per-node.",
        )
    return torch.device("cuda", start + launch.local_rank)


def either(numbers: Iterable[int]) -> str:
    *others, last = map(str, numbers)
    return f"{', '.join(others)} or {last}" if others else last


def choose_device(name: str | None) -> torch.device:
    """An Apple GPU is never chosen unasked."""
    if name is None and not torch.cuda.is_available():
        _warn_of_unused_card()
        name = "cpu"
    name = "cuda" if name is None else name
    kind, colon, number = name.partition(":")
    if kind not in KINDS or (colon and not number.isdecimal()):
        raise OptionError("device", f"must be cpu, cuda, cuda:N or mps, not {name!r}")
    if kind == "cpu":
        return torch.device("cpu")
    cpu = Option("device", "cpu")
    if kind == "mps":
        if not torch.backends.mps.is_available():
            needs = "a Mac with Apple silicon and macOS 14 or later"
            raise OptionError("device", f"mps needs {needs}. Use ", cpu, ".")
        if colon and int(number):
            raise OptionError("device", f"no {name}: a Mac has one GPU")
        return torch.device("mps", 0)  # as its tensors report it
    if not torch.cuda.is_available():
        if cause := why_no_card():
            raise OptionError("device", cause)
        has_gpu_build = torch.version.cuda or torch.version.hip
        cause = "no GPU is visible" if has_gpu_build else "this torch is built without CUDA"
        other = Option("device", "mps") if torch.backends.mps.is_available() else cpu
        raise OptionError("device", f"{cause}. Use ", other, ".")
    index = int(number) if colon else torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        raise OptionError("device", f"no {name}: there are {torch.cuda.device_count()} GPUs")
    _warn_of_missing_kernels(card := torch.device("cuda", index))
    return card


@cache  # so that a process says it once
def _warn_of_unused_card() -> None:
    if cause := why_no_card():
        log.warning("Running on the CPU, because %s", cause)


@cache
def _warn_of_missing_kernels(card: torch.device) -> None:
    if cause := why_no_kernels(card):
        log.warning(cause)
