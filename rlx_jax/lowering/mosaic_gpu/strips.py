"""Helpers that launch Mosaic GPU kernels, and that read and write strips of a row.

A program is one warpgroup, over whose 128 threads a strip is spread evenly. Mosaic GPU has no
masked access, so rows are first padded to a multiple of 128.
"""

import contextvars
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.ir.compat import mosaic_gpu_interpreter
from rlx_jax.lowering.common.numerics import pad_last
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.pallas import Index, Ref, Trees, unravel

_Carry = TypeVar("_Carry")

THREADS = 128
_PROGRAMS_PER_CORE = 4

# The interpreter of JAX 0.10 knows no layouts, so `Strip` has to know when it is being interpreted.
_interpreted = contextvars.ContextVar("interpreted", default=False)


def unsupported_reason(
    launch: Launch, *operands: ShapeDtypeStruct | None, **attrs: Any
) -> str | None:
    """Says why the GPU cannot hold the dtypes of the operands or the result, if it cannot."""
    dtypes = [operand.dtype for operand in operands if operand is not None]
    dtypes += [attrs["spec"].dtype] if "spec" in attrs else []
    if launch.target.compute_capability < 80 and jnp.bfloat16 in dtypes:
        return f"{launch.target.device_kind} has no bfloat16"
    return None


def pad(array: Array, multiple: int = THREADS) -> Array:
    """Pads the last axis with zeros, to a multiple of `multiple`."""
    return pad_last(array, pl.cdiv(array.shape[-1], multiple) * multiple)


def as_rows(array: Array) -> Array:
    """Merges the leading axes, and pads the rows so that strips can cover them."""
    return pad(array.reshape(-1, array.shape[-1]))


def from_rows(rows: Array, shape: tuple[int, ...]) -> Array:
    """Undoes `as_rows` for an array that had this `shape`."""
    return rows[:, : shape[-1]].reshape(shape)


@dataclasses.dataclass(frozen=True)
class Strip:
    """A run of `width` elements of a row, from `start`. The width is a multiple of `THREADS`."""

    start: Index
    width: int

    def _spread(self, values: Array) -> Array:
        """Lays `values` out over the threads in one way for every dtype, so that they combine."""
        # A thread takes up to 4 neighbouring elements, which are a 16-byte access in float32.
        layout = plgpu.Layout.WG_STRIDED((self.width,), vec_size=math.gcd(self.width // THREADS, 4))
        return values if _interpreted.get() else plgpu.layout_cast(values, layout)

    @property
    def index(self) -> Array:
        """The position of each of the strip's elements in its row."""
        return self._spread(lax.iota(jnp.int32, self.width)) + self.start

    def zeros(self) -> Array:
        return self._spread(jnp.zeros(self.width, jnp.float32))

    def load(self, ref: Ref, *row: Index) -> Array:
        """Loads this strip of `ref[*row]` as float32."""
        return self._spread(ref[*row, pl.ds(self.start, self.width)]).astype(jnp.float32)

    def load_optional(self, ref: Ref | None) -> Array | None:
        return None if ref is None else self.load(ref)

    def store(self, ref: Ref, *row: Index, values: Array) -> None:
        ref[*row, pl.ds(self.start, self.width)] = values.astype(ref.dtype)

    def zero_from(self, values: Array, end: Index) -> Array:
        """Returns `values` with zeros from the row's position `end` on."""
        return jnp.where(self.index < end, values, 0.0)


def fold_strips(
    length: int, widest: int, step: Callable[[Strip, _Carry], _Carry], carry: _Carry = None
) -> _Carry:
    """Repeats `carry = step(strip, carry)` for strips that cover a padded row of `length`.

    The last strip may be narrower than `widest`, so the carry may hold only scalars.
    """
    count, rest = divmod(length, widest)
    if count:
        carry = lax.fori_loop(0, count, lambda i, c: step(Strip(i * widest, widest), c), carry)
    # A strip's width is fixed when it is traced, so a narrower one is outside the loop.
    return step(Strip(count * widest, rest), carry) if rest else carry


@dataclasses.dataclass(frozen=True)
class Slabs:
    """A grid of programs that each go down one strip of a slab of `height` rows.

    A program keeps the same columns throughout, so it can sum over its rows in registers.
    """

    rows: int
    height: int
    width: int
    grid: tuple[int, int]
    """The number of slabs, and the number of strips in a row."""

    @classmethod
    def of(cls, launch: Launch, rows: int, length: int, widest: int, samples: int = 1) -> "Slabs":
        """Returns just enough slabs to fill the GPU, if `samples` such arrays run together."""
        # Every program runs the same code, so the strips must divide the row exactly.
        width = max(w for w in range(THREADS, widest + 1, THREADS) if length % w == 0)
        programs = launch.resident_programs(_PROGRAMS_PER_CORE)
        height = pl.cdiv(rows, pl.cdiv(programs, samples * (length // width)))
        return cls(rows, height, width, (pl.cdiv(rows, height), length // width))

    def strip(self, piece: Index) -> Strip:
        return Strip(piece * self.width, self.width)

    def fold_rows(
        self, slab: Array, step: Callable[[Array, _Carry], _Carry], carry: _Carry = None
    ) -> _Carry:
        """Repeats `carry = step(row, carry)` for each row of a slab."""
        first = slab * self.height
        return lax.fori_loop(first, jnp.minimum(first + self.height, self.rows), step, carry)


def launch_kernel(
    launch: Launch,
    kernel: Callable[..., None],
    inputs: Sequence[object],
    outputs: Sequence[object],
    *,
    name: str,
    grid: tuple[int, ...],
) -> list[Any]:
    """Runs `kernel(*place_in_grid, *input_refs, *output_refs)` for each place in `grid`.

    Each input and output is a pytree, and so may be None.
    """
    trees = Trees(inputs, outputs)

    def body(*refs: Ref) -> None:
        place = unravel(lax.axis_index("program"), grid)
        token = _interpreted.set(bool(launch.interpret))
        try:
            kernel(*place, *trees.references(refs))
        finally:
            _interpreted.reset(token)

    # Pallas names the kernel after its function.
    body.__name__ = name
    options: dict[str, Any] = {
        "out_type": trees.types,
        # The grid has one axis, because CUDA limits the others to 65,535.
        "grid": (math.prod(grid),),
        "grid_names": ("program",),
        "compiler_params": plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    }
    if not launch.interpret:
        return trees.results(plgpu.kernel(body, **options)(*trees.arrays))

    # The interpreter's own callbacks are ordered, which a primitive's lowering cannot hold.
    run = mosaic_gpu_interpreter(lambda params: plgpu.kernel(body, interpret=params, **options))
    return trees.results(
        jax.pure_callback(run, trees.types, *trees.arrays, vmap_method="sequential")
    )
