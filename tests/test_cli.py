import functools
import importlib.util
import json
import runpy
import sys
import types

import jax
import pytest
from support import CPU_NATIVE, param

import rlx_jax as rlx
from rlx_jax.bench import comparison, compilation, status
from rlx_jax.bench.specs import BENCHMARKS
from rlx_jax.bench.toolchains import FOUR_CHIPS, count_kernels
from rlx_jax.bench.workload import training_pass
from rlx_jax.cli import main
from rlx_jax.core.kernel import KERNELS


@pytest.fixture(autouse=True)
def _leave_the_process_alone(monkeypatch):
    monkeypatch.setattr(comparison, "keep_freed_memory", lambda: False)
    monkeypatch.setattr(compilation, "stay_on_host", lambda: None)


def test_ops(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["rlx_jax", "ops"])
    with pytest.raises(SystemExit) as raised:
        runpy.run_module("rlx_jax", run_name="__main__")
    assert raised.value.code == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert "kernel common llvm xla_cpu cudnn triton mosaic_gpu mosaic_tpu".split() in rows  # noqa: SIM905
    assert ["group_norm", "yes", "yes", "yes", "-", "yes", "yes", "yes"] in rows
    assert ["fused_conv_bias_act", "yes", "yes", "backward", "-", "-", "-", "-"] in rows


def test_every_kind_has_a_status(capsys):
    assert main(["ops", "--all"]) == 0
    listed = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line.strip()}
    assert listed >= set(rlx.OpKind)
    for path in status.JAX_FUNCTIONS.values():
        assert callable(functools.reduce(getattr, path.split(".")[1:], jax))


@pytest.mark.parametrize("kind", [param(k, extended=k != "swiglu") for k in BENCHMARKS])
def test_compare_as_json(kind, capsys):
    assert main(["compare", kind, "--small", "--seconds", "0.01", "--json"]) == 0
    (op,) = json.loads(capsys.readouterr().out)["ops"]
    kernel, benchmark = KERNELS.get(kind), BENCHMARKS[kind]
    has_native = (
        kernel is None
        or kernel.is_composite
        or bool({"xla_cpu", CPU_NATIVE} & {*kernel.backends()})
        or op["default"]["forward_backward"]["path"] == "native"
    )
    workload = benchmark.build("float32", **benchmark.sizes.small)
    has_torch = importlib.util.find_spec("torch") and workload.torch
    optional = {"native": has_native, "pytorch": has_torch}
    assert set(op["variants"]) == {"common", "stock", *filter(optional.get, optional)}
    assert op["variants"]["stock"]["forward"]["speedup"] == 1
    for variant in op["variants"].values():
        assert 0 < variant["error"] < 1e-5
        assert variant["forward_backward"]["seconds"] > 0


def test_compare_as_table_file_and_plot(tmp_path, capsys):
    files = ["--json", str(tmp_path / "a.json"), "--plot", str(tmp_path / "a.png")]
    assert (
        main(["compare", "rms_norm", "--small", "--seconds", "0.01", "--dtype", "bfloat16", *files])
        == 0
    )
    assert f"native ({CPU_NATIVE})" in capsys.readouterr().out
    assert json.loads((tmp_path / "a.json").read_text())["dtype"] == "bfloat16"
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "softmax"], "Choose from: ada_layer_norm, "),
        (["compare", "--seconds", "0"], "positive"),
        (["compare", "--json", "rms_norm"], "put the ops before"),
        (["compare", "--json", "no/such/folder.json"], "folder that exists"),
        (["compare", "--plot", "chart.txt"], "needs an image file"),
        (["compile", "--device", "cpu"], "h100"),
        (["compile", "rms_norm"], "need a --device"),
        (["compile", "--steps", "--device", "v5e"], "only for GPUs"),
        (["compile", "fft", "--device", "h100", "--backend", "mosaic_gpu"], "no kernel for fft"),
        (["checkup", "--minutes", "0"], "positive"),
    ],
)
def test_bad_usage(arguments, message, capsys):
    with pytest.raises(SystemExit) as raised:
        sys.exit(main(arguments))
    assert raised.value.code == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("device", "package"), [("h100", "jax_plugins"), ("v5e", "libtpu")])
def test_compile_says_what_to_install(device, package, capsys):
    if importlib.util.find_spec(package):
        pytest.skip(f"{package} is installed")
    assert main(["compile", "--device", device]) == 2
    assert "pip install" in capsys.readouterr().err


def fail(device, lowered):
    raise RuntimeError("out of shared memory")


@pytest.mark.parametrize(
    ("device", "inspect", "status", "message"),
    [
        ("h100", lambda *_: {"spill_bytes": 0}, 0, "0 failures"),
        ("h100", lambda *_: {"spill_bytes": 8}, 1, "spills 8 bytes"),
        ("h100", lambda *_: {"all_gathers": 2}, 1, "has 2 all-gathers"),
        ("a100", lambda *_: {"spill_bytes": 8}, 0, "0 failures"),
        ("h100", lambda *_: {"serialized": 1, "backend": "mosaic_gpu"}, 1, "cannot overlap"),
        ("h100", lambda *_: {"serialized": 1}, 0, "0 failures"),
        ("h100", fail, 1, "out of shared memory"),
        ("t4", lambda *_: {"spill_bytes": 0}, 0, "rms_norm is common. triton: needs compute"),
        ("t4", fail, 1, "common: RuntimeError"),
    ],
)
@pytest.mark.triton
def test_compile_fails_on_errors_and_spills(monkeypatch, capsys, device, inspect, status, message):
    toolchain = types.SimpleNamespace(COLUMNS={}, open_devices=lambda *_: [None], inspect=inspect)
    monkeypatch.setitem(sys.modules, "rlx_jax.bench.toolchains.cuda", toolchain)
    monkeypatch.setattr(compilation, "lower_for", lambda *args: None)
    assert main(["compile", "rms_norm", "--device", device]) == status
    assert message in capsys.readouterr().out


def test_counting_kernels():
    hlo = """
      %x = f32[8]{0:T(128)} parameter(0)
      %a = (f32[8]{0:T(128)}, f32[8]{0}) fusion(%x), kind=kLoop
      %b = f32[8]{0} get-tuple-element(%a), index=0
      %c = (f32[8], u32[]) copy-start(%b)
      ROOT %d = f32[8]{0} custom-call(%b), custom_call_target="k"
    """
    assert count_kernels(hlo) == 2


@pytest.mark.parametrize("op", ["rms_norm", "linear_cross_entropy", "dot_product_attention"])
def test_mosaic_tpu_natives_lower_for_four_chips(op):
    """As far as `compile --chips 4` goes without `libtpu`."""
    workload = BENCHMARKS[op].build("bfloat16", **BENCHMARKS[op].sizes.accelerator)
    chip = jax.sharding.AbstractDevice("TPU v5 lite", 1, "tpu")
    mesh = FOUR_CHIPS.update(abstract_device=chip)
    placed = jax.tree.map(
        lambda t: t.update(sharding=jax.NamedSharding(mesh, t.sharding.spec)),
        compilation.argument_types(workload, 4),
    )
    assert any(placed[0][0].sharding.spec)
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(training_pass(workload.ours)).trace(*placed)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "mhlo.num_partitions = 4" in text
    assert text.count("tpu_custom_call") >= 2
