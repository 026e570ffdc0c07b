"""Serialised programs, and the persistent compilation cache."""

import os
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from support import assert_close, in_float64, like, normal, param, with_gradients

import rlx_jax as rlx
from rlx_jax.bench.specs import DIFFERENTIABLE, SPECS

PLATFORMS = ["cpu", "cuda", "tpu"]
WITHOUT_US = """
import pickle, sys
sys.modules["rlx_jax"] = None
import jax
jax.config.update("jax_disable_most_optimizations", True)
results = []
for blob, (cotangent, *operands) in pickle.load(sys.stdin.buffer):
    y, pull_back = jax.vjp(jax.export.deserialize(blob).call, *operands)
    results.append(jax.device_get((y, pull_back(cotangent))))
pickle.dump(results, sys.stdout.buffer)
"""
SOME = ["group_norm", "linear_cross_entropy"]
ALL_BUT_SPLATS = [kind for kind in DIFFERENTIABLE if "splat" not in kind]


def serialised(kind, symbolic, platforms):
    ours, operands = SPECS[kind].functions("small")[0], SPECS[kind].cases["small"].operands()
    batch = jax.export.symbolic_shape("b")
    types = [
        jax.ShapeDtypeStruct((*batch, *o.shape[1:]), o.dtype) if symbolic and o.ndim > 1 else o
        for o in operands
    ]
    blob = jax.export.export(jax.jit(ours), platforms=platforms)(*types).serialize(vjp_order=1)
    return blob, (like(jax.eval_shape(ours, *operands)), *operands)


@pytest.mark.parametrize(
    ("kinds", "symbolic", "platforms"),
    [
        pytest.param(SOME, False, ["cpu"], id="for a CPU"),
        pytest.param(
            SOME, False, PLATFORMS, marks=pytest.mark.interpreter, id="for every platform"
        ),
        # With a symbolic batch, every platform gets the common body.
        param(ALL_BUT_SPLATS, True, PLATFORMS, extended=True, id="symbolic"),
        param(["gaussian_splat_render"], True, PLATFORMS, extended=True, id="symbolic splats"),
    ],
)
def test_a_process_without_the_library_runs_and_differentiates_them(kinds, symbolic, platforms):
    jobs = [serialised(kind, symbolic, platforms) for kind in kinds]
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_US], input=pickle.dumps(jobs))
    for kind, (_, args), got in zip(kinds, jobs, pickle.loads(output), strict=True):
        case = SPECS[kind].cases["small"]
        want = in_float64(with_gradients(SPECS[kind].functions(case)[1]), *args)
        assert_close(got, want, case.tolerances.get("float32"))


def test_a_draw():
    key, logits = jax.random.PRNGKey(0), normal(6, 9)
    types = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 9"), "f4")
    f = jax.jit(lambda key, logits: rlx.sample(key, logits, top_k=4, top_p=0.9))
    exported = jax.export.export(f, platforms=PLATFORMS)(key, types)
    assert (jax.export.deserialize(exported.serialize()).call(key, logits) == f(key, logits)).all()


@pytest.mark.extended
def test_the_compilation_cache_hits_in_a_second_process(tmp_path):
    script = """
import jax, numpy as np, rlx_jax as rlx
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
def f(x):
    x = jax.nn.relu(jax.nn.standardize(x))
    return rlx.dot_product_attention(x, x, x, is_causal=True).sum()
jax.jit(jax.grad(rlx.fuse(f)))(np.ones((1, 300, 2, 8), "f4"))
print(events.count("cache_hits"), events.count("cache_misses"))
"""
    settings = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    runs = [subprocess.check_output([sys.executable, "-c", script], env=settings) for _ in range(2)]
    assert [run.split() for run in runs] == [[b"0", b"1"], [b"1", b"0"]]


def test_without_generated_code_only_what_pays_is_raised():
    def f(q, k):
        scores = jnp.einsum("qd,kd->qk", q, k)
        return jax.nn.softmax(jnp.where(jnp.tri(*scores.shape, dtype=bool), scores, -1e9)) @ k

    short, long = (jax.ShapeDtypeStruct((length, 8), "float32") for length in (64, 1024))
    with rlx.dispatch(exportable=True):
        assert rlx.explain(rlx.fuse(f), long, long).summary == {"attention": (1, 1)}
        report = rlx.explain(rlx.fuse(f), short, short)
    assert report.summary == {"attention": (0, 1)}
    assert "without the llvm backend" in report.near_misses[0].reason
