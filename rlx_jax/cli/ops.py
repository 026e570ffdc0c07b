"""`rlx-jax ops`: the kernel × backend table, or the standing of every kind."""

import argparse

from rlx_jax.cli import output, standing
from rlx_jax.ir.kinds import OpKind
from rlx_jax.policy.backends import BACKENDS
from rlx_jax.primitives.declaration import Declaration
from rlx_jax.primitives.factory import KERNELS

_HEADERS = ["kind", "flags", "standing", "detail"]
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


def _roles(kernel: Declaration, backend: str) -> str:
    roles = [role for role in ("forward", "backward") if backend in kernel.backends(role)]
    return "yes" if len(roles) == 2 else "".join(roles) or "-"


def page() -> str:
    rows = [_HEADERS, ["---"] * len(_HEADERS), *map(_row, OpKind)]
    return _PAGE + "\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _row(kind: OpKind) -> list[str]:
    return [kind.value, ", ".join(str(flag.name) for flag in kind.caps) or "-", *_standing(kind)]


def _standing(kind: OpKind) -> tuple[str, str]:
    for name, kernel in KERNELS.items():
        if kernel.kind == kind:
            backends = [f"{b} ({standing.checked(name, b)})" for b in ("common", *kernel.natives)]
            return "rlx kernel", f"rlx.{name}: {', '.join(backends)}"
    if kind in standing.JAX_FUNCTIONS:
        return "JAX's own", standing.JAX_FUNCTIONS[kind]
    if forward := standing.forward_of(kind):
        return "derivative", f"of {forward}"
    return "structural" if kind in standing.STRUCTURAL else "classified only", "-"
