"""Chooses the kernel for a norm, from the order in which its axes lie in memory.

Write K for a run of axes that the statistics keep, and R for a run that they reduce:

| In memory | Kernel                                                        |
|-----------|---------------------------------------------------------------|
| KR        | a row norm                                                    |
| RK        | `group_norm` of one sample with a group for each channel      |
| KRK       | `group_norm` with a group for each channel: an instance norm  |
| KRKR      | `group_norm`                                                  |

The second is a batch norm. With channels first it is RKR, which no kernel reads as it is stored.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from rlx_jax.ir.kinds import OpKind
from rlx_jax.passes.costs import why_slower_in_jnp
from rlx_jax.passes.matcher import layouts, storage
from rlx_jax.passes.matcher.layouts import Layout, Shape
from rlx_jax.passes.matcher.terms import Reduction, Term

# The group norm's passes keep several vectors with an entry for each channel of each sample. With
# fewer pixels than this, those rival the array itself, which matters once that is large.
_FEWEST_PIXELS, _SMALL_ARRAY = 16, 2**16
_LARGE_BATCH = 2**18  # From so many elements, a batch norm trains faster even in jnp.
_NEEDS_COPIES = "a kernel would need transposed copies"


@dataclasses.dataclass(frozen=True)
class Plan:
    """The kernel for a norm, and how that reads the array."""

    kind: OpKind
    name: str
    """What `explain` calls the norm."""
    order: Layout
    """The position in the norm's frame of each element that the kernel reads."""
    shape: Shape
    groups: int | None = None
    has_batch: bool = True
    """False for a batch norm, whose `shape` is that of one sample."""


def has_groups(squares: Reduction) -> bool:
    """Returns whether a sum reduces `[..., *pixels, groups, channels]` over pixels and channels."""
    rank, axes = len(squares.shape), squares.axes
    return rank > 3 and len(axes) > 1 and axes == (*range(axes[0], rank - 2), rank - 1)


def has_rows(squares: Reduction) -> bool:
    """Returns whether a sum reduces the last axis, or several last axes that can be merged."""
    rank, axes = len(squares.shape), squares.axes
    kept = rank - len(axes)
    return axes == tuple(range(kept, rank)) and (kept > 0 or len(axes) == 1)


def choose(x: Term, squares: Reduction, weights: Sequence[Term], *, centres: bool) -> Plan | str:
    """Returns the plan for a norm of `x` whose result `weights` multiply, or why there is none."""
    shape, axes, whole = squares.shape, squares.axes, layouts.whole(x.size)
    transposed = storage.after_convolution(x)
    if transposed and isinstance(plan := _as_stored(transposed, squares, weights, centres), Plan):
        return plan
    # A transposed array is read as it is stored, unless XLA could store it transposed at no cost.
    if len(x.layout) > 1 and not layouts.repeats(x.layout):
        plan = _as_stored(x.layout, squares, weights, centres)
        if isinstance(plan, Plan) or not storage.is_written_as_read(x):
            return plan
    if centres and has_groups(squares):
        image = math.prod(shape[: axes[0]]), *shape[axes[0] : -2], shape[-2] * shape[-1]
        return Plan(OpKind.GROUP_NORM, "group norm", whole, image, shape[-2])
    if has_rows(squares):
        return _rows(whole, (*shape[: axes[0]], squares.count), centres)
    # `has_groups` has taken the group norms. What else looks like one has pixels among its groups.
    return _as_stored(x.layout, squares, weights, centres, allows_groups=False)


def _rows(order: Layout, shape: Shape, centres: bool) -> Plan:
    kind = OpKind.LAYER_NORM if centres else OpKind.RMS_NORM
    return Plan(kind, kind.replace("_", " "), order, shape)


def _as_stored(
    layout: Layout,
    squares: Reduction,
    weights: Sequence[Term],
    centres: bool,
    *,
    allows_groups: bool = True,
) -> Plan | str:
    """Plans a kernel that reads an array with this layout in the order of its storage."""
    stored = storage.stored_digits(layout, squares.shape)
    by_role = itertools.groupby(stored, lambda item: "R" if item[0] in squares.axes else "K")
    pairs = [(role, [digit for _, digit in run]) for role, run in by_role]
    roles, runs = "".join(role for role, _ in pairs), [run for _, run in pairs]
    order = layouts.canonical(digit for _, digit in stored)
    sizes = [math.prod(size for size, _ in run) for run in runs]
    if roles == "KR":
        return _rows(order, (*(size for size, _ in runs[0]), sizes[1]), centres)

    what = f"it reduces axes {list(squares.axes)} of {list(squares.shape)}"
    if "K" not in roles or "R" not in roles:
        return f"{what}, not each row"
    is_batch_norm = centres and 0 in squares.axes
    if is_batch_norm and roles == "RKR":
        return f"{what}, as a batch norm with channels first does, and {_NEEDS_COPIES}"
    forms = ("RK", "KRK", *(("RKR", "KRKR") if allows_groups else ()))
    first = roles.index("R")
    # The kernel's weights belong to channels. A layer norm with channels first has the same sums as
    # an instance norm, but its weights run along them, and would need a further pass.
    if not centres or roles not in forms or any(t.varies(*runs[first]) for t in weights):
        return f"{what}, which are not its rows in memory, so {_NEEDS_COPIES}"
    pixels, groups, channels = sizes[first], sizes[first + 1], math.prod(sizes[first + 1 :])
    if pixels < _FEWEST_PIXELS and math.prod(sizes) > _SMALL_ARRAY:
        return f"{what}, and XLA is as fast for sums of only {pixels} rows"
    if is_batch_norm and roles == "RK":
        if reason := why_slower_in_jnp(pixels * channels < _LARGE_BATCH):
            return reason
        return Plan(OpKind.GROUP_NORM, "batch norm", order, (pixels, channels), groups, False)
    name = "instance norm" if groups == channels else "group norm"
    return Plan(
        OpKind.GROUP_NORM, name, order, (math.prod(sizes[:first]), pixels, channels), groups
    )
