"""The calls that go to JAX's own TPU kernels, in their interpreters, against float64."""

import functools

import jax
import numpy as np
import pytest
import references
from support import (
    assert_close,
    in_float64,
    like,
    native_calls,
    normal,
    on_backend,
    param,
    two_devices,
    with_gradients,
)

import rlx_jax as rlx
from rlx_jax.bench.specs import SPECS

HEADS = [normal(2, 256, heads, 16, seed=seed) for seed, heads in enumerate((2, 1, 1))]
SPLASH = {
    "causal, with lengths": {
        "is_causal": True,
        "query_seq_lengths": np.int32([256, 100]),
        "key_value_seq_lengths": np.int32([130, 0]),
    },
    "unmasked": {},
    "a window and a cap": {"local_window_size": (100, 20), "logit_softcap": 3.0},
    "segments": {"segment_ids": np.arange(256)[None] // [[70], [255]], "is_causal": True},
    "hidden keys": {"mask": normal(2, 1, 1, 256) > 0, "is_causal": True},
}


@pytest.mark.parametrize("name", [param(n, extended="lengths" not in n) for n in SPLASH])
def test_splash_attention(name):
    ours, reference = (
        with_gradients(functools.partial(f, **SPLASH[name]))
        for f in (rlx.dot_product_attention, references.dot_product_attention)
    )
    args = like(HEADS[0]), *HEADS
    with on_backend("mosaic_tpu"):
        assert all("runs JAX's splash" in entry.reason for entry in rlx.explain(ours, *args))
        got = jax.jit(ours)(*args)
    assert_close(got, in_float64(reference, *args), 2e-5)
    assert native_calls("mosaic_tpu", ours, *args) == 3  # The forward runs only once.


def test_what_splash_cannot_take_says_why():
    with on_backend("mosaic_tpu"):
        (entry,) = rlx.explain(rlx.dot_product_attention, *HEADS, normal(256, 256))
    assert "takes no bias" in entry.reason


@pytest.mark.extended
@pytest.mark.parametrize("way", ["vmap", "mesh", "shard_map"])
def test_splash_attention_under_transforms(way):
    ours, reference = (
        functools.partial(f, is_causal=True)
        for f in (rlx.dot_product_attention, references.dot_product_attention)
    )
    args = like(HEADS[0]), *HEADS
    want = in_float64(with_gradients(reference), *args)
    with on_backend("mosaic_tpu"), jax.set_mesh(None if way == "vmap" else two_devices()):
        if way == "vmap":
            ours = jax.vmap(ours)
        else:
            args = jax.device_put(args, jax.P("data"))
            ours = jax.shard_map(ours, out_specs=jax.P("data")) if way == "shard_map" else ours
        assert_close(jax.jit(with_gradients(ours))(*args), want, 2e-5)


@pytest.mark.extended
def test_megablox_with_rows_that_have_no_expert_and_experts_that_have_no_row():
    x, kernel, experts = normal(140, 24), normal(4, 24, 40), np.int32([3, -1, 0, 7, 3] * 28)
    has_expert = ((experts >= 0) & (experts < 4))[:, None]
    reference = SPECS["grouped_matmul"].reference

    def masked(f, experts):
        return with_gradients(lambda x, w: jax.numpy.where(has_expert, f(x, w, experts), 0))

    args = normal(140, 40, seed=1), x, kernel
    with on_backend("mosaic_tpu"):
        y = rlx.grouped_matmul(x, kernel, experts)
        got = jax.jit(masked(rlx.grouped_matmul, experts))(*args)
    np.testing.assert_array_equal(np.isnan(y).all(1), ~has_expert[:, 0])
    assert_close(got, in_float64(masked(reference, experts.clip(0, 3)), *args), 2e-5)
