"""Products with int8 and int4 matrices, by the processor's integer dot products.

Each row of x is first rounded to int8, with a scale for each group of inputs, so an outlier costs
only its own group precision. A row's result has the same bits whatever the other rows are,
but for its partner: the kernel does the arithmetic of `products.by_difference` on its way.

A matrix is kept in strips of 16 outputs, [outputs / 16, steps, 16, 4 bytes]. The four bytes of a
step are four int8 inputs plus 128. In int4 they hold four inputs in their low halves, and the next
four in their high halves.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from emu_gen.model.cpu.jit import Kernel
from emu_gen.model.cpu.language import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Builder,
    Pointer,
    Value,
    Variable,
    vector,
)
from emu_gen.model.lowbit.formats import Parts, group_size, int4_levels, row_chunks
from emu_gen.model.lowbit.products import UNPAIRED

STRIP = 16  # outputs
_INT8_GROUP = 64  # inputs that share a scale. In int4, the weights' own groups are used
_STEP_BYTES = 4 * STRIP


def arrange(parts: Parts) -> tuple[Tensor, Tensor]:
    """The strips, and their scales in bfloat16.

    Those are [outputs] in int8, and in int4 [strips, groups, scale or zero, 16].
    """
    stored, is_int4 = parts["weight"].view(torch.uint8), "zero" in parts
    strips = _allocate(stored.numel()).view(len(stored) // STRIP, -1, STRIP, 4)
    by_strip = stored.unflatten(0, (-1, STRIP))
    for some in row_chunks((len(strips), strips[0].numel()), stored.device):
        if is_int4:
            levels = int4_levels(by_strip[some].flatten(0, 1)).unflatten(1, (-1, 2, 4))
            steps = levels[:, :, 0] | levels[:, :, 1] << 4
        else:
            steps = by_strip[some] ^ 128
        words = steps.view(-1, STRIP, stored.shape[1]).view(torch.int32)
        strips[some].view(torch.int32)[..., 0] = words.transpose(1, 2)
    if not is_int4:
        return strips, parts["scale"].flatten().clone()
    pairs = torch.stack([parts["scale"], parts["zero"]], dim=-1).unflatten(0, (-1, STRIP))
    return strips, pairs.permute(0, 2, 3, 1).contiguous()


def _allocate(size: int) -> Tensor:
    """Bytes that start on a cache line. Unlike torch, numpy asks Linux for huge pages."""
    block = np.empty(size + 64, np.uint8)
    start = -block.ctypes.data % 64
    return torch.from_numpy(block[start : start + size])


def matmul(x: Tensor, weight: Tensor, scale: Tensor, partners: Tensor | None = None) -> Tensor:
    """x [rows, inputs] and what `arrange` returned -> [rows, outputs] in float32."""
    x, is_int4 = x.float().contiguous(), scale.ndim > 1
    (rows, inputs), (strips, steps, _, _) = x.shape, weight.shape
    if inputs != steps * (8 if is_int4 else 4):
        raise ValueError(f"The matrix does not have {inputs} inputs.")
    if partners is None:
        partners = torch.full((rows,), UNPAIRED)
    elif len(partners) != rows:
        raise ValueError(f"There are {len(partners)} partners for {rows} rows.")
    group = group_size(inputs) if is_int4 else min(group_size(inputs), _INT8_GROUP)
    result = x.new_empty((rows, strips * STRIP))
    if rows:
        scratch = torch.empty(16 + rows * (inputs // 4 + 3 * inputs // group), dtype=torch.int32)
        tensors = x, partners, weight, scale, result, scratch
        _matmul(*tensors, rows, inputs, strips, is_int4=is_int4, group=group)
    return result


@Kernel
def _matmul(code: Builder, *arguments: Any, is_int4: bool, group: int) -> None:
    _Matmul(is_int4, group, code, *arguments).emit()


@dataclass
class _Matmul:
    is_int4: bool
    group: int
    code: Builder
    x: Pointer
    partners: Pointer
    weight: Pointer
    scale: Pointer
    result: Pointer
    scratch: Pointer
    rows: Value
    inputs: Value
    strips: Value

    def __post_init__(self) -> None:
        self.lanes, self.vnni = self.code.lanes, self.code.instructions.vnni
        # A tile's sums and one step of its weights fill the registers: 32 of them, or 16.
        self.panel_strips = 4 if self.lanes == 16 else 1
        self.tile_rows = [6, 4, 2] if self.lanes == 16 else [4, 2]
        self.groups = self.inputs // self.group
        self.planes = 2 if self.is_int4 else 1  # weights in a byte
        self.strip_bytes = self.inputs * (STRIP // self.planes)
        # The scratch holds a counter, and then a record for each row and group: the rounded inputs,
        # their scale, the first value of a dot product with them, and their sum times the scale.
        self.record_words = self.group // 4 + 3

    def emit(self) -> None:
        """A thread takes one panel of outputs at a time, and multiplies all rows by it."""
        code, next_panel = self.code, self.scratch.view(I64)
        next_panel.store(code.threads())
        for index in code.share(self.rows * self.groups):
            self.round_group(index)
        code.barrier()
        panel = Variable(code.thread())
        for _ in code.repeat(lambda: panel.value * self.panel_strips < self.strips):
            following = next_panel.fetch_and_increment()
            self.multiply_panel(panel.value, following)
            panel.value = following
        code.barrier()
        self.add_partners()

    def add_partners(self) -> None:
        """Each thread takes some outputs of every row, since the paired rows lie together."""
        code, outputs = self.code, self.strips * STRIP
        for row in code.loop(0, self.rows):
            partner = (self.partners + row).load()
            for _ in code.loop(UNPAIRED, partner.min(0)):  # once, if it has a partner
                for strip in code.share(self.strips):
                    a, b = (self.result + (one * outputs + strip * STRIP) for one in (row, partner))
                    a.store(a.load(STRIP) + b.load(STRIP))

    def record(self, row: Value, group: Value) -> Pointer:
        return self.scratch + (16 + (row * self.groups + group) * self.record_words)

    def round_group(self, index: Value) -> None:
        row, group = index // self.groups, index % self.groups
        partner = (self.partners + row).load()
        own, other = (
            (self.x + (one * self.inputs + group * self.group)).load(self.group)
            for one in (row, partner.max(0))
        )
        x = (partner < 0).where(own, own - other)
        scale = x.largest_size().max(1e-30) * (1 / 127)  # a NaN reaches the result through this
        rounded = x.round_to_int8(scale)
        total = rounded.to(I32).sum()
        # Weights are stored with an offset, which the first value of a dot product takes off.
        offset = 8 if self.is_int4 else 128 if self.vnni else 0
        record = self.record(row, group)
        record.store(rounded)
        for place, value in enumerate([scale, total * -offset, total.to(F32) * scale]):
            (record + (self.group // 4 + place)).store(value)

    def multiply_panel(self, panel: Value, following: Value) -> None:
        code, widest = self.code, self.tile_rows[0]
        # Past the matrix's end, the last strip is computed again. So is an odd last row.
        strips = [
            (panel * self.panel_strips + n).min(self.strips - 1) for n in range(self.panel_strips)
        ]
        # Each tile prefetches an equal part of the next panel, so reading overlaps the arithmetic.
        tiles = (self.rows + (widest - 1)) // widest
        step_bytes = _STEP_BYTES * self.panel_strips // self.planes
        pace = (tiles + (step_bytes - 1)) // tiles
        ahead = Variable(following * self.panel_strips * self.strip_bytes)
        row = Variable(code.constant(0))
        for count, smaller in zip(self.tile_rows, (*self.tile_rows[1:], 0), strict=True):
            for _ in code.repeat(lambda: row.value + smaller < self.rows):  # noqa: B023
                rows = [(row.value + n).min(self.rows - 1) for n in range(count)]
                self.multiply_tile(rows, strips, ahead, pace)
                row.value += count

    def multiply_tile(
        self, rows: list[Value], strips: list[Value], ahead: Variable, pace: Value
    ) -> None:
        code, lanes = self.code, self.lanes
        columns = [(strip, lane) for strip in strips for lane in range(0, STRIP, lanes)]
        weights = [self.weight + (strip * self.strip_bytes + 4 * lane) for strip, lane in columns]
        totals = [[Variable(code.constant(0, F32, lanes)) for _ in columns] for _ in rows]
        words, planes = self.group // 4, self.planes
        steps = words // planes
        for group in code.loop(0, self.groups):
            records = [self.record(row, group) for row in rows]
            firsts = [(record + (words + 1)).load().broadcast(lanes) for record in records]
            dots = [[Variable(first) for _ in columns] for first in firsts]
            # The halves of int4 bytes take a loop each, since both would not fit the registers.
            for plane in range(planes):
                for step in code.loop(0, steps):
                    for n in range(0, self.panel_strips, planes):
                        (self.weight + (ahead.value + pace * n // self.panel_strips)).prefetch()
                    ahead.value += pace
                    place = (group * steps + step) * _STEP_BYTES
                    stored = [(column + place).load(4 * lanes) for column in weights]
                    if self.is_int4:
                        stored = [(one.view(I16) >> 4 * plane).view(I8) & 15 for one in stored]
                    self.add_step(dots, stored, [one + (step * planes + plane) for one in records])
            for column, (strip, lane) in enumerate(columns):
                if self.is_int4:
                    pair = self.scale + ((strip * self.groups + group) * (2 * STRIP) + lane)
                    scale, zero = ((pair + n).load(lanes).real() for n in (0, STRIP))
                for record, row_dots, row_totals in zip(records, dots, totals, strict=True):
                    numbers, total = (record + words).view(F32), row_totals[column]
                    dot = row_dots[column].value.to(F32)
                    if self.is_int4:
                        dot *= scale
                        total.value = zero.fma((numbers + 2).load(), total.value)
                    total.value = dot.fma(numbers.load(), total.value)
        for row, row_totals in zip(rows, totals, strict=True):
            for (strip, lane), total in zip(columns, row_totals, strict=True):
                output = strip * STRIP + lane
                if not self.is_int4:
                    total.value *= (self.scale + output).load(lanes).real()
                (self.result + (row * self.strips * STRIP + output)).store(total.value)

    def add_step(
        self, dots: list[list[Variable]], weights: list[Value], inputs: list[Pointer]
    ) -> None:
        for address, row_dots in zip(inputs, dots, strict=True):
            x = address.load().broadcast(self.lanes).view(I8)
            for column, dot in zip(weights, row_dots, strict=True):
                dot.value = self.add_products(dot.value, column, x)

    def add_products(self, total: Value, weights: Value, x: Value) -> Value:
        """Adds four products of an unsigned weight and a signed input to each lane."""
        call, words = self.code.call, total.ir.type
        if self.vnni:
            name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
            return call(name, words, total, weights.view(I32), x.view(I32))
        if not self.is_int4:
            # Pairs are added in 16 bits. They fit if the weight's sign is moved to the input.
            signed = weights ^ -128
            weights, x = (self.with_sign(one, signed) for one in (signed, x))
        if self.lanes == 16:
            pairs = call("llvm.x86.avx512.pmaddubs.w.512", vector(I16, 32), weights, x)
            return total + call("llvm.x86.avx512.pmaddw.d.512", words, *pairs.pair(1))
        pairs = call("llvm.x86.avx2.pmadd.ub.sw", vector(I16, 16), weights, x)
        return total + call("llvm.x86.avx2.pmadd.wd", words, *pairs.pair(1))

    def with_sign(self, values: Value, signs: Value) -> Value:
        """Negates the bytes whose sign is negative. Where that is zero, the result is not used."""
        if self.lanes == 16:
            return (signs < 0).where(values.pair(0)[1] - values, values)
        return self.code.call("llvm.x86.avx2.psign.b", values.ir.type, values, signs)
