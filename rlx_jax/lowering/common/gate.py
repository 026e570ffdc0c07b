"""A gate with any activation, such as GeGLU: a chain whose inputs all have one shape.

The common body is the chain itself. These formulas are for a backend that supplies `Rows`.
"""

from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common.chains import Chain
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.rows import Rows
from rlx_jax.lowering.contract import Launch, Question


def forward(*operands: Array, chain: Chain) -> Array:
    return chain(*operands)


def forward_with(rows: Rows, *operands: Array, chain: Chain) -> Array:
    def result(index: Array, *tiles: Array) -> list[Array]:
        return [chain.on_tiles(*tiles)]

    return rows.map(result, operands, [], [chain.dtype], accumulator(*operands))[0]


def backward_with(
    rows: Rows, *inputs: Array, chain: Chain, wanted: tuple[bool, ...]
) -> tuple[Array, ...]:
    def gradients(index: Array, *tiles: Array) -> list[Array]:
        return chain.gradients_on_tiles(tiles[-1], *tiles[:-1])

    return tuple(rows.map(gradients, inputs, [], chain.input_dtypes, accumulator(*inputs)))


def needing_only(steps: frozenset[str]) -> Question:
    """Returns the `unsupported_reason` of a backend that can generate these steps."""

    def reason(launch: Launch, *operands: ShapeDtypeStruct, chain: Chain) -> str | None:
        lacking = sorted(chain.needs(gradient=bool(launch.wanted)) - steps)
        return f"the kernel has no {', '.join(lacking)}" if lacking else None

    return reason
