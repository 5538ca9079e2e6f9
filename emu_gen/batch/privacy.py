"""Holds what earlier runs stored to this run's `--no-metadata` and `--embed-references`.

A record says under `holds` what its output stores. Those of emu-gen 0.1.0 do not, so their outputs
are opened.
"""

import contextlib
import json
import logging
import os
from pathlib import Path

from emu_gen.batch import thumbnails
from emu_gen.batch.batch import Batch
from emu_gen.batch.folder import BatchFolder
from emu_gen.batch.layouts import REPLACED, BatchItem
from emu_gen.batch.shards import BatchShard
from emu_gen.errors import InputError
from emu_gen.io import files
from emu_gen.tables.paths import is_picture

log = logging.getLogger("emu_gen")

_STORY_REFERENCES = "reference-[0-9].png"


def check_references(batch: Batch) -> None:
    """Warns where finished outputs differ from what is asked. Raises if they hold references that
    `--no-embed-references` forbids."""
    folder, said = batch.folder, set()
    for item in batch.items() if folder.metadata else ():
        asked = item.row.request.embed_references
        if not item.row.references or asked in said or not (folder.output / item.name).exists():
            continue
        # A result whose row has changed still counts as a leak, since it moves to `replaced/`.
        if _holds_references(folder, item) == bool(asked) or (asked and not folder.is_done(item)):
            continue
        said.add(asked)
        results = f"{folder.output} has earlier results, such as {item.name},"
        if asked:
            log.warning("%s that hold no references. Delete them to have them made again.", results)
            continue
        cause = (
            f"{results} whose references anyone who gets the folder can recover. Add "
            "--no-metadata to remove those with the settings"
        )
        if asked is False:
            raise InputError(f"{cause}, or choose another folder.")
        log.warning("%s, or --embed-references to keep them.", cause)


def _holds_references(folder: BatchFolder, item: BatchItem) -> bool:
    record, path = folder.record(item.name) or {}, folder.output / item.name
    if "holds" in record:
        return bool(record["holds"] == "references")
    if thumbnails.are_inside(folder, item.row) or any(path.glob(_STORY_REFERENCES)):
        return True
    from emu_gen.media.metadata import read_settings

    with contextlib.suppress(InputError):  # It is no picture, or has no settings that can be read.
        settings = read_settings(path)
        return settings is not None and any(one.codes for one in settings.references)
    return False


def remove_settings(batch: Batch, shard: BatchShard) -> None:
    """A shard leaves the other shards' outputs alone, because they may be writing them."""
    folder, changed = batch.folder, 0
    recorded, planned = set(folder.recorded_names()), {item.name for item in batch.items()}
    own = {item.name for item in folder.layout.items(shard.of(batch.rows), batch.seed)}
    for name in sorted(recorded - (planned - own)):
        record, path = folder.record(name) or {}, folder.output / name
        if record.get("holds") != "pixels" and os.path.lexists(path):
            is_as_written = path.is_file() and path.stat().st_size == record.get("bytes")
            changed += _clean(batch, path)
            # The record comes last, so that a run that is killed here tries again.
            size = {"bytes": path.stat().st_size} if is_as_written else {}
            folder.replace_record(name, record | size | {"holds": "pixels"})
    changed += _clean(batch, folder.home / REPLACED)
    changed += _delete(batch, thumbnails.of_references(folder, sorted(recorded | planned)))
    if changed:
        log.info("Removed the settings and references of earlier runs: %d files.", changed)


def _clean(batch: Batch, top: Path) -> int:
    """Cleans a file, or all the files in a folder. Returns how many have changed."""
    from emu_gen.media.pictures import read_file
    from emu_gen.media.story import SEGMENTS
    from emu_gen.media.stripping import without_settings

    changed = sum(_remove_story_references(batch, path) for path in sorted(top.rglob(SEGMENTS)))
    for path in sorted(top.rglob("*")) if top.is_dir() else [top]:
        if is_picture(path.name) and path.is_file():
            data = read_file(path)
            if (stripped := without_settings(data, str(path))) != data:
                batch.protect_inputs(path)
                batch.folder.write(path, [stripped])
                changed += 1
    return changed


def _remove_story_references(batch: Batch, segments: Path) -> int:
    from emu_gen.media import story_page
    from emu_gen.media.story import PAGE

    if not (copies := sorted(segments.parent.glob(_STORY_REFERENCES))):
        return 0
    batch.protect_inputs(segments.parent)
    try:
        story = json.loads(files.read_bytes(segments))
        story |= {"references": [], "omitted_references": len(copies)}
        page = story_page.render(story)
    except (ValueError, TypeError, LookupError):
        raise InputError(f"{segments} is damaged. Delete its folder.") from None
    batch.folder.write(segments, [f"{json.dumps(story, ensure_ascii=False, indent=2)}\n".encode()])
    batch.folder.write(segments.with_name(PAGE), [page.encode()])
    return _delete(batch, copies)


def _delete(batch: Batch, paths: list[Path]) -> int:
    for path in paths:
        batch.protect_inputs(path)
        with files.writing(path):
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # The folder goes with its last file.
            path.parent.rmdir()
    return len(paths)
