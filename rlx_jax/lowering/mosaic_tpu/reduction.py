"""Reductions of rows. Other axes are transposed to the end first."""

from typing import Any

from rlx_jax.lowering.common import reduction
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.mosaic_tpu.rows import BlockedRows


def drawback(launch: Launch, x: Any, **attrs: Any) -> str:
    return reduction.XLA_IS_MINIMAL


def forward(launch: Launch, x: Any, **attrs: Any) -> Any:
    return reduction.forward_with(BlockedRows(launch, "reduce"), x, **attrs)


def backward(launch: Launch, *inputs: Any, **attrs: Any) -> Any:
    return reduction.backward_with(BlockedRows(launch, "reduce"), *inputs, **attrs)
