"""Showing checkpoint policies the matmul inside a kernel that `fuse` formed.

Policies such as `dots_saveable` look for `dot_general`. Without this rule, fusing a function would
make its backward repeat the matmuls that the user asked to keep.
"""

from collections.abc import Callable, Sequence

import jax
from jax import lax
from jax.ad_checkpoint import Recompute
from jax.extend.core import JaxprEqn, Var

from rlx_jax.ir.shapes import aval_of
from rlx_jax.lowering.common.chains import Chain
from rlx_jax.lowering.common.numerics import accumulator, activate


def split_matmul(
    policy: Callable[..., object], unknown: Sequence[bool], staged: Sequence[bool], eqn: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Var]]:
    """Follows JAX's rule for any primitive, but also asks the policy about the matmul inside.

    It returns the equations of the forward and of the backward, which results are unknown in the
    first, which are made in the second, and the values that the first must save.
    """
    count, call = len(eqn.outvars), eqn.params["call"]
    missing = [v for v, on in zip(eqn.invars, staged, strict=True) if isinstance(v, Var) and not on]
    if any(unknown):
        return None, eqn, [True] * count, [True] * count, missing
    avals = list(map(aval_of, eqn.invars))
    if _saves(policy(eqn.primitive, *avals, **eqn.params)):
        return eqn, None, [False] * count, [False] * count, []
    # The policy is shown the `dot_general` that the plain code had.
    parameters = {
        "dimension_numbers": call.attrs["linear_map"].dimension_numbers(
            avals[0].ndim - len(call.vmaps)
        ),
        "precision": None,
        "preferred_element_type": avals[0].dtype,
        "out_sharding": None,
    }
    if not (call.scope.implicit and _saves(policy(lax.dot_general_p, *avals[:2], **parameters))):
        return eqn, eqn, [False] * count, [True] * count, missing
    if count == 1:  # It has no residual, so saving its result costs what saving the matmul's did.
        return eqn, None, [False], [False], []
    # As in plain code, what goes into the activation is saved, and what comes out is made again.
    (y, z), epilogue = eqn.outvars, call.attrs.get("epilogue")
    sides = eqn.invars[len(eqn.invars) - (epilogue.side_count if epilogue else 0) :]
    finish = _finish(epilogue or call.attrs["activation"])
    for mapped in call.vmaps:
        axes = [0 if on else None for on in mapped[len(mapped) - len(sides) :]]
        finish = jax.vmap(finish, (0, *axes))
    with eqn.ctx.manager:
        (again,) = jax.make_jaxpr(jax.jit(finish))(z.aval, *(s.aval for s in sides)).jaxpr.eqns
    saved = [z, *(side for side in dict.fromkeys(missing) if any(side is s for s in sides))]
    return eqn, again.replace(invars=[z, *sides], outvars=[y]), [False] * 2, [True] * 2, saved


def _saves(verdict: object) -> bool:
    """Offloading counts as saving: these kernels stay whole only on a CPU."""
    return verdict is not Recompute and bool(verdict)


def _finish(activation: Chain | str) -> Callable[..., jax.Array]:
    if isinstance(activation, Chain):
        return activation
    return lambda z: activate(activation, z.astype(accumulator(z))).astype(z.dtype)
