"""What a family of checkpoints expects of a request."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from emu_gen.sizes import Grid
from emu_gen.stream.prompt import Prompt
from emu_gen.stream.tokenizer import Tokenizer
from emu_gen.stream.vocabulary import Vocabulary

ASSISTANT = "You are a helpful assistant."


def assistant_for(task: str) -> str:
    return f"You are a helpful assistant for {task} task."


@dataclass(frozen=True, eq=False)
class Family:
    name: str  # `convert` stores it, so it must never change
    # The makers' request options for each task that the models can do. An `aspect` here holds
    # only where no reference sets the shape.
    tasks: Mapping[str, Mapping[str, Any]]
    # For a task, the system prompts of the conditional and the unconditional branch.
    system_prompts: Callable[[str], tuple[str, str]]
    diagonal: bool = False  # whether pictures are decoded along diagonals, not in raster order
    trained_grid: Grid | None = None  # where the models have seen only one size
    borrows_vocabulary: bool = False  # whether the checkpoints rely on BAAI's vocabulary file
    guidance_note: str = ""  # for a single picture, where the right default cannot be known

    def prompt(
        self,
        tokenizer: Tokenizer,
        vocabulary: Vocabulary,
        task: str,
        text: str,
        negative: str = "",
        has_images: bool = False,
    ) -> Prompt:
        """`Prompt.with_images` adds the references, once they are encoded."""

        def turn(system: str, words: str) -> tuple[tuple[int, ...], int]:
            before, after = ("", words) if task in ("x2i", "ask") else (words, "")
            opening, closing = f"{system} USER: {before}", f"{after} ASSISTANT: "
            # The text between special ids is encoded as one string, because a space merges into
            # the word after it.
            if not has_images:
                opening, closing = opening + closing, ""
            start = (vocabulary.sequence_start, *tokenizer.encode(opening))
            return (*start, *tokenizer.encode(closing), vocabulary.answer_start), len(start)

        first, second = map(turn, self.system_prompts(task), (text, negative))
        return Prompt(first[0], second[0], (first[1], second[1]))
