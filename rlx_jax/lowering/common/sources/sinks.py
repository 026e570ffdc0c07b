"""Attention with sinks as plain code computes it.

A sink outweighs every masked key, so no row needs the care that one with no key needs without it.
The kernel then differs from the plain code only if an operand is not finite, or if a sink is as low
as the mask's fill. In those cases a CPU computes every query again by the dense formula.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from rlx_jax.lowering.common.attention.operands import Operands, Options
from rlx_jax.lowering.common.attention.passes import Attended
from rlx_jax.lowering.common.sources.attention import PlainAttention, any_not_finite
from rlx_jax.lowering.contract import Body
from rlx_jax.policy import targets


@dataclasses.dataclass(frozen=True)
class PlainSinks(PlainAttention):
    """The `Source` of a raised attention whose last operand is its sinks."""

    def forward(self, run: Body, *operands: Any, options: Options) -> tuple[Array, Attended]:
        output, attended = run(*operands, options=options)
        if targets.expects_gpu():  # The loop would make the host wait.
            return output, attended
        call, sinks = Operands(*operands[:-1]), operands[-1]
        rows = jnp.broadcast_to(self._may_differ(call, sinks, options), attended[1].shape)
        attended = self.redo_outputs(call, options, rows, attended, sinks)
        return attended[0], attended

    def backward(self, run: Body, *inputs: Any, options: Options) -> tuple[Array | None, ...]:
        *gradients, dsinks = run(*inputs, options=options)
        if targets.expects_gpu():
            return *gradients, dsinks
        *operands, sinks, (output, top, _), cotangent = inputs
        call = Operands(*operands)
        is_spoilt = self._may_differ(call, sinks, options) | any_not_finite(output, cotangent)
        rows, sums = jnp.broadcast_to(is_spoilt, top.shape), [*gradients[:4], dsinks]
        *sums, dsinks = self.redo_gradients(
            call, options, rows, cotangent, (sums, is_spoilt), sinks
        )
        return *sums, *gradients[4:], dsinks

    def _may_differ(self, call: Operands, sinks: Array, options: Options) -> Array:
        is_low = (sinks.astype(jnp.float32) <= self.fill / 2).any()
        return any_not_finite(*call[:3], sinks) | is_low | self.has_high_bias(call, options)
