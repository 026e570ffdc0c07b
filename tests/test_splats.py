"""What the splat functions promise beyond their values, which the conformance suite checks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from scenes import psnr, real_file
from support import assert_close, in_float64, like, normal, widen

import rlx_jax as rlx
from rlx_jax.bench.specs.splats import reference
from rlx_jax.bench.specs.splats.cases import camera, random_scene
from rlx_jax.lowering.common.splats.harmonics import basis
from rlx_jax.splat import Scene

SIZE = {"width": 19, "height": 11}
SCENE, CAMERA = Scene(*random_scene(30, size=0.5)), camera(**SIZE)
render = functools.partial(rlx.gaussian_splat_render, **SIZE)


def test_harmonics_are_scipys():
    directions = normal(50, 3, dtype="float64")
    x, y, z = (directions / np.linalg.norm(directions, axis=1, keepdims=True)).T
    want = []
    for degree in range(4):
        for order in range(-degree, degree + 1):
            value = scipy.special.sph_harm_y(degree, abs(order), np.arccos(z), np.arctan2(y, x))
            want.append((value.imag if order < 0 else value.real) * (2**0.5 if order else 1))
    np.testing.assert_allclose(np.broadcast_arrays(*basis(x, y, z, 16)), want, atol=1e-12)
    np.testing.assert_allclose(reference.harmonics(directions, 16).T, want, atol=1e-12)


def test_the_reference_is_a_plain_loop():
    """The model, one pixel and one Gaussian at a time."""
    scene = random_scene(60, size=1.5)
    prepared = reference.gaussian_splat_prepare(*widen((*scene, *CAMERA)), **SIZE)
    centers, factors, depths, colors, opacities, _ = prepared
    want, stops = np.zeros((11, 19, 5)), 0
    for y, x in np.ndindex(11, 19):
        through = 1
        for i in np.argsort(depths):
            (dx, dy), (p, q, r) = [x + 0.5, y + 0.5] - centers[i], factors[i]
            alpha = min(0.99, opacities[i] * np.exp(-((p * dx + q * dy) ** 2 + (r * dy) ** 2) / 2))
            if alpha < 1 / 255:
                continue
            if through * (1 - alpha) <= 1e-4:
                stops += 1
                break
            want[y, x] += through * alpha * np.array([*colors[i], 1, depths[i]])
            through *= 1 - alpha
    assert stops > 10
    np.testing.assert_allclose(
        np.dstack(reference.gaussian_splat_rasterize(prepared, **SIZE)), want
    )


def test_vmap_over_cameras_with_clipping_planes_and_a_picture_behind():
    views = np.stack([CAMERA[0] + 0.02 * normal(4, 4, seed=seed) for seed in range(3)])
    options = {"near": 3.5, "far": 5, "background": normal(11, 19, 3)}
    got = jax.vmap(lambda view: render(*SCENE, view, CAMERA[1], **options))(views)
    for index, view in enumerate(views):
        want = reference.gaussian_splat_render(*widen((*SCENE, view, CAMERA[1])), **SIZE, **options)
        assert_close(tuple(array[index] for array in got), want)


def test_screen_space_gradients():
    """The recipe in the manual."""

    def gradient(module):
        def loss(offsets, weights, *operands):
            centers, *others = module.gaussian_splat_prepare(*operands, **SIZE)
            image = module.gaussian_splat_rasterize([centers + offsets, *others], **SIZE)
            return (image[0] * weights).sum()

        return jax.grad(loss)

    args = np.zeros((30, 2), "f4"), normal(11, 19, 3), *SCENE, *CAMERA
    assert_close(jax.jit(gradient(rlx))(*args), in_float64(gradient(reference), *args), 1e-4)


def test_conics_are_inverse_covariances():
    ball = Scene([[0, 0, 2.0]], [[1.0, 0, 0, 1]], [[0.1, 0.2, 0.3]], [0.5], [[1.0, 1, 1]])
    intrinsics = np.array([[20, 0, 9], [0, 30, 5], [0, 0, 1]])
    prepared = rlx.gaussian_splat_prepare(*map(np.array, ball), np.eye(4), intrinsics, **SIZE)
    assert_close(prepared.conics, np.array([[1 / (2**2 + 0.3), 0, 1 / (1.5**2 + 0.3)]]))
    assert_close(prepared.centers, np.array([[9, 5]]))


@pytest.mark.extended
def test_no_gaussians():
    def run(scene, view):
        return render(*scene, view, CAMERA[1], background=jnp.array([1, 0, 0]))

    image, pull_back = jax.vjp(run, Scene(*(array[:0] for array in SCENE)), CAMERA[0])
    np.testing.assert_array_equal(image.color, np.broadcast_to([1, 0, 0], (11, 19, 3)))
    scene, view = pull_back(like(image))
    assert scene.quats.shape == (0, 4)
    assert not view.any()


@pytest.mark.extended
@pytest.mark.optimized
def test_a_garden_with_points_behind_the_camera():
    garden, size = np.load(real_file("test_garden.npz")), {"width": 648, "height": 420}
    _, quats, scales, opacities, _ = random_scene(len(garden["means3d"]), size=0.01)
    view = garden["viewmats"][0], garden["Ks"][0]
    operands = garden["means3d"], quats, scales, opacities, garden["colors"] / 255, *view
    operands = [array.astype("f4") for array in operands]
    image, pull_back = jax.vjp(functools.partial(rlx.gaussian_splat_render, **size), *operands)
    prepared = reference.gaussian_splat_prepare(*widen(operands), **size)
    near = abs(prepared[0][:, 1] - 200) < prepared[5][:, 1] + 2
    want = reference.gaussian_splat_rasterize([f[near] for f in prepared], **size, rows=[200])
    assert psnr(image.color[200], want[0][0]) > 60

    gradients = jax.device_get(pull_back(like(image)))
    is_behind = operands[0] @ view[0][2, :3] + view[0][2, 3] <= 0
    assert is_behind.sum() > 1000
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert not any(gradient[is_behind].any() for gradient in gradients[:5])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"means": SCENE.means[:, :2]}, ValueError, r"means must be \[N, 3\].*\(30, 2\)"),
        ({"means": SCENE.means[None]}, ValueError, "use jax.vmap"),
        ({"quats": SCENE.quats[1:]}, ValueError, r"quats must be \[N, 4\].*\(29, 4\)"),
        ({"opacities": SCENE.opacities[:, None]}, ValueError, r"opacities must be \[N\]"),
        ({"colors": normal(30, 5, 3)}, ValueError, r"\[N, 16, 3\].*\(30, 5, 3\)"),
        ({"colors": np.zeros((30, 3), "u1")}, TypeError, "colors.*uint8"),
        ({"viewmat": np.eye(4)[None]}, ValueError, "For several cameras, use jax.vmap"),
        ({"intrinsics": np.eye(4)}, ValueError, r"intrinsics \[3, 3\].*\(4, 4\)"),
        ({"width": 0}, ValueError, "at least 1 pixel, but got 0"),
        ({"height": 2.5}, TypeError, "height"),
        ({"near": -1}, ValueError, "near"),
        ({"near": 2, "far": 1}, ValueError, "far must be greater than near"),
        ({"background": np.ones(4)}, ValueError, "background"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = SCENE._asdict() | {"viewmat": CAMERA[0], "intrinsics": CAMERA[1]} | changes
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: render(**arguments))


def test_rasterize_takes_only_what_prepare_returns():
    with pytest.raises(TypeError, match="Pass what gaussian_splat_prepare returned"):
        rlx.gaussian_splat_rasterize(SCENE, **SIZE)


@pytest.mark.parametrize(
    ("device", "side", "reason"), [("v5e", 8192, "SMEM"), ("h100", 20000, "32-bit")]
)
@pytest.mark.triton
def test_a_huge_image_goes_common(device, side, reason):
    f = functools.partial(rlx.gaussian_splat_render, width=side, height=side)
    (entry,) = rlx.explain(f, *SCENE, *CAMERA, device=device)
    assert entry.path == "common"
    assert reason in entry.reason


def test_a_masked_expected_depth_has_finite_gradients():
    def loss(scene, guard):
        _, alpha, depth = render(*scene, *CAMERA)
        return jnp.where(alpha > 0.1, depth / jnp.maximum(alpha, guard), 0).sum(), alpha

    gradient = jax.jit(jax.grad(loss, has_aux=True))
    few = jax.tree.map(lambda array: array[:2], SCENE._replace(scales=SCENE.scales / 4))
    (got, alpha), (want, _) = gradient(few, -1.0), gradient(few, 1e-3)
    assert (alpha == 0).any()
    assert abs(want.means).max() > 0
    assert_close(got, want)
