"""What every backend does before and after its loops over tiles.

As in `jax.nn`, a query that sees no key gets the mean of all the values, and one past its
sequence's length gets 0. The loops skip both, and leave their total at 0.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rlx_jax.lowering.common.attention.masking import may_see_nothing
from rlx_jax.lowering.common.attention.operands import (
    OUTPUT,
    ROWS,
    Operands,
    Options,
    arrange,
    finite_padding,
    zero_padding,
)
from rlx_jax.lowering.common.attention.plain_mask import PlainMask
from rlx_jax.lowering.common.attention.tile import Saved
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.contract import Launch

JAX_FILL = -0.7 * float(np.finfo(np.float32).max)
"""`jax.nn` gives a masked key this score, which is therefore its logsumexp of a row with no key."""

Attended = tuple[Array, Array, Array]
"""Holds the output, and each query's top and total (see `tile.Softmax`) with dimensions `ROWS`."""
Outputs = Array | tuple[Array, Array]
"""Holds the output, paired with the logsumexp if the call asks for that."""
Results = tuple[Outputs, Attended]
"""Holds a forward's outputs and its residuals."""
Gradients = tuple[Array, Array, Array, Array | None]
"""Holds the gradients of the query, the key, the value and the bias."""


def needs_statistics(launch: Launch, options: Options) -> bool:
    """Returns whether anything reads a forward's top and total."""
    return launch.training or launch.source is not None or options.with_logsumexp


def average_empty_rows(call: Operands, options: Options, attended: Attended) -> Attended:
    """Fills in the output of the queries that see no key."""
    if options.plain:
        return _as_plain_code(call, options.plain, attended)
    if not may_see_nothing(call, options):
        return attended
    output, top, total = attended
    mean = finite_padding(call.value, call.key_lengths).mean(1, top.dtype).astype(output.dtype)
    filled = jnp.where(arrange(total == 0, ROWS, OUTPUT), arrange(mean, "bke", OUTPUT), output)
    return zero_padding(filled, call.query_lengths), top, total


def _as_plain_code(call: Operands, plain: PlainMask, attended: Attended) -> Attended:
    """Gives a query whose scores are all -inf what plain code does: `0 / 0`, unless dropped."""
    output, top, total = attended
    can_be_empty = call.bias is not None or (call.mask is not None and plain.fill == -np.inf)
    if can_be_empty and plain.how != "softmax_where":
        output = jnp.where(arrange(total == 0, ROWS, OUTPUT), jnp.nan, output)
    if can_be_empty and plain.selects:
        output = jnp.where(arrange(call.kept.any(-1), ROWS, OUTPUT), output, 0)
    return output, top, total


def with_source(launch: Launch, options: Options) -> Options:
    """Returns the options with which a native's tiles mask as the call's plain code does."""
    source = launch.source
    return dataclasses.replace(options, plain=source) if isinstance(source, PlainMask) else options


def suspects(saved: Saved[Array]) -> Array:
    """Returns the queries whose NaNs a backward must carry to their masked keys too."""
    return ~jnp.isfinite(saved.overlap + saved.log_total)


def forward_results(options: Options, attended: Attended) -> Results:
    """Returns the kernel's outputs and residuals, from what a backend's loops computed."""
    output, top, total = attended
    if not options.with_logsumexp:
        return output, attended
    # The top is a constant to autodiff, so the whole gradient passes through the total.
    logsumexp = jnp.where(total == 0, JAX_FILL, lax.stop_gradient(top) + _log(total))
    return (output, arrange(logsumexp, ROWS, "btkg").astype(output.dtype)), attended


def _log(total: Array) -> Array:
    """Returns `log(total)`, but 0 for an empty row, so that its gradients stay finite."""
    return jnp.log(jnp.where(total == 0, 1.0, total))


def backward_with(
    differentiate: Callable[[Operands, Options, Saved, Array], Gradients],
    *inputs: Any,
    options: Options,
) -> tuple[Array | None, ...]:
    """Runs a kernel's backward around a backend's loops.

    `differentiate` is those loops. It must ignore the cotangent of a padded query.
    """
    count = len(Operands._fields)
    call, (output, top, total), cotangent = Operands(*inputs[:count]), *inputs[count : count + 2]
    wide, is_empty = accumulator(output), total == 0
    # The softmax's gradient needs `Σ weight · (value · cotangent)` over all keys. That equals
    # `output · cotangent`, so no pass over the keys is needed (Dao et al., 2022).
    overlap = arrange((output.astype(wide) * cotangent.astype(wide)).sum(-1), "btkg", ROWS)
    if options.with_logsumexp:
        # A score's gradient is `weight · (value · cotangent - overlap)`, and the logsumexp adds
        # `weight` times its own cotangent.
        overlap -= arrange(inputs[-1].astype(wide), "btkg", ROWS)
    saved = Saved(top, _log(total), jnp.where(is_empty, 0.0, overlap))
    if options.plain and options.plain.how != "softmax_where":  # An empty row's weights are NaN.
        saved = saved._replace(log_total=jnp.where(is_empty, jnp.nan, saved.log_total))
    dquery, dkey, dvalue, dbias = differentiate(call, options, saved, cotangent)
    if may_see_nothing(call, options):
        # An empty row's output is the mean of the values, so each gets an equal share of its
        # cotangent.
        spread = jnp.where(arrange(is_empty, ROWS, OUTPUT), cotangent, 0)
        share = zero_padding(spread, call.query_lengths).sum((1, 3), wide) / call.sizes["s"]
        dvalue += share[:, None]
    return dquery, dkey, dvalue, dbias, *[None] * (count - 4)
