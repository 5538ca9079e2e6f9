from PIL import Image

from emu_gen.stream.parser import TextSegment
from tests.server.servers import ANSWER, data_url, file_of, library_result, picture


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
