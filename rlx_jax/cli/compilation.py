"""`rlx-jax compile`: natives or whole training steps, to machine code, for an absent device."""

import argparse
import functools
import sys

import jax

from rlx_jax.bench import claims, gate, record
from rlx_jax.bench.compilation import Compilation, Result, compile_ops, toolchain_for, verdicts
from rlx_jax.bench.errors import UsageError
from rlx_jax.cli import output
from rlx_jax.policy.targets import named_target


def run(options: argparse.Namespace) -> int:
    """Returns 1 if there are failures, which with `--check` include false claims of the record."""
    if options.steps or not options.device:
        return _run_steps(options)
    with output.progress() as progress:
        figures = compile_ops(
            options.ops,
            device=options.device,
            backend=options.backend,
            chips=options.chips,
            dtype=options.dtype,
            report=output.reporter(progress),
        )
    found = verdicts(figures, options.device)
    if options.check:
        figures["failures"] += [
            f"{op}: {record.PATH.name} says that {backend} compiles for {device}, and it did not"
            for op, backend, device in record.Record.load().refuted_by(found)
        ]
    columns = toolchain_for(options.device).COLUMNS
    output.publish(figures, options.json, functools.partial(_show, columns))
    if options.record:
        try:
            record.Record.load().update(found, options.record).save()
        except OSError as error:
            raise UsageError(f"cannot write {record.PATH}: {error}") from None
        print(f"Updated {record.PATH}. Now run: {claims.COMMAND}", file=sys.stderr)
    return 1 if figures["failures"] else 0


def _run_steps(options: argparse.Namespace) -> int:
    if options.ops or options.backend or options.record or options.chips > 1:
        raise UsageError("ops, --backend, --chips and --record need a --device, and no --steps.")
    if options.device and named_target(options.device).platform != "cuda":
        raise UsageError(f"Steps are counted only for GPUs, and {options.device} is not one.")
    devices = [options.device] if options.device else gate.CARDS
    with output.progress() as progress:
        steps = gate.compile_steps(devices, options.dtype, output.reporter(progress))
    output.publish(steps, options.json, _show_steps)
    return 1 if any(step["failures"] for step in steps) else 0


def _show_steps(steps: list[gate.StepFigures]) -> None:
    def cell(step: gate.StepFigures, key: str) -> str:
        ours, stock = step["ours"][key], step["stock"][key]
        pair = " / ".join(f"{n / 2**20:,.0f}" if "bytes" in key else str(n) for n in (ours, stock))
        return pair + " MiB" * ("bytes" in key) + (f" ({ours / stock:.2f})" if stock else "")

    rows = [
        [step["device"], step["dtype"], step["step"], str(step["size"])]
        + [cell(step, key) for key in gate.FIGURES]
        for step in steps
    ]
    screen, title = output.console(), f"Training steps, JAX {jax.__version__}: ours / stock"
    screen.print(
        output.table(title, ["card", "dtype", "block", "input", *gate.FIGURES.values()], rows)
    )
    failures = [failure for step in steps for failure in step["failures"]]
    for failure in failures:
        screen.print(f"FAILED {failure}", style="red")
    screen.print(f"{len(rows)} steps, {len(failures)} failures")


def _show(columns: dict[str, str], figures: Compilation) -> None:
    def cell(case: Result, key: str) -> str:
        values = [program.get(key) for program in (case["native"] or {}, case["common"])]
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
