"""Linen's attention layers, on an rlx kernel."""

import contextlib
import inspect
from collections.abc import Iterator

from flax import linen as nn
from jax import Array

from rlx_jax.flax_common.attention import is_stock, mark_if_custom, replacement

# Flax's own body, without the wrapper that would show interceptors a second call.
STOCK_CALL = inspect.unwrap(nn.MultiHeadDotProductAttention.__call__)


@contextlib.contextmanager
def on_our_kernel(layer: nn.MultiHeadDotProductAttention) -> Iterator[None]:
    """Swaps a bound layer's `attention_fn` for ours inside the block.

    That is safe because a bound layer is a copy that one `apply` has to itself.
    """
    given = layer.attention_fn
    if is_stock(given, nn.dot_product_attention):
        object.__setattr__(layer, "attention_fn", replacement(given))
    try:
        with mark_if_custom(given, nn.dot_product_attention):
            yield
    finally:
        object.__setattr__(layer, "attention_fn", given)


class MultiHeadDotProductAttention(nn.MultiHeadDotProductAttention):
    """A drop-in for Linen's layer of this name that runs on `rlx.dot_product_attention`.

    It has Flax's constructor, parameters, masks, dropout and decoding cache. A call with sown
    weights or a custom `attention_fn` is left to Flax, and `rlx.explain` gives the reason.
    """

    @nn.compact
    def __call__(self, *args: object, **kwargs: object) -> Array:
        with on_our_kernel(self):
            return STOCK_CALL(self, *args, **kwargs)


class MultiHeadAttention(nn.MultiHeadAttention, MultiHeadDotProductAttention):
    """A drop-in for Linen's other name for `MultiHeadDotProductAttention`."""


class SelfAttention(nn.SelfAttention, MultiHeadDotProductAttention):
    """A drop-in for Linen's deprecated `SelfAttention` that runs on `rlx.dot_product_attention`."""
