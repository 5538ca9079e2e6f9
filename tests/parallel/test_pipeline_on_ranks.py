"""`Pipeline.load` with two processes, against BAAI's runs and against one process."""

import psutil
import pytest
import torch
import torch.distributed as dist

from emu_gen import EmuError, InputError, ModelOptions, Pipeline, Request
from emu_gen.parallel import launch, loading
from emu_gen.parallel.peers import start_peer
from tests.parallel import steps
from tests.pipeline.test_reference_runs import RUNS, load
from tests.runs import assert_matches, plan_for


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def pipeline(request, small):
    if request.param == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    compiles = request.param == "cuda"
    options = ModelOptions(
        model=small, device=request.param, dtype="float32", compile=compiles, tensor_parallel=2
    )
    with Pipeline.load(options) as pipeline:
        yield pipeline


@pytest.mark.slow
def test_the_ids_and_pictures_of_the_reference_runs(pipeline):
    results = pipeline.generate_all(plan_for(pipeline, run, window=3) for run in RUNS)
    for result, run in zip(results, RUNS, strict=True):
        assert_matches(result, run)
    assert all(check.passed for check in pipeline.engine.runner.checks)


@pytest.mark.slow
def test_the_sampled_ids_of_one_process(pipeline, small):
    requests = [Request("a fox", size="48x32", seed=s, max_text_tokens=3) for s in (5, 6)]
    expected = [result.tokens for result in load(small, device="cpu").generate_all(requests)]
    assert [result.tokens for result in pipeline.generate_all(requests)] == expected
    assert expected[0] != expected[1]


@pytest.mark.slow
def test_a_logits_processor_is_refused(pipeline):
    with pytest.raises(InputError, match="on several ranks"):
        pipeline.generate(Request("a fox", size="48x32", logits_processor=lambda c, u, places: c))


@pytest.mark.slow
def test_closing_leaves_nothing(pipeline):
    """It also lets the next test start ranks, since a process runs one such model."""
    follower = psutil.Process(pipeline.engine.runner.group.ask(steps.process_id)[1])
    pipeline.close()
    assert not follower.is_running() and not dist.is_initialized()
    assert pipeline.failure is None
    with pytest.raises(EmuError, match="closed"):
        pipeline.generate("a fox")


@pytest.mark.slow
def test_a_file_that_one_rank_lacks_stops_all_before_any_loads(tiny, tmp_path, monkeypatch):
    """The other rank works in another folder, as if on another node."""
    here, there, started = tmp_path / "here", tmp_path / "there", []
    missing = "model-00002-of-00002.safetensors"
    for folder in (here, there):
        (folder / "emu").mkdir(parents=True)
        for file in tiny.iterdir():
            (folder / "emu" / file.name).symlink_to(file)
    (there / "emu" / missing).unlink()

    def start_elsewhere(rank):
        monkeypatch.chdir(there)
        started.append(start_peer(rank))
        monkeypatch.chdir(here)
        return started[-1]

    monkeypatch.chdir(here)
    monkeypatch.setattr(launch, "start_peer", start_elsewhere)
    monkeypatch.delattr(loading, "load_slices")
    with pytest.raises(InputError, match=rf"^rank 1 on \S+: emu: {missing} is missing[^\n]*$"):
        Pipeline.load(ModelOptions(model="emu", device="cpu", tensor_parallel=2))
    assert started[0].process.poll() is not None
