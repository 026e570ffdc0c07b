"""Inputs that commonly break attention kernels, on every backend."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import references
from support import (
    ALL_BACKENDS,
    COMMON_ON_GPU,
    assert_close,
    in_float64,
    like,
    normal,
    on_backend,
    param,
    widen,
    with_gradients,
)

import rlx_jax as rlx

pytestmark = pytest.mark.tensor_cores


@pytest.fixture(
    autouse=True, params=[*ALL_BACKENDS, COMMON_ON_GPU, param("mosaic_gpu", extended=True)]
)
def backend(request, _on_the_host):
    with on_backend(request.param):
        yield request.param


def heads(queries, keys, dtype="float32", batch=1):
    lengths = (queries, keys, keys)
    return [normal(batch, n, 2, 8, dtype=dtype, seed=i) for i, n in enumerate(lengths)]


def trained(*operands, **options):
    f = with_gradients(functools.partial(rlx.dot_product_attention, **options))
    return jax.jit(f)(like(operands[0]), *operands)


def test_float16_products_that_overflow():
    x = np.full((1, 8, 1, 64), 100, "f2")
    np.testing.assert_array_equal(rlx.dot_product_attention(x, x, x), x, strict=True)


def test_a_window_of_one_gives_the_values():
    query, key, value = heads(192, 192)
    assert_close(rlx.dot_product_attention(query, key, value, local_window_size=(0, 0)), value)


def test_one_query_at_a_traced_offset():
    f, operands = functools.partial(rlx.dot_product_attention, is_causal=True), heads(1, 4)
    got = jax.jit(lambda offset: f(*operands, query_offset=offset))(3)
    assert_close(got, references.dot_product_attention(*widen(operands)))


@pytest.mark.parametrize(
    ("queries", "keys"), [(20, 520), param(1, 520, extended=True), param(20, 30, extended=True)]
)
def test_nan_in_the_padding_has_no_effect(queries, keys):
    filled = keys - 5, 0
    lengths = {"key_value_seq_lengths": np.int32(filled), "query_seq_lengths": np.int32([9, 1])}
    query, key, value = heads(queries, keys, batch=2)

    def padded(filler):
        for array, ends in ((query, (9, 1)), (key, filled), (value, filled)):
            array[0, ends[0] :] = array[1, ends[1] :] = filler
        return query, key, value

    reference = with_gradients(functools.partial(references.dot_product_attention, **lengths))
    want = in_float64(reference, like(query), *padded(0))
    assert_close(trained(*padded(np.nan), **lengths), want)
    assert_close(rlx.dot_product_attention(*padded(np.nan), **lengths), want[0])


def test_a_float32_bias_that_masks_whole_rows():
    """Such a row's scores all round to one number, and so does their logsumexp."""
    operands, bias = heads(8, 8, "bfloat16"), np.zeros((8, 8), "f4")
    bias[:4, 5:] = bias[4:] = np.finfo("f4").min
    want = jax.jit(with_gradients(jax.nn.dot_product_attention))(
        like(operands[0]).astype("f4"), *(array.astype("f4") for array in operands), bias
    )
    got = trained(*operands, bias)
    assert got[1][3].dtype == jnp.float32
    assert_close(got, want, 2**-6)


def test_the_logsumexp_of_one_score_has_its_gradient():
    def logsumexp(query):
        key = jnp.full((1, 1, 1), 2.0)
        return rlx.dot_product_attention(query, key, key, return_residual=True)[1].sum()

    assert jax.grad(logsumexp)(jnp.ones((1, 1, 1))).item() == 2


@pytest.mark.parametrize("keys_of_bias", [40, param(1, extended=True)])
def test_halves_merged_by_their_logsumexps_are_the_whole(keys_of_bias):
    def merged(query, key, value, bias):
        outputs, totals = zip(
            *(
                rlx.dot_product_attention(
                    query,
                    key[:, start : start + 20],
                    value[:, start : start + 20],
                    bias[..., start : start + 20] if keys_of_bias > 1 else bias,
                    is_causal=True,
                    query_offset=-start,  # The first queries see nothing of the second half.
                    return_residual=True,
                )
                for start in (0, 20)
            ),
            strict=True,
        )
        shares = jax.nn.softmax(jnp.stack(totals), 0)[..., None]
        return (shares * jnp.stack(outputs)).sum(0) + jnp.logaddexp(*totals)[..., None]

    def whole(query, key, value, bias):
        scores = jnp.einsum("btnh,bsnh->bnts", query, key) / np.sqrt(8) + bias
        total = jax.nn.logsumexp(scores, -1, where=np.tri(40, dtype=bool)).mT[..., None]
        return references.dot_product_attention(query, key, value, bias, is_causal=True) + total

    args = *heads(40, 40), normal(2, 40, keys_of_bias)
    args = like(args[0]), *args
    assert_close(jax.jit(with_gradients(merged))(*args), in_float64(with_gradients(whole), *args))
