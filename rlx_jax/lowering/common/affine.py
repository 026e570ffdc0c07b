"""`activation(linear_map(x, kernel) + bias + residual)`, for a matmul or a convolution."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.chains import Attached
from rlx_jax.lowering.common.numerics import accumulator, activate, activation_gradient

FEW_ROWS = 16
"""A matmul with no more rows than this is bound by reading its weights."""


def is_large_for_cpu(depth: int, columns: int) -> bool:
    """Returns whether weights of this size are worth a generated kernel.

    Such a kernel must repay its compilation, and the fusions that XLA loses to it.
    """
    return min(depth, columns) >= 64 and depth * columns >= 2**15


class LinearMap(Protocol):
    """A matmul or a convolution. It is linear in each operand, so JAX can transpose it."""

    def __call__(self, x: Array, kernel: Array) -> Array:
        """Returns the result in the operands' dtype.

        A wider result would keep a GPU's libraries from running it.
        """
        ...


@dataclasses.dataclass(frozen=True)
class Matmul:
    """Multiplies the last axis of `x` by a kernel that is stored as `[in, out]`."""

    is_transposed: ClassVar[bool] = False

    def __call__(self, x: Array, kernel: Array) -> Array:
        return lax.dot_general(x, kernel, self.dimension_numbers(x.ndim))

    def dimension_numbers(self, rank: int) -> lax.DotDimensionNumbers:
        return ((rank - 1,), (int(self.is_transposed),)), ((), ())


@dataclasses.dataclass(frozen=True)
class TransposedMatmul(Matmul):
    """Multiplies by a kernel that is stored as `[out, in]`, such as a table of embeddings."""

    is_transposed: ClassVar[bool] = True


@dataclasses.dataclass(frozen=True)
class Convolution:
    """Convolves `[batch, height, width, in]` with a kernel `[height, width, in / groups, out]`."""

    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int

    def __call__(self, x: Array, kernel: Array) -> Array:
        return lax.conv_general_dilated(
            x,
            kernel,
            self.strides,
            self.padding,
            rhs_dilation=self.dilation,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=self.groups,
        )

    def result_size(self, image: Sequence[int], window: Sequence[int]) -> tuple[int, ...]:
        """Returns the result's height and width, given the image's and the kernel's."""
        axes = zip(image, window, self.padding, self.strides, self.dilation, strict=True)
        return tuple(
            max((size + sum(pad) - (taps - 1) * gap - 1) // stride + 1, 0)
            for size, taps, pad, stride, gap in axes
        )


def forward(
    x: Array,
    kernel: Array,
    bias: Array | None,
    residual: Array | None,
    *,
    linear_map: LinearMap,
    activation: str | None,
) -> Array | tuple[Array, tuple[Array]]:
    """Returns the output. With an activation, it also saves the pre-activation for the backward."""
    z = linear_map(x, kernel.astype(x.dtype))
    addends = [addend for addend in (bias, residual) if addend is not None]
    # The additions and the activation run in at least float32, with one rounding at the end.
    wide = accumulator(x, *addends)
    for addend in addends:
        z = z.astype(wide) + jnp.broadcast_to(addend.astype(wide), z.shape)
    # Our own GELU suits a kernel, but XLA is faster with JAX's, which plain code would have had.
    function = jax.nn.gelu if activation == "gelu" else functools.partial(activate, activation)
    y = function(z.astype(wide) if activation else z).astype(x.dtype)
    return (y, (z.astype(x.dtype),)) if activation else y


def has_residual(activation: str | None, epilogue: Attached | None) -> bool:
    """Returns whether a native's forward saves the value that goes into its activation or chain."""
    return bool(activation or (epilogue and epilogue.chain.gradient_reads_input))


def preactivation_gradient(inputs: Sequence[Any], activation: str | None) -> Array:
    """Returns the gradient of the value that goes into the activation.

    `inputs` are a backward's. They end in the residuals, if there are any, and the cotangent.
    """
    dy, wide = inputs[-1], accumulator(inputs[-1])
    if activation is None:
        return dy
    return activation_gradient(activation, inputs[-2][0].astype(wide), dy.astype(wide)).astype(
        dy.dtype
    )


def input_gradient(linear_map: LinearMap, x: Array, kernel: Array, dz: Array) -> Array:
    return jax.linear_transpose(lambda x: linear_map(x, kernel.astype(x.dtype)), x)(dz)[0]


def kernel_gradient(linear_map: LinearMap, x: Array, kernel: Array, dz: Array) -> Array:
    return jax.linear_transpose(lambda kernel: linear_map(x, kernel), kernel.astype(x.dtype))(dz)[0]


def bias_gradient(dz: Array) -> Array:
    return dz.sum(range(dz.ndim - 1), accumulator(dz))


def backward(*inputs: Any, linear_map: LinearMap, activation: str | None) -> tuple[Array, ...]:
    """Returns the gradients of `x`, the kernel, the bias and the residual."""
    operands = linear_map, inputs[0], inputs[1], (dz := preactivation_gradient(inputs, activation))
    return input_gradient(*operands), kernel_gradient(*operands), bias_gradient(dz), dz
