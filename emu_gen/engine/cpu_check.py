"""The check of a device whose plain path is not yet trusted: it must compute what the CPU does.

The layer has the model's heads, a small width and noise for weights. So each device can quantise
it for itself, which is then checked too, and the CPU needs only a moment.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from emu_gen.engine import trials
from emu_gen.engine.forward import Forward
from emu_gen.engine.sampling import Sampling, gumbel, noise_key, sample
from emu_gen.engine.trials import Comparison, Tolerance, compare
from emu_gen.engine.work import Feed
from emu_gen.errors import EmuError
from emu_gen.messages import Option
from emu_gen.model.config import ModelConfig
from emu_gen.model.linear import Dense, make_linear
from emu_gen.model.lowbit.formats import dequantize, quantize
from emu_gen.model.placement import Placement
from emu_gen.model.transformer import Transformer
from vq_decoder.trial import Verdict, attempt

NAME = "comparison with the CPU"
_CODES = 256
# A prompt, then one token, then a window beside a wavefront: three shapes of mask and product.
_PASSES = (
    [Feed(range(40), 1, 0), Feed(range(40, 43), 100, 0)],
    [Feed([7], 1, 40)],
    [Feed(range(5), 1, 41), Feed(range(4), 100, 3, [900, 3, 4000, 60])],
)


def require_the_cpus_results(config: ModelConfig, placement: Placement) -> Verdict:
    def trial() -> tuple[bool, str]:
        return trials.judge(_layer(config, placement) + _sampler(config, placement.device))

    if not (verdict := attempt(NAME, trial)).passed:
        raise EmuError(
            f"this GPU does not give the CPU's results with torch {torch.__version__} "
            f"({verdict.detail}). Use ",
            Option("device", "cpu"),
            ", or another release of torch.",
        )
    return verdict


def _layer(config: ModelConfig, placement: Placement) -> list[Comparison]:
    small = {"vocab_size": 2 * _CODES, "codebook_size": _CODES, "width": 128, "feed_forward": 256}
    config = replace(config, layers=1, vertical_layers=0, vertical_start=0, **small)
    on_cpu = Placement(torch.device("cpu"), torch.float32, kv_cache=placement.kv_cache)
    found, expected = (_logits(config, one, placement.quantize) for one in (placement, on_cpu))
    return [compare("a layer's logits", found, expected, Tolerance(0.03, 0.1))]


def _logits(config: ModelConfig, placement: Placement, scheme: str | None) -> Tensor:
    """[tokens, codes], on the CPU. An unquantised placement gets the values that `scheme` keeps."""
    model, generator = Transformer(config), torch.Generator().manual_seed(0)
    for name, hollow in list(model.named_buffers()):
        noise = torch.randn(hollow.shape, generator=generator)
        path, _, attribute = name.rpartition(".")
        if isinstance(owner := model.get_submodule(path), Dense):
            weight, head = noise * noise.shape[1] ** -0.5, path in config.head_shapes()
            if scheme and not placement.quantize:
                weight = dequantize(quantize(weight, scheme, head=head))
            model.set_submodule(path, make_linear(weight, placement, head=head))
        else:  # The embedding is small, so that it does not hide what attention adds.
            weight = noise / 8 + (noise.ndim == 1)
            setattr(owner, attribute, weight.to(placement.device, placement.dtype))
    forward = Forward(model, placement)
    forward.reserve(128)
    return torch.cat([model.code_logits(forward(feeds)).cpu() for feeds in _PASSES])


def _sampler(config: ModelConfig, device: torch.device) -> list[Comparison]:
    """The noise needs products of 64-bit integers that wrap around, and a precise logarithm."""
    width = config.codebook_size
    keys = torch.tensor([noise_key(0, position) for position in range(4)])
    ids = torch.arange(width)
    scores = torch.randn(len(keys), width, generator=torch.Generator().manual_seed(0))
    noise = gumbel(keys.to(device), ids.to(device)).cpu()
    found = [trials.compare_scores("the sampler's noise", noise, gumbel(keys, ids))]
    for top_k in (width // 25 + 1, width):
        draw = partial(sample, sampling=Sampling(top_k))
        drawn = draw(scores.to(device), keys.to(device)).cpu()
        found.append(trials.compare_ids(drawn, draw(scores, keys)))
    return found
