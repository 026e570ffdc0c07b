"""What the matchers of recurrences share: a body that computes `state = decay · before + drive`.

Terms are in the frame of the stacked states, whose first axis is time. Factors and axes get their
roles from what varies along what, so neither the order of a product nor the layout of the state
matters. The factors may be multiplied in the body or before the scan.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.passes.costs import why_slower_in_jnp
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.graph import Value
from rlx_jax.passes.matcher.layouts import Layout, Shape
from rlx_jax.passes.matcher.rewrites import Operand, Rewrite
from rlx_jax.passes.matcher.terms import Term, as_view, is_float, precision, term
from rlx_jax.passes.patterns.scans.loops import Loop
from rlx_jax.passes.patterns.scans.readouts import Readout, inverse, miss, readout
from rlx_jax.policy.targets import expected_target

TIME = frozenset({0})
Axes = frozenset[int]
Frame = tuple[Axes, ...]
"""For each axis of an operand, the axes of the stacked states that it merges."""
Product = tuple[list[Term], Frame]
"""An operand of a kernel, as its factors."""
_Restart = tuple[Term, bool]
"""A boolean term, and the value under which the state becomes 0."""


@dataclasses.dataclass(frozen=True)
class Step:
    """One reading of a scan's body."""

    loop: Loop
    shape: Shape
    state: Term
    carried: Term
    """The addend that is `decay · before`."""
    before: Term
    decay: list[Term]
    drive: Term
    restart: _Restart | None

    def axes(self, *parts: Term) -> Axes:
        """Returns the axes of the state along which any of these terms varies."""
        digits = list(enumerate(layouts.axes_of(self.shape)))[1:]
        return frozenset(axis for axis, digit in digits if any(t.varies(digit) for t in parts))

    def digits(self, *groups: Iterable[int]) -> Layout:
        """Returns the frame's digits for these groups of axes, group by group."""
        digits = layouts.axes_of(self.shape)
        return tuple(digits[axis] for group in groups for axis in sorted(group))

    def size(self, axes: Iterable[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def read(self) -> tuple[Readout, Axes, Axes]:
        """Returns how `y` is formed, the axes that it sums over, and the state's other axes."""
        self._check_loop()
        read = readout(self.loop, self.state)
        # An axis is summed if every step along it goes to the same element of `y`.
        summed = frozenset(
            axis
            for axis, digit in enumerate(layouts.axes_of(self.shape))
            if digit[0] > 1 and layouts.is_constant(layouts.compose([digit], read.groups))
        )
        others = frozenset(range(1, len(self.shape))) - summed
        if not summed or layouts.repeats(layouts.compose(self.digits(TIME, others), read.groups)):
            raise miss(self.loop, "y is not a sum over the state axis alone")
        return read, summed, others

    def restart_axes(self) -> Axes:
        return self.axes(self.restart[0]) if self.restart else frozenset()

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

    def outside(self, parts: list[Term]) -> list[Term]:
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

    def replacement(
        self,
        mark: Mark,
        call: Callable[..., tuple[Array, Array]],
        read: Readout,
        products: Sequence[Product],
        *,
        rows: Frame,
        state: Frame,
    ) -> Rewrite:
        """Returns the rewrite that calls a kernel.

        `call` takes the products, the first state and the restarts, and then the dtypes of `y` and
        of the state. An empty product is None. `rows` and `state` are the frames of its results,
        both of which start with the samples.
        """
        loop, last, y = self.loop, self.loop.node.outputs[0], read.root.outputs[-1]

        def lay_out(t: Term, frame: Frame, dtype: np.dtype | None = None) -> Operand:
            return Operand(t.along(self.digits(*frame)), tuple(map(self.size, frame)), dtype)

        sequences = [t for parts, frame in products if TIME in frame for t in parts]
        self._check_body(sequences, y)
        skip, initial = self.outside(read.skip), term(loop.initial[0])
        operands: list[Operand | Value | None] = [
            *(lay_out(t, frame) for parts, frame in products for t in parts),
            *(Operand(t, y.aval.shape) for t in skip),
            None if initial.number == 0 else lay_out(initial, state, last.aval.dtype),
            self.restart and lay_out(self.outside([self.restart[0]])[0], (rows[0], TIME)),
        ]
        sums = inverse(layouts.compose(self.digits(*rows), read.groups))
        # If the sum comes after the scan, that is the root, and the last state is a further result.
        is_after = read.root is not loop.node
        options = {
            "call": call,
            "counts": (*(len(parts) for parts, _ in products), len(skip)),
            "restarts_if": self.restart and self.restart[1],
            "scale": read.scale,
            "y_view": (layouts.compose(read.view, sums), y.aval.shape),
            "last_view": (inverse(layouts.canonical(self.digits(*state))), last.aval.shape),
            "dtype": read.total.aval.dtype,
            "wide": accumulator(last.aval),
            "is_y_first": is_after,
        }
        return Rewrite(
            read.root,
            _build,
            [*operands, *loop.unread],  # Or the driver would count what makes those as matched.
            options,
            mark,
            also=[last] if is_after else [],
            data=len(sequences),
            anchor=loop.node,
        )


def readings(loop: Loop) -> Iterator[Step]:
    """Yields each way in which a result of the body is a multiple of a carry, plus something."""
    for result in loop.results:
        if not is_float(result) or result.aval.ndim < 2:
            continue
        state, shape = loop.each_step(term(result)).inner, (loop.length, *result.aval.shape)
        addends = loop.args(state) if state.op == "add" else []
        for carried, drive in itertools.permutations(addends, 2):
            # A `where` may clear the state before or after its decay.
            kept, outer = _split_restart(loop, carried)
            for factor, decay in loop.among([kept]):
                before, inner = (factor, None) if outer else _split_restart(loop, factor)
                if loop.is_carry(before):
                    yield Step(loop, shape, state, carried, before, decay, drive, outer or inner)


def _split_restart(loop: Loop, t: Term) -> tuple[Term, _Restart | None]:
    """Returns the other operand of a `where` that may give 0, and when it does."""
    if t.op == "select_n" and loop.is_inside(t) and t.args[0].dtype == bool:
        test, *cases = loop.args(t)
        for clears in (True, False):
            if cases[clears].number == 0:
                return cases[not clears], (test, clears)
    return t, None


def why_not_by_heads() -> str | None:
    """Returns why a scan is not raised to `mamba2` or `gated_delta_net` here, if it is not."""
    if expected_target().platform != "cpu":
        return "only a CPU has a kernel for it that is known to be faster"
    return why_slower_in_jnp()


def or_no_restarts(restarts: Array | None, x: Array) -> Array:
    """Returns the restarts, or false ones, with which no backend sends a NaN back in time."""
    return jnp.zeros_like(x[:, :, 0, 0], bool) if restarts is None else restarts


def _build(
    *operands: Array,
    call: Callable[..., tuple[Array, Array]],
    counts: tuple[int, ...],
    restarts_if: bool | None,
    scale: float,
    y_view: tuple[Layout, Shape],
    last_view: tuple[Layout, Shape],
    dtype: np.dtype,
    wide: np.dtype,
    is_y_first: bool,
) -> tuple[Array, Array]:
    """Calls the kernel. `counts` gives the number of factors in each product, and in the skip."""

    def product(parts: list[Array]) -> Array | None:
        """Multiplies factors. A lone one keeps its dtype, as the kernel widens what it reads."""
        if len(parts) < 2:
            return parts[0] if parts else None
        return functools.reduce(operator.mul, (p.astype(accumulator(wide, p)) for p in parts))

    given = iter(operands)
    *arrays, skip = (product(list(itertools.islice(given, count))) for count in counts)
    state, test = next(given), next(given)
    restarts = test if restarts_if or test is None else jnp.logical_not(test)
    y, last = call(*arrays, state, restarts, dtype, wide)
    y, last = layouts.arrange(y, *y_view), layouts.arrange(last, *last_view)
    y = y if scale == 1 else y * scale
    y = y if skip is None else y + skip
    return (y, last) if is_y_first else (last, y)
