import json
import shutil
from pathlib import Path

import pytest
import torch

from emu_gen.checkpoint import memory, reader
from emu_gen.checkpoint.locate import DEMO_FOLDER
from emu_gen.cli.main import main
from emu_gen.diagnostics.bug_report import without_paths
from emu_gen.engine.methods import window
from emu_gen.families.catalog import DEFAULT_VQ
from emu_gen.model import attention
from emu_gen.parallel import loading
from emu_gen.pipeline import pipeline
from tests.checkpoint.damage import SECOND, all_tensors, store
from tests.checkpoints import DATA
from tests.systems import needs_ranks, set_home
from vq_decoder import Codec


@pytest.fixture
def check(capsys):
    def run(*words):
        code = main(["check", *map(str, words)])
        out, err = capsys.readouterr()
        return code, json.loads(out) if "--json" in words else out, err

    return run


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(reader, "read_ahead", None)


@pytest.fixture
def no_vq_paths(monkeypatch):
    """They are the slowest part, and one test runs them."""
    monkeypatch.setattr(Codec, "self_check", lambda _: [])


def verdicts(report):
    return {one["name"]: one["passed"] for one in report["self_test"]["checks"]}


def failures(report):
    return [name for name, passed in verdicts(report).items() if passed is False]


def test_it_prints_what_this_request_needs(check, tiny, no_loading):
    code, out, _ = check("--model", tiny, "--size", "320x160", "--kv-cache", "int8")
    assert code == 0
    for words in (
        "is complete",
        "t2i, 320×160",
        "int8 cache",
        "workspace",
        "available",
        "It fits.",
    ):
        assert words in out
    picture = DATA / "images" / "wide.png"
    small, large, edit, question = (
        check("--model", tiny, "--json", *words)[1]
        for words in (["--size", "64x64"], [], ["--image", picture], ["--task", "ask"])
    )
    assert small["memory"]["cache"] < large["memory"]["cache"] < edit["memory"]["cache"]
    assert small["memory"]["vq"] < large["memory"]["vq"]
    assert (edit["request"]["task"], question["request"]["size"]) == ("x2i", None)
    assert large["ok"] and large["request"]["size"] == [1168, 880]
    assert large["model"]["parameters"] == sum(t.numel() for t in all_tensors(tiny).values())


def test_problems_are_listed_and_exit_with_2(check, folder):
    (folder / SECOND).unlink()
    (folder / "emu3.tiktoken").unlink()
    code, report, err = check("--model", folder, "--json")
    assert (code, report["ok"], len(report["problems"])) == (2, False, 2)
    assert all(problem in err for problem in report["problems"])
    assert check("--model", folder)[:2] == (2, "")


def test_a_request_that_does_not_fit_gets_its_table_and_a_way_out(check, tiny, monkeypatch):
    words = ("--model", tiny, "--size", "2048x2048", "--device", "cpu")
    monkeypatch.setattr(memory, "available", lambda _: 0)
    least = check(*words, "--json")[1]["memory"]["total"]
    monkeypatch.setattr(memory, "available", lambda _: least - 1)
    code, out, err = check(*words)
    assert code == 2 and "It does not fit." in out
    remedy = check(*words, "--json")[1]["remedies"][0]["options"]
    assert remedy in err and check(*words, *remedy.split())[0] == 0


@needs_ranks
def test_one_rank_that_is_short_of_memory_fails_the_check(check, tiny, monkeypatch):
    def judge_ranks(*arguments):
        verdict = memory.judge(*arguments)
        found = {"first": verdict, "second": verdict._replace(available=5)}
        return [loading.RankVerdict(host, "a card", one) for host, one in found.items()]

    monkeypatch.setattr(loading, "judge_ranks", judge_ranks)
    code, out, err = check("--model", tiny, "--tensor-parallel", "2", "--device", "cpu")
    assert code == 2 and "of 5 bytes on second" in out and "It does not fit." in out
    assert "rank 1 on second" in err and "rank 0" not in err


def test_a_hub_model_is_checked_without_its_weights(check, hub, tiny):
    hub.publish("some/model", tiny, without=["vq/"])
    hub.publish(DEFAULT_VQ, tiny / "vq")
    code, out, _ = check("--model", "some/model")
    assert code == 0 and "MiB to download" in out
    assert max(hub.sent.values()) <= 2**16


def test_with_no_network_it_still_says_that_the_default_model_is_too_large(check, hub, monkeypatch):
    hub.stop()
    monkeypatch.setattr(memory, "available", lambda _: 2**33)
    unreachable, too_large = check("--json", "--device", "cpu")[1]["problems"]
    assert "cannot be reached" in unreachable and "for a 1024×1024 picture" in too_large


def test_the_self_test_passes_on_the_demo(check):
    code, report, _ = check("--model", "demo", "--self-test", "--json", "--dtype", "float32")
    assert (code, report["ok"], failures(report)) == (0, True, [])
    found = verdicts(report)
    for name in ("VQ round trip", "loss", "many tokens in a pass", "window against serial"):
        assert found[name] is True
    assert {"window 1", "window auto", "VQ decoder: low memory"} <= set(found)
    assert report["self_test"]["environment"]["torch"] == torch.__version__


@pytest.mark.slow
def test_the_self_test_fails_on_noise(check, tiny, no_vq_paths):
    code, out, _ = check("--model", tiny, "--self-test", "--size", "48x48", "--quantize", "int8")
    assert code == 1 and out.endswith("The self-test FAILED.\n")
    assert [line.split()[1] for line in out.splitlines() if "FAIL " in line] == ["VQ", "loss:"]
    assert "pass  int8 matrix" in out and str(tiny.parent) not in out


def test_the_self_test_blames_the_part_that_is_wrong(check, tmp_path, no_vq_paths):
    folder = shutil.copytree(DEMO_FOLDER, tmp_path / "shuffled")
    tensors = all_tensors(folder)
    store(folder, tensors | {"lm_head.weight": tensors["lm_head.weight"].flip(0)})
    assert failures(check("--model", folder, "--self-test", "--json", "--size", "48x48")[1]) == [
        "loss"
    ]


@pytest.mark.slow
def test_the_self_test_catches_broken_fast_paths(check, monkeypatch, no_vq_paths):
    words = ("--model", "demo", "--self-test", "--json", "--device", "cpu", "--window", "8")
    settle = window.Guesses.settle

    def settle_all(self, samples):
        self.codes[self.settled : self.settled + len(samples)] = samples
        return settle(self, samples)

    with monkeypatch.context() as patch:
        patch.setattr(window.Guesses, "settle", settle_all)
        assert failures(check(*words)[1]) == ["window against serial"]
    monkeypatch.setattr(attention, "_mask", lambda span, positions: None)
    assert "many tokens in a pass" in failures(check(*words, "--size", "32x32")[1])


def test_a_crash_becomes_a_line_of_the_report_without_its_paths(check, monkeypatch):
    def crash(*_):
        raise RuntimeError(f"no kernel image in {Path.home()}/secret project/lib.so")

    monkeypatch.setattr(pipeline, "load_model", crash)
    code, out, _ = check("--model", "demo", "--self-test")
    assert code == 1 and "FAIL  loading:" in out and "no kernel image" in out
    assert f"{Path.home()}/" not in out


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"in '{Path('/home/ann lee/models/emu/config.json')}'", "in '.../config.json'"),
        ("/scratch/ann/a.so: bad", ".../a.so: bad"),
        (r"C:\Users\ann\a.dll", ".../a.dll"),
        ("BAAI/Emu3.5/config.json at 3 tokens/s, https://a.org/b/c", None),
    ],
)
def test_paths_are_cut_to_their_last_name(monkeypatch, text, expected):
    set_home(monkeypatch, "/home/ann lee")
    assert without_paths(text) == (expected or text)
