import inspect
import sys

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax import ShapeDtypeStruct, lax
from jax.sharding import AbstractDevice, AbstractMesh
from support import CPU_NATIVE, backends_used, normal

import rlx_jax as rlx

X = ShapeDtypeStruct((64, 1024), "bfloat16")


def loss(x):
    return rlx.rms_norm(x).astype("float32").sum()


def line_of(function, offset):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset}"


@pytest.mark.parametrize(
    ("device", "backend"),
    [
        (None, CPU_NATIVE),
        ("cpu", CPU_NATIVE),
        ("t4", "common"),
        ("l4", "triton"),
        ("a100", "triton"),
        ("H100", "triton"),
        ("v5e", "mosaic_tpu"),
        ("v6e", "mosaic_tpu"),
    ],
)
def test_named_devices(device, backend):
    report = rlx.explain(jax.grad(loss), X, device=device)
    path = "common" if backend == "common" else "native"
    assert [(e.kind, e.role, e.path, e.backend, e.source) for e in report] == [
        ("rms_norm", role, path, backend, line_of(loss, 1)) for role in ("forward", "backward")
    ]


@pytest.mark.parametrize(
    ("f", "shape", "dtype", "device", "reason"),
    [
        (
            jax.grad(loss),
            (8, 128),
            "float16",
            "t4",
            "needs compute capability 8.0, and Tesla T4 has 7.5",
        ),
        (loss, (8, 128), "bfloat16", "h100", "already one kernel"),
        (loss, (8, 576), "bfloat16", "v5e", "layout copies"),
        (loss, (8, 128), "float16", "v5e", "cannot load float16"),
        (loss, (8, 2**20), "float32", "v5e", "MiB of VMEM"),
        (loss, (8, 0), "float32", "cpu", "empty"),
        (rlx.resize_nearest_2x, (8, 512, 512, 256), "bfloat16", "h100", "2,147,483,648 elements"),
        (rlx.resize_nearest_2x, (1, 8, 8, 128), "int32", "v5e", "not int32"),
    ],
)
@pytest.mark.triton
def test_every_fallback_has_its_reason(f, shape, dtype, device, reason):
    entry = rlx.explain(f, ShapeDtypeStruct(shape, dtype), device=device)[-1]
    assert entry.path == "common"
    assert reason in entry.reason


@pytest.mark.interpreter
@pytest.mark.parametrize(("device", "kind"), [("t4", "Tesla T4"), ("l4", "NVIDIA L4")])
def test_explain_agrees_with_the_lowering(device, kind):
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice(kind, None, "gpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        text = jax.jit(jax.grad(loss)).trace(X).lower(lowering_platforms=("cuda",)).as_text()
    native = [e for e in rlx.explain(jax.grad(loss), X, device=device) if e.path == "native"]
    assert text.count("xla.gpu.triton") == len(native)


@pytest.mark.triton
def test_a_backend_that_cannot_be_imported_costs_only_a_fallback(monkeypatch):
    monkeypatch.setitem(sys.modules, "rlx_jax.lowering.triton.row_norm", None)
    assert "triton: cannot be imported" in rlx.explain(jax.grad(loss), X, device="h100")[0].reason


@pytest.mark.triton
def test_tangents_are_common_even_when_native_is_forced():
    with rlx.dispatch("force_native"):
        used = backends_used(lambda x: jax.jvp(loss, (x,), (x,)), X, device="h100")
    assert used == [("forward", "triton"), ("tangent", "common")]


def test_force_native_lists_every_refused_call():
    with rlx.dispatch("force_native"), pytest.raises(rlx.LegalizeError, match=r"7\.5") as raised:
        rlx.explain(lambda x: loss(rlx.layer_norm(x)), X.update(dtype="bfloat16"), device="t4")
    assert [kind for _, kind in raised.value.offenders] == ["layer_norm", "rms_norm"]


def test_static_and_keyword_arguments():
    def f(x, times, *, norm):
        return [getattr(rlx, norm)(x) for _ in range(times)], "done"

    assert [e.kind for e in rlx.explain(f, X, 2, norm="layer_norm")] == ["layer_norm"] * 2


def test_a_module_that_updates_its_state_is_left_as_it_was():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(8, rngs=rngs), rlx.nnx.RMSNorm(8, rngs=rngs))
    assert len(rlx.explain(model, normal(4, 8))) == 1
    assert not model.layers[0].mean[...].any()


def test_table_and_html():
    report = rlx.explain(lambda x: [loss(x) for _ in range(3)], X, device="t4")
    summary, title, header, row = str(report).splitlines()
    assert summary == "norms 3 of 3"
    assert report._repr_html_().startswith("<p><b>norms 3 of 3</b></p>")
    assert title == "3 kernel call(s) on Tesla T4, 0 native"
    assert header.split()[:3] == ["calls", "kind", "role"]
    assert row.split()[:5] == ["3", "rms_norm", "forward", "bf16[64,1024]", "common"]
    assert ">rms_norm</td>" in report._repr_html_()
    assert report.fusions == report.near_misses == []
    assert str(rlx.explain(jnp.sin, X)) == "0 kernel call(s) on CPU, 0 native"


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"h100.*'gpu'"):
        rlx.explain(loss, X, device="gpu")
    with pytest.raises(TypeError, match="without calling it"):
        rlx.explain(normal(3))


def nested(x):
    def body(row):
        return lax.cond(row[0] > 0, jnp.tanh, rlx.rms_norm, row)

    return jax.jit(lambda x: lax.map(body, x))(x @ x.T)


def test_legalize_lists_every_offender_with_its_line():
    claim = ["transpose", "scan", "if", "narrow", "reshape", "compare", "cast"]
    with pytest.raises(rlx.LegalizeError, match="'toy' cannot run 3") as raised:
        rlx.legalize(nested, X, supported=claim, backend="toy")
    assert [(kind, node.source, node.within) for node, kind in raised.value.offenders] == [
        ("matmul", line_of(nested, 4), ()),
        ("rms_norm", line_of(nested, 2), ("jit", "scan", "cond")),
        ("activation", line_of(nested, 2), ("jit", "scan", "cond")),
    ]
    assert line_of(nested, 4) in str(raised.value)
    assert rlx.legalize(nested, X, supported=[*claim, "matmul", "rms_norm", "activation"]) is None


def test_a_cached_library_function_is_reported_at_each_of_its_calls():
    def twice(x):
        y = jnp.sort(x)
        return jnp.sort(y)

    with pytest.raises(rlx.LegalizeError) as raised:
        rlx.legalize(twice, X, supported=["binary"])
    assert [n.source for n, _ in raised.value.offenders] == [line_of(twice, 1), line_of(twice, 2)]


def test_an_empty_claim_accepts_all():
    assert rlx.legalize(nested, X) is None


def test_a_method_of_a_module_that_updates_its_state():
    model = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), rlx.rms_norm)
    assert len(rlx.explain(model.__call__, normal(4, 8))) == 1


def test_export_for_a_gpu_avoids_triton():
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice("NVIDIA L4", None, "gpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        exported = jax.export.export(jax.jit(jax.grad(loss)), platforms=["cuda"])(X)
    assert "xla.gpu.triton" not in exported.mlir_module()


def _missed_norm(x):
    return x / (jnp.sqrt((x * x).mean(-1, keepdims=True)) + 0.1)


def _block(x):
    x = _missed_norm(_missed_norm(jax.nn.standardize(x)))
    return rlx.rms_norm(jax.nn.dot_product_attention(x, x, x))


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit, jax.checkpoint], ids=["", "jit", "remat"])
@pytest.mark.parametrize(
    "outer",
    [
        lambda f: f,
        jax.grad,
        lambda f: jax.jit(jax.grad(jax.checkpoint(f))),
        lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    ],
    ids=["forward", "grad", "grad of remat", "jvp"],
)
def test_the_summary_counts_each_forward_call_once(inner, outer):
    block = inner(_block)
    report = rlx.explain(outer(rlx.fuse(lambda x: block(block(x)).sum())), normal(2, 6, 4, 8))
    assert report.summary == {"attention": (2, 2), "norms": (4, 8)}
    assert str(report).startswith("attention 2 of 2, norms 4 of 8\n")


def test_the_summary_counts_misses_that_reach_into_one_call():
    @jax.jit
    def divide(x, a, b):
        return x / (jnp.sqrt(a) + 0.1), x / (jnp.sqrt(b) + 0.1)

    def f(x):
        return divide(x, (x * x).mean(-1, keepdims=True), (x**2).mean(-1, keepdims=True))

    assert rlx.explain(rlx.fuse(f), normal(4, 8)).summary == {"norms": (0, 2)}


def test_a_loss_that_keeps_its_logits_is_counted_once():
    def f(x, w):
        logits = x @ w
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(4)), logits

    report = rlx.explain(rlx.fuse(f), normal(4, 8), normal(8, 9))
    assert report.near_misses
    assert report.summary == {"losses": (1, 1)}


def test_a_layer_that_is_left_to_flax_is_counted_once():
    layer = rlx.nnx.LayerNorm(8, reduction_axes=(1, 2), rngs=nnx.Rngs(0))

    def f(x):
        return layer(layer(x, mask=x > 0).cumsum(1))

    assert rlx.explain(f, normal(2, 4, 8)).summary == {"norms": (0, 2)}
    assert rlx.explain(rlx.fuse(f), normal(2, 4, 8)).summary == {"norms": (1, 2)}


@pytest.mark.parametrize("device", ["cpu", "v5e"])
def test_the_summary_counts_differentiated_convolutions(device):
    def f(x, w):
        for _ in range(2):
            x = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        return x.sum()

    args = normal(2, 6, 6, 8), normal(3, 3, 8, 8)
    forward = rlx.explain(rlx.fuse(f), *args, device=device).summary
    assert forward["convolutions"][1] == 2
    assert rlx.explain(jax.grad(rlx.fuse(f), (0, 1)), *args, device=device).summary == forward
