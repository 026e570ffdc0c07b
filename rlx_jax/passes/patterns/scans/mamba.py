"""Matches `h = exp(dt · a) · h + dt · b · x`, which is `selective_scan` or `mamba2`.

- The state axis is the one that `y` sums over.
- In the exponent, `a` is the same at every step, and `dt` is not.
- In what is added, `b` varies along the state axis, and `x` is what remains beside `dt`.
- It is Mamba-2 if `a` is the same along the state axis, and only `x` varies along some other.
"""

import itertools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher.rewrites import Rewrite
from rlx_jax.passes.matcher.terms import Term
from rlx_jax.passes.patterns.scans.readouts import Readout, miss
from rlx_jax.passes.patterns.scans.steps import TIME, Axes, Step, or_no_restarts, why_not_by_heads
from rlx_jax.primitives.state_spaces import MAMBA2, SELECTIVE_SCAN

_RAISED = Mark("raised", OpKind.SELECTIVE_SCAN, "raised from a scan over single steps")


class _Factors(NamedTuple):
    """Each of the kernel's operands, as a list of factors."""

    x: list[Term]
    dt: list[Term]
    b: list[Term]
    c: list[Term]
    a: list[Term]


def resembles(step: Step) -> bool:
    """Returns whether it decays by `exp(step · rates)` and gains an outer product of inputs.

    Gated RNNs lack the outer product, and linear attention lacks the rates. For a scan that has
    both, any later failure is reported as a near miss.
    """
    loop = step.loop
    exponents = [loop.args(t)[0] for t, _ in loop.among(step.decay) if t.op == "exp"]
    parts = [t for t, _ in loop.among(exponents)]
    has_rates = any(step.axes(t) and not loop.changes(t) for t in parts)
    if not has_rates or not any(map(loop.changes, parts)):
        return False
    spans = [step.axes(t) for t, _ in loop.among([step.drive]) if loop.changes(t)]
    # In an outer product, each of two factors varies along an axis that the other lacks.
    return any(p - q and q - p for p, q in itertools.combinations(spans, 2))


def rewrite(step: Step) -> Rewrite:
    """Gives each axis and factor its role, or raises the `Miss` that says what does not fit."""
    read, summed, others = step.read()
    factors = _factors(step, read, summed)
    weights, rates = step.axes(*factors.b, *factors.c), step.axes(*factors.a)
    columns = others - weights - rates - step.axes(*factors.dt) - step.restart_axes()
    heads, samples = rates, others - rates - columns
    is_by_heads = step.size(columns) > 1 and not (rates & summed or step.restart_axes() - samples)
    if is_by_heads and not why_not_by_heads():
        rows, keys = (
            (samples, TIME, heads, columns),
            (samples, TIME, heads if heads & weights else Axes(), summed),
        )
        products = list(zip(factors, (rows, rows[:3], keys, keys, (heads,)), strict=True))
        mark, state = _RAISED._replace(kind=OpKind.MAMBA2), (samples, heads, columns, summed)
        return step.replacement(mark, _mamba2, read, products, rows=rows, state=state)
    samples = weights - summed
    channels = others - samples
    if step.size(channels) == 1 or samples & rates:
        reason = "b or c differs between channels, or a between samples"
        raise miss(step.loop, f"it is Mamba-2, and {why_not_by_heads()}" if is_by_heads else reason)
    if step.restart_axes() - samples:
        raise miss(step.loop, "it clears only a part of a sample's state")
    rows, keys = (samples, TIME, channels), (samples, TIME, summed)
    products = list(zip(factors, (rows, rows, keys, keys, (channels, summed)), strict=True))
    state = samples, channels, summed
    return step.replacement(_RAISED, _selective_scan, read, products, rows=rows, state=state)


def _factors(step: Step, read: Readout, summed: Axes) -> _Factors:
    """Sorts the factors of the decay, the drive and the readout into the kernel's operands.

    Products are split no further than needed, as an operand may have other readers.
    """
    loop = step.loop
    if len(step.decay) != 1 or step.decay[0].op != "exp":
        raise miss(loop, "the state is scaled by more than exp(dt · a)")
    a, dt, drive = [], [], [step.drive]

    def is_settled(t: Term) -> bool:
        is_shared = any(t == found for found, _ in loop.among([step.drive]))
        return not loop.changes(t) or (is_shared and not step.axes(t) & summed)

    for t in step.outside(loop.split(loop.args(step.decay[0]), is_settled)):
        if not loop.changes(t):
            a.append(t)
            continue
        if step.axes(t) & summed:
            raise miss(loop, "dt varies along the axis that y sums over")
        # The kernel multiplies the drive by `dt` itself, so the same factor is taken out here.
        drive = next((rest for found, rest in loop.among(drive) if found == t), None)
        if drive is None:
            raise miss(loop, "what it adds to the state is not dt · b · x with the decay's dt")
        dt.append(t)
    c = step.outside(read.c)
    like_c = step.axes(*c) | summed
    drive = loop.split(drive, lambda t: not (axes := step.axes(t)) & summed or axes <= like_c)
    drive = step.outside(drive)
    b = [t for t in drive if step.axes(t) & summed]
    x = [t for t in drive if t not in b]
    if not (x and dt and b and a):
        raise miss(loop, "what it adds to the state is not dt · b · x")
    if not c:
        raise miss(loop, "it sums the state without weights c")
    return _Factors(x, dt, b, c, a)


def _operands(*given: Any) -> tuple[Any, ...]:
    """Orders the arguments of `Step.replacement`'s call for either kernel.

    That gives `y` the dtype of `x`, and computes in the widest that it is given.
    """
    x, dt, b, c, a, state, restarts, dtype, wide = given
    x, a = x.astype(jnp.promote_types(x.dtype, dtype)), a.astype(accumulator(wide, a))
    return x, dt, a, b, c, state, restarts


def _selective_scan(*given: Array | np.dtype | None) -> tuple[Array, Array]:
    return SELECTIVE_SCAN(*_operands(*given))


def _mamba2(*given: Array | np.dtype | None) -> tuple[Array, Array]:
    *operands, restarts = _operands(*given)
    return MAMBA2(*operands, or_no_restarts(restarts, operands[0]))
