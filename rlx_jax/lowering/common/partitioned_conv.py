"""Full convolution of the last axis by overlap-save, with the response cut into equal parts."""

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.numerics import accumulator


def _blocks(array: Array, before: int, count: int, block: int) -> Array:
    """Reshapes the last axis to `[count, block]`, with zeros for `before` blocks and at the end."""
    padding = before * block, (count - before) * block - array.shape[-1]
    whole = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [padding])
    return whole.reshape(*array.shape[:-1], count, block)


def forward(x: Array, response: Array, *, block: int) -> Array:
    """Returns the convolution, whose length is that of `x` and `response` together, less 1."""
    wide, length = accumulator(x, response), x.shape[-1] + len(response) - 1
    parts, frames = -(-len(response) // block), -(-length // block)
    filters = jnp.fft.rfft(_blocks(response.astype(wide), 0, parts, block), 2 * block)
    blocks = _blocks(x.astype(wide), 1, frames + 1, block)
    # A frame is two blocks long, and overlaps the frame before it by one block.
    spectra = jnp.fft.rfft(jnp.concatenate([blocks[..., :-1, :], blocks[..., 1:, :]], -1))

    def add(later: Array, part: Array) -> tuple[Array, None]:
        """Takes one step of Horner's rule, in which a delay of one frame is the variable."""
        delayed = jnp.pad(later[..., :-1, :], [(0, 0)] * (x.ndim - 1) + [(1, 0), (0, 0)])
        return delayed + spectra * part, None

    total, _ = lax.scan(add, spectra * filters[-1], filters[:-1], reverse=True)
    # The FFT's convolution is circular, so the first half of each frame has wrapped around.
    y = jnp.fft.irfft(total)[..., block:].reshape(*x.shape[:-1], frames * block)
    return y[..., :length].astype(x.dtype)
