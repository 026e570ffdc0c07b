"""`fuse` as a transform: nested bodies, arguments, state, clean-up and the report."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from programs import RAISED, B, W, X, layer, rms
from support import (
    INTERPRETER,
    assert_close,
    assert_same_function,
    kinds_of,
    native_calls,
    on_backend,
    primitives_of,
    run_once,
    two_devices,
)

import rlx_jax as rlx
from rlx_jax.ir.walk import walk
from rlx_jax.passes.pipeline import fuse_program


def weighted(x, w):
    return rms(x) * w


def count(name, f, *args):
    visits = walk(jax.make_jaxpr(rlx.fuse(f))(*args))
    return sum(visit.eqn.primitive.name == name for visit in visits)


NESTED = {
    "scan": lambda x, w: lax.scan(lambda c, row: (c / 2, weighted(row * c, w)), x[0], x)[1],
    "cond": lambda x, w: lax.cond(x.sum() < 1e9, weighted, lambda x, w: x, x, w),
    "switch": lambda x, w: lax.switch(jnp.int32(1), [jnp.add, weighted, jnp.add], x, w),
    "fori_loop": lambda x, w: lax.fori_loop(0, 2, lambda _, x: weighted(x, w), x),
    "remat": jax.checkpoint(weighted),
    "jit in remat": jax.checkpoint(jax.jit(weighted)),
    "vmap inside": jax.vmap(weighted, (0, None)),
    "twice": rlx.fuse(weighted),
}


@pytest.mark.parametrize("name", NESTED)
def test_nested_bodies(name):
    assert kinds_of(rlx.fuse(NESTED[name]), X, W) == ["rms_norm"]
    assert_same_function(rlx.fuse(NESTED[name]), NESTED[name], X, W)


def test_both_bodies_of_a_while_loop():
    def f(x):
        return lax.while_loop(
            lambda s: rms(s[1])[0, 0, 0] + s[0] < 4, lambda s: (s[0] + 1, layer(s[1])), (0, x)
        )

    assert sorted(kinds_of(rlx.fuse(f), X)) == ["layer_norm", "rms_norm"]
    assert_close(run_once(rlx.fuse(f), X)[1], run_once(f, X)[1])


@pytest.mark.parametrize(
    "name", ["pre-norm block", "jax.nn, causal, grouped", "modulation", "epilogue"]
)
@pytest.mark.parametrize("where", ["explicit", "shard_map"])
def test_on_a_mesh(name, where):
    kinds, f, args = RAISED[name]
    args = tuple(arg.repeat(2, 0) if arg.ndim > 2 else arg for arg in args)
    specs = tuple(jax.P("data") if arg.ndim > 2 else jax.P() for arg in args)
    if where == "shard_map":
        f = jax.shard_map(f, in_specs=specs, out_specs=jax.P("data"))
    with jax.set_mesh(two_devices()):
        args = jax.device_put(args, specs)
        assert kinds_of(rlx.fuse(f), *args) == kinds.split()

        def both(*args):
            return [
                jax.value_and_grad(lambda *a, g=g: jnp.sin(g(*a)).sum())(*args)
                for g in (rlx.fuse(f), f)
            ]

        assert jax.eval_shape(rlx.fuse(f), *args).sharding == jax.eval_shape(f, *args).sharding
        assert_close(*run_once(both, *args), 1e-4)


def test_a_custom_derivative_is_kept():
    @jax.custom_vjp
    def f(x):
        return rms(x)

    f.defvjp(lambda x: (rms(x), None), lambda _, cotangent: (3 * cotangent,))
    straight = jax.custom_jvp(lambda x: lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1))
    straight.defjvps(lambda tangent, y, x: 0 * y)

    def g(x):
        return f(x) + x * straight(x)

    assert_same_function(rlx.fuse(g), g, X)


def test_transforms_of_a_fused_function():
    def second_order(f):
        return jax.vmap(jax.hessian(lambda x: jnp.sin(f(x, W)).sum()))

    assert_close(*(run_once(second_order(f), X[0]) for f in (rlx.fuse(weighted), weighted)), 1e-4)


def test_pytrees_keywords_closures_and_static_values():
    bias = jnp.asarray(B)

    def f(batch, /, weights, *, mode, repeats=1):
        """Documented."""
        parts = [layer(x) * weights["scale"] + bias for x in batch.values()]
        return {"z": jnp.concatenate(parts * repeats), "mode": mode, "absent": None, "a": 3}

    fused, batch = rlx.fuse(f), {"second": jnp.asarray(X[1]), "first": jnp.asarray(X[0])}
    assert (fused.__doc__, inspect.signature(fused)) == (f.__doc__, inspect.signature(f))
    options = {"weights": {"scale": W}, "mode": "train", "repeats": 2}
    got, want = fused(batch, **options), f(batch, **options)
    assert list(got) == list(want)
    assert_close(got.pop("z"), want.pop("z"))
    assert got == want
    assert kinds_of(fused, batch, **options) == ["layer_norm"] * 2


def test_a_closure_over_a_tracer_is_differentiated():
    assert_same_function(lambda x, w: rlx.fuse(lambda x: weighted(x, w))(x), weighted, X, W)


def test_jit_takes_jax_options():
    @rlx.jit(static_argnames="centre")
    def f(x, centre):
        return layer(x) if centre else rms(x)

    assert kinds_of(f, X, centre=True) == ["layer_norm"]
    assert_close(f(X, centre=False), rms(X))
    assert_close(rlx.jit(weighted, static_argnums=())(X, W), weighted(X, W))


def branching(x):
    return rms(x) if x.sum() < 1e9 else x


class Box:
    def __init__(self, x):
        self.x = x


def test_what_cannot_be_traced_runs_unfused(monkeypatch, capsys):
    monkeypatch.setenv("RLX_DISPATCH_REPORT", "1")
    x = jnp.asarray(X)
    assert_close(rlx.fuse(branching)(x), rms(X))
    assert "runs unfused, as tracing it raises" in capsys.readouterr().err
    (miss,) = rlx.explain(rlx.fuse(branching), x).near_misses
    assert (miss.kind, "test_fuse.py" in miss.source) == (None, True)

    def storing(x, cache):
        cache["last"] = rms(x)

    cache = {}
    rlx.fuse(storing)(x, cache)
    assert_close(cache["last"], rms(X))
    (miss,) = rlx.explain(lambda x: rlx.fuse(storing)(x, {}), x).near_misses
    assert "in place" in miss.reason


def test_a_plain_object_of_arrays_may_be_returned():
    kept = Box(None)

    def refilling(x):
        kept.x = {"y": rms(x)}
        return kept

    for f, opened, is_fused in [
        (lambda x: Box(rms(x)), lambda box: box.x, True),
        (refilling, lambda box: kept.x["y"], True),
        (lambda x: Box(Box(rms(x))), lambda box: box.x.x, False),
    ]:

        def run(x, f=f, opened=opened):
            return opened(rlx.fuse(f)(x))

        assert len(rlx.explain(run, X)) == is_fused
        assert_close(run_once(run, X), rms(X))


def test_an_error_in_the_function_is_its_own():
    with pytest.raises(ZeroDivisionError):
        rlx.fuse(lambda x: 1 // 0)(X)
    with pytest.raises(TypeError, match="Expected a function"):
        rlx.fuse(X)


def test_differentiated_code_is_left_and_told():
    gradient = jax.grad(lambda x, w: jnp.sin(weighted(x, w)).sum())
    report = rlx.explain(rlx.fuse(gradient), X, W)
    assert not report
    assert ["already differentiated" in miss.reason for miss in report.near_misses] == [True]
    assert_close(run_once(rlx.fuse(gradient), X, W), run_once(gradient, X, W))


def test_the_report_names_each_fusion_and_its_line():
    def f(x, y):
        total = x + y
        return total * lax.rsqrt((total**2).mean(-1, keepdims=True) + 1e-6)

    report = rlx.explain(jax.grad(lambda x: rlx.fuse(f)(x, x).sum()), X)
    (fusion,) = report.fusions
    assert fusion.reason == "raised from a plain rms norm; fused with the sum before it"
    assert fusion.source == f"{__file__}:{f.__code__.co_firstlineno + 2}"
    assert [entry.source for entry in report] == [fusion.source] * 2
    assert fusion.reason in repr(report)
    assert fusion.reason in report._repr_html_()


def test_direct_calls_fuse_too_unless_they_are_forced():
    def f(x, y, w):
        return rlx.rms_norm(x + y, w, scale_offset=1.0) * w

    assert kinds_of(rlx.fuse(f), X, X, W) == ["fused_residual_rms_norm"]
    assert_same_function(rlx.fuse(f), f, X, X[::-1], W)
    with rlx.dispatch(force_common="rms_norm"):
        assert [(e.kind, e.path) for e in rlx.explain(rlx.fuse(f), X, X, W)] == [
            ("rms_norm", "common")
        ]


def test_force_native_does_not_refuse_plain_code():
    _, f, args = RAISED["swiglu"]
    args = [arg.astype(np.float64) for arg in args]
    with jax.enable_x64(True), rlx.dispatch("force_native"):
        assert [entry.path for entry in rlx.explain(rlx.fuse(f), *args)] == ["common"]
    with (
        jax.enable_x64(True),
        rlx.dispatch(force_native="fused_swiglu"),
        pytest.raises(rlx.LegalizeError),
    ):
        rlx.explain(rlx.fuse(f), *args)


def test_nothing_crosses_a_boundary():
    def f(x, y):
        return jnp.sin(layer((x + y) @ jnp.eye(16)) @ jnp.eye(16))

    reasons = [fusion.reason for fusion in rlx.explain(rlx.fuse(f), X, X).fusions]
    assert reasons == [
        "raised from a plain layer norm",
        "raised from a matmul; fused with an epilogue of sin",
    ]


@pytest.mark.parametrize("backend", ["common", "llvm", "xla_cpu", "triton", "mosaic_tpu"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_epilogues_on_each_backend(backend, dtype):
    def f(x, y, w):
        z = jax.nn.silu(layer(x) * w)
        return jnp.where(z > 0.25, z, jax.nn.relu(z + w) / 2) * lax.stop_gradient(z) + y

    rows = np.tile(X, (3, 7, 5)).astype(jnp.dtype(dtype))
    args = rows, rows[::-1], np.tile(W, 5).astype(rows.dtype)
    with on_backend(backend):
        (entry,) = rlx.explain(rlx.fuse(f), *args)
        assert (entry.backend, "XLA runs" in entry.reason) == (backend, False)
        assert primitives_of(rlx.fuse(f), *args) == {"rlx_layer_norm"}
        assert_same_function(rlx.fuse(f), f, *args)


@pytest.mark.parametrize("backend", ["triton", "mosaic_tpu"])
@pytest.mark.parametrize("x64", [False, True])
def test_every_step_that_a_kernel_claims_lowers_for_its_device(backend, x64):
    functions = [jnp.sqrt, lax.rsqrt, jnp.exp, lax.exp2, jnp.log, jnp.log1p, jnp.tanh, lax.logistic]
    functions += [jnp.floor, jnp.ceil, jnp.sign, jnp.abs, jnp.negative, jnp.square, jax.nn.relu]
    functions += [jnp.sin, jnp.cos, jnp.expm1] * (backend == "triton")

    def unary(x):
        return functools.reduce(lambda y, f: f(y), functions, rlx.layer_norm(x))

    def binary(x):
        y = rlx.layer_norm(x)
        test = ((y > 0) & (y <= 1)) | ~((y < 2) | (y >= 3)) | (y == x) | (y != 4)
        z = jnp.where(test, y**3, y**1.5) / jnp.maximum(y, 1) - jnp.minimum(y, x)
        return z * test + y.astype(jnp.int32).astype(y.dtype)

    x = np.tile(X, 8).astype(jnp.bfloat16)
    with jax.enable_x64(x64):
        for f in map(rlx.fuse, (unary, binary)):
            assert primitives_of(f, x) == {"rlx_layer_norm"}
            with on_backend(backend):
                assert "XLA runs" not in rlx.explain(f, x)[0].reason
            assert native_calls(backend, f, x) == 1


@pytest.mark.interpreter
def test_an_epilogue_that_a_kernel_lacks_follows_it():
    def f(x):
        return jax.nn.gelu(layer(x), approximate=False)

    with on_backend(INTERPRETER):
        (entry,) = rlx.explain(rlx.fuse(f), X)
        assert "XLA runs the epilogue, as the kernel has no erf" in entry.reason
        assert_same_function(rlx.fuse(f), f, X)


def test_constants_are_folded():
    def f(x):
        return x * jnp.exp(jnp.ones(16) * 2) + jnp.sqrt(jnp.arange(16.0) / 3) + jnp.sqrt(2.0)

    assert primitives_of(rlx.fuse(f), X) <= {"mul", "add", "broadcast_in_dim"}
    assert_same_function(rlx.fuse(f), f, X)
    assert count("exp", lambda x: x.sum() + jnp.exp(jnp.arange(5000.0) / 5000), X) == 1


def test_folding_keeps_weak_types_and_integer_arithmetic():
    def f(x):
        steps = jnp.arange(-8, 8)
        return x * jnp.sqrt(2.0), lax.div(steps, 3), lax.rem(steps, -3), (steps / 3).astype(int)

    got, want = (run_once(g, X.astype(jnp.bfloat16)) for g in (rlx.fuse(f), f))
    assert [a.dtype for a in got] == [a.dtype for a in want]
    jax.tree.map(np.testing.assert_array_equal, got, want)


def test_duplicates_merge_and_dead_code_goes():
    def f(x):
        jnp.cos(x)
        return jnp.sin(x + 0.0) / jnp.sin(x + 0.0), jnp.sin(x + -0.0), rlx.fft(x), rlx.fft(x)

    assert [count(name, f, X) for name in ("cos", "sin", "rlx_fft")] == [0, 2, 1]


def test_random_numbers_and_effects_are_untouched():
    seen = []

    def f(x):
        for _ in range(2):
            jax.debug.callback(functools.partial(seen.append), x.sum())
        lax.rng_uniform(0.0, 1.0, (3,))
        return lax.rng_uniform(0.0, 1.0, (3,)) - lax.rng_uniform(0.0, 1.0, (3,))

    assert count("rng_uniform", f, X) == 3
    jax.block_until_ready(rlx.fuse(f)(jnp.asarray(X)))
    jax.effects_barrier()
    assert len(seen) == 2


def test_a_program_with_nothing_to_do_comes_back_itself():
    jaxpr = jax.make_jaxpr(lambda x: lax.scan(lambda c, r: (c + r, jax.nn.softmax(r)), x[0], x))(X)
    assert fuse_program(jaxpr) is jaxpr


def test_symbolic_shapes_are_left_alone():
    types = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 6, 16"), jnp.float32)
    exported = jax.export.export(rlx.jit(lambda x: weighted(x + x[::-1], W)))(types)
    assert_close(exported.call(X), weighted(X + X[::-1], W))
    (miss,) = rlx.explain(rlx.fuse(lambda x: weighted(x, W)), types).near_misses
    assert "symbolic" in miss.reason


def test_a_folded_result_is_an_array():
    def f(x):
        return jnp.sqrt(2.0) + 1, jnp.arange(3.0) * 2

    for got, want in zip(rlx.fuse(f)(X), f(X), strict=True):
        assert (type(got), jax.typeof(got)) == (type(want), jax.typeof(want))


def test_calls_with_a_backward_of_their_own_are_not_merged():
    clipped = jax.custom_vjp(lambda x: x * 1)
    clipped.defvjp(lambda x: (x * 1, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))
    once = jax.jit(clipped)

    def f(x):
        return once(x) + once(x)

    assert_same_function(rlx.fuse(f), f, X)


def test_strict_promotion():
    def f(x, y):
        return layer(x.astype(y.dtype) + y)

    with jax.numpy_dtype_promotion("strict"):
        assert kinds_of(rlx.fuse(f), X.astype(jnp.bfloat16), X) == ["fused_residual_ln"]


@pytest.mark.parametrize("backend", ["triton", "mosaic_tpu"])
def test_an_epilogue_keeps_its_rounding(backend):
    def f(x):
        y = rlx.layer_norm(x)
        return ((y - y.astype(jnp.bfloat16).astype(y.dtype)) * 256).astype(jnp.bfloat16)

    y = layer(X.astype(np.float64)) * np.sqrt((X.var(-1) + 1e-3) / (X.var(-1) + 1e-6))[..., None]
    with on_backend(backend):
        assert primitives_of(rlx.fuse(f), X) == {"rlx_layer_norm"}
        exact = {"xla_allow_excess_precision": False}
        got = jax.jit(rlx.fuse(f), compiler_options=exact)(X)
    np.testing.assert_allclose(got.astype("f4"), (y - y.astype(jnp.bfloat16)) * 256, atol=0.02)


@pytest.mark.parametrize("policy", ["prefer_native", "force_common"])
def test_results_that_were_apart_can_each_be_donated(policy):
    x = jnp.ones(4)
    with rlx.dispatch(policy):
        results = rlx.fuse(lambda x: (x * 0, x * 0, jnp.copy(x), jnp.copy(x)))(x)
    added = jax.jit(lambda *arrays: [a + 1 for a in arrays], donate_argnums=range(4))(*results)
    np.testing.assert_array_equal([*added, x], np.array([[1], [1], [2], [2], [1]]).repeat(4, 1))


def test_an_eager_call_is_fused_only_if_its_arrays_are_large(monkeypatch, capsys):
    monkeypatch.setenv("RLX_DISPATCH_REPORT", "1")
    is_traced = []

    def f(x):
        is_traced.append(isinstance(x, jax.core.Tracer))
        return rms(x)

    small, large = jnp.array(X), jnp.ones((2**13, 2**9))
    for _ in range(3):
        np.testing.assert_array_equal(rlx.fuse(f)(small), rms(small))
    assert is_traced == [True, False, False]
    assert "runs unfused; put it under jax.jit" in capsys.readouterr().err
    rlx.fuse(f)(large)
    assert "rms_norm forward" in capsys.readouterr().err
    assert kinds_of(lambda: rlx.fuse(f)(small)) == ["rms_norm"]
