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

import jax

from rlx_jax.lowering.common.attention.bands import FEW_SCORES
from rlx_jax.lowering.common.attention.loops import FEW_QUERIES
from rlx_jax.policy.config import current_scope
from rlx_jax.policy.llvm_support import unavailable_reason
from rlx_jax.policy.targets import expected_target, expects_gpu

LEAST_SAVING = 256 * 2**20
"""A trade that saves fewer bytes than this is made only under `save_memory=True`."""

# In jnp, attention wins by skipping tiles from this many scores a head, and by reading a cache in
# place from this many keys.
_FEWEST_SCORES, _FEWEST_CACHED = 2**19, 512
_COPIES_OF_SCORES = 3  # Plain attention trains with its weights, and two gradients of that size.
_FILLS_A_GPU = 8 * 2**30  # This is half of a T4's memory.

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


def _is_policy_free() -> bool:
    scope = current_scope()
    return scope.config.policy == "prefer_native" and not scope.interpret


def why_slower_in_jnp(is_slower: bool = True) -> str | None:
    """Returns why a kernel does not pay, if it `is_slower` in jnp and a CPU would run that form."""
    scope = current_scope()
    if not (is_slower and _is_policy_free() and expected_target().platform == "cpu"):
        return None
    obstacle = "cannot be exported" if scope.exportable else unavailable_reason()
    return obstacle and f"XLA is as fast without the llvm backend, which {obstacle}"


def why_not_attention(
    heads: int, queries: int, keys: int, *, is_masked: bool, skips: bool, score_bytes: int
) -> str | None:
    """Returns why attention is left as it is.

    Args:
        heads: How many the whole batch has.
        queries: How many each head has.
        keys: Likewise.
        is_masked: Whether anything hides keys.
        skips: Whether a causal mask or a window alone hides them, and nothing else need be done.
        score_bytes: The size of one score in the plain code.
    """
    if not all(isinstance(size, int) for size in (heads, queries, keys)):
        return None
    if obstacle := _why_no_gpu_kernel():
        return _why_not_in_bands(obstacle, heads * queries * keys, skips, score_bytes)
    is_decoding = queries <= FEW_QUERIES and keys >= _FEWEST_CACHED
    reason = why_slower_in_jnp(
        not (is_decoding or (is_masked and queries * keys >= _FEWEST_SCORES))
    )
    # Short sequences are a single tile, which saves nothing.
    stored = _COPIES_OF_SCORES * 4 * heads * queries * keys
    is_traded = queries * keys >= _FEWEST_SCORES and not why_not_trade(stored, "time")
    return None if is_traded else reason


def _why_no_gpu_kernel() -> str | None:
    """Returns why a GPU would run attention's common lowering, if that is already certain."""
    target, mesh = expected_target(), jax.sharding.get_abstract_mesh()
    if not (_is_policy_free() and expects_gpu()):
        return None
    if target.platform != "cuda" or target.compute_capability < 80:
        return f"no attention kernel runs on {target.device_kind}"
    if any(mesh.shape[name] > 1 for name in mesh.auto_axes):
        return "no attention kernel runs on a mesh with Auto axes"
    return None


def _why_not_in_bands(obstacle: str, scores: int, skips: bool, score_bytes: int) -> str | None:
    """Returns why plain code is better than the common lowering on a GPU, if it is.

    That forms its scores twice, in float32. `rlx-jax compile --steps` shows that it moves fewer
    bytes only if it can skip some, and if the plain code's scores are as wide.
    """
    if scores <= FEW_SCORES:
        return f"{obstacle}, and with so few scores XLA's own program is best"
    stored = _COPIES_OF_SCORES * score_bytes * scores
    if skips and score_bytes >= 4:
        return why_not_trade(stored // 2, "more launches")
    if stored >= _FILLS_A_GPU or is_saving_memory():
        return None
    return f"{obstacle}, where tiles would save memory but move more bytes; pass save_memory=True"
