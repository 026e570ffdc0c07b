"""What the Pallas backends share."""

from collections.abc import Callable, Sequence
from itertools import islice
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


def like(array: Any, dtype: Any = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, dtype or array.dtype)


class Trees:
    """A kernel's inputs and output types as pytrees, in which None stays None, and their leaves."""

    def __init__(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.arrays, self._inputs = jax.tree.flatten(list(inputs))
        self.types, self._outputs = jax.tree.flatten(list(outputs))

    def references(self, refs: Sequence[Any]) -> list[Any]:
        """Those of the inputs, of the outputs, and then any that are left, for scratch memory."""
        rest = iter(refs)
        trees = self._inputs, self._outputs
        return [
            *(ref for tree in trees for ref in tree.unflatten(islice(rest, tree.num_leaves))),
            *rest,
        ]

    def results(self, arrays: Sequence[Any]) -> Any:
        return self._outputs.unflatten(arrays)


def call_with_optionals(
    launch: Launch,
    kernel: Callable[..., None],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    *,
    name: str,
    **options: Any,
) -> Any:
    """`pallas_call` for `Trees`. Block specifications, if any, follow the order of the leaves."""
    trees = Trees(inputs, outputs)

    def flat_kernel(*refs: Any) -> None:
        kernel(*trees.references(refs))

    # Inside shard_map, Pallas insists on being told over which axes its outputs vary.
    plain = [
        jax.ShapeDtypeStruct(t.shape, t.dtype, manual_axis_type=ManualAxisType())
        for t in trees.types
    ]
    call = pl.pallas_call(flat_kernel, plain, name=name, interpret=launch.interpret, **options)
    return trees.results(call(*trees.arrays))
