"""The attention layers against Flax's."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from support import assert_close, like, normal, with_gradients

import rlx_jax as rlx

X = normal(2, 6, 8)
PADDING = np.arange(6) < np.array([[6], [4]])  # Its padded queries see no key.
MASK = np.array(nn.make_attention_mask(PADDING, PADDING))


def nnx_layers(**options):
    def build(library):
        settings = {"decode": False, "use_bias": False} | options
        return library.MultiHeadAttention(2, 8, rngs=nnx.Rngs(0), **settings)

    def functional(layer):
        graph, params, rest = nnx.split(layer, nnx.Param, ...)
        return params, lambda p, *a, **kw: nnx.merge(graph, p, rest, copy=True)(*a, **kw)

    return map(functional, [build(nnx), build(rlx.nnx), rlx.accelerate(build(nnx))])


def linen_layers(**options):
    stock, ours = (m.MultiHeadAttention(2, use_bias=False, **options) for m in (nn, rlx.linen))
    rngs = {"dropout": jax.random.key(1)}
    return [
        (
            jax.tree.map(lambda w: w / 3, like(jax.eval_shape(layer.init, jax.random.key(0), X))),
            functools.partial(layer.apply, rngs=rngs),
        )
        for layer in (stock, ours, rlx.accelerate(stock, fuse=False))
    ]


both = pytest.mark.parametrize("layers", [nnx_layers, linen_layers], ids=["nnx", "linen"])


def compare(layers, x=X, **arguments):
    """Checks our layer against Flax's, and returns its report, which `accelerate` must match."""
    (params, stock), (our_params, ours), (_, accelerated) = layers
    assert_close(our_params, params)
    cotangent = like(jax.eval_shape(lambda: stock(params, x, **arguments)))
    want, got = (
        jax.jit(with_gradients(functools.partial(f, **arguments)))(cotangent, params, x)
        for f in (stock, ours)
    )
    assert jax.tree.map(lambda a: a.dtype, got) == jax.tree.map(lambda a: a.dtype, want)
    # Linen rounds the scores and the softmax to bfloat16.
    assert_close(got, want, 2**-4 if cotangent.dtype.itemsize < 4 else 2e-5)
    report, other = (
        rlx.explain(functools.partial(f, **arguments), params, x) for f in (ours, accelerated)
    )
    assert [e.kind for e in other] == [e.kind for e in report]
    assert [m.reason for m in other.near_misses] == [m.reason for m in report.near_misses]
    return report


@both
@pytest.mark.parametrize(
    ("options", "x", "mask"),
    [
        ({"precision": "bfloat16_3x"}, X, MASK),
        ({"dtype": jnp.bfloat16}, X, None),
        ({"dropout_rate": 0.5, "deterministic": True}, X[0], np.tri(6, dtype=bool)),
        ({}, normal(3, 2, 6, 8), np.stack([MASK, MASK[::-1], MASK])),
    ],
    ids=["float mask", "bfloat16", "no batch, dropout off", "two batch axes"],
)
def test_covered_calls(layers, options, x, mask):
    report = compare(layers(**options), x, mask=mask)
    assert ([e.kind for e in report], report.near_misses) == (["attention"], [])


def test_nnx_groups_causality_and_cross_attention():
    assert len(compare(nnx_layers(num_kv_heads=1), inputs_k=normal(2, 9, 8), is_causal=True)) == 1


def test_linen_bound_bias_and_float32_softmax():
    function = functools.partial(nn.dot_product_attention, bias=normal(2, 6, 6))
    layers = linen_layers(attention_fn=function, dtype=jnp.bfloat16, force_fp32_for_softmax=True)
    assert len(compare(layers)) == 1


def halved(query, key, value, mask=None, **ignored):
    return nn.dot_product_attention(query, key, value, mask=mask) / 2


@both
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dropout_rate": 1.0, "deterministic": False}, "dropout"),
        ({"attention_fn": halved}, "attention_fn"),
    ],
)
def test_uncovered_calls_go_to_flax_and_say_why(layers, options, reason):
    if reason == "dropout" and layers is nnx_layers:
        pytest.skip("recent versions of NNX refuse this rate themselves")
    report = compare(layers(**options), mask=MASK)
    assert len(report) == 0
    assert report.near_misses
    assert all(reason in miss.reason for miss in report.near_misses)


def test_a_sharded_second_batch_axis_goes_to_flax():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x", (jax.sharding.AxisType.Explicit,))
    (params, _), (_, ours), _ = linen_layers()
    with jax.set_mesh(mesh):
        report = rlx.explain(ours, params, jax.device_put(normal(3, 2, 6, 8), jax.P(None, "x")))
    assert "sharded" in report.near_misses[0].reason


def test_sown_weights():
    def from_nnx(library):
        layer = library.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
        layer(X, sow_weights=True)
        return jax.tree.leaves(nnx.state(layer, nnx.Intermediate))

    def from_linen(library):
        layer = library.MultiHeadAttention(2)
        run = functools.partial(layer.init, sow_weights=True, mutable=True)
        return jax.tree.leaves(jax.jit(run)(jax.random.key(0), X)["intermediates"])

    assert from_nnx(nnx)[0].shape == from_linen(nn)[0].shape == (2, 2, 6, 6)
    assert_close([from_nnx(rlx.nnx), from_linen(rlx.linen)], [from_nnx(nnx), from_linen(nn)])


def test_nnx_decoding_equals_causal_attention():
    stock = nnx.MultiHeadAttention(2, 8, num_kv_heads=1, decode=True, rngs=nnx.Rngs(0))
    layer, step = rlx.accelerate(stock), nnx.jit(lambda layer, x: layer(x))
    layer.init_cache((2, 7, 8))
    assert len(rlx.explain(step, layer, X[:, :1])) == 1
    steps = [step(layer, X[:, i : i + 1]) for i in range(6)]
    assert_close(jnp.concatenate(steps, 1), stock(X, decode=False, is_causal=True))


def test_linen_decoding_equals_causal_attention():
    layer = rlx.accelerate(nn.MultiHeadDotProductAttention(2, decode=True))
    variables, steps = jax.jit(layer.init)(jax.random.key(0), X), []
    step = jax.jit(functools.partial(layer.apply, mutable="cache"))
    assert len(rlx.explain(step, variables, X[:, :1])) == 1
    for i in range(6):
        y, cache = step(variables, X[:, i : i + 1])
        variables, steps = variables | cache, [*steps, y]
    want = nn.MultiHeadAttention(2).apply(variables, X, mask=np.tri(6))
    assert_close(jnp.concatenate(steps, 1), want)


@pytest.mark.parametrize(
    "name", ["MultiHeadAttention", "MultiHeadDotProductAttention", "SelfAttention"]
)
def test_linen_class_names_give_the_same_parameters(name):
    class Model(nn.Module):
        layer: type

        @nn.compact
        def __call__(self, x):
            return self.layer(2, normalize_qk=True)(x)

    def init(model):
        return lambda: model.init(jax.random.key(0), X)

    stock, ours = (Model(getattr(library, name)) for library in (nn, rlx.linen))
    assert jax.eval_shape(init(ours)) == jax.eval_shape(init(stock))
    for model in (ours, rlx.accelerate(stock), rlx.accelerate(ours)):
        report = rlx.explain(model.apply, jax.eval_shape(init(stock)), X)
        assert ([e.kind for e in report].count("attention"), report.near_misses) == (1, [])


def test_nnx_layer_pickles_and_prints():
    stock = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
    layer = pickle.loads(pickle.dumps(rlx.accelerate(stock)))
    assert len(rlx.explain(layer, X)) == 1
    assert "MultiHeadAttention" in repr(layer)
    assert stock.attention_fn is nnx.dot_product_attention
