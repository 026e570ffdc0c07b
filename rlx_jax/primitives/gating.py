"""Gated activations and residuals."""

from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.autodiff import WithResiduals
from rlx_jax.core.kernel import Kernel
from rlx_jax.core.sizes import Sizes
from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.lowering.common import swiglu as common
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.natives import llvm, mosaic_gpu, triton
from rlx_jax.policy.options import checked_options

# The signature has no residuals: the backward forms the sigmoid again from the operands.
_swiglu = Kernel(
    OpKind.FUSED_SWIGLU,
    "... features*, ... features* -> ... features*",
    forward=common.forward,
    autodiff=WithResiduals(common.backward),
    natives=(llvm.swiglu, mosaic_gpu.swiglu, triton.swiglu),
    absorbs=OpCaps.ELEMENTWISE,
    recompute=common.recompute,
    alias="swiglu",
)


@checked_options
def swiglu(gate: ArrayLike, up: ArrayLike) -> Array:
    """Computes the SwiGLU activation, `silu(gate) * up`.

    It comes from [Shazeer, 2020](https://arxiv.org/abs/2002.05202). Arithmetic is in float32 or
    wider, and the result is rounded once. The backward keeps nothing but the operands.

    Args:
        gate: Floating-point.
        up: Floating-point, and broadcasts with `gate`.

    Returns:
        An array of the shape that the two broadcast to, in the dtype of `gate`.

    Examples:
        >>> swiglu(jnp.array([0.0, 100.0]), jnp.array([5.0, 2.0])).tolist()
        [0.0, 200.0]
    """
    op = "swiglu"
    arrays = {name: checks.floating(op, name, a) for name, a in (("gate", gate), ("up", up))}
    gate, up = checks.broadcast_together(op, arrays, "Project both to the same width.")
    # The signature needs a feature axis, so scalars get one.
    return _swiglu(gate, up) if gate.ndim else _swiglu(gate[None], up[None])[0]


def _elementwise(*, rank: int) -> str:
    dims = " ".join(f"axis{axis}*" for axis in range(rank))
    return f"{dims}, {dims}, {dims} -> {dims}"


def _gated_sum(x: Array, y: Array, gate: Array, *, rank: int) -> Array:
    wide = accumulator(x, y, gate)
    return (x.astype(wide) + gate.astype(wide) * y.astype(wide)).astype(x.dtype)


_gated_residual = Kernel(OpKind.GATED_RESIDUAL, _elementwise, forward=_gated_sum)


@checked_options
def gated_residual(x: ArrayLike, y: ArrayLike, gate: ArrayLike) -> Array:
    """Adds a gated branch to a residual stream: `x + gate * y`.

    Diffusion transformers end each sublayer so ([Peebles and Xie,
    2023](https://arxiv.org/abs/2212.09748)). Arithmetic is in float32 or wider, and the result is
    rounded once.

    Args:
        x: Floating-point, `[..., features]`.
        y: The branch, of the shape of `x`.
        gate: Broadcasts to `x`; typically `[batch, 1, features]`.

    Returns:
        An array of the shape and dtype of `x`.

    Examples:
        >>> gated_residual(jnp.ones(2), jnp.array([1.0, 2.0]), 0.5).tolist()
        [1.5, 2.0]
    """
    sizes = Sizes("gated_residual")
    x, y = sizes.real("x", x, "... D"), sizes.real("y", y, "... D")
    gate = checks.floating(sizes.op, "gate", gate)
    checks.broadcasts(sizes.op, "gate", gate, x.shape)
    return _gated_residual(x, y, gate[(None,) * (x.ndim - gate.ndim)], rank=x.ndim)
