import errno
import io
import json
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from PIL import Image

from emu_gen import Request
from emu_gen.cli.main import _EXAMPLES, COMMANDS, main
from emu_gen.families import emu35
from emu_gen.io import files
from emu_gen.io.declarations import declared
from emu_gen.media.metadata import read_settings
from emu_gen.media.story_file import read_story
from emu_gen.pipeline import Pipeline
from tests.cli.commands import refuses, reports, succeeds
from tests.systems import set_home
from vq_decoder import Codec

ODD = '<|image end|> {x} ${x} [red] <b> "quoted" it\'s\n第二行 %s'


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def quick(tiny):
    return "--model", tiny, "--device", "cpu", "--size", "48x32", "--max-text-tokens", 0


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(Pipeline, "__init__", lambda *_: pytest.fail("the model was loaded"))


def pixels(path):
    return Image.open(path).tobytes()


def test_the_json_report(capsys, quick, tmp_path):
    options = "--seed", 7, "-o", "fox.png", "--window", 1, "--save-tokens", "ids.json"
    report = reports(capsys, "generate", "a fox", *quick, *options)
    assert report["images"] == [{"path": "fox.png", "grid": [2, 3], "seed": 7}]
    assert (report["text"], report["tokens"], report["passes"]) == ([], 13, 6)
    assert list(report["seconds"]) == ["load", "prefill", "sample", "decode"]
    assert len(json.loads((tmp_path / "ids.json").read_text("utf-8"))) == 13
    succeeds(capsys, "decode", "ids.json", "-o", "again.png", *quick[:4])
    assert pixels("again.png") == pixels("fox.png")


@pytest.mark.parametrize("in_terminal", [True, False])
def test_progress_is_a_bar_in_a_terminal_and_plain_lines_in_a_log(
    capsys, quick, monkeypatch, in_terminal
):
    monkeypatch.setattr("emu_gen.io.progress.LOG_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: in_terminal)
    printed = succeeds(capsys, "generate", "a", *quick)
    assert "rows/s" in printed.err and ("\r" in printed.err) == in_terminal


def test_a_seed_is_drawn_and_shown_and_a_default_name_never_overwrites(capsys, quick, tmp_path):
    printed = succeeds(capsys, "generate", "a/fox", *quick)
    seed = read_settings(tmp_path / printed.out.strip()).request["seed"]
    assert f"Seed {seed}." in printed.err
    succeeds(capsys, "generate", "a/fox", *quick, "--seed", seed)
    first, second = (tmp_path / "outputs").iterdir()
    assert pixels(first) == pixels(second)


@pytest.mark.parametrize("output", ["many", "many/", "many/fox.png"])
def test_image_i_of_n_uses_seed_plus_i(capsys, quick, tmp_path, output):
    options = "-n", 3, "--seed", 5, "-o", output, "--batch-size", 2, "--save-tokens", "t.json"
    images = reports(capsys, "generate", "a fox", *quick, *options)["images"]
    assert [image["seed"] for image in images] == [5, 6, 7]
    assert len(list((tmp_path / "many").iterdir())) == len(list(tmp_path.glob("t-?.json"))) == 3
    succeeds(capsys, "generate", "a fox", *quick, "--seed", 7, "-o", "alone.png")
    assert pixels(images[2]["path"]) == pixels("alone.png")


@pytest.mark.parametrize(("name", "kind"), [("a.JPG", "JPEG"), ("a b 狐.webp", "WEBP")])
def test_the_extension_chooses_the_format(capsys, quick, name, kind):
    succeeds(capsys, "generate", "a fox", *quick, "-o", name)
    assert Image.open(name).format == kind


def test_a_tilde_is_home(capsys, quick, tmp_path, monkeypatch):
    set_home(monkeypatch, tmp_path / "home")
    succeeds(capsys, "generate", "a fox", *quick, "-o", "~/a.png")
    succeeds(capsys, "edit", "redder", "--image", "~/a.png", *quick, "-o", "~/b.png")
    assert (tmp_path / "home" / "b.png").exists()


def test_a_phone_photo_is_edited_upright(capsys, tiny):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (400, 300)).save("phone.jpg", exif=exif)
    options = "--model", tiny, "--area", 48 * 64, "--max-text-tokens", 0
    report = reports(capsys, "edit", "redder", "--image", "phone.jpg", *options)
    assert report["images"][0]["grid"] == [4, 3]
    assert "first reference" in report["notes"][0]


def test_a_prompt_stays_text_in_flags_configs_and_metadata(capsys, quick, tmp_path):
    (tmp_path / "c.yaml").write_text(f"prompt: {json.dumps(ODD)}\nnegative_prompt: ${{ open\n")
    succeeds(
        capsys, "generate", ODD, "--negative-prompt", "${ open", *quick, "--seed", 1, "-o", "a.png"
    )
    succeeds(capsys, "generate", "--config", "c.yaml", *quick, "--seed", 1, "-o", "b.png")
    assert read_settings(tmp_path / "b.png").request["prompt"] == ODD
    assert pixels("a.png") == pixels("b.png")


def test_embedded_references_replay_without_files_and_flags_win(capsys, quick, tmp_path):
    Image.effect_noise((64, 64), 50).save("ref.png")
    succeeds(
        capsys,
        "edit",
        "redder",
        "--image",
        "ref.png",
        "--area",
        1024,
        *quick,
        "-o",
        "a.png",
        "--embed-references",
    )
    (tmp_path / "ref.png").unlink()
    replay = "generate", "--from", "a.png", *quick[:2]
    succeeds(capsys, *replay, "-o", "same.png")
    assert pixels("same.png") == pixels("a.png")
    succeeds(capsys, *replay, "--aspect", "1:4", "--guidance", 2, "-o", "tall.png")
    tall = read_settings(tmp_path / "tall.png")
    assert (tall.grid, tall.request["guidance"], tall.request["prompt"]) == ((4, 1), 2, "redder")
    assert "Give --model" in refuses(capsys, "generate", "--from", "a.png")


def test_metadata_can_be_left_out(capsys, quick):
    succeeds(capsys, "generate", "secret", *quick, "--no-metadata", "-o", "a.png")
    assert Image.open("a.png").text == {}
    assert "nothing to replay" in refuses(capsys, "generate", "--from", "a.png")


def story(quick):
    return "generate", "tell", "--task", "story", *quick[:-1], 2, "--max-images", 2, "--seed", 3


def test_a_story_is_a_folder_or_a_story_file(capsys, quick, tmp_path):
    report = reports(capsys, *story(quick), "-o", "tale")
    record = json.loads((tmp_path / "tale" / "segments.json").read_text("utf-8"))
    assert [one["type"] for one in record["segments"]] == ["text", "image", "text", "image"]
    assert [one["text"] for one in record["segments"][::2]] == report["text"]
    assert record["ended"] == report["ended"] == "max_images"
    assert record["seed"] == 3 and "Seed: 3" in (tmp_path / "tale" / "index.html").read_text(
        "utf-8"
    )
    assert [Path(image["path"]) for image in report["images"]] == [
        Path(f"tale/image-00{n}.png") for n in (1, 2)
    ]
    succeeds(capsys, *story(quick), "-o", "tale.pb")
    assert read_story((tmp_path / "tale.pb").read_bytes(), "tale.pb").prompt == "tell"


def test_an_interrupted_story_keeps_what_it_made(capsys, quick, tmp_path, monkeypatch):
    step = Pipeline.step

    def until_a_picture(pipeline):
        if (tmp_path / "tale" / "image-001.png").exists():
            raise KeyboardInterrupt
        return step(pipeline)

    monkeypatch.setattr(Pipeline, "step", until_a_picture)
    assert main([*map(str, story(quick)), "-o", "tale", "--save-tokens", "t.json"]) == 130
    record = json.loads((tmp_path / "tale" / "segments.json").read_text("utf-8"))
    assert (record["ended"], len(record["segments"])) == ("interrupted", 2)
    assert len(json.loads((tmp_path / "t.json").read_text("utf-8"))) >= 15


def test_ask_prints_text_and_writes_no_picture(capsys, tiny, tmp_path):
    question = "ask", "why?", "--model", tiny, "--max-text-tokens", 12, "--seed", 1
    report = reports(capsys, *question)
    assert report["images"] == [] and report["text"] and list(tmp_path.iterdir()) == []
    assert succeeds(capsys, *question, "-o", "a.txt").out.strip()
    assert (tmp_path / "a.txt").read_bytes().decode() == "".join(report["text"]) + "\n"


def test_if_the_vq_step_fails_the_tokens_are_saved_first(capsys, quick, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Codec, "decode", lambda *_: 1 / 0)
        assert main(["generate", "a fox", *map(str, quick), "-o", "out/a.png"]) == 1
    [saved] = (tmp_path / "out").iterdir()
    assert saved.name in capsys.readouterr().err
    succeeds(capsys, "decode", saved, "-o", "a.png", *quick[:4])


@pytest.fixture
def fill_disk(monkeypatch):
    """Makes writing fail for the paths that match a pattern, after the checks have passed."""
    write_whole = files.write_whole

    def fill(pattern):
        def write(path, data):
            with files.writing(path):
                if path.match(pattern):
                    raise OSError(errno.ENOSPC, "No space left on device")
            write_whole(path, data)

        monkeypatch.setattr(files, "write_whole", write)

    return fill


@pytest.mark.slow
def test_the_tokens_survive_a_full_disk(capsys, quick, tmp_path, fill_disk, monkeypatch):
    command = ["generate", "a", *map(str, quick), "--seed", "1", "-n", "2", "-o", "out/a.png"]
    succeeds(capsys, *command[:-1], "a.png", "--save-tokens", "expected.json")
    expected = [(tmp_path / f"expected-{n}.json").read_text("utf-8") for n in (1, 2)]
    fill_disk("out/*")
    assert main([*command, "--window", "1", "--save-tokens", "t.json"]) == 1
    assert [(tmp_path / f"t-{n}.json").read_text("utf-8") for n in (1, 2)] == expected
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    assert main([*command, "--window", "1"]) == 1
    rescued, printed = list((tmp_path / "temporary").iterdir()), capsys.readouterr().err
    assert sorted(path.read_text("utf-8") for path in rescued) == sorted(expected)
    assert str(rescued[0]) in printed and printed.endswith("the disk is full. Free some space.\n")


def test_the_picture_survives_tokens_that_cannot_be_saved(quick, tmp_path, fill_disk):
    fill_disk("t.json")
    assert main(["generate", "a", *map(str, quick), "-o", "a.png", "--save-tokens", "t.json"]) == 1
    assert (tmp_path / "a.png").exists()


@pytest.mark.parametrize("picture", [1, 2])
def test_a_story_that_cannot_be_saved_ends_as_failed(quick, tmp_path, fill_disk, picture):
    fill_disk(f"image-00{picture}.png")
    assert main([*map(str, story(quick)), "-o", "tale", "--save-tokens", "t.json"]) == 1
    assert json.loads((tmp_path / "tale" / "segments.json").read_text("utf-8"))["ended"] == "failed"
    assert len(json.loads((tmp_path / "t.json").read_text("utf-8"))) >= 15 * picture


def test_sigterm_while_decoding_still_saves_the_picture(quick, tmp_path, monkeypatch):
    decode = Codec.decode

    def signalled(*arguments, **options):
        signal.raise_signal(signal.SIGTERM)
        return decode(*arguments, **options)

    monkeypatch.setattr(Codec, "decode", signalled)
    assert main(["generate", "a", *map(str, quick), "-o", "a.png"]) == 143
    assert [path.name for path in tmp_path.iterdir()] == ["a.png"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "word"), [(signal.SIGINT, "interrupted"), (signal.SIGTERM, "terminated")]
)
def test_a_signal_ends_cleanly_and_keeps_the_tokens(tiny, tmp_path, number, word):
    command = ["generate", "a", "--model", tiny, "--size", "2048x2048", "--window", "1"]
    command += ["-o", "a.png", "--save-tokens", "t.json", "--max-text-tokens", "0"]
    process = subprocess.Popen(
        [sys.executable, "-m", "emu_gen", *command], stderr=subprocess.PIPE, text=True
    )
    seen = ""
    while "Drawing" not in seen:
        seen += (letter := process.stderr.read(1))
        assert letter, seen
    process.send_signal(number)
    rest = process.communicate()[1]
    assert (process.returncode, list(tmp_path.iterdir())) == (128 + number, [tmp_path / "t.json"])
    assert rest.endswith(f"{word}\n") and "Traceback" not in rest


def pipe_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_dash_reads_the_prompt_from_standard_input(
    capsys, quick, tmp_path, monkeypatch, encoding
):
    pipe_in(monkeypatch, "一只狐狸\r\nin the snow\r\n".encode(encoding))
    succeeds(capsys, "generate", "-", *quick, "-o", "a.png")
    assert read_settings(tmp_path / "a.png").request["prompt"] == "一只狐狸\nin the snow"


def test_a_dash_reads_a_picture_but_is_text_in_a_config(capsys, quick, tmp_path, monkeypatch):
    (tmp_path / "c.yaml").write_text('prompt: "-"')
    succeeds(capsys, "generate", "--config", "c.yaml", *quick, "-o", "a.png")
    pipe_in(monkeypatch, (tmp_path / "a.png").read_bytes())
    printed = succeeds(capsys, "generate", "--from", "-", *quick[:2], "-o", "again.png")
    assert pixels("again.png") == pixels("a.png") and "area" not in printed.err
    pipe_in(monkeypatch, (tmp_path / "a.png").read_bytes())
    succeeds(capsys, "edit", "redder", "--image", "-", "--embed-references", *quick, "-o", "b.png")
    [reference] = read_settings(tmp_path / "b.png").references
    assert reference.codes == read_settings(tmp_path / "a.png").codes
    assert "which is empty" in refuses(capsys, "generate", "-", *quick)


@pytest.mark.slow
@pytest.mark.parametrize(("stream", "status"), [("stdout", 1), ("stderr", 0)])
@pytest.mark.parametrize("state", ["full", "closed"])
def test_a_lost_standard_stream_does_not_cost_the_picture(
    capsys, quick, tmp_path, monkeypatch, stream, status, state
):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, stream, full if state == "full" else None)
        assert main(["generate", "a", *map(str, quick), "-n", "2", "-o", "a.png"]) == status
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a-1.png", "a-2.png"]
    printed = capsys.readouterr()
    if stream == "stdout":
        assert printed.err.splitlines()[-1].startswith("emu-gen: cannot write to standard output")
    else:
        assert sorted(printed.out.split()) == ["a-1.png", "a-2.png"]  # either may finish first


def test_default_names_sort_in_order_and_hold_the_seed(capsys, quick):
    images = reports(capsys, "generate", "a fox", *quick, "-n", 11, "--seed", 95)["images"]
    paths = [image["path"] for image in images]
    assert paths == sorted(paths) and paths[5].endswith("-06-seed100.png")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate"], "no prompt"),
        (["generate", " "], "prompt is empty"),
        (["generate", "a", "fox"], "in quotes"),
        (["generate", "a", "--sead", "1"], "--sead. Did you mean --seed?"),
        (["generate", "--prompt", "a fox"], "needs no flag"),
        (["generate", "a", "--width", "64", "--height=64"], "Use --size, as in"),
        (["generate", "a", "--scale", "3"], "Use --guidance"),
        (["generate", "a", "--cfg", "-1"], "--guidance: must be a number"),
        (["generate", "a", "--top_k=3"], "Did you mean --top-k?"),
        (["generate", "a", "--steps", "30"], "not a diffusion model"),
        (["edit", "a", "-i", "photo.png"], "Use --image"),
        (["edit", "redder", "photo.png"], "--image photo.png"),
        (["edit", "photo.JPG", "redder"], "--image photo.JPG"),
        (["edit", "-", "--image", "-"], "only one argument can be -"),
        (["generate", "a", "-o", "-"], "Name a file"),
        (["generate", "a", "--seed", "-1"], "--seed"),
        (["generate", "a", "-n", "0"], "-n"),
        (["generate", "a", "--guidance", "nan"], "--guidance"),
        (["generate", "a", "--size", "wide"], "WIDTHxHEIGHT"),
        (["generate", "a", "--size", "8192x64"], "256 tokens"),
        (["generate", "a", "--size", "4096x4096"], "32,768 positions"),
        (["generate", "a", "--size", "64x64", "--aspect", "1:1"], "--aspect"),
        (["generate", "a", "--device", "cuda:99"], "--device"),
        (["generate", "a", "-o", "a.gif"], "a.gif"),
        (["generate", "a", "-o", "file/a.png"], "cannot write"),
        (["generate", "a", "--save-tokens", "file/t.json"], "cannot write"),
        (["generate", "a", "--task", "story", "-o", "a.png"], "Name a folder"),
        (["generate", "a", "--config", "none.yaml"], "none.yaml"),
        (["edit", "a"], "needs a reference"),
        (["edit", "a", "--image", "none.png"], "none.png"),
        (["edit", "a", "--image", "file"], "file"),
        (["edit", "a", *["--image", "a.png"] * 4], "limit is 3"),
        (["ask", "a", "--size", "64x64"], "--size"),
    ],
)
def test_bad_input_is_refused_before_loading(
    capsys, tiny, tmp_path, no_loading, arguments, message
):
    (tmp_path / "file").write_text("text")
    assert message in refuses(capsys, *arguments, "--model", tiny)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "remedy"), [("a.txt", "emu-gen batch"), ("a.yaml", "--config"), ("a.png", "--image")]
)
def test_a_prompt_that_names_a_file_is_noted(capsys, quick, name, remedy):
    assert remedy not in succeeds(capsys, "generate", name, *quick).err
    Path(name).touch()
    assert remedy in succeeds(capsys, "generate", name, *quick).err


def test_the_help_states_the_real_defaults():
    for name, value in emu35.IMAGE.tasks["t2i"].items():
        if name not in ("aspect", "area", "max_images"):
            assert re.search(rf"\(default: {value:g}[ ,)]", declared(Request)[name].help), name
    assert set(_EXAMPLES) == set(COMMANDS)


def test_help_and_import_load_no_torch():
    code = (
        "import contextlib, sys, emu_gen\n"
        "from emu_gen.cli.main import COMMANDS, main\n"
        "for name in COMMANDS:\n"
        "    with contextlib.suppress(SystemExit): main([name, '--help'])\n"
        "assert not {'torch', 'transformers', 'diffusers'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0 and "--negative-prompt" in done.stdout, done.stderr
