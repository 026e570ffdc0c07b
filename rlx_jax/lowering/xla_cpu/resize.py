"""Nearest-neighbour doubling, with a backward that XLA:CPU fuses into one loop."""

from jax import Array

from rlx_jax.lowering.common import resize
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.contract import FLOAT8, FLOATS, Launch, Lowering

_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32")


def forward(launch: Launch, x: Array) -> Array:
    return resize.forward(x)  # Already one copy at full bandwidth.


def backward(launch: Launch, dy: Array) -> Array:
    blocks = resize.as_blocks(dy)
    # Adding four slices is elementwise work, where the common body has a reduction.
    a, b, c, d = (blocks[..., i, :, j, :].astype(accumulator(dy)) for i in (0, 1) for j in (0, 1))
    return ((a + b) + (c + d)).astype(dy.dtype)


LOWERING = Lowering(forward, backward, dtypes=(*FLOATS, *FLOAT8, *_INTEGERS))
