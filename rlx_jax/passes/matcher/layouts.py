"""Where each element of a view lies in the array behind it.

A layout maps a flat index of some frame to a flat index of an array. It is a tuple of digits
`(size, stride)`, most significant first, as in NumPy's strided views; stride 0 is a broadcast.
Reshapes do not show in a layout, and each has one spelling, so equal layouts are equal views.
"""

import functools
import math
from collections.abc import Iterable, Sequence

from jax import Array, lax

Digit = tuple[int, int]
Layout = tuple[Digit, ...]
Shape = tuple[int, ...]


class Unaligned(Exception):
    """No strided view describes a composition, as when `[6, 4]` is transposed and read as that."""


def canonical(digits: Iterable[Digit]) -> Layout:
    merged: list[Digit] = []
    for size, stride in digits:
        if size == 1:
            continue
        if merged and merged[-1][1] == size * stride:
            size *= merged.pop()[0]
        merged.append((size, stride))
    return tuple(merged)


def whole(size: int) -> Layout:
    return ((size, 1),) if size != 1 else ()


def axes_of(shape: Sequence[int]) -> list[Digit]:
    """A digit for each axis of an array."""
    return [(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape)]


@functools.lru_cache(maxsize=1024)
def broadcast(own: Shape, shape: Shape, axes: Shape | None = None) -> Layout:
    """An array of shape `own` over `shape`. Its `axes` there are the last ones by default."""
    placed = range(len(shape) - len(own), len(shape)) if axes is None else axes
    strides = {axis: d[1] for axis, d in zip(placed, axes_of(own), strict=True) if d[0] != 1}
    return canonical((int(size), strides.get(axis, 0)) for axis, size in enumerate(shape))


def reduced(shape: Sequence[int], axes: Sequence[int]) -> Layout:
    """The result of a reduction, over the shape of its operand."""
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return broadcast(kept, tuple(shape))


def compose(outer: Iterable[Digit], inner: Layout) -> Layout:
    """`inner` after `outer`."""
    digits: list[Digit] = []
    for size, stride in outer:
        digits += _run(size, stride, inner) if stride and size != 1 else [(size, 0)]
    return canonical(digits)


def _run(count: int, step: int, layout: Layout) -> list[Digit]:
    """Where the indices `0, step, ..., (count - 1) · step` lie."""
    digits = []
    for size, stride in reversed(layout):
        if step % size == 0:
            step //= size
            continue
        taken = min(count, size // step)
        if size % step or count % taken or size // step % taken:
            raise Unaligned
        digits.append((taken, stride * step))
        count, step = count // taken, 1
        if count == 1:
            return digits[::-1]
    raise Unaligned


def is_constant(layout: Layout) -> bool:
    return not any(stride for _, stride in layout)


def repeats(layout: Layout) -> bool:
    return not all(stride for _, stride in layout)


def arrange(array: Array, layout: Layout, shape: Shape) -> Array:
    """The view of a whole array, as an array of `shape`."""
    if layout == whole(array.size):
        return lax.reshape(array, shape)
    digits = _refined(layout, shape, array.shape)
    kept = [place for place, (_, stride) in enumerate(digits) if stride]
    stored = sorted(kept, key=lambda place: -digits[place][1])
    array = lax.reshape(array, [digits[place][0] for place in stored])
    array = lax.transpose(array, [stored.index(place) for place in kept])
    return lax.reshape(lax.broadcast_in_dim(array, [size for size, _ in digits], kept), shape)


def _refined(layout: Layout, shape: Shape, own: Shape) -> list[Digit]:
    """Cuts digits at the axes of both arrays, since sharded axes cannot always be merged."""
    try:
        digits = [digit for axis in axes_of(shape) for digit in compose([axis], layout)]
    except Unaligned:
        digits = list(layout)
    for _, edge in axes_of(own):
        cut = []
        for size, stride in digits:
            is_across = 0 < stride < edge < size * stride and not (
                edge % stride or size * stride % edge
            )
            parts = [(size * stride // edge, edge), (edge // stride, stride)] if is_across else None
            cut += parts or [(size, stride)]
        digits = cut
    return digits
