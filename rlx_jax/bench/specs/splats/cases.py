"""Random scenes and a camera, and the cases that are made of them."""

from collections.abc import Sequence

import jax
import numpy as np

from rlx_jax.bench.case import SPLAT_TOLERANCES, Case
from rlx_jax.bench.formulas import AnyArray, namespace
from rlx_jax.bench.specs.splats.reference import gaussian_splat_prepare
from rlx_jax.bench.workload import Function


def random_scene(
    *shape: int, coefficients: int | None = None, size: float = 0.3, seed: int = 0
) -> list[np.ndarray]:
    """Returns Gaussians around `(0, 0, 4)`, which is in front of the identity view.

    Some are opaque enough for their alpha to be clamped.
    """
    rng = np.random.default_rng([seed, *shape])
    color = (3,) if coefficients is None else (coefficients, 3)
    arrays = (
        rng.normal([0, 0, 4], [1.5, 1.2, 0.8], (*shape, 3)),
        rng.normal(size=(*shape, 4)),
        size * np.exp(rng.normal(0, 0.6, (*shape, 3))),
        np.minimum(rng.uniform(0, 1.2, shape), 1),
        rng.uniform(0, 1, (*shape, 3)) if coefficients is None else rng.normal(size=shape + color),
    )
    return [array.astype(np.float32) for array in arrays]


def camera(width: int, height: int) -> list[np.ndarray]:
    """Returns a camera that is slightly turned, with oblong pixels and an off-centre axis."""
    (c, s), focal = (np.cos(0.1), np.sin(0.1)), 0.9 * width
    viewmat = [[c, 0, s, -0.3], [0, 1, 0, 0.1], [-s, 0, c, 0.2], [0, 0, 0, 1]]
    intrinsics = [[focal, 0, 0.45 * width], [0, 1.1 * focal, 0.6 * height], [0, 0, 1]]
    return [np.array(viewmat, np.float32), np.array(intrinsics, np.float32)]


def _map_over_scenes(one: Function, *scenes: AnyArray) -> AnyArray:
    """Calls `one` on each scene of a batch, and joins its results into one array."""

    def join_results(*scene: AnyArray) -> AnyArray:
        fields = one(*scene)
        # The third result of every stage is the depths, with one number a Gaussian or a pixel.
        columns = [field.reshape(*field.shape[: fields[2].ndim], -1) for field in fields]
        return namespace(fields[0]).concatenate(columns, -1)

    if isinstance(scenes[0], np.ndarray) and scenes[0].dtype == np.float64:
        return np.stack(list(map(join_results, *scenes)))
    return jax.vmap(join_results)(*scenes).astype(scenes[0].dtype)


def scene_case(
    batch: int,
    count: int,
    width: int,
    height: int,
    *,
    background: bool = True,
    coefficients: int | None = None,
    size: float = 0.3,
) -> Case:
    """Returns a case of `batch` scenes, which share a background and a camera.

    The last operand nudges each entry of the camera, so that its gradient is checked too.
    """
    viewmat, intrinsics = camera(width, height)

    def adapt(f: Function) -> Function:
        def run(*operands: AnyArray) -> AnyArray:
            nudge = operands[-1].astype(np.promote_types(operands[-1].dtype, "f4")).reshape(7, 3)
            view = viewmat[:3] + nudge[:4].T / 32, intrinsics + nudge[4:] / 4
            options = {"background": operands[5]} if background else {}
            return _map_over_scenes(lambda *scene: f(*scene, *view, **options), *operands[:5])

        return run

    values = random_scene(batch, count, coefficients=coefficients, size=size)
    shapes = (*(array.shape for array in values), *[(3,)] * background, (21,))
    options = {"width": width, "height": height}
    return Case(shapes, options, adapt=adapt, values=values, tolerances=SPLAT_TOLERANCES)


def on_screen_case(batch: int, count: int, width: int, height: int, *, size: float = 0.3) -> Case:
    """Returns a case of projected scenes. The last operand is the depths, which they share."""

    def adapt(f: Function) -> Function:
        def run(*operands: AnyArray) -> AnyArray:
            *others, depths = operands

            def one(centers: AnyArray, factors: AnyArray, *rest: AnyArray) -> Sequence[AnyArray]:
                return f((centers, factors, depths, *rest, np.ones((count, 2), "f4")))

            return _map_over_scenes(one, *others)

        return run

    prepared = [
        gaussian_splat_prepare(*scene, *camera(width, height), width=width, height=height)
        for scene in zip(*random_scene(batch, count, size=size), strict=True)
    ]
    # These fields are the centres, the factors, the colours and the opacities.
    values = [np.stack([fields[index] for fields in prepared]) for index in (0, 1, 3, 4)]
    shapes = (*(array.shape for array in values), (count,))
    options = {"width": width, "height": height}
    return Case(shapes, options, adapt=adapt, values=values, tolerances=SPLAT_TOLERANCES)
