"""Linen's normalisation layers, on rlx kernels."""

import inspect
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from flax.linen import dtypes
from jax import Array

from rlx_jax.flax_common.norms import normalize, unsupported_reason
from rlx_jax.ir.kinds import OpKind
from rlx_jax.passes.marks import leave_to_flax

# Flax's own bodies, without the wrapper that would show interceptors a second call.
STOCK_CALLS = {
    OpKind.LAYER_NORM: inspect.unwrap(nn.LayerNorm.__call__),
    OpKind.RMS_NORM: inspect.unwrap(nn.RMSNorm.__call__),
    OpKind.GROUP_NORM: inspect.unwrap(nn.GroupNorm.__call__),
}


def call_norm(kind: OpKind, layer: Any, x: Array, mask: Array | None = None) -> Array:
    """Runs a norm layer's compact `__call__` on its kernel, or else through Flax's own body."""
    x = jnp.asarray(x)
    reason, options = unsupported_reason(kind, layer, x, mask), {}
    if reason is None and kind == OpKind.GROUP_NORM:
        options["num_groups"] = _group_count(layer, x.shape[-1])
        reason = None if options["num_groups"] else "the groups do not divide the channels"
    if reason:
        with leave_to_flax(kind, reason):
            return STOCK_CALLS[kind](layer, x, mask=mask)

    def parameter(name: str) -> Array | None:
        if not getattr(layer, f"use_{name}"):
            return None
        return layer.param(name, getattr(layer, f"{name}_init"), [x.shape[-1]], layer.param_dtype)

    weights = [parameter("scale"), None if kind == OpKind.RMS_NORM else parameter("bias")]
    dtype = dtypes.canonicalize_dtype(x, *weights, dtype=layer.dtype)
    return normalize(kind, layer, x, weights, dtype, **options)


def _group_count(layer: nn.GroupNorm, channels: int) -> int | None:
    """Returns the number of groups, or None for settings that Flax is left to reject."""
    given = [count for count in (layer.num_groups, layer.group_size) if count is not None]
    if len(given) != 1 or given[0] <= 0 or channels % given[0]:
        return None
    return layer.num_groups or channels // given[0]


class LayerNorm(nn.LayerNorm):
    """A drop-in `flax.linen.LayerNorm` that runs on `rlx.layer_norm`.

    It has Flax's constructor, parameters and dtype rules. A call with a mask, an `axis_name` or
    other axes than the last is left to Flax, and `rlx.explain` gives the reason.
    """

    @nn.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        return call_norm(OpKind.LAYER_NORM, self, x, mask)


class RMSNorm(nn.RMSNorm):
    """A drop-in `flax.linen.RMSNorm` that runs on `rlx.rms_norm`.

    It has Flax's constructor, parameters and dtype rules. A call with a mask, an `axis_name` or
    other axes than the last is left to Flax, and `rlx.explain` gives the reason.
    """

    @nn.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        return call_norm(OpKind.RMS_NORM, self, x, mask)


class GroupNorm(nn.GroupNorm):
    """A drop-in `flax.linen.GroupNorm` that runs on `rlx.group_norm`.

    It has Flax's constructor, parameters and dtype rules. A call with a mask, an `axis_name` or
    other `reduction_axes` than the default is left to Flax, and `rlx.explain` gives the reason.
    """

    @nn.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        return call_norm(OpKind.GROUP_NORM, self, x, mask)
