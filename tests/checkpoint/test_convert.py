import errno
import json
import shutil
import subprocess
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock

from emu_gen.checkpoint import convert, convert_target
from emu_gen.checkpoint.layout import converted_tensors, released_tensors
from emu_gen.checkpoint.load import load_model
from emu_gen.checkpoint.preflight import inspect
from emu_gen.cli.main import main
from emu_gen.engine.forward import Forward
from emu_gen.engine.work import Feed
from emu_gen.errors import CheckpointError
from emu_gen.families.catalog import DEFAULT_VQ, IMAGE_MODEL
from emu_gen.model.config import EMU35, ModelConfig
from emu_gen.model.placement import Placement
from emu_gen.options import SCHEMES, ModelOptions
from emu_gen.pipeline import Pipeline
from emu_gen.request import Request
from tests.adapters import save_adapter
from tests.checkpoint.damage import edit_json
from tests.checkpoints import DATA, read_data
from tests.systems import needs_symlinks
from vq_decoder import VQConfig
from vq_decoder.checkpoint import save
from vq_decoder.model import random_model

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def tiny(tiny, tmp_path_factory):
    """With a VQ network that is quicker to check and to copy."""
    folder = tmp_path_factory.mktemp("source") / "tiny"
    shutil.copytree(tiny, folder, ignore=shutil.ignore_patterns("vq"))
    save(random_model(VQConfig(512, 4, 4, 32, (1,), 1, (), 16), CPU), folder / "vq")
    return folder


def run(source, target, *more):
    return main(["convert", "--model", str(source), "-o", str(target), *more])


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def tokens(model, **options):
    request = Request("a fox", size="4x3", seed=3, max_text_tokens=2)
    pipeline = Pipeline.load(ModelOptions(model=model, device="cpu", **options), [request])
    return pipeline.generate(request).tokens


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(convert, "SMALLEST_SHARD", 0)


@pytest.mark.parametrize("scheme", [*SCHEMES, None])
def test_the_folder_stands_alone_and_gives_the_ids_of_quantising_on_the_fly(
    scheme, folder, tmp_path, small_shards, capsys
):
    (folder / "emu_gen.json").write_text('{"format_version": 1, "defaults": {"top_k": 7}}')
    (folder / "LICENSE").write_text("terms")
    before, expected, target = contents(folder), tokens(folder, quantize=scheme), tmp_path / "a/b é"
    assert run(folder, target, "--json", "--quantize", scheme or "none") == 0
    assert contents(folder) == before
    shutil.rmtree(folder)
    assert tokens(target) == expected

    report, files = json.loads(capsys.readouterr().out), contents(target)
    shards = list(target.glob("*.safetensors"))
    assert (report["quantize"], report["shards"]) == (scheme, len(shards))
    assert len(shards) > 1
    assert {p.stat().st_mode for p in shards} == {(target / "config.json").stat().st_mode}
    assert report["bytes"]["folder"] == sum(map(len, files.values()))
    assert files["LICENSE"] == b"terms"
    assert not (target / convert_target.UNFINISHED).exists()
    if scheme:
        low, high = {"int8": (0.002, 0.006), "fp8": (0.02, 0.03), "int4": (0.05, 0.07)}[scheme]
        assert low < report["errors"]["down"]["mean"] <= report["errors"]["down"]["worst"] < high
        assert report["errors"]["code_head"]["worst"] < 0.006


def test_transformers_refuses_the_folder(folder, tmp_path):
    import transformers

    edit_json(folder / "config.json", model_type="qwen3", architectures=["Qwen3ForCausalLM"])
    target = tmp_path / "converted"
    assert run(folder, target) == 0
    assert "architectures" not in json.loads((target / "config.json").read_text())
    with pytest.raises(ValueError, match="model type `emu-gen`"):
        transformers.AutoModelForCausalLM.from_pretrained(target)
    with pytest.raises(OSError, match="no file named"):  # a named class ignores the model type
        transformers.Qwen3ForCausalLM.from_pretrained(target)


def test_from_the_hub_with_the_vq_network_from_another_repository(hub, tiny, tmp_path, capsys):
    hub.publish(DEFAULT_VQ, tiny / "vq")
    hub.publish(IMAGE_MODEL, tiny, without=["vq/"])
    assert run(IMAGE_MODEL, tmp_path / "hub", "--quantize", "int8") == 0
    named = shutil.copytree(tiny, tmp_path / "Emu3.5-Image")  # BAAI's models differ by name alone
    assert run(named, tmp_path / "local", "--quantize", "int8") == 0
    assert contents(tmp_path / "hub") == contents(tmp_path / "local")
    assert not any(path.is_symlink() for path in (tmp_path / "hub").rglob("*"))
    assert "Relative error" in capsys.readouterr().out


@pytest.mark.parametrize("scheme", SCHEMES)
def test_folders_of_format_version_1_still_load(scheme, tiny, tmp_path):
    """Never make these files again: they stand for the folders that users have."""
    folder = shutil.copytree(DATA / "converted-v1" / scheme, tmp_path / scheme)
    shutil.copytree(tiny / "vq", folder / "vq")
    shutil.copy(tiny / "emu3.tiktoken", folder)
    placement = Placement(CPU, torch.float32, scheme)
    forward = Forward(load_model(inspect(ModelOptions(model=folder)), placement), placement)
    forward.reserve(8)
    hidden = forward([Feed([5, 600, 77, 1000], 1, 0)])[-1:]
    logits = [forward.model.text_logits(hidden)[0, :16], forward.model.code_logits(hidden)[0, :16]]
    expected = torch.tensor(read_data("converted-v1/logits.json")[scheme])
    assert (torch.cat(logits) - expected).norm() < 0.04 * expected.norm()


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("full", "is not empty (mine.txt)"),
        ("full/mine.txt", "is not a folder"),
        ("full/mine.txt/below", "is a file, not a folder"),
        pytest.param("link/inner", "inside the source", marks=needs_symlinks),
        pytest.param("link/vq/inner", "inside the source", marks=needs_symlinks),
        ("x" * 300, "too long"),
    ],
)
def test_a_bad_target_is_refused_and_nothing_changes(target, cause, folder, tmp_path, capsys):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/mine.txt").write_text("mine")
    if target.startswith("link"):
        (tmp_path / "link").symlink_to(folder)
    before = sorted(tmp_path.rglob("*"))
    assert run(folder, tmp_path / target, "--quantize", "int8") == 2
    assert cause in capsys.readouterr().err
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("option", ["model", "vq", "tokenizer", "lora", "config"])
@pytest.mark.parametrize(
    "inside", [convert_target.UNFINISHED, f"{convert_target.UNFINISHED}/files"]
)
def test_an_input_among_the_remains_of_a_killed_run_is_kept(tiny, tmp_path, capsys, option, inside):
    mine = tmp_path / inside / "mine"
    if option == "lora":
        save_adapter(tiny, mine)
    elif option == "config":
        mine.parent.mkdir(parents=True)
        (mine := mine.with_suffix(".yaml")).write_text("quantize: int8")
    else:
        shutil.copytree(tiny, mine)
    before = contents(tmp_path)
    given = [] if option == "model" else [f"--{option}", str(mine)]
    assert run(mine if option == "model" else tiny, tmp_path, *given) == 2
    assert "Give -o a new or empty folder" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_the_target_is_required(capsys):
    assert main(["convert", "--model", "demo"]) == 2
    assert "give -o" in capsys.readouterr().err


def test_a_folder_of_version_1_is_converted_to_the_present_one(tiny, tmp_path):
    old = shutil.copytree(DATA / "converted-v1" / "int8", tmp_path / "old")
    shutil.copytree(tiny / "vq", old / "vq")
    shutil.copy(tiny / "emu3.tiktoken", old)
    new = tmp_path / "new"
    assert run(old, new) == 0
    assert json.loads((new / "config.json").read_text())["emu_gen"]["format_version"] == 2
    assert tokens(new) == tokens(old)


def test_a_quantised_source_is_copied_and_never_quantised_again(tiny, tmp_path, capsys):
    once = tmp_path / "once"
    assert run(tiny, once, "--quantize", "int4") == 0
    for name in ("int4", "none"):
        assert run(once, tmp_path / name, "--quantize", name) == 0
        assert contents(tmp_path / name) == contents(once)
    assert run(once, tmp_path / "twice", "--quantize", "int8") == 2
    assert "stored as int4" in capsys.readouterr().err
    with pytest.raises(CheckpointError, match="already quantised"):
        convert.convert(inspect(ModelOptions(model=once)), tmp_path / "twice", "int8", CPU)
    assert not (tmp_path / "twice").exists()


def test_disk_space_is_checked_before_any_weight_is_read(tiny, tmp_path, monkeypatch, capsys):
    assert run(tiny, tmp_path / "fits", "--quantize", "int8") == 0
    size = sum(map(len, contents(tmp_path / "fits").values()))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size - 1))
    monkeypatch.setattr(convert, "read_fused", None)
    assert run(tiny, tmp_path / "out", "--quantize", "int8") == 2
    assert "Free some space" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("where", "error", "code"),
    [
        ((convert, "save_file"), OSError(errno.ENOSPC, "full"), 1),
        ((convert, "quantize"), torch.OutOfMemoryError(), 1),
        ((convert, "quantize"), KeyboardInterrupt(), 130),
        ((convert_target, "write_whole"), KeyboardInterrupt(), 130),
    ],
)
def test_a_failure_leaves_the_folder_empty(where, error, code, tiny, tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr(*where, fail)
    assert run(tiny, tmp_path, "--quantize", "int8") == code
    assert list(tmp_path.iterdir()) == []


def test_a_killed_run_leaves_no_model_and_can_be_repeated(tiny, tmp_path):
    killed = (
        "import os, sys; from pathlib import Path\n"
        "from emu_gen.checkpoint.convert_target import filling\n"
        "with filling(Path(sys.argv[1]), b'{}') as made:\n"
        "    (made / 'half.safetensors').touch(); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", killed, tmp_path]).returncode == 9
    with pytest.raises(CheckpointError, match="unfinished"):
        inspect(ModelOptions(model=tmp_path))
    assert run(tiny, tmp_path, "--quantize", "int8") == 0
    assert not list(tmp_path.rglob("half*"))
    assert inspect(ModelOptions(model=tmp_path)).scheme == "int8"


def test_two_runs_cannot_share_a_target(tiny, tmp_path, capsys):
    with FileLock(tmp_path / convert_target.UNFINISHED / "lock"):
        assert run(tiny, tmp_path, "--quantize", "int8") == 2
        assert (tmp_path / convert_target.UNFINISHED).exists()
    assert "another convert" in capsys.readouterr().err


def test_only_a_few_tensors_are_held_at_once(tiny, tmp_path, small_shards, monkeypatch):
    seen, held, read = [], [], convert.read_fused

    def watched(*arguments):
        for name, tensor in read(*arguments):
            seen.append(weakref.ref(tensor))
            held.append(sum(one().nbytes for one in seen if one() is not None))
            yield name, tensor

    monkeypatch.setattr(convert, "read_fused", watched)
    done = convert.convert(inspect(ModelOptions(model=tiny)), tmp_path, None, CPU)
    assert max(held) <= 2 * held[0] < done.weight_bytes / 2  # the first is the largest


def stored_bytes(tensors):
    return {
        name: torch.Size(shape).numel() * (dtype or torch.bfloat16).itemsize
        for name, (shape, dtype) in tensors.items()
    }


def test_the_medium_shape_in_int8_is_under_72_percent_of_bfloat16():
    medium = ModelConfig(282_926, 131_072, 1024, 5120, 16, 16, 2, 128)
    ours, source = (
        sum(stored_bytes(tensors).values())
        for tensors in (converted_tensors(medium, "int8"), released_tensors(medium))
    )
    assert ours <= 0.72 * source


def test_no_shard_of_the_34b_model_outgrows_its_embedding():
    sizes = stored_bytes(converted_tensors(EMU35, "int4"))
    shard_of = convert.plan_shards(sizes)
    for shard in set(shard_of.values()):
        assert sum(sizes[n] for n in sizes if shard_of[n] == shard) <= sizes["embedding"]
