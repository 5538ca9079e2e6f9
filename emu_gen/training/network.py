"""The network that is trained: the Qwen3 of transformers, with PEFT's adapters, sharded by FSDP.

Those libraries take seconds to import, so that waits until the data has been checked.
"""

import math
import statistics
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.utils.checkpoint import checkpoint

from emu_gen.io.offline_import import import_bitsandbytes
from emu_gen.io.progress import ProgressBar
from emu_gen.model.config import ModelConfig
from emu_gen.training.loss import summed_cross_entropy, summed_divergence

if TYPE_CHECKING:
    from peft import LoraConfig
    from transformers import Qwen3ForCausalLM

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


class Target(NamedTuple):
    rank: int
    alpha: float  # which scales the update by alpha / rank


Targets = Mapping[str, Target]  # by the name of the module


@dataclass(frozen=True)
class NetworkSpec:
    config: ModelConfig
    device: torch.device
    dtype: torch.dtype  # of the products and the frozen weights. Trained weights are float32
    rank: int | None  # None trains all the weights
    is_4bit: bool = False
    gradient_checkpointing: bool = True
    is_distilled: bool = False  # by `Network.divergence`
    targets: Targets | None = None  # of an adapter to go on from. None: a new one, on all seven


def lora_config(spec: NetworkSpec, base_model: str | None = None) -> "LoraConfig":
    import_bitsandbytes()
    from peft import LoraConfig

    assert spec.rank is not None
    targets = spec.targets or dict.fromkeys(PROJECTIONS, Target(spec.rank, 2 * spec.rank))
    usual, kinds = statistics.mode(targets.values()), {name.split(".")[-1] for name in targets}
    is_in_every_layer = len(targets) == len(kinds) * spec.config.layers
    return LoraConfig(
        r=usual.rank,
        lora_alpha=usual.alpha,
        rank_pattern={name: one.rank for name, one in targets.items() if one != usual},
        alpha_pattern={name: one.alpha for name, one in targets.items() if one != usual},
        target_modules=list(kinds if is_in_every_layer else targets),
        task_type="CAUSAL_LM",
        base_model_name_or_path=base_model,
    )


class Network(nn.Module):
    """Its parameters have the names of the released checkpoints, and PEFT's for the adapters."""

    def __init__(self, qwen: "Qwen3ForCausalLM", spec: NetworkSpec) -> None:
        super().__init__()
        self.model, self.lm_head, self.spec = qwen.model, qwen.lm_head, spec

    def forward(self, ids: Tensor, rows: Tensor, targets: Tensor, code_rows: Tensor) -> Tensor:
        """Two sums of nats [2]: of `targets` over the whole vocabulary, which is the loss, and of
        `targets[code_rows]` over the codebook alone, which is how `score` measures.

        ids [sequences, length] are padded at the end, so causal attention needs no mask. `rows`
        [targets] picks, from all their positions in one line, those that predict `targets`.
        """
        first_code = self.spec.config.first_code
        hidden, head = self.hidden(ids, rows), self.lm_head.weight.to(self.spec.dtype)
        loss = summed_cross_entropy(hidden, head, targets)
        with torch.no_grad():
            codes = targets[code_rows] - first_code
            code_loss = summed_cross_entropy(hidden[code_rows], head[first_code:], codes)
        return torch.stack([loss, code_loss])

    def divergence(self, ids: Tensor, rows: Tensor, mask: Tensor) -> Tensor:
        """The sum over `rows` of KL(teacher ‖ student) over the codebook. The teacher is causal
        and has the adapter off. The student has it on, and attends under `mask`."""
        with torch.no_grad(), self._adapter_off():
            teacher = self.hidden(ids, rows)
        head = self.lm_head.weight[self.spec.config.first_code :]
        return summed_divergence(self.hidden(ids, rows, mask), head, teacher)

    def hidden(self, ids: Tensor, rows: Tensor, mask: Tensor | None = None) -> Tensor:
        """[rows, width]. `mask` [sequences, 1, length, length] is added to attention's scores."""
        spec = self.spec
        is_mixed = spec.dtype != torch.float32
        with torch.autocast(spec.device.type, spec.dtype, enabled=is_mixed, cache_enabled=False):
            states = self.model(input_ids=ids, attention_mask=mask, use_cache=False)
        return states.last_hidden_state.flatten(0, 1)[rows]

    @contextmanager
    def _adapter_off(self) -> Iterator[None]:
        """By its scale. PEFT's own switch also changes `requires_grad`, which FSDP reads once."""
        layers = [module for module in self.modules() if hasattr(module, "set_scale")]
        try:
            for layer in layers:
                layer.set_scale("default", 0)  # type: ignore[operator]
            yield
        finally:
            for layer in layers:
                layer.set_scale("default", 1)  # type: ignore[operator]

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: one for name, one in self.named_parameters() if one.requires_grad}


def build_network(
    spec: NetworkSpec, read: Callable[[str], Tensor], seed: int, mesh: DeviceMesh | None = None
) -> Network:
    """`read` returns a released tensor by its name, and with `spec.targets` the adapter's too.

    Each layer is loaded and sharded before the next, so no process ever holds the whole model.
    """
    network = _empty_network(spec)
    body = network.model
    body.rotary_emb.to(spec.device)
    units = {"model.embed_tokens": body.embed_tokens}
    units |= {f"model.layers.{index}": layer for index, layer in enumerate(body.layers)}
    hidden = mesh is not None and mesh.get_rank() > 0
    for prefix, unit in ProgressBar(units.items(), "Loading", leave=False, delay=1, disable=hidden):
        _fill(network, unit, prefix, read, seed)
        _shard(network, unit, mesh)
    _fill(network, body.norm, "model.norm", read, seed)
    _fill(network, network.lm_head, "lm_head", read, seed)
    _shard(network, network, mesh)
    register_fsdp_forward_method(network, "divergence")
    # There is no dropout, and in evaluation mode bitsandbytes repacks its weights on a CPU.
    return network.train()


def _empty_network(spec: NetworkSpec) -> Network:
    import_bitsandbytes()
    from accelerate import init_empty_weights
    from peft import inject_adapter_in_model
    from transformers import Qwen3Config, Qwen3ForCausalLM

    config = Qwen3Config(**spec.config.as_qwen3(), attn_implementation="sdpa")
    with init_empty_weights():
        qwen = Qwen3ForCausalLM(config)
    if spec.is_4bit:
        _use_4bit_projections(qwen, spec.dtype)
    if spec.gradient_checkpointing:
        for layer in qwen.model.layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    if spec.rank is not None:
        inject_adapter_in_model(lora_config(spec), qwen, low_cpu_mem_usage=True)
    return Network(qwen, spec)


def _use_4bit_projections(qwen: "Qwen3ForCausalLM", dtype: torch.dtype) -> None:
    """The embeddings and the head stay in `dtype`. PEFT's own helper would make them float32."""
    from bitsandbytes.nn import Linear4bit

    for name, module in list(qwen.named_modules()):
        if name.endswith(PROJECTIONS):
            sizes = module.in_features, module.out_features
            packed = Linear4bit(*sizes, False, dtype, quant_type="nf4", device="meta")
            qwen.set_submodule(name, packed)
    qwen.is_loaded_in_4bit = True  # PEFT chooses its layers by this


def _fill(
    network: Network, unit: nn.Module, prefix: str, read: Callable[[str], Tensor], seed: int
) -> None:
    spec = network.spec
    for name, empty in list(unit.named_parameters(prefix)):
        owner = network.get_submodule(name.removesuffix(".weight"))
        if ".lora_" in name:
            first = read(name) if spec.targets else _initial(name, empty.shape, seed)
            owner.weight = nn.Parameter(first.to(spec.device))
            continue
        stored = read(name.replace(".base_layer", ""))
        if _is_packed(empty):
            from bitsandbytes.nn import Params4bit

            packed = Params4bit(stored.to(spec.dtype), False, quant_type="nf4", module=owner)
            owner.weight = packed.to(spec.device)  # which quantises it
        elif spec.rank is None:
            owner.weight = nn.Parameter(stored.to(spec.device).float())
        else:
            owner.weight = nn.Parameter(stored.to(spec.device, spec.dtype), requires_grad=False)


def _initial(name: str, shape: torch.Size, seed: int) -> Tensor:
    """PEFT's default distribution, drawn so that every process and device gets the same."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{name}".encode()))
    return nn.init.kaiming_uniform_(torch.empty(shape), math.sqrt(5), generator=generator)


def _is_packed(parameter: Tensor) -> bool:
    return hasattr(parameter, "quant_state")


def _shard(network: Network, unit: nn.Module, mesh: DeviceMesh | None) -> None:
    """4-bit weights are small, so every process keeps them whole."""
    if mesh is not None:
        policy = MixedPrecisionPolicy(network.spec.dtype, torch.float32, cast_forward_inputs=False)
        packed = set(filter(_is_packed, unit.parameters()))
        fully_shard(unit, mesh=mesh, mp_policy=policy, ignored_params=packed)
