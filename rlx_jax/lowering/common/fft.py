"""The unscaled Fourier transform of `[..., 2N]`: N real parts, then N imaginary ones."""

import jax.numpy as jnp
from jax import Array, lax


def forward(x: Array, *, inverse: bool) -> Array:
    """Returns the transform, or with `inverse` the inverse transform times N."""
    # Swapping the parts before and after gives the inverse, with no division by N to undo.
    order = slice(None, None, -1 if inverse else 1)
    spectrum = jnp.fft.fft(lax.complex(*jnp.split(x, 2, -1)[order]))
    return jnp.concatenate([spectrum.real, spectrum.imag][order], -1)


def backward(dy: Array, *, inverse: bool) -> Array:
    """Applies the transpose of the transform, which is its unscaled inverse."""
    return forward(dy, inverse=not inverse)
