from itertools import pairwise
from pathlib import Path

import pytest

from emu_gen import InputError, Request
from emu_gen.cli import arguments
from emu_gen.cli.main import _parse
from emu_gen.io import values

CLEAN = "prompt: café\naspect: 16:9\nseed: 010\ntop-k: 5\n"
NUMBERS = ("seed", "top_k", "top_p", "guidance", "area", "n", "window", "temperature")


def nested_aliases(depth):
    inner = nested_aliases(depth - 1) + f", *a{depth - 1}" * 8 if depth else "x"
    return f"&a{depth} [{inner}]"


@pytest.fixture
def gather(tmp_path):
    def read(text, *flags, encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return arguments.gather(_parse(["generate", "--config", str(tmp_path / "c.yaml"), *flags]))

    return read


def request(given):
    return Request.from_options(arguments.request_options(given))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN, "utf-8-sig"),
        (CLEAN, "cp1252"),
        (CLEAN.replace("\n", "\r\n"), "utf-16"),
        (f"---\n# mine\n\n{CLEAN}guidance:\n", "utf-8"),
        (CLEAN.replace("top-k", "Top_K").replace("seed", "--seed"), "utf-8"),
        ('{"prompt": "café", "aspect": "16:9", "seed": 10, "top_k": 5}', "utf-8"),
    ],
)
def test_files_as_people_save_them(gather, text, encoding):
    expected = Request("café", aspect=16 / 9, seed=10, top_k=5)
    assert request(gather(text, encoding=encoding)) == expected


@pytest.mark.parametrize(
    "prompt", ["no", "1984", "12:30", "2024-01-01", "???", "${x}", "null", "~"]
)
def test_a_bare_prompt_is_text(gather, prompt):
    assert gather(f"prompt: {prompt}")["prompt"] == prompt


def test_flags_win_and_one_shape_replaces_another(gather):
    made = request(gather(CLEAN, "other", "--seed", "0", "--size", "64x64"))
    assert made == Request("other", seed=0, size=(64, 64), top_k=5)
    assert gather("compile: true", "--no-compile")["compile"] is False
    assert arguments.model_options(gather("compile: off")).compile is False


def test_what_it_reads_is_relative_to_the_file(gather, tmp_path):
    (tmp_path / "models").mkdir()
    given = gather("image: [a.png, /b.png]\nmodel: models\nvq: BAAI/other")
    assert list(map(Path, given["image"])) == [tmp_path / "a.png", Path(tmp_path.anchor, "b.png")]
    assert (given["model"], given["vq"]) == (str(tmp_path / "models"), "BAAI/other")


def test_interpolation_works_outside_prompts(gather, monkeypatch):
    monkeypatch.setenv("PLACE", "here")
    given = gather("prompt: ${seed}\nseed: 4\noutput: ${oc.env:PLACE}/${seed}.png")
    assert (given["prompt"], given["output"]) == ("${seed}", "here/4.png")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("guidence: 3", "unknown option 'guidence'. Did you mean guidance"),
        ("seed: 1\nseed: 2", "line 2.*seed is given twice"),
        ("top_k: 1\ntop-k: 2", "top_k is given twice"),
        ("prompt: a: b", "line 1: not valid YAML.*quotes"),
        ("prompt: {x}", "Put it in quotes"),
        ("- a fox", "`option: value` lines"),
        ("output: ${nothing}", "nothing"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("seed: !!int many", "not valid YAML"),
        ("top_k: 1\nimage_top_k: 2", "top_k is given twice"),
        ("guidence: 3\nsead: 1", "guidance.*\n.*seed"),
        ("max_new_tokens: 5120", "from-baai.md"),
        ("width: 64", "width and height together"),
        ("width: wide\nheight: 64", " width: must be a whole number"),
        ('from pathlib import Path\nmodel_path = "x"\nvq_path = "y"', "BAAI's.*from-baai.md"),
        ("seed: &a [*a]", "line 1: aliases repeat more than the limit"),
        (f"seed: {nested_aliases(12)}", "line 1: aliases repeat more than the limit"),
        ("\n".join(f"{a}: {f'${{{b}}}' * 20}" for a, b in pairwise(NUMBERS)), "could repeat"),
    ],
)
def test_faults_name_the_file(gather, text, message):
    with pytest.raises(InputError, match=f"c.yaml.*{message}"):
        gather(text)


def test_baais_names_are_ours(gather, tmp_path):
    given = gather(
        "prompt: a\nmodel_path: BAAI/Emu3.5\nsave_path: out\ntask_type: x2i\nimage_area: 4096\n"
        "reference_image: a.png\nclassifier_free_guidance: 2\nimage_top_k: 5\n"
        "target_height: 55\ntarget_width: 73"
    )
    assert (given["model"], given["output"]) == ("BAAI/Emu3.5", "out")
    assert request(given) == Request(
        "a", images=[tmp_path / "a.png"], area=4096, guidance=2, top_k=5, size="1168x880"
    )
    assert request(gather("prompt: a\naspect_ratio: default")).aspect == 4 / 3


def test_a_picture_to_replay_is_relative_to_the_file(gather, tmp_path):
    assert arguments.read(gather("from: a.png"), "from", values.named_path) == tmp_path / "a.png"


@pytest.mark.parametrize(
    ("line", "is_noted"),
    [
        ("prompt: a sign that says #1 Dad", True),
        ("prompt: room # 12", True),
        ("negative_prompt: #ff0000", True),
        ("output: take #2.png", True),
        ("prompt: 'a #1 Dad' # a comment", False),
        ("prompt: C# code", False),
        ("seed: 7 # lucky", False),
        ("image: # none yet", False),
    ],
)
def test_a_comment_that_may_be_part_of_the_text_gets_a_note(gather, caplog, line, is_noted):
    gather(f"# mine\n{line}\n")
    assert ("c.yaml, line 2: YAML drops ` #`" in caplog.text) == is_noted
