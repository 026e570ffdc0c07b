"""A scene of Gaussians."""

from typing import Any, NamedTuple

import jax
import numpy as np

from rlx_jax.primitives.splats import checked_scene


class Scene(NamedTuple):
    """The first five operands of `gaussian_splat_render`. It is a pytree."""

    means: Any
    """`[N, 3]`."""
    quats: Any
    """`[N, 4]`, `wxyz`."""
    scales: Any
    """`[N, 3]`, linear."""
    opacities: Any
    """`[N]`, from 0 to 1."""
    colors: Any
    """`[N, 3]`, or spherical harmonics `[N, K, 3]`."""


def on_the_host(op: str, scene: Scene) -> Scene:
    """Checked, and as float32 NumPy arrays."""
    if not isinstance(scene, tuple | list) or len(scene) != len(Scene._fields):
        raise TypeError(
            f"{op}: scene must hold {', '.join(Scene._fields)}, but is a {type(scene).__name__}. "
            "Pass an rlx.splat.Scene."
        )
    arrays = [np.asarray(array) for array in scene]
    jax.eval_shape(lambda *arrays: checked_scene(op, *arrays)[0], *arrays)
    return Scene(*(array.astype(np.float32) for array in arrays))
