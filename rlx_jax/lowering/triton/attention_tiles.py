"""The size of attention's tiles, and reading and writing them in place."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt  # pyright: ignore[reportAttributeAccessIssue]

from rlx_jax.lowering.common.attention import masking
from rlx_jax.lowering.common.attention.operands import DIMS, ROWS, SCORES, Operands, Options
from rlx_jax.lowering.common.attention.tile import Saved, Tile
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.triton import tiles

Place = dict[str, Any]
"""The batch b, the heads k and g, and the numbers of the blocks along t and s."""
Kernel = Literal["forward", "query", "key", "bias"]

_LEAST_SIDE = 16  # Of a tensor core's operands.


class Blocks(NamedTuple):
    rows: int
    columns: int
    stages: int


# The largest blocks that spill no registers, by the bytes of an element and the head size. For the
# forward, query and key kernels: the block that a program keeps, and the one that it steps by.
_HOPPER = {
    (2, 64): ((128, 64), (128, 64), (128, 64)),
    (2, 128): ((128, 64), (128, 64), (128, 32)),
    (2, 256): ((128, 32), (64, 32), (64, 16)),
    (4, 64): ((128, 64), (128, 64), (128, 32)),
    (4, 128): ((128, 32), (64, 16), (32, 16)),
    (4, 256): ((32, 16), (16, 16), (16, 16)),
}
_OTHERS = {
    (2, 64): ((128, 64), (128, 64), (128, 32)),
    (2, 128): ((128, 32), (64, 32), (64, 32)),
    (2, 256): ((64, 32), (64, 16), (32, 16)),
    (4, 64): ((128, 32), (64, 16), (32, 16)),
    (4, 128): ((64, 32), (64, 16), (32, 16)),
    (4, 256): ((32, 16), (16, 16), (16, 16)),
}
_BIAS = {128: (64, 32), 256: (32, 32), 512: (32, 16), 1024: (16, 16)}  # By the bytes of a head.


def _padded(size: int) -> int:
    return max(pl.next_power_of_2(size), _LEAST_SIDE)


def choose_blocks(launch: Launch, call: Operands, kernel: Kernel) -> Blocks:
    """Blocks that fit in registers, pipelined as deep as shared memory allows."""
    sizes, itemsize = call.sizes, call.query.dtype.itemsize
    head = max(_padded(max(sizes["h"], sizes["e"])), 64)
    table = _HOPPER if launch.target.compute_capability == 90 else _OTHERS
    shapes = dict(zip(("forward", "query", "key"), table[itemsize, head], strict=True))
    kept, step = _BIAS[head * itemsize] if kernel == "bias" else shapes[kernel]
    per_score = sum(array.dtype.itemsize for array in (call.bias, call.mask) if array is not None)
    if per_score and kernel != "bias":  # Their tiles take registers too.
        kept, step = (kept, step // 2) if step > _LEAST_SIDE else (min(kept, 32), step)
    step = max(launch.config.size("step", step), _LEAST_SIDE)
    resident = kept * head * itemsize * (1 if kernel == "forward" else 2) + 4 * kept * step
    stage = 2 * step * head * itemsize + per_score * kept * step
    stages = 1 if kernel == "bias" else (launch.target.scratch_bytes - resident) // stage
    rows, columns = (step, kept) if kernel == "key" else (kept, step)
    return Blocks(
        min(rows, _padded(sizes["t"])), min(columns, _padded(sizes["s"])), min(max(stages, 1), 3)
    )


@dataclasses.dataclass(frozen=True)
class View:
    """A kernel's access to the tiles of whole arrays. Padding reads as 0."""

    launch: Launch
    refs: Operands
    options: Options
    blocks: Blocks

    def width(self, ref: Any) -> int:
        return _padded(ref.shape[-1])

    def load(self, ref: Any, place: Place) -> Array:
        """A tile of an array shaped like the queries or like the keys."""
        lengths = self.refs.query_lengths if ref.ndim == 5 else self.refs.key_lengths
        at, inside = self._heads(ref, place, None if lengths is None else lengths[place["b"]])
        return plt.load(at, mask=inside, other=None if inside is None else 0)

    def store(self, ref: Any, place: Place, values: Array) -> None:
        at, inside = self._heads(ref, place, None)
        plt.store(at, values.astype(ref.dtype), mask=inside)

    def keys_and_values(self, place: Place) -> tuple[Array, Array]:
        return self.load(self.refs.key, place), self.load(self.refs.value, place)

    def saved(self, refs: Saved, place: Place, *, transposed: bool = False) -> Saved:
        return Saved(*(self._broadcast(ref, ROWS, place, transposed) for ref in refs))

    def store_rows(self, ref: Any, place: Place, column: Array) -> None:
        rows = tiles.span(place["t"], self.blocks.rows)
        tiles.store_line(ref, *(place[dim] for dim in "bkg"), rows, values=column.sum(1))

    def store_scores(self, ref: Any, place: Place, values: Array) -> None:
        at, inside = self._scores(ref, SCORES, place, False)
        plt.store(at, values, mask=inside)

    def tile(
        self, place: Place, query: Array, key: Array, value: Array, *, transposed: bool = False
    ) -> Tile:
        others = [
            None if ref is None else self._broadcast(ref, dims, place, transposed)
            for ref, dims in zip(self.refs[3:], DIMS[3:], strict=True)
        ]
        tile = masking.bounded(
            Operands(query, key, value, *others), self.refs.sizes, *self.blocks[:2]
        )
        rows, columns = (self._span(place, dim, transposed) for dim in "ts")
        visible = masking.visible(tile, self.options, rows, columns)
        precision = tiles.dot_precision(self.launch, query)
        return Tile(tile, self.options, visible, transposed, precision, tiles.fast_exp)

    def _block(self, dim: str) -> int:
        return self.blocks.rows if dim == "t" else self.blocks.columns

    def _span(self, place: Place, dim: str, transposed: bool) -> Array:
        index = tiles.span(place[dim], self._block(dim))
        return index[:, None] if (dim == "t") != transposed else index[None, :]

    def _heads(self, ref: Any, place: Place, length: Array | None) -> tuple[Any, Array | None]:
        dim, heads = ("t", "kg") if ref.ndim == 5 else ("s", "k")
        positions = self._span(place, dim, dim == "s")
        features = tiles.span(0, self.width(ref))[None, :]
        if length is None and ref.shape[1] % self._block(dim):
            length = ref.shape[1]
        inside = None if length is None else positions < length
        if self.width(ref) > ref.shape[-1]:
            inside = (features < ref.shape[-1]) & (True if inside is None else inside)
        if inside is not None:
            inside = jnp.broadcast_to(inside, (positions.size, features.size))
        return ref.at[place["b"], positions, *(place[head] for head in heads), features], inside

    def _scores(
        self, ref: Any, dims: str, place: Place, transposed: bool
    ) -> tuple[Any, Array | None]:
        """Where an array that broadcasts against the scores has this tile's entries."""
        index, inside = [], None
        for dim, size in zip(dims, ref.shape, strict=True):
            if dim not in "ts":
                index.append(place[dim] if size > 1 else jnp.int32(0))
            elif size == 1:
                index.append(lax.broadcasted_iota(jnp.int32, (1, 1), 0))
            else:
                index.append(self._span(place, dim, transposed))
                if size % self._block(dim):
                    inside = (index[-1] < size) & (True if inside is None else inside)
        shape = jnp.broadcast_shapes(*map(jnp.shape, index))
        return ref.at[tuple(index)], None if inside is None else jnp.broadcast_to(inside, shape)

    def _broadcast(self, ref: Any, dims: str, place: Place, transposed: bool) -> Array:
        at, inside = self._scores(ref, dims, place, transposed)
        return plt.load(at, mask=inside, other=None if inside is None else ref.dtype.type(0))
