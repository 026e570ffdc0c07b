"""Measured dispatch, and its file."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
import references
from cases import CASES
from flax import nnx
from support import (
    assert_close,
    backends_used,
    in_float64,
    like,
    normal,
    on_backend,
    param,
    runnable,
    two_devices,
    widen,
    with_gradients,
)

import rlx_jax as rlx
from rlx_jax._tuning import tune
from rlx_jax.cli import main
from rlx_jax.lowering.contract import Launch
from rlx_jax.policy import measurements
from rlx_jax.policy.targets import named_target
from rlx_jax.primitives.factory import KERNELS

X = normal(8, 16)
STORED = Path(__file__).parent / "data" / "tuning_1.json"  # Its times are invented.
FAST = measurements.Measurement("common", 1.0, 1e-3, 1e-3)


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(tune, "SECONDS", 0.02)
    monkeypatch.setenv("RLX_TUNING_FILE", str(tmp_path / "cache" / "tuning.json"))
    return measurements.path()


def slowly(x):
    """`2 * x`, after a long detour."""
    return 2 * x + 0 * jax.lax.fori_loop(0, 3000, lambda _, y: jnp.sin(y), x)


def op(name, common, native):
    rlx.register_op(name, num_inputs=1, common=common, native={"xla_cpu": rlx.Native(native)})
    return lambda x: rlx.custom_op(name, x)


def test_the_winner_is_used_by_a_function_that_is_already_jitted(file, capsys, monkeypatch):
    f = jax.jit(op("tuned", lambda x: 2 * x, slowly))
    f(X)
    assert backends_used(f, X) == [("forward", "xla_cpu")]
    assert not file.parent.exists()
    (entry,) = rlx.tune(f, X)
    assert "tuning 1 of 1: custom tuned forward" in capsys.readouterr().err
    assert (entry.backend, entry.reason[:18]) == ("common", "tuned: common took")

    monkeypatch.setenv("RLX_DISPATCH_REPORT", "1")
    assert_close(f(X), 2 * X)
    assert entry.reason in capsys.readouterr().err
    assert backends_used(f, X[:4]) == [("forward", "xla_cpu")]
    with rlx.dispatch("force_native"):
        assert backends_used(f, X) == [("forward", "xla_cpu")]
    measurements._known.cache_clear()  # As in a new process.
    assert rlx.explain(f, X)[0] == entry


def test_a_native_that_disagrees_on_the_real_inputs_is_left_out(capsys):
    f = op("wrong", slowly, lambda x: 2 * jnp.minimum(x, 100))
    scanned = jax.jit(lambda xs: jax.lax.map(f, xs * 1000))
    assert [entry.backend for entry in rlx.tune(scanned, X)] == ["common"]
    assert "disagrees with common" in capsys.readouterr().err


def test_a_training_step_is_tuned_and_its_state_left_alone():
    rngs = nnx.Rngs(0)
    model = rlx.accelerate(nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.RMSNorm(16, rngs=rngs)))
    optimizer, steps = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param), jax.new_ref(0)

    @nnx.jit
    def step(model, optimizer, device):
        optimizer.update(model, nnx.grad(lambda model: jnp.sin(model(device)).sum())(model))
        steps[...] += 1

    report = rlx.tune(step, model, optimizer, device=X)
    assert [(e.role, e.reason[:6]) for e in report] == [
        ("forward", "tuned:"),
        ("backward", "tuned:"),
    ]
    assert model.layers[0].rngs.count[...] == optimizer.step[...] == steps[...] == 0
    with pytest.raises(TypeError, match="real arrays"):
        rlx.tune(rlx.rms_norm, jax.ShapeDtypeStruct((2, 2), "f4"))


def test_a_gradient_that_cancels_is_no_disagreement(capsys):
    rlx.tune(jax.grad(lambda x: rlx.layer_norm(x).sum()), normal(64, 512))
    log = capsys.readouterr().err
    assert "layer_norm backward" in log
    assert "disagrees" not in log


def test_a_shard_is_tuned_as_one_device_sees_it():
    with jax.set_mesh(two_devices()):
        (entry,) = rlx.tune(rlx.layer_norm, jax.device_put(X, jax.P("data")))
    assert entry.reason.startswith("tuned:")
    assert rlx.explain(rlx.layer_norm, X[:4])[0].reason == entry.reason


def test_a_file_of_format_1_opens_whole(file):
    file.parent.mkdir()
    file.write_text(STORED.read_text().replace("0.12.1", jax.__version__))
    x, q = normal(8, 128, dtype="float16"), normal(1, 64, 2, 64, dtype="float16")

    def f(x, q):
        return rlx.layer_norm(x).sum() + rlx.dot_product_attention(q, q, q, is_causal=True).sum()

    report = rlx.explain(jax.grad(f, (0, 1)), x, q, device="h100")
    assert [entry.backend for entry in report] == ["mosaic_gpu", "common", "common", "mosaic_gpu"]
    assert all(entry.reason.startswith("tuned:") for entry in report)
    assert "mosaic_gpu with blocks ×2 took 0.01 ms, against 0.02 ms" in report[0].reason
    assert not any("tuned" in e.reason for e in rlx.explain(jax.grad(f), x, q, device="a100"))

    before = json.loads(file.read_text())["devices"]
    measurements.record(named_target("t4"), {"call": FAST})
    assert json.loads(file.read_text())["devices"].items() >= before.items()


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff\x00",
        b"[]",
        b'{"format": 2, "devices": {}}',
        b'{"format": 1, "devices": {"CPU": {"0": {"call": {"backend": "common"}}}}}',
        *(
            STORED.read_bytes().replace(b'"block_scale": 2.0', b'"block_scale": ' + scale)
            for scale in (b"3", b"1.1235582092889474e307")
        ),
    ],
    ids=len,
)
def test_a_file_that_cannot_be_read_is_never_overwritten(file, content):
    file.parent.mkdir()
    file.write_bytes(content)
    with pytest.warns(UserWarning, match="chosen without it"):
        assert_close(
            jax.jit(lambda x: rlx.rms_norm(x, epsilon=len(content) + 1))(X),
            references.rms_norm(widen(X), epsilon=len(content) + 1),
        )
    with pytest.warns(UserWarning, match="only as long as this process"):
        measurements.record(named_target("cpu"), {"call": FAST})
    assert measurements.lookup(named_target("cpu"), "call") == FAST
    assert file.read_bytes() == content


def test_a_folder_that_cannot_be_made(file):
    file.parent.write_text("a file")
    with pytest.warns(UserWarning, match="only as long as this process"):
        measurements.record(named_target("cpu"), {"call": FAST})


@pytest.mark.extended
def test_two_processes_at_once(file):
    script = """
import sys
from rlx_jax.policy import measurements as m, targets
print(flush=True)
sys.stdin.readline()
for i in range(100):
    m.record(targets.named_target("t4"), {f"{sys.argv[1]} {i}": m.Measurement("common", 1, 1, 1)})
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = [subprocess.Popen([sys.executable, "-c", script, name], **pipes) for name in "ab"]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.close()
    for worker in workers:
        with worker:
            assert worker.wait() == 0
    assert len(json.loads(file.read_text())["devices"]["Tesla T4"][jax.__version__]) == 200
    assert sorted(os.listdir(file.parent))[0] == "tuning.json"


def test_the_command(file, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    script = tmp_path / "model.py"
    script.write_text("import numpy, rlx_jax\ndef call(): return rlx_jax.layer_norm, numpy.eye(4)")
    assert main(["tune", f"{script}:call"]) == 0
    assert "tuned:" in capsys.readouterr().out
    assert [main(["tune", bad]) for bad in (f"{script}:absent", "softmax")] == [2, 2]
    file.write_text('{"format": 2}')
    with pytest.warns(UserWarning, match="only as long as this process"):
        assert main(["tune", f"{script}:call"]) == 1


SCALED = (
    *("layer_norm", "group_norm", "softmax_cross_entropy", "dot_product_attention"),
    *("fused_conv_bias_act", "linear_cross_entropy", "selective_scan", "fused_matmul_bias_act"),
    *("rope", "resize_nearest_2x"),
)


@pytest.mark.parametrize(
    ("kind", "backend", "scale"),
    [
        param(kind, backend, (0.5, 2.0)[(i + j) % 2], extended=True)
        for i, kind in enumerate(SCALED)
        for j, backend in enumerate(runnable(KERNELS[kind].natives))
    ],
)
def test_other_block_sizes_give_the_same_results(kind, backend, scale, monkeypatch):
    monkeypatch.setattr(Launch, "scaled", lambda self, size: max(int(size * scale), 1))
    (ours, reference), operands = CASES[kind][1].functions(kind), CASES[kind][1].operands()
    args = like(jax.eval_shape(ours, *operands)), *operands
    with on_backend(backend):
        got = jax.jit(with_gradients(ours))(*args)
    assert_close(got, in_float64(with_gradients(reference), *args), 2e-5)
