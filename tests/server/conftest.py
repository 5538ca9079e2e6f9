import socket

import pytest

from emu_gen import ModelOptions, Pipeline
from tests.server.servers import KEY, Process, running


@pytest.fixture(scope="session")
def served(tiny, tmp_path_factory):
    """The command itself, with its page and a key."""
    log = tmp_path_factory.mktemp("served") / "log"
    with Process(tiny, log, "--api-key", KEY) as process:
        yield process


@pytest.fixture(scope="session")
def pipeline(tiny):
    return Pipeline.load(ModelOptions(model=str(tiny), device="cpu", batch_size=2))


@pytest.fixture
def rig(pipeline):
    """A server in this process, whose passes a test can hold: two run and one may wait."""
    with running(pipeline) as rig:
        yield rig


@pytest.fixture
def trap():
    """The URL of a listener that no one may call."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/picture.png"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
