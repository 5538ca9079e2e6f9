"""Large and slow bodies take neither the memory nor the queue from other callers."""

import base64
import json
import threading
import time

import pytest
from PIL import Image

from emu_gen.pipeline import references
from emu_gen.server import planning, replies, uploads
from tests.server.servers import ANSWER, EDIT, GENERATE, INSPECT, data_url, file_of, wait_until

SMALL = {"prompt": "a", "size": "16x16"}


@pytest.mark.parametrize("route", [EDIT, INSPECT])
def test_a_large_body_is_refused_before_it_is_sent(server, route):
    reply = server.call(route, b"", Content_Length=str(64 * 2**20 + 1))
    assert reply.status == 413
    assert "64 MiB" in reply.error["message"]


@pytest.mark.parametrize("kind", ["multipart/form-data; boundary=x", "application/json"])
def test_a_chunked_body_is_counted(server, monkeypatch, kind):
    monkeypatch.setattr(uploads, "MAX_BODY", 5000)
    head = b'--x\r\nContent-Disposition: form-data; name="image"; filename="a.png"\r\n\r\n'
    chunks = iter([head + b"0" * 4000, b"0" * 4000])
    assert server.call(EDIT, chunks, Content_Type=kind).status == 413


@pytest.mark.parametrize("value", ["{}", "[]", "0", '""'])
def test_a_body_of_countless_values_is_not_parsed(server, value):
    reply = server.call(GENERATE, f'{{"prompt": [{",".join([value] * 200_000)}]}}')
    assert reply.status == 413
    assert "100,000 JSON values" in reply.error["message"]


def test_prompts_full_of_commas_are_not_taken_for_values(server):
    body = {"prompt": "," * 32_000, "negative_prompt": "{" * 32_000, "n": 0}
    assert server.call(GENERATE, body).error["param"] == "n"


def test_base64_may_be_wrapped(server):
    url = "data:image/png;base64," + base64.encodebytes(b"no picture" * 20).decode()
    assert server.call(INSPECT, {"image": url}).error["code"] == "invalid_image"


def test_uploads_share_a_budget_that_small_requests_need_not_wait_for(server, monkeypatch):
    monkeypatch.setattr(uploads, "BUDGET", 1_000_000)
    padded = json.dumps(SMALL).ljust(200_000)
    assert [server.call(GENERATE, padded).status for _ in range(6)] == [200] * 6
    unfinished = server.send(EDIT, b" " * 999_999, Content_Length="2000000")
    wait_until(lambda: server.metric("emu_gen_upload_bytes") == 999_999)
    refused = server.call(GENERATE, padded)
    assert (refused.status, refused.error["code"]) == (429, "uploads_full")
    assert int(refused.headers["Retry-After"]) >= 1
    assert server.call(GENERATE, SMALL).status == 200
    unfinished.connection.close()
    wait_until(lambda: server.metric("emu_gen_upload_bytes") == 0)
    assert server.call(GENERATE, padded).status == 200


def test_huge_pictures_are_shrunk_and_let_small_ones_go_first(server, monkeypatch):
    monkeypatch.setattr(planning, "LARGE_PICTURE", 100 * 100)
    read, order, go_on = references.open_picture, [], threading.Event()

    def slow(*arguments, **options):
        order.append((picture := read(*arguments, **options)).size)
        go_on.wait()
        return picture

    def send(side):
        image = data_url(file_of(Image.new("RGB", (side, side))))
        held = server.metric("emu_gen_upload_bytes")
        call = server.send(EDIT, SMALL | {"image": image})
        wait_until(lambda: server.metric("emu_gen_upload_bytes") > held and order)
        return call

    monkeypatch.setattr(references, "open_picture", slow)
    calls = [send(side) for side in (400, 400, 20)]
    go_on.set()
    assert [call.finish().status for call in calls] == [200] * 3
    assert order == [(100, 100), (20, 20), (100, 100)]


def test_slow_uploads_hold_no_place_and_do_not_delay_a_stop(server, monkeypatch):
    monkeypatch.setattr(uploads, "SHUTDOWN_GRACE", 0)
    slow = [server.send(GENERATE, b"{", Content_Length="60000000") for _ in range(8)]
    wait_until(lambda: server.metric("emu_gen_upload_bytes") == 8)
    assert server.call(GENERATE, SMALL | {"n": 3}).status == 200
    server.engine_loop.stop()
    assert {call.finish().error["code"] for call in slow} == {"shutting_down"}
    server.thread.join(60)
    assert not server.thread.is_alive()


def test_a_stalled_body_is_dropped(server, monkeypatch):
    monkeypatch.setattr(uploads, "STALL", 0.05)
    reply = server.call(GENERATE, b"{", Content_Length="10")
    assert (reply.status, reply.headers["Connection"]) == (408, "close")
    assert "stalled" in reply.error["message"]


def test_a_body_that_trickles_in_has_a_deadline(server, monkeypatch):
    monkeypatch.setattr(uploads, "DEADLINE", 0.3)
    call = server.send(GENERATE, b"{", Content_Length="1000")
    for _ in range(3):
        time.sleep(0.05)
        call.connection.send(b" ")
    assert "took more than 0.3 seconds" in call.finish().error["message"]


def test_a_stream_that_nobody_reads_is_cancelled(server, monkeypatch):
    monkeypatch.setattr(replies, "UNREAD", 0.05)

    async def larger_than_the_sockets_buffers(*_):
        return "A" * 30_000_000

    monkeypatch.setattr("emu_gen.server.answers.encoded", larger_than_the_sockets_buffers)
    call = server.send(ANSWER, SMALL | {"max_images": 3})
    wait_until(lambda: server.metric("emu_gen_requests_total", route=ANSWER))
    wait_until(lambda: not server.answers_held())
    call.connection.close()
