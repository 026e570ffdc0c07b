"""Changes the axes of a scene."""

import numpy as np

from rlx_jax.lowering.common.splats.harmonics import basis
from rlx_jax.splat.scene import Scene

_DIRECTIONS = dict(zip("RDFLUB", np.vstack([np.eye(3), -np.eye(3)]), strict=True))


def from_axes(name: str, scene: Scene) -> Scene:
    """Returns the same scene with x to the right, y down and z forward.

    `name` has the initial of where each of its axes points now, such as `RUB` for right, up, back.
    """
    change = np.array([_DIRECTIONS[initial] for initial in name])
    sources, signs = abs(change).argmax(0), change.sum(0)
    # A quaternion's vector part is an axis of rotation, so a reflection flips its sign as well.
    spin = scene.quats[:, 1:][:, sources] * signs * np.linalg.det(change)
    colors = _mixture(change, scene.colors.shape[1]) @ scene.colors
    means, quats = scene.means[:, sources] * signs, np.hstack([scene.quats[:, :1], spin])
    return Scene(means, quats, scene.scales[:, sources], scene.opacities, colors)


def _mixture(change: np.ndarray, count: int) -> np.ndarray:
    """Returns the matrix on the harmonics' coefficients that keeps each direction's colour."""

    def sampled(directions: np.ndarray) -> np.ndarray:
        x, y, z = directions.T
        return np.column_stack([value + 0 * x for value in basis(x, y, z, count)])

    # Harmonics of one degree turn into each other, so a fit on enough directions is exact.
    old = np.random.default_rng(0).normal(size=(4 * count, 3))
    old /= np.linalg.norm(old, axis=1, keepdims=True)
    return np.linalg.lstsq(sampled(old @ change), sampled(old))[0].round(12).astype(np.float32)
