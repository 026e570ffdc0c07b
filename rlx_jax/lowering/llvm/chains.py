"""Running a prologue or an epilogue inside a kernel that goes over the rows of a matrix."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common.chains import Attached, Chain
from rlx_jax.lowering.common.numerics import activate, activation_gradient
from rlx_jax.lowering.llvm.elementwise import Formula, on_floats
from rlx_jax.lowering.llvm.language import Index, Ref, Span, Value
from rlx_jax.lowering.llvm.row_loops import as_rows
from rlx_jax.lowering.llvm.runtime.launch import like


def formula(attached: Attached | None, *, gradient: bool = False) -> Formula | None:
    """Returns the chain, or its VJP with the cotangent first, in a form that a kernel can call."""
    return _formula(attached.chain, gradient) if attached else None


@functools.lru_cache(maxsize=512)
def _formula(chain: Chain, gradient: bool) -> Formula:
    function = chain.tile_function(gradient=gradient)
    return on_floats(function.__call__, len(function.jaxpr.invars))


@functools.cache
def named_activation(name: str | None, *, gradient: bool = False) -> Formula | None:
    """Does what `formula` does, for an activation that a public op names."""
    if name and gradient:
        return on_floats(lambda dy, z: activation_gradient(name, z, dy), 2)
    return on_floats(functools.partial(activate, name), 1) if name else None


def side_operands(attached: Attached | None) -> list[Array]:
    """Returns the side inputs as vectors and matrices."""
    return (
        [side if side.ndim == 1 else as_rows(side) for side in attached.sides] if attached else []
    )


def gradient_types(
    attached: Attached | None, wanted: Sequence[bool]
) -> list[ShapeDtypeStruct | None]:
    """Returns the types of the side inputs' gradients. A vector's is a sum, so it is float32."""
    return [
        like(side, jnp.float32 if side.ndim == 1 else None) if is_wanted else None
        for side, is_wanted in zip(side_operands(attached), wanted, strict=True)
    ]


def shape_gradients(attached: Attached | None, flat: Sequence[Array | None]) -> list[Array | None]:
    """Gives each side input's gradient the shape of that input again."""
    pairs = zip(flat, attached.sides if attached else (), strict=True)
    return [None if gradient is None else gradient.reshape(side.shape) for gradient, side in pairs]


def load_sides(sides: Sequence[Ref], row: Index, span: Span) -> list[Value]:
    return [side[span] if len(side.shape) == 1 else side[row, span] for side in sides]


def summed_gradients(gradients: Sequence[Ref | None]) -> list[Ref | None]:
    """Returns the gradients that are sums over the rows, with None in the others' places."""
    return [ref if ref and len(ref.shape) == 1 else None for ref in gradients]


def store_gradients(
    gradients: Sequence[Ref | None], row: Index, span: Span, values: Sequence[Value]
) -> None:
    """Stores the gradients that are matrices. The caller adds up the `summed_gradients`."""
    for ref, value in zip(gradients, values, strict=True):
        if ref and len(ref.shape) > 1:
            ref[row, span] = value
