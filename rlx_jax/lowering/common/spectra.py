"""Features of spectra that are `[..., 2N]`: N real parts, and then N imaginary ones."""

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.numerics import accumulator

# Whisper's constants: the least power, and how many decades below the loudest are kept.
_SILENCE, _DECADES = 1e-10, 8.0


def _power(spectrum: Array) -> Array:
    """Returns the squared magnitudes of the bins from 0 to `N // 2`."""
    count = spectrum.shape[-1] // 2
    real, imaginary = (spectrum[..., start : start + count // 2 + 1] for start in (0, count))
    return jnp.square(real) + jnp.square(imaginary)


def log_mel(spectrum: Array, filters: Array, *, per_clip: bool) -> Array:
    wide = accumulator(spectrum, filters)
    power, filters = _power(spectrum.astype(wide)), filters.astype(wide)
    mel = jnp.einsum("...f,mf->...m", power, filters, precision=lax.Precision.HIGHEST)
    # A select gives silence a gradient of exactly 0, and keeps a NaN.
    level = jnp.log10(jnp.where(mel <= _SILENCE, _SILENCE, mel))
    loudest = level.max((-2, -1) if per_clip else -1, keepdims=True, initial=-jnp.inf)
    return (jnp.maximum(level, loudest - _DECADES) + 4) / 4


def welch_peaks(spectra: Array, *, k: int) -> Array:
    """Returns `[..., 2k]` from each signal's segments, `[..., segments, 2N]`."""
    wide = accumulator(spectra)
    power = _power(spectra.astype(wide)).mean(-2)
    # A bin stands for its mirror image too, unless it is its own. An odd N has no such last bin.
    bins = jnp.arange(power.shape[-1])
    power *= jnp.where((bins == 0) | (4 * bins == spectra.shape[-1]), 1, 2).astype(wide)
    strongest, places = lax.top_k(power, k)
    return jnp.stack([places.astype(wide), strongest], -1).reshape(*power.shape[:-1], 2 * k)


def butterfly_stage(
    state: Array, is_on: Array, is_swapped: Array, cos: Array, sin: Array, *, stage: int
) -> Array:
    """Runs one stage on `[..., n, 2]`. The other operands have an entry for each butterfly."""
    wide, reach = accumulator(state, cos, sin), 2**stage
    blocks = state.shape[-2] // (2 * reach)
    pairs = state.astype(wide).reshape(*state.shape[:-2], blocks, 2, reach, 2)
    a, b = pairs[..., 0, :, :], pairs[..., 1, :, :]
    is_on, is_swapped, cos, sin = (
        v.reshape(blocks, reach, 1) for v in (is_on, is_swapped, cos, sin)
    )
    # A butterfly that is off may have any twiddle, even NaN.
    cos, sin = (jnp.where(is_on, part.astype(wide), 0) for part in (cos, sin))
    real, imaginary = b[..., :1], b[..., 1:]
    turned = jnp.concatenate([cos * real - sin * imaginary, cos * imaginary + sin * real], -1)
    turned = jnp.where(is_swapped, -turned, turned)
    results = jnp.where(is_on, a + turned, a), jnp.where(is_on, a - turned, b)
    return jnp.stack(results, -3).reshape(state.shape).astype(state.dtype)
