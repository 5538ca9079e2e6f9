"""The ComfyUI nodes give the library's results, with a model of their own or on a server."""

import gc
import json
import os
import shutil
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import emu_gen
from emu_gen import InputError, ModelOptions, Pipeline, Request
from emu_gen.demo import judge
from emu_gen.server.access import AccessPolicy
from tests.adapters import save_adapter
from tests.comfyui.stand_in import ExecutionBlocker, Interrupted, installed
from tests.server import servers

FOLDER = Path(__file__).parents[2] / "comfyui"
SMALL = {"prompt": "a {fox}", "width": 48, "height": 64, "options": "max-text-tokens = 0,"}
SMALL_REQUEST = {"prompt": "a {fox}", "size": "48x64", "max_text_tokens": 0}
EDIT = {"prompt": "redder", "seed": 3, "options": "area=16384, max_text_tokens=0"}
EDIT_REQUEST = {"prompt": "redder", "area": 16384, "max_text_tokens": 0}
PHOTOS = torch.randint(256, (2, 50, 70, 3), generator=torch.Generator().manual_seed(0)) / 255


@pytest.fixture
def comfy(tmp_path, monkeypatch):
    monkeypatch.setattr(servers, "DEFAULTS", {})
    place = shutil.copytree if sys.platform == "win32" else os.symlink
    place(FOLDER, tmp_path / "emu-gen")
    with installed(tmp_path / "emu-gen") as comfy:
        yield comfy


@pytest.fixture(scope="module")
def library(tiny):
    return Pipeline.load(str(tiny))


@pytest.fixture(params=["local", pytest.param("server", marks=pytest.mark.slow)])
def model(request, comfy, tiny, library):
    if request.param == "local":
        yield comfy.run("EmuLoadModel", name=str(tiny))[0]
    else:
        with servers.running(library) as server:
            yield comfy.run("EmuConnect", url=server.url)[0]


@pytest.fixture
def loads(monkeypatch):
    """Every pipeline that is loaded."""
    loaded, load = [], Pipeline.load
    monkeypatch.setattr(Pipeline, "load", lambda *given: loaded.append(load(*given)) or loaded[-1])
    return loaded


def pictures(image):
    assert image.dtype == torch.float32 and image.ndim == 4 and image.shape[3] == 3
    return [Image.fromarray(one) for one in (image * 255).round().byte().numpy()]


def same(image, expected):
    return np.array_equal(np.stack(pictures(image)), np.stack(expected))


def test_a_batch_counts_up_its_seeds_and_shows_progress(comfy, model, library):
    [image] = comfy.run("EmuGenerate", model=model, seed=2**64 - 1, batch_size=2, **SMALL)
    expected = [library.generate(Request(**SMALL_REQUEST, seed=n)) for n in (2**64 - 1, 0)]
    assert same(image, [one.images[0] for one in expected])
    done = [done for done, _, _ in comfy.updates]
    assert done == sorted(done) and len(set(done)) > 4 and comfy.updates[-1][:2] == (8, 8)
    assert comfy.updates[-1][2][1].tobytes() == expected[0].images[0].tobytes()


@pytest.mark.parametrize("checkpoint", ["tiny", "tiny_flash"])
def test_a_preview_has_the_pictures_shape(comfy, request, checkpoint):
    [model] = comfy.run("EmuLoadModel", name=str(request.getfixturevalue(checkpoint)))
    comfy.run("EmuGenerate", model=model, **SMALL)
    kind, first, limit = next(preview for _, _, preview in comfy.updates if preview)
    assert (kind, first.size, limit) == ("JPEG", (48, 64), 512)
    assert first.getpixel((47, 63)) == (128, 128, 128) != first.getpixel((0, 0))


def test_each_picture_of_a_batch_is_edited_inside_the_mask(comfy, model, library):
    mask = torch.zeros(50, 70)
    mask[5:20, 10:30], mask[40:, :] = 0.9, 0.4
    [image] = comfy.run("EmuEdit", model=model, image=PHOTOS, image_2=PHOTOS[:1], mask=mask, **EDIT)
    photos, white = pictures(PHOTOS), Image.fromarray((mask > 0.5).numpy())
    requests = [
        Request(**EDIT_REQUEST, images=[photo, photos[0]], mask=white, seed=3 + index)
        for index, photo in enumerate(photos)
    ]
    assert same(image, [library.generate(one).images[0] for one in requests])
    changed = (image != PHOTOS).any(dim=3).any(dim=0)
    assert changed[mask > 0.5].all() and not changed[mask < 0.5].any()


def test_keep_size(comfy, model):
    [image] = comfy.run("EmuEdit", model=model, image=PHOTOS[:1], keep_size=True, **EDIT)
    assert image.shape == (1, 50, 70, 3)


def test_extending(comfy, model):
    given = EDIT | {"options": f"extend=0,0,10,0, mask_padding=all, {EDIT['options']}"}
    [image] = comfy.run("EmuEdit", model=model, image=PHOTOS[:1], **given)
    assert image.shape == (1, 50, 80, 3) and torch.equal(image[:, :, :70], PHOTOS[:1])


def test_a_part_of_a_picture_is_drawn_again(comfy, model):
    mask = torch.zeros(50, 70)
    mask[5:20, 10:30] = 1
    [image] = comfy.run("EmuGenerate", model=model, image=PHOTOS[:1], mask=mask, **EDIT)
    assert torch.equal((image != PHOTOS[:1]).any(dim=3)[0], mask > 0)
    with pytest.raises(InputError, match="one image and one mask"):
        comfy.run("EmuGenerate", model=model, mask=mask, **EDIT)


def test_a_question_and_a_story(comfy, model, library):
    given = {"prompt": "why?", "seed": 1, "max_text_tokens": 6}
    [text] = comfy.run("EmuAsk", model=model, image=PHOTOS, options="area=1024", **given)
    answer = library.generate(Request(**given, task="ask", images=pictures(PHOTOS), area=1024))
    assert text == answer.text[0].strip() != ""

    given = SMALL | {"options": "max_text_tokens=3"}
    image, text = comfy.run("EmuStory", model=model, max_images=2, **given)
    options = SMALL_REQUEST | {"max_text_tokens": 3}
    story = library.generate(Request(**options, task="story", max_images=2, seed=0))
    assert len(image) == 2 and same(image, story.images)
    assert story.text and all(passage.strip() in text for passage in story.text)


def test_a_story_without_pictures_blocks_only_its_image(comfy, library, tiny, monkeypatch):
    [model] = comfy.run("EmuLoadModel", name=str(tiny))
    submit, question = Pipeline.submit, Request("a", task="ask", max_text_tokens=4, seed=1)
    monkeypatch.setattr(Pipeline, "submit", lambda self, _, key: submit(self, question, key))
    image, text = comfy.run("EmuStory", model=model, prompt="a")
    assert isinstance(image, ExecutionBlocker) and image.message is None and text


def test_an_interrupt_stops_the_work_and_the_model_goes_on(comfy, model, library):
    comfy.is_interrupted = lambda: bool(comfy.updates)
    with pytest.raises(Interrupted):
        comfy.run("EmuGenerate", model=model, **SMALL | {"width": 1024, "height": 1024})
    assert len(comfy.updates) == 1
    servers.wait_until(lambda: not library.active)
    comfy.is_interrupted = lambda: False
    assert len(comfy.run("EmuGenerate", model=model, **SMALL)[0]) == 1


@pytest.mark.slow
def test_weights_load_on_use_and_are_given_back(comfy, tiny, loads):
    [model] = comfy.run("EmuLoadModel", name=str(tiny))
    with pytest.raises(InputError, match="the limit is 256"):
        comfy.run("EmuGenerate", model=model, prompt="a", options="size=8192x64")
    assert not loads and model.weights.loaded_size() == 0
    first = [comfy.run("EmuGenerate", model=model, **SMALL)[0] for _ in range(2)]
    assert len(loads) == 1 and model.weights.loaded_size() > 0
    comfy.free_memory(1)
    assert loads[0]._closed and model.weights.loaded_size() == 0
    assert torch.equal(comfy.run("EmuGenerate", model=model, **SMALL)[0], first[0])
    assert not loads[1]._closed
    del model  # as when ComfyUI drops the node's output from its cache
    comfy.run("EmuGenerate", model=comfy.run("EmuLoadModel", name="demo")[0], **SMALL)
    gc.collect()
    assert loads[1]._closed


@pytest.mark.slow
def test_quantisation_and_adapters(comfy, tiny, tmp_path, loads, monkeypatch):
    def draw(adapters, **more):
        gc.collect()  # ComfyUI has dropped the loader's last output by now.
        [model] = comfy.run(
            "EmuLoadModel", name=str(tiny), quantize="int8", adapters=adapters, **more
        )
        return comfy.run("EmuGenerate", model=model, **SMALL)[0]

    save_adapter(tiny, adapter := tmp_path / "my adapter")
    lines, request = f"\n{adapter}:0.5 \r\n{adapter}\n", Request(**SMALL_REQUEST, seed=0)
    plain, switched = draw(""), draw(lines)
    assert torch.equal(draw(""), plain) and not torch.equal(switched, plain) and len(loads) == 1
    options, both = ModelOptions(model=str(tiny), quantize="int8"), [(adapter, 0.5), adapter]
    assert same(switched, Pipeline.load(options, (), both).generate(request).images)
    merged = Pipeline.load(replace(options, lora=both)).generate(request).images
    assert same(draw(lines, merge_adapters=True), merged)
    monkeypatch.setattr("emu_gen.pipeline.sizing.added_weights", lambda one, _: 2**50 * bool(one))
    assert same(draw(lines), merged)  # since there is no room to switch them
    with pytest.raises(InputError, match="absent does not exist"):
        comfy.run("EmuLoadModel", name=str(tiny), adapters=str(tmp_path / "absent"))


@pytest.mark.parametrize(
    ("node", "inputs", "message"),
    [
        ("EmuGenerate", {"width": 64}, "both width and height"),
        ("EmuGenerate", {"options": "top_k 5"}, "as NAME=VALUE"),
        ("EmuGenerate", {"options": "seed=5"}, "seed is already set"),
        ("EmuGenerate", {"options": "image=secret.png"}, "unknown option"),
        ("EmuGenerate", {"options": "aspect=auto", "batch_size": 2}, "must have one size"),
        ("EmuEdit", {"image": PHOTOS, "options": "mask=secret.png"}, "unknown option"),
        ("EmuEdit", {"image": PHOTOS, "mask": torch.zeros(1, 64, 64)}, "the mask is empty"),
        ("EmuAsk", {"image": PHOTOS, "image_3": PHOTOS}, "4 pictures came in"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_used(comfy, node, inputs, message):
    with pytest.raises(InputError, match=message):
        comfy.run(node, model=None, prompt="a", **inputs)


def test_an_adapter_of_the_server_is_chosen_by_name(comfy, tiny, tmp_path):
    save_adapter(tiny, tmp_path / "ink")
    pipeline = Pipeline.load(str(tiny), (), tmp_path / "ink")
    expected, ink = pipeline.generate(Request(**SMALL_REQUEST, seed=0)).images, pipeline.adapters
    pipeline.set_adapters(None)
    with servers.running(pipeline, adapters={"ink": ink}) as server:
        for name in ("ink", ""):
            [model] = comfy.run("EmuConnect", url=server.url, adapter=name)
            assert same(comfy.run("EmuGenerate", model=model, **SMALL)[0], expected) == bool(name)
        with pytest.raises(InputError, match="the server's adapters: ink"):
            comfy.run("EmuConnect", url=server.url, adapter="pen")


def test_the_key_goes_only_to_the_users_own_server(comfy, library, monkeypatch):
    monkeypatch.setattr(servers, "AccessPolicy", lambda: AccessPolicy(servers.KEY))
    monkeypatch.setenv("EMU_GEN_API_KEY", servers.KEY)
    monkeypatch.delenv("EMU_GEN_SERVER", raising=False)
    with servers.running(library) as server:
        [model] = comfy.run("EmuConnect", url=server.url)
        # From here on, the nodes take this loopback server for one on another machine.
        monkeypatch.setitem(model.check.__globals__, "is_on_this_machine", lambda url: False)
        with pytest.raises(InputError, match="EMU_GEN_SERVER"):
            comfy.run("EmuConnect", url=server.url)
        monkeypatch.setenv("EMU_GEN_SERVER", f"{server.url}/v1")
        comfy.run("EmuConnect", url=server.url)


def run_workflow(comfy, name, loaded_image=()):
    """The outputs of our nodes in an example, by node type. Widgets are stored by position."""
    workflow = json.loads((FOLDER / "example_workflows" / f"{name}.json").read_text())
    sources = {link: (node, slot) for link, node, slot, *_ in workflow["links"]}
    outputs = {node["id"]: loaded_image for node in workflow["nodes"]}
    ours = [node for node in workflow["nodes"] if node["type"].startswith("Emu")]
    for node in ours:
        sockets = {one["name"]: sources.get(one["link"]) for one in node["inputs"]}
        given = {name: outputs[link[0]][link[1]] for name, link in sockets.items() if link}
        values = iter(node["widgets_values"])
        for one in comfy.nodes[node["type"]].define_schema().inputs:
            if one.id not in sockets:
                given[one.id] = next(values)
            if one.widget.get("control_after_generate"):
                assert next(values) == "fixed"
        assert list(values) == []
        outputs[node["id"]] = comfy.run(node["type"], **given)
    return {node["type"]: outputs[node["id"]][0] for node in ours}


@pytest.mark.slow
def test_the_example_workflows(comfy):
    made = run_workflow(comfy, "make-edit-ask")
    assert made["EmuAsk"] == "a green circle above a blue square"
    mask = torch.zeros(1, 128, 128)
    mask[:, :64] = 1
    [edited] = pictures(run_workflow(comfy, "masked-edit", (made["EmuGenerate"], mask))["EmuEdit"])
    shapes = {(shape.colour, shape.kind) for shape in judge.read(edited)}
    assert shapes == {("green", "circle"), ("blue", "square")}


def test_the_registrys_version_is_the_packages():
    metadata = tomllib.loads((FOLDER / "pyproject.toml").read_text())
    assert metadata["project"]["version"] == emu_gen.__version__


def test_the_install_command_upgrades_transformers_too(monkeypatch):
    """Version 4 cannot be imported beside our huggingface_hub, and ComfyUI imports it."""
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r'pip install .* "transformers>=5"'), installed(FOLDER):
        pass


def test_a_lag_is_given_among_the_options(comfy, model, library):
    inputs = SMALL | {"options": "max_text_tokens=0, lag=1"}
    [image] = comfy.run("EmuGenerate", model=model, seed=1, **inputs)
    assert same(image, library.generate(Request(**SMALL_REQUEST, seed=1, lag=1)).images)
    assert not same(image, library.generate(Request(**SMALL_REQUEST, seed=1)).images)
