"""Norms fused with a residual connection, or with a modulation."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.autodiff import WithResiduals
from rlx_jax.core.kernel import Kernel
from rlx_jax.core.sharding import broadcast_over_batch
from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.lowering.common import norm_variants as common
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.row_norm import RowNorm, scaled
from rlx_jax.lowering.natives import llvm, mosaic_gpu, mosaic_tpu, triton, xla_cpu
from rlx_jax.policy.options import checked_options
from rlx_jax.primitives.norms import LAYER_NORM, RMS_NORM, row_norm_options


def _residual_signature(*, spec: RowNorm) -> str:
    rows, stats = "... features", ", ..." * (1 + spec.center)
    return f"{rows}, {rows}, features, features -> {rows}, {rows} | {rows}{stats}"


def plain_norm(x: Array, scale: Array | None, bias: Array | None, *, spec: RowNorm) -> Array:
    """The RMS or layer norm kernel, as `spec` says."""
    return (LAYER_NORM if spec.center else RMS_NORM)(x, scale, bias, spec=spec)


def _add_then_norm(x: Array, residual: Array, *weights: Any, spec: RowNorm) -> tuple[Array, Array]:
    dtype, wide = jnp.result_type(x, residual), accumulator(x, residual)
    total = x.astype(wide) + residual.astype(wide)
    normalised = total if dtype == jnp.float16 else total.astype(dtype)  # Float16 may overflow.
    return plain_norm(normalised, *weights, spec=spec), total.astype(dtype)


def _residual_kernel(kind: OpKind, name: str) -> Kernel:
    return Kernel(
        kind,
        _residual_signature,
        forward=common.residual_forward,
        autodiff=WithResiduals(common.residual_backward),
        natives=(
            llvm.residual_norm,
            xla_cpu.residual_norm,
            triton.residual_norm,
            mosaic_gpu.residual_norm,
            mosaic_tpu.residual_norm,
        ),
        absorbs=OpCaps.ELEMENTWISE,
        recompute=common.recompute_residual,
        public_options=row_norm_options,
        alias=name,
        decomposed=_add_then_norm,
    )


_residual_rms_norm = _residual_kernel(OpKind.FUSED_RESIDUAL_RMS_NORM, "residual_rms_norm")
_residual_layer_norm = _residual_kernel(OpKind.FUSED_RESIDUAL_LN, "residual_layer_norm")


def summing_norm(*operands: Array | None, spec: RowNorm) -> tuple[Array, Array]:
    """The residual kernel for `spec`, on `(x, residual, scale, bias)`."""
    return (_residual_layer_norm if spec.center else _residual_rms_norm)(*operands, spec=spec)


def _adaptive_signature(*, spec: RowNorm, row_rank: int) -> str:
    rows = " ".join(["...", *(f"rows{axis}*" for axis in range(row_rank))])
    stats = ", ".join([rows] * (1 + spec.center))
    return f"{rows} features, ... features, ... features -> {rows} features | {stats}"


def _norm_then_modulate(
    x: Array, scale: Array, shift: Array, *, spec: RowNorm, row_rank: int
) -> Array:
    wide = accumulator(x, scale, shift, spec.dtype)
    y = plain_norm(x, None, None, spec=RowNorm(spec.center, spec.epsilon, wide))
    scale, shift = (jnp.expand_dims(w, range(-1 - row_rank, -1)) for w in (scale, shift))
    return (scaled(y, scale, spec) + shift.astype(wide)).astype(spec.dtype)


_ada_layer_norm = Kernel(
    OpKind.ADA_LAYER_NORM,
    _adaptive_signature,
    forward=common.adaptive_forward,
    autodiff=WithResiduals(common.adaptive_backward),
    natives=(
        llvm.adaptive_norm,
        xla_cpu.adaptive_norm,
        triton.adaptive_norm,
        mosaic_tpu.adaptive_norm,
    ),
    absorbs=OpCaps.ELEMENTWISE,
    recompute=common.recompute_adaptive,
    public_options=row_norm_options,
    backward_kinds=(OpKind.ADA_LAYER_NORM_BACKWARD,),
    decomposed=_norm_then_modulate,
)


def _residual_norm(
    op: str,
    center: bool,
    x: ArrayLike,
    residual: ArrayLike,
    weights: dict[str, Any],
    epsilon: float,
) -> tuple[Array, Array]:
    x = checks.floating(op, "x", x, least_rank=1)
    residual = checks.floating(op, "residual", residual)
    residual = checks.broadcast(op, "residual", residual, x.shape)
    spec = RowNorm(center, checks.number(op, "epsilon", epsilon, least=0), x.dtype)
    scale, bias = (checks.weight(op, name, value, x.shape[-1]) for name, value in weights.items())
    return summing_norm(x, residual, scale, bias, spec=spec)


@checked_options
def residual_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
) -> tuple[Array, Array]:
    """`(rms_norm(x + residual, scale, bias), x + residual)`, as a pre-norm block needs them.

    The sum has the wider of the two dtypes, and the normalised result has that of `x`. The sum is
    rounded once, before it is normalised. A float16 sum that overflows is still normalised
    correctly.

    >>> normed, total = residual_rms_norm(jnp.array([1.0, -1.0]), jnp.array([2.0, -2.0]))
    >>> normed.round(3).tolist(), total.tolist()
    ([1.0, -1.0], [3.0, -3.0])
    """
    weights = {"scale": scale, "bias": bias}
    return _residual_norm("residual_rms_norm", False, x, residual, weights, epsilon)


@checked_options
def residual_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
) -> tuple[Array, Array]:
    """`(layer_norm(x + residual, scale, bias), x + residual)`. See `residual_rms_norm`."""
    weights = {"scale": scale, "bias": bias}
    return _residual_norm("residual_layer_norm", True, x, residual, weights, epsilon)


@checked_options
def ada_layer_norm(
    x: ArrayLike, scale: ArrayLike, shift: ArrayLike, *, epsilon: float = 1e-6, rms: bool = False
) -> Array:
    """`norm(x) * (1 + scale) + shift`, the modulation of diffusion transformers.

    All arithmetic is in float32 or wider, and the result has the dtype of `x`.

    Args:
        x: Floating-point, `[..., features]`.
        scale: Broadcasts to `x`; typically `[batch, 1, features]`.
        shift: Likewise.
        epsilon: Added to the variance.
        rms: Whether the norm is RMS norm, and not layer norm.

    >>> ada_layer_norm(jnp.array([1.0, 3.0]), jnp.ones(2), jnp.zeros(2)).round(3).tolist()
    [-2.0, 2.0]
    """
    op = "ada_layer_norm"
    x = checks.floating(op, "x", x, least_rank=1)
    weights = {
        name: checks.floating(op, name, w) for name, w in (("scale", scale), ("shift", shift))
    }
    for name, weight in weights.items():
        checks.broadcasts(op, name, weight, x.shape)
    epsilon = checks.number(op, "epsilon", epsilon, least=0)
    return modulated_norm(x, *weights.values(), spec=RowNorm(not rms, epsilon, x.dtype, 1.0))


def modulated_norm(x: Array, *weights: Array, spec: RowNorm) -> Array:
    """The adaptive kernel, for a scale and a shift that broadcast to `x`."""
    # Samples end at the last axis on which a weight varies. The axes after it are rows.
    leading = jnp.broadcast_shapes(*(w.shape for w in weights), (1,) * x.ndim)[:-1]
    samples = max((axis + 1 for axis, size in enumerate(leading) if size != 1), default=0)
    rows = tuple(range(samples, x.ndim - 1))
    shape = (*x.shape[:samples], *[1] * len(rows), x.shape[-1])
    scale, shift = (broadcast_over_batch(w, shape, x, samples).squeeze(rows) for w in weights)
    return _ada_layer_norm(x, scale, shift, spec=spec, row_rank=len(rows))
