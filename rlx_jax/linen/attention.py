"""Linen's attention layers, on an rlx kernel."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from flax import linen as nn
from jax import Array

from rlx_jax.flax_common.attention import is_stock, marked_if_custom, replacement

# Flax's own body, without the wrapper that would show interceptors a second call.
STOCK_CALL = inspect.unwrap(nn.MultiHeadDotProductAttention.__call__)


@contextlib.contextmanager
def on_our_kernel(layer: nn.MultiHeadDotProductAttention) -> Iterator[None]:
    """Replaces the function of a bound layer, which is a copy that one `apply` has to itself."""
    given = layer.attention_fn
    if is_stock(given, nn.dot_product_attention):
        object.__setattr__(layer, "attention_fn", replacement(given))
    try:
        with marked_if_custom(given, nn.dot_product_attention):
            yield
    finally:
        object.__setattr__(layer, "attention_fn", given)


class MultiHeadDotProductAttention(nn.MultiHeadDotProductAttention):
    """Linen's layer of this name on `rlx.dot_product_attention`. Other calls go to Flax."""

    @nn.compact
    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        with on_our_kernel(self):
            return STOCK_CALL(self, *args, **kwargs)


class MultiHeadAttention(nn.MultiHeadAttention, MultiHeadDotProductAttention):
    """Linen's other name for `MultiHeadDotProductAttention`."""


class SelfAttention(nn.SelfAttention, MultiHeadDotProductAttention):
    """Linen's deprecated layer of this name, on `rlx.dot_product_attention`."""
