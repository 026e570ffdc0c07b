"""`rlx-jax compile`: every native, to machine code, for a device that is absent."""

import argparse
import functools
import sys

from rlx_jax.bench import claims, record
from rlx_jax.bench.compilation import Compilation, Result, compile_ops, toolchain_for, verdicts
from rlx_jax.bench.errors import UsageError
from rlx_jax.cli import output


def run(options: argparse.Namespace) -> int:
    """Returns 1 if there are failures, which with `--check` include false claims of the record."""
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
