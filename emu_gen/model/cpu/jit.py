"""Compiles a kernel for this processor, and runs it on torch's threads."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from llvmlite import binding, ir
from torch import Tensor

from emu_gen.model.cpu import openmp, processor
from emu_gen.model.cpu.language import ADDRESS, F32, I8, I16, I32, I64, Builder, Pointer, Value
from emu_gen.model.cpu.processor import InstructionSet

_ELEMENTS = {
    torch.float32: F32,
    torch.bfloat16: I16,
    torch.int8: I8,
    torch.uint8: I8,
    torch.int32: I32,
    torch.int64: I64,
}
_compiling = threading.Lock()


class _MachineCode(NamedTuple):
    address: ctypes.c_void_p
    engine: Any  # it owns the memory at that address


class Kernel:
    """Decorates a function that emits code, much as `triton.jit` does.

    The function is given a `Builder`, then a `Pointer` for each tensor and a `Value` for each
    integer. Keyword arguments are constants. It is compiled once for each set of constants and
    dtypes. Nothing checks bounds: the caller answers for the tensors' shapes.
    """

    def __init__(self, emit: Callable[..., None]) -> None:
        self._emit = emit
        self._variants: dict[tuple[object, ...], _MachineCode] = {}

    def __call__(self, *arguments: Tensor | int, **constants: object) -> None:
        dtypes: list[torch.dtype | None] = []
        words = []
        for argument in arguments:
            if isinstance(argument, int):
                dtypes.append(None)
                words.append(argument)
            elif argument.is_contiguous() and argument.is_cpu:
                dtypes.append(argument.dtype)
                words.append(argument.data_ptr())
            else:
                raise ValueError("A CPU kernel needs contiguous tensors in host memory.")
        instructions = processor.instruction_set()
        assert instructions is not None
        key = (instructions.name, *dtypes, *constants.items())
        if key not in self._variants:
            with _compiling:
                if key not in self._variants:
                    source = self.source(instructions, dtypes, constants)
                    self._variants[key] = _compile(source, instructions)
        openmp.run(self._variants[key].address, struct.pack(f"{len(words)}q", *words))

    def source(
        self,
        instructions: InstructionSet,
        dtypes: Sequence[torch.dtype | None],
        constants: dict[str, object],
    ) -> str:
        """LLVM's text for a function that reads its arguments from a table of 64-bit words."""
        module = ir.Module()
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ADDRESS]), "kernel")
        code = Builder(function, instructions)
        arguments: list[Pointer | Value] = []
        for index, dtype in enumerate(dtypes):
            word = Pointer(code, function.args[0], I64) + index
            if dtype is None:
                arguments.append(word.load())
            else:
                arguments.append(Pointer(code, word.view(ADDRESS).load().ir, _ELEMENTS[dtype]))
        self._emit(code, *arguments, **constants)
        code.ir.ret_void()
        return str(module)


def _compile(source: str, instructions: InstructionSet) -> _MachineCode:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    for name, address in openmp.addresses().items():
        binding.add_symbol(name, address)
    features = ",".join(f"+{feature}" for feature in instructions.features)
    machine = binding.Target.from_default_triple().create_target_machine(
        features=features, opt=2, jit=True
    )
    module = binding.parse_assembly(source)
    module.verify()
    # The kernels are unrolled and vectorised as they are written, so few passes are needed.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return _MachineCode(ctypes.c_void_p(engine.get_function_address("kernel")), engine)
