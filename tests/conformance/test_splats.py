"""Awkward scenes on every backend. They have one shape, so that each backend compiles once."""

import jax
import numpy as np
import pytest
from scenes import psnr, real_file
from support import (
    INTERPRETER,
    assert_close,
    assert_close_overall,
    backends_used,
    in_float64,
    like,
    on_backend,
    param,
    widen,
    with_gradients,
)

import rlx_jax as rlx
from rlx_jax.bench.case import SPLAT_TOLERANCES
from rlx_jax.bench.specs.splats import reference
from rlx_jax.bench.specs.splats.cases import camera, random_scene
from rlx_jax.splat import Rendering, Scene

COUNT, SIZE = 200, {"width": 61, "height": 45}
CAMERA, BACKGROUND = camera(**SIZE), np.float32([0.2, 0.5, 0.9])
HEAD_ON = [np.eye(4, dtype="f4"), np.float32([[50, 0, 30], [0, 50, 22], [0, 0, 1]])]
COTANGENT = like(Rendering(*(np.empty((45, 61, *c), "f4") for c in ([3], [], []))))
TOLERANCE = SPLAT_TOLERANCES["float32"]


def over_background(module):
    def render(*operands):
        image = module.gaussian_splat_render(*operands[:7], **SIZE, background=operands[7])
        return Rendering(*image)

    return with_gradients(render)


OURS, THEIRS = jax.jit(over_background(rlx)), jax.jit(over_background(reference))


@pytest.fixture(
    params=[param(b, extended=b != "common") for b in ("common", "triton", "mosaic_tpu")]
)
def backend(request):
    with on_backend(request.param):
        yield request.param


def scene(**options):
    return Scene(*random_scene(COUNT, coefficients=4, **options))


def ours(scene, view=CAMERA):
    return jax.device_get(OURS(COTANGENT, *scene, *view, BACKGROUND))


def theirs(scene, view=CAMERA):
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(THEIRS(*widen((COTANGENT, *scene, *view, BACKGROUND))))


def hidden(scene, where):
    return scene._replace(opacities=np.where(where, np.float32(0), scene.opacities))


def test_every_gaussian_covers_the_image(backend):
    """That takes several passes, and these are faint enough for the last to show."""
    wide = scene(size=30)._replace(opacities=np.full(COUNT, 0.02, "f4"))
    (image, gradients), (want, want_gradients) = ours(wide), theirs(wide)
    assert 0.9 < want.alpha.min() <= want.alpha.max() < 0.99
    assert_close(image, want, 1e-5)
    assert_close_overall(gradients, want_gradients, 1e-3)


def test_pixels_stop_behind_opaque_gaussians(backend):
    dense = scene(size=1.0)
    got, want = ours(dense), theirs(dense)
    assert (want[0].alpha > 0.999).mean() > 0.9
    assert_close(got[0], want[0], TOLERANCE)
    assert_close_overall(got[1], want[1], 1e-3)
    np.testing.assert_array_equal(got[1][3] == 0, want[1][3] == 0)


def test_equal_depths_keep_the_order_given(backend):
    flat = scene()
    flat.means[:, 2] = 4
    assert_close(ours(flat, HEAD_ON)[0], theirs(flat, HEAD_ON)[0], TOLERANCE)


@pytest.mark.parametrize("place", [(0, 0, -3), (0, 0, 0), (1, 1, 0), (900, 0, 4), (0, 0, 2e10)])
def test_nothing_in_view(backend, place):
    away = scene()
    away.means[:] = place
    image, gradients = ours(away, HEAD_ON)
    np.testing.assert_array_equal(image.color, np.broadcast_to(BACKGROUND, image.color.shape))
    assert not any(array.any() for array in (image.alpha, image.depth, *gradients[:7]))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_culls_its_gaussian_alone(backend, value):
    clean, dirty = scene(), scene()
    for field, array in enumerate(dirty):
        rows = array.reshape(COUNT, -1)
        for column in range(rows.shape[1]):
            rows[12 * field + column, column] = value
    dirty.quats[-1] = 0
    is_bad = np.any(
        [(a != b).reshape(COUNT, -1).any(1) for a, b in zip(clean, dirty, strict=True)], 0
    )
    got = ours(dirty)
    assert_close(got, theirs(hidden(clean, is_bad)), TOLERANCE)
    assert not any(gradient[is_bad].any() for gradient in got[1][:5])


@pytest.mark.parametrize("length", [2, 1e-15, 1e15])
def test_a_quaternion_may_have_any_length(backend, length):
    unit = scene()
    image, gradients = ours(unit._replace(quats=unit.quats * np.float32(length)))
    want, want_gradients = theirs(unit)
    assert_close([image, gradients[1] * length], [want, want_gradients[1]], TOLERANCE)
    along = (widen(gradients[1]) * length * unit.quats).sum(1)
    assert abs(along).max() < 1e-5 * abs(want_gradients[1]).max()


def test_a_needle_of_3000_pixels_at_45_degrees(backend):
    needle = hidden(scene(), np.arange(COUNT) > 0)
    needle.means[0], needle.scales[0], needle.opacities[0] = (8, 8, 4), (240, 1e-3, 1e-3), 0.9
    needle.quats[0] = np.cos(np.pi / 8), 0, 0, np.sin(np.pi / 8)
    got, want = ours(needle, HEAD_ON), theirs(needle, HEAD_ON)
    assert (want[0].alpha > 0.5).sum() >= 45
    assert psnr(got[0].color, want[0].color) > 90
    assert_close_overall(got[1], want[1], 2e-3)


def test_scales_of_zero_leave_the_blur(backend):
    points = scene()._replace(scales=np.zeros((COUNT, 3), "f4"))
    got, want = ours(points), theirs(points)
    assert want[0].alpha.max() > 0.5
    assert_close([got[0], got[1][0], got[1][2]], [want[0], want[1][0], want[1][2]], TOLERANCE)


def test_a_view_matrix_that_scales_and_mirrors(backend):
    view = [CAMERA[0] * np.float32([[-2], [2], [2], [1]]), CAMERA[1]]
    assert_close(ours(scene(), view), theirs(scene(), view), TOLERANCE)


@pytest.mark.extended
@pytest.mark.parametrize("native", ["triton", "mosaic_tpu"])
def test_the_backward_is_forced_common_apart_from_the_forward(native):
    args = COTANGENT, *scene(), *CAMERA, BACKGROUND
    with rlx.dispatch(force_common=["gaussian_splat_render_backward"], interpret=native):
        assert backends_used(OURS, *args) == [("forward", native), ("backward", "common")]
        got = OURS(*args)
    assert_close(got, theirs(scene()), TOLERANCE)


@pytest.mark.extended
@pytest.mark.interpreter
@pytest.mark.optimized  # Unoptimised code rounds differently, and just misses the tolerance.
def test_hessian_vector_products():
    def products(module):
        def gradient(*scene):
            cotangent = jax.tree.map(lambda array: array.astype(scene[0].dtype), COTANGENT)
            return over_background(module)(cotangent, *scene, *CAMERA, BACKGROUND)[1][:5]

        return lambda scene, tangents: jax.jvp(gradient, scene, tangents)[1]

    args = tuple(scene()), like(tuple(scene()))
    with rlx.dispatch(interpret=INTERPRETER):
        got = jax.jit(products(rlx))(*args)
    assert_close_overall(got, in_float64(products(reference), *args), 1e-4)


@pytest.mark.optimized
@pytest.mark.parametrize(
    "name", ["plant.splat", param("guitar.compressed.ply", extended=True, id="guitar")]
)
def test_a_real_scene_is_within_60_decibels(backend, name):
    """Each sampled row against a loop over every Gaussian that is near enough to show in it."""
    side = 512 if backend == "common" else 96  # The interpreters are slow.
    real, size = rlx.splat.load(real_file(name)), {"width": side, "height": side - 13}
    view = [array[0] for array in rlx.splat.orbit(real, 1, **size, azimuth=70)]
    image = rlx.gaussian_splat_render(*real, *view, **size)
    prepared = reference.gaussian_splat_prepare(*widen((*real, *view)), **size)
    rows, want = range(side // 10, side - 13, side // 8), []
    for row in rows:
        near = abs(prepared[0][:, 1] - row) < prepared[5][:, 1] + 2
        fields = [field[near] for field in prepared]
        want.append(reference.gaussian_splat_rasterize(fields, **size, rows=[row]))
    color, alpha, _ = map(np.concatenate, zip(*want, strict=True))
    assert alpha.mean() > 0.03
    assert (
        min(psnr(image.color[np.array(rows)], color), psnr(image.alpha[np.array(rows)], alpha)) > 60
    )
