"""Dimension signatures: how the axes of a kernel's arrays correspond."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

Dims = tuple[str, ...]
"""The names of one array's dimensions."""


@dataclasses.dataclass(frozen=True)
class Signature:
    """The names of the dimensions of a kernel's operands, outputs and residuals.

    It is written `"... d, d -> ... d | ..."`: operands, outputs, then residuals. `...` is any
    number of leading dimensions; if it is used, it starts the first operand and every result. A
    kernel treats the entries along `...`, and along a name with a `*`, apart from each other, so
    those dimensions may be sharded. It must see every other dimension whole.
    """

    operands: tuple[Dims, ...]
    outputs: tuple[Dims, ...]
    residuals: tuple[Dims, ...]


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Signature:
    """Reads a signature in the notation of `Signature`."""
    operands, results = text.split("->")
    outputs, _, residuals = results.partition("|")

    def arrays(part: str) -> tuple[Dims, ...]:
        return tuple(tuple(array.split()) for array in part.split(","))

    return Signature(arrays(operands), arrays(outputs), arrays(residuals) if residuals else ())


def fit(signature: Signature, shapes: Sequence[tuple[int, ...] | None]) -> Signature:
    """Returns the signature for operands of these shapes, where None is an absent one.

    A dimension of size 1, where an earlier operand has more, is broadcast and loses its name.
    """
    sizes: dict[str, int] = {}
    operands = []
    for dims, shape in zip(signature.operands, shapes, strict=True):
        if shape is not None:
            batch = dims[: has_batch(dims)]
            named = zip(
                dims[len(batch) :], shape[len(shape) - len(dims) + len(batch) :], strict=True
            )
            own = [dim if sizes.setdefault(dim, size) == size else "1" for dim, size in named]
            operands.append((*batch, *own))
    return dataclasses.replace(signature, operands=tuple(operands))


def expand(dims: Dims, batch_rank: int) -> Dims:
    """Gives a name to each of the dimensions that `...` stands for."""
    if not has_batch(dims):
        return dims
    return (*(f"batch{axis}*" for axis in range(batch_rank)), *dims[1:])


def has_batch(dims: Dims) -> bool:
    """Returns whether an array has the leading dimensions."""
    return dims[:1] == ("...",)


def is_parallel(dim: str) -> bool:
    """Returns whether a kernel can be run on each part of this dimension by itself."""
    return dim.endswith("*")


def named_sizes(
    arrays: Iterable[Dims], shapes: Iterable[tuple[int, ...]]
) -> Iterator[tuple[str, int]]:
    """Yields the name and size of every dimension of every array."""
    for dims, shape in zip(arrays, shapes, strict=True):
        yield from zip(dims, shape, strict=True)
