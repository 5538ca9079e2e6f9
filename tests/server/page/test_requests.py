"""Requests from the page: their results, their progress and their failures."""

import base64
import re
import time
from contextlib import contextmanager
from functools import partial
from urllib.parse import urlsplit

import pytest
from PIL import Image
from playwright.sync_api import expect

from emu_gen.media.metadata import read_settings, reference_digest
from emu_gen.media.pictures import open_picture
from emu_gen.pipeline import previews
from emu_gen.server.access import AccessPolicy
from tests.server.page.browser import (
    PHONE,
    PROMPT,
    RED,
    cards,
    downloaded,
    field,
    make,
    paste,
    press,
    set_size,
    start,
    visiting,
)
from tests.server.servers import (
    GENERATE,
    KEY,
    ServerProcess,
    library_result,
    running,
    wait_until,
)

pytestmark = pytest.mark.slow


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
        assert not edited.references[0].codes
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
    before = cancelled()
    set_size(page, "32x4096")
    start(page, "a tower")
    expect_filling_in(page, r"inset\(0px 0px [\d.]+%\)")
    press(page, "Stop")
    expect(page.locator("#status")).to_have_text("Stopped.")
    wait_until(lambda: cancelled() == before + 1)
    assert not pipeline.engine.busy
    expect(cards(page)).to_have_count(0)

    start(page, "another tower")
    expect(page.locator("#status")).to_have_text("Drawing…")
    page.close()
    wait_until(lambda: cancelled() == before + 2)


def test_a_diagonal_model_fills_in_from_a_corner(browser, flash_pipeline, monkeypatch):
    with running(flash_pipeline, page=True) as server, visiting(browser, server) as page:
        expect(page.locator("#composer .segments label:visible")).to_have_text(["Generate", "Edit"])
        slow_down(server, monkeypatch, after=60)
        set_size(page, "4096x32")  # so wide that no row is finished while the test looks
        start(page, "a wall")
        expect_filling_in(page, r"polygon\(0px 0px, [\d.]+% 0px, 0px [\d.]+%\)")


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


def test_on_a_phone_errors_and_results_come_into_view(browser, server, monkeypatch):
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

        monkeypatch.setattr(server.engine_loop, "capacity", 0)
        server.unpaused.clear()
        other = server.send("/v1/images/generations", {"prompt": "a"})
        wait_until(server.answers_held)
        start(page, "a")
        expect(page.locator("#failure")).to_be_in_viewport(ratio=1)
        expect(page.locator("#failure")).to_contain_text("The server is busy")
        other.connection.close()


def test_the_form_fits_a_small_phone(page):
    page.set_viewport_size({"width": 320, "height": 568})
    tasks = page.locator("#composer .segments")
    assert tasks.evaluate("(one) => one.scrollWidth <= one.clientWidth")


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


@contextmanager
def unanswered(page, name):
    held = []
    page.route(f"**/v1/{name}", lambda route: held.append(route))
    yield
    for route in held:
        route.abort()


def test_a_start_that_fails_or_is_stopped_is_not_told_of_the_last_result(page):
    title, status = page.locator("#stage-title"), page.locator("#status")
    make(page, "first")
    start(page, "")
    expect(page.locator("#composer [role=alert]")).to_have_text("Write a prompt first.")
    expect(status).to_contain_text("Done in")
    expect(title).to_have_text("first")

    page.route("**/v1/answers", lambda route: route.abort(), times=1)
    start(page, "second")
    expect(status).to_have_text("Failed.")
    expect(title).to_have_text("second")
    expect(page.locator("#works > *")).to_have_count(0)

    with unanswered(page, "answers"):
        start(page, "third")
        press(page, "Stop")
    expect(status).to_have_text("Stopped.")
    expect(title).to_have_text("third")
    expect(page.locator("#failure")).to_be_hidden()


@pytest.mark.parametrize("route", ["models", "answers"])
def test_a_connection_that_drops_packets_is_given_up(page, route):
    page.clock.install()
    with unanswered(page, route):
        with page.expect_request(f"**/v1/{route}"):
            start(page, "a")
        expect(page.locator("#status")).to_have_text("Sending…")
        page.clock.fast_forward(60_000)
        expect(page.locator("#failure")).to_contain_text("The connection to the server was lost")
    expect(page.locator("#start")).to_have_text("Start")


def test_only_a_request_that_waits_is_said_to(page, server):
    server.unpaused.clear()
    start(page, "alone")
    expect(page.locator("#status")).to_have_text("Starting…")
    server.unpaused.set()
    expect(page.locator("#status")).to_contain_text("Done in")

    server.before_pass = lambda: time.sleep(0.05)
    others = [server.send(GENERATE, {"prompt": "a", "size": "256x4096"}) for _ in range(2)]
    wait_until(lambda: server.engine_loop.load()["running"] == 2)
    start(page, "third")
    expect(page.locator("#status")).to_have_text("Waiting for its turn…")
    for other in others:
        other.connection.close()
    expect(page.locator("#status")).to_contain_text("Done in")


def test_a_changed_key_and_a_cancelled_password_are_explained(browser, pipeline):
    access = AccessPolicy(KEY, any_host=True)
    with running(pipeline, page=True, access=access) as server, visiting(browser, server) as page:
        object.__setattr__(access, "key", "another")
        start(page, "a")
        expect(page.locator("#failure")).to_contain_text("no longer accepts this key")
        expect(page.locator("#model")).to_have_text("Wrong key: reload")
        page.reload()
        expect(page.locator("body")).to_contain_text("password")
        expect(page.locator("body")).not_to_contain_text("{")


def test_errors_and_notes_are_in_the_words_of_the_form(page):
    paste(page, "red.tif", RED)
    make(page, "a")
    expect(page.locator("#notes")).to_contain_text("“Shape”")
    expect(page.locator("#notes")).not_to_contain_text("aspect")
    set_size(page, "4096x4096")
    start(page, "a")
    expect(alert := page.locator("[role=alert]:visible")).to_contain_text("more than the model has")
    expect(alert).not_to_contain_text("token")
    field(page, "Size").fill("top_k")
    start(page, "a")
    expect(alert).to_have_text(re.compile("^Size must be .*'top_k'"))


def test_an_answer_shows_its_picture_or_says_that_it_had_none(page):
    field(page, "Ask").check()
    field(page, "Seed").fill("4")
    page.get_by_text("More settings").click()
    field(page, "Text limit").fill("6")
    expect(page.locator("#reference-notes")).to_contain_text("the model sees no picture")
    make(page, "blind")
    expect(page.locator("#works")).to_contain_text("No picture was sent")
    assert "No picture was sent" in downloaded(page, "Download the answer")[1].read_text("utf-8")

    paste(page, "red.tif", RED)
    make(page, "what")
    page.reload()
    cards(page).first.click()
    expect(page.locator("#viewer").get_by_alt_text("red.tif")).to_be_visible()
    expect(page.locator("#viewer")).not_to_contain_text("No picture was sent")
    html = downloaded(page, "Download the answer", "#viewer")[1].read_text("utf-8")
    assert "<img" not in html


def test_a_downloaded_story_holds_nothing_of_its_references(page):
    field(page, "Story").check()
    field(page, "Length").fill("1")
    paste(page, "red.tif", RED)
    make(page, "a")
    html = downloaded(page, "Download the story")[1].read_text("utf-8")
    [picture] = re.findall(r'base64,([^"]+)', html)
    assert [one.codes for one in read_settings(base64.b64decode(picture)).references] == [()]
    assert "red.tif" not in html


def test_icons_are_drawn_while_the_server_is_away(page):
    make(page, "a")
    expect(cards(page)).to_have_count(1)
    page.route("**/*", lambda route: route.abort())
    cards(page).click()
    expect(page.locator("#viewer")).to_be_visible()
    icons = page.locator("#viewer svg:visible use")
    widths = icons.evaluate_all("(all) => all.map((one) => one.getBBox().width)")
    assert len(widths) > 5
    assert all(widths)
