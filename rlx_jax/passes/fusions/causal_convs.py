"""Matches a short causal convolution with a filter for each channel, with its bias and activation.

It may be a grouped `conv_general_dilated`, or a sum of products with shifted slices. The zeros
before the first step may come from a `pad` or from the convolution's own padding. As in ports of
PyTorch code, that may pad both ends, if a slice then drops the extra steps.
"""

from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.passes.costs import why_slower_in_jnp
from rlx_jax.passes.fusions import convolution_operands
from rlx_jax.passes.fusions.matmuls import find_tail
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.graph import Node, Value
from rlx_jax.passes.matcher.rewrites import Operand, Rewrite
from rlx_jax.passes.matcher.table import Neighbours, chain_pattern, pattern
from rlx_jax.passes.matcher.terms import Term, is_float, scalar, term
from rlx_jax.policy.targets import expected_target
from rlx_jax.primitives.causal_conv import causal_conv_1d

_KIND = OpKind.CAUSAL_CONV_1D
_TAPS = range(2, 9)  # Longer filters are for `fused_conv_bias_act`.
_FEWEST_ELEMENTS = 2**15  # XLA fuses a smaller sum of products with its neighbours.


def _before_padding(padded: Value, axis: int, steps: int) -> Value | None:
    """Returns the array that has had this many zeros put before it along one axis, and no more."""
    t = term(padded)
    if t.op != "pad" or t.value is not t.inner.value or t.layout != layouts.whole(t.size):
        return None
    source, fill = t.node.inputs
    wanted = [(steps * (own == axis), 0, 0) for own in range(padded.aval.ndim)]
    is_causal = list(t.node.eqn.params["padding_config"]) == wanted and scalar(fill) == 0
    return source if is_causal and t.value.aval.shape == padded.aval.shape else None


def _without_late_steps(conv: Node, axis: int, steps: int) -> Node | None:
    """Returns the slice that alone reads a convolution, if it keeps just the first `steps`."""
    user, shape = conv.outputs[0].sole_user, list(conv.outputs[0].aval.shape)
    shape[axis] = steps
    is_start = user and user.op == "slice" and not any(user.eqn.params["start_indices"])
    return (
        user
        if user
        and is_start
        and list(user.eqn.params["limit_indices"]) == list(user.outputs[0].aval.shape) == shape
        else None
    )


@chain_pattern(
    starts_from=OpCaps.BLAS,
    takes_in=OpCaps.ELEMENTWISE,
    names=(OpKind.PAD, OpKind.SLICE, OpKind.NARROW),
)
def match_convolution(node: Node, neighbours: Neighbours) -> Iterator[Rewrite]:
    if node.op != "conv_general_dilated" or node.inputs[0].aval.ndim != 3:
        return
    (x, kernel), params, dtype = node.inputs, node.eqn.params, node.outputs[0].aval.dtype
    if convolution_operands.why_not(node) or not all(
        is_float(v) and v.aval.dtype == dtype for v in node.inputs
    ):
        return
    (batch, channels, time), (outputs, _, along), result = params["dimension_numbers"]
    taps, width = kernel.aval.shape[along], x.aval.shape[channels]
    is_dense = tuple(params["window_strides"]) == tuple(params["rhs_dilation"]) == (1,)
    is_depthwise = params["feature_group_count"] == width == kernel.aval.shape[outputs]
    if not (is_dense and is_depthwise and taps in _TAPS):
        return
    ((before, after),) = params["padding"]
    x = x if before == taps - 1 else _before_padding(x, time, taps - 1) if before == 0 else None
    if not x:
        return
    order = tuple((result[0], result[2], result[1]).index(axis) for axis in range(3))

    def tail(start: Node) -> tuple[Node, Operand | None, str | None]:
        is_epilogue = order == (0, 1, 2)  # Otherwise the kernel's result is transposed first.
        return (
            find_tail(start, start.outputs[0].aval.shape, neighbours)
            if is_epilogue
            else (start, None, None)
        )

    root, bias, activation = tail(node)
    if after:
        if not (root := _without_late_steps(root, result[2], x.aval.shape[time])):
            return
        # The bias and the activation may each come before or after the slice.
        if not activation and not ((later := tail(root))[1] and bias):
            root, bias, activation = later[0], bias or later[1], later[2]
    own = layouts.axes_of(kernel.aval.shape)
    weights = Operand(term(kernel, layouts.canonical([own[along], own[outputs]])), (taps, width))
    operands = [convolution_operands.in_order(x, [batch, time, channels]), bias, weights]
    mark = Mark("raised", _KIND, "raised from a causal convolution with a group for each channel")
    options = {"activation": activation, "order": order}
    yield Rewrite(root, _convolve, operands, options, mark, source=node)


def _addends(t: Term, depth: int = _TAPS[-1]) -> list[Term]:
    parts = t.args_if("add") if depth else []
    return [addend for part in parts for addend in _addends(part, depth - 1)] or [t]


def _as_tap(product: Term, shape: tuple[int, ...]) -> tuple[int, Value, Term] | None:
    """Matches `padded[:, start : start + T] * weights`, and returns those three."""
    across, down = (shape[2], 1), (shape[0] * shape[1], shape[2])
    for window, weights in product.either_way("mul"):
        if window.op != "slice" or window.inner.layout != layouts.whole(window.size):
            continue
        (padded,), params = window.node.inputs, window.node.eqn.params
        is_along_time = (
            window.inner.value.aval.shape == shape and padded.aval.shape[::2] == shape[::2]
        )
        if is_along_time and set(params["strides"] or [1]) == {1} and not weights.varies(down):
            return params["start_indices"][1], padded, weights.along([across])
    return None


@pattern(starts_from=OpCaps.ELEMENTWISE)
def match_products(node: Node) -> Iterator[Rewrite]:
    total = node.outputs[0] if node.op == "add" else None
    if (
        not (total and is_float(total) and total.aval.ndim == 3)
        or total.aval.size < _FEWEST_ELEMENTS
    ):
        return
    shape, addends = total.aval.shape, _addends(term(total))
    taps = [tap for addend in addends if (tap := _as_tap(addend, shape))]
    if len(taps) != len(addends) or len(taps) not in _TAPS:
        return
    starts, sources, weights = zip(*sorted(taps, key=lambda tap: tap[0]), strict=True)
    x = _before_padding(sources[0], 1, len(taps) - 1)
    is_whole = starts == tuple(range(len(taps))) and len(set(sources)) == 1
    if x and is_whole and x.aval.shape == shape and expected_target().platform == "cpu":
        operands = [
            Operand(term(x), shape, total.aval.dtype),
            None,
            *(Operand(t, (1, shape[2])) for t in weights),
        ]
        mark = Mark("raised", _KIND, "raised from a sum of shifted products")
        options = {"activation": None, "order": (0, 1, 2)}
        yield Rewrite(
            node, _convolve, operands, options, mark, too_costly=why_slower_in_jnp(), anchor=node
        )


def _convolve(
    x: Array, bias: Array | None, *taps: Array, activation: str | None, order: tuple[int, ...]
) -> Array:
    return causal_conv_1d(x, jnp.concatenate(taps), bias, activation=activation)[0].transpose(order)
