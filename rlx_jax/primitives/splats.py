"""Rendering 3D Gaussian splats, with gsplat's model."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.autodiff import WithResiduals
from rlx_jax.core.kernel import Kernel
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.splats import stages
from rlx_jax.lowering.common.splats.harmonics import COEFFICIENT_COUNTS
from rlx_jax.lowering.common.splats.loops import Loops
from rlx_jax.lowering.contract import LazyLowering
from rlx_jax.lowering.natives import mosaic_gpu, mosaic_tpu, triton
from rlx_jax.policy.options import checked_options


class Rendering(NamedTuple):
    """A rendered image, with its opacity and depth. Row 0 is at the top."""

    color: Array
    """The colour over the background, `[H, W, 3]`. It is not clipped."""
    alpha: Array
    """The opacity of each pixel, `[H, W]`."""
    depth: Array
    """The depth, `[H, W]`, blended like a colour over 0. Divide by `alpha` for the expected
    depth.
    """


class Prepared(NamedTuple):
    """Gaussians projected to the screen, as `gaussian_splat_prepare` returns them.

    They are in the scene's order. A culled one has an opacity and extents of 0.
    """

    centers: Array
    """The x and y of each centre in pixels, `[N, 2]`."""
    conic_factors: Array
    """`p`, `q` and `r` in the squared distance `d² = (p·dx + q·dy)² + (r·dy)²`, `[N, 3]`."""
    depths: Array
    """The depth of each centre in the camera's view, `[N]`."""
    colors: Array
    """The colour of each Gaussian as this camera sees it, `[N, 3]`."""
    opacities: Array
    """The opacity of each Gaussian, `[N]`."""
    extents: Array
    """Half the width and height of the box that each shows in, in pixels, `[N, 2]`."""

    @property
    def conics(self) -> Array:
        """`a`, `b` and `c` in `d² = a·dx² + 2b·dx·dy + c·dy²`, `[N, 3]`, as in gsplat.

        In float32 these lose the length of a long, slanted Gaussian, which the factors keep.
        """
        p, q, r = jnp.unstack(self.conic_factors, axis=-1)
        return jnp.stack([p * p, p * q, q * q + r * r], -1)


def _scene_dims(n: str, *, harmonics: bool, **view: object) -> str:
    colors = "coefficients rgb" if harmonics else "rgb"
    return f"{n} xyz, {n} wxyz, {n} xyz, {n}, {n} {colors}, view world, pixel ray"


def _screen_dims(n: str) -> str:
    return f"{n} xy, {n} pqr, {n}, {n} rgb, {n}"


_IMAGE_DIMS = "y x rgb, y x, y x | gaussians fields, gaussians, channels y x"


def _public_options(harmonics: bool = False, **view: float) -> dict[str, float]:
    return view  # Whether the colours are harmonics follows from their shape.


def _drawing_kernel(
    kind: OpKind,
    signature: str | Callable[..., str],
    stage: stages.Rasterize,
    *natives: LazyLowering,
) -> Kernel:
    """Returns a kernel that blends Gaussians into an image."""
    # How long the loops run depends on the scene. Reverse mode therefore needs another form of the
    # body, and `vmap` a loop.
    backward = functools.partial(stage.backward, Loops())
    return Kernel(
        kind,
        signature,
        forward=functools.partial(stage.forward, Loops()),
        autodiff=WithResiduals(backward, reversible=stage.differentiable, has_exact_jvp=True),
        natives=natives,
        public_options=_public_options,
        backward_kinds=(OpKind.GAUSSIAN_SPLAT_RENDER_BACKWARD,),
        maps_in_a_loop=True,
    )


_render = _drawing_kernel(
    OpKind.GAUSSIAN_SPLAT_RENDER,
    lambda **view: f"{_scene_dims('gaussians', **view)} -> {_IMAGE_DIMS}",
    stages.Render(),
    mosaic_gpu.splat_render,
    triton.splat_render,
    mosaic_tpu.splat_render,
)
_rasterize = _drawing_kernel(
    OpKind.GAUSSIAN_SPLAT_RASTERIZE,
    f"{_screen_dims('gaussians')} -> {_IMAGE_DIMS}",
    stages.Rasterize(),
    mosaic_gpu.splat_rasterize,
    triton.splat_rasterize,
    mosaic_tpu.splat_rasterize,
)
# Each Gaussian is projected by itself, so this kernel alone can be sharded over them.
_prepare = Kernel(
    OpKind.GAUSSIAN_SPLAT_PREPARE,
    lambda **view: f"{_scene_dims('n*', **view)} -> {_screen_dims('n*')}, n* xy",
    forward=stages.prepare,
)


@checked_options
def gaussian_splat_render(
    means: ArrayLike,
    quats: ArrayLike,
    scales: ArrayLike,
    opacities: ArrayLike,
    colors: ArrayLike,
    viewmat: ArrayLike,
    intrinsics: ArrayLike,
    *,
    width: int,
    height: int,
    background: ArrayLike | None = None,
    near: float = 0.01,
    far: float = 1e10,
) -> Rendering:
    """Renders a scene of 3D Gaussians from one camera, differentiably.

    This is 3D Gaussian splatting ([Kerbl et al., 2023](https://arxiv.org/abs/2308.04079)), with
    gsplat's conventions. The Gaussians are projected and blended from near to far, with no limit on
    how many a pixel takes.

    It computes in float32 or wider. A Gaussian with a value that is not finite is culled, and has
    zero gradients. Use `jax.vmap` for several cameras.

    Args:
        means: `[N, 3]`.
        quats: `[N, 4]`, `wxyz`, of any length but 0.
        scales: `[N, 3]`, standard deviations and not their logarithms.
        opacities: `[N]`, from 0 to 1.
        colors: `[N, 3]`; or `[N, K, 3]`, spherical harmonics with K of 1, 4, 9 or 16.
        viewmat: `[4, 4]` or `[3, 4]`, from the world to a camera with x right, y down, z forward.
        intrinsics: `[3, 3]`, in pixels. A pixel's centre is at +0.5.
        width: The image's width `W`, in pixels.
        height: The image's height `H`, in pixels.
        background: `[3]`, or anything else that broadcasts to `[H, W, 3]`. None is black.
        near: The least view depth of a Gaussian that is drawn.
        far: The greatest view depth of a Gaussian that is drawn.

    Returns:
        A `Rendering` with the colour, opacity and depth of each pixel, in the dtype of `means`.

    Raises:
        ValueError: If an array has the wrong shape, the image is empty, or `far` is not beyond
            `near`.

    Examples:
        >>> one = jnp.ones((1, 3))
        >>> scene = one * jnp.array([0, 0, 1]), jnp.ones((1, 4)), 9 * one, jnp.array([0.5]), one
        >>> image = gaussian_splat_render(*scene, jnp.eye(4), jnp.eye(3), width=3, height=2)
        >>> image.color.shape, round(float(image.alpha[0, 0]), 2)
        ((2, 3, 3), 0.5)
    """
    op = "gaussian_splat_render"
    scene, dtype = check_scene(op, means, quats, scales, opacities, colors)
    camera = _camera(op, viewmat, intrinsics, scene[0].dtype)
    view = _view(op, scene, width, height, near, far)
    return _finish(op, _render(*_never_empty(scene), *camera, **view), background, dtype)


@checked_options
def gaussian_splat_prepare(
    means: ArrayLike,
    quats: ArrayLike,
    scales: ArrayLike,
    opacities: ArrayLike,
    colors: ArrayLike,
    viewmat: ArrayLike,
    intrinsics: ArrayLike,
    *,
    width: int,
    height: int,
    near: float = 0.01,
    far: float = 1e10,
) -> Prepared:
    """Projects, culls and shades each Gaussian: the first half of `gaussian_splat_render`.

    Args:
        means: `[N, 3]`.
        quats: `[N, 4]`, `wxyz`, of any length but 0.
        scales: `[N, 3]`, standard deviations and not their logarithms.
        opacities: `[N]`, from 0 to 1.
        colors: `[N, 3]`; or `[N, K, 3]`, spherical harmonics with K of 1, 4, 9 or 16.
        viewmat: `[4, 4]` or `[3, 4]`, from the world to a camera with x right, y down, z forward.
        intrinsics: `[3, 3]`, in pixels. A pixel's centre is at +0.5.
        width: The image's width, in pixels.
        height: The image's height, in pixels.
        near: The least view depth of a Gaussian that is drawn.
        far: The greatest view depth of a Gaussian that is drawn.

    Returns:
        A `Prepared` for `gaussian_splat_rasterize`. It is float32 or wider, since 16 bits cannot
            place a centre among the pixels.
    """
    op = "gaussian_splat_prepare"
    scene, _ = check_scene(op, means, quats, scales, opacities, colors)
    camera = _camera(op, viewmat, intrinsics, scene[0].dtype)
    return Prepared(*_prepare(*scene, *camera, **_view(op, scene, width, height, near, far)))


@checked_options
def gaussian_splat_rasterize(
    prepared: Prepared, *, width: int, height: int, background: ArrayLike | None = None
) -> Rendering:
    """Sorts, bins and blends projected Gaussians: the second half of `gaussian_splat_render`.

    Args:
        prepared: What `gaussian_splat_prepare` returned. Any field may be replaced. The gradient of
            its `centers` is the screen-space gradient that densification uses. An extent of 0 hides
            a Gaussian, and no other extent has any effect.
        width: The image's width `W`, in pixels.
        height: The image's height `H`, in pixels.
        background: `[3]`, or anything else that broadcasts to `[H, W, 3]`. None is black.

    Returns:
        A `Rendering`, in the dtype of `prepared.centers`.
    """
    op = "gaussian_splat_rasterize"
    if not isinstance(prepared, tuple | list) or len(prepared) != len(Prepared._fields):
        raise TypeError(
            f"{op}: prepared must hold {', '.join(Prepared._fields)}, but is a "
            f"{type(prepared).__name__}. Pass what gaussian_splat_prepare returned."
        )
    shapes = [[(2,)], [(3,)], [()], [(3,)], [()], [(2,)]]
    (*fields, opacities, extents), dtype = _per_gaussian(op, Prepared._fields, prepared, shapes)
    fields.append(jnp.where((extents > 0).all(-1), opacities, 0))
    image = _rasterize(*_never_empty(fields), **check_size(op, width, height))
    return _finish(op, image, background, dtype)


def _per_gaussian(
    op: str,
    names: tuple[str, ...],
    values: Sequence[ArrayLike],
    shapes: list[list[tuple[int, ...]]],
) -> tuple[list[Array], np.dtype]:
    """Checks arrays with a row for each Gaussian, and widens them to the dtype to compute in.

    It also returns the first array's own dtype, which the image gets.
    """
    arrays = [checks.floating(op, *pair) for pair in zip(names, values, strict=True)]
    for name, array, allowed in zip(names, arrays, shapes, strict=True):
        if array.ndim == 0 or array.shape not in [(*arrays[0].shape[:1], *s) for s in allowed]:
            wanted = " or ".join(str(["N", *shape]).replace("'", "") for shape in allowed)
            raise ValueError(
                f"{op}: {name} must be {wanted}, with N the length of {names[0]}, but has shape "
                f"{array.shape}, and {names[0]} {arrays[0].shape}. For a batch, use jax.vmap."
            )
    return [array.astype(accumulator(arrays[0])) for array in arrays], arrays[0].dtype


def check_scene(op: str, *values: ArrayLike) -> tuple[list[Array], np.dtype]:
    """Checks a scene's five arrays, and returns them widened, with the dtype of the means."""
    colors = [(3,), *((count, 3) for count in COEFFICIENT_COUNTS)]
    names = ("means", "quats", "scales", "opacities", "colors")
    return _per_gaussian(op, names, values, [[(3,)], [(4,)], [(3,)], [()], colors])


def _never_empty(arrays: list[Array]) -> list[Array]:
    """Adds a transparent Gaussian to an empty scene, so that no lowering meets that case."""
    if arrays[0].shape[0] != 0:
        return arrays
    return [jnp.pad(array, [(0, 1)] + [(0, 0)] * (array.ndim - 1)) for array in arrays]


def _real(op: str, name: str, value: ArrayLike, dtype: np.dtype) -> Array:
    array = jnp.asarray(value)
    is_whole = jnp.issubdtype(array.dtype, jnp.integer)
    return (array if is_whole else checks.floating(op, name, array)).astype(dtype)


def _camera(op: str, viewmat: ArrayLike, intrinsics: ArrayLike, dtype: np.dtype) -> list[Array]:
    camera = [_real(op, "viewmat", viewmat, dtype), _real(op, "intrinsics", intrinsics, dtype)]
    if camera[0].shape not in ((4, 4), (3, 4)) or camera[1].shape != (3, 3):
        raise ValueError(
            f"{op}: viewmat must be [4, 4] or [3, 4] and intrinsics [3, 3], but they have shapes "
            f"{camera[0].shape} and {camera[1].shape}. For several cameras, use jax.vmap."
        )
    return camera


def check_size(op: str, width: int, height: int) -> dict[str, int]:
    """Checks an image's size, and returns it as a kernel's attributes."""
    if min(width, height) < 1:
        raise ValueError(
            f"{op}: width and height must be at least 1 pixel, but got {width} and {height}."
        )
    return {"width": width, "height": height}


def _view(
    op: str, scene: list[Array], width: int, height: int, near: float, far: float
) -> dict[str, object]:
    near = checks.number(op, "near", near, least=0)
    far = far if far == math.inf else checks.number(op, "far", far)
    if far <= near:
        raise ValueError(f"{op}: far must be greater than near, but got {far} and {near}.")
    size = check_size(op, width, height)
    return {**size, "near": near, "far": far, "harmonics": scene[4].ndim == 3}


def _finish(
    op: str, image: tuple[Array, Array, Array], background: ArrayLike | None, dtype: np.dtype
) -> Rendering:
    """Puts the background behind a kernel's image, and rounds it to `dtype`."""
    color, alpha, depth = image
    if background is not None:
        behind = _real(op, "background", background, color.dtype)
        # It shares the name of the kernel's residuals, so that a policy which saves those need not
        # render again for the background's gradient.
        through = checkpoint_name(1 - alpha[..., None], f"{op}_residuals")
        color += through * checks.broadcast(op, "background", behind, color.shape)
    return Rendering(color.astype(dtype), alpha.astype(dtype), depth.astype(dtype))
