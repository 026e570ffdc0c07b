import jax
import jax.numpy as jnp
import numpy as np
import pytest
import references
from support import assert_close, normal, widen

import rlx_jax as rlx

X, IMAGE = normal(4, 8), normal(2, 3, 3, 8)


@pytest.mark.parametrize(
    ("error", "message", "f"),
    [
        (
            TypeError,
            "x must have a real floating-point dtype, but has int32",
            lambda: rlx.rms_norm([1, 2]),
        ),
        (TypeError, "complex64", lambda: rlx.layer_norm(X + 0j)),
        (TypeError, "bias must have a real", lambda: rlx.layer_norm(X, None, np.arange(8))),
        (
            ValueError,
            r"residual must broadcast to shape \(4, 8\)",
            lambda: rlx.residual_rms_norm(X, X.T),
        ),
        (ValueError, "insert axes of size 1", lambda: rlx.ada_layer_norm(IMAGE, X[:2], X[0])),
        (ValueError, r"gate \(4, 8\) and up \(8, 4\)", lambda: rlx.swiglu(X, X.T)),
        (ValueError, "heads, size", lambda: rlx.rope(X)),
        (
            ValueError,
            "even, positive and at most the head size 8, but is 3",
            lambda: rlx.rope(IMAGE, rotary_dim=3),
        ),
        (
            ValueError,
            "one entry for each pair",
            lambda: rlx.rope(IMAGE, frequencies=X[0], rotary_dim=4),
        ),
        (ValueError, r"offset \+ jnp.arange", lambda: rlx.rope(IMAGE, 5)),
        (ValueError, "For class indices", lambda: rlx.softmax_cross_entropy(X, np.arange(4))),
        (ValueError, "distinct, non-empty axes", lambda: rlx.softmax_cross_entropy(X, X, (1, -1))),
        (
            TypeError,
            "labels must be integers",
            lambda: rlx.softmax_cross_entropy_with_integer_labels(X, X),
        ),
        (ValueError, "at least 1 dimension", lambda: rlx.layer_norm(1.0)),
        (ValueError, r"shape \(8,\), but has shape \(4,\)", lambda: rlx.rms_norm(X, X[:, 0])),
        (ValueError, r"bias .* shape \(1, 8\)", lambda: rlx.layer_norm(X, None, X[:1])),
        (ValueError, "at least 0, but got -1", lambda: rlx.rms_norm(X, epsilon=-1)),
        (ValueError, "finite", lambda: rlx.rms_norm(X, epsilon=np.nan)),
        (TypeError, "static_argnames", lambda: jax.jit(rlx.rms_norm)(X, epsilon=1e-5)),
        (ValueError, "no scale", lambda: rlx.rms_norm(X, scale_offset=1)),
        (TypeError, "dtype must be a real", lambda: rlx.rms_norm(X, dtype="int8")),
        (ValueError, "32 for 8 channels", lambda: rlx.group_norm(IMAGE)),
        (ValueError, "positive divisor", lambda: rlx.group_norm(IMAGE, num_groups=0)),
        (TypeError, "Python integer", lambda: rlx.group_norm(IMAGE, num_groups=2.0)),
        (ValueError, "'swish'", lambda: rlx.group_norm(IMAGE, num_groups=2, activation="swish")),
        (ValueError, "other than the batch", lambda: rlx.group_norm(IMAGE, channel_axis=-4)),
        (ValueError, r"x\[None\]", lambda: rlx.resize_nearest_2x(IMAGE[0])),
        (ValueError, "got 4 for shape", lambda: rlx.resize_nearest_2x(IMAGE, channel_axis=4)),
        (
            ValueError,
            r"\[K, N\], where .* K = 8, .* \(4, 8\)",
            lambda: rlx.fused_matmul_bias_act(X, X),
        ),
        (
            ValueError,
            "Pass its name",
            lambda: rlx.fused_matmul_bias_act(X, X.T, activation=jnp.sin),
        ),
        (
            ValueError,
            r"residual .* \[\.\.\., N\]",
            lambda: rlx.fused_matmul_residual(X, X.T, X[0, :4]),
        ),
        (ValueError, "kernels .height", lambda: rlx.fused_conv_bias_act(IMAGE, IMAGE)),
        (
            ValueError,
            "use jnp.pad",
            lambda: rlx.fused_conv_bias_act(IMAGE, X[None, None].mT, padding="REFLECT"),
        ),
        (
            ValueError,
            "strides must be",
            lambda: rlx.fused_conv_bias_act(IMAGE, X[None, None].mT, strides=0),
        ),
        (ValueError, r"\[H, 4H\], but", lambda: rlx.lstm(X[None], X.T, X)),
        (TypeError, "a pair", lambda: rlx.lstm(X[None], X.T, X[:1, :4], initial_state=X)),
        (ValueError, r"\[2, H, H\]", lambda: rlx.rnn(X[None], X.T, X @ X.T, bidirectional=True)),
        (
            ValueError,
            "G must divide H",
            lambda: rlx.mamba2(IMAGE, IMAGE[..., 0], X[0, :3], *[IMAGE[:, :, :2]] * 2),
        ),
        (TypeError, "experts must be integers", lambda: rlx.grouped_matmul(X, X.T[None], X[:, 0])),
        (ValueError, "at least one element", lambda: rlx.partitioned_conv(X, X[0, :0])),
        (
            ValueError,
            "num_heads must divide",
            lambda: rlx.fused_attention_block(X[None], X, X, num_heads=3),
        ),
        (
            TypeError,
            "additive",
            lambda: rlx.fused_attention_block(X[None], X.T.repeat(3, 1), X, X[:1, :4], num_heads=2),
        ),
        (
            ValueError,
            "from 0 to 1",
            lambda: rlx.linear_cross_entropy(X, X.T, np.arange(4), label_smoothing=10),
        ),
        (
            ValueError,
            "for each query head",
            lambda: rlx.dot_product_attention(*[IMAGE] * 3, sinks=X[0]),
        ),
        (ValueError, "taps-1 = 3", lambda: rlx.causal_conv_1d(X[None], X, initial_state=X[None])),
        (ValueError, "1 to 128 taps", lambda: rlx.causal_conv_1d(X[None], normal(129, 8))),
        (
            TypeError,
            "seq_lengths must be integers",
            lambda: rlx.rnn(X[None], X.T, X @ X.T, seq_lengths=X[0, :1]),
        ),
        (ValueError, "two axes of one size", lambda: rlx.spd.log_map(X @ X.T, X)),
        (
            ValueError,
            "must broadcast",
            lambda: rlx.spd.log_map(IMAGE[:, 0, :, :3], IMAGE[0, ..., :3]),
        ),
        (ValueError, "kind must be one of", lambda: rlx.spd.matrix_fn(X @ X.T, "inverse")),
        (ValueError, "jnp.stack", lambda: rlx.spd.karcher_mean(X @ X.T)),
        (TypeError, "z.real, z.imag", lambda: rlx.signal.log_mel(X + 0j, X)),
        (ValueError, r"N//2\+1 = 3", lambda: rlx.signal.log_mel(X, X)),
        (ValueError, "the 3 bins", lambda: rlx.signal.welch_peaks(X, 4)),
        (
            ValueError,
            "must divide the number of rows",
            lambda: rlx.signal.welch_peaks(X, 1, n_segments=3),
        ),
        (
            ValueError,
            "4 divides",
            lambda: rlx.axial_rope_2d(X[None], end_x=2, end_y=2, num_heads=4),
        ),
        (ValueError, "number of tokens", lambda: rlx.axial_rope_2d(X[None], end_x=3, end_y=2)),
        (ValueError, "three static, positive", lambda: rlx.interpolate_3d(IMAGE[None], (2, 2))),
        (ValueError, "at least 2 centres", lambda: rlx.spline_activation(X, X.T[:, :1])),
        (TypeError, "must be complex", lambda: rlx.complex_norm_sq(X)),
        (TypeError, "and then the logits", lambda: rlx.sample(X, jax.random.key(0))),
        (
            ValueError,
            "top_p .* at most 1, but got 90",
            lambda: rlx.sample(jax.random.key(0), X, top_p=90),
        ),
    ],
)
def test_bad_input_raises_while_tracing(error, message, f):
    with pytest.raises(error, match=message):
        jax.eval_shape(f)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_result_dtype(name):
    x, scale = X.astype(jnp.bfloat16), normal(8)
    assert getattr(rlx, name)(x, scale).dtype == jnp.bfloat16
    wide = getattr(rlx, name)(x, scale, dtype=jnp.float32)
    assert wide.dtype == jnp.float32
    assert_close(wide, getattr(references, name)(*widen([x, scale])))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "complex64"])
def test_resize_takes_any_dtype(dtype):
    x = (abs(IMAGE) * 3).astype("int32").astype(dtype)
    np.testing.assert_array_equal(
        rlx.resize_nearest_2x(x), references.resize_nearest_2x(x), strict=True
    )


@pytest.mark.parametrize(
    ("f", "shape"),
    [(rlx.rms_norm, (3, 0)), (rlx.layer_norm, (3, 0)), (rlx.group_norm, (2, 0, 4, 32))],
)
def test_an_empty_reduction_has_zero_gradients(f, shape):
    gradient = jax.grad(lambda scale: f(np.zeros(shape, "f4"), scale).sum())(
        np.ones(shape[-1], "f4")
    )
    np.testing.assert_array_equal(gradient, np.zeros(shape[-1]))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_debug_nans_names_the_kernel(wrap):
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="rms_norm"):
        wrap(lambda x: rlx.rms_norm(x, epsilon=0))(np.zeros(4, "f4"))


def test_epsilon_may_be_any_concrete_scalar():
    for epsilon in (jnp.float32(2**-7), jnp.finfo(jnp.bfloat16).eps, np.array(2**-7)):
        got = jax.jit(lambda x, epsilon=epsilon: rlx.rms_norm(x, epsilon=epsilon))(X)
        assert_close(got, references.rms_norm(widen(X), epsilon=2**-7))


def test_float8_goes_common():
    x = X.astype(jnp.float8_e4m3fn)
    assert_close(rlx.layer_norm(x, dtype="float32"), references.layer_norm(widen(x)))


@pytest.mark.parametrize("policy", ["prefer_native", "force_common"])
def test_a_spline_stores_no_array_of_bumps(policy):
    step = jax.value_and_grad(lambda *a: jnp.square(rlx.spline_activation(*a)).sum(), (0, 1))
    x = jax.ShapeDtypeStruct((4096, 64), "f4")
    with rlx.dispatch(policy):
        memory = jax.jit(step).lower(x, normal(64, 40)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 6 * 4 * x.size
