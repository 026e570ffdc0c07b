"""Lays a call's operands out for the kernels, and reads their tiles inside them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.lowering.common.attention import masking
from rlx_jax.lowering.common.attention.operands import SCORES, Operands, Options
from rlx_jax.lowering.common.attention.tile import Scoring
from rlx_jax.lowering.mosaic_gpu.attention import lines
from rlx_jax.lowering.mosaic_gpu.attention.sizes import Sizes, padded_head
from rlx_jax.lowering.mosaic_gpu.formulas import compute
from rlx_jax.lowering.mosaic_gpu.launching import launch_kernel, warpgroup
from rlx_jax.lowering.mosaic_gpu.registers import ACROSS, DOWN, Registers, Value
from rlx_jax.lowering.mosaic_gpu.streams import windows
from rlx_jax.lowering.mosaic_gpu.tensor_cores import ROWS, Planes, pad_to
from rlx_jax.lowering.pallas import Index, Ref

Place = dict[str, Any]
"""The batch b, the heads k and g, and the first query t and the first key s of a tile."""


def flatten_heads(array: Array, length: int) -> Array:
    """Returns `[batch, length, heads · size]`, with zeros after the length and after each head."""
    padded = pad_to(array, padded_head(array.shape[-1]))
    return pad_to(lax.collapse(padded, 2), length, 1)


def unflatten_heads(flat: Array, shape: Sequence[int]) -> Array:
    """Undoes `flatten_heads`."""
    return flat[:, : shape[1]].reshape(*shape[:-1], -1)[..., : shape[-1]]


def pad_scores(call: Operands, queries: int, keys: int) -> Operands:
    """Returns the operands after the values, arranged like the scores, at the padded lengths."""

    def pad(array: Array) -> Array:
        # Mosaic GPU keeps no booleans in memory.
        array = array.astype(jnp.int8) if array.dtype == bool else array
        sizes = zip(array.shape[3:], (queries, keys), strict=True)
        return pad_to(array, *(1 if size == 1 else length for size, length in sizes))

    others = call.over_scores()[3:]
    return Operands(None, None, None, *(None if a is None else pad(a) for a in others))


@dataclasses.dataclass(frozen=True)
class Work:
    """One kernel's view of a call."""

    call: Operands
    options: Options
    sizes: Sizes
    keeps_keys: bool = False
    """If true, a line goes along the queries, and the tiles of scores are transposed."""
    folds_group: bool = False
    """If true, a tile's rows are the heads of a group at each position in turn."""

    @property
    def tile_shape(self) -> tuple[int, int]:
        """The queries and the keys in a program's tile."""
        kept, step = self.sizes.kept, self.sizes.step
        return (step, kept) if self.keeps_keys else (kept, step)

    @property
    def scores(self) -> Registers:
        return self.sizes.cores.registers(ROWS, self.sizes.step)

    @property
    def is_masked(self) -> bool:
        """Whether any tile can need a mask."""
        call = self.call
        limits = call.query_lengths, call.key_lengths, call.key_segments
        is_ragged = call.sizes["s"] % self.tile_shape[1] != 0
        return call.is_masked(self.options) or is_ragged or any(a is not None for a in limits)

    def plan(self, dense: Array | None, lines_wanted: int = 1) -> lines.Plan[Array]:
        """Returns the `lines.Plan`. The lines that hold only padding have no tiles."""
        height, width = self.tile_shape
        live = masking.live_tiles(self.call, self.options, height, width, dense=dense)
        whole = masking.whole_tiles(self.call, self.options, height, width)
        flags = [pad_to(f.mT if self.keeps_keys else f, lines_wanted, 1) for f in (live, whole)]
        return lines.plan(*flags, has_gaps=self.call.mask is not None)

    def launch(self, kernel: Callable[..., None], name: str, *arrays: Any, grid: Any) -> list[Any]:
        """Runs `kernel(*place, *input_refs, *output_refs, held_refs, streamed_refs)`."""
        sizes = self.sizes
        return launch_kernel(
            sizes.cores.launch,
            kernel,
            *arrays,
            name=f"attention_{name}",
            grid=grid,
            shared=[sizes.held.types if sizes.held.shapes else None, sizes.streamed.types],
            warpgroups=sizes.warpgroups,
            fast_math=True,
        )

    # What follows runs inside a kernel.

    def own_start(self, start: Index) -> Index:
        """Returns where the calling warpgroup's part of the kept block starts."""
        return start + warpgroup() * ROWS if self.sizes.warpgroups > 1 else start

    def own_rows(self, planes: Planes) -> Planes:
        return windows(planes, pl.ds(self.own_start(0), ROWS))

    def head(self, ref: Ref, place: Place, dim: str, size: str, length: int) -> Ref:
        """Returns `length` positions of one head, in an array from `flatten_heads`.

        `dim` says whether it is like the queries t or like the keys s. `size` is h or e.
        """
        width, head = padded_head(self.call.sizes[size]), place["k"]
        if dim == "t" and not self.folds_group:
            head = head * self.call.sizes["g"] + place["g"]
        return ref.at[place["b"], pl.ds(place[dim], length), pl.ds(head * width, width)]

    def heads(self, operands: Sequence[Planes], place: Place, dim: str) -> list[Planes]:
        """Returns a tile's windows in an operand of head size h, and any second of size e."""
        length = self.tile_shape["ts".index(dim)]
        pairs = zip(operands, "he", strict=False)
        return [
            [self.head(ref, place, dim, size, length) for ref in planes] for planes, size in pairs
        ]

    def load(self, ref: Ref, place: Place) -> Value:
        """Loads a tile of an array that broadcasts against the scores, as few values as it has."""
        registers = self.scores
        axes = {"t": ACROSS, "s": DOWN} if self.keeps_keys else {"t": DOWN, "s": ACROSS}
        varying = [dim for dim, size in zip(SCORES, ref.shape, strict=True) if size > 1]
        index = [
            (pl.ds(place[d], registers.shape[axes[d]]) if d in axes else place[d])
            if d in varying
            else 0
            for d in SCORES
        ]
        dtype = jnp.float32 if jnp.issubdtype(ref.dtype, jnp.floating) else jnp.int32
        along = [dim for dim in varying if dim in axes]
        if not along:
            return ref[*index].astype(dtype)
        window = ref.at[*index]
        if len(along) == 1:
            return registers.load_line(window, axes[along[0]], dtype)
        return (
            _load_transposed(registers, window, dtype)
            if self.keeps_keys
            else registers.load(window, dtype)
        )

    def scoring(self, refs: Operands, place: Place, *, is_masked: bool) -> Callable[..., Any]:
        """Returns `apply(f, *args)`, which computes `f(scoring, *args)` for the tile at `place`."""
        names = Operands._fields[3:] if is_masked else ("bias", "kept")
        present = {name: ref for name in names if (ref := getattr(refs, name)) is not None}

        def apply(f: Callable[..., Any], *args: Any) -> Any:
            rows, columns = (self.scores.index(axis) for axis in (DOWN, ACROSS))
            rows, columns = (columns, rows) if self.keeps_keys else (rows, columns)
            loaded = {name: self.load(ref, place) for name, ref in present.items()}
            formula = functools.partial(self._with_scoring, f, is_masked)
            return compute(
                self.scores, formula, loaded, rows + place["t"], columns + place["s"], *args
            )

        return apply

    def _with_scoring(
        self,
        f: Callable[..., Any],
        is_masked: bool,
        loaded: Any,
        rows: Any,
        columns: Any,
        *args: Any,
    ) -> Any:
        flags = {name: loaded[name] != 0 for name in ("mask", "kept") if name in loaded}
        tile, sight = Operands(None, None, None, **loaded | flags), (None, None)
        if is_masked:
            rows = lax.div(rows, self.call.sizes["g"]) if self.folds_group else rows
            # Queries past the end need no mask, since they have no output and no cotangent.
            ends = masking.ends(self.call.sizes, 1, self.tile_shape[1])
            sight = masking.sight(tile, self.options, ends, rows, columns)
        return f(Scoring(tile, self.options, *sight), *args)


def _load_transposed(registers: Registers, window: Any, dtype: Any) -> Array:
    """Loads a tile's transpose. Threads read pairs along the rows of memory, and then trade."""
    if registers.launch.interpret:
        return window[...].T.astype(dtype)
    as_stored = dataclasses.replace(registers, layout=plgpu.Layout.WGMMA_TRANSPOSED)
    return plgpu.layout_cast(as_stored.load(window.transpose((1, 0)), dtype), registers.layout)
