"""Finds the sums from which a norm's statistics are made."""

import itertools
import math

from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.layouts import Layout
from rlx_jax.passes.matcher.terms import Reduction, Term, is_float, power, split_constant, term

# These may lie between a square root and the sum of squares under it.
_ON_THE_WAY = ("add", "sub", "mul", "div", "max", "sqrt", "select_n")
# Flax stacks its two means, to average them over a named axis at once, and then takes them apart.
_PACKING = ("stack", "concatenate", "slice", "dynamic_slice", "unstack")
_COLLECTIVES = ("psum", "psum_invariant")


def base_of_square(t: Term) -> Term | None:
    """Returns `x` if the term is `x²` or `abs(x)²`, as Flax and `jnp.var` may write it."""
    # Equinox writes `(x - mean) * (x - mean)`, whose two differences are two values.
    a, b = t.args_if("mul") or (t, t)
    if t.op == "mul" and a.op == b.op == "sub" and a.args == b.args:
        return a
    base = power(t)
    if not base or base[1] != 2:
        return None
    return base[0].args[0] if base[0].op == "abs" else base[0]


def as_sum(t: Term) -> tuple[float, Reduction] | None:
    """Returns a constant and a sum, if the term is their product.

    The sum is in the term's frame if it is broadcast back over its operand or a transpose of that.
    """
    found = _in_own_frame(t)
    if not found or t.inner.layout == found[1].groups:
        return found
    try:
        return found[0], _reframe(found[1], t.inner.layout)
    except layouts.Unaligned:
        return found


def _reframe(total: Reduction, layout: Layout) -> Reduction:
    """Returns a sum in the frame that reads its result through `layout`, if that has one.

    `vmap` moves the mapped axes to the front for some steps of a norm, and not for others.
    """
    own = list(enumerate(layouts.axes_of(total.shape)))
    kept = layouts.canonical(digit for axis, digit in own if axis not in total.axes)
    reduced = layouts.canonical(digit for axis, digit in own if axis in total.axes)
    shape = tuple(size for size, _ in layout)
    axes = tuple(axis for axis, (_, stride) in enumerate(layout) if not stride)
    lengths = [shape[axis] for axis in axes]
    if not axes or (math.prod(shape), math.prod(lengths)) != (total.operand.size, total.count):
        return total
    # The digits along which the result is broadcast take turns over the values that were summed.
    steps = iter(layouts.axes_of(lengths))
    digits = [
        layouts.compose([digit], kept) if digit[1] else layouts.compose([next(steps)], reduced)
        for digit in layout
    ]
    return Reduction(total.operand.along(itertools.chain(*digits)), shape, axes)


def _in_own_frame(t: Term) -> tuple[float, Reduction] | None:
    """Does what `as_sum` does, in the frame of what is summed.

    A sum of means counts as one sum. Under `vmap`, a `pmean` of each sample's mean is that.
    """
    if t.op not in ("reduce_sum", "psum") or len(t.node.inputs) != 1:
        return None
    (operand,), params = t.node.inputs, t.node.eqn.params
    if not is_float(operand):
        return None
    if t.op == "reduce_sum":
        return 1.0, Reduction.of(t.node)
    if params["axis_index_groups"] or not all(type(axis) is int for axis in params["axes"]):
        return None
    factor, total = split_constant(term(operand))
    if total.op != "reduce_sum" or total.inner.layout != layouts.whole(total.size):
        return None
    if total.inner.value.aval.shape != operand.aval.shape:
        return None
    first = Reduction.of(total.node)
    kept = [axis for axis in range(len(first.shape)) if axis not in first.axes]
    axes = sorted((*first.axes, *(kept[axis] for axis in params["axes"])))
    return factor, Reduction(first.operand, first.shape, tuple(axes))


def sum_of_squares(t: Term, depth: int = 5) -> Reduction | None:
    """Returns the sum of squares from which `t` is made, if there is one close by.

    Code that has one under a square root resembles a norm, so any later failure is a near miss.
    """
    if total := as_sum(t):
        reduction = total[1]
        # An epsilon or a mask inside the sum is accepted here, so that it can be reported later.
        terms = reduction.operand, *reduction.operand.args_if("add", "select_n")
        return reduction if any(map(base_of_square, terms)) else None
    found = (sum_of_squares(arg, depth - 1) for arg in t.args_if(*_ON_THE_WAY) if depth)
    return next(filter(None, found), None)


def shared_sum_of_squares(t: Term, depth: int = 7, *, is_shared: bool = False) -> Reduction | None:
    """Returns the sum of squares from which `t` is made, if it is averaged over a named axis."""
    if is_shared and (found := sum_of_squares(t)):
        return found
    if not depth or t.op not in (*_ON_THE_WAY, *_PACKING, *_COLLECTIVES):
        return None
    is_shared |= t.op in _COLLECTIVES
    sources = (term(value) for value in t.node.inputs if is_float(value))
    sums = (shared_sum_of_squares(source, depth - 1, is_shared=is_shared) for source in sources)
    return next(filter(None, sums), None)


def is_centred(t: Term) -> bool:
    """Returns whether a term subtracts a multiple of a sum, as `x - mean(x)` does."""
    return t.op == "sub" and _in_own_frame(split_constant(t.args[1])[1]) is not None
