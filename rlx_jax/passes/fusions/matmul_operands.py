"""Reads a `dot_general` as rows times a matrix of weights, which is what the matmul kernels
take.
"""

import dataclasses
import math

import jax.numpy as jnp

from rlx_jax.lowering.common.affine import FEW_ROWS, is_large_for_cpu
from rlx_jax.passes.matcher import layouts, matmuls
from rlx_jax.passes.matcher.graph import Node, Value
from rlx_jax.passes.matcher.rewrites import Operand
from rlx_jax.passes.matcher.terms import is_float, term
from rlx_jax.policy.targets import expected_target


@dataclasses.dataclass(frozen=True)
class Factors:
    """The two operands of a matmul kernel, and how they relate to the `dot_general`."""

    x: Operand | Value
    kernel: Operand | Value
    shape: tuple[int, ...]
    """The shape of the kernel's result."""
    is_transposed: bool = False
    """Whether the weights are stored `[out, in]`."""
    is_swapped: bool = False
    """Whether the `dot_general` has the weights on its left, and so gives the result's
    transpose.
    """
    pays_alone: bool = False
    """Whether it is worth a kernel with no bias, activation or sum to take in."""


def factors(dot: Node) -> Factors | None:
    """Returns the kernel's operands for a floating-point `dot_general` with no batch axes."""
    if matmuls.roles(dot, 0)[0] or not all(map(is_float, (*dot.inputs, *dot.outputs))):
        return None
    return _for_cpu(dot) or _as_written(dot)


def _as_written(dot: Node) -> Factors | None:
    """Matches exactly `x @ kernel`, in one dtype and with a kernel that is 2D and unsharded."""
    x, kernel, result = (value.aval for value in (*dot.inputs, *dot.outputs))
    contracted = [matmuls.roles(dot, side)[1] for side in range(2)]
    if kernel.ndim != 2 or contracted != [[x.ndim - 1], [0]]:
        return None
    if not x.dtype == kernel.dtype == result.dtype or any(kernel.sharding.spec.partitions):
        return None
    return Factors(dot.inputs[0], dot.inputs[1], result.shape)


def _for_cpu(dot: Node) -> Factors | None:
    """Matches any large matmul on a CPU, in any order of axes, with its weights as stored.

    Only a CPU has a kernel that beats XLA's own matmul, so other devices keep their programs.
    """
    dtype, dtypes = dot.outputs[0].aval.dtype, {value.aval.dtype for value in dot.inputs}
    # The kernel casts its operands to the result's dtype, which must not round them.
    is_exact = dtypes == {dtype} or (dtype == jnp.float32 and jnp.dtype("float64") not in dtypes)
    if expected_target().platform != "cpu" or not is_exact or dtype == jnp.float64:
        return None
    shapes = [[dot.inputs[s].aval.shape[a] for a in matmuls.roles(dot, s)[2]] for s in range(2)]
    # In `weights @ x` with few columns in `x`, those columns are the kernel's rows.
    is_swapped = math.prod(shapes[1]) <= FEW_ROWS < math.prod(shapes[0])
    sides = (1, 0) if is_swapped else (0, 1)
    x, weights = (dot.inputs[side] for side in sides)
    batch, columns = shapes[sides[0]], math.prod(shapes[sides[1]])
    depth = weights.aval.size // columns
    if not is_large_for_cpu(depth, columns):
        return None
    if any(weights.aval.sharding.spec.partitions):
        return None

    def digits(side: int) -> tuple[list[layouts.Digit], list[layouts.Digit]]:
        axes = layouts.axes_of(dot.inputs[side].aval.shape)
        _, contracted, free = matmuls.roles(dot, side)
        return [axes[axis] for axis in free], [axes[axis] for axis in contracted]

    (rows, along), (outputs, inputs) = map(digits, sides)
    # Weights stored `[out, in]` are read in place, since a transpose would copy them on each call.
    stored = term(weights).along([*outputs, *inputs])
    is_transposed = stored.layout == layouts.whole(stored.size)
    if is_transposed:
        kernel = Operand(stored, (columns, depth))
    else:
        kernel = Operand(term(weights).along([*inputs, *outputs]), (depth, columns))
    rows_of_x = Operand(term(x).along([*rows, *along]), (*batch, depth), dtype)
    is_swapped &= math.prod(batch) > 1  # One row is laid out like its transpose.
    return Factors(rows_of_x, kernel, (*batch, columns), is_transposed, is_swapped, pays_alone=True)
