"""The specs: every op has one, the conformance suite covers them, and the defaults work."""

import dataclasses
import json
import subprocess
import sys

import pytest
from conformance import test_kernels, test_mosaic_gpu

import rlx_jax as rlx
from rlx_jax.bench.case import Case
from rlx_jax.bench.specs import BENCHMARKS, DIFFERENTIABLE, SPECS
from rlx_jax.bench.workload import Sizes
from rlx_jax.cli import main
from rlx_jax.core.kernel import KERNELS


def test_every_public_kernel_has_a_spec():
    missing = [name for name in KERNELS if name not in SPECS]
    assert not missing, (
        f"{', '.join(missing)} has no Spec. Add one to SPECS in rlx_jax/bench/specs/<family>.py, "
        "as the docstring of rlx_jax/bench/spec.py shows."
    )
    public = {
        name: getattr(module, name)
        for module in (rlx, rlx.quant, rlx.signal, rlx.spd)
        for name in module.__all__
    }
    assert all(spec.op is public[name] and name in KERNELS for name, spec in SPECS.items())
    assert set(BENCHMARKS) >= set(DIFFERENTIABLE)


def test_conformance_covers_every_backend_of_every_op():
    """The statuses "run", "interpreted" and "lowered" in the docs rest on this."""
    tests = [*test_kernels.WITH_GRADIENTS, *test_kernels.WITHOUT_GRADIENTS]
    covered = {(test.values[0], test.values[2]) for test in tests if not test.marks}
    covered |= {(test.values[0], "mosaic_gpu") for test in test_mosaic_gpu.TINY}
    covered.add(("dot_product_attention", "cudnn"))  # conformance/test_cudnn.py has it.
    wanted = {(name, b) for name, kernel in KERNELS.items() for b in ("common", *kernel.backends())}
    assert covered == wanted


def test_a_spec_says_what_it_lacks():
    with pytest.raises(ValueError, match="swiglu needs a case 'ragged', which spans"):
        dataclasses.replace(SPECS["swiglu"], cases={"small": Case([(4, 3)] * 2)})
    with pytest.raises(ValueError, match="needs sizes too"):
        dataclasses.replace(SPECS["swiglu"], sizes=None)


def test_with_no_workload_an_op_races_its_reference(monkeypatch, capsys):
    monkeypatch.setattr("rlx_jax.bench.comparison.keep_freed_memory", lambda: False)
    spec = dataclasses.replace(SPECS["gated_residual"], workload=None, sizes=None)
    monkeypatch.setitem(BENCHMARKS, spec.name, spec.benchmark)
    assert main(["compare", spec.name, "--seconds", "0.01", "--json"]) == 0
    (op,) = json.loads(capsys.readouterr().out)["ops"]
    assert op["size"] == "[30, 7]"
    assert [0 < op["variants"][name]["error"] < 1e-6 for name in ("common", "stock")] == [True] * 2


def test_the_default_workload_takes_shapes_and_leaves_out_absent_operands():
    cases = {"small": Case([(4, 3, 8), None, (8,)]), "ragged": Case([(9, 9), None, (9,)])}
    sizes = Sizes.of_shapes((2, 5), (6, 7), (8, 9))
    spec = dataclasses.replace(SPECS["rms_norm"], cases=cases, workload=None, sizes=sizes)
    workload = spec.benchmark.build("bfloat16", **sizes.cpu)
    expected = [((6, 7), "bfloat16"), ((7,), "bfloat16")]
    assert [(t.shape, t.dtype) for t in workload.types] == expected
    assert [(array.shape, array.dtype) for array in workload.values()] == expected
    assert workload.result_type.shape == (6, 7)


def test_specs_load_only_when_needed_and_need_no_test_package():
    script = """
import sys
sys.modules["pytest"] = sys.modules["torch"] = None
from rlx_jax.cli import main
assert main(["ops"]) == main(["ops", "--all"]) == 0
assert not {"flax", "rlx_jax.bench.specs"} & set(sys.modules)
import jax, rlx_jax.bench.specs
jax.config.update("jax_num_cpu_devices", 3)  # This raises if the import has started a backend.
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)
