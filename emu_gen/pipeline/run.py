"""One request on its way: the engine's tokens go through the parser and come out as events."""

import codecs
import time
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from PIL.Image import Image

from emu_gen.engine.job import Job
from emu_gen.errors import DecodeError
from emu_gen.media.masks import mask_bytes
from emu_gen.media.metadata import attach
from emu_gen.media.settings import Settings, StoredMask, StoredReference
from emu_gen.pipeline.codec import ImageCodec
from emu_gen.pipeline.drafts import decode_draft
from emu_gen.pipeline.events import (
    Diagonals,
    Done,
    Event,
    Failed,
    Passage,
    Picture,
    Progress,
    Result,
    Rows,
    Text,
)
from emu_gen.pipeline.plan import Plan
from emu_gen.sizes import Grid
from emu_gen.stream.grammar import Phase
from emu_gen.stream.parser import ImageSegment, Parser, Segment, TextSegment
from vq_decoder.compiling import first_line

# The first two do not change the picture, and the stored mask is white where it may change.
_NOT_STORED = ("logprobs", "embed_references", "mask_mode")


class Run:
    def __init__(
        self,
        key: Hashable,
        plan: Plan,
        job: Job,
        references: list[ImageSegment],
        codec: ImageCodec,
        model: dict[str, Any],
    ) -> None:
        self.key, self.job = key, job
        self.decode_seconds = 0.0
        # Not the plan itself, whose reference pictures would stay in memory while it waits.
        self._request = plan.request if plan.area_replays else replace(plan.request, area=None)
        self.notes, self._checkpoint = plan.notes, plan.checkpoint
        self._references, self._codec, self._model = tuple(references), codec, model
        self._canvas, self._origins = plan.canvas, plan.origins
        self._parser = Parser(plan.checkpoint.vocabulary, plan.checkpoint.tokenizer)
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._pictures: list[Picture] = []
        self._reported: Progress | None = None

    def events(self) -> Iterator[Event]:
        """What happened since the last call."""
        answer = self.job.answer
        try:
            for token in answer.tokens[self._parser.grammar.position :]:
                yield from self._read(token)
        except DecodeError as error:
            self.job.error = error
        if self.job.error is not None:
            yield Failed(self.key, self.job.error, answer.tokens)
        elif answer.ended is not None:
            yield from self._text(b"", final=True)
            yield from self._segment(self._parser.finish())
            yield Done(self.key, self._result(answer.ended))
        elif self._parser.grammar.phase is Phase.IMAGE:
            yield from self._progress(len(self._parser.codes) // self._parser.grammar.grid.columns)

    def preview(self) -> Image | None:
        codes, grid = self._parser.codes, self._parser.grammar.grid
        if self._reported and (draft := self.job.method.draft()):
            return decode_draft(self._codec, grid, draft.codes)
        if not codes or len(codes) < grid.columns:
            return None
        grid = Grid(len(codes) // grid.columns, grid.columns)
        return self._codec.decode(ImageSegment(grid, tuple(codes[: grid.codes])), preview=True)

    def _read(self, token: int) -> Iterator[Event]:
        if self._parser.grammar.phase is Phase.TEXT:
            is_text = token < self._checkpoint.vocabulary.text_size
            data = self._checkpoint.tokenizer.to_bytes([token]) if is_text else b""
            yield from self._text(data, final=not is_text)
        yield from self._segment(self._parser.push(token))

    def _text(self, data: bytes, final: bool) -> Iterator[Event]:
        """A token can end in the middle of a character, which then waits for the next."""
        if text := self._characters.decode(data, final):
            yield Text(self.key, self._parser.kind, text)

    def _progress(self, rows: int) -> Iterator[Event]:
        draft, last, index = self.job.method.draft(), self._reported, len(self._pictures)
        state = (
            self.key,
            index,
            self._parser.grammar.grid,
            rows,
            draft.diagonals if draft else None,
        )
        if last is None or (last.index, last.rows) != (index, rows):
            yield (last := Rows(*state))
        elif draft and draft.diagonals != last.diagonals:
            yield (last := Diagonals(*state))
        self._reported = last

    def _segment(self, segment: Segment | None) -> Iterator[Event]:
        if isinstance(segment, TextSegment):
            yield Passage(self.key, segment.kind, segment.text or "")
        elif segment is not None:
            yield from self._progress(segment.grid.rows)
            self._pictures.append(self._decode(segment))
            yield self._pictures[-1]

    def _decode(self, segment: ImageSegment) -> Picture:
        began, index, canvas = time.perf_counter(), len(self._pictures), self._canvas
        try:
            image = self._codec.decode(segment)
            image = canvas.finish(image, segment.grid) if canvas else image
        except Exception as error:  # whatever the cause, the caller must get the tokens
            message = f"the VQ network could not decode the picture ({first_line(error)})"
            raise DecodeError(message, self.job.answer.tokens) from error
        self.decode_seconds += time.perf_counter() - began
        settings = self._settings(segment, index)
        attach(image, settings)
        return Picture(self.key, index, image, settings)

    def _settings(self, segment: ImageSegment, index: int) -> Settings:
        """They are saved and shared, so they hold the references' codes only on request."""
        embeds, mask = self._request.embed_references, None
        references = tuple(
            StoredReference(image.grid, origin.digest, image.codes if embeds else ())
            for image, origin in zip(self._references, self._origins, strict=True)
        )
        if self._canvas and self._canvas.mask:
            png = mask_bytes(self._canvas.mask)
            mask = StoredMask(png) if embeds else StoredMask.encrypt(png, self._origins[0].key)
        options = {k: v for k, v in self._request.options().items() if k not in _NOT_STORED}
        if options.get("lag") == "off":  # A picture that names no lag has none.
            del options["lag"]
        if self._request.logits_processor is not None:
            options["logits_processor"] = "custom"
        if embeds and self._canvas and "extend" in options:  # A replay must find the source in it.
            options["extend"] = self._canvas.border
        return Settings(options, self._model, segment.grid, segment.codes, references, index, mask)

    def _result(self, ended: str) -> Result:
        return Result(
            self._request,
            [picture.image for picture in self._pictures],
            [picture.settings for picture in self._pictures],
            self._parser.segments,
            self.job.answer.tokens,
            self.job.usage.passes,
            self.job.usage.seconds | {"decode": self.decode_seconds},
            ended,
            self.notes,
            list(self.job.spec.prompt.conditional),
            self.job.logprobs() if self._request.logprobs else None,
        )
