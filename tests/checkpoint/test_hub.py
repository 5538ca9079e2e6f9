import hashlib
import itertools
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import tqdm
from huggingface_hub import constants, hf_hub_download, scan_cache_dir, utils

from emu_gen.checkpoint.convert import convert
from emu_gen.checkpoint.load import load_codec, load_model
from emu_gen.checkpoint.locate import find_vocabulary, find_vq
from emu_gen.checkpoint.preflight import inspect
from emu_gen.cli.main import main
from emu_gen.errors import CheckpointError, DoesNotFitError, EmuError, OptionError
from emu_gen.families.catalog import DEFAULT_VQ, GENERAL_MODEL, IMAGE_MODEL
from emu_gen.io import progress
from emu_gen.model.placement import Placement
from emu_gen.options import ModelOptions
from tests.checkpoint.damage import FIRST, INDEX, SECOND, refusal
from tests.checkpoint.mock_hub import commit
from tests.families.test_families import family_folder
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
    assert 'model="demo"' in message and "\n" not in message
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


def test_a_broken_download_keeps_the_complete_shards(hub, released):
    checkpoint = inspect(ModelOptions())
    hub.budget[SECOND] = 100_000
    with pytest.raises(EmuError, match="broke off"):
        checkpoint.fetch()
    hub.budget.clear()
    checkpoint = inspect(ModelOptions())
    assert checkpoint.download_bytes() == len(released[SECOND])
    hub.sent.clear()
    assert holds(checkpoint.fetch(), released)
    assert hub.sent == {SECOND: len(released[SECOND])}


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_connection_that_drops_is_tried_again(hub, released, honours_ranges):
    hub.honours_ranges = honours_ranges
    checkpoint = inspect(ModelOptions())
    hub.drops[FIRST] = 3
    assert holds(checkpoint.fetch(), released)
    assert hub.drops[FIRST] == 0


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_every_request_waits_out_a_rate_limit(hub, released, lists_sizes):
    hub.lists_sizes, hub.rate_limited = lists_sizes, 2
    assert holds(inspect(ModelOptions()).fetch(), released)
    assert min(hub.waits) >= 120


def test_a_rate_limit_does_not_delay_a_cached_model(hub, released):
    inspect(ModelOptions()).fetch()
    hub.rate_limited = 99
    assert holds(inspect(ModelOptions()).fetch(), released)
    assert not hub.waits


def test_without_symlinks_a_shard_is_stored_once(hub, released, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS_WARNING", True)
    inspect(ModelOptions()).fetch()
    files = [path for path in Path(constants.HF_HUB_CACHE).rglob("*") if path.is_file()]
    assert [path.name for path in files if path.read_bytes() == released[FIRST]] == [FIRST]
    assert not any(path.is_symlink() for path in files)
    assert inspect(ModelOptions()).download_bytes() == 0


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_without_symlinks_a_new_commit_costs_only_what_changed(
    hub, released, monkeypatch, has_hard_links
):
    def refuse(*_):
        raise OSError("no hard links")

    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", True)
    if not has_hard_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    first = inspect(ModelOptions()).fetch()
    newer = hub.repositories[IMAGE_MODEL] = with_new_weights(released) | {FIRST: released[FIRST]}
    checkpoint = inspect(ModelOptions())
    assert checkpoint.download_bytes() == len(newer[SECOND])
    hub.sent.clear()
    assert holds(checkpoint.fetch(), newer)
    assert hub.sent.get(FIRST, 0) == (0 if has_hard_links else len(newer[FIRST]))
    assert holds(first, released)


def offline(**options):
    return inspect(ModelOptions(local_files_only=True, **options))


def with_new_weights(files):
    """A later commit, in which the last value of each shard differs."""
    changed = {name: files[name][:-1] + bytes([files[name][-1] ^ 1]) for name in (FIRST, SECOND)}
    return files | changed | {"CHANGES.md": b"New weights."}


def test_other_programs_find_the_download_offline(hub, released):
    folder = inspect(ModelOptions()).fetch()
    assert hf_hub_download(IMAGE_MODEL, FIRST, local_files_only=True) == str(folder / FIRST)


def test_offline_use_follows_refs_main_which_moves_with_the_weights(hub, released):
    inspect(ModelOptions()).fetch()
    newer = hub.repositories[IMAGE_MODEL] = with_new_weights(released)
    hub.budget[SECOND] = HEADER
    with pytest.raises(EmuError, match="broke off"):
        inspect(ModelOptions()).fetch()
    assert holds(offline().fetch(), released)
    hub.budget.clear()
    inspect(ModelOptions()).fetch()
    assert holds(offline().fetch(), newer)
    hub.repositories[IMAGE_MODEL] = released  # reverted, so main is now the older snapshot
    inspect(ModelOptions()).fetch()
    assert holds(offline().fetch(), released)


def test_a_cache_without_refs_works_offline_and_gains_them_online(hub, released):
    """The first release filled the cache in this way."""
    inspect(ModelOptions()).fetch()
    for refs in Path(constants.HF_HUB_CACHE).glob("*/refs"):
        shutil.rmtree(refs)
    assert holds(offline().fetch(), released)
    assert load_codec(offline(), CPU).config.codebook_size == 512
    hub.sent.clear()
    inspect(ModelOptions())
    assert not hub.sent
    assert hf_hub_download(IMAGE_MODEL, FIRST, local_files_only=True)


def test_a_config_that_another_program_fetched_does_not_hide_the_weights(hub, released):
    inspect(ModelOptions()).fetch()
    hub.repositories[IMAGE_MODEL] = with_new_weights(released)
    hf_hub_download(IMAGE_MODEL, "config.json")
    assert holds(offline().fetch(), released)


@pytest.mark.parametrize("name", ["v2", "refs/pr/7", None], ids=["tag", "request", "commit"])
def test_a_revision_is_fetched_and_found_offline(hub, released, name):
    other = hub.revisions[IMAGE_MODEL, name or "v2"] = with_new_weights(released)
    revision = name or commit(other)
    inspect(ModelOptions()).fetch()
    with pytest.raises(CheckpointError, match=f"at {revision}: local_files_only is set"):
        offline(revision=revision)
    assert holds(inspect(ModelOptions(revision=revision)).fetch(), other)
    hub.requests.clear()
    assert holds(offline(revision=revision).fetch(), other)
    assert holds(offline().fetch(), released)
    assert not hub.requests


def test_a_cached_tag_is_not_taken_for_main(hub, released):
    hub.revisions[IMAGE_MODEL, "v2"] = with_new_weights(released)
    inspect(ModelOptions(revision="v2")).fetch()
    with pytest.raises(CheckpointError, match="not in the cache"):
        offline()


def test_a_revision_that_cannot_be_used_is_never_dropped_in_silence(hub, released, caplog):
    inspect(ModelOptions()).fetch()
    with pytest.raises(CheckpointError, match="has no revision v9"):
        inspect(ModelOptions(revision="v9"))
    with pytest.raises(OptionError, match="needs model"):
        find_vocabulary(ModelOptions(revision="v9"))
    inspect(ModelOptions(model="demo", revision="v9"))
    assert "The revision v9 is not used" in caplog.text
    for malformed in ("", "../main", "/main", "a b", "a\\b", 2):
        with pytest.raises(OptionError):
            ModelOptions(revision=malformed)


def test_the_commands_honour_the_revision_flag(hub, released, capsys, tmp_path):
    (tmp_path / "stream.json").write_text("[1]")
    stream, output = str(tmp_path / "stream.json"), ["-o", str(tmp_path / "out")]
    for words in (["check"], ["convert", *output], ["parse", stream], ["decode", stream, *output]):
        assert main([*words, "--model", "some/model", "--revision", "v9"]) == 2
        assert "some/model at v9" in "".join(capsys.readouterr())


@pytest.mark.slow
def test_from_pretrained_honours_the_hub_arguments(hub, released, tmp_path, caplog):
    from emu_gen import EmuPipeline

    hub.token = secret = "hf_secret"
    hub.repositories["some/model"] = hub.revisions["some/model", "v2"] = released
    given = {"revision": "v2", "cache_dir": tmp_path / "mine", "device": "cpu"}
    with pytest.raises(CheckpointError, match="if the model is private"):
        EmuPipeline.from_pretrained("some/model", **given)
    with caplog.at_level("DEBUG"):
        pipe = EmuPipeline.from_pretrained("some/model", token=secret, **given)
    assert not Path(constants.HF_HUB_CACHE).exists()
    pipe.save_pretrained(tmp_path / "saved")
    settings = pipe("a", height=16, width=16).results[0].settings
    shown = (pipe, pipe.config, pipe.pipeline.checkpoint, settings, ModelOptions(token=secret))
    assert secret not in repr(shown) + caplog.text
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(secret.encode() in path.read_bytes() for path in files)

    hub.requests.clear()
    EmuPipeline.from_pretrained("some/model", local_files_only=True, **given)
    assert not hub.requests


def test_a_malformed_token_is_refused_without_being_shown():
    with pytest.raises(OptionError) as refused:
        ModelOptions(token="hf_secret\nmore")
    assert "hf_secret" not in str(refused.value)


def test_a_corrupted_transfer_is_not_kept(hub, released):
    checkpoint = inspect(ModelOptions())
    hub.corrupt.add(FIRST)
    with pytest.raises(EmuError, match="wrong checksum"):
        checkpoint.fetch()
    hub.corrupt.clear()
    assert holds(checkpoint.fetch(), released)


@pytest.mark.slow
@pytest.mark.parametrize("has_symlinks", [True, False])
@pytest.mark.parametrize("is_corrupt", [True, False])
@pytest.mark.parametrize("is_online", [True, False])
def test_a_shard_is_unverified_until_its_hash_has_passed(
    hub, released, monkeypatch, has_symlinks, is_corrupt, is_online
):
    def interrupt(stream, _):
        if Path(stream.name).name == SECOND:
            raise KeyboardInterrupt
        return file_digest(stream, "sha256")

    file_digest = hashlib.file_digest
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", not has_symlinks)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS_WARNING", True)
    hub.corrupt |= {SECOND} if is_corrupt else set()
    monkeypatch.setattr(hashlib, "file_digest", interrupt)
    with pytest.raises(KeyboardInterrupt):
        inspect(ModelOptions()).fetch()
    monkeypatch.setattr(hashlib, "file_digest", file_digest)
    hub.corrupt.clear()
    if is_corrupt and not is_online:
        assert f"{SECOND} is missing" in refusal(None, local_files_only=True)
        return
    checkpoint = inspect(ModelOptions(local_files_only=not is_online))
    assert checkpoint.download_bytes() == len(released[SECOND]) * is_corrupt
    assert holds(checkpoint.fetch(), released)
    monkeypatch.setattr(hashlib, "file_digest", None)  # What has passed is not hashed again.
    assert holds(inspect(ModelOptions()).fetch(), released)
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings


def test_cached_files_that_were_cut_off_are_fetched_again(hub, released):
    folder = inspect(ModelOptions()).fetch()
    for name in (FIRST, "config.json"):
        (folder / name).write_bytes(released[name][:100])
    assert holds(inspect(ModelOptions()).fetch(), released, (FIRST, "config.json"))


def test_a_log_gets_plain_lines_of_progress(hub, released, tmp_path, monkeypatch, capsys):
    seconds = itertools.count()  # Every look at the clock is a second later.
    monkeypatch.setattr(tqdm.std, "time", lambda: next(seconds))
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    monkeypatch.setattr(utils, "are_progress_bars_disabled", lambda: False)
    load_model(checkpoint := inspect(ModelOptions()), CPU)
    convert(checkpoint, tmp_path / "converted", None, CPU.device)
    logged = capsys.readouterr().err
    assert "\r" not in logged and "\x1b" not in logged
    assert {FIRST, "Loading", "Converting"} <= {line.split(":")[0] for line in logged.splitlines()}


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
        ("mine/emu35", f"Did you mean {Path('mine/emu3.5')}?"),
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
    assert refusal(folder).startswith(f"no VQ network (give one as vq): {DEFAULT_VQ}: the hub")


@pytest.mark.parametrize("has_cached_config", [False, True])
def test_a_local_flashar_model_offline_asks_for_a_vocabulary(
    hub, released, tiny, tmp_path, has_cached_config
):
    folder = family_folder("emu-flashar", tmp_path)
    vocabulary = (folder / "emu3.tiktoken").rename(tmp_path / "emu3.tiktoken")
    if has_cached_config:
        hf_hub_download(IMAGE_MODEL, "config.json")
    hub.stop()
    message = refusal(folder)
    assert message.startswith(f"{folder} has no vocabulary (give emu3.tiktoken as tokenizer)")
    assert "demo" not in message and "give a folder" not in message
    assert inspect(ModelOptions(model=folder, tokenizer=vocabulary)).vocabulary_file == vocabulary


@pytest.mark.parametrize("option", ["vq", "tokenizer", "lora"])
def test_a_part_that_is_not_cached_names_its_own_option(hub, tiny, option):
    hub.stop()
    message = refusal(tiny, **{option: "some/part"})
    assert message.endswith(f"It is not in the cache. Go online, or give a local copy as {option}.")


@pytest.mark.slow
def test_a_local_model_loads_with_no_http_library(tiny):
    code = (
        "import sys; sys.modules.update(huggingface_hub=None, httpx2=None, httpx=None); "
        "from emu_gen import ModelOptions, Pipeline; "
        "[Pipeline.load(ModelOptions(model=name, device='cpu')) for name in sys.argv[1:]]"
    )
    subprocess.run([sys.executable, "-c", code, "demo", "demo-flash", tiny], check=True)


def test_finding_a_vocabulary_loads_no_torch():
    code = (
        "import sys; from emu_gen.checkpoint import locate as l; "
        "[l.find_vocabulary(l.ModelOptions(model=name)) for name in (None, 'demo')]; "
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
