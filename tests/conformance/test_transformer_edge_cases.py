"""Inputs that commonly break loss, residual and RoPE kernels, on every backend."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import references
from support import (
    assert_close,
    assert_close_overall,
    in_float64,
    normal,
    on_backend,
    widen,
    with_gradients,
)

import rlx_jax as rlx
from rlx_jax.lowering.common import linear_cross_entropy

integer_loss = rlx.softmax_cross_entropy_with_integer_labels


@pytest.fixture(autouse=True, params=["common", "llvm", "triton", "mosaic_tpu"])
def backend(request, _on_the_host):
    with on_backend(request.param):
        yield request.param


def test_losses_of_16_bit_logits_are_float32():
    np.testing.assert_allclose(
        integer_loss(np.zeros((1, 70000), "f2"), [0]), np.float32([11.15625]), 1e-6, strict=True
    )
    logits = np.zeros((1, 1000), jnp.bfloat16)
    logits[0, 0] = 12
    np.testing.assert_allclose(integer_loss(logits, [0]), np.log1p(999 * np.exp(-12)), 1e-4)


def test_impossible_classes_with_no_weight():
    logits, labels = np.full((2, 5000), -np.inf, "f4"), np.zeros((2, 5000), "f4")
    logits[0, -1], labels[0, -1] = 0, 1
    loss, gradients = with_gradients(rlx.softmax_cross_entropy)(np.ones(2, "f4"), logits, labels)
    tangent = jax.jvp(rlx.softmax_cross_entropy, (logits, labels), (np.ones_like(logits), labels))[
        1
    ]
    for values in (loss, *gradients, tangent):
        np.testing.assert_array_equal(values, 0)


def test_large_logits_lose_nothing():
    logits, labels = 1e4 + normal(3, 5000), np.array([0, 2500, 4999])
    want = references.softmax_cross_entropy_with_integer_labels(widen(logits) - 1e4, labels)
    assert_close(integer_loss(logits, labels), want)


def test_ignored_and_invalid_labels():
    logits, labels = normal(7, 9), np.array([3, -100, -100, 9, -1, -2, 9])
    logits[2] = np.nan
    cotangent = np.float32([1, 1, 1, 1, 1, 1, 0])
    loss, (gradient,) = with_gradients(lambda x: integer_loss(x, labels))(cotangent, logits)
    assert_close(
        loss[0], references.softmax_cross_entropy_with_integer_labels(widen(logits[0]), labels[0])
    )
    np.testing.assert_array_equal(loss[1:], [0, 0, *[np.nan] * 4])
    np.testing.assert_array_equal(gradient[1:], np.repeat([[0], [0], *[[np.nan]] * 3, [0]], 9, 1))
    np.testing.assert_array_equal(integer_loss(logits, np.full(7, 3), ignore_index=3), 0)


def test_a_float16_sum_that_overflows():
    x = np.float16([40000, 1, 2, 3])
    (normed, total), gradients = with_gradients(rlx.residual_rms_norm)((x / 40000, 0 * x), x, x)
    np.testing.assert_allclose(normed, [2, 0, 0, 0], atol=1e-3)
    np.testing.assert_array_equal(total, [np.inf, 2, 4, 6])
    assert np.isfinite(gradients).all()


@pytest.mark.parametrize("stream", ["bfloat16", "float32"])
def test_the_sum_that_is_returned_is_the_one_normalised(stream):
    x, residual = normal(9, 128, dtype="bfloat16"), normal(9, 128, dtype=stream, seed=1)
    normed, total = rlx.residual_layer_norm(x, residual)
    np.testing.assert_array_equal(
        total, (widen(x) + widen(residual)).astype("f4").astype(stream), strict=True
    )
    assert normed.dtype == x.dtype
    assert_close(normed, references.layer_norm(widen(total)), 2**-8)


def test_rope_far_into_a_sequence(backend):
    if backend == "mosaic_tpu":
        pytest.skip(f"rope has no {backend} kernel")
    x, positions = normal(1, 1, 2, 64, dtype="bfloat16"), np.array([131071])
    assert_close(rlx.rope(x, positions), references.rope(widen(x), positions))


def test_linear_loss_with_ignored_and_invalid_labels():
    hidden, kernel, labels = normal(4, 8), normal(8, 9), np.array([3, -100, 9, -1])
    hidden[1] = np.nan
    f = jax.jit(with_gradients(lambda *operands: rlx.linear_cross_entropy(*operands, labels)))
    loss, (dhidden, dkernel) = f(np.float32([1, 1, 0, 0]), hidden, kernel)
    np.testing.assert_array_equal(loss[1:], [0, np.nan, np.nan])
    np.testing.assert_array_equal(dhidden[1:], 0)
    first = with_gradients(lambda *operands: references.linear_cross_entropy(*operands, labels[:1]))
    assert_close(
        (loss[:1], (dhidden[:1], dkernel)), in_float64(first, np.ones(1), hidden[:1], kernel)
    )


def test_linear_loss_is_as_accurate_in_many_pieces(monkeypatch):
    monkeypatch.setattr(linear_cross_entropy, "_PIECE_ELEMENTS", 1)  # 20 pieces, the last partial.
    hidden, kernel = normal(70, 16, dtype="bfloat16") / 4, normal(16, 10001, dtype="bfloat16")
    labels, bias = np.arange(70) * 144, normal(10001)
    labels[:2] = 9600, 10000

    def run(module):
        return with_gradients(lambda h, k, b: module.linear_cross_entropy(h, k, labels, bias=b))

    args = normal(70), hidden.astype(kernel.dtype), kernel, bias
    assert_close_overall(jax.jit(run(rlx))(*args), in_float64(run(references), *args), 2**-8)
