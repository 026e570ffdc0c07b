"""Every Gaussian against every pixel, in loops of fixed length that JAX can reverse."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.splats import footprints
from rlx_jax.lowering.common.splats.footprints import CHANNELS, FIELDS, Footprint


def blend(table: Array, width: int, height: int) -> Array:
    """Returns the image's planes, from a table of footprints in depth order."""
    x = jnp.arange(width, dtype=table.dtype) + 0.5
    y = jnp.arange(height, dtype=table.dtype)[:, None] + 0.5

    def one(state: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], None]:
        (before, planes), footprint = state, Footprint.of(row)
        alpha = footprint.alpha(x, y)
        after, values = before * (1 - alpha), jnp.array(footprint.values, table.dtype)
        planes += values[:, None, None] * footprints.weight(alpha, before, after)
        return (after, planes), None

    @jax.checkpoint
    def several(state: tuple[Array, Array], rows: Array) -> tuple[tuple[Array, Array], None]:
        return lax.scan(one, state, rows)

    # With √N checkpointed runs of √N Gaussians, reverse mode keeps a few images for each of 2·√N
    # steps, and not for all N. The padding has an opacity of 0.
    count = table.shape[0]
    run = math.isqrt(count) if isinstance(count, int) else 1
    runs = jnp.pad(table, ((0, -count % run), (0, 0))).reshape(-1, run, FIELDS)
    planes = jnp.zeros((CHANNELS, height, width), table.dtype)
    return lax.scan(several, (planes[0] + 1, planes), runs)[0][1]
