"""Random calls under random transforms, many threads, and many shapes.

`RLX_STRESS=N` draws N calls for every kernel and backend.
"""

import os
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import references
from support import (
    CPU_NATIVE,
    INTERPRETER,
    assert_close,
    assert_close_overall,
    in_float64,
    like,
    normal,
    on_backend,
    param,
    widen,
    with_gradients,
)

import rlx_jax as rlx
from rlx_jax.bench.case import SPLAT_TOLERANCES, Draw
from rlx_jax.bench.specs import DIFFERENTIABLE, SPECS

ROUNDS = int(os.environ.get("RLX_STRESS", "0"))


def _mapped(index):
    def transform(f):
        def run(*operands):
            def one(varied):
                rest = list(operands)
                rest[index] = varied
                return f(*rest)

            return jax.vmap(one)(jnp.stack([operands[index], operands[index] / 2]))

        return run

    return transform


TRANSFORMS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap of data": _mapped(0),
    "vmap of the last operand": _mapped(-1),
    "scan": lambda f: lambda x, *o: jax.lax.map(lambda x: f(x, *o), jnp.stack([x, -x])),
    "jvp": lambda f: lambda *o: jax.jvp(f, o, o)[1],
    "fuse": rlx.fuse,
}
USUAL = [("reduce", "common"), ("rms_norm", "xla_cpu"), ("layer_norm", "xla_cpu")]


def draws():
    pairs = [
        (kind, backend)
        for kind, spec in DIFFERENTIABLE.items()
        for backend in ("common", *spec.kernel.backends())
        if backend != "cudnn"
    ]
    if ROUNDS:
        return [(*pair, seed) for seed in range(ROUNDS) for pair in pairs]
    return [
        param(kind, backend, 0, extended=(kind, backend) not in USUAL)
        for kind, backend in pairs
        if not SPECS[kind].compiles_slowly and backend != "mosaic_gpu"
    ]


@pytest.mark.parametrize(("kind", "backend", "seed"), draws())
def test_a_random_call(kind, backend, seed):
    draw = Draw(seed, zlib.crc32(f"{kind} {backend}".encode()))
    spec = SPECS[kind]
    case, names = spec.random_case(draw), [draw.one_of(list(TRANSFORMS)) for _ in range(2)]
    # A tangent along the operands may nearly cancel, and so may the terms of a splat's gradient.
    is_exact = "jvp" in names or case.tolerances is SPLAT_TOLERANCES
    dtype = "float32" if is_exact else draw.one_of(["float32", "bfloat16", "float16"])
    given = case.operands(dtype)
    print(names, dtype, case.shapes, case.options)

    def transformed(f, skipped=None):
        run = case.without_absent(f)
        for name in names:
            run = run if name == skipped else TRANSFORMS[name](run)
        return run

    ours, reference = spec.functions(case)
    ours, reference = transformed(ours), transformed(reference, "fuse")
    operands = [operand for operand in given if operand is not None]
    args = like(jax.eval_shape(ours, *operands)), *operands
    with on_backend(backend):
        got = jax.jit(with_gradients(ours))(*args)
    flat = [
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(widen(results))])
        for results in (got, in_float64(with_gradients(reference), *args))
    ]
    assert_close_overall(*flat, {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}[dtype])


@pytest.mark.parametrize("third", ["xla_cpu", INTERPRETER])
def test_eight_threads_with_their_own_policies(third):
    settings = [
        ({"policy": "force_common"}, "common"),
        ({"policy": "force_native"}, CPU_NATIVE),
        ({"exportable": True} if third == "xla_cpu" else {"interpret": third}, third),
        ({"force_common": "rms_norm"}, "common"),
    ] * 2
    tags = {backend: number for number, (_, backend) in enumerate(settings[:3])}
    natives = {name: rlx.Native(lambda x, n=n: x * 0 + n) for name, n in tags.items() if n}
    rlx.register_op(f"tag_{third}", num_inputs=1, common=lambda x: x * 0, native=natives)
    f = rlx.jit(lambda x: (rlx.rms_norm(x), rlx.custom_op(f"tag_{third}", x)))
    start = threading.Barrier(len(settings))

    def work(options, backend):
        tag = tags[CPU_NATIVE if "force_common" in options else backend]
        with rlx.dispatch(**options), jax.default_device(jax.devices("cpu")[0]):
            start.wait()
            for rows in (1, 2, 3) * 5:
                y, seen = f(x := normal(rows, 8))
                assert_close(y, references.rms_norm(widen(x)))
                assert (seen == tag).all()
                assert rlx.explain(f, x)[0].backend == backend

    with ThreadPoolExecutor(len(settings)) as pool:
        list(pool.map(work, *zip(*settings, strict=True)))


@pytest.mark.extended
def test_eager_calls_over_changing_shapes_keep_our_caches_bounded():
    for number in range(10_000):
        size = number // 17  # More distinct calls than the cache of eager programs holds.
        x, epsilon = np.ones((size // 50 + 1, size % 50 + 1), "f4"), 1.0 + size
        assert np.asarray(rlx.rms_norm(x, epsilon=epsilon))[0, 0] == pytest.approx(
            (1 + epsilon) ** -0.5
        )

    modules = [module for name, module in sys.modules.items() if name.startswith("rlx_jax.")]
    for cached in {v for m in modules for v in vars(m).values() if hasattr(type(v), "cache_info")}:
        info = cached.cache_info()
        assert info.currsize <= (info.maxsize or 300), cached
