"""Checks on what a user's functions return."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from rlx_jax.core.checks import can_broadcast


def _text(tree: Any) -> str:
    return str(jax.tree.map(lambda a: f"{jnp.result_type(a)}{list(jnp.shape(a))}", tree))


def is_type(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def declared(op: str, types: Any) -> Any:
    """The types of an op's outputs, as a pytree of plain `ShapeDtypeStruct`s."""
    leaves = jax.tree.leaves(types)
    if not leaves or not all(map(is_type, leaves)):
        raise TypeError(
            f"{op}: an op must have one or more array outputs, but its types came out as "
            f"{types!r}. Have infer_shape return a jax.ShapeDtypeStruct for each."
        )
    canonical = jax.dtypes.canonicalize_dtype
    return jax.tree.map(lambda t: ShapeDtypeStruct(t.shape, canonical(t.dtype)), types)


def outputs(who: str, got: Any, expected: Any) -> list[Array]:
    """The leaves of `got`, which must be of the `expected` types."""
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(got)]
    types = [[(a.shape, a.dtype) for a in side] for side in (leaves, jax.tree.leaves(expected))]
    if types[0] != types[1]:
        raise TypeError(
            f"{who} must return the op's output types, {_text(expected)}, but returned "
            f"{_text(got)}. Make it agree with infer_shape, out_shape or the other lowerings."
        )
    return leaves


def gradients(who: str, got: Any, inputs: Sequence[Array]) -> list[Array]:
    """A gradient of each input's type. None stands for zeros, and a lone one needs no tuple."""
    items = list(got) if isinstance(got, tuple | list) else [got]
    pairs = list(zip(items, inputs, strict=False))
    if len(items) != len(inputs) or any(
        g is not None and jnp.shape(g) != x.shape for g, x in pairs
    ):
        raise TypeError(
            f"{who} must return a gradient of the shape of each input, {_text(list(inputs))}, but "
            f"returned {_text(items)}. Sum over broadcast axes, and give None for no gradient."
        )
    return [
        jnp.asarray(g).astype(x.dtype)
        if g is not None and jnp.issubdtype(x.dtype, jnp.inexact)
        else jnp.zeros_like(x)
        for g, x in pairs
    ]


def elementwise_shape(op: str, inputs: Sequence[Any], types: Sequence[Any]) -> tuple[Any, ...]:
    """The one shape of an ELEMENTWISE op's outputs, which is that of its inputs together."""
    shape, own = types[0].shape, [x.shape for x in inputs]
    fits = all(can_broadcast(s, shape) for s in own) and jnp.broadcast_shapes(*own) == shape
    if not fits or any(t.shape != shape for t in types):
        raise ValueError(
            f"{op}: an ELEMENTWISE op's outputs must have the shape that its inputs broadcast to, "
            f"but {_text(list(inputs))} give {_text(list(types))}. Register it without that flag."
        )
    return shape
