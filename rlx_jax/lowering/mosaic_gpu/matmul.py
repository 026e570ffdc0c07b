"""A matmul whose bias, residual and activation or epilogue are applied in registers.

That saves XLA's separate pass over the result. The backward has no such pass to save, and stays
with XLA.
"""

from collections.abc import Sequence
from typing import Any

from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common import affine
from rlx_jax.lowering.common.chains import Attached
from rlx_jax.lowering.common.numerics import activate
from rlx_jax.lowering.contract import Inlining, Launch, Lowering
from rlx_jax.lowering.mosaic_gpu.formulas import GENERATED, compute
from rlx_jax.lowering.mosaic_gpu.matmul_tiles import DEPTH, MatmulTiles
from rlx_jax.lowering.mosaic_gpu.streams import Stream
from rlx_jax.lowering.mosaic_gpu.tensor_cores import pad_to, unsupported_reason
from rlx_jax.lowering.pallas import Ref, untimed
from rlx_jax.policy.configs import grid


def forward(
    launch: Launch,
    x: Array,
    kernel: Array,
    *addends: Array | None,
    linear_map: affine.Matmul,
    activation: str | None,
    epilogue: Attached | None = None,
) -> Array | tuple[Array, tuple[Array | None]]:
    """Returns `x @ kernel + bias + residual` after the activation or the epilogue.

    If the backward needs the value before those, that is returned as well, in training.
    """
    chain, sides = epilogue or (None, ())
    flat, is_transposed = x.reshape(-1, x.shape[-1]), linear_map.is_transposed
    rows, columns = len(flat), kernel.shape[int(not is_transposed)]
    tiles = MatmulTiles.of(launch, x.dtype, rows, columns, right_is_transposed=is_transposed)
    left = pad_to(flat, tiles.height, DEPTH)
    right = pad_to(kernel, *((tiles.width, DEPTH) if is_transposed else (DEPTH, tiles.width)))
    shape, steps = (len(left), right.shape[int(not is_transposed)]), left.shape[1] // DEPTH

    def like_result(array: Array) -> Array:
        if array.ndim == 1:
            return pad_to(array, tiles.width)
        return pad_to(array.reshape(rows, columns), tiles.height, tiles.width)

    def finish(z: Array, addends: Sequence[Array], sides: Sequence[Array]) -> tuple[Array, Array]:
        z = sum(addends, z)
        return chain.on_tiles(z, *sides) if chain else activate(activation, z), z

    def run(i: Array, j: Array, *refs: Any) -> None:
        # Neighbouring programs take the same rows of `x`, and so share them in the L2 cache.
        left, right, addend_refs, side_refs, y_ref, z_ref, ring = refs
        stream = Stream(tiles.ring, ring, steps, lambda k: tiles.sources(left, right, i, j, k))
        block, total = tiles.block(i, j), tiles.accumulate(stream, 0, steps)
        # Everything from here on works on the float32 accumulator, so the result is rounded once.
        for part, own in tiles.narrow(block, total):
            y, z = compute(part.registers, finish, own, *map(part.sides, (addend_refs, side_refs)))
            results: list[tuple[Ref | None, Array]] = [(z_ref, z), (y_ref, y)]
            for ref, tile in results:
                if ref is not None:
                    tiles.store(part, ref, tile)

    has_residual = affine.has_residual(activation, epilogue)
    result = ShapeDtypeStruct(shape, x.dtype)
    y, z = tiles.launch(
        run,
        [
            *map(tiles.cores.split, (left, right)),
            [like_result(addend) for addend in addends if addend is not None],
            list(map(like_result, sides)),
        ],
        [
            result.update(dtype=chain.dtype) if chain else result,
            result if has_residual and launch.training else None,
        ],
        name="fused_matmul",
        grid=(shape[0] // tiles.height, shape[1] // tiles.width),
    )
    y, z = (a if a is None else a[:rows, :columns].reshape(*x.shape[:-1], columns) for a in (y, z))
    return (y, (z,)) if has_residual else y  # pyright: ignore[reportReturnType]


LOWERING = Lowering(
    forward,
    unsupported_reason=unsupported_reason,
    slower_reason=untimed,
    configs=grid(columns=(64,), slots=(2, 3)),
    inlining=Inlining(GENERATED),
)
