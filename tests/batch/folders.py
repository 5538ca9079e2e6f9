"""Writing prompt files, and looking into batch folders."""

import json
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from emu_gen.media.metadata import read_settings


class Run(NamedTuple):
    out: str
    err: str

    @property
    def report(self):
        return json.loads(self.out)


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_rows(*rows, name="rows.jsonl"):
    return write(name, "".join(f"{json.dumps(row)}\n" for row in rows))


def write_prompts(count):
    return write("rows.txt", "".join(f"picture {number}\n" for number in range(count)))


def write_picture(name, colour="red"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (40, 40), colour).save(name)
    return Path(name)


def contents(folder):
    """Every file, hidden ones too."""
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def stamps(folder):
    """Changes if a picture is written again, even with the same bytes."""
    pictures = Path(folder).glob("*.png")
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in pictures}


def manifest(folder):
    return json.loads(Path(folder, "manifest.json").read_text(encoding="utf-8"))


def seed_of(picture):
    return read_settings(picture).request["seed"]
