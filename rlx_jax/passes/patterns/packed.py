"""Joins the unpacking of weights to what reads them, so that the dense array is never formed.

A `Packed` stands for its dense array by calling the unpacking kernel. So any layer's plain code has
that call, then casts and views, and then a matmul or a lookup of rows.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from rlx_jax.ir.compat import AnyJaxpr
from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.lowering.common.quant.decoding import decode_columns
from rlx_jax.lowering.common.quant.layout import Layout
from rlx_jax.lowering.common.quant.matmul import PackedMap
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher import layouts, matmuls
from rlx_jax.passes.matcher.driver import apply_rewrites
from rlx_jax.passes.matcher.graph import Node, Value, graph_of
from rlx_jax.passes.matcher.layouts import Digit
from rlx_jax.passes.matcher.rewrites import Miss, Operand, Rewrite
from rlx_jax.passes.matcher.table import pattern
from rlx_jax.passes.matcher.terms import as_view, is_cast, is_float, term
from rlx_jax.primitives.quant.matmuls import DEQUANT_MATMUL
from rlx_jax.primitives.quant.packed import UNPACK

_JOINED = Mark("fused", OpKind.DEQUANT_MATMUL, "a matmul fused with the unpacking of its weights")


class Weights(NamedTuple):
    """The packed weights behind a value, as the map from its inputs to its outputs."""

    words: Value
    linear_map: PackedMap


def _is_unpacking(node: Node | None) -> bool:
    return bool(node and node.call and node.call.kernel is UNPACK)


def weights_of(
    value: Value, stack: list[int], inputs: list[int], outputs: list[int]
) -> Weights | None:
    """Returns the packed weights that a value is a view of, if these axes are theirs."""
    if not is_float(value) or not _is_unpacking(node := term(value).node):
        return None
    attrs, axes = node.call.attrs, layouts.axes_of(value.aval.shape)
    layout: Layout = attrs["layout"]

    def size(which: list[int]) -> int:
        return math.prod(value.aval.shape[axis] for axis in which)

    for is_transposed in (False, True):
        depth, columns = (outputs, inputs) if is_transposed else (inputs, outputs)
        stored = [*stack, *(columns + depth if attrs["is_transposed"] else depth + columns)]
        seen = term(value).along([axes[axis] for axis in stored]).inner
        is_whole = seen.node is node and seen.layout == layouts.whole(node.outputs[0].aval.size)
        if is_whole and (size(depth), size(columns)) == (layout.depth, layout.columns):
            rounding = None if is_transposed else attrs["activations"]
            return Weights(node.inputs[0], PackedMap(layout, is_transposed, rounding))
    return None


@pattern(starts_from=OpCaps.BLAS)
def match(node: Node) -> Iterator[Rewrite]:
    """Matches a `dot_general` with a packed matrix, or a stack of them, on either side."""
    if node.op != "dot_general" or not all(map(is_float, (*node.inputs, *node.outputs))):
        return
    for side in (1, 0):
        weights, x = node.inputs[side], node.inputs[1 - side]
        batch, inputs, free = matmuls.roles(node, side)
        # The axes of a stack are the batch, or else come first among those of the result.
        for split in range(1 if batch else len(free) + 1):
            if found := weights_of(weights, batch + free[:split], inputs, free[split:]):
                yield _rewrite(node, side, x, found, bool(batch))


def _rewrite(dot: Node, side: int, x: Value, found: Weights, has_batch: bool) -> Rewrite:
    axes = layouts.axes_of(x.aval.shape)
    batch, inputs, free = ([axes[axis] for axis in part] for part in matmuls.roles(dot, 1 - side))
    sizes = [math.prod(size for size, _ in batch)] * has_batch + [size for size, _ in free]
    digits: list[Digit] = [*batch, *free, *inputs]
    dtype = jnp.promote_types(x.aval.dtype, dot.outputs[0].aval.dtype)
    rows = Operand(term(x).along(digits), (*sizes, found.linear_map.T.outputs), dtype)
    options = {
        "linear_map": found.linear_map,
        "has_batch": has_batch,
        "weights_first": side == 0,
        "precision": matmuls.matmul_precision(dot),
    }
    # The dense weights may have other readers, and their rounding to 16 bits need not be kept.
    return Rewrite(
        dot,
        _multiply,
        [rows, found.words],
        options,
        _JOINED,
        borrowed=[dot.inputs[side]],
        anchor=dot,
    )


def _multiply(
    x: Array,
    words: Array,
    *,
    linear_map: PackedMap,
    has_batch: bool,
    weights_first: bool,
    precision: str | None,
) -> Array:
    """Returns the product, with its elements in the order of the `dot_general`'s."""
    multiply = functools.partial(DEQUANT_MATMUL, linear_map=linear_map)
    stack = words.reshape(-1, *words.shape[-3:])
    with jax.default_matmul_precision(precision):
        if has_batch:
            y = jax.vmap(multiply)(x, stack)
        elif len(stack) > 1:
            y = lax.collapse(jax.vmap(multiply, (None, 0), -2)(x, stack), x.ndim - 1)
        else:
            y = multiply(x, words if words.ndim == 3 else stack[0])
    return jnp.moveaxis(y, -1, int(has_batch)) if weights_first else y


@pattern()
def report_dense(node: Node) -> Iterator[Miss]:
    """Reports an unpacking that is still there, with what keeps it."""
    if not _is_unpacking(node):
        return
    pending = list(node.outputs[0].users)
    while pending:
        user = pending.pop()
        if not (as_view(user) or is_cast(user)):
            reason = f"{user.name} reads its packed weights in a way that needs them dense"
            yield Miss(OpKind.DEQUANT_MATMUL, node, reason)
            return
        pending += user.outputs[0].users


def index_before_unpacking(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """Has a lookup of embeddings, or of some matrices of a stack, decode only what it reads."""
    graph = graph_of(jaxpr)
    indexing = (node for node in graph.nodes if node.op in ("gather", "dynamic_slice", "slice"))
    rewrites = [rewrite for node in indexing if (rewrite := _lookup(node) or _of_stack(node))]
    return apply_rewrites(graph, rewrites) if rewrites else jaxpr


def _keeps_whole(eqn: JaxprEqn, count: int) -> bool:
    """Returns whether an indexing leaves the last `count` axes whole, and last in its result."""
    source, result = (getattr(var.aval, "shape", ()) for var in (eqn.invars[0], eqn.outvars[0]))
    if eqn.primitive.name == "gather":
        numbers, first = eqn.params["dimension_numbers"], len(source) - count
        is_last = numbers.offset_dims[-count:] == tuple(range(len(result) - count, len(result)))
        dropped = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
        if not is_last or any(axis >= first for axis in dropped):
            return False
    return source[-count:] == result[-count:]


def _positions(eqn: JaxprEqn, leading: tuple[int, ...], count: int, indices: Any) -> Array:
    """Applies an indexing to the numbers of its operand's slices. It fills in -1 for none."""
    numbers = jnp.arange(math.prod(leading), dtype=jnp.int32).reshape(*leading, *[1] * count)
    params = dict(eqn.params)
    for name in params.keys() & {"slice_sizes", "limit_indices"}:
        params[name] = (*params[name][:-count], *[1] * count)
    if eqn.primitive.name == "gather":
        params["fill_value"] = -1
    return eqn.primitive.bind(numbers, *indices, **params)[..., *[0] * count]


class _Indexing(NamedTuple):
    """An equation as a rewrite's option, which must be hashable."""

    node: Node

    def fill(self, positions: Array, values: Array) -> Array:
        params = self.node.eqn.params
        if params.get("mode") != lax.GatherScatterMode.FILL_OR_DROP:
            return values
        fill = jnp.nan if params["fill_value"] is None else params["fill_value"]
        return jnp.where(
            jnp.expand_dims(positions, range(positions.ndim, values.ndim)) < 0, fill, values
        )


def _lookup(node: Node) -> Rewrite | None:
    table = node.inputs[0]
    if getattr(table.aval, "ndim", 0) != 2 or not _keeps_whole(node.eqn, 1):
        return None
    found = weights_of(table, [], [1], [0])
    if not found or found.linear_map.is_transposed or found.words.aval.ndim != 3:
        return None
    options = {
        "layout": found.linear_map.layout,
        "indexing": _Indexing(node),
        "dtype": term(table).node.outputs[0].aval.dtype,
    }
    return Rewrite(node, _look_up, [found.words, *node.inputs[1:]], options)


def _look_up(
    words: Array, *indices: Array, layout: Layout, indexing: _Indexing, dtype: Any
) -> Array:
    rows = _positions(indexing.node.eqn, (layout.columns,), 1, indices)
    return indexing.fill(rows, decode_columns(layout, words, jnp.maximum(rows, 0)).astype(dtype))


def _of_stack(node: Node) -> Rewrite | None:
    source = node.inputs[0].node
    if (
        source is None
        or source.call is None
        or not _is_unpacking(source)
        or source.inputs[0].aval.ndim == 3
    ):
        return None
    if not _keeps_whole(node.eqn, len(source.call.attrs["shape"])):
        return None
    options = {**source.call.attrs, "indexing": _Indexing(node)}
    return Rewrite(node, _unpack_some, [source.inputs[0], *node.inputs[1:]], options)


def _unpack_some(words: Array, *indices: Array, indexing: _Indexing, **attrs: Any) -> Array:
    chosen = _positions(indexing.node.eqn, words.shape[:-3], len(attrs["shape"]), indices)
    own = words.reshape(-1, *words.shape[-3:])[jnp.maximum(chosen, 0)]
    return indexing.fill(chosen, UNPACK(own, **attrs))
