"""The work of `encode`: one picture, or a data set that a later run goes on with."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL.Image import Image

from emu_gen.checkpoint import locate, vq
from emu_gen.checkpoint.source import ModelSource
from emu_gen.cli import streams
from emu_gen.cli.picture_tree import find_pictures
from emu_gen.cli.token_folder import Encoding, Record, Source, TokenFolder, read_source
from emu_gen.errors import InputError
from emu_gen.io import files
from emu_gen.io.progress import ProgressBar
from emu_gen.io.terminal import json_line, printable, shell_words
from emu_gen.media.pictures import open_picture
from emu_gen.messages import as_flag
from emu_gen.options import ModelOptions
from emu_gen.sizes import Grid, check_sides, grid_for_ratio
from emu_gen.stream.parser import ImageSegment
from emu_gen.stream.token_file import write_tokens
from emu_gen.stream.writer import image_tokens
from emu_gen.tables.paths import is_picture

if TYPE_CHECKING:
    from emu_gen.pipeline.codec import ImageCodec

log = logging.getLogger("emu_gen")


class Encoder:
    """Making one reads only the configs and the vocabulary."""

    def __init__(self, options: ModelOptions, area: int | None) -> None:
        usual, stride = streams.reference_scale(options)
        self.options, self._area, self._is_area_given = options, area or usual, area is not None
        self._tokenizer, self._vocabulary = locate.find_vocabulary(options)
        check_sides("area", grid_for_ratio(1, self._area, stride), stride)

    def describe(self) -> Encoding:
        folder = locate.find_vq(self.options)
        weights = files.digest(folder / vq.weight_files(ModelSource(folder))[0])
        return Encoding(weights, self._vocabulary.first_code, self._area, self._is_area_given)

    def encode(self, picture: Image, codec: "ImageCodec") -> ImageSegment:
        from emu_gen.pipeline.references import prepare

        keep_grid = not self._is_area_given
        stride, fingerprint = codec.network.config.stride, codec.network.fingerprint
        return codec.encode(prepare(picture, self._area, stride, fingerprint, keep_grid))

    def write(self, path: Path, image: ImageSegment) -> None:
        ids = image_tokens(self._vocabulary, image.grid, image.codes)
        write_tokens(path, ids, self._vocabulary, self._tokenizer)


def report_of(path: Path, grid: Grid) -> dict[str, Any]:
    return {"path": str(path), "grid": grid, "tokens": grid.tokens}


class _Failures(dict[Path, str]):
    """The cause of each picture or folder that failed."""

    def add(self, path: Path, error: InputError) -> None:
        self[path] = error.message.render(as_flag)  # The error itself would hold on to the pixels.
        log.warning(error.message)


def encode_several(named: Sequence[Path], output: Path, encoder: Encoder, as_json: bool) -> int:
    """Returns the exit code. What is wrong with the command is refused before the VQ loads."""
    for path in named:  # A mistyped name is such a fault. A damaged picture fails in its turn.
        if files.file_id(path) is None or (path.is_file() and not is_picture(path.name)):
            open_picture(path)
    failures = _Failures()
    with TokenFolder(output).opened() as folder:
        pictures = folder.name_files(find_pictures(named, failures.add))
        with ProgressBar(pictures.items(), "Checking", leave=False, delay=1, unit="file") as bar:
            missing = {name: path for name, path in bar if not folder.is_done(name, path)}
        folder.begin(encoder.describe(), missing)
        try:
            _encode(missing, len(pictures), folder, encoder, failures, print_paths=not as_json)
        except BaseException:
            if folder.records:
                log.info("To go on, run it again with %s.", shell_words("-o", str(output)))
            raise

    done = {name: path for name, path in pictures.items() if path not in failures}
    counts = (
        f"{len(done.keys() & missing):,} encoded, {len(pictures) - len(missing):,} already done"
    )
    failed = f", {len(failures):,} failed, such as {next(iter(failures))}" if failures else ""
    log.info("%s: %s%s.", output, counts, failed)
    if others := folder.records.keys() - pictures.keys():
        note = "Files there that are of no picture given now: %s, such as %s. They are kept."
        log.info(note, f"{len(others):,}", min(others))
    if as_json:
        items = [
            {"picture": str(path)} | report_of(output / name, folder.records[name].grid)
            for name, path in done.items()
        ]
        errors = [{"picture": str(path), "error": cause} for path, cause in failures.items()]
        print(json_line({"items": items, "failed": errors}))
    return 1 if failures else 0


def _encode(
    missing: Mapping[str, Path],
    total: int,
    folder: TokenFolder,
    encoder: Encoder,
    failures: _Failures,
    print_paths: bool,
) -> None:
    """The VQ network loads at the first picture that can be read, so a finished run needs none."""
    codec, done = None, total - len(missing)
    with contextlib.ExitStack() as stack:
        bar = ProgressBar(
            missing.items(),
            "Encoding",
            total,
            initial=done,
            leave=False,
            unit="picture",
            smoothing=0.02,
        )
        for name, path in stack.enter_context(bar):
            try:
                source, picture = _read(path)
            except InputError as error:
                failures.add(path, error)
                continue
            codec = codec or stack.enter_context(streams.loaded_codec(encoder.options))
            try:
                image = encoder.encode(picture, codec)
                with folder.adding(name, Record(source, image.grid)) as written:
                    encoder.write(written, image)
            except InputError as error:  # A full disk is no InputError, and ends the run.
                failures.add(path, error)
                continue
            if print_paths:
                with bar.external_write_mode():
                    print(printable(str(written)), flush=True)


def _read(path: Path) -> tuple[Source, Image]:
    source, data = read_source(path)
    return source, open_picture(data, name=str(path))
