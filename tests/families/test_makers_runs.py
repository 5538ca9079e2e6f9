"""What the makers' own code generates from small checkpoints of the later families."""

import pytest
import torch

from emu_gen import ModelOptions, Pipeline
from emu_gen.engine import fast_paths, runner
from emu_gen.stream.tokenizer import Tokenizer
from tests.checkpoints import read_data, write_checkpoint
from tests.kernels import interpreted
from tests.runs import assert_matches, plan_for, without_images

FAMILY_OF = {"u0": "u0", "u0-flashar": "u0-flashar", "emu-flashar": "emu3.5-flashar"}


@pytest.fixture(scope="module", params=FAMILY_OF)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def folder(name, tmp_path_factory):
    manifest = read_data(f"family/{name}.json")
    return write_checkpoint(manifest, tmp_path_factory.mktemp("model"), 151_643)


@pytest.fixture(scope="module")
def runs(name):
    return read_data(f"family/{name}-runs.json")


def load(folder, **options):
    return Pipeline.load(ModelOptions(model=folder, dtype="float32", **{"device": "cpu"} | options))


@pytest.fixture(scope="module")
def eager(folder):
    return load(folder)


def assert_all_match(pipeline, runs):
    results = pipeline.generate_all(plan_for(pipeline, run, window=3) for run in runs)
    for result, run in zip(results, runs, strict=True):
        assert_matches(result, run)


def test_the_family_is_known_from_the_files(name, eager):
    assert eager.checkpoint.family.name == FAMILY_OF[name]


def test_the_prompts_are_the_makers(eager, runs, real_vocabulary):
    tokenizer, checkpoint = Tokenizer.from_file(real_vocabulary), eager.checkpoint
    for run in runs:
        prompt = checkpoint.family.prompt(
            tokenizer, checkpoint.vocabulary, run["task"], run["prompt"], "", run["task"] == "x2i"
        )
        for n, branch in enumerate(("conditional", "unconditional")):
            ids, at = without_images(run[f"{branch}_ids"])
            assert getattr(prompt, branch) == ids
            assert not run["references"] or prompt.images_at[n] == at


def test_ids_pixels_scores_and_passes(eager, runs, monkeypatch):
    tops, sample = [], runner.sample

    def watch(scores, *rest):
        tops.extend(zip(*scores.log_softmax(1).topk(3), strict=True))
        return sample(scores, *rest)

    monkeypatch.setattr(runner, "sample", watch)
    for run in runs:
        tops.clear()
        result = eager.generate(plan_for(eager, run, window=1))
        assert_matches(result, run)
        rows, columns = result.settings[0].grid
        order = list(range(rows * columns))
        if eager.checkpoint.family.diagonal:
            assert result.passes == rows + columns - 1
            order.sort(key=lambda place: sum(divmod(place, columns)))
        for (values, codes), place in zip(tops, order, strict=True):
            expected_codes, expected = zip(*run["top3_per_visual_token"][place], strict=True)
            assert tuple(codes.tolist()) == expected_codes
            torch.testing.assert_close(values, torch.tensor(expected), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_compiled(folder, runs):
    pipeline = load(folder, compile=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_all_match(pipeline, runs)
    assert pipeline.engine.runner.forward.compiled.failure is None


@pytest.mark.slow
def test_with_the_kernel_under_the_interpreter(folder, runs):
    pipeline = load(folder)
    forward = pipeline.engine.runner.forward
    forward._multiprocessors = 1  # The interpreter is slow, and other tests cover the splits.
    with interpreted():
        with torch.inference_mode():
            checks = fast_paths.switch_on(forward, [fast_paths.KERNEL, fast_paths.GRAPHS])
        assert all(check.passed for check in checks)
        assert_all_match(pipeline, runs)


@pytest.mark.slow
def test_on_two_processes(folder, runs):
    with load(folder, tensor_parallel=2) as pipeline:
        assert_all_match(pipeline, runs)


@pytest.mark.gpu
def test_on_a_gpu(folder, runs):
    pipeline = load(folder, device="cuda", compile=True)
    assert_all_match(pipeline, runs)
    assert all(check.passed for check in pipeline.engine.runner.checks)
