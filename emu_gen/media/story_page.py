"""The page of a story folder. It has no script and loads nothing but the pictures beside it."""

from html import escape
from typing import Any

MARK = '<meta name="generator" content="emu-gen story">'

ENDINGS = {  # `segments.json` has the key, for programs, and the page has the words
    "complete": "the answer is complete",
    "max_images": "it reached the limit on pictures",
    "max_text_tokens": "it reached the limit on text",
    "context": "the context has no room for more",
    "interrupted": "it was interrupted",
    "failed": "it failed",
    "end_of_file": "the file ends here",
    "cut_off": "the file is cut off",
}

_REASONING = {"global_cot": "Reasoning about the answer", "image_cot": "Reasoning about a picture"}
_STYLE = """
:root { color-scheme: light dark; }
body { font: 1.125rem/1.6 system-ui, sans-serif; max-width: 45rem; margin: 2rem auto;
       padding: 0 1rem; }
h1 { font-size: 1.5rem; line-height: 1.3; }
h1.long { font-size: 1.125rem; }
h1, p { white-space: pre-wrap; overflow-wrap: anywhere; }
header { border-bottom: 1px solid #8886; margin-bottom: 1.5rem; padding-bottom: 1rem; }
header img { height: 8rem; width: auto; max-width: 100%; object-fit: contain;
             margin-right: .5rem; }
main img { display: block; max-width: 100%; height: auto; margin: 1rem 0; }
img { border-radius: .25rem; outline: 1px solid #8884; }
details { border-left: 3px solid #8886; padding-left: .75rem; margin: 1rem 0; }
summary { cursor: pointer; }
details, footer { font-size: .9rem; opacity: .75; }
footer { border-top: 1px solid #8886; margin-top: 2rem; padding-top: .5rem; }
"""


def render(record: dict[str, Any]) -> str:
    """`record` is the content of `segments.json`."""
    prompt = record["prompt"].strip() or "Story"
    references = [_image(one, f"Reference {n}") for n, one in enumerate(record["references"], 1)]
    body, pictures = [], 0
    for segment in record["segments"]:
        if segment["type"] == "image":
            pictures += 1
            body.append(_image(segment, f"Picture {pictures}"))
            continue
        text = f'<p dir="auto">{escape(segment["text"].strip())}</p>'
        if label := _REASONING.get(segment["type"]):
            text = f"<details><summary>{label}</summary>{text}</details>"
        body.append(text)
    ended = ENDINGS.get(record["ended"], record["ended"])
    footer = f"Ended: {escape(ended)}" if ended else "Not finished."
    if "seed" in record:
        footer += f"<br>Seed: {record['seed']}"
    lines = [
        "<!doctype html>",
        '<meta charset="utf-8">',
        MARK,
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(prompt[:80])}</title>",
        f"<style>{_STYLE}</style>",
        "<header>",
        f'<h1 dir="auto" class="{"long" if len(prompt) > 120 else ""}">{escape(prompt)}</h1>',
        *references,
        "</header>",
        "<main>",
        *body,
        "</main>",
        f"<footer>{footer}</footer>",
    ]
    return "\n".join(lines) + "\n"


def _image(entry: dict[str, Any], label: str) -> str:
    width, height = entry["size"]
    return f'<img src="{escape(entry["file"])}" width="{width}" height="{height}" alt="{label}">'
