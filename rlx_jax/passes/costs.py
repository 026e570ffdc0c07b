"""The rule for trades of time for memory.

A rewrite is made only where it is no slower and no larger than the plain code. The one exception
is a kernel that does more arithmetic in order to store less. `fuse` takes such a trade if it saves
enough, or if the user has asked for every one with `save_memory=True`.
"""

import contextlib
import contextvars
from collections.abc import Iterator

LEAST_SAVING = 256 * 2**20
"""A trade that saves fewer bytes than this is made only under `save_memory=True`."""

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
