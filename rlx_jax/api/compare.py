"""`compare`, which says whether fusing keeps a call's results, and what it gains."""

import dataclasses
import html
import math
from typing import NamedTuple

import numpy as np

from rlx_jax.api.agreement import judge
from rlx_jax.api.contenders import compile_both
from rlx_jax.passes.report import Report
from rlx_jax.policy.options import flag, real
from rlx_jax.timing import race, speedup


class _Costs(NamedTuple):
    """What one side of a comparison takes."""

    seconds: float
    temporaries: float
    compile_seconds: float


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. It prints as a table."""

    matches: bool
    """Whether the results, and any gradients, are the same up to rounding."""
    error: float
    """The relative error of the worst array. It is infinite if an integer or a NaN differs."""
    speedup: float
    """The stock time over the fused time, so more than 1 is faster."""
    memory_ratio: float
    """The fused side's temporary buffers over the stock side's, so less than 1 is smaller."""
    compile_ratio: float
    """The fused side's time to trace, lower and compile, over the stock side's."""
    report: Report
    """What `explain` says of the fused side."""
    _worst: str
    _stock: _Costs
    _fused: _Costs

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in rows
        ]
        return "\n".join([self._title(), *lines])

    def _repr_html_(self) -> str:
        head, *body = self._rows()
        rows = ["".join(f"<th>{cell}</th>" for cell in head)]
        rows += ["".join(f"<td>{cell}</td>" for cell in row) for row in body]
        caption = f"<caption>{html.escape(self._title())}</caption>"
        return f"<table>{caption}{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"

    def _title(self) -> str:
        verdict = "match" if self.matches else f"DIFFER in {self._worst}"
        return f"On {self.report.device}, the results {verdict} (relative error {self.error:.1e})"

    def _rows(self) -> list[tuple[str, ...]]:
        sides = self._stock, self._fused
        return [
            ("", "stock", "rlx", ""),
            ("time", *(_duration(s.seconds) for s in sides), f"{self.speedup:.2f}× as fast"),
            (
                "temporaries",
                *(f"{s.temporaries / 2**20:.2f} MiB" for s in sides),
                f"{self.memory_ratio:.2f}× as much",
            ),
            (
                "compiling",
                *(_duration(s.compile_seconds) for s in sides),
                f"{self.compile_ratio:.2f}× as long",
            ),
        ]


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.4g} {unit}"


def compare(
    f: object,
    /,
    *args: object,
    grad: bool = False,
    save_memory: bool = False,
    seconds: float = 2.0,
    **kwargs: object,
) -> Comparison:
    """Runs `f(*args, **kwargs)` as it is and on rlx, and compares results, time and memory.

    Both sides are compiled with `jax.jit`, and timed in turns on the device that holds the arrays.
    Arrays and parameters are arguments of the programs, and everything else is static. The model's
    state, such as its RNGs and batch statistics, is left as it was.

    Args:
        f: A function, a model that `accelerate` takes, or a method of one. A Linen model takes the
            arguments of `apply`. What is fused or accelerated already is compared with its stock
            form.
        *args: Its arguments.
        grad: Whether to add the backward pass, with random cotangents. It differentiates with
            respect to a model's parameters, or a function's first argument.
        save_memory: Whether to take every trade of time for memory, as in `fuse`.
        seconds: How long to time for. Each side is timed at least five times.
        **kwargs: Its keyword arguments.

    Returns:
        A `Comparison`, which prints as a table.

    Raises:
        TypeError: If `f` is neither a function nor a model, or an argument is not a real array.
        ValueError: If `seconds` is negative, or there is nothing to compare or to differentiate.

    Examples:
        >>> import jax.numpy as jnp
        >>> f = lambda x: x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)
        >>> compare(f, jnp.arange(16.0).reshape(2, 8), grad=True, seconds=0.1).matches
        True
    """
    grad, save_memory = flag("compare", "grad", grad), flag("compare", "save_memory", save_memory)
    seconds = real("compare", "seconds", seconds)
    if not 0 <= seconds < math.inf:
        raise ValueError(
            f"compare times for a finite number of seconds, 0 or more, but got {seconds!r}. Pass "
            "one such as seconds=2."
        )
    contenders = compile_both(f, args, kwargs, grad=grad, save_memory=save_memory)
    verdict = judge(contenders)
    sides = {"stock": contenders.stock, "fused": contenders.fused}
    times = race({name: side.run for name, side in sides.items()}, seconds)
    stock, fused = (
        _Costs(float(np.median(times[name])), side.temporaries, side.compile_seconds)
        for name, side in sides.items()
    )
    if stock.temporaries:
        memory_ratio = fused.temporaries / stock.temporaries
    else:
        memory_ratio = math.inf if fused.temporaries else 1.0
    return Comparison(
        matches=verdict.matches,
        error=verdict.error,
        speedup=speedup(times["stock"], times["fused"]),
        memory_ratio=memory_ratio,
        compile_ratio=fused.compile_seconds / stock.compile_seconds,
        report=contenders.fused.explain(),
        _worst=verdict.where,
        _stock=stock,
        _fused=fused,
    )
