"""The parts of the docs that are generated from the kernels and the record of what compiled.

In a Markdown file, the text between `<!-- generated: NAME -->` and `<!-- /generated -->` is that of
`BLOCKS[NAME]`. The page of kinds is generated whole.
"""

import re
from collections.abc import Callable
from pathlib import Path

from rlx_jax.bench.errors import UsageError
from rlx_jax.bench.record import Checked, Claim, Record
from rlx_jax.bench.status import Table, backend_status, kinds_table
from rlx_jax.core.kernel import KERNELS
from rlx_jax.policy.backends import BACKENDS
from rlx_jax.policy.targets import NAMED_TARGETS

COMMAND = "rlx-jax ops --write-docs"

_BLOCK = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- /generated -->)", re.DOTALL)
_KINDS_INTRODUCTION = f"""\
# Kinds

Every kind of the [capability table](dispatch.md#kinds-and-claims). `{COMMAND}` writes
this page. Where JAX has a family of functions, one is named.

A backend is marked with the furthest that it has been checked: *run* on hardware, *compiled* to
machine code, *interpreted*, or only *lowered*. [Ops](ops.md#backends) has the devices.
"""


def _markdown(table: Table) -> str:
    rows = [table.headers, ["---"] * len(table.headers), *table.rows]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def kinds_page() -> str:
    return f"{_KINDS_INTRODUCTION}\n{_markdown(kinds_table())}"


def natives_sentence() -> str:
    """Returns the README's count of the ops that have native kernels for each sort of device."""
    platforms = [{BACKENDS[b].platform for b in kernel.backends()} for kernel in KERNELS.values()]
    cpu, gpu, tpu = (sum(name in own for own in platforms) for name in ("cpu", "cuda", "tpu"))
    everywhere = sum(own >= {"cpu", "cuda", "tpu"} for own in platforms)
    return (
        f"Of the {len(KERNELS)} ops, {cpu} have native kernels for CPUs, {gpu} for NVIDIA GPUs and "
        f"{tpu} for TPUs;\n{everywhere} have all three, and {platforms.count(set())} have none of "
        "their own.\n"
    )


def backends_section() -> str:
    """Returns a table of how far each backend has been checked, and the natives not compiled."""
    record = Record.load()

    def devices(backend: str, ops: list[str], checked: Checked) -> str:
        counts = {
            device if target.platform == "tpu" else device.upper(): sum(
                record.claims.get(Claim(op, backend, device)) == checked for op in ops
            )
            for device, target in NAMED_TARGETS.items()
        }
        return ", ".join(f"{device} ({count})" for device, count in counts.items() if count) or "-"

    rows, notes = [], []
    for backend in ("common", *BACKENDS):
        ops = [op for op, kernel in KERNELS.items() if backend in ("common", *kernel.backends())]
        statuses = {op: backend_status(op, backend, record) for op in sorted(ops)}
        found = list(statuses.values())
        summary = ", ".join(f"{name} ({found.count(name)})" for name in sorted(set(found)))
        compiled = [devices(backend, ops, "ci"), devices(backend, ops, "once")]
        rows.append([f"`{backend}`", str(len(ops)), summary, *compiled])
        if waiting := [f"`{op}`" for op, status in statuses.items() if status == "interpreted"]:
            notes.append(f"\nOn `{backend}`, these have not been compiled: {', '.join(waiting)}.\n")
    headers = ["Backend", "Ops", "Status", "Compiled in every CI run", "Compiled once"]
    legend = (
        "\nNumbers in brackets count ops. The status is the furthest that an op has been checked:\n"
        "*run* on a CPU, *compiled* to machine code, *interpreted*, or only *lowered*.\n"
    )
    return _markdown(Table(headers, rows)) + legend + "".join(notes)


BLOCKS: dict[str, Callable[[], str]] = {"natives": natives_sentence, "backends": backends_section}


def _fill_blocks(path: Path) -> str:
    def fill(match: re.Match[str]) -> str:
        opening, name, closing = match.groups()
        if name not in BLOCKS:
            raise UsageError(f"{path} has a block {name!r}. Choose from: {', '.join(BLOCKS)}")
        return opening + BLOCKS[name]() + closing

    return _BLOCK.sub(fill, path.read_text("utf-8"))


def stale_pages(root: Path) -> dict[Path, str]:
    """Returns the right text of each page of a checkout whose generated parts are out of date."""
    readme, kinds = root / "README.md", root / "docs" / "kinds.md"
    if not (readme.is_file() and kinds.is_file()):
        raise UsageError(f"Run `{COMMAND}` in the root of a checkout, which has docs/kinds.md.")
    pages = {path: _fill_blocks(path) for path in (readme, *sorted(root.glob("docs/**/*.md")))}
    pages[kinds] = kinds_page()
    return {path: text for path, text in pages.items() if text != path.read_text("utf-8")}


def write_pages(root: Path) -> list[Path]:
    """Brings the generated parts of the docs up to date, and returns the files that changed."""
    pages = stale_pages(root)
    for path, text in pages.items():
        path.write_text(text, "utf-8")
    return list(pages)
