"""Times llama.cpp on random Qwen3 weights. It runs in a process of its own, and loads no torch."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np

from emu_gen.bench.process import median_seconds, peak_resident_bytes
from emu_gen.model.config import ModelConfig

_CHUNK = 512  # tokens of the prefill at a time, which is llama.cpp's default


def _matrices(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """A layer's, as [outputs, inputs]."""
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    return {
        "attn_q": (queries, config.width),
        "attn_k": (keys, config.width),
        "attn_v": (keys, config.width),
        "attn_output": (config.width, queries),
        "ffn_gate": (config.feed_forward, config.width),
        "ffn_up": (config.feed_forward, config.width),
        "ffn_down": (config.width, config.feed_forward),
    }


def _noise(shape: tuple[int, int], format_: str) -> tuple[np.ndarray, Any]:
    """A quantised matrix and its type. The values do not affect the time, so its rows repeat."""
    kind = gguf.GGMLQuantizationType[format_]
    rows = np.random.default_rng(0).standard_normal((256, shape[1]), np.float32) * shape[1] ** -0.5
    blocks = gguf.quantize(rows, kind)
    return np.resize(blocks, (shape[0], blocks.shape[1])), kind


def write_model(path: Path, config: ModelConfig, format_: str) -> None:
    """The vocabulary is the codebook alone, and the head is Q8_0, as our heads are int8."""
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_context_length(config.max_positions)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.feed_forward)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.eps)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_vocab_size(config.codebook_size)
    writer.add_tokenizer_model("none")
    layer = {name: _noise(shape, format_) for name, shape in _matrices(config).items()}
    for name in ("attn_norm", "ffn_norm", "attn_q_norm", "attn_k_norm"):
        size = config.width if name in ("attn_norm", "ffn_norm") else config.head_size
        layer[name] = np.ones(size, np.float32), None
    head = _noise((config.codebook_size, config.width), "Q8_0")
    tensors = {"token_embd": head, "output": head, "output_norm": layer["attn_norm"]}
    for index in range(config.layers):
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in layer.items()}
    for name, (data, kind) in tensors.items():
        writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class _Sequences:
    """Two cached sequences, as guidance needs."""

    def __init__(self, model: Any, length: int, threads: int, flash_attention: bool) -> None:
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = 2 * length, 2
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(model, settings)
        if not self._context:
            raise RuntimeError("llama.cpp could not make a context")
        self._cache = llama_cpp.llama_get_memory(self._context)
        self._batch = llama_cpp.llama_batch_init(_CHUNK, 0, 1)

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)

    def prefill(self, length: int) -> None:
        for start in range(0, length, _CHUNK):
            self._decode([(0, at) for at in range(start, min(start + _CHUNK, length))], False)
        llama_cpp.llama_memory_seq_cp(self._cache, 0, 1, -1, -1)

    def one_pass(self, rows: int, cached: int) -> None:
        """Half the rows go to each sequence, and every row gets its logits."""
        llama_cpp.llama_memory_seq_rm(self._cache, -1, cached, -1)
        self._decode([(one, cached + n) for one in (0, 1) for n in range(rows // 2)], True)

    def _decode(self, places: list[tuple[int, int]], logits: bool) -> None:
        batch = self._batch
        batch.n_tokens = len(places)
        for row, (sequence, position) in enumerate(places):
            batch.token[row], batch.pos[row], batch.logits[row] = row % 16, position, logits
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        llama_cpp.llama_synchronize(self._context)


def _timings(model: Any, job: dict[str, Any], flash_attention: bool) -> Iterator[float]:
    context, counts = job["context"], job["rows"]
    with closing(_Sequences(model, context + max(counts), job["threads"], flash_attention)) as both:
        both.prefill(context)
        both.one_pass(counts[0], context)  # which also makes the second sequence's copy
        for rows in counts:
            yield median_seconds(partial(both.one_pass, rows, context), job["repeats"])


def _measure(job: dict[str, Any]) -> dict[str, Any]:
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama_cpp.llama_backend_init()
    settings = llama_cpp.llama_model_default_params()
    settings.n_gpu_layers = 0
    if not (model := llama_cpp.llama_model_load_from_file(os.fsencode(job["path"]), settings)):
        raise RuntimeError("llama.cpp could not load the model")
    # Flash attention is faster for some numbers of rows, and slower for others.
    turns = [list(_timings(model, job, flash_attention)) for flash_attention in (True, False)]
    return {"seconds": list(map(min, *turns)), "peak": peak_resident_bytes()}


if __name__ == "__main__":
    print(json.dumps(_measure(json.loads(sys.argv[1]))))
