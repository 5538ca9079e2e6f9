import gc
import os
import shutil
import signal
import sys
from importlib.util import find_spec

import pytest
import torch

from tests.checkpoints import REAL_VOCABULARY, read_data, tiny_manifest, write_checkpoint

if find_spec("hypothesis"):  # The GPU tests run without it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")

# Where a test imports PEFT or diffusers itself, bitsandbytes would download a kernel with this.
sys.modules["kernels"] = None

# No test or subprocess may meet the user's own `emu-gen use`. Below a file, nothing can be saved.
os.environ["EMU_GEN_CONFIG_DIR"] = __file__

# A shell starts a background job with Ctrl-C ignored, and our own processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` imports only the files with such tests. The others need our extras."""
    if config.option.markexpr != "gpu":
        return None
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    return None if any(b"mark.gpu" in file.read_bytes() for file in files) else True


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if sys.platform == "win32" and (marker := item.get_closest_marker("posix")):
        pytest.skip(f"Windows lacks {marker.args[0]}")


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Closing a pipeline collects garbage, which would go through all imported libraries."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its objects as leaked


@pytest.fixture(scope="session")
def real_vocabulary():
    """The path of BAAI's text table, which is not ours to ship."""
    if not REAL_VOCABULARY.exists():
        if os.environ.get("CI") and REAL_VOCABULARY.parents[1].exists():
            pytest.fail(f"{REAL_VOCABULARY} is missing")
        pytest.skip("needs the real emu3.tiktoken")
    return REAL_VOCABULARY


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The checkpoint behind `parts.json` and `runs.json`, with the real text table if at hand."""
    folder = write_checkpoint(
        read_data("small.json"), tmp_path_factory.mktemp("Emu3.5-Image-small"), 151_643
    )
    if REAL_VOCABULARY.exists():
        shutil.copyfile(REAL_VOCABULARY, folder / "emu3.tiktoken")
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Noise weights with 300 text ids and 512 codes. Copy the folder before changing it."""
    return write_checkpoint(tiny_manifest(), tmp_path_factory.mktemp("Emu3.5-Image-tiny"), 300)


@pytest.fixture(scope="session")
def tiny_flash(tmp_path_factory):
    """The same for a diagonal model, in U0-FlashAR's layout."""
    manifest = tiny_manifest(name="family/u0-flashar.json")
    return write_checkpoint(manifest, tmp_path_factory.mktemp("flash"), 300)
