"""Which fast paths a placement can take. Each is used only once it has passed its trial.

The trials write to the start of the cache, so they run before any job does.
"""

import logging
from collections.abc import Collection, Sequence
from functools import partial

from emu_gen.engine import trials
from emu_gen.engine.cpu_check import require_the_cpus_results
from emu_gen.engine.forward import Forward
from emu_gen.engine.graphs import Graphs
from emu_gen.engine.sampling import PLAIN, SamplingKernels
from emu_gen.model.compiled import CompiledLayer
from emu_gen.model.cpu.processor import has_fused_kernels
from emu_gen.model.placement import Placement
from vq_decoder.compiling import use_disk_cache
from vq_decoder.trial import Verdict, attempt

log = logging.getLogger("emu_gen")

KERNEL, COMPILED, GRAPHS = "attention kernel", "compiled layer", "CUDA graphs"
SAMPLING, CPU_KERNELS = "sampling kernel", "CPU kernels"


def wanted(placement: Placement) -> list[str]:
    suits = {
        KERNEL: placement.suits_attention_kernel,
        SAMPLING: placement.kind.triton,
        CPU_KERNELS: has_fused_kernels(placement),
        COMPILED: placement.compile,
        GRAPHS: placement.kind.graphs and placement.suits_attention_kernel,
    }
    return [name for name in suits if suits[name]]


def switch_on(forward: Forward, names: Collection[str]) -> list[Verdict]:
    """Tries the named paths, each with those before it that passed."""
    if forward.placement.kind.experimental:  # It has no fast paths, and its plain one is on trial.
        return [require_the_cpus_results(forward.model.config, forward.placement)]
    if not names:
        return []
    if {KERNEL, SAMPLING, COMPILED} & set(names):
        use_disk_cache()  # Triton's own cache follows it
    forward.reserve(trials.SLOTS)
    return [_try(forward, name) for name in _TRIALS if name in names]


def sampling_kernels(verdicts: Sequence[Verdict]) -> SamplingKernels:
    passed = {verdict.name for verdict in verdicts if verdict.passed}
    if SAMPLING in passed:
        return _triton_sampling()
    return _cpu_sampling() if CPU_KERNELS in passed else PLAIN


def _triton_sampling() -> SamplingKernels:
    from emu_gen.engine.sampling_kernel import best_of_blocks  # Triton may be missing

    return SamplingKernels(best_of_blocks=best_of_blocks)


def _cpu_sampling() -> SamplingKernels:
    from emu_gen.model.cpu.top_k import top_k  # llvmlite may be missing

    return SamplingKernels(top_k=top_k)


def _try(forward: Forward, name: str) -> Verdict:
    before = forward.kernel, forward.cpu_kernels, forward.compiled, forward.graphs
    verdict = attempt(name, partial(_TRIALS[name], forward))
    if forward.compiled is not None and forward.compiled.failure:
        verdict = Verdict(name, False, forward.compiled.failure)  # it has logged the cause
    elif not verdict.passed:
        log.warning("Not using the %s (%s). Passes will be slower.", name, verdict.detail)
    if not verdict.passed:
        forward.kernel, forward.cpu_kernels, forward.compiled, forward.graphs = before
    return verdict


def _try_kernel(forward: Forward) -> tuple[bool, str]:
    forward.kernel = True
    return trials.judge(trials.attention_kernel(forward))


def _try_sampling(forward: Forward) -> tuple[bool, str]:
    return trials.judge(trials.noise(forward, _triton_sampling().best_of_blocks))


def _try_cpu_kernels(forward: Forward) -> tuple[bool, str]:
    size = forward.model.config.head_size
    if size < 16 or size.bit_count() > 1:
        return False, "they need a head size that is a power of two, and at least 16"
    forward.cpu_kernels = True
    return trials.judge(
        trials.cpu_attention(forward)
        + trials.layer(forward)
        + trials.top_k(forward, _cpu_sampling().top_k)
    )


def _try_compiled(forward: Forward) -> tuple[bool, str]:
    forward.compiled = CompiledLayer(forward.placement.max_autotune)
    return trials.judge(trials.layer(forward))


def _try_graphs(forward: Forward) -> tuple[bool, str]:
    if not forward.kernel:
        return False, "they need the attention kernel"
    return trials.judge(trials.graphs(forward, Graphs()))


_TRIALS = {
    KERNEL: _try_kernel,
    SAMPLING: _try_sampling,
    CPU_KERNELS: _try_cpu_kernels,
    COMPILED: _try_compiled,
    GRAPHS: _try_graphs,
}
