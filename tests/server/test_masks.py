"""`mask` and `keep_size` over HTTP, and what they may take of the server's memory."""

import base64
import io

import numpy as np
import openai
import pytest
from PIL import Image, ImageChops

from emu_gen.media.metadata import read_settings
from emu_gen.media.originals import kept_exif
from emu_gen.server import inspection, planning, uploads
from tests.cli.commands import refuses, succeeds
from tests.photos import box_mask, changed, photo
from tests.pipeline.test_photographs import FILES
from tests.server.servers import (
    ANSWER,
    EDIT,
    GENERATE,
    INSPECT,
    data_url,
    file_of,
    library_result,
    picture,
    wait_until,
)

SIZE = (151, 100)
SOURCE, WHITE_BOX = photo(*SIZE), box_mask(SIZE, (10, 10, 40, 40))
BODY = {"prompt": "a", "seed": 1, "image": data_url(file_of(SOURCE))}
MASK = data_url(file_of(WHITE_BOX))


@pytest.mark.parametrize("shown", [SOURCE, Image.new("RGB", SIZE)], ids=["source", "black"])
def test_the_transparent_part_changes_as_with_openai(server, pipeline, shown):
    mask = shown.copy()
    mask.putalpha(ImageChops.invert(WHITE_BOX))
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        reply = client.images.edit(
            prompt="a", image=file_of(SOURCE), mask=file_of(mask), extra_body={"seed": 1}
        )
    result = picture(reply.data[0].b64_json)
    changes, inside = changed(result, SOURCE), np.asarray(WHITE_BOX) > 0
    assert changes[inside].mean() > 0.9 and not changes[~inside].any()
    expected = library_result(pipeline, "a", images=[SOURCE], mask=WHITE_BOX, seed=1).images[0]
    assert result.tobytes() == expected.tobytes()

    *_, done, _ = server.call(ANSWER, BODY | {"task": "x2i", "mask": {"image_url": MASK}}).events
    assert picture(done["b64_json"]).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        (EDIT, {"mask": data_url(file_of(Image.new("L", SIZE)))}, "is empty"),
        (EDIT, {"mask": data_url(file_of(Image.new("L", (9, 9), 255)))}, "another shape"),
        (EDIT, {"mask": data_url(b"text")}, "is no picture"),
        (EDIT, {"mask": [MASK]}, "data: URL"),
        (ANSWER, {"mask": MASK}, "the task is story"),
        (GENERATE, {"mask": MASK, "image": None}, "goes to /v1/images/edits"),
    ],
)
def test_a_bad_mask_is_refused_by_name(server, route, fields, words):
    reply = server.call(route, BODY | fields)
    assert (reply.status, reply.error["param"]) == (400, "mask")
    assert words in reply.error["message"]


def test_a_mask_names_no_file_or_url(server, unused_url, tmp_path):
    WHITE_BOX.save(path := tmp_path / "mask.png")
    for mask in (str(path), unused_url, {"image_url": unused_url}, {"file_id": "file-1"}):
        assert server.call(EDIT, BODY | {"mask": mask}).error["code"] == "unsupported_value"


def test_a_large_source_is_kept_whole_or_refused(server, monkeypatch):
    monkeypatch.setattr(planning, "LARGE_PICTURE", 50 * 50)
    for fields in ({"mask": MASK}, {"keep_size": True}):
        assert server.call(EDIT, BODY | fields).json["size"] == "151x100"
    monkeypatch.setattr(planning, "MAX_KEPT", 151 * 100 - 1)
    assert server.call(EDIT, BODY | {"keep_size": True}).error["param"] == "image"
    codes = {"grid": [1, 1], "codes": [0], "vq": "any", "picture": BODY["image"]}
    reply = server.call(EDIT, BODY | {"image": codes, "keep_size": True})
    assert "megapixels" in reply.error["message"]
    small = {"image": data_url(file_of(photo(75, 50))), "mask": MASK}
    assert server.call(EDIT, BODY | small).error["param"] == "mask"
    assert server.call(EDIT, BODY).status == 200


def test_edits_that_keep_their_size_share_a_budget(server, monkeypatch):
    monkeypatch.setattr(uploads, "SMALL_PICTURE", 10_000)
    monkeypatch.setattr(uploads, "PIXEL_BUDGET", 3 * 151 * 100)
    large = BODY | {"keep_size": True}
    assert "n: must be at most 2" in server.call(EDIT, large | {"n": 3}).error["message"]
    server.unpaused.clear()
    first = server.send(EDIT, large)
    wait_until(server.answers_held)
    assert server.call(EDIT, large).error["code"] == "uploads_full"
    small = server.send(EDIT, large | {"image": data_url(file_of(photo(100, 100)))})
    wait_until(lambda: server.answers_held() == 2)
    server.unpaused.set()
    assert first.finish().status == small.finish().status == 200
    assert server.call(EDIT, large | {"n": 2}).status == 200


def test_the_command_replays_a_masked_edit_on_a_server(server, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EMU_GEN_SERVER", server.url)
    SOURCE.save("photo.png")
    WHITE_BOX.save("mask.png")
    edit = "edit", "a", "--image", "photo.png", "--mask", "mask.png"
    succeeds(capsys, *edit, "-o", "first.png")
    succeeds(capsys, "edit", "--from", "first.png", "--image", "photo.png", "-o", "again.png")
    assert not changed(Image.open("again.png"), Image.open("first.png")).any()
    Image.new("L", SIZE).save("mask.png")
    assert "--mask: mask.png is empty" in refuses(capsys, *edit)


def test_strokes_on_a_clear_layer_need_a_mode_but_on_openais_route(server, capsys, tmp_path):
    strokes = Image.new("RGBA", SIZE, "red")
    strokes.putalpha(WHITE_BOX)
    body, painted = BODY | {"mask": data_url(file_of(strokes))}, np.asarray(WHITE_BOX) > 0

    def changes(**more):
        return changed(picture(server.call(EDIT, body | more).json["data"][0]["b64_json"]), SOURCE)

    for found, wanted in ((changes(), ~painted), (changes(mask_mode="painted"), painted)):
        assert found[wanted].mean() > 0.9 and not found[~wanted].any()
    error = server.call(ANSWER, body | {"task": "x2i"}).error
    assert error["param"] == "mask" and 'mask_mode: "painted"' in error["message"]

    SOURCE.save(source := tmp_path / "photo.png")
    strokes.save(mask := tmp_path / "the mask.png")
    edit = "edit", "a", "--server", server.url, "--image", source, "--mask", mask
    refusal = refuses(capsys, *edit, "-o", tmp_path / "out.png")
    assert f"--mask: {mask} has transparency" in refusal and "--mask-mode painted" in refusal
    succeeds(capsys, *edit, "--mask-mode", "painted", "-o", tmp_path / "out.png")
    found = changed(Image.open(tmp_path / "out.png"), SOURCE)
    assert found[painted].any() and not found[~painted].any()


def test_a_masked_edit_in_a_lossy_format_has_a_note(server):
    for format, is_noted in (("png", False), ("webp", True)):
        notes = server.call(EDIT, BODY | {"mask": MASK, "output_format": format}).json["notes"]
        assert any("is lossy" in note for note in notes) == is_noted


@pytest.mark.parametrize("format", ["png", "jpeg"])
def test_a_served_edit_holds_only_digests_which_inspect_can_match(server, monkeypatch, format):
    for module in (planning, inspection):
        monkeypatch.setattr(module, "LARGE_PICTURE", 100 * 100)
    source = server.call(INSPECT, {"image": BODY["image"]}).json
    for fields, digest in (({}, "digest"), ({"mask": MASK}, "full_size_digest")):
        [made] = server.call(EDIT, BODY | fields | {"output_format": format}).json["data"]
        stored = read_settings(data := base64.b64decode(made["b64_json"]))
        assert not stored.references[0].codes and (stored.mask is None or stored.mask.is_encrypted)
        settings = server.call(INSPECT, {"image": data_url(data)}).json["settings"]
        assert settings["reference_digests"] == [source[digest]]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wide gamut with alpha", "wide gamut", "16-bit TIFF", "CMYK"])
def test_the_command_keeps_the_same_file_through_a_server(server, pipeline, capsys, tmp_path, kind):
    (source := tmp_path / "source").write_bytes(FILES[kind])
    edit = "edit", "a", "--seed", 1, "--server", server.url, "--image", source
    succeeds(capsys, *edit, "--extend", "0,0,20,0", "-o", out := tmp_path / "out.tif")
    [wanted] = library_result(pipeline, "a", images=[source], extend="0,0,20,0", seed=1).images
    found = Image.open(out)
    assert kept_exif(found).tobytes() == kept_exif(wanted).tobytes()
    assert (found.mode, found.tobytes()) == (Image.open(source).mode, wanted.tobytes())
    assert found.info.get("icc_profile") == wanted.info.get("icc_profile")


def test_transparency_stays_unless_the_caller_wants_an_opaque_background(server):
    body = BODY | {"image": data_url(FILES["alpha"]), "extend": "2:1"}
    for asked, background, mode in (("auto", "transparent", "RGBA"), ("opaque", "opaque", "RGB")):
        reply = server.call(EDIT, body | {"background": asked}).json
        image = Image.open(io.BytesIO(base64.b64decode(reply["data"][0]["b64_json"])))
        assert (reply["background"], image.mode, reply["size"]) == (background, mode, "400x200")


def test_a_border_counts_towards_the_limit_of_pixels(server):
    error = server.call(EDIT, BODY | {"extend": [0, 0, 9000, 9000]}).error
    assert error["param"] == "extend" and "83.3 megapixels" in error["message"]


def test_a_part_of_a_drawing_is_drawn_again_through_a_server(server, capsys, tmp_path):
    first, again, mask = (tmp_path / f"{name}.png" for name in ("first", "again", "mask"))
    succeeds(capsys, "generate", "a", "--size", "96x64", "--server", server.url, "-o", first)
    box_mask((96, 64), (10, 10, 40, 40)).save(mask)
    redo = "generate", "--from", first, "--mask", mask, "--seed", 2
    succeeds(capsys, *redo, "--server", server.url, "-o", again)
    differs = changed(Image.open(again), Image.open(first))
    assert Image.fromarray(differs).getbbox() == (10, 10, 40, 40)
