"""A scene of Gaussians."""

from typing import Any, NamedTuple

import jax
import numpy as np

from rlx_jax.primitives.splats import check_scene


class Scene(NamedTuple):
    """A scene of 3D Gaussians, as the first five operands of `gaussian_splat_render`.

    It is a pytree, so it can be differentiated and optimised as a whole. Its arrays may be JAX's or
    NumPy's.
    """

    means: Any
    """The centres, `[N, 3]`."""
    quats: Any
    """The rotations as quaternions in the order `wxyz`, `[N, 4]`."""
    scales: Any
    """The standard deviations along each Gaussian's own axes, and not their logarithms,
    `[N, 3]`.
    """
    opacities: Any
    """The opacities from 0 to 1, `[N]`."""
    colors: Any
    """The colours, `[N, 3]`, or their spherical harmonics, `[N, K, 3]`."""


def to_host(op: str, scene: Scene) -> Scene:
    """Checks a scene, and returns it as float32 NumPy arrays."""
    if not isinstance(scene, tuple | list) or len(scene) != len(Scene._fields):
        raise TypeError(
            f"{op}: scene must hold {', '.join(Scene._fields)}, but is a {type(scene).__name__}. "
            "Pass an rlx.splat.Scene."
        )
    arrays = [np.asarray(array) for array in scene]
    jax.eval_shape(lambda *arrays: check_scene(op, *arrays)[0], *arrays)
    return Scene(*(array.astype(np.float32) for array in arrays))
