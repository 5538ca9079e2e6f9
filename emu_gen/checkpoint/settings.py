"""A model's own defaults, from the `emu_gen.json` beside its `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from emu_gen import request
from emu_gen.checkpoint.source import CheckpointProblems, ModelSource, check_version
from emu_gen.errors import InputError
from emu_gen.io import values
from emu_gen.io.option_names import by_option_name, option_name
from emu_gen.messages import Message
from emu_gen.tasks import TASKS

SETTINGS_FILE = "emu_gen.json"
FORMAT_VERSION = 1
ANY_WORD = "*"  # among `words`: the model was taught more, which are not listed
_PER_REQUEST = ("prompt", "image", "images", "mask", "extend", "keep_size", "task", "logprobs")
_USERS_OWN = ("mask_mode", "embed_references")  # A model must not make pictures hold their sources.
_OPTIONS = [name for name in request.OPTIONS if name not in _PER_REQUEST + _USERS_OWN]


@dataclass(frozen=True)
class ModelSettings:
    defaults: Mapping[str, Any] = field(default_factory=dict)  # request options, for every task
    tasks: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # and for one task
    size_digits: int = 2  # in each side of a size that the model chooses
    words: tuple[str, ...] = ()  # all that a small model knows. Empty: it knows any
    examples: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # prompts, by task
    # Options of `emu-gen train`, under "lora" and under "full", and of `distill`, under its name.
    training: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def defaults_for(self, task: str) -> dict[str, Any]:
        return {**self.defaults, **self.tasks.get(task, {})}


def read_settings(source: ModelSource) -> ModelSettings:
    if SETTINGS_FILE not in source.files:
        return ModelSettings()
    where, stored = source.where(SETTINGS_FILE), source.read_json(SETTINGS_FILE)
    check_version(where, stored.pop("format_version", None), FORMAT_VERSION)
    read, problems = {}, []
    for key, value in stored.items():
        try:
            name = option_name(key, [one.name for one in fields(ModelSettings)])
            read[name] = _READERS[name](value)
        except (InputError, ValueError) as error:
            cause = error.message if isinstance(error, InputError) else str(error)
            problems.append(Message(f"{where}: {key}: ", cause))
    if problems:
        raise CheckpointProblems(*problems)
    return ModelSettings(**read)


def _mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"must hold keys and values, not {value!r}")
    return value


def _list(value: Any) -> tuple[Any, ...]:
    if not isinstance(value, list):
        raise ValueError(f"must be a list, not {value!r}")
    return tuple(value)


def _options(value: Any) -> dict[str, Any]:
    return request.check_options(by_option_name(_mapping(value), _OPTIONS, request.Request))


def _by_task(read: values.Reader) -> values.Reader:
    return lambda value: {values.one_of(TASKS)(k): read(v) for k, v in _mapping(value).items()}


_READERS: dict[str, values.Reader] = {
    "defaults": _options,
    "tasks": _by_task(_options),
    "size_digits": values.whole(1, 3),
    "words": lambda value: tuple(map(values.text, _list(value))),
    "examples": _by_task(_list),
    "training": lambda value: {
        values.one_of(("lora", "full", "distill"))(k): _mapping(v)
        for k, v in _mapping(value).items()
    },
}
