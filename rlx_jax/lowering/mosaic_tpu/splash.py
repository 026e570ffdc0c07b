"""JAX's own splash attention, for the calls that it can take. Unlike ours, it has run on TPUs."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from rlx_jax.lowering.borrowed import Linearized, without_dead_code
from rlx_jax.lowering.common.attention import masking, passes
from rlx_jax.lowering.common.attention.operands import OUTPUT, ROWS, Operands, Options, arrange
from rlx_jax.lowering.common.attention.tile import Saved
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.mosaic_tpu import blocks

_SIDE = 512


def why_not(launch: Launch, call: Operands, options: Options) -> str | None:
    """Says why splash attention cannot take a call, if it cannot."""
    sizes = call.sizes
    hides_keys = call.mask is not None or call.key_lengths is not None
    objections = {
        "was found slower by tuning": dict(launch.config.sizes).get("own_kernel"),
        "takes no float16": call.query.dtype == jnp.float16,
        f"takes lengths that {blocks.LANES} divides": any(sizes[d] % blocks.LANES for d in "ts"),
        "takes no bias": call.bias is not None,
        "has no dropout": call.kept is not None,
        "takes no traced offset": call.offset is not None,
        "has no gradient for the logsumexp": options.with_logsumexp and launch.training,
        "takes a traced mask only if that hides whole keys": call.mask is not None
        and call.mask.shape[1:4] != (1, 1, 1),
        "takes segments or hidden keys, but not both": hides_keys and call.key_segments is not None,
        "takes no window that leaves a query no key": masking.may_see_nothing(
            Operands(*call[:3]), options
        ),
    }
    return next((reason for reason, holds in objections.items() if holds), None)


def _segments(call: Operands) -> splash.SegmentIds | None:
    """Returns segment ids that stand for the call's own, or for its hidden keys."""
    if call.key_segments is not None:
        ids = call.query_segments, call.key_segments
    elif call.mask is not None or call.key_lengths is not None:
        keys = Operands(*call[:3], mask=call.mask, key_lengths=call.key_lengths).over_scores()
        seen = masking.visible(keys, Options(1.0), jnp.int32(0), jnp.arange(call.sizes["s"]))
        ids = jnp.ones((1, 1)), seen[:, 0, 0, 0]  # pyright: ignore[reportOptionalSubscript]
    else:
        return None
    pairs = zip(ids, "ts", strict=True)
    shaped = (jnp.broadcast_to(a, (call.sizes["b"], call.sizes[dim])) for a, dim in pairs)
    return splash.SegmentIds(*(array.astype(jnp.int32) for array in shaped))


def _linearize(launch: Launch, call: Operands, options: Options) -> Linearized:
    """Runs the forward. Its arrays have all the query heads as one axis, before the positions."""
    sizes, window = call.sizes, (options.before, options.after)
    heads, shape = sizes["k"] * sizes["g"], (sizes["t"], sizes["s"])
    rows, columns = (math.gcd(launch.config.size("side", _SIDE), size) for size in shape)
    mask = splash.FullMask(shape) if window == (None, None) else splash.LocalMask(shape, window, 0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(
            block_q=rows,
            block_kv=columns,
            block_q_dkv=rows,
            block_kv_dkv=columns,
            block_q_dq=rows,
            block_kv_dq=columns,
        ),
        mask_value=passes.JAX_FILL,
        attn_logits_soft_cap=options.softcap,
        interpret=launch.interpret,
    )

    def attend(query: Array, key: Array, value: Array) -> Any:
        own = call._replace(query=query, key=key, value=value).clear_padding()
        scaled = (own.query.astype(jnp.float32) * options.scale).astype(query.dtype)
        arrays = lax.collapse(scaled, 2, 4), own.key, own.value
        return jax.vmap(kernel)(*(array.swapaxes(1, 2) for array in arrays), _segments(call))

    return Linearized.of(attend, *call[:3], rows=(sizes["b"], heads, sizes["t"]))


def _by_head(array: Array) -> Array:
    return lax.collapse(arrange(array, OUTPUT, "bkgte"), 1, 3)


def attend(launch: Launch, call: Operands, options: Options) -> passes.Attended:
    with blocks.running_jax_kernels(launch, call.query):
        linearized = _linearize(launch, call, options)
    logsumexp = linearized.logsumexp.reshape([call.sizes[dim] for dim in ROWS])
    output = arrange(linearized.output.reshape(*logsumexp.shape, -1), "bkgte", OUTPUT)
    # A query that saw no key has only the fill among its scores. Ours then has a total of 0.
    is_empty = logsumexp < passes.JAX_FILL / 2
    if call.query_lengths is not None:
        is_empty |= jnp.arange(call.sizes["t"]) >= arrange(call.query_lengths, "b", ROWS)
    output = jnp.where(arrange(is_empty, ROWS, OUTPUT), 0, output)
    return output, jnp.where(is_empty, 0.0, logsumexp), jnp.where(is_empty, 0.0, 1.0)


def backward(launch: Launch, *inputs: Any, options: Options) -> tuple[Array | None, ...]:
    output, _, total = inputs[len(Operands._fields)]

    def pull_back(options: Options, call: Operands, saved: Saved, *arrays: Array) -> Any:
        output, total, cotangent = arrays
        # An empty row has no cotangent, and a logsumexp that keeps its weights at 0.
        logsumexp = jnp.where(total == 0, 1e30, saved.top + saved.log_total)
        seed = jnp.where(arrange(total == 0, ROWS, OUTPUT), 0, cotangent)
        saved_arrays = _by_head(output), lax.collapse(logsumexp, 1, 3), _by_head(seed)
        return *_linearize(launch, call, options).pull_back(*saved_arrays), None

    def differentiate(call: Operands, options: Options, saved: Saved, cotangent: Array) -> Any:
        run = functools.partial(pull_back, options)
        with blocks.running_jax_kernels(launch, call.query):
            return without_dead_code(run, call, saved, output, total, cotangent)

    return passes.backward_with(differentiate, *inputs, options=options)
