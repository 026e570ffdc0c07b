"""Matches the recurrence `h = exp(dt · a) · h + dt · b · x`, and calls `selective_scan` for it.

The factors may be multiplied in the body or before the scan, and `readouts` finds `y = Σ c · h`.

Terms are in the frame of the stacked states. Factors and axes get their roles from what varies
along what, so neither the order of a product nor the layout of the state matters:

- The state axis is the one that `y` sums over. The samples are the other axes along which `b` or
  `c` varies, and the channels are the rest.
- In the exponent, `a` is the same at every step, and `dt` is not.
- In what is added, `b` varies along the state axis, and `x` is what remains beside `dt`.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.graph import Node, Value
from rlx_jax.passes.matcher.layouts import Layout, Shape
from rlx_jax.passes.matcher.rewrites import Miss, Operand, Rewrite, attempt
from rlx_jax.passes.matcher.table import pattern
from rlx_jax.passes.matcher.terms import Term, as_view, is_float, precision, term
from rlx_jax.passes.patterns.scans.loops import Loop
from rlx_jax.passes.patterns.scans.readouts import Readout, inverse, miss, readout
from rlx_jax.primitives.state_spaces import selective_scan

_RAISED = Mark("raised", OpKind.SELECTIVE_SCAN, "raised from a scan over single steps")
_LONGEST = 96  # One step has about 20 equations, and the body of a scan over layers has hundreds.
_TIME = 0


@pattern(starts_from=OpCaps.NESTED_BODY, may_contain=OpCaps.BLAS)
def match(node: Node) -> Iterator[Rewrite | Miss | None]:
    if node.op != "scan" or len(node.eqn.params["jaxpr"].jaxpr.eqns) > _LONGEST:
        return
    length = node.eqn.params["length"]
    if not isinstance(length, int | np.integer) or length < 2:
        return
    loop = Loop(node)
    for result in loop.results:
        if not is_float(result) or result.aval.ndim < 2:
            continue
        state = loop.each_step(term(result)).inner
        addends = loop.args(state) if state.op == "add" else []
        # One addend must be a multiple of the carry. Its other factors are the decay.
        for carried, drive in itertools.permutations(addends, 2):
            for before, decay in loop.among([carried]):
                if loop.is_carry(before):
                    step = _Step(
                        loop, (loop.length, *result.aval.shape), state, before, decay, drive
                    )
                    yield attempt(step.rewrite) if step.resembles_mamba() else None


class _Factors(NamedTuple):
    """Each of the kernel's operands, and the skip term, as a list of factors."""

    x: list[Term]
    dt: list[Term]
    b: list[Term]
    c: list[Term]
    a: list[Term]
    skip: list[Term]


class _Step(NamedTuple):
    """One attempt to match a body that computes `state = decay · before + drive`."""

    loop: Loop
    shape: Shape
    state: Term
    before: Term
    decay: list[Term]
    drive: Term

    def _axes(self, *parts: Term) -> set[int]:
        """Returns the axes of the state along which any of these terms varies."""
        digits = list(enumerate(layouts.axes_of(self.shape)))[1:]
        return {axis for axis, digit in digits if any(t.varies(digit) for t in parts)}

    def _digits(self, *groups: Iterable[int]) -> Layout:
        """Returns the frame's digits for these groups of axes, group by group."""
        digits = layouts.axes_of(self.shape)
        return tuple(digits[axis] for group in groups for axis in sorted(group))

    def _size(self, axes: Iterable[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def resembles_mamba(self) -> bool:
        """Returns whether it decays by `exp(step · rates)` and gains an outer product of inputs.

        Gated RNNs lack the outer product, and linear attention lacks the rates. For a scan that has
        both, any later failure is reported as a near miss.
        """
        loop = self.loop
        exponents = [loop.args(t)[0] for t, _ in loop.among(self.decay) if t.op == "exp"]
        parts = [t for t, _ in loop.among(exponents)]
        has_rates = any(self._axes(t) and not loop.changes(t) for t in parts)
        if not has_rates or not any(map(loop.changes, parts)):
            return False
        spans = [self._axes(t) for t, _ in loop.among([self.drive]) if loop.changes(t)]
        # In an outer product, each of two factors varies along an axis that the other lacks.
        return any(p - q and q - p for p, q in itertools.combinations(spans, 2))

    def rewrite(self) -> Rewrite:
        """Gives each axis and factor its role, or raises the `Miss` that says what does not fit."""
        loop = self.loop
        self._check_loop()
        read = readout(loop, self.state)
        # An axis is summed if every step along it goes to the same element of `y`.
        summed = {
            axis
            for axis, digit in enumerate(layouts.axes_of(self.shape))
            if digit[0] > 1 and layouts.is_constant(layouts.compose([digit], read.groups))
        }
        others = set(range(1, len(self.shape))) - summed
        if not summed or layouts.repeats(
            layouts.compose(self._digits([_TIME], others), read.groups)
        ):
            raise miss(loop, "y is not a sum over the state axis alone")
        factors = self._factors(read, summed)
        samples = self._axes(*factors.b, *factors.c) - summed
        channels = others - samples
        if self._size(channels) == 1 or samples & self._axes(*factors.a):
            raise miss(loop, "b or c differs between channels, or a between samples")
        self._check_body([*factors.x, *factors.dt, *factors.b, *factors.c], read.root.outputs[-1])
        return self._replacement(read, factors, samples, channels, summed)

    def _check_loop(self) -> None:
        """Raises a `Miss` if the scan does anything that the kernel does not."""
        loop = self.loop
        if loop.node.eqn.params["reverse"]:
            raise miss(loop, "it runs in reverse")
        if loop.node.eqn.effects:
            raise miss(loop, "its body has effects")
        if len(loop.results) > 1:
            raise miss(loop, "it carries more than the state")
        if len(loop.stacked) != 1:
            raise miss(loop, f"it stacks {len(loop.stacked)} results, and the kernel gives only y")
        if not is_float(loop.stacked[0]):
            raise miss(loop, "its result is not a float that the kernel computes with")
        # The carry must be read as it was written, with no transpose or broadcast.
        in_place = layouts.canonical([(loop.length, 0), (math.prod(self.shape[1:]), 1)])
        if self.before.inner.layout != in_place or layouts.repeats(loop.over_time(self.state)):
            raise miss(loop, "the elements of its state change places between steps")

    def _factors(self, read: Readout, summed: set[int]) -> _Factors:
        """Sorts the factors of the decay, the drive and the readout into the kernel's operands.

        Products are split no further than needed, as an operand may have other readers.
        """
        loop = self.loop
        if len(self.decay) != 1 or self.decay[0].op != "exp":
            raise miss(loop, "the state is scaled by more than exp(dt · a)")
        a, dt, drive = [], [], [self.drive]

        def is_settled(t: Term) -> bool:
            is_shared = any(t == found for found, _ in loop.among([self.drive]))
            return not loop.changes(t) or (is_shared and not self._axes(t) & summed)

        for t in self._outside(loop.split(loop.args(self.decay[0]), is_settled)):
            if not loop.changes(t):
                a.append(t)
                continue
            if self._axes(t) & summed:
                raise miss(loop, "dt varies along the axis that y sums over")
            # The kernel multiplies the drive by `dt` itself, so the same factor is taken out here.
            drive = next((rest for found, rest in loop.among(drive) if found == t), None)
            if drive is None:
                raise miss(loop, "what it adds to the state is not dt · b · x with the decay's dt")
            dt.append(t)
        c = self._outside(read.c)
        like_c = self._axes(*c) | summed
        drive = loop.split(drive, lambda t: not (axes := self._axes(t)) & summed or axes <= like_c)
        drive = self._outside(drive)
        b = [t for t in drive if self._axes(t) & summed]
        x = [t for t in drive if t not in b]
        if not (x and dt and b and a):
            raise miss(loop, "what it adds to the state is not dt · b · x")
        if not c:
            raise miss(loop, "it sums the state without weights c")
        return _Factors(x, dt, b, c, a, self._outside(read.skip))

    def _outside(self, parts: list[Term]) -> list[Term]:
        """Returns a product in factors that exist outside the body, where the kernel will be."""
        loop = self.loop
        parts = loop.split(parts, lambda t: not loop.is_inside(t))
        for t in filter(loop.is_inside, parts):
            if loop.is_carry(t) or t.inner.value is self.state.value:
                raise miss(loop, "it reads the state in more places than the recurrence does")
            raise miss(
                loop, f"an operand is computed in the body, by {t.op}, and not before the scan"
            )
        return parts

    def _check_body(self, sequences: list[Term], y: Value) -> None:
        """Raises a `Miss` for a `stop_gradient` or a coarse rounding in the body.

        The driver judges the nodes around the scan by the same rules, but cannot see these.
        """
        least = min(precision(dtype) for dtype in (y.aval.dtype, *(t.dtype for t in sequences)))
        for node in self.loop.body.nodes:
            if node.op == "stop_gradient":
                raise miss(self.loop, "a stop_gradient changes its derivative")
            for value in () if as_view(node) else filter(is_float, node.outputs):
                if not value.known and precision(value.aval.dtype) < least:
                    raise miss(self.loop, f"it rounds to {value.aval.dtype} on the way")

    def _replacement(
        self,
        read: Readout,
        factors: _Factors,
        samples: set[int],
        channels: set[int],
        summed: set[int],
    ) -> Rewrite:
        """Returns the rewrite, with each factor laid out as the kernel's operand."""
        loop, last, y = self.loop, self.loop.node.outputs[0], read.root.outputs[-1]
        # `x` and `dt` are `[B, T, D]`, `b` and `c` are `[B, T, N]`, and `a` is `[D, N]`.
        rows, columns = (samples, [_TIME], channels), (samples, [_TIME], summed)
        frames = rows, rows, columns, columns, (channels, summed)
        operands: list[Operand | Value | None] = [
            Operand(t.along(self._digits(*frame)), tuple(map(self._size, frame)))
            for parts, frame in zip(factors, frames, strict=False)
            for t in parts
        ]
        operands += [Operand(t, y.aval.shape) for t in factors.skip]
        frame, initial = (samples, channels, summed), term(loop.initial[0])
        given = Operand(
            initial.along(self._digits(*frame)), tuple(map(self._size, frame)), last.aval.dtype
        )
        operands.append(None if initial.number == 0 else given)
        sums = inverse(layouts.compose(self._digits(*rows), read.groups))
        # If the sum comes after the scan, that is the root, and the last state is a further result.
        is_after = read.root is not loop.node
        options = {
            "counts": tuple(map(len, factors)),
            "y_view": (layouts.compose(read.view, sums), y.aval.shape),
            "last_view": (inverse(layouts.canonical(self._digits(*frame))), last.aval.shape),
            "dtype": read.total.aval.dtype,
            "wide": accumulator(last.aval),
            "is_y_first": is_after,
        }
        return Rewrite(
            read.root,
            _build,
            [*operands, *loop.unread],  # Or the driver would count what makes those as matched.
            options,
            _RAISED,
            also=[last] if is_after else [],
            data=sum(map(len, factors[:4])),
            anchor=loop.node,
        )


def _build(
    *operands: Array,
    counts: tuple[int, ...],
    y_view: tuple[Layout, Shape],
    last_view: tuple[Layout, Shape],
    dtype: np.dtype,
    wide: np.dtype,
    is_y_first: bool,
) -> tuple[Array, Array]:
    """Calls `selective_scan`. `counts` gives the number of factors in each of its operands."""

    def product(parts: list[Array]) -> Array:
        """Multiplies factors. A lone one keeps its dtype, as the kernel widens what it reads."""
        widened = (part.astype(accumulator(wide, part)) for part in parts)
        return parts[0] if len(parts) == 1 else functools.reduce(operator.mul, widened)

    given = iter(operands)
    *groups, skip = (list(itertools.islice(given, count)) for count in counts)
    x, dt, b, c, a = map(product, groups)
    # The kernel gives `y` the dtype of `x`, and computes in the widest that it is given.
    x, a = x.astype(jnp.promote_types(x.dtype, dtype)), a.astype(accumulator(wide, a))
    y, last = selective_scan(x, dt, a, b, c, initial_state=next(given))
    y, last = layouts.arrange(y, *y_view), layouts.arrange(last, *last_view)
    y = y + product(skip) if skip else y
    return (y, last) if is_y_first else (last, y)
