import shutil
import socket

import pytest

from emu_gen import ModelOptions, Pipeline
from emu_gen.checkpoint.adapter_set import read_adapter_set
from tests.checkpoint.test_switching import noise_adapter, saved
from tests.server.servers import KEY, SITE, ServerProcess, running


@pytest.fixture(scope="session")
def served(tiny, tmp_path_factory):
    """The `serve` command in another process, with its page and a key."""
    log = tmp_path_factory.mktemp("served") / "log"
    with ServerProcess(tiny, log, "--api-key", KEY, "--allow-origin", SITE) as process:
        yield process


@pytest.fixture(scope="session")
def pipeline(tiny):
    return Pipeline.load(ModelOptions(model=str(tiny), device="cpu", batch_size=2))


@pytest.fixture(scope="session")
def adapters(pipeline, tiny, tmp_path_factory):
    """For `running`. Their files are gone, since a server must never open them again."""
    folder = tmp_path_factory.mktemp("adapters")
    given = {
        "ink": (saved(folder / "run-1", *noise_adapter(tiny)), 0.5),
        "quick": saved(folder / "run-2", *noise_adapter(tiny, seed=1), lag=2),
    }
    sets = {
        n: read_adapter_set(one, pipeline.checkpoint, pipeline.options) for n, one in given.items()
    }
    shutil.rmtree(folder)
    return sets


@pytest.fixture(scope="session")
def flash_pipeline(tiny_flash):
    return Pipeline.load(ModelOptions(model=str(tiny_flash), device="cpu", batch_size=2))


@pytest.fixture
def server(pipeline):
    """A server in this process that a test can pause. Two answers run, and one may wait."""
    with running(pipeline) as server:
        yield server


@pytest.fixture
def unused_url():
    """The URL of a loopback listener. The test fails if anything connects to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/picture.png"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
