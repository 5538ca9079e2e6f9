import pytest

from emu_gen.cli.main import main
from emu_gen.pipeline import Pipeline, pipeline, sizing
from tests.batch.folders import Run


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def _read_once():
    return {}


@pytest.fixture
def _quick_tiny(tiny, _read_once, monkeypatch):
    """Reading the VQ network takes longer than a whole batch of these, so it is done once."""

    def remember(module, name, is_tiny):
        real = getattr(module, name)

        def read(first, *others):
            if not is_tiny(first):
                return real(first, *others)
            if name not in _read_once:
                _read_once[name] = real(first, *others)
            return _read_once[name]

        monkeypatch.setattr(module, name, read)

    remember(
        sizing, "inspect", lambda one: (one.model, one.vq, one.lora) == (str(tiny), None, None)
    )
    remember(pipeline, "load_codec", lambda checkpoint: checkpoint.source.folder == tiny)


@pytest.fixture
def batch(tiny, _quick_tiny, capsys):
    """Runs the command on the tiny model, with pictures of four codes unless told otherwise."""

    def run(*arguments, status=0, size="32x32"):
        options = ["--model", tiny, "--max-text-tokens", 0, *(["--size", size] if size else [])]
        got = main([str(one) for one in ("batch", "--json", *options, *arguments)])
        printed = capsys.readouterr()
        assert got == status, printed.err
        return Run(printed.out, printed.err)

    return run


@pytest.fixture
def forbid_loading(monkeypatch):
    def fail(*_):
        pytest.fail("the model was loaded")

    return lambda: monkeypatch.setattr(Pipeline, "__init__", fail)
