"""A small request does not wait for a large `n` or a story, and neither is changed by it."""

import threading

import pytest

from emu_gen import Request
from emu_gen.engine import scheduler
from tests.server.servers import ANSWER, GENERATE, library_result, picture, running, wait_until

SMALL = {"prompt": "b", "size": "16x16", "seed": 0}
LARGE = {"size": "96x96", "window": 1}
PICTURE_PASSES = 6 * 6


def passes_waited(server, route, large):
    """Sends the small request after the large one's fifth pass. Returns the large call too."""
    reached, began, step = threading.Event(), {}, server.step

    def stepping():
        if server.steps == 5:
            reached.set()
            wait_until(lambda: server.answers_held() > large.get("n", 1))
        events = step()
        for event in events:
            began.setdefault(event.key.submission, server.steps)
        return events

    server.step = stepping
    first = server.send(route, {"prompt": "a"} | large)
    assert reached.wait(120)
    assert server.call(GENERATE, SMALL).status == 200
    assert first.finish().status == 200
    return first, list(began.values())[-1] - 5


@pytest.fixture(params=["batch", "cache"])
def crowded(request, pipeline, monkeypatch):
    """A server in which one of the two runs out at two large pictures."""
    if request.param == "cache":
        plan = pipeline.plan(Request("a", max_text_tokens=0, **LARGE))
        job = pipeline.engine.submit(plan.spec([]))
        pipeline.engine.cancel(job)
        slots = 2 * sum(job.spec.lengths.slots(job.next_reservation())) + 20
        monkeypatch.setattr(pipeline.engine.scheduler, "max_slots", slots)
        monkeypatch.setattr(pipeline.engine.scheduler, "max_jobs", 8)
        monkeypatch.setattr(pipeline, "batch_size", 8)
    with running(pipeline, max_queue=16) as server:
        yield server


@pytest.mark.slow
def test_a_large_n_makes_room_at_once(crowded, pipeline):
    call, waited = passes_waited(crowded, GENERATE, LARGE | {"n": 4, "seed": 1})
    assert waited <= 8 < PICTURE_PASSES
    for one in call.json["data"]:
        expected = library_result(pipeline, "a", seed=one["seed"], **LARGE).images[0]
        assert picture(one["b64_json"]).tobytes() == expected.tobytes()


@pytest.fixture
def one_at_a_time(pipeline, monkeypatch):
    monkeypatch.setattr(pipeline.engine.scheduler, "max_jobs", 1)
    monkeypatch.setattr(pipeline, "batch_size", 1)
    with running(pipeline, max_queue=16) as server:
        yield server


def test_a_story_gives_way_after_a_picture(one_at_a_time, pipeline):
    options = LARGE | {"task": "story", "max_images": 3, "seed": 1}
    call, waited = passes_waited(one_at_a_time, ANSWER, options)
    assert waited <= PICTURE_PASSES + 3
    made = [picture(e["b64_json"]).tobytes() for e in call.events if "b64_json" in e]
    assert made == [image.tobytes() for image in library_result(pipeline, "a", **options).images]
    assert len(made) == 3


def test_long_text_gives_way_too(one_at_a_time, pipeline, monkeypatch):
    monkeypatch.setattr(scheduler, "TEXT_TURN", 10)
    options = {"task": "ask", "max_text_tokens": 40, "seed": 1}
    call, waited = passes_waited(one_at_a_time, ANSWER, options)
    assert waited <= 10
    assert call.events[-1]["usage"]["output_tokens"] >= 40
