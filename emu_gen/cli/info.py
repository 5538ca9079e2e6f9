"""`emu-gen info`: the settings that a picture carries."""

import argparse
from typing import Any

from emu_gen.cli import streams
from emu_gen.errors import InputError
from emu_gen.io.terminal import json_line, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("picture", metavar="PICTURE")
    parser.add_argument("--json", action="store_true", help="one JSON object on standard output")


def run(args: argparse.Namespace) -> int:
    from emu_gen.media.metadata import is_unaltered, read_settings
    from emu_gen.media.pictures import opened

    path = streams.input_path(args.picture)
    with opened(path) as picture:
        settings = read_settings(picture, name=str(path))
        if settings is None:
            raise InputError(
                f"{path} holds no emu-gen settings. It was made elsewhere or with --no-metadata, "
                "or an editor or an upload removed them."
            )
        codes = "none" if not settings.codes else "usable" if is_unaltered(picture) else "stale"
    report = {
        "request": settings.request,
        "model": settings.model,
        "grid": settings.grid,
        "index": settings.index,
        "references": [
            {"grid": one.grid, "digest": one.digest, "embedded": bool(one.codes)}
            for one in settings.references
        ],
        "codes": codes,
        **({"mask": True} if settings.mask else {}),
        **({} if settings.can_replay else {"replay": False}),
    }
    print(json_line(report) if args.json else _table(report))
    return 0


def _reference(entry: dict[str, Any]) -> str:
    kept = "embedded: anyone can decode it from this file" if entry["embedded"] else "not embedded"
    return f"{entry['grid']}, {kept}"


def _table(report: dict[str, Any]) -> str:
    from emu_gen.media.settings import describe_adapters

    codes = {
        "usable": "stored, and an edit uses them",
        "stale": "stored, but the picture was altered, so an edit encodes it afresh",
        "none": "not stored",
    }
    request = dict(report["request"])
    model = report["model"] | {"lora": describe_adapters(report["model"]) or None}
    if isinstance(request.get("size"), list):
        request["size"] = "x".join(map(str, request["size"]))  # as --size takes it
    rows = [
        *request.items(),
        *(("model" if key == "name" else key, value) for key, value in model.items()),
        ("grid", f"{report['grid']} (rows*columns)"),
        ("picture", f"{report['index'] + 1} of its answer" if report["index"] else None),
        ("references", "\n".join(map(_reference, report["references"])) or None),
        ("mask", "stored" if "mask" in report else None),
        ("codes", codes[report["codes"]]),
        (
            "replay",
            "impossible: the logits processor is not stored" if "replay" in report else None,
        ),
    ]
    shown = [(key.replace("_", "-"), str(value)) for key, value in rows if value is not None]
    width = max(len(key) for key, _ in shown) + 2
    lines = [key.ljust(width) + value.replace("\n", "\n" + " " * width) for key, value in shown]
    return printable("\n".join(lines))
