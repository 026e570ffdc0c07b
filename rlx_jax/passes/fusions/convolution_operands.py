"""Reads a `conv_general_dilated` as the kernel takes it: of images, with the channels last.

A signal is an image of height 1. Other orders of the axes are transposed, as XLA's own convolution
on a CPU does too.
"""

import dataclasses

from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.graph import Node, Value
from rlx_jax.passes.matcher.rewrites import Operand
from rlx_jax.passes.matcher.terms import term
from rlx_jax.policy.targets import expected_target

# These are the dimension numbers of NHWC images, HWIO kernels and NHWC results.
_CHANNELS_LAST = (0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2)


@dataclasses.dataclass(frozen=True)
class Operands:
    """The arguments of `fused_conv_bias_act` for a convolution."""

    x: Operand | Value
    kernel: Operand | Value
    options: dict[str, object]
    order: tuple[int, ...] | None
    """The transpose that gives the convolution's result, or None if a reshape does."""


def why_not(conv: Node) -> str | None:
    """Returns why a convolution is left to XLA, if it is."""
    params, rank = conv.eqn.params, conv.inputs[0].aval.ndim - 2
    if rank not in (1, 2):
        return f"it has {rank} spatial axes, and the kernel takes 1 or 2"
    if set(params["lhs_dilation"]) != {1}:
        return "it is a transposed convolution"
    if params["batch_group_count"] != 1:
        return "it has groups of samples"
    if tuple(params["dimension_numbers"]) != _CHANNELS_LAST and expected_target().platform != "cpu":
        return "only a CPU has a kernel for signals, or for channels that are not last"
    return None


def read(conv: Node) -> Operands:
    """Returns the kernel's arguments for a convolution that `why_not` accepts."""
    params = conv.eqn.params
    (batch, channels, *pixels), (outputs, inputs, *taps), result = params["dimension_numbers"]
    added = 2 - len(pixels)
    options = {
        "strides": (1,) * added + tuple(params["window_strides"]),
        "padding": ((0, 0),) * added + tuple(params["padding"]),
        "kernel_dilation": (1,) * added + tuple(params["rhs_dilation"]),
        "feature_group_count": params["feature_group_count"],
    }
    # The kernel's result has these of the convolution's axes, with None for an added height.
    own = [result[0], *[None] * added, *result[2:], result[1]]
    order = [1] * added + [own.index(axis) for axis in range(len(result))]
    is_reshape = order[added:] == sorted(order[added:])
    return Operands(
        in_order(conv.inputs[0], [batch, *[None] * added, *pixels, channels]),
        in_order(conv.inputs[1], [*[None] * added, *taps, inputs, outputs]),
        options,
        None if is_reshape else tuple(order),
    )


def in_order(value: Value, axes: list[int | None]) -> Operand | Value:
    """Returns an array with its axes in this order, where None adds one of size 1."""
    if axes == list(range(value.aval.ndim)):
        return value
    own = layouts.axes_of(value.aval.shape)
    digits = [(1, 0) if axis is None else own[axis] for axis in axes]
    shape = tuple(size for size, _ in digits)
    return Operand(term(value, layouts.canonical(digits)), shape, value.aval.dtype)
