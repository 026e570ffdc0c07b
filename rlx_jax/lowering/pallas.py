"""What the Pallas backends share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import ManualAxisType

from rlx_jax.lowering.contract import Launch


def unravel(index: Any, sizes: Sequence[int]) -> list[Any]:
    """The position of `index` in a grid whose last axis varies fastest."""
    position = []
    for size in reversed(sizes):
        position.append(lax.rem(index, size))
        index = lax.div(index, size)
    return position[::-1]


def call_with_optionals(
    launch: Launch,
    kernel: Callable[..., None],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    *,
    name: str,
    **options: Any,
) -> Any:
    """`pallas_call` for inputs and output types that are pytrees, in which None stays None.

    Block specifications, if any, follow the order of the leaves.
    """
    arrays, input_tree = jax.tree.flatten(list(inputs))
    types, output_tree = jax.tree.flatten(list(outputs))
    count = len(arrays) + len(types)

    def flat_kernel(*refs: Any) -> None:
        input_refs = jax.tree.unflatten(input_tree, refs[: len(arrays)])
        output_refs = jax.tree.unflatten(output_tree, refs[len(arrays) : count])
        kernel(*input_refs, *output_refs, *refs[count:])

    # Inside shard_map, Pallas insists on being told over which axes its outputs vary.
    plain = [
        jax.ShapeDtypeStruct(t.shape, t.dtype, manual_axis_type=ManualAxisType()) for t in types
    ]
    call = pl.pallas_call(flat_kernel, plain, name=name, interpret=launch.interpret, **options)
    return jax.tree.unflatten(output_tree, call(*arrays))
