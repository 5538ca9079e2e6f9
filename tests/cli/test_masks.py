"""`--mask` and `--keep-size`, and replaying them."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.cli.commands import refuses, reports, succeeds
from tests.media.test_pictures import orientation
from tests.photos import box_mask, changed, photo

SIZE = (151, 100)
EDIT = ("edit", "a fox", "--area", "96x64", "--seed", 1, "--max-text-tokens", 0)
MASKED = (*EDIT, "--image", "photo.png", "--mask", "mask.png")


@pytest.fixture
def model(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo(*SIZE).save("photo.png")
    box_mask(SIZE, (10, 10, 40, 40)).save("mask.png")
    return "--model", tiny, "--device", "cpu"


def same(*names):
    return not changed(*map(Image.open, names)).any()


def test_a_masked_edit_with_its_references_replays_without_its_files(capsys, model):
    succeeds(capsys, *MASKED, *model, "--embed-references", "-o", "first.png")
    outside = np.asarray(Image.open("mask.png")) == 0
    assert not changed(Image.open("first.png"), Image.open("photo.png"))[outside].any()
    assert b"mask.png" not in Path("first.png").read_bytes()
    assert reports(capsys, "info", "first.png")["mask"] is True
    succeeds(capsys, *MASKED, *model, "--seed", 2, "-o", "second.png")
    Path("photo.png").unlink()
    Path("mask.png").unlink()
    succeeds(capsys, "edit", "--from", "first.png", *model, "-n", 2, "-o", "again.png")
    assert same("again-1.png", "first.png") and same("again-2.png", "second.png")
    assert not same("first.png", "second.png")


def test_a_replay_says_when_it_needs_the_source(capsys, model):
    embedding = *MASKED, *model, "--embed-references"
    succeeds(capsys, *embedding, "-o", "first.png")
    assert "first.jpg is lossy" in succeeds(capsys, *embedding, "-o", "first.jpg").err
    assert "--image" in refuses(capsys, "edit", "--from", "first.jpg", *model)
    assert "--image" in refuses(capsys, "edit", "--from", "first.png", "--mask", "mask.png", *model)
    replay = ("edit", "--from", "first.jpg", "--image", "photo.png", "-o", "a.png")
    assert "The mask stored in first.jpg is used" in succeeds(capsys, *replay, *model).err
    assert same("a.png", "first.png")


def test_keep_size_replays_until_another_size_is_given(capsys, model):
    succeeds(
        capsys,
        *EDIT,
        "--image",
        "photo.png",
        "--keep-size",
        "--embed-references",
        *model,
        "-o",
        "kept.png",
    )
    replay = ("edit", "--from", "kept.png", *model)
    succeeds(capsys, *replay, "-o", "again.png")
    succeeds(capsys, *replay, "--size", "32x16", "-o", "small.png")
    assert Image.open("kept.png").size == SIZE and same("again.png", "kept.png")
    assert Image.open("small.png").size == (32, 16)


def test_strokes_on_a_clear_layer_need_a_mode_and_replay_without_it(capsys, model):
    layer = Image.new("RGBA", SIZE)
    layer.paste("red", (10, 10, 40, 40))
    layer.save("mask.png")
    assert "--mask-mode painted" in refuses(capsys, *MASKED, "--model", "./missing")
    succeeds(capsys, *MASKED, "--mask-mode", "painted", *model, "-o", "out.png")
    differs = changed(Image.open("out.png"), Image.open("photo.png"))
    assert Image.fromarray(differs).getbbox() == (10, 10, 40, 40)
    succeeds(capsys, "edit", "--from", "out.png", "--image", "photo.png", *model, "-o", "again.png")
    assert same("again.png", "out.png")


def test_a_phone_photograph_and_its_mask_are_both_turned_upright(capsys, model):
    for name in ("photo", "mask"):
        turned = Image.open(f"{name}.png").rotate(90, expand=True)
        turned.save(f"{name}.jpg", exif=orientation(6))
    succeeds(capsys, *EDIT, "--image", "photo.jpg", "--mask", "mask.jpg", *model, "-o", "out.png")
    differs = changed(Image.open("out.png"), ImageOps.exif_transpose(Image.open("photo.jpg")))
    assert Image.fromarray(differs).getbbox() == (10, 10, 40, 40)


def test_a_configs_mask_is_relative_to_it(capsys, model, monkeypatch):
    Path("edit.yaml").write_text("image: photo.png\nmask: mask.png\n")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    succeeds(capsys, *EDIT, "--config", "../edit.yaml", *model, "-o", "out.png")
    assert changed(Image.open("out.png"), Image.open("../photo.png")).mean() < 0.06


@pytest.mark.parametrize(
    ("mask", "cause"),
    [(Image.new("L", SIZE), "is empty"), (Image.new("L", (64, 64), 255), "is 64×64")],
)
def test_a_bad_mask_is_named_before_the_model_is_looked_for(capsys, model, mask, cause):
    mask.save("mask.png")
    assert f"--mask: mask.png {cause}" in refuses(capsys, *MASKED, "--model", "./missing")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("change", [("--mask", "mask.png"), ("--extend", "2:1")])
def test_a_crop_or_a_border_replays_with_or_without_the_source(capsys, model, change, suffix):
    photo(302, 200).save("large.png")
    first = f"first.{suffix}"
    command = *EDIT, "--image", "large.png", *change, *model, "-o", first
    for embedding, source in (((), ("--image", "large.png")), (("--embed-references",), ())):
        said = succeeds(capsys, *command, *embedding).err
        assert ("The model sees the" in said) == ("--mask" in change) and "lossy" not in said
        succeeds(capsys, "edit", "--from", first, *source, *model, "-o", "again.png")
        assert same("again.png", first)
    for option in (("--mask-padding", 5), ("--area", "32x32"), ("--extend", "3:1")):
        assert "--image" in refuses(capsys, "edit", "--from", first, *option, *model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["drawn.png", "drawn.jpg"])
def test_a_part_of_a_drawing_is_drawn_again(capsys, model, name):
    succeeds(capsys, "generate", "a fox", "--size", "144x96", "--seed", 1, *model, "-o", name)
    box_mask((144, 96), (10, 10, 40, 40)).save("mask.png")
    redo = "generate", "--mask", "mask.png", *model
    report = reports(capsys, *redo, "--from", name, "--seed", 2, "-o", "redone.png")
    assert report["images"][0]["grid"] == [6, 9] and report["notes"] == []
    succeeds(capsys, *redo, "--from", "redone.png", "--seed", 3, "-o", "twice.png")
    for pair in ((name, "redone.png"), ("redone.png", "twice.png")):
        assert Image.fromarray(changed(*map(Image.open, pair))).getbbox() == (10, 10, 40, 40)
    succeeds(capsys, "generate", "--from", "redone.png", "--image", name, *model, "-o", "again.png")
    assert same("again.png", "redone.png")
    assert "--image" in refuses(capsys, "edit", "--from", name, "--mask", "mask.png", *model)
