"""Position embeddings."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.autodiff import FromParts, WithResiduals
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


def _rotate_axially(x: Array, *, grid: tuple[int, int, int], theta: float) -> Array:
    """Calls `rope`'s kernel on `[B, T, heads, size]`, for a grid of rows, columns and repeats."""
    size = x.shape[-1]
    frequencies = theta ** (-4 * np.arange(size // 4) / size)

    def table(f: np.ufunc) -> Array:
        # The angles are taken in float64, for one row and one column.
        rows, columns = (f(np.outer(np.arange(n), frequencies)) for n in grid[:2])
        halves = (
            jnp.broadcast_to(jnp.asarray(half, accumulator(x)), (*grid, size // 4))
            for half in (columns[:, None], rows[:, None, None])
        )
        whole = jnp.concatenate(list(halves), -1).reshape(-1, size // 2)
        return jnp.broadcast_to(whole, (*x.shape[:2], size // 2))

    return _rope(x, table(np.cos), table(np.sin), interleaved=True)


_axial_rope = Kernel(
    OpKind.AXIAL_ROPE_2D,
    "b* t heads* size -> b* t heads* size",
    forward=_rotate_axially,
    autodiff=FromParts(),
)


@checked_options
def axial_rope_2d(
    x: ArrayLike,
    *,
    end_x: int,
    end_y: int,
    num_heads: int | None = None,
    theta: float = 10000.0,
    repeat_factor: int = 1,
) -> Array:
    """Applies rotary position embedding to the tokens of an image, on `rope`'s kernel.

    Neighbouring features are the pairs. Pair `i` of a head's first half turns by
    `column · theta ** (-4i / size)`, and pair `i` of its second half by the same for the row
    ([Heo et al., 2024](https://arxiv.org/abs/2403.13298)).

    Args:
        x: `[B, T, heads, size]`, or `[B, T, heads · size]`. 4 must divide the size.
        end_x: The number of columns.
        end_y: The number of rows.
        num_heads: How many heads an `x` of three axes has. The default is one.
        theta: Sets the frequencies.
        repeat_factor: How many adjacent tokens share each place. The places go row by row, so `T`
            is `end_x · end_y · repeat_factor`.

    Returns:
        An array of the shape and dtype of `x`.

    Examples:
        >>> axial_rope_2d(jnp.ones((1, 2, 4)), end_x=2, end_y=1)[0, 1].astype("f2").tolist()
        [-0.30126953125, 1.3818359375, 1.0, 1.0]
    """
    op = "axial_rope_2d"
    x = checks.floating(op, "x", x, least_rank=3)
    heads = (
        (x.shape[2] if x.ndim > 3 else 1)
        if num_heads is None
        else checks.count(op, "num_heads", num_heads)
    )
    size = x.shape[3] if x.ndim > 3 else x.shape[2] // heads
    if x.shape[2:] not in ((heads, size), (heads * size,)) or size % 4 or not size:
        raise ValueError(
            f"{op}: x must be [B, T, heads, size] or [B, T, heads * size], where 4 divides the "
            f"size, but has shape {x.shape} for {heads} head(s). Set num_heads to match."
        )
    counts = {"end_y": end_y, "end_x": end_x, "repeat_factor": repeat_factor}
    grid = tuple(checks.count(op, *pair) for pair in counts.items())
    if x.shape[1] != math.prod(grid):
        raise ValueError(
            f"{op}: the number of tokens must be end_y * end_x * repeat_factor, but got {grid} for "
            f"shape {x.shape}. Leave out any token that has no place in the image."
        )
    base = checks.number(op, "theta", theta, least=float(np.finfo(np.float32).tiny))
    return _axial_rope(x.reshape(*x.shape[:2], heads, size), grid=grid, theta=base).reshape(x.shape)
