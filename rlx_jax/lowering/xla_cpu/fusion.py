"""Steering XLA:CPU's fusion."""

from jax import Array


def disguised(vector: Array) -> Array:
    """The same values, as an expression that XLA does not recognise.

    XLA:CPU fuses a reduction with the arithmetic that feeds it only if nothing else uses any of
    that, even a broadcast. What is shared gets written to memory, at the size of the input. So
    each reduction takes its own copy of the small arrays.
    """
    return 2 * vector - vector


def precomputed(vector: Array) -> Array:
    """The same values, worked out before any loop that broadcasts them and not inside it.

    XLA will not repeat a division. Some versions drop an optimisation barrier before they fuse.
    """
    return vector / (0 * vector + 1)
