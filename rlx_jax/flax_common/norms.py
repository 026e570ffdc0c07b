"""Runs the calls of Flax's norm layers on rlx kernels, for both NNX and Linen."""

from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from rlx_jax.ir.kinds import OpKind
from rlx_jax.policy.options import is_static_number
from rlx_jax.primitives.norms import group_norm, layer_norm, rms_norm

_OPS: dict[OpKind, Callable[..., Array]] = {
    OpKind.RMS_NORM: rms_norm,
    OpKind.LAYER_NORM: layer_norm,
    OpKind.GROUP_NORM: group_norm,
}


def unsupported_reason(kind: OpKind, layer: Any, x: Array, mask: Array | None) -> str | None:
    """Returns why a call of a Flax norm layer has to be left to Flax, if it has to."""
    if mask is not None:
        return "a mask is given"
    if layer.axis_name is not None:
        return "axis_name is set"
    if not is_static_number(layer.epsilon):
        return "epsilon is traced"
    if not getattr(layer, "force_float32_reductions", True):
        return "force_float32_reductions is off"
    dtypes = (x.dtype, layer.dtype or x.dtype, layer.param_dtype)
    if any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes):
        return "the values are complex"
    if kind == OpKind.GROUP_NORM:
        if x.ndim < 2:
            return "the input has no batch axis"
        if layer.reduction_axes is not None and not _are(layer.reduction_axes, x, range(1, x.ndim)):
            return "reduction_axes are not all the axes after the batch"
    elif not all(
        _are(axes, x, [x.ndim - 1]) for axes in (layer.reduction_axes, layer.feature_axes)
    ):
        return "reduction_axes or feature_axes are not just the last axis"
    return None


def _are(axes: int | Iterable[int], x: Array, expected: Iterable[int]) -> bool:
    """Returns whether `axes`, which may be negative, are just the `expected` axes of `x`."""
    given = axes if isinstance(axes, Iterable) else [axes]
    return x.ndim > 0 and {axis + x.ndim if axis < 0 else axis for axis in given} == set(expected)


def normalize(
    kind: OpKind,
    layer: Any,
    x: Array,
    weights: Iterable[Array | None],
    dtype: DTypeLike,
    **options: int,
) -> Array:
    """Runs the kernel for a supported call. As in Flax, integers count as values of `dtype`."""

    def real(array: Array | None) -> Array | None:
        if array is None or jnp.issubdtype(array.dtype, jnp.floating):
            return array
        return array.astype(jnp.promote_types(dtype, jnp.float32))

    return _OPS[kind](real(x), *map(real, weights), epsilon=layer.epsilon, dtype=dtype, **options)
