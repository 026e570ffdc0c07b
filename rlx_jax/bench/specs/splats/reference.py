"""gsplat's model as the papers write it: covariance matrices, and every Gaussian at every pixel.

The model is from Kerbl et al., "3D Gaussian Splatting for Real-Time Radiance Field Rendering".
"""

import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np
from numpy.polynomial import legendre

from rlx_jax.bench.formulas import AnyArray, namespace


def _matrices(xp: ModuleType, rows: Sequence[Sequence[AnyArray]]) -> AnyArray:
    return xp.stack([xp.stack(row, -1) for row in rows], -2)


def rotations(quats: AnyArray) -> AnyArray:
    """Returns the matrix of each `(w, x, y, z)` quaternion, which need not be a unit one."""
    xp = namespace(quats)
    w, x, y, z = (quats / xp.sqrt((quats * quats).sum(-1, keepdims=True))).T
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
    ]
    return _matrices(xp, rows)


def harmonics(directions: AnyArray, count: int) -> AnyArray:
    """Returns real harmonics, made from Legendre polynomials with the Condon-Shortley phase."""
    xp = namespace(directions)
    x, y, z = (directions / xp.sqrt((directions**2).sum(-1, keepdims=True))).T
    cosines, sines, values = [xp.ones_like(x)], [0 * x], []
    for _ in range(3):
        c, s = cosines[-1], sines[-1]
        cosines, sines = [*cosines, c * x - s * y], [*sines, c * y + s * x]
    for degree in range(math.isqrt(count)):
        for order in range(-degree, degree + 1):
            m = abs(order)
            ratio = math.factorial(degree - m) / math.factorial(degree + m)
            norm = (-1) ** m * math.sqrt((2 * degree + 1) * ratio * (2 if m else 1) / (4 * math.pi))
            powers = legendre.leg2poly(legendre.legder([0] * degree + [1], m))
            along = sum(float(c) * z**i for i, c in enumerate(powers))
            values.append(norm * along * (sines if order < 0 else cosines)[m])
    return xp.stack(values, -1)


def gaussian_splat_prepare(
    means: AnyArray,
    quats: AnyArray,
    scales: AnyArray,
    opacities: AnyArray,
    colors: AnyArray,
    viewmat: AnyArray,
    intrinsics: AnyArray,
    *,
    width: int,
    height: int,
    near: float = 0.01,
    far: float = 1e10,
) -> tuple[AnyArray, ...]:
    xp = namespace(means, viewmat)
    turn, shift = viewmat[:3, :3], viewmat[:3, 3]
    points = means @ turn.T + shift
    seen = (points[:, 2] >= near) & (points[:, 2] <= far) & (opacities > 1 / 255)
    depths = xp.where(seen, points[:, 2], 1)
    lens, principal = xp.triu(intrinsics[:2, :2]), intrinsics[:2, 2]
    size = np.array([width, height])
    centers = points[:, :2] / depths[:, None] @ lens.T + principal

    # The projection is linearised at the centre, or at most 15% of the image outside its edge.
    slopes = (xp.clip(centers, -0.15 * size, 1.15 * size) - principal) @ xp.linalg.inv(lens).T
    one, zero = 1 / depths, 0 * depths
    rows = [[one, zero, -slopes[:, 0] * one], [zero, one, -slopes[:, 1] * one]]
    roots = lens @ _matrices(xp, rows) @ turn @ (rotations(quats) * scales[:, None])
    covariances = roots @ roots.mT + 0.3 * np.eye(2)
    xx, xy, yy = covariances[:, 0, 0], covariances[:, 0, 1], covariances[:, 1, 1]
    a, b, c = (entry / (xx * yy - xy * xy) for entry in (yy, -xy, xx))
    factors = xp.stack([a**0.5, b / a**0.5, (c - b * b / a) ** 0.5], -1)
    # At this squared Mahalanobis distance, a Gaussian's alpha has fallen to 1/255.
    reach = 2 * xp.log(255 * xp.where(seen, opacities, 1))
    extents = xp.sqrt(reach[:, None] * xp.stack([xx, yy], -1))

    if colors.ndim == 3:
        basis = harmonics(means + xp.linalg.inv(turn) @ shift, colors.shape[1])
        colors = xp.maximum((basis[..., None] * colors).sum(1) + 0.5, 0)
    seen &= ((centers + extents > 0) & (centers - extents < size)).all(-1)
    return (
        xp.where(seen[:, None], centers, 0),
        xp.where(seen[:, None], factors, np.array([1.0, 0, 1])),
        xp.where(seen, depths, 0),
        xp.where(seen[:, None], colors, 0),
        xp.where(seen, opacities, 0),
        xp.where(seen[:, None], extents, 0),
    )


def gaussian_splat_rasterize(
    prepared: Sequence[AnyArray],
    *,
    width: int,
    height: int,
    background: AnyArray | None = None,
    rows: slice | list[int] = slice(None),
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Blends from front to back. `rows` picks some of an image that is too large to do whole."""
    xp = namespace(*prepared)
    order = xp.argsort(prepared[2], stable=True)
    centers, factors, depths, colors, opacities = (xp.asarray(f)[order] for f in prepared[:5])
    dx = np.arange(width)[:, None] + 0.5 - centers[:, 0]
    dy = np.arange(height)[rows, None, None] + 0.5 - centers[:, 1]
    p, q, r = factors.T
    squared = p * p * dx * dx + 2 * p * q * dx * dy + (q * q + r * r) * dy * dy
    alphas = xp.minimum(0.99, opacities * xp.exp(-squared / 2))
    alphas = xp.where(alphas < 1 / 255, 0, alphas)
    after = xp.exp(xp.cumsum(xp.log1p(-alphas), -1))
    weights = xp.where(after > 1e-4, alphas * after / (1 - alphas), 0)
    alpha = weights.sum(-1)
    behind = 0 if background is None else (1 - alpha[..., None]) * background
    return weights @ colors + behind, alpha, weights @ depths


def gaussian_splat_render(
    *operands: AnyArray,
    width: int,
    height: int,
    background: AnyArray | None = None,
    **planes: float,
) -> tuple[AnyArray, AnyArray, AnyArray]:
    prepared = gaussian_splat_prepare(*operands, width=width, height=height, **planes)
    return gaussian_splat_rasterize(prepared, width=width, height=height, background=background)
