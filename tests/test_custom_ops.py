"""Ops that users register."""

import itertools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from programs import W, X
from support import (
    INTERPRETER,
    assert_close,
    assert_same_function,
    backends_used,
    run_once,
    two_devices,
)

import rlx_jax as rlx

_numbers = itertools.count()
ELEMENTWISE = rlx.OpCaps.ELEMENTWISE


def op(num_inputs=1, **options):
    name = f"op{next(_numbers)}"
    rlx.register_op(name, num_inputs=num_inputs, **options)
    return lambda *inputs, **attrs: rlx.custom_op(name, *inputs, **attrs)


def cube(x, gain=1.0):
    return gain * x**3


def cube_vjp(inputs, output, cotangent, gain=1.0):
    return (3 * gain * inputs[0] ** 2 * cotangent,)


def in_pallas(f):
    def call(*arrays):
        def kernel(*refs):
            refs[-1][...] = f(*(ref[...] for ref in refs[:-1]))

        return pl.pallas_call(kernel, jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype))(
            *arrays
        )

    return call


PALLAS = rlx.Native(
    in_pallas(cube),
    lambda inputs, output, cotangent: in_pallas(lambda x, g: 3 * x * x * g)(*inputs, cotangent),
    supports=lambda target, x: None if x.shape[-1] == 16 else "the width is not 16",
)
WAYS = {
    "common": {"common": cube},
    "vjp": {"common": cube, "vjp": cube_vjp, "caps": ELEMENTWISE},
    "native only": {"native": {"xla_cpu": rlx.Native(cube)}, "vjp": cube_vjp},
    "pallas": {"common": cube, "native": {INTERPRETER: PALLAS}},
}


@pytest.mark.parametrize(
    "way", [pytest.param(w, marks=[pytest.mark.interpreter] * (w == "pallas")) for w in WAYS]
)
def test_every_transform(way):
    def transformed(f):
        def loss(x):
            return jnp.sin(jax.checkpoint(f)(x)).sum()

        def run(x):
            third = jax.grad(lambda x: jax.jvp(jax.grad(loss), (x,), (x,))[1].sum())(x)
            return (
                jax.vmap(jax.grad(loss))(x),
                jax.jvp(f, (x,), (x,)),
                jax.hessian(loss)(x[0]),
                third,
            )

        return run

    f = op(**WAYS[way])
    with rlx.dispatch(interpret=INTERPRETER if way == "pallas" else None):
        assert_close(*(run_once(transformed(g), X[0] / 2) for g in (f, cube)), 1e-4)
        assert_close(f(X), cube(X))


def test_dispatch_and_the_report():
    f = op(common=cube, native={INTERPRETER: PALLAS, "xla_cpu": rlx.Native(cube)})
    gradient = jax.grad(lambda x: f(x).sum())
    device = "h100" if INTERPRETER == "triton" else "v5e"
    assert [b for _, b in backends_used(gradient, X, device=device)] == [INTERPRETER] * 2
    (entry,) = report = rlx.explain(f, X[..., :5], device=device)
    assert (entry.kind, entry.path, "width is not 16" in entry.reason) == ("custom", "common", True)
    assert re.search(r"op\d+ +forward", repr(report))
    with rlx.dispatch("force_native"):
        assert backends_used(gradient, X) == [("forward", "xla_cpu"), ("backward", "common")]
    with rlx.dispatch(force_common="custom"):
        assert backends_used(f, X) == [("forward", "common")]


def test_attributes_keep_their_types():
    f = op(common=lambda x, value: x * 0 + isinstance(value, float))
    assert [float(f(1.0, value=value)) for value in (1, 1.0, True)] == [0, 1, 0]
    f = op(common=lambda x, pair: jnp.copysign(x, pair[0]))
    assert [float(f(1.0, pair=(zero, 1))) for zero in (0.0, -0.0)] == [1, -1]


def test_a_python_number_stays_weak():
    half = X.astype(jnp.bfloat16)
    assert op(2, common=jnp.multiply)(half, 2.0).dtype == jnp.bfloat16
    assert_close(
        op(2, common=lambda x, a: x.astype("f4") * a)(half, 1.001), half.astype("f8") * 1.001
    )


@pytest.mark.triton
@pytest.mark.interpreter
def test_a_pallas_kernel_inside_shard_map():
    f = jax.shard_map(op(native={"triton": PALLAS}), out_specs=jax.P("data"))
    mesh = two_devices()
    with jax.set_mesh(mesh), rlx.dispatch(interpret="triton"):
        got = run_once(jax.grad(lambda x: f(x).sum()), jax.device_put(X, jax.P("data")))
    assert_close(got, 3 * X**2)


def test_several_outputs_and_integers():
    def best(x, offset):
        return {"value": x.max(-1) * offset, "index": x.argmax(-1)}

    def vjp(inputs, outputs, cotangents):
        hot = jax.nn.one_hot(outputs["index"], 16)
        return hot * (cotangents["value"] * inputs[1])[..., None], None

    for f in (op(2, common=best), op(2, common=best, vjp=vjp)):
        np.testing.assert_array_equal(f(X, 2)["index"], X.argmax(-1))
        ours, plain = (lambda x, g=g: jnp.sin(g(x, 2)["value"]) for g in (f, best))
        assert_same_function(ours, plain, X)
        assert_same_function(*(lambda x, g=g: jax.jvp(g, (x,), (x,))[1] for g in (ours, plain)), X)


def test_packed():
    def moments(x):
        return jnp.concatenate([x.mean(0), x.var(0)])

    rlx.register_op("moments", num_inputs=1, common=moments)
    packed = jax.ShapeDtypeStruct((32,), jnp.float32)
    assert_same_function(
        lambda x: rlx.custom_op_packed("moments", x, out_shape=packed), moments, X[0]
    )
    with pytest.raises(TypeError, match=r"float32\[31\].*float32\[32\]"):
        rlx.custom_op_packed("moments", X[0], out_shape=jax.ShapeDtypeStruct((31,), jnp.float32))


@pytest.mark.parametrize("caps", [ELEMENTWISE, rlx.OpCaps.NONE])
def test_on_a_mesh(caps):
    f = op(2, common=lambda x, w: jnp.sin(x) * w, caps=caps)
    want = jax.grad(lambda w: (jnp.sin(X) * w).sum())(W)
    with jax.set_mesh(two_devices()):
        x = jax.device_put(X, jax.P("data"))
        assert jax.eval_shape(f, x, W).sharding.spec[0] == "data"
        assert_close(run_once(jax.grad(lambda w, x: f(x, w).sum()), W, x), want)


def test_bad_calls():
    rlx.register_op("cubic", num_inputs=1, common=cube)
    with pytest.raises(ValueError, match="Did you mean 'cubic'"):
        rlx.custom_op("cubik", X)
    with pytest.raises(TypeError, match="num_inputs=1, but got 2"):
        rlx.custom_op("cubic", X, X)
    with pytest.raises(TypeError, match="static and hashable, but gain"):
        rlx.custom_op("cubic", X, gain=W)
    with pytest.raises(ValueError, match="ELEMENTWISE op's outputs"):
        op(common=jnp.sum, caps=ELEMENTWISE)(X)
    with pytest.raises(TypeError, match="gradient of the shape of each input"):
        jax.grad(lambda x: op(common=cube, vjp=lambda i, o, g: g[0])(x).sum())(X)
    with pytest.raises(ValueError, match="backend must be one of"):
        op(native={"cuda": PALLAS})
    with pytest.warns(UserWarning, match="replaced"):
        rlx.register_op("cubic", num_inputs=1, common=jnp.negative)
    assert_close(rlx.custom_op("cubic", X), -X)


def test_an_op_with_no_lowering_for_the_backend():
    f = op(native={"mosaic_tpu": PALLAS})
    rlx.legalize(f, X, backend="v5e")
    on_gpu = op(native={"triton": PALLAS})
    for refused in (
        lambda: rlx.legalize(on_gpu, X, backend="t4"),
        lambda: f(X),
        lambda: rlx.explain(f, X, device="h100"),
        lambda: rlx.legalize(f, X, backend="triton"),
        lambda: rlx.rewrite_for_backend(f, ["binary"])(X),
    ):
        with pytest.raises(rlx.LegalizeError, match=r"register_op\('op\d+', \.\.\., common="):
            refused()


def test_no_derivative_is_an_error_and_not_zeros():
    f = op(native={"xla_cpu": rlx.Native(cube)})
    with pytest.raises(TypeError, match=r"no derivative.*vjp="):
        jax.grad(lambda x: f(x).sum())(X)
    assert_close(jax.grad(lambda x: (f(jax.lax.stop_gradient(x)) * x).sum())(X), cube(X))


@pytest.mark.parametrize(
    ("caps", "kinds"),
    [
        (ELEMENTWISE, ["layer_norm"]),
        (rlx.OpCaps.FUSION_BOUNDARY, ["layer_norm", "custom"]),
        (ELEMENTWISE | rlx.OpCaps.FUSION_BOUNDARY, ["layer_norm", "custom"]),
        (rlx.OpCaps.NONE, ["layer_norm", "custom"]),
    ],
)
@pytest.mark.parametrize("interpret", [None, INTERPRETER])
def test_its_capabilities_decide_what_fuses(caps, kinds, interpret):
    def clipped(inputs, output, cotangent):
        return jnp.clip(cotangent, -0.5, 0.5), cotangent.sum((0, 1))

    snake = op(2, common=lambda x, w: x + jnp.tanh(x * w) ** 2, vjp=clipped, caps=caps)

    def f(x, w):
        return snake(rlx.layer_norm(x), w)

    report = rlx.explain(rlx.fuse(f), X, W, device="h100")
    assert [entry.kind for entry in report] == kinds
    assert "XLA runs" not in report[0].reason
    is_boundary = rlx.OpCaps.FUSION_BOUNDARY in caps
    assert ["FUSION_BOUNDARY" in miss.reason for miss in report.near_misses] == [True] * is_boundary
    with rlx.dispatch(interpret=interpret):
        assert_same_function(rlx.fuse(f), f, X, W)


@pytest.mark.parametrize("interpret", [None, INTERPRETER])
def test_an_epilogue_sees_its_own_types(interpret):
    f = op(2, common=lambda x, w: x * w[None, None] + x.dtype.itemsize, caps=ELEMENTWISE)

    def block(x, w):
        return f(rlx.layer_norm(x), w)

    args = X.astype(jnp.bfloat16), W.astype(jnp.bfloat16)
    with rlx.dispatch(interpret=interpret):
        (entry,) = rlx.explain(rlx.fuse(block), *args)
        assert "XLA runs" not in entry.reason
        assert_same_function(rlx.fuse(block), block, *args)
        assert_same_function(
            *(jax.vmap(g, (0, None)) for g in (rlx.fuse(block), block)), args[0][None], args[1]
        )


def test_a_backward_that_clips_is_neither_merged_nor_rewritten_away():
    f = op(common=cube, vjp=lambda inputs, output, g: jnp.clip(g, -0.5, 0.5))

    def twice(x):
        return f(x) + f(x)

    assert_same_function(rlx.fuse(twice), twice, X)
    assert_same_function(rlx.rewrite_for_backend(twice, ["binary", "custom_fn"]), twice, X)
    basic = rlx.rewrite_for_backend(twice, ["binary"])
    assert_close(basic(X), 2 * cube(X))
    with pytest.raises(TypeError, match="Rewrite the differentiated function"):
        jax.grad(lambda x: basic(x).sum())(X)


def test_regions():
    native = op(common=cube, native={"xla_cpu": rlx.Native(cube)}, caps=ELEMENTWISE)
    flip = op(common=lambda x: x[:, ::-1], caps=rlx.OpCaps.TRANSFORM)
    programs = {
        "elementwise_region": lambda x: native(jnp.tanh(native(x, gain=2.0)) + x) / 2,
        "custom": lambda x: native(jnp.tanh(x)),
        "transform_region": lambda x: rlx.resize_nearest_2x(flip(x[None])),
    }
    for kind, f in programs.items():
        assert [entry.kind for entry in rlx.explain(rlx.fuse(f), X)] == [kind]
        assert_same_function(rlx.fuse(f), f, X)


def test_a_nondeterministic_op_is_not_merged():
    for caps, calls in ((rlx.OpCaps.NONE, 1), (rlx.OpCaps.NONDETERMINISTIC, 2)):
        f = op(common=cube, caps=caps)
        assert len(rlx.explain(rlx.fuse(lambda x, f=f: f(x) - f(x)), X)) == calls


@pytest.mark.triton
@pytest.mark.interpreter
def test_the_tutorial():
    page = (Path(__file__).parents[1] / "docs" / "custom-kernels.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(blocks[0].splitlines()) <= 30
    names = {}
    exec("\n".join(blocks), names)
    x = X[0].astype(np.float64)
    with rlx.dispatch("force_native", interpret="triton"):
        got = jax.value_and_grad(lambda x: names["softsign"](x.repeat(32, 1)).sum())(X[0])
    assert_close(got, (32 * (x / (1 + abs(x))).sum(), 32 / (1 + abs(x)) ** 2), 1e-4)
