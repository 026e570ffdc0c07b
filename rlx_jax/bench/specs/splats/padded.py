"""The usual way to render splats under static shapes: pad every tile's list to the longest.

It shares nothing with our kernels but the harmonics, and JAX differentiates it.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.splats.harmonics import basis
from rlx_jax.primitives.splats import Prepared, Rendering

_SIDE = 16  # A tile is 16 pixels square, as in the original CUDA rasteriser.


class Capacity(NamedTuple):
    """The number of entries in all the tiles' lists, and in the longest of them."""

    total: int
    longest: int


def _matrices(rows: list[list[Array]]) -> Array:
    return jnp.stack([jnp.stack(jnp.broadcast_arrays(*row), -1) for row in rows], -2)


@jax.default_matmul_precision("highest")
def prepare(*operands: Array, width: int, height: int) -> Prepared:
    """Projects a scene, given the operands of `rlx.gaussian_splat_prepare`."""
    means, quats, scales, opacities, colors, viewmat, intrinsics = operands
    turn, shift, size = viewmat[:3, :3], viewmat[:3, 3], jnp.array([width, height])
    points = means @ turn.T + shift
    seen = (points[:, 2] >= 0.01) & (opacities > 1 / 255)
    depths = jnp.where(seen, points[:, 2], 1)
    lens, principal = jnp.triu(intrinsics[:2, :2]), intrinsics[:2, 2]
    centers = points[:, :2] @ lens.T / depths[:, None] + principal

    w, x, y, z = (quats / jnp.linalg.norm(quats, axis=1, keepdims=True)).T
    axes = [
        [0.5 - y * y - z * z, x * y - w * z, x * z + w * y],
        [x * y + w * z, 0.5 - x * x - z * z, y * z - w * x],
        [x * z - w * y, y * z + w * x, 0.5 - x * x - y * y],
    ]
    slopes = principal - jnp.clip(centers, -0.15 * size, 1.15 * size)
    jacobians = _matrices([[*lens[i], slopes[:, i]] for i in range(2)]) / depths[:, None, None]
    roots = jacobians @ turn @ (2 * _matrices(axes) * scales[:, None])
    xx, xy, _, yy = (roots @ roots.mT + 0.3 * jnp.eye(2)).reshape(-1, 4).T
    p = jnp.sqrt(yy / (xx * yy - xy * xy))
    factors = jnp.stack([p, -p * xy / yy, lax.rsqrt(yy)], -1)
    reach = 2 * jnp.log(255 * jnp.where(seen, opacities, 1))
    extents = jnp.sqrt(reach[:, None] * jnp.stack([xx, yy], -1))

    if colors.ndim == 3:
        rays = means + jnp.linalg.solve(turn, shift)
        x, y, z = (rays / jnp.linalg.norm(rays, axis=1, keepdims=True)).T
        weights = jnp.stack(jnp.broadcast_arrays(x, *basis(x, y, z, colors.shape[1]))[1:], 1)
        colors = jax.nn.relu(jnp.einsum("nk,nkc->nc", weights, colors) + 0.5)
    seen &= ((centers + extents > 0) & (centers - extents < size)).all(-1)
    fields = centers, factors, depths, colors, opacities, extents
    unseen = 0, jnp.array([[1], [0], [1]]), 0, 0, 0, 0
    return Prepared(*(jnp.where(seen, a.T, b).T for a, b in zip(fields, unseen, strict=True)))


def _boxes(prepared: Prepared, width: int, height: int) -> tuple[Array, Array, Array]:
    """Returns the grid of tiles, and each Gaussian's first tile and span in it."""
    grid = jnp.array([-(-width // _SIDE), -(-height // _SIDE)])
    first = jnp.clip(jnp.floor((prepared.centers - prepared.extents) / _SIDE), 0, grid)
    end = jnp.clip(jnp.ceil((prepared.centers + prepared.extents) / _SIDE), 0, grid)
    return grid, first.astype(int), (end - first).astype(int)


def _entries(prepared: Prepared, width: int, height: int, total: int) -> tuple[Array, Array]:
    """Returns the tile and the Gaussian of each entry. Padding goes to a tile past the last."""
    grid, first, span = _boxes(prepared, width, height)
    counts = span.prod(1)
    owner = jnp.repeat(jnp.arange(len(counts)), counts, total_repeat_length=total)
    row, column = jnp.divmod(jnp.arange(total) - (counts.cumsum() - counts)[owner], span[owner, 0])
    tile = (first[owner, 1] + row) * grid[0] + first[owner, 0] + column
    return jnp.where(jnp.arange(total) < counts.sum(), tile, grid.prod()), owner


def capacity(prepared: Prepared, width: int, height: int) -> Capacity:
    """Returns what this view needs, and a little more for a dtype that rounds boxes otherwise."""
    total = int(_boxes(prepared, width, height)[2].prod(1).sum())
    tiles = jax.jit(_entries, static_argnums=(1, 2, 3))(prepared, width, height, total)[0]
    return Capacity(total + 16 + total // 1000, int(jnp.bincount(tiles).max()) + 4)


def rasterize(prepared: Prepared, width: int, height: int, capacity: Capacity) -> Rendering:
    """All tiles go down their lists together. That is faster than a cumulative product on a CPU."""
    rows, columns = -(-height // _SIDE), -(-width // _SIDE)
    centers, factors, depths, colors, opacities, _ = prepared
    tile, owner = _entries(lax.stop_gradient(prepared), width, height, capacity.total)
    tile, _, owner = lax.sort((tile, lax.stop_gradient(depths)[owner], owner), num_keys=2)
    bounds = jnp.searchsorted(tile, jnp.arange(rows * columns + 1))
    table = jnp.column_stack([centers, factors, opacities, colors, depths, jnp.ones_like(depths)])
    y, x = (
        (grid + 0.5).astype(table.dtype).reshape(rows, _SIDE, columns, _SIDE).swapaxes(1, 2)
        for grid in jnp.mgrid[: rows * _SIDE, : columns * _SIDE]
    )
    x, y = x.reshape(rows * columns, -1), y.reshape(rows * columns, -1)

    def one(state: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], None]:
        (before, planes), places = state, bounds[:-1] + index
        fields = jnp.where(places < bounds[1:], table[owner[places]].T, 0)[..., None]
        (cx, cy, p, q, r, opacity), values = fields[:6], fields[6:]
        alpha = opacity * jnp.exp(-((p * (x - cx) + q * (y - cy)) ** 2 + (r * (y - cy)) ** 2) / 2)
        alpha = jnp.where(alpha < 1 / 255, 0, jnp.minimum(alpha, 0.99))
        after = before * (1 - alpha)
        return (after, planes + values * jnp.where(after > 1e-4, alpha * before, 0)), None

    # With a checkpoint every √n steps, the backward holds about 2√n states and not n.
    run = math.isqrt(capacity.longest)
    several = jax.checkpoint(lambda state, indices: lax.scan(one, state, indices))
    indices = jnp.arange(-(-capacity.longest // run) * run).reshape(-1, run)
    planes = lax.scan(several, (jnp.ones_like(x), jnp.zeros((5, *x.shape), x.dtype)), indices)[0][1]
    image = planes.reshape(5, rows, columns, _SIDE, _SIDE).transpose(1, 3, 2, 4, 0)
    image = image.reshape(rows * _SIDE, -1, 5)[:height, :width]
    return Rendering(image[..., :3], image[..., 4], image[..., 3])
