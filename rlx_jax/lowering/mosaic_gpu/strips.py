"""Launching Mosaic GPU kernels, and reading and writing strips of a row.

A program is one warpgroup, over whose 128 threads a strip is spread evenly. Mosaic GPU has no
masked access, so rows are padded to a multiple of that first.
"""

import contextvars
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.ir.compat import mosaic_gpu_interpreter
from rlx_jax.lowering.common.numerics import pad_last
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.pallas import Trees, unravel

THREADS = 128
_PROGRAMS_PER_CORE = 4

# The interpreter of JAX 0.10 knows no layouts.
_interpreted = contextvars.ContextVar("interpreted", default=False)


def unsupported_reason(launch: Launch, *operands: Any, **attrs: Any) -> str | None:
    dtypes = [operand.dtype for operand in operands if operand is not None]
    dtypes += [attrs["spec"].dtype] if "spec" in attrs else []
    if launch.target.compute_capability < 80 and jnp.bfloat16 in dtypes:
        return f"{launch.target.device_kind} has no bfloat16"
    return None


def padded(array: Any, multiple: int = THREADS) -> Any:
    return None if array is None else pad_last(array, pl.cdiv(array.shape[-1], multiple) * multiple)


def as_rows(array: Any) -> Any:
    return None if array is None else padded(array.reshape(-1, array.shape[-1]))


def unpadded(rows: Array, shape: tuple[int, ...]) -> Array:
    return rows[:, : shape[-1]].reshape(shape)


@dataclasses.dataclass(frozen=True)
class Strip:
    start: Any
    width: int

    def _spread(self, values: Array) -> Array:
        """In one layout for every dtype, so that values can be combined."""
        layout = plgpu.Layout.WG_STRIDED((self.width,), vec_size=math.gcd(self.width // THREADS, 4))
        return values if _interpreted.get() else plgpu.layout_cast(values, layout)

    @property
    def index(self) -> Array:
        return self._spread(lax.iota(jnp.int32, self.width)) + self.start

    def zeros(self) -> Array:
        return self._spread(jnp.zeros(self.width, jnp.float32))

    def load(self, ref: Any, *row: Any) -> Any:
        if ref is None:
            return None
        return self._spread(ref[*row, pl.ds(self.start, self.width)]).astype(jnp.float32)

    def store(self, ref: Any, *row: Any, values: Array) -> None:
        ref[*row, pl.ds(self.start, self.width)] = values.astype(ref.dtype)

    def masked(self, values: Array, end: Any) -> Array:
        """With zeros from `end` on."""
        return jnp.where(self.index < end, values, 0.0)


def along(length: int, widest: int, step: Callable[[Strip, Any], Any], carry: Any = None) -> Any:
    """`carry = step(strip, carry)` for strips that cover a padded row. The carry is scalars."""
    count, rest = divmod(length, widest)
    if count:
        carry = lax.fori_loop(0, count, lambda i, c: step(Strip(i * widest, widest), c), carry)
    return step(Strip(count * widest, rest), carry) if rest else carry


@dataclasses.dataclass(frozen=True)
class Slabs:
    """Programs that each go down one strip of some rows, and so can sum over those in registers."""

    rows: int
    height: int
    width: int
    grid: tuple[int, int]

    @classmethod
    def of(cls, launch: Launch, rows: int, length: int, widest: int, samples: int = 1) -> "Slabs":
        width = max(w for w in range(THREADS, widest + 1, THREADS) if length % w == 0)
        programs = launch.resident_programs(_PROGRAMS_PER_CORE)
        height = pl.cdiv(rows, pl.cdiv(programs, samples * (length // width)))
        return cls(rows, height, width, (pl.cdiv(rows, height), length // width))

    def strip(self, piece: Any) -> Strip:
        return Strip(piece * self.width, self.width)

    def down(self, slab: Any, step: Callable[[Any, Any], Any], carry: Any = None) -> Any:
        first = slab * self.height
        return lax.fori_loop(first, jnp.minimum(first + self.height, self.rows), step, carry)


def launch_kernel(
    launch: Launch,
    kernel: Callable[..., None],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    *,
    name: str,
    grid: tuple[int, ...],
) -> Any:
    """Runs `kernel(*place_in_grid, *input_refs, *output_refs)`, on `Trees`."""
    trees = Trees(inputs, outputs)

    def body(*refs: Any) -> None:
        place = unravel(lax.axis_index("program"), grid)
        token = _interpreted.set(bool(launch.interpret))
        try:
            kernel(*place, *trees.references(refs))
        finally:
            _interpreted.reset(token)

    body.__name__ = name
    options: dict[str, Any] = {
        "out_type": trees.types,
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
