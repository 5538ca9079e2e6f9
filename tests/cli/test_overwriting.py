"""No command writes over one of its inputs, unless `-o` names that very picture."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.checkpoints import DATA
from tests.cli.commands import refuses, succeeds
from tests.photos import photo
from tests.systems import link

EDIT = "edit a --image a-1.png"


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("story").mkdir()
    for name in ("a-1.png", "mask-2.png", "story/image-001.png", "story/reference-1.png"):
        photo(32, 32).save(name)
    photo(32, 32).save("picture.txt", "PNG")
    link("link.png", "a-1.png")
    Path("config.txt").write_text("json: false")
    Path("edit.yaml").write_text("image: a-1.png")
    shutil.copy(DATA / "settings-v1.png", "ours-1.png")
    shutil.copy(DATA / "story.pb", "story.pb")
    Path("link").mkdir()
    link("link/image-001.png", "../story.pb")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        f"{EDIT} -n 2 -o a.png",
        f"{EDIT} -o link.png",
        f"{EDIT} --save-tokens a-1.png",
        f"{EDIT} -n 2 --save-tokens story/../a.png",
        f"{EDIT} --mask mask-2.png -n 2 -o mask.png",
        f"{EDIT} --config config.txt --save-tokens config.txt",
        "edit a --config edit.yaml -n 2 -o a.png",
        "generate --from ours-1.png -n 2 -o ours.png",
        "generate a --task story --image story/image-001.png -o story",
        "generate a --task story --image story/reference-1.png -o story",
        "ask a --image picture.txt -o picture.txt",
        "decode story.pb -o link",
    ],
)
def test_it_is_refused_before_the_model_is_looked_for(capsys, command):
    before = contents()
    assert "would be overwritten" in refuses(capsys, *command.split(), "--model", "./missing")
    assert contents() == before


@pytest.mark.parametrize(
    "flags", ["picture.txt -o picture.txt", "a-1.png --config config.txt -o config.txt"]
)
def test_encode_refuses_it_too(capsys, flags):
    assert "would be overwritten" in refuses(capsys, "encode", *flags.split())


def test_tokens_may_not_replace_a_file_of_the_story(capsys):
    story = "generate", "a", "--task", "story", "-o", "story"
    assert "same file" in refuses(capsys, *story, "--save-tokens", "story/segments.json")


def test_a_picture_is_edited_in_place_where_the_output_names_it(capsys, tiny, tmp_path):
    quick = "--size", "16x16", "--area", 1024, "--max-text-tokens", 0, "--device", "cpu"
    succeeds(capsys, *EDIT.split(), *quick, "--model", tiny, "-o", tmp_path / "a-1.png")
    assert Image.open("a-1.png").size == (16, 16)
