"""Finding runs of steps that the table lets fuse, and turning one into a `Chain`."""

import dataclasses
import functools
import heapq
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive

from rlx_jax.ir.equations import KernelPrimitive, caps_of
from rlx_jax.ir.kinds import OpCaps
from rlx_jax.ir.walk import walk
from rlx_jax.lowering.common.chains import Chain, Constant, Step, on_chip_dtype
from rlx_jax.passes.matching import layouts
from rlx_jax.passes.matching.graph import Node, Value
from rlx_jax.passes.matching.rewrites import is_pinned
from rlx_jax.passes.matching.terms import Term, is_cast, scalar, term
from rlx_jax.policy.config import DispatchConfig, Scope, in_scope
from rlx_jax.primitives.call import Call
from rlx_jax.primitives.factory import apply
from rlx_jax.primitives.programs import common_program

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
        if value.known and value.known.array is not None and scalar(value) is not None:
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
        return Step(_Kernel(call), _Body(call), operands)
    params: dict[str, Any] = node.eqn.params | (
        {"sharding": None} if "sharding" in node.eqn.params else {}
    )
    bound = _Bound(node.eqn.primitive, tuple(sorted(params.items())))
    if is_cast(node) or node.op == "stop_gradient":
        return Step(bound, _unchanged, operands)
    if node.op == "convert_element_type":
        wide = params | {"new_dtype": on_chip_dtype(params["new_dtype"])}
        return Step(bound, _Bound(node.eqn.primitive, tuple(sorted(wide.items()))), operands)
    return Step(bound, bound, operands)


@functools.lru_cache(maxsize=256)
def with_needs(chain: Chain, shape: tuple[int, ...], inputs: int) -> Chain:
    """The chain, knowing what a kernel must have to run it on that many float32 inputs."""
    closed = jax.make_jaxpr(chain.on_chip)(*[jax.ShapeDtypeStruct(shape, jnp.float32)] * inputs)
    needs = {"captured arrays"} if closed.consts else set()
    for visit in walk(closed):
        eqn: Any = visit.eqn
        needs.update(var.aval.dtype.name for var in eqn.outvars)
        if eqn.primitive.name not in ("jit", "custom_jvp_call"):
            needs.add(eqn.primitive.name)
        if any(atom.aval.shape not in ((), shape) for atom in eqn.invars):
            needs.add("arrays of other shapes")
        if getattr(eqn.params.get("jaxpr"), "consts", ()):
            needs.add("captured arrays")
    return dataclasses.replace(chain, needs=frozenset(needs))


def _unchanged(x: Array) -> Array:
    return x


@dataclasses.dataclass(frozen=True)
class _Bound:
    primitive: Primitive
    params: tuple[tuple[str, Any], ...]

    def __call__(self, *operands: Array) -> Array:
        return self.primitive.bind(*operands, **dict(self.params))


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """Keeps the kernel's derivatives, and lowers it to what XLA can fuse with the other steps."""

    call: Call

    def __call__(self, *operands: Array) -> Array:
        is_common = self.call.scope.config.policy == "force_common"
        config = DispatchConfig("force_common" if is_common else "prefer_native")
        with in_scope(Scope(config, only="xla_cpu")):
            return apply(self.call.kernel, *self.call.operands(operands), **self.call.attrs)


@dataclasses.dataclass(frozen=True)
class _Body:
    call: Call

    def __call__(self, *operands: Array) -> Array:
        return common_program(self.call)(*operands)[0]
