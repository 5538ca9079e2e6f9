"""What the Ray driver decides, without Ray."""

from pathlib import Path

import pytest

from emu_gen.batch.dealer import Dealer
from emu_gen.batch.entries import Faults
from emu_gen.batch.folder import Folder
from emu_gen.batch.layouts import Layout
from emu_gen.batch.ray_setup import Crew, plan_crew
from emu_gen.batch.rows import Reading, read_rows
from emu_gen.errors import OptionError
from emu_gen.options import ModelOptions
from tests.batch.folders import write_prompts

GPU_NODES = [{"CPU": 4}, {"CPU": 64, "GPU": 8}, {"CPU": 32, "GPU": 3}]


@pytest.mark.parametrize(
    ("nodes", "options", "workers", "crew"),
    [
        (GPU_NODES, {}, None, Crew(11, 1, 1)),
        (GPU_NODES, {"tensor_parallel": 2}, None, Crew(5, 1, 2)),
        (GPU_NODES, {"tensor_parallel": 4}, 1, Crew(1, 1, 4)),
        (GPU_NODES, {"device": "cpu"}, None, Crew(3, 4, 0)),
        ([{"CPU": 2, "GPU": 4}], {}, None, Crew(4, 0, 1)),
        ([{}, {"CPU": 8}], {}, 3, Crew(3, 2, 0)),
    ],
)
def test_a_worker_for_each_gpu_or_group(nodes, options, workers, crew):
    assert plan_crew(nodes, ModelOptions(**options), workers) == crew


@pytest.mark.parametrize(
    ("nodes", "options", "workers", "words"),
    [
        (GPU_NODES, {}, 12, "--workers: .* at most 11"),
        (GPU_NODES, {"tensor_parallel": 16}, None, "--tensor-parallel: no node"),
        ([{"CPU": 8}], {"device": "cuda"}, None, "--device: no node"),
    ],
)
def test_a_crew_that_could_never_start_is_refused(nodes, options, workers, words):
    with pytest.raises(OptionError, match=words):
        plan_crew(nodes, ModelOptions(**options), workers)


def test_a_row_that_kills_every_worker_fails_alone():
    path, folder = write_prompts(6), Folder(Path("out"), Layout())
    folder.create(0, {"name": "demo", "weights": None})
    items = list(folder.layout.items(read_rows(path, Reading({}), Faults(path)), 0))
    settled, hand = [], {}
    dealer = Dealer(iter(items), folder, lambda *outcome: settled.append(outcome))
    while dealer.has_more or hand:
        dealer.deal(hand, 3)
        assert len(hand) <= 3
        if "00001.png" in hand:
            dealer.take_back(hand, "it died")
        else:
            settled.append((hand.pop(next(iter(hand))).name, None))
    failure = "3 workers were lost while making it: it died"
    assert sorted(settled) == [(f"0000{n}.png", failure if n == 1 else None) for n in range(6)]
    assert folder.state(items[1])["error"] == failure


def test_what_a_lost_worker_had_saved_is_not_dealt_again():
    path, folder = write_prompts(2), Folder(Path("out"), Layout())
    folder.create(0, {"name": "demo", "weights": None})
    items = folder.layout.items(read_rows(path, Reading({}), Faults(path)), 0)
    settled, hand = [], {}
    dealer = Dealer(items, folder, lambda *outcome: settled.append(outcome))
    saved, unsaved = dealer.deal(hand, 8)
    folder.save(saved, b"picture", {})
    dealer.take_back(hand, "it died")
    assert (settled, dealer.deal(hand, 8)) == ([(saved.name, None)], [unsaved])
