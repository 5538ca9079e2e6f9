"""Writes the demo in the layout of the released checkpoints."""

import base64
import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from emu_gen.demo import prompts
from emu_gen.demo.scenes import SIDE
from emu_gen.demo.train.examples import text_table
from emu_gen.demo.train.language import SHAPE
from emu_gen.stream.tokenizer import VOCABULARY_FILE, Tokenizer
from vq_decoder import checkpoint
from vq_decoder.model import VQModel

SHARD = "model-00001-of-00001.safetensors"
EXAMPLES = {
    "t2i": [
        "a red circle",
        "a red triangle left of a blue circle",
        "a yellow square above a purple triangle",
    ],
    "x2i": ["make the circle green", "remove the square", "make the red triangle purple"],
    "story": ["a red circle", "a green square left of a purple triangle"],
    "ask": [prompts.QUESTION],
}
_TRAINING = {"steps": 300, "batch_size": 8, "gradient_checkpointing": False, "save_every": 100}
SETTINGS = {
    "format_version": 1,
    # One unlikely code in 64 is enough to spoil a shape, so top-p cuts those off.
    "defaults": {"area": SIDE * SIDE, "aspect": "1:1", "guidance": 1.5, "top_k": 64, "top_p": 0.9},
    "tasks": {"story": {"max_images": 2}},
    "size_digits": 1,
    "words": prompts.WORDS,
    "examples": EXAMPLES,
    "training": {
        "lora": _TRAINING | {"learning_rate": 4e-3},
        "full": _TRAINING | {"learning_rate": 1e-3},
        "distill": _TRAINING | {"learning_rate": 2e-3, "steps": 500, "pictures": 600},
    },
}

FLASH_SETTINGS = {k: v for k, v in SETTINGS.items() if k not in ("tasks", "training")} | {
    "words": [word for word in prompts.WORDS if word not in ("what", "is", "in", "picture")],
    "examples": {task: EXAMPLES[task] for task in ("t2i", "x2i")},
}


def write(tensors: dict[str, Tensor], vq: VQModel, folder: Path) -> None:
    checkpoint.save(vq, folder / "vq")
    kind = {"architectures": ["Emu3ForCausalLM"], "model_type": "Emu3"}
    _write_language_model(tensors, kind, SETTINGS, vq.config.codebook_size, folder)


def write_flash(tensors: dict[str, Tensor], codebook_size: int, folder: Path) -> None:
    """In U0-FlashAR's layout, which has no VQ network."""
    kind = {"architectures": ["UNISFlashARForCausalLM"], "model_type": "UNIS"}
    _write_language_model(tensors, kind, FLASH_SETTINGS, codebook_size, folder)


def _write_language_model(
    tensors: dict[str, Tensor],
    kind: dict[str, Any],
    settings: dict[str, Any],
    codebook_size: int,
    folder: Path,
) -> None:
    table = text_table()
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in table.items()]
    (folder / VOCABULARY_FILE).write_bytes(b"".join(lines))

    vocabulary = Tokenizer(table).vocabulary(codebook_size)
    config = {
        **kind,
        "vocab_size": vocabulary.size,
        **SHAPE,
        "pad_token_id": vocabulary.padding,
        "bos_token_id": vocabulary.sequence_start,
        "eos_token_id": vocabulary.sequence_end,
        "img_token_id": vocabulary.header_end,
        "boi_token_id": vocabulary.image_start,
        "eoi_token_id": vocabulary.image_end,
        "eol_token_id": vocabulary.row_end,
        "eof_token_id": vocabulary.frame_end,
        "torch_dtype": "bfloat16",
    }
    tensors = {name: tensor.bfloat16().contiguous() for name, tensor in tensors.items()}
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": dict.fromkeys(sorted(tensors), SHARD),
    }
    documents = {"config": config, "model.safetensors.index": index, "emu_gen": settings}
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document, indent=2) + "\n", "utf-8")
    save_file(tensors, folder / SHARD, metadata={"format": "pt"})
    (folder / SHARD).chmod((folder / "config.json").stat().st_mode)  # it is written owner-only
