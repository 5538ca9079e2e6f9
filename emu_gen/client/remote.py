"""`RemotePipeline`: the methods of `Pipeline` that a front end needs, served over HTTP."""

import os
from collections.abc import Callable, Collection, Generator, Hashable
from typing import Any

from PIL.Image import Image

from emu_gen.client.connection import ServerConnection
from emu_gen.client.messages import RemoteAnswer, to_fields
from emu_gen.errors import InputError, OptionError
from emu_gen.families.catalog import known_model
from emu_gen.io import values
from emu_gen.media.pictures import name_of
from emu_gen.options import OPTIONS, ModelOptions
from emu_gen.pipeline.events import Done, Event, Result
from emu_gen.request import Encoded, Request


class RemotePipeline:
    """Sends one HTTP request at a time. Requests whose seeds count up share one, as its `n`."""

    first_plan = None  # the server resolves requests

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
            self._model = self._connection.describe_model()
        except BaseException:
            self._connection.close()
            raise
        self.name: str = self._model.id
        self.batch_size = min(self._model.options["batch_size"], self._model.limits["n"])
        self.passes = 0
        self.seconds = {"load": 0.0, "prefill": 0.0, "sample": 0.0, "decode": 0.0}
        self._answers: dict[Hashable, RemoteAnswer] = {}  # the unfinished ones
        # Of the HTTP request that is open: its events, its answers in order, and their results.
        self._events: Generator[dict[str, Any], None, None] | None = None
        self._sent: list[RemoteAnswer] = []
        self._results: list[Result] = []

    def check(self, options: ModelOptions, replayed: Collection[str] = ()) -> None:
        """Refuses each model option that the server is not known to run with.

        `replayed` names those that come from a picture, which the user cannot leave out.
        """
        actual = self._model.options | {"model": self.name}
        remedy = "Leave the option out, or give it to `emu-gen serve`."
        for name in OPTIONS:
            if (wanted := getattr(options, name)) is None:
                continue
            if name not in actual:
                raise OptionError(name, f"a server fixes this when it starts. {remedy}")
            if not _matches(name, wanted, actual[name]):
                found = str(actual[name]).lower() if name != "model" else self.name
                if name in replayed:
                    remedy = (
                        f"To replay the picture anyway, add --{name.replace('_', '-')} {found}."
                    )
                raise OptionError(name, f"the server runs with {found}, not {wanted}. {remedy}")

    @property
    def active(self) -> int:
        return len(self._answers)

    def submit(self, request: Request, key: Hashable) -> Hashable:
        self._answers[key] = RemoteAnswer(key, request.seeded())
        return key

    def step(self) -> list[Event]:
        """Waits for the server's next event. A failure is raised, and ends the HTTP request."""
        if not self._answers:
            return []
        if self._events is None:
            self._events = self._send()
        try:
            message = next(self._events, None)
        except InputError as error:
            raise _with_file_names(error, self._sent[0].request) from None
        if message is None:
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
        extra = {"n": len(self._sent), "tokens": True, "previews": self._previews}
        return self._connection.answers(
            to_fields(first.request) | extra, self._model.limits["body_bytes"]
        )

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


def _matches(option: str, wanted: Any, actual: Any) -> bool:
    if option == "model":  # The server names a folder by its last part alone.
        folder = os.path.basename(os.path.abspath(values.path(wanted)))  # noqa: PTH100, PTH119
        hub_id = known.hub_id if (known := known_model(wanted)) else wanted
        return hub_id.lower() == actual.lower() or folder == actual
    return wanted == actual or (option == "device" and wanted == actual.partition(":")[0])


def _with_file_names(error: InputError, request: Request) -> InputError:
    """The server knows a reference only as "image 1", and no file name for the mask."""
    if isinstance(error, OptionError) and error.option == "mask" and request.mask is not None:
        return OptionError("mask", str(error.cause).replace("the mask", name_of(request.mask), 1))
    for number, reference in enumerate(request.images, 1):
        if not isinstance(reference, Encoded) and str(error).startswith(label := f"image {number}"):
            return InputError(name_of(reference) + str(error).removeprefix(label))
    return error
