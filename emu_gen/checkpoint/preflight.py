"""Every check that configs and headers allow, before a weight is read or downloaded."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from emu_gen.checkpoint import identify, layout, locate, vq
from emu_gen.checkpoint.adapter import Adapter, check_adapter, read_adapter
from emu_gen.checkpoint.adapter_config import CONFIG_FILE as ADAPTER_CONFIG
from emu_gen.checkpoint.adapter_config import WEIGHTS_FILE
from emu_gen.checkpoint.headers import Contents, StoredTensor, read_contents
from emu_gen.checkpoint.settings import ModelSettings, read_settings
from emu_gen.checkpoint.source import CheckpointProblems, ModelSource, problems_of
from emu_gen.defaults import overlay
from emu_gen.errors import CheckpointError, OptionError
from emu_gen.families import Family, recognise
from emu_gen.families.catalog import default_model, other_purpose
from emu_gen.messages import Message, Option
from emu_gen.model.config import ModelConfig
from emu_gen.options import ModelOptions
from emu_gen.stream.tokenizer import Tokenizer
from emu_gen.stream.vocabulary import Vocabulary
from vq_decoder import VQConfig

log = logging.getLogger("emu_gen")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model, its vocabulary and its VQ network, found to be whole and to belong together."""

    name: str  # a hub id, "demo" or a folder's base name: never a local path
    family: Family
    config: ModelConfig
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    vq_config: VQConfig
    scheme: str | None  # the quantisation that a converted folder is stored in
    settings: ModelSettings
    source: ModelSource
    vq_source: ModelSource
    vocabulary_file: Path
    raw_config: Mapping[str, Any] = field(repr=False)  # config.json as it is
    entries: Mapping[str, StoredTensor] = field(repr=False)
    adapters: tuple[Adapter, ...] = ()

    @property
    def is_converted(self) -> bool:
        """Stored under the transformer's own names, whether quantised or not."""
        return "emu_gen" in self.raw_config

    @property
    def shards(self) -> list[str]:
        return sorted({entry.file for entry in self.entries.values()})

    @property
    def parameters(self) -> int:
        return layout.count_parameters(self.config)

    def defaults(self, task: str) -> dict[str, Any]:
        """The family's request options for a task, overridden by the model's own."""
        return {**self.family.tasks[task], **self.settings.defaults_for(task)}

    def download_bytes(self) -> int:
        """What is still to be fetched."""
        vq_files = self.vq_source.absent(vq.weight_files(self.vq_source))
        adapters = [adapter.source.absent([WEIGHTS_FILE]) for adapter in self.adapters]
        absent = [self.source.absent(self.shards), vq_files, *adapters]
        return sum(size for files in absent for size in files.values())

    def download_folder(self) -> Path:
        return (self.source if self.source.absent(self.shards) else self.vq_source).download_folder

    def check_disk(self) -> None:
        if needed := self.download_bytes():
            from emu_gen.checkpoint.hub_cache import check_cache_space

            check_cache_space(self.name, needed, self.download_folder())

    def fetch(self) -> Path:
        """The model's folder on disk. The VQ network comes first: it is the quicker to fail."""
        self.check_disk()
        if self.download_bytes():
            self.fetch_vq()
        for adapter in self.adapters:
            adapter.source.fetch([WEIGHTS_FILE])
        return self.source.fetch(self.shards)

    def fetch_vq(self) -> Path:
        return vq.fetch(self.vq_source)


@contextmanager
def _gathering(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        problems += problems_of(error)


def inspect(options: ModelOptions, task: str = "t2i") -> Checkpoint:
    """Raises one CheckpointError that lists every problem. Downloads no weights."""
    problems: list[str] = []
    source = raw = None
    with _gathering(problems):
        opened = locate.open_source(options.model or default_model(task), "model", options)
        # A model of another kind is refused at once, since its other faults do not matter.
        source, raw = opened, identify.read_model_config(opened)

    contents, family = Contents(), None
    if source is not None and raw is not None:
        with _gathering(problems):
            contents = read_contents(source)
        family = recognise(raw, [*contents.entries, *(contents.unread or ())], source.name)

    path = tokenizer = vq_source = vq_config = None
    if source is not None or options.tokenizer is not None:
        with _gathering(problems):
            borrows = family is not None and family.borrows_vocabulary
            path = locate.vocabulary_file(options, source, borrows)
            tokenizer = Tokenizer.from_file(path)
    if source is not None or options.vq is not None:
        with _gathering(problems):
            vq_source = locate.vq_source(options, source)
            vq_config = vq.read_config(vq_source)
            problems += vq.find_problems(vq_source, vq_config)
    adapters, adapter_sources = [], []
    for name, scale in options.lora or ():
        with _gathering(problems):
            adapter_sources.append(locate.open_source(name, "lora", options))
            adapters.append(read_adapter(adapter_sources[-1], scale))
    if source is None or raw is None or family is None:
        raise CheckpointProblems(*problems)
    if ADAPTER_CONFIG in source.files and not any(map(source.is_same, adapter_sources)):
        problems.append(_model_or_adapter(source.where()))

    settings = ModelSettings()
    with _gathering(problems):
        settings = read_settings(source)
    if contents.unread is not None and (
        kind := identify.kind_of_tensors([*contents.entries, *contents.unread])
    ):
        raise CheckpointError(f"{source.where()} ", kind)
    vocabulary = None
    if tokenizer and path and vq_source and vq_config:
        with _gathering(problems):
            vocabulary = _agree(raw, tokenizer.vocabulary(vq_config.codebook_size), path, vq_source)
    codes = None if vocabulary is None else vocabulary.codebook_size
    problems += _model_problems(source, raw, family, contents, codes)
    scheme = _scheme(raw)
    if scheme and options.quantize not in (None, scheme):
        problems.append(
            Message(
                Option("quantize", options.quantize),
                f": {source.where()} is stored as {scheme}. Leave the option out, or use the "
                "released weights.",
            )
        )
    if problems:
        raise CheckpointProblems(*problems)
    assert tokenizer and path and vocabulary and vq_source and vq_config
    config = _config(raw, family, contents, vq_config.codebook_size)
    for adapter in adapters:
        with _gathering(problems):
            check_adapter(adapter, source.name, config, scheme)
    if problems:
        raise CheckpointProblems(*problems)
    if note := other_purpose(source.name, family):
        log.warning(note)
    return Checkpoint(
        name=source.name,
        family=family,
        config=config,
        tokenizer=tokenizer,
        vocabulary=vocabulary,
        vq_config=vq_config,
        scheme=scheme,
        settings=with_adapters(settings, adapters),
        source=source,
        vq_source=vq_source,
        vocabulary_file=path,
        raw_config=raw,
        entries=contents.entries,
        adapters=tuple(adapters),
    )


def with_adapters(settings: ModelSettings, adapters: Sequence[Adapter]) -> ModelSettings:
    """They add the words that they taught, and the lag that they were distilled for."""
    if settings.words:
        learnt = [word for adapter in adapters for word in adapter.words]
        settings = replace(settings, words=tuple(dict.fromkeys([*settings.words, *learnt])))
    lags = {adapter.lag: adapter.source.name for adapter in adapters if adapter.lag}
    if len(lags) > 1:
        listed = " and ".join(f"{name} for {lag}" for lag, name in lags.items())
        raise OptionError("lora", f"these were distilled for different lags: {listed}. Give one.")
    for lag in lags:
        settings = replace(settings, defaults=overlay(settings.defaults, {"lag": lag}))
    return settings


def _model_or_adapter(where: str) -> Message:
    """transformers would apply the adapter, though a script may have merged it in already."""
    return Message(
        f"{where} holds both a model and an adapter. To apply the adapter, add ",
        Option("lora", where),
        ". For the model alone, add ",
        Option("lora", f"{where}:0"),
        ", or move the adapter's files to another folder.",
    )


def _scheme(raw: Mapping[str, Any]) -> str | None:
    return raw.get("emu_gen", {}).get("quantize")


def _config(raw: Mapping[str, Any], family: Family, contents: Contents, codes: int) -> ModelConfig:
    config, start = ModelConfig.from_dict(raw, codes), raw.get("vertical_start_layer")
    if family.diagonal:
        return layout.with_vertical_branch(config, start, contents.entries, contents.unread or ())
    return config


def _model_problems(
    source: ModelSource,
    raw: Mapping[str, Any],
    family: Family,
    contents: Contents,
    codes: int | None,
) -> list[str]:
    scheme, is_converted = _scheme(raw), "emu_gen" in raw
    malformed = identify.malformed_keys(raw)
    where = source.where(identify.CONFIG_FILE)
    problems = [f"{where}: {one}" for one in malformed + identify.unsupported_keys(raw)]
    problems += contents.problems
    if malformed:
        return problems
    if not is_converted:  # these tensors do not depend on where the codes begin
        wanted = layout.released_tensors(_config(raw, family, contents, 0))
    else:
        try:
            wanted = layout.converted_tensors(_config(raw, family, contents, codes or 0), scheme)
        except OptionError as error:
            return [*problems, Message(f"{where}: ", error.cause)]
    found = contents.entries
    if family.diagonal:  # some keep the head of the model that they were trained from
        found = {name: one for name, one in found.items() if "lm_head." not in name}
    if is_converted and codes is None:  # the heads cannot be judged, and the reason is reported
        wanted = {name: one for name, one in wanted.items() if "_head." not in name}
        found = {name: one for name, one in found.items() if "_head." not in name}
    faults = layout.compare(found, wanted, contents.unread)
    return problems + [f"{source.where()}: {fault}" for fault in faults]


def _agree(
    raw: Mapping[str, Any], vocabulary: Vocabulary, path: Path, vq_source: ModelSource
) -> Vocabulary:
    size, image_start = raw.get("vocab_size"), raw.get("boi_token_id")
    if type(image_start) is int and image_start != vocabulary.image_start:
        expected = image_start - vocabulary.image_start + vocabulary.text_size
        raise CheckpointError(
            f"{path}: the vocabulary has {vocabulary.text_size:,} text ids, and the model has "
            f"{expected:,}. Download it again, or give the model's own as ",
            Option("tokenizer"),
            ".",
        )
    if type(size) is int and size != vocabulary.size:
        raise CheckpointError(
            f"{vq_source.where()}: the codebook has {vocabulary.codebook_size:,} codes, and the "
            f"model's vocabulary has room for {size - vocabulary.first_code:,}. Give the ",
            Option("vq"),
            " and ",
            Option("tokenizer"),
            " that the model was trained with.",
        )
    return vocabulary
