"""Matches nearest-neighbour doubling, written with `repeat`, a broadcast or `jax.image.resize`.

All of those are views, so there is no arithmetic to look for. The result is a doubling if it is a
view of an array a quarter its size that reads one element for each 2×2 block of pixels.
"""

import math
from collections.abc import Iterator

from rlx_jax.ir.kinds import OpKind
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.graph import Node, Value
from rlx_jax.passes.matcher.rewrites import Miss, Operand, Rewrite, attempt
from rlx_jax.passes.matcher.table import pattern
from rlx_jax.passes.matcher.terms import Term, as_view, is_float
from rlx_jax.primitives.resize import resize_nearest_2x

_LONGEST = 16  # With no limit on the views, a long chain of reshapes would take quadratic time.
_RAISED = Mark("raised", OpKind.RESIZE_NEAREST_2X, "raised from a repeat of each pixel")


@pattern()
def match(node: Node) -> Iterator[Rewrite | Miss | None]:
    if node.op in ("reshape", "gather") and is_float(node.outputs[0]):
        shape = node.outputs[0].aval.shape
        # Channels are last, with any number of batch axes, or else the image is NCHW.
        if len(shape) >= 3:
            yield attempt(_doubling, node, (math.prod(shape[:-3]), *shape[-3:]), 3)
        if len(shape) == 4:
            yield attempt(_doubling, node, shape, 1)


def _doubling(node: Node, shape: tuple[int, ...], channel_axis: int) -> Rewrite | None:
    axes, spatial = layouts.axes_of(shape), {1, 2, 3} - {channel_axis}
    if any(shape[axis] % 2 for axis in spatial):
        return None
    image = _quarter(node.outputs[0])
    # The digit `(2, stride)` steps to the next pixel along an axis, within one block.
    if image is None or image.varies(*((2, axes[axis][1]) for axis in spatial)):
        return None
    # The kernel's input is every second pixel of the result.
    halved = [(n // 2, 2 * step) if a in spatial else (n, step) for a, (n, step) in enumerate(axes)]
    source = Term(image.value, layouts.compose(halved, image.layout))
    operand = Operand(source, tuple(n for n, _ in halved), node.outputs[0].aval.dtype)
    return Rewrite(node, resize_nearest_2x, [operand], {"channel_axis": channel_axis}, _RAISED)


def _quarter(value: Value) -> Term | None:
    """Returns `value` as a view of the nearest array a quarter its size.

    `term` would go too far if that array is a doubling itself.
    """
    size, layout = value.aval.size, layouts.whole(value.aval.size)
    for _ in range(_LONGEST):
        if value.aval.size * 4 <= size or not value.node or not (step := as_view(value.node)):
            break
        value, layout = step[0], layouts.compose(layout, step[1])
    return Term(value, layout) if value.aval.size * 4 == size else None
