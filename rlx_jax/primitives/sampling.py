"""Sampling tokens from logits."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from rlx_jax.core.kernel import Kernel
from rlx_jax.core.sharding import broadcast_over_batch
from rlx_jax.core.sizes import Sizes
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common import sampling
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.policy.options import checked_options, is_static_number

# The operands are the scaled logits, the words of each row's own random key, and `top_p`. With a
# key for each row, the rows can be sharded.
_sample = Kernel(OpKind.SAMPLE, "... classes, ... words, ... -> ...", forward=sampling.forward)


@checked_options
def sample(
    key: Array,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: int | None = 0,
    top_p: ArrayLike | None = 1.0,
) -> Array:
    """Draws one class from each row of logits, with a temperature, top-k and top-p.

    Top-p is nucleus sampling ([Holtzman et al., 2020](https://arxiv.org/abs/1904.09751)).

    A temperature of 0 and a `top_k` of 1 give the `argmax`, which is the first of equal logits.

    Args:
        key: A JAX random key.
        logits: `[..., classes]`.
        temperature: Divides the logits. It may be traced, and may have an entry for each row. A
            traced one cannot be checked, and counts as 0 if it is negative.
        top_k: Logits below the k-th largest are dropped. 0 or None keeps all.
        top_p: Of the rest, the fewest likeliest classes whose probability reaches this are kept.
            It may be traced, and may have an entry for each row. 1 or None keeps all.

    Returns:
        The classes, as int32, of the logits' shape without the last axis.

    Raises:
        TypeError: If `key` is not a single random key.
        ValueError: If `top_k` or a static temperature is negative, or a static `top_p` is not from
            0 to 1.

    Examples:
        >>> import jax
        >>> sample(jax.random.key(0), jnp.array([[0.0, 2.0, 1.0]]), top_k=1).tolist()
        [1]
    """
    op, key = "sample", jnp.asarray(key)
    if key.dtype == jnp.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key) or key.ndim:
        raise TypeError(
            f"{op}: key must be one JAX random key, but is {key.dtype}{list(key.shape)}. Pass "
            "jax.random.key(seed) first, and then the logits."
        )
    sizes = Sizes(op)
    logits = sizes.real("logits", logits, "... classes")
    sizes.require_some("classes")
    if top_k is not None and top_k < 0:
        raise ValueError(f"{op}: top_k must be at least 0, but got {top_k}. 0 keeps every class.")
    top_p = 1.0 if top_p is None else top_p
    logits = logits.astype(accumulator(logits))
    temperatures = _per_row(sizes, "temperature", temperature, logits, math.inf, "0 is greedy")
    shares = _per_row(sizes, "top_p", top_p, logits, 1, "It is a probability, and 1 keeps all")
    # With the largest at 0, a low temperature cannot round away the noise that breaks ties.
    top = logits.max(-1, keepdims=True)
    divisors = jnp.clip(temperatures, 1e-6, 1e30)[..., None]  # So that -inf stays -inf.
    scaled = jnp.where(logits == top, 0, logits - top) / divisors
    keys = jax.random.key_data(jax.random.split(key, logits.shape[:-1]))
    # A static `top_p` of 1 keeps everything, so the kernel is not given that filter.
    shares = None if is_static_number(top_p) and top_p == 1 else shares
    drawn = _sample(scaled, keys, shares, top_k=top_k or 0, impl=jax.random.key_impl(key))
    if top_k != 1 and is_static_number(temperature) and np.asarray(temperature) > 0:
        return drawn
    # The kernel breaks ties at random, but a greedy row must take the first, as `argmax` does.
    return jnp.where((temperatures <= 0) | (top_k == 1), logits.argmax(-1).astype(jnp.int32), drawn)


def _per_row(
    sizes: Sizes, name: str, value: ArrayLike, logits: Array, most: float, hint: str
) -> Array:
    """Returns an option as a number for each row, and checks it if it is known while tracing."""
    if not any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value)):
        known = np.asarray(value, np.float64)
        if (wrong := known[~((known >= 0) & (known <= most))]).size:
            bounds = "at least 0" + f" and at most {most}" * math.isfinite(most)
            raise ValueError(f"{sizes.op}: {name} must be {bounds}, but got {wrong[0]:g}. {hint}.")
    array = jnp.asarray(value, logits.dtype)
    array = sizes.array(name, array, "...") if array.ndim else array
    return broadcast_over_batch(array, logits.shape[:-1], logits, logits.ndim - 1)
