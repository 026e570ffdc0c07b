"""Checks on what a user's functions return."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from rlx_jax.core.checks import can_broadcast
from rlx_jax.ir.shapes import Shaped


def _text(tree: object) -> str:
    return str(jax.tree.map(lambda a: f"{jnp.result_type(a)}{list(jnp.shape(a))}", tree))


def is_type(value: object) -> bool:
    """Returns whether `value` has a shape and a dtype."""
    return hasattr(value, "shape") and hasattr(value, "dtype")


def check_types(op: str, types: object) -> Any:
    """Checks an op's output types, and returns them as a pytree of plain `ShapeDtypeStruct`s."""
    leaves = jax.tree.leaves(types)
    if not leaves or not all(map(is_type, leaves)):
        raise TypeError(
            f"{op}: an op must have one or more array outputs, but its types came out as "
            f"{types!r}. Have infer_shape return a jax.ShapeDtypeStruct for each."
        )
    canonical = jax.dtypes.canonicalize_dtype
    return jax.tree.map(lambda t: ShapeDtypeStruct(t.shape, canonical(t.dtype)), types)


def outputs(who: str, got: object, expected: object) -> list[Array]:
    """Returns the leaves of `got`, and raises unless they have the `expected` types."""
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(got)]
    types = [[(a.shape, a.dtype) for a in side] for side in (leaves, jax.tree.leaves(expected))]
    if types[0] != types[1]:
        raise TypeError(
            f"{who} must return the op's output types, {_text(expected)}, but returned "
            f"{_text(got)}. Make it agree with infer_shape, out_shape or the other lowerings."
        )
    return leaves


def gradients(who: str, got: Any, inputs: Sequence[Array]) -> list[Array]:
    """Checks a backward's result, and returns a gradient of each input's type.

    None stands for zeros, and a lone gradient needs no tuple.
    """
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


def elementwise_shape(
    op: str, inputs: Sequence[Shaped], types: Sequence[Shaped]
) -> tuple[int, ...]:
    """Checks that each output has the shape that the inputs broadcast to, and returns that."""
    shape, own = types[0].shape, [x.shape for x in inputs]
    fits = all(can_broadcast(s, shape) for s in own) and jnp.broadcast_shapes(*own) == shape
    if not fits or any(t.shape != shape for t in types):
        raise ValueError(
            f"{op}: an ELEMENTWISE op's outputs must have the shape that its inputs broadcast to, "
            f"but {_text(list(inputs))} give {_text(list(types))}. Register it without that flag."
        )
    return shape
