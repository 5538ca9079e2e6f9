"""The queue, callers who hang up, failures and shutdown."""

import signal
import threading

import pytest
import torch
from PIL import Image

from emu_gen import EmuError
from emu_gen.media import pictures
from tests.server.servers import (
    EDIT,
    GENERATE,
    ServerProcess,
    data_url,
    file_of,
    library_result,
    picture,
    wait_until,
)


def body_for(seed, **more):
    return {"prompt": f"picture {seed}", "seed": seed, "size": "32x32"} | more


def send_paused(server, *bodies):
    """Pauses the engine and sends the bodies in order."""
    server.unpaused.clear()
    calls = []
    for body in bodies:
        calls.append(server.send(GENERATE, body))
        wait_until(lambda: server.answers_held() == len(calls) and server.steps)
    return calls


def is_right(call, pipeline, seed):
    expected = library_result(pipeline, f"picture {seed}", seed=seed, size="32x32").images[0]
    return picture(call.json["data"][0]["b64_json"]).tobytes() == expected.tobytes()


def test_callers_share_passes_and_the_queue_is_bounded(server, pipeline):
    sizes = []
    server.before_pass = lambda: sizes.append(server.engine_loop.load()["running"])
    calls = send_paused(server, body_for(0), body_for(1))
    assert server.call(GENERATE, body_for(2, n=2)).status == 429  # Only one of its two would fit.
    calls.append(server.send(GENERATE, body_for(2)))
    wait_until(lambda: server.answers_held() == 3)
    refused = server.call(GENERATE, body_for(3))
    assert (refused.status, refused.error["code"]) == (429, "queue_full")
    assert 1 <= int(refused.headers["Retry-After"]) <= 60
    assert server.metric("emu_gen_running") + server.metric("emu_gen_waiting") == 3
    server.unpaused.set()
    assert [call.finish().status for call in calls] == [200] * 3
    assert max(sizes) == 2
    assert all(is_right(call, pipeline, seed) for seed, call in enumerate(calls))
    assert server.metric("emu_gen_requests_total", status="429") == 2
    assert server.metric("emu_gen_pictures_total") == 3


def test_a_request_larger_than_the_queue_runs_when_it_is_alone(server):
    assert len(server.call(GENERATE, body_for(0, n=4)).json["data"]) == 4


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_frees_the_cache_within_a_pass(server, pipeline, stream):
    long = body_for(0, size="256x256", window=1, stream=stream)
    running, waiting = send_paused(server, long, long)
    for call in (running, waiting):
        call.connection.close()
    wait_until(lambda: server.metric("emu_gen_requests_total", status="499") == 2)
    assert pipeline.active
    server.unpaused.set()
    wait_until(lambda: server.metric("emu_gen_answers_total", outcome="cancelled") == 2)
    assert not pipeline.active
    assert server.steps == 1


def test_out_of_memory_fails_only_a_request_that_does_not_fit_alone(server, pipeline, monkeypatch):
    engine, run = pipeline.engine, pipeline.engine.runner.run

    def short_of_memory(works):
        if any(job.spec.seed != body_for(0)["seed"] for job in engine.scheduler.running):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(works)

    monkeypatch.setattr(engine.runner, "run", short_of_memory)
    first, second, third = send_paused(server, body_for(0), body_for(1), body_for(2, stream=True))
    server.unpaused.set()
    assert (second.finish().status, second.error["code"]) == (503, "out_of_memory")
    assert [event["error"]["code"] for event in third.finish().events] == ["out_of_memory"]
    assert is_right(first.finish(), pipeline, 0)


def test_a_failing_encoder_or_decoder_harms_no_other(server, pipeline, monkeypatch):
    decode = pipeline.codec.decode

    def broken(*_):
        raise ValueError("/home/someone/secret")

    monkeypatch.setattr(pipeline.codec, "encode", broken)
    monkeypatch.setattr(
        pipeline.codec, "decode", lambda image: decode(image) if image.grid.rows == 2 else 1 / 0
    )
    good, bad = send_paused(server, body_for(0), body_for(1, size="16x16"))
    edit = server.send(EDIT, body_for(2, image=data_url(file_of(Image.new("RGB", (9, 9))))))
    server.unpaused.set()
    assert (bad.finish().status, bad.error["code"]) == (500, "generation_failed")
    assert (edit.finish().status, edit.error["code"]) == (500, "internal_error")
    assert "secret" not in edit.error["message"]
    assert is_right(good.finish(), pipeline, 0)


def test_the_server_outlives_a_pass_that_raises(server, pipeline, monkeypatch):
    faults, run = [IndexError("a bug")], pipeline.engine.runner.run

    def once(works):
        if faults and pipeline.waiting:
            raise faults.pop()
        return run(works)

    monkeypatch.setattr(pipeline.engine.runner, "run", once)
    *inside, waiting = send_paused(server, body_for(0), body_for(1), body_for(2))
    server.unpaused.set()
    assert [call.finish().status for call in inside] == [500, 500]
    assert is_right(waiting.finish(), pipeline, 2)


@pytest.mark.parametrize("error", [EmuError("rank 1 died"), RuntimeError("CUDA error")])
def test_a_dead_engine_ends_the_server(server, pipeline, monkeypatch, error):
    def dead(*_):
        raise error

    monkeypatch.setattr(pipeline.engine, "step", dead)
    calls = send_paused(server, body_for(0), body_for(1))
    server.unpaused.set()
    assert calls[0].finish().status in (500, 503)
    assert calls[1].finish().error["code"] == "engine_failed"
    server.thread.join()
    assert "the engine failed" in str(server.failed)
    assert server.call("/health").status == server.call(GENERATE, body_for(2)).status == 503


def test_a_rank_that_dies_while_idle_ends_the_server(server):
    server.failure = EmuError("rank 1 died")
    server.thread.join(60)
    assert "rank 1 died" in str(server.failed)


def test_uploads_and_replies_are_not_coded_on_the_engines_thread(server, monkeypatch):
    threads = []

    def spy(owner, name):
        real = getattr(owner, name)

        def spying(*args, **kwargs):
            threads.append((name, threading.current_thread()))
            return real(*args, **kwargs)

        monkeypatch.setattr(owner, name, spying)

    data = file_of(Image.new("RGB", (500, 500), "green"))
    spy(pictures, "opened")
    spy(Image.Image, "save")
    assert server.call(EDIT, body_for(0, image=data_url(data))).status == 200
    assert {name for name, _ in threads} == {"opened", "save"}
    assert server.thread not in [thread for _, thread in threads]


def test_a_second_signal_stops_at_once(server):
    [call] = send_paused(server, body_for(0, size="256x256"))
    server.engine_loop.stop(now=True)
    server.unpaused.set()
    assert call.finish().error["code"] == "shutting_down"


@pytest.mark.slow
def test_sigterm_finishes_what_was_accepted(tiny, tmp_path):
    with ServerProcess(tiny, tmp_path / "log", "--no-page", "--batch-size", "1") as server:
        assert server.call("/").status == 404
        # Its body is held back, so this one is certain to be unfinished when the signal comes.
        slow = server.send(GENERATE, b'{"prompt": "a"', Content_Length="15")
        calls = [server.send(GENERATE, body_for(n, size="128x128", window=1)) for n in range(2)]
        wait_until(lambda: server.metric("emu_gen_passes_total"))
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.call("/health").status == 503)
        refused = server.call(GENERATE, body_for(9))
        assert (refused.status, refused.error["code"]) == (503, "shutting_down")
        slow.connection.send(b"}")
        assert [call.finish().status for call in [*calls, slow]] == [200] * 3
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log.read_text()
