"""Packed weights in plain code and in whole models, against the same code on their dense form."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax
from support import assert_close, assert_same_function, kinds_of, normal, primitives_of

import rlx_jax as rlx
from rlx_jax.bench.specs.packed import Blocks
from rlx_jax.quant import Packed, pack_weights, unpack

MATRIX, STACK = Blocks("q8_0", (64, 96)), Blocks("q4_0", (3, 64, 64))
X, ROWS, SIZES = normal(6, 64), np.int32([[3, 95], [-1, 200]]), np.int32([1, 0, 4])


def is_packed(leaf):
    return isinstance(leaf, Packed)


def dense(tree):
    return jax.tree.map(
        lambda a: unpack(a, a.dtype) if is_packed(a) else a, tree, is_leaf=is_packed
    )


PROGRAMS = {
    "matmul": (MATRIX, lambda x, w: jax.nn.silu(x @ w + 1.0), 1),
    "weights first": (MATRIX, lambda x, w: w.T @ x.T, 1),
    "along the columns": (MATRIX, lambda x, w: jnp.dot(x @ w, w.T), 2),
    "heads": (MATRIX, lambda x, w: jnp.einsum("td,dhe->hte", x, w.reshape(64, 3, 32)), 1),
    "take": (MATRIX, lambda x, w: x[0] * jnp.nan_to_num(jnp.take(w.T, ROWS, 0)), 0),
    "index": (MATRIX, lambda x, w: x[0] * w.T[ROWS] + w.T[5] + w.T[2:4], 0),
    "mapped index": (MATRIX, lambda x, w: x[0] * jax.vmap(lambda i: w.T[i])(ROWS[0]), 0),
    "a batch of experts": (
        STACK,
        lambda x, w: jnp.einsum("etd,edf->etf", x.reshape(3, 2, 64), w),
        1,
    ),
    "every expert": (STACK, lambda x, w: jnp.einsum("td,edf->tef", x, w), 1),
    "one of a stack": (STACK, lambda x, w: x @ w[1] @ jnp.asarray(w)[2], 2),
    "chosen experts": (STACK, lambda x, w: jnp.einsum("td,tdf->tf", x[:2], w[np.int32([2, 0])]), 1),
    "scan": (STACK, lambda x, w: lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0], 1),
    "lax": (MATRIX, lambda x, w: lax.dot(x, w), 1),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_plain_code_reads_the_packed_weights(name):
    blocks, f, count = PROGRAMS[name]
    fused = rlx.fuse(f)
    report = rlx.explain(fused, X, blocks.packed)
    assert [entry.kind for entry in report] == ["dequant_matmul"] * count
    assert not report.near_misses
    assert_same_function(
        lambda x: fused(x, blocks.packed), lambda x: f(x, jnp.asarray(blocks.dense)), X
    )


def test_any_other_use_is_right_and_says_that_it_is_dense():
    f = rlx.fuse(lambda x, w: x @ (w * 2 + 1))
    (miss,) = rlx.explain(f, X, MATRIX.packed).near_misses
    assert "mul reads its packed weights" in miss.reason
    assert_close(jax.jit(f)(X, MATRIX.packed), X.astype("f8") @ (MATRIX.dense * 2 + 1))


@pytest.mark.parametrize("kind", ["grouped_matmul", "dequant_grouped_matmul"])
def test_ragged_dot_is_raised(kind):
    def f(x, kernel):
        return lax.ragged_dot(x, jnp.asarray(kernel), SIZES)

    if kind == "grouped_matmul":
        assert kinds_of(rlx.fuse(f), X, STACK.dense) == [kind]
        assert_same_function(rlx.fuse(f), f, X, STACK.dense)
    else:
        assert kinds_of(rlx.fuse(f), X, STACK.packed) == [kind]
        assert_same_function(lambda x: rlx.fuse(f)(x, STACK.packed), lambda x: f(x, STACK.dense), X)


class Small(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(128, 64, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(2, 64, decode=False, rngs=rngs)
        self.conv = nnx.Conv(64, 64, 3, rngs=rngs)
        self.adapted = nnx.LoRA(64, 4, 64, base_module=nnx.Linear(64, 64, rngs=rngs), rngs=rngs)

    def __call__(self, tokens):
        return self.embed.attend(self.adapted(self.conv(self.attend(self.embed(tokens)))))


class SmallLinen(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(128, 64)
        layers = nn.scan(
            lambda layer, x, _: (layer(x), None),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=2,
        )
        x = nn.Conv(64, (3,))(nn.MultiHeadAttention(2)(embed(tokens)))
        return embed.attend(layers(nn.Dense(64), x, None)[0])


TOKENS = np.arange(10).reshape(2, 5) * 11


@pytest.fixture(scope="module")
def models():
    stock = Small(nnx.Rngs(0))
    return stock, pack_weights(stock, "q8_0", verbose=False)


def test_an_nnx_model(models):
    (stock, packed), run = models, jax.jit(lambda model: model(TOKENS))
    assert not any(map(is_packed, jax.tree.leaves(stock, is_packed)))
    report = rlx.explain(run, packed)
    assert [entry.kind for entry in report].count("dequant_matmul") == 6
    assert not report.near_misses
    assert_close([run(packed), packed(TOKENS)], [run(dense(packed))] * 2, 1e-4)
    assert_close(run(packed), run(stock), 0.05)


def test_lora_trains_on_packed_weights(models):
    def gradients(model):
        graph, adapters, rest = nnx.split(model, nnx.LoRAParam, ...)
        return jax.jit(jax.grad(lambda a: jnp.sin(nnx.merge(graph, a, rest)(TOKENS)).sum()))(
            adapters
        )

    assert_close(gradients(models[1]), gradients(dense(models[1])), 1e-4)


def test_orbax_restores_it_and_refuses_another_scheme(models, tmp_path):
    def abstract(scheme):
        return nnx.eval_shape(lambda: pack_weights(Small(nnx.Rngs(1)), scheme, verbose=False))

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(models[1]))
        checkpointer.wait_until_finished()
        graph, target = nnx.split(abstract("q8_0"))
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "model", target))
        with pytest.raises(ValueError, match="packed1_"):
            checkpointer.restore(tmp_path / "model", nnx.state(abstract("iq4_nl")))
    np.testing.assert_array_equal(restored(TOKENS), models[1](TOKENS))


def test_linen_parameters_and_the_report(capsys):
    model = SmallLinen()
    params = pack_weights(
        jax.jit(model.init)(jax.random.key(0), TOKENS),
        "q6_k",
        where=lambda path, array: "value" not in path,
    )
    lines = {line.split()[0]: line for line in capsys.readouterr().err.splitlines()}
    assert "q8_0 (q6_k needs a multiple of 256 inputs)" in lines["params/Embed_0/embedding"]
    assert lines["params/Embed_0/embedding"].split()[-1].startswith("0.")
    assert "convolution" in lines["params/Conv_0/kernel"]
    assert "`where`" in lines["params/MultiHeadAttention_0/value/kernel"]
    run = jax.jit(rlx.accelerate(model).apply)
    assert kinds_of(run, params, TOKENS).count("dequant_matmul") == 5
    assert "dequant_moe_weights" not in str(primitives_of(run, params, TOKENS))
    assert_close(run(params, TOKENS), jax.jit(model.apply)(dense(params), TOKENS), 1e-4)


@pytest.mark.parametrize(
    ("given", "options", "words"),
    [
        (SmallLinen(), {}, "Pass the parameters"),
        ({"w": X}, {"where": "embed"}, "must be a function"),
        ({"w": np.full((64, 64), np.inf)}, {}, "pack_weights: w: .*NaN or inf"),
    ],
)
def test_bad_input(given, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        pack_weights(given, "q8_0", **options)
