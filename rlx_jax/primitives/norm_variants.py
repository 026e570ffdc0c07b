"""Norms fused with a residual connection, or with a modulation."""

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
from rlx_jax.lowering.common.row_norm import RowNorm, apply_scale
from rlx_jax.lowering.natives import llvm, mosaic_gpu, mosaic_tpu, triton, xla_cpu
from rlx_jax.policy.options import checked_options
from rlx_jax.primitives.norms import LAYER_NORM, RMS_NORM, row_norm_options


def _residual_signature(*, spec: RowNorm) -> str:
    # The results are the normalised sum and the sum. The residuals are the sum and its statistics.
    rows, stats = "... features", ", ..." * (1 + spec.center)
    return f"{rows}, {rows}, features, features -> {rows}, {rows} | {rows}{stats}"


def plain_norm(x: Array, scale: Array | None, bias: Array | None, *, spec: RowNorm) -> Array:
    """Calls the RMS or the layer norm kernel, as `spec` says."""
    return (LAYER_NORM if spec.center else RMS_NORM)(x, scale, bias, spec=spec)


def _add_then_norm(
    x: Array, residual: Array, scale: Array | None, bias: Array | None, *, spec: RowNorm
) -> tuple[Array, Array]:
    """Decomposes a residual norm into a sum and the plain norm's kernel."""
    dtype, wide = jnp.result_type(x, residual), accumulator(x, residual)
    total = x.astype(wide) + residual.astype(wide)
    normalised = total if dtype == jnp.float16 else total.astype(dtype)  # Float16 may overflow.
    return plain_norm(normalised, scale, bias, spec=spec), total.astype(dtype)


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
    """Calls the residual norm kernel that `spec` names, on `(x, residual, scale, bias)`."""
    return (_residual_layer_norm if spec.center else _residual_rms_norm)(*operands, spec=spec)


def _adaptive_signature(*, spec: RowNorm, row_rank: int) -> str:
    # `...` is the samples, each with its own scale and shift, which all of its rows share.
    rows = " ".join(["...", *(f"rows{axis}*" for axis in range(row_rank))])
    stats = ", ".join([rows] * (1 + spec.center))
    return f"{rows} features, ... features, ... features -> {rows} features | {stats}"


def _norm_then_modulate(
    x: Array, scale: Array, shift: Array, *, spec: RowNorm, row_rank: int
) -> Array:
    """Decomposes the adaptive norm into the plain norm's kernel, a product and a sum."""
    wide = accumulator(x, scale, shift, spec.dtype)
    y = plain_norm(x, None, None, spec=RowNorm(spec.center, spec.epsilon, wide))
    scale, shift = (jnp.expand_dims(w, range(-1 - row_rank, -1)) for w in (scale, shift))
    return (apply_scale(y, scale, spec) + shift.astype(wide)).astype(spec.dtype)


_ada_layer_norm = Kernel(
    OpKind.ADA_LAYER_NORM,
    _adaptive_signature,
    forward=common.adaptive_forward,
    autodiff=WithResiduals(common.adaptive_backward),
    natives=(
        llvm.adaptive_norm,
        xla_cpu.adaptive_norm,
        triton.adaptive_norm,
        mosaic_gpu.adaptive_norm,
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
    weights: dict[str, ArrayLike | None],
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
    """Adds a residual and applies `rms_norm` to the sum, in one kernel.

    It returns the sum too, as a pre-norm block needs both. The sum is rounded once, before it is
    normalised. A float16 sum that overflows is still normalised correctly.

    Args:
        x: Floating-point, `[..., features]`.
        residual: Floating-point, and broadcasts to `x`.
        scale: `[features]`, or None for no scaling.
        bias: `[features]`, or None.
        epsilon: Added to the mean square.

    Returns:
        The pair `(rms_norm(x + residual, scale, bias), x + residual)`. The first has the dtype of
            `x`, and the second the wider of the two dtypes.

    Examples:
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
    """Adds a residual and applies `layer_norm` to the sum, in one kernel.

    It returns the sum too, and rounds as `residual_rms_norm` does.

    Args:
        x: Floating-point, `[..., features]`.
        residual: Floating-point, and broadcasts to `x`.
        scale: `[features]`, or None for no scaling.
        bias: `[features]`, or None.
        epsilon: Added to the variance.

    Returns:
        The pair `(layer_norm(x + residual, scale, bias), x + residual)`. The first has the dtype of
            `x`, and the second the wider of the two dtypes.
    """
    weights = {"scale": scale, "bias": bias}
    return _residual_norm("residual_layer_norm", True, x, residual, weights, epsilon)


@checked_options
def ada_layer_norm(
    x: ArrayLike, scale: ArrayLike, shift: ArrayLike, *, epsilon: float = 1e-6, rms: bool = False
) -> Array:
    """Applies adaptive layer norm, `norm(x) * (1 + scale) + shift`, over the last axis.

    This is the modulation of diffusion transformers ([Peebles and Xie,
    2023](https://arxiv.org/abs/2212.09748)). All arithmetic is in float32 or wider.

    Args:
        x: Floating-point, `[..., features]`.
        scale: Broadcasts to `x`; typically `[batch, 1, features]`.
        shift: Broadcasts to `x`, like `scale`.
        epsilon: Added to the variance.
        rms: Whether the norm is RMS norm, and not layer norm.

    Returns:
        An array of the shape and dtype of `x`.

    Examples:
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
    """Calls the adaptive norm's kernel, with a scale and a shift that broadcast to `x`."""
    # Samples end at the last axis on which a weight varies. The axes after it are rows.
    leading = jnp.broadcast_shapes(*(w.shape for w in weights), (1,) * x.ndim)[:-1]
    samples = max((axis + 1 for axis, size in enumerate(leading) if size != 1), default=0)
    rows = tuple(range(samples, x.ndim - 1))
    shape = (*x.shape[:samples], *[1] * len(rows), x.shape[-1])
    scale, shift = (broadcast_over_batch(w, shape, x, samples).squeeze(rows) for w in weights)
    return _ada_layer_norm(x, scale, shift, spec=spec, row_rank=len(rows))
