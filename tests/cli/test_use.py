"""`emu-gen use`: what it chooses, and what the other commands take from it."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from emu_gen.checkpoint import memory
from emu_gen.checkpoint.hub_cache import RepositoryCache
from emu_gen.checkpoint.locate import DEMO_FOLDER
from emu_gen.cli import arguments, saved
from emu_gen.cli.main import _parse, main
from emu_gen.families.catalog import known_model
from emu_gen.io import torchrun
from emu_gen.media.metadata import read_settings
from emu_gen.options import ModelOptions
from emu_gen.parallel import projection
from emu_gen.pipeline.sizing import find_model
from tests.cli.commands import refuses, reports, succeeds
from tests.machines import GIB, pretend_card, pretend_host

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "data" / "choice-v1.json"
QUICK = ("--size", "32x32", "--max-text-tokens", "0", "--seed", "1")
FLASH_ON_24_GB = "u0-flash --quantize int4 --kv-cache int8"


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv(saved.FOLDER_VARIABLE, str(tmp_path / "config"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def cpu(monkeypatch):
    def set_free(gib):
        pretend_host(monkeypatch)
        monkeypatch.setattr(memory, "available", lambda _: int(gib * GIB))

    return set_free


def use(capsys, *words):
    report = reports(capsys, "use", *words)
    return saved.as_arguments(report["options"]), report


def save(**options):
    saved.write(ModelOptions(**options))


def fails(capsys, *words):
    assert main([str(word) for word in words]) == 2
    return capsys.readouterr().err


def agreed_choice(capsys, *flags):
    """After checking that a refusal and `models` recommend what `use` does."""
    refusals = [
        fails(capsys, "generate", "a fox", *flags),
        fails(capsys, "batch", "--prompt", "a fox", "-o", "out", *flags),
    ]
    listed = reports(capsys, "models", *flags)["recommended"]
    chosen, report = use(capsys, *flags)
    assert listed == chosen
    assert all(f"It fits with --model {chosen} (" in one for one in refusals), refusals
    return chosen, report


def readme_row(label):
    lines = (ROOT / "README.md").read_text(encoding="utf-8").splitlines()
    [row] = [line for line in lines if line.startswith(f"| {label} |")]
    return [cell.strip() for cell in row.split("|")[2:]]


@pytest.mark.parametrize(
    "card",
    [one for one in projection.ALL_CARDS if one is not projection.T4],
    ids=lambda card: card.name,
)
def test_the_readme_and_every_command_recommend_the_same(capsys, monkeypatch, card):
    pretend_card(monkeypatch, card.memory / GIB, card.memory / GIB - 1)
    is_refused = card is not projection.H100
    chosen, report = agreed_choice(capsys) if is_refused else use(capsys)
    time = report["projected"].removeprefix("1024×1024 in ").removesuffix(", projected")
    download = f"{report['download_bytes'] / 1e9:.0f} GB"
    assert readme_row(card.name.partition(", ")[2])[:3] == [f"`{chosen}`", download, time]
    pretend_card(monkeypatch, card.memory / GIB, card.memory / GIB)
    assert use(capsys)[0] == chosen  # A desktop may come later.


@pytest.mark.parametrize(("gib", "cache"), [(12, " --kv-cache int8"), (100, "")])
def test_a_cpu_gets_the_small_model_in_integers_however_large_its_memory(capsys, cpu, gib, cache):
    cpu(gib)
    chosen, report = agreed_choice(capsys)
    assert chosen == f"u0-4b --quantize int8{cache}" and " minutes " in report["projected"]
    assert "--model u0-4b --quantize int8" in fails(capsys, "generate", "x", "--model", "u0-flash")
    if gib == 12:
        assert readme_row("None, and 12 GiB of free memory")[:2] == [f"`{chosen}`", "12 GB"]


def test_a_mac_is_told_of_its_gpu_and_may_choose_it(capsys, cpu, monkeypatch):
    cpu(20)
    assert "mps" not in succeeds(capsys, "models").out
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: "Apple M4")
    assert all("--device mps" in succeeds(capsys, name).out for name in ("models", "use"))
    assert "device" not in saved.read()
    chosen, report = use(capsys, "--device", "mps")
    assert (chosen, report["notes"]) == ("u0-4b --device mps", [])
    cpu(100)
    assert use(capsys, "--device", "mps")[0] == chosen


@pytest.mark.parametrize(
    ("host", "cause"), [({"disk": 40}, "more of disk"), ({"free": 5}, "more of free host memory")]
)
def test_a_small_disk_or_host_gets_the_small_model_and_the_reason(capsys, monkeypatch, host, cause):
    pretend_card(monkeypatch, 23.5, 23.3)
    pretend_host(monkeypatch, **host)
    chosen, report = agreed_choice(capsys)
    assert chosen == "u0-4b"
    assert report["notes"][0].startswith("u0-flash needs") and cause in report["notes"][0]


def test_what_is_downloaded_needs_no_disk(capsys, monkeypatch, tmp_path):
    cache = RepositoryCache("some/model", None, str(tmp_path))
    cache.snapshot("abc").mkdir(parents=True)
    for name in ("model.safetensors", "config.json"):
        (cache.snapshot("abc") / name).write_bytes(b"12345")
    assert cache.weight_bytes() == 5
    pretend_card(monkeypatch, 23.5, 23.3)
    pretend_host(monkeypatch, disk=10, cached={known_model("u0-flash").hub_id: 80 * GIB})
    chosen, report = use(capsys)
    assert chosen == FLASH_ON_24_GB and 0 < report["download_bytes"] < 2 * GIB


@pytest.mark.parametrize(
    ("words", "chosen"),
    [
        ("BAAI/Emu3.5-Image", "BAAI/Emu3.5-Image --quantize int4 --kv-cache int8"),
        ("--model u0-flash --quantize int4", "u0-flash --quantize int4 --tensor-parallel 2"),
        ("--quantize int4", FLASH_ON_24_GB),
        ("--quantize none", "u0-4b"),
        ("--quantize int8 --no-compile", "u0-4b --quantize int8 --no-compile"),
    ],
)
def test_what_the_user_gives_is_kept_and_the_rest_is_added(capsys, monkeypatch, words, chosen):
    pretend_card(monkeypatch, 23.5, 23.3, count=2)
    assert use(capsys, *words.split())[0] == chosen


def test_a_small_card_is_told_what_is_left_to_it(capsys, monkeypatch):
    pretend_card(monkeypatch, 5.8, 5.6)
    chosen, report = agreed_choice(capsys)
    assert chosen.startswith("u0-4b --quantize int4") and "no room" in report["notes"][0]
    pretend_card(monkeypatch, 3.9, 3.7)
    assert "No option makes it fit" in refuses(capsys, "use")
    assert "use --device cpu" in succeeds(capsys, "models").out
    assert saved.as_arguments(saved.read()) == chosen


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("u0-4", "Did you mean u0-4b?"),
        ("demo --quantize int5", "--quantize: must be"),
        ("demo --lora nowhere", "nowhere does not exist"),
        ("--lora style", "Name it"),
        ("--show --reset", "stands alone"),
        ("demo --reset", "stands alone"),
        ("--lag 8", "unexpected argument"),
    ],
)
def test_bad_input_leaves_the_choice_as_it_was(capsys, words, cause):
    save(model="demo-flash")
    assert cause in refuses(capsys, "use", *words.split())
    assert saved.read() == {"model": "demo-flash"}


def test_the_first_format_opens_and_is_what_is_written(capsys):
    saved.path().parent.mkdir()
    shutil.copyfile(STORED, saved.path())
    flags = "--lora someone/style:0.5 --device cpu --quantize int4 --no-offload --batch-size 2"
    assert f"Model     u0-4b {flags}\n" in succeeds(capsys, "use", "--show").out
    save(**saved.read() | {"model": "u0-4b"})
    assert json.loads(saved.path().read_bytes()) == json.loads(STORED.read_bytes())
    for _ in range(2):
        assert succeeds(capsys, "use", "--reset").out.startswith("Nothing is saved")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "damaged"),
        ("[]", "damaged"),
        ('{"format_version": 1, "options": []}', "damaged"),
        ('{"format_version": 2}', "newer format version 2"),
        ('{"format_version": 1, "options": {}}', "names no model"),
        ('{"format_version": 1, "options": {"model": "demo", "token": "x"}}', "no option 'token'"),
        ('{"format_version": 1, "options": {"model": "demo", "dtype": 7}}', "dtype: must be"),
    ],
)
def test_a_bad_file_stops_only_the_commands_that_would_take_it(capsys, content, cause):
    saved.path().parent.mkdir()
    saved.path().write_text(content, encoding="utf-8")
    message = refuses(capsys, "generate", "a fox")
    assert cause in message and str(saved.path()) in message and "--reset" in message
    assert arguments.gather(_parse(["check", "--model", "demo"])) == {"model": "demo"}
    succeeds(capsys, "use", "--reset")


@pytest.mark.parametrize(
    ("words", "taken"),
    [
        ("serve", "model lora device quantize batch_size"),
        ("check", "model lora device quantize batch_size"),
        ("score x.png", "model lora device quantize"),
        ("convert", "model lora device quantize"),
        ("train", "model device"),
        ("distill", "model device"),
        ("encode x.png", "model device"),
        ("decode x.json", "model device"),
        ("parse x.json", "model"),
        ("bench", ""),
        ("models", ""),
    ],
)
def test_each_command_takes_the_options_that_mean_the_same_to_it(words, taken):
    save(model="demo", lora="a/b", device="cpu", quantize="int4", batch_size=2)
    assert arguments.gather(_parse(words.split())).keys() & saved.read() == set(taken.split())


def test_flags_and_a_config_file_win(capsys, monkeypatch):
    save(model="demo", quantize="int8", kv_cache="int8")
    printed = succeeds(capsys, "check", "--quantize", "none", "--json")
    placement = json.loads(printed.out)["placement"]
    assert (placement["quantize"], placement["kv_cache"]) == (None, "int8")
    line = "Using demo --kv-cache int8, as `emu-gen use` saved it, without its --quantize.\n"
    assert printed.err == line
    Path("c.yaml").write_text("model: demo-flash", encoding="utf-8")
    assert arguments.gather(_parse(["check", "--config", "c.yaml"])) == {"model": "demo-flash"}
    monkeypatch.setattr(torchrun, "launch", lambda: "launched")
    assert "--model: is needed under torchrun" in refuses(capsys, "train")


def test_python_and_a_servers_client_never_read_it(capsys, monkeypatch):
    def stop(*reached):
        raise KeyboardInterrupt(reached)

    save(model="demo")
    monkeypatch.setattr(saved, "read", lambda: pytest.fail("it was read"))
    monkeypatch.setattr(memory, "refuse_early", stop)
    with pytest.raises(KeyboardInterrupt, match="model=None"):
        find_model(ModelOptions())
    monkeypatch.setattr("emu_gen.client.RemotePipeline", stop)
    assert main(["generate", "a fox", "--server", "http://127.0.0.1:8000"]) == 130


def test_a_saved_model_is_never_swapped(capsys, cpu):
    save(model="emu3.5-flash")
    for words in (["ask", "why"], ["edit", "x", "--image", ROOT / "prompts" / "shapes.png"]):
        assert "emu3.5-flash cannot do" in refuses(capsys, *words)
    cpu(20)
    save(model="u0-flash", quantize="int4", device="cpu")
    offered = "This fits: emu-gen generate x --model u0-4b --device cpu --quantize int8\n"
    assert fails(capsys, "generate", "x").endswith(offered)


def test_a_folder_is_found_from_anywhere_and_replays_its_own_pictures(capsys, monkeypatch):
    folder = Path(shutil.copytree(DEMO_FOLDER, "my model")).absolute()
    succeeds(capsys, "use", "my model", "--kv-cache", "int8")
    monkeypatch.chdir(saved.path().parent)
    assert "Using " in succeeds(capsys, "generate", "a red circle", *QUICK, "-o", "1.png").err
    save(model=folder, dtype="bfloat16")
    succeeds(capsys, "generate", "--from", "1.png", "-o", "2.png")
    first, second = (read_settings(name).model for name in ("1.png", "2.png"))
    assert first == second and (first["name"], first["kv_cache"]) == ("my model", "int8")
    shutil.rmtree(folder)
    assert f"{folder} does not exist" in refuses(capsys, "generate", "a red circle")


def test_a_picture_and_a_batch_folder_keep_their_own_model(capsys):
    batch = "batch", "--prompt", "a red circle", *QUICK, "-o", "out"
    save(model="demo", kv_cache="int8")
    succeeds(capsys, *batch)
    save(model="u0-4b", quantize="int4")
    assert (
        "Using demo --kv-cache int8, with which out began" in succeeds(capsys, *batch, "-n", 2).err
    )
    pictures = sorted(Path("out").glob("*.png"))
    succeeds(capsys, "generate", "--from", pictures[0], "-o", "again.png")
    made = [read_settings(path).model for path in (*pictures, "again.png")]
    assert len(made) >= 3 and all(one == made[0] for one in made) and made[0]["name"] == "demo"


def test_saved_adapters_come_only_where_the_record_has_them():
    save(model="demo", lora="a/b:0.5", device="cpu", quantize="int8")
    own = {"name": "a/b", "scale": 0.5, "digest": "1f"}
    assert list(saved.for_record({"name": "demo", "lora": [own]})) == ["model", "lora", "device"]
    for other in ([], [own | {"scale": 1.0}], [own | {"name": "a/c"}], [own, own], "text"):
        assert list(saved.for_record({"name": "demo", "lora": other})) == ["model", "device"]
    assert saved.for_record({"name": "demo-flash", "lora": [own]}) == {}
