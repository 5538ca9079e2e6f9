import shutil
import time

import pytest
from huggingface_hub import constants

from tests.checkpoint.mock_hub import MockHub


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of the tiny checkpoint, to damage."""
    return shutil.copytree(tiny, tmp_path / "tiny model é")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty hub on loopback and an empty cache. The client reads both settings on import."""
    with MockHub() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 60)
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 60)
        monkeypatch.setattr(time, "sleep", server.waits.append)  # between the client's retries
        yield server
