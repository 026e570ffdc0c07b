"""Traces the code that takes the place of a match.

A pattern's `build` sees its operands in the shapes that it asked for. The views that make them, and
the reshape and cast back to the replaced value's type, are added here.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from rlx_jax.ir.compat import AnyJaxpr
from rlx_jax.lowering.common.numerics import retype
from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.graph import Value
from rlx_jax.passes.matcher.rewrites import Operand, Rewrite, leaves
from rlx_jax.policy.config import current_scope, in_scope

_View = tuple[layouts.Layout, layouts.Shape, np.dtype] | tuple[()] | None
"""How to make an operand from its leaf: `()` passes the leaf as it is, and None passes None."""

Traces = dict[Hashable, AnyJaxpr]
"""What one sweep has traced. Even a hit in JAX's own cache costs a millisecond."""


def trace_replacement(rewrite: Rewrite, traces: Traces, *, any_sharding: bool = False) -> AnyJaxpr:
    """Returns a jaxpr with no constants, from the rewrite's leaves to the values that it replaces.

    With `any_sharding`, XLA and not the types decide how the arrays inside it are sharded.
    """
    wanted = tuple(value.aval for value in (*rewrite.root.outputs, *rewrite.also))
    is_double = getattr(wanted[0], "dtype", None) == np.float64

    def view(operand: Operand | Value | None) -> _View:
        if not isinstance(operand, Operand):
            return None if operand is None else ()
        # Terms look behind widening casts, but a kernel computes in float64 only if it is given
        # that.
        is_widened = is_double and jnp.issubdtype(operand.term.dtype, jnp.floating)
        dtype = wanted[0].dtype if is_widened else operand.dtype or operand.term.dtype
        return operand.term.layout, tuple(operand.shape), dtype

    options = tuple(rewrite.options.items())
    views = tuple(map(view, rewrite.operands))
    function = _function(rewrite.build, options, views, wanted, any_sharding and bool(views))
    call = rewrite.host and rewrite.host.eqn.params["call"]
    # A kernel that grows keeps its own settings. A new one is marked as made by a pass.
    scope = call.scope if call else dataclasses.replace(current_scope(), implicit=True)
    context, precision = rewrite.root.eqn.ctx, call.precision if call else None
    avals = tuple(value.aval for value in leaves(rewrite.operands))
    if (key := (function, avals, context, scope, precision)) not in traces:
        with (
            context.manager,
            in_scope(scope),
            jax.default_matmul_precision(precision),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            closed = jax.make_jaxpr(function)(*avals)
            # A body cannot gain constants, but a call in it can hold them.
            traces[key] = jax.make_jaxpr(jax.jit(function))(*avals) if closed.consts else closed
    return traces[key]


@functools.lru_cache(maxsize=1024)
def _function(
    build: Callable[..., object],
    options: tuple[tuple[str, object], ...],
    views: tuple[_View, ...],
    wanted: tuple[ShapedArray, ...],
    any_sharding: bool,
) -> Callable[..., list[Array]]:
    """Returns the function to trace. Equal rewrites get one object, so that JAX's cache serves."""

    def replacement(*arrays: Array) -> list[Array]:
        given = iter(arrays)
        operands = [None if view is None else _operand(next(given), view) for view in views]
        results = jax.tree.leaves(build(*operands, **dict(options)))
        return [_conform(*pair) for pair in zip(results, wanted, strict=True)]

    mesh = wanted[0].sharding.mesh
    if not (any_sharding and mesh.explicit_axes):
        return replacement

    def on_auto_axes(*arrays: Array) -> list[Array]:
        def unplaced(*arrays: Array) -> list[Array]:
            results = jax.tree.leaves(build(*arrays, **dict(options)))
            return [
                r.reshape(a.shape).astype(a.dtype) for r, a in zip(results, wanted, strict=True)
            ]

        specs = [aval.sharding.spec for aval in wanted]
        with jax.sharding.use_abstract_mesh(mesh):
            run: Any = jax.sharding.auto_axes(unplaced, axes=mesh.explicit_axes, out_sharding=specs)
            return run(*arrays)

    return on_auto_axes


def _operand(array: Array, view: _View) -> Array:
    if not view:
        return array
    layout, shape, dtype = view
    return layouts.arrange(jnp.asarray(array).astype(dtype), layout, shape)


def _conform(result: Array, aval: ShapedArray) -> Array:
    """Gives a result the whole type of the value that it replaces, sharding included."""
    if jnp.shape(result) != aval.shape:
        result = lax.reshape(result, aval.shape)
    own = jax.typeof(result)
    if (own.dtype, own.weak_type) != (aval.dtype, aval.weak_type):
        result = retype(result, aval.dtype, weak=aval.weak_type)
    if missing := aval.mat.varying - own.mat.varying:
        result = lax.pcast(result, tuple(sorted(missing)), to="varying")
    if aval.sharding.mesh.explicit_axes and own.sharding.spec != aval.sharding.spec:
        result = jax.reshard(result, aval.sharding)
    return result
