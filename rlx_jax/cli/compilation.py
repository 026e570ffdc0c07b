"""`rlx-jax compile`: every native, to machine code, for a device that is absent."""

import argparse
import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any, cast

import jax
from jax.sharding import NamedSharding

import rlx_jax as rlx
from rlx_jax.bench.errors import UsageError
from rlx_jax.bench.toolchains import FOUR_CHIPS, Toolchain, lower_for, stay_on_host
from rlx_jax.bench.workloads import FAMILIES, training_dtype
from rlx_jax.bench.workloads.workload import PASSES, Function, Workload, telling
from rlx_jax.cli import output
from rlx_jax.core.kernel import KERNELS
from rlx_jax.policy.backends import BACKENDS, PALLAS_BACKENDS
from rlx_jax.policy.config import only_backend
from rlx_jax.policy.targets import named_target


def run(options: argparse.Namespace) -> int:
    """Returns 1 if anything fails to compile, spills registers in a native, or gathers."""
    stay_on_host()
    target = named_target(options.device)
    module = importlib.import_module(f"rlx_jax.bench.toolchains.{target.platform}")
    toolchain = cast(Toolchain, module)
    devices = toolchain.open_devices(options.device, options.chips)
    dtype = options.dtype or training_dtype(target)
    runnable = (
        name
        for name in ([options.backend] if options.backend else PALLAS_BACKENDS)
        if BACKENDS[name].platform == target.platform
        and not BACKENDS[name].unsupported_reason(target)
    )
    if (backend := next(runnable, None)) is None:
        raise UsageError(f"{options.backend} does not run on {target.device_kind} with this JAX.")

    def has_backend(op: str) -> bool:
        return not options.backend or (op in KERNELS and backend in KERNELS[op].backends())

    cases = [
        (kind, FAMILIES[kind].build(dtype, **size), name)
        for kind in dict.fromkeys(options.ops or filter(has_backend, FAMILIES))
        for size in (FAMILIES[kind].accelerator, *FAMILIES[kind].awkward * (options.chips == 1))
        for name in PASSES
    ]

    def build(f: Callable[..., Any], *types: Any) -> dict[str, Any]:
        try:
            return toolchain.inspect(devices[0], lower_for(devices, f, *types))
        except Exception as error:  # Compilers raise many types, and the report should go on.
            return {"error": f"{type(error).__name__}: {error}"}

    results = []
    with output.progress() as progress:
        task = progress.add_task("", total=len(cases))
        for kind, workload, name in cases:
            progress.update(task, description=kind, refresh=True)
            case = {"op": kind, "size": workload.label, "pass": name}
            f, types = PASSES[name](workload.ours), argument_types(workload, options.chips)
            results.append(case | _compile(f, types, options.device, backend, build))
            progress.advance(task)

    failures = [problem for result in results for problem in _problems(result)]
    figures = {
        "device": target.device_kind,
        "chips": options.chips,
        "backend": backend,
        "dtype": dtype,
        "jax": jax.__version__,
        "cases": results,
        "failures": failures,
    }
    output.publish(figures, options.json, functools.partial(_show, toolchain.COLUMNS))
    return 1 if failures else 0


def argument_types(workload: Workload, chips: int) -> tuple[Any, Any]:
    """Of the operands and the cotangent. Four chips split the batch, and the `model_axes`."""
    if chips == 1:
        return list(workload.types), workload.result_type
    batch, operands = jax.tree.leaves(workload.result_type)[0].shape[0], []
    for t, model in itertools.zip_longest(workload.types, workload.model_axes):
        spec = ["model" if axis == model else None for axis in range(t.ndim)]
        spec[0] = "data" if t.shape[0] == batch else spec[0]
        operands.append(t.update(sharding=NamedSharding(FOUR_CHIPS, jax.P(*spec))))
    with jax.sharding.use_abstract_mesh(FOUR_CHIPS):
        return operands, jax.eval_shape(workload.ours, *operands)


def _compile(
    f: Function, types: Any, device: str, backend: str, build: Callable[..., dict[str, Any]]
) -> dict[str, Any]:
    """Compiles the common lowering, and the native; or, with no native, the policy's fallback."""
    with rlx.dispatch("prefer_native"):
        default = telling(rlx.explain(f, *types, device=device))
    try:
        with rlx.dispatch("force_native"), only_backend(backend):
            entry = telling(rlx.explain(f, *types, device=device))
            native = (
                {"backend": entry.backend, **build(f, *types)} if entry.path == "native" else None
            )
    except rlx.LegalizeError:
        native = None
    with rlx.dispatch("force_common" if native else "prefer_native"):
        common = build(f, *types)
    return {"default": default.path, "reason": default.reason, "native": native, "common": common}


def _problems(result: dict[str, Any]) -> list[str]:
    place = f"{result['op']} {result['size']} {result['pass']}"
    problems = [
        f"{place}, {path}: {result[path]['error']}"
        for path in ("native", "common")
        if result[path] and "error" in result[path]
    ]
    if spilled := (result["native"] or {}).get("spill_bytes"):
        problems.append(f"{place}, native: spills {spilled} bytes of registers")
    if gathers := (result["native"] or result["common"]).get("all_gathers"):
        problems.append(f"{place}: has {gathers} all-gathers")
    return problems


def _show(columns: dict[str, str], figures: dict[str, Any]) -> None:
    def cell(case: dict[str, Any], key: str) -> str:
        values = [(case[path] or {}).get(key) for path in ("native", "common")]
        return " / ".join("-" if value is None else f"{value:,}" for value in values)

    columns = {"kernels": "kernels", "temporary_bytes": "temporary bytes", **columns}
    rows = [
        [case["op"], case["size"], case["pass"].replace("_", " + "), case["default"]]
        + [cell(case, key) for key in columns]
        for case in figures["cases"]
    ]
    title = f"{figures['chips']} × " * (figures["chips"] > 1)
    title += f"{figures['device']}, {figures['dtype']}, JAX {figures['jax']}"
    title += f": {figures['backend']} / common"
    screen = output.console()
    screen.print(output.table(title, ["op", "size", "pass", "default", *columns.values()], rows))
    fallbacks = (case for case in figures["cases"] if case["default"] == "common")
    for note in dict.fromkeys(f"{case['op']} is common. {case['reason']}" for case in fallbacks):
        screen.print(note)
    for failure in figures["failures"]:
        screen.print(f"FAILED {failure}", style="red")
    screen.print(f"{len(rows)} cases, {len(figures['failures'])} failures")
