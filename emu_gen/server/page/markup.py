"""The page's HTML. Every word of a user or of the model goes through `escape`."""

import base64
from collections.abc import Iterable, Sequence
from html import escape

from emu_gen.pipeline import Rows
from emu_gen.server.page.shelf import Item, as_jpeg
from emu_gen.server.previews import PartialImage
from emu_gen.sizes import Grid

_REASONING = {"global_cot": "Reasoning about the answer", "image_cot": "Reasoning about a picture"}

EMPTY_STAGE = '<div class="empty">Your picture appears here, row by row.</div>'


def status(line: str, done: float | None = None, notes: Iterable[str] = ()) -> str:
    bar = "" if done is None else f'<progress value="{done:.3f}"></progress>'
    said = "".join(f'<p class="note">{escape(note)}</p>' for note in notes)
    return f'<p role="status">{escape(line)}</p>{bar}{said}'


def failure(message: str) -> str:
    return f'<p role="alert">{escape(message)}</p>'


def prompt(text: str) -> str:
    return f'<h3 dir="auto">{escape(text)}</h3>'


def passage(kind: str, text: str) -> str:
    words = f'<p dir="auto">{escape(text.strip())}</p>'
    if kind not in _REASONING:
        return words
    return f"<details><summary>{_REASONING[kind]}</summary>{words}</details>"


def rows_so_far(partial: PartialImage) -> str:
    data = base64.b64encode(as_jpeg(partial.image)).decode()
    return f'<img alt="The rows so far" src="data:image/jpeg;base64,{data}">'


def canvas(at: Rows, preview: str) -> str:
    """A frame of the picture's shape. Finished rows are shaded until `preview`, HTML, has them."""
    style = f"--shape:{at.grid.columns / at.grid.rows:.4f};--done:{at.rows / at.grid.rows:.1%}"
    return f'<div class="frame canvas" style="{style}">{preview}</div>'


def picture(name: str, item: Item, grid: Grid) -> str:
    return (
        f'<figure><img class="frame" style="--shape:{grid.columns / grid.rows:.4f}" '
        f'src="page/pictures/{name}" alt="{escape(item.caption)}">{_actions(name, item)}</figure>'
    )


def gallery(items: Sequence[tuple[str, Item]]) -> str:
    cards = [
        f'<figure><a href="page/pictures/{name}" target="_blank" title="{escape(item.caption)}">'
        f'<img src="page/pictures/{name}?small" alt="{escape(item.caption)}"></a>'
        f'<figcaption dir="auto">{escape(item.caption)}</figcaption>{_actions(name, item)}</figure>'
        for name, item in items
    ]
    return f'<h2>Gallery</h2><div class="cards">{"".join(cards)}</div>' if cards else ""


def _actions(name: str, item: Item) -> str:
    return (
        f'<div class="actions"><button data-action="edit" data-value="{name}">Edit this</button>'
        f'<button data-action="refer" data-value="{name}">Add as reference</button>'
        f'<a href="page/pictures/{name}" download="{item.file_name}">Download</a></div>'
    )


def examples(prompts: Iterable[str]) -> str:
    return "".join(
        f'<button data-action="example" data-value="{text}" dir="auto">{text}</button>'
        for text in map(escape, prompts)
    )


def heading(model: str) -> str:
    return f"<h1>emu-gen <small>{escape(model)}</small></h1>"
