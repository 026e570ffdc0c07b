"""Gated activations."""

from jax import Array
from jax.typing import ArrayLike

from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common import swiglu as common
from rlx_jax.primitives import checks
from rlx_jax.primitives.declaration import Declaration
from rlx_jax.primitives.factory import define

_swiglu = define(
    Declaration(
        OpKind.FUSED_SWIGLU,
        "... features*, ... features* -> ... features*",
        common.forward,
        common.backward,
        {"triton": "swiglu"},
        alias="swiglu",
    )
)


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
