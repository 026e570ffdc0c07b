"""Residual and adaptive norms, built on any backend's row norm.

Each function takes that norm's forward or backward first. Keyword arguments that it does not name,
which are the chains that the norm inlines, are passed on.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common import row_norm
from rlx_jax.lowering.common.chains import Attached
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.row_norm import RowNorm, Stats
from rlx_jax.lowering.contract import Body, Launch, Lowering


def _rounded_sum(x: Array, residual: Array) -> Array:
    """Returns `x + residual` at its dtype's precision, but never in float16's narrow range."""
    dtype, wide = jnp.result_type(x, residual), accumulator(x, residual)
    total = x.astype(wide) + residual.astype(wide)
    if dtype != wide:  # XLA may skip the rounding of a plain conversion.
        total = lax.reduce_precision(total, 8, jnp.finfo(dtype).nmant)
    return total if dtype == jnp.float16 else total.astype(dtype)


def _residual_forward(
    norm: Body, adds: bool, x: Array, residual: Array, *weights: Array | None, **options: Any
) -> tuple[tuple[Array, Array], Stats]:
    dtype = jnp.result_type(x, residual)
    if adds and dtype != jnp.float16:
        (y, total), stats = norm(x, *weights, addend=residual, **options)
    else:
        total = _rounded_sum(x, residual)
        y, stats = norm(total, *weights, **options)
    return (y, total.astype(dtype)), (total, *stats)


def _residual_backward(
    norm: Body, adds: bool, *inputs: Any, **options: Any
) -> tuple[Array | None, ...]:
    """Reads the saved sum and neither addend, so that XLA can free those after the forward."""
    _, _, scale, bias, (total, *stats), dy, dtotal = inputs
    run = functools.partial(norm, total, scale, bias, stats, dy, **options)
    dx, *others = run(dtotal=dtotal) if adds else run()
    if not adds:
        dx = dx + dtotal.astype(dx.dtype)
    return dx, dx, *others


residual_forward = functools.partial(_residual_forward, row_norm.forward, False)
residual_backward = functools.partial(_residual_backward, row_norm.backward, False)


def recompute_residual(*inputs: Any, spec: RowNorm) -> Array:
    _, _, scale, bias, (total, *stats) = inputs
    return row_norm.recompute(total, scale, bias, tuple(stats), spec=spec)


def with_residual(norm: Lowering, *, adds: bool) -> Lowering:
    """Returns the lowering that normalises `x + residual` with a backend's row norm.

    Args:
        norm: That row norm.
        adds: Whether it can add by itself: its forward takes `addend`, and its backward `dtotal`.
    """

    def forward(launch: Launch, *operands: Array, **options: Any) -> Any:
        assert norm.forward
        return _residual_forward(
            functools.partial(norm.forward, launch), adds, *operands, **options
        )

    def backward(launch: Launch, *inputs: Any, **options: Any) -> tuple[Array | None, ...]:
        assert norm.backward
        own = dataclasses.replace(launch, wanted=launch.wanted[1:])
        return _residual_backward(functools.partial(norm.backward, own), adds, *inputs, **options)

    return dataclasses.replace(_without_prologue(norm), forward=forward, backward=backward)


def _without_prologue(norm: Lowering) -> Lowering:
    inlining = norm.inlining and dataclasses.replace(norm.inlining, takes_prologue=False)
    return dataclasses.replace(norm, inlining=inlining)


def _per_sample(
    norm: Body, *inputs: Any, spec: RowNorm, row_rank: int, epilogue: Attached | None = None
) -> Any:
    """Maps the norm over the leading axes of the scale, which differs from sample to sample."""
    samples, sides = inputs[1].shape[:-1], epilogue.sides if epilogue else ()

    def run(inputs: Sequence[Any], sides: Sequence[Array]) -> Any:
        chains = {"epilogue": Attached(epilogue.chain, sides)} if epilogue else {}
        return norm(*inputs, spec=spec, **chains)

    for _ in samples:
        run = jax.vmap(run, (0, [None if side.ndim == 1 else 0 for side in sides]))
    return run(inputs, list(sides))


def _adaptive_backward(norm: Body, *inputs: Any, **options: Any) -> tuple[Array | None, ...]:
    gradients = _per_sample(norm, *inputs, **options)
    sides = options["epilogue"].sides if "epilogue" in options else ()
    # Every sample shares a vector side input, so its gradient is the sum of theirs.
    shared = (
        g if g is None or side.ndim > 1 else g.reshape(-1, len(side)).sum(0)
        for g, side in zip(gradients[3:], sides, strict=True)
    )
    return *gradients[:3], *shared


adaptive_forward = functools.partial(_per_sample, row_norm.forward)
adaptive_backward = functools.partial(_adaptive_backward, row_norm.backward)
recompute_adaptive = functools.partial(_per_sample, row_norm.recompute)


def with_adaptive_weights(norm: Lowering, *, divides_cores: bool = True) -> Lowering:
    """Returns the lowering that maps a backend's row norm over samples with their own weights.

    Args:
        norm: That row norm.
        divides_cores: Whether it sizes itself to fill the chip, of which a sample then has a part.
    """

    def share(launch: Launch, scale: Array) -> Launch:
        cores = -(-launch.target.cores // math.prod(scale.shape[:-1]))
        target = dataclasses.replace(launch.target, cores=cores)
        return dataclasses.replace(launch, target=target) if divides_cores else launch

    def forward(launch: Launch, *operands: Array, **options: Any) -> tuple[Array, Stats]:
        assert norm.forward
        run = functools.partial(norm.forward, share(launch, operands[1]))
        return _per_sample(run, *operands, **options)

    def backward(launch: Launch, *inputs: Any, **options: Any) -> tuple[Array | None, ...]:
        assert norm.backward
        run = functools.partial(norm.backward, share(launch, inputs[1]))
        return _adaptive_backward(run, *inputs, **options)

    return dataclasses.replace(_without_prologue(norm), forward=forward, backward=backward)
