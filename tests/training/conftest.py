import numpy as np
import pytest
from PIL import Image


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def pictures(tmp_path):
    """Six captioned pictures of three shapes."""
    (folder := tmp_path / "pictures").mkdir()
    random = np.random.default_rng(0)
    for index, shape in enumerate([(48, 48, 3), (32, 64, 3), (64, 32, 3)] * 2):
        Image.fromarray(random.integers(256, size=shape, dtype="u1")).save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text("a fox" + " and a cub" * index)
    return folder


@pytest.fixture
def prompts(tmp_path):
    """With a limit on text, of which the tiny model's random weights would write a great deal."""
    (path := tmp_path / "foxes.csv").write_text("prompt,max_text_tokens\na fox,0\nits cub,2\n")
    return path
