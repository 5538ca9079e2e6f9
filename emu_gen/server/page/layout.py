"""The page's controls, and what each one calls."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from pathlib import Path
from typing import Any

import gradio as gr

from emu_gen.io import values
from emu_gen.request import MAX_REFERENCES
from emu_gen.server.page import markup
from emu_gen.server.page.studio import Frame, Studio
from emu_gen.server.page.tasks import LABELS, examples_for, guidance_for, shapes
from emu_gen.tasks import SINGLE_IMAGE

_HERE = Path(__file__).parent
# Gradio finds a component's events by looking for their names, in quotes, in its script.
_BUTTONS = """
element.addEventListener('click', (event) => {
    const { action, value } = event.target.dataset;
    if (['edit', 'refer', 'example'].includes(action)) trigger(action, { value });
});
"""
_QUIET: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}


def _html(name: str, value: str = "") -> gr.HTML:
    return gr.HTML(value, js_on_load=_BUTTONS, elem_id=name, apply_default_css=False)


def build(studio: Studio) -> gr.Blocks:
    name = studio.planner.pipeline.checkpoint.name
    with gr.Blocks(title="emu-gen", analytics_enabled=False) as blocks:
        _html("heading", markup.heading(name))
        page = _Page(studio)
        page.connect(blocks)
    # Each running answer holds one of Gradio's slots, and Stop must always find one free.
    blocks.max_threads = studio.worker.capacity + 16
    blocks.state_session_capacity = 2 * blocks.max_threads
    return blocks.queue(default_concurrency_limit=None, max_size=blocks.max_threads, api_open=False)


class _Page:
    def __init__(self, studio: Studio) -> None:
        self._studio = studio
        self._guidance = {task: guidance_for(studio.planner, task) for task in LABELS}
        with gr.Row():
            with gr.Column(scale=2, min_width=340):
                self._add_controls()
            with gr.Column(scale=3, min_width=340):
                self.status = _html("status")
                self.stage = _html("stage", markup.EMPTY_STAGE)
        self.gallery = _html("gallery")
        # The browser keeps the names, so the gallery outlives a reload. They are no secret to it.
        self.names = gr.BrowserState([], storage_key="emu-gen-gallery-1", secret="emu-gen")

    def _add_controls(self) -> None:
        choices = [(label, task) for task, label in LABELS.items()]
        self.task = gr.Radio(choices, value="t2i", label="Task", container=False, elem_id="task")
        self.references = gr.HTML(
            [],
            html_template=(_HERE / "references.html").read_text(encoding="utf-8"),
            js_on_load=(_HERE / "references.js").read_text(encoding="utf-8"),
            apply_default_css=False,
            elem_id="references",
            visible="hidden",
            limit=MAX_REFERENCES,
            message="",
        )
        self.prompt = gr.Textbox(label="Prompt", lines=2, placeholder="Shift+Enter starts")
        self.examples = _html("examples", self._examples("t2i"))
        with gr.Row():
            self.start = gr.Button("Start", variant="primary")
            self.stop = gr.Button("Stop", interactive=False)
        with gr.Row():
            self.shape = gr.Dropdown(
                shapes(), value="", label="Shape or size", allow_custom_value=True, min_width=120
            )
            # Not a number field: a seed has 64 bits, and JavaScript's numbers have 53.
            self.seed = gr.Textbox(label="Seed", placeholder="random", max_lines=1, min_width=120)
            self.pictures = gr.Textbox(
                label="Pictures", placeholder="default", max_lines=1, min_width=90, visible="hidden"
            )
        most = max(10, *self._guidance.values())
        self.guidance = gr.Slider(0, most, self._guidance["t2i"], step=0.1, label="Guidance")
        self.negative = gr.Textbox(label="Negative prompt", placeholder="what to steer away from")

    def connect(self, blocks: gr.Blocks) -> None:
        options = [self.prompt, self.shape, self.seed, self.guidance, self.negative, self.pictures]
        gr.on(
            [self.start.click, self.prompt.submit],
            self._make,
            [self.task, self.references, self.names, *options],
            [self.status, self.stage, self.gallery, self.names, self.start, self.stop],
            **_QUIET,
        )
        self.stop.click(self._stop, **_QUIET)
        by_task = [self.references, self.pictures, self.examples, self.guidance]
        self.task.change(self._show_task, self.task, by_task, **_QUIET)
        self.examples.example(self._use_example, None, self.prompt, **_QUIET)
        both = [self.task, self.references]
        for place in (self.stage, self.gallery):
            place.edit(self._edit, None, [*both, self.prompt, self.shape], **_QUIET)
            place.refer(self._refer, both, both, **_QUIET)
        blocks.load(self._load, self.names, self.gallery, **_QUIET)

    async def _make(
        self, request: gr.Request, task: str, references: Any, names: Any, *given: Any
    ) -> AsyncIterator[tuple[Any, ...]]:
        prompt, shape, seed, guidance, negative, pictures = given
        options = {
            "size" if _is_size(shape) else "aspect": shape,
            "seed": seed,
            "guidance": guidance,
            "negative_prompt": negative,
            "max_images": None if task in SINGLE_IMAGE else pictures,
        }
        options = {k: v for k, v in options.items() if v is not None and str(v).strip()}
        options |= {"task": task, "prompt": prompt or ""}
        references = [] if task == "t2i" else references or []
        earlier = self._named(names)
        last = Frame("")
        frames = self._studio.make(str(request.session_hash), options, references)
        async with aclosing(frames):
            async for frame in frames:
                yield self._changes(frame, last, earlier)
                last = frame

    def _changes(self, frame: Frame, last: Frame, earlier: list[str]) -> tuple[Any, ...]:
        stage = gr.skip() if frame.stage in (None, last.stage) else frame.stage
        gallery: list[Any] = [gr.skip(), gr.skip()]
        if frame.made != last.made:
            kept = self._studio.kept([*reversed(frame.made), *earlier])
            gallery = [markup.gallery(kept), [name for name, _ in kept]]
        buttons = [gr.update(interactive=not frame.running), gr.update(interactive=frame.running)]
        return frame.status, stage, *gallery, *buttons

    async def _stop(self, request: gr.Request) -> None:
        self._studio.stop(str(request.session_hash))

    async def _load(self, names: Any) -> str:
        return markup.gallery(self._studio.kept(names))

    def _examples(self, task: str) -> str:
        return markup.examples(examples_for(self._studio.planner.pipeline.checkpoint, task))

    async def _show_task(self, task: str) -> tuple[Any, ...]:
        return (
            gr.update(visible="hidden" if task == "t2i" else True),
            gr.update(visible="hidden" if task in SINGLE_IMAGE else True),
            self._examples(task),
            self._guidance[task],
        )

    async def _use_example(self, event: gr.EventData) -> str:
        return str(event.value)

    def _named(self, names: Any) -> list[str]:
        return [name for name, _ in self._studio.kept(names)]

    async def _edit(self, event: gr.EventData) -> tuple[Any, ...]:
        if not (names := self._named([event.value])):
            raise gr.Error("The server no longer has this picture.", print_exception=False)
        return "x2i", names, "", ""

    async def _refer(self, task: str, references: Any, event: gr.EventData) -> tuple[Any, ...]:
        names = self._named([*(references or []), event.value])
        if len(names) > MAX_REFERENCES:
            raise gr.Error(f"The limit is {MAX_REFERENCES} references.", print_exception=False)
        return "x2i" if task == "t2i" else task, names


def _is_size(shape: Any) -> bool:
    """`1920x1080` is a size, and `16x9` a shape."""
    try:
        return ":" not in str(shape) and min(values.size(shape)) >= 32
    except ValueError:
        return False
