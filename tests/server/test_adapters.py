"""`serve --adapter`, from the API and from the command as a client."""

import shutil
from pathlib import Path

import pytest

from emu_gen import Pipeline, Request
from emu_gen.engine import scheduler
from emu_gen.media.metadata import read_settings
from emu_gen.options import Lora
from emu_gen.server.adapters import read_named
from tests.checkpoint.test_switching import noise_adapter, saved
from tests.cli.commands import refuses, succeeds
from tests.server.servers import ANSWER, GENERATE, picture, running, wait_until

ASKED = {"prompt": "a", "size": "48x48", "seed": 1, "max_text_tokens": 0}
FLAGS = "a", "--size", "32x32", "--seed", 1, "--max-text-tokens", 0


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def server(pipeline, adapters):
    with running(pipeline, max_queue=4, defaults={}, adapters=adapters) as server:
        yield server


def test_each_adapter_is_listed_with_its_own_defaults_and_no_path(server, tiny):
    reply = server.call("/v1/models")
    base, ink, quick = reply.json["data"]
    assert [one["id"] for one in (base, ink, quick)] == [tiny.name, "ink", "quick"]
    assert [one.get("parent") for one in (base, ink, quick)] == [None, tiny.name, tiny.name]
    assert [one["tasks"]["t2i"]["defaults"].get("lag") for one in (base, ink, quick)] == [
        None,
        None,
        2,
    ]
    assert [(one["name"], one["scale"]) for one in ink["adapters"]] == [("run-1", 0.5)]
    assert server.call("/v1/models/ink").json == ink
    assert tiny.parent.name not in reply.data.decode()


def test_callers_under_several_adapters_get_what_each_would_alone(
    server, pipeline, adapters, tiny, monkeypatch
):
    monkeypatch.setattr(scheduler, "ADAPTER_TURN", 2)
    server.unpaused.clear()
    calls = [server.send(GENERATE, ASKED | {"model": name}) for name in ("INK", "", "quick")]
    wait_until(lambda: server.answers_held() == 3)
    server.unpaused.set()
    replies = [call.finish().json for call in calls]
    assert [reply["model"] for reply in replies] == ["ink", tiny.name, "quick"]
    made = [picture(reply["data"][0]["b64_json"]) for reply in replies]
    assert len({one.tobytes() for one in made}) == 3
    for reply, got in zip(replies, made, strict=True):
        plan = pipeline.plan(Request(**ASKED), adapters=adapters.get(reply["model"]))
        stored, [alone] = read_settings(got), pipeline.generate(plan).settings
        assert (stored.codes, stored.model) == (alone.codes, alone.model)


def test_a_failed_pass_spares_the_callers_that_wait_for_their_adapter(
    server, pipeline, monkeypatch
):
    run, faults = pipeline.engine.runner.run, [ValueError("a fault")]

    def run_or_fail(works):
        if faults and len(pipeline.engine.scheduler.running) == 2:
            raise faults.pop()
        return run(works)

    monkeypatch.setattr(pipeline.engine.runner, "run", run_or_fail)
    server.unpaused.clear()
    first = server.send(GENERATE, ASKED)
    wait_until(lambda: server.steps)
    second = server.send(ANSWER, ASKED | {"model": "ink", "task": "t2i"})
    wait_until(lambda: server.answers_held() == 2)
    server.unpaused.set()
    assert first.finish().status == 500
    started, *_, last = second.finish().events
    assert (started["model"], started["adapters"][0]["name"]) == ("ink", "run-1")
    assert last["type"] == "answer.completed"


def test_only_openais_names_get_another_model_and_a_path_is_no_name(server, tiny):
    saved(Path("mine"), *noise_adapter(tiny))
    for name in ("inc", "run-1", "ink:1", "mine", str(Path("mine").absolute())):
        reply = server.call(GENERATE, ASKED | {"model": name})
        assert reply.status == 404 and "Its adapters are: ink, quick." in reply.error["message"]
    for field in ("lora", "adapter"):
        assert server.call(GENERATE, ASKED | {field: "mine"}).error["code"] == "unknown_parameter"
    reply = server.call(GENERATE, ASKED | {"model": "gpt-image-1"}).json
    assert reply["model"] == tiny.name and "not gpt-image-1" in reply["notes"][0]


@pytest.mark.slow
def test_the_client_chooses_by_name_and_a_replay_by_the_tensors(
    capsys, server, pipeline, adapters, tiny
):
    def made(*arguments, url=server.url):
        succeeds(capsys, "generate", *arguments, "--server", url, "-o", "out.png")
        return Path("out.png").read_bytes()

    plain, inked = made(*FLAGS), made(*FLAGS, "--model", "ink")
    shutil.copy("out.png", "ink.png")
    assert plain != inked == made(*FLAGS, "--lora", "run-1:0.5")
    assert made("--from", "ink.png", "--model", tiny.name) == plain
    made("--from", "ink.png", "--model", "quick")
    assert read_settings("out.png").model["lora"] == adapters["quick"].records
    there = "generate", "--server", server.url
    assert "adapters: ink, quick." in refuses(capsys, *there, "a", "--model", "inc")
    assert "not run-1:1.0" in refuses(capsys, *there, "a", "--model", "ink", "--lora", "run-1")
    renamed = {"ink": adapters["quick"], "pen": adapters["ink"]}
    with running(pipeline, adapters=renamed) as other:
        assert made("--from", "ink.png", url=other.url) == inked
    with running(pipeline, adapters={"ink": adapters["quick"]}) as other:
        refusal = refuses(capsys, "generate", "--from", "ink.png", "--server", other.url)
    assert "was made with run-1:0.5" in refusal


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (["ink"], "must be NAME=PATH"),
        (["ink="], "must be NAME=PATH"),
        (["a/b=ink"], "'a/b' does not"),
        (["ink=ink", "INK=ink"], "INK is given twice"),
        (["U0=ink"], "U0 is the name of a model"),
        (["{model}=ink"], "is the name of the model"),
        (["ink=ink:nan"], "the scale"),
        (["pen=./absent"], "--adapter pen: ./absent does not exist"),
    ],
)
def test_bad_adapters_are_refused_before_loading(capsys, tiny, monkeypatch, given, words):
    monkeypatch.setattr(Pipeline, "__init__", pytest.fail)
    flags = [f"--adapter={one.format(model=tiny.name)}" for one in given]
    assert words in refuses(capsys, "serve", "--model", tiny, "--port", 0, *flags)


def test_a_path_may_have_a_drive_or_an_equals_sign():
    named = read_named([r"a=C:\runs\ink:0.5", "b=D:/lr=1e-4/best"])
    assert named == {"a": Lora(r"C:\runs\ink", 0.5), "b": Lora("D:/lr=1e-4/best")}
