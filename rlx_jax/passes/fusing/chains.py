"""Finding runs of steps that the table lets fuse, and turning one into a `Chain`."""

import dataclasses
import heapq
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rlx_jax.ir.equations import KernelPrimitive, caps_of
from rlx_jax.ir.kinds import OpCaps
from rlx_jax.lowering.common.chains import Chain, Constant, Step
from rlx_jax.passes.fusing.on_chip import Body, Bound, widened
from rlx_jax.passes.matching import layouts
from rlx_jax.passes.matching.graph import Node, Value
from rlx_jax.passes.matching.rewrites import is_pinned
from rlx_jax.passes.matching.terms import Term, scalar, term
from rlx_jax.policy.config import DispatchConfig, Scope, in_scope
from rlx_jax.primitives.call import Call
from rlx_jax.primitives.factory import apply

_LONGEST = 32
_APART = OpCaps.FUSION_BOUNDARY | OpCaps.NONDETERMINISTIC


def may_join(node: Node, flag: OpCaps) -> bool:
    """Whether a node has `flag`, and nothing keeps it out of a chain."""
    caps = OpCaps.ELEMENTWISE if node.op == "relu" else caps_of(node.eqn)
    if flag not in caps or caps & _APART or node.eqn.effects or len(node.outputs) != 1:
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


def runs(start: Value) -> Iterator[list[Node]]:
    """Ever longer sets of ELEMENTWISE nodes that use `start`, with only their last result read."""
    members: list[Node] = []
    pending, queued, value = [], set(), start
    while not value.is_result and len(members) < _LONGEST:
        for user in set(value.users) - queued:
            queued.add(user)
            heapq.heappush(pending, (user.position, user))
        if not pending:
            return
        node = heapq.heappop(pending)[1]
        if not may_join(node, OpCaps.ELEMENTWISE) or node.outputs[0].aval.shape != start.aval.shape:
            return
        members.append(node)
        value = node.outputs[0]
        if not pending:
            yield list(members)


@dataclasses.dataclass(frozen=True)
class Input:
    """What a chain reads from outside, and in which dtype."""

    term: Term
    dtype: Any


def chain_of(members: Sequence[Node], first: Value | None = None) -> tuple[Chain, list[Input]]:
    """The chain of ELEMENTWISE nodes, and its inputs after `first`."""
    shape, made = members[-1].outputs[0].aval.shape, [node.outputs[0] for node in members]
    leading = [first] if first else []

    def source(value: Value) -> Any:
        if value is first or value in made:
            return value
        if scalar(value) is not None and value.known and value.known.array is not None:
            return Constant.of(value.known.array.flat[0], value.aval.dtype)
        return Input(term(value, layouts.broadcast(value.aval.shape, shape)), value.aval.dtype)

    sources = [list(map(source, node.inputs)) for node in members]
    inputs = list(dict.fromkeys(s for each in sources for s in each if isinstance(s, Input)))
    order = [*leading, *inputs, *made]
    steps = [
        step_of(node, tuple(s if isinstance(s, Constant) else order.index(s) for s in each))
        for node, each in zip(members, sources, strict=True)
    ]
    return Chain(tuple(steps), made[-1].aval.dtype), inputs


def step_of(node: Node, operands: tuple[int | Constant, ...]) -> Step:
    if node.op == "relu":
        return Step(jax.nn.relu, jax.nn.relu, operands)
    if call := node.call:
        types = tuple(jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in node.inputs)
        has_users_backward = call.kernel.has_users_backward(call.attrs)
        return Step(_Kernel(call, types), Body(call, types), operands, has_users_backward)
    return Step(Bound.of(node.eqn), widened(node.eqn), operands)


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """Keeps the kernel's derivatives, and lowers it to what XLA can fuse with the other steps."""

    call: Call
    types: tuple[jax.ShapeDtypeStruct, ...]

    def __call__(self, *operands: Array) -> Array:
        rank = max(own.ndim for own in self.types)
        if OpCaps.ELEMENTWISE in self.call.kernel.caps:
            if operands[0].ndim > rank:
                return jax.vmap(self)(*operands)
            operands = tuple(map(_unbroadcast, operands, self.types))
        is_common = self.call.scope.config.policy == "force_common"
        config = DispatchConfig("force_common" if is_common else "prefer_native")
        with in_scope(Scope(config, only="xla_cpu")):
            return apply(self.call.kernel, *self.call.operands(operands), **self.call.attrs)


def _unbroadcast(array: Array, own: jax.ShapeDtypeStruct) -> Array:
    """A chain broadcasts every value, and a user's functions may rely on an input's own shape."""
    kept = (slice(1) if size == 1 else slice(None) for size in own.shape)
    return array[(*[0] * (array.ndim - own.ndim), *kept)]
