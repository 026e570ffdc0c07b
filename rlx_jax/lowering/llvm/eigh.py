"""Eigenvalues of many small symmetric matrices by Jacobi's method, with a matrix in each lane.

Every matrix takes the same sequence of rotations, each of which zeroes one entry. So a vector of
matrices costs what one does, where LAPACK takes them one after another. A matrix whose entry is
already negligible is rotated by exactly 0, and so its result does not depend on its neighbours.
"""

import math

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.llvm.language import (
    Index,
    Program,
    Ref,
    Span,
    Value,
    Variable,
    ceil_div,
    fma,
    lane_any,
    loop,
    machine,
    splat,
    sqrt,
    when,
    where,
)
from rlx_jax.lowering.llvm.language.control import repeat_while
from rlx_jax.lowering.llvm.runtime.launch import floats, launch_kernel

# An entry this small beside its two diagonal ones is left. That keeps even the small eigenvalues of
# a positive-definite matrix to their own relative accuracy (Demmel and Veselić, 1992).
_NEGLIGIBLE = 2.0**-24
_MOST_SWEEPS = 40  # It converges quadratically, and takes fewer than ten as a rule.
_LARGEST = 40
_ALL = Span(0)


def slower_reason(launch: Launch, x: ShapeDtypeStruct) -> str | None:
    if (count := math.prod(x.shape[:-2])) < max(8, x.shape[-1] - 16):
        return f"a batch of {count} leaves too many lanes idle"
    return f"LAPACK does less work above {_LARGEST} rows" if x.shape[-1] > _LARGEST else None


def _rotate(a: Ref, rows: Ref, p: Index, q: Index, is_due: Value) -> None:
    """Zeroes `a[p, q]` for `p < q`. Only the upper triangle of `a` is kept."""
    entry, size = a[p, q, _ALL], len(a)
    cotangent = (a[q, q, _ALL] - a[p, p, _ALL]) / (2 * entry)
    tangent = where(cotangent < 0.0, -1.0, 1.0) / (
        abs(cotangent) + sqrt(fma(cotangent, cotangent, 1.0))
    )
    tangent = where(is_due, tangent, 0.0)
    secant = sqrt(fma(tangent, tangent, 1.0))
    sine, half = tangent / secant, tangent / (1 + secant)
    a[p, p, _ALL], a[q, q, _ALL] = (
        fma(-tangent, entry, a[p, p, _ALL]),
        fma(tangent, entry, a[q, q, _ALL]),
    )
    a[p, q, _ALL] = where(is_due, 0.0, entry)

    def turn(first: Ref, second: Ref) -> None:
        # This is Rutishauser's form. A cosine near 1 would nearly always be rounded up.
        x, y = first[_ALL], second[_ALL]
        first[_ALL], second[_ALL] = fma(-sine, fma(half, x, y), x), fma(sine, fma(-half, y, x), y)

    for k in loop(p):
        turn(a[k, p], a[k, q])
    for k in loop(p + 1, q):
        turn(a[p, k], a[k, q])
    for k in loop(q + 1, size):
        turn(a[p, k], a[q, k])
    for k in loop(size):
        turn(rows[p, k], rows[q, k])


def _decompose(program: Program, x: Ref, values: Ref, vectors: Ref) -> None:
    """Generates the kernel. Every array has the batch for its last axis."""
    (size, _, count), lanes = x.shape, machine().lanes
    for task in program.tasks(ceil_div(count, lanes)):
        own = Span.of(task * lanes, count - task * lanes)
        # With an odd side, a column does not fall in a few sets of the cache.
        a, rows = (program.private(size, size | 1, lanes) for _ in range(2))
        spoilt = Variable(splat(0.0))
        for i in loop(size):
            for j in loop(size):
                a[i, j, _ALL] = entry = fma(x[i, j, own], 0.5, x[j, i, own] * 0.5)
                rows[i, j, _ALL] = where((i <= j) & (j <= i), 1.0, 0.0)
                spoilt.value = fma(entry, 0.0, spoilt.value)
        again, sweeps, has_moved = Variable(True), Variable(0), Variable(splat(False))
        with repeat_while(again):
            has_moved.value = False
            for p in loop(size):
                for q in loop(p + 1, size):
                    beside = sqrt(abs(a[p, p, _ALL])) * sqrt(abs(a[q, q, _ALL]))
                    is_due = abs(a[p, q, _ALL]) > beside * _NEGLIGIBLE
                    has_moved.value |= is_due
                    with when(lane_any(is_due)):
                        _rotate(a, rows, p, q, is_due)
            sweeps.value += 1
            again.value = lane_any(has_moved.value) & (sweeps.value < _MOST_SWEEPS)
        for i in loop(size):
            values[i, own] = where(has_moved.value, math.nan, a[i, i, _ALL] + spoilt.value)
            for j in loop(size):
                vectors[i, j, own] = rows[i, j, _ALL]


def forward(launch: Launch, x: Array) -> tuple[Array, Array]:
    size = x.shape[-1]
    matrices = jnp.moveaxis(x.reshape(-1, size, size), 0, -1)
    types = floats(*matrices.shape[1:]), floats(*matrices.shape)
    values, rows = launch_kernel(launch, _decompose, [matrices], types, work=4 * size * x.size)
    return values.T.reshape(x.shape[:-1]), jnp.moveaxis(rows, -1, 0).reshape(x.shape)


LOWERING = Lowering(forward, slower_reason=slower_reason, dtypes=("float32",))
