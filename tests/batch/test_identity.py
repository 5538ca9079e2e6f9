import shutil
from pathlib import Path

import pytest

from emu_gen.batch.identity import describe, difference
from emu_gen.families.catalog import known_model
from emu_gen.media.metadata import read_settings
from emu_gen.options import ModelOptions
from tests.adapters import save_adapter
from tests.batch.folders import manifest, write_prompts


def test_a_folder_records_its_adapters_and_takes_no_others(batch, tiny):
    save_adapter(tiny, "style")
    save_adapter(tiny, "retrained/style", seed=1)
    batch(write_prompts(1), "-o", "out", "--lora", "style:0.5")
    [record] = read_settings("out/00000.png").model["lora"]
    assert (record["name"], record["scale"]) == ("style", 0.5)
    assert manifest("out")["lora"] == manifest("out")["items"][0]["lora"] == [record]
    assert f"style:0.5 ({record['digest']})" in Path("out/index.html").read_text()
    for others in ([], ["--lora", "style"], ["--lora", "retrained/style:0.5"]):
        assert "the same --lora" in batch(write_prompts(2), "-o", "out", *others, status=2).err
    shutil.move("style", "moved")
    assert batch(write_prompts(2), "-o", "out", "--lora", "moved:0.5").report["made"] == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "u0-4b"}, None),
        ({"revision": "main"}, None),
        ({"revision": "v2"}, "U0-4B at v2"),
        ({"model": "BAAI/Emu3.5"}, "would use BAAI/Emu3.5."),
        ({"lora": "owner/style"}, "would use owner/style:1.0."),
    ],
)
def test_models_of_the_hub_are_known_by_name_and_revision(options, words):
    stored = {"name": known_model("u0-4b").hub_id, "weights": None}
    found = difference(stored, describe(ModelOptions(**{"model": stored["name"]} | options)))
    assert words in found if words else found is None
