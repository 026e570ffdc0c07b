"""The `rlx-jax` command."""

import argparse
import importlib
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import rlx_jax
from rlx_jax.cli.errors import UsageError
from rlx_jax.policy.targets import NAMED_TARGETS
from rlx_jax.primitives.factory import KERNELS

_DTYPES = ("float32", "bfloat16", "float16")


def _op(name: str) -> str:
    if name not in KERNELS:
        raise argparse.ArgumentTypeError(
            f"{name!r} is no kernel. Choose from: {', '.join(sorted(KERNELS))}"
        )
    return name


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, but got {text}")
    return float(text)


def _output(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} must name a file in a folder that exists")
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rlx-jax", description="Measure and inspect rlx kernels.")
    parser.add_argument("--version", action="version", version=f"rlx-jax {rlx_jax.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(module=module)
        return sub

    compare = command("compare", "compare", "time native, common and stock code on this device")
    compile_ = command("compile", "compilation", "compile the natives for a device that is absent")
    command("ops", "ops", "list the kernels and their backends")

    for sub in (compare, compile_):
        sub.add_argument("ops", nargs="*", type=_op, metavar="OP", help="default: every kernel")
        sub.add_argument("--dtype", choices=_DTYPES, help="default: what the device trains in")
        sub.add_argument(
            "--json",
            nargs="?",
            const=Path("-"),
            type=_output,
            metavar="FILE",
            help="write the figures as JSON; with no FILE, print them in place of the table",
        )
    compare.add_argument(
        "--plot",
        nargs="?",
        const=Path("compare.png"),
        type=_output,
        metavar="FILE",
        help="draw the speed-ups (default: compare.png; needs matplotlib)",
    )
    compare.add_argument("--seconds", type=_seconds, help="time to spend timing each op")
    compare.add_argument("--small", action="store_true", help="use small inputs, for a quick check")
    accelerators = [name for name, target in NAMED_TARGETS.items() if target.platform != "cpu"]
    compile_.add_argument("--device", required=True, type=str.lower, choices=accelerators)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    parser = _parser()
    options = parser.parse_args(argv)
    if str(getattr(options, "json", "")) in KERNELS or str(getattr(options, "plot", "")) in KERNELS:
        parser.error("an OP was taken for a FILE: put the ops before --json and --plot")
    try:
        return importlib.import_module(f"{__name__}.{options.module}").run(options)
    except UsageError as error:
        print(f"rlx-jax: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
