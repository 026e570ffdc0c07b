"""Attention as other people's models write it: their masks, their dropout and their decoding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from programs import attend
from support import assert_close, assert_same_function, normal, param, run_once

import rlx_jax as rlx
from rlx_jax.ir.equations import KernelPrimitive
from rlx_jax.ir.walk import walk
from rlx_jax.lowering.common.attention.operands import Operands

T, LOWEST, KEY = 9, np.finfo(np.float32).min, jax.random.key(1)
QKV = tuple(normal(2, T, 3, 4, seed=seed) for seed in range(3))
TOKENS = (np.arange(T) >= np.array([[0], [4]])).astype(np.int32)
"""A tokenizer's mask with padding on the left, which leaves some queries no key."""
STORED = np.tri(64, dtype=np.float32)[None, None]


def calls(f, *args):
    """For each attention call: its window, and the shapes of its bias and its two masks."""
    found = []
    for visit in walk(jax.make_jaxpr(f)(*args)):
        eqn = visit.eqn
        if isinstance(eqn.primitive, KernelPrimitive) and eqn.primitive.kind == "attention":
            call = eqn.params["call"]
            given, options = Operands(*call.operands(eqn.invars)), call.attrs["options"]
            shapes = (v and v.aval.shape for v in (given.bias, given.mask, given.kept))
            found.append(((options.before, options.after), *shapes))
    return found


def causal(length=64):
    return nn.make_causal_mask(jnp.ones((1, length), bool), dtype=bool)[:, :, :T, :T]


def hiding(mask):
    return jax.lax.select(mask > 0, jnp.zeros(mask.shape), jnp.full(mask.shape, LOWEST))


def ahead():
    return jnp.arange(T) - jnp.arange(T)[:, None]


# Each takes the scores and the tokenizer's mask, as [batch, 1, 1, keys].
MASKS = {
    "added where": lambda s, m: s + jnp.where(causal() & (m > 0), 0, LOWEST),
    "combine_masks": lambda s, m: s + hiding(nn.combine_masks(m, causal())),
    "a stored triangle": lambda s, m: jnp.where(jnp.asarray(STORED)[..., :T, :T] * m > 0, s, -1e9),
    "a dynamic slice": lambda s, m: jnp.where(
        jax.lax.dynamic_slice(jnp.tri(20, dtype=bool), (5, 5), (T, T)) & (m != 0), s, -1e9
    ),
    "one minus": lambda s, m: s + (1.0 - (m == 1) * jnp.tril(jnp.ones((T, T)))) * LOWEST,
    "subtracted": lambda s, m: s - 1e30 * ((ahead() > 0) | (m == 0)).astype(s.dtype),
    "integer product": lambda s, m: jnp.where(m * jnp.tri(T, dtype=int) == 0, -1e9, s),
    "minimum": lambda s, m: s + hiding(jnp.minimum((m > 0).astype(float), jnp.tri(T))),
}


@pytest.mark.parametrize(
    "name", [param(name, extended=index > 1) for index, name in enumerate(MASKS)]
)
def test_a_mask_of_structure_and_data_gives_the_same_results(name):
    def f(q, k, v, tokens):
        return attend(q, k, v, lambda s: MASKS[name](s, tokens[:, None, None]))

    with_tokens = [lambda *qkv, g=g: jax.jit(g)(*qkv, TOKENS) for g in (rlx.fuse(f), f)]
    assert_same_function(*with_tokens, *QKV)


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_split_into_its_structure_and_its_data(name):
    def f(q, k, v, tokens):
        return attend(q, k, v, lambda s: MASKS[name](s, tokens[:, None, None]))

    assert calls(rlx.fuse(f), *QKV, TOKENS) == [((None, 0), None, (2, 1, 1, 1, T), None)]


def test_layers_that_share_a_mask_and_a_bias_are_all_raised():
    def f(q, k, v, positions):
        window = (ahead() <= 0) & (ahead() > -3) & (TOKENS[:, None, None] * positions[0, 0] != 0)
        bias = positions + hiding(window.astype(float))
        for _ in range(3):
            q = attend(q, k, v, lambda s: s + bias)
        return q

    args = *QKV, normal(3, T, T)
    assert calls(rlx.fuse(f), *args) == [((2, 0), (1, 3, 1, T, T), (2, 1, 1, 1, T), None)] * 3
    assert_same_function(rlx.fuse(f), f, *args)


def test_a_slice_that_is_not_on_the_diagonal_keeps_its_offset():
    def f(q, k, v):
        return attend(q, k, v, lambda s: jnp.where(jnp.tri(40, dtype=bool)[3:12, 1:10], s, -1e9))

    assert calls(rlx.fuse(f), *QKV) == [((None, 2), None, None, None)]
    assert_close(run_once(rlx.fuse(f), *QKV), run_once(f, *QKV))


def dropped(weights):
    return nn.Dropout(0.4, deterministic=False).apply({}, weights, rng=KEY)


AFTER = {
    "ones": (lambda p, h: jnp.einsum("...hqk,h->...hqk", p, jnp.ones((2, 3), int)[1]), None),
    "a factor for each head": (lambda p, h: jnp.einsum("...hqk,h->...hqk", p, h), None),
    "a constant and a divisor": (lambda p, h: 0.5 * p / (2 + h[:, None, None] ** 2), None),
    "dropout by where": (lambda p, h: dropped(p) * h[:, None, None], (2, 3, 1, T, T)),
    "a mask of keys": (lambda p, h: p * (TOKENS[:, None, None] > 0), (2, 1, 1, 1, T)),
}


@pytest.mark.parametrize("name", AFTER)
def test_steps_after_the_softmax(name):
    def f(q, k, v, heads):
        return attend(q, k, v, softmax=lambda s: AFTER[name][0](jax.nn.softmax(s), heads))

    args = *QKV, normal(3)
    assert calls(rlx.fuse(f), *args) == [((None, None), None, None, AFTER[name][1])]
    assert_same_function(rlx.fuse(f), f, *args)


@pytest.mark.parametrize("is_shared", [False, True])
def test_flax_layers_drop_the_same_weights_and_see_a_causal_mask(is_shared):
    options = {"dropout_rate": 0.4, "broadcast_dropout": is_shared, "deterministic": False}
    x, layer = normal(2, T, 8), nn.MultiHeadDotProductAttention(2, **options)
    variables = jax.jit(layer.init)(KEY, x)

    def run(layer, x, tokens):
        class Model(nn.Module):
            def __call__(self, x, tokens):
                mask = nn.make_attention_mask(tokens > 0, tokens > 0)
                mask = nn.combine_masks(nn.make_causal_mask(tokens), mask)
                return layer.apply(variables, x, mask=mask, rngs={"dropout": KEY})

        return Model().apply({}, x, tokens)

    fast = rlx.fuse(lambda x, tokens: run(rlx.accelerate(layer), x, tokens))
    kept = (1, 1, 1, T, T) if is_shared else (2, 2, 1, T, T)
    assert calls(fast, x, TOKENS) == [((None, 0), None, (2, 1, 1, T, T), kept)]
    stock = jax.jit(lambda x: run(layer, x, TOKENS))
    got, want = (
        jax.jit(jax.grad(lambda x, f=f: jnp.sin(f(x)).sum()))(x)
        for f in (lambda x: fast(x, TOKENS), stock)
    )
    assert abs(got - want).max() < 1e-5 * abs(want).max()


def test_an_nnx_layer_draws_from_its_own_stream():
    def build():
        options = {"dropout_rate": 0.4, "deterministic": False, "decode": False}
        return nnx.MultiHeadAttention(2, 8, rngs=nnx.Rngs(0, dropout=1), **options)

    stock, fast, x = build(), rlx.accelerate(build()), normal(3, 2, T, 8)
    assert [entry.kind for entry in rlx.explain(fast, x)] == ["attention"]
    call = nnx.jit(lambda layer: layer(x))
    for _ in range(2):
        assert_close(call(fast), call(stock), 1e-4)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"dropout_rate": 0.1}, "needs a dropout_key"), ({"dropout_rate": 1.0}, "below 1")],
)
def test_bad_dropout_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        rlx.dot_product_attention(*QKV, **options)


@pytest.mark.parametrize("group", [1, 2])
def test_decoding_one_sequence_reads_the_cache_where_it_lies(group):
    def f(q, k, v):
        return attend(q, *(jnp.repeat(array, group, 2) for array in (k, v)))

    args = normal(1, 1, 3 * group, 4), normal(1, 20, 3, 4), normal(1, 20, 3, 4, seed=1)
    (call,) = (e for e in jax.make_jaxpr(rlx.fuse(f))(*args).eqns if "call" in e.params)
    assert call.invars[1].aval.shape == (1, 20, 3, 4)
    assert_close(run_once(rlx.fuse(f), *args), run_once(f, *args))


@pytest.mark.parametrize("queries", [1, 150])
def test_left_padding_across_tiles_and_blocks_of_rows(queries):
    tokens = np.arange(600) >= np.array([[520], [600]])
    seen = np.tri(queries, 600, 600 - queries, dtype=bool)

    def f(q, k, v, tokens):
        return attend(q, k, v, lambda s: s + jnp.where(seen & tokens[:, None, None], 0, LOWEST))

    args = normal(2, queries, 1, 4), normal(2, 600, 1, 4), normal(2, 600, 1, 4, seed=1)
    with_tokens = [lambda *qkv, g=g: jax.jit(g)(*qkv, tokens) for g in (rlx.fuse(f), f)]
    assert_same_function(*with_tokens, *args, spoil=4)
