"""Testing Triton kernels without a GPU, by calling their real launchers.

    with interpreted():                    # launches run on CPU tensors
        result = launcher(x)

    with compiled_for(90) as kernels:      # launches compile for sm_90, and do not run
        launcher(x.to("meta"))             # so real shapes cost nothing

Triton reads TRITON_INTERPRET when a kernel is defined, which would fix one mode for the whole
process. These switch at each launch instead, so both kinds of test, and real launches on a GPU,
share a process. Leave the variable unset. Kernels under `triton.autotune` are not supported.

The interpreter computes with numpy, which has no bfloat16: loads, stores and casts work (a cast
from float32 truncates), but `tl.dot` and arithmetic on bfloat16 values do not.
"""

import importlib
import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from emu_gen.model.devices import CUDA, KINDS, ROCM

# The most shared memory, in bytes, that one block may ask for.
SHARED_MEMORY = {75: 65_536, 80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 120: 101_376}
SHARED_MEMORY |= {"gfx1100": 65_536, "gfx942": 65_536}
AMD = ("gfx1100", "gfx942")  # a Radeon RX 7900 and an MI300
ARCHITECTURES = (80, 86, 89, 90, 120)  # on which Triton has tensor cores


@contextmanager
def interpreted():
    """Run every launch under Triton's interpreter. Yields the names of the kernels launched."""
    triton = pytest.importorskip("triton")
    import triton.language as tl
    from triton.runtime import interpreter

    # The engine imports this on first use, and below its kernels would stay interpreted for good.
    importlib.import_module("emu_gen.model.kernels.attention")
    launched = []

    def launch(kernel, *args, **kwargs):
        launched.append(kernel.__name__)
        return interpreter.InterpretedFunction(kernel.fn).run(*args, **kwargs)

    def call(kernel, *args, **kwargs):
        return interpreter.InterpretedFunction(kernel.fn).rewrite()(*args, **kwargs)

    def patch_whole_language(function):
        # The interpreter swaps out the builtins that a function sees, and restores them for
        # kernels only. Those seen by helpers such as `tl.sum` would stay, and break compiling.
        return patch_language(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))

    patch_language = interpreter._patch_lang
    with (
        patch.dict(os.environ, TRITON_INTERPRET="1"),
        patch.object(triton.JITFunction, "run", launch),
        patch.object(triton.JITFunction, "__call__", call),
        patch.object(interpreter, "_patch_lang", patch_whole_language),
    ):
        yield launched
    assert launched, "no Triton kernel was launched"


@contextmanager
def compiled_for(architecture):
    """Compile every launch for one architecture, specialised on its arguments as on a GPU.

    Fails if a kernel needs more shared memory than the card has. Yields the compiled kernels.
    """
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    is_amd = architecture in AMD
    target = GPUTarget(
        "hip" if is_amd else "cuda", architecture, 64 if architecture == "gfx942" else 32
    )
    backend = make_backend(target)
    kernels = []

    def build(kernel, *args, grid, warmup, **kwargs):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
        built = triton.compile(ASTSource(kernel, *source), target=target, options=options.__dict__)
        needed, available = built.metadata.shared, SHARED_MEMORY[architecture]
        assert needed <= available, f"{built.name} needs {needed} bytes on {architecture}"
        kernels.append(built)
        return built

    with (
        patch.object(triton.JITFunction, "run", build),
        patch.dict(KINDS, cuda=ROCM if is_amd else CUDA),
    ):
        yield kernels
    assert kernels, "no Triton kernel was launched"
