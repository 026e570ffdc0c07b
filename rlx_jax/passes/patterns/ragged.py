"""Raises `jax.lax.ragged_dot`, on dense or packed weights, to a grouped matmul."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array

from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.lowering.common.quant.matmul import PackedMap
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher.graph import Node
from rlx_jax.passes.matcher.matmuls import matmul_precision
from rlx_jax.passes.matcher.rewrites import Miss, Operand, Rewrite
from rlx_jax.passes.matcher.table import pattern
from rlx_jax.passes.matcher.terms import is_float, term
from rlx_jax.passes.patterns.packed import weights_of
from rlx_jax.policy.targets import expected_target
from rlx_jax.primitives.matmuls import grouped_matmul
from rlx_jax.primitives.quant.matmuls import DEQUANT_GROUPED_MATMUL

_USUAL = (((1,), (1,)), ((), ())), (0,), (0,)
"""These are the dimension numbers of `ragged_dot` itself."""


@pattern(starts_from=OpCaps.BLAS)
def match(node: Node) -> Iterator[Rewrite | Miss]:
    if node.op != "ragged_dot_general" or not all(map(is_float, (*node.inputs[:2], *node.outputs))):
        return
    (x, kernel, sizes), params = node.inputs[:3], node.eqn.params
    numbers = params["ragged_dot_dimension_numbers"]
    given = (
        numbers.dot_dimension_numbers,
        numbers.lhs_ragged_dimensions,
        numbers.rhs_group_dimensions,
    )
    is_usual = jax.tree.leaves(given) == jax.tree.leaves(_USUAL) and (
        x.aval.ndim,
        kernel.aval.ndim,
    ) == (2, 3)
    if not is_usual or params.get("group_offset") is not None or len(node.inputs) > 3:
        yield Miss(
            OpKind.GROUPED_MATMUL, node, "it is not a plain ragged_dot of [M, K] by [E, K, N]"
        )
        return
    dtype = jnp.result_type(*(value.aval.dtype for value in (x, kernel, *node.outputs)))
    rows, found = Operand(term(x), x.aval.shape, dtype), weights_of(kernel, [0], [1], [2])
    kind = OpKind.DEQUANT_GROUPED_MATMUL if found else OpKind.GROUPED_MATMUL
    target = expected_target()
    has_kernel = target.platform == "cpu" or (
        target.platform == "cuda" and target.compute_capability >= 80
    )
    yield Rewrite(
        node,
        _multiply,
        [rows, found.words if found else kernel, sizes],
        {"linear_map": found and found.linear_map, "precision": matmul_precision(node)},
        Mark("raised", kind, "raised from a ragged_dot"),
        borrowed=[kernel],
        too_costly=None if found or has_kernel else f"XLA's own is as good on {target.device_kind}",
        anchor=node,
    )


def _multiply(
    x: Array, weights: Array, sizes: Array, *, linear_map: PackedMap | None, precision: str | None
) -> Array:
    ends = jnp.cumsum(sizes, dtype=jnp.int32)
    experts = (jnp.arange(len(x), dtype=jnp.int32)[:, None] >= ends[None]).sum(1, jnp.int32)
    with jax.default_matmul_precision(precision):
        if linear_map:
            stack = weights.reshape(-1, *weights.shape[-3:])
            y = DEQUANT_GROUPED_MATMUL(x, stack, experts, linear_map=linear_map)
        else:
            y = grouped_matmul(x, weights, experts)
    # `ragged_dot` gives 0 to the rows after the last group.
    return jnp.where((experts < len(sizes))[:, None], y, 0)
