"""A picture may be a stranger's, so `--from` lets it choose no file and no download."""

import json

import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from emu_gen import InputError
from tests.cli.commands import refuses


@pytest.fixture(autouse=True)
def no_loading(tmp_path, monkeypatch):
    def find_model(options, first):
        raise InputError(f"would load {options.model}")

    monkeypatch.setattr("emu_gen.pipeline.sizing.find_model", find_model)
    monkeypatch.chdir(tmp_path)


def replay(capsys, model, *flags, **request):
    """The last line that the command prints, for a picture whose settings were written by hand."""
    record = {"version": 1, "index": 0, "grid": [1, 1], "references": [], "model": model}
    record["request"] = {"prompt": "a", "seed": 1} | request
    (info := PngInfo()).add_text("emu-gen", json.dumps(record))
    Image.new("RGB", (16, 16)).save("a.png", pnginfo=info)
    return refuses(capsys, "generate", "--from", "a.png", *flags).splitlines()[-1]


@pytest.mark.parametrize(
    "name", ["demo", "demo-flash", "BAAI/Emu3.5-Image", "XiaomiRobotics/Xiaomi-Robotics-U0-4B"]
)
def test_a_picture_may_name_a_known_model(capsys, name):
    assert replay(capsys, {"name": name}) == f"emu-gen: would load {name}"


@pytest.mark.parametrize(
    "name", ["stranger/model", "BAAI/other", "./weights", "~/weights", "weights", "x" * 5000, None]
)
def test_any_other_model_must_be_given(capsys, tmp_path, name):
    (tmp_path / "weights").mkdir()
    message = replay(capsys, {"name": name})
    assert message.endswith("Give --model.") and len(message) < 400
    assert replay(capsys, {"name": name}, "--model", "mine") == "emu-gen: would load mine"


@pytest.mark.parametrize("name", ["u0", "demo-flash", "BAAI/Emu3.5"])
def test_a_known_name_does_not_open_a_folder_of_that_name(capsys, tmp_path, name):
    (tmp_path / name).mkdir(parents=True)
    assert replay(capsys, {"name": name}).endswith("Give --model.")
