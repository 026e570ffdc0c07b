"""Softmax cross-entropy that reads the logits once forward and once backward."""

from typing import Any

from rlx_jax.lowering.common import cross_entropy
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.triton.rows import TiledRows


def forward(launch: Launch, *operands: Any) -> Any:
    return cross_entropy.forward_with(TiledRows(launch, "cross_entropy"), *operands)


def backward(launch: Launch, *inputs: Any) -> Any:
    rows = TiledRows(launch, "cross_entropy")
    return cross_entropy.backward_with(rows, *inputs, labels_wanted=launch.wanted[1])
