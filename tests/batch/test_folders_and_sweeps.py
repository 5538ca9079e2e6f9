import os
import re
from pathlib import Path

import pytest
from PIL import Image

from emu_gen.media.metadata import read_settings
from tests.batch.folders import (
    contents,
    manifest,
    seed_of,
    stamps,
    write,
    write_picture,
    write_prompts,
    write_rows,
)

EDIT = ("photos", "--prompt", "make it green", "--area", 1024, "-o", "out")


def page():
    return Path("out/index.html").read_text(encoding="utf-8")


def test_each_picture_of_a_folder_is_edited_under_its_own_name(batch):
    for name in (
        "IMG 10.JPG",
        "IMG 2.webp",
        "a.png",
        "a.jpg",
        "what\x7f\u202e.png",
        "._a.jpg",
        "x/b.png",
    ):
        write_picture(f"photos/{name}")
    write("photos/notes.txt", "no prompt")
    assert "5 of 7 entries" in batch(*EDIT).err
    items = manifest("out")["items"]
    names = ["IMG 2.png", "IMG 10.png", "a-jpg.png", "a-png.png", "what__.png"]
    assert [item["path"] for item in items] == names
    assert (items[1]["source"], items[1]["references"]) == ("IMG 10.JPG", ["IMG 10.JPG"])
    request = read_settings("out/IMG 2.png").request
    assert (request["prompt"], request["task"]) == ("make it green", "x2i")


def test_a_new_or_changed_photograph_is_the_only_one_made(batch):
    for name in "bcd":
        write_picture(f"photos/{name}.png")
    batch(*EDIT)
    before = stamps("out")
    write_picture("photos/a.png")
    write_picture("photos/c.png", "blue")
    assert batch(*EDIT).report["made"] == 2
    assert {name for name, _ in before.items() & stamps("out").items()} == {"b.png", "d.png"}


def test_the_sheet_shows_a_small_copy_of_each_source_before_its_result(batch):
    Path("photos").mkdir()
    Image.new("RGB", (1200, 600), "blue").save("photos/wide.tif")
    batch(*EDIT, "--image", write_picture("style.png", "red"))
    source, style, result = re.findall('<img src="(.*?)"', page())
    assert (result, Image.open(f"out/{source}").size) == ("wide.png", (512, 256))
    assert Image.open(f"out/{source}").getpixel((9, 9))[2] > 240
    assert Image.open(f"out/{style}").getpixel((9, 9))[0] > 240
    assert not any(os.fsencode(Path.cwd()) in data for data in contents("out").values())


def test_a_table_of_pictures_can_take_its_prompt_from_the_flag(batch):
    write_picture("a.png")
    batch(write("rows.csv", "image,seed\na.png,3\n"), *EDIT[1:])
    assert read_settings("out/00000.png").request["prompt"] == "make it green"
    assert "--prompt has no effect" in batch(write_prompts(1), *EDIT[1:], "--dry-run").err


def test_a_sweep_needs_no_file_and_is_laid_out_with_labelled_axes(batch):
    sweep = ("--prompt", "a <b>", "-o", "out", "--vary", "guidance=1,2.5")
    assert batch(*sweep, "--vary", "seed=1..3").report["made"] == 6
    request = read_settings("out/00000_guidance-2.5_seed-3.png").request
    assert (request["guidance"], request["seed"]) == (2.5, 3)
    assert manifest("out")["items"][1]["varied"] == {"guidance": "1", "seed": "2"}
    table = [
        re.findall(r'(?:<p dir="auto">|<img src=")([^<"]*)', line)
        for line in re.findall("<tr>(.*?)</tr>", page())
    ]
    assert table == [
        ["seed = 1", "seed = 2", "seed = 3"],
        *(
            [f"guidance = {g}", *(f"00000_guidance-{g}_seed-{s}.png" for s in "123")]
            for g in ("1", "2.5")
        ),
    ]
    assert "a &lt;b&gt;" in page()
    assert batch(*sweep, "--vary", "seed=0..3").report["made"] == 2


def test_a_rows_combinations_share_its_seed_and_win_over_its_own_values(batch):
    rows = write_rows({"prompt": "a", "size": "16x16"}, {"prompt": "b", "id": "b"})
    batch(rows, "-o", "out", "--seed", 5, "--area", 512, "--vary", "aspect=2:1,1:2", size=None)
    assert {
        path.stem: (seed_of(path), Image.open(path).size) for path in Path("out").glob("*.png")
    } == {
        "00000_aspect-2x1": (5, (32, 16)),
        "00000_aspect-1x2": (5, (16, 32)),
        "b_aspect-2x1": (6, (32, 16)),
        "b_aspect-1x2": (6, (16, 32)),
    }


def test_texts_can_vary_and_a_config_can_hold_the_sweep(batch):
    write(
        "c.yaml", "vary:\n  prompt: ['a, ../b', 'a ../b', '${x}']\n  negative_prompt: ',\"c, d\"'\n"
    )
    batch("--config", "c.yaml", "-o", "out")
    made = [(one["prompt"], one["options"]["negative_prompt"]) for one in manifest("out")["items"]]
    assert made == [(a, b) for a in ("a, ../b", "a ../b", "${x}") for b in ("", "c, d")]
    assert len(stamps("out")) == 6


def test_shards_split_a_sweep_of_one_row(batch):
    sweep = ("--prompt", "a", "-o", "out", "--vary", "seed=1..4")
    assert [batch(*sweep, "--shard", f"{n}/2").report["made"] for n in (0, 1)] == [2, 2]


def test_a_limit_makes_the_first_rows_and_disturbs_no_others(batch):
    rows = (write_prompts(3), "-o", "out", "--layout", "geneval", "-n", 1)
    run = batch(*rows, "--limit", 2)
    assert (run.report["made"], run.report["missing"]) == (2, 1)
    assert "1 is beyond --limit" in run.err
    assert batch(*rows).report["made"] == 1
    before = contents("out")
    assert batch(*rows, "--limit", 1).report["done"] == 3
    assert contents("out") == before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "no prompts"),
        ("photos", "add --prompt"),
        (". --prompt a", "has no pictures"),
        ("photos --prompt a -o photos/", "edit the results too"),
        ("--prompt a --vary guidance", "OPTION=VALUES"),
        ("--prompt a --vary guidance=1,high", "--vary: guidance must be a number"),
        ("--prompt a --vary guidance=1,1.0", "each given once"),
        ("--prompt a --vary seed=1 --vary Seed=2", "twice"),
        ("--prompt a --vary quantize=int8,int4", "cannot vary quantize"),
        ("--prompt a --vary seed=0..9999999999999", "limit of 10,000 combinations"),
        ("--prompt a --vary seed=1..200 --vary top_k=1..200", "limit of 10,000 combinations"),
        ("--prompt a --vary seed=1..200 -n 10000", "limit of 1,000,000 outputs"),
        ("--prompt a --vary size=16x16,9000x16", "256 tokens"),
        ("--prompt a --vary seed=1,2 --layout dpg", "one setting"),
        ("--prompt a --limit 0", "--limit: must be"),
        ("--prompt a --column prompt", "prompt=prompt_en"),
    ],
)
def test_refusals(batch, forbid_loading, arguments, words):
    forbid_loading()
    write_picture("photos/a.png")
    assert words in batch("-o", "out", *arguments.split(), status=2).err
    assert not Path("out").exists()


def test_pictures_in_a_config_are_relative_to_it(batch):
    write_picture("set/a.png")
    write("set/rows.txt", "edit")
    write("set/c.yaml", "file: rows.txt\nimage: a.png\narea: 1024\n")
    batch("--config", "set/c.yaml", "-o", "out")
    assert manifest("out")["items"][0]["references"] == ["a.png"]


@pytest.mark.parametrize(
    ("sweep", "seeds"), [("guidance=0,3", [7, 7, 8, 8]), ("seed=20,30", [20, 30, 21, 31])]
)
def test_the_sheet_gives_each_picture_its_own_seed_and_shows_no_other(batch, sweep, seeds):
    batch("--prompt", "a", "-o", "out", "--seed", 7, "--vary", sweep, "-n", 2)
    cells = re.findall(r'<img src="(.*?)".*?<small>seed (\d+)</small>', page())
    assert [seed_of(f"out/{name}") for name, _ in cells] == [int(one) for _, one in cells] == seeds
    assert len(re.findall(r"seed \d", page())) == 4
