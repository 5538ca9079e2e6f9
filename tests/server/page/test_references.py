"""The references of the form, and the mask."""

import re
import threading
from functools import partial

import pytest
from PIL import Image
from playwright.sync_api import expect

from emu_gen.media.metadata import read_settings
from emu_gen.server import app
from tests.photos import changed, photo
from tests.server.page.browser import (
    BLUE,
    FIREFOX,
    PHONE,
    RED,
    cards,
    choose_files,
    downloaded,
    drop,
    expect_references,
    field,
    make,
    paint_a_dot,
    paste,
    press,
    references,
    start,
    visiting,
)
from tests.server.servers import (
    GENERATE,
    file_of,
    library_result,
    wait_until,
)

pytestmark = pytest.mark.slow


def test_references_are_dropped_pasted_and_reordered(page, pipeline):
    drop(page, "Use as a reference", "red.tif", RED)
    expect(field(page, "Edit")).to_be_checked()
    paste(page, "blue.tif", BLUE)
    expect_references(page, "red.tif", "blue.tif")
    choose_files(page, {"<b>.png": b"no picture", "third.tif": RED, "fourth.tif": RED})
    expect(page.locator("#composer [role=alert]")).to_contain_text(
        ["<b>.png is left out. The picture is damaged", "fourth.tif is left out. The limit is 3"]
    )
    press(page, "Remove reference 3")
    page.locator("#reference-list li").first.drag_to(page.locator("#reference-list li").last)
    expect_references(page, "blue.tif", "red.tif")
    paste(page, "third.tif", BLUE)
    expect(references(page)).to_have_count(3)
    press(page, "Move reference 3 earlier")
    expect_references(page, "blue.tif", "third.tif", "red.tif")
    press(page, "Remove reference 2")
    field(page, "Seed").fill("1")
    make(page, "both")
    expected = library_result(pipeline, "both", images=[BLUE, RED], seed=1).images[0]
    assert Image.open(downloaded(page)[1]).tobytes() == expected.tobytes()


def test_start_waits_for_an_upload(page, monkeypatch):
    inspect, go_on = app.inspect_picture, threading.Event()
    monkeypatch.setattr(app, "inspect_picture", lambda data: go_on.wait(60) and inspect(data))
    paste(page, "red.tif", RED)
    start(page, "a")
    expect(page.locator("#status")).to_have_text("Sending…")
    go_on.set()
    assert len(read_settings(downloaded(page)[1]).references) == 1


def paint_by_mouse(page, x, y):
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 30, y, steps=3)
    page.mouse.up()


def paint_by_finger(page, x, y):
    if FIREFOX:
        pytest.skip("needs Chromium's own protocol")
    send = partial(page.context.new_cdp_session(page).send, "Input.dispatchTouchEvent")
    for kind, offset in (("touchStart", 0), ("touchMove", 20), ("touchMove", 30)):
        send({"type": kind, "touchPoints": [{"x": x + offset, "y": y}]})
    send({"type": "touchEnd", "touchPoints": []})


def paint_by_keyboard(page, x, y):
    page.locator("#mask-canvas").focus()
    for key in ["ArrowLeft"] * 12 + ["Space", "ArrowRight", "ArrowRight", "ArrowRight", "Space"]:
        page.keyboard.press(key)


@pytest.mark.parametrize("paint", [paint_by_mouse, paint_by_finger, paint_by_keyboard])
def test_only_what_is_painted_changes(browser, server, paint):
    source = photo(151, 100)
    with visiting(browser, server, **PHONE if paint is paint_by_finger else {}) as page:
        paste(page, "photo.png", file_of(source))
        press(page, "Paint a mask")
        expect(canvas := page.locator("#mask-canvas")).to_be_visible()
        box = canvas.bounding_box()
        paint(page, box["x"] + box["width"] / 4, box["y"] + box["height"] / 2)
        press(page, "Done")
        expect(page.get_by_alt_text("Its mask")).to_be_visible()
        make(page, "a")
        changes = changed(Image.open(downloaded(page)[1]), source)
    assert changes[48:52, 38:47].all()  # further than the dot where the stroke began
    changes[40:60, 28:62] = False
    assert not changes.any()


def test_a_file_that_is_no_picture_takes_no_place(page):
    choose_files(page, {"notes.txt": b"text", "a.tif": RED, "b.tif": BLUE, "c.tif": RED})
    expect_references(page, "a.tif", "b.tif", "c.tif")
    expect(page.locator("#composer [role=alert]")).to_have_text([re.compile("^notes.txt is left")])


def test_the_limits_are_the_servers(page):
    def with_low_limits(route):
        models = route.fetch().json()
        models["data"][0]["limits"] |= {"references": 1, "n": 2, "body_bytes": len(RED)}
        route.fulfill(json=models)

    page.route("**/v1/models", with_low_limits)
    page.reload()
    expect(page.locator("#n option:enabled")).to_have_text(["1", "2"])
    choose_files(page, {"large.tif": RED + b" ", "a.tif": RED, "b.tif": BLUE})
    expect(page.locator("#composer [role=alert]")).to_contain_text(
        ["large.tif is left out. That is more", "b.tif is left out. The limit is 1 reference."]
    )
    expect_references(page, "a.tif")


def test_a_reference_is_added_while_the_queue_is_full(page, server, monkeypatch):
    monkeypatch.setattr(server.engine_loop, "capacity", 0)
    server.unpaused.clear()
    other = server.send(GENERATE, {"prompt": "a"})
    wait_until(server.answers_held)
    paste(page, "red.tif", RED)
    expect(references(page)).to_have_js_property("naturalWidth", 50)
    other.connection.close()


@pytest.mark.parametrize("status", [429, 502])
def test_a_file_that_the_server_cannot_read_just_now_is_kept(page, status):
    busy = {"error": {"code": "uploads_full", "parts": []}} if status == 429 else {}
    page.route("**/inspect", lambda route: route.fulfill(status=status, json=busy))
    paste(page, "red.tif", RED)
    expect(page.locator("#reference-notes")).to_contain_text("red.tif is kept")
    make(page, "a")
    assert len(read_settings(downloaded(page)[1]).references) == 1
    page.unroute("**/inspect")
    expect(references(page)).to_have_js_property("naturalWidth", 50)
    expect(page.locator("#reference-notes")).to_be_hidden()


def test_a_start_right_after_done_has_the_mask(page):
    paste(page, "red.tif", RED)
    field(page, "Prompt").fill("a")
    paint_a_dot(page)
    page.evaluate("""async () => {
        document.getElementById("mask-done").click();
        await new Promise((resolve) => setTimeout(resolve));
        document.getElementById("start").click();
    }""")
    assert read_settings(downloaded(page)[1]).mask


def test_escape_and_back_keep_the_strokes_and_cancel_drops_them(page):
    mask = page.get_by_alt_text("Its mask")
    paste(page, "red.tif", RED)
    for leave in (partial(page.keyboard.press, "Escape"), partial(page.evaluate, "history.back()")):
        paint_a_dot(page)
        leave()
        expect(mask).to_be_visible()
        expect(page.locator("#mask-editor")).to_be_hidden()
        press(page, "Remove the mask")
    paint_a_dot(page)
    press(page, "Cancel")
    expect(page.locator("#mask-editor")).to_be_hidden()
    expect(mask).to_have_count(0)


@pytest.mark.parametrize("button", ["Remove the mask", "Remove reference 1", "Edit this"])
def test_a_mask_that_is_removed_can_be_brought_back(page, button):
    make(page, "a")
    paste(page, "red.tif", RED)
    paint_a_dot(page)
    press(page, "Done")
    press(page, button)
    press(page.locator("#toast"), "Undo")
    expect(page.get_by_alt_text("Its mask")).to_be_visible()
    expect_references(page, "red.tif")


def test_a_mask_that_is_not_on_the_first_reference_is_said_to_be_unused(page):
    choose_files(page, {"red.tif": RED, "blue.tif": BLUE})
    expect_references(page, "red.tif", "blue.tif")
    paint_a_dot(page)
    press(page, "Done")
    press(page, "Move reference 2 earlier")
    expect(notes := page.locator("#reference-notes")).to_contain_text("reference 2 is not used")
    press(page, "Move reference 2 earlier")
    expect(notes).to_be_hidden()
    make(page, "a")
    assert read_settings(downloaded(page)[1]).mask


@pytest.mark.parametrize("window", [(320, 568), (568, 320)])
def test_the_whole_mask_editor_is_in_view_on_a_small_phone(page, window):
    page.set_viewport_size({"width": window[0], "height": window[1]})
    paste(page, "portrait.png", file_of(photo(90, 160)))
    press(page, "Paint a mask")
    for part in ("#mask-done", "#mask-canvas", "#mask-title"):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
    box = page.locator("#mask-canvas").bounding_box()
    assert box["width"] / box["height"] == pytest.approx(90 / 160, abs=0.01)


def test_a_part_of_a_drawing_is_drawn_again(page):
    make(page, "a fox")
    first = Image.open(downloaded(page)[1])
    press(page, "Redo a part")
    page.locator("#mask-canvas").click()
    press(page, "Done")
    expect(cards(page)).to_have_count(2)
    again = Image.open(downloaded(page)[1])
    assert 0 < changed(again, first).mean() < 0.02
    request = read_settings(again).request
    assert (request["task"], request["prompt"]) == ("t2i", "a fox")


def test_an_extended_picture_opens_as_a_masked_edit(page):
    paste(page, "red.tif", RED)
    field(page, "Extend").fill("2:1")
    make(page, "a fox")
    first = Image.open(downloaded(page)[1])
    assert first.size == (100, 50)
    press(page, "Redo a part")
    page.locator("#mask-canvas").click()
    press(page, "Done")
    expect(page.get_by_alt_text("Its mask")).to_be_visible()
    expect(field(page, "Extend")).to_have_value("")
    press(page, "Start")
    expect(cards(page)).to_have_count(2)
    assert 0 < changed(Image.open(downloaded(page)[1]), first).mean() < 0.03
