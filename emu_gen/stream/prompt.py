"""The prompt templates that the model was trained with."""

from collections.abc import Sequence
from dataclasses import dataclass

from emu_gen.stream.tokenizer import Tokenizer
from emu_gen.stream.vocabulary import Vocabulary


@dataclass(frozen=True)
class Prompt:
    """The ids that each guidance branch starts from."""

    conditional: tuple[int, ...]
    unconditional: tuple[int, ...]


def build_prompt(
    tokenizer: Tokenizer,
    vocabulary: Vocabulary,
    task: str,
    text: str,
    images: Sequence[int] = (),
    negative: str = "",
) -> Prompt:
    """`images` holds the references as streams, one after another."""

    def turn(system: str, words: str) -> tuple[int, ...]:
        before, after = ("", words) if task in ("x2i", "ask") else (words, "")
        opening, closing = f"{system} USER: {before}", f"{after} ASSISTANT: "
        # Each stretch between special ids is one string: a space merges into the word after it.
        if images:
            ids = [*tokenizer.encode(opening), *images, *tokenizer.encode(closing)]
        else:
            ids = tokenizer.encode(opening + closing)
        return (vocabulary.sequence_start, *ids, vocabulary.answer_start)

    plain = "You are a helpful assistant."
    system = plain if task == "ask" else f"You are a helpful assistant for {task} task."
    if task == "howto":
        system += " Please generate a response with interleaved text and images."
    return Prompt(turn(system, text), turn(plain, negative))
