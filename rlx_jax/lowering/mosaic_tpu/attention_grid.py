"""Grids over attention's tiles, which never copy a tile that has no visible score.

Tables in SMEM, the scalar memory, tell each grid step which tile is its own.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from rlx_jax.lowering.common.attention import masking
from rlx_jax.lowering.common.attention.masking import Schedule
from rlx_jax.lowering.common.attention.operands import DIMS, SCORES, Operands, Options, arrange
from rlx_jax.lowering.common.attention.tile import Tile
from rlx_jax.lowering.common.numerics import even_piece
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.mosaic_tpu import blocks
from rlx_jax.lowering.mosaic_tpu.blocks import LANES, Blocked
from rlx_jax.lowering.pallas import ArrayOrType, Index, Ref, unravel

Place = dict[str, Array]
"""A position in the grid: the batch b, the heads k and g, and the block numbers along t and s."""
_State = TypeVar("_State")

_SIDE = 512
_TABLE_ENTRIES = 2**15  # A table of this many int32 takes an eighth of SMEM.
_TILES_IN_VMEM = 8  # This allows for the scores, the weights, the masks and their gradients.
# A block's last two axes are its matrix, so the operands are rearranged with their heads first.
# The axis x has size 1, or counts vectors that travel together. None marks what is in `_Tables`.
_STORED = Operands("bkgth", "bksh", "bkse", SCORES, SCORES, None, None, None, "bxt", "bxs", SCORES)


class _Tables(NamedTuple):
    """The integers that steer a grid: arrays outside the kernel, and references to SMEM inside."""

    plan: Schedule
    query_lengths: Any
    key_lengths: Any
    offset: Any


def _block(length: int, side: int = _SIDE) -> int:
    """Returns the size of the fewest equal blocks, in whole lanes, that cover `length`."""
    return even_piece(pl.cdiv(length, LANES) * LANES, side, LANES)


def schedule_unsupported_reason(call: Operands) -> str | None:
    """Says why the call's schedule does not fit in SMEM, if it does not."""
    sizes = call.sizes
    lines = sizes["b"] * max(pl.cdiv(sizes[dim], _block(sizes[dim])) for dim in "ts")
    return f"a schedule of {lines:,} lines does not fit in SMEM" if lines > _TABLE_ENTRIES else None


def as_column(row: Array) -> Array:
    return row.reshape(-1, 1)


class Grid:
    """A grid whose last axis runs along a line of tiles, and whose others choose the line.

    A line runs `along` the keys s or the queries t. Or, with "bias", it is all the tiles that read
    one block of the bias. `outer` has the sizes of the dimensions that choose a line, and `inner`
    those of the dimensions that are merged into the last axis.
    """

    def __init__(
        self, launch: Launch, call: Operands, options: Options, along: Literal["s", "t", "bias"]
    ) -> None:
        self.launch, self.call, self.options, self.along = launch, call, options, along
        self.block = {
            dim: _block(call.sizes[dim], launch.config.size("side", _SIDE)) for dim in "ts"
        }
        self.counts = call.sizes | {d: pl.cdiv(call.sizes[d], n) for d, n in self.block.items()}
        live = masking.live_tiles(call, options, *self.block.values())
        # Only an explicit mask needs a list of tiles, and it gets one only if that fits in SMEM.
        skip_gaps = along != "bias" and call.mask is not None and live.size <= _TABLE_ENTRIES
        self.plan = masking.schedule(live.mT if along == "t" else live, skip_gaps=skip_gaps)
        if along == "bias":
            self.outer, self.inner = masking.bias_grid(call, self.counts)
        else:
            self.outer = {dim: self.counts[dim] for dim in ("bkgt" if along == "s" else "bks")}
            self.inner = {along: self._longest_line(along)}
            # Every query head of a group adds to the gradients of the same keys and values.
            self.inner |= {"g": self.counts["g"]} if along == "t" else {}

    def _longest_line(self, along: str) -> int:
        """Returns the number of steps for a line.

        Even a skipped step takes time, so a static window is used to bound their number.
        """
        before, after = self.options.before, self.options.after
        if before is None or after is None or self.call.offset is not None:
            return self.counts[along]
        reach = max(before + after, 0) + self.block["t" if along == "s" else "s"]
        # The window need not start at the edge of a block, so it may touch one more.
        return min(self.counts[along], pl.cdiv(reach, self.block[along]) + 1)

    def _locate(self, *position: Any) -> tuple[Place, Array]:
        """Returns the tile of a grid step, and whether it is live.

        `position` is the step's index along each axis of the grid, and then the `_Tables`.
        """
        *outer, step, tables = position
        numbers = [*outer, *unravel(step, list(self.inner.values()))]
        place: Place = dict(zip([*self.outer, *self.inner], numbers, strict=True))
        along, across = "ts" if self.along == "t" else "st"
        # The tables are flat, and have a batch of 1 if every sequence has the same live tiles.
        line = place["b"] * (self.plan.start.shape[0] > 1) * self.counts[across] + place[across]
        start, stop = tables.plan.start[line], tables.plan.stop[line]
        if self.along == "bias":
            return place, (start <= place["s"]) & (place["s"] < stop)
        is_live = start + place[along] < stop
        # A step past the end of its line stays on the last tile. Pallas copies a block only when
        # its index changes, so such a step moves no data.
        number = jnp.maximum(jnp.minimum(start + place[along], stop - 1), 0)
        if tables.plan.order is not None:
            number = tables.plan.order[line * self.counts[along] + number]
        if along == "t":
            place["g"] = jnp.where(is_live, place["g"], self.counts["g"] - 1)
        return place | {along: number}, is_live

    def cut(self, array: ArrayOrType, dims: str) -> Blocked:
        """Cuts an array with dimensions `dims` into the blocks that follow the grid's tiles."""
        sizes = list(zip(dims, array.shape, strict=True))
        block = [None if d in "bkg" else self.block.get(d, n) if n > 1 else 1 for d, n in sizes]

        def index(*position: object) -> tuple[Index, ...]:
            place, _ = self._locate(*position)
            return tuple(place[dim] if dim in place and size > 1 else 0 for dim, size in sizes)

        return Blocked(array, tuple(block), index)

    def _pad_and_cut(self, array: Array, dims: str) -> Blocked:
        """Pads an input with zeros to whole blocks, and cuts it into those."""
        # The bias and the mask are too large to copy, so their last blocks hold garbage.
        if dims != SCORES:
            pairs = zip(dims, array.shape, strict=True)
            array = jnp.pad(array, [(0, -size % self.block.get(dim, 1)) for dim, size in pairs])
        return self.cut(array, dims)

    def result(self, dims: str, dtype: DTypeLike, **others: int) -> Blocked:
        """Returns an output that is padded to whole blocks. `others` sizes further dimensions."""
        sizes = self.counts | {dim: self.counts[dim] * n for dim, n in self.block.items()} | others
        return self.cut(ShapeDtypeStruct([sizes[dim] for dim in dims], dtype), dims)

    def trim(self, array: Array, dims: str, to: str) -> Array:
        """Drops the padding of a result, and arranges its dimensions `dims` in the order `to`."""
        return arrange(array[*(slice(self.call.sizes.get(dim)) for dim in dims)], dims, to)

    def _tile(self, refs: Operands, tables: _Tables, place: Place) -> Tile:
        """Loads the tile at `place`. Along the queries, its scores are transposed."""
        transposed = self.along == "t"
        tile = Operands(*(None if ref is None else ref[...] for ref in refs))
        changes = {
            name: None if table is None else table[place["b"] if table.shape[0] > 1 else 0]
            for name, table in zip(tables._fields[1:], tables[1:], strict=True)
        }
        for name, wide in (("bias", jnp.float32), ("mask", jnp.int32), ("kept", jnp.int32)):
            if (array := getattr(tile, name)) is not None:
                array = array.astype(wide).T if transposed else array.astype(wide)
                changes[name] = array if name == "bias" else self._spread(array) != 0
        if tile.key_segments is not None:
            name = "key_segments" if transposed else "query_segments"
            changes[name] = as_column(getattr(tile, name))
        tile = masking.add_lengths(tile._replace(**changes), self.call.sizes, *self.block.values())
        shape = self._shape()
        rows, columns = (
            place[dim] * self.block[dim] + lax.broadcasted_iota(jnp.int32, shape, axis ^ transposed)
            for axis, dim in enumerate("ts")
        )
        visible = masking.visible(tile, self.options, rows, columns)
        precision = blocks.dot_precision(self.launch, self.call.query)
        return Tile(tile, self.options, visible, transposed, precision)

    def _shape(self) -> tuple[int, ...]:
        """Returns the shape of a tile of scores."""
        return tuple(self.block[dim] for dim in ("st" if self.along == "t" else "ts"))

    def _spread(self, array: Array) -> Array:
        """Broadcasts a mask while it is still integers, since Mosaic cannot broadcast booleans."""
        return jnp.broadcast_to(array, self._shape())

    def reduce(
        self,
        name: str,
        start: Callable[[], _State],
        step: Callable[..., _State],
        finish: Callable[[_State], Sequence[Array]],
        others: Sequence[tuple[Array, str]],
        outputs: Sequence[Blocked],
        *,
        matmuls: int,
    ) -> list[Array]:
        """Folds each line into a state, and writes `finish(state)` to the line's output blocks.

        The state begins as `start()`, and each live tile makes it `step(tile, state, *others)`.
        `others` are further inputs with their dimensions. `matmuls` is how many a tile takes, for
        XLA's cost estimate.
        """
        types, tree = jax.tree.flatten(jax.eval_shape(start))
        grid = (*self.outer.values(), math.prod(self.inner.values()))

        def kernel(
            tables: _Tables,
            refs: Operands,
            other_refs: Sequence[Ref],
            outs: Sequence[Ref],
            *state: Ref,
        ) -> None:
            position = [pl.program_id(axis) for axis in range(len(grid))]
            place, is_live = self._locate(*position, tables)

            def current() -> _State:
                return tree.unflatten([ref[...] for ref in state])

            def write(targets: Sequence[Ref], values: Callable[[], object]) -> None:
                for ref, value in zip(targets, jax.tree.leaves(values()), strict=True):
                    ref[...] = value.astype(ref.dtype)

            def advance() -> _State:
                return step(
                    self._tile(refs, tables, place), current(), *(r[...] for r in other_refs)
                )

            # The state lives in scratch memory between steps. The first and the last step do their
            # part even if they are dead, so a line with no live tile still writes its output.
            pl.when(position[-1] == 0)(functools.partial(write, state, start))
            pl.when(is_live)(functools.partial(write, state, advance))
            pl.when(position[-1] == grid[-1] - 1)(lambda: write(outs, lambda: finish(current())))

        call, sizes = self.call.clear_padding(), self.call.sizes
        masks = {"mask": call.mask, "kept": call.kept}
        call = call._replace(**{n: a.astype(jnp.int8) for n, a in masks.items() if a is not None})
        operands = [
            None if array is None or to is None else self._pad_and_cut(arrange(array, dims, to), to)
            for array, dims, to in zip(call, DIMS, _STORED, strict=True)
        ]
        tables = _Tables(self.plan, call.query_lengths, call.key_lengths, call.offset)
        (results,) = blocks.launch_kernel(
            self.launch,
            kernel,
            [Operands(*operands), [self._pad_and_cut(*other) for other in others]],
            [list(outputs)],
            name=f"attention_{name}",
            grid=grid,
            scratch=[pltpu.VMEM(t.shape, t.dtype) for t in types],
            accumulates=True,
            scalars=jax.tree.map(jnp.ravel, tables),
            flops=2 * matmuls * math.prod(sizes[dim] for dim in "bkgtsh"),
            temporary_bytes=_TILES_IN_VMEM * 4 * math.prod(self.block.values()),
        )
        return results
