"""The contact sheet: one page with no script, which shows the pictures themselves as they scroll
into view, so that no thumbnail is needed."""

from collections import Counter
from collections.abc import Iterable, Iterator
from html import escape
from typing import Any
from urllib.parse import quote

_STYLE = """
:root { color-scheme: light dark; --fault: light-dark(#b3261e, #ff9a90); }
body { font: .9375rem/1.4 system-ui, sans-serif; margin: 1.5rem; }
h1 { font-size: 1.375rem; margin: 0; overflow-wrap: anywhere; }
header p { margin: .25rem 0; }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(13rem, 1fr));
       gap: 1.25rem 1rem; margin-top: 1.25rem; }
figure { margin: 0; content-visibility: auto; contain-intrinsic-size: auto 13rem auto 18rem; }
.tile { display: block; box-sizing: border-box; width: 100%; aspect-ratio: 1; overflow: auto;
        background: #8882; border-radius: .25rem; color: inherit; text-decoration: none; }
.tile img { display: block; width: 100%; aspect-ratio: 1; object-fit: contain; }
.tile p { margin: .75rem; }
p { white-space: pre-wrap; overflow-wrap: anywhere; }
figcaption p { margin: .375rem 0 0; max-height: 5.6em; overflow: auto; }
small { opacity: .7; overflow-wrap: anywhere; }
.failed .tile { color: var(--fault); border: 1px solid; }
.missing .tile { background: none; border: 1px dashed #888; }
body:has(#open:checked) .done { display: none; }
"""


def render(
    title: str,
    summary: dict[str, Any],
    counts: Counter[str],
    pictures: str,
    entries: Iterable[dict[str, Any]],
) -> Iterator[str]:
    """`entries` are the manifest's, and `pictures` leads from the page to their folder."""
    facts = [f"{counts['done']:,} of {counts.total():,} done"]
    facts += [f"{counts[status]:,} {status}" for status in ("failed", "missing") if counts[status]]
    facts += [f"model {summary['model']}", f"seed {summary['seed']}"]
    switch = '<label><input type="checkbox" id="open"> Only what is not done</label>'
    yield (
        '<!doctype html>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title>\n<style>{_STYLE}</style>\n"
        f"<header><h1>{escape(title)}</h1><p>{escape(' · '.join(facts))}</p>"
        f"{switch if counts['done'] < counts.total() else ''}</header>\n<main>\n"
    )
    for entry in entries:
        details = [entry["path"], f"seed {entry['seed']}"]
        if entry["task"] != "t2i":
            details.append(" of ".join(filter(None, [entry["task"], _references(entry)])))
        yield (
            f'<figure class="{entry["status"]}">{_tile(entry, pictures)}<figcaption>'
            f"{_text(entry['prompt'])}<small>{escape(' · '.join(details))}</small>"
            "</figcaption></figure>\n"
        )
    yield "</main>\n"


def _references(entry: dict[str, Any]) -> str:
    return ", ".join(entry.get("references", []))


def _text(text: str) -> str:
    return f'<p dir="auto">{escape(text)}</p>'


def _tile(entry: dict[str, Any], pictures: str) -> str:
    if entry["status"] != "done":
        words = f"Failed: {entry['error']}" if "error" in entry else "Not made yet."
        return f'<div class="tile">{_text(words)}</div>'
    link = shown = quote(f"{pictures}/{entry['path']}".removeprefix("./"), errors="surrogateescape")
    if "files" in entry:  # a story: its first picture leads to its page
        link, shown = f"{link}/{entry['files'][-1]}", f"{link}/{entry['files'][0]}"
    inside = _text("".join(entry.get("text", []))[:500])
    if "size" in entry:
        inside = f'<img src="{shown}" loading="lazy" alt="{escape(entry["path"])}">'
    return f'<a class="tile" href="{link}">{inside}</a>'
