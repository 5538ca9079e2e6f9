"""What each rank reads. No process is started, so four ranks cost nothing."""

import pytest
import torch

from emu_gen.checkpoint import reader
from emu_gen.checkpoint.convert import convert
from emu_gen.checkpoint.reader import TensorReader, read_fused
from emu_gen.errors import CheckpointError
from emu_gen.model.lowbit.formats import dequantize, quantize
from tests.checkpoints import tiny_manifest, write_checkpoint
from tests.engines import CPU, checkpoint_of

RANKS = 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Four key/value heads, slices that cut int4 groups, and a last rank with no codes."""
    spec = tiny_manifest(codebook_size=300)
    spec["model"]["config"] |= {"num_key_value_heads": 4, "intermediate_size": 384}
    for name, shape in spec["model"]["tensors"].items():
        if "k_proj" in name or "v_proj" in name:
            shape[0] = 128
        elif "mlp" in name:
            shape[shape.index(192)] = 384
    return write_checkpoint(spec, tmp_path_factory.mktemp("four"), 300)


def slices(folder, rank):
    return TensorReader(checkpoint_of(folder), rank, RANKS)


def values(parts):
    if len(parts) == 1:
        return parts["weight"].float()
    column_scale = parts.pop("column_scale", torch.ones(1))
    return dequantize(parts) * column_scale


def joined(name, shares):
    if shares[0].ndim == 1:
        assert all(torch.equal(share, shares[0]) for share in shares)
        return shares[0]
    if name == "embedding" or ".out." in name or ".down." in name:
        return torch.cat(shares, dim=1)
    pieces = 3 if ".qkv." in name else 2 if ".gate_up." in name else 1  # of equal height here
    return torch.cat([share.chunk(pieces)[piece] for piece in range(pieces) for share in shares])


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["released", None, "int8", "fp8", "int4"])
def test_the_slices_make_up_the_whole(folder, tmp_path, stored):
    source = folder
    if stored != "released":
        convert(checkpoint_of(folder), source := tmp_path / "converted", stored, CPU.device)
    ranks = [slices(source, rank) for rank in range(RANKS)]
    for name, whole in read_fused(checkpoint_of(folder)):
        if stored not in ("released", None) and whole.ndim == 2 and name != "embedding":
            whole = values(quantize(whole, stored, head="_head" in name))
        found = joined(name, [values(rank.read(name)) for rank in ranks])
        assert torch.equal(found[: len(whole)], whole.float()), name
        assert not found[len(whole) :].any()


def test_a_rank_reads_its_own_share_and_no_more(folder, monkeypatch):
    read, fill = [], reader._fill

    def count(target, *arguments):
        read.append(target.nbytes)
        return fill(target, *arguments)

    monkeypatch.setattr(reader, "_fill", count)
    own = slices(folder, 1)
    for name in ("layers.0.qkv", "layers.0.gate_up", "layers.0.down", "layers.0.out"):
        read.clear()
        share = own.read(f"{name}.weight")["weight"]
        assert share.numel() * RANKS == torch.Size(own.recipes[f"{name}.weight"].shape).numel()
        assert share.untyped_storage().nbytes() == share.nbytes >= sum(read)


def test_a_file_cut_off_after_the_checks_is_named(tmp_path):
    folder = write_checkpoint(tiny_manifest(), tmp_path, 300)
    own = TensorReader(checkpoint_of(folder), 0, 2)
    shard = folder / checkpoint_of(folder).entries["model.embed_tokens.weight"].file
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(CheckpointError, match=f"{shard.name} is cut off"):
        own.read("embedding")
