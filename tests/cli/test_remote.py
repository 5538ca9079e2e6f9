"""`generate`, `edit` and `ask` with `--server` behave as they do alone."""

import json
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from emu_gen import InputError, ModelOptions, Pipeline, Request
from emu_gen.cli.main import main
from emu_gen.client import RemotePipeline
from emu_gen.io import progress
from emu_gen.io.urls import server_url
from emu_gen.media.metadata import read_settings
from emu_gen.messages import as_flag
from emu_gen.server.access import AccessPolicy
from tests.cli.commands import refuses, reports, succeeds
from tests.server import servers
from tests.server.servers import ANSWER, KEY, running, wait_until
from vq_decoder import Codec

QUICK = "--size", "48x32", "--max-text-tokens", "0", "--seed", "5"
PHOTO = "--image", "../photo.jpg", "--area", "1024"
TALE = "--max-text-tokens", "3", "--max-images", "2", "-o", "tale"
LONG = "--size", "1024x1024", "--max-text-tokens", "0", "--window", "1"


@pytest.fixture(scope="module")
def pipeline(tiny):
    return Pipeline.load(ModelOptions(model=str(tiny), device="cpu", batch_size=2))


@pytest.fixture(autouse=True)
def plain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(servers, "DEFAULTS", {})
    monkeypatch.delenv("EMU_GEN_API_KEY", raising=False)
    Image.effect_noise((60, 40), 50).save("photo.jpg")


@pytest.fixture
def server(pipeline, monkeypatch):
    with running(pipeline) as server:
        monkeypatch.setenv("EMU_GEN_SERVER", server.url)
        yield server


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def compare(capsys, tmp_path, monkeypatch):
    """Runs a command alone and on the server, and asserts the same files and the same report."""

    def compare(server, model, command):
        made = []
        for where in ("none", server.url):
            monkeypatch.chdir(folder := Path(tempfile.mkdtemp(dir=tmp_path)))
            options = (
                "--model",
                model,
                "--device",
                "cpu",
                "--server",
                where,
                "--save-tokens",
                "t.json",
            )
            report = reports(capsys, *command, *options)
            assert report["passes"] > 0 and report["seconds"]["sample"] > 0
            same = {key: report[key] for key in report.keys() - {"passes", "seconds", "notes"}}
            made.append((same, len(report["notes"]), contents(folder)))
        assert made[0] == made[1] and len(made[0][2]) > 1 and server.submitted

    return compare


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ["generate", "一只狐狸\n\u2028{x}", *QUICK, "-n", 3, "-o", "a.png"],
        ["edit", "redder", *PHOTO, *QUICK[2:], "-o", "a.jpg"],
        ["edit", "redder", *PHOTO, "--mask", "../photo.jpg", *QUICK[2:], "-o", "a.png"],
        ["edit", "redder", *PHOTO, "--keep-size", "--logprobs", *QUICK[2:], "-o", "a.png"],
        ["generate", "a", "--task", "story", *QUICK, *TALE],
        ["ask", "why?", *PHOTO, "--max-text-tokens", 9, "--seed", 1, "--logprobs", "-o", "a.txt"],
    ],
    ids=["generate", "edit", "mask", "keep-size", "story", "ask"],
)
def test_the_files_and_the_report_are_the_same(compare, server, tiny, command):
    compare(server, tiny, command)


@pytest.mark.slow
def test_a_diagonal_model_gives_the_same_too(compare, tiny_flash):
    edit = "edit", "redder", *PHOTO, "--seed", 5, "--logprobs", "-o", "a.png"
    with running(Pipeline.load(ModelOptions(model=str(tiny_flash), device="cpu"))) as server:
        compare(server, tiny_flash, ["generate", "a", *QUICK, "-n", 2, "-o", "a.png"])
        compare(server, tiny_flash, [*edit, "--mask", "../photo.jpg"])


def test_a_short_name_matches_the_servers_hub_id(server):
    with closing(RemotePipeline(server.url)) as remote:
        remote.name = "XiaomiRobotics/Xiaomi-Robotics-U0-4B"
        remote.check(ModelOptions(model="u0-4b"))
        with pytest.raises(InputError, match="U0-4B, not u0"):
            remote.check(ModelOptions(model="u0"))


def test_a_logits_processor_is_refused(server):
    request = Request("a", logits_processor=lambda c, u, places: c)
    with closing(RemotePipeline(server.url)) as remote:
        with pytest.raises(InputError, match="through a server"):
            remote.submit(request, 0)
        assert remote.active == 0


def test_an_edit_is_replayed_without_its_reference(capsys, server, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    edit = "edit", "a", "--image", "photo.jpg", "--area", 1024, *QUICK
    succeeds(capsys, *edit, "--embed-references", "-o", "a.png")
    printed = succeeds(capsys, "generate", "--from", "a.png", "--embed-references", "-o", "b.png")
    assert (tmp_path / "b.png").read_bytes() == (tmp_path / "a.png").read_bytes()
    assert printed.out == "b.png\n" and "rows/s" in printed.err and server.url in printed.err


def test_a_served_edit_holds_no_reference_and_its_replay_asks_for_one(capsys, pipeline, tmp_path):
    Image.effect_noise((60, 40), 50).save("other.png")
    with running(pipeline, defaults={"embed_references": True}) as server:
        edit = "edit", "--server", server.url, "--area", 1024, *QUICK
        succeeds(capsys, *edit, "a", "--image", "photo.jpg", "-o", "a.png")
        [reference] = read_settings("a.png").references
        assert reference.digest and not reference.codes
        replay = *edit, "--from", "a.png", "-o", "b.png"
        assert "Give it with --image" in refuses(capsys, *replay)
        assert "not reference 1" in succeeds(capsys, *replay, "--image", "other.png").err
        assert "not reference 1" not in succeeds(capsys, *replay, "--image", "photo.jpg").err
    assert (tmp_path / "b.png").read_bytes() == (tmp_path / "a.png").read_bytes()


def test_a_replay_that_the_server_cannot_match_says_what_to_add(capsys, server, tiny):
    alone = "--server", "none", "--model", tiny, "--quantize", "int8"
    succeeds(capsys, "generate", "a", *QUICK, *alone, "-o", "a.png")
    assert "add --quantize none." in refuses(capsys, "generate", "--from", "a.png")
    succeeds(capsys, "generate", "--from", "a.png", "--quantize", "none")


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ({"grid": [1, 2], "codes": [0]}, "that many whole numbers"),
        ({"grid": 2, "codes": [0, 0]}, "that many whole numbers"),
        ({"grid": [1, 1], "codes": [10**6]}, "the codebook has 512"),
        ({"grid": [1, 1], "codes": [0], "vq": "other"}, "another VQ network"),
    ],
)
def test_the_server_checks_a_reference_in_codes(server, pipeline, reference, message):
    image = {"vq": pipeline.codec.network.fingerprint} | reference
    reply = server.call(ANSWER, {"prompt": "a", "task": "x2i", "image": image})
    error = reply.events[-1]["error"] if reply.status == 200 else reply.error
    assert error["type"] == "invalid_request_error" and message in error["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "demo"], "--model: the server runs with Emu3.5-Image-tiny"),
        (["--quantize", "int4"], "--quantize: the server runs with none, not int4"),
        (["--dtype", "bf16"], "with float32, not bfloat16"),
        (["--vq", "other"], "--vq: a server fixes this"),
        (["--size", "8192x64"], "--size: this gives 8192×64"),
        (["--image", "none.png"], "none.png: no such file"),
        (["--image", "photo.jpg", "--image", "text.png"], "text.png is damaged"),
        (["--server", "ftp://127.0.0.1"], "--server: must be a URL"),
        (["--server", "http://me:secret@127.0.0.1"], "must not hold a user name or a key"),
        (["--server", "none", "--api-key", "a"], "Give --server too"),
    ],
)
def test_a_refusal_is_one_line(capsys, server, tmp_path, arguments, message):
    (tmp_path / "text.png").write_text("text")
    [line] = refuses(capsys, "generate", "a", "--seed", 1, *arguments).splitlines()
    assert message in line and "secret" not in line and not (tmp_path / "outputs").exists()


def test_an_address_may_be_written_in_several_ways():
    for text in ("127.0.0.1:81", " http://127.0.0.1:81/ ", "HTTP://127.0.0.1:81/v1/"):
        assert server_url(text) == "http://127.0.0.1:81"
    assert server_url("https://[::1]/emu/v1") == "https://[::1]/emu"
    for text in ("8000", "http://", "127.0.0.1:port", "http://a b", "http://[::1", "a?key=1"):
        with pytest.raises(ValueError, match="must be a URL"):
            server_url(text)


def test_a_server_that_is_down_or_is_something_else(capsys, server):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        [line] = refuses(capsys, "generate", "a", "--server", address).splitlines()
        with pytest.raises(ConnectionRefusedError) as refused:  # each system has its own words
            socket.create_connection(unused.getsockname())
    words = refused.value.strerror.rstrip(".")
    assert f"cannot reach the server at http://{address} ({words[0].lower()}{words[1:]})" in line
    assert "not an emu-gen server" in refuses(capsys, "ask", "a", "--server", f"{server.url}/other")


def test_a_server_with_a_key_and_without_metadata(capsys, pipeline, monkeypatch):
    monkeypatch.setattr(servers, "AccessPolicy", lambda: AccessPolicy(KEY))
    with running(pipeline, metadata=False) as server:
        command = "generate", "a", *QUICK, "--server", server.url, "-o", "a.png"
        assert "needs an API key. Set EMU_GEN_API_KEY" in refuses(capsys, *command)
        monkeypatch.setenv("EMU_GEN_API_KEY", "wrong")
        assert "refused the API key" in refuses(capsys, *command)
        assert "carry no settings" in succeeds(capsys, *command, "--api-key", KEY).err
    assert read_settings("a.png") is None


@pytest.mark.slow
def test_a_full_queue_is_waited_for(capsys, server, caplog):
    server.unpaused.clear()
    others = server.send(ANSWER, {"prompt": "a", "task": "ask", "max_text_tokens": 1, "n": 3})
    wait_until(lambda: server.answers_held() == 3)
    threading.Thread(
        target=lambda: (wait_until(lambda: "busy" in caplog.text), server.unpaused.set())
    ).start()
    assert "Waiting for a place" in succeeds(capsys, "generate", "a", *QUICK).err
    others.finish()


def test_a_failure_on_the_server_keeps_the_tokens(capsys, server, tmp_path, monkeypatch):
    monkeypatch.setattr(Codec, "decode", lambda *_, **__: 1 / 0)
    assert main(["generate", "a", *QUICK, "-o", "out/a.png"]) == 1
    [saved] = (tmp_path / "out").iterdir()
    assert len(json.loads(saved.read_text())) == 13
    assert "on the server: the VQ network" in capsys.readouterr().err


@pytest.mark.slow
def test_ctrl_c_stops_the_server_and_no_torch_is_loaded(server, tmp_path):
    script = (
        "import sys; from emu_gen.cli.main import main\n"
        "from emu_gen.io import progress; progress.LOG_SECONDS = 0\n"
        "status = main(sys.argv[1:])\n"
        "sys.exit('torch was loaded' if 'torch' in sys.modules else status)"
    )
    command = [sys.executable, "-c", script, "generate", "a", *LONG, "--save-tokens", "t.json"]
    process, seen = subprocess.Popen(command, stderr=subprocess.PIPE, text=True), ""
    while "Drawing" not in seen:
        seen += (letter := process.stderr.read(1))
        assert letter, seen
    process.send_signal(signal.SIGINT)
    assert process.communicate()[1].endswith("interrupted\n") and process.returncode == 130
    assert json.loads((tmp_path / "t.json").read_text())
    wait_until(lambda: server.metric("emu_gen_answers_total", outcome="cancelled") == 1)


@pytest.fixture(scope="module")
def adapted(tiny, tmp_path_factory):
    """A pipeline with the adapter `ink` at half strength."""
    (folder := tmp_path_factory.mktemp("adapters") / "ink").mkdir()
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["up_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    sizes = json.loads((tiny / "config.json").read_text())
    shapes = {"A": (1, sizes["hidden_size"]), "B": (sizes["intermediate_size"], 1)}
    key = "base_model.model.model.layers.0.mlp.up_proj.lora_{}.weight"
    weights = {key.format(half): torch.ones(shape) for half, shape in shapes.items()}
    save_file(weights, folder / "adapter_model.safetensors")
    return Pipeline.load(ModelOptions(model=str(tiny), device="cpu", lora=f"{folder}:0.5"))


@pytest.mark.slow
def test_a_replay_needs_the_pictures_adapters(capsys, server, adapted, tiny, tmp_path):
    succeeds(capsys, "generate", "a", *QUICK, "-o", "plain.png")
    with running(adapted) as inked:
        [listed] = inked.call("/v1/models").json["data"][0]["adapters"]
        there = "generate", "--server", inked.url
        succeeds(capsys, *there, "a", *QUICK, "-o", "ink.png")
        assert read_settings("ink.png").model["lora"] == [listed] and listed["name"] == "ink"
        succeeds(capsys, *there, "--from", "ink.png", "-o", "again.png")
        assert (tmp_path / "again.png").read_bytes() == (tmp_path / "ink.png").read_bytes()
        for model in ((), ("--model", tiny)):
            refusal = refuses(capsys, *there, "--from", "plain.png", *model)
            assert "made with none. To replay the picture anyway, add --lora ink:0.5." in refusal
        succeeds(capsys, *there, "--from", "plain.png", "--lora", "ink:0.5")
        assert "adapters ink:0.5" in succeeds(capsys, *there, "a", *QUICK, "--model", tiny).err
        assert "with ink:0.5, not ink:1.0" in refuses(capsys, *there, "a", "--lora", "ink")
    refusal = refuses(capsys, "generate", "--from", "ink.png")
    assert "runs with no adapter" in refusal and f"add --model {tiny.name}." in refusal
    succeeds(capsys, "generate", "--from", "ink.png", "--model", tiny.name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model: model.options.update(quantize="int8"), "with int8, not none"),
        (lambda model: model.options.update(kv_cache="int8"), "add --kv-cache int8"),
        (lambda model: model.adapters[0].update(digest="retrained"), "ink:0.5 \\(retrained"),
        (lambda model: model.adapters[0].update(scale=1.0), "runs with ink:1.0"),
        (lambda model: model._replace(vq="other"), "another VQ network"),
    ],
    ids=["quantize", "kv-cache", "weights", "scale", "vq"],
)
def test_a_replay_is_refused_wherever_the_server_differs(adapted, change, words):
    with running(adapted) as server, closing(RemotePipeline(server.url)) as remote:
        remote.prepare_replay(adapted.record, ())
        remote._model = change(remote._model) or remote._model
        with pytest.raises(InputError) as caught:
            remote.prepare_replay(adapted.record, ())
    assert re.search(words, caught.value.message.render(as_flag))


def test_the_servers_defaults_stay_out_of_a_replay(capsys, pipeline, server, tmp_path):
    succeeds(capsys, "generate", "a", *QUICK, "-o", "a.png")
    with running(pipeline, defaults={"negative_prompt": "blurry"}) as other:
        succeeds(capsys, "generate", "--from", "a.png", "--server", other.url, "-o", "b.png")
    assert (tmp_path / "b.png").read_bytes() == (tmp_path / "a.png").read_bytes()


def test_errors_and_notes_are_spelled_for_their_reader(capsys, server):
    assert "smaller --size or --area," in refuses(capsys, "generate", "a", "--size", "4096x4096")
    with closing(RemotePipeline(server.url)) as remote:
        remote.submit(Request("a", size="4096x4096"), 0)
        with pytest.raises(InputError, match="smaller size or area,"):
            remote.step()
    edit = "edit", "a", "--image", "photo.jpg", "--area", 1024, "--keep-size", "--aspect", "2:1"
    assert "so --aspect has no effect" in succeeds(capsys, *edit, *QUICK[2:]).err
