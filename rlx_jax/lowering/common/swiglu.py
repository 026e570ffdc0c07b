"""`silu(gate) * up`."""

import functools
from typing import Any

from jax import Array

from rlx_jax.lowering.common.numerics import accumulator, activate, activation_gradient
from rlx_jax.lowering.common.rows import PlainRows, Rows


def forward_with(rows: Rows, gate: Array, up: Array) -> Array:
    def result(index: Array, gate: Array, up: Array) -> list[Array]:
        return [activate("silu", gate) * up]

    return rows.map(result, [gate, up], [], [gate.dtype], accumulator(gate, up))[0]


def backward_with(rows: Rows, gate: Array, up: Array, dy: Array, **_: Any) -> tuple[Array, ...]:
    def gradients(index: Array, gate: Array, up: Array, dy: Array) -> list[Array]:
        return [activation_gradient("silu", gate, dy * up), activate("silu", gate) * dy]

    dtypes = [gate.dtype, up.dtype]
    return tuple(rows.map(gradients, [gate, up, dy], [], dtypes, accumulator(gate, up)))


forward = functools.partial(forward_with, PlainRows())
backward = functools.partial(backward_with, PlainRows())
