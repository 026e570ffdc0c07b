"""The docs' generated claims, and the record of what has compiled, on which they rest."""

import json
import sys
import types
from pathlib import Path

import pytest

from rlx_jax.bench import claims, compilation, record
from rlx_jax.bench.record import Claim, Record
from rlx_jax.bench.specs import BENCHMARKS
from rlx_jax.bench.status import backend_status
from rlx_jax.bench.workload import Benchmark, Sizes
from rlx_jax.cli import main
from rlx_jax.core.kernel import KERNELS
from rlx_jax.policy.backends import BACKENDS
from rlx_jax.policy.targets import named_target

ROOT = Path(__file__).parents[1]


def test_the_generated_docs_are_current():
    stale = [str(path.relative_to(ROOT)) for path in claims.stale_pages(ROOT)]
    assert not stale, f"Out of date: {', '.join(stale)}. Run: {claims.COMMAND}"
    assert claims.natives_sentence() in (ROOT / "README.md").read_text()
    assert claims.backends_section() in (ROOT / "docs" / "ops.md").read_text()


def test_writing_the_docs_changes_only_the_blocks(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["ops", "--write-docs"]) == 2
    assert "root of a checkout" in capsys.readouterr().err
    page = "Before.\n<!-- generated: {} -->\n{}<!-- /generated -->\nAfter.\n"
    readme, kinds = Path("README.md"), Path("docs/kinds.md")
    kinds.parent.mkdir()
    kinds.touch()
    readme.write_text(page.format("natives", "Every op is native.\n"))
    assert main(["ops", "--write-docs"]) == 0
    assert readme.read_text() == page.format("natives", claims.natives_sentence())
    capsys.readouterr()
    assert main(["ops", "--markdown"]) == 0
    assert kinds.read_text() == capsys.readouterr().out
    readme.write_text(page.format("speed", ""))
    assert main(["ops", "--write-docs"]) == 2
    assert "Choose from: natives" in capsys.readouterr().err


def test_the_counts_follow_the_kernels(monkeypatch):
    names = ["rms_norm", "swiglu", "fused_conv_bias_act", "rope", "fft", "lstm"]
    monkeypatch.setattr(claims, "KERNELS", {name: KERNELS[name] for name in names})
    counts = [int(word) for word in claims.natives_sentence().split() if word.isdigit()]
    assert counts == [6, 4, 3, 1, 1, 2]


def test_the_record_names_only_lowerings_that_exist():
    for (op, backend, device), checked in Record.load().claims.items():
        assert op in KERNELS, f"Remove {op} from {record.PATH}"
        assert backend in ("common", *KERNELS[op].backends()), f"Remove {op} on {backend}"
        platform = named_target(device).platform
        assert backend == "common" or BACKENDS[backend].platform == platform
        assert checked in ("ci", "once")


def test_a_native_is_compiled_only_if_the_record_says_so():
    backends = ["common", "llvm", "cudnn", "triton", "mosaic_tpu"]
    one = Record({Claim("dot_product_attention", "triton", "l4"): "once"})
    statuses = [backend_status("dot_product_attention", backend, one) for backend in backends]
    assert statuses == ["run", "run", "lowered", "compiled", "interpreted"]


@pytest.fixture
def toolchain(monkeypatch, tmp_path):
    """Stands in for the CUDA compiler, and for the record."""
    fake = types.SimpleNamespace(COLUMNS={}, open_devices=lambda *_: [None], inspect=lambda *_: {})
    monkeypatch.setitem(sys.modules, "rlx_jax.bench.toolchains.cuda", fake)
    monkeypatch.setattr(compilation, "stay_on_host", lambda: None)
    monkeypatch.setattr(compilation, "lower_for", lambda *args: None)
    sizes = Sizes.of_shapes(*[(8, 128)] * 3)
    monkeypatch.setitem(BENCHMARKS, "rms_norm", Benchmark(BENCHMARKS["rms_norm"].build, sizes))
    monkeypatch.setattr(record, "PATH", tmp_path / "compiled.json")
    record.PATH.write_text('{"mosaic_tpu": {"rms_norm": {"v5e": "once"}}}')
    return fake


def compile_for_a_t4(*flags):
    return main(["compile", "rms_norm", "--device", "t4", *flags])


def test_recording_adds_what_compiled_and_drops_what_failed(toolchain):
    assert compile_for_a_t4("--record", "ci") == compile_for_a_t4("--record", "once") == 0
    assert json.loads(record.PATH.read_text()) == {
        "common": {"rms_norm": {"t4": "ci"}},
        "mosaic_gpu": {"rms_norm": {"t4": "ci"}},
        "mosaic_tpu": {"rms_norm": {"v5e": "once"}},
    }
    toolchain.inspect = lambda *_: 1 / 0
    assert compile_for_a_t4("--record", "once") == 1
    assert json.loads(record.PATH.read_text()) == {"mosaic_tpu": {"rms_norm": {"v5e": "once"}}}


@pytest.mark.usefixtures("toolchain")
def test_checking_fails_if_a_recorded_native_falls_back(capsys):
    assert compile_for_a_t4("--record", "ci") == compile_for_a_t4("--check") == 0
    # A T4 has no bfloat16, so the native refuses the call, which is in itself no failure.
    assert compile_for_a_t4("--dtype", "bfloat16") == 0
    assert compile_for_a_t4("--dtype", "bfloat16", "--check") == 1
    assert "says that mosaic_gpu compiles for t4, and it did not" in capsys.readouterr().out
