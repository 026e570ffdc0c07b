"""How plain code reaches the generated kernels, and what still holds once it has."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from guarded import guard_pages, needs_llvm
from jax import lax
from support import (
    assert_close,
    assert_same_function,
    backends_used,
    in_float64,
    like,
    normal,
    param,
    two_devices,
    with_gradients,
)

import rlx_jax as rlx

pytestmark = needs_llvm
W, B = normal(150, 231) / 12, normal(231)
BIAS_ACT = "fused_matmul_bias_act"


def entries(f, *args):
    return [(entry.kind, entry.role, entry.backend) for entry in rlx.explain(f, *args)]


def with_heads(x, w):
    y = jnp.einsum("tab,abhd->thd", x.reshape(-1, 10, 15), w.reshape(10, 15, 11, 21))
    return y + B.reshape(11, 21)


SPELLINGS = {
    "plain": ("matmul", lambda x, w: x @ w, W),
    "tied embeddings": ("matmul", lambda x, w: x @ w.T, W.T.copy()),
    "einsum": (BIAS_ACT, lambda x, w: jnp.tanh(jnp.einsum("ti,oi->to", x, w)), W.T.copy()),
    "weights on the left": ("matmul", lambda x, w: jax.vmap(lambda row: w @ row)(x), W.T.copy()),
    "heads": (BIAS_ACT, with_heads, W),
    "a sum": ("fused_matmul_residual", lambda x, w: x @ w + jnp.cos(x[:, :1] * B), W),
    "narrow weights": ("matmul", lambda x, w: x @ w.astype(x.dtype), W.astype(jnp.bfloat16)),
}


@pytest.mark.parametrize("rows", [param(1, extended=True), 3, param(230, extended=True)])
@pytest.mark.parametrize("name", SPELLINGS)
def test_products_read_their_weights_as_they_are_stored(name, rows):
    (kind, f, w), x = SPELLINGS[name], normal(rows, 150)
    kind = BIAS_ACT if (name, rows) == ("a sum", 1) else kind
    fused = with_gradients(rlx.fuse(f))
    args = like(jax.eval_shape(f, x, w)), x, w
    assert entries(fused, *args) == [(kind, "forward", "llvm"), (kind, "backward", "llvm")]
    with guard_pages():
        assert_close(jax.jit(fused)(*args), in_float64(with_gradients(f), *args))
    program = rlx.jit(f).lower(x, w).compile()
    assert program.memory_analysis().temp_size_in_bytes < w.size * 2 or rows > 16


def test_small_products_and_other_devices_are_left_to_xla():
    assert not rlx.explain(rlx.fuse(jnp.matmul), normal(3, 20), normal(20, 30))
    (entry,) = rlx.explain(rlx.fused_matmul_bias_act, normal(3, 20), normal(20, 30))
    assert (entry.backend, "XLA is as fast" in entry.reason) == ("common", True)
    f, x = rlx.jit(lambda x, w: jnp.tanh(x @ w.T).sum()), normal(200, 150)
    assert [entry.backend for entry in rlx.explain(jax.grad(f), x, W.T)] == ["llvm"] * 2
    assert not rlx.explain(jax.grad(f), x, W.T, device="h100")


def test_inside_loops():
    def layer(x, w):
        y = jax.nn.standardize(jax.nn.relu(x @ w)) @ w.T
        return y, y.sum()

    def f(x, ws):
        x = lax.scan(layer, x, ws)[0]
        return lax.while_loop(
            lambda c: c[0] < 2, lambda c: (c[0] + 1, layer(c[1], ws[0])[0]), (0, x)
        )[1]

    args = normal(2, 150), np.stack([W, -W])
    each = [(kind, "forward", "llvm") for kind in (BIAS_ACT, "layer_norm", "matmul")]
    assert entries(rlx.fuse(f), *args) == each * 2
    assert_close(rlx.jit(f)(*args), in_float64(f, *args))


def test_a_cache_is_read_where_it_lies():
    def step(query, keys, values, position):
        return jax.nn.dot_product_attention(query, keys, values, mask=jnp.arange(2000) <= position)

    args = normal(1, 1, 6, 32), normal(1, 2000, 2, 32), normal(1, 2000, 2, 32, seed=1), 700
    program = rlx.jit(step).lower(*args).compile()
    assert program.memory_analysis().temp_size_in_bytes < args[1].nbytes / 2
    assert_close(program(*args), jax.jit(step)(*args))


def mlp(w, x):
    return (jax.nn.silu(x @ w + B) @ w.T + x) @ w


@pytest.mark.parametrize(
    ("policy", "forwards"),
    [("nothing_saveable", 5), ("dots_saveable", 3), ("dots_with_no_batch_dims_saveable", 3)],
)
def test_checkpoint_policies_save_what_they_would_in_plain_code(policy, forwards):
    def saving(f):
        inner = jax.checkpoint(f, policy=getattr(jax.checkpoint_policies, policy))
        return lambda *args: inner(*args).sum()

    def saved_shapes(f):
        leaves = jax.tree.leaves(jax.eval_shape(lambda *a: jax.vjp(saving(f), *a)[1], *args))
        return sorted(leaf.shape for leaf in leaves if leaf.ndim == 2 and len(leaf) == 20)

    args = W, normal(20, 150)
    used = backends_used(jax.grad(saving(rlx.fuse(mlp))), *args)
    assert used.count(("forward", "llvm")) == forwards
    assert len(saved_shapes(rlx.fuse(mlp))) == len(saved_shapes(mlp))
    assert_close(
        jax.jit(jax.grad(saving(rlx.fuse(mlp))))(*args), in_float64(jax.grad(saving(mlp)), *args)
    )


def energy(f):
    return lambda w, x: jnp.sin(f(w, x)).sum()


TRANSFORMS = {
    "a gradient for each sample": lambda f: jax.vmap(jax.grad(energy(f)), (None, 0)),
    "an ensemble": lambda f: (
        lambda w, x: jax.vmap(jax.grad(energy(f)), (0, None))(jnp.stack([w, -w]), x)
    ),
    "hessian": lambda f: lambda w, x: jax.jvp(lambda w: jax.grad(energy(f))(w, x), (w,), (w,))[1],
    "transpose": lambda f: (
        lambda w, x: jax.linear_transpose(jax.linearize(functools.partial(f, w), x)[1], x)(x @ w)
    ),
}
USUAL_TRANSFORMS = ("a gradient for each sample", "hessian")


@pytest.mark.parametrize("name", [param(n, extended=n not in USUAL_TRANSFORMS) for n in TRANSFORMS])
def test_transforms(name):
    args, transform = (W, normal(3, 6, 150)), TRANSFORMS[name]
    assert ("backward", "llvm") in backends_used(transform(rlx.fuse(mlp)), *args)
    assert_close(jax.jit(transform(rlx.fuse(mlp)))(*args), in_float64(transform(mlp), *args), 1e-4)


@pytest.mark.parametrize("where", ["explicit", "shard_map"])
def test_each_device_runs_its_own_shard(where):
    specs = jax.P(), jax.P("data")
    f = jax.shard_map(mlp, in_specs=specs, out_specs=specs[1]) if where == "shard_map" else mlp
    args = W, normal(40, 150)
    want = in_float64(jax.grad(energy(mlp), (0, 1)), *args)
    with jax.set_mesh(two_devices()):
        args, step = jax.device_put(args, specs), jax.jit(jax.grad(energy(rlx.fuse(f)), (0, 1)))
        assert [backend for _, backend in backends_used(step, *args)] == ["llvm"] * 6
        assert_close(step(*args), want, 1e-4)


def test_an_epilogue_and_its_derivative_run_in_the_kernels():
    def f(x, side, w):
        y = jax.nn.standardize(x)
        return jax.nn.gelu(y * side, approximate=False) * lax.stop_gradient(y) + jnp.tanh(y * w)

    args = normal(40, 75), normal(40, 75, seed=1), normal(75)
    report = rlx.explain(with_gradients(rlx.fuse(f)), args[0], *args)
    assert [(e.backend, "XLA" in e.reason) for e in report] == [("llvm", False)] * 2
    with guard_pages():
        assert_same_function(rlx.fuse(f), f, *args)


def test_a_step_that_cannot_be_generated_is_left_to_xla():
    def f(x):
        return jnp.sin(jax.nn.standardize(x)) * x

    report = rlx.explain(with_gradients(rlx.fuse(f)), x := normal(5, 75), x)
    assert "XLA runs the epilogue, as the kernel has no sin" in report[0].reason
    assert "XLA differentiates the epilogue" in report[1].reason
    assert_same_function(rlx.fuse(f), f, x)
