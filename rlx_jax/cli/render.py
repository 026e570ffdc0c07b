"""`rlx-jax render`: a picture of a splat scene, or an animation that circles it."""

import argparse
import sys
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from PIL import Image

import rlx_jax as rlx
from rlx_jax import splat
from rlx_jax.atomic_write import atomic_write
from rlx_jax.bench.errors import UsageError
from rlx_jax.cli import output
from rlx_jax.lowering.common.splats.footprints import LEAST_ALPHA
from rlx_jax.splat.cameras import bounding_sphere
from rlx_jax.splat.scene import to_host

_ANIMATED = {".png": "PNG", ".gif": "GIF", ".webp": "WEBP"}
_STILL = _ANIMATED | {".jpg": "JPEG", ".jpeg": "JPEG"}
_FRAME_MILLISECONDS = 80


def run(options: argparse.Namespace) -> int:
    formats = _ANIMATED if options.orbit else _STILL
    if options.output.suffix.lower() not in formats:
        raise UsageError(f"the output must end in one of {', '.join(formats)}: {options.output}")
    size = dict(zip(("width", "height"), options.size, strict=True))
    try:
        scene = _load(options.scene)
        angles = {name: getattr(options, name) for name in ("fov", "azimuth", "elevation")}
        cameras = splat.orbit(scene, options.orbit or 1, options.up, **size, **angles)
    except (OSError, ValueError) as error:
        raise UsageError(str(error)) from None
    if not (scene.opacities > LEAST_ALPHA).any():
        raise UsageError(f"{options.scene} holds no Gaussian that can be seen")
    # The usual near plane, at 0.01, would cut into a tiny scene.
    near = min(0.01, bounding_sphere(to_host("render", scene))[1] / 100)

    @jax.jit
    def draw(scene: splat.Scene, *camera: Array) -> Array:
        image = rlx.gaussian_splat_render(
            *scene, *camera, **size, background=options.background, near=near
        )
        return (image.color.clip(0, 1) * 255).round().astype(jnp.uint8)

    with output.progress() as progress:
        views = progress.track(list(zip(*cameras, strict=True)), description="rendering")
        first, *rest = (Image.fromarray(np.asarray(draw(scene, *camera))) for camera in views)
    animation: dict[str, Any] = {"append_images": rest, "duration": _FRAME_MILLISECONDS, "loop": 0}
    animation = {"save_all": True, **animation} if rest else {}
    try:
        with atomic_write(options.output) as file:
            first.save(file, formats[options.output.suffix.lower()], quality=92, **animation)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot write {options.output}: {error}") from None
    (entry,) = rlx.explain(draw, scene, *(array[0] for array in cameras))
    print(f"{options.output}: {len(scene.means):,} Gaussians, drawn by the {entry.backend} kernel")
    return 0


def _load(path: str) -> splat.Scene:
    """Loads a scene, and prints any warnings without Python's line of source."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        scene = splat.load(path)
    for warning in caught or ():
        print(f"rlx-jax: warning: {warning.message}", file=sys.stderr)
    return scene
