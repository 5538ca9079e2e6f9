"""The error for a model that does not fit, with the one remedy that it offers."""

from dataclasses import replace

from emu_gen.checkpoint.choices import Choice, best, choose, download_text, recommend
from emu_gen.checkpoint.fitting import Fitter, MemoryVerdict
from emu_gen.checkpoint.layout import count_parameters
from emu_gen.checkpoint.remedies import ModelDoesNotFitError
from emu_gen.checkpoint.source import size_text
from emu_gen.families.catalog import DEMO, default_model, known_model, short_name
from emu_gen.messages import Message, Option
from emu_gen.model.devices import device_name
from emu_gen.options import ModelOptions


def refusal(
    fitter: Fitter, verdict: MemoryVerdict, options: ModelOptions, is_usual: bool = False
) -> ModelDoesNotFitError:
    """`is_usual` says that no request fits, and that the verdict is on a usual one."""
    need, placement, what = verdict.need, verdict.placement, "this request"
    if is_usual:
        grid = verdict.demand.decode_grid
        what = "a {}×{} picture".format(*grid.pixels(fitter.vq_config.stride)) if grid else "text"
    if placement.ranks > 1:
        what += f" on each of {placement.ranks} ranks"
    parts = zip(("weights", "cache", "workspace", "VQ"), map(size_text, need), strict=False)
    advice = Message("No option makes it fit.")
    if choice := _instead(fitter, verdict, options, is_usual and options.model is None):
        more = f", and {download_text(choice.download)} to download" if choice.download else ""
        size = size_text(choice.remedy.total)
        advice = Message("It fits with ", choice.remedy.options, f" ({size}{more}).")
    elif fitter.name != DEMO:
        demo = Option("model", DEMO)
        others = Message("`emu-gen models` lists what fits here, and ", demo, " always does.")
        advice = Message(advice, " ", others)
    error = ModelDoesNotFitError(
        f"{short_name(fitter.name)} needs {size_text(need.total)} for {what} "
        f"({', '.join(' '.join(part) for part in parts)}), and "
        f"{device_name(placement.device)} has {size_text(verdict.available)} free.\n",
        advice,
    )
    error.remedy = choice.remedy if choice else None
    return error


def _instead(
    fitter: Fitter, verdict: MemoryVerdict, options: ModelOptions, any_model: bool
) -> Choice | None:
    """The same model with other options, or else the recommended one if that is smaller.

    With `any_model`, and without a card, the recommended one comes first.
    """
    free, demand, placement = verdict.available, verdict.demand, verdict.placement
    own = choose(fitter, options, free, demand)
    is_tied = options.revision or options.vq or options.lora or demand.adapter_weights
    is_known = known_model(options.model or default_model(demand.task))
    if is_tied or placement.ranks > 1 or not is_known:
        return own
    plain = replace(options, dtype=None, quantize=None, kv_cache=None)
    other = recommend(plain, free, demand)
    if other is None or not (any_model or _size(other.fitter) < _size(fitter)):
        return own
    # It names all that it depends on, since naming a model puts a saved choice aside.
    changes = {"model": short_name(other.fitter.name)}
    changes |= {"device": options.device} if options.device else {}
    changes |= {name: "none" for name, value in vars(options).items() if value != vars(plain)[name]}
    other = other._replace(
        remedy=other.remedy._replace(changes={**changes, **other.remedy.changes})
    )
    return other if any_model or not placement.kind.own_memory else best([own, other])


def _size(fitter: Fitter) -> int:
    return count_parameters(fitter.config)
