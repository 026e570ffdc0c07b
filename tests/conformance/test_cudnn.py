"""The calls that cuDNN takes: on a GPU if there is one, and else against a stand-in."""

import functools

import cudnn_stand_in
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import references
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P
from support import (
    assert_close_overall,
    backends_used,
    in_float64,
    is_present,
    like,
    normal,
    on_backend,
    with_gradients,
)

import rlx_jax as rlx
from rlx_jax.ir.compat import MOSAIC_GPU_HAS_MMA

HEADS = [normal(2, 32, heads, 16, dtype="bfloat16", seed=i) for i, heads in enumerate((4, 2, 2))]
BIAS = normal(1, 4, 32, 32, dtype="bfloat16")
MASK = normal(2, 1, 32, 32) > np.linspace(-1, 9, 32)[:, None]  # The later rows see nothing.
LENGTHS = {"query_seq_lengths": np.int32([30, 9]), "key_value_seq_lengths": np.int32([5, 0])}
TOLERANCE = 2**-7


@pytest.fixture
def on_cudnn(_on_the_host):
    with on_backend("cudnn") if is_present("cudnn") else cudnn_stand_in.installed():
        yield


def attention(**options):
    return functools.partial(rlx.dot_product_attention, implementation="cudnn", **options)


@pytest.mark.usefixtures("on_cudnn")
@pytest.mark.parametrize(
    ("bias", "options"),
    [
        (None, {"is_causal": True, "scale": 0.2}),
        (None, {"local_window_size": (3, 0), **LENGTHS}),
        (BIAS, {"is_causal": True, **LENGTHS}),
        (None, {"mask": MASK, "local_window_size": (9, 0)}),
        (np.where(MASK, 0, -1e9).astype(BIAS.dtype), {}),
    ],
    ids=["causal", "window and lengths", "bias and lengths", "mask", "additive mask"],
)
def test_values_and_gradients(bias, options):
    ours, args = attention(**options), (like(HEADS[0]), *HEADS, bias)
    reference = functools.partial(references.dot_product_attention, **options)
    want = in_float64(with_gradients(reference), *args)
    assert [used for _, used in backends_used(with_gradients(ours), *args)] == ["cudnn"] * 2
    got = jax.jit(lambda *args: (ours(*args[1:]), with_gradients(ours)(*args)))(*args)
    assert_close_overall(got, (want[0], want), TOLERANCE)


@pytest.mark.usefixtures("on_cudnn")
def test_sinks():
    def with_sinks(f):
        return with_gradients(lambda *a: f(*a[:3], sinks=a[3], is_causal=True, **LENGTHS))

    ours, args = with_sinks(attention()), (like(HEADS[0]), *HEADS, normal(4))
    assert [used for _, used in backends_used(ours, *args)] == ["cudnn"] * 2
    want = in_float64(with_sinks(references.dot_product_attention), *args)
    assert_close_overall(jax.jit(ours)(*args), want, TOLERANCE)


@pytest.mark.usefixtures("on_cudnn")
def test_second_order_under_vmap():
    def curvature(f):
        def of_one(query, *others):
            gradient = jax.grad(lambda query: (f(query, *others) * HEADS[0]).sum())
            return jax.jvp(gradient, (query,), (query,))

        return lambda query, *others: jax.vmap(lambda q: of_one(q, *others))(query[None])

    want = in_float64(curvature(references.dot_product_attention), *HEADS)
    assert_close_overall(jax.jit(curvature(attention()))(*HEADS), want, 2 * TOLERANCE)


@pytest.mark.usefixtures("on_cudnn")
@pytest.mark.parametrize(
    ("axes", "bias_batch"),
    [((0, 0, 0, None), 1), ((0, None, None, None), 2), ((None, 0, None, 0), 1)],
)
def test_any_mix_of_mapped_operands(axes, bias_batch):
    def mapped(f):
        return with_gradients(jax.vmap(functools.partial(f, is_causal=True), axes))

    operands = [*HEADS, normal(bias_batch, 4, 32, 32, dtype="bfloat16")]
    pairs = zip(operands, axes, strict=True)
    operands = [a if axis is None else normal(3, *a.shape, dtype=a.dtype) for a, axis in pairs]
    args = normal(3, *HEADS[0].shape, dtype="bfloat16", seed=5), *operands
    want = in_float64(mapped(references.dot_product_attention), *args)
    assert_close_overall(jax.jit(mapped(attention()))(*args), want, TOLERANCE)


@pytest.mark.parametrize(
    ("shape", "kind"), [((1, 1), "Explicit"), ((2, 2), "Explicit"), ((2, 2), "Auto")]
)
def test_on_a_mesh(shape, kind):
    devices = np.array(jax.devices("cpu")[: np.prod(shape)]).reshape(shape)
    args = like(HEADS[0]), *HEADS
    want = in_float64(with_gradients(references.dot_product_attention), *args)
    mesh = Mesh(devices, ("data", "model"), axis_types=(AxisType[kind],) * 2)
    with cudnn_stand_in.installed(), jax.set_mesh(mesh):
        args = jax.device_put(args, P("data", None, "model"))
        compiled = jax.jit(with_gradients(attention())).lower(*args).compile()
        assert_close_overall(compiled(*args), want, TOLERANCE)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="JAX then asks for it in any case")
def test_a_mask_gets_no_gradient():
    with cudnn_stand_in.installed("cuda"):
        traced = jax.jit(with_gradients(attention(mask=MASK))).trace(like(HEADS[0]), *HEADS)
        lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    (backward,) = (line for line in lines if "@__cudnn$fmha" in line and "Backward(" in line)
    assert "32x32x" not in backward.rpartition("->")[2]


@pytest.mark.parametrize(
    ("device", "version", "flags", "keys", "reason"),
    [
        ("h100", (9, 12, 0), "", 1, "single key"),
        ("h100", (9, 10, 1), "", 32, "version 9.10.1"),
        ("b200", (9, 12, 0), "--xla_gpu_deterministic_ops=true", 32, "no deterministic backward"),
        ("b200", (9, 12, 0), "--xla_gpu_deterministic_ops=false", 32, "cudnn takes"),
        ("b200", (9, 19, 0), "--xla_gpu_deterministic_ops", 32, "cudnn takes"),
    ],
)
def test_what_cudnn_refuses_goes_elsewhere(device, version, flags, keys, reason, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", flags)
    args = like(HEADS[0]), HEADS[0], *(array[:, :keys] for array in HEADS[1:])
    with cudnn_stand_in.installed("cuda", version):
        report = rlx.explain(with_gradients(rlx.dot_product_attention), *args, device=device)
    assert [reason in entry.reason for entry in report] == [True, True]


def test_a_scanned_layer_runs_the_forward_once():
    def layers(query, *others):
        return jax.lax.scan(lambda x, _: (attention()(x, *others), None), query, length=2)[0]

    with cudnn_stand_in.installed("cuda"):
        traced = jax.jit(with_gradients(layers)).trace(like(HEADS[0]), *HEADS)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert [text.count(f"@__cudnn$fmhaSoftmax{name}(") for name in ("", "Backward")] == [1, 1]


OURS = "mosaic_gpu" if MOSAIC_GPU_HAS_MMA else "triton"


@pytest.mark.parametrize(
    ("device", "dtype", "options", "backend", "reason"),
    [
        ("h100", "bfloat16", {"is_causal": True}, "cudnn", ""),
        ("l4", "float16", {"bias": np.zeros((256, 256), "f2")}, "cudnn", ""),
        ("a100", "float16", LENGTHS, "cudnn", ""),
        ("a100", "float16", {"bias": np.zeros((256, 256), "f2"), **LENGTHS}, OURS, "copy of the"),
        ("h100", "float32", {}, OURS, "not float32"),
        ("h100", "bfloat16", {"logit_softcap": 5}, OURS, "soft cap"),
        ("h100", "bfloat16", {"bias": np.zeros(256, "f4")}, OURS, "bias only of"),
        ("h100", "bfloat16", {"mask": np.ones(256, bool)}, OURS, "skip no tile"),
        ("h100", "bfloat16", {"is_causal": True, "query_offset": 1}, OURS, "offset"),
        ("h100", "bfloat16", {"implementation": "xla"}, "common", "implementation"),
        ("t4", "float16", {}, "common", "compute capability"),
    ],
)
def test_who_takes_which_call(device, dtype, options, backend, reason):
    heads = [np.zeros((2, 256, 2, 16), jnp.dtype(dtype))] * 3
    (entry,) = rlx.explain(lambda: rlx.dot_product_attention(*heads, **options), device=device)
    assert entry.backend == backend
    assert reason in entry.reason


def test_asking_for_cudnn_never_falls_back():
    with pytest.raises(rlx.LegalizeError, match="soft cap"):
        rlx.explain(attention(logit_softcap=5), *HEADS, device="h100")
    with pytest.raises(rlx.LegalizeError):
        attention()(*HEADS)


@pytest.mark.usefixtures("on_cudnn")
def test_the_logsumexp_has_a_gradient():
    def reference(query, key, value, bias):
        scores = jnp.einsum("btnh,bsnh->bnts", query, key.repeat(2, 2)) / 4 + bias
        total = jax.nn.logsumexp(scores, -1, where=np.tri(32, dtype=bool)).mT
        return references.dot_product_attention(query, key, value, bias, is_causal=True), total

    ours = attention(is_causal=True, return_residual=True)
    args = like(jax.eval_shape(ours, *HEADS, BIAS)), *HEADS, BIAS
    got = jax.jit(with_gradients(ours))(*args)
    assert_close_overall(got, in_float64(with_gradients(reference), *args), TOLERANCE)
