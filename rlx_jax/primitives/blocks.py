"""Whole transformer sublayers. Their bodies call other kernels, which are dispatched as usual."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.autodiff import FromParts
from rlx_jax.core.kernel import Kernel
from rlx_jax.core.sizes import Sizes
from rlx_jax.ir.kinds import OpKind
from rlx_jax.policy.options import checked_options
from rlx_jax.primitives.attention import dot_product_attention
from rlx_jax.primitives.matmuls import fused_matmul_bias_act as dense
from rlx_jax.primitives.norm_variants import residual_layer_norm
from rlx_jax.primitives.positions import rope

_ATTENTION = "b* t e, e qkv, qkv, heads e, e, b* t"


def _attend(
    x: Array,
    qkv_kernel: Array,
    qkv_bias: Array | None,
    out_kernel: Array,
    out_bias: Array | None,
    mask: Array | None,
    *,
    num_heads: int,
    is_causal: bool,
    theta: float | None = None,
) -> Array:
    """Computes the body of `fused_attention_block`."""
    width = len(out_kernel)
    heads = dense(x, qkv_kernel, qkv_bias).reshape(*x.shape[:2], 3, num_heads, width // num_heads)
    query, key, value = jnp.unstack(heads, axis=2)
    if theta is not None:
        query, key = rope(query, theta=theta), rope(key, theta=theta)
    mask = None if mask is None else mask[:, None, None]
    mixed = dot_product_attention(query, key, value, mask=mask, is_causal=is_causal)
    return dense(mixed.reshape(*x.shape[:2], width), out_kernel, out_bias)


def _layer(
    *operands: Any,
    epsilons: tuple[float, ...],
    activation: str | None,
    num_heads: int,
    is_causal: bool,
) -> Array:
    """Computes the body of `fused_transformer_layer`. The first six operands are `_attend`'s."""
    x, (scale1, bias1, up, up_bias, down, down_bias, scale2, bias2) = operands[0], operands[6:]
    attended = _attend(*operands[:6], num_heads=num_heads, is_causal=is_causal)
    h, _ = residual_layer_norm(x, attended, scale1, bias1, epsilon=epsilons[0])
    mixed = dense(dense(h, up, up_bias, activation=activation), down, down_bias)
    return residual_layer_norm(h, mixed, scale2, bias2, epsilon=epsilons[1])[0]


_attention_block = Kernel(
    OpKind.FUSED_ATTENTION_BLOCK, f"{_ATTENTION} -> b* t e", forward=_attend, autodiff=FromParts()
)
_transformer_layer = Kernel(
    OpKind.FUSED_TRANSFORMER_LAYER,
    f"{_ATTENTION}, e, e, e f, f, f e, e, e, e -> b* t e",
    forward=_layer,
    autodiff=FromParts(),
)


def _key_mask(sizes: Sizes, mask: ArrayLike) -> Array:
    mask = sizes.array("mask", jnp.asarray(mask), "B T")
    # A float mask is ambiguous: 0 hides a key in a multiplicative one, and keeps it in an additive.
    if jnp.issubdtype(mask.dtype, jnp.inexact):
        raise TypeError(
            f"{sizes.op}: mask must be boolean or integer, but has dtype {mask.dtype}. Pass "
            "mask > 0, or for an additive mask, mask == 0."
        )
    return mask != 0


def _attention_operands(
    sizes: Sizes,
    num_heads: int,
    x: ArrayLike,
    qkv_kernel: ArrayLike,
    qkv_bias: ArrayLike | None,
    out_kernel: ArrayLike,
    out_bias: ArrayLike | None,
    mask: ArrayLike | None,
) -> list[Array | None]:
    """Checks the arrays of the attention sublayer, and returns them in `_attend`'s order."""
    x, out_kernel = sizes.real("x", x, "B T E"), sizes.real("out_kernel", out_kernel, "W E")
    sizes["num_heads"] = checks.count(sizes.op, "num_heads", num_heads)
    sizes.divides("num_heads", "W", "W, the first axis of out_kernel, holds all the heads.")
    return [
        x,
        sizes.real("qkv_kernel", qkv_kernel, "E 3W"),
        sizes.optional("qkv_bias", qkv_bias, "3W"),
        out_kernel,
        sizes.optional("out_bias", out_bias, "E"),
        None if mask is None else _key_mask(sizes, mask),
    ]


@checked_options
def fused_attention_block(
    x: ArrayLike,
    qkv_kernel: ArrayLike,
    out_kernel: ArrayLike,
    mask: ArrayLike | None = None,
    qkv_bias: ArrayLike | None = None,
    out_bias: ArrayLike | None = None,
    *,
    num_heads: int,
    is_causal: bool = False,
    rope_theta: float | None = None,
) -> Array:
    """Computes multi-head self-attention together with its input and output projections.

    This is the attention sublayer of [Vaswani et al., 2017](https://arxiv.org/abs/1706.03762). Its
    matmuls and its attention are each dispatched as kernels of their own.

    Args:
        x: `[B, T, E]`.
        qkv_kernel: `[E, 3W]`: the queries' columns, the keys' and the values', each head by head.
        out_kernel: `[W, E]`.
        mask: Boolean or integer, `[B, T]`. A key takes part where it is true or not zero.
        qkv_bias: `[3W]`.
        out_bias: `[E]`.
        num_heads: The number of heads, which must divide `W`.
        is_causal: Whether a query sees no later key.
        rope_theta: If given, queries and keys go through `rope` with this base.

    Returns:
        `[B, T, E]`, in the dtype of `x`.
    """
    sizes = Sizes("fused_attention_block")
    arrays = x, qkv_kernel, qkv_bias, out_kernel, out_bias, mask
    operands = _attention_operands(sizes, num_heads, *arrays)
    theta = None if rope_theta is None else checks.number(sizes.op, "rope_theta", rope_theta)
    if theta is not None:
        sizes["2 · num_heads"] = 2 * sizes["num_heads"]
        sizes.divides("2 · num_heads", "W", "With rope_theta, give the heads an even size.")
    options = {"num_heads": sizes["num_heads"], "is_causal": is_causal, "theta": theta}
    return _attention_block(*operands, **options)


@checked_options
def fused_transformer_layer(
    x: ArrayLike,
    qkv_kernel: ArrayLike,
    qkv_bias: ArrayLike | None,
    out_kernel: ArrayLike,
    out_bias: ArrayLike | None,
    scale1: ArrayLike | None,
    bias1: ArrayLike | None,
    up_kernel: ArrayLike,
    up_bias: ArrayLike | None,
    down_kernel: ArrayLike,
    down_bias: ArrayLike | None,
    scale2: ArrayLike | None,
    bias2: ArrayLike | None,
    mask: ArrayLike | None = None,
    *,
    num_heads: int,
    epsilon: float | tuple[float, float] = 1e-6,
    activation: str | None = "gelu",
    is_causal: bool = False,
) -> Array:
    """Computes a post-norm transformer encoder layer, as in BERT.

    It is `layer_norm(h + mlp(h), scale2, bias2)`, where `h` is
    `layer_norm(x + fused_attention_block(x), scale1, bias1)` ([Vaswani et al.,
    2017](https://arxiv.org/abs/1706.03762)). Any scale or bias may be None.

    Args:
        x: `[B, T, E]`.
        qkv_kernel: `[E, 3W]`, as in `fused_attention_block`.
        qkv_bias: `[3W]`.
        out_kernel: `[W, E]`.
        out_bias: `[E]`.
        scale1: `[E]`, the scale of the norm after attention.
        bias1: `[E]`, the bias of that norm.
        up_kernel: `[E, F]`, the MLP's first matrix.
        up_bias: `[F]`.
        down_kernel: `[F, E]`, the MLP's second matrix.
        down_bias: `[E]`.
        scale2: `[E]`, the scale of the norm after the MLP.
        bias2: `[E]`, the bias of that norm.
        mask: Boolean or integer, `[B, T]`. A key takes part where it is true or not zero.
        num_heads: The number of heads, which must divide `W`.
        epsilon: Added to the variance. It is one number, or one for each norm.
        activation: The MLP's activation, named as in `fused_matmul_bias_act`.
        is_causal: Whether a query sees no later key.

    Returns:
        `[B, T, E]`, in the dtype of `x`.
    """
    op = "fused_transformer_layer"
    sizes = Sizes(op)
    arrays = x, qkv_kernel, qkv_bias, out_kernel, out_bias, mask
    operands = _attention_operands(sizes, num_heads, *arrays)
    operands += sizes.optional("scale1", scale1, "E"), sizes.optional("bias1", bias1, "E")
    operands += sizes.real("up_kernel", up_kernel, "E F"), sizes.optional("up_bias", up_bias, "F")
    operands += [
        sizes.real("down_kernel", down_kernel, "F E"),
        sizes.optional("down_bias", down_bias, "E"),
    ]
    operands += sizes.optional("scale2", scale2, "E"), sizes.optional("bias2", bias2, "E")
    pair = epsilon if isinstance(epsilon, tuple) and len(epsilon) == 2 else (epsilon,) * 2
    return _transformer_layer(
        *operands,
        num_heads=sizes["num_heads"],
        is_causal=is_causal,
        epsilons=tuple(checks.number(op, "epsilon", each, least=0) for each in pair),
        activation=checks.activation(op, activation),
    )
