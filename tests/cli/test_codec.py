import json
import weakref
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from emu_gen.cli import streams
from emu_gen.cli.main import main
from emu_gen.errors import EmuError
from emu_gen.media import story
from emu_gen.media.story_file import write_story
from emu_gen.pipeline.codec import ImageCodec
from emu_gen.sizes import Grid
from emu_gen.stream.parser import ImageSegment, TextSegment, parse
from emu_gen.stream.vocabulary import Vocabulary
from emu_gen.stream.writer import write
from tests.checkpoints import DATA, read_data
from tests.cli.commands import refuses, reports, succeeds

V = Vocabulary(300, 512)
IMAGE = ImageSegment(Grid(3, 2), (0, 1, 2, 3, 4, 511))
ONE = write([IMAGE], V)
STORY = write([TextSegment("image_cot", (65,)), IMAGE, TextSegment("text", (64,)), IMAGE], V)
WIDE = DATA / "images" / "wide.png"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty cache"))
    for name, ids in {"one": ONE, "story": STORY, "cut": ONE[:-2], "text": [64]}.items():
        Path(f"{name}.json").write_text(json.dumps(ids))
    return tmp_path


@pytest.fixture
def model(tiny):
    return "--model", tiny, "--device", "cpu"


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(streams, "loaded_codec", lambda _: pytest.fail("the VQ network was loaded"))


def load(name):
    return json.loads(Path(name).read_text(encoding="utf-8"))


def levels(path):
    return np.asarray(Image.open(path)).astype(int)


def test_encode_gives_baais_codes(capsys, small):
    case = read_data("parts.json")["encode"][0]
    options = ("--vq", small / "vq", "--device", "cpu", "--area", case["area"], "-o", "a.json")
    report = reports(capsys, "encode", DATA / "images" / case["picture"], *options)
    [image] = parse(load("a.json"), Vocabulary())
    assert np.reshape(image.codes, image.grid).tolist() == case["codes"]
    assert report == {"path": "a.json", "grid": [5, 7], "tokens": 45}


def test_several_pictures_are_encoded_with_one_load(capsys, model, monkeypatch):
    Path("photos").mkdir()
    for name, size in {"10.JPG": (20, 80), "2.png": (40, 40), "._2.png": (9, 9)}.items():
        Image.new("RGB", size, "red").save(f"photos/{name}")
    options, loads, real = (*model, "--area", 1024), [], streams.loaded_codec
    monkeypatch.setattr(streams, "loaded_codec", lambda given: loads.append(given) or real(given))
    items = reports(capsys, "encode", "photos", WIDE, *options, "-o", "out")["items"]
    assert [Path(item["path"]) for item in items] == [
        Path(f"out/{n}.json") for n in (2, 10, "wide")
    ]
    assert len(loads) == 1
    succeeds(capsys, "encode", items[1]["picture"], *options, "-o", "alone.json")
    assert load("alone.json") == load("out/10.json") != load("out/2.json")
    Path("alone.json").rename("2.json")  # It is no file that a run has made there.
    assert "2.json is there already" in refuses(capsys, "encode", "photos", *options, "-o", ".")


def test_decode_gives_baais_pictures(capsys, small):
    run = next(run for run in read_data("runs.json") if run["name"] == "story")
    Path("run.json").write_text(json.dumps(run["generated_ids"]))
    printed = succeeds(
        capsys, "decode", "run.json", "--vq", small / "vq", "--device", "cpu", "-o", "out", "--json"
    )
    for image, name in zip(json.loads(printed.out)["images"], run["pictures"], strict=True):
        assert np.abs(levels(image["path"]) - levels(DATA / "images" / name)).max() <= 1
    assert "The text is left out" in printed.err


def test_a_decoded_picture_encodes_to_its_own_codes_unless_an_area_is_given(capsys, model):
    assert succeeds(capsys, "decode", "one.json", *model, "-o", "a.png").out == "a.png\n"
    succeeds(capsys, "encode", "a.png", *model, "-o", "a.npy")
    assert np.load("a.npy").tolist() == ONE
    assert reports(capsys, "encode", "a.png", *model, "--area", "64x96")["grid"] == [6, 4]


def test_metadata_can_be_left_out(capsys, model):
    succeeds(capsys, "decode", "one.json", *model, "-o", "a.png", "--no-metadata")
    assert Image.open("a.png").info == {}


def test_default_names_are_fresh(capsys, model):
    names = [succeeds(capsys, "decode", "one.json", *model).out.strip() for _ in range(2)]
    assert sorted(names) == sorted(map(str, Path("outputs").glob("one-*.png")))
    assert len(set(names)) == 2


def test_several_pictures_make_a_folder(capsys, model):
    assert reports(capsys, "decode", "story.json", *model, "-o", "out") == {
        "output": "out",
        "images": [{"path": str(Path(f"out/image-00{n}.png")), "grid": [3, 2]} for n in (1, 2)],
        "text": ["a"],
    }
    kinds = [one["type"] for one in load("out/segments.json")["segments"]]
    assert kinds == ["image_cot", "image", "text", "image"]


def test_partial_renders_the_finished_rows(capsys, model):
    assert "--partial" in refuses(capsys, "decode", "cut.json", *model)
    printed = succeeds(capsys, "decode", "cut.json", *model, "--partial", "-o", "a.webp")
    assert "cut off" in printed.err
    assert (Image.open("a.webp").format, Image.open("a.webp").size) == ("WEBP", (32, 32))
    assert succeeds(capsys, "decode", "one.json", *model, "--partial").err == ""


def test_baais_story_file_is_unpacked_with_no_network(capsys, no_loading):
    report = reports(capsys, "decode", DATA / "story.pb", "-o", "out")
    assert report["text"] == ["First the sun rose.", "Then it set."]
    for number, image in enumerate(report["images"]):
        assert (levels(image["path"]) == levels(DATA / "images" / f"story-{number}.png")).all()
    record = load("out/segments.json")
    assert record["prompt"] == "Tell a story about this place."
    assert record["references"] == [{"file": "reference-1.png", "size": [192, 124]}]


@pytest.mark.parametrize("name", ["many.pb", "many.json"])
def test_pictures_are_held_one_at_a_time(capsys, model, monkeypatch, name):
    write_story(Path("many.pb"), "", [WIDE] * 5, [WIDE] * 5)
    Path("many.json").write_text(json.dumps(write([IMAGE] * 5, V)))
    made, held, new, save = [], [], Image.Image._new, story.save_picture

    def watched(self, core):
        made.append(weakref.ref(image := new(self, core)))
        return image

    def counting(*arguments):
        held.append(sum(one() is not None for one in made))
        save(*arguments)

    monkeypatch.setattr(Image.Image, "_new", watched)
    monkeypatch.setattr(story, "save_picture", counting)
    assert len(reports(capsys, "decode", name, *model, "-o", "out")["images"]) == 5
    assert set(held) == {1}


def test_a_damaged_picture_in_a_story_file_is_found_before_any_is_written(capsys):
    data = (DATA / "story.pb").read_bytes()
    at = data.rindex(b"IDAT") + 4
    Path("bad.pb").write_bytes(data[:at] + bytes(20) + data[at + 20 :])
    assert "in bad.pb, the picture is damaged" in refuses(capsys, "decode", "bad.pb", "-o", "out")
    assert not Path("out").exists()


def test_a_failure_keeps_the_pictures_that_were_decoded(model, monkeypatch):
    outcomes = [Image.new("RGB", (32, 48)), EmuError("no more")]
    monkeypatch.setattr(ImageCodec, "decode", Mock(side_effect=outcomes))
    assert main(["decode", "story.json", *map(str, model), "-o", "out"]) == 1
    record = load("out/segments.json")
    assert (record["segments"][1]["file"], record["ended"]) == ("image-001.png", "failed")


def test_a_stream_goes_into_a_story_file_and_out_again(capsys, model):
    succeeds(capsys, "decode", "story.json", *model, "-o", "a.pb")
    assert len(reports(capsys, "decode", "a.pb")["images"]) == 2
    assert "decode" in refuses(capsys, "parse", "a.pb")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["decode", "gone.json"], "gone.json: no such file"),
        (["decode", "text.json"], "text.json has no image"),
        (["decode", "story.json", "-o", "a.png"], "holds 2 pictures. Give a folder"),
        (["decode", "one.json", "-o", "a.gif"], "a.gif: a picture's name must end in"),
        (["decode", "one.json", "-o", "one.json/a.png"], f"cannot write {Path('one.json/a.png')}"),
        (["decode", "one.json", "-o", ""], "--output: must be a path"),
        (["decode", WIDE], "is a picture, not a token stream"),
        (["decode", DATA / "story.pb", "-o", "a.pb"], "is a story file already"),
        (["encode", "one.json"], "one.json is damaged, or is no picture"),
        (["encode", WIDE, "one.json"], "one.json is damaged, or is no picture"),
        (["encode", WIDE, WIDE], "would both give wide.json"),
        (["encode", WIDE, WIDE, "-o", "a.npy"], "several pictures need a folder"),
        (["encode", "."], "has no pictures"),
        (["encode", WIDE, "-o", "a.png"], "a.png must end in .json"),
        (["encode", WIDE, "-o", "one.json/a.json"], "cannot write"),
        (["encode", WIDE, "--area", "8000x8000"], "the limit is 256 tokens a side"),
        (["encode", WIDE, "--area", "big"], "--area: must be"),
    ],
)
def test_a_fault_is_found_before_loading(capsys, folder, model, no_loading, arguments, message):
    before = set(folder.iterdir())
    assert message in refuses(capsys, *arguments, *model)
    assert set(folder.iterdir()) == before
