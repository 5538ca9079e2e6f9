"""Pictures with captions in files of the same name, and the references and masks among them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

from emu_gen.errors import InputError
from emu_gen.io import files
from emu_gen.training.examples import DataSource, Example

# Windows hides the `.txt` that its editor adds to `1.txt` or `1.caption`.
_CAPTION = re.compile(r"(\.txt|\.caption)+$", re.IGNORECASE)
_REFERENCE = "control|source|input|before|reference|original|conditioning"
_TARGET = "target|output|after|edited"
_FOLDER = r"({})s?([-_ ]?images?)?[-_ ]?\d?"
_REFERENCE_FOLDER = re.compile(_FOLDER.format(_REFERENCE), re.IGNORECASE)
_TARGET_FOLDER = re.compile(_FOLDER.format(_TARGET), re.IGNORECASE)
_MASK_FOLDER = re.compile(_FOLDER.format("mask"), re.IGNORECASE)
# Other trainers pair pictures by such endings, as in `1_start.png` and `1_end.png`.
_REFERENCE_ENDING = re.compile(rf"[-_. ]({_REFERENCE}|start|condlabel)\d?$", re.IGNORECASE)
_TARGET_ENDING = re.compile(rf"[-_. ]({_TARGET}|end)$", re.IGNORECASE)
_MASK_AFFIX = re.compile(r"[-_. ]mask(label)?\d?$|^mask[-_]", re.IGNORECASE)

# The folder that holds the folders of references and of targets, and a picture's name below them.
_Pair: TypeAlias = tuple[Path, tuple[str, ...]]


def is_caption(path: Path) -> bool:
    return bool(_CAPTION.search(path.name))


class CaptionedPictures:
    """Tells from their names alone which pictures are answers, references and masks."""

    def __init__(self, root: Path, pictures: list[Path], captions: Iterable[Path]) -> None:
        self._root = root
        self._first_unclear: Path | None = None
        self._captions: dict[tuple[Path, str], list[Path]] = defaultdict(list)
        for path in captions:
            self._captions[path.parent, _composed(_CAPTION.sub("", path.name))].append(path)
        self.caption_files = [one for path in pictures for one in self._captions_of(path)]
        marked = {path for path in pictures if self._is_marked(path, _MASK_AFFIX, _MASK_FOLDER)}
        self._like_references = {
            path for path in pictures if self._is_marked(path, _REFERENCE_ENDING, _REFERENCE_FOLDER)
        }
        self._by_name = {
            _TARGET_ENDING.sub("", _composed(path.stem)): path
            for path in pictures
            if path not in marked and path not in self._like_references
        }
        # Where none is named after another picture, they are pictures of masks that people wear.
        self.masks = marked if any(self._namesake(one, _MASK_AFFIX) for one in marked) else set()
        others = [path for path in pictures if path not in self.masks]
        references, targets = (self._pairs(others, f) for f in (_REFERENCE_FOLDER, _TARGET_FOLDER))
        paired = {parent for parent, _ in references} & {parent for parent, _ in targets}
        # For each picture in such folders, the references and the targets that have its name.
        self._edits = {
            path: (references.get(pair, {}), list(targets.get(pair, ())))
            for pair, paths in (*references.items(), *targets.items())
            for path in paths
            if pair[0] in paired
        }

    def examples_of(
        self, picture: Path, source: DataSource, encodings: Mapping[Path, str]
    ) -> list[Example]:
        """The example that `picture` is the answer of, if any."""
        if picture in self.masks:
            return []
        references: list[Path] = []
        if picture in self._edits:
            if picture not in (targets := self._edits[picture][1]):
                if not targets:
                    raise InputError(f"{picture} is a reference, and no target has its name.")
                return []
            references = self._references_of(picture)
        elif picture in self._like_references and (
            target := self._namesake(picture, _REFERENCE_ENDING)
        ):
            raise InputError(
                f"{picture} may be the reference for an edit into {target}. If so, put them under "
                "one name in the folders `before` and `after`, or list them in a metadata.csv. If "
                "not, give it a caption file."
            )
        captions = [one for path in (picture, *references) for one in self._captions_of(path)]
        texts = {files.read_text(one, encoding=encodings.get(one)).strip() for one in captions}
        if len(texts := texts - {""}) > 1:
            names = " and ".join(one.relative_to(self._root).as_posix() for one in captions)
            raise InputError(f"{picture} has two captions, {names}. Keep one.")
        if not texts and source.prompt is None:
            name = captions[0].name if captions else f"{picture.stem}.txt"
            raise InputError(f"{picture} has no caption. Write one in {name}, or give --prompt.")
        if (text := next(iter(texts), "")).startswith("{\\rtf"):
            raise InputError(f"{captions[0]} is rich text. Save it as plain text.")
        try:
            prompts = source.prompts_in(text)
        except ValueError as error:
            # One option settles it for every caption, so all of them report the same fault.
            self._first_unclear = self._first_unclear or picture
            raise InputError(f"{self._first_unclear}: {error}") from None
        name = picture.relative_to(self._root).as_posix()
        return [Example.of_picture(name, prompts, references, picture)]

    def _captions_of(self, picture: Path) -> list[Path]:
        names = map(_composed, (picture.stem, picture.name))
        return [one for name in names for one in self._captions.get((picture.parent, name), ())]

    def _folders(self, picture: Path, pattern: re.Pattern[str]) -> Iterator[Path]:
        """Those above it, within the data, whose names match. The nearest comes first."""
        inside = picture.parents[: len(picture.parts) - len(self._root.parts) - 1]
        return (folder for folder in inside if pattern.fullmatch(folder.name))

    def _pairs(
        self, pictures: list[Path], pattern: re.Pattern[str]
    ) -> dict[_Pair, dict[Path, str]]:
        """The pictures in folders that match, each with the number in its folder's name."""
        pairs: dict[_Pair, dict[Path, str]] = defaultdict(dict)
        for path in pictures:
            if folder := next(self._folders(path, pattern), None):
                name = tuple(map(_composed, path.relative_to(folder).with_suffix("").parts))
                pairs[folder.parent, name][path] = re.sub(r"\D", "", folder.name)
        return pairs

    def _references_of(self, target: Path) -> list[Path]:
        numbers, targets = self._edits[target]
        if not numbers:
            raise InputError(f"{target} is the target of an edit, and no reference has its name.")
        if len(targets) > 1:
            raise InputError(
                f"{' and '.join(map(str, targets))} are targets of one name. Keep one."
            )
        if len(set(numbers.values())) < len(numbers):
            raise InputError(
                f"{' and '.join(map(str, numbers))} are references in no known order. Keep one, "
                "or put them in the folders `control_1` and `control_2`."
            )
        return sorted(numbers, key=numbers.__getitem__)

    def _is_marked(self, picture: Path, affix: re.Pattern[str], folder: re.Pattern[str]) -> bool:
        """Whether it has no caption, and its name or a folder's says that it serves another."""
        is_named = affix.search(picture.stem) or any(self._folders(picture, folder))
        return bool(is_named) and not self._captions_of(picture)

    def _namesake(self, picture: Path, affix: re.Pattern[str]) -> Path | None:
        return self._by_name.get(affix.sub("", _composed(picture.stem)))


def _composed(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems do not."""
    return unicodedata.normalize("NFC", name)
