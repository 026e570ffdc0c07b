"""NNX's normalisation layers, on rlx kernels."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax import Array

from rlx_jax.flax_common.norms import normalize, unsupported_reason
from rlx_jax.ir.kinds import OpKind
from rlx_jax.passes.marks import leave_to_flax


def _call(
    kind: OpKind,
    layer: Any,
    stock: Callable[..., Array],
    x: Array,
    mask: Array | None,
    **options: int,
) -> Array:
    """Runs a norm layer on its kernel, or else through `stock`, which is Flax's own method."""
    x = jnp.asarray(x)
    if reason := unsupported_reason(kind, layer, x, mask):
        with leave_to_flax(kind, reason):
            return stock(x, mask=mask)

    variables = (layer.scale,) if kind == OpKind.RMS_NORM else (layer.scale, layer.bias)
    operands = (x, *(None if v is None else jnp.asarray(v[...]) for v in variables))
    with jax.named_scope(f"rlx.nnx.{type(layer).__name__}"):
        if layer.promote_dtype is dtypes.promote_dtype and layer.dtype is None:
            # This promotion only widens, which the kernel does without a copy.
            dtype = dtypes.canonicalize_dtype(*operands)
        else:
            operands = layer.promote_dtype(operands, dtype=layer.dtype)
            dtype = dtypes.canonicalize_dtype(*operands, dtype=layer.dtype)
        return normalize(kind, layer, operands[0], operands[1:], dtype, **options)


class LayerNorm(nnx.LayerNorm):
    """A drop-in `flax.nnx.LayerNorm` that runs on `rlx.layer_norm`.

    It has Flax's constructor, parameters and dtype rules. A call with a mask, an `axis_name` or
    other axes than the last is left to Flax, and `rlx.explain` gives the reason.
    """

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        return _call(OpKind.LAYER_NORM, self, super().__call__, x, mask)


class RMSNorm(nnx.RMSNorm):
    """A drop-in `flax.nnx.RMSNorm` that runs on `rlx.rms_norm`.

    It has Flax's constructor, parameters and dtype rules. A call with a mask, an `axis_name` or
    other axes than the last is left to Flax, and `rlx.explain` gives the reason.
    """

    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        return _call(OpKind.RMS_NORM, self, super().__call__, x, mask)


class GroupNorm(nnx.GroupNorm):
    """A drop-in `flax.nnx.GroupNorm` that runs on `rlx.group_norm`.

    It has Flax's constructor, parameters and dtype rules. A call with a mask, an `axis_name` or
    other `reduction_axes` than the default is left to Flax, and `rlx.explain` gives the reason.
    """

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        return _call(OpKind.GROUP_NORM, self, super().__call__, x, mask, num_groups=self.num_groups)
