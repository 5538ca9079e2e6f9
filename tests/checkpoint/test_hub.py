import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants

from emu_gen.checkpoint.load import load_codec, load_model
from emu_gen.checkpoint.locate import find_vocabulary, find_vq
from emu_gen.checkpoint.preflight import inspect
from emu_gen.errors import CheckpointError, DoesNotFitError, EmuError
from emu_gen.model.placement import Placement
from emu_gen.options import ModelOptions
from emu_gen.tasks import DEFAULT_VQ, GENERAL_MODEL, IMAGE_MODEL
from tests.checkpoint.damage import FIRST, INDEX, SECOND, refusal
from vq_decoder import checkpoint as vq_checkpoint

CPU = Placement(torch.device("cpu"), torch.float32)
HEADER = 2**16


@pytest.fixture(scope="module")
def both_layouts(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny / "vq", tmp_path_factory.mktemp("both") / "vq")
    vq_checkpoint.save(vq_checkpoint.load(folder), folder)
    return folder


@pytest.fixture
def released(hub, tiny, both_layouts):
    """The model's files, published as BAAI lays them out."""
    hub.publish(DEFAULT_VQ, both_layouts)
    files = hub.publish(IMAGE_MODEL, tiny, without=["vq/"])
    files |= {"modeling_emu3.py": b"raise SystemExit", "assets/large.bin": bytes(99)}
    return files


def holds(folder, files, names=(FIRST, SECOND)):
    return all((folder / name).read_bytes() == files[name] for name in names)


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_headers_come_first_and_then_only_the_needed_files(hub, released, tiny, lists_sizes):
    hub.lists_sizes = lists_sizes
    checkpoint = inspect(ModelOptions())
    weights = {FIRST: released[FIRST], SECOND: released[SECOND]}
    weights["model.safetensors"] = hub.repositories[DEFAULT_VQ]["model.safetensors"]
    assert checkpoint.name == IMAGE_MODEL
    assert all(hub.sent[name] == HEADER < len(weights[name]) for name in weights)
    assert checkpoint.download_bytes() == sum(map(len, weights.values()))

    model, local = (load_model(c, CPU) for c in (checkpoint, inspect(ModelOptions(model=tiny))))
    torch.testing.assert_close(model.state_dict(), local.state_dict(), rtol=0, atol=0)
    assert load_codec(checkpoint, CPU).config.codebook_size == 512
    assert set(hub.sent) == {*weights, "config.json", INDEX, "emu3.tiktoken"}
    assert all(hub.sent[name] == HEADER + len(weights[name]) for name in weights)
    assert checkpoint.download_bytes() == 0


def test_interleaved_tasks_take_the_general_model_and_a_vq_inside_it_wins(hub, tiny):
    hub.publish(GENERAL_MODEL, tiny)
    checkpoint = inspect(ModelOptions(), "story")
    assert checkpoint.name == GENERAL_MODEL and "vq/model.ckpt" not in hub.sent
    assert load_codec(checkpoint, CPU).config.codebook_size == 512


def test_faults_on_the_hub_are_found_before_any_weights_come(hub, released):
    del released[FIRST]
    released[SECOND] = released[SECOND][:-1]
    vq_files = hub.repositories[DEFAULT_VQ]
    vq_files["model.safetensors"] = vq_files["model.safetensors"].replace(b"conv_in", b"conv_un")
    message = refusal(IMAGE_MODEL)
    assert f"{FIRST} is missing" in message and "cut off" in message
    assert f"{DEFAULT_VQ}/model.safetensors: 4 missing tensors" in message
    assert max(hub.sent.values()) <= HEADER


def test_an_unrelated_model_costs_its_config_alone(hub):
    hub.repositories["some/gpt"] = {"config.json": b'{"model_type": "gpt2"}', FIRST: bytes(9)}
    hub.repositories["some/gguf"] = {"emu.gguf": b"GGUF"}
    assert "some/gpt is an unrelated model (model_type 'gpt2')" in refusal("some/gpt")
    assert "GGUF" in refusal("some/gguf")
    assert set(hub.sent) == {"config.json"}


def test_not_found_gated_and_unreachable(hub, released, monkeypatch):
    assert "no such public model" in refusal("nobody/nothing")
    hub.gated.add(IMAGE_MODEL)
    assert "gated. Accept its terms" in refusal(IMAGE_MODEL)
    hub.stop()
    assert "cannot be reached" in (message := refusal(IMAGE_MODEL))
    assert "--model demo" in message and "\n" not in message
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in refusal(IMAGE_MODEL)


def test_a_filled_cache_works_with_no_network(hub, released, caplog):
    inspect(ModelOptions()).fetch()
    released["README.md"] = b"A new commit, with the same weights."
    assert inspect(ModelOptions()).download_bytes() == 0
    hub.stop()
    checkpoint = inspect(ModelOptions())
    assert checkpoint.name == IMAGE_MODEL and holds(checkpoint.fetch(), released)
    assert load_codec(checkpoint, CPU).config.codebook_size == 512
    assert "Using the cached copy" in caplog.text


def test_a_half_filled_cache_with_no_network_says_so(hub, released):
    inspect(ModelOptions())
    hub.stop()
    assert f"{FIRST}, {SECOND} are each missing. The cached copy is incomplete" in refusal(None)


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_broken_download_goes_on_in_the_next_run(hub, released, honours_ranges):
    checkpoint = inspect(ModelOptions())
    hub.budget[SECOND] = 100_000
    with pytest.raises(EmuError, match="broke off"):
        checkpoint.fetch()
    assert not (checkpoint.source.folder / SECOND).exists()
    hub.budget.clear()
    checkpoint = inspect(ModelOptions())
    assert checkpoint.source.absent([SECOND]) == {SECOND: len(released[SECOND]) - 100_000}
    hub.sent.clear()
    hub.honours_ranges = honours_ranges
    assert holds(checkpoint.fetch(), released)
    assert hub.sent[SECOND] == len(released[SECOND]) - 100_000 * honours_ranges


def test_a_line_that_keeps_dropping_still_finishes(hub, released):
    checkpoint = inspect(ModelOptions())
    checkpoint.fetch_vq()
    hub.drop_after = 30_000
    assert holds(checkpoint.fetch(), released)


def test_a_corrupted_transfer_is_not_kept(hub, released):
    checkpoint = inspect(ModelOptions())
    hub.corrupt.add(FIRST)
    with pytest.raises(EmuError, match="wrong checksum"):
        checkpoint.fetch()
    hub.corrupt.clear()
    assert holds(checkpoint.fetch(), released)


def test_cached_files_that_were_cut_off_are_fetched_again(hub, released):
    folder = inspect(ModelOptions()).fetch()
    for name in (FIRST, "config.json"):
        (folder / name).write_bytes(released[name][:100])
    assert holds(inspect(ModelOptions()).fetch(), released, (FIRST, "config.json"))


def test_disk_space_is_checked_before_the_download(hub, released, monkeypatch):
    checkpoint = inspect(ModelOptions())
    hub.sent.clear()
    free = checkpoint.download_bytes() - 1
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    with pytest.raises(DoesNotFitError, match=r"more of disk.*HF_HOME"):
        load_model(checkpoint, CPU)
    assert not hub.sent


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("mine/emu35", "Did you mean mine/emu3.5?"),
        ("models/emu", "does not exist"),
        ("./owner/name", "does not exist"),
        ("/owner/name", "does not exist"),
        ("~/name", "does not exist"),
        ("a/b/c", "does not exist"),
        ("C:\\models\\emu", "does not exist"),
        ("x" * 5000, "does not exist"),
        ("owner/emu.gguf", "does not exist"),
        ("Emu3.5-Image", "Did you mean BAAI/Emu3.5-Image?"),
        ("dmeo", "Did you mean demo?"),
        ("https://huggingface.co/BAAI/Emu3.5/tree/main", "Give the hub id, BAAI/Emu3.5."),
        ("mine/config.json", "is a file"),
        ("mine/weights", "is GGUF"),
    ],
    ids=lambda value: value[:20],
)
def test_a_path_is_never_sent_to_the_hub(hub, tmp_path, monkeypatch, name, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine" / "emu3.5").mkdir(parents=True)
    (tmp_path / "mine" / "config.json").write_text("{}")
    (tmp_path / "mine" / "weights").write_text("GGUF")
    assert words in refusal(name)
    assert not hub.requests


def test_the_vocabulary_alone(hub, released, tiny):
    tokenizer, vocabulary = find_vocabulary(ModelOptions())
    assert tokenizer is None and vocabulary.size == 282_926
    for options in ({"model": tiny}, {"tokenizer": tiny}, {"tokenizer": tiny / "emu3.tiktoken"}):
        assert find_vocabulary(ModelOptions(**options))[1].size == 1023
    assert find_vocabulary(ModelOptions(vq=tiny / "vq"))[1].codebook_size == 512
    assert not hub.requests
    assert find_vocabulary(ModelOptions(model=IMAGE_MODEL))[1].size == 1023
    assert set(hub.sent) == {"config.json", "emu3.tiktoken"}
    hub.requests.clear()
    assert find_vocabulary(ModelOptions())[0].size == 300  # from the cache
    assert not hub.requests


def test_the_vq_network_alone(hub, released, tiny, both_layouts, tmp_path):
    assert find_vq(ModelOptions(model=tiny)) == find_vq(ModelOptions(vq=tiny)) == tiny / "vq"
    assert find_vq(ModelOptions(model=tiny, vq=both_layouts)) == both_layouts
    with pytest.raises(CheckpointError, match=r"has no config\.json"):
        find_vq(ModelOptions(model=tmp_path))
    assert not hub.requests
    assert vq_checkpoint.find_problems(find_vq(ModelOptions())) == []
    assert set(hub.sent) == {"config.json", "model.safetensors"}


def test_the_yaml_stands_in_for_a_vq_config_that_cannot_be_read(hub, released):
    hub.repositories[DEFAULT_VQ]["config.json"] = b'{"model_type": "ibq"}'
    assert inspect(ModelOptions()).vq_config.codebook_size == 512


def test_a_folder_with_no_vq_network_and_no_hub(hub, folder):
    shutil.rmtree(folder / "vq")
    hub.stop()
    assert refusal(folder).startswith(f"no VQ network (give one as --vq): {DEFAULT_VQ}: the hub")


def test_finding_a_vocabulary_loads_no_torch():
    code = (
        "import sys; from emu_gen.checkpoint import locate as l; "
        "[l.find_vocabulary(l.ModelOptions(model=name)) for name in (None, 'demo')]; "
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
