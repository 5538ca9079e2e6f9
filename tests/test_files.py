import errno
import os
import re
import stat
import threading
from pathlib import Path

import pytest

from emu_gen.errors import EmuError, InputError
from emu_gen.io import files, terminal
from tests.systems import needs_symlinks


@pytest.mark.posix("permission bits")
def test_a_new_file_has_ordinary_permissions_and_an_old_one_keeps_its_own(tmp_path):
    (ordinary := tmp_path / "ordinary").touch()
    files.write_whole(path := tmp_path / "new 猫" / "a.png", b"one")
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o600)
    files.write_whole(path, b"two")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"two", 0o600)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.posix("paths of over 259 characters, by default")
def test_the_longest_name_works(tmp_path):
    files.write_whole(path := tmp_path / ("a" * 255), b"data")
    assert path.read_bytes() == b"data"


@needs_symlinks
def test_a_symlink_stays_one(tmp_path):
    (link := tmp_path / "latest.png").symlink_to("real.png")
    files.write_whole(link, b"data")
    assert link.is_symlink()
    assert (tmp_path / "real.png").read_bytes() == b"data"


@pytest.mark.posix("named pipes in folders")
def test_a_pipe_is_written_to_and_read_from(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    files.check_writable(pipe)
    threading.Thread(target=files.write_whole, args=(pipe, b"data"), daemon=True).start()
    assert files.read_bytes(pipe) == b"data"
    assert pipe.is_fifo()
    threading.Thread(target=files.write_whole, args=(pipe, b"data"), daemon=True).start()
    with pytest.raises(InputError, match="limit"):
        files.read_bytes(pipe, limit=3)


@pytest.mark.parametrize(
    ("fault", "raised"), [(OSError(errno.ENOSPC, "full"), EmuError), (KeyboardInterrupt(), None)]
)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, fault, raised):
    def fail(descriptor):
        raise fault

    (path := tmp_path / "a.png").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised or KeyboardInterrupt) as caught:
        files.write_whole(path, b"new")
    assert not isinstance(caught.value, InputError)  # a full disk is no fault of the input
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("folder", "it is a folder"),
        ("file/a.png", "is a file, not a folder"),
        ("file/deeper/a.png", "is a file, not a folder"),
        ("a" * 300, "too long"),
        pytest.param("loop", "symbolic links", marks=needs_symlinks),
        ("a\0b", "NUL"),
    ],
    ids=lambda value: value[:20].replace("\0", ""),
)
def test_the_check_finds_what_the_write_would(tmp_path, name, cause):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    if name == "loop":
        (tmp_path / name).symlink_to(name)
    with pytest.raises(InputError, match=f"cannot write .*{cause}"):
        files.check_writable(tmp_path / name)
    with pytest.raises(InputError, match=f"cannot write .*{cause}"):
        files.write_whole(tmp_path / name, b"")


def test_a_read_only_file_is_not_replaced(tmp_path, monkeypatch):
    (path := tmp_path / "a.png").touch()
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write whatever the mode
    with pytest.raises(InputError, match="read-only"):
        files.check_writable(path)


def test_the_check_makes_folders_if_asked_and_no_file(tmp_path):
    files.check_writable(tmp_path / "a" / "b" / "c.png")
    assert list(tmp_path.iterdir()) == []
    files.check_writable(tmp_path / "a" / "b" / "c.png", create=True)
    assert list((tmp_path / "a" / "b").iterdir()) == []


@pytest.mark.parametrize(
    ("prompt", "start"),
    [
        ("A red fox, asleep!", "a-red-fox-asleep-"),
        ("一只猫，水彩画", "一只猫-水彩画-"),
        ("लाल लोमड़ी", "लाल-लोमड़ी-"),
        ('../../etc/<b>"x"\n\x1b', "etc-b-x-"),
        ("--help", "help-"),
        ("🏔️ ?", ""),
        ("猫" * 500, "猫" * 20 + "-"),
        ("watercolour " * 50, "watercolour-" * 5),
    ],
    ids=range(8),
)
def test_a_fresh_name_is_safe_and_readable(tmp_path, prompt, start):
    path = files.fresh_path(tmp_path, prompt, ".png")
    assert path.parent == tmp_path
    assert re.fullmatch(rf"{start}\d{{8}}-\d{{6}}-[0-9a-f]+\.png", path.name)


def test_fresh_names_differ_before_any_is_written_and_leave_nothing(tmp_path):
    assert len({files.fresh_path(tmp_path, "fox", ".png") for _ in range(20)}) == 20
    assert list(tmp_path.iterdir()) == []


def test_a_fresh_name_avoids_an_existing_file(tmp_path, monkeypatch):
    draws = iter(["aa", "aa", "bb"])
    monkeypatch.setattr(files.secrets, "token_hex", lambda size: next(draws))
    monkeypatch.setattr(files.time, "strftime", lambda form: "now")
    files.fresh_path(tmp_path, "fox", ".png").touch()
    assert files.fresh_path(tmp_path, "fox", ".png") == tmp_path / "fox-now-bb.png"


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_unicode_in_any_encoding_with_any_line_end(tmp_path, caplog, encoding):
    chinese = "一只戴帽子的猫，水彩画" * 5
    texts = ["a café\n\n🦊 fox\n", "a red fox", f"{chinese}\n{chinese}\n", "рыжая лиса"]
    if not encoding.endswith(("-le", "-be")):  # with no mark, a few characters are too few to tell
        texts += ["fox", "一只猫\n"]
    for text in texts:
        for line_end in ("\n", "\r\n", "\r", "\r\r\n"):
            (path := tmp_path / "a.txt").write_bytes(text.replace("\n", line_end).encode(encoding))
            assert files.read_text(path) == text, (text, line_end)
    assert not caplog.records


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("a café", "cp1252"),
        ("Größe: “groß” – 5 €", "cp1252"),
        ("uma ilustração de um coração", "cp1252"),
        ("рыжая лиса спит на снегу\nкот в шляпе, акварель", "cp1251"),
        ("一只戴帽子的猫，水彩画\n一只在雪地里睡觉的红色狐狸", "gbk"),
        ("帽子をかぶった猫の水彩画\n雪の中で眠っている赤いキツネ", "cp932"),
        ("모자를 쓴 고양이 수채화\n눈 속에서 잠을 자는 붉은 여우", "cp949"),
    ],
    ids=range(7),
)
def test_a_windows_code_page_is_read_with_a_note(caplog, text, encoding):
    assert files.decode_text(text.encode(encoding), "a.txt") == text
    assert "a.txt is not UTF-8" in caplog.text


@pytest.mark.parametrize("text", ["BMW in the rain", "MZ bike", "OTTO’s café", "ID3", "\x1b[1mé"])
def test_text_that_looks_like_a_binary_format_is_text(caplog, text):
    assert files.decode_text(text.encode(), "a.txt") == text
    assert not caplog.records


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["fox", "一只猫\n"])
def test_a_few_characters_of_utf_16_with_no_mark_need_their_encoding_named(text, encoding):
    with pytest.raises(InputError, match="no text file"):
        files.decode_text(text.encode(encoding), "a.txt")
    assert files.decode_text(text.encode(encoding), "a.txt", encoding) == text


def test_the_whole_of_a_long_file_decides_its_encoding():
    text = "a red fox\n" * 50_000 + "a café\n"
    assert files.decode_text(text.encode(), "a.txt") == text


def test_joined_files_lose_each_mark():
    assert files.decode_text("a\n".encode("utf-8-sig") * 2, "a.txt") == "a\na\n"


@pytest.mark.parametrize(
    "data",
    [
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        "一只戴帽子的猫".encode()[:-1],
        "fox".encode("utf-16")[:-1],
        b"a stray NUL\0 in a line of ordinary text\n",
        "a stray NUL\0 in a café, and an even length\n".encode(),
    ],
    ids=range(5),
)
def test_what_is_no_text_is_refused_and_not_garbled(data):
    with pytest.raises(InputError, match=r"a\.txt is no text file"):
        files.decode_text(data, "a.txt")


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "large").write_bytes(bytes(files.MIB + 1))
    for name, cause in {"gone": "no such file", "": "is a folder", "large": "1 MiB"}.items():
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            files.read_text(tmp_path / name, limit=files.MIB)
    with pytest.raises(InputError, match="no valid path"):
        files.read_text(Path("a\0b"))


def test_a_terminal_gets_no_control_sequence():
    text = "\x1b[2Ja\rb\x9b\u202e\udce9 [red] 猫\t👩‍🚀\r\n"
    assert terminal.printable(text) == "\\x1b[2Ja\\rb\\x9b\\u202e\\udce9 [red] 猫\t👩‍🚀\n"
    assert terminal.json_line(["\x1b\x9b猫"]) == '["\\u001b\\u009b猫"]'
