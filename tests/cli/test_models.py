"""`emu-gen models`, and the command that a refusal offers instead."""

import shlex

import pytest

from emu_gen.checkpoint import memory
from emu_gen.cli.main import main
from emu_gen.errors import EmuError
from tests.cli.commands import reports, succeeds

GIB = 2**30


@pytest.fixture
def free(monkeypatch):
    def set_free(gib):
        monkeypatch.setattr(memory, "available", lambda _: int(gib * GIB))

    return set_free


def refusal(capsys, *arguments):
    assert main([*arguments, "--device", "cpu"]) == 2
    return capsys.readouterr().err


def offered(capsys, *arguments):
    last = refusal(capsys, *arguments).splitlines()[-1]
    return shlex.split(last.removeprefix("This fits: ")) if last.startswith("This fits") else None


def test_the_list_has_each_models_size_tasks_and_options(capsys, free):
    free(24)
    models = {one["name"]: one for one in reports(capsys, "models", "--device", "cpu")["models"]}
    small, flash = models["u0-4b"], models["emu3.5-flash"]
    assert round(models["BAAI/Emu3.5-Image"]["parameters"] / 1e9, 1) == 34.1
    assert (flash["decoding"], flash["tasks"], list(flash["fits"])) == (
        "diagonal",
        ["t2i"],
        ["t2i"],
    )
    assert small["fits"]["x2i"][0]["options"] == "--quantize int8"
    assert all(0 < way["total"] <= 24 * GIB for way in small["fits"]["x2i"])


@pytest.mark.parametrize(
    ("gib", "verdict"), [(2, "does not fit"), (500, "fits with --quantize int8")]
)
def test_the_list_is_judged_for_this_machine(capsys, free, gib, verdict):
    free(gib)
    lines = succeeds(capsys, "models", "--device", "cpu").out.splitlines()
    judged = [line for line in lines if line.startswith(("  generate", "  edit"))]
    assert len(judged) == 11
    assert all(verdict in line for line in judged)


def test_a_refusal_offers_a_command_that_passes_the_same_check(capsys, free, monkeypatch):
    free(20)
    prompt = "the cat's --model $HOME"
    command = offered(capsys, "generate", prompt, "--dtype=float32", "--seed", "3")
    assert command[:5] == ["emu-gen", "generate", prompt, "--seed", "3"]
    assert " ".join(command[5:]) == "--model u0-4b --device cpu --dtype none --quantize int8"
    assert "--dtype=float32" not in command

    def inspect(*_, **__):
        raise EmuError("it got as far as the files")

    monkeypatch.setattr("emu_gen.pipeline.sizing.inspect", inspect)
    main(command[1:])
    assert "as far as the files" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        ["generate", "a boat", "--task", "howto"],  # no small model can
        ["generate", "a boat", "--size", "2048x2048"],
        ["generate", "a boat", "--revision", "old"],
        ["generate", "a boat", "--lag", "8"],
        ["serve", "--api-key", "secret"],
    ],
)
def test_no_command_is_offered_that_might_not_do(capsys, free, arguments):
    free(20)
    assert offered(capsys, *arguments) is None
