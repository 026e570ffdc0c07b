"""int8 ops, fake quantisation and codebooks, against NumPy in float64 or int64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import assert_close, normal, param, two_devices, widen, with_gradients

from rlx_jax import quant
from rlx_jax.ir.walk import walk
from rlx_jax.lowering.common.quant import codebooks

X = normal(5, 6, 7)


def rounded(z):
    return np.trunc(z) + np.sign(z) * (abs(z - np.trunc(z)) >= 0.5)


def levels(*shape):
    return np.random.default_rng(shape).integers(-128, 128, shape, dtype="i1")


def test_quantize_saturates_and_rounds_ties_away():
    x = np.float32([np.inf, 2**32, -np.inf, 0.5, 2.5, -2.5, 0.49999997, np.nan])
    want = np.int8([127, 127, -128, 2, 4, -2, 1, 1])
    assert_array_equal(quant.quantize(x, 1, 1), want, strict=True)


@pytest.mark.optimized
def test_ties_survive_a_scale_whose_reciprocal_is_inexact():
    scale = np.arange(1, 200, 2, dtype="f4")
    halves = np.arange(-100, 100, dtype="f4")[:, None] + 0.5
    got = jax.jit(lambda x: quant.quantize(x, scale, axis=1))(halves * scale)
    assert_array_equal(got, np.broadcast_to(rounded(halves), got.shape))


def test_a_scale_and_a_zero_point_for_each_channel():
    scale, zero = np.float32([0.01, 0.02, 0.03, 0.1, 0.2, 1]), [-128, -3, 0, 1, 5, 127]
    column, zeros = widen(scale)[:, None], np.array(zero)[:, None]
    q = jax.jit(functools.partial(quant.quantize, axis=1))(X, scale, np.int8(zero))
    assert_array_equal(q, np.clip(rounded(X / column) + zeros, -128, 127))
    assert_close(quant.dequantize(q, list(scale), zero, axis=-2), (widen(q) - zeros) * column)


def test_scalars_map_and_empty_arrays_pass():
    got = jax.vmap(quant.quantize)(np.float32([1, 2]), np.float32([0.5, 0.25]))
    assert_array_equal(got, [2, 8])
    assert quant.fake_quantize(X[:0]).shape == (0, 6, 7)


@pytest.mark.parametrize(
    ("mode", "gradient", "bits", "axis"),
    [
        param(mode, gradient, bits, axis, extended=(row + 1) % 4 != column)
        for row, (mode, axis) in enumerate([("per_batch", None), ("fixed", 1), ("ema", 1)])
        for column, (gradient, bits) in enumerate(
            [("identity", 8), ("clipped", 4), ("tanh", 2), ("hard_tanh", 4)]
        )
    ],
)
def test_fake_quantize(mode, gradient, bits, axis):
    x, top, dy = widen(X), 2 ** (bits - 1) - 1, normal(*X.shape, seed=1)
    given = None if mode == "per_batch" else np.linspace(0.3, 3, 6, dtype="f4") / top
    peak = abs(x).max(None if axis is None else (0, 2), keepdims=True)
    if mode == "ema":
        given[2] = 0  # This channel has no history.
        old = widen(given)[:, None]
        limit = np.where(old > 0, 0.9 * old * top + 0.1 * peak, peak)
    else:
        limit = peak if given is None else widen(given)[:, None] * top
    scale = limit / top
    slope = {
        "identity": 1,
        "clipped": abs(x) <= limit,
        "tanh": 1 - np.tanh(x / scale) ** 2,
        "hard_tanh": np.maximum(0, 1 - abs(x) / limit),
    }[gradient]

    def f(x):
        options = {"bits": bits, "axis": axis, "mode": mode, "decay": 0.9, "gradient": gradient}
        result = quant.fake_quantize(x, given, **options)
        return result if mode == "ema" else (result, None)

    y, pull_back, state = jax.vjp(f, X, has_aux=True)
    assert_close([y, *pull_back(dy)], [scale * rounded(x / scale).clip(-top, top), slope * dy])
    assert_close(state, scale.ravel() if mode == "ema" else None)


@pytest.mark.parametrize(
    ("x", "scale", "mode", "want"),
    [([6.6, 7, -7, 7.2, 8], 1, "fixed", [1, 1, 1, 0, 0]), ([1.9], None, "per_batch", [1])],
)
def test_the_clipped_gradient_at_its_limit(x, scale, mode, want):
    def total(x):
        return quant.fake_quantize(x, scale, bits=4, mode=mode, gradient="clipped").sum()

    assert_array_equal(jax.grad(total)(np.float32(x)), want)


def test_a_moving_average_is_carried_by_a_scan_and_waits_for_data():
    def step(state, x):
        y, state = quant.fake_quantize(x, state, bits=4, mode="ema", decay=0.5)
        return state, y

    state, y = jax.lax.scan(step, jnp.zeros(1), np.float32([[0], [7], [21]]))
    assert (state.tolist(), y.tolist()) == ([2], [[0], [7], [14]])


def test_a_maximum_spans_devices_but_not_a_vmap():
    x, mesh = normal(4, 6), two_devices()
    scales = abs(widen(x)).max(1, keepdims=True) / 127
    assert_close(jax.vmap(quant.fake_quantize)(x), scales * rounded(x / scales))
    with jax.set_mesh(mesh):
        y = quant.fake_quantize(jax.device_put(x, jax.P("data")))
    assert_close(y, scales.max() * rounded(x / scales.max()))


def test_lsq():
    f = with_gradients(functools.partial(quant.fake_quantize_lsq, bits=4))
    got = f(np.float32([1, 2, 3, 4]), np.float32([0.3, 3.5, 3.6, -5]), np.float32([0.5]))
    want = np.array([0.5, 3.5, 3.5, -3.5]), (np.array([1, 2, 0, 0]), np.array([-6.6]))
    assert_close(got, want)


@pytest.mark.optimized
@pytest.mark.parametrize(
    "multiplier",
    [param(m, extended=m not in (0.3, 1e-7)) for m in (0.3, 1e-7, 0.5, 1 / 3e5, 1e-300, 1e300)],
)
def test_requantisation_is_exact_around_every_tie(multiplier):
    ties = np.round(np.clip((np.arange(-256, 256) + 0.5) / multiplier, -2e9, 2e9))
    sums = np.append(ties[:, None] + np.arange(-2, 3), [-(2**31), 2**31 - 1]).astype("i4")
    x, kernel = np.zeros(1, "i1"), np.zeros((1, len(sums)), "i1")
    got = quant.q_matmul(x, kernel, sums, multiplier=multiplier, output_zero_point=-100)
    want = np.clip(rounded(sums * min(multiplier, 1e200)) - 100, -128, 127)
    assert_array_equal(got, want.astype("i1"), strict=True)


@pytest.mark.optimized
def test_sums_beyond_float32_are_exact():
    x, kernel = levels(2, 3000) | 96, levels(3000, 40) | 96
    total = (x.astype("i8") + 128) @ (kernel.astype("i8") - 127)
    assert abs(total).min() > 2**24
    bias = (np.arange(40) - total[0]).astype("i4")
    got = quant.q_matmul(x, kernel, bias, multiplier=1, x_zero_point=-128, kernel_zero_point=127)
    assert_array_equal(got, np.clip(total + bias, -128, 127))


@pytest.mark.parametrize(
    ("strides", "padding", "dilation", "groups"),
    [
        ((2, 1), ((2, 1), (-1, 3)), (1, 2), 2),
        param((1, 3), ((0, 0), (0, 0)), (2, 1), 6, extended=True),
        param((1, 1), ((0, 0), (0, 0)), (9, 1), 1, extended=True),  # The result is empty.
    ],
)
def test_convolution(strides, padding, dilation, groups):
    x, kernel, bias = levels(2, 7, 8, 6), levels(3, 2, 6 // groups, 12), levels(12) * np.int32(50)
    size = [
        max((n + sum(pad) - (taps - 1) * gap - 1) // step + 1, 0)
        for n, pad, taps, gap, step in zip((7, 8), padding, (3, 2), dilation, strides, strict=True)
    ]
    total = np.zeros((2, *size, 12), "i8") + bias
    for row, column, i, j, o in np.ndindex(*size, 3, 2, 12):
        y = row * strides[0] + i * dilation[0] - padding[0][0]
        z = column * strides[1] + j * dilation[1] - padding[1][0]
        if 0 <= y < 7 and 0 <= z < 8:
            channels = x[:, y, z].reshape(2, groups, -1)[:, o * groups // 12].astype("i8")
            total[:, row, column, o] += (channels - 9) @ (kernel[i, j, :, o].astype("i8") + 4)
    got = quant.q_conv_2d(
        *(x, kernel, bias),
        **{"x_zero_point": 9, "kernel_zero_point": -4, "output_zero_point": 2},
        **{"strides": strides, "padding": padding, "kernel_dilation": dilation},
        multiplier=0.003,
        feature_group_count=groups,
    )
    want = np.clip(rounded(total * 0.003) + 2, -128, 127)
    assert_array_equal(got, want.astype("i1"), strict=True)


def test_neither_pass_of_synth_matmul_holds_the_dense_matrix():
    x, indices, codebook = normal(2, 64), np.zeros((2100, 16), "u1"), normal(256, 4)
    for f, more in ((codebooks.matmul, ()), (codebooks.matmul_backward, (normal(2, 2100),))):
        eqns = [visit.eqn for visit in walk(jax.make_jaxpr(f)(x, indices, codebook, *more))]
        floats = [v.aval.size for e in eqns for v in e.outvars if v.aval.dtype == np.float32]
        assert max(floats) == 256 * 64
        assert "while" not in {eqn.primitive.name for eqn in eqns}


def test_an_index_without_an_entry_spoils_only_its_column():
    indices, codebook = np.uint8([[0], [200], [1]]), np.float32([[1, 2], [3, 4]])
    assert_array_equal(quant.synth_reconstruct(indices, codebook), [[1, np.nan, 3], [2, np.nan, 4]])
    assert_array_equal(quant.synth_matmul(np.ones(2, "f4"), indices, codebook), [3, np.nan, 7])


Q, INDICES = levels(4, 4), np.zeros((3, 2), "u1")


@pytest.mark.parametrize(
    ("error", "message", "f"),
    [
        (ValueError, "finite and positive, but got 0", lambda: quant.quantize(X, 0)),
        (ValueError, "Subtract 128", lambda: quant.quantize(X, 1, 200)),
        (TypeError, "zero_point must be integers", lambda: quant.quantize(X, 1, 0.5)),
        (ValueError, r"\(2,\) .* axis=None", lambda: quant.quantize(X, [1, 2])),
        (TypeError, "q must be integers", lambda: quant.dequantize(X, 1)),
        (ValueError, r"\(8, 4, 2\), but got 3", lambda: quant.fake_quantize(X, bits=3)),
        (ValueError, "'fixed' without one", lambda: quant.fake_quantize(X, mode="fixed")),
        (ValueError, "'per_batch' with one", lambda: quant.fake_quantize(X, 1)),
        (ValueError, "from 0 to 1", lambda: quant.fake_quantize(X, mode="ema", decay=2)),
        (TypeError, "dtype int8", lambda: quant.q_matmul(X, Q, multiplier=1)),
        (TypeError, "dtype int32", lambda: quant.q_matmul(Q, Q, Q[0], multiplier=1)),
        (ValueError, "positive", lambda: quant.q_matmul(Q, Q, multiplier=0)),
        (ValueError, "x_zero_point", lambda: quant.q_matmul(Q, Q, multiplier=1, x_zero_point=128)),
        (ValueError, "at most 256", lambda: quant.synth_reconstruct(INDICES, normal(257, 2))),
        (ValueError, "divides K", lambda: quant.synth_matmul(X, INDICES, normal(4, 2))),
    ],
)
def test_bad_input_raises_while_tracing(error, message, f):
    with pytest.raises(error, match=message):
        jax.eval_shape(f)
