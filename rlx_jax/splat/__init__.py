"""Scene files and cameras for `gaussian_splat_render`."""

from rlx_jax.primitives.splats import Prepared, Rendering
from rlx_jax.splat.cameras import Camera, look_at, orbit
from rlx_jax.splat.files import load, save
from rlx_jax.splat.scene import Scene

__all__ = ["Camera", "Prepared", "Rendering", "Scene", "load", "look_at", "orbit", "save"]
