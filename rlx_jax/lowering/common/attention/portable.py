"""The common lowering of attention, in the form that suits the device."""

from typing import Any

from jax import Array

from rlx_jax.lowering.common.attention import bands, loops, passes
from rlx_jax.lowering.common.attention.operands import Operands, Options
from rlx_jax.policy import targets


def forward(*operands: Array | None, options: Options, reversible: bool = False) -> passes.Results:
    if not targets.expects_gpu():
        return loops.forward(*operands, options=options, reversible=reversible)
    return passes.forward_results(options, bands.attend(Operands(*operands), options, reversible))


def backward(*inputs: Any, options: Options) -> tuple[Array | None, ...]:
    if not targets.expects_gpu():
        return loops.backward(*inputs, options=options)
    return passes.backward_with(bands.differentiate, *inputs, options=options)
