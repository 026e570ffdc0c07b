"""The specs of the ops on spectra, whose stock form is their formula in jnp."""

import functools
import math

import numpy as np
from jax import Array

import rlx_jax as rlx
from rlx_jax.bench.case import Case, Draw, layer_case, normal
from rlx_jax.bench.formulas import AnyArray, namespace, widen
from rlx_jax.bench.spec import Spec
from rlx_jax.bench.workload import Function, Shape, Sizes, Workload, array_types


def _power(spectrum: AnyArray) -> AnyArray:
    real, imaginary = namespace(spectrum).split(widen(spectrum), 2, -1)
    return real**2 + imaginary**2


def log_mel(spectrum: AnyArray, filters: AnyArray, *, per_clip: bool = False) -> AnyArray:
    xp = namespace(spectrum)
    level = xp.log10((_power(spectrum)[..., : filters.shape[1]] @ widen(filters).T).clip(min=1e-10))
    return (xp.maximum(level, level.max((-2, -1) if per_clip else -1, keepdims=True) - 8) + 4) / 4


def welch_peaks(spectra: AnyArray, k: int, *, n_segments: int = 1) -> AnyArray:
    xp, count = namespace(spectra), spectra.shape[-1] // 2
    power = _power(spectra).reshape(*spectra.shape[:-2], -1, n_segments, count).mean(-2)
    # Each bin counts as often as it occurs when the spectrum is folded in half.
    folded = np.bincount(np.minimum(np.arange(count), count - np.arange(count)))
    power = power[..., : len(folded)] * folded.astype(power.dtype)
    bins = xp.argsort(-power, -1, stable=True)[..., :k]
    pairs = xp.stack([bins.astype(power.dtype), xp.take_along_axis(power, bins, -1)], -1)
    return pairs.reshape(*bins.shape[:-1], -1)


def fft_butterfly_stage(
    state: AnyArray,
    gate: np.ndarray,
    rev: np.ndarray,
    tw_re: AnyArray,
    tw_im: AnyArray,
    *,
    stage: int,
) -> AnyArray:
    xp, reach, j = namespace(state), 2**stage, np.arange(len(gate))
    z, first = (
        widen(state[..., 0]) + 1j * widen(state[..., 1]),
        2 * reach * (j // reach) + j % reach,
    )
    a, b = z[..., first], z[..., first + reach]
    turned = (widen(tw_re) + 1j * widen(tw_im)) * b * np.where(rev >= 0.5, -1, 1)
    halves = xp.where(gate != 0, a + turned, a), xp.where(gate != 0, a - turned, b)
    z = xp.concatenate(halves, -1)[..., np.argsort(np.concatenate([first, first + reach]))]
    return xp.stack([z.real, z.imag], -1).astype(state.dtype)


def _mel_case(
    spectrum: Shape, mels: int, *, has_quiet_frame: bool = False, **options: bool
) -> Case:
    def call(f: Function, x: AnyArray, filters: AnyArray) -> AnyArray:
        # A frame that is nine decades down meets the clip's floor.
        gains = np.where(np.arange(x.shape[1]) < has_quiet_frame, 2.0**-15, 1).astype(x.dtype)
        return f(x * gains[None, :, None], abs(filters))

    return layer_case([spectrum], [(mels, spectrum[-1] // 4 + 1)], options, call)


def _switches(count: int) -> tuple[np.ndarray, np.ndarray]:
    return normal(count) > -1, abs(normal(count, seed=1))


def _stage_case(state: Shape, stage: int) -> Case:
    count = state[-2] // 2

    def adapt(f: Function) -> Function:
        return lambda state, *twiddles: f(state, *_switches(count), *twiddles)

    return Case([state, (count,), (count,)], {"stage": stage}, adapt=adapt)


def _random_peaks(d: Draw) -> Case:
    segments = d.few()
    return Case([(d.few() * segments, 2 * d.size() + 4)], {"k": 2, "n_segments": segments})


def _mel_workload(dtype: str, shape: Shape) -> Workload:
    """The filters are a constant, of which Whisper has 80."""
    filters = abs(normal(80, shape[-1] // 4 + 1)) / math.sqrt(shape[-1])
    ours, stock = (
        functools.partial(f, filters=filters, per_clip=True) for f in (rlx.signal.log_mel, log_mel)
    )
    return Workload(str(list(shape)), array_types(dtype, shape), ours, stock)


def _stage_workload(dtype: str, shape: Shape) -> Workload:
    case = _stage_case(shape, stage=2)

    def run(f: Function, *operands: Array) -> Array:
        return case.adapt(functools.partial(f, **case.options))(*operands)

    ours, stock = (
        functools.partial(run, f) for f in (rlx.signal.fft_butterfly_stage, fft_butterfly_stage)
    )
    return Workload(
        str(list(shape)), array_types(dtype, shape, *[(shape[-2] // 2,)] * 2), ours, stock
    )


SPECS = [
    Spec(
        rlx.signal.log_mel,
        reference=log_mel,
        cases={
            "small": _mel_case((4, 3, 10), 2),
            "ragged": _mel_case((2, 37, 100), 19, has_quiet_frame=True, per_clip=True),
        },
        random_case=lambda d: _mel_case(
            (d.few(), d.few(), 2 * d.size()), d.few(), per_clip=d.flag()
        ),
        workload=_mel_workload,
        sizes=Sizes.of_shapes((2, 10, 64), (2, 3000, 800), (32, 3000, 800)),
        widens_result=True,
    ),
    Spec(
        rlx.signal.welch_peaks,
        reference=welch_peaks,
        cases={
            "small": Case([(4, 6, 16)], {"k": 2, "n_segments": 3}),
            "ragged": Case([(21, 2 * 101)], {"k": 51, "n_segments": 7}),
        },
        random_case=_random_peaks,
        sizes=Sizes.of_shapes((12, 64), (3072, 1024), (24576, 4096)),
        widens_result=True,
    ),
    Spec(
        rlx.signal.fft_butterfly_stage,
        reference=fft_butterfly_stage,
        cases={"small": _stage_case((4, 8, 2), 1), "ragged": _stage_case((3, 5, 120, 2), 2)},
        random_case=lambda d: _stage_case((d.few(), 8 * d.few(), 2), d.one_of([0, 1, 2])),
        workload=_stage_workload,
        sizes=Sizes.of_shapes((4, 16, 2), (1024, 1024, 2), (16384, 4096, 2)),
    ),
]
