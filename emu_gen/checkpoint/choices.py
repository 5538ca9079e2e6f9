"""Which of the known models fit this machine. It needs no network and no file."""

import math

import vq_decoder
from emu_gen.checkpoint import layout, memory
from emu_gen.checkpoint.fitting import Fitter
from emu_gen.families.catalog import KNOWN_MODELS, KnownModel
from emu_gen.model.placement import place
from emu_gen.options import ModelOptions
from vq_decoder.memory import weight_bytes


def parameters(model: KnownModel) -> int:
    return sum(math.prod(shape) for shape, _ in layout.released_tensors(model.config).values())


def download_bytes(model: KnownModel) -> int:
    """The weights in bfloat16, and the VQ network."""
    return 2 * parameters(model) + weight_bytes(vq_decoder.EMU35)


def options_that_fit(model: KnownModel, task: str, options: ModelOptions) -> dict[str, int]:
    """Flags to add to `options` for a usual request, mildest first, and the bytes it then needs.

    The flags are "" where it fits as it is. The result is empty where nothing makes it fit.
    """
    placement = place(options)
    demand = memory.usual_demand(task, placement.on_gpu, family=model.family)
    fitter = Fitter(model.hub_id, model.config, vq_decoder.EMU35)
    verdict = fitter.judge(placement, demand, memory.share(placement), options.offload is None)
    return {"": verdict.need.total} if verdict.fits else verdict.remedies


def best_instead(model: KnownModel, task: str, options: ModelOptions) -> tuple[str, str] | None:
    """Where `model` does not fit as it is: the name of a model that does, and the flags to add.

    On a GPU the same model comes first, if it fits at its full size. On a CPU the smallest does,
    because a larger one takes hours.
    """
    own = options_that_fit(model, task, options)
    if "" in own:
        return None
    smallest = min((one for one in KNOWN_MODELS if task in one.family.tasks), key=parameters)
    choices = [(model.name, flags) for flags in own]
    if parameters(smallest) < parameters(model):
        smaller = [(smallest.name, flags) for flags in options_that_fit(smallest, task, options)]
        choices = choices + smaller if place(options).on_gpu else smaller + choices
    return min(choices, key=lambda choice: "--size" in choice[1], default=None)
