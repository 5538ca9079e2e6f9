"""A batch has the same names on every system, and Windows can hold them."""

from pathlib import Path

import pytest

from emu_gen.batch import layouts
from emu_gen.io import windows
from tests.batch.folders import manifest, stamps, write_rows


def test_a_row_named_like_a_device_gets_a_file(batch):
    rows = write_rows(*({"id": name, "prompt": "a"} for name in ("con", "COM1.x")))
    batch(rows, "-o", "out")
    assert [one["path"] for one in manifest("out")["items"]] == ["con_.png", "COM1_.x.png"]
    before = stamps("out")
    batch(rows, "-o", "out")
    assert stamps("out") == before and len(before) == 2
    rows = write_rows(*({"id": name, "prompt": "a"} for name in ("con", "Con_")))
    assert "Con_.png is taken" in batch(rows, "-o", "other", status=2).err


@pytest.mark.posix("files named con")
def test_a_batch_of_the_first_release_keeps_such_names(batch, monkeypatch, forbid_loading):
    rows = write_rows({"id": "con", "prompt": "a"})
    with monkeypatch.context() as patch:
        patch.setattr(layouts, "portable_name", str)
        batch(rows, "-o", "out")
    forbid_loading()
    batch(rows, "-o", "out")
    assert list(stamps("out")) == [manifest("out")["items"][0]["path"]] == ["con.png"]


def test_a_path_too_long_for_windows_is_refused_before_loading(batch, monkeypatch, forbid_loading):
    monkeypatch.setattr(windows, "IS_WINDOWS", True)
    monkeypatch.setattr(windows, "_allows_long_paths", lambda: False)
    forbid_loading()
    rows = write_rows({"id": "a", "prompt": "a"}, {"id": "b" * 150, "prompt": "a"})
    output = "o" * (150 - len(str(Path.cwd())))
    assert "LongPathsEnabled" in batch(rows, "-o", output, status=2).err
