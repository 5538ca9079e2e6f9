import json
import re
from pathlib import Path

import pytest
from PIL import Image

from tests.batch.folders import contents, manifest, seed_of, write, write_rows

GENEVAL = [
    '{"tag": "single_object", "include": [{"class": "cup", "count": 1}], "prompt": "a cup"}',
    '{"tag":"counting",  "exclude": [{"class": "café", "count": 3}], "prompt": "two"}',
]


def test_geneval_has_each_rows_own_line_and_four_samples(batch):
    run = batch(write("g.jsonl", "\r\n".join(GENEVAL)), "-o", "out", "--layout", "geneval")
    assert "no effect on the pictures: tag, include, exclude" in run.err
    for row, line in enumerate(GENEVAL):
        found = contents(f"out/0000{row}")
        assert list(found) == ["metadata.jsonl", *(f"samples/000{n}.png" for n in range(4))]
        assert found["metadata.jsonl"] == f"{line}\n".encode()
    assert seed_of("out/00001/samples/0002.png") == run.report["seed"] + 3


def test_the_geneval_scorer_finds_nothing_stale(batch, forbid_loading):
    batch(write("g.jsonl", "\n".join(GENEVAL)), "-o", "out", "--layout", "geneval", "-n", 2)
    forbid_loading()
    retagged = GENEVAL[0].replace("single_object", "colors")
    batch(write("g.jsonl", retagged), "-o", "out", "--layout", "geneval", "-n", 1)
    assert [path.name for path in Path("out").iterdir() if path.name.isdigit()] == ["00000"]
    assert list(contents("out/00000")) == ["metadata.jsonl", "samples/0000.png"]
    assert json.loads(contents("out/00000")["metadata.jsonl"])["tag"] == "colors"
    assert len(list(Path("out/replaced").rglob("*.png"))) == 3
    assert "has the geneval layout" in batch(write_rows("a"), "-o", "out", status=2).err


def test_geneval_from_a_table(batch):
    batch(write("g.csv", "Prompt,tag\na,colors\n"), "-o", "out", "--layout", "geneval", "-n", 1)
    line = contents("out")["00000/metadata.jsonl"]
    assert json.loads(line) == {"prompt": "a", "tag": "colors"}


def test_dpg_has_a_grid_for_each_file_and_nothing_else(batch):
    for name in ("partiprompts7", "12"):
        write(f"prompts/{name}.txt", f"about {name}\n")
    shared = ["prompts", "--seed", 3, "--area", 1024]
    batch(*shared, "-o", "out", "--layout", "dpg", "--batch-size", 3, size=None)
    assert sorted(path.name for path in Path("out").iterdir()) == ["12.png", "partiprompts7.png"]
    batch(*shared, "-o", "single", "-n", 4)
    grid = Image.open("out/partiprompts7.png")
    assert grid.size == (64, 64)
    for number, (x, y) in {"": (0, 0), "_1": (32, 0), "_2": (0, 32), "_3": (32, 32)}.items():
        single = Image.open(f"single/partiprompts7{number}.png")
        assert grid.crop((x, y, x + 32, y + 32)).tobytes() == single.tobytes()
    assert manifest("out.batch")["done"] == 2
    page = Path("out.batch/index.html").read_text(encoding="utf-8")
    assert re.findall('<img src="(.*?)"', page) == ["../out/12.png", "../out/partiprompts7.png"]
    assert batch(*shared, "-o", "out/", "--layout", "dpg", size=None).report["made"] == 0


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"size": "64x32"}, "square pictures"),
        ({"aspect": "auto"}, "square pictures"),
        ({"size": "64x64"}, "one resolution: this is 64, and others are 32"),
        ({"id": "v1.2"}, "first dot"),
        ({"n": 2}, "has 4 pictures"),
        ({"task": "story"}, "t2i and x2i only"),
    ],
)
def test_dpg_refuses_what_its_scorer_would_misread(batch, forbid_loading, row, words):
    forbid_loading()
    rows = write_rows("a", {"prompt": "b"} | row)
    error = batch(rows, "-o", "out", "--layout", "dpg", status=2).err
    assert "line 2" in error
    assert words in error
