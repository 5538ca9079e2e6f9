"""Models that have only some of the tasks, or that decode along diagonals."""

import pytest

from emu_gen import ModelOptions
from emu_gen.checkpoint import memory
from emu_gen.pipeline.plan import usual_outline
from emu_gen.pipeline.sizing import find_model, size_for
from emu_gen.server.planning import load_pipeline
from tests.checkpoints import tiny_manifest, write_checkpoint
from tests.server.servers import ANSWER, DEFAULTS, EDIT, GENERATE, picture, running
from tests.server.test_openapi import RED, validate


@pytest.fixture
def flash(flash_pipeline):
    with running(flash_pipeline) as server:
        yield server


def test_a_model_that_cannot_edit_is_served(tmp_path):
    folder = write_checkpoint(tiny_manifest(name="family/emu-flashar.json"), tmp_path, 300)
    options = ModelOptions(model=str(folder), device="cpu")
    with load_pipeline(find_model(options), DEFAULTS) as pipeline, running(pipeline) as server:
        assert list(server.call("/v1/models").json["data"][0]["tasks"]) == ["t2i"]
        assert server.call(GENERATE, {"prompt": "a"}).status == 200
        assert "cannot do x2i" in server.call(EDIT, {"prompt": "a", "image": RED}).error["message"]


def test_a_machine_that_is_too_small_for_an_edit_still_serves_pictures(tiny, monkeypatch, caplog):
    options = ModelOptions(model=str(tiny), device="cpu")
    model = find_model(options)
    room = size_for(model, [usual_outline(model.checkpoint, "t2i", DEFAULTS)]).judge().need.total
    monkeypatch.setattr(memory, "available", lambda device: room)
    with load_pipeline(model, DEFAULTS) as pipeline, running(pipeline) as server:
        assert server.call(GENERATE, {"prompt": "a"}).status == 200
    assert "edit does not fit" in caplog.text


def test_progress_counts_diagonals(flash):
    events = flash.call(ANSWER, {"prompt": "a", "task": "t2i", "partial_images": 1}).events
    steps = [one for one in events if "progress" in one]
    assert [one["progress"] * 7 for one in steps] == pytest.approx(range(8))
    [partial] = [one for one in events if one["type"] == "answer.image.partial"]
    assert (partial["diagonals"], partial["rows"]) == (4, 1)
    image = picture(partial["b64_json"])
    assert image.getpixel((63, 63)) == (128, 128, 128) != image.getpixel((0, 63))
    document = flash.call("/openapi.json").json
    reply = document["paths"][ANSWER]["post"]["responses"]["200"]["content"]
    for event in events:
        validate(event, reply["text/event-stream"], document)


def test_the_finished_height_is_that_of_the_whole_rows(flash):
    partial, _ = flash.call(GENERATE, {"prompt": "a", "stream": True, "partial_images": 1}).events
    assert (partial["size"], partial["finished_height"]) == ("64x64", 16)
