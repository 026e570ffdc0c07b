"""Prints the zoo's table. It needs the `zoo` extra, and times PyTorch too if that is installed.

PYTHONPATH=benchmarks python -m zoo.table [--check] [--explain] [NAME ...]
"""

import argparse
import concurrent.futures
import dataclasses
import multiprocessing
import statistics
import sys

import jax
import numpy as np

from rlx_jax.api.agreement import judge
from rlx_jax.api.contenders import compile_both
from rlx_jax.bench.measure import import_torch
from rlx_jax.timing import keep_freed_memory, race, runner, speedup
from zoo import from_others, from_transformers

ENTRIES = {entry.name: entry for entry in from_transformers.ENTRIES + from_others.ENTRIES}
_COLUMNS = "Model", "Input", "Speed", "PyTorch", "Stock's time", "Temporaries", "Compiling", "Error"


@dataclasses.dataclass(frozen=True)
class Row:
    """One model's figures. Speeds, temporaries and compile times are relative to stock JAX."""

    cells: tuple[str, ...]
    speed: float
    faults: list[str]


def measure(name: str, options: argparse.Namespace) -> Row:
    """Compiles a model both ways, checks that they agree, and races them."""
    keep_freed_memory()
    if options.check:  # Tiny models take longer to optimise than to run.
        jax.config.update("jax_disable_most_optimizations", True)
    work = ENTRIES[name].build(options.check)
    sides = compile_both(work.function, work.args, {}, grad=work.is_training)
    verdict, report = judge(sides), sides.fused.explain()
    if options.explain:
        print(report, flush=True)
    faults = [] if verdict.matches else [f"{verdict.where} differs by {verdict.error:.1e}"]
    if options.check:
        summary = str(report).splitlines()[0]
        if not set(ENTRIES[name].summary.split(", ")) <= set(summary.split(", ")):
            faults.append(f"it should have {ENTRIES[name].summary}, but has {summary}")
        return Row((name, f"{verdict.error:.0e}", summary), 1.0, faults)

    runners = {"stock": sides.stock.run, "rlx": sides.fused.run}
    if work.pytorch and not options.no_pytorch and (torch := import_torch()):
        runners["pytorch"] = runner(work.pytorch(torch), wait=lambda result: None)
    times = race(runners, options.seconds)
    speeds = {side: speedup(times["stock"], times[side]) for side in times}
    cells = (
        name,
        work.label,
        f"{speeds['rlx']:.2f}×",
        f"{speeds['pytorch']:.2f}×" if "pytorch" in speeds else "",
        f"{np.median(times['stock']) * 1e3:,.0f} ms",
        f"{sides.fused.temporaries / sides.stock.temporaries:.2f} of "
        f"{sides.stock.temporaries / 2**20:,.0f} MiB",
        f"{sides.fused.compile_seconds / sides.stock.compile_seconds:.2f} of "
        f"{sides.stock.compile_seconds:.1f} s",
        f"{verdict.error:.0e}",
    )
    return Row(cells, speeds["rlx"], faults)


def _print(cells: tuple[str, ...]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="zoo", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {'; '.join(ENTRIES)}")
    parser.add_argument("--check", action="store_true", help="check tiny models, and time nothing")
    parser.add_argument("--explain", action="store_true", help="print what each model runs on")
    parser.add_argument("--no-pytorch", action="store_true")
    parser.add_argument("--seconds", type=float, default=8, help="how long to time each model")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in ENTRIES]:
        parser.error(f"there is no model named {unknown[0]!r}; choose from: {'; '.join(ENTRIES)}")
    names = options.names or list(ENTRIES)
    if not options.check:
        _print(_COLUMNS)
        _print(("---",) * len(_COLUMNS))
    # A timed model gets a new process, or it would find kernels that the last one compiled.
    tasks = None if options.check else 1
    context, rows = multiprocessing.get_context("spawn"), {}
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=tasks) as pool:
        for name, row in zip(names, pool.map(measure, names, [options] * len(names)), strict=True):
            rows[name] = row
            _print(row.cells)
    if not options.check:
        mean = statistics.geometric_mean(row.speed for row in rows.values())
        worst = min(rows, key=lambda name: rows[name].speed)
        median = statistics.median(row.speed for row in rows.values())
        print(f"\nGeometric mean {mean:.2f}×, median {median:.2f}×.")
        print(f"The worst is {worst}, at {rows[worst].speed:.2f}×.")
    faults = [f"{name}: {fault}" for name, row in rows.items() for fault in row.faults]
    print(*faults, sep="\n", file=sys.stderr, end="\n" if faults else "")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
