"""`silu(gate) * up`, with both gradients from one kernel."""

from typing import Any

from rlx_jax.lowering.common import swiglu
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.triton import tiles
from rlx_jax.lowering.triton.rows import TiledRows


def drawback(launch: Launch, gate: Any, up: Any) -> str:
    return tiles.XLA_IS_MINIMAL


def forward(launch: Launch, *operands: Any) -> Any:
    return swiglu.forward_with(TiledRows(launch, "swiglu"), *operands)


def backward(launch: Launch, *inputs: Any) -> Any:
    return swiglu.backward_with(TiledRows(launch, "swiglu"), *inputs)
