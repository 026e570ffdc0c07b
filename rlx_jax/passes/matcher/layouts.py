"""Layouts, which say where each element of a view lies in the array behind it.

A *frame* is a set of positions, numbered in row-major order: usually the elements of the array that
a pattern is looking at. A *layout* maps each position of a frame to a flat index of an array. It is
a tuple of *digits* `(size, stride)`, most significant first. Write the position as a mixed-radix
number with those sizes, multiply each digit by its stride, and add. These are NumPy's strided
views, counted in elements, and a stride of 0 is a broadcast.

Take `x` of shape `[2, 3]`, and `s = x.sum(-1, keepdims=True)`:

| View                        | Frame    | Array | Layout             |
|-----------------------------|----------|-------|--------------------|
| `x`, or any reshape of it   | `[2, 3]` | `x`   | `((6, 1),)`        |
| `x.T`                       | `[3, 2]` | `x`   | `((3, 1), (2, 3))` |
| `s`, broadcast in `x / s`   | `[2, 3]` | `s`   | `((2, 1), (3, 0))` |

Position 4 of `x.T` has the digits 2 and 0, so it is element `2 * 1 + 0 * 3` of `x`: `x[0, 2]`.

A digit also names a direction in a frame. `axes_of((2, 3))` is `[(2, 3), (3, 1)]`: down a column,
and along a row. `compose([(3, 1)], layout)` is what one row of the frame reads. For `s` that is
`((3, 0),)`, one element three times, which is how a pattern asks "is this the same along a row?".

A reshape does not show in a layout, and `canonical` gives each view one spelling. So two views of
an array hold the same elements in the same order if their layouts are equal.
"""

import functools
import math
from collections.abc import Iterable, Sequence

from jax import Array, lax

Digit = tuple[int, int]
"""A `(size, stride)` pair: `size` positions that lie `stride` elements apart."""
Layout = tuple[Digit, ...]
Shape = tuple[int, ...]


class Unaligned(Exception):
    """Raised when no strided view describes a composition. The driver takes it for no match.

    It happens, for example, along an axis of `x.T.reshape(6, 4)` where `x` is `[6, 4]`.
    """


def canonical(digits: Iterable[Digit]) -> Layout:
    """Returns the one spelling of a layout: with no digit of size 1, and none that could merge."""
    merged: list[Digit] = []
    for size, stride in digits:
        if size == 1:
            continue
        # The digit before steps just past the end of this one, so together they are one run.
        if merged and merged[-1][1] == size * stride:
            size *= merged.pop()[0]
        merged.append((size, stride))
    return tuple(merged)


def whole(size: int) -> Layout:
    """Returns the layout that reads an array of `size` elements in order."""
    return ((size, 1),) if size != 1 else ()


def axes_of(shape: Sequence[int]) -> list[Digit]:
    """Returns a digit for each axis of an array."""
    return [(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape)]


@functools.lru_cache(maxsize=1024)
def broadcast(own: Shape, shape: Shape, axes: Shape | None = None) -> Layout:
    """Returns the layout of an array of shape `own` that is broadcast to `shape`.

    `axes` says where its own axes go. By default they are the last ones, as in NumPy.
    """
    placed = range(len(shape) - len(own), len(shape)) if axes is None else axes
    strides = {axis: d[1] for axis, d in zip(placed, axes_of(own), strict=True) if d[0] != 1}
    return canonical((int(size), strides.get(axis, 0)) for axis, size in enumerate(shape))


def reduction_result(shape: Sequence[int], axes: Sequence[int]) -> Layout:
    """Returns the layout of a reduction's result, broadcast back over its operand's `shape`."""
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return broadcast(kept, tuple(shape))


def compose(outer: Iterable[Digit], inner: Layout) -> Layout:
    """Returns the layout of a view of a view.

    `outer` maps the new frame to positions of an old one, and `inner` maps those to the array.
    """
    digits: list[Digit] = []
    for size, stride in outer:
        digits += _run(size, stride, inner) if stride and size != 1 else [(size, 0)]
    return canonical(digits)


def _run(count: int, step: int, layout: Layout) -> list[Digit]:
    """Returns the digits at which a layout puts `count` positions, `step` apart from 0."""
    digits = []
    # From the least significant digit up, `count` positions remain, `step` units of this digit
    # apart.
    for size, stride in reversed(layout):
        # Each step passes over this digit whole, so it never changes.
        if step % size == 0:
            step //= size
            continue
        taken = min(count, size // step)
        # Unless the run divides the digit evenly, it carries into the next at irregular places.
        if size % step or count % taken or size // step % taken:
            raise Unaligned
        digits.append((taken, stride * step))
        count, step = count // taken, 1
        if count == 1:
            return digits[::-1]
    raise Unaligned


def inverse(digits: Iterable[Digit]) -> Layout:
    """Returns the layout that undoes a transpose, which reads each element of its array once."""
    digits = list(digits)
    own = axes_of([size for size, _ in digits])
    return canonical(own[i] for i in sorted(range(len(own)), key=lambda i: -digits[i][1]))


def is_constant(layout: Layout) -> bool:
    """Returns whether every position reads the same element."""
    return not any(stride for _, stride in layout)


def repeats(layout: Layout) -> bool:
    """Returns whether any element is read more than once, as in a broadcast."""
    return not all(stride for _, stride in layout)


def arrange(array: Array, layout: Layout, shape: Shape) -> Array:
    """Computes the view that a layout describes, as an array of `shape`.

    The layout must read every element of `array`.
    """
    if layout == whole(array.size):
        return lax.reshape(array, shape)
    digits = _refine(layout, shape, array.shape)
    # Split the array into its digits as they are stored, put those in the layout's order, and
    # broadcast along the digits of stride 0.
    kept = [place for place, (_, stride) in enumerate(digits) if stride]
    stored = sorted(kept, key=lambda place: -digits[place][1])
    array = lax.reshape(array, [digits[place][0] for place in stored])
    array = lax.transpose(array, [stored.index(place) for place in kept])
    return lax.reshape(lax.broadcast_in_dim(array, [size for size, _ in digits], kept), shape)


def _refine(layout: Layout, shape: Shape, own: Shape) -> list[Digit]:
    """Cuts the digits at the axes of both arrays, since sharded axes cannot always be merged."""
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
