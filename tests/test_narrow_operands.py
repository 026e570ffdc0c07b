"""Kernels and their natives may take integer and float8 operands."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, backends_used, normal, on_backend, run_once, widen, with_gradients

import rlx_jax as rlx
from rlx_jax.core.autodiff import WithResiduals
from rlx_jax.core.kernel import Kernel
from rlx_jax.lowering.contract import FLOAT8, FLOATS, LazyLowering, Lowering


def forward(codes, scale):
    return codes.astype(scale.dtype) * scale


def backward(codes, scale, dy):
    return dy * scale, (codes.astype(dy.dtype) * dy).sum(range(dy.ndim - 1))


NATIVE = Lowering(
    lambda launch, *operands: forward(*operands),
    lambda launch, *inputs: backward(*inputs),
    dtypes=(*FLOATS, *FLOAT8, "int8", "uint4"),
)
DEQUANTIZE = Kernel(
    rlx.OpKind.DEQUANTIZE,
    "... n*, n* -> ... n*",
    forward=forward,
    autodiff=WithResiduals(backward),
    natives=[LazyLowering("xla_cpu", lambda: NATIVE)],
    is_public=False,
)


@pytest.mark.parametrize("dtype", ["int8", "uint4", "float8_e4m3fn"])
def test_a_native_takes_the_dtypes_that_it_lists(dtype):
    codes = (np.arange(24).reshape(2, 3, 4) % 7).astype(jnp.dtype(dtype))
    scale, dy = normal(2, 4), normal(2, 3, 4)
    f = with_gradients(lambda scale: jax.vmap(DEQUANTIZE)(codes, scale))
    assert backends_used(f, dy, scale) == [("forward", "xla_cpu"), ("backward", "xla_cpu")]
    want = widen(codes) * scale[:, None], ((widen(codes) * dy).sum(1),)
    assert_close(run_once(f, dy, scale), want)


def test_another_dtype_goes_common_with_the_reason():
    (entry,) = rlx.explain(DEQUANTIZE, np.ones((2, 4), "int16"), normal(4))
    assert (entry.backend, entry.reason[-16:]) == ("common", "uint4, not int16")


@pytest.mark.parametrize("dtype", ["uint8", "float8_e5m2"])
def test_resize(dtype):
    image = np.arange(48).reshape(1, 2, 3, 8).astype(jnp.dtype(dtype))
    with on_backend("xla_cpu"):
        got = run_once(rlx.resize_nearest_2x, image)
    assert got.dtype == image.dtype
    np.testing.assert_array_equal(widen(got), widen(image).repeat(2, 1).repeat(2, 2))


@pytest.mark.parametrize("dtype", FLOAT8)
def test_every_float8_value_is_loaded_exactly(dtype):
    weights = np.arange(256, dtype=np.uint8).view(jnp.dtype(dtype))[None]
    with on_backend("llvm"):
        got = run_once(rlx.fused_matmul_bias_act, np.ones((1, 1), "f4"), weights)
    np.testing.assert_array_equal(got, widen(weights))


@pytest.mark.parametrize("rows", [3, 50])
def test_a_matmul_trains_on_float8_weights(rows):
    x, dy, weights = normal(rows, 37), normal(rows, 21), normal(37, 21, dtype="float8_e4m3fn")
    with on_backend("llvm"):
        y, (dx, dweights) = run_once(with_gradients(rlx.fused_matmul_bias_act), dy, x, weights)
        with pytest.raises(rlx.LegalizeError, match="no float8 rows"):
            rlx.explain(rlx.fused_matmul_bias_act, x.astype(weights.dtype), weights)
    assert_close([y, dx], [x @ widen(weights), dy @ widen(weights).T])
    assert dweights.dtype == weights.dtype
    assert_close(dweights, widen(x).T @ dy, 2.0**-4)  # Half a unit in the last of 3 places.
