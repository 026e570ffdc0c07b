"""`activation(linear_map(x, kernel) + bias + residual)`, for a matmul or a convolution."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rlx_jax.lowering.common.chains import Attached
from rlx_jax.lowering.common.numerics import accumulator, activate, activation_gradient
from rlx_jax.policy.targets import expects_gpu

FEW_ROWS = 16
"""A matmul with no more rows than this is bound by reading its weights."""
_KNOWN_TO_XLA = {"gelu": jax.nn.gelu, "relu": jax.nn.relu}  # Our own forms suit only a kernel.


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
    if not expects_gpu():
        # The additions and the activation run in at least float32, with one rounding at the end.
        y, z = _finish(activation, accumulator(x, *addends), z, *addends)
    elif activation in (None, *_KNOWN_TO_XLA):
        # cuBLAS and cuDNN apply these themselves, in float32, if they find them in one dtype.
        y, z = _finish(activation, jnp.result_type(x, *addends), z, *addends)
    else:
        y, z = _finish_and_forget(activation, z, addends)
    return (y.astype(x.dtype), (z.astype(x.dtype),)) if activation else y.astype(x.dtype)


def _finish(
    activation: str | None, dtype: np.dtype, z: Array, *addends: Array
) -> tuple[Array, Array]:
    """Returns the values after and before the activation, working in `dtype`."""
    for addend in addends:
        z = z.astype(dtype) + jnp.broadcast_to(addend.astype(dtype), z.shape)
    function = _KNOWN_TO_XLA.get(activation or "") or functools.partial(activate, activation)
    return function(z.astype(dtype)) if activation else z, z


def _finish_and_forget(
    activation: str | None, z: Array, addends: Sequence[Array]
) -> tuple[Array, Array]:
    """Is `_finish` with a derivative that forms the float32 intermediates again.

    A GPU would otherwise store them. If the rows are one axis, as in XLA's own matmuls, it can also
    write the gradient of `z` over the cotangent. Sharded axes cannot always be merged.
    """

    def finish(z: Array, *addends: Array) -> tuple[Array, Array]:
        _, summed = _finish(None, jnp.result_type(z, *addends), z, *addends)
        return _finish(activation, accumulator(summed), summed)[0].astype(z.dtype), summed

    is_flat = jax.typeof(z).sharding.mesh.size <= 1 and all(a.ndim == 1 for a in addends)
    rows = lax.collapse(z, 0, z.ndim - 1) if is_flat else z
    y, summed = jax.checkpoint(finish, prevent_cse=(True, *[False] * len(addends)))(rows, *addends)
    return y.reshape(z.shape), summed.reshape(z.shape)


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
