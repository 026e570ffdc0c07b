"""The ops on spectra, against SciPy and NumPy."""

import jax
import numpy as np
import pytest
import scipy.signal
from support import assert_close, normal, run_once, widen

import rlx_jax as rlx


def spectrum(frames):
    z = np.fft.fft(frames)
    return np.concatenate([z.real, z.imag], -1).astype("f4")


@pytest.mark.parametrize("length", [16, 15])
def test_welch_peaks_are_scipys(length):
    signals, bins = normal(3, 5 * length), length // 2 + 1
    options = {"window": "boxcar", "detrend": False, "scaling": "spectrum", "noverlap": 0}
    power = scipy.signal.welch(widen(signals), nperseg=length, **options)[1] * length**2
    peaks = rlx.signal.welch_peaks(spectrum(signals.reshape(-1, length)), bins, n_segments=5)
    np.testing.assert_array_equal(peaks[:, ::2], np.argsort(-power))
    assert_close(peaks[:, 1::2], -np.sort(-power))


def test_silence_is_its_own_clip():
    clips, filters = (
        spectrum(normal(3, 4, 10) * np.array([0, 1e6, np.nan])[:, None, None]),
        abs(normal(2, 6)),
    )

    def features(clips):
        return rlx.signal.log_mel(clips, filters, per_clip=True)

    y, gradient = run_once(lambda c: (features(c), jax.grad(lambda c: features(c).sum())(c)), clips)
    assert_close(y[0], np.full((4, 2), -1.5))
    assert not gradient[0].any()
    assert np.isfinite(gradient[1]).all()
    assert np.isnan(y[2]).all()


def test_stages_make_a_transform():
    x, butterflies = normal(3, 8, 2), np.arange(4)
    state = x[:, [int(f"{i:03b}"[::-1], 2) for i in range(8)]]
    for stage in range(3):
        w = np.exp(-1j * np.pi * (butterflies % 2**stage) / 2**stage)
        state = rlx.signal.fft_butterfly_stage(state, [1] * 4, [0] * 4, w.real, w.imag, stage=stage)
    z = np.fft.fft(widen(x) @ [1, 1j])
    assert_close(state, np.stack([z.real, z.imag], -1))
