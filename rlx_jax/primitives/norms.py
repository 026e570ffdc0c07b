"""RMS, layer and group normalisation."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from rlx_jax.core import checks
from rlx_jax.core.autodiff import WithResiduals
from rlx_jax.core.kernel import Kernel
from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.lowering.common import group_norm as common_group_norm
from rlx_jax.lowering.common import plain, row_norm
from rlx_jax.lowering.common.numerics import NORM_ACTIVATIONS
from rlx_jax.lowering.natives import llvm, mosaic_gpu, mosaic_tpu, triton, xla_cpu
from rlx_jax.policy.options import checked_options


def row_norm_options(*, spec: row_norm.RowNorm, **shapes: int) -> dict[str, object]:
    """Returns the public options of any row norm. Its other attributes follow from the shapes."""
    return {
        "rms": not spec.center,
        "epsilon": spec.epsilon,
        "dtype": spec.dtype,
        "scale_offset": spec.scale_offset,
    }


def _row_norm_kernel(kind: OpKind, statistics: str, *backward_kinds: OpKind) -> Kernel:
    """Returns a norm over the last axis, which saves only these statistics of each row."""
    return Kernel(
        kind,
        f"... features, features, features -> ... features | {statistics}",
        forward=row_norm.forward,
        autodiff=WithResiduals(row_norm.backward),
        natives=(
            llvm.row_norm,
            xla_cpu.row_norm,
            triton.row_norm,
            mosaic_gpu.row_norm,
            mosaic_tpu.row_norm,
        ),
        absorbs=OpCaps.ELEMENTWISE,
        recompute=row_norm.recompute,
        public_options=row_norm_options,
        backward_kinds=backward_kinds,
        decomposed=plain.row_norm,
    )


RMS_NORM = _row_norm_kernel(
    OpKind.RMS_NORM,
    "...",
    OpKind.RMS_NORM_BACKWARD_INPUT,
    OpKind.RMS_NORM_BACKWARD_GAMMA,
    OpKind.RMS_NORM_BACKWARD_BETA,
)
LAYER_NORM = _row_norm_kernel(
    OpKind.LAYER_NORM,
    "..., ...",
    OpKind.LAYER_NORM_BACKWARD_INPUT,
    OpKind.LAYER_NORM_BACKWARD_GAMMA,
)


def _group_norm_signature(*, spec: common_group_norm.GroupNorm) -> str:
    # The statistics span pixels and channels, so only the batch may be sharded.
    image = " ".join(["...", *(f"pixels{axis}" for axis in range(spec.spatial_rank)), "channels"])
    moments = ", ... groups, ... groups" * spec.returns_moments
    return f"{image}, channels, channels -> {image}{moments} | ... groups, ... groups"


def _group_norm_options(*, spec: common_group_norm.GroupNorm) -> dict[str, object]:
    options: dict[str, object] = {
        "num_groups": spec.groups,
        "spatial_axes": spec.spatial_rank,
        "activation": spec.activation,
        "epsilon": spec.epsilon,
        "dtype": spec.dtype,
    }
    return {**options, "moments": True} if spec.returns_moments else options


GROUP_NORM = Kernel(
    OpKind.GROUP_NORM,
    _group_norm_signature,
    forward=common_group_norm.forward,
    autodiff=WithResiduals(common_group_norm.backward),
    natives=(
        llvm.group_norm,
        xla_cpu.group_norm,
        triton.group_norm,
        mosaic_gpu.group_norm,
        mosaic_tpu.group_norm,
    ),
    absorbs=OpCaps.ELEMENTWISE,
    recompute=common_group_norm.recompute,
    public_options=_group_norm_options,
    backward_kinds=(
        OpKind.GROUP_NORM_BACKWARD_INPUT,
        OpKind.GROUP_NORM_BACKWARD_GAMMA,
        OpKind.GROUP_NORM_BACKWARD_BETA,
    ),
    decomposed=plain.group_norm,
)


def _weights(
    op: str, x: Array, scale: ArrayLike | None, bias: ArrayLike | None
) -> tuple[Array | None, Array | None]:
    features = x.shape[-1]
    return checks.weight(op, "scale", scale, features), checks.weight(op, "bias", bias, features)


def _settings(op: str, x: Array, epsilon: float, dtype: DTypeLike | None) -> dict[str, Any]:
    """Checks and returns the options that every norm has."""
    return {
        "epsilon": checks.number(op, "epsilon", epsilon, least=0),
        "dtype": checks.result_dtype(op, dtype, x),
    }


@checked_options
def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    dtype: DTypeLike | None = None,
) -> Array:
    """Applies root-mean-square normalisation over the last axis.

    It is `x / sqrt(mean(x²) + epsilon) * (scale + scale_offset) + bias` ([Zhang and Sennrich,
    2019](https://arxiv.org/abs/1910.07467)).

    All arithmetic is in float32 or wider, and the result is rounded once.

    Args:
        x: Floating-point, `[..., features]`.
        scale: `[features]`, or None for no scaling.
        bias: `[features]`, or None.
        epsilon: Added to the mean square.
        scale_offset: Added to `scale` after widening; Gemma uses 1. It needs a `scale`.
        dtype: The dtype of the result. The default is that of `x`.

    Returns:
        The normalised array, of the shape of `x`.

    Raises:
        TypeError: If an array is not floating-point.
        ValueError: If a weight is not `[features]`, or `scale_offset` is given with no `scale`.

    Examples:
        >>> rms_norm(jnp.array([3.0, -3.0]), jnp.array([1.0, 2.0])).round(3).tolist()
        [1.0, -2.0]
    """
    op = "rms_norm"
    x = checks.floating(op, "x", x, least_rank=1)
    offset = checks.number(op, "scale_offset", scale_offset)
    if offset and scale is None:
        raise ValueError(
            f"{op}: scale_offset is added to scale, but got scale_offset={offset} and no scale. "
            "Pass a scale, or leave scale_offset out."
        )
    spec = row_norm.RowNorm(center=False, scale_offset=offset, **_settings(op, x, epsilon, dtype))
    return RMS_NORM(x, *_weights(op, x, scale, bias), spec=spec)


@checked_options
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    dtype: DTypeLike | None = None,
) -> Array:
    """Applies layer normalisation over the last axis.

    It is `(x - mean) / sqrt(variance + epsilon) * scale + bias` ([Ba et al.,
    2016](https://arxiv.org/abs/1607.06450)).

    All arithmetic is in float32 or wider, and the result is rounded once. The variance is the
    biased one, and stays accurate when the mean is far larger than the spread.

    Args:
        x: Floating-point, `[..., features]`.
        scale: `[features]`, or None for no scaling.
        bias: `[features]`, or None.
        epsilon: Added to the variance.
        dtype: The dtype of the result. The default is that of `x`.

    Returns:
        The normalised array, of the shape of `x`.

    Raises:
        TypeError: If an array is not floating-point.
        ValueError: If a weight is not `[features]`.

    Examples:
        >>> layer_norm(jnp.array([10000.0, 10002.0])).round(3).tolist()
        [-1.0, 1.0]
    """
    op = "layer_norm"
    x = checks.floating(op, "x", x, least_rank=1)
    spec = row_norm.RowNorm(center=True, **_settings(op, x, epsilon, dtype))
    return LAYER_NORM(x, *_weights(op, x, scale, bias), spec=spec)


@checked_options
def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    num_groups: int = 32,
    epsilon: float = 1e-6,
    activation: str | None = None,
    channel_axis: int = -1,
    dtype: DTypeLike | None = None,
) -> Array:
    """Applies group normalisation, and optionally an activation, in one kernel.

    It is `activation((x - mean) / sqrt(variance + epsilon) * scale + bias)` ([Wu and He,
    2018](https://arxiv.org/abs/1803.08494)).

    Each sample has a mean and a biased variance for each run of adjacent channels, over all its
    pixels. All arithmetic is in float32 or wider, and the result is rounded once.

    Args:
        x: Floating-point, `[batch, ..., channels]`, with any number of spatial axes.
        scale: `[channels]`, or None for no scaling.
        bias: `[channels]`, or None.
        num_groups: The number of groups, which must divide the number of channels.
        epsilon: Added to the variance.
        activation: None, `"silu"`, `"relu"` or `"gelu"` (the tanh form, as `jax.nn.gelu`).
        channel_axis: The axis of the channels. Use 1 for NCHW, at the cost of two transposes.
        dtype: The dtype of the result. The default is that of `x`.

    Returns:
        The normalised array, of the shape of `x`.

    Raises:
        TypeError: If an array is not floating-point.
        ValueError: If a weight is not `[channels]`, or `num_groups` does not divide the channels.

    Examples:
        >>> group_norm(jnp.array([[1.0, 3.0, 10.0, 20.0]]), num_groups=2).round(3).tolist()
        [[-1.0, 1.0, -1.0, 1.0]]
    """
    op = "group_norm"
    x = checks.floating(op, "x", x, least_rank=2)
    axis = checks.channel_axis(op, channel_axis, x)
    groups = num_groups
    if groups < 1 or x.shape[axis] % groups:
        raise ValueError(
            f"{op}: num_groups must be a positive divisor of the number of channels, but got "
            f"{groups} for {x.shape[axis]} channels (axis {channel_axis} of {x.shape}). "
            "Change num_groups, or set channel_axis."
        )
    activation = checks.activation(op, activation, NORM_ACTIVATIONS)
    x = jnp.moveaxis(x, axis, -1)
    spec = common_group_norm.GroupNorm(
        groups, x.ndim - 2, activation, **_settings(op, x, epsilon, dtype)
    )
    return jnp.moveaxis(GROUP_NORM(x, *_weights(op, x, scale, bias), spec=spec), -1, axis)
