"""NNX's attention layer, on an rlx kernel."""

from typing import Any

from flax import nnx
from jax import Array

from rlx_jax.flax_common.attention import is_stock, marked_if_custom, replacement


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`flax.nnx.MultiHeadAttention` on `rlx.dot_product_attention`. Other calls go to Flax."""

    @property
    def attention_fn(self) -> Any:
        """The layer stores the function as it was given, so its graph is that of Flax's."""
        given = vars(self)["attention_fn"]
        return replacement(given) if is_stock(given, nnx.dot_product_attention) else given

    @attention_fn.setter
    def attention_fn(self, function: Any) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        vars(self)["attention_fn"] = function

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        with marked_if_custom(vars(self).get("attention_fn"), nnx.dot_product_attention):
            return super().__call__(*args, **kwargs)
