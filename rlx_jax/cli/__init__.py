"""The `rlx-jax` command."""

import argparse
import importlib
import math
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import rlx_jax
from rlx_jax.bench.errors import UsageError
from rlx_jax.policy.backends import PALLAS_BACKENDS
from rlx_jax.policy.targets import NAMED_TARGETS

_DTYPES = ("float32", "bfloat16", "float16")
_AXES = ("x", "y", "z", "-x", "-y", "-z")


def _ops() -> Collection[str]:
    from rlx_jax.bench.specs import BENCHMARKS  # This imports Flax, which `ops` does without.

    return BENCHMARKS


def _op(name: str) -> str:
    if name not in _ops():
        raise argparse.ArgumentTypeError(
            f"{name!r} has no workload. Choose from: {', '.join(sorted(_ops()))}"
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


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, but got {text}")
    return int(text)


def _size(text: str) -> tuple[int, int]:
    width, cross, height = text.lower().partition("x")
    return _count(width), _count(height if cross else width)


def _axis(text: str) -> list[int]:
    if text not in _AXES:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(_AXES)}, but got {text}")
    return [(name == text[-1]) * (-1 if text[0] == "-" else 1) for name in "xyz"]


def _color(text: str) -> list[float]:
    from PIL import ImageColor

    try:
        red, green, blue = ImageColor.getrgb(text)  # pyright: ignore[reportAssignmentType]
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a name or #rrggbb, but got {text}") from None
    return [red / 255, green / 255, blue / 255]


def _add_render_options(render: argparse.ArgumentParser) -> None:
    def option(
        name: str, kind: Callable[[str], object], default: str, summary: str, metavar: str
    ) -> None:
        summary += f" (default: {default})"
        render.add_argument(
            *name.split(), type=kind, default=default, help=summary, metavar=metavar
        )

    render.add_argument("scene", metavar="SCENE", help="a .ply, .splat or .spz file")
    option("-o --output", _output, "render.png", "a .png, .jpg, .gif or .webp", metavar="FILE")
    render.add_argument(
        "--orbit",
        nargs="?",
        const=48,
        type=_count,
        metavar="FRAMES",
        help="animate one turn around the scene (default: 48 frames)",
    )
    option("--size", _size, "512x512", "in pixels", metavar="WxH")
    option("--up", _axis, "-y", "the scene's up; write a minus as --up=-z", metavar="AXIS")
    option("--azimuth", float, "0", "how far round the camera is", metavar="DEGREES")
    option("--elevation", float, "15", "how far above the scene it is", metavar="DEGREES")
    option("--fov", float, "50", "the angle that the shorter side spans", metavar="DEGREES")
    option("--background", _color, "white", "a name or #rrggbb", metavar="COLOUR")


def _add_checkup_options(checkup: argparse.ArgumentParser) -> None:
    checkup.add_argument("ops", nargs="*", type=_op, metavar="OP", help="default: every native")
    checkup.add_argument(
        "-o",
        "--output",
        type=_output,
        default="rlx-jax-checkup.json",
        metavar="FILE",
        help="the file to send back (default: %(default)s)",
    )
    checkup.add_argument(
        "--minutes", type=_seconds, default=7.5, help="stop after this long (default: %(default)s)"
    )
    checkup.add_argument("--small", action="store_true", help="use small inputs, for a quick check")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rlx-jax", description="Measure and run rlx kernels.")
    parser.add_argument("--version", action="version", version=f"rlx-jax {rlx_jax.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(module=module)
        return sub

    compare = command("compare", "compare", "time native, common and stock code on this device")
    compile_ = command("compile", "compilation", "compile the natives for a device that is absent")
    ops = command("ops", "ops", "list the kernels and their backends")
    ops.add_argument("--all", action="store_true", help="list every kind of the capability table")
    ops.add_argument("--markdown", action="store_true", help="print that list as a docs page")
    ops.add_argument(
        "--write-docs",
        action="store_true",
        help="in a checkout, rewrite the generated parts of the README and the docs",
    )
    _add_render_options(command("render", "render", "draw a scene of Gaussian splats"))

    _add_checkup_options(
        command("checkup", "checkup", "check, time and tune every native on this device")
    )

    tune = command("tune", "tune", "time each lowering on this device, and keep the winners")
    tune.add_argument(
        "targets",
        nargs="+",
        metavar="TARGET",
        help="FILE.py:FUNCTION, for a function that returns (f, *args); or an op, as in compare",
    )
    for sub in (compare, compile_, tune):
        sub.add_argument("--dtype", choices=_DTYPES, help="default: what the device trains in")
    for sub in (compare, tune):
        sub.add_argument("--small", action="store_true", help="use small inputs, for a quick check")
    for sub in (compare, compile_):
        sub.add_argument("ops", nargs="*", type=_op, metavar="OP", help="default: every kernel")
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
    accelerators = [name for name, target in NAMED_TARGETS.items() if target.platform != "cpu"]
    compile_.add_argument(
        "--device",
        type=str.lower,
        choices=accelerators,
        help="with none, only whole training steps are compiled, for a T4, an A100 and an H100",
    )
    compile_.add_argument(
        "--steps", action="store_true", help="compile only the training steps, stock and ours"
    )
    compile_.add_argument(
        "--backend",
        choices=PALLAS_BACKENDS,
        help="compile only the kernels that this one has (default: the first that runs there)",
    )
    compile_.add_argument(
        "--chips",
        type=int,
        choices=(1, 4),
        default=1,
        help="4 splits the batch, and heads or the vocabulary, over a 2 × 2 mesh (default: 1)",
    )
    compile_.add_argument(
        "--check",
        action="store_true",
        help="fail if the record of what compiles claims something here that does not",
    )
    compile_.add_argument(
        "--record",
        choices=("ci", "once"),
        help="update that record; say ci only if CI runs this same command with --check",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    parser = _parser()
    options = parser.parse_args(argv)
    files = [path for name in ("json", "plot") if (path := getattr(options, name, None))]
    if any(str(path) in _ops() for path in files):
        parser.error("an OP was taken for a FILE: put the ops before --json and --plot")
    try:
        return importlib.import_module(f"{__name__}.{options.module}").run(options)
    except UsageError as error:
        print(f"rlx-jax: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
