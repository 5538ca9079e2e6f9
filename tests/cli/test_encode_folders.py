import json
import os
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from PIL import Image

from emu_gen.cli import encoding, streams, token_folder
from emu_gen.cli.main import main
from emu_gen.errors import EmuError
from emu_gen.io import files
from tests.checkpoints import DATA
from tests.cli.commands import refuses, reports, succeeds

RECORD = Path("out", token_folder.STATE_FOLDER, "record.jsonl")


@pytest.fixture
def encode(tiny, tmp_path, monkeypatch):
    """The start of a command. `photos` has three pictures."""
    monkeypatch.chdir(tmp_path)
    for name, colour in {"1.bmp": "red", "cats/1.bmp": "blue", "cats/old/2.bmp": "black"}.items():
        draw(f"photos/{name}", colour)
    return "encode", "--model", str(tiny), "--device", "cpu", "--area", "1024", "-o", "out"


def draw(name, colour="green"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (32, 32), colour).save(name)


def made(folder="out"):
    """Every file but the record, hidden ones too."""
    paths = [path for path in Path(folder).rglob("*") if path.parent.name != RECORD.parent.name]
    return {one.relative_to(folder).as_posix(): one.read_bytes() for one in paths if one.is_file()}


def written(printed):
    return [Path(line).as_posix() for line in printed.out.splitlines()]


def forbid(monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *_: pytest.fail(f"{name} was called"))


def test_the_structure_is_kept_and_only_pictures_are_read(capsys, encode):
    for name in ("1.PNG", "v1.2.png", ".hidden/3.png", "cats/._1.png", "__MACOSX/4.png"):
        draw(f"photos/{name}")
    for name in ("1.txt", "Thumbs.db", "cats/film.mov"):
        Path("photos", name).touch()
    printed = succeeds(capsys, *encode, "photos")
    names = {"1.bmp.json", "1.PNG.json", "v1.2.json", "cats/1.json", "cats/old/2.json"}
    assert made().keys() == names
    assert printed.err == "Files that are left out: 1 .mov.\nout: 5 encoded, 0 already done.\n"
    succeeds(capsys, *encode, "photos/cats/1.bmp", "-o", "alone.json")
    assert Path("alone.json").read_bytes() == made()["cats/1.json"] != made()["1.bmp.json"]


def test_a_finished_run_reads_no_picture_and_loads_nothing(capsys, encode, monkeypatch):
    command = (*encode, "photos", "-o", "photos/tokens")
    first = reports(capsys, *command)
    assert first["items"][0]["tokens"] == len(json.loads(made("photos/tokens")["1.json"]))
    forbid(monkeypatch, streams, "loaded_codec")
    forbid(monkeypatch, token_folder, "read_file")
    assert reports(capsys, *command) == first


def test_only_changed_new_and_deleted_ones_are_made_again(capsys, encode):
    succeeds(capsys, *encode, "photos")
    draw("photos/1.bmp", "white")
    os.utime("photos/1.bmp", (1, 1))  # older, and of the same size
    os.utime("photos/cats/1.bmp", (1, 1))  # only touched
    draw("photos/cats/1.png")  # Its namesake keeps its file.
    Path("out/cats/old/2.json").unlink()
    before = made()
    again = written(succeeds(capsys, *encode, "photos"))
    assert again == ["out/1.json", "out/cats/1.png.json", "out/cats/old/2.json"]
    assert made()["1.json"] != before["1.json"]
    assert len(made()) == 4


@pytest.mark.slow
def test_a_moved_data_set_is_known_and_another_replaces_nothing(capsys, encode, monkeypatch):
    succeeds(capsys, *encode, "photos")
    before = made()
    forbid(monkeypatch, streams, "loaded_codec")
    shutil.copytree("photos", "copy", ignore=shutil.ignore_patterns("old"))
    printed = succeeds(capsys, *encode, "copy")
    assert "0 encoded, 2 already done" in printed.err
    assert "1, such as cats/old/2.json. They are kept" in printed.err
    draw("other/1.bmp")
    assert "1.json was made from another picture" in refuses(capsys, *encode, "other")
    assert made() == before


@pytest.mark.slow
def test_other_settings_are_refused_while_a_file_is_left(capsys, encode, tiny):
    succeeds(capsys, *encode, "photos")
    assert "with --area 1024. Give that" in refuses(capsys, *encode, "photos", "--area", 4096)
    shutil.copytree(tiny / "vq", "vq")
    weights = torch.load("vq/model.ckpt")
    weights["encoder.conv_in.bias"] = weights["encoder.conv_in.bias"] + 1  # the same codebook
    torch.save(weights, "vq/model.ckpt")
    assert "another VQ network" in refuses(capsys, *encode, "photos", "--vq", "vq")
    for name in made():
        Path("out", name).unlink()
    assert len(written(succeeds(capsys, *encode, "photos", "--vq", "vq"))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("stop", [KeyboardInterrupt(), EmuError("the disk is full")])
def test_a_stop_loses_only_the_picture_in_flight(capsys, encode, monkeypatch, stop):
    succeeds(capsys, *encode, "photos")
    for name in ("1.bmp", "cats/1.bmp"):
        draw(f"photos/{name}", "white")
    write = encoding.write_tokens

    def stopping(path, *arguments):
        if path.parent.name == "cats":  # Its line is in the record by now.
            raise stop
        write(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(encoding, "write_tokens", stopping)
        assert main([*encode, "photos"]) in (1, 130)
    assert "run it again with -o out" in capsys.readouterr().err
    # A kill can leave these too.
    Path("out/cats", files.PARTIAL_FILES.replace("*", "0")).write_bytes(b"[1, 2")
    RECORD.write_bytes(RECORD.read_bytes() + b'\n["cats/old/2.json", ["')
    assert written(succeeds(capsys, *encode, "photos")) == ["out/cats/1.json"]
    succeeds(capsys, *encode, "photos", "-o", "unbroken")
    assert made() == made("unbroken")


def test_a_damaged_picture_fails_alone_and_on_every_run(capsys, encode, monkeypatch):
    Path("photos/0.jpg").write_bytes(b"\xff\xd8\xff")
    for _ in range(2):
        assert main([*encode, "photos", "--json"]) == 1
        printed = capsys.readouterr()
        report = json.loads(printed.out)
        [failed] = report["failed"]
        assert (len(report["items"]), failed["picture"]) == (3, str(Path("photos/0.jpg")))
        assert failed["error"] in printed.err and "1 failed" in printed.err
        forbid(monkeypatch, streams, "loaded_codec")


@pytest.mark.slow
def test_links_are_followed_but_not_in_circles(capsys, encode):
    draw("elsewhere/5.png")
    links = {"photos/cats/up": ".", "photos/far": "elsewhere", "elsewhere/back": "photos/cats/old"}
    links |= {"photos/cats/old/far": "elsewhere", "photos/broken.png": "gone.png"}
    try:
        for link, target in links.items():
            Path(link).symlink_to(Path(target).absolute(), target_is_directory=True)
    except OSError:
        pytest.skip("this account cannot make links")
    assert main([*encode, "photos"]) == 1
    assert "broken.png: no such file" in capsys.readouterr().err
    linked = {"far/5.json", "far/back/2.json", "cats/old/far/5.json"}
    assert made().keys() == {"1.json", "cats/1.json", "cats/old/2.json", *linked}


@pytest.mark.slow
def test_pixels_are_not_kept(capsys, encode, monkeypatch):
    pictures, held, read = [], [], encoding.open_picture

    def watched(*arguments, **options):
        held.append(sum(one() is not None for one in pictures))
        pictures.append(weakref.ref(picture := read(*arguments, **options)))
        return picture

    monkeypatch.setattr(encoding, "open_picture", watched)
    succeeds(capsys, *encode, "photos")
    assert len(held) == 3 and max(held) <= 1


def test_a_record_of_version_1_is_read_and_others_are_refused(capsys, encode, monkeypatch):
    RECORD.parent.mkdir(parents=True)
    shutil.copyfile(DATA / "encoded-v1.jsonl", RECORD)
    Path("out/1.json").touch()
    with token_folder.TokenFolder(Path("out")).opened() as folder:
        assert {name: one.grid for name, one in folder.records.items()} == {"1.json": (2, 2)}
    with FileLock(RECORD.with_name("lock")):
        assert "another encode is writing out" in refuses(capsys, *encode, "photos")
    for content, message in {'{"format_version": 2}': "Upgrade", "": "is damaged"}.items():
        RECORD.write_text(content, encoding="utf-8")
        assert message in refuses(capsys, *encode, "photos")
