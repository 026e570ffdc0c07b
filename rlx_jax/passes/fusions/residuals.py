"""A norm takes in the sum before it, and hands that on to whoever else reads it.

This matches `norm(x + residual)` for an RMS or layer norm kernel. In a pre-norm block the sum is
also the next residual, so the new kernel returns it and its other readers get that.
"""

from collections.abc import Iterator

import jax.numpy as jnp

from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.graph import Node
from rlx_jax.passes.matcher.rewrites import Operand, Rewrite, is_pinned
from rlx_jax.passes.matcher.table import pattern
from rlx_jax.passes.matcher.terms import is_float, term
from rlx_jax.primitives.norm_variants import summing_norm
from rlx_jax.primitives.norms import LAYER_NORM, RMS_NORM

_KINDS = {RMS_NORM: OpKind.FUSED_RESIDUAL_RMS_NORM, LAYER_NORM: OpKind.FUSED_RESIDUAL_LN}


@pattern(takes_in=OpCaps.ELEMENTWISE)
def match(node: Node) -> Iterator[Rewrite]:
    call = node.call
    if not call or call.kernel not in _KINDS or is_pinned(call) or not is_float(node.inputs[0]):
        return
    total, shape = term(node.inputs[0]), node.inputs[0].aval.shape
    # The kernel's second result stands for the sum, so the norm must read exactly that: with no
    # rounding or `stop_gradient` in between, and in its own order.
    if total.op != "add" or total.inner != total or total.layout != layouts.whole(total.size):
        return
    if any(layouts.repeats(addend.layout) for addend in total.args):
        return  # XLA adds a bias without ever storing it at full size.
    # The kernel sums in the wider of its operands' dtypes. Only a sum wider than that needs casts.
    is_same = jnp.result_type(*(addend.dtype for addend in total.args)) == total.dtype
    addends = [Operand(addend, shape, None if is_same else total.dtype) for addend in total.args]
    mark = Mark("fused", _KINDS[call.kernel], "fused with the sum before it")
    operands = [*addends, *call.operands(node.inputs)[1:]]
    yield Rewrite(node, summing_norm, operands, call.attrs, mark, host=node, also=[total.value])
