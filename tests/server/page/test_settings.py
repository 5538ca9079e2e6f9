"""What the form remembers, and the settings that are put back into it."""

import io
from contextlib import ExitStack
from functools import partial
from urllib.parse import urlsplit

import pytest
from PIL import Image
from playwright.sync_api import expect

from emu_gen.media.metadata import read_settings
from tests.photos import photo
from tests.server.page.browser import (
    BLUE,
    PROMPT,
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
    set_size,
    visiting,
)
from tests.server.servers import (
    file_of,
    running,
)

pytestmark = pytest.mark.slow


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


def test_an_exact_size_that_is_turned_off_stays_off(page):
    make(page, "a")
    set_size(page, "96x32")
    field(page, "Shape").select_option("")
    page.get_by_text("More settings").click()
    for step in (partial(press, page, "Reset"), page.reload):
        step()
        expect(page.locator("#model")).to_have_attribute("data-state", "online")
        expect(field(page, "Shape")).to_have_value("")
    make(page, "a")
    press(page, "Edit this")
    expect(field(page, "Edit")).to_be_checked()
    make(page, "b")
    assert Image.open(downloaded(page)[1]).size == (64, 64)


def test_an_edit_has_the_shape_of_its_reference_and_not_that_of_the_last_picture(page):
    field(page, "Shape").select_option("16:9")
    make(page, "wide")
    paste(page, "portrait.png", file_of(photo(64, 256)))
    make(page, "tall")
    assert Image.open(downloaded(page)[1]).size == (32, 128)
    field(page, "Generate").check()
    expect(field(page, "Shape")).to_have_value("16:9")
    field(page, "Edit").check()
    expect(field(page, "Shape")).to_have_value("")
    field(page, "Shape").select_option("21:9")
    press(page, "Edit this")
    expect(field(page, "Shape")).to_have_value("")


@pytest.mark.parametrize("shape", [{"aspect": "5:2"}, {"size": "96x32"}])
def test_settings_are_reused_after_a_restart_with_other_defaults(browser, pipeline, shape):
    defaults = {"area": 80 * 80, "guidance": 2, "max_text_tokens": 1} | shape
    with ExitStack() as first:
        server = first.enter_context(running(pipeline, page=True, defaults=defaults))
        with visiting(browser, server) as page:
            make(page, "a")
            pixels = Image.open(downloaded(page)[1]).tobytes()
            first.close()
            with running(pipeline, page=True, port=urlsplit(server.url).port):
                press(page, "Reuse settings")
                expect(field(page, "Guidance")).to_have_value("2")
                expect(page.locator("#warning")).to_be_hidden()
                make(page, "a")
                assert Image.open(downloaded(page)[1]).tobytes() == pixels


def test_what_the_form_cannot_restore_is_named(page):
    def as_another(route):
        models = route.fetch().json()
        model = models["data"][0]
        model |= {"id": "another", "adapters": [{"name": "ink", "scale": 1, "digest": "0"}]}
        model["options"]["quantize"] = "int4"
        model["tasks"]["t2i"]["defaults"] |= {"negative_prompt": "blur", "window": 7}
        route.fulfill(json=models)

    make(page, "a")
    name, picture = page.locator("#model").text_content(), downloaded(page)[1].read_bytes()
    page.route("**/v1/models", as_another)
    from_the_picture = partial(drop, page, "Reuse its settings", "a.png", picture)
    for reuse in (partial(press, page, "Reuse settings"), from_the_picture):
        reuse()
        for cause in (name, "no adapter", "precision", "no “Negative prompt”", "window auto"):
            expect(page.locator("#warning")).to_contain_text(cause)
        make(page, "a")
        expect(page.locator("#warning")).to_be_hidden()


def test_an_edit_that_is_loaded_asks_for_its_references_and_knows_them(page):
    choose_files(page, {"red.tif": RED, "blue.tif": BLUE})
    make(page, "both")
    picture = downloaded(page)[1].read_bytes()
    for _ in range(2):
        press(page, "Remove reference 1")
    drop(page, "Reuse its settings", "edit.png", picture)
    notes = page.locator("#reference-notes li")
    expect(notes).to_have_text(
        [f"Add the picture that was reference {n} of edit.png." for n in "12"]
    )
    choose_files(page, {"blue.tif": BLUE, "other.png": file_of(photo(50, 50))})
    expect(notes).to_contain_text(["1 was reference 2 of edit.png", "2 is not the one"])
    press(page, "Remove reference 2")
    paste(page, "red.tif", RED)
    expect_references(page, "blue.tif", "red.tif")
    press(page, "Move reference 2 earlier")
    expect(notes).to_have_text([f"Reference {n} is the one that edit.png had." for n in "12"])
    make(page, "both")
    assert downloaded(page)[1].read_bytes() == picture


def test_a_masked_edit_is_made_again_from_the_gallery_and_its_picture_asks_for_the_mask(page):
    paste(page, "red.tif", RED)
    paint_a_dot(page)
    press(page, "Done")
    make(page, "a")
    picture = downloaded(page)[1].read_bytes()
    press(page, "Remove the mask")
    drop(page, "Reuse its settings", "edit.png", picture)
    expect(page.locator("#reference-notes")).to_contain_text("edit.png had a mask")
    press(page, "Reuse settings")
    expect(page.get_by_alt_text("Its mask")).to_be_visible()
    make(page, "a")
    again = Image.open(downloaded(page)[1])
    assert again.tobytes() == Image.open(io.BytesIO(picture)).tobytes()


def test_a_result_with_no_lag_is_reused_with_none_where_the_model_has_one(page):
    def with_a_default_lag(route):
        models = route.fetch().json()
        models["data"][0]["tasks"]["t2i"]["defaults"]["lag"] = 2
        route.fulfill(json=models)

    page.get_by_text("More settings").click()
    pictures = {}
    for lag in ("1", "off"):
        field(page, "Lag").fill(lag)
        make(page, "a")
        pictures[lag] = downloaded(page)[1].read_bytes()
        page.keyboard.press("Escape")
    page.route("**/v1/models", with_a_default_lag)
    for lag, picture in pictures.items():
        drop(page, "Reuse its settings", "a.png", picture)
        expect(field(page, "Lag")).to_have_value(lag)
        expect(page.locator("#warning")).to_be_hidden()


def test_an_adapter_is_offered_remembered_reused_and_never_dropped(browser, pipeline, adapters):
    with ExitStack() as serving:
        server = serving.enter_context(running(pipeline, page=True, adapters=adapters))
        with visiting(browser, server) as page:
            choice = field(page, "Adapter")
            choice.select_option("quick")
            expect(field(page, "Lag")).to_have_attribute("placeholder", "2")
            page.reload()
            expect(choice.locator("option")).to_have_text(["None", "ink", "quick"])
            expect(choice).to_have_value("quick")
            make(page, "a")
            first = downloaded(page)[1].read_bytes()
            assert read_settings(first).model["lora"] == adapters["quick"].records

            choice.select_option("ink")
            cards(page).last.click()
            press(page.locator("#viewer"), "Reuse settings")
            expect(choice).to_have_value("quick")
            choice.select_option("")
            drop(page, "Reuse its settings", "a.png", first)
            expect(choice).to_have_value("quick")
            expect(page.locator("#warning")).to_be_empty()
            make(page, "a")
            assert downloaded(page)[1].read_bytes() == first

            serving.close()
            serving.enter_context(running(pipeline, page=True, port=urlsplit(server.url).port))
            page.reload()
            expect(choice.locator(":checked")).to_have_text("quick (no longer offered)")
            drop(page, "Reuse its settings", "a.png", first)
            expect(page.locator("#warning")).to_contain_text("the adapters run-2 at 1")
            expect(choice).to_be_hidden()
