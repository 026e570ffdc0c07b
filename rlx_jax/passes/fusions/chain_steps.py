"""Turning nodes of a graph into the steps of a `Chain`."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.extend.core import Jaxpr, JaxprEqn, Primitive

from rlx_jax.core.call import Call
from rlx_jax.core.programs import common_program
from rlx_jax.ir.kinds import OpCaps
from rlx_jax.ir.shapes import aval_of
from rlx_jax.lowering.common.chains import Chain, Constant, Step
from rlx_jax.lowering.common.tile_functions import TileFunction, tile_dtype
from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.graph import JAX_ACTIVATIONS, Node, Value
from rlx_jax.passes.matcher.terms import Term, scalar, term
from rlx_jax.policy.config import DispatchConfig, Scope, in_scope

_WITHOUT_DERIVATIVE = ("stop_gradient", "sign", "floor", "ceil", "round")
"""JAX gives these a symbolic zero for a tangent, and so never transposes what feeds them."""


@dataclasses.dataclass(frozen=True)
class Input:
    """What a chain reads from outside, and in which dtype."""

    term: Term
    dtype: np.dtype


def chain_of(members: Sequence[Node], first: Value | None = None) -> tuple[Chain, list[Input]]:
    """Returns the chain of some elementwise nodes, and its inputs other than `first`.

    Without a `first`, the inputs that have the result's full size lead.
    """
    shape, made = members[-1].outputs[0].aval.shape, [node.outputs[0] for node in members]

    def source(value: Value) -> Value | Constant | Input:
        if value is first or value in made:
            return value
        if scalar(value) is not None and value.known and value.known.array is not None:
            return Constant.of(value.known.array.flat[0], value.aval.dtype)
        return Input(term(value, layouts.broadcast(value.aval.shape, shape)), value.aval.dtype)

    sources = [list(map(source, node.inputs)) for node in members]
    inputs = list(dict.fromkeys(s for each in sources for s in each if isinstance(s, Input)))
    if first is None:
        inputs.sort(key=lambda item: layouts.repeats(item.term.layout))
    leading = [first] if first else []
    order = [*leading, *inputs, *made]
    steps = [
        step_of(node, tuple(s if isinstance(s, Constant) else order.index(s) for s in each))
        for node, each in zip(members, sources, strict=True)
    ]
    dtypes = (*(value.aval.dtype for value in leading), *(item.dtype for item in inputs))
    return Chain(tuple(steps), dtypes, made[-1].aval.dtype), inputs


def prepend(step: Step, chain: Chain) -> Chain:
    """Returns the chain that applies `step` to its first input, which keeps its dtype, first."""
    count = len(chain.input_dtypes)

    def renumber(operand: int | Constant) -> int | Constant:
        if isinstance(operand, Constant) or 0 < operand < count:
            return operand
        return operand + 1 if operand else count

    later = (dataclasses.replace(s, operands=tuple(map(renumber, s.operands))) for s in chain.steps)
    return dataclasses.replace(chain, steps=(step, *later))


def step_of(node: Node, operands: tuple[int | Constant, ...]) -> Step:
    """Returns the step that does what `node` does, with the same derivative."""
    if node.op in JAX_ACTIVATIONS:
        return Step(node.op, JAX_ACTIVATIONS[node.op], operands)
    is_real = jnp.issubdtype(node.outputs[0].aval.dtype, jnp.inexact)
    if call := node.call:
        types = tuple(ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in node.inputs)
        options = call.kernel.public_options(**call.attrs)
        function = _KernelStep(call, types)
        has_users_backward = call.kernel.has_users_backward(call.attrs)
        stand_in = _KernelOnTiles(function, node.outputs[0].aval.dtype)
        passes = call.kernel.differentiable_operands(call.given_operands, call.attrs)
        return Step(
            f"{node.name}{dict(options)}",
            function,
            operands,
            for_any_shape=stand_in,
            has_users_backward=has_users_backward,
            passes_gradient=tuple(is_real and on for on in passes),
            takes_own_shapes=OpCaps.ELEMENTWISE in call.kernel.caps,
        )
    # A chain runs on one device's shard, so a sharding that the equation names must not follow it.
    params = node.eqn.params | ({"sharding": None} if "sharding" in node.eqn.params else {})
    detail = "".join(f"[{params[name]}]" for name in ("y", "new_dtype") if name in params)
    function = _Bound(node.eqn.primitive, tuple(sorted(params.items())))
    passes = (is_real and node.op not in _WITHOUT_DERIVATIVE,) * len(operands)
    return Step(node.op + detail, function, operands, passes_gradient=passes)


@dataclasses.dataclass(frozen=True)
class _Bound:
    """A primitive with its parameters. Unlike a `partial`, two of them compare equal."""

    primitive: Primitive
    params: tuple[tuple[str, object], ...]

    def __call__(self, *operands: Array) -> Array:
        return self.primitive.bind(*operands, **dict(self.params))


@dataclasses.dataclass(frozen=True)
class _KernelStep:
    """Keeps a kernel's derivatives, and lowers it to what XLA can fuse with the other steps."""

    call: Call
    types: tuple[ShapeDtypeStruct, ...]

    def __call__(self, *operands: Array) -> Array:
        if OpCaps.ELEMENTWISE not in self.call.kernel.caps:
            return self.run(*operands)
        # A `vmap` may have joined the chain's batch. A vector or a constant then lacks its axis.
        rank = max(own.ndim for own in self.types)
        most = max(operand.ndim for operand in operands)
        if most > rank:
            return jax.vmap(self, [0 if o.ndim == most else None for o in operands])(*operands)
        return self.run(*map(_with_own_shape, operands, self.types))

    def run(self, *operands: Array) -> Array:
        is_common = self.call.scope.config.policy == "force_common"
        config = DispatchConfig("force_common" if is_common else "prefer_native")
        with in_scope(Scope(config, only="xla_cpu")):
            return self.call.kernel(*self.call.operands(operands), **self.call.attrs)


def _with_own_shape(array: Array, own: ShapeDtypeStruct) -> Array:
    """Gives an operand the shape that it had in the user's call, on which their code may rely."""
    if array.size <= own.size:
        return (
            jnp.broadcast_to(array, own.shape)
            if array.ndim <= own.ndim
            else array.reshape(own.shape)
        )
    # The chain was given it broadcast, as happens to a traced scalar or a column.
    array = array.reshape(*[1] * (own.ndim - array.ndim), *array.shape)
    kept = (slice(1) if size == 1 else slice(None) for size in own.shape)
    return array[(*[0] * (array.ndim - own.ndim), *kept)]


@dataclasses.dataclass(frozen=True)
class _KernelOnTiles:
    """A kernel's common body and common backward, for arrays of any one shape.

    Both are traced for the call's own types, on which a user's functions may depend.
    """

    step: _KernelStep
    dtype: np.dtype

    def __call__(self, *operands: Array) -> Array:
        step, types = self.step, self.step.types

        def replay(function: TileFunction, arrays: Sequence[Array]) -> list[Array]:
            return function(*(array.astype(tile_dtype(array.dtype)) for array in arrays))

        def forward(*operands: Array) -> Array:
            function = TileFunction.trace(step.run, types, _common_jaxpr)
            return replay(function, operands)[0].astype(self.dtype)

        def backward(operands: Sequence[Array], cotangent: Array) -> tuple[Array | None, ...]:
            reals = [i for i, t in enumerate(types) if jnp.issubdtype(t.dtype, jnp.floating)]

            def pull_back(cotangent: Array, *operands: Array) -> list[Array]:
                gradients = jax.vjp(step.run, *operands)[1](cotangent)
                return [gradients[index] for index in reals]

            result = ShapeDtypeStruct(jnp.broadcast_shapes(*(t.shape for t in types)), self.dtype)
            function = TileFunction.trace(pull_back, [result, *types], _common_jaxpr)
            found = dict(zip(reals, replay(function, [cotangent, *operands]), strict=True))
            return tuple(
                found[i].astype(t.dtype) if i in found else None for i, t in enumerate(types)
            )

        function = jax.custom_vjp(forward)
        function.defvjp(lambda *operands: (forward(*operands), operands), backward)
        return function(*operands)


def _common_jaxpr(eqn: JaxprEqn) -> Jaxpr:
    types = tuple(ShapeDtypeStruct(aval_of(a).shape, aval_of(a).dtype) for a in eqn.invars)
    return _trace_common(eqn.params["call"], types)


@functools.lru_cache(maxsize=256)
def _trace_common(call: Call, types: tuple[ShapeDtypeStruct, ...]) -> Jaxpr:
    return TileFunction.trace(common_program(call), types).jaxpr
