"""The Mosaic GPU kernels against float64. Their interpreter also checks bounds and races.

It calls back for every access, so these have few rows, and are wide enough for several strips.
"""

import dataclasses
import subprocess
import sys

import jax
import numpy as np
import pytest
import references
from cases import CASES
from support import (
    assert_close,
    backends_used,
    in_float64,
    like,
    native_calls,
    normal,
    on_backend,
    param,
    widen,
    with_gradients,
)

import rlx_jax as rlx
from rlx_jax.core.kernel import KERNELS
from rlx_jax.policy.backends import BACKENDS

# Kind, the shape of the data, its dtype, and options. The first of each kind is in the usual run.
ROWS = [((3, 200), "bfloat16", {}), ((2, 4300), "float32", {}), ((1, 2, 256), "float16", {})]
IMAGES = [
    ((1, 5, 7, 12), "float32", {}),
    ((2, 4, 4, 320), "bfloat16", {"num_groups": 32, "activation": "gelu"}),
    ((1, 3, 1, 2560), "float16", {"num_groups": 4, "activation": "relu"}),
]
CLASSES = [((2, 2100), "float32", {}), ((3, 128), "bfloat16", {})]
SIZES = {
    "rms_norm": ROWS[1::-1],
    "layer_norm": ROWS,
    "residual_rms_norm": ROWS,
    "residual_layer_norm": ROWS[1::-1],
    "group_norm": IMAGES,
    "softmax_cross_entropy": CLASSES[::-1],
    "softmax_cross_entropy_with_integer_labels": CLASSES,
}


@pytest.fixture(autouse=True)
def _a_small_chip(monkeypatch):
    """So that a program takes several rows."""
    backend = BACKENDS["mosaic_gpu"]
    chip = dataclasses.replace(backend.interpreted_as, cores=1)
    monkeypatch.setitem(BACKENDS, "mosaic_gpu", dataclasses.replace(backend, interpreted_as=chip))


def prepared(kind, shape, dtype, options):
    small = CASES[kind][0]
    shapes = tuple(shape if len(own) > 1 else shape[-1:] for own in small.shapes)
    case = dataclasses.replace(small, shapes=shapes, options=small.options | options)
    (ours, reference), operands = case.functions(kind), case.operands(dtype)
    return ours, reference, (like(jax.eval_shape(ours, *operands)), *operands)


def test_every_kernel_is_covered():
    assert {kind for kind, k in KERNELS.items() if "mosaic_gpu" in k.backends()} == set(SIZES)


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        param(kind, size, extended=index > 0 or kind.startswith("residual_l"), id=f"{kind}-{size}")
        for kind, sizes in SIZES.items()
        for index, size in enumerate(sizes)
    ],
)
def test_values_and_gradients(kind, size):
    ours, reference, args = prepared(kind, *size)
    with on_backend("mosaic_gpu"):
        assert {name for _, name in backends_used(with_gradients(ours), *args)} == {"mosaic_gpu"}
        got = jax.jit(with_gradients(ours))(*args)
    assert_close(got, in_float64(with_gradients(reference), *args))


@pytest.mark.extended
@pytest.mark.parametrize("kind", SIZES)
def test_they_lower_for_their_device(kind):
    ours, _, args = prepared(kind, *SIZES[kind][0])
    with jax.enable_x64(True):
        assert native_calls("mosaic_gpu", with_gradients(ours), *args) >= 2


@pytest.mark.extended
def test_many_rows_and_a_batch_of_weights():
    def f(op):
        return with_gradients(jax.vmap(op, (None, 0)))

    args = normal(2, 7, 128), normal(7, 128), normal(2, 128)
    with on_backend("mosaic_gpu"):
        got = jax.jit(f(rlx.rms_norm))(*args)
        assert native_calls("mosaic_gpu", f(rlx.rms_norm), *args) >= 2
    assert_close(got, in_float64(f(references.rms_norm), *args))


@pytest.mark.extended
def test_logits_that_are_large_or_impossible():
    logits, labels = np.float32([[-np.inf, -3e4, -3e4 + 1], [500, np.nan, 0]]), np.array([1, 0])
    with on_backend("mosaic_gpu"):
        loss = rlx.softmax_cross_entropy_with_integer_labels(logits, labels)
    np.testing.assert_allclose(loss, [np.log1p(np.e), np.nan], rtol=1e-6)


@pytest.mark.extended
def test_a_mean_far_from_zero():
    x = 1000 + normal(1, 128)
    with on_backend("mosaic_gpu"):
        assert_close(rlx.layer_norm(x), references.layer_norm(widen(x)), 1e-3)


def test_a_t4_gets_them_when_it_asks():
    x = normal(4, 128, dtype="float16")
    (entry,) = rlx.explain(rlx.layer_norm, x, device="t4")
    assert (entry.backend, "rlx.tune" in entry.reason) == ("common", True)
    with rlx.dispatch("force_native"):
        assert backends_used(rlx.layer_norm, x, device="t4") == [("forward", "mosaic_gpu")]
        with pytest.raises(rlx.LegalizeError, match="no bfloat16"):
            rlx.explain(rlx.layer_norm, x.astype("bfloat16"), device="t4")


@pytest.mark.extended
def test_without_triton_everything_works_and_says_why():
    script = """
import sys, warnings
warnings.simplefilter("error")
sys.modules["jax.experimental.pallas.triton"] = None
import jax, jax.numpy as jnp, rlx_jax as rlx
f, x = jax.grad(lambda x: rlx.layer_norm(x)[0, 0]), jnp.eye(4, 128)
assert f(x).any()
assert all(e.path == "common" and "triton: " in e.reason for e in rlx.explain(f, x, device="h100"))
with rlx.dispatch("force_native"):
    assert {e.backend for e in rlx.explain(f, x, device="h100")} == {"mosaic_gpu"}
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_an_epilogue_that_needs_nothing():
    x = normal(2, 128)
    with on_backend("mosaic_gpu"):
        got = rlx.jit(lambda x: jax.lax.stop_gradient(rlx.layer_norm(x)))(x)
    assert_close(got, references.layer_norm(widen(x)))
