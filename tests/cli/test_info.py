import pytest
from PIL import Image, ImageOps, PngImagePlugin

from emu_gen.media.metadata import save_picture
from emu_gen.media.settings import Settings
from emu_gen.sizes import Grid
from tests.checkpoints import DATA
from tests.cli.commands import refuses, reports, succeeds

OURS = DATA / "settings-v1.png"


def resave(image, path, record):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("emu-gen", record)
    image.save(path, pnginfo=chunks)
    return path


def test_the_settings_are_shown(capsys):
    assert succeeds(capsys, "info", OURS).out.splitlines() == [
        'prompt           <|image end|> {x} ${x} [red] <b> "q", a: b',
        "                 一只猫 🦊",
        "task             x2i",
        "negative-prompt  blur",
        "guidance         3.0",
        "seed             18446744073709551615",
        "model            BAAI/Emu3.5-Image",
        "vq               abc",
        "dtype            bfloat16",
        "grid             2*3 (rows*columns)",
        "picture          2 of its answer",
        "references       1*2, embedded: anyone can decode it from this file",
        "codes            stored, and an edit uses them",
    ]


def test_as_json(capsys):
    report = reports(capsys, "info", OURS)
    assert (report["request"]["seed"], report["model"]["vq"]) == (2**64 - 1, "abc")
    assert report["grid"] == [2, 3]
    assert report["references"] == [{"grid": [1, 2], "digest": None, "embedded": True}]
    assert report["codes"] == "usable"


def test_an_altered_picture_says_so(capsys, tmp_path):
    ours = Image.open(OURS)
    path = resave(ImageOps.mirror(ours), tmp_path / "a.png", ours.info["emu-gen"])
    assert reports(capsys, "info", path)["codes"] == "stale"


def test_a_jpeg_with_control_sequences_in_its_prompt(capsys, tmp_path):
    request = {"prompt": "\x1b]0;title\x07", "size": (32, 16), "\x1b[2J": 1}
    settings = Settings(request, {}, Grid(1, 2), (0, 0))
    save_picture(Image.new("RGB", (32, 16)), path := tmp_path / "a.jpg", settings)
    printed = succeeds(capsys, "info", path).out
    assert all(line.isprintable() for line in printed.splitlines())
    assert all(part in printed for part in ("\\x1b]0;title\\x07", "32x16", "not stored"))


@pytest.mark.parametrize(
    ("record", "message"), [('{"version": 9}', "format version 9"), ("{", "damaged settings")]
)
def test_unreadable_settings(capsys, tmp_path, record, message):
    said = refuses(capsys, "info", resave(Image.open(OURS), tmp_path / "a.png", record))
    assert "a.png" in said
    assert message in said


def test_someone_elses_picture(capsys):
    assert "wide.png holds no emu-gen settings" in refuses(capsys, "info", DATA / "images/wide.png")
