import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from tests.vq.networks import ONE_LEVEL, assert_matches_reference, levels_apart, random_codes
from vq_decoder import Codec, compiling
from vq_decoder.compiling import Compiled, use_disk_cache


@pytest.fixture
def failing_compiler(monkeypatch):
    """Put an error where Inductor would meet it, behind the real Dynamo."""
    monkeypatch.setattr(compiling, "_said", set())
    compile_ = torch.compile

    def install(error):
        def backend(graph, inputs):
            raise error

        monkeypatch.setattr(
            torch, "compile", lambda f, options, **kw: compile_(f, backend=backend, **kw)
        )

    return install


@pytest.mark.slow
def test_compiled_results_are_baais_and_a_new_size_compiles_nothing(small):
    torch.compiler.reset()  # Other tests may have compiled these very blocks.
    before = counters["stats"]["unique_graphs"]
    codec = Codec.load(small / "vq", compile=True)
    codec.warm_up(4, 6)
    graphs = counters["stats"]["unique_graphs"]
    assert graphs - before == 5  # one for each pair of widths, not for each of the 17 blocks
    assert ("VQ decoder: compiled blocks", True) in [check[:2] for check in codec.self_check()]
    assert_matches_reference(codec)
    with torch.inference_mode():
        for grid in [(1, 1), (1, 12), (3, 3), (9, 2)]:
            codec.to("cpu").decode(random_codes(*grid))
    assert counters["stats"]["unique_graphs"] == graphs


def test_without_a_compiler_it_says_so_once_and_runs_eagerly(failing_compiler, caplog):
    failing_compiler(RuntimeError("No working C++ compiler found\nand many more lines"))
    codes = random_codes(30, 30)
    for _ in range(2):
        codec = Codec.random(ONE_LEVEL, compile=True)
        assert levels_apart(codec.decode(codes), Codec.random(ONE_LEVEL).decode(codes)) == 0
    assert [r.message for r in caplog.records if r.name == "vq_decoder"] == [
        "Cannot compile (RuntimeError: No working C++ compiler found); running eagerly instead."
    ]
    assert all(passed and "compiled" not in name for name, passed, _ in codec.self_check())


def test_a_function_that_writes_in_place_runs_once_when_compiling_fails(failing_compiler):
    failing_compiler(RuntimeError("no Triton"))
    x = torch.zeros(2)
    Compiled(lambda x: x.add_(1))(x)
    assert x.tolist() == [1, 1]


def test_running_out_of_memory_is_no_reason_to_stop_compiling(failing_compiler):
    failing_compiler(torch.OutOfMemoryError("while autotuning"))
    function = Compiled(lambda x: x + 2)
    with pytest.raises(torch.OutOfMemoryError):
        function(torch.zeros(2))
    assert function.failure is None


def test_autotune_reaches_the_compiler_with_its_tables_off(monkeypatch):
    seen = []

    def inductor(graph, inputs, config_patches, **rest):
        seen.append(config_patches)
        return graph.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", inductor)
    assert Compiled(lambda x: x + 3, autotune=True)(torch.zeros(2)).tolist() == [3, 3]
    [options] = seen
    assert options["max_autotune"]
    assert options["autotune_num_choices_displayed"] == 0


@pytest.mark.parametrize("variable", ["", default_cache_dir()])
def test_the_cache_outlives_a_reboot(tmp_path, monkeypatch, variable):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", variable)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert use_disk_cache() == tmp_path / "emu-gen" / "compile"
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / "emu-gen" / "compile")


def test_cpus_of_another_vector_width_share_no_compiled_code(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    for width in ("AVX2", "AVX512"):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda width=width: width)
        with torch.compiler.config.patch(cache_key_tag="mine"):
            tag = Compiled(lambda: torch.compiler.config.cache_key_tag)
        with ThreadPoolExecutor(1) as other:  # as the server calls it
            assert tag() == other.submit(tag).result() == f"mine{width}"


def test_the_users_own_cache_folder_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    assert use_disk_cache() == tmp_path


def test_an_unwritable_cache_folder_is_announced(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(compiling, "_said", set())
    assert str(use_disk_cache()) == default_cache_dir()
    assert "No writable cache folder" in caplog.text
