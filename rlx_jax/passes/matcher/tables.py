"""Constant arrays, kept as a line of values and a step along it for each axis.

A broadcast is a step of 0. A mask that depends only on `key - query` has the steps -1 and 1, so its
`[T, S]` elements take `T + S - 1` values, and arithmetic on it never forms the whole.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.layouts import Layout, Shape

LARGEST = 2**22
"""The most values that are ever computed for one constant."""


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """A constant array whose element at `index` is `values[origin + index · steps]`.

    A causal mask of shape `[3, 3]` has the values `[1, 1, 1, 0, 0]`, the steps `(-1, 1)` and the
    origin 2.
    """

    values: np.ndarray
    shape: Shape
    steps: tuple[int, ...]
    """How far along `values` each axis moves. It is 0 for an axis of size 1."""

    @classmethod
    def of(cls, array: np.ndarray, shape: Shape) -> "Table":
        """Returns the table of an array that broadcasts to `shape`."""
        own = (1,) * (len(shape) - array.ndim) + array.shape
        plane = array.squeeze()
        # A stored mask is compressed too, so that it compares with one made from a formula.
        if plane.ndim == 2 and (line := diagonals(plane)) is not None:
            signs = iter((-1, 1))
            return cls(line, shape, tuple(next(signs) if size > 1 else 0 for size in own))
        steps = tuple(step * (size > 1) for size, step in layouts.axes_of(own))
        return cls(array.ravel(), shape, steps)

    @property
    def origin(self) -> int:
        """The index in `values` of the first element, which leaves room for negative steps."""
        return sum(max(-step, 0) * (n - 1) for n, step in zip(self.shape, self.steps, strict=True))

    @property
    def layout(self) -> Layout:
        return layouts.canonical(zip(self.shape, self.steps, strict=True))

    @property
    def array(self) -> np.ndarray:
        """The elements as a read-only view, with size 1 along the axes on which they repeat."""
        pairs = zip(self.shape, self.steps, strict=True)
        return self.view([(size if step else 1, step) for size, step in pairs])

    def view(self, digits: Sequence[layouts.Digit]) -> np.ndarray:
        """Returns an array with an axis for each digit of a layout over the values."""
        sizes, strides = [d[0] for d in digits], [d[1] * self.values.strides[0] for d in digits]
        start = self.values[self.origin :]
        return np.lib.stride_tricks.as_strided(start, sizes, strides, writeable=False)

    def place(self, shape: Shape, axes: Sequence[int]) -> "Table":
        """Returns the table broadcast or transposed to `shape`, where its own axes are `axes`."""
        steps = dict(zip(axes, self.steps, strict=True))
        return Table(self.values, shape, tuple(steps.get(axis, 0) for axis in range(len(shape))))

    def slice(self, starts: Sequence[int], shape: Shape, strides: Sequence[int]) -> "Table":
        """Returns the part of `shape` that begins at `starts`, with only the values in its span."""
        steps = tuple(
            step * stride * (size > 1)
            for step, stride, size in zip(self.steps, strides, shape, strict=True)
        )
        first = self.origin + sum(i * step for i, step in zip(starts, self.steps, strict=True))
        first -= Table(self.values, shape, steps).origin
        count = 1 + sum(abs(step) * (size - 1) for size, step in zip(shape, steps, strict=True))
        part = Table(self.values[first : first + count], shape, steps)
        # Others take every value for an element, so any that the slice steps over must go.
        return part if _has_no_gaps(part.layout) else Table.of(np.array(part.array), shape)

    def reshape(self, shape: Shape) -> "Table | None":
        """Returns the table in another shape, or None if that would need too large a copy."""
        try:
            runs = [layouts.compose([axis], self.layout) for axis in layouts.axes_of(shape)]
            # If each new axis is a single digit, the same values serve with new steps.
            if all(len(run) < 2 for run in runs):
                return Table(self.values, shape, tuple(run[0][1] if run else 0 for run in runs))
        except layouts.Unaligned:
            pass
        if math.prod(shape) > LARGEST:
            return None
        return Table.of(np.broadcast_to(self.array, self.shape).reshape(shape), shape)

    def progression(self) -> tuple[int, list[int]] | None:
        """Returns its first element and slopes, if it is whole numbers linear in the index."""
        values = self.values.astype(np.float64)
        slope = values[1] - values[0] if len(values) > 1 else 0.0
        # Float64 holds whole numbers of this size exactly, and their differences too.
        is_whole = (abs(values) < 2**52).all() and (values == np.floor(values)).all()
        if not is_whole or (np.diff(values) != slope).any():
            return None
        return int(values[self.origin]), [int(slope) * step for step in self.steps]


def _has_no_gaps(layout: Layout) -> bool:
    """Returns whether a layout reads every value between its first and its last."""
    reach = 1
    for step, size in sorted((abs(step), size) for size, step in layout):
        if step > reach:
            return False
        reach += step * (size - 1)
    return True


def diagonals(plane: np.ndarray) -> np.ndarray | None:
    """Returns the value on each diagonal, from the bottom left, if each has only one."""
    # A view with opposite strides has constant diagonals by construction.
    if plane.strides[0] != -plane.strides[1]:
        height = max(2**18 // plane.shape[1], 1)  # So that the comparisons take little memory.
        for top in range(0, len(plane) - 1, height):
            rows = plane[top : top + height + 1]
            if not np.array_equal(rows[1:, 1:], rows[:-1, :-1]):
                return None
    return np.concatenate([plane[::-1, 0], plane[0, 1:]])


def map_elements(f: Callable[..., np.ndarray | None], tables: Sequence[Table]) -> Table | None:
    """Applies an elementwise function to tables of one shape, unless the result is too large."""
    shape, steps = tables[0].shape, {table.steps for table in tables if any(table.steps)}
    # If all that vary have the same steps, the function can run on their lines of values alone.
    is_aligned = len(steps) < 2
    arrays = [table.values if is_aligned else table.array for table in tables]
    if math.prod(np.broadcast_shapes(*(array.shape for array in arrays))) > LARGEST:
        return None
    if (result := f(*arrays)) is None:
        return None
    if is_aligned:
        return Table(result, shape, steps.pop() if steps else tables[0].steps)
    return Table.of(result, shape)


def add_linear(a: Table, b: Table, sign: int) -> Table | None:
    """Returns `a + sign · b` in int64, if both are linear functions of the index."""
    if max(len(a.values), len(b.values)) > LARGEST:
        return None
    if (first := a.progression()) is None or (second := b.progression()) is None:
        return None
    slopes = [p + sign * q for p, q in zip(first[1], second[1], strict=True)]
    # The result takes only multiples of this, so its line of values needs no others.
    unit = math.gcd(*slopes) or 1
    steps = tuple(slope // unit for slope in slopes)
    count = 1 + sum(abs(step) * (size - 1) for size, step in zip(a.shape, steps, strict=True))
    if count > LARGEST:
        return None
    origin = Table(a.values, a.shape, steps).origin
    return Table(first[0] + sign * second[0] + unit * (np.arange(count) - origin), a.shape, steps)
