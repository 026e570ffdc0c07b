"""Signal processing on the spectra that `rlx_jax.fft` returns."""

from rlx_jax.primitives.spectra import fft_butterfly_stage, log_mel, welch_peaks

__all__ = ["fft_butterfly_stage", "log_mel", "welch_peaks"]
