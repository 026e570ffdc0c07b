"""Any elementwise chain runs inside the kernel beside it, and keeps its values and gradients."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from support import (
    assert_close,
    assert_same_function,
    in_float64,
    like,
    native_calls,
    normal,
    on_backend,
    param,
    primitives_of,
    run_once,
    two_devices,
    with_gradients,
)

import rlx_jax as rlx

SHAPE = (2, 5, 3, 38)  # No side is a multiple of a vector or a tile.
X, SIDE, VECTOR = normal(*SHAPE), normal(*SHAPE, seed=1), normal(38, seed=2)
MATRIX, FILTER = normal(38, 38) / 6, normal(3, 3, 38, 38) / 18

rlx.register_op(
    "clipped_softsign",
    num_inputs=1,
    common=lambda x: x / (1 + abs(x)),
    vjp=lambda inputs, y, dy: jnp.clip(dy, -0.5, 0.5) * (1 - abs(y)) ** 2,  # It is not linear.
    caps=rlx.OpCaps.ELEMENTWISE,
)

CHAINS = {
    "quick-GELU": lambda y, side, vector: y * nn.sigmoid(1.702 * y),
    "squared ReLU": lambda y, side, vector: nn.relu(y) ** 2,
    "GeGLU": lambda y, side, vector: nn.gelu(y) * side,
    "Mish": lambda y, side, vector: nn.mish(y),
    "linear": lambda y, side, vector: 0.5 * y - side,
    "NaN at 0": lambda y, side, vector: jnp.tanh(y / lax.stop_gradient(abs(y)) * y),
    "custom op": lambda y, side, vector: rlx.custom_op("clipped_softsign", y) * 3,
    "everything": lambda y, side, vector: (
        rlx.custom_op("clipped_softsign", jnp.tanh(y) * vector) * lax.stop_gradient(y) * side
    ),
}


def conv(x, kernel):
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


# Name: (its kind, its function, its weight).
HOSTS = {
    "matmul": ("fused_matmul_bias_act", lambda x, w: x @ w, MATRIX),
    "matmul with tanh": (
        "fused_matmul_bias_act",
        lambda x, w: rlx.fused_matmul_bias_act(x, w, activation="tanh"),
        MATRIX,
    ),
    "convolution": ("fused_conv_bias_act", conv, FILTER),
    "rms_norm": ("rms_norm", rlx.rms_norm, VECTOR),
    "group_norm": ("group_norm", lambda x, w: rlx.group_norm(x, w, num_groups=2), VECTOR),
    "residual norm": ("fused_residual_ln", lambda x, y: rlx.residual_layer_norm(x, y)[0], SIDE * 2),
    "ada_layer_norm": (
        "ada_layer_norm",
        lambda x, w: rlx.ada_layer_norm(x, w, w),
        normal(2, 1, 1, 38),
    ),
    "swiglu": ("fused_swiglu", rlx.swiglu, SIDE * 2),
}
# The backends that run a host's epilogue inside their kernel.
INLINING = dict.fromkeys(HOSTS, ("llvm", "triton", "mosaic_tpu")) | {
    "matmul": ("llvm", "triton"),
    "matmul with tanh": ("llvm", "triton"),
    "swiglu": ("llvm", "triton"),
    "convolution": ("llvm",),
}
AROUND = {"convolution": "xla_cpu", "group_norm": "xla_cpu"}


def program(host, chain, dtype="float32"):
    _, f, weight = HOSTS[host]
    args = [array.astype(jnp.dtype(dtype)) for array in (X, weight, SIDE, VECTOR)]
    return lambda x, w, side, vector: CHAINS[chain](f(x, w), side, vector), args


def assert_same_as_unfused(f, args, backend):
    """The unfused program runs on the common bodies, which are held to float64 elsewhere."""

    def fused(*args):
        with on_backend(backend):
            return rlx.fuse(f)(*args)

    def unfused(*args):
        with on_backend("common"):
            return f(*args)

    assert_same_function(fused, unfused, *args)


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("host", HOSTS)
def test_nothing_is_left_outside_the_kernel(host, chain):
    f, args = program(host, chain)
    # Group norm stops where a side input comes in, since its backward could not go further.
    is_cut = host == "group_norm" and chain in ("GeGLU", "linear")
    left = primitives_of(rlx.fuse(f), *args) - {"reshape", "squeeze", "broadcast_in_dim"}
    assert f"rlx_{HOSTS[host][0]}" in left
    assert (len(left) > 1) == is_cut


def combinations():
    for host in HOSTS:
        for backend in ("common", AROUND.get(host), *INLINING[host]):
            for chain in CHAINS if backend else ():
                usual = {"group_norm": "custom op", "swiglu": "GeGLU"}.get(host, "everything")
                is_usual = chain == usual or (host, backend) == ("matmul", "llvm")
                is_usual |= (host, chain) == ("group_norm", "NaN at 0") and backend != "common"
                is_usual &= backend != "common" or host in ("matmul", "residual norm")
                yield param(host, chain, backend, extended=not is_usual)


@pytest.mark.parametrize(("host", "chain", "backend"), list(combinations()))
def test_values_and_gradients(host, chain, backend):
    f, args = program(host, chain)
    with on_backend(backend):
        entry = rlx.explain(rlx.fuse(f), *args)[0]
    if backend in INLINING[host]:
        is_left = (host, chain) == ("swiglu", "everything")  # Its kernels read no vector.
        assert (entry.backend, "XLA runs" in entry.reason) == (backend, is_left)
    assert_same_as_unfused(f, args, backend)


@pytest.mark.parametrize("host", [host for host in HOSTS if INLINING[host]])
def test_on_a_cpu_the_backward_runs_a_custom_op_inside_too(host):
    f, args = program(host, "custom op")
    with on_backend("llvm"):
        report = rlx.explain(jax.grad(lambda *a: rlx.fuse(f)(*a).sum()), *args)
    assert [(e.role, e.backend, "XLA" in e.reason) for e in report] == [
        ("forward", "llvm", False),
        ("backward", "llvm", False),
    ]


@pytest.mark.parametrize(
    ("host", "backend"), [(h, b) for h in HOSTS for b in INLINING[h] if b != "llvm"]
)
def test_it_lowers_for_its_device(host, backend):
    f, args = program(host, "custom op" if host == "group_norm" else "everything", "bfloat16")
    assert native_calls(backend, rlx.fuse(f), *args) >= 1
    if not host.startswith("matmul"):  # A matmul's backward is XLA's on these.
        assert native_calls(backend, with_gradients(rlx.fuse(f)), args[0], *args) >= 2


@pytest.mark.parametrize("host", ["matmul", "swiglu"])
def test_bfloat16_with_a_cast_at_the_end(host):
    f, args = program(host, "GeGLU", "bfloat16")
    assert_same_as_unfused(lambda *a: f(*a).astype("float16") * 2, args, "llvm")


@pytest.mark.parametrize("backend", ["common", "llvm", "xla_cpu", "triton", "mosaic_gpu"])
def test_a_prologue_and_an_epilogue_together(backend):
    def f(x, w, side, vector):
        y = rlx.layer_norm(CHAINS["everything"](x, side, vector), w)
        return jnp.tanh(y * side) * w

    args = X[0, 0], -VECTOR, SIDE[0, 0], VECTOR
    assert primitives_of(rlx.fuse(f), *args) == {"rlx_layer_norm"}
    with on_backend(backend):
        (entry,) = rlx.explain(rlx.fuse(f), *args)
    assert ("XLA runs the prologue" in entry.reason) == (backend in ("triton", "mosaic_gpu"))
    assert_same_as_unfused(f, args, backend)


@pytest.mark.parametrize("backend", ["llvm", "xla_cpu"])
def test_the_gradient_of_a_side_input_alone(backend):
    def loss(side, x):
        return jnp.sin(rlx.rms_norm(jnp.tanh(x) * side)).sum()

    with on_backend(backend):
        got = run_once(jax.grad(rlx.fuse(loss)), VECTOR, X)
    assert_close(got, in_float64(jax.grad(loss), VECTOR, X), 1e-4)


@pytest.mark.parametrize("backend", ["common", "llvm", "triton"])
@pytest.mark.parametrize("chain", ["quick-GELU", "custom op"])
def test_a_gate_takes_any_activation(chain, backend):
    def f(x, residual):
        a, b = jnp.split(x, 2, -1)
        return CHAINS[chain](a, None, None) * b + residual

    args = X, SIDE[..., :19]
    with on_backend(backend):
        (entry,) = rlx.explain(rlx.fuse(f), *args)
    assert (entry.kind, entry.backend) == ("elementwise_region", backend)
    assert primitives_of(rlx.fuse(f), *args) == {"split", "rlx_elementwise_region"}
    assert_same_as_unfused(f, args, backend)


@pytest.mark.parametrize(
    ("step", "lacking"),
    [(jnp.sin, "sin"), (lambda y: lax.div(y.astype("i4"), 2) * y, "div of int32")],
)
def test_a_step_that_the_backend_lacks_is_left_to_xla_and_named(step, lacking):
    def f(x, w):
        return step(x @ w)

    with on_backend("llvm"):
        (entry,) = rlx.explain(rlx.fuse(f), X, MATRIX)
    assert f"XLA runs the epilogue, as the kernel has no {lacking}" in entry.reason
    assert_same_as_unfused(f, (X, MATRIX), "llvm")


def test_a_linear_chain_saves_nothing_for_its_backward():
    def outputs(chain):
        f, args = program("matmul", chain)
        with on_backend("llvm"):
            jaxpr = jax.make_jaxpr(with_gradients(rlx.fuse(f)))(X, *args)
        return next(len(eqn.outvars) for eqn in jaxpr.eqns if "call" in eqn.params)

    assert (outputs("linear"), outputs("GeGLU")) == (1, 2)


def test_a_sum_that_is_read_before_the_chain_ends_stays_right():
    def f(x, y):
        normed, total = rlx.residual_rms_norm(x, y)
        return jnp.tanh(normed) * total.cumsum(-1), total

    assert len(rlx.explain(rlx.fuse(f), X, SIDE)) == 1
    assert_same_function(rlx.fuse(f), f, X, SIDE)


def _mapped_weights(f):
    return lambda x, w, side, v: jax.vmap(f, (None, 0, None, 0))(
        x, jnp.stack([w, -w]), side, jnp.stack([v, v])
    )


TRANSFORMS = {
    "vmap of data": lambda f: jax.vmap(f, (0, None, 0, None)),
    "vmap of weights": _mapped_weights,
    "second order": lambda f: lambda *a: jax.jvp(f, a, a)[1],
    "dots_saveable": lambda f: jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable),
    "dots_saveable of vmap": lambda f: TRANSFORMS["dots_saveable"](_mapped_weights(f)),
    "fused again": rlx.fuse,
    "decomposed": lambda f: rlx.rewrite_for_backend(f, [k for k in rlx.OpKind if not k.is_fused]),
}


@pytest.mark.parametrize(
    ("host", "name"),
    [
        param(host, name, extended=host != "matmul")
        for host in HOSTS
        for name in TRANSFORMS
        if host != "ada_layer_norm" or name != "vmap of data"
        if host not in ("residual norm", "swiglu", "convolution") or name != "vmap of data"
    ],
)
def test_transforms(host, name):
    _, g, weight = HOSTS[host]

    def f(x, w, side, vector):
        return jnp.tanh(g(x, w) * side) * vector

    def fused(*args):
        with on_backend("llvm"):
            return rlx.fuse(f)(*args)

    plain = f if name == "fused again" else TRANSFORMS[name](f)
    # Where tanh saturates, its second derivative in float32 is off by 1e-4 in plain code too.
    assert_same_function(TRANSFORMS[name](fused), plain, X, weight, SIDE / 4, VECTOR)


@pytest.mark.parametrize("how", ["explicit", "shard_map"])
@pytest.mark.parametrize(
    ("host", "backend"), [("matmul", "llvm"), ("matmul", "common"), ("rms_norm", "llvm")]
)
def test_on_a_mesh(host, backend, how):
    """On the common path a matmul's chain is differentiated in the user's own, sharded, trace."""
    _, g, weight = HOSTS[host]

    def f(x, w, side, vector):
        y = g(jnp.tanh(x), w)
        return jnp.where(y > 0.5, 0.5, jnp.where(y < 0, vector, y * side)) * 2

    args = like(X), X, weight, SIDE, VECTOR
    want = run_once(with_gradients(f), *args)
    specs = [jax.P("data") if array.ndim == 4 else jax.P() for array in args]
    policy = jax.checkpoint_policies.dots_saveable
    fused = jax.checkpoint(rlx.fuse(rlx.fuse(f)), policy=policy)
    if how == "shard_map":
        fused = jax.shard_map(fused, in_specs=tuple(specs[1:]), out_specs=specs[0])
    with jax.set_mesh(two_devices()), on_backend(backend):
        placed = jax.device_put(list(args), specs)
        report = rlx.explain(fused, *placed[1:])
        assert [entry.backend for entry in report] == [backend]
        assert "epilogue" in report.fusions[0].reason
        got = run_once(with_gradients(fused), *placed)
    assert_close(jax.tree.map(np.asarray, got), want, 1e-4)


def solve(x):
    """Reverse mode cannot go through this, as through a fixed-point solver."""
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, jnp.tanh(c[1])), (0, x))[1]


WITHOUT_GRADIENT = {
    "the matmul": lambda x, s: (x - lax.stop_gradient(s @ MATRIX)) ** 2,
    "a compared matmul": lambda x, s: jnp.where(s @ MATRIX > 0, x, 0),
    "a matmul's side": lambda x, s: jnp.tanh(x @ MATRIX) * lax.stop_gradient(s),
    "a norm with a prologue": lambda x, s: jnp.floor(rlx.rms_norm(jnp.tanh(s))) * x,
    "a residual norm": lambda x, s: (
        operator.mul(*lax.stop_gradient(rlx.residual_rms_norm(s, x))) * x
    ),
    "a norm's side": lambda x, s: rlx.rms_norm(x) * jnp.sign(s),
    "a prologue's side": lambda x, s: rlx.rms_norm(x * lax.stop_gradient(s)),
    "a prologue's first input": lambda x, s: rlx.rms_norm(jnp.floor(s) * x),
    "a gate": lambda x, s: nn.sigmoid(x) * lax.stop_gradient(s),
    "a region": lambda x, s: rlx.custom_op("clipped_softsign", x) + (s > 0),
}


@pytest.mark.parametrize("name", WITHOUT_GRADIENT)
def test_what_plain_code_does_not_differentiate_is_not_differentiated(name):
    def plain(x):
        return WITHOUT_GRADIENT[name](x, solve(x))

    assert_same_function(rlx.fuse(plain), plain, X)
    assert_same_function(
        *(jax.grad(lambda x, g=g: jnp.sin(g(x)).sum()) for g in (rlx.fuse(plain), plain)), X[0, 0]
    )


rlx.register_op("solve", num_inputs=1, common=solve, caps=rlx.OpCaps.ELEMENTWISE)
rlx.register_op(
    "snake", num_inputs=2, common=lambda x, a: x + jnp.tanh(a * x), caps=rlx.OpCaps.ELEMENTWISE
)


@pytest.mark.parametrize("policy", ["force_common", "prefer_native"])
@pytest.mark.parametrize(
    "f",
    [
        pytest.param(lambda x: rlx.rms_norm(x * rlx.custom_op("solve", SIDE)), id="prologue"),
        pytest.param(lambda s: s * rlx.custom_op("solve", rlx.rms_norm(SIDE)), id="epilogue"),
    ],
)
def test_a_custom_op_is_differentiated_only_if_asked(f, policy):
    with rlx.dispatch(policy):
        assert len(rlx.explain(rlx.fuse(f), X)) == 1
        assert_same_function(rlx.fuse(f), f, X)


@pytest.mark.parametrize(
    "weight",
    [VECTOR, VECTOR[None], np.float32(0.5), SIDE[..., :1]],
    ids=lambda weight: str(weight.shape),
)
def test_a_custom_op_gets_its_operands_in_their_own_shapes(weight):
    def f(x, a):
        return rlx.custom_op("snake", x @ MATRIX, a)

    assert_same_function(rlx.fuse(f), f, X, weight)
    assert_same_function(*(jax.vmap(g, (0, None)) for g in (rlx.fuse(f), f)), X[None], weight)
    if weight.size == len(VECTOR):  # No slice is needed to undo a broadcast.
        kinds = [kind for kind in rlx.OpKind if kind not in ("narrow", "pad") and not kind.is_fused]
        jax.eval_shape(rlx.rewrite_for_backend(with_gradients(rlx.fuse(f)), kinds), X, X, weight)


def test_a_product_with_a_test_is_a_select_as_under_jit():
    def f(x):
        y = x @ np.ones((1, 3), "f4")
        return y * (y > 0)

    x = np.float32([[-np.inf], [2]])
    with on_backend("llvm"):
        assert primitives_of(rlx.fuse(f), x) == {"rlx_fused_matmul_bias_act"}
        np.testing.assert_array_equal(run_once(rlx.fuse(f), x), [[0] * 3, [2] * 3])
