"""Residual and adaptive norms, built on any backend's row norm."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common import row_norm
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.row_norm import RowNorm, Stats
from rlx_jax.lowering.contract import Launch

Function = Callable[..., Any]


def _summed(x: Array, residual: Array) -> Array:
    """`x + residual`, rounded to its dtype's precision but never to float16's narrow range."""
    dtype, wide = jnp.result_type(x, residual), accumulator(x, residual)
    total = x.astype(wide) + residual.astype(wide)
    if dtype != wide:  # XLA may skip the rounding of a plain conversion.
        total = lax.reduce_precision(total, 8, jnp.finfo(dtype).nmant)
    return total if dtype == jnp.float16 else total.astype(dtype)


@dataclasses.dataclass(frozen=True)
class Residual:
    """Normalises `x + residual`. The backward reads the saved sum, and neither addend."""

    norm_forward: Function
    norm_backward: Function
    fuses: bool = False
    """Whether the norm itself can add: its forward takes `addend`, and its backward `dtotal`."""
    refusal: Function | None = None
    drawback: Function | None = None

    def forward(self, *arguments: Any, spec: RowNorm) -> tuple[tuple[Array, Array], Stats]:
        *launch, x, residual, scale, bias = arguments
        dtype = jnp.result_type(x, residual)
        if self.fuses and dtype != jnp.float16:
            (y, total), stats = self.norm_forward(
                *launch, x, scale, bias, spec=spec, addend=residual
            )
        else:
            total = _summed(x, residual)
            y, stats = self.norm_forward(*launch, total, scale, bias, spec=spec)
        return (y, total.astype(dtype)), (total, *stats)

    def backward(self, *arguments: Any, spec: RowNorm) -> tuple[Array | None, ...]:
        *launch, _, _, scale, bias, (total, *stats), dy, dtotal = arguments
        launch = [dataclasses.replace(item, wanted=item.wanted[1:]) for item in launch]
        backward = functools.partial(
            self.norm_backward, *launch, total, scale, bias, stats, dy, spec=spec
        )
        dx, *weights = backward(dtotal=dtotal) if self.fuses else backward()
        if not self.fuses:
            dx = dx + dtotal.astype(dx.dtype)
        return dx, dx, *weights


@dataclasses.dataclass(frozen=True)
class Adaptive:
    """A norm whose weights differ from sample to sample: the plain one, mapped over the samples."""

    norm_forward: Function
    norm_backward: Function
    refusal: Function | None = None
    drawback: Function | None = None
    divides_cores: bool = True
    """Whether the norm sizes itself to fill the chip, of which each sample then has a part."""

    def forward(self, *arguments: Any, spec: RowNorm, row_rank: int) -> Any:
        *launch, x, scale, shift = arguments
        return self._per_sample(self.norm_forward, launch, scale, spec)(x, scale, shift)

    def backward(self, *arguments: Any, spec: RowNorm, row_rank: int) -> Any:
        *launch, x, scale, shift, stats, dy = arguments
        return self._per_sample(self.norm_backward, launch, scale, spec)(x, scale, shift, stats, dy)

    def _per_sample(
        self, f: Function, launch: list[Launch], scale: Array, spec: RowNorm
    ) -> Function:
        def share(launch: Launch) -> Launch:
            cores = -(-launch.target.cores // math.prod(scale.shape[:-1]))
            target = dataclasses.replace(launch.target, cores=cores)
            return dataclasses.replace(launch, target=target)

        f = functools.partial(f, *(map(share, launch) if self.divides_cores else launch), spec=spec)
        for _ in scale.shape[:-1]:
            f = jax.vmap(f)
        return f


RESIDUAL = Residual(row_norm.forward, row_norm.backward)
ADAPTIVE = Adaptive(row_norm.forward, row_norm.backward)
