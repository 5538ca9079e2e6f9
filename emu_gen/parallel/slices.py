"""Reading one rank's slices of a checkpoint, released or converted."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from emu_gen.checkpoint import layout
from emu_gen.checkpoint.layout import Piece, Recipe
from emu_gen.checkpoint.load import assign
from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.checkpoint.weights import read_ahead, read_recipe, read_tensor
from emu_gen.errors import CheckpointError
from emu_gen.model.lowbit.formats import INPUT_MULTIPLE, group_size, quantize
from emu_gen.model.parallel import shard_config
from emu_gen.model.placement import Placement
from emu_gen.model.transformer import Transformer
from emu_gen.parallel.collectives import largest_over_ranks
from emu_gen.parallel.shard import SPLIT_BY_INPUTS

Parts = dict[str, Tensor]


def load_slices(
    checkpoint: Checkpoint, placement: Placement, check: Callable[[], None]
) -> Transformer:
    """All ranks call it together. `check` raises if there is no point in going on."""
    model = Transformer(shard_config(checkpoint.config, placement.ranks))
    slices = Slices(checkpoint, placement)
    hidden = True if placement.rank else None
    bar = tqdm(desc="Loading", total=len(slices.whole), leave=False, delay=1, disable=hidden)
    with bar:
        for name, parts in read_ahead(slices.whole, slices.read):
            check()
            assign(model, name, *slices.finish(name, parts), placement)
            parts.clear()
            bar.update()
    if placement.on_gpu:
        torch.cuda.empty_cache()  # what quantising used, so that the cache can have it
    return model.eval()


class Slices:
    """A quantised slice has the very numbers of the whole matrix's quantisation, but for int4 made
    while loading, whose column scales are fitted to the slice."""

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        self._checkpoint, self._placement = checkpoint, placement
        self._folder: Path = checkpoint.fetch()
        self.whole = layout.recipes(checkpoint.config)
        self._own = layout.recipes(shard_config(checkpoint.config, placement.ranks))

    def read(self, name: str) -> Parts:
        """The stored parts of one of our tensors."""
        recipe, entries = self.whole[name], self._checkpoint.entries
        if not self._checkpoint.is_converted:
            sources = {"weight": recipe.pieces[0].source}
        elif owner := layout.linear_name(name, recipe.shape):
            sources = {s.removeprefix(f"{owner}."): s for s in entries if s.startswith(f"{owner}.")}
        else:
            sources = {"weight": name}
        if len(recipe.shape) == 1:
            return {"weight": read_tensor(self._folder, entries[sources["weight"]])}
        if name == "embedding" or _is_split_by_inputs(name):
            return {part: self._input_part(name, part, one) for part, one in sources.items()}
        return {part: self._output_part(name, part, one) for part, one in sources.items()}

    def finish(self, name: str, parts: Parts) -> tuple[Parts, str | None]:
        """Quantises a matrix whose scales depend on other ranks. Returns the parts' scheme too."""
        stored, wanted = self._checkpoint.scheme, self._placement.quantize
        if stored is None and wanted in ("int8", "fp8") and _is_split_by_inputs(name):
            columns = parts["weight"].to(self._placement.device)
            return _quantize_with_whole_rows(columns, wanted), wanted
        return parts, stored

    def _input_part(self, name: str, part: str, source: str) -> Tensor:
        if part not in ("scale", "zero"):
            return self._columns(source)
        whole = read_tensor(self._folder, self._checkpoint.entries[source])
        if self._checkpoint.scheme != "int4":  # one scale a row
            return whole
        # Where a cut falls inside a group, as it never does in the 34B model, the slice has
        # smaller groups that repeat its numbers.
        group, own_group = (group_size(one[name].shape[1]) for one in (self.whole, self._own))
        repeated = whole.repeat_interleave(group // own_group, dim=1)
        return repeated.chunk(self._placement.ranks, dim=1)[self._placement.rank]

    def _columns(self, source: str) -> Tensor:
        """Mapped, since reading them would take a system call a row."""
        entry, placement = self._checkpoint.entries[source], self._placement
        path, shape = self._folder / entry.file, (entry.shape[0], placement.ranks, -1)
        try:
            mapped = np.memmap(path, np.uint8, "r", entry.offset, entry.nbytes)
        except OSError as error:
            raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error
        except ValueError:
            raise CheckpointError(f"{path} is cut off. Download it again.") from None
        return torch.from_numpy(np.array(mapped.reshape(shape)[:, placement.rank])).view(
            entry.dtype
        )

    def _output_part(self, name: str, part: str, source: str) -> Tensor:
        """A share of each piece, so that q, k, v and gate, up stay fused in order."""
        if part == "column_scale":
            return read_tensor(self._folder, self._checkpoint.entries[source])
        whole, (rows, columns) = self.whole[name], self._own[name].shape
        pieces, above = [], 0
        for piece in whole.pieces:
            if self._checkpoint.is_converted:  # stored one below the other
                piece = Piece(source, range(above, above := above + len(piece.rows)))
                columns = self._checkpoint.entries[source].shape[1]
            # A head's share is padded, so the last ranks have fewer real rows, or none.
            count = rows if len(whole.pieces) == 1 else len(piece.rows) // self._placement.ranks
            first = self._placement.rank * count
            pieces.append(Piece(piece.source, piece.rows[first : first + count]))
        return read_recipe(self._checkpoint, self._folder, Recipe((rows, columns), tuple(pieces)))


def _is_split_by_inputs(name: str) -> bool:
    return name.removesuffix(".weight").rpartition(".")[2] in SPLIT_BY_INPUTS


def _quantize_with_whole_rows(columns: Tensor, scheme: str) -> Parts:
    """A row's scale follows from its largest weight, which rides along in spare columns."""
    largest = columns.abs().amax(1, keepdim=True).float()
    largest_over_ranks(largest)
    spare = largest.to(columns.dtype).expand(-1, INPUT_MULTIPLE)
    parts = quantize(torch.cat([columns, spare], dim=1), scheme)
    return parts | {"weight": parts["weight"][:, :-INPUT_MULTIPLE]}
