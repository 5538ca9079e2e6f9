"""Examples as token ids, written with the templates and the stream writer that sampling uses."""

from collections.abc import Mapping, Sequence

import numpy as np

from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.checkpoint.settings import ANY_WORD
from emu_gen.errors import InputError
from emu_gen.pipeline.plan import prompt_for
from emu_gen.request import MAX_REFERENCES, Request
from emu_gen.sizes import Grid
from emu_gen.stream.parser import ImageSegment, Segment, TextSegment
from emu_gen.stream.prompt import Prompt, plain_words
from emu_gen.stream.writer import write
from emu_gen.training.batches import EncodedExample, TokenSequence
from emu_gen.training.examples import Example, PictureFile, TextPart


def _prompts(
    checkpoint: Checkpoint, example: Example, references: Sequence[ImageSegment]
) -> list[Prompt]:
    paths, ids = tuple(p.path for p in example.references), write(references, checkpoint.vocabulary)
    requests = [Request(text, task=example.task, images=paths) for text in example.prompts]
    return [prompt_for(request, checkpoint).with_images(ids) for request in requests]


def known_words(checkpoint: Checkpoint, examples: Sequence[Example]) -> list[str]:
    """For a model that lists the words that it knows: that list, and whether it now learns more.

    The new words are not listed, because they would give the captions away.
    """
    known = checkpoint.settings.words
    used = {word for one in examples for text in one.prompts for word in plain_words(text)}
    return list(dict.fromkeys([*known, ANY_WORD] if known and used - set(known) else known))


def checked_length(checkpoint: Checkpoint, example: Example, grids: Sequence[Grid]) -> int:
    """The example's tokens, given its pictures' grids. Raises if it cannot be trained on."""
    if (count := len(example.references)) > MAX_REFERENCES:
        raise InputError(f"it has {count} references, and the limit is {MAX_REFERENCES}")
    if not any(isinstance(part, PictureFile) for part in example.answer):
        raise InputError("its answer has no picture")
    texts = [_text(checkpoint, part) for part in example.answer if isinstance(part, TextPart)]
    length = max(len(prompt.conditional) for prompt in _prompts(checkpoint, example, ()))
    length += sum(grid.tokens for grid in grids) + len(write(texts, checkpoint.vocabulary)) + 2
    if length > (limit := checkpoint.config.max_positions):
        raise InputError(
            f"it has {length:,} tokens, and the model's limit is {limit:,}. Use a smaller --area."
        )
    return length


def encode_example(
    checkpoint: Checkpoint, example: Example, images: Mapping[PictureFile, ImageSegment]
) -> EncodedExample:
    """As in sampling, the unconditional branch keeps the references and sees no generated text."""
    vocabulary = checkpoint.vocabulary
    prompts = _prompts(checkpoint, example, [images[one] for one in example.references])
    answer = [
        _text(checkpoint, p) if isinstance(p, TextPart) else images[p] for p in example.answer
    ]
    ending = [vocabulary.answer_end, vocabulary.sequence_end] if example.is_complete else []

    def sequence(start: Sequence[int], segments: Sequence[Segment]) -> TokenSequence:
        ids = np.array([*start, *write(segments, vocabulary), *ending], dtype=np.int32)
        return TokenSequence(ids, len(start))

    pictures = [one for one in answer if isinstance(one, ImageSegment)]
    first, *others = (sequence(prompt.conditional, answer) for prompt in prompts)
    return EncodedExample(first, sequence(prompts[0].unconditional, pictures), tuple(others))


def _text(checkpoint: Checkpoint, text: TextPart) -> TextSegment:
    return TextSegment(text.kind, tuple(checkpoint.tokenizer.encode(text.text)))
