"""Offers each scan to the matchers of the recurrences that have a kernel."""

from collections.abc import Iterator

import numpy as np

from rlx_jax.ir.kinds import OpCaps
from rlx_jax.passes.matcher.graph import Node
from rlx_jax.passes.matcher.rewrites import Miss, Rewrite, attempt
from rlx_jax.passes.matcher.table import pattern
from rlx_jax.passes.patterns.scans import delta_rule, mamba
from rlx_jax.passes.patterns.scans.loops import Loop
from rlx_jax.passes.patterns.scans.steps import readings

_LONGEST = 96  # One step has about 20 equations, and the body of a scan over layers has hundreds.


@pattern(starts_from=OpCaps.NESTED_BODY, may_contain=OpCaps.BLAS)
def match(node: Node) -> Iterator[Rewrite | Miss | None]:
    if node.op != "scan" or len(node.eqn.params["jaxpr"].jaxpr.eqns) > _LONGEST:
        return
    length = node.eqn.params["length"]
    if not isinstance(length, int | np.integer) or length < 2:
        return
    for step in readings(Loop(node)):
        yield attempt(delta_rule.rewrite, step) or (
            attempt(mamba.rewrite, step) if mamba.resembles(step) else None
        )
