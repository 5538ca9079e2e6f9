"""What the Ray driver decides, without Ray."""

from pathlib import Path

import pytest

from emu_gen.batch.cluster.connection import WorkerResources, plan_workers
from emu_gen.batch.cluster.work_queue import WorkQueue
from emu_gen.batch.folder import BatchFolder
from emu_gen.batch.layouts import OutputLayout
from emu_gen.batch.row_parser import read_rows
from emu_gen.batch.rows import RowOptions
from emu_gen.errors import OptionError
from emu_gen.options import ModelOptions
from emu_gen.tables.rows import RowErrors
from tests.batch.folders import write_prompts

GPU_NODES = [{"CPU": 4}, {"CPU": 64, "GPU": 8}, {"CPU": 32, "GPU": 3}]


@pytest.mark.parametrize(
    ("nodes", "options", "workers", "resources"),
    [
        (GPU_NODES, {}, None, WorkerResources(11, 1, 1)),
        (GPU_NODES, {"tensor_parallel": 2}, None, WorkerResources(5, 1, 2)),
        (GPU_NODES, {"tensor_parallel": 4}, 1, WorkerResources(1, 1, 4)),
        (GPU_NODES, {"device": "cpu"}, None, WorkerResources(3, 4, 0)),
        ([{"CPU": 2, "GPU": 4}], {}, None, WorkerResources(4, 0, 1)),
        ([{}, {"CPU": 8}], {}, 3, WorkerResources(3, 2, 0)),
    ],
)
def test_a_worker_for_each_gpu_or_group(nodes, options, workers, resources):
    assert plan_workers(nodes, ModelOptions(**options), workers) == resources


@pytest.mark.parametrize(
    ("nodes", "options", "workers", "words"),
    [
        (GPU_NODES, {}, 12, "workers: .* at most 11"),
        (GPU_NODES, {"tensor_parallel": 16}, None, "tensor_parallel: no node"),
        ([{"CPU": 8}], {"device": "cuda"}, None, "device: no node"),
    ],
)
def test_a_plan_that_could_never_start_is_refused(nodes, options, workers, words):
    with pytest.raises(OptionError, match=words):
        plan_workers(nodes, ModelOptions(**options), workers)


def test_a_row_that_kills_every_worker_fails_alone():
    path, folder = write_prompts(6), BatchFolder(Path("out"), OutputLayout())
    folder.create(0, {"name": "demo", "weights": None})
    items = list(folder.layout.items(read_rows(path, RowOptions({}), RowErrors(path)), 0))
    finished, assigned = [], {}
    queue = WorkQueue(iter(items), folder, lambda *outcome: finished.append(outcome))
    while queue.has_more or assigned:
        queue.assign(assigned, 3)
        assert len(assigned) <= 3
        if "00001.png" in assigned:
            queue.requeue(assigned, "it died")
        else:
            finished.append((assigned.pop(next(iter(assigned))).name, None))
    failure = "3 workers were lost while making it: it died"
    assert sorted(finished) == [(f"0000{n}.png", failure if n == 1 else None) for n in range(6)]
    assert folder.state(items[1])["error"] == failure


def test_what_a_lost_worker_had_saved_is_not_assigned_again():
    path, folder = write_prompts(2), BatchFolder(Path("out"), OutputLayout())
    folder.create(0, {"name": "demo", "weights": None})
    items = folder.layout.items(read_rows(path, RowOptions({}), RowErrors(path)), 0)
    finished, assigned = [], {}
    queue = WorkQueue(items, folder, lambda *outcome: finished.append(outcome))
    saved, unsaved = queue.assign(assigned, 8)
    folder.save(saved, b"picture", {})
    queue.requeue(assigned, "it died")
    assert (finished, queue.assign(assigned, 8)) == ([(saved.name, None)], [unsaved])
