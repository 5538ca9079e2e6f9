"""The ids that an answer follows."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Prompt:
    """The ids that each guidance branch starts from."""

    conditional: tuple[int, ...]
    unconditional: tuple[int, ...]
    images_at: tuple[int, int] = (0, 0)  # where the references belong in each

    def with_images(self, images: Sequence[int]) -> "Prompt":
        """`images` holds the references as streams, one after another."""
        branches = zip((self.conditional, self.unconditional), self.images_at, strict=True)
        conditional, unconditional = ((*ids[:at], *images, *ids[at:]) for ids, at in branches)
        return Prompt(conditional, unconditional, self.images_at)


def plain_words(text: str) -> list[str]:
    """A model that knows only a list of words saw them in lower case, with no punctuation."""
    return [word for part in text.lower().split() if (word := part.rstrip(".,;!?"))]
