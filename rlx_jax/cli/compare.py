"""`rlx-jax compare`: native against common against stock, on this device."""

import argparse
from typing import Any

import flax
import jax

import rlx_jax
from rlx_jax.bench import plot
from rlx_jax.bench.measure import measure
from rlx_jax.bench.workloads import FAMILIES, training_dtype
from rlx_jax.cli import output
from rlx_jax.policy.targets import default_device, device_target
from rlx_jax.tuning.timing import keep_freed_memory

_TIMING_SECONDS = 70  # For all ops together.
_PASS_NAMES = {"forward": "forward", "forward_backward": "forward + backward"}


def run(options: argparse.Namespace) -> int:
    if options.plot:
        plot.check(options.plot)
    memory_kept = keep_freed_memory()
    target = device_target(default_device())
    on_cpu = target.platform == "cpu"
    dtype = options.dtype or training_dtype(target)
    seconds = options.seconds or (1 if options.small else _TIMING_SECONDS / len(FAMILIES))
    kinds = list(dict.fromkeys(options.ops or FAMILIES))

    results = []
    with output.progress() as progress:
        task = progress.add_task("", total=len(kinds))
        for index, kind in enumerate(kinds):

            def report(done: float, index: int = index) -> None:
                progress.update(
                    task, description=kinds[index], completed=index + done, refresh=True
                )

            report(0)
            family = FAMILIES[kind]
            size = family.size(target.platform, small=options.small)
            try:
                measured = measure(family.build(dtype, **size), seconds, report)
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error) or size is not family.accelerator:
                    raise
                progress.console.print(f"{kind}: out of memory at full size, so it is made smaller")
                measured = measure(family.build(dtype, **family.cpu), seconds, report)
            results.append({"op": kind, **measured})

    figures = {
        "device": f"CPU, {target.cores} cores" if on_cpu else target.device_kind,
        "dtype": dtype,
        "versions": {module.__name__: module.__version__ for module in (rlx_jax, jax, flax)},
        "allocator_keeps_memory": memory_kept,
        "ops": results,
    }
    output.publish(figures, options.json, _show)
    if options.plot:
        plot.draw(figures).savefig(options.plot, dpi=150)
    return 0


def _show(figures: dict[str, Any]) -> None:
    screen = output.console()
    versions = ", ".join(f"{name} {version}" for name, version in figures["versions"].items())
    screen.print(f"{figures['device']}; {figures['dtype']}; {versions}\n")
    for op in figures["ops"]:
        headers = [
            f"native ({variant['backend']})" if name == "native" else name
            for name, variant in op["variants"].items()
        ]
        screen.print(output.table(f"{op['op']} {op['size']}", ["", *headers], _rows(op)))
        for name, default in op["default"].items():
            if default["path"] == "common":
                screen.print(
                    f"  The {_PASS_NAMES[name]} is common by default. {default['reason']}\n"
                )
    screen.print("* is the default policy's choice. Times are medians of interleaved runs.")


def _rows(op: dict[str, Any]) -> list[list[str]]:
    variants = op["variants"]
    rows = [["error against float64", *(f"{v['error']:.1e}" for v in variants.values())]]
    for name, title in _PASS_NAMES.items():
        cells = [
            f"{v[name]['seconds'] * 1e3:.3g} ms, {v[name]['speedup']:.2f}×"
            + " *" * (variant == op["default"][name]["path"])
            for variant, v in variants.items()
        ]
        rows.append([title, *cells])
    training = [variant["forward_backward"] for variant in variants.values()]
    sizes = (figures["temporary_bytes"] for figures in training)
    rows.append(["temporary memory", *("-" if s is None else output.megabytes(s) for s in sizes)])
    bandwidth = f"share of {op['copy_bytes_per_second'] / 1e9:.0f} GB/s copy"
    rows.append([bandwidth, *(f"{figures['bandwidth_share']:.0%}" for figures in training)])
    return rows
