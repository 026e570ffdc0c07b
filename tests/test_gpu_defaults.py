"""What the default policy does on a GPU or a TPU, as far as that shows without a compiler."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from jax import ShapeDtypeStruct
from jax.sharding import AbstractDevice, AbstractMesh, AxisType
from support import backends_used, kinds_of, normal, on_backend

import rlx_jax as rlx
from rlx_jax.bench import gate
from rlx_jax.bench.toolchains import counts
from rlx_jax.ir.compat import MOSAIC_GPU_HAS_MMA
from rlx_jax.policy import backends
from rlx_jax.policy.targets import NAMED_TARGETS, Target, tracing_for

T4 = NAMED_TARGETS["t4"]
AMD = Target("rocm", "AMD Instinct MI300X", 304)
CAUSAL = functools.partial(jax.nn.dot_product_attention, is_causal=True)


def heads(length, dtype="float16"):
    return [ShapeDtypeStruct((2, length, 16, 64), dtype)] * 3


def trained(f):
    return jax.grad(lambda *args: f(*args).astype("float32").sum(), (0, 1, 2))


def lowered_for(target, f, *types):
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice(target.device_kind, 1, "gpu"))
    with jax.sharding.use_abstract_mesh(mesh), tracing_for(target):
        return jax.jit(f).trace(*types).lower(lowering_platforms=(target.platform,)).as_text()


@pytest.mark.parametrize("target", [T4, AMD], ids=["t4", "amd"])
@pytest.mark.parametrize("length", [128, 2048])
def test_attention_never_makes_the_host_wait(target, length):
    def padded(query, key, value):
        return rlx.dot_product_attention(
            query, key, value, is_causal=True, key_value_seq_lengths=key[:, 0, 0, 0].astype(int)
        )

    for f in (padded, rlx.fuse(CAUSAL, save_memory=True)):
        text = lowered_for(target, trained(f), *heads(length))
        assert not re.search(r"stablehlo\.(case|if)\b", text)
        # A loop whose trip count is static compares its counter with a constant.
        conditions = re.findall(r"cond \{(.*?)\} do", text, re.DOTALL)
        assert all("stablehlo.constant" in condition for condition in conditions)


@pytest.mark.parametrize(
    ("f", "length", "reason"),
    [
        (CAUSAL, 2048, None),
        (CAUSAL, 256, "so few scores"),
        (jax.nn.dot_product_attention, 2048, "move more bytes"),
        (jax.nn.dot_product_attention, 8192, None),
    ],
)
def test_a_t4_keeps_stock_attention_unless_tiles_clearly_pay(f, length, reason):
    report = rlx.explain(rlx.fuse(f), *heads(length), device="t4")
    assert [entry.kind for entry in report] == ["attention"] * (not reason)
    assert [reason in miss.reason for miss in report.near_misses] == [True] * bool(reason)
    assert kinds_of(rlx.fuse(f), *heads(length), device="a100") == ["attention"]


def test_an_auto_mesh_keeps_stock_attention_where_the_scores_are_few():
    with jax.sharding.use_abstract_mesh(AbstractMesh((2,), ("data",), (AxisType.Auto,))):
        (miss,) = rlx.explain(rlx.fuse(CAUSAL), *heads(256), device="h100").near_misses
    assert "Auto axes" in miss.reason


@pytest.mark.skipif(not MOSAIC_GPU_HAS_MMA, reason="this Mosaic GPU has no mma")
def test_a_causal_mask_into_a_flax_layer_reaches_the_backend_as_an_option():
    """cuDNN takes raised attention only if it has no dense mask."""
    layer, x = nn.MultiHeadAttention(4, dtype="bfloat16"), ShapeDtypeStruct((2, 512, 256), "f2")
    params = jax.eval_shape(layer.init, jax.random.key(0), x)

    def f(params, x):
        return rlx.accelerate(layer).apply(params, x, mask=nn.make_causal_mask(x[..., 0]))

    report = rlx.explain(rlx.fuse(f), params, x, device="h100")
    assert [entry.backend for entry in report if entry.kind == "attention"] == ["cudnn"]


def test_a_vmap_that_would_overflow_the_cuda_grid_is_declined():
    f, x = jax.vmap(rlx.layer_norm), ShapeDtypeStruct((70000, 128), "f4")
    (entry,) = rlx.explain(f, x, x, device="t4")
    assert "up to 65,535, not 70,000" in entry.reason


def test_small_work_stays_with_xla():
    x, w, labels = normal(256, 64), normal(64, 1000), np.arange(256)

    def loss(x, w):
        return optax.softmax_cross_entropy_with_integer_labels(x @ w, labels)

    assert "linear_cross_entropy" not in [
        entry.name for entry in rlx.explain(rlx.fuse(loss), x, w, device="h100")
    ]
    mlp = rlx.fuse(lambda x, w: jnp.tanh(x @ w + w[0]))
    assert backends_used(mlp, x, w[:, :128], device="h100") == [("forward", "common")]
    assert backends_used(rlx.layer_norm, normal(8, 128), device="v5e") == [("forward", "common")]


@pytest.mark.triton
def test_a_gpu_that_jax_does_not_know_gets_no_triton_kernel():
    with mock.patch.object(backends, "triton_knows_this_gpu", return_value=False):
        (entry,) = rlx.explain(rlx.layer_norm, normal(8, 128), device="h100")
    assert (entry.backend, "upgrade JAX" in entry.reason) == ("common", True)


@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize("step", [jax.nn.relu, lambda z: jnp.minimum(z, 1.0)])
def test_no_maximum_that_would_drop_a_nan_is_generated(backend, step):
    """Triton's gives the other operand on a GPU, which its interpreter does not show."""
    f, (x, w) = rlx.fuse(lambda x, w: step(x @ w + w[0])), (normal(16, 16),) * 2
    x = np.where(np.eye(16), np.nan, x)
    with on_backend(backend):
        assert np.isnan(jax.jit(f)(x, w)).all()
        text = jax.jit(f).lower(x, w).as_text()
    assert not re.search(r"stablehlo\.(max|min)imum.*xf32>", text)


def test_counting_launches_bytes_and_host_syncs():
    hlo = """
%body (p: f32[8]) -> f32[8] {
  %p = f32[8]{0} parameter(0)
  ROOT %twice = f32[8]{0} fusion(%p), kind=kLoop, calls=%fused
}

ENTRY %main (x: bf16[4,2]) -> f32[8] {
  %x = bf16[4,2]{1,0} parameter(0)
  %a = (f32[8]{0}, u8[999]{0}) custom-call(%x), custom_call_target="__cublas$gemm"
  %b = f32[8]{0} get-tuple-element(%a), index=0
  %c = f32[8]{0} while(%b), condition=%c1, body=%body, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %d = f32[8]{0} while(%c), condition=%c2, body=%body
}
"""
    assert counts.count(hlo) == {"launches": 5, "moved_bytes": 16 + 32 + 4 * 64, "host_syncs": 1}


@pytest.mark.parametrize(
    ("device", "is_long", "changes", "words"),
    [
        ("a100", True, {"launches": 110}, []),
        ("a100", False, {"launches": 111, "host_syncs": 1}, ["host syncs", "launches"]),
        ("t4", True, {"launches": 200, "temporary_bytes": 50}, []),
        ("t4", True, {"launches": 200, "temporary_bytes": 51}, ["launches"]),
        ("h100", True, {"moved_bytes": 33, "temporary_bytes": 26}, ["temporaries"]),
        ("h100", False, {}, []),
    ],
)
def test_the_limits_on_a_step(device, is_long, changes, words):
    stock = {"launches": 100, "moved_bytes": 100, "temporary_bytes": 100, "host_syncs": 0}
    found = gate.failures(device, stock, stock | changes, is_long=is_long)
    assert all(word in failure for word, failure in zip(words, found, strict=True))
