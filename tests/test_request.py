import dataclasses
import json
import os
import pickle
from pathlib import Path

import pytest
import torch
from PIL import Image

from emu_gen.errors import InputError, OptionError
from emu_gen.families import FAMILIES
from emu_gen.options import ModelOptions
from emu_gen.request import Request


def test_the_task_follows_the_references():
    assert Request("fox").task == "t2i"
    assert Request("fox", images="a.png").task == "x2i"
    assert Request("fox", task=" Story", images=["a.png"]).task == "story"


def test_references_are_paths_bytes_or_pictures():
    picture = Image.new("RGB", (1, 1))
    request = Request("fox", images=["a.png", b"data", picture])
    assert request.images == (Path("a.png"), b"data", picture)


def test_text_values_give_the_same_request_as_typed_ones():
    typed = Request("fox", size=(640, 480), seed=7, guidance=2.5, window=8)
    assert Request("fox", size="640x480", seed="7", guidance="2,5", window="8") == typed


def test_the_prompt_is_kept_as_it_is():
    prompt = ' <|image end|> {x} ${x} [red] <b> "q"\n一只猫 '
    assert Request(prompt, negative_prompt=prompt).options() == {
        "prompt": prompt,
        "negative_prompt": prompt,
        "task": "t2i",
    }


def test_options_survive_json_and_name_no_file():
    request = Request("fox", images="/home/ann/a.png", size="64x32", seed=2**64 - 1, temperature=0)
    stored = json.dumps(request.options())
    assert "ann" not in stored
    assert Request.from_options(json.loads(stored) | {"image": request.images}) == request


@pytest.mark.parametrize(
    ("family", "task"), [(name, task) for name, one in FAMILIES.items() for task in one.tasks]
)
def test_every_tasks_defaults_are_valid(family, task):
    options = {k: v for k, v in FAMILIES[family].tasks[task].items() if k != "aspect"}
    request = Request("fox", task="story", **options)
    assert {name: getattr(request, name) for name in options} == options


def test_keys_are_read_as_files_spell_them():
    request = Request.from_options({"Prompt": "fox", "Top-K": "5", "image": "a.png"})
    assert request == Request("fox", top_k=5, images=("a.png",))
    with pytest.raises(InputError, match="Did you mean guidance"):
        Request.from_options({"prompt": "fox", "guidence": 3})


@pytest.mark.parametrize(
    ("prompt", "cause"), [("", "empty"), (" \n", "empty"), (7, "text"), ("\udce9", "UTF-8")]
)
def test_a_bad_prompt(prompt, cause):
    with pytest.raises(InputError, match=f"the prompt .*{cause}"):
        Request(prompt)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": ["a"] * 4}, "images: 4 references, and the limit is 3"),
        ({"images": [7]}, "images: must be a path"),
        ({"task": "x2i"}, "images: an edit needs a reference"),
        ({"task": "t2i", "images": "a"}, "images: t2i takes no reference"),
        ({"task": "poem"}, "task: must be one of t2i"),
        ({"size": "64x64", "aspect": "1:1"}, "aspect: the size already"),
        ({"max_images": 2}, "max_images: t2i gives one image"),
        ({"task": "ask", "guidance": 2}, "guidance: applies to pictures"),
        ({"seed": -1}, "seed: must be a whole number"),
        ({"seed": 2**64}, "seed: must be a whole number"),
        ({"top_k": 0}, "top_k: must be a whole number of 1 or more, not 0"),
        ({"text_top_p": 0}, "text_top_p: must be a number above 0"),
        ({"guidance": float("nan")}, "guidance: must be a number"),
        ({"window": 0}, "window: must be"),
    ],
)
def test_a_bad_option_is_named_as_in_python(options, message):
    with pytest.raises(OptionError) as caught:
        Request("fox", **options)
    assert str(caught.value).startswith(message)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_request_is_frozen_and_a_copy_is_checked():
    request = Request("fox", aspect="16:9")
    with pytest.raises(dataclasses.FrozenInstanceError):
        request.seed = 1
    with pytest.raises(OptionError):
        dataclasses.replace(request, seed=-1)
    assert dataclasses.replace(request) == request


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"dtype": "BF16"}, {"dtype": "bfloat16"}),
        (
            {"dtype": torch.float32, "device": torch.device("cpu")},
            {"dtype": "fp32", "device": "cpu"},
        ),
        ({"dtype": "auto", "device": "auto", "quantize": "none"}, {}),
        ({"model": Path("a/b"), "compile": "no"}, {"model": f"a{os.sep}b", "compile": False}),
    ],
)
def test_model_options_are_normalised(given, expected):
    assert ModelOptions(**given) == ModelOptions(**expected)


@pytest.mark.parametrize(
    "options",
    [{"dtype": "int8"}, {"quantize": "nf4"}, {"kv_cache": "fp8"}, {"model": ""}, {"batch_size": 0}],
)
def test_a_bad_model_option_is_named(options):
    with pytest.raises(OptionError) as caught:
        ModelOptions(**options)
    assert [caught.value.option] == list(options)
