"""The Karcher mean."""

import functools
import warnings
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.autodiff import FromParts
from rlx_jax.core.kernel import Kernel
from rlx_jax.core.sharding import broadcast_over_batch
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common.numerics import accumulator, spoil
from rlx_jax.lowering.common.spd import karcher
from rlx_jax.policy.claims import register_logical_kernel
from rlx_jax.policy.options import checked_options
from rlx_jax.primitives.spd.functions import apply, decompose, matrices

_OP = "karcher_mean"
_define = functools.partial(
    Kernel,
    signature="... k n m, ... k -> ... n m, ..., ...",
    forward=functools.partial(karcher.forward_with, decompose, apply),
    autodiff=FromParts(),
    alias=_OP,
)
_mean = _define(OpKind.SPD_KARCHER_MEAN)
_weighted_mean = _define(OpKind.SPD_KARCHER_MEAN_WEIGHTED, is_public=False)
register_logical_kernel(_weighted_mean.kind)


def _weights(weights: ArrayLike, x: Array) -> Array:
    weights, shape = jnp.asarray(weights), x.shape[:-2]
    if not jnp.issubdtype(weights.dtype, jnp.inexact):
        weights = weights.astype(x.dtype)
    checks.broadcasts(_OP, "weights", checks.floating(_OP, "weights", weights), shape)
    return broadcast_over_batch(weights, shape, x, len(shape))


@checked_options
def karcher_mean(
    x: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    iters: int = 50,
    tol: float | None = None,
    return_residual: bool = False,
) -> Any:
    """Finds the matrix whose squared affine-invariant distances to some others have the least sum.

    Its residual is the Frobenius norm of the weighted mean of `log(M^-½ @ x @ M^-½)`, which bounds
    its distance from the true mean. It has converged once that is at most `tol`, or is below 0.1
    and rounding lets it fall no further. Derivatives are those of the true mean, by the implicit
    function theorem.

    Args:
        x: `[..., K, n, n]`, positive definite.
        weights: They broadcast to `[..., K]`, and must not be negative. Only their ratios count,
            and if all are 0 they are equal. A matrix of weight 0 may hold anything.
        iters: The most steps of Newton's method. Fewer than ten are usual.
        tol: The default is the root of the dtype's precision. From a residual below 0.1, one more
            step is taken, which about squares the error.
        return_residual: Whether to return the best matrix found even if it has not converged, and
            the residual before the last step.

    Returns:
        `[..., n, n]`, in float32 or wider. A mean that has not converged is NaN, with a warning
            unless it is traced. With `return_residual`, a tuple of the means and `[...]`.

    Examples:
        >>> karcher_mean(jnp.stack([jnp.eye(2), 4 * jnp.eye(2)])).round(4).tolist()
        [[2.0, 0.0], [0.0, 2.0]]
    """
    (x,) = matrices(_OP, x=x)
    if x.ndim < 3 or x.shape[-3] == 0:
        raise ValueError(
            f"{_OP}: x must be [..., K, n, n] with K > 0 matrices to average, but has shape "
            f"{x.shape}. Stack them with jnp.stack."
        )
    weights = None if weights is None else _weights(weights, x)
    wide = accumulator(x, weights)
    goal = checks.number(_OP, "tol", jnp.finfo(wide).eps ** 0.5 if tol is None else tol, least=0)
    mean, residual, has_converged = (_mean if weights is None else _weighted_mean)(
        x.astype(wide),
        None if weights is None else weights.astype(wide),
        iters=checks.count(_OP, "iters", iters),
        tol=goal,
    )
    if return_residual:
        return mean, residual
    if not isinstance(has_converged, Tracer) and not has_converged.all():
        _warn(float(residual.max()), iters, goal)
    return spoil(mean, ~has_converged)


def _warn(residual: float, iters: int, tol: float) -> None:
    reason = (
        f"its residual is {residual:.3g} with iters={iters}, and tol is {tol:.3g}. Allow more "
        "steps, use float64, or pass return_residual=True to get the best matrix found."
        if residual < float("inf")
        else "a weight is negative, or a matrix is not finite or not positive definite in this "
        "dtype. Pass the matrices through re_eig, or use float64."
    )
    warnings.warn(f"{_OP}: a mean has not converged, and is NaN: {reason}", RuntimeWarning, 4)
