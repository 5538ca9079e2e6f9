"""The spelled-out form of a stream, as BAAI's tokenizer prints it."""

import itertools
import re
from collections.abc import Iterable

from emu_gen.stream.tokenizer import Tokenizer
from emu_gen.stream.vocabulary import EXTRA_TOKENS, Vocabulary

_SPECIALS = (  # in the order of their ids
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    *(f"<|extra_{index}|>" for index in range(EXTRA_TOKENS)),
    *("<|image token|>", "<|image start|>", "<|image end|>"),
)
_OFFSETS = {spelling: offset for offset, spelling in enumerate(_SPECIALS)}
# A stream copied from a web page may have no-break spaces.
_OFFSETS |= {spelling.replace(" ", "\xa0"): offset for spelling, offset in _OFFSETS.items()}
_TOKEN = re.compile(r"<\|(?:visual[ \xa0]token[ \xa0]([0-9]{6})|[a-z_ \xa00-9]{1,11})\|>")
_HALF_TOKEN = re.compile(r"<(\|[a-z_ 0-9]*\|?)?\Z")


def is_spelled(text: str) -> bool:
    return any(found[1] or found[0] in _OFFSETS for found in _TOKEN.finditer(text))


def spell(ids: Iterable[int], vocabulary: Vocabulary, tokenizer: Tokenizer) -> str:
    """Text that itself spells a special token reads back as that token. Only ids are exact."""
    text_size, first_code = vocabulary.text_size, vocabulary.first_code
    parts: list[str] = []
    for is_text, run in itertools.groupby(ids, lambda token: token < text_size):
        if is_text:
            parts.append(tokenizer.decode(run))  # together, as a character may span several ids
            continue
        for token in run:
            code = token - first_code
            parts.append(
                f"<|visual token {code:06d}|>" if code >= 0 else _SPECIALS[token - text_size]
            )
    return "".join(parts)


def unspell(text: str, vocabulary: Vocabulary, tokenizer: Tokenizer) -> list[int]:
    """Checks nothing: a code beyond the codebook gives an id that the grammar refuses."""
    if text.rfind("<|image start|>") > text.rfind("<|image end|>"):
        # A file that stops in the middle of a token is a cut-off image, not text inside one.
        text = text[:-32] + _HALF_TOKEN.sub("", text[-32:])
    text_size, first_code = vocabulary.text_size, vocabulary.first_code
    ids: list[int] = []
    done = 0
    for found in _TOKEN.finditer(text):
        if not found[1] and found[0] not in _OFFSETS:
            continue
        if found.start() > done:
            ids += tokenizer.encode(text[done : found.start()])
        ids.append(first_code + int(found[1]) if found[1] else text_size + _OFFSETS[found[0]])
        done = found.end()
    return ids + tokenizer.encode(text[done:])
