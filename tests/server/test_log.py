"""The log has a line for each request, and nothing that a caller wrote."""

import logging
import re

import pytest
from PIL import Image

from emu_gen import ModelOptions, Pipeline
from emu_gen.media import metadata
from tests.server.servers import (
    ANSWER,
    EDIT,
    GENERATE,
    REQUEST_LOG,
    data_url,
    file_of,
    running,
    wait_until,
)

SECRET = "zanzibar"
BODY = {"prompt": SECRET, "size": "16x16"}


@pytest.fixture
def lines(caplog, monkeypatch):
    monkeypatch.setattr(REQUEST_LOG, "propagate", True)
    caplog.set_level(logging.INFO, "emu_gen")
    return lambda: caplog.messages


def test_requests_that_pass_fail_and_hang_up(server, pipeline, lines, monkeypatch):
    def line_for(reply):
        id = reply.headers["X-Request-Id"]
        [line] = wait_until(lambda: [line for line in lines() if line.startswith(id)])
        return re.sub(r"\d+\.\d\d s", "T", line.removeprefix(f"{id} "))

    assert line_for(server.call(GENERATE, BODY)) == f"POST {GENERATE} 200 T"
    refused = server.call(f"{ANSWER}?q={SECRET}", BODY | {"seed": SECRET})
    assert line_for(refused) == f"POST {ANSWER} 400 T invalid_value"
    assert line_for(server.call("/health/a%0Ab")) == "GET /health/a%0Ab 404 T not_found"
    assert server.call("/health").headers["X-Request-Id"]

    with monkeypatch.context() as patch:
        patch.setattr(pipeline.codec, "decode", lambda _: 1 / 0)
        failed = server.call(GENERATE, BODY | {"stream": True})
    assert failed.status == 200
    assert line_for(failed).startswith(f"POST {GENERATE} 500 T generation_failed: the VQ network")

    server.unpaused.clear()
    connection = server.send(ANSWER, BODY).connection
    leaving = connection.getresponse()
    connection.close()
    assert line_for(leaving) == f"POST {ANSWER} 499 T hung_up"
    assert len(lines()) == 5 and SECRET not in "".join(lines())


def test_notes_go_to_the_caller_alone(lines):
    frames = [Image.new("RGB", (20, 20), colour) for colour in ("red", "blue")]
    gif = data_url(file_of(frames[0], "GIF", save_all=True, append_images=frames[1:]))
    # The demo's note names the words that it does not know.
    body = BODY | {"image": gif}
    options = ModelOptions(model="demo", device="cpu", batch_size=1)
    with Pipeline.load(options) as demo, running(demo, defaults={"area": 1024}) as server:
        before = len(lines())
        reply = server.call(EDIT, body)
        wait_until(lambda: len(lines()) > before)
    notes = " ".join(reply.json["notes"])
    assert f"does not know {SECRET}" in notes and "several frames" in notes
    [line] = lines()[before:]
    assert line.startswith(reply.headers["X-Request-Id"]) and SECRET not in line


def test_the_caller_hears_that_settings_did_not_fit_a_jpeg(server, lines, monkeypatch):
    monkeypatch.setattr(metadata, "_MAX_JPEG_EXIF", 100)
    body = BODY | {"output_format": "jpeg"}
    done = server.call(ANSWER, body | {"task": "t2i"}).events[-2]
    for reply in (done, server.call(GENERATE, body).json):
        assert "too long for a JPEG" in reply["notes"][0]
    assert "JPEG" not in "".join(lines())
