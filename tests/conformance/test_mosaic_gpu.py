"""The Mosaic GPU kernels against float64. Their interpreter also checks bounds and races.

It calls back for every access, so these cases are as small as they can be and still have several
tiles, a partial one, and a pipeline that goes round more than once.
"""

import dataclasses
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import references
from jax.experimental.pallas import mosaic_gpu as plgpu
from support import (
    assert_close,
    assert_close_overall,
    assert_same_function,
    backends_used,
    in_float64,
    like,
    native_calls,
    normal,
    on_backend,
    two_devices,
    widen,
    with_gradients,
)

import rlx_jax as rlx
from rlx_jax.bench.specs import DIFFERENTIABLE, SPECS
from rlx_jax.bench.specs.attention import attention_case, with_sinks
from rlx_jax.bench.specs.losses import TERMS, linear_loss_case
from rlx_jax.bench.specs.packed import matmul_case
from rlx_jax.core.call_site import CallSite
from rlx_jax.core.kernel import KERNELS
from rlx_jax.ir.compat import MOSAIC_GPU_HAS_MMA
from rlx_jax.policy.backends import BACKENDS
from rlx_jax.policy.targets import NAMED_TARGETS

ATTENTION = "dot_product_attention"
NATIVES = [kind for kind, spec in DIFFERENTIABLE.items() if "mosaic_gpu" in spec.kernel.backends()]
MATMULS = [kind for kind in NATIVES if "matmul" in kind or "linear" in kind]
needs_mma = pytest.mark.skipif(not MOSAIC_GPU_HAS_MMA, reason="this Mosaic GPU has no mma")

GAPS = normal(2, 1, 200, 330) > np.where(np.arange(330) // 140 == 1, 9, -1)
GAPS[1, :, 7] = False
ATTENTION_CASES = {
    "causal": (SPECS[ATTENTION].cases["causal, in whole tiles"], "bfloat16"),
    "decoding": (SPECS[ATTENTION].cases["decoding"], "bfloat16"),
    "unmasked": (attention_case((1, 128, 1, 128), (1, 640, 1, 128)), "float16"),
    "size 256": (attention_case((1, 128, 1, 256), (1, 128, 1, 256), is_causal=True), "bfloat16"),
    "mask and bias": (
        attention_case(
            *((2, 200, 2, 8), (2, 330, 1, 8)),
            bias=(2, 200, 330),
            mask=GAPS,
            is_causal=True,
            query_offset=np.array([120, -3]),
        ),
        "bfloat16",
    ),
    "packed": (
        attention_case(
            *((2, 300, 1, 80), (2, 300, 1, 80), 40),
            bias=(300,),
            segment_ids=np.arange(300)[None] // [[170], [299]],
            local_window_size=(150, 20),
            query_seq_lengths=np.array([300, 180]),
            logit_softcap=3.0,
        ),
        "bfloat16",
    ),
    "sinks": (
        with_sinks(attention_case((1, 70, 2, 32), (1, 100, 1, 32), is_causal=True)),
        "float32",
    ),
    "dropout": (
        attention_case(
            (1, 70, 1, 32), (1, 100, 1, 32), dropout_rate=0.25, dropout_key=np.uint32([0, 7])
        ),
        "float32",
    ),
}
SCHEMES = "q8_0", "q4_1", "q6_k", "iq4_xs", "mxfp4"
OWN_CASES = {
    ATTENTION: ATTENTION_CASES,
    "dequant_matmul": {
        "ragged": (matmul_case((40, 512), 70, "q4_k"), "bfloat16"),
        **{s: (matmul_case((3, 256), 10, s), "float32") for s in SCHEMES},
    },
    "linear_cross_entropy": {"ragged": (linear_loss_case((130, 72), 300, **TERMS), "float32")},
}


def case_of(kind, *values, extended):
    marks = [pytest.mark.extended] * extended + [needs_mma] * (kind in (ATTENTION, *MATMULS))
    return pytest.param(kind, *values, marks=marks)


@pytest.fixture(autouse=True)
def card(request, monkeypatch):
    """An H100 unless the test names another. It has one core, so a program takes several rows."""
    chip = dataclasses.replace(NAMED_TARGETS[getattr(request, "param", "h100")], cores=1)
    backend = dataclasses.replace(BACKENDS["mosaic_gpu"], interpreted_as=chip)
    monkeypatch.setitem(BACKENDS, "mosaic_gpu", backend)


def prepare(kind, name="usual"):
    """Returns the op, its reference, and a cotangent and operands, for one of the spec's `tiny`."""
    spec = SPECS[kind]
    case, dtype = spec.cases["small"], "float32"
    if name in spec.tiny:
        tiny = spec.tiny[name]
        case, dtype = case.resize(tiny.shape, **tiny.options), tiny.dtype
    elif name != "usual":
        case, dtype = OWN_CASES.get(kind, {}).get(name) or (spec.cases[name], dtype)
    (ours, reference), operands = spec.functions(case), case.operands(dtype)
    return ours, reference, (like(jax.eval_shape(ours, *operands)), *operands), case


def native_roles(kind):
    return [
        role for role in ("forward", "backward") if "mosaic_gpu" in KERNELS[kind].backends(role)
    ]


def check(kind, name="usual", transform=lambda f: f, adapt=lambda args: args):
    ours, reference, args, case = prepare(kind, name)
    ours, reference, args = *(with_gradients(transform(f)) for f in (ours, reference)), adapt(args)
    with on_backend("mosaic_gpu"):
        used = dict(backends_used(ours, *args))
        got = jax.jit(ours)(*args)
    assert all(used[role] == "mosaic_gpu" for role in native_roles(kind) if role in used)
    if kind == ATTENTION and args[1].dtype.itemsize == 2:
        assert_close_overall(got, in_float64(reference, *args), 2**-7)
    else:
        assert_close(got, in_float64(reference, *args), case.tolerances.get(args[1].dtype.name))


TINY = [
    case_of(kind, name, extended=name != "usual")
    for kind in NATIVES
    for name in SPECS[kind].tiny or ["usual"]
]


@pytest.mark.parametrize(("kind", "name"), TINY)
def test_values_and_gradients(kind, name):
    check(kind, name)


@pytest.mark.parametrize(
    ("kind", "name", "card"),
    [
        case_of(ATTENTION, name, card, extended=(name, card) not in usual)
        for usual in [(("causal", "h100"), ("decoding", "a100"))]
        for name in ATTENTION_CASES
        for card in ("h100", "a100")
    ]
    + [case_of(kind, "ragged", card, extended=True) for kind in MATMULS for card in ("h100", "l4")]
    + [case_of("dequant_matmul", scheme, "h100", extended=True) for scheme in SCHEMES],
    indirect=["card"],
)
def test_pipelines_on_hopper_and_ampere(kind, name, card):
    check(kind, name)


@pytest.mark.extended
@pytest.mark.parametrize("card", ["t4"], indirect=True)
@pytest.mark.parametrize(("kind", "name"), [("softmax_cross_entropy", "wide"), ("reduce", "usual")])
def test_a_t4_has_its_own_maximum(kind, name, card):
    check(kind, name)


@pytest.mark.parametrize("kind", [case_of(kind, extended=True) for kind in NATIVES])
def test_they_lower_for_their_device(kind):
    ours, _, args, _ = prepare(kind)
    with jax.enable_x64(True):
        calls = native_calls("mosaic_gpu", with_gradients(ours), *args)
    assert calls >= len(native_roles(kind))


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        case_of(kind, shape, extended=True)
        for kind in ("layer_norm", "softmax_cross_entropy")
        for shape in [(1025, 1280), (1, 1), (2, 96), (3, 1001), (5, 4100), (300, 24)]
    ],
    ids=str,
)
def test_every_way_of_sharing_out_threads_lowers(kind, shape):
    case = SPECS[kind].cases["small"].resize(shape)
    (ours, _), operands = SPECS[kind].functions(case), case.operands("bfloat16")
    args = like(jax.eval_shape(ours, *operands)), *operands
    assert native_calls("mosaic_gpu", with_gradients(ours), *args) >= 2


@pytest.mark.parametrize("kind", [case_of(kind, extended=True) for kind in NATIVES])
def test_under_vmap(kind):
    """Everything is mapped, weights too, so each kernel gets a further axis of its grid."""

    def stack(args):
        return jax.tree.map(lambda array: np.stack([array, array]), args)

    check(kind, transform=jax.vmap, adapt=stack)
    ours, _, args, _ = prepare(kind)
    assert native_calls("mosaic_gpu", with_gradients(jax.vmap(ours)), *stack(args))


@pytest.mark.parametrize("kind", [case_of(kind, extended=True) for kind in ("rms_norm", ATTENTION)])
def test_on_a_mesh(kind):
    ours, reference = SPECS[kind].functions("small")
    operands = SPECS[kind].cases["small"].operands()
    args = like(jax.eval_shape(ours, *operands)), *operands
    want = in_float64(with_gradients(reference), *args)
    with on_backend("mosaic_gpu"), jax.set_mesh(two_devices()):
        args = [jax.device_put(a, jax.P("data") if a.ndim > 1 else jax.P()) for a in args]
        assert_close(jax.jit(with_gradients(ours))(*args), want, 2e-5)


@pytest.mark.parametrize(
    ("kind", "name", "config"),
    [
        case_of(kind, name, config, extended=True)
        for kind, name in {ATTENTION: "causal", **dict.fromkeys(MATMULS, "ragged")}.items()
        for configs in [KERNELS[kind].lowering("mosaic_gpu").configs]
        for config in (configs[0], configs[-1])
    ],
    ids=str,
)
def test_other_block_sizes_give_the_same_results(kind, name, config, monkeypatch):
    select = CallSite.select
    monkeypatch.setattr(
        CallSite, "select", lambda *args: dataclasses.replace(select(*args), config=config)
    )
    check(kind, name)


@needs_mma
def test_a_result_and_a_left_operand_have_the_same_registers():
    """`tensor_cores._as_left_operand` relies on this, and no interpreter has layouts."""

    def places(layout):
        """Returns each thread's elements, in the order of its registers."""
        tiled = layout.tiling.tile_shape((64, 64))
        indices = [layout.tiling.untile_indices(index) for index in np.ndindex(tiled)]
        numbers = np.ravel_multi_index(np.transpose(indices), (64, 64)).reshape(tiled)
        dims = [dim for dim in (*layout.warp_dims, *layout.lane_dims) if isinstance(dim, int)]
        return np.moveaxis(numbers, dims, range(len(dims))).reshape(128, -1)

    result, left = plgpu.Layout.WGMMA, plgpu.Layout.MMA_LHS(jnp.bfloat16)
    np.testing.assert_array_equal(places(result.to_mgpu()), places(left.to_mgpu()))


def test_triton_has_no_native_that_mosaic_gpu_lacks():
    for kernel in KERNELS.values():
        for role in ("forward", "backward"):
            backends = kernel.backends(role)
            assert "mosaic_gpu" in backends or "triton" not in backends or kernel.kind == "custom"


CHAINS = {
    "matmul": lambda x, w: jnp.square(jax.nn.relu(x @ w + w[0])) * jnp.sqrt(abs(x[:, :64])),
    "gate": lambda x, w: jax.nn.gelu(x, approximate=False) * jnp.expm1(x[::-1]),
    "norm": lambda x, w: jnp.floor(4 * rlx.layer_norm(x)) + jnp.log1p(abs(x)),
}


@needs_mma
@pytest.mark.extended
@pytest.mark.parametrize("name", CHAINS)
def test_chains_run_inside_the_kernels(name):
    f, args = CHAINS[name], (normal(70, 96), normal(96, 64, seed=1) / 8)
    with on_backend("mosaic_gpu"):
        fused = functools.partial(rlx.fuse(f))
        assert "mosaic_gpu" in dict(backends_used(fused, *args)).values()
        assert native_calls("mosaic_gpu", fused, *args)
        assert_same_function(fused, f, *args)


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
