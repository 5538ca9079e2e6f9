"""The page in Chromium."""

import base64
import re
import threading
import time
from functools import partial
from urllib.parse import urlsplit

import pytest
from PIL import Image
from playwright.sync_api import expect

from emu_gen.media.metadata import read_settings, reference_digest
from emu_gen.media.pictures import open_picture
from emu_gen.pipeline import previews
from emu_gen.server import app
from tests.photos import changed, photo
from tests.server.browser import (
    PHONE,
    cards,
    choose_files,
    chromium,
    downloaded,
    drop,
    field,
    make,
    new_tab,
    paste,
    press,
    set_size,
    start,
    visiting,
)
from tests.server.servers import ServerProcess, file_of, library_result, running, wait_until

PROMPT = "<img src=x onerror=x> **b** ${1+1} {{value}} <|image end|> 狐狸"
RED, BLUE = (file_of(Image.new("RGB", (50, 50), colour), "TIFF") for colour in ("red", "blue"))


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def server(pipeline):
    with running(pipeline, page=True) as server:
        yield server


@pytest.fixture
def page(browser, server):
    with visiting(browser, server) as page:
        yield page


def references(page):
    return page.locator("#reference-list img:not(.mask)")


def expect_references(page, *names):
    expect(references(page)).to_have_count(len(names))
    for index, name in enumerate(names):
        expect(references(page).nth(index)).to_have_attribute("alt", name)


def test_generate_then_edit_and_compare_behind_a_key(browser, served, pipeline):
    with visiting(browser, served) as page:
        page.locator("#examples button", has_text="fox").click()
        expect(field(page, "Prompt")).to_have_value(re.compile("^A red fox"))
        field(page, "Seed").fill(str(seed := 2**64 - 1))
        field(page, "Shape").select_option("16:9")
        page.get_by_text("More settings").click()
        field(page, "Guidance").fill("2")
        make(page, PROMPT)
        expect(page.locator("#stage-title")).to_have_text(PROMPT)
        expect(cards(page)).to_have_text(f"{PROMPT}Seed {seed}")
        name, first = downloaded(page)
        expected = library_result(pipeline, PROMPT, seed=seed, aspect="16:9", guidance=2)
        assert re.fullmatch(rf"img-src-x-[\w-]+-{seed}\.png", name)
        assert Image.open(first).tobytes() == expected.images[0].tobytes()
        assert read_settings(first).request == expected.request.options()

        press(page, "Edit this")
        expect(field(page, "Guidance")).to_have_attribute("placeholder", "3")
        make(page, "brighter")
        edited = read_settings(downloaded(page)[1])
        assert edited.references[0].digest == reference_digest(open_picture(first))
        press(page, "Compare")
        page.get_by_label("How much of the source is shown").fill("25")
        expect(page.get_by_alt_text("The source")).to_have_css("clip-path", re.compile("75%"))


def test_several_seeds_at_once(page, pipeline):
    field(page, "Seed").fill("5")
    field(page, "Pictures").select_option("3")
    make(page, "a")
    expect(cards(page)).to_have_text(["aSeed 5", "aSeed 6", "aSeed 7"])
    cards(page).first.click()
    page.keyboard.press("ArrowRight")
    expected = library_result(pipeline, "a", seed=6).images[0]
    assert Image.open(downloaded(page, place="#viewer")[1]).tobytes() == expected.tobytes()


def test_references_are_dropped_pasted_and_reordered(page, pipeline):
    drop(page, "Use as a reference", "red.tif", RED)
    expect(field(page, "Edit")).to_be_checked()
    paste(page, "blue.tif", BLUE)
    expect_references(page, "red.tif", "blue.tif")
    choose_files(page, {"<b>.png": b"no picture", "fourth.tif": RED})
    expect(page.locator("#composer [role=alert]")).to_contain_text(
        ["<b>.png is left out. The picture is damaged", "fourth.tif is left out: the limit is 3"]
    )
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


def test_a_question_and_a_story_that_is_downloaded_whole(page, pipeline):
    field(page, "Story").check()
    field(page, "Length").fill("2")
    field(page, "Seed").fill("4")
    page.get_by_text("More settings").click()
    field(page, "Text limit").fill("6")
    make(page, PROMPT)
    options = {"seed": 4, "max_text_tokens": 6}
    story = library_result(pipeline, PROMPT, task="story", max_images=2, **options)
    shown = page.locator("#stage .parts > .passage")
    assert shown.all_text_contents() == [text.strip() for text in story.text] != []
    name, path = downloaded(page, "Download the story")
    html = path.read_text(encoding="utf-8")
    pictures = [base64.b64decode(one) for one in re.findall(r'base64,([^"]+)', html)]
    assert [read_settings(one).codes for one in pictures] == [one.codes for one in story.settings]
    assert name.endswith("-4.html")
    assert "&lt;img src=x onerror=x&gt;" in html

    field(page, "Ask").check()
    paste(page, "red.tif", RED)
    make(page, "what")
    answer = library_result(pipeline, "what", task="ask", images=[RED], **options)
    assert shown.all_text_contents() == [text.strip() for text in answer.text] != []


def shape_of(locator, part=None):
    return locator.evaluate("(one, part) => getComputedStyle(one, part).clipPath", part)


def expect_filling_in(page, shape):
    """Both the shading and the decoded part grow, in this CSS shape."""
    preview, frame = page.get_by_alt_text("The picture so far"), page.locator(".drawing")
    expect(preview).to_have_css("clip-path", re.compile(shape))
    decoded, shaded = shape_of(preview), shape_of(frame, "::before")
    assert re.match(shape, shaded)
    wait_until(lambda: shape_of(preview) != decoded and shape_of(frame, "::before") != shaded)
    expect(page.locator("#time-left")).to_have_text(re.compile(r"\d+%, about \d+ (s|min) left"))


def slow_down(server, monkeypatch, after=0):
    monkeypatch.setattr(previews, "SHARE", 1)
    server.before_pass = lambda: server.steps > after and time.sleep(0.15)


def test_rows_fill_in_until_stop_or_the_tab_closes(page, server, pipeline, monkeypatch):
    slow_down(server, monkeypatch)
    cancelled = partial(server.metric, "emu_gen_answers_total", outcome="cancelled")
    set_size(page, "32x4096")
    start(page, "a tower")
    expect_filling_in(page, r"inset\(0px 0px [\d.]+%\)")
    press(page, "Stop")
    expect(page.locator("#status")).to_have_text("Stopped.")
    wait_until(lambda: cancelled() == 1)
    assert not pipeline.engine.busy
    expect(cards(page)).to_have_count(0)

    start(page, "another tower")
    expect(page.locator("#status")).to_have_text("Drawing…")
    page.close()
    wait_until(lambda: cancelled() == 2)


def test_a_diagonal_model_fills_in_from_a_corner(browser, flash_pipeline, monkeypatch):
    with running(flash_pipeline, page=True) as server, visiting(browser, server) as page:
        expect(page.locator("#composer .segments label:visible")).to_have_text(["Generate", "Edit"])
        slow_down(server, monkeypatch, after=60)
        set_size(page, "4096x32")  # so wide that no row is finished while the test looks
        start(page, "a wall")
        expect_filling_in(page, r"polygon\(0px 0px, [\d.]+% 0px, 0px [\d.]+%\)")


def test_tabs_share_the_gallery_and_keep_their_own_form(page, server):
    other = new_tab(page.context, server)
    make(page, "first")
    make(other, "second")
    paste(page, "red.tif", RED)
    expect_references(page, "red.tif")
    field(page, "Prompt").fill("not yet sent")
    field(other, "Prompt").fill("another")
    page.reload()
    expect(field(page, "Prompt")).to_have_value("not yet sent")
    expect_references(page, "red.tif")
    for tab in (page, other):
        expect(cards(tab)).to_contain_text(["second", "first"])

    cards(other).last.click()
    press(other, "Delete")
    expect(cards(page)).to_have_text([re.compile("^second")])
    press(other, "Undo")
    expect(cards(page)).to_contain_text(["second", "first"])


def test_a_large_gallery_loses_nothing(page):
    make(page, "oldest")
    page.evaluate("""async () => {
        const { loadWorks, newId, saveWork } = await import("./page/storage.js");
        const [work] = await loadWorks();
        const draft = { ...work.draft, fields: { prompt: "newer" } };
        for (let n = 0; n < 70; n++) await saveWork({ ...work, draft, id: newId() });
    }""")
    page.reload()
    press(page, "Show more")
    expect(cards(page)).to_have_count(71)
    expect(cards(page).last).to_contain_text("oldest")


def test_a_browser_with_no_room_says_so(page):
    page.evaluate("IDBObjectStore.prototype.put = () => { throw new Error('quota'); }; null")
    make(page, "a")
    expect(page.locator("#failure")).to_contain_text("Download it now")
    assert read_settings(downloaded(page)[1]).request["prompt"] == "a"


def test_settings_are_reused_from_the_gallery_and_from_a_picture(page):
    field(page, "Shape").select_option("3:2")
    page.get_by_text("More settings").click()
    field(page, "Top-k").fill("7")
    make(page, PROMPT)
    first = downloaded(page)[1].read_bytes()

    def from_the_gallery():
        cards(page).last.click()
        press(page.locator("#viewer"), "Reuse settings")

    for reuse in (from_the_gallery, partial(drop, page, "Reuse its settings", "a.png", first)):
        press(page, "Reset")
        field(page, "Shape").select_option("")
        for label in ("Prompt", "Seed"):
            field(page, label).fill("1")
        reuse()
        expect(field(page, "Prompt")).to_have_value(PROMPT)
        make(page, PROMPT)
        assert downloaded(page)[1].read_bytes() == first
    drop(page, "Reuse its settings", "red.tif", RED)
    expect(page.locator("#toast")).to_contain_text("red.tif holds no settings")


def test_a_lost_connection_says_so_and_a_restart_loses_nothing(browser, tiny, pipeline, tmp_path):
    with ServerProcess(tiny, tmp_path / "log") as first, visiting(browser, first) as page:
        make(page, "before")
        set_size(page, "256x4096")
        start(page, "cut off")
        expect(page.locator("#status")).to_have_text("Drawing…")
        first.process.kill()
        expect(page.locator("#failure")).to_contain_text("The connection to the server was lost")
        expect(page.locator("#model")).to_have_text("Offline")
        first.process.wait()
        with running(pipeline, page=True, port=urlsplit(first.url).port):
            set_size(page, "32x32")
            make(page, "after")
            expect(page.locator("#failure")).to_be_hidden()
            page.reload()
            expect(cards(page)).to_contain_text(["after", "before"])


def test_on_a_phone_errors_and_results_come_into_view(browser, server):
    with visiting(browser, server, **PHONE) as page:
        page.get_by_text("More settings").click()
        field(page, "Seed").fill("soon")
        start(page, "a")
        expect(alert := page.locator("#composer [role=alert]")).to_be_in_viewport(ratio=1)
        expect(alert).to_contain_text("Seed must be a whole number")
        expect(field(page, "Seed")).to_be_focused()
        field(page, "Seed").fill("1")
        make(page, "a" * 200)
        expect(page.locator("#stage .frame img")).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") == 390

        server.engine_loop.capacity = 0
        server.unpaused.clear()
        other = server.send("/v1/images/generations", {"prompt": "a"})
        wait_until(server.answers_held)
        start(page, "a")
        expect(page.locator("#failure")).to_be_in_viewport(ratio=1)
        expect(page.locator("#failure")).to_contain_text("The server is busy")
        other.connection.close()


def tab_to(page, target):
    for _ in range(40):
        page.keyboard.press("Tab")
        if target.evaluate("(one) => one === document.activeElement"):
            return
    pytest.fail(f"Tab never reaches {target}")


def test_it_works_by_keyboard(page):
    tab_to(page, field(page, "Prompt"))
    page.keyboard.type("typed")
    page.keyboard.press("Control+Enter")
    expect(cards(page)).to_contain_text("typed")
    tab_to(page, cards(page))
    page.keyboard.press("Enter")
    tab_to(page, page.locator("#viewer").get_by_role("button", name="Edit this"))
    page.keyboard.press("Enter")
    expect(field(page, "Prompt")).to_be_focused()
    page.keyboard.type("changed")
    page.keyboard.press("Control+Enter")
    expect(cards(page).first).to_contain_text("changedEdit")
