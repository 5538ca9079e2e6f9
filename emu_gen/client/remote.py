"""`RemotePipeline`: the methods of `Pipeline` that a front end needs, served over HTTP."""

import logging
import os
from collections.abc import Callable, Collection, Generator, Hashable
from dataclasses import replace
from typing import Any

from PIL.Image import Image

from emu_gen.client.connection import ServedModel, ServerConnection
from emu_gen.client.messages import RemoteAnswer
from emu_gen.errors import InputError, OptionError
from emu_gen.families.catalog import known_model
from emu_gen.io import values
from emu_gen.media.settings import PRECISION_OPTIONS, adapters_in, describe_adapters
from emu_gen.messages import Message, Option, Part
from emu_gen.options import OPTIONS, Lora, ModelOptions
from emu_gen.pipeline.events import Done, Event, Result
from emu_gen.request import Request

log = logging.getLogger("emu_gen")


class RemotePipeline:
    """Sends one HTTP request at a time. Requests whose seeds count up share one, as its `n`."""

    def __init__(
        self,
        url: str,
        key: str | None = None,
        previews: bool = False,
        on_wait: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_wait` is called now and then while the server is silent. It may raise, to stop."""
        self._connection, self._previews = ServerConnection(url, key, on_wait), previews
        try:
            self._model, *self._adapted = self._connection.describe_models()
        except BaseException:
            self._connection.close()
            raise
        self.name: str = self._model.id  # of the loaded model, whichever adapter is chosen
        self.batch_size = min(self._model.options["batch_size"], self._model.limits["n"])
        self._uses_server_defaults = True
        self.passes = 0
        self.seconds = {"load": 0.0, "prefill": 0.0, "sample": 0.0, "decode": 0.0}
        self._answers: dict[Hashable, RemoteAnswer] = {}  # the unfinished ones
        # Of the HTTP request that is open: its events, its answers in order, and their results.
        self._events: Generator[dict[str, Any], None, None] | None = None
        self._sent: list[RemoteAnswer] = []
        self._results: list[Result] = []

    def check(self, options: ModelOptions) -> None:
        """Refuses each model option that the server is not known to run with.

        `model`, or else `lora`, may choose one of the adapters that the server offers.
        """
        has_merged, model, lora = bool(self._model.adapters), options.model, options.lora
        named = [one for one in self._adapted if model and _is_called(model, one.id)]
        if named:
            self._model, options = named[0], replace(options, model=None)
        elif lora:
            self._choose(lambda one: _has_adapters(one, lora))
        remedy = Message("Leave the option out, or give it to `emu-gen serve`.", self._offer())
        for name in OPTIONS:
            if (wanted := getattr(options, name)) is None:
                continue
            if name not in ("model", "lora", *self._model.options):
                raise OptionError(name, "a server fixes this when it starts. ", remedy)
            self._require(name, wanted, remedy)
        if model and not lora and has_merged:
            log.warning("The server runs that model with the adapters %s.", self._shown("lora"))

    def _choose(self, suits: Callable[[ServedModel], bool]) -> None:
        self._model = next(filter(suits, (self._model, *self._adapted)), self._model)

    def _offer(self) -> Message:
        if not (names := ", ".join(one.id for one in self._adapted)):
            return Message()
        return Message(" ", Option("model"), f" can name one of the server's adapters: {names}.")

    def prepare_replay(self, made_with: dict[str, Any], given: Collection[str]) -> None:
        """Refuses unless the server runs the model as a picture's `Settings.model` describes it.

        `given` names the options that the user chose in place of the picture's.
        """
        self._uses_server_defaults = False  # A picture lists every option that was set.
        anyway = "To replay the picture anyway, add "
        stored = {name: made_with.get(name) for name in PRECISION_OPTIONS}
        for name, wanted in ({"model": str(made_with.get("name"))} | stored).items():
            if name not in given:
                self._require(name, wanted, anyway, Option(name, self._shown(name)), ".")
        # As without a server, naming the model does without the picture's adapters.
        any_model = Option("model", self.name)
        if "model" not in given and made_with.get("vq") != self._model.vq:
            cause = "the server has another VQ network than the picture was made with. "
            raise InputError(cause, anyway, any_model, ".")
        if "lora" in given or self._model in self._adapted:
            return
        theirs, ours = _digests(adapters_in(made_with)), self._model.adapters
        if "model" not in given:
            self._choose(lambda one: _digests(one.adapters) == theirs)
        if ("model" in given and not ours) or _digests(self._model.adapters) == theirs:
            return
        options = [Option("lora", str(one)) for one in _loras(self._model)] or [any_model]
        raise OptionError(
            "lora",
            f"the server runs with {describe_adapters({'lora': ours}) or 'no adapter'}, and the "
            f"picture was made with {describe_adapters(made_with) or 'none'}. {anyway}",
            Message.joined(" ", options),
            ".",
            self._offer(),
        )

    def _shown(self, option: str) -> str:
        """The server's value, as the option would be written."""
        if option == "lora":
            return ", ".join(map(str, _loras(self._model))) or "no adapter"
        return self.name if option == "model" else str(self._model.options[option]).lower()

    def _require(self, option: str, wanted: Any, *remedy: Part) -> None:
        if option == "model":
            matches = _is_called(wanted, self.name)
        elif option == "lora":
            matches = _has_adapters(self._model, wanted)
            wanted = ", ".join(map(str, wanted))
        else:
            actual = self._model.options[option]
            matches = wanted in (actual, actual.partition(":")[0] if option == "device" else actual)
        if not matches:
            found, asked = self._shown(option), "none" if wanted is None else str(wanted)[:200]
            raise OptionError(option, f"the server runs with {found}, not {asked}. ", *remedy)

    @property
    def active(self) -> int:
        return len(self._answers)

    def submit(self, request: Request, key: Hashable) -> Hashable:
        request.check_leaves_process("through a server")
        self._answers[key] = RemoteAnswer(key, request.seeded())
        return key

    def step(self) -> list[Event]:
        """Waits for the server's next event. A failure is raised, and ends the HTTP request."""
        if not self._answers:
            return []
        if self._events is None:
            self._events = self._send()
        if (message := next(self._events, None)) is None:
            raise self._connection.lost("the reply is cut off")
        answer = self._sent[message["answer"]]
        if answer.key not in self._answers or (event := answer.read(message)) is None:
            return []
        if isinstance(event, Done):
            self._results.append(event.result)
            self.cancel(event.key)
        return [event]

    def _send(self) -> Generator[dict[str, Any], None, None]:
        first, *others = self._answers.values()
        self._sent = [first]
        for index, other in enumerate(others[: self.batch_size - 1], 1):
            if other.request != first.request.variant(index):
                break
            self._sent.append(other)
        extra: dict[str, Any] = {"n": len(self._sent), "tokens": True, "previews": self._previews}
        extra |= {"model": self._model.id, "server_defaults": self._uses_server_defaults}
        return self._connection.answers(first.request, extra, self._model.limits["body_bytes"])

    def tokens(self, key: Hashable) -> list[int]:
        """Up to the last row or the last text that has arrived."""
        return list(self._answers[key].tokens) if key in self._answers else []

    def preview(self, key: Hashable) -> Image | None:
        return self._answers[key].take_preview() if key in self._answers else None

    def cancel(self, key: Hashable) -> list[int]:
        """The server stops once every answer of the HTTP request is cancelled or done."""
        answer = self._answers.pop(key, None)
        if self._events is not None and not any(one.key in self._answers for one in self._sent):
            self._events.close()
            self._count(self._results)
            self._events, self._results = None, []
        return answer.tokens if answer else []

    def _count(self, results: list[Result]) -> None:
        """The answers of one request share their passes, so the longest stands for them all."""
        self.passes += max((result.passes for result in results), default=0)
        for phase in ("prefill", "sample"):
            self.seconds[phase] += max((result.seconds[phase] for result in results), default=0)
        self.seconds["decode"] += sum(result.seconds["decode"] for result in results)

    def close(self) -> None:
        for key in list(self._answers):
            self.cancel(key)
        self._connection.close()


def _is_called(source: str, name: str) -> bool:
    """`source` is a hub id or a folder. The server names a folder by its last part alone."""
    folder = os.path.basename(os.path.abspath(values.path(source)))  # noqa: PTH100, PTH119
    hub_id = known.hub_id if (known := known_model(source)) else source
    return hub_id.lower() == name.lower() or folder == name


def _loras(model: ServedModel) -> list[Lora]:
    return [Lora(one["name"], one["scale"]) for one in model.adapters]


def _has_adapters(model: ServedModel, wanted: Collection[Lora]) -> bool:
    return len(wanted) == len(model.adapters) and all(
        any(one.scale == scale and _is_called(one.source, name) for one in wanted)
        for name, scale in _loras(model)
    )


def _digests(adapters: list[dict[str, Any]]) -> list[str]:
    """A renamed copy of an adapter has the same digest."""
    return sorted(f"{one.get('digest')} {one.get('scale')}" for one in adapters)
