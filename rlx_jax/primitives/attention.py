"""Scaled dot-product attention."""

import contextlib
import dataclasses
import functools
import math
import numbers
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.autodiff import WithResiduals
from rlx_jax.core.kernel import Kernel
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common import plain
from rlx_jax.lowering.common.attention import portable
from rlx_jax.lowering.common.attention import sinks as with_sinks
from rlx_jax.lowering.common.attention.operands import Operands, Options
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.sources.attention import PlainAttention
from rlx_jax.lowering.common.sources.sinks import PlainSinks
from rlx_jax.lowering.natives import cudnn, llvm, mosaic_gpu, mosaic_tpu, triton, xla_cpu
from rlx_jax.policy.config import only_backend
from rlx_jax.policy.options import checked_options, is_static_number

_OP = "dot_product_attention"
_REACH = 2**29  # Windows and offsets are clipped to this, so that their sums fit in int32.
# These are the values of `jax.nn`'s `implementation`, each as a context that narrows dispatch.
_IMPLEMENTATIONS = {
    None: contextlib.nullcontext,
    "xla": functools.partial(only_backend, "xla_cpu"),
    "cudnn": functools.partial(only_backend, "cudnn", required_for=OpKind.ATTENTION),
}


def _signature(options: Options, has_sinks: bool = False) -> str:
    output, rows, scores = "b* t k* g* e", "b* k* g* t", "b* k* g* t s"
    # The operands are those of `Operands`. There are `k` key heads, each serving `g` query heads.
    operands = f"b* t k* g* h, b* s k* h, b* s k* e, {scores}, {scores}, b*, b*, b*, b* t, b* s"
    operands += f", {scores}" + f", {rows}" * has_sinks
    outputs = output + ", b* t k* g*" * options.with_logsumexp
    return f"{operands} -> {outputs} | {output}, {rows}, {rows}"


def _public_options(options: Options) -> dict[str, object]:
    return {
        "scale": options.scale,
        "local_window_size": (options.before, options.after),
        "logit_softcap": options.softcap,
        "return_residual": options.with_logsumexp,
    }


# Every lowering works through the scores a tile at a time with an online softmax, as in
# FlashAttention (Dao et al., 2022). The residuals are the output and two statistics for each query.
ATTENTION = Kernel(
    OpKind.ATTENTION,
    _signature,
    forward=portable.forward,
    autodiff=WithResiduals(
        portable.backward, reversible=functools.partial(portable.forward, reversible=True)
    ),
    natives=(
        llvm.attention,
        xla_cpu.attention,
        cudnn.attention,
        mosaic_gpu.attention,
        triton.attention,
        mosaic_tpu.attention,
    ),
    public_options=_public_options,
    added_operands=1,
    alias=_OP,
    backward_kinds=(OpKind.ATTENTION_BACKWARD, OpKind.ATTENTION_BACKWARD_ALL),
    decomposed=plain.attention,
)
# The sinks are one more operand, which every backend gets by the same steps around its own kernels.
WITH_SINKS = dataclasses.replace(
    ATTENTION,
    signature=functools.partial(_signature, has_sinks=True),
    forward=functools.partial(with_sinks.forward_with, portable.forward),
    autodiff=WithResiduals(
        functools.partial(with_sinks.backward_with, portable.backward),
        reversible=functools.partial(with_sinks.forward_with, portable.forward, reversible=True),
    ),
    natives=tuple(map(with_sinks.native, ATTENTION.natives)),
    added_operands=2,
    is_public=False,
    decomposed=plain.attention_with_sinks,
)


def call_kernel(source: PlainAttention | None, *operands: Array | None, options: Options) -> Any:
    """Calls the kernel on the `Operands`, which the sinks may follow."""
    if len(operands) == len(Operands._fields):
        return ATTENTION.in_place_of(source)(*operands, options=options)
    return WITH_SINKS.in_place_of(source and PlainSinks(**vars(source)))(*operands, options=options)


def _with_rank(array: Array, rank: int) -> Array:
    return jnp.expand_dims(array, range(rank - array.ndim))


def _heads(query: ArrayLike, key: ArrayLike, value: ArrayLike) -> list[Array]:
    """Checks the query, key and value, and returns them as `[batch, length, heads, size]`."""
    named = {"query": query, "key": key, "value": value}
    arrays = [checks.floating(_OP, name, array) for name, array in named.items()]
    shapes = ", ".join(f"{name} {a.shape}" for name, a in zip(named, arrays, strict=True))
    if any(array.ndim > 4 for array in arrays):
        raise ValueError(
            f"{_OP}: arrays must be [batch, length, heads, size] or [length, heads, size], but got "
            f"{shapes}. Merge the batch axes, or use jax.vmap."
        )
    q, k, v = (_with_rank(array, 4) for array in arrays)
    if k.shape[:3] != v.shape[:3] or q.shape[::3] != k.shape[::3] or q.shape[3] == 0:
        raise ValueError(
            f"{_OP}: query [B, T, N, H], key [B, S, K, H] and value [B, S, K, E] must agree, with "
            f"H > 0, but got {shapes}. Heads come after the length: transpose [B, N, T, H]."
        )
    if k.shape[2] == 0 or q.shape[2] % k.shape[2]:
        raise ValueError(
            f"{_OP}: the number of query heads must be a multiple of that of key heads, but got "
            f"{shapes}. Heads come after the length: transpose [B, N, T, H]."
        )
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(
            f"{_OP}: query, key and value must have one dtype, but have {q.dtype}, {k.dtype} and "
            f"{v.dtype}. Convert them with astype."
        )
    return [q, k, v]


def _per_score(name: str, array: Array, shape: tuple[int, ...], key_heads: int) -> Array:
    """Checks a bias or a mask, and splits its head axis into key heads and their groups."""
    checks.broadcasts(_OP, name, array, shape)
    batch, heads, *rest = _with_rank(array, 4).shape
    grouped = (1, 1) if heads == 1 else (key_heads, heads // key_heads)
    return array.reshape(batch, *grouped, *rest)


def _sinks(sinks: ArrayLike | None, *heads: ArrayLike) -> Array | None:
    """Checks the sinks, and returns them as `[1, N, 1]`."""
    if sinks is None:
        return None
    sinks, count = checks.floating(_OP, "sinks", sinks), _heads(*heads)[0].shape[2]
    if sinks.shape != (count,):
        raise ValueError(
            f"{_OP}: sinks must have one logit for each query head, shape ({count},), but have "
            f"shape {sinks.shape}. Reshape or broadcast them."
        )
    return sinks[None, :, None]


def _bias(bias: ArrayLike) -> Array:
    bias = jnp.asarray(bias)
    if bias.dtype == bool:
        raise TypeError(f"{_OP}: bias must hold numbers, but is boolean. Pass it as mask.")
    is_integer = jnp.issubdtype(bias.dtype, jnp.integer)
    return checks.floating(_OP, "bias", bias.astype(jnp.float32) if is_integer else bias)


def _mask(mask: ArrayLike) -> Array:
    mask = jnp.asarray(mask)
    if mask.dtype != bool:
        raise ValueError(
            f"{_OP}: mask must be boolean, but has dtype {mask.dtype}. Pass mask != 0, or pass an "
            "additive mask as bias."
        )
    return mask


def _integers(name: str, values: object, *shapes: tuple[int, ...]) -> Array:
    array = jnp.asarray(values)
    if not jnp.issubdtype(array.dtype, jnp.integer) or array.shape not in shapes:
        raise ValueError(
            f"{_OP}: {name} must be integers of shape {' or '.join(map(str, shapes))}, but got "
            f"{array.dtype} of shape {array.shape}. Convert or reshape it."
        )
    return array


def _clip(array: Array, low: int, high: int) -> Array:
    """Returns integers clipped to a range, as int32. A bound may lie outside their own dtype."""
    limits = jnp.iinfo(array.dtype)
    return jnp.clip(array, max(low, limits.min), min(high, limits.max)).astype(jnp.int32)


def _lengths(name: str, lengths: ArrayLike | None, of: Array) -> Array | None:
    """Returns sequence lengths as int32, from 0 to the length of the array `of`."""
    if lengths is None:
        return None
    return jnp.minimum(_clip(_integers(name, lengths, of.shape[:1]), 0, _REACH), of.shape[1])


def _segments(ids: Any, query: Array, key: Array) -> list[Array | None]:
    """Returns the segment ids of the queries and of the keys, each `[batch, length]` or None."""
    if ids is None:
        return [None, None]
    is_pair = isinstance(ids, tuple) and len(ids) == 2 and all(np.ndim(part) for part in ids)
    if not is_pair and query.shape[1] != key.shape[1]:
        raise ValueError(
            f"{_OP}: one array of segment_ids needs as many queries as keys, but there are "
            f"{query.shape[1]} and {key.shape[1]}. Pass a tuple: (query_ids, key_ids)."
        )
    parts = []
    for part, of in zip(ids if is_pair else (ids, ids), (query, key), strict=True):
        part = _integers("segment_ids", part, of.shape[:2], (1, of.shape[1]), of.shape[1:2])
        parts.append(jnp.broadcast_to(part.astype(jnp.int32), of.shape[:2]))
    return parts


def _sides(size: Any) -> list[Any]:
    """Returns the two sides of `local_window_size`, which may be traced."""
    if size is None:
        return [None, None]
    sides = list(size) if isinstance(size, tuple | list) or np.ndim(size) else [size, size]
    if len(sides) != 2 or any(side is None or np.ndim(side) for side in sides):
        raise ValueError(
            f"{_OP}: local_window_size must be a number or a pair (left, right), but got {size!r}."
        )
    return sides


def _static_window(sides: list[Any], is_causal: bool, offset: int) -> list[int | None]:
    """Returns how far before and after its index a query sees. None is no static limit."""
    before, after = (side if is_static_number(side) else None for side in sides)
    if is_causal:
        after = 0 if after is None else min(after, 0)
    return [
        None if side is None else math.floor(max(-_REACH, min(float(side) + shift, _REACH)))
        for side, shift in ((before, -offset), (after, offset))
    ]


def _with_traced_window(
    mask: Array | None, sides: list[Any], offset: ArrayLike, queries: int, keys: int
) -> Array | None:
    """Adds a window's traced sides to the mask, since no kernel can be built around them."""
    for side, sign in zip(sides, (-1, 1), strict=True):
        if side is not None and not is_static_number(side):
            rows = jnp.arange(queries).reshape(1, 1, 1, -1, 1) + jnp.reshape(
                offset, (-1, 1, 1, 1, 1)
            )
            near = sign * (jnp.arange(keys).reshape(1, 1, 1, 1, -1) - rows) <= side
            mask = near if mask is None else mask & near
    return mask


def _resolve_scale(heads: list[Array], scale: Any) -> tuple[list[Array], float]:
    """Returns the query, key and value, and a static scale for the kernel.

    A traced scale is multiplied into the query instead, in float32 or wider so that it cannot
    overflow a 16-bit one.
    """
    size = heads[0].shape[-1]
    if scale is None:
        scale = (size if isinstance(size, int) else jnp.array(size)) ** -0.5
    if np.size(scale) != 1:
        raise ValueError(
            f"{_OP}: scale must be a scalar, but has shape {np.shape(scale)}. Multiply the query "
            "by it, and pass scale=1."
        )
    if is_static_number(scale):
        return heads, checks.number(_OP, "scale", scale)
    query, key, value = (array.astype(accumulator(array)) for array in heads)
    return [query * jnp.asarray(scale, query.dtype).reshape(()), key, value], 1.0


class Dropout(NamedTuple):
    """Dropout on the weights, with its mask already drawn."""

    kept: Array
    """It is boolean, and broadcasts to `[B, N, T, S]`."""
    scale: float
    """Multiplies the weights that are kept."""


def _draw_dropout(rate: float, random_key: Array | None, *heads: ArrayLike) -> Dropout | None:
    if not 0 <= rate < 1:
        raise ValueError(
            f"{_OP}: dropout_rate must be at least 0 and below 1, but is {rate}. It is the chance "
            "that a weight is dropped, such as 0.1."
        )
    if rate == 0:
        return None
    if random_key is None:
        raise ValueError(
            f"{_OP}: a dropout_rate above 0 needs a dropout_key, but got {rate} and no key. Pass "
            "dropout_key=jax.random.key(seed), or dropout_rate=0 when not training."
        )
    q, k, _ = _heads(*heads)
    shape = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
    # A float32 chance draws the same mask in 64-bit mode too.
    kept = jax.random.bernoulli(random_key, np.float32(1 - rate), shape)
    return Dropout(kept, 1 / (1 - rate))


class _Keywords(TypedDict, total=False):
    """The options of `dot_product_attention` that do not affect the type of its result."""

    scale: ArrayLike | None
    is_causal: bool
    query_seq_lengths: ArrayLike | None
    key_value_seq_lengths: ArrayLike | None
    local_window_size: int | tuple[int, int] | None
    implementation: Literal["xla", "cudnn"] | None
    query_offset: ArrayLike
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None
    logit_softcap: float | None
    dropout_rate: float
    dropout_key: Array | None
    sinks: ArrayLike | None


# The overloads overlap as `jax.nn`'s do, so that this can be assigned wherever that is expected.
@overload
def dot_product_attention(  # pyright: ignore[reportOverlappingOverload]
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> Array: ...
@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[True] = ...,
    **options: Unpack[_Keywords],
) -> tuple[Array, Array]: ...
@checked_options
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
    query_offset: ArrayLike = 0,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    logit_softcap: float | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    sinks: ArrayLike | None = None,
) -> Array | tuple[Array, Array]:
    """Computes `softmax(cap(scale · q kᵀ) + bias) v` without ever holding all the scores.

    It is a drop-in for `jax.nn.dot_product_attention`, with further options. The scores are formed
    a tile at a time, as in FlashAttention ([Dao et al., 2022](https://arxiv.org/abs/2205.14135)).
    Scores and sums are float32 or wider. A query that sees no key gets the mean of the values.

    Args:
        query: `[B, T, N, H]`, or `[T, N, H]`.
        key: `[B, S, K, H]`, of the query's dtype. Each head serves `N // K` query heads.
        value: `[B, S, K, E]`, of the query's dtype.
        bias: Added to the scores. It broadcasts to `[B, N, T, S]`, and has a gradient.
        mask: Boolean, and broadcasts to `[B, N, T, S]`. A score takes part where it is true.
        scale: A scalar that multiplies the scores. The default is `1 / sqrt(H)`.
        is_causal: Whether a query sees no key later than its own position.
        query_seq_lengths: Integers, `[B]`. Later queries give 0.
        key_value_seq_lengths: Integers, `[B]`. Later keys and values are not seen, and may hold
            NaN.
        local_window_size: How many keys a query sees `(before, after)` its own position.
        implementation: None follows the dispatch policy. `"xla"` uses no GPU or TPU kernel, and
            `"cudnn"` requires cuDNN's.
        return_residual: Whether to return also the scores' logsumexp. Unlike `jax.nn`'s it has a
            gradient, so results over parts of the keys can be merged by it.
        query_offset: Query `i` is at position `query_offset + i`. It may be traced, or `[B]`.
        segment_ids: `[B, T]`, or a tuple of `[B, T]` and `[B, S]`. A query sees only keys of its
            own segment.
        logit_softcap: `c` in `cap(s) = c · tanh(s / c)`, or None for no cap.
        dropout_rate: The chance that a weight is dropped after the softmax, from 0 to below 1. The
            others are divided by `1 - dropout_rate`. A query that sees no key drops none.
        dropout_key: The random key, which a rate above 0 needs. The weights that stay are
            `jax.random.bernoulli(dropout_key, 1 - dropout_rate, (B, N, T, S))` in float32, as in
            Flax with `broadcast_dropout=False`. That mask is stored, at one byte for each score.
        sinks: `[N]`, a logit for each head that joins every softmax and has no value, as in
            gpt-oss. It has a gradient, is not scaled or capped, and counts in the logsumexp. With
            sinks, a query that sees no key gets 0.

    Returns:
        The output, `[B, T, N, E]`, in the query's dtype. With `return_residual`, a tuple of that
            and the logsumexp, `[B, T, N]`.

    Raises:
        ValueError: If the shapes or the dtypes of the arrays do not agree.
        LegalizeError: If `implementation="cudnn"` and cuDNN cannot run the call.

    Examples:
        >>> x = jnp.arange(3.0).reshape(3, 1, 1)
        >>> dot_product_attention(0 * x, x, x, is_causal=True).ravel().tolist()
        [0.0, 0.5, 1.0]
    """
    return attention_for(
        None,
        query,
        key,
        value,
        bias,
        mask,
        scale=scale,
        is_causal=is_causal,
        lengths=(query_seq_lengths, key_value_seq_lengths),
        local_window_size=local_window_size,
        implementation=implementation,
        return_residual=return_residual,
        query_offset=query_offset,
        segment_ids=segment_ids,
        logit_softcap=logit_softcap,
        dropout=_draw_dropout(dropout_rate, dropout_key, query, key, value),
        sinks=_sinks(sinks, query, key, value),
    )


def attention_for(
    source: PlainAttention | None,
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    lengths: tuple[ArrayLike | None, ArrayLike | None] = (None, None),
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    query_offset: ArrayLike = 0,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    logit_softcap: float | None = None,
    dropout: Dropout | None = None,
    sinks: Array | None = None,
) -> Any:
    """Computes `dot_product_attention`, keeping the behaviour of any plain code `source`.

    Here the sinks have three axes, and broadcast to `[B, N, T]`.
    """
    if implementation not in _IMPLEMENTATIONS:
        raise ValueError(
            f"{_OP}: implementation must be None, 'xla' or 'cudnn', but got {implementation!r}."
        )
    q, k, v = _heads(query, key, value)
    leading = q.shape[4 - max(np.ndim(query), 1) : 3]
    (batch, queries, heads, size), (keys, key_heads) = q.shape, k.shape[1:3]
    scores, offset = (batch, heads, queries, keys), None
    # A static offset moves into the window, so that kernels know which tiles to skip. Only a traced
    # one, or one for each sample, is an operand.
    if not isinstance(query_offset, numbers.Integral):
        offset = _integers("query_offset", query_offset, (), (batch,)).reshape(-1)
        offset, query_offset = _clip(offset, -_REACH, _REACH), 0
    sides, dtype = _sides(local_window_size), q.dtype
    before, after = _static_window(sides, is_causal, int(query_offset))
    mask = None if mask is None else _per_score("mask", _mask(mask), scores, key_heads)
    (q, k, v), scale = _resolve_scale([q, k, v], scale)
    operands = Operands(
        q.reshape(batch, queries, key_heads, heads // key_heads, size),
        k,
        v,
        None if bias is None else _per_score("bias", _bias(bias), scores, key_heads),
        _with_traced_window(mask, sides, query_offset if offset is None else offset, *scores[2:]),
        _lengths("query_seq_lengths", lengths[0], q),
        _lengths("key_value_seq_lengths", lengths[1], k),
        # Without a window, positions do not matter.
        None if before is None and after is None else offset,
        *_segments(segment_ids, q, k),
        kept=_per_score("the dropout mask", dropout.kept, scores, key_heads) if dropout else None,
    )
    softcap = checks.softcap(_OP, logit_softcap)
    options = Options(
        scale, before, after, softcap, return_residual, dropout.scale if dropout else 1.0
    )

    shapes = [(*leading, v.shape[-1]), leading][: 1 + options.with_logsumexp]
    # With no scores, the output is an empty sum and the logsumexp is that of nothing.
    if 0 in (*scores, v.shape[-1]):
        results = map(jnp.full, shapes, (0.0, -jnp.inf if sinks is None else sinks[0, :, 0]))
    else:
        more = [] if sinks is None else [_per_score("sinks", sinks[..., None], scores, key_heads)]
        with _IMPLEMENTATIONS[implementation]():
            results = call_kernel(source, *operands, *(a[..., 0] for a in more), options=options)
        results = jax.tree.leaves(results)
    results = tuple(
        r.reshape(shape).astype(dtype) for r, shape in zip(results, shapes, strict=True)
    )
    return results if return_residual else results[0]
