"""From --model, --vq and --tokenizer to where the files are. Loads no torch."""

import difflib
import logging
import os
import re
from pathlib import Path

from emu_gen.checkpoint import adapter_config, identify, vq
from emu_gen.checkpoint.source import ModelSource
from emu_gen.errors import CheckpointError, OptionError
from emu_gen.families.catalog import (
    DEFAULT_VQ,
    DEMO,
    DEMO_FLASH,
    GENERAL_MODEL,
    IMAGE_MODEL,
    KNOWN_MODELS,
    known_model,
)
from emu_gen.io import values
from emu_gen.messages import Message, Option
from emu_gen.options import ModelOptions
from emu_gen.stream.tokenizer import VOCABULARY_FILE, Tokenizer
from emu_gen.stream.vocabulary import SPECIAL_TOKENS, Vocabulary

log = logging.getLogger("emu_gen")

DEMO_FOLDER = Path(__file__).parents[1] / "demo" / "model"
DEMO_FLASH_FOLDER = DEMO_FOLDER.with_name("flash")  # It uses the VQ network in DEMO_FOLDER.
RELEASED = (*(model.hub_id for model in KNOWN_MODELS), DEFAULT_VQ)
VOCABULARY_FILES = (VOCABULARY_FILE, "unis.tiktoken")  # U0 has the same table under another name

_HUB_ID = re.compile(r"\w[\w-]{0,95}/\w([\w.-]{0,94}\w)?", re.ASCII)
_HUB_PAGE = re.compile(r"(?:https?://)?(?:huggingface|hf)\.co/([^/]+/[^/?#]+)")
_FILE_ENDINGS = (".safetensors", ".ckpt", ".gguf", ".tiktoken", ".json", ".yaml", ".bin")
# `models/emu` from the wrong working directory is a path, though it has the form of a hub id.
_FOLDER_NAMES = ("model", "models", "checkpoint", "checkpoints", "ckpt", "weights", "outputs")


def is_hub_id(name: str) -> bool:
    """False for anything that may be a path, even a mistyped one, so the hub never sees it."""
    if os.path.lexists(name):
        return False
    if name in RELEASED:
        return True
    if not _HUB_ID.fullmatch(name) or name.lower().endswith(_FILE_ENDINGS):
        return False
    owner = name.partition("/")[0]
    return owner not in _FOLDER_NAMES and not os.path.lexists(owner)


def open_source(name: str, option: str, options: ModelOptions) -> ModelSource:
    """`name` is the value of `option`: model, vq, tokenizer or lora. A revision is the model's."""
    revision = options.revision if option == "model" else None
    if option == "lora":
        name = adapter_config.adapter_folder(name)
    if known := known_model(name):
        name = known.hub_id
    if is_hub_id(name):
        from emu_gen.checkpoint.hub import open_repository

        remedy = Message("Go online, or give a local copy as ", Option(option), ".")
        if option == "model":
            remedy = Message("Go online, give a folder, or try ", Option("model", DEMO), ".")
        return open_repository(name, revision, options, remedy)
    if revision is not None:
        log.warning("The revision %s is not used, since %s is not a hub id.", revision, name)
    if name == DEMO:
        return ModelSource(DEMO_FOLDER / "vq" if option == "vq" else DEMO_FOLDER, DEMO)
    path = values.path(name)
    if name == DEMO_FLASH and not path.is_dir():
        return ModelSource(DEMO_FOLDER / "vq" if option == "vq" else DEMO_FLASH_FOLDER, DEMO_FLASH)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return ModelSource(path)
    raise CheckpointError(Option(option), f": {name} ", _why_no_folder(name, option, path))


def _why_no_folder(name: str, option: str, path: Path) -> str:
    if os.path.isfile(path):  # noqa: PTH113
        is_gguf = ModelSource(path.parent).read_start(path.name, 4) == b"GGUF"
        if is_gguf or path.suffix.lower() == ".gguf":
            return Message("is ", identify.GGUF)
        if option == "lora":
            return (
                f"is not named {adapter_config.WEIGHTS_FILE}. Only PEFT adapters load, which have "
                f"that file and {adapter_config.CONFIG_FILE} in one folder."
            )
        return f"is a file. Give the folder that holds the whole network, such as {path.parent}."
    if page := _HUB_PAGE.match(name):
        return f"is an address. Give the hub id, {page[1]}."
    try:
        known = {one.name: str(one) for one in path.parent.iterdir()}
    except (OSError, ValueError):
        known = {}
    known = {one.partition("/")[2]: one for one in RELEASED} | known
    known |= {one: one for one in (DEMO, DEMO_FLASH, *(model.name for model in KNOWN_MODELS))}
    if close := difflib.get_close_matches(path.name, known, n=1, cutoff=0.75):
        return f"does not exist. Did you mean {known[close[0]]}?"
    return "does not exist. Give a folder, or a hub id in the form OWNER/NAME."


def vq_source(options: ModelOptions, model: ModelSource | None) -> ModelSource:
    if options.vq is not None:
        source = open_source(options.vq, "vq", options)
        return source.inner("vq") or source  # --vq may name a model that has a vq/ folder
    if model is not None and (own := model.inner("vq")):
        return own
    if model is not None and model.folder == DEMO_FLASH_FOLDER:
        return open_source(DEMO, "vq", options)
    try:
        return open_source(DEFAULT_VQ, "vq", options)
    except CheckpointError as error:
        raise CheckpointError(
            "no VQ network (give one as ", Option("vq"), "): ", error.message
        ) from error


def vocabulary_file(options: ModelOptions, model: ModelSource | None, borrow: bool = False) -> Path:
    """`--tokenizer` is the file itself, or a folder or hub id that has it.

    With `borrow`, a model that has no vocabulary gets BAAI's.
    """
    if options.tokenizer is None:
        source = model
        if borrow and model is not None and set(VOCABULARY_FILES).isdisjoint(model.files):
            return _borrowed_vocabulary(model, options)
    elif options.tokenizer != DEMO and os.path.isfile(values.path(options.tokenizer)):  # noqa: PTH113
        return values.path(options.tokenizer)
    else:
        source = open_source(options.tokenizer, "tokenizer", options)
    assert source is not None
    name = next((name for name in VOCABULARY_FILES if name in source.files), None)
    if name is None:
        raise CheckpointError(
            f"{source.where()} has no vocabulary, {VOCABULARY_FILE}. Give ",
            Option("tokenizer"),
            f" a folder or hub id that has it, such as {IMAGE_MODEL}.",
        )
    return source.fetch([name]) / name


def _borrowed_vocabulary(model: ModelSource, options: ModelOptions) -> Path:
    try:
        source = open_source(IMAGE_MODEL, "tokenizer", options)
        if VOCABULARY_FILE not in source.files:
            raise CheckpointError(f"{source.where(VOCABULARY_FILE)} is missing. {source.remedy()}")
        return source.fetch([VOCABULARY_FILE]) / VOCABULARY_FILE
    except CheckpointError as error:
        raise CheckpointError(
            f"{model.where()} has no vocabulary (give {VOCABULARY_FILE} as ",
            Option("tokenizer"),
            "), and BAAI's is out of reach: ",
            error.message,
        ) from error


def find_vocabulary(options: ModelOptions) -> tuple[Tokenizer | None, Vocabulary]:
    """The vocabulary alone. Uses the network only where an option names a hub id."""
    if options.model is None and options.revision is not None:
        raise OptionError(
            "revision", "needs ", Option("model"), " here, to say whose revision it is"
        )
    model = None if options.model is None else open_source(options.model, "model", options)
    config = {} if model is None else identify.read_model_config(model)
    if model is None and options.tokenizer is None:
        path = _cached_vocabulary(options)
    else:
        path = vocabulary_file(options, model, config.get("model_type") == "emu3_flashar")
    tokenizer = None if path is None else Tokenizer.from_file(path)
    text_size = Vocabulary.text_size if tokenizer is None else tokenizer.size

    codes = Vocabulary.codebook_size
    beside = None if path is None else ModelSource(path.parent).inner("vq")
    if options.vq is not None and not is_hub_id(options.vq):
        codes = vq.read_config(vq_source(options, model)).codebook_size
    elif model is not None and type(config.get("vocab_size")) is int:
        codes = config["vocab_size"] - text_size - SPECIAL_TOKENS
        if codes < 1:
            raise CheckpointError(
                f"{path} has {text_size:,} text ids, too many for {model.where()}. Use the "
                "model's own vocabulary."
            )
    elif beside is not None and options.tokenizer is not None:
        codes = vq.read_config(beside).codebook_size
    if tokenizer is None:
        return None, Vocabulary(codebook_size=codes)
    return tokenizer, tokenizer.vocabulary(codes)


def _cached_vocabulary(options: ModelOptions) -> Path | None:
    from emu_gen.checkpoint.hub_cache import RepositoryCache

    for repository in (IMAGE_MODEL, GENERAL_MODEL):
        snapshot = RepositoryCache(repository, None, options.cache_dir).find_snapshot()
        if snapshot is not None and (snapshot / VOCABULARY_FILE).is_file():
            return snapshot / VOCABULARY_FILE
    return None


def find_vq(options: ModelOptions) -> Path:
    """The VQ network's folder, downloaded if need be. The model's weights are not touched."""
    model = None
    if options.vq is None and options.model is not None:
        model = open_source(options.model, "model", options)
        if model.inner("vq") is None:
            identify.read_model_config(model)  # refuses a model that BAAI's VQ does not fit
    return vq.fetch(vq_source(options, model))
