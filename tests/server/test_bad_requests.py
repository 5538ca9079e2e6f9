"""Bad requests get a 4xx in OpenAI's shape, and start nothing."""

import struct
import zlib

import pytest
from PIL import Image

from tests.server.servers import ANSWER, EDIT, GENERATE, INSPECT, data_url, file_of

PNG = file_of(Image.new("RGB", (40, 40), "red"))
FORM = "multipart/form-data; boundary=x"


def form(*parts):
    """A value in bytes is a file."""
    body = b""
    for name, value in parts:
        named = '; filename="a.png"' if isinstance(value, bytes) else ""
        body += f'--x\r\nContent-Disposition: form-data; name="{name}"{named}\r\n\r\n'.encode()
        body += (value if named else value.encode()) + b"\r\n"
    return body + b"--x--\r\n"


def claiming(width, height):
    """A PNG whose header states a size that its data does not have."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("route", "body", "param", "words"),
    [
        (GENERATE, b"{", None, "not JSON"),
        (GENERATE, b"", None, "not JSON"),
        (GENERATE, b"\xff\xfe\xfd", None, "not JSON"),
        (GENERATE, b"[" * 100_000, None, "not JSON"),
        (GENERATE, b"[]", None, "must be an object"),
        (GENERATE, b'{"prompt": "a", "guidance_scale": NaN}', "guidance_scale", "from 0 to 100"),
        (GENERATE, {}, "prompt", "is required"),
        (GENERATE, {"prompt": " "}, "prompt", "is empty"),
        (GENERATE, {"prompt": ["a"]}, "prompt", "must be text"),
        (GENERATE, {"prompt": "\ud800"}, "prompt", "not UTF-8"),
        (GENERATE, {"prompt": "a" * 32_001}, "prompt", "the limit is 32,000"),
        (GENERATE, {"prompt": "a", "size": "4096x4096"}, "prompt", "smaller size or area"),
        (GENERATE, {"prompt": "a", "sead": 1}, "sead", "Did you mean seed?"),
        (GENERATE, {"prompt": "a", "\ud800": 1}, "\ud800", "no such field"),
        (GENERATE, {"prompt": "a", "seed": True}, "seed", "whole number"),
        (GENERATE, {"prompt": "a", "n": 0}, "n", "from 1 to 10"),
        (GENERATE, {"prompt": "a", "stream": True, "size": {}}, "size", "WIDTHxHEIGHT"),
        (GENERATE, {"prompt": "a", "size": "x" * 32_001}, "size", "the limit is 32,000"),
        (GENERATE, {"prompt": "a", "seed": -2}, "seed", "whole number"),
        (GENERATE, {"prompt": "a", "width": 32}, "height", "is needed"),
        (GENERATE, {"prompt": "a", "width": 32, "height": 16, "size": "16x32"}, "size", "differs"),
        (GENERATE, {"prompt": "a", "task": "story"}, "task", "no such field"),
        (GENERATE, {"prompt": "a", "guidance": 1, "guidance_scale": 2}, "guidance", "one of"),
        (GENERATE, {"prompt": "a", "image": data_url(PNG)}, "image", "/v1/images/edits"),
        (EDIT, {"prompt": "a"}, "image", "is required"),
        (EDIT, {"prompt": "a", "image": "data:image/png;base64,%%"}, "image", "base64"),
        (ANSWER, {"prompt": "a", "task": "poem"}, "task", "one of t2i"),
        (ANSWER, {"prompt": "a", "stream": False}, "stream", "always streams"),
        (INSPECT, {}, "image", "takes one picture"),
        (INSPECT, {"image": data_url(PNG[:60])}, "image", "is damaged"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_json(served, route, body, param, words):
    reply = served.call(route, body)
    assert (reply.status, reply.error["param"]) == (400, param)
    assert words in reply.error["message"]


@pytest.mark.parametrize(
    ("parts", "param", "words"),
    [
        ([("image[]", PNG)] * 4, "image", "the limit is 3"),
        ([("image[]", PNG), ("image[]", PNG[:60])], "image", "image 2 is damaged"),
        ([("image", b"")], "image", "image 1 is empty"),
        ([("image", claiming(20_000, 10_001))], "image", "limit of 200 megapixels"),
        ([("image", PNG), ("prompt", "b")], "prompt", "given twice"),
        ([("image", PNG), ("seed", b"1")], "seed", "cannot be a file"),
        ([("other", PNG)] * 40, None, "Too many files"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_forms(served, parts, param, words):
    reply = served.call(EDIT, form(("prompt", "a"), *parts), Content_Type=FORM)
    assert (reply.status, reply.error["param"]) == (400, param)
    assert words in reply.error["message"]


@pytest.mark.parametrize("kind", [FORM, "multipart/form-data"])
def test_a_broken_form(served, kind):
    assert served.call(EDIT, b"not a form", Content_Type=kind).error["code"] == "invalid_form"


def test_no_url_is_fetched_and_no_path_is_opened(served, unused_url, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    for name in (unused_url, str(path), path.as_uri()):
        replies = [
            served.call(EDIT, {"prompt": "a", "images": [{"image_url": name}]}),
            served.call(EDIT, {"prompt": "a", "images": [{"file_id": name}]}),
            served.call(EDIT, form(("prompt", "a"), ("image", name)), Content_Type=FORM),
            served.call(ANSWER, {"prompt": "a", "image": name}),
        ]
        for reply in replies:
            assert reply.status == 400
            assert "fetches no URL and opens no path" in reply.error["message"]


def test_a_message_holds_its_options_as_data_and_the_callers_text_as_it_is(served):
    error = served.call(GENERATE, {"prompt": "a", "guidance": "my --top-k 5"}).error
    cause = "must be a number from 0 to 100, not 'my --top-k 5'"
    assert (error["message"], error["parts"]) == (f"guidance_scale: {cause}", [cause])
    assert (error["param"], error["option"]) == ("guidance_scale", "guidance")

    error = served.call(GENERATE, {"prompt": "a", "size": "4096x4096"}).error
    assert (error["code"], error["option"]) == ("context_length_exceeded", None)
    assert [part["option"] for part in error["parts"] if isinstance(part, dict)] == ["size", "area"]


def test_unknown_routes(served):
    for path in ("/v1/images/variations", "/docs"):
        assert served.call(path).error["code"] == "not_found"
