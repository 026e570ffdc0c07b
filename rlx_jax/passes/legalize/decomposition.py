"""Rewrites a program in the kinds that a backend claims."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import eval_jaxpr
from jax.interpreters import partial_eval

from rlx_jax.core.autodiff import FromBody
from rlx_jax.core.call import Call
from rlx_jax.core.chained_kernel import ChainedKernel
from rlx_jax.core.forbid_derivative import without_derivative
from rlx_jax.core.kernel import Kernel
from rlx_jax.core.primitives import bind
from rlx_jax.core.programs import common_program
from rlx_jax.core.signature import Dims
from rlx_jax.ir.compat import AnyJaxpr
from rlx_jax.ir.equations import KernelPrimitive, kind_of
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.contract import Body, Source
from rlx_jax.passes.legalize.check import check
from rlx_jax.passes.legalize.reductions import lower_reductions
from rlx_jax.passes.matcher.driver import apply_rewrites
from rlx_jax.passes.matcher.graph import Graph, Node, has_plain_derivative
from rlx_jax.passes.matcher.rewrites import Rewrite
from rlx_jax.passes.nesting import in_bodies
from rlx_jax.policy.claims import prefers_common

Claim = frozenset[OpKind]

_ROUNDS = 16  # Each takes a composite one level apart, and none is nested nearly this deep.


def for_backend(jaxpr: AnyJaxpr, claim: Claim) -> AnyJaxpr:
    """Decomposes a program until nothing changes, and raises if unclaimed kinds remain."""
    lowers_reductions = claim >= {OpKind.REDUCE, OpKind.TRANSPOSE, OpKind.RESHAPE}
    original = jaxpr
    for _ in range(_ROUNDS):
        before, jaxpr = jaxpr, _Decompose(claim)(jaxpr)
        jaxpr = lower_reductions(jaxpr) if lowers_reductions else jaxpr
        if jaxpr is before:
            break
    if jaxpr is not original:  # Residuals that no backward reads any more may cross a call.
        jaxpr = jaxpr.replace(jaxpr=partial_eval.dce_jaxpr(jaxpr.jaxpr, True, instantiate=True)[0])
    check(jaxpr, claim, "unnamed")
    return jaxpr


@dataclasses.dataclass(frozen=True)
class _Decompose:
    """A pass that takes apart, by one level, what the backend or the policy does not want whole."""

    claim: Claim

    def __call__(self, jaxpr: AnyJaxpr) -> AnyJaxpr:
        graph = Graph(in_bodies(jaxpr, self), only_jit=True)
        return apply_rewrites(graph, filter(None, map(self._rewrite, graph.nodes)))

    def _rewrite(self, node: Node) -> Rewrite | None:
        eqn, claim = node.eqn, self.claim
        kind = kind_of(eqn)
        is_unclaimed = bool(claim) and kind not in claim
        if isinstance(eqn.primitive, KernelPrimitive):
            call: Call = eqn.params["call"]
            kernel = call.kernel
            is_composite = kernel.kind.is_fused and is_unclaimed
            has_chains = bool(claim) and isinstance(kernel, ChainedKernel)
            goes = (
                is_composite or has_chains or prefers_common(kernel.kind, claim, call.scope.config)
            )
            if goes and not kernel.missing_common("forward"):
                return Rewrite(node, _kernel, node.inputs, {"call": call}, host=node)
        elif is_unclaimed and kind == OpKind.DOT_GENERAL and OpKind.MATMUL in claim:
            return Rewrite(node, _as_matmul, node.inputs, {"params": tuple(eqn.params.items())})
        elif is_unclaimed and kind == OpKind.CLAMP:
            return Rewrite(node, _clamp, node.inputs, {})
        elif is_unclaimed and node.op == "relu":
            return Rewrite(node, _relu, node.inputs, {})
        elif is_unclaimed and kind == OpKind.CUSTOM_FN and not eqn.effects:
            options = {"body": eqn.params["call_jaxpr"], "is_exact": has_plain_derivative(eqn)}
            return Rewrite(node, _inline, node.inputs, options)
        return None


def _kernel(*inputs: Array, call: Call) -> list[Array]:
    """Computes a kernel call in plain code, or in simpler kernels."""
    kernel = _simplest(call.kernel, call.source, call.signature.residuals)
    program = common_program(call.replace(kernel=kernel, source=None))
    if call.derivatives or call.returns_residuals or not call.kernel.has_users_backward(call.attrs):
        return program(*inputs)
    # The body's own derivative rule would take the user's backward to be linear.
    kept = jax.custom_vjp(program)
    kept.defvjp(
        lambda *inputs: jax.vjp(lambda *inputs: bind(call, inputs), *inputs),
        lambda pull_back, cotangents: pull_back(cotangents),
    )
    return kept(*inputs)


@functools.cache
def _simplest(kernel: Kernel, source: Source | None, residuals: tuple[Dims, ...]) -> Kernel:
    """Returns the kernel with its decomposition as its body.

    Its residuals still come from the usual body, which is dead code if nothing reads them.
    """
    decomposed: Body | None = (source or kernel).decomposed
    if decomposed is None:
        return kernel

    def forward(*operands: Array | None, **attrs: object) -> object:
        outputs = decomposed(*operands, **attrs)
        return (outputs, kernel.forward(*operands, **attrs)[1]) if residuals else outputs

    return dataclasses.replace(kernel, forward=forward, autodiff=FromBody(), is_public=False)


def _as_matmul(a: Array, b: Array, *, params: tuple[tuple[str, Any], ...]) -> Array:
    """Computes a `dot_general` as a MATMUL, by moving and merging its operands' axes."""
    options = dict(params)
    contracted, batch = options.pop("dimension_numbers")
    options.pop("out_sharding", None)
    count, arranged = len(batch[0]), []
    for side, x in enumerate((a, b)):
        inner, outer = list(contracted[side]), list(batch[side])
        free = [axis for axis in range(x.ndim) if axis not in inner + outer]
        x = x.transpose(outer + (inner + free if side else free + inner))
        start = count if side else count + len(free)
        arranged.append(lax.collapse(x, start, start + len(inner)))
    leading = tuple(range(count))
    numbers = ((arranged[0].ndim - 1,), (count,)), (leading, leading)
    return lax.dot_general(arranged[0], arranged[1], numbers, **options)


def _clamp(low: Array, x: Array, high: Array) -> Array:
    """Computes `lax.clamp` by selects, which keep JAX's derivative of 0 at the bounds."""
    raised = jnp.where(x <= low, low, x)
    return jnp.where(raised >= high, high, raised)


def _relu(x: Array) -> Array:
    """Computes `jax.nn.relu` by a select, which keeps JAX's derivative of 0 at 0."""
    return lax.select(x <= 0, lax.full_like(x, 0), x)


def _inline(*inputs: Array, body: AnyJaxpr, is_exact: bool) -> list[Array]:
    """Inlines a function with a custom derivative, and forbids a derivative that could differ."""
    if not is_exact:
        name = body.jaxpr.debug_info.func_name
        inputs = tuple(without_derivative(x, name) for x in inputs)
    return eval_jaxpr(body.jaxpr, body.consts, *inputs)
