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
from flax import nnx
from support import (
    assert_close,
    backends_used,
    normal,
    two_devices,
    widen,
)

import rlx_jax as rlx
from rlx_jax.cli import main
from rlx_jax.core.kernel import Kernel
from rlx_jax.lowering.contract import LazyLowering, Lowering
from rlx_jax.policy import measurements
from rlx_jax.policy.configs import DEFAULT_CONFIG, Config, grid
from rlx_jax.policy.targets import named_target
from rlx_jax.policy.tuning_file import Measurement
from rlx_jax.tuning import tune

X = normal(8, 16)
STORED = Path(__file__).parent / "data" / "tuning_1.json"  # Its times are invented.
FAST = Measurement("common", DEFAULT_CONFIG, 1e-3, 1e-3)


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


def saved(file, **entry):
    """Writes a timing for the layer norm of `X` on an H100, under its documented key."""
    key = (
        "layer_norm forward float32[8, 16] dtype=float32 epsilon=1e-06 rms=False scale_offset=0.0 "
        "given=100 precision=None"
    )
    calls = {key: {"backend": "mosaic_gpu", "seconds": 1e-5, "common_seconds": 2e-5, **entry}}
    file.parent.mkdir()
    devices = {"NVIDIA H100 80GB HBM3": {jax.__version__: calls}}
    file.write_text(json.dumps({"format": 2, "devices": devices}))
    (entry,) = rlx.explain(rlx.layer_norm, X, device="h100")
    assert entry.backend == "mosaic_gpu"
    return entry.reason


def test_a_file_of_format_2(file):
    reason = saved(file, config={"programs_per_core": 8})
    assert reason.startswith("tuned: mosaic_gpu with programs_per_core=8 took 0.01 ms")


def test_sizes_that_the_native_does_not_offer_are_not_used(file):
    assert "it has its default ones" in saved(file, config={"programs_per_core": 0})


def test_tune_tries_each_config_and_the_winner_reaches_the_native():
    def forward(launch, x):
        return 2 * x if launch.config == Config.of(rows=8, columns=2) else slowly(x)

    native = Lowering(forward, configs=grid(rows=(4, 8), columns=(2,)))
    natives = [LazyLowering("xla_cpu", lambda: native)]
    kernel = Kernel(
        rlx.OpKind.TILE, "... n -> ... n", forward=slowly, natives=natives, is_public=False
    )
    (entry,) = rlx.tune(kernel, X)
    assert "xla_cpu with columns=2, rows=8 took" in entry.reason
    assert "while" not in jax.jit(kernel).lower(X).as_text()


def test_two_epilogues_of_one_length_have_their_own_timings():
    tuned, *others = (
        rlx.fuse(lambda x, f=f, c=c: f(rlx.rms_norm(x)) * c)
        for f, c in ((jnp.tanh, 2.0), (jnp.exp, 2.0), (jnp.tanh, 3.0))
    )
    assert rlx.tune(tuned, X)[0].reason.startswith("tuned:")
    assert not any("tuned" in rlx.explain(f, X)[0].reason for f in others)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff\x00",
        b"[]",
        b'{"format": 3, "devices": {}}',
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
from rlx_jax.policy import configs, measurements as m, targets
print(flush=True)
sys.stdin.readline()
found = m.Measurement("common", configs.Config(), 1, 1)
for i in range(100):
    m.record(targets.named_target("t4"), {f"{sys.argv[1]} {i}": found})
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
    file.write_text('{"format": 3}')
    with pytest.warns(UserWarning, match="only as long as this process"):
        assert main(["tune", f"{script}:call"]) == 1
