"""Drawing tokens."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common import sampling
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.primitives import checks
from rlx_jax.primitives.declaration import Declaration
from rlx_jax.primitives.factory import define
from rlx_jax.primitives.sizes import Sizes

_sample = define(Declaration(OpKind.SAMPLE, "... classes, ... words -> ...", sampling.forward))


def sample(
    key: Array,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
) -> Array:
    """One int32 class for each row of `logits`, drawn after a temperature, top-k and top-p.

    Args:
        key: A JAX random key.
        logits: `[..., classes]`.
        temperature: Divides the logits, and counts as at least 1e-6. It may be traced, and may have
            an entry for each row.
        top_k: Logits below the k-th largest are dropped. 0 keeps all.
        top_p: Of the rest, the fewest likeliest classes whose probability reaches this are kept.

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
    top_k, top_p = checks.integer(op, "top_k", top_k), checks.number(op, "top_p", top_p, least=0)
    if top_k < 0 or top_p > 1:
        raise ValueError(
            f"{op}: top_k must be at least 0 and top_p at most 1, but got {top_k} and {top_p}. Use "
            "0 and 1 to keep every class."
        )
    rows, wide = logits.shape[:-1], accumulator(logits)
    temperature = jnp.asarray(temperature, wide)
    temperature = (
        sizes.array("temperature", temperature, "...") if temperature.ndim else temperature
    )
    # With the largest at 0, a low temperature cannot round away the noise that breaks ties.
    logits, top = logits.astype(wide), logits.max(-1, keepdims=True).astype(wide)
    shifted = jnp.where(logits == top, 0, logits - top)
    scaled = shifted / jnp.broadcast_to(jnp.maximum(temperature, 1e-6), rows)[..., None]
    keys = jax.random.key_data(jax.random.split(key, rows))
    return _sample(scaled, keys, top_k=top_k, top_p=top_p, impl=jax.random.key_impl(key))
