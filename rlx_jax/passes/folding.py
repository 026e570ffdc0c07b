"""Evaluates at trace time whatever depends on constants alone."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from jax import Array, lax

from rlx_jax.ir.compat import AnyJaxpr
from rlx_jax.ir.equations import caps_of
from rlx_jax.ir.kinds import OpCaps
from rlx_jax.passes.matcher.driver import apply_rewrites
from rlx_jax.passes.matcher.graph import Graph, Node, Value, graph_of
from rlx_jax.passes.matcher.rewrites import Rewrite
from rlx_jax.passes.matcher.terms import as_view

_LARGEST = 4096  # An array of more elements is cheaper to compute than to keep in the program.


def fold_constants(jaxpr: AnyJaxpr, *, tables: bool = False) -> AnyJaxpr:
    """Folds CONST_FOLDABLE kinds that give one number, and with `tables` small arrays too."""
    graph = graph_of(jaxpr)
    return apply_rewrites(graph, _folds(graph, tables))


def _folds(graph: Graph, tables: bool) -> Iterator[Rewrite]:
    """Yields a rewrite for the last node of each constant expression that does some arithmetic."""
    foldable: dict[Node, bool] = {}  # The value says whether its expression has any arithmetic.

    def is_ready(value: Value) -> bool:
        return (
            value.node is None or value.node in foldable or OpCaps.LEAF in caps_of(value.node.eqn)
        )

    for node in graph.nodes:
        known = node.outputs[0].known if node.outputs else None
        if not known or node.parent or OpCaps.CONST_FOLDABLE not in caps_of(node.eqn):
            continue
        is_small = known.is_uniform or (tables and node.outputs[0].aval.size <= _LARGEST)
        if is_small and all(map(is_ready, node.inputs)) and known.array is not None:
            # A mere broadcast or reshape of a constant is already as cheap as its folded form.
            inherited = any(foldable.get(value.node) for value in node.inputs if value.node)
            foldable[node] = inherited or node.op in ("add", "sub") or not as_view(node)

    for node, has_arithmetic in foldable.items():
        value = node.outputs[0]
        if has_arithmetic and (value.is_result or any(u not in foldable for u in value.users)):
            assert value.known, "only constants are foldable"
            array = value.known.array
            assert array is not None
            array = array.flat[0] if value.known.is_uniform else array
            table = _Table(array.tobytes(), array.shape, array.dtype)
            yield Rewrite(node, _constant, (), {"table": table, "shape": value.aval.shape})


@dataclasses.dataclass(frozen=True)
class _Table:
    """An array in a hashable form, as a rewrite's options must be."""

    data: bytes
    shape: tuple[int, ...]
    dtype: np.dtype


def _constant(*, table: _Table, shape: tuple[int, ...]) -> Array | np.ndarray:
    array = np.frombuffer(table.data, table.dtype).reshape(table.shape)
    return array if array.shape == shape else lax.broadcast_in_dim(array, shape, range(array.ndim))
