"""Which of the known models fit this machine. It needs no network and no file."""

import vq_decoder
from emu_gen.checkpoint import layout, memory
from emu_gen.checkpoint.fitting import Fitter
from emu_gen.checkpoint.remedies import Remedy
from emu_gen.families.catalog import KNOWN_MODELS, KnownModel
from emu_gen.model.placement import place
from emu_gen.options import ModelOptions
from vq_decoder.memory import weight_bytes


def parameters(model: KnownModel) -> int:
    return layout.count_parameters(model.config)


def download_bytes(model: KnownModel) -> int:
    """The weights in bfloat16, and the VQ network."""
    return 2 * parameters(model) + weight_bytes(vq_decoder.EMU35)


def options_that_fit(model: KnownModel, task: str, options: ModelOptions) -> tuple[Remedy, ...]:
    """What to add to `options` for a usual request, the preferred remedy first.

    Where it fits as it is, there is one, with no changes. Where nothing makes it fit, none.
    """
    placement = place(options)
    demand = memory.usual_demand(task, placement.kind.wide, family=model.family)
    room, may_offload = memory.share(placement), options.offload is None
    verdict = Fitter.of_known(model).judge(placement, demand, room, may_offload)
    return (Remedy({}, verdict.need.total),) if verdict.fits else verdict.remedies


def best_instead(model: KnownModel, task: str, options: ModelOptions) -> Remedy | None:
    """Where `model` does not fit as it is: a model that does, among the options to set.

    On a GPU the same model comes first, if it fits at its full size. On a CPU the smallest does,
    because a larger one takes hours.
    """
    own = options_that_fit(model, task, options)
    if own and not own[0].changes:
        return None
    smallest = min((one for one in KNOWN_MODELS if task in one.family.tasks), key=parameters)
    choices = [(model, remedy) for remedy in own]
    if parameters(smallest) < parameters(model):
        smaller = [(smallest, remedy) for remedy in options_that_fit(smallest, task, options)]
        choices = choices + smaller if place(options).kind.wide else smaller + choices
    named = (Remedy({"model": one.name, **changes}, total) for one, (changes, total) in choices)
    return min(named, key=lambda remedy: "size" in remedy.changes, default=None)
