"""Finding the runs of elementwise nodes after a value, and before one."""

import heapq
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from rlx_jax.ir.equations import KernelPrimitive
from rlx_jax.passes.fusions.chain_steps import Input
from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.graph import Node, Value
from rlx_jax.passes.matcher.layouts import Shape
from rlx_jax.passes.matcher.rewrites import Operand, is_pinned
from rlx_jax.passes.matcher.table import Neighbours
from rlx_jax.passes.matcher.terms import is_cast, is_float

_LONGEST = 32  # Steps in a chain. Each prefix is a candidate, so the search is quadratic in this.


def may_join(node: Node, neighbours: Neighbours) -> bool:
    """Returns whether the table lets a node join a chain, and a chain could run it."""
    if not neighbours.may_take_in(node) or node.eqn.effects or len(node.outputs) != 1:
        return False
    if not isinstance(node.eqn.primitive, KernelPrimitive):
        return True
    # A kernel in a chain runs as its common body, which it must have and the policy must allow.
    call = node.call
    if not call or is_pinned(call) or call.kernel.missing_common("forward"):
        return False
    if any(jnp.issubdtype(value.aval.dtype, jax.dtypes.extended) for value in node.inputs):
        return False
    is_forced = call.scope.config.policy == "force_native" and call.kernel.natives
    return not is_forced and not getattr(call.attrs.get("options"), "packed", None)


def runs_after(start: Value, neighbours: Neighbours) -> Iterator[list[Node]]:
    """Yields ever longer runs of nodes that use `start`, of which only the last result is read.

    Nodes are taken in program order. A run is complete whenever no reader is left waiting, which
    lets it hold branches that meet again, as in `x * sigmoid(x)`.
    """
    members: list[Node] = []
    pending, queued, value = [], set(), start
    while not value.is_result and len(members) < _LONGEST:
        for user in set(value.users) - queued:
            queued.add(user)
            heapq.heappush(pending, (user.position, user))
        if not pending:
            return
        node = heapq.heappop(pending)[1]
        if not may_join(node, neighbours) or node.outputs[0].aval.shape != start.aval.shape:
            return
        members.append(node)
        value = node.outputs[0]
        if not pending:
            yield list(members)


def run_before(reader: Node, value: Value, neighbours: Neighbours) -> list[Node]:
    """Returns the nodes that exist only to make `value` for `reader`, in program order.

    They are taken from the last one backwards, so each suffix of the list is such a run too.
    """
    members, shape = {reader: None}, value.aval.shape
    pending = [(-value.node.position, value.node)] if value.node else []
    seen = {value.node}
    while pending and len(members) <= _LONGEST:
        node = heapq.heappop(pending)[1]
        result = node.outputs[0]
        is_private = not result.is_result and all(user in members for user in result.users)
        if not is_private or result.known or not may_join(node, neighbours):
            continue
        if result.aval.shape == shape:
            members[node] = None
            for source in {value.node for value in node.inputs if value.node} - seen:
                seen.add(source)
                heapq.heappush(pending, (-source.position, source))
    return list(members)[:0:-1]


def suits_kernel(members: Sequence[Node], value: Value) -> bool:
    """Returns whether a run does more than cast, in dtypes no wider than its kernel's."""
    widest = max(4, value.aval.dtype.itemsize)
    values = (v for node in members for v in (*node.inputs, *node.outputs))
    is_narrow = all(v.aval.dtype.itemsize <= widest for v in values)
    return is_narrow and is_float(members[-1].outputs[0]) and not all(map(is_cast, members))


def side_operands(
    inputs: Sequence[Input], members: Sequence[Node], shape: Shape, neighbours: Neighbours
) -> list[Operand] | None:
    """Returns a chain's side inputs as vectors and whole arrays, if a kernel can read them all.

    It is None if the kernel would need an array in memory that XLA would never have stored. That
    does not count against a chain with a custom op, whose own operands are stored anyway.
    """
    operands, has_kernel = [], any(node.call for node in members)
    for item in inputs:
        t = item.term
        if not is_float(t.value):
            return None
        if not t.varies((math.prod(shape[:-1]), shape[-1])):
            operands.append(Operand(t.along([(shape[-1], 1)]), shape[-1:], item.dtype))
            continue
        is_as_stored = t.layout == layouts.whole(t.size) and t.dtype == item.dtype
        if not has_kernel and (not is_as_stored or neighbours.is_fused_by_xla(t.value.node)):
            return None
        operands.append(Operand(t, shape, item.dtype))
    return operands


def describe(members: Sequence[Node]) -> str:
    """Returns the names of a run's operations, once each, for `explain`."""
    return ", ".join(dict.fromkeys(node.name for node in members))
