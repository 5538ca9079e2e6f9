"""Text to ids and back, from an `emu3.tiktoken` table."""

import base64
import itertools
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import tiktoken

from emu_gen.errors import CheckpointError
from emu_gen.stream.vocabulary import Vocabulary

VOCABULARY_FILE = "emu3.tiktoken"

# Qwen2's pre-tokenizer: words keep the space before them, and digits stand alone.
PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# tiktoken's regex engine overflows its stack on about a million white space characters in a row.
_LONG_RUN = 25_000
_LONG_BLANK = re.compile(rf"(?<!\s)\s{{{_LONG_RUN},}}")


class Tokenizer:
    """Knows text ids only, so that no text can yield a special id, whatever it spells."""

    def __init__(self, ranks: dict[bytes, int]) -> None:
        self._ranks = ranks
        self._encoding = tiktoken.Encoding(
            "emu3", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={}
        )

    @classmethod
    def from_file(cls, path: Path) -> "Tokenizer":
        return cls(read_ranks(path))

    @classmethod
    def of_bytes(cls) -> "Tokenizer":
        """Emu3.5's first 256 ids, one a byte. They spell any text where no table is at hand."""
        visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
        order = visible + [byte for byte in range(256) if byte not in visible]
        return cls({bytes([byte]): rank for rank, byte in enumerate(order)})

    @property
    def size(self) -> int:
        return len(self._ranks)

    def vocabulary(self, codebook_size: int) -> Vocabulary:
        digits = tuple(self._ranks[str(digit).encode()] for digit in range(10))
        return Vocabulary(self.size, codebook_size, digits, self._ranks[b"*"])

    def encode(self, text: str) -> list[int]:
        text = unicodedata.normalize("NFC", text)
        cuts = [at for run in _LONG_BLANK.finditer(text) for at in range(*run.span(), _LONG_RUN)]
        ids: list[int] = []
        for start, end in itertools.pairwise([0, *cuts, len(text)]):
            ids += self._encoding.encode_ordinary(text[start:end])
        return ids

    def to_bytes(self, ids: Iterable[int]) -> bytes:
        """One id may hold part of a character, so text that is streamed is decoded from these."""
        return self._encoding.decode_bytes(list(ids))

    def decode(self, ids: Iterable[int]) -> str:
        return self.to_bytes(ids).decode(errors="replace")


def read_ranks(path: Path) -> dict[bytes, int]:
    try:
        content = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise CheckpointError(f"{path}: cannot read the vocabulary: {error.strerror}") from error
    if content.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")
    ranks = {}
    for number, line in enumerate(content.splitlines(), 1):
        if not line.strip():
            continue
        try:
            token, rank = line.split()
            ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise CheckpointError(
                f"{path}, line {number}: not a `base64 rank` pair, so the file is cut off or is "
                "no tiktoken vocabulary. Download it again."
            ) from None
    # tiktoken panics on a table with gaps, or without all the single bytes.
    has_all_bytes = all(bytes([byte]) in ranks for byte in range(256))
    if not has_all_bytes or set(ranks.values()) != set(range(len(ranks))):
        raise CheckpointError(f"{path}: the vocabulary is incomplete. Download it again.")
    return ranks
