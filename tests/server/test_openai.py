"""The official client against the real command."""

import base64
import inspect

import openai
import pytest
from openai import types
from PIL import Image

from emu_gen import Request
from emu_gen.media.metadata import read_settings
from emu_gen.sizes import Grid
from emu_gen.stream.parser import ImageSegment
from tests.server.servers import (
    ANSWER,
    EDIT,
    GENERATE,
    KEY,
    data_url,
    file_of,
    library_result,
    picture,
    running,
)

RED = Image.new("RGB", (90, 40), "red")
BLUE = Image.new("RGB", (33, 17), "blue")


@pytest.fixture(scope="module")
def client(served):
    # Strict: every reply must fit the client's own types, required fields and literals included.
    options = {"max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key=KEY, **options) as client:
        yield client


def test_pictures_are_those_of_the_library(client, pipeline):
    extra = {"seed": 7, "guidance_scale": 2.5, "negative_prompt": "blur"}
    reply = client.images.generate(prompt="a fox", n=2, size="48x32", extra_body=extra)
    assert (reply.size, reply.output_format, reply.background) == ("48x32", "png", "opaque")
    assert [one.seed for one in reply.data] == [7, 8]
    for one in reply.data:
        options = {"size": "48x32", "guidance": 2.5, "negative_prompt": "blur", "seed": one.seed}
        expected = library_result(pipeline, "a fox", **options)
        assert picture(one.b64_json).tobytes() == expected.images[0].tobytes()
        stored = read_settings(base64.b64decode(one.b64_json)).request
        assert Request(**stored) == expected.request
    usage = reply.usage
    # The stand-in vocabulary has a token for each byte.
    words = "You are a helpful assistant for t2i task. USER: a fox ASSISTANT: "
    assert usage.input_tokens == usage.input_tokens_details.text_tokens == len(words) + 2
    assert usage.output_tokens == usage.output_tokens_details.image_tokens == 2 * Grid(2, 3).tokens
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens


def test_sizes(client):
    assert client.images.generate(prompt="a", size="auto").size == "64x64"
    rounded = client.images.generate(prompt="a", size="40×20")
    assert rounded.size == "48x16"
    assert rounded.notes == ["40×20 is rounded to 48×16, multiples of 16."]


@pytest.mark.parametrize("format", ["jpeg", "webp"])
def test_formats_and_compression(client, format):
    def make(**more):
        reply = client.images.generate(
            prompt="a", output_format=format, extra_body={"seed": 1}, **more
        )
        return base64.b64decode(reply.data[0].b64_json), picture(reply.data[0].b64_json)

    (usual, image), (small, _) = make(), make(output_compression=10)
    assert image.format == format.upper()
    assert len(small) < len(usual)
    assert read_settings(usual).request["seed"] == 1


def test_edits_take_one_picture_or_several(client, pipeline):
    red, blue = file_of(RED), file_of(BLUE, "JPEG")
    for image, references in ((red, [red]), ([red, blue], [red, blue])):
        reply = client.images.edit(prompt="更亮 <b>", image=image, extra_body={"seed": 3})
        expected = library_result(pipeline, "更亮 <b>", images=references, seed=3)
        assert picture(reply.data[0].b64_json).tobytes() == expected.images[0].tobytes()
        seen = sum(one.grid.tokens for one in expected.settings[0].references)
        assert reply.usage.input_tokens_details.image_tokens == seen
    inline = [{"image_url": data_url(data)} for data in (red, blue)]
    again = client.images.edit(prompt="更亮 <b>", images=inline, extra_body={"seed": 3})
    assert again.data[0].b64_json == reply.data[0].b64_json


def test_a_result_is_edited_from_its_own_codes(client):
    first = base64.b64decode(client.images.generate(prompt="a").data[0].b64_json)
    reply = client.images.edit(prompt="b", image=first, extra_body={"embed_references": True})
    edited = base64.b64decode(reply.data[0].b64_json)
    assert read_settings(edited).references[0].codes == read_settings(first).codes


def test_the_caller_hears_what_was_dropped(client):
    gif = file_of(RED, "GIF", save_all=True, append_images=[Image.new("RGB", RED.size)])
    notes = client.images.edit(prompt="a", image=gif).notes
    assert "image 1 has several frames. The first is used." in notes
    assert not any("--" in note for note in notes)


def test_partial_pictures_are_the_rows_so_far(client, pipeline):
    asked = {"prompt": "a", "size": "32x128", "extra_body": {"seed": 5, "window": 1}}
    *partials, last = client.images.generate(stream=True, partial_images=3, **asked)
    assert [type(one) for one in partials] == [types.ImageGenPartialImageEvent] * 3
    assert [one.partial_image_index for one in partials] == [0, 1, 2]
    assert [one.finished_height for one in partials] == [32, 64, 96]
    assert isinstance(last, types.ImageGenCompletedEvent)
    whole = client.images.generate(**asked)
    assert (last.b64_json, last.usage.total_tokens) == (
        whole.data[0].b64_json,
        whole.usage.total_tokens,
    )
    codes = read_settings(base64.b64decode(last.b64_json)).codes
    rows = pipeline.codec.decode(ImageSegment(Grid(4, 2), codes[:8]))
    half = picture(partials[1].b64_json)
    assert half.size == (32, 128)
    assert half.crop((0, 0, 32, 64)).tobytes() == rows.tobytes()
    assert half.crop((0, 64, 32, 128)).getcolors() == [(32 * 64, (128, 128, 128))]


def test_streamed_edits(client):
    events = list(
        client.images.edit(
            prompt="a", image=file_of(RED), stream=True, partial_images=1, extra_body={"window": 1}
        )
    )
    assert [one.type for one in events] == ["image_edit.partial_image", "image_edit.completed"]


def test_a_stream_of_several(client):
    events = client.images.generate(prompt="a", n=2, stream=True, extra_body={"seed": 9})
    assert sorted((one.index, one.seed) for one in events) == [(0, 9), (1, 10)]


@pytest.mark.parametrize(
    "given",
    [
        {"markup": file_of(RED)},
        {"background": "transparent"},
        {"response_format": "file"},
        {"output_format": "gif"},
        {"output_compression": 50},
        {"svg": {"model": "any"}},
        {"partial_images": 2},
        {"n": 11},
        {"size": "8000x16"},
        {"size": "large"},
    ],
    ids=lambda given: next(iter(given)),
)
def test_what_we_cannot_honour_is_refused_by_name(client, given):
    with pytest.raises(openai.BadRequestError) as caught:
        client.images.edit(prompt="a", image=file_of(RED), **given)
    [name] = given
    assert (caught.value.param, caught.value.type) == (name, "invalid_request_error")
    assert caught.value.body["message"].startswith(f"{name}: ")


@pytest.mark.parametrize(
    "hint",
    [
        {"quality": "hd"},
        {"quality": "low"},
        {"style": "vivid"},
        {"steps": 20},
        {"sampler_name": "Euler a"},
        {"input_fidelity": "low"},
        {"moderation": "low"},
    ],
    ids=str,
)
def test_a_hint_for_other_models_gets_a_note(client, hint):
    plain = client.images.generate(prompt="a", size="16x16", extra_body={"seed": 1})
    hinted = client.images.generate(prompt="a", size="16x16", extra_body={"seed": 1} | hint)
    assert hinted.data[0].b64_json == plain.data[0].b64_json
    [note], [name] = hinted.notes, hint
    assert note.endswith(f"so {name} has no effect.")


def test_what_a_stable_diffusion_client_sends(client):
    extra = {"seed": -1, "width": 32, "height": 16, "cfg_scale": 7, "negative_prompt": ""}
    replies = [client.images.generate(prompt="a", model="", extra_body=extra) for _ in range(2)]
    assert replies[0].data[0].seed != replies[1].data[0].seed
    stored = read_settings(base64.b64decode(replies[0].data[0].b64_json)).request
    assert (replies[0].size, stored["guidance"]) == ("32x16", 7)


def test_a_url_reply_is_a_data_url(client):
    asked = {"prompt": "a", "size": "16x16", "output_format": "webp", "extra_body": {"seed": 1}}
    [as_url] = client.images.generate(response_format="url", **asked).data
    [plain] = client.images.generate(**asked).data
    assert (as_url.url, as_url.b64_json) == (f"data:image/webp;base64,{plain.b64_json}", None)


@pytest.mark.parametrize("format", ["png", "jpeg", "webp"])
def test_metadata_can_be_left_out(client, pipeline, format):
    asked = {"prompt": "a secret", "size": "16x16", "output_format": format}
    by_caller = client.images.generate(extra_body={"metadata": False}, **asked).data[0].b64_json
    with running(pipeline, metadata=False) as server:
        reply = server.call(GENERATE, asked | {"metadata": True}).json
        events = server.call(ANSWER, asked | {"task": "t2i"}).events
    assert "so metadata has no effect" in reply["notes"][0]
    for data in (by_caller, reply["data"][0]["b64_json"], events[-2]["b64_json"]):
        assert read_settings(base64.b64decode(data)) is None
        assert not {"parameters", "exif"} & set(picture(data).info)


def test_every_field_of_the_client_is_known(served):
    methods = (openai.resources.Images.generate, openai.resources.Images.edit)
    names = {name for method in methods for name in inspect.signature(method).parameters}
    names -= {"self", "timeout", "extra_headers", "extra_query", "extra_body"}
    # With no prompt, each request is refused before it is run.
    codes = {name: served.call(EDIT, {name: "1"}).error["code"] for name in names | {"other"}}
    assert [name for name, code in codes.items() if code == "unknown_parameter"] == ["other"]


def test_models(client, tiny):
    assert [model.id for model in client.models.list()] == [tiny.name]
    assert client.models.retrieve(tiny.name).id == tiny.name
    reply = client.images.generate(prompt="a", model="gpt-image-2", quality="auto", user="ann")
    assert (reply.model, reply.safety_identifier) == (tiny.name, "ann")
    assert reply.notes == [f"This server runs {tiny.name}, not gpt-image-2."]
    with pytest.raises(openai.NotFoundError, match=f"runs {tiny.name}, not BAAI/Emu3.5"):
        client.images.generate(prompt="a", model="BAAI/Emu3.5")


def test_a_wrong_key(client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="other").models.list()
