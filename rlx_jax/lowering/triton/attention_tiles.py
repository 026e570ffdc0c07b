"""The sizes of attention's tiles, and how a kernel reads and writes them in whole arrays."""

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
from rlx_jax.lowering.pallas import Index, Ref
from rlx_jax.lowering.triton import tiles

Place = dict[str, Array]
"""A position in the grid: the batch b, the heads k and g, and the block numbers along t and s."""
KernelName = Literal["forward", "query", "key", "bias"]

_LEAST_SIDE = 16  # Triton's matmul takes no operand with a shorter side.


class Blocks(NamedTuple):
    """The queries and the keys in a tile of scores, and the depth of the loop's pipeline."""

    rows: int
    columns: int
    stages: int


# These are the largest blocks that spill no registers, by the bytes of an element and the head
# size. Each entry has a pair for the forward, the query kernel and the key kernel: the size of the
# block that a program keeps, and of the one that it steps by.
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
# The bias kernel's pairs go by the bytes of a head.
_BIAS = {128: (64, 32), 256: (32, 32), 512: (32, 16), 1024: (16, 16)}


def _pad_size(size: int) -> int:
    """Rounds a size up to one that Triton's matmul takes as a side."""
    return max(pl.next_power_of_2(size), _LEAST_SIDE)


def choose_blocks(launch: Launch, call: Operands, kernel: KernelName) -> Blocks:
    """Returns blocks that fit in registers, pipelined as deep as shared memory allows."""
    sizes, itemsize = call.sizes, call.query.dtype.itemsize
    head = max(_pad_size(max(sizes["h"], sizes["e"])), 64)
    table = _HOPPER if launch.target.compute_capability == 90 else _OTHERS
    shapes = dict(zip(("forward", "query", "key"), table[itemsize, head], strict=True))
    kept, step = _BIAS[head * itemsize] if kernel == "bias" else shapes[kernel]
    like_scores = call.bias, call.mask, call.kept
    per_score = sum(array.dtype.itemsize for array in like_scores if array is not None)
    if per_score and kernel != "bias":  # Tiles of a bias or a mask take registers too.
        kept, step = (kept, step // 2) if step > _LEAST_SIDE else (min(kept, 32), step)
    step = max(launch.config.size("step", step), _LEAST_SIDE)
    # Shared memory is budgeted for the kept blocks (one in the forward, and else two) and a
    # float32 tile of scores. Each stage then adds two stepped blocks, and a tile of the bias and
    # mask.
    resident = kept * head * itemsize * (1 if kernel == "forward" else 2) + 4 * kept * step
    stage = 2 * step * head * itemsize + per_score * kept * step
    stages = 1 if kernel == "bias" else (launch.target.scratch_bytes - resident) // stage
    rows, columns = (step, kept) if kernel == "key" else (kept, step)
    return Blocks(
        min(rows, _pad_size(sizes["t"])),
        min(columns, _pad_size(sizes["s"])),
        min(max(stages, 1), 3),
    )


@dataclasses.dataclass(frozen=True)
class View:
    """A kernel's access to the tiles of whole arrays, in which padding reads as 0."""

    launch: Launch
    refs: Operands
    options: Options
    blocks: Blocks

    def width(self, ref: Ref) -> int:
        """Returns the head size of `ref` as its tiles have it, which is with padding."""
        return _pad_size(ref.shape[-1])

    def load(self, ref: Ref, place: Place) -> Array:
        """Loads a tile of an array that is shaped like the queries or like the keys."""
        # Positions past a sequence's length are masked too, since a weight of 0 does not cancel a
        # NaN. Only arrays like the queries have five axes, the extra one being the group.
        lengths = self.refs.query_lengths if ref.ndim == 5 else self.refs.key_lengths
        at, inside = self._heads(ref, place, None if lengths is None else lengths[place["b"]])
        return plt.load(at, mask=inside, other=None if inside is None else 0)

    def store(self, ref: Ref, place: Place, values: Array) -> None:
        """Stores a tile of an array that is shaped like the queries or like the keys."""
        at, inside = self._heads(ref, place, None)
        plt.store(at, values.astype(ref.dtype), mask=inside)

    def keys_and_values(self, place: Place) -> tuple[Array, Array]:
        return self.load(self.refs.key, place), self.load(self.refs.value, place)

    def load_saved(self, refs: Saved, place: Place, *, transposed: bool = False) -> Saved:
        """Loads what was saved for a block of queries, shaped to broadcast against the scores."""
        return Saved(*(self._load_like_scores(ref, ROWS, place, transposed) for ref in refs))

    def store_rows(self, ref: Ref, place: Place, column: Array) -> None:
        """Stores a column that has a number for each query of the block."""
        rows = tiles.span(place["t"], self.blocks.rows)
        tiles.store_line(ref, *(place[dim] for dim in "bkg"), rows, values=column.sum(1))

    def store_scores(self, ref: Ref, place: Place, values: Array) -> None:
        """Stores a tile of an array that broadcasts against the scores."""
        at, inside = self._scores(ref, SCORES, place, False)
        plt.store(at, values, mask=inside)

    def tile(
        self, place: Place, query: Array, key: Array, value: Array, *, transposed: bool = False
    ) -> Tile:
        """Returns the tile at `place`, having loaded its part of the bias, mask and lengths."""
        others = [
            None if ref is None else self._load_like_scores(ref, dims, place, transposed)
            for ref, dims in zip(self.refs[3:], DIMS[3:], strict=True)
        ]
        tile = Operands(query, key, value, *others)
        rows, columns = (self._span(place, dim, transposed) for dim in "ts")
        ends = masking.ends(self.refs.sizes, *self.blocks[:2])
        visible, inside = masking.sight(tile, self.options, ends, rows, columns)
        precision = tiles.dot_precision(self.launch, query)
        return Tile(tile, self.options, visible, transposed, precision, tiles.fast_exp, inside)

    def _block(self, dim: str) -> int:
        return self.blocks.rows if dim == "t" else self.blocks.columns

    def _span(self, place: Place, dim: str, transposed: bool) -> Array:
        """Returns a block's positions along t or s, on the axis that those have in the scores."""
        index = tiles.span(place[dim], self._block(dim))
        return index[:, None] if (dim == "t") != transposed else index[None, :]

    def _heads(self, ref: Ref, place: Place, length: Index | None) -> tuple[Any, Array | None]:
        """Returns a reference to a block of one head, and its mask if it needs one."""
        dim, heads = ("t", "kg") if ref.ndim == 5 else ("s", "k")
        positions = self._span(place, dim, dim == "s")
        features = tiles.span(0, self.width(ref))[None, :]
        # A mask is built only along an axis that the blocks do not divide, or that has lengths.
        if length is None and ref.shape[1] % self._block(dim):
            length = ref.shape[1]
        inside = None if length is None else positions < length
        if self.width(ref) > ref.shape[-1]:
            inside = (features < ref.shape[-1]) & (True if inside is None else inside)
        if inside is not None:
            inside = jnp.broadcast_to(inside, (positions.size, features.size))
        return ref.at[place["b"], positions, *(place[head] for head in heads), features], inside

    def _scores(
        self, ref: Ref, dims: str, place: Place, transposed: bool
    ) -> tuple[Any, Array | None]:
        """Returns a reference and a mask for this tile of an array that is like the scores."""
        index, inside = [], None
        for dim, size in zip(dims, ref.shape, strict=True):
            if dim not in "ts":
                index.append(place[dim] if size > 1 else jnp.int32(0))
            elif size == 1:
                # An index of shape (1, 1) keeps the loaded value a matrix, so that it broadcasts.
                index.append(lax.broadcasted_iota(jnp.int32, (1, 1), 0))
            else:
                index.append(self._span(place, dim, transposed))
                if size % self._block(dim):
                    inside = (index[-1] < size) & (True if inside is None else inside)
        shape = jnp.broadcast_shapes(*map(jnp.shape, index))
        return ref.at[tuple(index)], None if inside is None else jnp.broadcast_to(inside, shape)

    def _load_like_scores(self, ref: Ref, dims: str, place: Place, transposed: bool) -> Array:
        at, inside = self._scores(ref, dims, place, transposed)
        return plt.load(at, mask=inside, other=None if inside is None else ref.dtype.type(0))
