"""What the conformance suite does not ask of `reduce` and `fft`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, normal, on_backend, run_once, with_gradients

import rlx_jax as rlx

X = normal(3, 4, 6)


@pytest.mark.parametrize(
    ("axis", "meant"),
    [((2, 0), (0, 2)), ([-1, 2, 0], (0, 2)), (np.int64(1), 1), (None, None), ((), ())],
)
@pytest.mark.parametrize("keepdims", [False, True])
def test_axes_are_normalised(axis, meant, keepdims):
    assert_close(rlx.reduce(X, "sum", axis, keepdims=keepdims), X.sum(meant, keepdims=keepdims))


def test_dtypes():
    ones = jnp.ones(3000, jnp.bfloat16)
    assert (rlx.reduce(ones, "mean", 0), rlx.reduce(ones, "sum", 0).dtype) == (1, jnp.bfloat16)
    assert rlx.reduce(jnp.array([1, 2]), "mean", 0) == 1.5
    assert rlx.reduce(jnp.array([True, True]), "sum", 0) == 2
    assert rlx.reduce(jnp.zeros((2, 0)), "prod", 1).tolist() == [1, 1]


@pytest.mark.parametrize("backend", ["triton", "mosaic_tpu"])
@pytest.mark.parametrize("op", ["max", "prod"])
def test_zeros_infinities_and_nan(backend, op):
    x = np.float32([[0, 2, 3], [0, 0, 5], [-1, -2, -2], [1, np.nan, 2], [-np.inf] * 3])
    with on_backend(backend):
        got, (gradient,) = run_once(
            with_gradients(lambda x: rlx.reduce(x, op, 1)), np.ones(5, "f4"), x
        )
    np.testing.assert_array_equal(got, getattr(np, op)(x, 1))
    by_op = {"max": [[0, 0, 1], [0, 0, 1], [1, 0, 0]], "prod": [[6, 0, 0], [0, 0, 0], [4, 2, 2]]}
    np.testing.assert_array_equal(gradient[:3], by_op[op])


@pytest.mark.parametrize("count", [1, 2, 7, 1000])
def test_fft_matches_numpy_and_a_round_trip_scales_by_the_length(count):
    x = normal(2 * count, 3)
    spectrum = np.fft.fft(x[:count].astype("f8") + 1j * x[count:], axis=0)
    assert_close(rlx.fft(x, 0), np.concatenate([spectrum.real, spectrum.imag]))
    assert_close(rlx.fft(rlx.fft(x, 0), 0, inverse=True), count * x)


def test_fft_is_linear():
    assert_close(jax.linear_transpose(rlx.fft, X)(X)[0], rlx.fft(X, inverse=True))


SYMBOLIC = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2*n"), jnp.float32)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: rlx.fft(X, 0), ValueError, "even length.*has 3"),
        (lambda: jax.eval_shape(rlx.fft, SYMBOLIC), ValueError, r"static.*has 2\*n"),
        (lambda: rlx.fft(1.0), ValueError, "at least 1 dimension"),
        (lambda: rlx.fft(X, 3), ValueError, "axis 3 is out of range"),
        (lambda: rlx.fft(X * 1j), TypeError, "x.real, x.imag"),
        (lambda: rlx.reduce(X, "median", 0), ValueError, "op must be one of"),
        (lambda: rlx.reduce(X, "sum", (0, -4)), ValueError, "axis -4 is out of range"),
        (lambda: rlx.reduce(X, "sum", 1.5), TypeError, "Python integer"),
        (lambda: rlx.reduce(X[:0], "max", 0), ValueError, "at least one element"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
