"""The ops on positive-definite matrices: against SciPy, and where eigenvalues repeat."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from guarded import WIDTHS, guard_pages, needs_llvm, on_lanes
from support import assert_close, assert_close_overall, normal, on_backend, param, run_once, widen

import rlx_jax as rlx
from rlx_jax.lowering.common.spd.differences import Scalar
from rlx_jax.primitives.spd.functions import decompose

# SciPy doubts its logarithm of a block matrix, and may call what NumPy has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:logm result", "ignore::DeprecationWarning:scipy")
spd = rlx.spd
SCIPY = {
    "log": scipy.linalg.logm,
    "exp": scipy.linalg.expm,
    "sqrt": scipy.linalg.sqrtm,
    "inv_sqrt": lambda x: np.linalg.inv(scipy.linalg.sqrtm(x)),
}
FAR_APART = np.float32([[[1000, 0], [0, 1]], [[500.5, 499.5], [499.5, 500.5]]])


def with_eigenvalues(values, seed=0):
    values = np.asarray(values, "f8")
    basis = np.linalg.qr(normal(*values.shape, values.shape[-1], dtype="f8", seed=seed))[0]
    return basis * values[..., None, :] @ basis.mT


def symmetric(size, seed):
    x = normal(size, size, seed=seed)
    return (x + x.T) / 2


def derivative(f, x, *directions):
    """A function of a block bidiagonal matrix has the derivatives in its corner (Mathias, 1996)."""
    size, count = len(x), len(directions) + 1
    blocks = np.kron(np.eye(count), x)
    blocks[:-size, size:] += scipy.linalg.block_diag(*directions)
    return f(blocks)[:size, -size:].real


@pytest.mark.parametrize("kind", SCIPY)
def test_two_derivatives_at_equal_and_nearly_equal_eigenvalues(kind):
    x = with_eigenvalues([0.5, 2, 2, 2, 2.000001, 2.001, 2.4, 2.7]).astype("f4")
    a, b = symmetric(8, 0), symmetric(8, 1)
    f = functools.partial(spd.matrix_fn, kind=kind)

    def first(x):
        return jax.grad(lambda x: (f(x) * a).sum())(x)

    def all_ways(x):
        forward = jax.jvp(lambda x: jax.jvp(f, (x,), (a,))[1], (x,), (b,))[1]
        return f(x), first(x), forward, jax.grad(lambda x: (first(x) * b).sum())(x)

    wide, of = widen(x), SCIPY[kind]
    second = derivative(of, wide, a, b) + derivative(of, wide, b, a)
    assert_close(run_once(all_ways, x), (of(wide), derivative(of, wide, a), second, second), 2e-5)


@pytest.mark.extended
def test_a_third_derivative_in_float64():
    x, a = with_eigenvalues([1, 1, 1 + 1e-9, 1.2, 5]), widen(symmetric(5, 0))

    def along(f):
        return lambda x: jax.jvp(f, (x,), (a,))[1]

    with jax.enable_x64(True):
        got = run_once(along(along(along(spd.log_eig))), x)
    assert_close(got, 6 * derivative(scipy.linalg.logm, x, a, a, a), 1e-11)


@pytest.mark.parametrize("name", ["identity", "log"])
def test_differences_across_a_floor(name):
    points, function = (
        np.array([[0.2, 0.4, 0.6], [0.45, 0.55, 0.56], [0.1, 0.2, 0.3]]).T,
        Scalar(name, 0.5),
    )
    values = {"identity": np.positive, "log": np.log}[name](np.maximum(points, 0.5))
    first = np.diff(values, axis=0) / np.diff(points, axis=0)
    got = run_once(function.divided_difference, list(points[[1, 2, 0]].astype("f4")))
    assert_close(got, (first[1] - first[0]) / (points[2] - points[0]))


def test_hard_logarithms():
    gradient = jax.jit(jax.grad(lambda x: spd.log_eig(x).sum()))
    assert_close(gradient(2 * np.eye(2, dtype="f4")), np.full((2, 2), 0.5))
    close = np.diag(np.float32([100, np.nextafter(np.float32(100), np.float32(200))]))
    assert_close(gradient(close), np.full((2, 2), 0.01))
    singular = np.ones((2, 2), "f4")
    assert_close(spd.log_eig(singular), np.array([[-4.2586, 4.9517], [4.9517, -4.2586]]), 1e-4)
    assert np.isfinite(gradient(singular)).all()
    far_apart = run_once(Scalar("log").divided_difference, list(np.float32([1e-30, 1e10])))
    assert_close(far_apart, np.log(1e40) / 1e10)


def test_functions_of_one_matrix_share_a_decomposition():
    def loss(x):
        return (spd.log_eig(x) + spd.re_eig(x) + spd.matrix_fn(x, "sqrt")).sum()

    text = jax.jit(jax.value_and_grad(loss)).lower(np.eye(3, dtype="f4")).compile().as_text()
    assert text.count('custom_call_target="lapack') == 1


def test_the_maps_have_gradients_at_the_identity():
    eye, v = np.eye(3, dtype="f4"), symmetric(3, 0)

    def there_and_back(p, x):
        return (spd.exp_map(p, spd.log_map(p, x)) * v).sum()

    dp, dx = run_once(jax.grad(there_and_back, (0, 1)), eye, eye)
    np.testing.assert_allclose([dp, dx], [0 * v, v], atol=1e-6)


@needs_llvm
@pytest.mark.parametrize("lanes", [param(n, extended=n != 8) for n in WIDTHS])
def test_jacobi_on_hard_matrices(lanes):
    values = normal(19, 7, dtype="f8")
    values[0], values[1], values[2, :4], values[3] = 0, 1, 0, 10.0 ** -np.arange(7)
    x = (with_eigenvalues(values) * 10.0 ** np.linspace(-25, 25, 19)[:, None, None]).astype("f4")
    x[4, 0, 1], x[5, 2, 2] = np.nan, np.inf
    with on_backend("llvm"), on_lanes(lanes), guard_pages():
        (found, rows), alone = widen(jax.jit(lambda x: (decompose(x), decompose(x[7:8])))(x))
    assert np.isnan(found[4:6]).all()
    np.testing.assert_array_equal(found[7:8], alone[0])
    for i in {*range(19)} - {4, 5}:
        np.testing.assert_allclose(rows[i] @ rows[i].T, np.eye(7), atol=1e-6)
        assert_close_overall(rows[i].T * found[i] @ rows[i], x[i], 1e-6)


def geodesic(a, b, share):
    return a @ scipy.linalg.fractional_matrix_power(np.linalg.solve(a, b), share).real


def test_a_mean_of_matrices_far_apart():
    assert_close(spd.karcher_mean(FAR_APART), geodesic(*widen(FAR_APART), 0.5), 1e-4)


@pytest.mark.parametrize(
    ("dtype", "decades", "bound"), [("f4", 4, 2e-3), param("f8", 11, 1e-5, extended=True)]
)
def test_means_of_ill_conditioned_matrices(dtype, decades, bound):
    values = 10.0 ** np.random.default_rng(0).uniform(-decades, 0, (3, 5, 6))
    x = (with_eigenvalues(values) * np.array([1e-12, 1, 1e12])[:, None, None, None]).astype(dtype)
    weights = np.arange(5)
    with jax.enable_x64(dtype == "f8"):
        means = run_once(functools.partial(spd.karcher_mean, iters=15), x, weights)
    for mean, matrices in zip(widen(means), widen(x), strict=True):
        pairs = (scipy.linalg.eigh(matrix, mean) for matrix in matrices)
        logs = [
            scipy.linalg.cholesky(mean) @ (v * np.log(w)) @ v.T @ scipy.linalg.cholesky(mean).T
            for w, v in pairs
        ]
        assert np.linalg.norm(np.average(logs, 0, weights)) < bound


def test_a_mean_says_when_it_has_not_converged():
    with pytest.warns(RuntimeWarning, match="has not converged.*iters=1"):
        assert np.isnan(spd.karcher_mean(FAR_APART, iters=1)).all()
    best, residual = spd.karcher_mean(FAR_APART, iters=1, return_residual=True)
    assert_close(best, widen(FAR_APART).mean(0))
    assert residual > 1
    with pytest.warns(RuntimeWarning, match="not positive definite"):
        assert np.isnan(spd.karcher_mean(FAR_APART - np.float32([[0, 0], [0, 2]]), iters=1)).all()


@pytest.mark.extended
def test_padding_of_weight_zero_changes_no_mean():
    padded = np.concatenate(
        [FAR_APART, np.zeros((1, 2, 2), "f4"), np.full((1, 2, 2), np.nan, "f4")]
    )
    gradient = jax.value_and_grad(lambda x, w: (spd.karcher_mean(x, w) * normal(2, 2)).sum())
    value, dx = run_once(gradient, padded, np.float32([1, 3, 0, 0]))
    assert_close(value, (geodesic(*widen(FAR_APART), 0.75) * normal(2, 2)).sum(), 1e-4)
    assert np.isfinite(dx).all()
    assert not np.any(dx[2:])


@pytest.mark.extended
def test_one_bad_mean_spoils_no_other():
    weights = np.float32([[0, 0], [1, 3], [1, -1]])
    means = run_once(spd.karcher_mean, np.stack([FAR_APART] * 3), weights)
    want = [geodesic(*widen(FAR_APART), share) for share in (0.5, 0.75)]
    assert_close(list(means[:2]), want, 1e-4)
    assert np.isnan(means[2]).all()


@pytest.mark.extended
def test_a_means_second_derivative_at_equal_matrices():
    """The mean of I and X is the root of X."""
    eye, a, b = np.eye(3, dtype="f4"), symmetric(3, 0), symmetric(3, 1)
    first = jax.grad(lambda x: (spd.karcher_mean(jnp.stack([eye, x])) * a).sum())
    got = run_once(lambda x: (first(x), jax.grad(lambda x: (first(x) * b).sum())(x)), eye)
    assert_close(got, (a / 2, -(a @ b + b @ a) / 8), 2e-5)
