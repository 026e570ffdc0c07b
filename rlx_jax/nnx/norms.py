"""NNX's normalisation layers, on rlx kernels."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax import Array

from rlx_jax.flax_common.norms import normalize, uncovered
from rlx_jax.ir.kinds import OpKind
from rlx_jax.passes.marks import handed_over


def _call(
    kind: OpKind, layer: Any, stock: Callable[..., Array], x: Any, mask: Any, **options: Any
) -> Array:
    x = jnp.asarray(x)
    if reason := uncovered(kind, layer, x, mask):
        with handed_over(kind, reason):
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
    """`flax.nnx.LayerNorm` on `rlx.layer_norm`. Calls that it doesn't cover go to Flax."""

    def __call__(self, x: Any, *, mask: Array | None = None) -> Array:
        return _call(OpKind.LAYER_NORM, self, super().__call__, x, mask)


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm` on `rlx.rms_norm`. Calls that it doesn't cover go to Flax."""

    def __call__(self, x: Any, mask: Array | None = None) -> Array:
        return _call(OpKind.RMS_NORM, self, super().__call__, x, mask)


class GroupNorm(nnx.GroupNorm):
    """`flax.nnx.GroupNorm` on `rlx.group_norm`. Calls that it doesn't cover go to Flax."""

    def __call__(self, x: Any, *, mask: Array | None = None) -> Array:
        return _call(OpKind.GROUP_NORM, self, super().__call__, x, mask, num_groups=self.num_groups)
