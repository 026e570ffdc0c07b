"""A replacement for Flax's attention functions that calls `rlx.dot_product_attention`."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax.linen import dtypes
from jax import Array, lax

from rlx_jax.core.checks import can_broadcast
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common.attention.passes import JAX_FILL
from rlx_jax.lowering.common.sources.attention import PlainAttention
from rlx_jax.passes.costs import why_not_attention
from rlx_jax.passes.marks import leave_to_flax
from rlx_jax.policy.options import is_static_number
from rlx_jax.primitives.attention import Dropout, attention_for

Function = Callable[..., Array]
Arguments = Mapping[str, Any]
"""The arguments of one call of Flax's function, by name, with their defaults filled in."""

# A call that sets any other argument, such as one from a later Flax, is left to Flax.
_UNDERSTOOD = frozenset(
    ("query", "key", "value", "bias", "mask", "is_causal", "dtype", "promote_dtype", "precision")
) | {"dropout_rate", "dropout_rng", "broadcast_dropout", "deterministic", "force_fp32_for_softmax"}


def is_stock(attention_fn: object, stock: Function) -> bool:
    """Returns whether a layer's function is Flax's own, perhaps with some arguments bound."""
    if type(attention_fn) is functools.partial and not attention_fn.args:
        return attention_fn.func is stock
    return attention_fn is stock


def mark_if_custom(
    attention_fn: object, stock: Function
) -> contextlib.AbstractContextManager[object]:
    """Returns a context that tells `explain` if a layer has a function that we cannot replace."""
    if is_stock(attention_fn, stock):
        return contextlib.nullcontext()
    return leave_to_flax(OpKind.ATTENTION, "attention_fn is not the default")


def replacement(attention_fn: Function) -> Function:
    """Returns a function that does what Flax's `attention_fn` does, on our kernel where it can.

    It has the same signature, because Linen passes only the arguments that the signature names.
    """
    signature = inspect.signature(attention_fn)

    @functools.wraps(attention_fn)
    def attend(*args: object, **kwargs: object) -> Array:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        operands = given["query"], given["key"], given["value"]
        if promote := given.get("promote_dtype"):
            operands = promote(operands, dtype=given["dtype"])
        else:
            operands = dtypes.promote_dtype(*operands, dtype=given["dtype"])
        if reason := _unsupported_options(given) or _unsupported_arrays(given, *operands):
            with leave_to_flax(OpKind.ATTENTION, reason):
                return attention_fn(*args, **kwargs)
        return _attend(given, *operands)

    return attend


def _unsupported_options(given: Arguments) -> str | None:
    """Returns why the call's options rule the kernel out, if they do."""
    rate, is_off = given["dropout_rate"], given["deterministic"]
    if is_off is not True and not (is_static_number(rate) and rate == 0):
        if not (is_static_number(rate) and 0 < rate < 1 and isinstance(is_off, bool | None)):
            return "dropout's switch is traced, or its rate is not a constant below 1"
        if not is_off and given["dropout_rng"] is None:
            return "dropout has no key"
    if given["module"] is not None:
        return "the weights are sown"
    if not isinstance(given["precision"], str | lax.Precision | None):
        return "precision is not a name or a lax.Precision"
    others = [name for name in given if name not in _UNDERSTOOD and given[name] is not None]
    return f"{others[0]} is set" if others else None


def _unsupported_arrays(given: Arguments, query: Array, key: Array, value: Array) -> str | None:
    """Returns why the call's arrays rule the kernel out, if they do. Flax then raises or copes."""
    arrays = [query, *(jnp.asarray(a) for a in [given["bias"]] if a is not None)]
    if not all(jnp.issubdtype(array.dtype, jnp.floating) for array in arrays):
        return "the values are not real floating-point numbers"
    agree = (
        query.ndim == key.ndim >= 3
        and key.shape[:-1] == value.shape[:-1]
        and (query.shape[:-3], query.shape[-1]) == (key.shape[:-3], key.shape[-1])
        and query.shape[-2] % key.shape[-2] == 0
    )
    if not agree:
        return "the shapes of the query, key and value do not agree"
    # The batch axes are merged into one, and a sharded axis can be merged only as the first.
    if any(jax.typeof(query).sharding.spec.partitions[1:-3]):
        return "a batch axis other than the first is sharded"
    scores = (*query.shape[:-3], query.shape[-2], query.shape[-3], key.shape[-3])
    for name in ("bias", "mask"):
        if given[name] is not None and not can_broadcast(jnp.shape(given[name]), scores):
            return f"the {name} does not broadcast to the scores"
    is_masked = given["mask"] is not None or bool(given.get("is_causal"))
    skips = bool(given.get("is_causal")) and given["mask"] is None and given["bias"] is None
    known: dict[str, Any] = {
        "is_masked": is_masked,
        "skips": skips,
        "score_bytes": query.dtype.itemsize,
    }
    return why_not_attention(math.prod(scores[:-2]), *scores[-2:], **known)


def _attend(given: Arguments, query: Array, key: Array, value: Array) -> Array:
    """Calls the kernel with Flax's behaviour, and with Flax's batch axes merged into one."""
    batch = query.shape[:-3]

    def with_one_batch_axis(array: Any) -> Any:
        if array is None or len(batch) <= 1 or jnp.ndim(array) <= 3:
            return array
        rest = array.shape[-3:]
        if all(size == 1 for size in array.shape[:-3]):
            return array.reshape(rest)
        return jnp.broadcast_to(array, (*batch, *rest)).reshape(math.prod(batch), *rest)

    mask = None if given["mask"] is None else jnp.asarray(given["mask"]).astype(bool)
    operands = map(with_one_batch_axis, (query, key, value, given["bias"], mask))
    with contextlib.ExitStack() as stack:
        if (precision := given["precision"]) is not None:
            stack.enter_context(jax.default_matmul_precision(_name(precision)))
        source = PlainAttention(_fill(given, query))
        dropout = _draw_dropout(given, query, key)
        output = attention_for(
            source,
            *operands,
            is_causal=bool(given.get("is_causal")),
            dropout=dropout and dropout._replace(kept=with_one_batch_axis(dropout.kept)),
        )
    output = output.reshape(*query.shape[:-1], value.shape[-1])
    if given.get("force_fp32_for_softmax"):
        return output.astype(jnp.promote_types(output.dtype, jnp.float32))
    return output


def _draw_dropout(given: Arguments, query: Array, key: Array) -> Dropout | None:
    """Draws the very mask that Flax would, which takes the same key, chance and shape."""
    if given["deterministic"] is True or given["dropout_rate"] == 0:
        return None
    chance, heads = 1.0 - given["dropout_rate"], (*query.shape[:-3], query.shape[-2])
    heads = (1,) * len(heads) if given["broadcast_dropout"] else heads
    shape = *heads, query.shape[-3], key.shape[-3]
    return Dropout(jax.random.bernoulli(given["dropout_rng"], chance, shape), 1 / float(chance))


def _fill(given: Arguments, query: Array) -> float:
    """Returns the score that Flax gives a masked key."""
    rate = given["dropout_rate"]
    # Only NNX's function has this argument, and with no dropout it leaves the work to `jax.nn`.
    if "promote_dtype" in given and is_static_number(rate) and rate == 0:
        return JAX_FILL
    return float(jnp.finfo(query.dtype).min)


def _name(precision: str | lax.Precision) -> str:
    """Returns a layer's precision as a value for `jax.default_matmul_precision`."""
    if isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__:
        return precision
    return lax.Precision(precision).name.lower()
