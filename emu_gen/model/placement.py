"""Where the model runs and in which precision, with every default resolved."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from emu_gen.errors import OptionError
from emu_gen.io import torchrun
from emu_gen.io.windows import IS_WINDOWS
from emu_gen.messages import Option
from emu_gen.model.devices import KINDS, DeviceKind, triton_has_tensor_cores
from emu_gen.options import ModelOptions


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
    if options.dtype:
        dtype = getattr(torch, options.dtype)
    elif kind.cuda_api:
        dtype = torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.half
    else:
        dtype = torch.float32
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
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, number = name.partition(":")
    if kind not in KINDS or (colon and not number.isdecimal()):
        raise OptionError("device", f"must be cpu, cuda or cuda:N, not {name!r}")
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "no GPU is visible" if torch.version.cuda else "this torch is built without CUDA"
        raise OptionError("device", f"{cause}. Use ", Option("device", "cpu"), ".")
    index = int(number) if colon else torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        raise OptionError("device", f"no {name}: there are {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", index)
