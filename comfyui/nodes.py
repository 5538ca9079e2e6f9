"""The nodes. Each turns its inputs into requests, and leaves the checking to emu-gen."""

import re
from typing import Any

import torch
from comfy import model_management
from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker

from emu_gen import InputError, ModelOptions, Request
from emu_gen.families.catalog import DEMOS, IMAGE_MODEL, KNOWN_MODELS
from emu_gen.io.declarations import declared
from emu_gen.io.option_names import option_name
from emu_gen.options import DTYPES, SCHEMES
from emu_gen.request import MAX_REFERENCES, SEEDS
from emu_gen.tasks import INTERLEAVED

from . import tensors
from .models import LocalModel, Model, RemoteModel
from .sampling import sample

CATEGORY = "Emu3.5"
EmuModel = io.Custom("EMU_MODEL")
_IMAGES = ("image", "image_2", "image_3")


def _schema(node: type, title: str, inputs: list[Any], outputs: list[Any]) -> io.Schema:
    return io.Schema(
        node_id=node.__name__,
        display_name=f"Emu3.5 {title}",
        category=CATEGORY,
        description=node.__doc__,
        inputs=inputs,
        outputs=outputs,
    )


def _common_inputs() -> list[Any]:
    return [
        EmuModel.Input("model"),
        io.String.Input("prompt", multiline=True, dynamic_prompts=False),
        io.Int.Input("seed", default=0, min=0, max=SEEDS - 1, control_after_generate=True),
    ]


def _picture_inputs() -> list[Any]:
    side = {"default": 0, "min": 0, "max": 4096, "step": 16}
    return [
        io.Int.Input("width", **side, tooltip="0 for both sides leaves the size to the model"),
        io.Int.Input("height", **side, tooltip="0 for both sides leaves the size to the model"),
        io.Float.Input(
            "guidance", default=0, min=0, max=100, step=0.1, tooltip="0 is the model's default"
        ),
        io.String.Input("negative_prompt", default="", optional=True),
    ]


def _reference_inputs(required: int = 0) -> list[Any]:
    return [io.Image.Input(name, optional=n >= required) for n, name in enumerate(_IMAGES)]


def _options_input() -> Any:
    tooltip = "other options of emu-gen, separated by commas, as in: top_k=1024, temperature=0.9"
    return io.String.Input("options", default="", optional=True, tooltip=tooltip)


def _request(
    width: int = 0, height: int = 0, guidance: float = 0, options: str = "", **inputs: Any
) -> Request:
    if bool(width) != bool(height):
        raise InputError("give both width and height, or 0 for both")
    given: dict[str, Any] = inputs | {
        "size": (width, height) if width else None,
        "guidance": guidance or None,
        "negative_prompt": inputs.get("negative_prompt") or None,
    }
    for pair in filter(str.strip, re.split(r",(?!\s*\d)", options)):  # A value may be 0,0,64,0.
        key, equals, value = pair.partition("=")
        if not equals:
            raise InputError(f"options: write {pair.strip()!r} as NAME=VALUE")
        if given.get(name := option_name(key, declared(Request), Request)) is not None:
            raise InputError(f"options: {name} is already set on this node")
        given[name] = value.strip()
    return Request(**given)


def _pop_batches(inputs: dict[str, Any]) -> list[list[Any]]:
    """The pictures on each IMAGE input that is connected."""
    images = [inputs.pop(name, None) for name in _IMAGES]
    return [tensors.to_pictures(image) for image in images if image is not None]


def _pop_references(inputs: dict[str, Any]) -> list[Any]:
    """For one answer, every picture of every batch is a reference."""
    references = [picture for batch in _pop_batches(inputs) for picture in batch]
    if len(references) > MAX_REFERENCES:
        raise InputError(f"{len(references)} pictures came in, and the limit is {MAX_REFERENCES}")
    return references


def _draw(model: Model, requests: list[Request]) -> io.NodeOutput:
    """One IMAGE batch, with a picture for each request."""
    if len(requests) > 1 and requests[0].aspect == "auto":
        raise InputError("the pictures of a batch must have one size, so aspect cannot be auto")
    return io.NodeOutput(tensors.to_image([one.images[0] for one in sample(model, requests)]))


class EmuLoadModel(io.ComfyNode):
    """Chooses a model to run on ComfyUI's device. Its weights are read at the first use."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        known = ", ".join([*(model.name for model in KNOWN_MODELS), *DEMOS])
        inputs = [
            io.String.Input("name", default=IMAGE_MODEL, tooltip=f"a folder, a hub id, or {known}"),
            io.Combo.Input("quantize", options=["none", *SCHEMES]),
            io.Combo.Input("kv_cache", options=["auto", "int8"]),
            io.Combo.Input("dtype", options=["auto", *DTYPES]),
            io.String.Input(
                "adapters",
                default="",
                multiline=True,
                dynamic_prompts=False,
                optional=True,
                tooltip="LoRA adapters, one to a line, as PATH_OR_ID or PATH_OR_ID:SCALE",
            ),
            io.Boolean.Input(
                "merge_adapters",
                default=False,
                optional=True,
                tooltip="they then slow no pass, but a change reads the weights again",
            ),
        ]
        return _schema(cls, "Load Model", inputs, [EmuModel.Output(display_name="model")])

    @classmethod
    def execute(
        cls, name: str, adapters: str = "", merge_adapters: bool = False, **options: Any
    ) -> io.NodeOutput:
        options["lora"] = [line.strip() for line in adapters.splitlines() if line.strip()]
        device = str(model_management.get_torch_device())
        given = ModelOptions(model=name.strip(), device=device, **options)
        return io.NodeOutput(LocalModel(given, merge_adapters))


class EmuConnect(io.ComfyNode):
    """Uses the model of a running `emu-gen serve`, which takes none of ComfyUI's memory."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            io.String.Input("url", default="http://127.0.0.1:8000"),
            io.String.Input(
                "adapter", default="", optional=True, tooltip="a name given to serve --adapter"
            ),
        ]
        return _schema(cls, "Connect to Server", inputs, [EmuModel.Output(display_name="model")])

    @classmethod
    def execute(cls, url: str, adapter: str = "") -> io.NodeOutput:
        model = RemoteModel(url, adapter.strip() or None)
        model.check()
        return io.NodeOutput(model)


class EmuGenerate(io.ComfyNode):
    """Makes pictures from text, or draws the masked part of such a picture again. Picture i of a
    batch has the seed plus i."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        count = io.Int.Input("batch_size", default=1, min=1, max=64)
        redo = [
            io.Image.Input("image", optional=True, tooltip="an earlier result of this prompt"),
            io.Mask.Input("mask", optional=True, tooltip="the part of it to draw again"),
        ]
        inputs = [*_common_inputs(), count, *_picture_inputs(), _options_input(), *redo]
        return _schema(cls, "Generate", inputs, [io.Image.Output()])

    @classmethod
    def execute(
        cls, model: Model, batch_size: int, mask: torch.Tensor | None = None, **inputs: Any
    ) -> io.NodeOutput:
        images, masks = _pop_references(inputs), [] if mask is None else tensors.to_masks(mask)
        if len(images) != len(masks) or len(images) > 1:
            raise InputError("to draw a part again, give one image and one mask")
        first = _request(task="t2i", images=images, mask=masks[0] if masks else None, **inputs)
        return _draw(model, [first.variant(index) for index in range(batch_size)])


class EmuEdit(io.ComfyNode):
    """Edits a picture, or combines up to three. A batch gives one edit for each of its pictures.
    Its options include extend=16:9 and mask_padding=all."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            *_common_inputs(),
            *_reference_inputs(required=1),
            io.Mask.Input("mask", optional=True, tooltip="where the first picture may change"),
            io.Boolean.Input(
                "keep_size", default=False, tooltip="resize the result to the first picture's size"
            ),
            *_picture_inputs(),
            _options_input(),
        ]
        return _schema(cls, "Edit", inputs, [io.Image.Output()])

    @classmethod
    def execute(
        cls, model: Model, keep_size: bool, mask: torch.Tensor | None = None, **inputs: Any
    ) -> io.NodeOutput:
        batches = _pop_batches(inputs)
        masks = [None] if mask is None else tensors.to_masks(mask)
        requests = [  # A shorter batch repeats, as elsewhere in ComfyUI.
            _request(
                task="x2i",
                images=[batch[index % len(batch)] for batch in batches],
                mask=masks[index % len(masks)],
                keep_size=keep_size or None,
                **inputs,
            ).variant(index)
            for index in range(max(map(len, [*batches, masks])))
        ]
        return _draw(model, requests)


class EmuAsk(io.ComfyNode):
    """Answers a question in text. The question may be about up to three pictures."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        limit = io.Int.Input("max_text_tokens", default=1024, min=1, max=32768)
        inputs = [*_common_inputs(), limit, *_reference_inputs(), _options_input()]
        return _schema(cls, "Ask", inputs, [io.String.Output(display_name="text")])

    @classmethod
    def execute(cls, model: Model, **inputs: Any) -> io.NodeOutput:
        references = _pop_references(inputs)
        [result] = sample(model, [_request(task="ask", images=references, **inputs)])
        return io.NodeOutput("".join(result.text).strip())


class EmuStory(io.ComfyNode):
    """Writes text with pictures: a story, instructions, or a walk through a scene."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            *_common_inputs(),
            io.Combo.Input("task", options=list(INTERLEAVED)),
            io.Int.Input("max_images", default=4, min=1, max=64),
            *_picture_inputs(),
            *_reference_inputs(),
            _options_input(),
        ]
        outputs = [io.Image.Output(), io.String.Output(display_name="text")]
        return _schema(cls, "Story", inputs, outputs)

    @classmethod
    def execute(cls, model: Model, **inputs: Any) -> io.NodeOutput:
        references = _pop_references(inputs)
        [result] = sample(model, [_request(images=references, **inputs)])
        text = "\n\n".join(passage.strip() for passage in result.text if passage.strip())
        # With no picture, the nodes that wait for one are skipped, and the text still goes on.
        image = tensors.to_image(result.images) if result.images else ExecutionBlocker(None)
        return io.NodeOutput(image, text)


NODES = [EmuLoadModel, EmuConnect, EmuGenerate, EmuEdit, EmuAsk, EmuStory]
