"""How a checkpoint's family is known, and what it makes of a request."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from emu_gen import ModelOptions, Pipeline, Request
from emu_gen.checkpoint import hub, locate
from emu_gen.checkpoint.convert import convert
from emu_gen.checkpoint.preflight import inspect
from emu_gen.errors import CheckpointError, OptionError
from emu_gen.pipeline import Diagonals, Done, Progress, Rows
from emu_gen.pipeline.drafts import UNDRAWN
from emu_gen.pipeline.plan import make_plan
from emu_gen.sizes import Grid
from tests.checkpoints import tiny_manifest, write_checkpoint
from tests.systems import read_tensors


def plan(folder, **options):
    return make_plan(Request("a fox", **options), inspect(ModelOptions(model=folder)))


def family_folder(name, tmp_path):
    return write_checkpoint(tiny_manifest(name=f"family/{name}.json"), tmp_path / "model", 300)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "guidance", "noted"),
    [("Emu3.5", 2, False), ("emu3.5", 2, False), ("Emu3.5-Image", 5, False), ("mine", 5, True)],
)
def test_baais_models_differ_by_name_and_convert_keeps_that(tiny, tmp_path, name, guidance, noted):
    folder = shutil.copytree(tiny, tmp_path / name)
    convert(inspect(ModelOptions(model=folder)), tmp_path / "out", None, torch.device("cpu"))
    for made in (plan(folder), plan(tmp_path / "out")):
        assert made.request.guidance == guidance
        assert any("guidance of 2" in note for note in made.notes) == noted
    assert plan(folder, guidance=3).notes == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("u0", (3, 5120, Grid(64, 64))),
        ("u0-flashar", (3, 5120, Grid(64, 64))),
        ("emu-flashar", (2.5, 131_072, Grid(32, 32))),
    ],
)
def test_each_family_has_its_makers_defaults(tmp_path, name, expected):
    made = plan(family_folder(name, tmp_path))
    assert (made.request.guidance, made.request.top_k, made.rules.grid) == expected
    assert (made.rules.max_text_tokens, made.notes) == (0, [])


def test_an_untrained_size_is_noted(tmp_path):
    [note] = plan(family_folder("emu-flashar", tmp_path), size="1024x1024").notes
    assert "trained at 512×512" in note


@pytest.mark.parametrize(
    ("name", "instead"),
    [("U0-4B-Sequence", "u0-4b"), ("Xiaomi-Robotics-U0-Sequence", "u0"), ("U0-4B", None)],
)
def test_a_model_that_was_released_for_other_tasks_is_noted(tmp_path, caplog, name, instead):
    inspect(ModelOptions(model=family_folder("u0", tmp_path).rename(tmp_path / name)))
    if instead:
        (note,) = caplog.messages
        assert "released for interleaved robot tasks" in note and f'model="{instead}"' in note
    else:
        assert not caplog.messages


def test_a_task_that_a_model_cannot_do_names_those_that_can(tiny_flash):
    with pytest.raises(OptionError, match=r"cannot do story.*BAAI/Emu3\.5, demo\.$"):
        plan(tiny_flash, task="story")


def test_a_known_model_refuses_a_task_before_the_hub_is_asked(monkeypatch):
    monkeypatch.delattr(hub, "open_repository")
    with pytest.raises(OptionError, match="u0-4b cannot do ask"):
        Pipeline.load("u0-4b", [Request("why?", task="ask")])


def test_a_diagonal_model_takes_text_options_and_no_automatic_shape(tiny_flash):
    assert plan(tiny_flash, max_text_tokens=9, text_top_k=3, window=4).rules.max_text_tokens == 0
    with pytest.raises(OptionError, match="cannot choose a shape"):
        plan(tiny_flash, aspect="auto")


def test_a_diagonal_model_is_known_by_its_tensors_and_may_keep_an_old_head(tmp_path):
    folder = family_folder("u0-flashar", tmp_path)
    edit_config(folder, model_type="anything", architectures=["Other"])
    shard = next(folder.glob("*.safetensors"))
    save_file(read_tensors(shard) | {"lm_head.weight": torch.zeros(2, 2)}, shard)
    config = inspect(ModelOptions(model=folder)).config
    assert (config.layers, config.vertical_layers, config.vertical_start) == (6, 4, 2)


def test_a_diagonal_model_is_checked_before_loading(tmp_path):
    folder = family_folder("u0-flashar", tmp_path)
    for shard in folder.glob("*.safetensors"):
        save_file({k: v for k, v in read_tensors(shard).items() if "corner" not in k}, shard)
    with pytest.raises(CheckpointError, match=r"2 missing tensors: hv_gate_corner\.weight"):
        inspect(ModelOptions(model=folder))
    edit_config(folder, vertical_start_layer=99)
    with pytest.raises(CheckpointError, match="vertical_start_layer"):
        inspect(ModelOptions(model=folder))


def test_short_names_mean_hub_ids_unless_a_folder_has_the_name(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "open_repository", lambda name, *_: name)
    options = ModelOptions()
    assert locate.open_source("u0-4b", "model", options) == "XiaomiRobotics/Xiaomi-Robotics-U0-4B"
    shutil.copytree(tiny, "u0-4b")
    assert locate.open_source("u0-4b", "model", options).folder.resolve() == tmp_path / "u0-4b"


def test_a_flashar_model_with_no_vocabulary_takes_baais(tiny, tmp_path, monkeypatch):
    folder = family_folder("emu-flashar", tmp_path)
    (folder / "emu3.tiktoken").unlink()
    sources = {"BAAI/Emu3.5-Image": locate.ModelSource(tiny)}
    monkeypatch.setattr(hub, "open_repository", lambda name, *_: sources[name])
    assert inspect(ModelOptions(model=folder)).vocabulary_file == tiny / "emu3.tiktoken"


def test_diagonals_report_progress_and_rows_keep_their_meaning(tiny_flash):
    pipeline = Pipeline.load(ModelOptions(model=tiny_flash, device="cpu"))
    steps, previews = [], []
    for event in pipeline.stream(Request("a fox", size="64x48", seed=1)):
        if isinstance(event, Progress):
            steps.append((type(event), event.rows, event.done, event.total))
            previews.append(pipeline.preview(0))
    assert isinstance(event, Done)
    assert [step for step in steps if step[2]] == [
        *[(Rows if done == 1 and steps[0][2] else Diagonals, 0, done, 6) for done in (1, 2, 3)],
        *[(Rows, done - 3, done, 6) for done in (4, 5, 6)],
    ]
    after_two = previews[[step[2] for step in steps].index(2)]
    is_grey = (np.asarray(after_two) == UNDRAWN).all(-1).reshape(3, 16, 4, 16).all((1, 3))
    assert is_grey.tolist() == [[row + column >= 2 for column in range(4)] for row in range(3)]
