"""From Gaussians in the world to footprints on the screen: project, cull and shade.

The projection is that of EWA splatting (Zwicker et al., 2002), which linearises the camera at each
Gaussian's centre. Vectors are lists of arrays. That keeps everything elementwise, where a 3×3
matmul would be slow on a CPU and rounded to 16 bits on an accelerator.
"""

import functools
import operator
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.splats.footprints import Footprint
from rlx_jax.lowering.common.splats.harmonics import CONSTANT, basis

BLUR = 0.3
"""This is added to the variance on the screen, in px²."""
MARGIN = 0.15
"""The Jacobian follows a centre this far outside the image, as a share of the image's size."""

Vector = Sequence[Array]
# A culled Gaussian becomes this one. It is transparent, and `p` and `r` are safe to divide by.
_UNSEEN = Footprint(0, 0, 1, 0, 1, 0, 0, 0, 0, 0)  # pyright: ignore[reportArgumentType]


def _sum(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def _dot(a: Vector, b: Vector) -> Array:
    return _sum(map(operator.mul, a, b))


def _cross(a: Vector, b: Vector) -> list[Array]:
    return [a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)]


def _unit(vector: Vector) -> list[Array]:
    """Returns the vector scaled to length 1."""
    # Dividing by the largest entry first keeps the squares from overflowing or vanishing.
    largest = lax.stop_gradient(functools.reduce(jnp.maximum, map(abs, vector)))
    vector = [entry / largest for entry in vector]
    inverse = lax.rsqrt(_dot(vector, vector))
    return [entry * inverse for entry in vector]


def _materialize(vector: Iterable[Array]) -> list[Array]:
    """Makes XLA keep a vector in memory, and its cotangents too.

    XLA's CPU backend would work it out again for each entry of each result, 20 times as slowly.
    """
    return list(map(lax.optimization_barrier, vector))


def _columns(array: Array) -> list[Array]:
    return _materialize(jnp.unstack(array, axis=-1))


def _unrotate(quat: Vector, vector: Vector) -> list[Array]:
    """Returns a world vector in the Gaussian's own axes, given its unit quaternion."""
    w, *axis = quat
    twice = [2 * entry for entry in _cross(vector, axis)]
    return _materialize(
        v + w * t + c for v, t, c in zip(vector, twice, _cross(twice, axis), strict=True)
    )


def _factors(across: Vector, down: Vector, scales: Vector) -> tuple[Array, Array, Array]:
    """Returns `p`, `q` and `r`, from the screen's gradients along the Gaussian's axes.

    The determinant is a sum of squares, by Lagrange's identity. As a difference of products it
    would lose the thickness of a long Gaussian.
    """
    areas = [c * scales[i - 2] * scales[i - 1] for i, c in enumerate(_cross(across, down))]
    across, down = (list(map(operator.mul, row, scales)) for row in (across, down))
    r = lax.rsqrt(_dot(down, down) + BLUR)
    areas = [area * r for area in areas]
    p = lax.rsqrt(_dot(areas, areas) + BLUR * (_dot(across, across) * r * r + 1))
    return p, -(_dot(across, down) * r) * r * p, r


def _shade(colors: Array, rotation: Sequence[Vector], position: Vector) -> list[Array]:
    """Returns red, green and blue, from plain colours or from harmonics along the view ray."""
    if colors.ndim == 2:
        return _columns(colors)
    if colors.shape[1] == 1:
        return _columns(jax.nn.relu(colors[:, 0] * CONSTANT + 0.5))
    # The true inverse, since a view matrix may scale or mirror.
    adjugate = [_cross(rotation[i - 2], rotation[i - 1]) for i in range(3)]
    sign = jnp.sign(_dot(rotation[0], adjugate[0]))
    ray = _materialize(sign * _dot(row, position) for row in zip(*adjugate, strict=True))
    x, y, z = _materialize(_unit(ray))
    values = jnp.stack(jnp.broadcast_arrays(*basis(x, y, z, colors.shape[1])), 1)
    return _columns(jax.nn.relu((values[..., None] * colors).sum(1) + 0.5))


def _project(
    means: Array,
    quats: Array,
    scales: Array,
    opacities: Array,
    colors: Array,
    viewmat: Array,
    intrinsics: Array,
    *,
    width: int,
    height: int,
    seen: Array | None = None,
) -> Footprint:
    """Returns every Gaussian's footprint, unculled. Those not `seen` get a safe position."""
    rows = [jnp.unstack(row) for row in jnp.unstack(viewmat[:3])]
    rotation, mean = [row[:3] for row in rows], _columns(means)
    position = _materialize(_dot(row[:3], mean) + row[3] for row in rows)
    if seen is not None:
        position = [jnp.where(seen, entry, 1) for entry in position]
    (fx, skew, cx), (_, fy, cy) = map(jnp.unstack, jnp.unstack(intrinsics[:2]))
    inverse = 1 / position[2]
    x = (fx * position[0] + skew * position[1]) * inverse + cx
    y = fy * position[1] * inverse + cy

    # `across` and `down` are the Jacobian's rows: the gradients of x and y by the world position.
    slope_x = cx - jnp.clip(x, -MARGIN * width, (1 + MARGIN) * width)
    slope_y = cy - jnp.clip(y, -MARGIN * height, (1 + MARGIN) * height)
    world = list(zip(*rotation, strict=True))
    across = _materialize((fx * a + skew * b + slope_x * c) * inverse for a, b, c in world)
    down = _materialize((fy * b + slope_y * c) * inverse for _, b, c in world)
    quat = _unit(_columns(quats))
    shape = _factors(_unrotate(quat, across), _unrotate(quat, down), _columns(scales))
    color = _shade(colors, rotation, position)
    return Footprint._make([*_materialize([x, y, *shape]), opacities, *color, position[2]])


def _is_drawable(footprint: Footprint) -> Array:
    finite = functools.reduce(operator.and_, map(jnp.isfinite, footprint))
    return finite & (footprint.reach() > 0) & (footprint.p != 0) & (footprint.r != 0)


def _only(seen: Array, footprint: Footprint) -> Footprint:
    return Footprint(*(jnp.where(seen, *pair) for pair in zip(footprint, _UNSEEN, strict=True)))


def hide_undrawable(footprint: Footprint) -> Footprint:
    """Makes the footprints that cannot be drawn transparent, with all their fields finite."""
    return _only(_is_drawable(footprint), footprint)


def project(
    *operands: Array, width: int, height: int, near: float, far: float, harmonics: bool
) -> Footprint:
    """Returns the Gaussians' footprints, of which the culled ones are transparent."""

    @jax.custom_jvp
    def cull(*operands: Array) -> Footprint:
        footprint = _project(*operands, width=width, height=height)
        seen = _is_drawable(footprint) & (footprint.depth >= near) & (footprint.depth <= far)
        if harmonics:  # Their clamp would hide a coefficient of -inf.
            seen &= jnp.isfinite(operands[4]).all((1, 2))
        centers, sizes = (footprint.x, footprint.y), (width, height)
        for center, extent, size in zip(centers, footprint.extents(), sizes, strict=True):
            seen &= (center + extent > 0) & (center - extent < size)
        return _only(seen, footprint)

    @cull.defjvp
    def tangent(
        operands: tuple[Array, ...], tangents: tuple[Array, ...]
    ) -> tuple[Footprint, Footprint]:
        seen = cull(*map(lax.stop_gradient, operands)).opacity > 0
        kept = functools.partial(project_seen, seen, width=width, height=height)
        return jax.jvp(kept, operands, tangents)

    return cull(*operands)


def project_seen(seen: Array, *operands: Array, width: int, height: int) -> Footprint:
    """Computes `project` in a form that can be differentiated, given which Gaussians it keeps.

    The others are replaced beforehand, or their zero cotangents would meet infinities.
    """
    scene = [jnp.where(seen.reshape(-1, *[1] * (a.ndim - 1)), a, 1) for a in operands[:5]]
    return _only(seen, _project(*scene, *operands[5:], width=width, height=height, seen=seen))
