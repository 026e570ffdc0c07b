"""A row norm takes in the elementwise steps before it, so that its input is never stored.

It reads each row once, so it runs them once. A matmul or a group norm reads its input several
times and would repeat them, which is why those take no prologue.
"""

from collections.abc import Iterator

from rlx_jax.core.chained_kernel import ChainedKernel
from rlx_jax.ir.kinds import OpCaps
from rlx_jax.passes.fusions import chains
from rlx_jax.passes.fusions.chain_steps import chain_of
from rlx_jax.passes.fusions.epilogues import call_with_chains
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.graph import Node
from rlx_jax.passes.matcher.rewrites import Operand, Rewrite
from rlx_jax.passes.matcher.table import Neighbours, chain_pattern
from rlx_jax.passes.matcher.terms import is_float
from rlx_jax.primitives.norms import LAYER_NORM, RMS_NORM


@chain_pattern(takes_in=OpCaps.ELEMENTWISE)
def match(node: Node, neighbours: Neighbours) -> Iterator[Rewrite]:
    if not (call := node.call) or "prologue" in call.attrs:
        return
    kernel = call.kernel.host if isinstance(call.kernel, ChainedKernel) else call.kernel
    x, *others = call.operands(node.inputs)
    if kernel not in (RMS_NORM, LAYER_NORM) or not x or not is_float(x) or x in others:
        return
    run, shape = chains.run_before(node, x, neighbours), x.aval.shape
    for members in (run[start:] for start in range(len(run))):
        chain, inputs = chain_of(members)
        if not inputs or not chains.suits_kernel(members, x):
            continue
        # The first input is stored in the place of `x`, so it need not be in memory already.
        first, sides = inputs[0], chains.side_operands(inputs[1:], members, shape, neighbours)
        if sides is None or layouts.repeats(first.term.layout) or not is_float(first.term.value):
            continue
        reason = f"fused with a prologue of {chains.describe(members)}"
        yield Rewrite(
            node,
            call_with_chains,
            [Operand(first.term, shape, first.dtype), *others[:2], *sides, *others[2:]],
            {"kernel": kernel, **call.attrs, "prologue": chain},
            Mark("fused", kernel.kind, reason),
            host=node,
            keeps_steps=True,
        )
