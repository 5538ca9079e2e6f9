"""A browser on the page, and the steps that its tests share."""

import base64
import os
import re
import shutil
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.server.servers import KEY, file_of, wait_until

FIREFOX = os.environ.get("EMU_GEN_TEST_FIREFOX")  # Its path, to use it in place of Chromium.
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
QUIET += ["--disable-background-networking", "--disable-component-update"]
PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}
PROMPT = "<img src=x onerror=x> **b** ${1+1} {{value}} <|image end|> 狐狸"
RED, BLUE = (file_of(Image.new("RGB", (50, 50), colour), "TIFF") for colour in ("red", "blue"))

expect.set_options(timeout=60_000)


@contextmanager
def launched():
    with sync_playwright() as playwright:
        browser = _firefox(playwright) if FIREFOX else _chromium(playwright)
        yield browser
        browser.close()


def _chromium(playwright):
    places = ("chromium", "chromium-browser", "google-chrome", playwright.chromium.executable_path)
    if not (program := next(filter(None, map(shutil.which, places)), None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium")
    return playwright.chromium.launch(executable_path=program, args=QUIET)


def _firefox(playwright):
    """This channel drives an ordinary Firefox, through WebDriver BiDi."""
    return playwright.firefox.launch(
        channel="moz-firefox", executable_path=FIREFOX, downloads_path=_downloads().name
    )


@cache
def _downloads():
    return TemporaryDirectory()


@contextmanager
def visiting(browser, server, **options):
    """Whatever a test does, the page asks no other host, raises nothing, and lacks no file."""
    login = {"username": "anyone", "password": KEY} if server.key else None
    usual = {"http_credentials": login, "reduced_motion": "reduce"}
    with browser.new_context(**usual | options) as context:
        asked, faults = [], []
        context.set_default_timeout(60_000)
        context.on("request", lambda request: asked.append(request.url.removeprefix("blob:")))
        context.on("weberror", lambda raised: faults.append(raised.error))
        context.on("console", lambda said: "Security Policy" in said.text and faults.append(said))
        context.on("response", lambda got: got.status in (403, 404, 500) and faults.append(got.url))
        yield new_tab(context, server)
        assert [url for url in asked if not url.startswith((server.url + "/", "data:"))] == []
        assert faults == []


def new_tab(context, server):
    page = context.new_page()
    page.goto(server.url)
    expect(page.locator("#model")).to_have_attribute("data-state", "online")
    return page


def field(page, label):
    return page.locator("#composer").get_by_label(label, exact=True)


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def cards(page):
    return page.locator("#gallery-list button")


def references(page):
    return page.locator("#reference-list img:not(.mask)")


def expect_references(page, *names):
    expect(references(page)).to_have_count(len(names))
    for index, name in enumerate(names):
        expect(references(page).nth(index)).to_have_attribute("alt", name)


def paint_a_dot(page):
    press(page, "Paint a mask")
    page.locator("#mask-canvas").click()


def centre_of(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def set_size(page, size):
    field(page, "Shape").select_option("size")
    field(page, "Size").fill(size)


def start(page, prompt):
    field(page, "Prompt").fill(prompt)
    press(page, "Start")


def make(page, prompt):
    start(page, prompt)
    expect(page.locator("#status")).to_have_text(re.compile("^Done in"))


def downloaded(page, name="Download", place="#stage"):
    """The name that the page suggests, and the file."""
    if FIREFOX:  # It saves the file, but Playwright does not report that.
        folder = Path(_downloads().name)
        press(page.locator(place), name)
        [file] = wait_until(lambda: _finished_files(folder))
        return file.name, file.rename(Path(mkdtemp(dir=folder)) / file.name)
    with page.expect_download() as download:
        press(page.locator(place), name)
    return download.value.suggested_filename, download.value.path()


def _finished_files(folder):
    """While Firefox writes a `.part` file, an empty one holds the name."""
    with suppress(FileNotFoundError):
        files = [path for path in folder.iterdir() if not path.is_dir()]
        return all(file.suffix != ".part" and file.stat().st_size for file in files) and files


def choose_files(page, files):
    page.locator("#reference-files").set_input_files(
        [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()]
    )


def _transfer(page, name, data):
    script = """([name, text]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))], name));
        return transfer;
    }"""
    return page.evaluate_handle(script, [name, base64.b64encode(data).decode()])


def drop(page, zone, name, data):
    transfer = {"dataTransfer": _transfer(page, name, data)}
    page.dispatch_event("body", "dragover", transfer)
    expect(target := page.get_by_text(zone)).to_be_visible()
    target.dispatch_event("drop", transfer)


def paste(page, name, data):
    script = """(clipboardData) => {
        document.dispatchEvent(Object.assign(new Event("paste"), { clipboardData }));
    }"""
    page.evaluate(script, _transfer(page, name, data))
