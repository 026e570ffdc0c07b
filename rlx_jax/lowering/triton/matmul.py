"""A matrix product whose bias, residual and activation are applied in registers.

It saves XLA's pass over the result. The backward has no such pass to save, and stays with XLA.
"""

from typing import Any

from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl

from rlx_jax.lowering.common import affine
from rlx_jax.lowering.common.chains import Attached
from rlx_jax.lowering.common.numerics import activate
from rlx_jax.lowering.contract import Inlining, Launch, Lowering
from rlx_jax.lowering.triton import tiles
from rlx_jax.lowering.triton.tiles import Tile, span
from rlx_jax.policy.configs import grid

_SIDE = 128
_DEEPEST = 512  # On an H100, the pass is about as long as a 16-bit product of this depth.


def unsupported_reason(
    launch: Launch, *operands: Any, activation: str | None, linear_map: Any, **_: object
) -> str | None:
    if linear_map.is_transposed:
        return "takes no weights that are stored [out, in]"
    return "Triton has no erf" if activation == "gelu_exact" else None


def slower_reason(launch: Launch, x: Any, kernel: Any, *others: Any, **attrs: Any) -> str | None:
    is_nonlinear = "epilogue" in attrs and attrs["epilogue"].chain.gradient_reads_input
    if attrs["activation"] not in ("silu", "tanh") and not is_nonlinear:
        return "cuBLAS can apply this bias, residual or activation within its own product"
    if kernel.shape[0] > _DEEPEST:
        return f"past a depth of {_DEEPEST}, the product outweighs the pass that it would save"
    if x.size < _SIDE * kernel.shape[0]:
        return f"under {_SIDE} rows leave its tiles mostly empty"
    return tiles.costly_product(launch, x, kernel)


def forward(
    launch: Launch,
    x: Array,
    kernel: Array,
    *addends: Array | None,
    activation: str | None,
    epilogue: Attached | None = None,
    **_: object,
) -> Any:
    chain, sides = epilogue or (None, ())
    has_residual = affine.has_residual(activation, epilogue)
    rows, width = x.reshape(-1, x.shape[-1]), kernel.shape[1]
    height = launch.config.size("rows", _SIDE)
    grid = pl.cdiv(len(rows), height), pl.cdiv(width, _SIDE)

    def run(
        x: Any, kernel: Any, bias: Any, residual: Any, sides: Any, y_ref: Any, z_ref: Any
    ) -> None:
        down, across = tiles.unravel_program(*grid)
        tile = Tile(span(down, height), span(across, _SIDE))
        z = tiles.product(launch, tile, x, kernel)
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
    outputs = tiles.launch_kernel(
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
    y, z = (None if a is None else a.reshape(*x.shape[:-1], width) for a in outputs)
    return (y, (z,)) if has_residual else y


LOWERING = Lowering(
    forward,
    unsupported_reason=unsupported_reason,
    slower_reason=slower_reason,
    configs=grid(rows=(64, 256)),
    inlining=Inlining(tiles.GENERATED),
)
