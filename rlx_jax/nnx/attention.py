"""NNX's attention layer, on an rlx kernel."""

from typing import Any

from flax import nnx
from jax import Array

from rlx_jax.flax_common.attention import Function, is_stock, mark_if_custom, replacement


class MultiHeadAttention(nnx.MultiHeadAttention):
    """A drop-in `flax.nnx.MultiHeadAttention` that runs on `rlx.dot_product_attention`.

    It has Flax's constructor, parameters, masks, dropout and decoding cache. A call with sown
    weights or a custom `attention_fn` is left to Flax, and `rlx.explain` gives the reason.
    """

    @property
    def attention_fn(self) -> Function:
        """The layer's attention function, with Flax's default replaced by ours.

        The layer stores the function as it was given, so its graph definition holds what Flax's
        would.
        """
        given = vars(self)["attention_fn"]
        return replacement(given) if is_stock(given, nnx.dot_product_attention) else given

    @attention_fn.setter
    def attention_fn(self, function: Function) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        vars(self)["attention_fn"] = function

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        with mark_if_custom(vars(self).get("attention_fn"), nnx.dot_product_attention):
            return super().__call__(*args, **kwargs)
