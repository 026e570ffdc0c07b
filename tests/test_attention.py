"""Attention's options against `jax.nn`'s, and what it never holds or visits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import references
from support import assert_close, in_float64, like, normal, run_once, widen, with_gradients

import rlx_jax as rlx
from rlx_jax.lowering.common.attention import masking
from rlx_jax.lowering.common.attention.operands import Operands, Options

HEADS = [normal(2, 5, 4, 8), normal(2, 7, 2, 8), normal(2, 7, 2, 8, seed=1)]


@pytest.mark.parametrize(
    "options",
    [
        {"mask": normal(4, 5, 7) > 1, "bias": np.arange(7), "return_residual": True},
        {"local_window_size": 1, "is_causal": True, "implementation": "xla", "scale": 1},
        {"query_seq_lengths": np.int32([9, 2]), "key_value_seq_lengths": np.int32([0, 3])},
    ],
    ids=lambda options: next(iter(options)),
)
def test_it_equals_jax_nn(options):
    ours, stock = (functools.partial(m.dot_product_attention, **options) for m in (rlx, jax.nn))
    cotangent = like(jax.eval_shape(stock, *HEADS))
    if "return_residual" in options:  # The logsumexp of jax.nn has no gradient.
        cotangent = cotangent[0], 0 * cotangent[1]
    got, want = (jax.jit(with_gradients(f))(cotangent, *HEADS) for f in (ours, stock))
    for a, b in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        np.testing.assert_allclose(a, b, 1e-5, 1e-5, strict=True)


def test_no_batch_axis_and_a_learnt_scale():
    def run(module):
        def f(scale, *heads):
            return module.dot_product_attention(*heads, scale=scale)

        return jax.jit(with_gradients(f))(HEADS[0][1], 0.3, *(array[0] for array in HEADS))

    assert_close(run(rlx), run(jax.nn))


def test_a_traced_scale_does_not_overflow_float16():
    x = np.ones((1, 4, 1, 8), "f2")
    got = jax.jit(lambda scale: rlx.dot_product_attention(x * 1000, x / 1000, x, scale=scale))(
        100.0
    )
    np.testing.assert_array_equal(got, x, strict=True)


@pytest.mark.parametrize("window", [np.array([2, 0]), (1.5, np.inf), (np.int32(1), -1)], ids=str)
def test_windows_of_any_numbers_traced_or_not(window):
    def f(window):
        return rlx.dot_product_attention(*HEADS, local_window_size=window, query_offset=1)

    want = references.dot_product_attention(*widen(HEADS), local_window_size=window, query_offset=1)
    assert_close([f(window), jax.jit(f)(window)], [want, want])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask": (normal(4, 150, 40) > 0) & (np.arange(150) % 7 > 0)[:, None]},
        {"query_seq_lengths": np.int32([150, 70]), "logit_softcap": 2.0},
        {"is_causal": True, "query_offset": -3},
    ],
    ids=lambda options: next(iter(options), "plain"),
)
@pytest.mark.parametrize("scores", [2**10, 2**14])
def test_inference_on_a_cpu_in_tiles_of_whole_rows(options, scores, monkeypatch):
    monkeypatch.setattr("rlx_jax.lowering.xla_cpu.attention._INFERRED_SCORES", scores)
    size = scores.bit_length()  # A shape of its own, for which no lowering is cached.
    operands = normal(2, 150, 4, 8), normal(2, 40, 2, 8), normal(2, 40, 2, size)
    f = functools.partial(rlx.dot_product_attention, implementation="xla", **options)
    assert_close(
        jax.jit(f)(*operands), references.dot_product_attention(*widen(operands), **options)
    )


@pytest.mark.parametrize(("length", "is_causal"), [(197, False), (256, True), (512, False)])
def test_short_attention_on_a_cpu_computes_its_scores_once(length, is_causal):
    x = jax.ShapeDtypeStruct((2, length, 4, 64), "f4")
    options = {"is_causal": is_causal, "implementation": "xla"}
    f = with_gradients(functools.partial(rlx.dot_product_attention, **options))
    assert jax.jit(f).lower(x, x, x, x).compile().as_text().count(" dot(") == 6


def test_a_bias_never_reveals_a_masked_key():
    bias = np.where(np.arange(7) < 2, np.finfo("f4").min, 0).astype("f4")
    got = rlx.dot_product_attention(*HEADS, bias, is_causal=True)
    assert_close(got[:, 0], HEADS[2][:, 0].repeat(2, 1))


def test_no_keys_and_no_queries():
    query, key, value = HEADS
    np.testing.assert_array_equal(rlx.dot_product_attention(query, key[:, :0], value[:, :0]), 0)
    assert rlx.dot_product_attention(query[:, :0], key, value).shape == (2, 0, 4, 8)


def test_higher_derivatives_across_tiles():
    def derivatives(module):
        def loss(query, key):
            f = functools.partial(module.dot_product_attention, local_window_size=(9, 0))
            return jnp.sin(f(query, key, key, key_value_seq_lengths=np.int32([250]))).sum()

        def slope(query, key):
            return jax.jvp(loss, (query, key), (key, query))[1]

        return jax.value_and_grad(slope, (0, 1))

    operands = normal(1, 300, 1, 4), normal(1, 300, 1, 4, seed=1)
    want = in_float64(derivatives(references), *operands)
    assert_close(jax.jit(derivatives(rlx))(*operands), want, 1e-4)


def test_memory_grows_with_the_length_and_not_its_square():
    def temporary_bytes(length):
        x = jax.ShapeDtypeStruct((1, length, 8, 64), "f4")
        f = with_gradients(functools.partial(rlx.dot_product_attention, is_causal=True))
        with rlx.dispatch("force_common"):
            return jax.jit(f).lower(x, x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(2048) < 8 * 2048**2 * 4 / 4
    assert temporary_bytes(20480) < 12 * temporary_bytes(2048)


@pytest.mark.parametrize(
    ("arrays", "options", "visited"),
    [
        ({}, {"after": 0}, [[0], [0, 1], [0, 1, 2]]),
        ({"offset": np.int32([4])}, {"before": 0, "after": 0}, [[1], [2], []]),
        ({"query_lengths": np.int32([5]), "key_lengths": np.int32([4])}, {}, [[0], [0], []]),
        (
            dict.fromkeys(["query_segments", "key_segments"], np.arange(10)[None] // 8),
            {},
            [[0, 1], [0, 1], [2]],
        ),
        ({"mask": (np.arange(10) % 9 == 0).reshape(1, 1, 1, 1, 10)}, {}, [[0, 2]] * 3),
    ],
)
def test_masked_tiles_are_skipped(arrays, options, visited):
    call = Operands(np.zeros((1, 10, 1, 1, 1)), *[np.zeros((1, 10, 1, 1))] * 2, **arrays)

    def plan():
        live = masking.live_tiles(call, Options(1.0, **options), 4, 4)
        return masking.schedule(live[0], skip_gaps="mask" in arrays)

    start, stop, order = jax.tree.map(np.ndarray.tolist, jax.device_get(jax.jit(plan)()))
    assert [(order or [[0, 1, 2]] * 3)[i][start[i] : stop[i]] for i in range(3)] == visited


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": normal(2, 5, 3, 8)}, "multiple of"),
        ({"query": normal(2, 5, 4, 6)}, "must agree"),
        ({"query": normal(1, 2, 5, 4, 8)}, "jax.vmap"),
        ({"key": HEADS[1].astype("f2")}, "one dtype"),
        ({"mask": normal(5, 7)}, "mask != 0"),
        ({"bias": normal(5, 7) > 0}, "as mask"),
        ({"bias": normal(2, 5, 7)}, "must broadcast"),
        ({"key_value_seq_lengths": [3]}, r"shape \(2,\)"),
        ({"query_offset": 1.5}, "must be integers"),
        ({"segment_ids": np.zeros((2, 5), int)}, "tuple"),
        ({"local_window_size": (1, 2, 3)}, "pair"),
        ({"logit_softcap": 0}, "positive"),
        ({"implementation": "flash"}, "'cudnn'"),
    ],
)
def test_bad_arguments(changes, message):
    arguments = dict(zip(("query", "key", "value"), HEADS, strict=True)) | changes
    with pytest.raises((TypeError, ValueError), match=message):
        rlx.dot_product_attention(**arguments)


def test_a_sink_takes_its_share():
    zero, one = np.zeros((1, 1, 1), "f4"), np.ones((1, 1, 1), "f4")

    def attend(sinks, **options):
        return rlx.dot_product_attention(zero, zero, one, sinks=sinks, **options)

    value, gradient = jax.value_and_grad(lambda sinks: attend(sinks).sum())(zero[0, 0])
    assert (value, gradient) == (0.5, -0.25)
    assert attend(np.float32([-np.inf])) == 1
    assert attend(zero[0, 0], mask=np.array(False)) == 0


def test_the_logsumexp_counts_the_sinks():
    """So one half of the keys may have them, and be merged with the other half."""
    query, key, value = (normal(1, 6, 2, 4, seed=seed) for seed in range(3))
    mask = normal(6, 6) > 0
    mask[:, 3], mask[2, :3] = True, False

    def in_halves(query, key, value, sinks):
        attend = functools.partial(rlx.dot_product_attention, query, return_residual=True)
        a, of_a = attend(key[:, :3], value[:, :3], mask=mask[:, :3], sinks=sinks)
        b, of_b = attend(key[:, 3:], value[:, 3:], mask=mask[:, 3:])
        return b + (a - b) * jax.nn.sigmoid(of_a - of_b)[..., None]

    def whole(query, key, value, sinks):
        return references.dot_product_attention(query, key, value, mask=mask, sinks=sinks)

    args = like(query), query, key, value, normal(2)
    assert_close(
        run_once(with_gradients(in_halves), *args), in_float64(with_gradients(whole), *args)
    )
