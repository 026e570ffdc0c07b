"""Attention, causal unless it decodes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import rlx_jax as rlx
from rlx_jax.bench.workloads.workload import Family, Shape, Workload, array_types
from rlx_jax.policy.config import only_backend


def _dense(
    query: Array, key: Array, value: Array, bias: Array | None = None, **options: Any
) -> Any:
    """The formula, for float64 and for a soft cap: `jax.nn` has neither."""
    wide = jnp.promote_types(query.dtype, jnp.float32)
    key, value = (array.repeat(query.shape[2] // array.shape[2], 2) for array in (key, value))
    scores = jnp.einsum("btnh,bsnh->bnts", query, key, preferred_element_type=wide)
    scores *= query.shape[-1] ** -0.5
    if cap := options.get("logit_softcap"):
        scores = cap * jnp.tanh(scores / cap)
    seen = jnp.tri(*scores.shape[2:], dtype=bool) if options["is_causal"] else True
    weights = jax.nn.softmax(jnp.where(seen, scores + (0 if bias is None else bias), -jnp.inf))
    return jnp.einsum("bnts,bsnh->btnh", weights.astype(value.dtype), value)


def _attention(
    dtype: str,
    shape: Shape,
    key_heads: int | None = None,
    keys: int | None = None,
    bias: bool = False,
    softcap: float | None = None,
) -> Workload:
    batch, queries, heads, size = shape
    cache = (batch, keys or queries, key_heads or heads, size)
    shapes = [shape, cache, cache] + [(1, heads, queries, cache[1])] * bias
    options: dict[str, Any] = {"is_causal": keys is None}
    options |= {"logit_softcap": softcap} if softcap else {}

    def stock(*operands: Array) -> Array:
        is_covered = operands[0].dtype != jnp.float64 and not softcap
        return (jax.nn.dot_product_attention if is_covered else _dense)(*operands, **options)

    ours = functools.partial(rlx.dot_product_attention, **options)
    cudnn = functools.partial(jax.nn.dot_product_attention, implementation="cudnn", **options)

    def pytorch(torch: Any, *operands: Any) -> Any:
        moved = (array.transpose(1, 2) for array in operands)
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*moved, **options, enable_gqa=key_heads is not None).transpose(1, 2)

    extras = {"key heads": key_heads, "keys": keys, "bias": bias, "cap": softcap}
    notes = [
        name if value is True else f"{name} {value}" for name, value in extras.items() if value
    ]
    return Workload(
        ", ".join([str(list(shape)), *notes]),
        array_types(dtype, *shapes),
        ours,
        stock,
        None if bias or softcap else pytorch,
        beside_cudnn={"triton": only_backend("triton")(ours), "stock cudnn": cudnn},
        model_axes=(2, 2, 2),
    )


FAMILIES = {
    "dot_product_attention": Family(
        _attention,
        small={"shape": (1, 40, 2, 16)},
        cpu={"shape": (1, 2048, 8, 64)},
        accelerator={"shape": (4, 4096, 16, 128)},
        awkward=(
            {"shape": (2, 1000, 9, 64), "key_heads": 3, "bias": True},
            {"shape": (1, 2048, 8, 256), "key_heads": 4, "softcap": 50.0},
        ),
    )
}
