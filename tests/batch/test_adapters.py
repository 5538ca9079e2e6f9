"""`--vary lora`, and the lag that an adapter brings."""

import shutil
from pathlib import Path

import pytest

from emu_gen import Pipeline
from emu_gen.batch import local
from emu_gen.batch.sweeps import read_axes
from emu_gen.media.metadata import read_settings
from tests.batch.folders import contents, manifest, stamps, write, write_prompts, write_rows
from tests.checkpoint.test_switching import noise_adapter, saved

SWEEP = "--vary", "lora=none,ink:0.5,ink,pen", "--seed", 1


@pytest.fixture(autouse=True)
def _adapters(tiny, _in_an_empty_folder):
    saved(Path("ink"), *noise_adapter(tiny))
    saved(Path("pen"), *noise_adapter(tiny, rank=2, seed=1), lag=1)


@pytest.mark.slow
def test_a_sweep_loads_once_fills_its_passes_and_equals_merged_runs(batch, monkeypatch, tmp_path):
    passes, step = [], Pipeline.step

    def stepping(self):
        passes.append((self, self.active))
        return step(self)

    with monkeypatch.context() as patch:
        patch.setattr(Pipeline, "step", stepping)
        batch(
            write_prompts(2),
            "-o",
            "out",
            "--vary",
            f"lora=none,{tmp_path / 'ink'}:0.5,ink,pen",
            "--seed",
            1,
            "--window",
            1,
            "--batch-size",
            3,
        )
    assert len({pipeline for pipeline, _ in passes}) == 1
    assert {submitted for _, submitted in passes} == {2}
    items = manifest("out")["items"][4:]
    assert [one["varied"]["lora"] for one in items] == ["none", "ink:0.5", "ink:1", "pen:1"]
    assert items[1]["path"] == "00001_lora-ink-0.5.png"
    swept = [read_settings(Path("out", one["path"])) for one in items]
    assert len({one.codes for one in swept}) == 4
    assert [one.request.get("lag") for one in swept] == [None, None, None, 1]
    batch(write_prompts(2), "-o", "merged", "--lora", "ink:0.5", "--seed", 1)
    assert swept[1].codes == read_settings("merged/00001.png").codes
    assert "lora = ink:0.5" in Path("out/index.html").read_text(encoding="utf-8")
    assert not any(tmp_path.name.encode() in data for data in contents("out").values())


def test_resuming_redoes_the_rows_of_changed_tensors_alone(batch, tiny):
    for shard in ("0/2", "1/2"):
        assert batch(write_prompts(1), "-o", "out", *SWEEP, "--shard", shard).report["made"] == 2
    before = stamps("out")
    saved(Path("ink"), *noise_adapter(tiny, seed=2))
    write("moved/batch.yaml", "vary: {lora: [pen:1, none, ink:0.5, ink]}")
    for name in ("ink", "pen"):
        shutil.move(name, "moved")
    batch(write_prompts(1), "-o", "out", "--config", "moved/batch.yaml")
    changed = sorted(name for name, stamp in stamps("out").items() if stamp != before[name])
    assert (
        changed
        == ["00000_lora-ink-0.5.png", "00000_lora-ink-1.png"]
        == sorted(stamps("out/replaced"))
    )


@pytest.mark.slow
def test_an_adapter_that_changes_before_it_is_read_is_refused(batch, tiny, monkeypatch):
    run = local.run
    monkeypatch.setattr(
        local,
        "run",
        lambda *given: saved(Path("ink"), *noise_adapter(tiny, seed=2)) and run(*given),
    )
    error = batch(write_prompts(1), "-o", "out", *SWEEP, status=2).err
    assert "ink has changed since this run began" in error and not stamps("out")


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ("one/best,two/best:2,two/last", ("one/best:1", "two/best:2", "last:1")),
        ("C:/runs/ink:0.5,D:/pen", ("ink:0.5", "pen:1")),
        ("ink/adapter_config.json:-1,owner/style", ("ink:-1", "style:1")),
    ],
)
def test_a_label_has_no_more_of_the_path_than_it_needs(values, labels):
    assert read_axes(f"lora={values}")[0].values == labels


def test_bad_sweeps_are_refused_before_loading(batch, forbid_loading):
    forbid_loading()
    for values, words in [
        ("ink,./ink:1", "each given once"),
        ("ink,", "must be a hub id or a folder"),
        ("ink:1e9", "the scale"),
        ("ink,./absent", "--vary lora: ./absent does not exist"),
    ]:
        assert words in batch(write_prompts(1), "-o", "out", f"--vary=lora={values}", status=2).err
    rows = write_rows({"prompt": "a", "lora": "ink"})
    assert "unknown column 'lora'" in batch(rows, "-o", "out", *SWEEP, status=2).err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("first", "then"), [("auto", 8), pytest.param(8, 1, marks=pytest.mark.slow)]
)
def test_a_window_cannot_switch_a_default_lag_half_way(batch, first, then):
    options = "-o", "out", "--vary", "lora=pen", "--window"
    batch(write_prompts(1), *options, first)
    assert "Give the same --window" in batch(write_prompts(2), *options, then, status=2).err
    assert batch(write_prompts(2), *options, {"auto": 1, 8: 4}[first]).report["made"] == 1
