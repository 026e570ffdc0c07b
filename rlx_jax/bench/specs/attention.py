"""The spec of attention. Shapes are `[batch, length, heads, size]`."""

import dataclasses
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import rlx_jax as rlx
from rlx_jax.bench.case import MATMUL_TOLERANCES, Case, Draw, normal
from rlx_jax.bench.formulas import AnyArray, namespace
from rlx_jax.bench.spec import Spec
from rlx_jax.bench.workload import Function, Shape, Sizes, Tensor, Workload, array_types
from rlx_jax.policy.config import only_backend

# Reference


def dot_product_attention(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    bias: AnyArray | None = None,
    mask: AnyArray | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: np.ndarray | None = None,
    key_value_seq_lengths: np.ndarray | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    query_offset: int | np.ndarray = 0,
    segment_ids: np.ndarray | tuple[np.ndarray, np.ndarray] | None = None,
    logit_softcap: float | None = None,
    dropout_rate: float = 0.0,
    dropout_key: np.ndarray | None = None,
    sinks: AnyArray | None = None,
) -> AnyArray:
    """Forms every score, and hides those that any of the masks hides."""
    xp, group = namespace(query), query.shape[2] // key.shape[2]
    key, value = key.repeat(group, 2), value.repeat(group, 2)
    scores = query.transpose(0, 2, 1, 3) @ key.transpose(0, 2, 3, 1)
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    if logit_softcap:
        scores = logit_softcap * xp.tanh(scores / logit_softcap)
    if bias is not None:
        scores = scores + bias

    def each_sequence(values: int | np.ndarray) -> np.ndarray:
        return np.reshape(values, (-1, 1, 1, 1))

    row, column = np.indices(scores.shape[2:])
    ahead = column - row - each_sequence(query_offset)
    seen = np.ones(scores.shape, bool) & (True if mask is None else mask)
    if is_causal:
        seen &= ahead <= 0
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2)
        seen &= (-left <= ahead) & (ahead <= right)
    if key_value_seq_lengths is not None:
        seen &= column < each_sequence(key_value_seq_lengths)
    if segment_ids is not None:
        of_queries, of_keys = segment_ids if isinstance(segment_ids, tuple) else [segment_ids] * 2
        seen &= of_queries[:, None, :, None] == of_keys[:, None, None, :]
    # A hidden score is finite, so a query that sees no key gets the mean of the values, not NaN.
    scores = xp.where(seen, scores, -1e300)
    top = (scores if xp is np else lax.stop_gradient(scores)).max(-1, keepdims=True)
    top = top if sinks is None else xp.maximum(top, 0)  # The sinks of the cases are small.
    weights, sunk = xp.exp(scores - top), 0 if sinks is None else xp.exp(sinks[:, None, None] - top)
    weights = weights / (weights.sum(-1, keepdims=True) + sunk)
    if dropout_key is not None:
        # The chance's dtype decides which random bits are drawn, and 64-bit mode would widen it.
        with jax.ensure_compile_time_eval():
            chance = np.float32(1 - dropout_rate)
            kept = np.asarray(jax.random.bernoulli(dropout_key, chance, scores.shape))
        weights = weights * np.where(seen.any(-1, keepdims=True), kept / (1 - dropout_rate), 1)
    if query_seq_lengths is not None:
        weights = weights * (row < each_sequence(query_seq_lengths))
    return (weights @ value.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)


# Cases


def attention_case(
    query: Shape,
    key: Shape,
    value_size: int | None = None,
    bias: Shape | None = None,
    **options: object,
) -> Case:
    shapes = [query, key, (*key[:3], value_size or key[3])] + [bias] * (bias is not None)
    return Case(shapes, options, tolerances=MATMUL_TOLERANCES)


def with_sinks(case: Case) -> Case:
    """Returns the case with sinks for its last operand."""
    shapes, heads = case.shapes, (case.shapes[0] or ())[2:3]
    return dataclasses.replace(
        case, shapes=[*shapes, heads], adapt=lambda f: lambda *a: f(*a[:-1], sinks=2 * a[-1])
    )


def _random_case(d: Draw) -> Case:
    batch, heads, size = d.few(), d.few(), d.one_of([4, 8, 24])
    query = (batch, d.size(), heads * d.one_of([1, 2]), size)
    key = (batch, d.size() + 1, heads, size)
    options = {
        "is_causal": d.flag(),
        "logit_softcap": d.one_of([None, 2.0]),
        "local_window_size": d.one_of([None, (d.few(), d.few())]),
    }
    case = attention_case(query, key, d.one_of([None, 6]), d.one_of([None, key[1:2]]), **options)
    return with_sinks(case) if d.flag() else case


# This mask hides keys at random, keys 200 to 399 from every query, and every key from one query.
_GAPS = normal(2, 1, 530, 650) > np.where(np.arange(650) // 200 == 1, 9, -1)
_GAPS[1, :, 7] = False

_CASES = {
    "small": attention_case((4, 3, 4, 8), (4, 5, 2, 8), 6, (4, 4, 3, 5), logit_softcap=3.0),
    "ragged": attention_case(
        (2, 530, 2, 8),
        (2, 650, 1, 8),
        bias=(2, 530, 650),
        mask=_GAPS,
        is_causal=True,
        query_offset=np.array([120, -3]),
    ),
    "packed, with a window": attention_case(
        (2, 600, 1, 24),
        (2, 600, 1, 24),
        bias=(600,),
        segment_ids=np.arange(600)[None] // [[170], [599]],
        local_window_size=(150, 20),
        query_seq_lengths=np.array([600, 280]),
    ),
    "300 queries see 530 keys": attention_case((1, 300, 2, 8), (1, 530, 1, 8), 6),
    "dropout": attention_case(
        (2, 150, 2, 8),
        (2, 300, 1, 8),
        bias=(2, 150, 300),
        mask=_GAPS[..., :150, :300],
        dropout_rate=0.25,
        dropout_key=np.array([0, 7], np.uint32),
    ),
    "causal, in whole tiles": attention_case((1, 384, 2, 64), (1, 384, 1, 64), is_causal=True),
    "decoding": attention_case(
        (2, 2, 4, 64),
        (2, 1088, 1, 64),
        is_causal=True,
        query_offset=np.array([700, 3]),
        key_value_seq_lengths=np.array([702, 0]),
    ),
    "sinks": with_sinks(
        attention_case((2, 150, 4, 8), (2, 300, 2, 8), mask=_GAPS[..., :150, :300], is_causal=True)
    ),
    "size 256": attention_case((1, 192, 1, 256), (1, 192, 1, 256), is_causal=True),
}

# Workload


def _dense(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    *,
    is_causal: bool,
    logit_softcap: float | None = None,
    mask: Array | bool = True,
) -> Array:
    """Stands in for `jax.nn`'s attention, which has neither float64 nor a soft cap."""
    wide = jnp.promote_types(query.dtype, jnp.float32)
    key, value = (array.repeat(query.shape[2] // array.shape[2], 2) for array in (key, value))
    scores = jnp.einsum("btnh,bsnh->bnts", query, key, preferred_element_type=wide)
    scores *= query.shape[-1] ** -0.5
    if logit_softcap:
        scores = logit_softcap * jnp.tanh(scores / logit_softcap)
    seen = jnp.tri(*scores.shape[2:], dtype=bool) if is_causal else mask
    weights = jax.nn.softmax(jnp.where(seen, scores + (0 if bias is None else bias), -jnp.inf))
    return jnp.einsum("bnts,bsnh->btnh", weights.astype(value.dtype), value)


def _prefix_mask(length: int) -> Array:
    """Returns a causal mask, except that every query sees the first quarter of the keys."""
    return (jnp.tri(length, dtype=bool) | (jnp.arange(length) < length // 4))[None, None]


def _workload(
    dtype: str,
    shape: Shape,
    key_heads: int | None = None,
    keys: int | None = None,
    bias: bool = False,
    softcap: float | None = None,
    masked: bool = False,
) -> Workload:
    """The attention is causal, unless `keys` gives the length of a cache to decode from.

    If it is `masked`, it has an explicit mask that no option describes.
    """
    batch, queries, heads, size = shape
    cache = (batch, keys or queries, key_heads or heads, size)
    shapes = [shape, cache, cache] + [(1, heads, queries, cache[1])] * bias
    options: dict[str, Any] = {"is_causal": keys is None and not masked}
    options |= {"logit_softcap": softcap} if softcap else {}

    def with_options(f: Function, **more: object) -> Function:
        def run(*operands: Array) -> Array:
            mask = {"mask": _prefix_mask(queries)} if masked else {}
            return f(*operands, **options, **mask, **more)

        return run

    def stock(*operands: Array) -> Array:
        is_covered = operands[0].dtype != jnp.float64 and not softcap
        return with_options(jax.nn.dot_product_attention if is_covered else _dense)(*operands)

    ours = with_options(rlx.dot_product_attention)
    natives = {name: only_backend(name)(ours) for name in ("mosaic_gpu", "triton")}
    cudnn = with_options(jax.nn.dot_product_attention, implementation="cudnn")

    def pytorch(torch: ModuleType, *operands: Tensor) -> Tensor:
        moved = (array.transpose(1, 2) for array in operands)
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*moved, **options, enable_gqa=key_heads is not None).transpose(1, 2)

    extras = {"key heads": key_heads, "keys": keys, "bias": bias, "cap": softcap, "mask": masked}
    notes = [
        name if value is True else f"{name} {value}" for name, value in extras.items() if value
    ]
    return Workload(
        ", ".join([str(list(shape)), *notes]),
        array_types(dtype, *shapes),
        ours,
        stock,
        None if bias or softcap or masked else pytorch,
        beside_cudnn=natives | {"stock cudnn": cudnn},
        model_axes=(2, 2, 2),
    )


SPECS = [
    Spec(
        rlx.dot_product_attention,
        reference=dot_product_attention,
        cases=_CASES,
        random_case=_random_case,
        workload=_workload,
        sizes=Sizes(
            small={"shape": (1, 40, 2, 16)},
            cpu={"shape": (1, 2048, 8, 64)},
            accelerator={"shape": (4, 4096, 16, 128)},
            awkward=(
                {"shape": (2, 1000, 9, 64), "key_heads": 3, "bias": True},
                {"shape": (1, 2048, 8, 256), "key_heads": 4, "softcap": 50.0},
            ),
        ),
    )
]
