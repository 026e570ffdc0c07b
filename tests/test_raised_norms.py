"""Batch norms and channels-first norms under `fuse`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax
from support import (
    ALL_BACKENDS,
    assert_close,
    assert_same_function,
    in_float64,
    like,
    normal,
    on_backend,
    param,
    primitives_of,
    two_devices,
    with_gradients,
)

import rlx_jax as rlx

IMAGE, FIRST = normal(3, 4, 5, 8) + 0.5, normal(3, 8, 4, 5)
SCALE, BIAS, MEAN = (normal(8, seed=seed) for seed in (1, 2, 3))
FILTERS = normal(8, 8, 3, 3) / 8


def flax_batch_norm(x, scale, bias, *, mask=None, train=True, **options):
    """Returns the result and the new running averages."""
    variables = {
        "params": {"scale": scale, "bias": bias},
        "batch_stats": {"mean": MEAN, "var": MEAN**2},
    }
    layer = nn.BatchNorm(not train, momentum=0.5, **options)
    return layer.apply(variables, x, mask=mask, mutable="batch_stats")


def with_relu(x, scale, bias, **options):
    y, averages = flax_batch_norm(x, scale, bias, **options)
    return jax.nn.relu(y), averages


def with_skip(x, scale, bias):
    y, averages = flax_batch_norm(x, scale, bias)
    return jnp.tanh(y + x), averages


def by_hand(x, scale, bias):
    mean, variance = x.mean((0, 1, 2), keepdims=True), x.var((0, 1, 2), keepdims=True)
    averages = 0.9 * MEAN + 0.1 * mean.squeeze(), variance
    return jax.nn.silu(scale * (x - mean) / jnp.sqrt(variance + 1e-3) + bias), averages


def as_equinox(x, scale, bias):
    """Each sample is `[channels, ...]`, and the statistics are averaged over a `vmap`."""

    def moments(y):
        mean = lax.pmean(y.mean(), "batch")
        return mean, jnp.maximum(0.0, lax.pmean(jnp.mean((y - mean) * (y - mean)), "batch"))

    def normalize(x):
        mean, variance = jax.vmap(moments)(x)
        each = jax.vmap(lambda y, m, v, w, b: (y - m) / jnp.sqrt(v + 1e-3) * w + b)
        averages = 0.1 * mean, 0.1 * variance
        return each(x, mean, variance, scale, bias), averages

    return jax.vmap(normalize, out_axes=(0, None), axis_name="batch")(x)


def standardize(x, axes):
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(axes, keepdims=True) + 1e-3)


def first(axes, groups=None):
    """Returns a channels-first norm with its weights and an activation."""

    def f(x, scale, bias):
        y = standardize(x.reshape(len(x), groups, -1) if groups else x, axes).reshape(x.shape)
        return jax.nn.silu(y * scale[:, None, None] + bias[:, None, None])

    return f


def for_each_pixel(x, scale, bias):
    """A channels-first layer norm, as a norm of one vector under three `vmap`s."""

    def normalize(v):
        return (v - v.mean(keepdims=True)) * lax.rsqrt(v.var(keepdims=True) + 1e-3) * scale + bias

    return jax.vmap(jax.vmap(jax.vmap(normalize, 1, 1), 1, 1))(x)


def convolved(f):
    return lambda x, *weights: f(lax.conv(x, FILTERS.astype(x.dtype), (1, 1), "SAME"), *weights)


def transposed(f):
    return lambda x, *weights: f(x.transpose(0, 3, 1, 2), *weights)


# Name: (what `explain` calls it, the function, its input).
RAISED = {
    "Linen": ("batch norm", with_relu, IMAGE),
    "two passes": ("batch norm", lambda *a: with_relu(*a, use_fast_variance=False), IMAGE),
    "no averages": ("batch norm", lambda *a: with_relu(*a)[0], IMAGE),
    "features": ("batch norm", flax_batch_norm, IMAGE[:, 0, 0]),
    "a skip": ("batch norm", with_skip, IMAGE),
    "by hand": ("batch norm", by_hand, IMAGE),
    "jitted": ("batch norm", jax.jit(by_hand), IMAGE),
    "Equinox's form": ("batch norm", convolved(as_equinox), FIRST),
    "batch, first": ("batch norm", convolved(lambda *a: with_relu(*a, axis=1)), FIRST),
    "layer, first": ("layer norm", convolved(first(1)), FIRST),
    "layer, vmap": ("layer norm", convolved(for_each_pixel), FIRST),
    "layer, transposed": ("layer norm", transposed(first(1)), IMAGE),
    "group, first": ("group norm", convolved(first(2, groups=2)), FIRST),
    "group, transposed": ("group norm", transposed(first(2, groups=2)), IMAGE),
    "group, one sample": ("group norm", convolved(first(2, groups=2)), FIRST[:1]),
    "instance, first": ("instance norm", convolved(first((2, 3))), FIRST),
}


COMPARED_ALWAYS = ("Linen", "a skip", "by hand", "Equinox's form", "layer, first", "group, first")


@pytest.mark.parametrize("name", RAISED)
def test_raised(name):
    words, f, x = RAISED[name]
    report = rlx.explain(rlx.fuse(f), x, SCALE, BIAS)
    assert report.summary["norms"] == (1, 1)
    assert any(f"raised from a plain {words}" in fusion.reason for fusion in report.fusions)
    # The kernel has taken in the statistics, the weights and the activation.
    left = {"reduce_sum", "rsqrt", "sqrt", "logistic", "tanh", "custom_jvp_call"}
    assert not left & primitives_of(rlx.fuse(f), x, SCALE, BIAS)


@pytest.mark.parametrize("name", [param(n, extended=n not in COMPARED_ALWAYS) for n in RAISED])
def test_values_and_gradients(name):
    _, f, x = RAISED[name]
    assert_same_function(rlx.fuse(f), f, x, SCALE, BIAS, spoil=10)


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_the_statistics_and_their_derivatives_on_each_backend(backend):
    args = normal(2, 4, 8, 8) + 3, SCALE, BIAS
    args = like(jax.eval_shape(with_relu, *args)), *args
    with on_backend(backend):
        got = jax.jit(with_gradients(rlx.fuse(with_relu)))(*args)
    assert_close(got, in_float64(with_gradients(with_relu), *args), 1e-4)


def test_a_batch_norm_in_bfloat16():
    def f(*args):
        return with_relu(*args, dtype=jnp.bfloat16)

    args = IMAGE.astype(jnp.bfloat16), SCALE, BIAS
    assert rlx.explain(rlx.fuse(f), *args).summary == {"norms": (1, 1)}
    assert_same_function(rlx.fuse(f), f, *args)


def test_second_derivatives_and_vmap_reach_the_statistics():
    def curvature(f):
        def loss(x):
            return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(f(x, SCALE, BIAS)))

        return jax.jit(jax.vmap(lambda x: jax.jvp(jax.grad(loss), (x,), (x[::-1],))))

    x = np.stack([IMAGE, IMAGE[::-1] * 2])
    assert_close(curvature(rlx.fuse(by_hand))(x), curvature(by_hand)(x), 1e-4)


def test_a_sharded_batch_has_the_statistics_of_the_whole():
    x = normal(4, 4, 5, 8)
    with jax.set_mesh(two_devices()):
        got = jax.jit(rlx.fuse(with_relu))(jax.device_put(x, jax.P("data")), SCALE, BIAS)
    assert_close(got, with_relu(x, SCALE, BIAS), 1e-4)


def test_a_batch_norm_is_taken_apart_for_a_backend_without_it():
    basic = ["binary", "activation", "reduce", "reshape", "transpose", "expand", "cast"]
    basic += ["stop_gradient"]
    f = rlx.rewrite_for_backend(rlx.fuse(flax_batch_norm), basic)
    assert_close(jax.jit(f)(IMAGE, SCALE, BIAS), flax_batch_norm(IMAGE, SCALE, BIAS), 1e-4)


def test_an_nnx_layer_updates_its_averages():
    plain, fused = (nnx.BatchNorm(8, momentum=0.5, rngs=nnx.Rngs(0)) for _ in range(2))
    f = rlx.fuse(lambda layer, x: layer(x))
    assert rlx.explain(f, fused, IMAGE).summary == {"norms": (1, 1)}
    assert_close(nnx.jit(f)(fused, IMAGE), plain(IMAGE), 1e-4)
    assert_close((fused.mean[...], fused.var[...]), (plain.mean[...], plain.var[...]), 1e-4)


def test_stored_statistics_join_the_kernel_before_them():
    def f(x, kernel, scale, bias):
        y = lax.conv_general_dilated(
            x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
        )
        return with_relu(y, scale, bias, train=False)[0]

    def g(x, kernel, scale, bias):
        return with_relu(x @ kernel[0, 0], scale, bias, train=False)[0]

    args = IMAGE, FILTERS.T, SCALE, BIAS
    for function in (f, g):
        report = rlx.explain(rlx.fuse(function), *args)
        assert "norms" not in report.summary
        assert "epilogue of sub, mul, add, relu" in report.fusions[0].reason
        assert_same_function(rlx.fuse(function), function, *args)


def over_devices(x, scale, bias):
    def f(x):
        return flax_batch_norm(x, scale, bias, axis_name="data")[0]

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "data")
    return jax.shard_map(f, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))(x)


def read_early(x, scale, bias):
    mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
    early = x * variance
    return (x - mean) * lax.rsqrt(variance + 1e-3) * scale + bias, early


def by_dot_product(x, scale, bias):
    centred = x - x.mean(-1, keepdims=True)
    variance = jnp.einsum("...c,...c", centred, centred)[..., None] / x.shape[-1]
    return centred * lax.rsqrt(variance + 1e-3) * scale + bias


LEFT_ALONE = {
    "layer, by a dot product": ("dot product", by_dot_product, IMAGE),
    "a mask": ("masked", lambda *a: flax_batch_norm(*a, mask=IMAGE > 0), IMAGE),
    "devices": ("axis_name", over_devices, IMAGE[:2]),
    "batch, first": ("channels first", lambda *a: flax_batch_norm(*a, axis=1), FIRST),
    "layer, first": ("transposed copies", first(1), FIRST),
    "layer, vmap": ("transposed copies", for_each_pixel, FIRST),
    "stored first": ("channels first", lambda x, *w: by_hand(jnp.moveaxis(x, 1, 3), *w), FIRST),
    "read early": ("used elsewhere", read_early, IMAGE),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_left_alone(name):
    words, f, x = LEFT_ALONE[name]
    report = rlx.explain(rlx.fuse(f), x, SCALE, BIAS)
    assert report.summary == {"norms": (0, 1)}
    kind = "layer_norm" if name.startswith("layer") else "group_norm"
    assert [(miss.kind, words in miss.reason) for miss in report.near_misses] == [(kind, True)]


def test_a_wide_batch_of_few_rows_is_left_to_xla():
    x = jax.ShapeDtypeStruct((4, 2**15), "float32")
    (miss,) = rlx.explain(rlx.fuse(lambda x: standardize(x, 0)), x).near_misses
    assert "only 4 rows" in miss.reason
