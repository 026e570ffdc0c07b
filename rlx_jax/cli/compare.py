"""`rlx-jax compare`: native against common against stock, on this device."""

import argparse

from rlx_jax.bench import plot
from rlx_jax.bench.comparison import Comparison, OpFigures, compare_ops
from rlx_jax.bench.workload import PassName
from rlx_jax.cli import output

_PASS_NAMES: dict[PassName, str] = {"forward": "forward", "forward_backward": "forward + backward"}


def run(options: argparse.Namespace) -> int:
    if options.plot:
        plot.check(options.plot)
    with output.progress() as progress:
        figures = compare_ops(
            options.ops,
            dtype=options.dtype,
            seconds=options.seconds,
            small=options.small,
            report=output.reporter(progress),
            warn=progress.console.print,
        )
    output.publish(figures, options.json, _show)
    if options.plot:
        plot.draw(figures).savefig(options.plot, dpi=150)
    return 0


def _show(figures: Comparison) -> None:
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


def _rows(op: OpFigures) -> list[list[str]]:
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
