"""Drawing a token from each row of logits."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def forward(logits: Array, keys: Array, top_p: Array | None, *, top_k: int, impl: Any) -> Array:
    """Draws a class from each row, after top-k and then top-p filtering (Holtzman et al., 2020).

    Each row has the data of a random key of its own, so sharding the rows changes no draw.
    """
    classes = logits.shape[-1]
    if 0 < top_k < classes:
        logits = jnp.where(logits < lax.top_k(logits, top_k)[0][..., -1:], -jnp.inf, logits)
    order = None
    if top_p is not None:
        # A row that keeps all its classes keeps their order too, and so draws as it would alone.
        keeps_all, places = top_p[..., None] >= 1, jnp.arange(classes)
        order = jnp.where(keeps_all, places, jnp.argsort(logits, -1, descending=True))
        logits = jnp.take_along_axis(logits, order, -1)
        chances = jax.nn.softmax(logits)
        # A class stays if the likelier ones do not reach `top_p`. The likeliest always stays.
        is_needed = (
            (jnp.cumsum(chances, -1) - chances < top_p[..., None]) | (places == 0) | keeps_all
        )
        logits = jnp.where(is_needed, logits, -jnp.inf)
    rows = math.prod(logits.shape[:-1])
    keys = jax.random.wrap_key_data(keys.reshape(rows, keys.shape[-1]), impl=impl)
    drawn = jax.vmap(jax.random.categorical)(keys, logits.reshape(rows, classes))
    drawn = drawn.reshape(*logits.shape[:-1], 1)
    if order is not None:
        drawn = jnp.take_along_axis(order, drawn, -1)
    return drawn[..., 0].astype(jnp.int32)
