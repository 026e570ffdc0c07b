"""Compiling ops to machine code for a device that is absent, for `rlx-jax compile`."""

import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, cast

import jax
from jax import ShapeDtypeStruct
from jax.sharding import NamedSharding

import rlx_jax as rlx
from rlx_jax.bench.errors import UsageError
from rlx_jax.bench.record import Claim
from rlx_jax.bench.specs import BENCHMARKS
from rlx_jax.bench.toolchains import FOUR_CHIPS, Toolchain, lower_for, stay_on_host
from rlx_jax.bench.workload import (
    PASSES,
    Function,
    PassName,
    Workload,
    add_epilogue,
    main_entry,
    training_dtype,
)
from rlx_jax.core.kernel import KERNELS
from rlx_jax.policy.backends import BACKENDS, PALLAS_BACKENDS
from rlx_jax.policy.config import only_backend
from rlx_jax.policy.targets import Target, named_target

# Block sizes are chosen for an H100, where nothing may spill. Other cards hold a matmul's operands
# in registers too, and a few words in their L1 cache cost less than a smaller tile would.
_FEW_SPILLED = 128

Program = dict[str, int | str]
"""This holds a toolchain's figures for one program, or its "error". A native has its "backend"."""

Result = TypedDict(
    "Result",
    {
        "op": str,
        "size": str,
        "pass": PassName,
        "default": str,
        "reason": str,
        "native": Program | None,
        "common": Program,
    },
)
"""This is one pass of one op at one size, with the path that the default policy takes, and why."""


class Compilation(TypedDict):
    """The figures of a whole run, as `compile --json` writes them."""

    device: str
    chips: int
    backend: str
    dtype: str
    jax: str
    cases: list[Result]
    failures: list[str]


def toolchain_for(device: str) -> Toolchain:
    platform = named_target(device).platform
    return cast(Toolchain, importlib.import_module(f"rlx_jax.bench.toolchains.{platform}"))


def compile_ops(
    ops: Sequence[str],
    *,
    device: str,
    backend: str | None,
    chips: int,
    dtype: str | None,
    report: Callable[[str, float], None],
) -> Compilation:
    """Compiles both passes of each op, natively and in common code, at the sizes of real models.

    It is a failure if anything does not compile, a native spills registers, or a program gathers.

    Args:
        ops: Names from `BENCHMARKS`. With none, it takes all, or all that `backend` has.
        device: A name that `named_target` knows.
        backend: None stands for the first that runs on the device.
        chips: 1, or 4 for `FOUR_CHIPS`.
        dtype: None stands for the dtype that the device trains in.
        report: It is told the op under way, and what fraction of all the work is done.
    """
    stay_on_host()
    target, toolchain = named_target(device), toolchain_for(device)
    dtype, chosen = dtype or training_dtype(target), _choose_backend(backend, target)

    def has_backend(op: str) -> bool:
        return not backend or (op in KERNELS and backend in KERNELS[op].backends())

    if lacking := [op for op in ops if op in KERNELS and not has_backend(op)]:
        raise UsageError(f"{backend} has no kernel for {', '.join(lacking)}. Run: rlx-jax ops")
    devices = toolchain.open_devices(device, chips)

    def build(f: Function, *types: object) -> Program:
        try:
            return dict(toolchain.inspect(devices[0], lower_for(devices, f, *types)))
        except Exception as error:  # Compilers raise many types, and the report should go on.
            return {"error": f"{type(error).__name__}: {error}"}

    names = list(dict.fromkeys(ops or filter(has_backend, BENCHMARKS)))
    workloads = [
        (op, BENCHMARKS[op].build(dtype, **size))
        for op in names
        for size in (BENCHMARKS[op].sizes.accelerator, *BENCHMARKS[op].sizes.awkward * (chips == 1))
    ]
    workloads += [
        (op, add_epilogue(BENCHMARKS[op].build(dtype, **BENCHMARKS[op].sizes.accelerator)))
        for op in _ops_that_inline(names, chosen) * (chips == 1)
    ]
    results: list[Result] = []
    for op, workload in workloads:
        for name, make in PASSES.items():
            report(op, len(results) / (len(workloads) * len(PASSES)))
            f, types = make(workload.ours), argument_types(workload, chips)
            with rlx.dispatch("prefer_native"):
                default = main_entry(rlx.explain(f, *types, device=device))
            native = _build_native(f, types, device, chosen, build)
            # With no native, the program that matters is the one that the policy falls back to.
            with rlx.dispatch("force_common" if native else "prefer_native"):
                common = build(f, *types)
            results.append(
                {
                    "op": op,
                    "size": workload.label,
                    "pass": name,
                    "default": default.path,
                    "reason": default.reason,
                    "native": native,
                    "common": common,
                }
            )
    failures = [problem for result in results for problem in _problems(result, device)]
    native_ops = {result["op"] for result in results if result["native"]}
    failures += [
        f"{op}: {backend} took none of its calls, so nothing native was compiled"
        for op in ops
        if backend and op not in native_ops
    ]
    return {
        "device": target.device_kind,
        "chips": chips,
        "backend": chosen,
        "dtype": dtype,
        "jax": jax.__version__,
        "cases": results,
        "failures": failures,
    }


def _ops_that_inline(ops: Sequence[str], backend: str) -> list[str]:
    """Returns one op for each of the backend's natives that can run a chain inside its kernel."""
    natives = {
        native: op
        for op in ops
        for native in (KERNELS[op].natives if op in KERNELS else ())
        if native.backend == backend and (inlining := native.load().inlining) and inlining.steps
    }
    return list(natives.values())


def _choose_backend(wanted: str | None, target: Target) -> str:
    for name in [wanted] if wanted else PALLAS_BACKENDS:
        backend = BACKENDS[name]
        if backend.platform == target.platform and not backend.unsupported_reason(target):
            return name
    raise UsageError(f"{wanted} does not run on {target.device_kind} with this JAX.")


def argument_types(workload: Workload, chips: int) -> tuple[list[ShapeDtypeStruct], Any]:
    """Returns the types of the operands and of the cotangent.

    Four chips split the batch one way, and the workload's `model_axes` the other.
    """
    if chips == 1:
        return list(workload.types), workload.result_type
    batch, operands = jax.tree.leaves(workload.result_type)[0].shape[0], []
    for t, model in itertools.zip_longest(workload.types, workload.model_axes):
        spec = ["model" if axis == model else None for axis in range(t.ndim)]
        spec[0] = "data" if t.shape[0] == batch else spec[0]
        operands.append(t.update(sharding=NamedSharding(FOUR_CHIPS, jax.P(*spec))))
    with jax.sharding.use_abstract_mesh(FOUR_CHIPS):
        return operands, jax.eval_shape(workload.ours, *operands)


def _build_native(
    f: Function, types: Sequence[object], device: str, backend: str, build: Callable[..., Program]
) -> Program | None:
    """Compiles `f` with the backend's natives, or returns None if it has none for the call."""
    try:
        with rlx.dispatch("force_native"), only_backend(backend):
            entry = main_entry(rlx.explain(f, *types, device=device))
            if entry.path != "native":
                return None
            return {"backend": entry.backend, **build(f, *types)}
    except rlx.LegalizeError:
        return None


def _problems(result: Result, device: str) -> list[str]:
    place = f"{result['op']} {result['size']} {result['pass']}"
    native, common = result["native"] or {}, result["common"]
    problems = [
        f"{place}, {path}: {program['error']}"
        for path, program in (("native", native), ("common", common))
        if "error" in program
    ]
    spilled = int(native.get("spill_bytes", 0))
    if spilled > (0 if device == "h100" else _FEW_SPILLED):
        problems.append(f"{place}, native: spills {spilled} bytes of registers")
    # In Mosaic GPU the order of the `wgmma`s is ours. In Triton it is its compiler's.
    if native.get("serialized") and native["backend"] == "mosaic_gpu":
        problems.append(f"{place}, native: its matmuls on the tensor cores cannot overlap")
    if gathers := (native or common).get("all_gathers"):
        problems.append(f"{place}: has {gathers} all-gathers")
    return problems


def verdicts(compilation: Compilation, device: str) -> dict[Claim, bool]:
    """Returns whether each lowering that a run tried became machine code.

    A lowering has compiled if no size failed, and it took the training pass at one size or more.
    So a native that has come to refuse every size does not pass for compiled.
    """
    found, backend = {}, compilation["backend"]
    for op in dict.fromkeys(case["op"] for case in compilation["cases"] if case["op"] in KERNELS):
        cases = [case for case in compilation["cases"] if case["op"] == op]
        natives = [(case["pass"], case["native"]) for case in cases if case["native"]]
        # If this backend had no native and the policy chose another's, no common code was built.
        commons = [
            (case["pass"], case["common"])
            for case in cases
            if case["native"] or case["default"] == "common"
        ]
        # The natives in a composite op are those of its parts, which have claims of their own.
        tried = {backend: natives if backend in KERNELS[op].backends() else []}
        for name, programs in (tried | ({"common": commons} if commons else {})).items():
            has_trained = any(which == "forward_backward" for which, _ in programs)
            has_failed = any("error" in program for _, program in programs)
            found[Claim(op, name, device)] = has_trained and not has_failed
    return found
