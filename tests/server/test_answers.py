import pytest
from PIL import Image

from emu_gen.stream.parser import TextSegment
from tests.server.servers import (
    ANSWER,
    GENERATE,
    INSPECT,
    data_url,
    file_of,
    library_result,
    picture,
    running,
    wait_until,
)


def test_a_story_comes_in_order(served, pipeline):
    options = {"seed": 4, "max_text_tokens": 6, "max_images": 2, "window": 1}
    reply = served.call(ANSWER, {"prompt": "a boat", "partial_images": 1} | options)
    assert reply.headers["content-type"].startswith("text/event-stream")
    first, *events, last = reply.events
    assert (first["type"], first["task"], first["seed"]) == ("answer.started", "story", 4)
    assert (last["type"], last["ended"]) == ("answer.completed", "max_images")

    expected = library_result(pipeline, "a boat", task="story", **options)
    images = iter(expected.images)
    wanted = [
        (one.kind, one.text) if isinstance(one, TextSegment) else next(images).tobytes()
        for one in expected.segments
    ]
    assert len(wanted) > len(expected.images) == 2
    assert wanted == [
        (one["kind"], one["text"]) if "text" in one else picture(one["b64_json"]).tobytes()
        for one in events
        if one["type"].endswith(".done")
    ]
    assert last["usage"]["output_tokens"] == len(expected.tokens)

    def of(kind):
        return [one for one in events if one["type"] == f"answer.{kind}"]

    assert all(
        one["text"] in "".join(d["text"] for d in of("text.delta")) for one in of("text.done")
    )
    assert [(one["index"], one["rows"]) for one in of("image.partial")] == [(0, 2), (1, 2)]
    assert [one["rows"] for one in of("image.rows")] == [0, 1, 2, 3, 4] * 2


def test_a_question_about_a_picture(served, pipeline):
    data = file_of(Image.new("RGB", (20, 20), "red"))
    options = {"task": "ask", "seed": 1, "max_text_tokens": 5}
    events = served.call(ANSWER, {"prompt": "what", "images": [data_url(data)]} | options).events
    expected = library_result(pipeline, "what", images=[data], **options)
    assert [one["text"] for one in events if one["type"] == "answer.text.done"] == expected.text
    assert expected.text


def test_several_answers_are_told_apart(served, pipeline):
    events = served.call(ANSWER, {"prompt": "a", "task": "t2i", "n": 3, "seed": 5}).events
    for number in range(3):
        first, *_, done, last = [one for one in events if one["answer"] == number]
        assert (first["seed"], last["type"]) == (5 + number, "answer.completed")
        expected = library_result(pipeline, "a", seed=5 + number).images[0]
        assert picture(done["b64_json"]).tobytes() == expected.tobytes()


def test_every_route_gives_logprobs_when_asked(served, pipeline):
    expected = library_result(pipeline, "a", seed=2, logprobs=True)
    body = {"prompt": "a", "seed": 2, "logprobs": True}
    answer = served.call(ANSWER, body | {"task": "t2i", "tokens": True}).events[-1]
    whole, streamed = served.call(GENERATE, body), served.call(GENERATE, body | {"stream": True})
    for got in (answer, whole.json["data"][0], streamed.events[-1]):
        assert got["tokens"] == expected.tokens
        assert got["logprobs"] == pytest.approx(expected.logprobs, abs=1e-4)
    assert answer["prompt_tokens"] == expected.prompt_tokens
    assert "logprobs" not in served.call(GENERATE, {"prompt": "a"}).json["data"][0]


def test_the_model_lists_its_tasks_with_the_servers_defaults(served):
    [model] = served.call("/v1/models").json["data"]
    t2i, x2i = model["tasks"]["t2i"], model["tasks"]["x2i"]
    assert (t2i["defaults"]["guidance"], x2i["defaults"]["guidance"]) == (5, 3)
    assert t2i["defaults"]["area"] == 64 * 64
    assert t2i["examples"][0].startswith("A red fox")


def test_a_picture_is_inspected(served):
    made = served.call(GENERATE, {"prompt": "a boat", "seed": 3, "size": "32x16"}).json["data"][0]
    found = served.call(INSPECT, {"image": f"data:;base64,{made['b64_json']}"}).json
    assert (found["size"], found["settings"]["references"]) == ("32x16", 0)
    assert {"prompt": "a boat", "seed": 3}.items() <= found["settings"]["request"].items()

    tiff = file_of(Image.new("RGB", (3072, 100), "blue"), "TIFF")
    found = served.call(INSPECT, {"image": data_url(tiff)}).json
    assert (found["size"], found["settings"]) == ("3072x100", None)
    assert picture(found["b64_json"]).size == (1536, 50)


def test_an_answer_reports_the_settings_that_its_picture_stores(served):
    started, *_, done, _ = served.call(ANSWER, {"prompt": "a", "task": "t2i"}).events
    stored = served.call(INSPECT, {"image": f"data:;base64,{done['b64_json']}"}).json["settings"]
    assert all(started[name] == stored[name] for name in ("request", "options", "adapters"))
    [model] = served.call("/v1/models").json["data"]
    assert stored["options"].items() <= model["options"].items()
    assert stored["options"]["dtype"] == "float32"


def test_the_listed_limits_are_the_ones_in_force(served):
    limits = served.call("/v1/models").json["data"][0]["limits"]
    image, body = data_url(file_of(Image.new("RGB", (9, 9)))), {"prompt": "a", "stream": True}
    for field, make, limit in [
        ("n", int, "n"),
        ("partial_images", int, "partial_images"),
        ("image", lambda count: [image] * count, "references"),
        ("user", lambda count: "a" * count, "text_characters"),
        ("size", lambda side: f"{(side + 15) // 16 * 16}x16", "side_pixels"),
    ]:
        ask = {"size": "16x16", "area": 1024, "max_images": 1} | body
        assert served.call(ANSWER, ask | {field: make(limits[limit])}).status == 200
        assert served.call(ANSWER, ask | {field: make(limits[limit] + 1)}).error["param"] == field


def test_a_caller_can_do_without_the_servers_defaults(pipeline):
    with running(pipeline, defaults={"negative_prompt": "blurry"}) as server:
        body = {"prompt": "a", "task": "t2i", "size": "16x16", "max_text_tokens": 0}
        usual, own = (
            server.call(ANSWER, body | more).events[0]["request"]
            for more in ({}, {"server_defaults": False})
        )
    assert usual["negative_prompt"] == "blurry" and "negative_prompt" not in own


@pytest.mark.parametrize("name", ["cfg", "cfg_scale", "guidance_scale", "classifier_free_guidance"])
def test_other_tools_names_are_understood(served, name):
    body = {"prompt": "a", "task_type": "t2i", "negative": "b", "aspect_ratio": "2:1", name: 2}
    request = served.call(ANSWER, body).events[0]["request"]
    assert (request["guidance"], request["negative_prompt"], request["aspect"]) == (2, "b", 2)


def test_pictures_have_other_names_too(served):
    image = data_url(file_of(Image.new("L", (20, 20), 255)))
    body = {"prompt": "a", "task": "x2i", "reference_image": image, "mask_image": image}
    assert served.call(ANSWER, body).events[-2]["size"] == "20x20"
    assert "given twice" in served.call(ANSWER, body | {"mask": image}).error["message"]
    assert "Did you mean size?" in served.call(ANSWER, {"resolution": 1}).error["message"]


def test_a_picture_is_inspected_while_the_queue_is_full(server):
    server.unpaused.clear()
    filling = server.send(GENERATE, {"prompt": "a", "n": 3})
    wait_until(lambda: server.answers_held() == 3)
    assert server.call(GENERATE, {"prompt": "a"}).status == 429
    image = data_url(file_of(Image.new("RGB", (9, 7))))
    assert server.call(INSPECT, {"image": image}).json["size"] == "9x7"
    server.unpaused.set()
    assert filling.finish().status == 200
