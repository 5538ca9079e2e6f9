"""A thin layer over llvmlite, so that a kernel can be written as a Python function.

The function runs once, and its operations on `Value` and `Pointer` emit instructions. Python's own
loops and conditions are therefore unrolled, while `Builder.loop` and `Builder.repeat` run in the
compiled code.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir

from emu_gen.model.cpu import openmp
from emu_gen.model.cpu.processor import InstructionSet

I8, I16, I32, I64, F32 = *(ir.IntType(bits) for bits in (8, 16, 32, 64)), ir.FloatType()
ADDRESS = ir.PointerType()
Operand: TypeAlias = "Value | int | float"
ROUND = 1.5 * 2**23  # adding this leaves the nearest integer in a float's low bits


def vector(element: ir.Type, lanes: int | None) -> ir.Type:
    return element if lanes is None else ir.VectorType(element, lanes)


def _operator(integer: str, real: str = "") -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        left, right = self.pair(other)
        emit = getattr(self.code.ir, real if self.element == F32 else integer)
        return Value(self.code, emit(left.ir, right.ir))

    return apply


@dataclass(frozen=True)
class Value:
    """A number or a vector. Beside a vector, a number stands for itself in every lane."""

    code: "Builder"
    ir: Any

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__ = _operator("sub", "fsub")
    __truediv__ = _operator("", "fdiv")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __xor__ = _operator("and_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")

    def __lt__(self, other: Operand) -> "Value":
        left, right = self.pair(other)
        compare = self.code.ir.fcmp_ordered if self.element == F32 else self.code.ir.icmp_signed
        return Value(self.code, compare("<", left.ir, right.ir))

    @property
    def lanes(self) -> int | None:
        return getattr(self.ir.type, "count", None)

    @property
    def element(self) -> ir.Type:
        return getattr(self.ir.type, "element", self.ir.type)

    def pair(self, other: Operand) -> tuple["Value", "Value"]:
        """Both as values of one type."""
        if not isinstance(other, Value):
            other = self.code.constant(other, self.element)
        lanes = self.lanes or other.lanes
        return self.broadcast(lanes), other.broadcast(lanes)

    def broadcast(self, lanes: int | None) -> "Value":
        if self.lanes == lanes or lanes is None:
            return self
        one = self.code.ir.insert_element(vector(self.element, 1)(None), self.ir, I32(0))
        return Value(self.code, one).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Those lanes of this vector and of `other`, whose lanes are numbered after these."""
        order = vector(I32, len(lanes))([I32(lane) for lane in lanes])
        return Value(self.code, self.code.ir.shuffle_vector(self.ir, (other or self).ir, order))

    def to(self, element: ir.Type) -> "Value":
        """Converts signed integers."""
        build = self.code.ir
        if element == F32:
            convert = build.sitofp
        else:
            convert = build.sext if element.width > self.element.width else build.trunc
        return Value(self.code, convert(self.ir, vector(element, self.lanes)))

    def real(self) -> "Value":
        """As float32, from float32, int8, or the bits of a bfloat16."""
        if self.element == I16:
            return (self.to(I32) << 16).view(F32)
        return self if self.element == F32 else self.to(F32)

    def view(self, element: ir.Type) -> "Value":
        """The same bits as another type, in as many lanes as they fill."""
        before, after = (getattr(one, "width", 32) for one in (self.element, element))
        lanes = self.lanes and self.lanes * before // after
        return Value(self.code, self.code.ir.bitcast(self.ir, vector(element, lanes)))

    def where(self, chosen: "Value", otherwise: Operand) -> "Value":
        """For a comparison's result: `chosen` where it holds."""
        first, second = (one.broadcast(self.lanes).ir for one in chosen.pair(otherwise))
        return Value(self.code, self.code.ir.select(self.ir, first, second))

    def bits(self) -> "Value":
        """For a comparison of vectors: an integer with one bit for each lane."""
        return Value(self.code, self.code.ir.bitcast(self.ir, ir.IntType(self.lanes)))

    def nonzero(self) -> "Value":
        return Value(self.code, self.code.ir.icmp_signed("!=", self.ir, self.element(0)))

    def min(self, other: Operand) -> "Value":
        return (self < other).where(self, other)

    def max(self, other: Operand) -> "Value":
        """A NaN in `self` stays."""
        left, right = self.pair(other)
        return (left < right).where(right, left)

    def fma(self, factor: Operand, addend: Operand) -> "Value":
        """self * factor + addend, rounded once."""
        left, right = self.pair(factor)
        return self.code.call("llvm.fma", left.ir.type, left, right, left.pair(addend)[1])

    def sqrt(self) -> "Value":
        return self.code.call("llvm.sqrt", self.ir.type, self)

    def exp(self) -> "Value":
        """To a few units in the last place between -60 and 60, and constant beyond. NaN stays."""
        low, high = (self.pair(limit)[1] for limit in (-60, 60))
        x = (self < low).where(low, (high < self).where(high, self))
        rounded = x.fma(1 / math.log(2), ROUND)
        twos, coarse = rounded - ROUND, 355 / 512  # log 2 in so few bits that a product is exact
        rest = twos.fma(coarse - math.log(2), twos.fma(-coarse, x))
        series = self.pair(1 / math.factorial(7))[1]
        for power in reversed(range(7)):
            series = series.fma(rest, 1 / math.factorial(power))
        return series * ((rounded.view(I32) + 127) << 23).view(F32)

    def fold(self, combine: Callable[["Value", "Value"], "Value"], lanes: int) -> "Value":
        """Combines the two halves of the vector until so many lanes are left."""
        assert self.lanes and self.lanes.bit_count() == 1
        if self.lanes == lanes:
            return self
        half = self.lanes // 2
        halves = self.shuffle(range(half)), self.shuffle(range(half, self.lanes))
        return combine(*halves).fold(combine, lanes)

    def lane(self, index: int) -> "Value":
        return Value(self.code, self.code.ir.extract_element(self.ir, I32(index)))

    def sum(self) -> "Value":
        return self.fold(Value.__add__, 1).lane(0)

    def largest_size(self) -> "Value":
        """The largest absolute value. Compared as integers, a NaN counts as the largest."""
        return (self.view(I32) & 0x7FFFFFFF).fold(Value.max, 1).lane(0).view(F32)

    def round_to_int8(self, scale: "Value") -> "Value":
        return self.fma(self.code.constant(1, F32) / scale, ROUND).view(I32).to(I8)


@dataclass(frozen=True)
class Pointer:
    """An address that counts in elements. It need not be aligned."""

    code: "Builder"
    ir: Any
    element: Any

    def __add__(self, count: Value | int) -> "Pointer":
        index = count.ir if isinstance(count, Value) else I64(count)
        moved = self.code.ir.gep(self.ir, [index], source_etype=self.element)
        return Pointer(self.code, moved, self.element)

    def view(self, element: Any) -> "Pointer":
        return Pointer(self.code, self.ir, element)

    def load(self, lanes: int | None = None) -> Value:
        loaded = self.code.ir.load(self.ir, align=1, typ=vector(self.element, lanes))
        return Value(self.code, loaded)

    def store(self, value: Value) -> None:
        self.code.ir.store(value.ir, self.ir, align=1)

    def prefetch(self) -> None:
        """Starts to read this line into the second-level cache. Any address is harmless."""
        options = (self.code.constant(number, I32) for number in (0, 2, 1))
        self.code.call("llvm.prefetch.p0", ir.VoidType(), self, *options)

    def fetch_and_increment(self) -> Value:
        one = self.element(1)
        return Value(self.code, self.code.ir.atomic_rmw("add", self.ir, one, "monotonic"))


class Variable:
    """A value that changes from one turn of a loop to the next. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._lanes, self._place = first.lanes, first.code.stack(first.element, first.lanes or 1)
        self.value = first

    @property
    def value(self) -> Value:
        return self._place.load(self._lanes)

    @value.setter
    def value(self, new: Value) -> None:
        self._place.store(new)


class Builder:
    """Emits the body of one function, which every thread runs."""

    def __init__(self, function: ir.Function, instructions: InstructionSet) -> None:
        self.instructions, self.lanes = instructions, instructions.lanes
        self.ir = ir.IRBuilder(function.append_basic_block())

    def constant(self, number: float, element: Any = I64, lanes: int | None = None) -> Value:
        return Value(self, element(float(number) if element == F32 else number)).broadcast(lanes)

    def join(self, numbers: Sequence[Value]) -> Value:
        """A vector of these numbers."""
        joined = vector(numbers[0].element, len(numbers))(None)
        for lane, number in enumerate(numbers):
            joined = self.ir.insert_element(joined, number.ir, I32(lane))
        return Value(self, joined)

    def stack(self, element: Any, count: int) -> Pointer:
        """Uninitialised memory of this thread's own."""
        with self.ir.goto_entry_block():
            self.ir.position_at_start(self.ir.block)
            place = self.ir.alloca(ir.ArrayType(element, count))
        place.align, place.type = 64, ADDRESS
        return Pointer(self, place, element)

    def call(self, name: str, result: ir.Type, *arguments: Value | Pointer) -> Value:
        """Calls one of LLVM's intrinsics or a function of OpenMP."""
        values, module = [argument.ir for argument in arguments], self.ir.module
        if name in ("llvm.fma", "llvm.sqrt"):  # these have a name for each type
            name += f".v{result.count}f32" if isinstance(result, ir.VectorType) else ".f32"
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(result, [value.type for value in values]), name)
        return Value(self, self.ir.call(module.globals[name], values))

    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """`for _ in repeat(condition)` is a while loop."""
        test, body, after = (self.ir.append_basic_block() for _ in range(3))
        self.ir.branch(test)
        self.ir.position_at_end(test)
        self.ir.cbranch(condition().ir, body, after)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(test)
        self.ir.position_at_end(after)

    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """`for index in loop(...)` counts as `range` does."""
        index = Variable(self.constant(0) + start)
        for _ in self.repeat(lambda: index.value < stop):
            yield index.value
            index.value += step

    def thread(self) -> Value:
        return self.call("omp_get_thread_num", I32).to(I64)

    def threads(self) -> Value:
        return self.call("omp_get_num_threads", I32).to(I64)

    def share(self, count: Value) -> Iterator[Value]:
        """A loop over this thread's part of `range(count)`."""
        thread, threads = self.thread(), self.threads()
        return self.loop(count * thread // threads, count * (thread + 1) // threads)

    def barrier(self) -> None:
        self.call(openmp.BARRIER, ir.VoidType())
