"""A matmul whose bias, residual and activation or epilogue are applied in registers.

That saves XLA's separate pass over the result. The backward has no such pass to save, and stays
with XLA.
"""

from collections.abc import Sequence

from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl

from rlx_jax.lowering.common import affine
from rlx_jax.lowering.common.chains import Attached
from rlx_jax.lowering.common.numerics import activate
from rlx_jax.lowering.contract import Inlining, Launch, Lowering
from rlx_jax.lowering.pallas import Ref
from rlx_jax.lowering.triton import tiles
from rlx_jax.lowering.triton.tiles import Tile, span
from rlx_jax.policy.configs import grid

_SIDE = 128
# On an H100, the saved pass takes about as long as a 16-bit matmul of this depth. That is an
# estimate, not a timing.
_DEEPEST = 512


def unsupported_reason(
    launch: Launch,
    *operands: object,
    activation: str | None,
    linear_map: affine.Matmul,
    **_: object,
) -> str | None:
    if linear_map.is_transposed:
        return "takes no weights that are stored [out, in]"
    return "Triton has no erf" if activation == "gelu_exact" else None


def slower_reason(
    launch: Launch,
    x: ShapeDtypeStruct,
    kernel: ShapeDtypeStruct,
    *others: object,
    activation: str | None,
    epilogue: Attached | None = None,
    **_: object,
) -> str | None:
    is_nonlinear = epilogue is not None and epilogue.chain.gradient_reads_input
    if activation not in ("silu", "tanh") and not is_nonlinear:
        return "cuBLAS can apply this bias, residual or activation within its own matmul"
    if kernel.shape[0] > _DEEPEST:
        return f"past a depth of {_DEEPEST}, the matmul outweighs the pass that it would save"
    rows, cores = x.size // kernel.shape[0], launch.resident_programs(1)
    if min(rows, kernel.shape[1]) < _SIDE or rows * kernel.shape[1] < cores * _SIDE**2:
        return f"its tiles of {_SIDE} by {_SIDE} would leave the GPU partly empty"
    return tiles.matmul_slower_reason(launch, x, kernel)


def forward(
    launch: Launch,
    x: Array,
    kernel: Array,
    *addends: Array | None,
    activation: str | None,
    epilogue: Attached | None = None,
    **_: object,
) -> Array | tuple[Array, tuple[Array | None]]:
    """Returns `x @ kernel + bias + residual` after the activation or the epilogue.

    If the backward needs the value before those, that is returned as well, in training.
    """
    chain, sides = epilogue or (None, ())
    has_residual = affine.has_residual(activation, epilogue)
    rows, width = x.reshape(-1, x.shape[-1]), kernel.shape[1]
    height = launch.config.size("rows", _SIDE)
    grid = pl.cdiv(len(rows), height), pl.cdiv(width, _SIDE)

    def run(
        x: Ref,
        kernel: Ref,
        bias: Ref | None,
        residual: Ref | None,
        sides: Sequence[Ref],
        y_ref: Ref,
        z_ref: Ref | None,
    ) -> None:
        # Neighbouring programs take the same rows of `x`, and so share them in the L2 cache.
        down, across = tiles.unravel_program(*grid)
        tile = Tile(span(down, height), span(across, _SIDE))
        z = tiles.matmul(launch, tile, x, kernel)
        # Everything from here on works on the float32 accumulator, so the result is rounded once.
        if bias is not None:
            z += tiles.load_line(bias, tile.columns)[None, :]
        if residual is not None:
            z += tile.load(residual)
        if z_ref is not None:
            tile.store(z_ref, z)
        others = (tile.load(ref) if ref.ndim > 1 else tile.load_for_columns(ref) for ref in sides)
        tile.store(y_ref, chain.on_tiles(z, *others) if chain else activate(activation, z))

    bias, residual = addends
    result = ShapeDtypeStruct((len(rows), width), x.dtype)
    y, z = tiles.launch_kernel(
        launch,
        run,
        [
            rows,
            kernel,
            bias,
            None if residual is None else residual.reshape(result.shape),
            [side.reshape(result.shape) if side.ndim > 1 else side for side in sides],
        ],
        [
            result.update(dtype=chain.dtype) if chain else result,
            result if has_residual and launch.training else None,
        ],
        name="fused_matmul",
        programs=grid[0] * grid[1],
        warps=8,
        stages=3,
    )
    y = y.reshape(*x.shape[:-1], width)
    z = None if z is None else z.reshape(y.shape)
    return (y, (z,)) if has_residual else y


LOWERING = Lowering(
    forward,
    unsupported_reason=unsupported_reason,
    slower_reason=slower_reason,
    configs=grid(rows=(64, 256)),
    inlining=Inlining(tiles.GENERATED),
)
