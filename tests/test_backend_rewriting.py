"""`rewrite_for_backend`, and reductions for backends that only reduce rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from programs import IMAGE, W, X, linen
from support import (
    assert_close,
    assert_same_function,
    kinds_of,
    param,
    run_once,
    two_devices,
    with_gradients,
)

import rlx_jax as rlx
from rlx_jax.bench.specs import DIFFERENTIABLE, SPECS
from rlx_jax.ir.walk import walk
from rlx_jax.passes.legalize.reductions import lower_reductions

BASIC = [
    *("activation", "binary", "cast", "compare", "where", "stop_gradient"),
    *("reshape", "transpose", "expand", "narrow", "concat", "reduce", "matmul"),
]
NEED_MORE = ["fft", "reduce", "grouped_matmul", "fused_conv_bias_act", "partitioned_conv"]
NEED_MORE += ["selective_scan", "mamba2", "gated_delta_net", "lstm", "gru", "rnn"]
NEED_MORE += ["synth_reconstruct", "synth_matmul", "q_matmul", "q_conv_2d"]  # These gather.
NEED_MORE += ["scaled_quant_scale", "scaled_quantize", "scaled_grouped_matmul"]
NEED_MORE += ["causal_conv_1d", "spline_activation", "interpolate_3d", "complex_norm_sq"]
NEED_MORE += [name for name in (*rlx.spd.__all__, *rlx.signal.__all__) if name != "bi_map"]
NEED_MORE += [kind for kind in SPECS if kind.startswith("dequant_")]


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        x += nn.MultiHeadAttention(2, use_bias=False)(nn.LayerNorm()(x), mask=np.tri(6))
        hidden = nn.RMSNorm()(x)
        return x + nn.Dense(16)(nn.silu(nn.Dense(8)(hidden)) * nn.relu(nn.Dense(8)(hidden)))


def reduced_axes(f, *args):
    eqns = (visit.eqn for visit in walk(jax.make_jaxpr(f)(*args)))
    return [
        tuple(axis - eqn.invars[0].aval.ndim for axis in params["axes"])
        for eqn in eqns
        if "reduce" in eqn.primitive.name
        for params in [eqn.params["call"].attrs if "call" in eqn.params else eqn.params]
    ]


def test_a_basic_backend_runs_a_transformer_block():
    stock, (x, *weights) = linen(Block(), X)
    args = x, *(weight / 4 for weight in weights)
    fused = rlx.fuse(stock)
    assert [kind for kind in kinds_of(fused, *args) if not kind.is_blas] == [
        "layer_norm",
        "attention",
        "fused_residual_rms_norm",
        "fused_swiglu",
    ]
    with pytest.raises(rlx.LegalizeError):
        rlx.legalize(fused, *args, supported=BASIC)
    rewritten = rlx.rewrite_for_backend(fused, BASIC)
    rlx.legalize(rewritten, *args, supported=BASIC)
    assert set(reduced_axes(rewritten, *args)) == {(-1,)}
    assert_same_function(rewritten, stock, *args)

    step = with_gradients(jax.jit(fused))
    assert_close(
        *(run_once(f, X, *args) for f in (rlx.rewrite_for_backend(step, BASIC), step)), 1e-4
    )


@pytest.mark.parametrize(
    ("kind", "case"),
    [
        param(kind, case, extended=name != "small", id=f"{kind}-{name}")
        for kind, spec in DIFFERENTIABLE.items()
        for name, case in spec.cases.items()
        if not spec.compiles_slowly and kind not in NEED_MORE and np.prod(case.shapes[0]) < 2e4
    ],
)
def test_each_kernel_decomposes(kind, case):
    ours, operands = SPECS[kind].functions(case)[0], [o for o in case.operands() if o is not None]
    if len(operands) < len(case.shapes):
        given = case.operands()
        ours = lambda x, f=ours: f(x, *given[1:])  # noqa: E731
        operands = operands[:1]
    # Dropout draws its mask before the kernel, in JAX's own code.
    drawing = ["rng_uniform", "custom"] if case is SPECS[kind].cases.get("dropout") else []
    rewritten = rlx.rewrite_for_backend(ours, [*BASIC, "argmax", *drawing])
    assert not kinds_of(rewritten, *operands)
    assert_same_function(rewritten, ours, *operands)


def test_a_composite_becomes_the_kernels_that_are_claimed():
    def f(x, w):
        return rlx.ada_layer_norm(rlx.residual_rms_norm(x, x, w)[0], w, w)

    claim = [*BASIC, "rms_norm", "layer_norm"]
    assert kinds_of(rlx.rewrite_for_backend(f, claim), X, W) == ["rms_norm", "layer_norm"]
    assert kinds_of(rlx.rewrite_for_backend(f, ()), X, W) == kinds_of(f, X, W)
    with rlx.dispatch(force_common="rms_norm"):
        assert kinds_of(rlx.rewrite_for_backend(f, claim), X, W) == ["layer_norm"]
    with rlx.dispatch("force_native"), pytest.raises(rlx.LegalizeError, match="rms_norm"):
        rlx.rewrite_for_backend(f, BASIC)(X, W)


def test_an_epilogue_comes_apart():
    f = rlx.fuse(lambda x: jax.nn.relu(rlx.layer_norm(x)))
    assert_same_function(rlx.rewrite_for_backend(f, [*BASIC, "layer_norm"]), f, X)


def test_what_cannot_be_decomposed_is_refused():
    with pytest.raises(rlx.LegalizeError, match="sort") as error:
        rlx.rewrite_for_backend(lambda x: jnp.sort(rlx.rms_norm(x)), BASIC)(X)
    assert [kind for _, kind in error.value.offenders] == ["sort"]


@pytest.mark.parametrize("op", ["sum", "mean", "max", "min", "prod"])
@pytest.mark.parametrize("axis", [0, (3, -3), None])
def test_reductions_become_reductions_of_rows(op, axis):
    def f(x):
        scanned = jax.lax.map(lambda image: getattr(jnp, op)(image, 0), x)
        return getattr(jnp, op)(x, axis, keepdims=True), rlx.reduce(x, op, axis), scanned

    x = 1 + IMAGE.round() / 8  # With ties.
    rewritten = rlx.rewrite_for_backend(f, [*BASIC, "scan"])
    assert set(reduced_axes(rewritten, x)) == {(-1,)}
    assert_same_function(rewritten, f, x)


def test_a_program_with_nothing_to_lower_comes_back_itself():
    jaxpr = jax.make_jaxpr(lambda x: jax.nn.softmax(x) + rlx.reduce(x, "max", -1, keepdims=True))(X)
    assert lower_reductions(jaxpr) is jaxpr


def test_xla_gets_its_reductions_as_they_are():
    assert reduced_axes(rlx.fuse(lambda x: x.sum(0) + rlx.reduce(x, "max", 0)), X) == [(-3,)] * 2


def test_a_custom_derivative_is_never_lost_in_silence():
    def loss(x):
        return (jax.nn.softplus(x) + jax.nn.relu6(x) + jax.lax.clamp(0.0, x, 1.0)).sum()

    x = np.float32([-1, 0, 1, 6])
    assert_close(rlx.rewrite_for_backend(jax.grad(loss), BASIC)(x), jax.grad(loss)(x))
    rewritten = rlx.rewrite_for_backend(loss, BASIC)
    rlx.legalize(rewritten, x, supported=BASIC)
    assert_close(run_once(jax.vmap(rewritten), x[None])[0], loss(x))
    with pytest.raises(TypeError, match="removed the custom derivative"):
        jax.grad(rewritten)(x)

    def clamp(x):
        return jax.lax.clamp(0.0, x, 1.0)

    assert_same_function(rlx.rewrite_for_backend(clamp, BASIC), clamp, x)


def test_transformed_reductions_are_lowered_too():
    f = with_gradients(jax.vmap(lambda x: rlx.reduce(x, "max", 0)))
    rewritten = rlx.rewrite_for_backend(f, BASIC)
    assert set(reduced_axes(rewritten, X[:, 0], X)) == {(-1,)}
    assert_close(run_once(rewritten, X[:, 0], X), run_once(f, X[:, 0], X))


def test_on_an_explicit_mesh():
    def f(x):
        gram = jnp.einsum("btd,bte->de", x, rlx.rms_norm(x), out_sharding=jax.P())
        return gram * x.max((0, 1))

    with jax.set_mesh(two_devices()):
        x = jax.device_put(X, jax.P(None, "data"))
        assert_close(run_once(rlx.rewrite_for_backend(f, BASIC), x), run_once(f, x), 1e-4)
