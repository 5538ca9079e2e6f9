"""A message refers to options, and each front end spells them. Nothing rewrites its text."""

import ast
import pickle
import re
from pathlib import Path

import pytest

import emu_gen
from emu_gen import EmuError, InputError, ModelOptions, Pipeline, Request
from emu_gen.io.declarations import declared
from emu_gen.messages import Option, as_flag

# Only a command runs these, so they may name its flags.
COMMAND_ONLY = ("cli", "batch", "bench", "training", "demo", "diagnostics", "tables", "calibration")


@pytest.mark.parametrize(
    ("option", "in_python", "in_a_command"),
    [
        (Option("kv_cache", "int8"), 'kv_cache="int8"', "--kv-cache int8"),
        (Option("offload", True), "offload=True", "--offload"),
        (Option("compile", False), "compile=False", "--no-compile"),
        (Option("tensor_parallel", 2), "tensor_parallel=2", "--tensor-parallel 2"),
        (Option("size"), "size", "--size"),
        (Option("images"), "images", "--image"),
    ],
)
def test_a_message_names_options_as_its_reader_writes_them(option, in_python, in_a_command):
    error = pickle.loads(pickle.dumps(EmuError("Use ", option, ".")))
    assert str(error) == f"Use {in_python}."
    assert error.message.render(as_flag) == f"Use {in_a_command}."


def test_a_bad_option_is_named_without_dashes_in_python():
    with pytest.raises(InputError, match=r"^top_k: must be") as caught:
        Request("a", top_k=0)
    assert caught.value.message.render(as_flag).startswith("--top-k: must be")


def test_the_users_own_text_is_never_changed():
    with pytest.raises(InputError, match="my --top-k 5 run"):
        Pipeline.load("my --top-k 5 run")


def test_an_error_names_a_field_that_exists():
    with pytest.raises(InputError, match=r"Give the picture with images\."):
        Request("a", keep_size=True)


def plain_strings(source):
    """All but docstrings, and the help of options, which only `--help` shows."""
    tree = ast.parse(source)
    skipped = [node for node in ast.walk(tree) if isinstance(node, ast.Expr)]
    skipped = [node.value for node in skipped if isinstance(node.value, ast.Constant)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "option":
            skipped += ast.walk(node)
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in skipped:
            yield node.value


def test_the_library_names_no_flag_outside_a_whole_command():
    names = [*declared(Request), *declared(ModelOptions), "image", "mask"]
    flag = re.compile(rf"--(no-)?({'|'.join(names).replace('_', '-')})(?![\w-])")
    root = Path(emu_gen.__file__).parent
    found = [
        (str(path.relative_to(root)), text)
        for path in root.rglob("*.py")
        if path.relative_to(root).parts[0] not in COMMAND_ONLY
        for text in plain_strings(path.read_text(encoding="utf-8"))
        if flag.search(re.sub(r"`[^`]*`?", "", text))
    ]
    assert found == []
