"""`--lag` as a flag and as a model's default."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from emu_gen import Pipeline, Request
from emu_gen.media.metadata import read_settings
from emu_gen.pipeline import Rows
from emu_gen.pipeline.sizing import size_up
from tests.cli.commands import refuses, reports, succeeds
from tests.server import servers

QUICK = "--size", "80x64", "--max-text-tokens", 0, "--seed", 5


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def lagging(tiny, tmp_path_factory):
    """`tiny`, with a default lag of 1."""
    copy = shutil.copytree(tiny, tmp_path_factory.mktemp("lag") / tiny.name)
    (copy / "emu_gen.json").write_text(json.dumps({"format_version": 1, "defaults": {"lag": 1}}))
    return copy


def stored(path):
    settings = read_settings(Path(path).read_bytes())
    return settings.request.get("lag"), settings.codes


@pytest.mark.slow
def test_a_default_lag_gives_way_and_never_changes_a_replay(capsys, tiny, lagging, monkeypatch):
    def made(model, *flags):
        report = reports(capsys, "generate", "--model", model, *flags, "-o", "a.png")
        return report["passes"], *stored("a.png")

    plain = made(tiny, "a", *QUICK, "--window", 1)
    shutil.move("a.png", "plain.png")
    lagged = made(tiny, "a", *QUICK, "--lag", 1)
    shutil.move("a.png", "lagged.png")
    assert (plain[:2], lagged[:2]) == ((20, None), (8, 1)) and plain[2] != lagged[2]
    assert made(lagging, "a", *QUICK) == made(tiny, "--from", "lagged.png") == lagged
    Path("off.yaml").write_text("lag: off")
    for flags in (["--lag", "off"], ["--window", 4], ["--config", "off.yaml"]):
        assert made(lagging, "a", *QUICK, *flags)[1:] == plain[1:]
    assert made(lagging, "--from", "plain.png") == plain

    monkeypatch.setattr(servers, "DEFAULTS", {"window": 4})
    with servers.running(Pipeline.load(str(lagging))) as server:
        assert made(lagging, "--from", "plain.png", "--server", server.url) == plain
        assert made(lagging, "a", *QUICK, "--lag", 1, "--server", server.url) == lagged


def test_a_default_lag_changes_no_score_and_no_answer_in_text(tiny, lagging):
    picture, question = (
        Image.effect_noise((64, 48), 50),
        Request("a", task="ask", max_text_tokens=3, seed=0),
    )
    found = [
        (pipeline.score(picture, "a", area=64 * 48), pipeline.generate(question).tokens)
        for pipeline in (Pipeline.load(str(tiny)), Pipeline.load(str(lagging)))
    ]
    assert found[0] == found[1]


def test_rows_are_reported_and_previewed_as_they_finish(lagging):
    pipeline = Pipeline.load(str(lagging))
    events = pipeline.stream(Request("a", size="80x64", max_text_tokens=0))
    seen = [(one.rows, pipeline.preview(0)) for one in events if isinstance(one, Rows)]
    assert [(rows, shown and shown.height) for rows, shown in seen] == [
        *((0, None), (1, 16), (2, 32), (3, 48), (4, None))
    ]


def test_memory_is_sized_for_the_widest_wave_and_for_feeding_a_picture_again(lagging):
    options = Pipeline.load(str(lagging)).options
    wide = size_up(options, [Request("a", size="1120x1120")])
    assert wide.wave == wide.demand.sampled_rows == 70
    story = {"task": "story", "size": "160x160", "window": 1}
    with_lag, without = (size_up(options, [Request("a", lag=lag, **story)]) for lag in (4, "off"))
    assert with_lag.demand.pass_rows >= 2 * 110 > without.demand.pass_rows


def test_a_batch_sweeps_lags_and_resumes(capsys, tiny):
    Path("prompts.txt").write_text("a\n")
    command = "batch", "prompts.txt", "--model", tiny, *QUICK, "--vary", "lag=off,1,5", "-o", "out"
    succeeds(capsys, *command)
    codes = dict(map(stored, paths := sorted(Path("out").rglob("0*.png"))))
    assert codes[None] == codes[5] != codes[1]
    times = [path.stat().st_mtime_ns for path in paths]
    succeeds(capsys, *command)
    assert times == [path.stat().st_mtime_ns for path in paths]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lag", 0], "--lag: must be off, or from 1 to 256"),
        (["--lag", 4, "--window", 2], "Use --window auto or --lag off."),
        (["--lag", 4, "--model", "demo-flash"], "takes no lag. Use --lag off."),
    ],
)
def test_refusals(capsys, flags, message):
    assert message in refuses(capsys, "generate", "a red circle", *flags)
