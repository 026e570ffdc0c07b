"""Plants one-line faults in a copy of the source, and reports which tier of tests catches each.

Run it after moving or shrinking tests, in an environment that has the `test` extra:

    python .ci/plant_faults.py                 # Every fault, in a few minutes.
    python .ci/plant_faults.py llvm flax       # The faults with one of these words in their name.
    python .ci/plant_faults.py --check         # Only checks that each fault can still be planted.

The default tier must catch a fault in code that runs on a CPU, and the `interpreter` tier one in a
GPU or TPU kernel. If a fault is missed, add a test, or widen its selection if another test has it.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
TIERS = {
    "default": "not extended and not interpreter",
    "interpreter": "interpreter and not extended",
    "extended": "extended",
}
"""The marker expression of each tier, in the order in which they are tried."""


class Fault(NamedTuple):
    name: str
    path: str
    """The file to change, relative to `rlx_jax`."""
    old: str
    """Executable code that occurs exactly once in that file."""
    new: str
    selection: str
    """The arguments of pytest, relative to `tests`, that should catch the fault soonest."""
    tier: str = "default"
    """The last tier that may be the first to catch it."""


FAULTS = [
    Fault(
        "core: vmap leaves the mapped axis where it is",
        "core/primitives.py",
        "jnp.moveaxis(array, axis, 0)",
        "array",
        "conformance/test_transforms.py -k 'rms_norm and vmap and not residual'",
    ),
    Fault(
        "core: a shared operand's gradient is averaged over a vmap",
        "core/primitives.py",
        "result.sum(shared)",
        "result.mean(shared)",
        "conformance/test_transforms.py -k 'rms_norm and vmap and weights and not residual'",
    ),
    Fault(
        "core: a weight's gradient is not summed across devices",
        "core/sharding.py",
        "lax.psum(part, names)",
        "lax.pmean(part, names)",
        "conformance/test_sharding.py -k 'partly_manual or explicit_mesh'",
    ),
    Fault(
        "core: an Auto axis of size 1 counts as sharding",
        "core/sharding.py",
        "self.mesh.shape[name] > 1",
        "self.mesh.shape[name] > 0",
        "conformance/test_sharding.py -k size_one",
    ),
    Fault(
        "core: a native runs on an Auto mesh",
        "core/sharding.py",
        "self.mesh.shape[name] > 1",
        "self.mesh.shape[name] > 2",
        "conformance/test_sharding.py -k auto_mesh_goes_common",
    ),
    Fault(
        "core: a backward cannot be forced apart from its forward",
        "core/call_site.py",
        'kernel.backward_kinds if self.call.role == "backward"',
        'kernel.backward_kinds if self.call.role == "tangent"',
        "test_policy.py -k forced_apart",
    ),
    Fault(
        "common: RMSNorm has no epsilon",
        "lowering/common/row_norm.py",
        "row_mean(lambda x: x * x) + spec.epsilon",
        "row_mean(lambda x: x * x)",
        "conformance/test_edge_cases.py -k zeros_is_finite",
    ),
    Fault(
        "common: attention sees a key past the length",
        "lowering/common/attention/masking.py",
        "columns < stop",
        "columns <= stop",
        "conformance/test_attention_edge_cases.py -k 'padding and common'",
    ),
    Fault(
        "common: a scan keeps only one chunk's weight gradient",
        "lowering/common/recurrences/chunks.py",
        "jax.tree.map(jnp.add, dweights, more)",
        "more",
        "conformance/test_kernels.py -k 'values_and_gradients and mamba2'",
    ),
    Fault(
        "common: the tail of a splat's list is not masked",
        "lowering/common/splats/loops.py",
        "(places < ends)",
        "(places <= ends)",
        "conformance/test_splats.py -k opaque",
    ),
    Fault(
        "common: a padded class counts in a fold over logits",
        "lowering/common/cross_entropy.py",
        "inside = index < classes",
        "inside = index <= classes",
        "conformance/test_transformer_edge_cases.py -k 'large_logits or 16_bit or many_pieces'",
        "interpreter",  # Only the GPU and TPU kernels fold over pieces of a row.
    ),
    Fault(
        "legalize: a minimum over two axes shares its gradient unequally among ties",
        "passes/legalize/reductions.py",
        'at_once=op in ("max", "min")',
        'at_once=op == "max"',
        "test_backend_rewriting.py -k reductions_of_rows",
    ),
    Fault(
        "llvm: a row's tail is not masked",
        "lowering/llvm/language/memory.py",
        "iota() < count",
        "iota() <= count",
        "llvm/test_bounds.py -k 'ragged and rms_norm'",
    ),
    Fault(
        "llvm: an impossible class with no weight gives NaN",
        "lowering/llvm/cross_entropy.py",
        "where(is_impossible, 0.0, weights * gap)",
        "weights * gap",
        "conformance/test_transformer_edge_cases.py -k impossible",
    ),
    Fault(
        "xla_cpu: attention's query gradient is not scaled",
        "lowering/xla_cpu/whole_rows.py",
        "gradients[0] * options.scale",
        "gradients[0]",
        "conformance/test_attention_edge_cases.py -k 'xla_cpu and whole_rows'",
    ),
    Fault(
        "xla_cpu: a one-pass variance is not centred",
        "lowering/xla_cpu/row_norm.py",
        "square - drift * drift",
        "square",
        "conformance/test_edge_cases.py -k 'xla_cpu and large_mean'",
    ),
    Fault(
        "matcher: an unbiased variance passes for a mean",
        "passes/patterns/norms/pattern.py",
        "not is_near(factor * reduction.count, 1, mean.inner.dtype)",
        "not 0.9 < factor * reduction.count < 1.1",
        "test_patterns.py -k 'left_alone and unbiased'",
    ),
    Fault(
        "patterns: a constant band is one key too wide",
        "passes/patterns/attention/replacement.py",
        "(high - low, 0)",
        "(high - low + 1, 0)",
        "test_patterns.py -k constant_band",
    ),
    Fault(
        "patterns: a label past the end keeps its gradient",
        "passes/patterns/losses.py",
        "jnp.where(exists, loss, lax.stop_gradient(loss))",
        "loss",
        "test_raised_corners.py -k labels_out_of_range",
    ),
    Fault(
        "patterns: labels before the first and past the last are swapped",
        "passes/patterns/losses.py",
        "jnp.where(labels < 0, BEFORE_FIRST, PAST_LAST)",
        "jnp.where(labels > 0, BEFORE_FIRST, PAST_LAST)",
        "test_raised_corners.py -k labels_out_of_range",
    ),
    Fault(
        "flax: a layer's epsilon is ignored",
        "flax_common/norms.py",
        "epsilon=layer.epsilon",
        "epsilon=1e-6",
        "test_flax.py -k test_covered_calls",
    ),
    Fault(
        "flax: is_causal is ignored",
        "flax_common/attention.py",
        'is_causal=bool(given.get("is_causal"))',
        "is_causal=False",
        "test_flax_attention.py -k causality",
    ),
    Fault(
        "flax: updates to a module's state are lost",
        "nnx/staging.py",
        "if new is not old",
        "if new is old",
        "test_accelerate_fusion.py -k state_is_updated",
    ),
    Fault(
        "triton: attention loads the padding",
        "lowering/triton/attention_tiles.py",
        "positions < length",
        "positions <= length",
        "conformance/test_attention_edge_cases.py -k 'padding and triton'",
        "interpreter",
    ),
    Fault(
        "triton: a fold stops before a row's last piece",
        "lowering/triton/rows.py",
        "lax.fori_loop(0, pl.cdiv(length, width)",
        "lax.fori_loop(0, max(length // width, 1)",
        "conformance/test_transformer_edge_cases.py -k 'large_logits and triton'",
        "interpreter",
    ),
    Fault(
        "mosaic_tpu: a column sum takes in rows past the end",
        "lowering/mosaic_tpu/blocks.py",
        "values.shape, 0) < left",
        "values.shape, 0) <= left",
        "conformance/test_kernels.py -k 'values_and_gradients and mosaic_tpu and rms_norm'",
        "interpreter",
    ),
    Fault(
        "mosaic_gpu: a sum takes in a column of the overlap twice",
        "lowering/mosaic_gpu/blocks.py",
        "self.registers.index(axis) >= overlap",
        "self.registers.index(axis) >= overlap - 1",
        "conformance/test_mosaic_gpu.py -k 'values_and_gradients and (layer_norm or group_norm)'",
        "interpreter",
    ),
    Fault(
        "mosaic_gpu: a slot is refilled while the other warpgroup reads it",
        "lowering/mosaic_gpu/streams.py",
        "self.ahead = max(ring.slots - 1, 1)",
        "self.ahead = ring.slots",
        "conformance/test_mosaic_gpu.py -k pipelines",
        "interpreter",
    ),
]


def pytest_runtest_logstart(nodeid: str) -> None:
    """Records the test that is running, so that it is known even if the fault kills the process."""
    Path(os.environ["RLX_RUNNING_TEST"]).write_text(nodeid, "utf-8")


def run_pytest(tree: Path, markers: str, arguments: list[str]) -> str | None:
    """Returns the id of the first test that fails or crashes, or None if none does."""
    running = tree / "running.txt"
    running.unlink(missing_ok=True)
    paths = os.pathsep.join([str(tree), str(Path(__file__).resolve().parent)])
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-xq", "-p", "plant_faults", "-m", markers, *arguments],
        cwd=tree / "tests",
        env=os.environ | {"PYTHONPATH": paths, "RLX_RUNNING_TEST": str(running)},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode in (0, 5):  # With 5, the tier has no test in this selection.
        return None
    if done.returncode > 1 or not running.exists():  # A signal gives a negative code.
        sys.exit(f"pytest could not run {shlex.join(arguments)}:\n{done.stdout}{done.stderr}")
    return running.read_text("utf-8")


def plant(tree: Path, fault: Fault) -> tuple[str, str] | None:
    """Returns the first tier that catches the fault and the test that does, or None."""
    file = tree / "rlx_jax" / fault.path
    source = file.read_text("utf-8")
    file.write_text(source.replace(fault.old, fault.new), "utf-8")
    try:
        for tier, markers in TIERS.items():
            if test := run_pytest(tree, markers, shlex.split(fault.selection)):
                return tier, test
        return None
    finally:
        file.write_text(source, "utf-8")


def check_anchors(faults: list[Fault]) -> None:
    """Exits with a list of the faults whose old text is not in their file exactly once."""
    stale = []
    for fault in faults:
        file = ROOT / "rlx_jax" / fault.path
        count = file.read_text("utf-8").count(fault.old) if file.exists() else 0
        if count != 1:
            stale.append(f"  {fault.name}: {fault.old!r} occurs {count} times in {fault.path}")
    if stale:
        sys.exit("\n".join(["Update these entries of FAULTS, whose code has changed:", *stale]))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", help="plant only faults with one of these in the name")
    parser.add_argument("--check", action="store_true", help="check the anchors, and run no test")
    options = parser.parse_args()
    faults = [f for f in FAULTS if any(word in f.name for word in options.words or [""])]
    if not faults:
        parser.error(f"no fault has any of {options.words} in its name")
    check_anchors(faults)
    if options.check:
        return 0

    in_time, catchers = 0, set()
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        skip = shutil.ignore_patterns("__pycache__")
        for name in ("rlx_jax", "tests", "examples"):
            shutil.copytree(ROOT / name, tree / name, ignore=skip)
        shutil.copy(ROOT / "pyproject.toml", tree)
        for fault in faults:
            if not (found := plant(tree, fault)):
                print(f"MISSED  {fault.name}", flush=True)
                continue
            tier, test = found
            is_in_time = list(TIERS).index(tier) <= list(TIERS).index(fault.tier)
            in_time += is_in_time
            catchers.add(test.removeprefix("tests/"))
            verdict = "caught" if is_in_time else "LATE  "
            print(f"{verdict}  {fault.name}\n          {tier} tier: {test}", flush=True)
        # A test that fails anyway would seem to catch any fault.
        if catchers and (broken := run_pytest(tree, "", sorted(catchers))):
            sys.exit(f"{broken} fails with no fault planted, so it has caught nothing.")
    print(f"{in_time} of {len(faults)} faults were caught by the tier that should catch them.")
    return int(in_time < len(faults))


if __name__ == "__main__":
    sys.exit(main())
