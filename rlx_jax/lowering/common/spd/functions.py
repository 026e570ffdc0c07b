"""`U diag(f(λ)) Uᵀ` for a symmetric matrix `U diag(λ) Uᵀ`, and its derivatives of every order.

Eigenvectors have no derivative where eigenvalues repeat, but the function has one. In the basis `U`
it multiplies each entry of a direction by a divided difference (Daleckii and Krein, 1965). That of
order n sums over paths of n steps, with a difference of order n for each.

A `custom_jvp` would not do for those: JAX drops its rule when it transposes, and would then take
`U` for a constant in a second derivative. So they are one primitive, whose derivative is itself
with one more direction. It is also its own transpose.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from rlx_jax.lowering.common.spd.differences import Scalar

# Errors grow with the condition number, so an accelerator must not round these operands.
einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def matmul(a: Array, b: Array) -> Array:
    return einsum("...ij,...jk->...ik", a, b)


def symmetric(x: Array) -> Array:
    return (x + x.mT) / 2


def congruence(a: Array, x: Array) -> Array:
    """Returns `a @ x @ a.mT` for the symmetric part of `x`. The leading axes broadcast."""
    return symmetric(einsum("...ik,...jk->...ij", matmul(a, x), a))


def decompose(x: Array) -> tuple[Array, Array]:
    """Returns the eigenvalues and, as rows, the eigenvectors. Nothing may rely on their order."""
    values, vectors = jnp.linalg.eigh(x)
    # LAPACK may return finite numbers for a matrix that is not.
    return jnp.where(jnp.isfinite(x).all((-2, -1))[..., None], values, jnp.nan), vectors.mT


def compose(values: Array, rows: Array) -> Array:
    """Returns the matrix with these eigenvalues and eigenvectors."""
    return symmetric(einsum("...ki,...kj->...ij", rows * values[..., None], rows))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _apply(function: Scalar, x: Array, values: Array, rows: Array) -> Array:
    return compose(function(values), rows)


@_apply.defjvp
def _apply_jvp(function: Scalar, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _apply(function, *primals), _derivative_p.bind(*primals, tangents[0], function=function)


def forward(x: Array, values: Array, rows: Array, *, function: Scalar) -> Array:
    """Applies a function to `x`, whose decomposition is given and is a constant to autodiff."""
    return _apply(function, x, values, rows)


def _derivative(
    x: Array, values: Array, rows: Array, *directions: Array, function: Scalar
) -> Array:
    """Returns the derivative along each of the directions in turn."""
    order, lead = len(directions), values.ndim - 1

    def on_path(array: Array, first: int) -> Array:
        """Lays an array's own axes along the places of a path, from `first` on."""
        own = range(first, first + array.ndim - lead)
        return jnp.expand_dims(array, [lead + i for i in range(order + 1) if i not in own])

    weights = function.divided_difference([on_path(values, i) for i in range(order + 1)])
    turned = [congruence(rows, direction) for direction in directions]
    paths = sum(
        math.prod(on_path(step, i) for i, step in enumerate(steps))
        for steps in itertools.permutations(turned)
    )
    inner = (weights * paths).sum(range(lead + 1, lead + order))
    return symmetric(einsum("...ki,...kj->...ij", rows, matmul(inner, rows)))


def _derivative_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, function: Scalar
) -> tuple[Array, Any]:
    bind = functools.partial(_derivative_p.bind, function=function)
    result = bind(*primals)
    terms = [] if isinstance(tangents[0], ad.Zero) else [bind(*primals, tangents[0])]
    terms += [
        bind(*primals[:i], tangent, *primals[i + 1 :])
        for i, tangent in enumerate(tangents)
        if i >= 3 and not isinstance(tangent, ad.Zero)
    ]
    zero = ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, sum(terms[1:], terms[0]) if terms else zero


def _transpose(cotangent: Any, *inputs: Any, function: Scalar) -> list[Array | None]:
    """The product with a cotangent is symmetric in it and all the directions, so they swap."""
    is_linear = list(map(ad.is_undefined_primal, inputs))
    seed = ad.instantiate_zeros(cotangent)
    swapped = (seed if on else array for array, on in zip(inputs, is_linear, strict=True))
    gradient = _derivative_p.bind(*swapped, function=function)
    return [gradient if on else None for on in is_linear]


def _batch(inputs: Sequence[Array], axes: Sequence[Any], *, function: Scalar) -> tuple[Array, int]:
    pairs = list(zip(inputs, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    moved = (batching.bdim_at_front(array, axis, size) for array, axis in pairs)
    return _derivative_p.bind(*moved, function=function), 0


_derivative_p = Primitive("rlx_matrix_function_derivative")
_derivative_p.def_impl(_derivative)
_derivative_p.def_abstract_eval(lambda x, *others, function: x)
ad.primitive_jvps[_derivative_p] = _derivative_jvp
ad.primitive_transposes[_derivative_p] = _transpose
batching.primitive_batchers[_derivative_p] = _batch
mlir.register_lowering(_derivative_p, mlir.lower_fun(_derivative, multiple_results=False))
