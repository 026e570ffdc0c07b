"""Maps that take several matrices, under the affine-invariant metric.

Their leading axes broadcast, and a matrix that a batch shares is decomposed once.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.autodiff import FromBody, FromParts
from rlx_jax.core.kernel import Kernel
from rlx_jax.core.sizes import Sizes
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.spd.differences import Scalar
from rlx_jax.lowering.common.spd.functions import congruence, matmul
from rlx_jax.policy.options import checked_options
from rlx_jax.primitives.spd.functions import apply, apply_each, matrices

_Varies = tuple[tuple[bool, ...], ...]
"""For each operand, the leading axes along which it is not broadcast."""


def _signature(*, varies: _Varies, **attrs: object) -> str:
    def dims(own: tuple[bool, ...], name: object) -> str:
        leading = (f"batch{axis}*" if on else "1" for axis, on in enumerate(own))
        return " ".join([*leading, f"rows{name}", f"columns{name}"])

    operands = ", ".join(dims(own, index) for index, own in enumerate(varies))
    return f"{operands} -> {dims((True,) * len(varies[0]), '')}"


def _define(kind: OpKind, body: Callable[..., Array], alias: str) -> Callable[..., Array]:
    """Declares a kernel, and returns a function that lines its operands' leading axes up."""
    kernel = Kernel(
        kind,
        _signature,
        forward=lambda *operands, varies, **attrs: body(*operands, **attrs),
        autodiff=FromBody() if body is congruence else FromParts(),  # The others call kernels.
        alias=alias,
    )

    def call(*arrays: Array, **attrs: object) -> Array:
        try:
            batch = jnp.broadcast_shapes(*(array.shape[:-2] for array in arrays))
        except ValueError:
            raise ValueError(
                f"{alias}: the matrices' leading axes must broadcast together, but the shapes are "
                f"{' and '.join(str(array.shape) for array in arrays)}. Insert axes of size 1."
            ) from None
        aligned = [jnp.expand_dims(a, range(len(batch) + 2 - a.ndim)) for a in arrays]
        varies = tuple(tuple(n == m for n, m in zip(a.shape, batch, strict=False)) for a in aligned)
        return kernel(*aligned, varies=varies, **attrs)

    return call


def _roots(p: Array) -> list[Array]:
    return apply_each(p, Scalar("sqrt"), Scalar("inv_sqrt"))


def _at_point(name: str) -> Callable[[Array, Array], Array]:
    """Returns the function that applies a matrix function in coordinates where `p` is I."""

    def body(p: Array, x: Array) -> Array:
        root, inverse = _roots(p)
        return congruence(root, apply(congruence(inverse, x), Scalar(name)))

    return body


def _transport(p: Array, q: Array, v: Array) -> Array:
    root, inverse = _roots(p)
    halfway = apply(congruence(inverse, q), Scalar("sqrt"))
    return congruence(matmul(matmul(root, halfway), inverse), v)


def _recentre(x: Array, mean: Array, bias: Array, *, floor: float | None) -> Array:
    shift = matmul(apply(bias, Scalar("sqrt", floor)), apply(mean, Scalar("inv_sqrt", floor)))
    return congruence(shift, x)


_bi_map = _define(OpKind.BI_MAP, congruence, "bi_map")
_batch_norm = _define(OpKind.SPD_BATCH_NORM, _recentre, "batch_norm")
_log_map = _define(OpKind.SPD_LOG_MAP, _at_point("log"), "log_map")
_exp_map = _define(OpKind.SPD_EXP_MAP, _at_point("exp"), "exp_map")
_parallel_transport = _define(OpKind.SPD_PARALLEL_TRANSPORT, _transport, "parallel_transport")


@checked_options
def bi_map(weight: ArrayLike, x: ArrayLike) -> Array:
    """Computes `weight @ x @ weight.T`, the dense layer of an SPDNet.

    The result is positive definite if `x` is and the rows of `weight` are independent. It is for
    the model or the optimiser to keep them orthonormal, as `examples/spdnet.py` does.

    Args:
        weight: `[..., m, n]`.
        x: `[..., n, n]`. Only its symmetric part counts.

    Returns:
        `[..., m, m]`, in float32 or wider.

    Examples:
        >>> bi_map(jnp.array([[1.0, 1.0]]), jnp.array([[2.0, 1.0], [1.0, 2.0]])).tolist()
        [[6.0]]
    """
    (x,), sizes = matrices("bi_map", x=x), Sizes("bi_map")
    sizes["n"] = x.shape[-1]
    weight = sizes.real("weight", weight, "... m n")
    return _bi_map(*(array.astype(accumulator(weight, x)) for array in (weight, x)))


@checked_options
def batch_norm(x: ArrayLike, mean: ArrayLike, bias: ArrayLike, *, epsilon: float = 0.0) -> Array:
    """Moves matrices so that `mean` goes to `bias`.

    It is `E @ x @ E.T` with `E = bias^½ @ mean^-½` ([Brooks et al.,
    2019](https://arxiv.org/abs/1909.02414)). All three have gradients. To hold the mean fixed, as
    that paper does, pass it through `jax.lax.stop_gradient`.

    Args:
        x: `[..., n, n]`.
        mean: `[..., n, n]`, positive definite, such as the `karcher_mean` of `x`.
        bias: `[..., n, n]`, positive definite.
        epsilon: A floor for the eigenvalues of `mean` and `bias`, or 0 for none.

    Returns:
        `[..., n, n]`, in float32 or wider.

    Examples:
        >>> batch_norm(8 * jnp.eye(2), 4 * jnp.eye(2), jnp.eye(2)).round(4).tolist()
        [[2.0, 0.0], [0.0, 2.0]]
    """
    floor = checks.number("batch_norm", "epsilon", epsilon, least=0) or None
    return _batch_norm(*matrices("batch_norm", x=x, mean=mean, bias=bias), floor=floor)


@checked_options
def log_map(p: ArrayLike, x: ArrayLike) -> Array:
    """Returns the tangent vector at `p` that points to `x`: `R log(R⁻¹ x R⁻¹) R`, with `R = p^½`.

    Args:
        p: `[..., n, n]`, positive definite.
        x: `[..., n, n]`, positive definite.

    Returns:
        Symmetric matrices, `[..., n, n]`, in float32 or wider.

    Examples:
        >>> log_map(jnp.eye(2), jnp.diag(jnp.array([jnp.e, 1.0]))).round(4).tolist()
        [[1.0, 0.0], [0.0, 0.0]]
    """
    return _log_map(*matrices("log_map", p=p, x=x))


@checked_options
def exp_map(p: ArrayLike, v: ArrayLike) -> Array:
    """Returns the point that the tangent vector `v` reaches from `p`. It undoes `log_map`.

    Args:
        p: `[..., n, n]`, positive definite.
        v: `[..., n, n]`, symmetric.

    Returns:
        Positive-definite matrices, `[..., n, n]`, in float32 or wider.

    Examples:
        >>> exp_map(4 * jnp.eye(2), jnp.zeros((2, 2))).round(4).tolist()
        [[4.0, 0.0], [0.0, 4.0]]
    """
    return _exp_map(*matrices("exp_map", p=p, v=v))


@checked_options
def parallel_transport(p: ArrayLike, q: ArrayLike, v: ArrayLike) -> Array:
    """Carries the tangent vector `v` from `p` to `q`: `E @ v @ E.T`, with `E = (q p⁻¹)^½`.

    Args:
        p: `[..., n, n]`, positive definite.
        q: `[..., n, n]`, positive definite.
        v: `[..., n, n]`, symmetric.

    Returns:
        Symmetric matrices, `[..., n, n]`, in float32 or wider.

    Examples:
        >>> parallel_transport(jnp.eye(2), 4 * jnp.eye(2), jnp.eye(2)).round(4).tolist()
        [[4.0, 0.0], [0.0, 4.0]]
    """
    return _parallel_transport(*matrices("parallel_transport", p=p, q=q, v=v))
