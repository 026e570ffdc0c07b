"""A short depthwise convolution along time that sees no later step, as a sum of shifted products.

The operands are `(x, kernel, bias, state, restarts)`. The state holds the inputs before the first,
one fewer than the kernel has taps. The last tap meets the present step.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.numerics import accumulator, activate

MOST_TAPS = 128
"""Each tap is a term of the program, so longer kernels are refused."""


def count_ages(restarts: Array | None, taps: int) -> Array | None:
    """Returns how many of the steps before each are of its own segment. Only `taps - 1` matter."""
    if restarts is None:
        return None
    time = lax.broadcasted_iota(jnp.int32, restarts.shape, 1)
    # The first segment goes on from the state.
    return time - lax.cummax(jnp.where(restarts, time, -taps), 1)


def earlier_inputs(x: Array, state: Array | None, taps: int) -> Array:
    """Returns the state in the dtype of `x`, or zeros."""
    shape = x.shape[0], taps - 1, x.shape[2]
    return jnp.zeros(shape, x.dtype) if state is None else state.astype(x.dtype)


def convolve(
    x: Array, kernel: Array, bias: Array | None, state: Array, ages: Array | None, activation: Any
) -> Array:
    taps, steps, wide = len(kernel), x.shape[1], accumulator(x, kernel, bias)
    whole = jnp.concatenate([state, x], 1).astype(wide)

    def product(tap: int) -> Array:
        seen = lax.slice_in_dim(whole, tap, tap + steps, axis=1)
        # A select, as a factor of 0 would let a NaN into the next segment.
        seen = seen if ages is None else jnp.where(ages[..., None] >= taps - 1 - tap, seen, 0)
        return seen * kernel[tap].astype(wide)

    z = functools.reduce(operator.add, map(product, range(taps)))
    return activate(activation, z if bias is None else z + bias.astype(wide)).astype(x.dtype)


def last_inputs(x: Array, state: Array, ages: Array | None) -> Array:
    """Returns the next state, with zeros for the inputs of any segment but the last."""
    count = state.shape[1]
    whole = jnp.concatenate([state, x], 1)
    last = lax.slice_in_dim(whole, x.shape[1], x.shape[1] + count, axis=1)
    if ages is None:
        return last
    lags = count - 1 - jnp.arange(count, dtype=jnp.int32)
    return jnp.where(ages[:, -1, None, None] >= lags[:, None], last, 0)


def forward_with(
    convolve: Callable[..., Array], *operands: Any, activation: str | None
) -> tuple[Array, Array]:
    """Returns the output and the next state. `convolve` is a backend's form of that function."""
    x, kernel, bias, given, restarts = operands
    state, ages = earlier_inputs(x, given, len(kernel)), count_ages(restarts, len(kernel))
    last = last_inputs(x, state, ages).astype(x.dtype if given is None else given.dtype)
    return convolve(x, kernel, bias, state, ages, activation), last


def backward_with(
    differentiate: Callable[..., Any], *inputs: Any, activation: str | None
) -> tuple[Array | None, ...]:
    """Returns the gradients. `differentiate` gives those that `x` and the weights get from `dy`.

    The two states involve only the steps at either end, which are left to JAX.
    """
    x, kernel, bias, given, restarts, dy, dlast = inputs
    state, ages = earlier_inputs(x, given, len(kernel)), count_ages(restarts, len(kernel))
    dx, dkernel, dbias = differentiate(x, kernel, bias, state, ages, dy, activation)
    count = min(len(kernel) - 1, x.shape[1])
    if not count:
        return dx, dkernel, dbias, None if given is None else jnp.zeros_like(given), None

    def ends(state: Array, tail: Array) -> tuple[Array, Array]:
        early = None if ages is None else ages[:, :count]
        head = convolve(x[:, :count], kernel, bias, state, early, activation)
        return head, last_inputs(tail, state, ages)

    _, pull_back = jax.vjp(ends, state, x[:, -count:])
    dstate, dtail = pull_back((dy[:, :count], dlast.astype(x.dtype)))
    dx = lax.dynamic_update_slice_in_dim(dx, dx[:, -count:] + dtail, x.shape[1] - count, 1)
    return dx, dkernel, dbias, dstate, None


forward = functools.partial(forward_with, convolve)
