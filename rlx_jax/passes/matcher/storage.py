"""The order in which an array lies in memory, where that is not the order in which code reads it.

XLA folds a transpose into the loop that reads it, but has to copy the array for a kernel. So a
pattern runs its kernel on the array as it is stored, and transposes the result instead. XLA folds
that transpose into the next reader, or cancels it against the next transpose.
"""

from collections.abc import Callable, Mapping

from jax import Array

from rlx_jax.ir.equations import caps_of
from rlx_jax.ir.kinds import OpCaps
from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.graph import JAX_ACTIVATIONS, Node, Value
from rlx_jax.passes.matcher.layouts import Digit, Layout, Shape
from rlx_jax.passes.matcher.terms import Term, as_view, is_float
from rlx_jax.policy.targets import expected_target


def stored_digits(layout: Layout, shape: Shape) -> list[tuple[int, Digit]]:
    """Returns the digits of a frame of `shape`, each with its axis, in the order of their storage.

    `layout` maps the frame to memory. A broadcast has no such order, and keeps the frame's.
    """
    found = []
    for axis, (size, stride) in enumerate(layouts.axes_of(shape)):
        for part, step in layouts.compose([(size, stride)], layout):
            size //= part
            found.append((step, axis, (part, stride * size)))
    if not layouts.repeats(layout):
        found.sort(key=lambda item: -item[0])
    return [(axis, digit) for _, axis, digit in found]


def after_convolution(t: Term, depth: int = 3) -> Layout | None:
    """Returns how a term is stored, if a channels-first convolution makes it on a CPU.

    Convolutions run there with channels last, whoever runs them. Their result is transposed
    afterwards, along with any elementwise steps such as a bias.
    """
    if not t.op or layouts.repeats(t.inner.layout):
        return None
    if t.op == "conv_general_dilated":
        batch, channels, *pixels = t.node.eqn.params["dimension_numbers"].out_spec
        axes = layouts.axes_of(t.inner.value.aval.shape)
        if channels == len(axes) - 1 or expected_target().platform != "cpu":
            return None
        stored = layouts.inverse(axes[axis] for axis in (batch, *pixels, channels))
        return layouts.compose(t.inner.layout, stored)
    if not depth or not _is_elementwise(t.node) or not all(map(is_float, t.node.inputs)):
        return None
    return next(filter(None, (after_convolution(arg, depth - 1) for arg in t.args)), None)


def is_written_as_read(t: Term) -> bool:
    """Returns whether XLA folds a transpose of this term into the step that computes it."""
    return bool(t.op) and (t.op == "dot_general" or _is_elementwise(t.node))


def _is_elementwise(node: Node) -> bool:
    """Returns whether a node is an elementwise step of XLA's own."""
    is_listed = node.op in JAX_ACTIVATIONS or OpCaps.ELEMENTWISE in caps_of(node.eqn)
    return is_listed and not node.call


def after_transposes(value: Value) -> tuple[Value, Layout]:
    """Follows a value through the reshapes and transposes that alone read it.

    It returns the last of them, and the layout in which that reads `value`.
    """
    layout = layouts.whole(value.aval.size)
    while (user := value.sole_user) and (view := as_view(user)) and view[0] is value:
        aval = user.outputs[0].aval
        if (aval.size, aval.dtype) != (value.aval.size, value.aval.dtype):
            break
        try:
            value, layout = user.outputs[0], layouts.compose(view[1], layout)
        except layouts.Unaligned:
            break
    return value, layout


def transposing(
    build: Callable[..., object], options: Mapping[str, object], layout: Layout, shape: Shape
) -> tuple[Callable[..., object], Mapping[str, object]]:
    """Returns a rewrite's `build` and options, changed to give that view of the first result."""
    if len(layout) <= 1:
        return build, options
    return _transposed, {"inner": (build, tuple(options.items())), "layout": layout, "shape": shape}


def _transposed(
    *operands: Array | None,
    inner: tuple[Callable[..., Array | tuple[Array, ...]], tuple[tuple[str, object], ...]],
    layout: Layout,
    shape: Shape,
) -> tuple[Array, ...]:
    results = inner[0](*operands, **dict(inner[1]))
    first, *others = results if isinstance(results, tuple) else (results,)
    return layouts.arrange(first, layout, shape), *others
