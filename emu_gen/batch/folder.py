"""The output folder, which any number of processes may write at once with no lock.

Each item has a record of its own, `.emu-gen/items/NAME.json`, and only the process that makes the
item writes either. The record goes first and the item is renamed into place after it, so a file
that is there is whole and is the one that its record describes, wherever a run was killed.
"""

import contextlib
import errno
import filecmp
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote, unquote

from emu_gen.batch.layouts import FAILED, REPLACED, BatchItem, OutputLayout
from emu_gen.batch.rows import PromptRow
from emu_gen.errors import EmuError, InputError
from emu_gen.io import files, windows

VERSION = 1  # raised only where an older release would misread the folder; new keys are ignored
STATE_FOLDER = ".emu-gen"
Record = dict[str, Any]
# What an output stores. Each includes those before it.
Holds = Literal["pixels", "settings", "references"]

_PROBE = ".probe"  # the name used to test that a folder can be written


@dataclass(frozen=True)
class BatchFolder:
    output: Path
    layout: OutputLayout
    metadata: bool = True  # whether this run stores settings in pictures

    @property
    def home(self) -> Path:
        return self.layout.home(self.output)

    @property
    def header_file(self) -> Path:
        return self.home / STATE_FOLDER / "batch.json"

    def holds(self, row: PromptRow) -> Holds:
        """What this run stores in the row's outputs."""
        if not self.metadata:
            return "pixels"
        return "references" if row.references and row.request.embed_references else "settings"

    def read_header(self) -> Record | None:
        path = self.header_file
        if not os.path.lexists(path):
            return None
        try:
            header: Record = json.loads(files.read_bytes(path))
            if header["version"] > VERSION:
                raise InputError(
                    f"{self.output} is a batch of format version {header['version']}, and this "
                    f"release reads up to version {VERSION}. Upgrade emu-gen."
                )
            model = header["model"]
            if type(header["seed"]) is not int or not {"name", "weights"} <= model.keys():
                raise ValueError
            if not all({"name", "digest", "scale"} <= one.keys() for one in model.get("lora", [])):
                raise ValueError
            if header["layout"] != self.layout.name:
                raise InputError(
                    f"{self.output} has the {header['layout']} layout. Give --layout "
                    f"{header['layout']}, or choose another folder."
                )
        except (ValueError, TypeError, LookupError, AttributeError):
            raise InputError(
                f"{path} is damaged. Delete it, and give the batch's --seed to resume."
            ) from None
        return header

    def create(self, seed: int, model: Record) -> Record:
        """Returns the header. Processes that start together all get that of the first."""
        state = self.home / STATE_FOLDER
        if not state.exists():
            # Renaming a folder onto one that has files fails, on network disks too.
            draft = state.with_name(f"{STATE_FOLDER}-{secrets.token_hex(8)}")
            files.check_writable(self.home / _PROBE, create=True)
            try:
                files.write_whole(draft / self.header_file.name, self._header(seed, model))
                with contextlib.suppress(OSError):
                    windows.when_free(lambda: draft.rename(state))
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        return self.read_header() or self.write_header(seed, model)

    def write_header(self, seed: int, model: Record) -> Record:
        files.write_whole(self.header_file, data := self._header(seed, model))
        return dict(json.loads(data))

    def _header(self, seed: int, model: Record) -> bytes:
        header = {"format": "emu-gen batch", "version": VERSION, "layout": self.layout.name}
        header |= {"seed": seed, "model": model, "mask_padding": self.mask_padding()}
        return json.dumps(header, indent=2).encode() + b"\n"

    def mask_padding(self) -> str:
        """For rows that give none. emu-gen 0.1.0 always showed the model the whole picture, and a
        batch that it began goes on in that way."""
        header = self.read_header()
        return "auto" if header is None or header.get("mask_padding") == "auto" else "all"

    def with_stored_names(self) -> "BatchFolder":
        """emu-gen 0.1.0 also wrote names that Windows cannot hold. Such a batch keeps them."""
        if windows.IS_WINDOWS or all(windows.portable_name(n) == n for n in self.recorded_names()):
            return self
        return replace(self, layout=replace(self.layout, portable=False))

    def check_present(self) -> None:
        """Without this, writing would create a removed folder again, with a part of the batch."""
        if not os.path.lexists(self.header_file):
            raise EmuError(
                f"{self.home} is gone: it was removed or moved while the batch ran. If it was "
                "moved, give its new place as -o to resume."
            )

    def check_writable(self) -> None:
        for folder in (self.output, self.home / STATE_FOLDER):
            files.check_writable(folder / _PROBE, create=True)

    def _record_file(self, name: str) -> Path:
        flat = name.replace("%", quote("%")).replace("/", quote("/", safe=""))
        return self.home / STATE_FOLDER / "items" / f"{flat}.json"

    def recorded_names(self) -> Iterator[str]:
        with (
            contextlib.suppress(OSError),  # `record` or `check_writable` names the cause.
            os.scandir(self.home / STATE_FOLDER / "items") as it,
        ):
            yield from (unquote(one.name[:-5]) for one in it if one.name.endswith(".json"))

    def record(self, name: str) -> Record | None:
        """None if there is none. A damaged record is empty, so its item is made again."""
        path = self._record_file(name)
        try:
            windows.check_path(path)  # the item's longest, so the batch is refused before it starts
            record = json.loads(windows.when_free(path.read_bytes))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except ValueError:
            return {}
        return record if isinstance(record, dict) else {}

    def state(self, item: BatchItem) -> Record:
        """The item's record, with a `status` of done, failed or missing."""
        record = self.record(item.name) or {}
        if item.matches(record):
            status = record.get("status")
            if status == "failed" or (status == "done" and self._is_whole(item.name, record)):
                return record
        return {"status": "missing"}

    def is_done(self, item: BatchItem) -> bool:
        return bool(self.state(item)["status"] == "done")

    def _is_whole(self, name: str, record: Record) -> bool:
        path = self.output / name
        try:
            if "files" in record:
                return all((path / file).exists() for file in record["files"])
            if path.stat().st_size == record.get("bytes") or path.suffix == ".txt":
                return True
            from emu_gen.media.pictures import open_picture

            open_picture(path)  # a retouched picture is kept, and a truncated one raises
        except (OSError, InputError):
            return False
        return True

    def begin(self, item: BatchItem) -> None:
        """Empties a story's folder, and records the story as unfinished."""
        record = self.record(item.name) or {}
        if record.get("digest") == item.digest and record.get("status") in ("begun", "failed"):
            shutil.rmtree(self.output / item.name, ignore_errors=True)  # about to be made again
        self.set_aside(item.name)
        self.write_record(item, {"status": "begun"})

    def save(self, item: BatchItem, data: bytes, facts: Record) -> None:
        self.set_aside(item.name)
        self.write_record(item, {"status": "done", "bytes": len(data)} | facts)
        self.write_companion(item)
        self.write(self.output / item.name, [data])

    def fail(self, item: BatchItem, cause: str, tokens: list[int]) -> None:
        if self.is_done(item):  # by the same command, running elsewhere
            return
        record = {"status": "failed", "error": cause}
        if tokens:
            record["tokens_file"] = self.save_tokens(item, tokens)
        stored = self.record(item.name) or {}
        if (stored.get("digest"), stored.get("status")) != (item.digest, "begun"):
            self.set_aside(item.name)  # an earlier result. The beginning of this story stays
        self.write_record(item, record)

    def save_tokens(self, item: BatchItem, tokens: list[int]) -> str:
        """For an item that failed or was stopped. Returns the file's path from the manifest."""
        name = f"{FAILED}/{self._record_file(item.name).name}"
        self.write(self.home / name, [json.dumps(tokens).encode()])
        return name

    def write_record(self, item: BatchItem, record: Record) -> None:
        head: Record = {"digest": item.digest}
        if record["status"] == "done":
            head["holds"] = self.holds(item.row)
        if item.row.id and item.row.request.seed is None:
            head["offset"] = item.row.offset  # see `batch.seeds`
        self.replace_record(item.name, head | record)
        if record["status"] == "done":
            with contextlib.suppress(OSError):
                (self.home / FAILED / self._record_file(item.name).name).unlink()
                (self.home / FAILED).rmdir()

    def replace_record(self, name: str, record: Record) -> None:
        self.write(self._record_file(name), [json.dumps(record).encode(), b"\n"])

    def write_companion(self, item: BatchItem) -> None:
        if companion := self.layout.companion(item):
            path = self.output / companion.name
            with contextlib.suppress(OSError):
                if path.read_bytes() == companion.content:
                    return
            self.write(path, [companion.content])

    def set_aside(self, name: str) -> None:
        """Moves an output to `replaced/`, under a name that is free there."""
        path = self.output / name
        if not os.path.lexists(path):
            return
        # Another shard may move it first.
        with files.writing(path), contextlib.suppress(FileNotFoundError):
            target, number = self.home / REPLACED / name, 1
            while os.path.lexists(target):
                number += 1
                target = target.with_name(f"{path.stem}~{number}{path.suffix}")
            target.parent.mkdir(parents=True, exist_ok=True)
            windows.when_free(lambda: shutil.move(path, target))

    def forget(self, name: str) -> None:
        self.set_aside(name)
        self._record_file(name).unlink(missing_ok=True)
        if self.layout.name == "geneval":  # its scorer stops at a row's folder with no samples
            samples = (self.output / name).parent
            with contextlib.suppress(OSError):
                samples.rmdir()
                self.set_aside(f"{samples.parent.name}/metadata.jsonl")
                samples.parent.rmdir()

    def write(self, path: Path, parts: Iterable[bytes]) -> None:
        """Writes atomically, through a partial file in the hidden folder. A file that already
        has this content is left untouched."""
        self.check_present()
        draft = self.home / STATE_FOLDER / files.PARTIAL_FILES.replace("*", secrets.token_hex(8))
        with files.writing(path):
            try:
                with draft.open("wb") as file:
                    file.writelines(parts)
                    file.flush()
                    os.fsync(file.fileno())
                if not (path.is_file() and filecmp.cmp(draft, path, shallow=False)):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    _move(draft, path)
            finally:
                draft.unlink(missing_ok=True)

    def sweep(self, before: float) -> None:
        """Removes the partial files of killed runs that are older than `before`."""
        for path in (self.home / STATE_FOLDER).glob(files.PARTIAL_FILES):
            with contextlib.suppress(OSError):
                if path.stat().st_mtime < before:
                    path.unlink()


def _move(draft: Path, path: Path) -> None:
    try:
        files.rename(draft, path)
    except OSError as error:
        if error.errno != errno.EXDEV:  # the pictures' folder is a mount of its own
            raise
        files.write_whole(path, draft.read_bytes())
