"""Scaled minifloats, against ml_dtypes and tables of every code."""

import functools
import gc

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import assert_close, normal, param, two_devices, widen, with_gradients

import rlx_jax as rlx
from rlx_jax import quant
from rlx_jax.primitives.quant import narrowing

X = normal(4, 37)
MXFP4 = {"format": "e2m1", "layout": "mx"}
# Each format has its type in ml_dtypes, and the dtype of its codes.
KNOWN = {
    "e4m3": ("float8_e4m3fn",) * 2,
    "e5m2": ("float8_e5m2",) * 2,
    "e4m3fnuz": ("float8_e4m3fnuz",) * 2,
    "e5m2fnuz": ("float8_e5m2fnuz",) * 2,
    "e2m3": ("float6_e2m3fn", "float8_e4m3fn"),
    "e3m2": ("float6_e3m2fn", "float8_e4m3fn"),
    "e2m1": ("float4_e2m1fn",) * 2,
}


def unscaled(x, format):
    return quant.scaled_quantize(np.float32(x), format=format, layout="per_tensor", scale=1)[0]


def round_trip(x, dtype=None, **options):
    return quant.scaled_dequantize(*quant.scaled_quantize(x, dtype=dtype, **options), **options)


def probes(values):
    """Every value, every tie, and the float32 on each side of those, with both signs."""
    points = np.float32([*values, *(values[1:] + values[:-1]) / 2])
    points = np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, np.inf)])
    return np.concatenate([points, -points])


@pytest.mark.parametrize("format", [param(f, extended="fnuz" in f) for f in KNOWN])
def test_rounding_is_that_of_ml_dtypes(format):
    dtype = getattr(ml_dtypes, KNOWN[format][0])
    values = np.arange(2 ** (ml_dtypes.finfo(dtype).bits - 1), dtype="u1").view(dtype).astype("f4")
    x = probes(values[np.isfinite(values)])
    codes = unscaled(x, format)
    assert codes.dtype.name == KNOWN[format][1]
    assert_array_equal(widen(codes), widen(x.astype(dtype)))


@pytest.mark.parametrize(
    ("e", "m"),
    [
        param(e, m, extended=(e, m) not in [(3, 0), (1, 6)])
        for e in range(1, 8)
        for m in range(8 - e)
        if f"e{e}m{m}" not in KNOWN
    ],
)
def test_any_finite_format_takes_the_nearest_and_then_the_even_code(e, m):
    exponent, fraction = np.divmod(np.arange(2 ** (e + m)), 2**m)
    values = ((exponent > 0) + fraction / 2**m) * 2.0 ** (
        np.maximum(exponent, 1) + 1 - 2 ** (e - 1)
    )
    x = probes(values)
    distances = abs(abs(widen(x))[:, None] - values)
    is_nearest = distances == distances.min(1, keepdims=True)
    chosen = (is_nearest * (2 - np.arange(len(values)) % 2)).argmax(1)
    assert_array_equal(widen(unscaled(x, f"e{e}m{m}")), np.sign(x) * values[chosen])


def test_overflow_saturates_and_nan_becomes_zero():
    codes = unscaled([464, 465, 1000, -np.inf, np.nan], "e4m3")
    assert_array_equal(widen(codes), [448, 448, 448, -448, 0])
    assert_array_equal(round_trip(np.float32([np.nan, np.inf, 3]), **MXFP4), [0, 3, 3])


@pytest.mark.parametrize(
    ("layout", "block", "dtype"),
    [("per_tensor", 0, "float32"), ("mx", 32, "float8_e8m0fnu"), ("nvfp4", 16, "float8_e4m3fn")],
)
def test_scales_blocks_of_zeros_and_the_straight_through_gradient(layout, block, dtype):
    x, options = X * np.float32([[1], [30], [0.05], [1]]), {"format": "e2m1", "layout": layout}
    x[3, :32] = 0
    parts = np.split(abs(widen(x)), range(block, 37, block), 1) if block else []
    peak = np.stack([part.max(1) for part in parts], 1) if block else abs(widen(x)).max()
    want = np.where(peak == 0, 1, peak / 6)
    want = widen((2 ** np.ceil(np.log2(want)) if layout == "mx" else want).astype(dtype))
    scale = quant.scaled_quant_scale(x, **options)
    assert scale.dtype.name == dtype
    assert_array_equal(widen(scale), want)

    spread = want.repeat(block, 1)[:, :37] if block else want
    y = widen((x / spread).astype(ml_dtypes.float4_e2m1fn)) * spread
    dy = normal(4, 37, seed=1) * 1e-6  # No 8-bit float holds these.
    run = jax.jit(with_gradients(functools.partial(round_trip, **options)))
    assert_close(run(dy, x), (y, (dy,)))
    assert (widen(quant.scaled_quant_scale(0 * x, **options)) == 1).all()
    assert_array_equal(run(dy, 0 * x)[0], 0 * x)


def test_nvfp4_scales_are_clamped():
    options = {"format": "e2m1", "layout": "nvfp4"}
    codes, scale = quant.scaled_quantize(np.float32([6000, 0.001]).repeat(16), **options)
    assert_array_equal(widen(scale), [448, 2**-9])
    assert_array_equal(quant.scaled_dequantize(codes, scale, **options)[::16], [2688, 2**-10])


def test_mx_scales_next_to_a_power_of_two_and_at_the_ends_of_float32():
    x = np.float32([[6], [np.nextafter(np.float32(6), 7)], [2e-38], [3e38]])
    assert_array_equal(
        widen(quant.scaled_quant_scale(x, **MXFP4)).ravel(), 2.0 ** np.array([0, 1, -126, 126])
    )


TRANSFORMS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "vmap": jax.vmap,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda x: jax.lax.map(f, x),
    "fuse": rlx.fuse,
    "shard_map": lambda f: (
        lambda x: jax.shard_map(
            f,
            mesh=jax.sharding.Mesh(two_devices().devices, "d"),
            in_specs=jax.P("d"),
            out_specs=jax.P("d"),
        )(x)
    ),
}


@pytest.mark.parametrize("name", [param(n, extended=n not in ("eager", "jit")) for n in TRANSFORMS])
def test_the_gradient_passes_narrow_codes_under_any_transform(name):
    f, dy = TRANSFORMS[name](lambda x: round_trip(2 * x, **MXFP4)), normal(4, 37, seed=1) * 1e-6
    with jax.check_tracer_leaks(name != "fuse"):  # `fuse` fails this check with any function.
        assert_close(with_gradients(f)(dy, X)[1], (2 * dy,))
    assert_close(jax.jvp(f, [X], [dy])[1], 2 * dy)


def test_nothing_is_kept_once_the_codes_are_gone():
    before = set(narrowing._wide)
    jax.make_jaxpr(jax.grad(lambda x: round_trip(x, **MXFP4).sum()))(X)
    jax.make_jaxpr(lambda x: round_trip(x, **MXFP4))(X)
    gc.collect()
    assert set(narrowing._wide) <= before


def test_codes_that_were_moved_must_be_wide_or_frozen():
    def moved(x, dtype=None, move=jnp.negative):
        codes, scale = quant.scaled_quantize(x, dtype=dtype, format="e4m3", layout="mx")
        return quant.scaled_dequantize(move(codes), scale, format="e4m3", layout="mx").sum()

    with pytest.raises(TypeError, match=r"dtype=jnp\.float32"):
        jax.grad(moved)(X)
    assert_array_equal(jax.jit(jax.grad(lambda x: moved(x, "float32")))(X), -np.ones_like(X))
    assert not jax.grad(lambda x: moved(x, move=jax.lax.stop_gradient))(X).any()


@pytest.mark.parametrize("layout", ["nvfp4", param("per_tensor", extended=True)])
def test_grouped_matmul_trains_through_its_codes(layout):
    kernel, bias, experts, dy = (
        normal(3, 5, 37),
        normal(3, 5),
        np.array([2, 0, -1, 2]),
        normal(4, 5),
    )

    def f(x, kernel, bias):
        x, x_scale = quant.scaled_quantize(x, format="e4m3", layout=layout)
        kernel, kernel_scale = quant.scaled_quantize(kernel, format="e2m1", layout=layout)
        options = {"x_format": "e4m3", "kernel_format": "e2m1", "layout": layout}
        return quant.scaled_grouped_matmul(
            x, kernel, x_scale, kernel_scale, experts, bias, **options
        )

    y, gradients = jax.jit(with_gradients(f))(dy, X, kernel, bias)
    a = widen(round_trip(X, format="e4m3", layout=layout))
    w = widen(round_trip(kernel, format="e2m1", layout=layout))
    chosen = np.float64(experts[:, None] == np.arange(3))
    assert np.isnan(y[2]).all()
    assert_close(y.at[2].set(0), np.einsum("me,mk,enk->mn", chosen, a, w) + chosen @ bias)
    dx, dw = np.einsum("me,mn,enk->mk", chosen, dy, w), np.einsum("me,mn,mk->enk", chosen, dy, a)
    assert_close(gradients, (dx, dw, chosen.T @ dy))


@pytest.mark.parametrize(
    ("error", "message", "f"),
    [
        (ValueError, "<= 7, but got 'e4m4'", lambda: unscaled(X, "e4m4")),
        (ValueError, "layout must be", lambda: round_trip(X, format="e4m3", layout="row")),
        (ValueError, "at least 1 dimension", lambda: round_trip(1.0, **MXFP4)),
        (ValueError, r"shape \(4, 2\)", lambda: quant.scaled_dequantize(X, X, **MXFP4)),
        (TypeError, "raw bytes", lambda: quant.scaled_dequantize(X.view("u1"), X, **MXFP4)),
        (TypeError, "every value", lambda: round_trip(X, "float16", format="e7m0", layout="mx")),
    ],
)
def test_bad_input_raises_while_tracing(error, message, f):
    with pytest.raises(error, match=message):
        jax.eval_shape(f)
