"""Multiplies tiles on the tensor cores, with Hopper's `wgmma` or else Ampere's `mma`.

Both instructions keep their result in one layout, so a kernel's arithmetic is the same on either.
Blackwell runs `mma`. Neither takes float32 in every position that we need. So a float32 operand is
the sum of two bfloat16 planes, or of three at the highest precision, and a product is the sum of
those between planes (Henry et al., 2019, arXiv:1904.06376). Two planes keep 16 bits, where the TF32
that XLA uses keeps 11.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from rlx_jax.ir import compat
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.mosaic_gpu.registers import Registers, inline
from rlx_jax.lowering.pallas import Ref

ROWS = 64
"""A warpgroup's tile of results has this many rows, or a multiple."""
_SLICE = 16  # `mma` contracts this many at a time.

Planes = Sequence[Any]
"""An operand's planes, largest first: whole arrays, tiles in registers, or views of memory."""


def unsupported_reason(launch: Launch, *operands: object, **attrs: object) -> str | None:
    target = launch.target
    if target.compute_capability < 80:
        return f"needs the tensor cores of compute capability 8.0, which {target.device_kind} lacks"
    if not compat.MOSAIC_GPU_HAS_MMA:
        return f"needs JAX 0.11.2 or later for the tensor cores, and this is {jax.__version__}"
    return None


def pad_to(array: Array, *multiples: int) -> Array:
    """Pads the last axes with zeros, each to a multiple of its entry in `multiples`."""
    ends = [0] * (array.ndim - len(multiples))
    ends += [-size % n for size, n in zip(array.shape[-len(multiples) :], multiples, strict=True)]
    return jnp.pad(array, [(0, end) for end in ends]) if any(ends) else array


class Product(NamedTuple):
    """`onto + left @ right`. The right is in shared memory, and the left there or in registers."""

    left: Planes
    right: Planes
    onto: Array | None = None
    left_is_transposed: bool = False
    right_is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        rows = self.left[0].shape[int(self.left_is_transposed)]
        return rows, self.right[0].shape[int(not self.right_is_transposed)]

    def terms(self) -> Iterator[tuple[int, int]]:
        """Yields the pairs of planes whose product is not negligible, smallest first."""
        for order in reversed(range(len(self.left))):
            yield from ((i, order - i) for i in range(order + 1))


@dataclasses.dataclass(frozen=True)
class TensorCores:
    """The matmuls of one kernel, whose operands have one `dtype`."""

    launch: Launch
    dtype: np.dtype
    granule: int = 64
    """Every side of every operand in shared memory is a multiple of this: 16, 32 or 64."""

    @property
    def has_wgmma(self) -> bool:
        can_run = compat.MOSAIC_GPU_INTERPRETS_ANY_WGMMA or not self.launch.interpret
        return self.launch.target.compute_capability // 10 == 9 and can_run

    @property
    def has_tma(self) -> bool:
        """Whether copies are the tensor memory accelerator's. Warpgroups can then share them."""
        return self.launch.target.compute_capability >= 90

    @property
    def planes(self) -> int:
        return 1 if self.dtype.itemsize == 2 else 2 + self.launch.needs_all_bits(self.dtype)

    @property
    def plane_dtype(self) -> np.dtype:
        return self.dtype if self.planes == 1 else jnp.dtype(jnp.bfloat16)

    def registers(self, rows: int, columns: int) -> Registers:
        return Registers(self.launch, (rows, columns), plgpu.Layout.WGMMA)

    def split(self, array: Array) -> Planes:
        """Returns the planes of a whole array, outside the kernel."""
        rest, planes = array.astype(self.dtype), []
        for _ in range(self.planes - 1):
            # XLA may skip the rounding of a plain conversion.
            planes.append(lax.reduce_precision(rest, 8, 7))
            rest = jnp.where(jnp.isfinite(rest), rest - planes[-1], 0)
        return [plane.astype(self.plane_dtype) for plane in (*planes, rest)]

    def split_tile(self, tile: Array) -> Planes:
        """Returns the planes of a float32 tile, inside the kernel."""
        planes = [tile.astype(self.plane_dtype)]
        for _ in range(self.planes - 1):
            tile -= planes[-1].astype(tile.dtype)
            planes.append(tile.astype(self.plane_dtype))
        return planes

    def buffers(self, *shape: int) -> list[Any]:
        """Returns the types of an operand's planes in shared memory."""
        # The swizzle spreads a tile's rows over the banks, in the way that the instructions expect.
        transforms = (
            plgpu.TilingTransform((8, self.granule)),  # pyright: ignore[reportAbstractUsage]
            plgpu.SwizzleTransform(2 * self.granule),  # pyright: ignore[reportAbstractUsage]
        )
        return [plgpu.SMEM(shape, self.plane_dtype, transforms=transforms)] * self.planes

    def bytes(self, *shapes: tuple[int, int]) -> int:
        """Returns how much shared memory operands of these shapes take."""
        return 2 * self.planes * sum(map(math.prod, shapes))

    def store(self, window: Ref, tile: Array) -> None:
        """Stores a tile of results in global memory."""
        registers = self.registers(*tile.shape)
        can_widen = compat.MOSAIC_GPU_WIDENS_STORES and not self.launch.interpret
        if window.dtype.itemsize == 2 and can_widen:
            # Neighbouring threads trade elements, so that each row's write fills a 32-byte sector.
            registers = dataclasses.replace(registers, layout=plgpu.Layout.WGMMA_UPCAST_2X)
            tile = plgpu.layout_cast(tile.astype(window.dtype), registers.layout)
        registers.store(window, tile)

    def multiply(
        self, *products: Product, meanwhile: Callable[[Array], Any] = lambda first: first
    ) -> list[Any]:
        """Returns the products, with `meanwhile(first)` in the place of the first.

        On Hopper that function runs while the tensor cores work on the others.
        """
        if not self.has_wgmma:
            # The others go first, which frees the registers of their left operands.
            others = list(map(self._mma, products[1:]))
            return [meanwhile(self._mma(products[0])), *others]

        def issue(*accumulators: Any) -> list[Any]:
            pairs = list(zip(products, accumulators, strict=True))
            for product, accumulator in pairs:
                if product.onto is not None and not self.launch.interpret:
                    accumulator[...] = product.onto
            for product, accumulator in pairs:
                for i, j in product.terms():
                    left = _oriented(product.left[i], product.left_is_transposed)
                    right = _oriented(product.right[j], product.right_is_transposed)
                    plgpu.wgmma(accumulator, left, right)
            later = sum(len(list(product.terms())) for product in products[1:])
            first = meanwhile(read(*pairs[0], in_flight=later))
            if later and not self.launch.interpret:
                first = _finish_now(first)
            return [first, *(read(*pair, in_flight=0) for pair in pairs[1:])]

        def read(product: Product, accumulator: Any, in_flight: int) -> Array:
            result = plgpu.wgmma_accumulator_load(accumulator, wait_n=in_flight)
            # The interpreter's accumulators can start only from 0.
            is_missing = self.launch.interpret and product.onto is not None
            return result + product.onto if is_missing else result

        return pl.run_scoped(issue, *(plgpu.ACC(p.shape, jnp.float32) for p in products))

    def _mma(self, product: Product) -> Array:
        """Multiplies a slice of the right operand at a time, since each warp needs all of that."""
        lefts = [self._left(plane, product.left_is_transposed) for plane in product.left]
        rows, columns = product.shape
        result = self.registers(rows, columns).full(0) if product.onto is None else product.onto
        pieces = []
        # A swizzled buffer can be cut only between its rows.
        for start in range(0, product.right[0].shape[0], _SLICE):
            part, is_transposed = slice(start, start + _SLICE), product.right_is_transposed
            views = (_oriented(plane.at[part], is_transposed) for plane in product.right)
            rights = [self._load(view, plgpu.Layout.MMA_RHS) for view in views]
            own = lefts if is_transposed else [left[:, part] for left in lefts]
            total = result[:, part] if is_transposed else result
            for i, j in product.terms():
                total = self._instruction(total, own[i], rights[j])
            if is_transposed:
                pieces.append(total)
            else:
                result = total
        return jnp.concatenate(pieces, 1) if pieces else result

    def _instruction(self, total: Array, left: Array, right: Array) -> Array:
        if self.launch.interpret:  # No interpreter has `mma`.
            return total + jnp.dot(left, right, preferred_element_type=jnp.float32)
        return plgpu.mma(total, left, right)

    def _left(self, plane: Any, is_transposed: bool) -> Array:
        if not isinstance(plane, jax.Array):
            return self._load(_oriented(plane, is_transposed), plgpu.Layout.MMA_LHS)
        return plane if self.launch.interpret else _as_left_operand(plane)

    def _load(self, view: Any, layout: Callable[..., Any]) -> Array:
        return view[...] if self.launch.interpret else plgpu.load(view, layout=layout(view.dtype))


def _finish_now(results: Any) -> Any:
    """Keeps the work for `results` ahead of the next wait for the tensor cores.

    LLVM would move it down to its first use, and `ptxas` would move the wait up. No work crosses
    `pmevent`, which does nothing but count for a profiler. `nvdisasm` shows the order that results.
    """
    results = lax.optimization_barrier(results)

    @inline()
    def fence(_: object) -> None:
        llvm.inline_asm(ir.Type.parse("!llvm.void"), [], "pmevent 0;", "", has_side_effects=True)

    fence()
    return results


def _oriented(view: Any, is_transposed: bool) -> Any:
    return view.transpose((1, 0)) if is_transposed else view


def _as_left_operand(tile: Array) -> Array:
    """Renames a 16-bit tile of results as the left operand of an `mma`.

    Both layouts put each element in the same register of the same thread, but Mosaic has no cast
    between them. The way round would be through shared memory.
    """
    layout = plgpu.Layout.MMA_LHS(tile.dtype)
    result = plgpu.ShapeDtypeStruct(tile.shape, tile.dtype, layout=layout)

    @inline(arg_types=(plgpu.Layout.WGMMA,), return_type=result)
    def rename(_: object, array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        own = layout.to_mgpu()
        registers = array.registers.reshape(own.registers_shape(tile.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=own, _is_signed=None)

    return rename(tile)


def slower_for_planes(launch: Launch, x: ShapeDtypeStruct) -> str | None:
    """Says why a kernel that is bound by its matmuls loses to cuBLAS for this dtype, if it does."""
    if x.dtype == jnp.float32:
        return "a float32 product takes it three or more of bfloat16, where cuBLAS has TF32"
    return None
