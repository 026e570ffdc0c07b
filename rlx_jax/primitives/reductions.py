"""Reductions."""

from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.kernel import Kernel
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common import reduction
from rlx_jax.lowering.natives import mosaic_gpu, mosaic_tpu, triton
from rlx_jax.policy.options import checked_options


def _signature(*, op: str, axes: tuple[int, ...], rank: int) -> str:
    # Only the axes that are kept may be sharded.
    dims = [f"axis{axis}" + "*" * (axis not in axes) for axis in range(rank)]
    return f"{' '.join(dims)} -> {' '.join(dim for dim in dims if dim.endswith('*'))}"


_reduce = Kernel(
    OpKind.REDUCE,
    _signature,
    forward=reduction.forward,
    natives=(mosaic_gpu.reduce, triton.reduce, mosaic_tpu.reduce),
    public_options=lambda op, axes, rank: {"op": op, "axis": axes},
)


@checked_options
def reduce(
    x: ArrayLike, op: str, axis: int | Iterable[int] | None, *, keepdims: bool = False
) -> Array:
    """Computes the sum, mean, maximum, minimum or product of an array along some axes.

    Floating-point values are combined in float32 or wider, and rounded once. Other dtypes follow
    `jax.numpy`. Ties share the gradient of a maximum or minimum equally.

    Args:
        x: The array to reduce.
        op: `"sum"`, `"mean"`, `"max"`, `"min"` or `"prod"`.
        axis: One axis or several, in any order, negative or repeated. None is all of them, and an
            empty sequence leaves `x` as it is.
        keepdims: Whether the reduced axes stay, with size 1.

    Returns:
        The reduced array. A floating-point `x` keeps its dtype.

    Raises:
        ValueError: If `op` is unknown, an axis is out of range, or a maximum or a minimum has no
            elements.

    Examples:
        >>> reduce(jnp.arange(6.0).reshape(2, 3), "max", 0).tolist()
        [3.0, 4.0, 5.0]
    """
    name, x = "reduce", jnp.asarray(x)
    if not isinstance(op, str) or op not in reduction.OPS:
        raise ValueError(
            f"{name}: op must be one of {reduction.OPS}, but got {op!r}. It comes before the axis."
        )
    is_one = not isinstance(axis, Iterable) or getattr(axis, "ndim", 1) == 0
    given = range(x.ndim) if axis is None else [axis] if is_one else axis
    axes = reduction.normalize_axes((checks.axis(name, item, x) for item in given), x.ndim)  # pyright: ignore[reportGeneralTypeIssues]
    if not axes:
        return x
    if op in ("max", "min") and any(x.shape[item] == 0 for item in axes):
        raise ValueError(
            f"{name}: a {op} needs at least one element, but axes {axes} of shape {x.shape} hold "
            "none. Use jax.numpy's, with `initial`."
        )
    result = _reduce(x, op=op, axes=axes, rank=x.ndim)
    return result.reshape(reduction.kept_shape(x, axes)) if keepdims else result
