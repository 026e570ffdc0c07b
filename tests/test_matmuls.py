"""Convolutions and matrix products: agreement with Flax and SciPy, and what `fuse` forms."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from flax import linen as nn
from flax import nnx
from programs import HEAD, IMAGE, LABELS, B, X, integer_loss, linen
from support import (
    assert_close,
    assert_same_function,
    backends_used,
    kinds_of,
    normal,
    primitives_of,
    run_once,
    two_devices,
)

import rlx_jax as rlx

CONV, BIAS_ACT = "fused_conv_bias_act", "fused_matmul_bias_act"


@pytest.mark.parametrize(
    ("options", "is_raised"),
    [
        ({}, True),
        ({"strides": (2, 1), "use_bias": False}, True),
        ({"kernel_dilation": 2, "feature_group_count": 2, "padding": 3}, True),
        ({"padding": "CIRCULAR"}, True),
        ({"input_dilation": 2, "padding": 1}, False),
    ],
)
def test_flax_convolutions(options, is_raised):
    conv, args = linen(nn.Conv(6, (3, 2), **options), IMAGE)

    def f(*args):
        return nn.silu(conv(*args))

    with rlx.dispatch("force_native"):
        report = rlx.explain(rlx.fuse(f), *args)
        assert [entry.kind for entry in report] == [CONV] * is_raised
        assert [miss.kind for miss in report.near_misses] == [CONV] * (not is_raised)
        assert ("logistic" not in primitives_of(rlx.fuse(f), *args)) == is_raised
        assert_same_function(rlx.fuse(f), f, *args)


@pytest.mark.parametrize(
    ("numbers", "x", "kernel", "groups"),
    [
        (("NWC", "WIO", "NWC"), (2, 21, 6), (4, 6, 5), 1),
        (("NCW", "OIW", "NCW"), (2, 6, 21), (6, 1, 3), 6),
        (("NCHW", "OIHW", "NCHW"), (2, 4, 7, 9), (6, 2, 3, 2), 2),
        (("CNWH", "WHOI", "HWCN"), (3, 2, 9, 7), (2, 3, 5, 3), 1),
    ],
)
def test_signals_and_other_orders_of_axes(numbers, x, kernel, groups):
    def f(x, kernel):
        strides = (2, 1)[: x.ndim - 2]
        y = jax.lax.conv_general_dilated(x, kernel, strides, "SAME", None, None, numbers, groups)
        return jnp.tanh(y)

    args = normal(*x), normal(*kernel) / 4
    with rlx.dispatch("force_native"):
        assert rlx.explain(rlx.fuse(f), *args).summary == {"convolutions": (1, 1)}
        assert_same_function(rlx.fuse(f), f, *args)
    (miss,) = rlx.explain(rlx.fuse(f), *args, device="h100").near_misses
    assert "only a CPU" in miss.reason


@pytest.mark.parametrize("padding", ["SAME", "same_lower", "VALID", 2, (1, (0, 2))])
def test_padding_is_as_in_flax(padding):
    stock, (x, bias, kernel) = linen(nn.Conv(3, (2, 3), 2, padding=padding), IMAGE)
    ours = functools.partial(rlx.fused_conv_bias_act, strides=2, padding=padding)
    assert_close(run_once(ours, x, kernel, bias), run_once(stock, x, bias, kernel), 1e-4)


def test_accelerate_gives_a_convolution_its_backward():
    def backends(channels):
        model = nnx.eval_shape(
            lambda: rlx.accelerate(nnx.Conv(channels, 64, (3, 3), rngs=nnx.Rngs(0)))
        )
        return backends_used(jax.grad(lambda m, x: m(x).sum()), model, normal(1, 16, 16, channels))

    assert backends(64) == [("forward", "llvm"), ("backward", "llvm")]
    assert backends(3) == [("forward", "common"), ("backward", "common")]


def test_a_window_larger_than_the_image():
    def loss(x, kernel):
        return rlx.fused_conv_bias_act(x, kernel, padding="VALID").sum()

    assert not any(g.any() for g in jax.grad(loss, (0, 1))(IMAGE, normal(5, 5, 8, 2)))


ACTIVATIONS = {
    "relu": nn.relu,
    "silu": nn.silu,
    "gelu": nn.gelu,
    "gelu_exact": functools.partial(nn.gelu, approximate=False),
    "tanh": jnp.tanh,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_product_takes_its_bias_and_activation(name):
    def f(x, w, b):
        return ACTIVATIONS[name](b + x @ w)

    args = X, HEAD, B[:10]
    for fused in (rlx.fuse(f), rlx.fuse(rlx.fuse(f))):
        assert primitives_of(fused, *args) == {f"rlx_{BIAS_ACT}"}
    assert_close(run_once(fused, *args), run_once(f, *args))
    assert_same_function(fused, f, *args)


def test_what_is_read_again_stays():
    def f(x, w, b):
        z = x @ w + b
        return nn.relu(z) + z, x @ w[::-1] + z

    assert kinds_of(rlx.fuse(f), X, HEAD, B[:10]) == [BIAS_ACT, "fused_matmul_residual"]
    assert_same_function(rlx.fuse(f), f, X, HEAD, B[:10])


def test_a_formed_product_can_still_join_a_loss():
    head = rlx.fuse(lambda x, w, b: x @ w + b)
    loss = rlx.fuse(lambda *args: integer_loss(head(*args), LABELS), save_memory=True)
    assert kinds_of(loss, X, HEAD, B[:10]) == ["linear_cross_entropy"]


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad])
def test_unfusing_costs_nothing(transform):
    def f(w, b, x):
        return (nn.silu(x @ w + b) @ w.T[::-1] + x).sum()

    def kernels(g):
        text = jax.jit(transform(g)).lower(HEAD, B[:10], X).compile().as_text()
        return len(re.findall(r" (fusion|dot|copy)\(", text[text.index("ENTRY") :]))

    assert kernels(rlx.fuse(f)) <= kernels(f)


def test_checkpoint_policies_see_a_formed_product():
    def products(f):
        saving = jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable)
        return str(jax.make_jaxpr(jax.grad(lambda w: saving(w).sum()))(HEAD)).count("dot_general")

    def f(w):
        return nn.silu(X @ w + B[:10])

    assert products(rlx.fuse(f)) == products(f) == 2


@pytest.mark.parametrize("where", ["explicit", "shard_map"])
def test_formed_products_on_a_mesh(where):
    def block(w, b, kernel, x):
        y = nn.Conv(8, (3, 3), use_bias=False).apply({"params": {"kernel": kernel}}, x)
        return nn.silu(y @ w + b) @ w.T + x

    specs = (*[jax.P()] * 3, jax.P("data"))
    f = jax.shard_map(block, in_specs=specs, out_specs=specs[3]) if where == "shard_map" else block
    args = HEAD[:8], B[:10], normal(3, 3, 8, 8) / 8, IMAGE

    def gradient(f):
        return jax.value_and_grad(lambda *a: jnp.sin(f(*a)).sum(), range(4))

    want = run_once(gradient(block), *args)
    with jax.set_mesh(two_devices()):
        args = jax.device_put(args, specs)
        assert kinds_of(rlx.fuse(f), *args)[:2] == [CONV, BIAS_ACT]
        assert_close(run_once(gradient(rlx.fuse(f)), *args), want, 1e-4)


def test_a_long_convolution_agrees_with_scipy():
    x, response = normal(2, 30000), normal(20000)
    want = scipy.signal.fftconvolve(x.astype("f8"), response[None].astype("f8"))
    assert_close(rlx.partitioned_conv(x, response), want)


def test_an_expert_that_does_not_exist():
    x, kernel = normal(4, 3), normal(2, 3, 5)
    y = rlx.grouped_matmul(x, kernel, np.array([1, -1, 0, 2]))
    assert np.isnan(y[1::2]).all()
    assert_close(y[::2], np.stack([x[0] @ kernel[1], x[2] @ kernel[0]]))
    narrow = rlx.grouped_matmul(x[:1], kernel.repeat(128, 0), np.uint8([255]))
    assert_close(narrow, x[:1] @ kernel[1])


def test_what_was_linear_can_still_be_transposed():
    conv, (_, kernel) = linen(nn.Conv(8, (3, 3), use_bias=False), IMAGE)

    def f(x):
        return nn.silu(jnp.asarray(IMAGE)) * conv(x, kernel) @ HEAD[:8, :8] + x

    assert len(kinds_of(rlx.fuse(f), IMAGE)) == 3
    got, want = (run_once(jax.linear_transpose(g, IMAGE), IMAGE) for g in (rlx.fuse(f), f))
    assert_close(got, want, 1e-4)


def test_a_row_with_no_expert_spoils_nothing():
    x, kernel, experts = np.float32([[1], [2], [np.nan]]), np.ones((2, 1, 1), "f4"), [0, 1, -1]

    def loss(x, kernel):
        return rlx.grouped_matmul(x, kernel, np.array(experts))[:2].sum()

    dx, dkernel = jax.grad(loss, (0, 1))(x, kernel)
    np.testing.assert_array_equal(dx.ravel(), [1, 1, 0])
    np.testing.assert_array_equal(dkernel.ravel(), [1, 2])


def test_an_unused_expert_spoils_nothing():
    x, kernel = np.float32([[1], [2]]), np.float32([1, np.nan, 3]).reshape(3, 1, 1)
    np.testing.assert_array_equal(rlx.grouped_matmul(x, kernel, np.array([0, 2])).ravel(), [1, 6])


@pytest.mark.parametrize(("rows", "count"), [(1, 5), (70, 3), (300, 40)])
def test_a_nan_stays_with_its_row_or_its_expert(rows, count):
    experts = np.random.default_rng(0).integers(count, size=rows)
    assert_same_function(
        lambda x, kernel: rlx.grouped_matmul(x, kernel, experts),
        lambda x, kernel: (x[:, :, None] * kernel[experts]).sum(1),
        normal(rows, 6),
        normal(count, 6, 5),
        spoil=10,
    )
