"""The page in Chromium, and the routes of Gradio that are shut."""

import os
import re
import shutil
import time
from contextlib import contextmanager
from functools import partial
from urllib.parse import quote

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from emu_gen.media.metadata import read_settings
from emu_gen.pipeline import Passage
from emu_gen.server.page.scene import Scene
from tests.server.servers import KEY, file_of, library_result, running, wait_until

PROMPT = "<img src=x onerror=alert(1)> **b** ${1+1} {{value}} <|image end|> 狐狸"
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
QUIET += ["--disable-background-networking", "--disable-component-update"]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        places = (*names, playwright.chromium.executable_path)
        if not (program := next(filter(None, map(shutil.which, places)), None)):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium")
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        yield browser
        browser.close()


@contextmanager
def visiting(browser, server):
    """Whatever a test does, the page asks no other host, and nothing that it asks for fails."""
    login = {"username": "anyone", "password": KEY} if server.key else None
    with browser.new_context(http_credentials=login) as context:
        asked, faults = [], []
        context.set_default_timeout(60_000)
        context.on("request", lambda request: asked.append(request.url))
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda said: "Security Policy" in said.text and faults.append(said))
        page.on("response", lambda got: got.status in (403, 404, 500) and faults.append(got.url))
        page.goto(server.url)
        yield page
        assert [url for url in asked if not url.startswith((server.url + "/", "data:"))] == []
        assert asked
        assert faults == []


def start(page, prompt):
    page.get_by_label("Prompt", exact=True).fill(prompt)
    page.get_by_role("button", name="Start").click()


def downloaded(page):
    with page.expect_download() as download:
        page.locator("#stage").get_by_role("link", name="Download").click()
    return download.value.suggested_filename, download.value.path()


def test_generate_then_edit_then_a_story(browser, served, pipeline):
    with visiting(browser, served) as page:
        stage, status = page.locator("#stage"), page.locator("#status")
        cards, references = page.locator("#gallery figure"), page.locator("#references")
        page.locator("#examples button", has_text="fox").click()
        expect(page.get_by_label("Prompt", exact=True)).to_have_value(re.compile("^A red fox"))
        page.get_by_label("Seed").fill("soon")
        start(page, PROMPT)
        expect(status).to_contain_text("seed: must be a whole number")

        seed = 2**64 - 1
        page.get_by_label("Seed").fill(str(seed))
        page.get_by_label("Shape or size").click()
        page.get_by_role("option", name="16:9").click()
        page.get_by_label("number input for Guidance").fill("2")
        start(page, PROMPT)
        expect(status).to_contain_text(f"with seed {seed}")
        expect(stage.locator("h3")).to_have_text(PROMPT)
        expect(cards.locator("figcaption")).to_have_text(f"{PROMPT} · seed {seed}")
        name, first = downloaded(page)
        expected = library_result(pipeline, PROMPT, seed=seed, aspect="16:9", guidance=2)
        assert name == f"emu-gen-{seed}.png"
        assert Image.open(first).tobytes() == expected.images[0].tobytes()
        assert read_settings(first).request == expected.request.options()

        stage.get_by_role("button", name="Edit this").click()
        expect(references.locator("img")).to_be_visible()
        expect(page.get_by_label("number input for Guidance")).to_have_value("3")
        tiff = file_of(Image.new("RGB", (50, 50), "blue"), "TIFF")
        files = {"<b>.png": b"no picture", "a.tif": tiff, "b.tif": tiff, "c.tif": tiff}
        references.locator("input").set_input_files(
            [{"name": n, "mimeType": "image/png", "buffer": data} for n, data in files.items()]
        )
        expect(references).to_contain_text("c.tif is left out: the limit is 3")
        expect(references).to_contain_text("<b>.png: the picture is damaged, or is no picture")
        references.get_by_label("Remove reference 3").click()
        expect(references.locator("img")).to_have_count(2)
        start(page, "brighter")
        expect(cards).to_have_count(2)
        expect(status).to_contain_text("Done")
        edited = read_settings(downloaded(page)[1])
        assert (edited.request["task"], len(edited.references)) == ("x2i", 2)
        assert edited.references[0].codes == read_settings(first).codes

        cards.first.get_by_role("button", name="Add as reference").click()
        expect(references.locator("img")).to_have_count(3)
        page.get_by_label("Story").click()
        page.get_by_label("Pictures").fill("2")
        start(page, "a boat")
        expect(status).to_contain_text("It reached the number of pictures")
        expect(stage.locator("figure")).to_have_count(2)
        page.reload()
        expect(cards).to_have_count(4)


def test_rows_fill_in_until_stop_or_the_tab_closes(browser, pipeline):
    with running(pipeline, page=True) as server, visiting(browser, server) as page:
        # As slow beside its VQ network as a large model is.
        server.before_pass = lambda: time.sleep(0.15)
        cancelled = partial(server.metric, "emu_gen_answers_total", outcome="cancelled")
        page.get_by_label("Shape or size").fill("32x4096")
        page.keyboard.press("Enter")
        start(page, "a tower")
        expect(page.locator("#status")).to_contain_text(
            re.compile(r"Row \d+ of 256, about .* left")
        )
        rows = page.get_by_alt_text("The rows so far")
        expect(rows).to_be_attached()
        first = wait_until(lambda: rows.evaluate("image => image.naturalHeight"))
        wait_until(lambda: rows.evaluate("image => image.naturalHeight") > first)
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#status")).to_have_text("Stopped.")
        wait_until(lambda: cancelled() == 1)
        assert not pipeline.engine.busy
        expect(page.locator("#gallery figure")).to_have_count(0)

        start(page, "another tower")
        expect(page.locator("#status")).to_contain_text("Row")
        page.close()
        wait_until(lambda: not server.answers_held())
        wait_until(lambda: cancelled() == 2, seconds=5)


def test_the_models_words_stay_text():
    scene = Scene("a", open_ended=True)
    for kind in ("text", "image_cot"):
        scene.take(Passage(0, kind, "<script>&"))
    assert scene.stage().count("&lt;script&gt;&amp;") == 2


def test_gradio_opens_no_path_and_fetches_no_url(served, unused_url, tmp_path):
    (path := tmp_path / "a.txt").write_text("private")
    routes = [
        f"{kind}{name}" for kind in ("file=", "file/", "proxy=") for name in (unused_url, path)
    ]
    shut = [f"/gradio_api/{route}" for route in (*routes, "info", "deep_link?session_hash=a")]
    for route in [*shut, "/monitoring", "/assets/" + quote(f"../../../../..{path}", safe="")]:
        assert served.call(route).error["code"] == "not_found"
    for route in ("upload", "call/_make", "run/_make", "component_server", "process_recording"):
        assert served.call(f"/gradio_api/{route}", {}).error["code"] == "not_found"
    for name in (unused_url, str(path)):
        file = {"path": name, "meta": {"_type": "gradio.FileData"}}
        event = {"fn_index": 0, "session_hash": "a", "data": ["x2i", [file], [], file, *[""] * 5]}
        reply = served.call("/gradio_api/queue/join", event)
        assert (reply.status, reply.error["code"]) == (400, "unsupported_value")


def test_analytics_are_off(served):
    assert served.call("/config").json["analytics_enabled"] is False
