"""Inputs that commonly break norm and resize kernels, on every backend."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import references
from support import (
    ALL_BACKENDS,
    assert_close,
    in_float64,
    like,
    normal,
    on_backend,
    widen,
    with_gradients,
)

import rlx_jax as rlx
from rlx_jax.bench.specs import DIFFERENTIABLE, SPECS
from rlx_jax.core.kernel import KERNELS


@pytest.fixture(autouse=True, params=ALL_BACKENDS)
def backend(request, _on_the_host):
    with on_backend(request.param):
        yield request.param


def both_forwards(f, x):
    """Some backends have one forward for inference and another for training."""
    return jax.jit(lambda x: (f(x), jax.vjp(f, x)[0]))(x)


def test_layer_norm_with_a_large_mean():
    for y in both_forwards(rlx.layer_norm, np.float32([10000, 10001, 10002, 10003])):
        np.testing.assert_allclose(y, [-1.34164, -0.44721, 0.44721, 1.34164], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "shape"), [("group_norm", (2, 48, 48, 64)), ("layer_norm", (16, 4096))]
)
def test_values_near_1000(name, shape):
    ours, reference = getattr(rlx, name), getattr(references, name)
    x, cotangent = 1000 + normal(*shape), normal(*shape, seed=1)
    want, (want_dx,) = in_float64(with_gradients(reference), cotangent, x)
    for y in both_forwards(ours, x):
        np.testing.assert_allclose(y, want, atol=1e-3)
    np.testing.assert_allclose(
        jax.jit(with_gradients(ours))(cotangent, x)[1][0], want_dx, atol=1e-3
    )


@pytest.mark.parametrize(
    ("name", "shape"), [("group_norm", (2, 32, 8, 64)), ("layer_norm", (4, 1024))]
)
def test_an_outlier_where_the_shift_is_sampled(name, shape):
    x = normal(*shape)
    x[:, 0] += 3000
    for y in both_forwards(getattr(rlx, name), x):
        assert_close(y, getattr(references, name)(widen(x)))


@pytest.mark.parametrize(
    ("name", "shape"), [("group_norm", (5, 7, 11, 96)), ("layer_norm", (5, 1000))]
)
def test_constant_input_gives_zero(name, shape):
    f, x = getattr(rlx, name), np.full(shape[::-1], [0, 0.1, -3.3, 10000.1, 1e15], "f4").T
    for y in both_forwards(f, x):
        np.testing.assert_allclose(y, 0, atol=1e-3)
    assert np.isfinite(jax.jit(with_gradients(f))(normal(*shape), x)[1][0]).all()


def test_rms_norm_of_zeros_is_finite():
    y, (dx,) = with_gradients(rlx.rms_norm)(np.ones((2, 8), "f4"), np.zeros((2, 8), "f4"))
    np.testing.assert_array_equal(y, 0)
    np.testing.assert_allclose(dx, 1000, rtol=1e-5)


def test_scale_offset_is_added_in_float32():
    scale = np.full(4, 2.0**-8, jnp.bfloat16)
    y = rlx.rms_norm(np.ones(4, jnp.bfloat16), scale, scale_offset=1, epsilon=0, dtype="float32")
    np.testing.assert_allclose(y, 1.00390625, rtol=3e-7)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "group_norm"])
def test_float16_squares_do_not_overflow(name):
    options = {"num_groups": 1} if name == "group_norm" else {}
    x = np.float16([[40000, 1, 2, 3], [65504, -65504, 65504, 65504]])
    assert_close(getattr(rlx, name)(x, **options), getattr(references, name)(widen(x), **options))


def skip_without_kernel(kind, backend):
    if backend not in ("common", *KERNELS[kind].backends()):
        pytest.skip(f"{kind} has no {backend} kernel")


@pytest.mark.parametrize("kind", DIFFERENTIABLE)
def test_empty_batch(kind, backend):
    skip_without_kernel(kind, backend)
    ours, _ = SPECS[kind].functions("small")
    full = SPECS[kind].cases["small"].operands()
    empty = [operand[:0] if operand.ndim > 1 else operand for operand in full]
    y, gradients = jax.jit(with_gradients(ours))(like(jax.eval_shape(ours, *empty)), *empty)
    assert y.shape == (0, *jax.eval_shape(ours, *full).shape[1:])
    for gradient, operand in zip(gradients, empty, strict=True):
        np.testing.assert_array_equal(gradient, np.zeros_like(operand), strict=True)


@pytest.mark.parametrize("kind", ["layer_norm", "group_norm", "resize_nearest_2x"])
@pytest.mark.extended
def test_nan_stays_in_its_sample(kind, backend):
    skip_without_kernel(kind, backend)
    ours, reference = SPECS[kind].functions("small")
    x, *weights = SPECS[kind].cases["small"].operands()
    x[1].flat[0] = np.nan
    y, (dx, *_) = with_gradients(ours)(like(ours(x, *weights)), x, *weights)
    np.testing.assert_array_equal(np.isnan(y), np.isnan(reference(*widen([x, *weights]))))
    assert np.isfinite(np.delete(np.asarray(dx), 1, 0)).all()


def test_65536_rows_under_nested_vmap():
    def gradient(f):
        nested = jax.vmap(jax.vmap(f, (0, None)), (0, None))
        return with_gradients(nested)

    args = normal(256, 256, 8, seed=1), normal(256, 256, 8), normal(8)
    assert_close(
        jax.jit(gradient(rlx.rms_norm))(*args), in_float64(gradient(references.rms_norm), *args)
    )


def test_a_512_by_512_image():
    ours, reference = (functools.partial(m.group_norm, num_groups=2) for m in (rlx, references))
    args = normal(1, 512, 512, 4, seed=1), 3 + normal(1, 512, 512, 4), normal(4), normal(4, seed=2)
    assert_close(
        jax.jit(with_gradients(ours))(*args), in_float64(with_gradients(reference), *args), 1e-4
    )


@pytest.mark.parametrize("width", [4096, 131073])
def test_layer_norm_with_a_run_of_outliers(width):
    x = normal(2, width)
    x[0, :8] += 1e4
    x[1, 3] = 3000
    for y in both_forwards(rlx.layer_norm, x):
        assert_close(y, references.layer_norm(widen(x)))
