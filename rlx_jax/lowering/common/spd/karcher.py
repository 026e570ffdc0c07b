"""The Karcher mean, by Newton's method on the manifold.

At a point `M = R Rᵀ`, the matrices are whitened to `W = R⁻¹ X R⁻ᵀ`. The mean is where the weighted
mean `T` of their logarithms is 0. The usual step, to `R exp(T) Rᵀ`, takes the Hessian for the
identity, and oscillates if the matrices lie far apart. But the Hessian costs only matmuls once `W`
is decomposed, and its eigenvalues lie between 1 and about `log(cond W) / 2`. So a few conjugate
gradients give Newton's step, and the same solver gives the mean's derivatives.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.numerics import spoil
from rlx_jax.lowering.common.spd.differences import Scalar
from rlx_jax.lowering.common.spd.functions import compose, congruence, einsum, matmul, symmetric

Decompose = Callable[[Array], tuple[Array, Array]]
Apply = Callable[[Array, Scalar], Array]
"""These two are `functions.decompose` and a function of a matrix, as dispatched kernels."""

_NEAR = 0.1  # Below this residual, only rounding keeps a step from at least halving it.
_SHORTEST_STEP = 2.0**-10
_MOST_GRADIENTS = 60


def _dot(a: Array, b: Array) -> Array:
    return (a * b).sum((-2, -1), keepdims=True)


def _solve(values: Array, rows: Array, weights: Array, right: Array, accuracy: Any) -> Array:
    """Divides by the Hessian, to a relative `accuracy`. Each mean of a batch stops by itself."""
    half = (jnp.log(values)[..., None] - jnp.log(values)[..., None, :]) / 2
    curvature = jnp.where(half == 0, 1.0, half / jnp.tanh(half)) * weights[..., None, None]

    def hessian(direction: Array) -> Array:
        turned = einsum("...kab,...bc->...kac", rows, direction)
        bent = einsum("...kac,...kdc->...kad", turned, rows) * curvature
        return einsum("...kab,...kac->...bc", rows, einsum("...kad,...kdc->...kac", bent, rows))

    def is_open(state: Any) -> Array:
        return _dot(state[1], state[1]) > accuracy**2 * _dot(right, right)

    def step(state: Any) -> Any:
        solution, rest, direction, count = state
        bent, size = hessian(direction), _dot(rest, rest)
        length = size / _dot(direction, bent)
        after = rest - length * bent
        new = solution + length * direction, after, after + _dot(after, after) / size * direction
        return *(
            jnp.where(is_open(state), *pair) for pair in zip(new, state, strict=False)
        ), count + 1

    # The scale keeps the squares in range. It also carries a NaN past the loop.
    scale = abs(right).max((-2, -1), keepdims=True)
    right = symmetric(right / jnp.where(scale == 0, 1, scale))
    start = jnp.zeros_like(right), right, right, jnp.zeros_like(scale)
    solution, *_ = lax.while_loop(
        lambda s: (is_open(s) & (s[3] < _MOST_GRADIENTS)).any(), step, start
    )
    return solution * scale


class _Search(NamedTuple):
    """The best point so far. What is one number for each mean has the shape `[..., 1, 1]`."""

    root: Array
    inverse: Array
    """`R`, and `R⁻¹`."""
    residual: Array
    """The Frobenius norm of `T`."""
    direction: Array
    length: Array
    """Newton's step, and how much of it to try next."""
    has_converged: Array
    trials: Array


def _move(decompose: Decompose, search: _Search, step: Array) -> tuple[Array, Array]:
    values, rows = decompose(step)
    forth, back = (compose(jnp.exp(sign * values / 2), rows) for sign in (1, -1))
    return matmul(search.root, forth), matmul(back, search.inverse)


def _whiten(inverse: Array, x: Array) -> Array:
    half = einsum("...kij,...lj->...kil", x, inverse)
    return einsum("...kil,...mi->...klm", half, inverse)


def _search(decompose: Decompose, x: Array, weights: Array, iters: int, tol: float) -> _Search:
    precision = float(jnp.finfo(x.dtype).eps)

    def is_open(search: _Search) -> Array:
        return ~search.has_converged & (search.trials < iters) & (search.length >= _SHORTEST_STEP)

    def try_step(search: _Search) -> _Search:
        root, inverse = _move(decompose, search, search.length * search.direction)
        values, rows = decompose(_whiten(inverse, x))
        scaled = rows * (jnp.log(values) * weights[..., None])[..., None]
        mean_log = einsum("...kab,...kac->...bc", scaled, rows)
        residual, is_near = jnp.sqrt(_dot(mean_log, mean_log)), search.residual < _NEAR
        # The error of the step need be no smaller than the square that Newton's method leaves.
        accuracy = jnp.maximum(jnp.minimum(residual, _NEAR), precision / residual)
        direction = _solve(values, rows, weights, mean_log, accuracy)
        trials, whole = search.trials + 1, jnp.ones_like(residual)
        taken = _Search(root, inverse, residual, direction, whole, residual <= tol, trials)
        refused = search._replace(length=search.length / 2, has_converged=is_near, trials=trials)
        is_better = residual < jnp.where(is_near, search.residual / 2, search.residual)
        return jax.tree.map(
            lambda old, *new: jnp.where(is_open(search), jnp.where(is_better, *new), old),
            *(search, taken, refused),
        )

    values, rows = decompose((x * weights[..., None, None]).sum(-3))
    root, inverse = (compose(f(values), rows) for f in (jnp.sqrt, lax.rsqrt))
    zero = jnp.zeros_like(root[..., :1, :1])
    start = _Search(root, inverse, zero + jnp.inf, jnp.zeros_like(root), zero + 1, zero > 0, zero)
    return lax.while_loop(lambda search: is_open(search).any(), try_step, start)


def _without_padding(decompose: Decompose, x: Array, weights: Array) -> Array:
    """Replaces each matrix of weight 0 that has no logarithm, such as zeros that pad a set.

    The others of weight 0 stay, since their weights have a gradient.
    """
    fixed, shares = lax.stop_gradient((x, weights[..., None, None]))
    is_definite = (decompose(fixed)[0] > 0).all(-1)[..., None, None]
    average = jnp.where(shares == 0, 0, fixed * shares).sum(-3, keepdims=True)
    return jnp.where(is_definite | (shares != 0), x, average)


def forward_with(
    decompose: Decompose, apply: Apply, x: Array, weights: Array | None, *, iters: int, tol: float
) -> tuple[Array, Array, Array]:
    """Returns the mean, a bound on its residual, and whether it has converged."""
    is_weighted = weights is not None
    weights = jnp.ones_like(x[..., 0, 0]) if weights is None else weights
    weights = jnp.where((weights == 0).all(-1, keepdims=True), 1, weights)
    weights = spoil(weights, weights < 0) / weights.sum(-1, keepdims=True)
    x = _without_padding(decompose, x, weights) if is_weighted else x
    search = _search(decompose, *lax.stop_gradient((x, weights)), iters, tol)
    # Near the mean, the step that is already known squares the error once more.
    last = jnp.where(search.residual < _NEAR, search.direction, 0)
    root, inverse = _move(decompose, search, last)
    whitened = _whiten(inverse, x)

    # In these coordinates the mean is the identity. It gets its derivatives from the equation.
    def mean_log(point: Array) -> Array:
        logarithms = apply(_whiten(apply(point, Scalar("inv_sqrt")), whitened), Scalar("log"))
        return (logarithms * weights[..., None, None]).sum(-3)

    def divide(derivative: Callable[[Array], Array], right: Array) -> Array:
        fixed, accuracy = lax.stop_gradient(weights), 2 * float(jnp.finfo(x.dtype).eps)
        values, rows = decompose(lax.stop_gradient(whitened))

        def solve(_: object, right: Array) -> Array:
            return -_solve(values, rows, fixed, right, accuracy)

        return lax.custom_linear_solve(derivative, right, solve, solve)

    identity = jnp.zeros_like(root) + jnp.eye(root.shape[-1], dtype=x.dtype)
    mean = congruence(root, lax.custom_root(mean_log, identity, lambda _, point: point, divide))
    # With an input that is not positive definite, no step is ever taken.
    mean = spoil(mean, ~(search.residual < jnp.inf))
    return mean, search.residual[..., 0, 0], search.has_converged[..., 0, 0]
