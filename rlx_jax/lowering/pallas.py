"""The types and the calling convention that the Pallas backends share."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, Protocol

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.sharding import ManualAxisType
from jax.typing import DTypeLike

from rlx_jax.lowering.contract import Launch

ArrayOrType = Array | ShapeDtypeStruct
"""An array, or the type of one that does not exist yet, such as a kernel's output."""
Index = int | Array
"""A position along one axis. It is traced if it comes from a program id or a loop counter."""


class Ref(Protocol):
    """A kernel's reference to an array in memory, which it reads and writes by indexing."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def ndim(self) -> int: ...

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def at(self) -> Any:
        """Gives a reference to a part of the array, as `ref.at[index]`, without reading it."""

    def __getitem__(self, index: object, /) -> Array: ...

    def __setitem__(self, index: object, values: Array, /) -> None: ...


def unravel(index: Array, sizes: Sequence[int]) -> list[Array]:
    """Returns the position of a flat `index` in a grid whose last axis varies fastest."""
    position = []
    for size in reversed(sizes):
        # `%` and `//` would add steps to handle negative numbers, and an index is never negative.
        position.append(lax.rem(index, size))
        index = lax.div(index, size)
    return position[::-1]


def like(array: ArrayOrType, dtype: DTypeLike | None = None) -> ShapeDtypeStruct:
    """Returns the type of `array`, with another dtype if one is given."""
    return ShapeDtypeStruct(array.shape, dtype or array.dtype)


class Trees:
    """Flattens a kernel's inputs and output types for Pallas, and restores their structure.

    Each input and each output is a pytree. None has no leaves, so an absent operand reaches the
    kernel as None in the place of a reference.
    """

    def __init__(self, inputs: Sequence[object], outputs: Sequence[object]) -> None:
        self.arrays, self._inputs = jax.tree.flatten(list(inputs))
        self.types, self._outputs = jax.tree.flatten(list(outputs))

    def references(self, refs: Sequence[Ref]) -> list[object]:
        """Returns the kernel's arguments: the inputs, the outputs, and then any scratch memory."""
        rest = iter(refs)
        trees = self._inputs, self._outputs
        return [
            *(ref for tree in trees for ref in tree.unflatten(islice(rest, tree.num_leaves))),
            *rest,
        ]

    def results(self, arrays: Sequence[Array]) -> list[Any]:
        """Returns the flat results of a call in the structure of the output types."""
        return self._outputs.unflatten(arrays)


def call_with_optionals(
    launch: Launch,
    kernel: Callable[..., None],
    inputs: Sequence[object],
    outputs: Sequence[object],
    *,
    name: str,
    **options: Any,
) -> list[Any]:
    """Runs `pallas_call` on inputs and outputs that are pytrees, and so may hold None.

    `options` go to `pallas_call`. Any block specifications follow the order of the leaves.
    """
    trees = Trees(inputs, outputs)

    def flat_kernel(*refs: Ref) -> None:
        kernel(*trees.references(refs))

    # Inside shard_map, Pallas insists on being told over which axes its outputs vary.
    plain = [
        ShapeDtypeStruct(t.shape, t.dtype, manual_axis_type=ManualAxisType()) for t in trees.types
    ]
    call = pl.pallas_call(flat_kernel, plain, name=name, interpret=launch.interpret, **options)
    return trees.results(call(*trees.arrays))


def untimed(launch: Launch, *operands: object, **attrs: object) -> str:
    """Is the `slower_reason` of a kernel that does not clearly launch and move less than XLA."""
    return "nobody has timed it on a device; rlx.tune can, and then it may be chosen"
