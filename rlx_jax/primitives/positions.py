"""Position embeddings."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.autodiff import WithResiduals
from rlx_jax.core.kernel import Kernel
from rlx_jax.core.sharding import broadcast_over_batch
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common import rope as common
from rlx_jax.lowering.common import rotation
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.natives import llvm, mosaic_gpu, triton
from rlx_jax.policy.options import checked_options

# The kernel takes the angles' cosines and sines. JAX differentiates those, so frequencies can be
# learnt.
_rope = Kernel(
    OpKind.ROPE,
    "... heads* size, ... pairs, ... pairs -> ... heads* size",
    forward=common.forward,
    autodiff=WithResiduals(common.backward),
    natives=(llvm.rope, mosaic_gpu.rope, triton.rope),
    backward_kinds=(OpKind.ROPE_BACKWARD,),
)


def _rotation_signature(*, spec: rotation.Rotation) -> str:
    # Every axis has a name, so that the tables may have size 1 along any of them.
    rows = " ".join(f"rows{axis}*" for axis in range(spec.rank - 1))
    return f"{rows} size, {rows} width, {rows} width -> {rows} size"


def _rotation_options(*, spec: rotation.Rotation) -> dict[str, object]:
    return {"interleaved": spec.interleaved, "rotary_dim": spec.rotary_dim, "dtype": spec.dtype}


ROTATION = Kernel(
    OpKind.ROPE,
    _rotation_signature,
    forward=rotation.forward,
    autodiff=WithResiduals(rotation.backward),
    natives=(llvm.rotation,),
    public_options=_rotation_options,
    is_public=False,
    backward_kinds=(OpKind.ROPE_BACKWARD,),
)
"""The form of `rope` that `fuse` raises plain code to, which takes that code's own tables."""


@checked_options
def rope(
    x: ArrayLike,
    positions: ArrayLike | None = None,
    *,
    theta: float | None = 10000.0,
    frequencies: ArrayLike | None = None,
    interleaved: bool = False,
    rotary_dim: int | None = None,
) -> Array:
    """Applies rotary position embedding (RoPE) to queries or keys.

    It turns pair `i` of each head's features by the angle `position * frequencies[i]` ([Su et al.,
    2021](https://arxiv.org/abs/2104.09864)).

    Angles and arithmetic are in float32 or wider.

    Args:
        x: Floating-point, `[batch, length, heads, size]`.
        positions: `[length]` or `[batch, length]`. The default counts from 0.
        theta: Sets the default frequencies, `theta ** (-2 * i / rotary_dim)`.
        frequencies: `[rotary_dim / 2]`, in radians a position. They may be learnt.
        interleaved: Pairs features `(2i, 2i + 1)`, as GPT-J does. The default pairs
            `(i, i + rotary_dim / 2)`, as Llama does.
        rotary_dim: How many leading features turn. The default is twice the number of
            `frequencies`, or else all of them.

    Returns:
        An array of the shape and dtype of `x`.

    Raises:
        ValueError: If `x` does not have four axes, or `rotary_dim` is odd or exceeds the head size.

    Examples:
        >>> rope(jnp.array([[[[1.0, 0.0]]]]), jnp.array([jnp.pi / 2])).round(3).ravel().tolist()[1]
        1.0
    """
    op = "rope"
    x = checks.floating(op, "x", x)
    if x.ndim != 4:
        raise ValueError(
            f"{op}: x must be [batch, length, heads, size], but has shape {x.shape}. Split the "
            "heads out, or add a batch axis with x[None]."
        )
    if frequencies is not None:
        frequencies = checks.floating(op, "frequencies", frequencies, least_rank=1)
    if rotary_dim is None:
        rotary_dim = x.shape[-1] if frequencies is None else 2 * frequencies.shape[-1]
    if rotary_dim % 2 or not 0 < rotary_dim <= x.shape[-1]:
        raise ValueError(
            f"{op}: rotary_dim must be even, positive and at most the head size {x.shape[-1]}, but "
            f"is {rotary_dim}. Set rotary_dim to the number of features that turn."
        )
    if frequencies is None:
        base = checks.number(op, "theta", theta, least=float(np.finfo(np.float32).tiny))
        # NumPy takes the powers in float64, so each frequency is rounded only once.
        frequencies = jnp.asarray(
            base ** (-np.arange(0, rotary_dim, 2) / rotary_dim), accumulator(x)
        )
    if frequencies.shape != (rotary_dim // 2,):
        raise ValueError(
            f"{op}: frequencies must have one entry for each pair, shape ({rotary_dim // 2},), but "
            f"have shape {frequencies.shape}. Leave rotary_dim out to derive it from them."
        )
    positions = jnp.arange(x.shape[1]) if positions is None else jnp.asarray(positions)
    if positions.shape[-1:] != x.shape[1:2]:
        raise ValueError(
            f"{op}: positions must be [length] or [batch, length], with length {x.shape[1]}, but "
            f"have shape {positions.shape}. For an offset, pass offset + jnp.arange(length)."
        )
    checks.broadcasts(op, "positions", positions, x.shape[:2])
    wide = accumulator(x, frequencies)
    with jax.numpy_rank_promotion("allow"):
        angles = positions.astype(wide)[..., None] * frequencies.astype(wide)
    cos, sin = (
        broadcast_over_batch(f(angles), (*x.shape[:2], rotary_dim // 2), x, 2)
        for f in (jnp.cos, jnp.sin)
    )
    return _rope(x, cos, sin, interleaved=interleaved)
