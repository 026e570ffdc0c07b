"""Arrays in memory, and the masked vector accesses that stay inside them."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rlx_jax.lowering.llvm.language.builder import builder, machine
from rlx_jax.lowering.llvm.language.control import Variable, blocks, loop, when
from rlx_jax.lowering.llvm.language.lanes import iota, lane_sum, splat, transpose
from rlx_jax.lowering.llvm.language.values import (
    FLOAT,
    INT32,
    INT64,
    POINTER,
    Index,
    Operand,
    Value,
    call,
    constant,
    convert,
    instruction,
    mangle,
    minimum,
    type_name,
    where,
)

PADDING = 16
"""This widens a scratch matrix, so that a column does not fall in one cache set."""

_STORED = {"float32": FLOAT, "bfloat16": "i16", "float16": "half", "bool": "i8"}
_STORED |= {"int32": INT32, "int64": INT64, "uint64": POINTER}
_STORED |= {"float8_e4m3fn": "i8", "float8_e5m2": "i8"}  # These can be loaded, but not stored.
_LONGEST_RUN = 256  # Of additions into one lane, before a sum starts afresh.


def _widen(stored: Value, dtype: np.dtype) -> Value:
    """Returns the float32, integer or boolean value of what was loaded from an array of `dtype`."""
    if dtype.name == "bfloat16":  # It is the upper half of a float32.
        return (stored.cast("zext", INT32) << 16).cast("bitcast", FLOAT)
    if dtype.name == "float16":
        return stored.cast("fpext", FLOAT)
    if dtype.name == "float8_e5m2":  # It is the upper half of a float16.
        return (stored.cast("zext", "i16") << 8).cast("bitcast", "half").cast("fpext", FLOAT)
    if dtype.name == "float8_e4m3fn":
        # The shift of the sign-extended byte lines its fields up with a float16's, and the mask
        # clears the copy of the sign that lands in the exponent. The biases then differ by 8.
        bits = (stored.cast("sext", "i16") << 7) & ~0x4000
        value = bits.cast("bitcast", "half").cast("fpext", FLOAT) * 256.0
        return where(abs(value) > 448.0, math.nan, value)  # All ones is its only NaN.
    return stored.differs(0) if dtype.name == "bool" else stored


def _narrow(x: Operand, kind: str, lanes: int) -> Value:
    if kind not in ("i16", "half"):
        return convert(x, kind, lanes)
    x = convert(x, FLOAT, lanes)
    if kind == "half":
        return x.cast("fptrunc", kind)
    # To nearest, with ties to even. The carry could turn a NaN into a number.
    bits = x.cast("bitcast", INT32)
    nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return where(x.equals(x), nearest, 0x7FC0).cast("trunc", kind)


def round_to(x: Value, dtype: Any) -> Value:
    """Returns the float32 value that `x` would have after a store in `dtype`."""
    return _widen(_narrow(x, _STORED[np.dtype(dtype).name], x.lanes), np.dtype(dtype))


@dataclasses.dataclass(frozen=True)
class Span:
    """One vector of adjacent elements along an axis. As an index, it makes an access a vector's."""

    start: Index
    mask: Value | None = None
    """The lanes that exist, if not all do. The others load as 0, and are not stored."""

    @classmethod
    def of(cls, start: Index, count: Index) -> "Span":
        """Returns the span with only its first `count` lanes."""
        is_whole = isinstance(count, int) and count >= machine().lanes
        return cls(start, None if is_whole else iota() < count)

    def __add__(self, offset: Index) -> "Span":
        return Span(self.start + offset, self.mask)

    @property
    def indices(self) -> Value:
        return iota() + self.start

    def keep(self, x: Value, otherwise: Operand) -> Value:
        """Returns `x`, with `otherwise` in the lanes that do not exist."""
        return x if self.mask is None else where(self.mask, x, otherwise)


def spans(count: Index, first: Index = 0) -> Iterator[Span]:
    """Loops over `count` elements a vector at a time. A last, masked vector repeats the body."""
    lanes = machine().lanes
    rest = count % lanes
    stop = first + (count - rest)
    for start in loop(first, stop, lanes):
        yield Span(start)
    if isinstance(rest, Value):
        with when(rest > 0):
            yield Span.of(stop, rest)
    elif rest:
        yield Span.of(stop, rest)


def _masked_spans(count: Index) -> Iterator[Span]:
    """Loops like `spans`, but masks every vector, so that the body is written once."""
    for start in loop(0, count, machine().lanes):
        yield Span.of(start, count - start)


@dataclasses.dataclass(frozen=True)
class Ref:
    """A strided view of memory. An index for every axis loads or stores, and fewer give a view.

    Indices are not checked. A `Span` may index an axis whose stride is 1, or 0 for a load.
    """

    pointer: Value
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """The strides count elements, not bytes."""

    @classmethod
    def dense(cls, pointer: Value, dtype: Any, *shape: int) -> "Ref":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(pointer, np.dtype(dtype), shape, strides)

    @classmethod
    def on_stack(cls, dtype: Any, *shape: int) -> "Ref":
        """Allocates a few hundred bytes at most, since XLA's threads have small stacks."""
        name, size = f"%{builder().fresh()}", math.prod(shape) * np.dtype(dtype).itemsize
        builder().entry.append(f"{name} = alloca [{size} x i8], align 64")
        return cls.dense(Value(POINTER, 1, name), dtype, *shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def reshape(self, *shape: int) -> "Ref":
        """Gives a dense array another shape. One size may be -1."""
        rest = math.prod(self.shape) // abs(math.prod(shape))
        return Ref.dense(self.pointer, self.dtype, *(rest if n == -1 else n for n in shape))

    def transpose(self, *axes: int) -> "Ref":
        shape, strides = (tuple(part[a] for a in axes) for part in (self.shape, self.strides))
        return Ref(self.pointer, self.dtype, shape, strides)

    @property
    def T(self) -> "Ref":
        return self.transpose(1, 0)

    def broadcast(self) -> "Ref":
        """Returns the view in which any index along an axis of size 1 finds its one element."""
        strides = (stride * (n > 1) for n, stride in zip(self.shape, self.strides, strict=True))
        return dataclasses.replace(self, strides=tuple(strides))

    def shifted(self, *starts: Index) -> "Ref":
        """Returns the view whose first element is the one at `starts`."""
        return dataclasses.replace(self, pointer=self.address(*starts))

    def corner(self, *shape: int) -> "Ref":
        """Returns the view that ends sooner along each axis."""
        return dataclasses.replace(self, shape=shape)

    def address(self, *indices: "Index | Span") -> Value:
        pointer, element = self.pointer, _STORED[self.dtype.name]
        for index, stride in zip(indices, self.strides, strict=False):
            if isinstance(index, Span):
                if stride > 1:
                    raise ValueError(
                        f"A span needs adjacent elements, but they are {stride} apart."
                    )
                index = index.start
            if isinstance(stride, Value):  # A subroutine is given its first stride.
                index, stride = index * stride, 1
            if stride and not (isinstance(index, int) and index == 0):
                step = f"[{stride} x {element}], {pointer}, {convert(index, INT64, 1)}"
                pointer = instruction(POINTER, 1, f"getelementptr {step}")
        return pointer

    def prefetch(self, *indices: Index, level: int = 1) -> None:
        """Asks for an element's line in a level of the cache. It may lie outside the array."""
        options = (constant(n, INT32) for n in (0, 4 - level, 1))
        call("llvm.prefetch.p0", "void", 1, self.address(*indices), *options)

    def __getitem__(self, key: Any) -> Any:
        key = key if isinstance(key, tuple) else (key,)
        pointer, kind, rank = self.address(*key), _STORED[self.dtype.name], len(key)
        if rank < len(self.shape):
            return Ref(pointer, self.dtype, self.shape[rank:], self.strides[rank:])
        span = next((i for i, n in zip(key, self.strides, strict=True) if _is_span(i) and n), None)
        lanes = 1 if span is None else machine().lanes
        if span is None or span.mask is None:
            text = f"load {type_name(kind, lanes)}, {pointer}, align {self.dtype.itemsize}"
            loaded = _widen(instruction(kind, lanes, text), self.dtype)
            return splat(loaded) if any(map(_is_span, key)) else loaded
        others = self._alignment, span.mask, Value(kind, lanes, "zeroinitializer")
        name = f"llvm.masked.load.{mangle(kind, lanes)}.p0"
        return _widen(call(name, kind, lanes, pointer, *others), self.dtype)

    def __setitem__(self, key: Any, x: Operand) -> None:
        key = key if isinstance(key, tuple) else (key,)
        pointer, span = self.address(*key), next(filter(_is_span, key), None)
        x = _narrow(x, _STORED[self.dtype.name], 1 if span is None else machine().lanes)
        if span is None or span.mask is None:
            builder().emit(f"store {x}, {pointer}, align {self.dtype.itemsize}")
        else:
            name = f"llvm.masked.store.{mangle(x.kind, x.lanes)}.p0"
            call(name, "void", 1, x, pointer, self._alignment, span.mask)

    @property
    def _alignment(self) -> Value:
        return constant(self.dtype.itemsize, INT32)


def _is_span(index: object) -> bool:
    return isinstance(index, Span)


def fill(target: Ref, value: float) -> None:
    """Sets every element of a dense array."""
    flat = target.reshape(-1)
    for span in spans(len(flat)):
        flat[span] = value


def copy(target: Ref, source: Ref, rows: Index, columns: Index, *, ahead: int = 0) -> None:
    """Copies the corner of one matrix to another, in the other's dtype.

    Hardware does not foresee short rows that lie far apart, so they may be fetched `ahead`.
    """
    for row in loop(rows):
        for span in spans(columns):
            if ahead:
                source.prefetch(row + ahead, span.start)
            target[row, span] = source[row, span]


def copy_transposed(
    target: Ref, source: Ref, rows: Index, columns: Index, *, prefetch: bool = False
) -> None:
    """Copies `source[:rows, :columns].T`. The target needs room for whole vectors both ways.

    With `prefetch`, each band of rows asks for the next, as for a source that is in no cache.
    """
    lanes = machine().lanes
    is_whole = isinstance(rows, int) and rows % lanes == 0
    # A transpose is long to compile, so it is written only once where masked loads cost nothing.
    is_masked = isinstance(columns, Value) and lanes == 16
    for first in loop(0, rows, lanes):
        lines = [
            source[first + i if is_whole else minimum(first + i, rows - 1)] for i in range(lanes)
        ]
        for span in _masked_spans(columns) if is_masked else spans(columns):
            for i in range(lanes * prefetch):
                source.prefetch(first + lanes + i, span.start, level=2)
            for i, column in enumerate(transpose([line[span] for line in lines])):
                target[span.start + i, Span(first)] = column


def sums_over(count: int, terms: Callable[[Span], Sequence[Value]], results: int) -> list[Value]:
    """Sums each of the vectors that `terms` gives over `count` elements.

    Two chains of additions hide each other's latency, and a long sum is taken in runs, so that its
    rounding error grows slowly.
    """
    lanes = machine().lanes
    totals = [Variable(0.0) for _ in range(results)]
    rest = count % (2 * lanes)

    def add(sums: list[Variable], span: Span) -> None:
        for total, term in zip(sums, terms(span), strict=True):
            total.value += span.keep(term, 0.0)

    for first, length in blocks(count, 2 * lanes * _LONGEST_RUN):
        even, odd = ([Variable(splat(0.0)) for _ in totals] for _ in range(2))
        for start in loop(first, first + (length - length % (2 * lanes)), 2 * lanes):
            add(even, Span(start))
            add(odd, Span(start + lanes))
        if rest:
            with when(first + length >= count):
                for span in spans(rest, count - rest):
                    add(even, span)
        for total, a, b in zip(totals, even, odd, strict=True):
            total.value += lane_sum(a.value + b.value)
    return [total.value for total in totals]
