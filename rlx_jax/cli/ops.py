"""`rlx-jax ops`: the kernel × backend table, or the status of every kind."""

import argparse

from rlx_jax.bench import status
from rlx_jax.cli import output
from rlx_jax.core.kernel import KERNELS, Kernel
from rlx_jax.ir.kinds import OpKind
from rlx_jax.policy.backends import BACKENDS

_HEADERS = ["kind", "flags", "status", "detail"]
_PAGE = """\
# Kinds

Every kind of the [capability table](dispatch.md#kinds-and-claims). `rlx-jax ops --markdown` writes
this page. A kind that is classified only has flags, so that a backend can claim it, and no
function. Where JAX has a family of functions, one is named.

A backend is marked with the furthest that it has been checked: *run* on hardware, *compiled* to
machine code, *interpreted*, or only *lowered*. [Ops](ops.md#backends) has the devices.
"""


def run(options: argparse.Namespace) -> int:
    if options.markdown:
        print(page(), end="")
    elif options.all:
        output.console().print(output.table("Kinds", _HEADERS, list(map(_row, OpKind))))
    else:
        rows = [
            [kind, "yes", *(_roles(kernel, backend) for backend in BACKENDS)]
            for kind, kernel in sorted(KERNELS.items())
        ]
        title = "Kernels; yes is forward and backward"
        output.console().print(output.table(title, ["kernel", "common", *BACKENDS], rows))
    return 0


def _roles(kernel: Kernel, backend: str) -> str:
    roles = [role for role in ("forward", "backward") if backend in kernel.backends(role)]
    return "yes" if len(roles) == 2 else "".join(roles) or "-"


def page() -> str:
    rows = [_HEADERS, ["---"] * len(_HEADERS), *map(_row, OpKind)]
    return _PAGE + "\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _row(kind: OpKind) -> list[str]:
    return [kind.value, ", ".join(str(flag.name) for flag in kind.caps) or "-", *_status(kind)]


def _status(kind: OpKind) -> tuple[str, str]:
    for name, kernel in KERNELS.items():
        if kernel.kind == kind:
            backends = [f"{b} ({status.checked(name, b)})" for b in ("common", *kernel.backends())]
            return "rlx kernel", f"rlx.{name}: {', '.join(backends)}"
    if kind in status.JAX_FUNCTIONS:
        return "JAX's own", status.JAX_FUNCTIONS[kind]
    if forward := status.forward_of(kind):
        return "derivative", f"of {forward}"
    return "structural" if kind in status.STRUCTURAL else "classified only", "-"
