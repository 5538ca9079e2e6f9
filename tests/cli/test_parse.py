import json
import os
import subprocess
import sys

import pytest
from PIL import Image

from emu_gen.media.metadata import save_picture
from emu_gen.media.settings import Settings
from emu_gen.sizes import Grid
from emu_gen.stream.vocabulary import Vocabulary
from emu_gen.stream.writer import image_tokens
from tests.checkpoints import read_data
from tests.cli.commands import refuses, reports, succeeds

EDIT = [1723, *image_tokens(Vocabulary(), Grid(51, 80), [7] * 4080)]
IMAGE = {"type": "image", "grid": [51, 80]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty cache"))
    (tmp_path / "edit.json").write_text(json.dumps(EDIT))
    Image.new("RGB", (1536, 992)).save("wide.jpg")
    return tmp_path


def test_with_no_vocabulary_text_comes_back_as_ids(capsys):
    wanted = {"segments": [{"type": "text", "ids": [1723]}, IMAGE]}
    assert reports(capsys, "parse", "edit.json") == wanted
    lines = succeeds(capsys, "parse", "edit.json").out.splitlines()
    assert lines == ["text        ids [1723]", "image       51*80 (rows*columns)"]


def test_with_the_real_vocabulary(capsys, real_vocabulary):
    found = reports(capsys, "parse", "edit.json", "--tokenizer", real_vocabulary)
    assert found == {"segments": [{"type": "text", "text": "urs"}, IMAGE]}


def test_another_models_ids(capsys, folder, tiny):
    ids = [64, *image_tokens(Vocabulary(300, 512), Grid(1, 2), [0, 511])]
    (folder / "a.json").write_text(json.dumps(ids))
    found = reports(capsys, "parse", "a.json", "--model", tiny)["segments"]
    assert found == [{"type": "text", "text": "a"}, {"type": "image", "grid": [1, 2]}]
    assert "the codebook has 512" in refuses(
        capsys, "parse", write(folder, "1023"), "--model", tiny
    )


def write(folder, content):
    (folder / "stream.txt").write_text(content, encoding="utf-8")
    return "stream.txt"


def test_every_recorded_stream_gets_its_verdict(capsys, folder):
    streams = read_data("streams.json")
    for case in streams["valid"]:
        found = reports(capsys, "parse", write(folder, case["stream"]))["segments"]
        assert [one["type"] for one in found] == case["segments"]
    for case in streams["invalid"]:
        message = refuses(capsys, "parse", write(folder, case["stream"]))
        assert "stream.txt: token " in message
        assert case["cause"].partition(";")[0] in message


def test_text_is_shown_as_it_is_but_for_control_sequences(capsys, folder):
    text = "[red] <b> 一只猫 \x1b[2J\x9b"
    name = write(folder, f"{text}<|extra_101|>")
    assert succeeds(capsys, "parse", name).out == "text        [red] <b> 一只猫 \\x1b[2J\\x9b\n"
    printed = succeeds(capsys, "parse", name, "--json").out
    assert printed.rstrip().isprintable()
    assert json.loads(printed)["segments"][0]["text"] == text


def test_the_reference_check(capsys, folder):
    Image.new("RGB", (992, 1536)).save("tall.jpg")
    succeeds(capsys, "parse", "edit.json", "--reference", "wide.jpg")
    for extra, message in [
        (["--reference", "tall.jpg"], "image 1 is 51*80, but tall.jpg gives 80*51"),
        (["--reference", "wide.jpg", "--area", "720x720"], "wide.jpg gives 36*56"),
        (["--reference", "gone.jpg"], "gone.jpg: no such file"),
        (["--area", "720x720"], "--area: sizes the picture of --reference"),
    ]:
        assert message in refuses(capsys, "parse", "edit.json", *extra)
    assert "no image" in refuses(capsys, "parse", write(folder, "64"), "--reference", "wide.jpg")


def test_our_own_picture_gives_its_own_grid(capsys, folder):
    settings = Settings({}, {}, Grid(1, 2), (0, 0))
    save_picture(Image.new("RGB", (32, 16)), folder / "own.png", settings)
    name = write(folder, json.dumps(image_tokens(Vocabulary(), settings.grid, settings.codes)))
    succeeds(capsys, "parse", name, "--reference", "own.png")
    assert "45*91" in refuses(capsys, "parse", name, "--reference", "own.png", "--area", "1024^2")


def test_the_size_limit(capsys, folder):
    os.truncate("edit.json", 64 * 2**20 + 1)
    assert "edit.json is larger than the limit of 64 MiB" in refuses(capsys, "parse", "edit.json")


def test_standard_input_is_read_and_no_torch_is_loaded(folder):
    script = (
        "import sys; from emu_gen.cli.main import main\n"
        "status = main(['parse', '-', '--json', '--reference', 'wide.jpg'])\n"
        "sys.exit(status or 'torch' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], input=json.dumps(EDIT), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["segments"][1] == IMAGE
