"""The contact sheet: one page with no script, which loads pictures as they scroll into view."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from html import escape
from typing import Any, TypeAlias
from urllib.parse import quote

from emu_gen.batch.identity import name_adapters

Entry: TypeAlias = dict[str, Any]  # an item of the manifest

_STYLE = """
:root { color-scheme: light dark; --fault: light-dark(#b3261e, #ff9a90); }
body { font: .9375rem/1.4 system-ui, sans-serif; margin: 1.5rem; }
h1 { font-size: 1.375rem; margin: 0; overflow-wrap: anywhere; }
header p { margin: .25rem 0; }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(13rem, 1fr));
       gap: 1.25rem 1rem; margin-top: 1.25rem; }
figure { margin: 0; content-visibility: auto; contain-intrinsic-size: auto 13rem auto 18rem; }
.tile { display: block; box-sizing: border-box; width: 100%; aspect-ratio: 1; overflow: auto;
        background: #8882; border: 1px solid #8886; border-radius: .25rem; color: inherit;
        text-decoration: none; }
.tile img { display: block; width: 100%; aspect-ratio: 1; object-fit: contain; }
.tile p { margin: .75rem; }
p { white-space: pre-wrap; overflow-wrap: anywhere; }
figcaption p { margin: .375rem 0 0; max-height: 5.6em; overflow: auto; }
small { opacity: .7; overflow-wrap: anywhere; }
.failed .result { color: var(--fault); border: 1px solid; }
.missing .result { background: none; border: 1px dashed #888; }
body:has(#open:checked) main > .done { display: none; }
.pair { display: grid; grid-template-columns: 1fr 1fr; gap: .25rem; }
.sources { display: grid; grid-template-columns: 1fr; gap: .25rem; align-content: start; }
.sources:has(.tile + .tile) { grid-template-columns: 1fr 1fr; }
@media (min-width: 32rem) { figure:has(.pair) { grid-column: span 2; } }
section { grid-column: 1 / -1; min-width: 0; }
section > p { margin: 0; font-weight: 600; }
.sweep { display: flex; gap: 1rem; align-items: start; overflow-x: auto; }
@media (max-width: 40rem) { .sweep { flex-direction: column; gap: 0; } }
.sweep td .tile, .sweep .sources { width: 11rem; flex: none; }
.sweep td { padding: 0 0 .375rem; width: 11rem; vertical-align: top; }
.sweep > div > p { margin: .375rem 0; text-align: center; }
.sweep table { border-spacing: .25rem; }
.sweep th { font-weight: 500; padding: .125rem .25rem; max-width: 10.5rem; }
.sweep th p { margin: 0; overflow-wrap: break-word; }
.sweep th[scope=row] { text-align: right; min-width: 6rem; }
"""


def render(
    title: str,
    summary: dict[str, Any],
    counts: Counter[str],
    pictures: str,
    entries: Iterable[Entry],
) -> Iterator[str]:
    """`pictures` leads from the page to the folder of the results."""
    facts = [f"{counts['done']:,} of {counts.total():,} done"]
    facts += [f"{counts[status]:,} {status}" for status in ("failed", "missing") if counts[status]]
    facts += [f"model {summary['model']}"]
    facts += [f"adapters {name_adapters(summary)}"] if "lora" in summary else []
    switch = '<label><input type="checkbox" id="open"> Only what is not done</label>'
    yield (
        '<!doctype html>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title>\n<style>{_STYLE}</style>\n"
        f"<header><h1>{escape(title)}</h1><p>{escape(' · '.join(facts))}</p>"
        f"{switch if counts['done'] < counts.total() else ''}</header>\n<main>\n"
    )
    for _, group in itertools.groupby(entries, lambda entry: entry["row"]):
        row = list(group)
        if "varied" in row[0]:
            yield _sweep(row, pictures)
        else:
            yield from (_figure(entry, pictures) for entry in row)
    yield "</main>\n"


def _figure(entry: Entry, pictures: str) -> str:
    tiles = _result(entry, pictures)
    if "thumbnails" in entry:
        tiles = f'<div class="pair">{_sources(entry)}{tiles}</div>'
    return (
        f'<figure class="{entry["status"]}">{tiles}<figcaption>{_text(entry["prompt"])}'
        f"{_details(entry, entry['path'], *_own_facts(entry))}</figcaption></figure>\n"
    )


def _sweep(entries: list[Entry], pictures: str) -> str:
    """One prompt row as a table. The last varied option runs across, and the others down."""
    first = entries[0]
    *down, across = first["varied"]
    has_samples = any(entry["sample"] for entry in entries)
    lines: dict[tuple[str, ...], list[Entry]] = {}
    for entry in entries:
        labels = [_label(entry, option) for option in down]
        labels += [f"answer {entry['sample'] + 1}"] if has_samples else []
        lines.setdefault(tuple(labels), []).append(entry)
    has_side = bool(down or has_samples)
    top = "".join(_heading("col", [_label(one, across)]) for one in next(iter(lines.values())))
    table = [f"<tr>{'<td></td>' if has_side else ''}{top}</tr>"]
    for side, line in lines.items():
        cells = "".join(
            f'<td class="{one["status"]}">{_result(one, pictures)}{_small(_own_facts(one))}</td>'
            for one in line
        )
        table.append(f"<tr>{_heading('row', side) if has_side else ''}{cells}</tr>")
    name = first.get("id", f"row {first['row']}")
    status = "done" if all(entry["status"] == "done" for entry in entries) else "open"
    prompt = "" if "prompt" in first["varied"] else _text(first["prompt"])
    sources = f"<div>{_text('source')}{_sources(first)}</div>" if "thumbnails" in first else ""
    rows = "\n".join(table)
    return (
        f'<section class="{status}">{prompt}{_details(first, name)}'
        f'<div class="sweep">{sources}<table>\n{rows}\n</table></div></section>\n'
    )


def _label(entry: Entry, option: str) -> str:
    return f"{option} = {entry['varied'][option] or '(empty)'}"


def _heading(scope: str, labels: Iterable[str]) -> str:
    return f'<th scope="{scope}">{"".join(map(_text, labels))}</th>'


def _details(entry: Entry, *facts: str) -> str:
    if entry["task"] != "t2i":
        references = ", ".join(entry.get("references", []))
        facts += (" of ".join(filter(None, [entry["task"], references])),)
    if "mask" in entry:
        facts += (f"mask {entry['mask']}",)
    return _small(facts)


def _own_facts(entry: Entry) -> list[str]:
    """The seed and the score of one answer. A DPG-Bench grid has four of each."""
    facts = [
        f"seeds {', '.join(map(str, entry['seeds']))}"
        if "seeds" in entry
        else f"seed {entry['seed']}"
    ]
    if (score := entry.get("logprob")) is not None:
        scores = score if isinstance(score, list) else [score]
        facts.append(f"logprob {', '.join(f'{one:,.2f}' for one in scores)}")
    return facts


def _small(facts: Iterable[str]) -> str:
    return f"<small>{escape(' · '.join(facts))}</small>"


def _text(text: str) -> str:
    return f'<p dir="auto">{escape(text)}</p>'


def _image(address: str, description: str) -> str:
    return f'<img src="{address}" loading="lazy" alt="{escape(description)}">'


def _sources(entry: Entry) -> str:
    tiles = []
    for address in entry["thumbnails"]:  # A browser shows the description if the file is not there.
        description = "source, kept outside this folder" if address.startswith("../") else "source"
        tiles.append(f'<div class="tile">{_image(address, description)}</div>')
    return f'<div class="sources">{"".join(tiles)}</div>'


def _result(entry: Entry, pictures: str) -> str:
    if entry["status"] != "done":
        words = f"Failed: {entry['error']}" if "error" in entry else "Not made yet."
        return f'<div class="tile result">{_text(words)}</div>'
    link = shown = quote(f"{pictures}/{entry['path']}".removeprefix("./"), errors="surrogateescape")
    if "files" in entry:  # a story: its first picture leads to its page
        link, shown = f"{link}/{entry['files'][-1]}", f"{link}/{entry['files'][0]}"
    inside = _text("".join(entry.get("text", []))[:500])
    if "size" in entry:
        inside = _image(entry.get("result_thumbnail", shown), entry["path"])
    return f'<a class="tile result" href="{link}">{inside}</a>'
