"""The backward of a convolution, as matmuls.

XLA:CPU takes the kernel's gradient as a convolution with a window as large as the image, which it
runs several times as slowly as the forward. The forward is already at the speed of a matmul.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.ir.shapes import Shaped
from rlx_jax.lowering.common import affine
from rlx_jax.lowering.common.affine import Convolution
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.xla_cpu import winograd
from rlx_jax.policy.configs import grid

_FEWEST_CHANNELS = 48
_FEWEST_PIXELS = 256  # With fewer, transforming the kernel costs more than Winograd saves.


def slower_reason(
    launch: Launch, x: Shaped, kernel: Shaped, *_: object, linear_map: Convolution, **__: object
) -> str | None:
    if kernel.shape[:2] == (1, 1) and linear_map.groups == 1:
        return None
    return "it needs more memory than XLA's own gradient; rlx.tune can time it, and then choose it"


def _suits_winograd(conv: Convolution, x: Shaped, kernel: Shaped) -> bool:
    """Returns whether this is a plain 3×3 convolution, large enough to repay the transforms."""
    is_plain = (conv.strides, conv.dilation, conv.groups) == ((1, 1), (1, 1), 1)
    is_large = (
        min(kernel.shape[2:]) >= _FEWEST_CHANNELS and math.prod(x.shape[:3]) >= _FEWEST_PIXELS
    )
    return kernel.shape[:2] == (3, 3) and is_plain and is_large


def backward(
    launch: Launch, *inputs: Any, linear_map: Convolution, activation: str | None
) -> tuple[Array, ...]:
    dz = affine.preactivation_gradient(inputs, activation)
    # The kernel is first rounded as the forward rounded it. All the work is then in float32.
    x, kernel, wide = (a.astype(jnp.float32) for a in (inputs[0], inputs[1].astype(dz.dtype), dz))
    if _suits_winograd(linear_map, x, kernel):
        dx, dkernel = _by_winograd(launch, linear_map, x, kernel, wide)
    else:
        dx = affine.input_gradient(linear_map, x, kernel, wide)
        dkernel = _by_taps(linear_map, x, kernel, wide)
    return dx, dkernel, _column_sums(wide), dz


def _by_winograd(
    launch: Launch, conv: Convolution, x: Array, kernel: Array, dz: Array
) -> tuple[Array, Array]:
    """Returns the gradients of `x` and the kernel by Winograd's method, if all is finite.

    The method mixes each 4×4 tile, which would spread a NaN or an infinity. One in `x` or `dz`
    shows in the kernel's gradient, and then both gradients are taken again directly.
    """
    dx, dkernel = winograd.gradients(launch, x, kernel, dz, conv.padding)

    def redo(_: object) -> tuple[bool, tuple[Array, Array]]:
        # Inside a loop, XLA:CPU has a fast convolution only for the forward's order of axes.
        padding = tuple((2 - low, 2 - high) for low, high in conv.padding)
        backwards = dataclasses.replace(conv, padding=padding)
        return False, (backwards(dz, kernel[::-1, ::-1].mT), _by_taps(conv, x, kernel, dz))

    # This loop runs at most once. Under `vmap`, a `cond` would always run both branches.
    is_spoilt = ~jnp.isfinite(dkernel.sum() + kernel.sum())
    return lax.while_loop(lambda state: state[0], redo, (is_spoilt, (dx, dkernel)))[1]


def _column_sums(array: Array) -> Array:
    """Sums over all axes but the last, as a matmul with ones that XLA cannot see are constant."""
    rows = array.reshape(-1, array.shape[-1])
    return lax.optimization_barrier(jnp.ones(len(rows), rows.dtype)) @ rows


def _by_taps(conv: Convolution, x: Array, kernel: Array, dz: Array) -> Array:
    """Returns the kernel's gradient, with one matmul for each tap (a place in the kernel).

    The taps go in a loop, so only one shifted window of `x` is stored at a time.
    """
    x = lax.pad(x, jnp.float32(0), [(0, 0, 0), *((*pair, 0) for pair in conv.padding), (0, 0, 0)])
    columns = dz.reshape(-1, conv.groups, dz.shape[-1] // conv.groups)
    span = [(n - 1) * step + 1 for n, step in zip(dz.shape[1:3], conv.strides, strict=True)]

    def tap(index: Array) -> Array:
        down, across = jnp.divmod(index, kernel.shape[1])
        start = 0, down * conv.dilation[0], across * conv.dilation[1], 0
        window = lax.dynamic_slice(x, start, (len(x), *span, x.shape[3]))
        rows = window[:, :: conv.strides[0], :: conv.strides[1]]
        return jnp.einsum("pgi,pgo->igo", rows.reshape(len(columns), conv.groups, -1), columns)

    return lax.map(tap, jnp.arange(math.prod(kernel.shape[:2]))).reshape(kernel.shape)


LOWERING = Lowering(
    backward=backward,
    slower_reason=slower_reason,
    configs=grid(strip_elements=(2**16, 2**18, 2**20)),
)
