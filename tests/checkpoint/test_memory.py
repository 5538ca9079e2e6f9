import re
from dataclasses import replace

import pytest
import torch

import vq_decoder
from emu_gen.checkpoint import footprint, memory
from emu_gen.checkpoint.fitting import TEXT_TOKENS
from emu_gen.checkpoint.load import load_model
from emu_gen.checkpoint.memory import Demand, estimate, usual_demand
from emu_gen.checkpoint.preflight import inspect
from emu_gen.errors import DoesNotFitError, OptionError
from emu_gen.families.catalog import IMAGE_MODEL
from emu_gen.messages import as_flag
from emu_gen.model.cache import Cache, slot_bytes
from emu_gen.model.config import EMU35
from emu_gen.model.placement import Placement
from emu_gen.options import ModelOptions
from emu_gen.sizes import Grid
from tests.machines import pretend_card
from tests.systems import needs_ranks

GIB = 2**30
CPU = Placement(torch.device("cpu"), torch.float32)
GPU = Placement(torch.device("cuda", 0), torch.bfloat16, compile=True)
SMALLEST = replace(GPU, quantize="int4", kv_cache="int8")
PICTURE, EDIT = usual_demand("t2i", wide=True), usual_demand("x2i", wide=True)


@pytest.fixture(scope="module")
def checkpoint(tiny):
    return inspect(ModelOptions(model=tiny))


@pytest.fixture
def full(checkpoint):
    return replace(checkpoint, name=IMAGE_MODEL, config=EMU35, vq_config=vq_decoder.EMU35)


@pytest.fixture
def card(monkeypatch):
    """Sets what the device has free, and its compute capability."""

    def plug(gib, capability=(8, 9), count=1):
        pretend_card(monkeypatch, gib + 1, gib, capability, count)

    return plug


def test_an_edit_with_the_34b_model_takes_at_most_22_gib():
    assert EDIT.decode_grid == EDIT.encode_grid == Grid(64, 64)
    assert EDIT.cache_tokens >= 4 * Grid(64, 64).tokens + 1024
    placement = replace(SMALLEST, offload=True)
    need = estimate(EMU35, vq_decoder.EMU35, placement, EDIT, low_memory=True)
    assert 19 * GIB < need.total <= 22 * GIB
    assert sum(need[:4]) == need.total


@pytest.mark.parametrize(
    "changes",
    [{}, {"dtype": torch.bfloat16}, {"quantize": "int8", "kv_cache": "int8"}, {"quantize": "int4"}],
)
def test_weights_and_cache_are_counted_to_the_byte(checkpoint, changes):
    placement = replace(CPU, **changes)
    need = estimate(checkpoint.config, checkpoint.vq_config, placement, Demand(99, 8, 8, None))
    cache = Cache(checkpoint.config, placement, 99)
    assert need.weights == sum(t.nbytes for t in load_model(checkpoint, placement).buffers())
    assert need.cache == sum(t.nbytes for layer in cache.layers for t in layer if t is not None)


def test_an_80_gb_card_takes_the_model_as_it_is(full, card, caplog):
    card(79)
    assert memory.fit(full, GPU, EDIT, ModelOptions()) == GPU
    assert not caplog.text


def test_offload_comes_on_with_a_note_unless_it_is_refused(full, card, caplog):
    card(23.5)
    assert memory.fit(full, SMALLEST, EDIT, ModelOptions()) == replace(SMALLEST, offload=True)
    assert "host memory" in caplog.text
    with pytest.raises(DoesNotFitError, match="It fits with offload=True"):
        memory.fit(
            full, SMALLEST, EDIT, ModelOptions(quantize="int4", kv_cache="int8", offload=False)
        )


@pytest.mark.parametrize(
    ("gib", "capability", "expected"),
    [
        (47, (8, 9), "--quantize int8"),
        (39.5, (8, 0), "--quantize int8"),
        (23.5, (8, 6), "--quantize int4"),
        (22.5, (8, 6), "--quantize int4 --kv-cache int8"),
        (15.5, (8, 9), "--model u0-4b"),
    ],
)
def test_a_refusal_names_one_remedy(full, card, gib, capability, expected):
    card(gib, capability)
    with pytest.raises(DoesNotFitError) as caught:
        memory.fit(full, GPU, EDIT, ModelOptions())
    need, remedy = caught.value.message.render(as_flag).splitlines()
    assert re.search(rf"weights .*cache .*workspace .*VQ .*the card has {gib:.1f} GiB free", need)
    found = re.fullmatch(r"It fits with (.*) \(([\d.]+) GiB, and \d+ GB to download\)\.", remedy)
    assert found[1] == expected and float(found[2]) <= gib


def remedy_for(checkpoint, demand=EDIT, **options):
    with pytest.raises(DoesNotFitError) as caught:
        memory.fit(checkpoint, GPU, demand, ModelOptions(**options))
    return caught.value.remedy and caught.value.remedy.changes


@pytest.mark.parametrize("needs_it", [{"lora": "style"}, {"revision": "old"}, {"model": "./own"}])
def test_no_other_model_is_offered_where_this_one_is_needed(full, card, needs_it):
    card(20.5)
    assert remedy_for(full)["model"] == "u0-4b"
    smallest = {"quantize": "int4", "kv_cache": "int8", "size": "768x768", "area": 768**2}
    assert remedy_for(full, **needs_it) == smallest
    card(15.5)
    assert remedy_for(full, **needs_it) is None
    assert remedy_for(full, usual_demand("story", wide=True)) is None


@needs_ranks
def test_ranks_share_the_weights_and_the_cache(full, card):
    whole, first, second = (
        estimate(EMU35, vq_decoder.EMU35, replace(GPU, **changes), EDIT)
        for changes in ({}, {"ranks": 4}, {"ranks": 4, "rank": 1})
    )
    assert first.weights == pytest.approx(whole.weights / 4, rel=1e-3)
    assert first.cache == whole.cache / 4 and second.vq == 0 < first.vq
    card(23.5, count=8)
    assert remedy_for(full) == {"tensor_parallel": 4}
    with pytest.raises(DoesNotFitError, match="on each of 2 ranks"):
        memory.fit(full, replace(GPU, ranks=2), EDIT, ModelOptions())
    with pytest.raises(OptionError, match="3 does not divide"):
        memory.fit(full, replace(GPU, ranks=3), EDIT, ModelOptions())


def test_the_stored_scheme_is_filled_in_and_held_against_the_card(full, card):
    card(47)
    assert memory.fit(replace(full, scheme="fp8"), GPU, EDIT, ModelOptions()).quantize == "fp8"
    card(47, (8, 6))
    with pytest.raises(OptionError, match="int8 and int4"):
        memory.fit(replace(full, scheme="fp8"), GPU, EDIT, ModelOptions())
    card(23.5)
    assert remedy_for(replace(full, scheme="int8"), model="./converted") is None


def test_the_default_model_is_refused_with_no_network(card, hub, tiny):
    card(16)
    with pytest.raises(
        DoesNotFitError, match=r"(?s)BAAI/Emu3.5-Image needs.*model=\"u0-4b\" .*quantize=\"int8\""
    ):
        memory.refuse_early(ModelOptions(device="cpu"), "t2i")
    with pytest.raises(DoesNotFitError, match=r'(?s)BAAI/Emu3\.5 needs.*model="demo"'):
        memory.refuse_early(ModelOptions(device="cpu"), "ask")
    memory.refuse_early(ModelOptions(device="cpu", model=tiny), "t2i")
    card(32)
    memory.refuse_early(ModelOptions(device="cpu", quantize="int4"), "t2i")
    assert not hub.requests


def test_the_cache_may_take_what_the_rest_leaves(full, card):
    card(14)  # of an 80 GB card, once both networks are loaded
    slots = memory.cache_limit(full, GPU, PICTURE)
    assert 11 * GIB < slots * slot_bytes(EMU35, GPU) < 12.6 * GIB
    card(1)
    assert memory.cache_limit(full, GPU, PICTURE) == PICTURE.cache_tokens + 1


def test_an_edit_that_barely_fits_may_borrow_the_memory_of_the_vq_network(full, card):
    card(23)
    verdict = memory.judge(full, replace(GPU, quantize="int4"), EDIT, ModelOptions())
    kept_whole = estimate(EMU35, vq_decoder.EMU35, verdict.placement, EDIT, low_memory=True)
    assert verdict.fits and verdict.low_memory and kept_whole.total > 23 * GIB
    card(23 - verdict.need.weights / GIB)  # once loaded
    shortest = EDIT._replace(cache_tokens=4 * Grid(64, 64).tokens + 100)
    assert memory.cache_limit(full, verdict.placement, shortest) > shortest.cache_tokens + 500


@pytest.mark.parametrize(("usual", "free_gib"), [(PICTURE, 3.7), (EDIT, 5.8)], ids=["t2i", "x2i"])
def test_where_the_codes_barely_fit_a_later_prompt_may_be_longer_than_the_first(
    full, card, usual, free_gib
):
    card(free_gib)  # once loaded
    first = PICTURE._replace(cache_tokens=2 * Grid(64, 64).tokens + 100)
    slots = memory.cache_limit(full, replace(GPU, offload=True), first)
    text = slots - (usual.cache_tokens - TEXT_TOKENS)
    assert 700 < text < TEXT_TOKENS


def test_advice_names_only_what_is_not_in_use(full, card):
    card(24, (8, 6))
    assert (
        memory.advice(full, GPU)
        .render(as_flag)
        .startswith(
            "Try --offload, --kv-cache int8, --quantize int8, --quantize int4, a smaller --size"
        )
    )
    assert (
        memory.advice(full, replace(SMALLEST, offload=True))
        .render(as_flag)
        .startswith("Try a smaller --size")
    )


@pytest.mark.parametrize(
    ("files", "room"),
    [
        (
            {
                "proc/self/cgroup": "0::/job/step",
                "sys/fs/cgroup/job/step/memory.max": "max",
                "sys/fs/cgroup/job/memory.max": "1000",
                "sys/fs/cgroup/job/memory.current": "900",
                "sys/fs/cgroup/job/memory.stat": "anon 200\nactive_file 300\ninactive_file 400",
            },
            [800],
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/1a2b",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "600",
                "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50",
            },
            [450],
        ),
        ({}, []),
    ],
)
def test_a_container_s_limit_counts_and_its_page_cache_does_not(tmp_path, files, room):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert list(vq_decoder.memory.cgroup_room(tmp_path)) == room


def test_the_tightest_limit_is_what_the_machine_has(monkeypatch):
    monkeypatch.setattr(vq_decoder.memory, "cgroup_room", lambda: [9000, 1000])
    assert memory.available(CPU.device) == 1000 + footprint.start_bytes(CPU.device)
