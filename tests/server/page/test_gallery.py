"""The gallery and its viewer."""

import base64
import io
import json
import re
import threading
import zipfile
from functools import partial
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from emu_gen.media.metadata import read_settings
from tests.server.page.browser import (
    RED,
    cards,
    centre_of,
    downloaded,
    expect_references,
    field,
    make,
    new_tab,
    paste,
    press,
    start,
)

pytestmark = pytest.mark.slow
# The records that release 0.1.0 stored for four works of the demo model, with files as data URLs.
RELEASED = Path(__file__).parents[2] / "data" / "gallery-v1.json"


def store(page, works):
    """Writes the records into IndexedDB without the page's own code, and reloads."""
    page.evaluate(
        """(json) => new Promise((resolve) => {
            const works = JSON.parse(json, (_, value) => {
                const [, type, text] = /^data:(.*);base64,(.*)/.exec(value) ?? [];
                if (!type || typeof value !== "string") return value;
                return new Blob([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))], { type });
            });
            indexedDB.open("emu-gen").onsuccess = ({ target }) => {
                const transaction = target.result.transaction("works", "readwrite");
                for (const work of works) transaction.objectStore("works").put(work);
                transaction.oncomplete = resolve;
            };
        })""",
        json.dumps(works),
    )
    page.reload()
    expect(page.locator("#gallery-count")).to_contain_text(f"{len(works)} result")


def store_answers(page, prompts):
    """The first prompt is the newest. Longer prompts get longer answers."""
    works = [
        {
            "id": f"{9999 - index}",
            "created": 1_700_000_000_000,
            "model": "a model",
            "draft": {"fields": {"task": "ask", "prompt": prompt, "seed": "1"}, "references": []},
            "parts": [{"kind": "text", "text": "\n".join(prompt)}],
            "ended": "complete",
        }
        for index, prompt in enumerate(prompts)
    ]
    store(page, works)


def prompts(page):
    return page.locator("#gallery-list .prompt")


def bytes_of(url):
    return base64.b64decode(url.partition(",")[2])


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
        const { loadWorks, newId, saveWorks } = await import("./page/storage.js");
        const [work] = await loadWorks();
        const draft = { ...work.draft, fields: { prompt: "newer" } };
        for (let n = 0; n < 70; n++) await saveWorks([{ ...work, draft, id: newId() }]);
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


def test_a_gallery_of_the_first_release_opens_whole_and_its_downloads_hold_no_source(page):
    picture, edit, answer, story = works = json.loads(RELEASED.read_text())
    store(page, works)
    viewer = page.locator("#viewer")
    cards(page).first.click()
    texts = [part["text"].strip() for part in story["parts"] if "text" in part]
    expect(viewer.locator(".passage")).to_have_text(texts)
    html = downloaded(page, "Download the story", "#viewer")[1].read_text("utf-8")
    assert re.findall(r'src="([^"]+)', html) == [p["file"] for p in story["parts"] if "file" in p]

    press(page, "Older")
    expect(viewer.locator(".passage")).to_have_text(answer["parts"][0]["text"].strip())
    expect(viewer.get_by_alt_text("a-red-circle-1.png")).to_have_js_property("naturalWidth", 128)

    press(page, "Older")
    stored, shared = bytes_of(edit["parts"][0]["file"]), downloaded(page, place="#viewer")[1]
    assert read_settings(stored).references[0].codes
    assert read_settings(shared) is None
    assert Image.open(shared).tobytes() == Image.open(io.BytesIO(stored)).tobytes()
    expect(viewer.locator("#toast")).to_contain_text("left out")

    press(page, "Older")
    assert downloaded(page, place="#viewer")[1].read_bytes() == bytes_of(
        picture["parts"][0]["file"]
    )

    press(page, "Newer")
    press(viewer, "Reuse settings")
    expect(page.locator("#warning")).to_contain_text("an earlier release")
    expect(field(page, "Prompt")).to_have_value("make the circle green")
    expect_references(page, "a-red-circle-1.png")
    expect(page.get_by_alt_text("Its mask")).to_be_visible()


def test_a_double_click_on_a_card_does_not_reach_delete(page):
    store_answers(page, ["a"] * 24)
    cards(page).first.click()
    x, y = centre_of(page.locator("#viewer").get_by_role("button", name="Delete"))
    page.keyboard.press("Escape")
    style = f"position: fixed; left: {x - 70}px; top: {y - 70}px; width: 150px; z-index: 2"
    page.locator("#gallery-list li").first.evaluate("(card, style) => card.style = style", style)
    page.mouse.dblclick(x, y)
    expect(page.locator("#viewer")).to_be_visible()
    press(page, "Close")
    expect(page.locator("#gallery-count")).to_have_text("24 results in this browser")


def test_every_deletion_can_be_undone(page):
    store_answers(page, ["a", "b", "c"])
    for left in (["b", "c"], ["c"]):
        cards(page).first.click()
        press(page, "Delete")
        expect(prompts(page)).to_have_text(left)
    cards(page).first.click()
    press(page.locator("#viewer"), "Undo")
    expect(prompts(page)).to_have_text(["b", "c"])
    press(page, "Close")
    press(page, "Undo")
    expect(prompts(page)).to_have_text(["a", "b", "c"])
    expect(page.get_by_role("button", name="Undo")).to_have_count(0)
    page.reload()
    expect(prompts(page)).to_have_text(["a", "b", "c"])


def start_a_story(page, server):
    """Returns a function that lets the story go on to its next picture, of three."""
    drawn = partial(server.metric, "emu_gen_pictures_total")
    turns, seen = threading.Semaphore(0), [drawn()]

    def wait_after_each_picture():
        if (now := drawn()) > seen[-1]:
            seen.append(now)
            turns.acquire(timeout=60)

    server.before_pass = wait_after_each_picture
    field(page, "Story").check()
    field(page, "Length").fill("3")
    field(page, "Seed").fill("4")
    start(page, "a story")
    expect(cards(page)).to_have_count(1)
    return turns.release


def test_the_viewer_follows_a_story_and_one_that_is_deleted_stays_deleted(page, server):
    go_on = start_a_story(page, server)
    cards(page).click()
    expect(pictures := page.locator("#viewer figure")).to_have_count(1)
    go_on()
    expect(pictures).to_have_count(2)
    press(page, "Delete")
    expect(cards(page)).to_have_count(0)
    go_on(2)
    expect(page.locator("#status")).to_contain_text("Done in")
    expect(cards(page)).to_have_count(0)
    press(page, "Undo")
    cards(page).click()
    expect(pictures).to_have_count(3)


def test_a_story_that_was_stopped_says_so_in_its_file(page, server):
    go_on = start_a_story(page, server)
    press(page, "Stop")
    html = downloaded(page, "Download the story")[1].read_text("utf-8")
    go_on(2)
    assert "It is not finished." in html


def test_the_viewer_closes_if_another_tab_deletes_its_work(page, server):
    store_answers(page, ["a"])
    other = new_tab(page.context, server)
    for tab in (page, other):
        cards(tab).click()
    press(other, "Delete")
    expect(page.locator("#viewer")).to_be_hidden()
    expect(page.locator("#toast")).to_contain_text("deleted in another tab")


def test_the_viewer_shows_and_copies_the_whole_prompt_and_every_setting(page):
    prompt = "\n".join(f"line {number} of the prompt" for number in range(6))
    page.get_by_text("More settings").click()
    field(page, "Top-k").fill("7")
    make(page, prompt)
    cards(page).click()
    shown = page.locator("#viewer section > p")
    assert shown.inner_text() == prompt
    assert shown.evaluate("(one) => one.scrollHeight <= one.clientHeight")
    copied = []
    for button in ("Copy the prompt", "Copy the settings"):
        press(page, button)
        press(page, "Close")
        field(page, "Prompt").fill("")
        page.keyboard.press("ControlOrMeta+v")
        expect(field(page, "Prompt")).not_to_be_empty()
        copied.append(field(page, "Prompt").input_value().strip())
        cards(page).click()
    assert copied[0] == prompt
    settings = {line.strip() for line in copied[1].splitlines()}
    assert settings >= {"Top-k: 7", "Guidance: 5", "Shape: 1:1", "Area: 64x64", "Task: Generate"}


def test_the_viewers_buttons_stay_put_and_only_a_click_outside_closes_it(page):
    store_answers(page, ["a", "a longer one " * 20, "third"])
    cards(page).first.click()
    older = centre_of(page.get_by_role("button", name="Older"))
    page.mouse.click(*older)
    page.mouse.click(*older)
    expect(title := page.locator("#viewer-title")).to_have_text("third")
    page.mouse.move(*centre_of(title))
    page.mouse.down()
    page.mouse.move(2, 300)
    page.mouse.up()
    expect(page.locator("#viewer")).to_be_visible()
    page.mouse.click(2, 400)
    expect(page.locator("#viewer")).to_be_hidden()


def test_back_closes_the_viewer_and_then_leaves_the_page(page):
    store_answers(page, ["a"])
    cards(page).click()
    page.go_back()
    expect(page.locator("#viewer")).to_be_hidden()
    cards(page).click()
    press(page, "Close")
    page.wait_for_function("() => history.state === null")
    page.go_back()
    expect(page).to_have_url("about:blank")


def test_works_are_found_by_their_prompts_and_deleted_together(page):
    store_answers(page, [f"a {'Red' if n % 10 else 'blue'} fox {n}" for n in range(1000)])
    page.get_by_label("Select a Red fox 1", exact=True).check()
    page.get_by_label("Search by prompt").fill("990 BLUE")
    expect(prompts(page)).to_have_text(["a blue fox 990"])
    page.get_by_label("Search by prompt").fill("blue")
    page.get_by_label("Select all").check()
    page.get_by_label("Select a blue fox 0").uncheck()
    press(page, "Delete selected")
    expect(prompts(page)).to_have_text(["a blue fox 0"])
    expect(count := page.locator("#gallery-count")).to_have_text("1 of 901 results · 99 deleted")
    press(page, "Undo")
    expect(count).to_have_text("100 of 1000 results")


def test_several_works_are_downloaded_as_one_zip_file(page):
    picture, _, answer, _ = json.loads(RELEASED.read_text())
    picture["draft"]["fields"]["prompt"] = "狐狸"
    store(page, [picture, picture | {"id": f"{picture['id']}2"}, answer])
    page.get_by_label("Select all").check()
    with zipfile.ZipFile(downloaded(page, "Download selected", "#gallery")[1]) as archive:
        names = ["3-what-colour-is-the-circle-1.html", "2-狐狸-1.png", "1-狐狸-1.png"]
        assert archive.namelist() == names
        assert b"a red circle" in archive.read(names[0])
        assert archive.read(names[2]) == bytes_of(picture["parts"][0]["file"])
