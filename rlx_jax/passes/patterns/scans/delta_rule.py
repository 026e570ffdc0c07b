"""Matches the gated delta rule, `S' = exp(g) · S` and then `S = S' + beta · k · (v - Σ k · S')`.

The rows of the state are the axis that `y` sums over, and its columns those along which only `v`
varies. The gate and `beta` may be missing.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.rewrites import Miss, Rewrite
from rlx_jax.passes.matcher.terms import Term
from rlx_jax.passes.patterns.scans.readouts import miss, sum_of
from rlx_jax.passes.patterns.scans.steps import TIME, Axes, Step, or_no_restarts, why_not_by_heads
from rlx_jax.primitives.state_spaces import GATED_DELTA_NET

_RAISED = Mark("raised", OpKind.GATED_DELTA_NET, "raised from a scan over single steps")


def rewrite(step: Step) -> Rewrite | None:
    """Returns the rewrite, or None unless the drive has a factor `v - Σ k · S'`."""
    loop = step.loop
    for error, others in loop.among([step.drive]):
        if error.op != "sub" or not loop.is_inside(error):
            continue
        value, predicted = loop.args(error)
        found = sum_of(loop, predicted, step.carried.inner)
        # Each column must be corrected by its own prediction.
        if found and loop.over_time(predicted.inner) == layouts.canonical(found[1]):
            try:
                return _rewrite(step, value, found[0], predicted, others)
            except Miss as reason:
                raise Miss(OpKind.GATED_DELTA_NET, reason.anchor, reason.mark.reason) from None
    return None


def _rewrite(
    step: Step, value: Term, key: list[Term], predicted: Term, beside: list[Term]
) -> Rewrite:
    """Gives each axis its role. `beside` are the drive's other factors: the key, and `beta`."""
    loop, (read, summed, others) = step.loop, step.read()
    if reason := why_not_by_heads():
        raise miss(loop, reason)
    if [t.op for t in step.decay] not in ([], ["exp"]):
        raise miss(loop, "the state is scaled by more than exp(g)")
    key = step.outside(key)
    for factor in key:
        rest = next((rest for found, rest in loop.among(beside) if found == factor), None)
        if rest is None:
            raise miss(loop, "it writes with another key than it predicts with")
        beside = rest
    gate = step.outside([loop.args(t)[0] for t in step.decay])
    query, beta, values = map(step.outside, (read.c, beside, [value]))
    columns = others - step.axes(*query, *key, *gate, *beta) - step.restart_axes()
    is_over_rows = step.axes(predicted) == frozenset(a for a in others if step.shape[a] > 1)
    if (
        not (key and query and is_over_rows)
        or step.axes(*beta, value) & summed
        or step.size(columns) == 1
    ):
        raise miss(loop, "its keys, values and beta do not vary as those of the delta rule do")
    # The kernel restarts whole samples, and its heads are whatever else is left.
    samples = step.restart_axes() or frozenset(sorted(others - columns)[:-1])
    if samples & summed:
        raise miss(loop, "it clears only a part of a head's state")
    heads = others - columns - samples
    rows, keys = (samples, TIME, heads, columns), (samples, TIME, heads, summed)
    gates = *rows[:3], summed if step.axes(*gate) & summed else Axes()
    products = [(values, rows), (query, keys), (key, keys), (gate, gates), (beta, rows[:3])]
    state = samples, heads, summed, columns
    return step.replacement(_RAISED, _call, read, products, rows=rows, state=state)


def _call(
    value: Array,
    query: Array,
    key: Array,
    gate: Array | None,
    beta: Array | None,
    state: Array | None,
    restarts: Array | None,
    dtype: np.dtype,
    wide: np.dtype,
) -> tuple[Array, Array]:
    """Calls the kernel, whose division of the query by `sqrt(N)` the plain code does not have."""
    query = query.astype(accumulator(query, dtype, wide)) * math.sqrt(query.shape[-1])
    gate = jnp.zeros_like(value[..., :1]) if gate is None else gate
    beta = jnp.ones_like(value[..., 0]) if beta is None else beta
    return GATED_DELTA_NET(value, query, key, gate, beta, or_no_restarts(restarts, value), state)
