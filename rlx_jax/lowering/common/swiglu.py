"""`silu(gate) * up`, from "GLU Variants Improve Transformer" (Shazeer, 2020)."""

import functools

from jax import Array

from rlx_jax.lowering.common.chains import Attached
from rlx_jax.lowering.common.numerics import accumulator, activate, activation_gradient
from rlx_jax.lowering.common.rows import PlainRows, Rows
from rlx_jax.lowering.contract import Inlining


def forward_with(rows: Rows, gate: Array, up: Array, epilogue: Attached | None = None) -> Array:
    def result(index: Array, gate: Array, up: Array, *sides: Array) -> list[Array]:
        y = activate("silu", gate) * up
        return [epilogue.chain.on_tiles(y, *sides) if epilogue else y]

    sides, dtype = (epilogue.sides, epilogue.chain.dtype) if epilogue else ((), gate.dtype)
    return rows.map(result, [gate, up, *sides], [], [dtype], accumulator(gate, up))[0]


def backward_with(
    rows: Rows,
    gate: Array,
    up: Array,
    dy: Array,
    wanted: tuple[bool, ...] = (),
    epilogue: Attached | None = None,
) -> tuple[Array, ...]:
    """Computes the activation again, which is cheaper than reading a saved one."""

    def gradients(index: Array, gate: Array, up: Array, dy: Array, *sides: Array) -> list[Array]:
        active, dsides = activate("silu", gate), []
        if epilogue:
            dy, *dsides = epilogue.chain.gradients_on_tiles(dy, active * up, *sides)
        return [activation_gradient("silu", gate, dy * up), active * dy, *dsides]

    sides = epilogue.sides if epilogue else ()
    dtypes = [array.dtype for array in (gate, up, *sides)]
    return tuple(rows.map(gradients, [gate, up, dy, *sides], [], dtypes, accumulator(gate, up)))


def inlining(steps: frozenset[str]) -> Inlining:
    """Returns what the formulas above can inline. `Rows` has no way to read a vector."""
    return Inlining(steps, frozenset({"full"}), frozenset({"full"}))


forward = functools.partial(forward_with, PlainRows())
backward = functools.partial(backward_with, PlainRows())


def recompute(gate: Array, up: Array, residuals: tuple[()]) -> Array:
    return forward(gate, up)
