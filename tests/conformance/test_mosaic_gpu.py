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
from rlx_jax.bench.specs import DIFFERENTIABLE, SPECS
from rlx_jax.policy.backends import BACKENDS

NATIVES = [kind for kind, spec in DIFFERENTIABLE.items() if "mosaic_gpu" in spec.kernel.backends()]
TINY = [
    param(kind, name, extended=name != "usual")
    for kind in NATIVES
    for name in SPECS[kind].tiny or ["usual"]
]


@pytest.fixture(autouse=True)
def _a_small_chip(monkeypatch):
    """So that a program takes several rows."""
    backend = BACKENDS["mosaic_gpu"]
    chip = dataclasses.replace(backend.interpreted_as, cores=1)
    monkeypatch.setitem(BACKENDS, "mosaic_gpu", dataclasses.replace(backend, interpreted_as=chip))


def prepare(kind, name):
    """Returns the op, its reference, and a cotangent and operands, for one of the spec's `tiny`."""
    spec = SPECS[kind]
    case, dtype = spec.cases["small"], "float32"
    if spec.tiny:
        tiny = spec.tiny[name]
        case, dtype = case.resize(tiny.shape, **tiny.options), tiny.dtype
    (ours, reference), operands = spec.functions(case), case.operands(dtype)
    return ours, reference, (like(jax.eval_shape(ours, *operands)), *operands)


@pytest.mark.parametrize(("kind", "name"), TINY)
def test_values_and_gradients(kind, name):
    ours, reference, args = prepare(kind, name)
    with on_backend("mosaic_gpu"):
        assert {name for _, name in backends_used(with_gradients(ours), *args)} == {"mosaic_gpu"}
        got = jax.jit(with_gradients(ours))(*args)
    assert_close(got, in_float64(with_gradients(reference), *args))


@pytest.mark.extended
@pytest.mark.parametrize("kind", NATIVES)
def test_they_lower_for_their_device(kind):
    ours, _, args = prepare(kind, "usual")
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
