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
from rlx_jax.lowering.natives import llvm, triton
from rlx_jax.policy.options import checked_options

_swiglu = Kernel(
    OpKind.FUSED_SWIGLU,
    "... features*, ... features* -> ... features*",
    forward=common.forward,
    autodiff=WithResiduals(common.backward),
    natives=(llvm.swiglu, triton.swiglu),
    absorbs=OpCaps.ELEMENTWISE,
    recompute=common.recompute,
    alias="swiglu",
)


@checked_options
def swiglu(gate: ArrayLike, up: ArrayLike) -> Array:
    """`silu(gate) * up`, computed in float32 or wider and rounded once, to the dtype of `gate`.

    The two broadcast together. The backward keeps nothing but the operands.

    >>> swiglu(jnp.array([0.0, 100.0]), jnp.array([5.0, 2.0])).tolist()
    [0.0, 200.0]
    """
    op = "swiglu"
    arrays = {name: checks.floating(op, name, a) for name, a in (("gate", gate), ("up", up))}
    gate, up = checks.broadcast_together(op, arrays, "Project both to the same width.")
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
    """`x + gate * y`, computed in float32 or wider and rounded once, to the dtype of `x`.

    `y` has the shape of `x`, and `gate` broadcasts to it: typically `[batch, 1, features]`.

    >>> gated_residual(jnp.ones(2), jnp.array([1.0, 2.0]), 0.5).tolist()
    [1.5, 2.0]
    """
    sizes = Sizes("gated_residual")
    x, y = sizes.real("x", x, "... D"), sizes.real("y", y, "... D")
    gate = checks.floating(sizes.op, "gate", gate)
    checks.broadcasts(sizes.op, "gate", gate, x.shape)
    return _gated_residual(x, y, gate[(None,) * (x.ndim - gate.ndim)], rank=x.ndim)
