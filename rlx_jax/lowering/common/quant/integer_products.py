"""Matmuls and convolutions from int8 to int8, with no rounding but the last."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rlx_jax.lowering.common.affine import Convolution

ZeroPoints = tuple[int, int, int]
"""The zero points of the input, the kernel and the output."""


def _accumulate(x: Array, kernel: Array, zero_points: ZeroPoints) -> Array:
    """Multiplies `[..., G, K]` by `[G, K, N]`, each less its zero point, to int32 `[..., G, N]`."""
    # The differences need 9 bits. Expanding the product keeps the matmul's operands int8.
    x_zero, kernel_zero, _ = zero_points
    total = jnp.einsum("...gk,gkn->...gn", x, kernel, preferred_element_type=jnp.int32)
    if kernel_zero:
        total -= kernel_zero * x.sum(-1, jnp.int32, keepdims=True)
    if x_zero:
        total -= x_zero * (kernel.astype(jnp.int32) - kernel_zero).sum(1, jnp.int32)
    return total


def _thresholds(multiplier: float) -> np.ndarray:
    """Returns, for n from 0 to 255, the least integer whose float64 product rounds to above n."""
    ties = np.arange(256) + 0.5
    least = np.ceil(ties / multiplier)
    # The quotient was rounded, so it may be one off either way.
    least -= (least - 1) * multiplier >= ties
    least += least * multiplier < ties
    return np.minimum(least, 2**32 - 1).astype(np.uint32)


def _requantize(total: Array, bias: Array | None, multiplier: float, zero_point: int) -> Array:
    """Returns `clip(round(multiplier * (total + bias)) + zero_point)` as float64 would give it."""
    total = total if bias is None else total + bias
    # Beyond these bounds every result is 0 or saturates, and within them nothing overflows.
    multiplier = min(max(multiplier, 2.0**-40), 2.0**9)
    # float32 holds neither the sum nor the multiplier exactly, and devices may lack float64. So it
    # only narrows the result down to two levels, and a comparison of integers picks one.
    magnitude = abs(total).astype(jnp.uint32)
    below = jnp.minimum(magnitude.astype(jnp.float32) * multiplier, 255).astype(jnp.int32)
    steps = below + (magnitude >= jnp.asarray(_thresholds(multiplier))[below])
    return jnp.clip(jnp.where(total < 0, -steps, steps) + zero_point, -128, 127).astype(jnp.int8)


def matmul(
    x: Array, kernel: Array, bias: Array | None, *, multiplier: float, zero_points: ZeroPoints
) -> Array:
    """Returns the requantised product of `[..., K]` and `[K, N]`."""
    total = _accumulate(x[..., None, :], kernel[None], zero_points).squeeze(-2)
    return _requantize(total, bias, multiplier, zero_points[2])


def convolution(
    x: Array,
    kernel: Array,
    bias: Array | None,
    *,
    geometry: Convolution,
    multiplier: float,
    zero_points: ZeroPoints,
) -> Array:
    """Returns the requantised convolution, as a matmul of patches.

    XLA's own convolution cannot sum integers to int32 on a GPU.
    """
    *window, inputs, outputs = kernel.shape
    groups, size = geometry.groups, geometry.result_size(x.shape[1:3], window)
    pixels = (x.shape[0], *size)
    if 0 in size:
        return jnp.zeros((*pixels, outputs), jnp.int8)
    # The zero point stands for 0, so padding with it adds nothing to a sum.
    pads = [(0, 0, 0), *((*pad, 0) for pad in geometry.padding), (0, 0, 0)]
    padded = lax.pad(x, np.int8(zero_points[0]), pads)

    def seen_by(tap: tuple[int, ...]) -> Array:
        part = padded
        for axis, (count, stride) in enumerate(zip(size, geometry.strides, strict=True)):
            start = tap[axis] * geometry.dilation[axis]
            part = lax.slice_in_dim(part, start, start + (count - 1) * stride + 1, stride, axis + 1)
        return part.reshape(*pixels, groups, inputs)

    patches = jnp.concatenate([seen_by(tap) for tap in itertools.product(*map(range, window))], -1)
    matrices = kernel.reshape(math.prod(window) * inputs, groups, -1).swapaxes(0, 1)
    total = _accumulate(patches, matrices, zero_points).reshape(*pixels, outputs)
    return _requantize(total, bias, multiplier, zero_points[2])
