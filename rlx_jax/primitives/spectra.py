"""Log-mel features, Welch's peaks, and one stage of a fast Fourier transform."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.kernel import Kernel
from rlx_jax.core.sizes import Sizes
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common import spectra as common
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.policy.options import checked_options


def _log_mel_signature(*, per_clip: bool) -> str:
    rows = "... frames" if per_clip else "..."
    return f"{rows} parts, mels bins -> {rows} mels"


_log_mel = Kernel(
    OpKind.LOG_MEL,
    _log_mel_signature,
    forward=common.log_mel,
    backward_kinds=(OpKind.LOG_MEL_BACKWARD,),
)
_welch_peaks = Kernel(
    OpKind.WELCH_PEAKS, "... segments parts -> ... peaks", forward=common.welch_peaks
)
_butterfly_stage = Kernel(
    OpKind.FFT_BUTTERFLY_STAGE,
    "... n parts, j, j, j, j -> ... n parts",
    forward=common.butterfly_stage,
)


def _spectrum(op: str, name: str, value: ArrayLike, least_rank: int = 1) -> tuple[Array, int]:
    """Checks a spectrum, and returns it with the number of its bins that are not mirror images."""
    if jnp.iscomplexobj(value):
        raise TypeError(
            f"{op}: {name} must be real, as rlx.fft returns it, but has dtype "
            f"{jnp.result_type(value)}. With z = jnp.fft.fft(frames), pass "
            "jnp.concatenate([z.real, z.imag], -1)."
        )
    array = checks.floating(op, name, value, least_rank=least_rank)
    if array.shape[-1] % 2 or array.shape[-1] == 0:
        raise ValueError(
            f"{op}: the last axis of {name} must hold N > 0 real parts and then N imaginary ones, "
            f"but its shape is {array.shape}. Pass what rlx.fft returns."
        )
    return array, array.shape[-1] // 4 + 1


@checked_options
def log_mel(spectrum: ArrayLike, filters: ArrayLike, *, per_clip: bool = False) -> Array:
    """Computes Whisper's log-mel features from the spectra of frames.

    With `L = log10(max(filters @ power, 1e-10))`, it is `(max(L, max(L) - 8) + 4) / 4`. So silence
    gives -1.5, with a gradient of 0.

    Args:
        spectrum: `[..., 2N]`, as `rlx.fft` returns it.
        filters: `[M, N // 2 + 1]`.
        per_clip: Whether `max(L)` is over all of a clip's frames, as in Whisper, and not over each
            frame alone. `spectrum` is then `[..., frames, 2N]`.

    Returns:
        `[..., M]`, in float32 or wider.

    Examples:
        >>> log_mel(jnp.array([[0.0, 0.0], [60.0, 80.0]]), jnp.ones((1, 1))).round(4).tolist()
        [[-1.5], [2.0]]
    """
    sizes = Sizes("log_mel")
    spectrum, sizes["N//2+1"] = _spectrum(sizes.op, "spectrum", spectrum, 1 + per_clip)
    return _log_mel(spectrum, sizes.real("filters", filters, "M N//2+1"), per_clip=per_clip)


@checked_options
def welch_peaks(spectra: ArrayLike, k: int, *, n_segments: int = 1) -> Array:
    """Finds the strongest bins of a one-sided power spectrum that is averaged over segments.

    It applies no window and no scale. Divided by `N²`, the powers are those of
    `scipy.signal.welch` with `window="boxcar"`, `detrend=False` and `scaling="spectrum"`.

    Args:
        spectra: `[..., B · n_segments, 2N]`, as `rlx.fft` returns it, with each signal's segments
            adjacent. A single segment may be `[2N]`.
        k: How many bins to return, at most `N // 2 + 1`. They need not be local maxima.
        n_segments: How many segments each signal has.

    Returns:
        `[..., B, 2k]`, in float32 or wider: a bin and then its power, from the strongest down. Of
            equal ones, the lower bin is first. Only the powers have a gradient.

    Examples:
        >>> welch_peaks(jnp.array([[1.0, 1.0, 1.0, 0.0, 0.0, 0.0]]), k=2).tolist()
        [[1.0, 2.0, 0.0, 1.0]]
    """
    op = "welch_peaks"
    spectra, bins = _spectrum(op, "spectra", spectra)
    if not 1 <= k <= bins:
        raise ValueError(
            f"{op}: k must be from 1 to the {bins} bins of spectra of shape {spectra.shape}, but "
            f"got {k}. Ask for fewer peaks, or use longer segments."
        )
    *leading, rows = spectra.shape[:-1] or (1,)
    if rows % checks.count(op, "n_segments", n_segments):
        raise ValueError(
            f"{op}: n_segments must divide the number of rows, but got {n_segments} for spectra of "
            f"shape {spectra.shape}. Give every signal the same number of segments."
        )
    signals = (*leading, rows // n_segments)[: spectra.ndim - 1]
    return _welch_peaks(spectra.reshape(*signals, n_segments, spectra.shape[-1]), k=k)


@checked_options
def fft_butterfly_stage(
    state: ArrayLike,
    gate: ArrayLike,
    rev: ArrayLike,
    tw_re: ArrayLike,
    tw_im: ArrayLike,
    *,
    stage: int,
) -> Array:
    """Runs one radix-2 stage of a fast Fourier transform, whose twiddle factors may be learnt.

    With `s = 2 ** stage`, butterfly `j` takes `a` from position `2s · (j // s) + j % s` and `b`
    from `s` further on. They become `a + w · b` and `a - w · b`, where `w = tw_re[j] + i tw_im[j]`.

    Args:
        state: `[..., n, 2]`, real and imaginary parts. `2s` must divide `n`.
        gate: `[n / 2]`. Where it is 0, the butterfly leaves its pair as it is.
        rev: `[n / 2]`. Where it is at least 0.5, the two results change places.
        tw_re: `[n / 2]`.
        tw_im: `[n / 2]`.
        stage: Counts from 0.

    Returns:
        An array of the shape and dtype of `state`.

    Examples:
        >>> one, zero, state = jnp.ones(1), jnp.zeros(1), jnp.array([[3.0, 0.0], [1.0, 0.0]])
        >>> fft_butterfly_stage(state, one, zero, one, zero, stage=0).tolist()
        [[4.0, 0.0], [2.0, 0.0]]
    """
    sizes = Sizes("fft_butterfly_stage")
    state = sizes.real("state", state, "... n 2")
    if not 0 <= stage < 62 or sizes["n"] % 2 ** (stage + 1):
        raise ValueError(
            f"{sizes.op}: stage must be at least 0, and 2 ** (stage + 1) must divide n, but got "
            f"stage {stage} for shape {state.shape}. A transform of n has log2(n) stages."
        )
    sizes["n/2"] = sizes["n"] // 2
    gate, rev = (sizes.array(n, jnp.asarray(v), "n/2") for n, v in (("gate", gate), ("rev", rev)))
    twiddles = sizes.real("tw_re", tw_re, "n/2"), sizes.real("tw_im", tw_im, "n/2")
    is_swapped = rev.astype(accumulator(rev)) >= 0.5
    return _butterfly_stage(state, gate.astype(bool), is_swapped, *twiddles, stage=stage)
