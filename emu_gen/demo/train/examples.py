"""Training sequences, built with the tokenizer and templates that generation uses."""

from dataclasses import dataclass, replace
from random import Random

import numpy as np

from emu_gen.demo import prompts
from emu_gen.demo.prompts import Drawing, Edit
from emu_gen.demo.scenes import CELL, COLOURS, KINDS, SIDE, Scene, Size, lay_out, scatter
from emu_gen.demo.train.codes import Codes
from emu_gen.families import Family, emu35
from emu_gen.stream.tokenizer import Tokenizer

SQUARE = (SIDE, SIDE)
# What 4:3, 3:2 and 16:9, lying and standing, come to at the demo's area.
OBLONGS = ((144, 112), (112, 144), (160, 112), (96, 160), (176, 96), (96, 176))
TEMPLATE_WORDS = "You| are| helpful| assistant| for| task| story| USER| ASSISTANT"


def text_table() -> dict[bytes, int]:
    """All bytes, and every prefix of every word, so that merging reaches each word as one id."""
    words = [*TEMPLATE_WORDS.split("|"), *(f" {word}" for word in prompts.WORDS)]
    words += ["make", "remove", "what"]  # these follow a picture, with no space
    tokens = [bytes([(byte + 33) % 256]) for byte in range(256)]  # ASCII as in Emu3.5's table
    tokens += [word[:end].encode() for word in words for end in range(2, len(word) + 1)]
    return {token: rank for rank, token in enumerate(dict.fromkeys(tokens))}


@dataclass(frozen=True)
class DemoExample:
    """The model reads `prompt` and `shown`, and is scored on `answer`.

    `shown` is usually the answer itself. But then only a shape's first code needs the prompt, and
    the rest follow their neighbours. Showing a decoy in other colours makes every code need it.
    """

    prompt: tuple[int, ...]
    answer: tuple[int, ...]
    shown: tuple[int, ...]
    conditional: bool
    hints: tuple[tuple[int, ...], ...] = ()  # for the answer's last tokens; see `_with_hints`


class Examples:
    """An endless, seeded supply. No held-out prompt is in it, as a request or as an answer."""

    def __init__(self, codes: Codes, random: Random, family: Family = emu35.IMAGE) -> None:
        self.codes, self.random, self.family = codes, random, family
        self.tokenizer = Tokenizer(text_table())
        self.vocabulary = self.tokenizer.vocabulary(codes.size)
        self.pairs = [pair for pair in prompts.PAIRS if not prompts.is_held_out(pair)]
        self.edits = [edit for edit in prompts.EDITS if not prompts.is_held_out(edit)]
        # The short forms are few, but they are what most people type.
        self.edit_weights = [
            (1 if edit.old_colour else 6) * (1 if edit.new_colour else 2) for edit in self.edits
        ]

    def scene_for(self, drawing: Drawing, size: Size) -> Scene:
        return lay_out(drawing.things, drawing.relation, size, self.random)

    def drawing(self, size: Size) -> DemoExample:
        drawing = self._some_drawing()
        scene = self.scene_for(drawing, size)
        text = str(drawing)
        if self.random.random() < 0.1:
            text = " ".join(word for word in text.split() if word != "a")
        answer = self._image(scene, size)
        if self.random.random() < 0.2:
            return self._example("t2i", None, [], answer)
        decoy = self._image(self._recolour(scene), size) if self.random.random() < 0.3 else None
        return self._example("t2i", text, [], answer, decoy)

    def edit(self, size: Size) -> DemoExample:
        edit = self._some_edit()
        count = self.random.choice((1, 2, 2, 2))
        if self.random.random() < 0.08:  # perhaps nothing that the edit names, perhaps two
            things = self.random.choices(prompts.THINGS, k=count)
        else:
            things = edit.subjects(count, self.random)
        scene = self._reference(things, size)
        reference, answer = self._image(scene, size), self._image(edit.apply(scene), size)
        if self.random.random() < 0.15:
            return self._example("x2i", None, reference, answer)
        decoy = None
        if self.random.random() < 0.7:
            kept = tuple(shape for shape in scene if self.random.random() < 0.7)
            decoy = self._image(self._recolour(kept), size)
        example = self._example("x2i", str(edit), reference, answer, decoy)
        return _with_hints(example, edit, reference)

    def question(self, size: Size) -> DemoExample:
        scene = self._reference(list(self._some_drawing().things), size)
        description = prompts.describe(scene)
        if prompts.is_held_out(description):
            return self.question(size)
        answer = self.tokenizer.encode(f" {description}")
        return self._example("ask", prompts.QUESTION, self._image(scene, size), answer)

    def story(self, size: Size) -> DemoExample:
        """The scene asked for, then an edit of the model's choosing and its result."""
        drawing = self._some_drawing()
        scene = self.scene_for(drawing, size)
        while (edit := self._some_edit()).old_colour or edit.apply(scene) in (scene, ()):
            pass
        first, second = self._image(scene, size), self._image(edit.apply(scene), size)
        if self.random.random() < 0.3:  # the unconditional branch is given no text
            return self._example("story", None, [], first + second)
        encode = self.tokenizer.encode
        answer = [*encode(f" {drawing}"), *first, *encode(str(edit)), *second]
        return _with_hints(self._example("story", str(drawing), [], answer), edit, first)

    def _some_drawing(self) -> Drawing:
        return self.random.choice(prompts.SINGLES if self.random.random() < 0.3 else self.pairs)

    def _some_edit(self) -> Edit:
        return self.random.choices(self.edits, self.edit_weights)[0]

    def _recolour(self, scene: Scene) -> Scene:
        return tuple(replace(shape, colour=self.random.choice(COLOURS)) for shape in scene)

    def _reference(self, things: list[tuple[str, str]], size: Size) -> Scene:
        if self.random.random() < 0.75:
            return scatter(things, size, self.random)
        return lay_out(things, self.random.choice(prompts.RELATIONS), size, self.random)

    def _image(self, scene: Scene, size: Size) -> list[int]:
        vocabulary = self.vocabulary
        rows = self.codes.encode(scene, size) + vocabulary.first_code
        body = np.pad(rows, ((0, 0), (0, 1)), constant_values=vocabulary.row_end).ravel()[:-1]
        header = self.tokenizer.encode(f"{size[1] // CELL}*{size[0] // CELL}")
        opening = [vocabulary.image_start, *header, vocabulary.header_end]
        return [*opening, *body.tolist(), vocabulary.image_end]

    def _example(
        self,
        task: str,
        text: str | None,
        reference: list[int],
        answer: list[int],
        decoy: list[int] | None = None,
    ) -> DemoExample:
        """With no text, an example for the unconditional branch."""
        prompt = self.family.prompt(
            self.tokenizer, self.vocabulary, task, text or "", has_images=bool(reference)
        ).with_images(reference)
        ids = prompt.conditional if text else prompt.unconditional
        ending = (self.vocabulary.answer_end, self.vocabulary.sequence_end)
        return DemoExample(ids, (*answer, *ending), (*(decoy or answer), *ending), bool(text))


def _with_hints(example: DemoExample, edit: Edit, before: list[int]) -> DemoExample:
    """Adds, for each token of the edited image, what the edit says and whether the token changes.

    Without them the model stalls: neither the word "circle" nor a circle's code says alone whether
    that code changes, so nothing draws its attention to the word.
    """
    colours = (*COLOURS, None)
    said = KINDS.index(edit.kind), colours.index(edit.old_colour), colours.index(edit.new_colour)
    unedited = (*before, *example.answer[-2:])
    pairs = zip(unedited, example.answer[-len(unedited) :], strict=True)
    return replace(example, hints=tuple((*said, int(old != new)) for old, new in pairs))
