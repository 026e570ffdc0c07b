import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import CPU_NATIVE, backends_used, normal

import rlx_jax as rlx
from rlx_jax import DispatchConfig, OpKind

X = normal(4, 8)


@pytest.mark.parametrize(
    ("kind", "claim", "config", "expected"),
    [
        ("rms_norm", ["rms_norm"], DispatchConfig(), False),
        ("rms_norm", ["matmul"], DispatchConfig(), True),
        ("rms_norm", [], DispatchConfig(), False),
        ("rms_norm", ["rms_norm"], DispatchConfig("force_common"), True),
        ("rms_norm", [], DispatchConfig("force_common"), True),
        ("rms_norm", ["matmul"], DispatchConfig("force_native"), False),
        ("rms_norm", [], DispatchConfig("force_native", force_common=["rms_norm"]), True),
        ("rms_norm", ["matmul"], DispatchConfig("force_common", force_native="rms_norm"), False),
        ("rms_norm", ["matmul"], DispatchConfig("prefer_native", "rms_norm", "rms_norm"), False),
        ("matmul", ["rms_norm"], DispatchConfig("force_common", force_common=["matmul"]), False),
    ],
)
def test_should_lower_to_common(kind, claim, config, expected):
    assert rlx.should_lower_to_common(kind, claim, config) is expected


def test_registered_logical_kernels():
    expected = {"layer_norm", "group_norm", "rms_norm", "resize_nearest_2x"}
    assert set(rlx.registered_logical_kernels()) >= expected | {"rope", "fused_swiglu"}
    assert "matmul" not in rlx.registered_logical_kernels()


def test_logical_kinds_in_graph():
    def f(x):
        x = jax.lax.map(jax.jit(rlx.rms_norm), x @ x.T)
        return rlx.group_norm(rlx.rms_norm(rlx.layer_norm(x)), num_groups=2)

    jaxpr = jax.make_jaxpr(f)(X)
    assert rlx.logical_kinds_in_graph(jaxpr, ["group_norm"], DispatchConfig()) == [
        "rms_norm",
        "layer_norm",
    ]
    assert rlx.logical_kinds_in_graph(jaxpr.jaxpr, [], DispatchConfig()) == []


@pytest.mark.parametrize(
    ("first", "second", "policy"),
    [
        ("", "", "prefer_native"),
        ("common", "native", "force_common"),
        ("force_common", "", "force_common"),
        ("", "ForceCommon", "force_common"),
        ("native", "", "force_native"),
        ("", "force_native", "force_native"),
        ("ForceNative", "common", "force_native"),
        ("prefer_native", "common", "prefer_native"),
        ("PreferNative", "", "prefer_native"),
    ],
)
def test_environment(monkeypatch, first, second, policy):
    monkeypatch.setenv("KERNEL_DISPATCH", first)
    monkeypatch.setenv("RLX_KERNEL_DISPATCH", second)
    assert DispatchConfig.from_env() == DispatchConfig(policy)


def test_a_misspelt_variable_warns(monkeypatch):
    monkeypatch.setenv("RLX_KERNEL_DISPATCH", "comon")
    with pytest.warns(UserWarning, match="RLX_KERNEL_DISPATCH='comon'"):
        assert DispatchConfig.from_env().policy == "prefer_native"


def test_a_new_process_follows_the_environment_and_imports_little():
    program = (
        "import sys, rlx_jax as rlx; rlx.rms_norm([1.0, 2.0]);"
        "print([m for m in ('flax', 'matplotlib', 'jax.experimental.pallas') if m in sys.modules])"
    )
    environment = os.environ | {"KERNEL_DISPATCH": "common", "RLX_DISPATCH_REPORT": "1"}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True
    )
    assert done.stdout.strip() == "[]"
    assert "rlx: rms_norm forward f32[2]: common (force_common is set)" in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "fastest"}, "'fastest'"),
        ({"force_common": ["rmsnorm"]}, "Did you mean 'rms_norm'"),
        ({"interpret": True}, "interpret must be None or one of"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message), rlx.dispatch(**options):
        pass


@pytest.fixture
def lowered(monkeypatch, capsys):
    """The backends lowered to since the last look."""
    monkeypatch.setenv("RLX_DISPATCH_REPORT", "1")
    return lambda: [line.split(": ")[2].split()[0] for line in capsys.readouterr().err.splitlines()]


@pytest.mark.parametrize(
    ("options", "backend"), [({"exportable": True}, "xla_cpu"), ({"interpret": "triton"}, "triton")]
)
def test_a_jitted_function_follows_the_policy(options, backend, lowered):
    f = jax.jit(lambda x: jax.jit(rlx.rms_norm, inline=False)(x[:3]))
    f(X)
    with rlx.dispatch("force_common"):
        f(X)
        with rlx.dispatch("prefer_native", **options):
            f(X)
        f(X)
    f(X)
    assert lowered() == [CPU_NATIVE, "common", backend]


def test_a_backward_traced_later_keeps_its_forwards_policy(lowered):
    with rlx.dispatch("force_common"):
        y, pull_back = jax.vjp(lambda x: rlx.rms_norm(x, epsilon=0.123), X)
    pull_back(y)
    assert lowered() == ["common", "common"]


def test_overrides_and_nesting():
    def f(x):
        return rlx.layer_norm(rlx.rms_norm(x))

    with rlx.dispatch(DispatchConfig("force_common", force_native=[OpKind.LAYER_NORM])):
        assert [e.path for e in rlx.explain(f, X)] == ["common", "native"]
        with rlx.dispatch(force_native="rms_norm"):
            assert [e.path for e in rlx.explain(f, X)] == ["native", "common"]


@pytest.mark.parametrize("interpret", [None, "mosaic_tpu"])
def test_a_backward_can_be_forced_apart(interpret):
    def loss(x):
        return (rlx.layer_norm(x) * X[::-1]).sum()

    want = jax.grad(loss)(X)
    with rlx.dispatch(force_common=["layer_norm_backward_input"], interpret=interpret):
        assert backends_used(jax.grad(loss), X) == [
            ("forward", interpret or CPU_NATIVE),
            ("backward", "common"),
        ]
        np.testing.assert_allclose(jax.grad(loss)(X), want, atol=1e-5)


def test_force_native_raises_instead_of_falling_back():
    with jax.enable_x64(True), rlx.dispatch("force_native"):
        with pytest.raises(rlx.LegalizeError, match=r"xla_cpu: takes .* not float64") as raised:
            rlx.rms_norm(jnp.ones(4, "float64"))
        assert [kind for _, kind in raised.value.offenders] == ["rms_norm"]


@pytest.mark.skipif(
    sys.platform != "linux" or jax.__version_info__ > (0, 12, 2), reason="llvm may decline here"
)
def test_llvm_runs_on_every_jax_that_we_know():
    """Or all its tests would be skipped unnoticed."""
    assert rlx.explain(rlx.rms_norm, X)[0].backend == "llvm"


@pytest.mark.triton
def test_threads_keep_their_own_policies():
    f, settings = jax.jit(rlx.rms_norm), ["triton", "mosaic_tpu", "mosaic_gpu", None]
    together = threading.Barrier(len(settings))

    def work(interpret):
        with rlx.dispatch(interpret=interpret):
            together.wait(60)
            backend = rlx.explain(f, X, device="cpu")[0].backend
            together.wait(60)
        return backend

    with rlx.dispatch("force_common"), ThreadPoolExecutor(len(settings)) as pool:
        assert list(pool.map(work, settings)) == ["triton", "mosaic_tpu", "mosaic_gpu", CPU_NATIVE]
