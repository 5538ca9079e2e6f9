"""Examples as token ids, written with the templates and the stream writer that sampling uses."""

from collections.abc import Mapping, Sequence

import numpy as np

from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.errors import InputError
from emu_gen.pipeline.plan import plain_words, prompt_for
from emu_gen.request import MAX_REFERENCES, Request
from emu_gen.sizes import Grid
from emu_gen.stream.parser import ImageSegment, Segment, TextSegment
from emu_gen.stream.prompt import Prompt
from emu_gen.stream.writer import write
from emu_gen.training.batches import EncodedExample, TokenSequence
from emu_gen.training.examples import Example, PictureFile, TextPart


def _prompt(checkpoint: Checkpoint, example: Example, references: Sequence[ImageSegment]) -> Prompt:
    paths = tuple(one.path for one in example.references)
    request = Request(example.prompt, task=example.task, images=paths)
    return prompt_for(request, checkpoint).with_images(write(references, checkpoint.vocabulary))


def known_words(checkpoint: Checkpoint, examples: Sequence[Example]) -> list[str]:
    """For a model that lists the words that it knows: that list, and those that it now learns."""
    if not checkpoint.settings.words:
        return []
    learnt = [word for example in examples for word in plain_words(example.prompt)]
    return list(dict.fromkeys([*checkpoint.settings.words, *learnt]))


def checked_length(checkpoint: Checkpoint, example: Example, grids: Sequence[Grid]) -> int:
    """The example's tokens, given its pictures' grids. Raises if it cannot be trained on."""
    if (count := len(example.references)) > MAX_REFERENCES:
        raise InputError(f"it has {count} references, and the limit is {MAX_REFERENCES}")
    if not any(isinstance(part, PictureFile) for part in example.answer):
        raise InputError("its answer has no picture")
    texts = [_text(checkpoint, part) for part in example.answer if isinstance(part, TextPart)]
    length = len(_prompt(checkpoint, example, ()).conditional) + sum(g.tokens for g in grids)
    length += len(write(texts, checkpoint.vocabulary)) + 2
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
    prompt = _prompt(checkpoint, example, [images[one] for one in example.references])
    answer = [
        _text(checkpoint, p) if isinstance(p, TextPart) else images[p] for p in example.answer
    ]
    ending = [vocabulary.answer_end, vocabulary.sequence_end] if example.is_complete else []

    def sequence(start: Sequence[int], segments: Sequence[Segment]) -> TokenSequence:
        ids = np.array([*start, *write(segments, vocabulary), *ending], dtype=np.int32)
        return TokenSequence(ids, len(start))

    pictures = [one for one in answer if isinstance(one, ImageSegment)]
    return EncodedExample(
        sequence(prompt.conditional, answer), sequence(prompt.unconditional, pictures)
    )


def _text(checkpoint: Checkpoint, text: TextPart) -> TextSegment:
    return TextSegment(text.kind, tuple(checkpoint.tokenizer.encode(text.text)))
