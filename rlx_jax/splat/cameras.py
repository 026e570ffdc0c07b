"""Cameras, in OpenCV's convention: x right, y down, z forward."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.lowering.common.splats.footprints import LEAST_ALPHA
from rlx_jax.policy.options import checked_options
from rlx_jax.primitives.splats import check_size
from rlx_jax.splat.scene import Scene, to_host

_UP = (0, -1, 0)  # As in most trained scenes, whose axes are those of an upright camera.
# In median distances from the middle. A scene that reaches past the first is no lone object, and
# what it has past the second is background.
_LARGEST_OBJECT, _FOREGROUND = 8, 3


class Camera(NamedTuple):
    """A pinhole camera, as the sixth and seventh operands of `gaussian_splat_render`.

    It follows OpenCV's convention: x is right, y is down and z is forward.
    """

    viewmat: Array
    """The transform from the world to the camera, `[4, 4]`."""
    intrinsics: Array
    """The focal lengths and the principal point in pixels, as a `[3, 3]` matrix."""


@checked_options
def look_at(
    eye: Any, target: Any, up: Any = _UP, *, width: int, height: int, fov: float = 50
) -> Camera:
    """Returns a camera at `eye` that has `target` in the middle of its image.

    Args:
        eye: The camera's position, `[3]`. Like the other two vectors, it may be traced.
        target: The point that it looks at, `[3]`.
        up: The direction in the world that points up in the image, `[3]`.
        width: The image's width, in pixels.
        height: The image's height, in pixels.
        fov: The angle that the image's shorter side spans, in degrees.

    Returns:
        The `Camera`.

    Raises:
        ValueError: If `target - eye` and `up` are known while tracing, and are zero or parallel.

    Examples:
        >>> look_at([0, 0, -2], [0, 0, 0], width=4, height=2, fov=90).intrinsics.round().tolist()
        [[1.0, 0.0, 2.0], [0.0, 1.0, 1.0], [0.0, 0.0, 1.0]]
    """
    op = "rlx.splat.look_at"
    check_size(op, width, height)
    focal = min(width, height) / 2 / math.tan(_half_angle(op, fov))
    with jax.ensure_compile_time_eval():  # So that constants are checked under `jit` too.
        eye, target = _vector(op, "eye", eye), _vector(op, "target", target)
        forward = _unit(target - eye)
        right = jnp.cross(forward, _unit(_vector(op, "up", up)))
        if not isinstance(right, Tracer) and not abs(right).max() > 1e-6:
            raise ValueError(
                f"{op}: target - eye and up must be finite, non-zero and not parallel, but are "
                f"{target - eye} and {up}. Move the eye, or pass another up."
            )
    rotation = jnp.stack([_unit(right), _unit(jnp.cross(forward, right)), forward])
    pose = jnp.column_stack([rotation, -(rotation * eye[None]).sum(1)])
    intrinsics = [[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]]
    return Camera(jnp.eye(4, dtype=pose.dtype).at[:3].set(pose), jnp.array(intrinsics, pose.dtype))


@checked_options
def orbit(
    scene: Scene,
    count: int,
    up: Any = _UP,
    *,
    width: int,
    height: int,
    fov: float = 50,
    azimuth: float = 0,
    elevation: float = 15,
) -> Camera:
    """Returns cameras on a circle around a scene, each with the scene in view.

    Stray and distant Gaussians are left out of the framing. It cannot be used under `jit`.

    Args:
        scene: The scene to frame.
        count: The number of cameras, which are evenly spaced.
        up: The direction in the world that points up in the images, `[3]`.
        width: The images' width, in pixels.
        height: The images' height, in pixels.
        fov: The angle that an image's shorter side spans, in degrees.
        azimuth: Where the first camera is, in degrees. At 0 it looks along z, if z is level.
        elevation: How far above the scene's middle they are, in degrees.

    Returns:
        A `Camera` whose arrays have a leading axis of `count`, for `jax.vmap`.

    Raises:
        ValueError: If `count` is less than 1, `up` is zero, or the elevation is beyond ±89.9.
    """
    op = "rlx.splat.orbit"
    elevation = checks.number(op, "elevation", elevation)
    up = np.asarray(_unit(_vector(op, "up", up)), np.float64)
    if count < 1 or abs(elevation) > 89.9 or not np.isfinite(up).all():
        raise ValueError(
            f"{op}: count must be at least 1, elevation from -89.9 to 89.9 and up not zero, but "
            f"they are {count}, {elevation} and {up}."
        )
    middle, radius = bounding_sphere(to_host(op, scene))
    right = np.cross([0, 0, 1] if abs(up[2]) < 0.9 else [0, 1, 0], up)
    right /= np.linalg.norm(right)
    turns = np.radians(checks.number(op, "azimuth", azimuth) + np.arange(count) * 360 / count)
    level = np.outer(np.sin(turns), right) + np.outer(np.cos(turns), np.cross(right, up))
    away = math.cos(math.radians(elevation)) * level + math.sin(math.radians(elevation)) * up
    # From this distance the bounding sphere just fills the field of view.
    eyes = middle + away * radius / math.sin(_half_angle(op, fov))
    if (abs(eyes.astype("f4") - middle.astype("f4")).max(1) == 0).any():
        raise ValueError(
            f"{op}: float32 cannot place a camera by a scene of radius {radius:.3g} at {middle}. "
            "Subtract that from the means."
        )
    return jax.vmap(lambda eye: look_at(eye, middle, up, width=width, height=height, fov=fov))(eyes)


def bounding_sphere(scene: Scene) -> tuple[np.ndarray, float]:
    """Returns the centre and the radius of a sphere around the visible foreground of a scene."""
    sizes = 2 * abs(scene.scales).max(1).astype(np.float64)
    shown = np.isfinite(scene.means).all(1) & np.isfinite(sizes) & (scene.opacities > LEAST_ALPHA)
    if not shown.any():
        return np.zeros(3), 1.0
    means, sizes = scene.means[shown].astype(np.float64), sizes[shown]
    reaches = np.linalg.norm(means - np.median(means, 0), axis=1) + sizes
    usual, far = np.quantile(reaches, [0.5, 0.99])
    kept = reaches <= usual * (_LARGEST_OBJECT if far <= _LARGEST_OBJECT * usual else _FOREGROUND)
    middle = np.quantile(means[kept], [0.001, 0.999], axis=0).mean(0)
    reaches = np.linalg.norm(means[kept] - middle, axis=1) + sizes[kept]
    return middle, float(np.quantile(reaches, 0.999)) or 1.0


def _half_angle(op: str, fov: float) -> float:
    if not 0 < checks.number(op, "fov", fov) < 180:
        raise ValueError(f"{op}: fov must be between 0 and 180 degrees, but got {fov}.")
    return math.radians(fov) / 2


def _vector(op: str, name: str, value: ArrayLike | Sequence[float]) -> Array:
    vector = jnp.asarray(value, float)
    if vector.shape != (3,):
        raise ValueError(
            f"{op}: {name} must be [3], but has shape {vector.shape}. For several, use jax.vmap."
        )
    return vector


def _unit(vector: Array) -> Array:
    return vector / jnp.linalg.norm(vector)
