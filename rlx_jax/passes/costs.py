"""The rules for whether a rewrite is worth making.

A rewrite is made only where it is no slower and no larger than the plain code. The one exception
is a kernel that takes more time in order to store less. `fuse` takes such a trade if it saves
enough, or if the user has asked for every one with `save_memory=True`.

Most floors are a native's own `slower_reason`, under which the call runs as XLA would run it. The
floors here are for kernels whose jnp forms can lose to plain code. `benchmarks/floors.py` measures
both sorts.
"""

import contextlib
import contextvars
from collections.abc import Iterator

from rlx_jax.lowering.common.attention.loops import FEW_QUERIES
from rlx_jax.policy.config import current_scope
from rlx_jax.policy.llvm_support import unavailable_reason
from rlx_jax.policy.targets import expected_target

LEAST_SAVING = 256 * 2**20
"""A trade that saves fewer bytes than this is made only under `save_memory=True`."""

# In jnp, attention wins by skipping tiles from this many scores a head, and by reading a cache in
# place from this many keys.
_FEWEST_SCORES, _FEWEST_CACHED = 2**19, 512
_COPIES_OF_SCORES = 3  # Plain attention trains with its weights, and two gradients of that size.

_takes_every_trade = contextvars.ContextVar("save_memory", default=False)


def is_saving_memory() -> bool:
    """Returns whether the passes that are running take every trade."""
    return _takes_every_trade.get()


@contextlib.contextmanager
def saving_memory() -> Iterator[None]:
    """Has the passes that run inside the block take every trade."""
    token = _takes_every_trade.set(True)
    try:
        yield
    finally:
        _takes_every_trade.reset(token)


def why_not_trade(saved_bytes: int, price: str) -> str | None:
    """Returns why a trade is not made, or None if it is. `price` says what takes the time."""
    if saved_bytes >= LEAST_SAVING or is_saving_memory():
        return None
    return (
        f"it would cost {price} to save {saved_bytes / 2**20:.3g} MiB, and only "
        f"{LEAST_SAVING // 2**20} MiB is worth that unasked; pass save_memory=True"
    )


def why_slower_in_jnp(is_slower: bool = True) -> str | None:
    """Returns why a kernel does not pay, if it `is_slower` in jnp and a CPU would run that form."""
    scope = current_scope()
    is_free = scope.config.policy == "prefer_native" and not scope.interpret
    if not (is_slower and is_free and expected_target().platform == "cpu"):
        return None
    obstacle = "cannot be exported" if scope.exportable else unavailable_reason()
    return obstacle and f"XLA is as fast without the llvm backend, which {obstacle}"


def why_not_attention(heads: int, queries: int, keys: int, *, is_masked: bool) -> str | None:
    """Returns why attention is left as it is. `heads` counts those of the whole batch."""
    if not all(isinstance(size, int) for size in (heads, queries, keys)):
        return None
    is_decoding = queries <= FEW_QUERIES and keys >= _FEWEST_CACHED
    reason = why_slower_in_jnp(
        not (is_decoding or (is_masked and queries * keys >= _FEWEST_SCORES))
    )
    # Short sequences are a single tile, which saves nothing.
    stored = _COPIES_OF_SCORES * 4 * heads * queries * keys
    is_traded = queries * keys >= _FEWEST_SCORES and not why_not_trade(stored, "time")
    return None if is_traded else reason
