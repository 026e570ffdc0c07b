"""Softmax cross-entropy that reads the logits once forward and once backward."""

from typing import Any

from rlx_jax.lowering.common import cross_entropy
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.mosaic_tpu import blocks
from rlx_jax.lowering.mosaic_tpu.rows import BlockedRows


def drawback(launch: Launch, logits: Any, labels: Any) -> str | None:
    return blocks.costly_dtype(logits)


def forward(launch: Launch, *operands: Any) -> Any:
    return cross_entropy.forward_with(BlockedRows(launch, "cross_entropy"), *operands)


def backward(launch: Launch, *inputs: Any) -> Any:
    rows = BlockedRows(launch, "cross_entropy")
    return cross_entropy.backward_with(rows, *inputs, labels_wanted=launch.wanted[1])
