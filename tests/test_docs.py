"""Every command and Python sample in the docs that can use the demo model is run."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image

from emu_gen import Request
from emu_gen.cli import arguments
from emu_gen.cli.main import _parse, main
from emu_gen.demo import judge
from emu_gen.demo.prompts import Drawing
from emu_gen.tasks import TASKS
from tests.server.servers import ServerProcess, picture

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page):
    """(language, text) for each runnable block, in order."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    return [
        (language, text)
        for language, text in blocks
        if (language == "python" and "demo" in text) or (language == "sh" and "emu-gen " in text)
    ]


def commands(text):
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines())
    return [words[1:] for words in lines if words[:1] == ["emu-gen"]]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in ("prompts", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EMU_GEN_CONFIG_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)], ids=lambda p: p.name)
def test_samples_run(page, folder):
    for language, text in samples(page):
        if language == "python":
            exec(compile(text, page.name, "exec"), {})
        for words in commands(text) if language == "sh" else ():
            assert main(words) == 0, words
    if page.name == "training.md":
        for name, thing in (("suns", ("yellow", "circle")), ("trees", ("green", "triangle"))):
            pictures = [Image.open(path) for path in (folder / name).iterdir()]
            assert sum(judge.is_drawn(one, Drawing((thing,))) for one in pictures) >= 3, name


@pytest.mark.slow
def test_the_servers_samples_run(folder):
    text = (ROOT / "docs" / "server.md").read_text("utf-8")
    [sample] = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    [(route, body)] = re.findall(r"^curl -N http://[^/]+(\S+) -d '(.*)'$", text, re.MULTILINE)
    with ServerProcess("demo", folder / "log", "--no-page", defaults={}) as server:
        exec(sample.replace("http://127.0.0.1:8000", server.url), names := {})
        kinds = [event["type"] for event in server.call(route, body).events]
    [shape] = judge.read(picture(names["edited"].data[0].b64_json))
    assert (shape.colour, shape.kind) == ("green", "circle")
    assert (kinds.count("answer.image.done"), kinds[-1]) == (2, "answer.completed")


@pytest.mark.parametrize("page", sorted({*PAGES, *ROOT.glob("*.md")}), ids=lambda page: page.name)
def test_links_lead_somewhere_and_other_commands_parse(page):
    text = page.read_text("utf-8")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    for block in re.findall(r"^```console\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        for words in commands(block):
            _parse(words)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_each_task_has_a_valid_example():
    tasks = set()
    for path in (ROOT / "prompts").glob("*.yaml"):
        if not path.name.startswith("batch"):
            given = arguments.gather(_parse(["generate", "--config", str(path)]))
            request = Request.from_options(arguments.request_options(given))
            assert all(reference.exists() for reference in request.images)
            tasks.add(request.task)
    assert tasks == set(TASKS) - {"ask"}


@pytest.mark.parametrize(
    ("script", "output", "shapes"),
    [
        ("text_to_image.py", "picture-2.png", {("red", "triangle"), ("blue", "circle")}),
        ("edit.py", "edit-2.png", {("green", "circle")}),
    ],
)
def test_the_example_scripts(folder, monkeypatch, script, output, shapes):
    monkeypatch.setattr("sys.argv", [script])
    runpy.run_path(str(folder / "examples" / script))
    assert {(shape.colour, shape.kind) for shape in judge.read(Image.open(output))} == shapes


def test_the_example_of_a_logits_processor(folder, monkeypatch):
    monkeypatch.setattr("sys.argv", ["guidance_schedule.py"])
    entropy = runpy.run_path(str(folder / "examples" / "guidance_schedule.py"))["entropy"]
    picture = Image.open("entropy.png").crop((0, 0, 160, 160))
    shapes = sorted((shape.colour, shape.kind) for shape in judge.read(picture))
    assert shapes == [("blue", "circle"), ("red", "triangle")]
    assert entropy.median() < 0.1 < entropy.max()  # Most of the picture is certain to be white.


@pytest.mark.slow
def test_the_grpo_example_samples_from_what_it_trains_and_the_reward_rises(folder, monkeypatch):
    monkeypatch.setattr("sys.argv", ["grpo.py", "demo", "4", "a red circle"])
    run = runpy.run_path(str(folder / "examples" / "grpo.py"))
    assert run["curve"][4] > run["curve"][0] + 0.03
    assert (
        sum(judge.is_drawn(one, Drawing((("red", "circle"),))) for one in run["pictures"][4]) >= 28
    )

    result = run["results"][0]  # The engine sampled it under the last adapter.
    pairs = zip(result.tokens, result.logprobs, strict=True)
    sampled = [logprob for token, logprob in pairs if token >= run["first_code"]]
    assert sum(result.logprobs) == sum(sampled)  # Nothing but codes was sampled.
    assert run["log_probabilities"](result).tolist() == pytest.approx(sampled, abs=1e-3)
    with run["policy"].disable_adapter():
        assert run["log_probabilities"](result).tolist() != pytest.approx(sampled, abs=1e-2)
    run["pipeline"].close()
    assert main(["generate", "a red circle", "--model", "demo", "--lora", "grpo"]) == 0
