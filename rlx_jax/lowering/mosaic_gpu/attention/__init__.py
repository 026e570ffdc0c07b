"""Flash attention (Dao et al., 2022, arXiv:2205.14135), with the overlap of its third version.

A program keeps one block of queries or keys, and streams the blocks of the other that it can see.
Those tiles of scores are its line. Each gradient has a kernel that owns its output tiles, so
nothing needs atomics. Dimensions have the letters of `common.attention.operands.DIMS`.
"""

import functools

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common.attention import passes
from rlx_jax.lowering.common.attention.loops import FEW_QUERIES
from rlx_jax.lowering.common.attention.operands import Operands, Options
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.mosaic_gpu import tensor_cores
from rlx_jax.lowering.mosaic_gpu.attention import gradients, outputs
from rlx_jax.lowering.mosaic_gpu.attention.sizes import choose_sizes, padded_head
from rlx_jax.policy.configs import grid

# With fewer scores in a head, they are no larger than its operands, and XLA moves as little.
_FEWEST_SCORES = 128 * 128
_FEWEST_CACHED = 512


def unsupported_reason(
    launch: Launch, *operands: ShapeDtypeStruct | None, options: Options
) -> str | None:
    call = Operands(*operands)
    if reason := tensor_cores.unsupported_reason(launch) or call.too_wide():
        return reason
    kernels = ["forward", "query", "key"] if launch.training else ["forward"]
    kernels += ["bias"] * (call.bias is not None and any(launch.wanted[3:4]))
    if all(choose_sizes(launch, call, options, kernel) for kernel in kernels):  # pyright: ignore[reportArgumentType]
        return None
    heads = f"{call.query.dtype} heads of size {max(call.sizes[dim] for dim in 'he')}"
    return f"{heads} do not fit in the shared memory of {launch.target.device_kind}"


def slower_reason(
    launch: Launch, *operands: ShapeDtypeStruct | None, options: Options
) -> str | None:
    call = Operands(*operands)
    sizes = call.sizes
    if sizes["t"] > FEW_QUERIES:
        is_short = sizes["t"] * sizes["s"] < _FEWEST_SCORES
        return "so few scores take XLA no longer than their operands do" if is_short else None
    if launch.training or sizes["s"] < _FEWEST_CACHED:
        return f"{FEW_QUERIES} queries or fewer fill no tile, and XLA reads the keys only once"
    is_padded = sizes["s"] % 64 or any(padded_head(sizes[dim]) != sizes[dim] for dim in "he")
    if is_padded or call.key.dtype == jnp.float32:
        return "it would copy the cache, unless that is 16-bit with a length that 64 divides"
    return None


def forward(launch: Launch, *operands: Array | None, options: Options) -> passes.Results:
    call, options = Operands(*operands), passes.with_source(launch, options)
    attend = outputs.decode if call.sizes["t"] <= FEW_QUERIES else outputs.attend
    return passes.forward_results(options, attend(launch, call, options))


def backward(launch: Launch, *inputs: object, options: Options) -> tuple[Array | None, ...]:
    differentiate = functools.partial(gradients.differentiate, launch)
    return passes.backward_with(differentiate, *inputs, options=passes.with_source(launch, options))


LOWERING = Lowering(
    forward,
    backward,
    unsupported_reason=unsupported_reason,
    slower_reason=slower_reason,
    configs=grid(step=(32, 64), slots=(2, 4), warpgroups=(1,)),
    applies_source=True,
)
