"""Identities that steer what XLA:CPU fuses."""

from jax import Array


def disguise(vector: Array) -> Array:
    """Returns the same values, as an expression that XLA does not recognise.

    XLA:CPU fuses a reduction with the arithmetic that feeds it only if nothing else uses any of
    that, even a broadcast. What is shared gets written to memory, at the size of the input. So
    each reduction takes its own copy of the small arrays.
    """
    return 2 * vector - vector


def precompute(vector: Array) -> Array:
    """Returns the same values, computed before any loop that broadcasts them and not inside it.

    It divides by 1, because XLA will not repeat a division. An optimisation barrier would not do,
    as some versions drop it before they fuse.
    """
    return vector / (0 * vector + 1)
