"""Matches RMS, layer and group norm: an array times the inverse root of its own variance.

The match starts at a product, and looks among its factors for these parts:

- The inverse root: `* rsqrt(v)`, `/ sqrt(v)` or `* v ** -0.5`, where `v` may have epsilon added.
- The variance: `mean(x²)` for RMS norm, and else `mean((x - mean(x))²)` or Flax's
  `mean(x²) - mean(x)²`, which may be clamped at 0. A mean is a sum times any spelling of `1 / n`.
- The data: `x` itself for RMS norm, and else `x - mean(x)`.

Any other factors, such as a scale, are multiplied in after the kernel. `fusions.weights` takes
those in, with the bias, in a later sweep.
"""

import math
from collections.abc import Iterator
from typing import Any

from jax import Array

from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher.graph import Node
from rlx_jax.passes.matcher.rewrites import Miss, Operand, Rewrite, attempt
from rlx_jax.passes.matcher.table import pattern
from rlx_jax.passes.matcher.terms import (
    Factor,
    Reduction,
    Term,
    among,
    as_broadcast_reduction,
    factors,
    is_float,
    is_near,
    power,
    split_constant,
    term,
)
from rlx_jax.primitives.norms import group_norm, layer_norm, rms_norm

# These may lie between a square root and the sum of squares under it.
_ON_THE_WAY = ("add", "sub", "mul", "div", "max", "sqrt")


@pattern(starts_from=OpCaps.REDUCTION)
def match(node: Node) -> Iterator[Rewrite | Miss | None]:
    if node.op not in ("mul", "div") or not is_float(node.outputs[0]):
        return
    for factor, sign, others in factors(term(node.outputs[0])):
        root = power(factor)
        # Multiplying by the power -1/2 is the same as dividing by the power 1/2.
        if root and root[1] * sign == -0.5 and _sum_of_squares(root[0]):
            yield attempt(_Norm(factor.node, root[0]).rewrite, node, others)
        elif sign == -1 and factor.op in ("add", "max"):
            # `x / (std + eps)` and `x / max(norm, eps)` are other functions, but worth reporting.
            for deviation in factor.args:
                if (root := power(deviation)) and root[1] == 0.5 and _sum_of_squares(root[0]):
                    yield _Norm(deviation.node, root[0]).miss("epsilon is outside the square root")


def _base_of_square(t: Term) -> Term | None:
    """Returns `x` if the term is `x²` or `abs(x)²`, as Flax and `jnp.var` may write it."""
    base = power(t)
    if not base or base[1] != 2:
        return None
    return base[0].args[0] if base[0].op == "abs" else base[0]


def _sum_of_squares(t: Term, depth: int = 5) -> Reduction | None:
    """Returns the sum of squares from which `t` is made, if there is one close by.

    Code that has one under a square root resembles a norm, so any later failure is a near miss.
    """
    if t.op == "reduce_sum" and is_float(t.node.inputs[0]):
        reduction = Reduction.of(t.node)
        # An epsilon or a mask inside the sum is accepted here, so that it can be reported later.
        terms = reduction.operand, *reduction.operand.args_if("add", "select_n")
        return reduction if any(map(_base_of_square, terms)) else None
    found = (_sum_of_squares(arg, depth - 1) for arg in t.args_if(*_ON_THE_WAY) if depth)
    return next(filter(None, found), None)


def _is_centred(t: Term) -> bool:
    """Returns whether a term subtracts a multiple of a sum, as `x - mean(x)` does."""
    return t.op == "sub" and split_constant(t.args[1])[1].op == "reduce_sum"


class _Norm:
    """One attempt to match a norm, given the term under the square root."""

    def __init__(self, anchor: Node, radicand: Term) -> None:
        squares = _sum_of_squares(radicand)
        assert squares, "`match` has found it"
        self.anchor, self.radicand = anchor, radicand
        self.squares = squares
        terms = squares.operand, *squares.operand.args_if("select_n")
        base = next(filter(None, map(_base_of_square, terms)), None)
        stages = [
            radicand,
            *(arg for t in radicand.args_if("add") for arg in (t, *t.args_if("max"))),
        ]
        # The kind is settled first, so that a near miss can name it. A norm centres if it squares
        # `x - mean(x)`, or if its variance is a difference.
        self.kind = OpKind.RMS_NORM
        if (base and _is_centred(base)) or any(
            t.op == "sub" for t in stages + radicand.args_if("max")
        ):
            self.kind = OpKind.GROUP_NORM if self._has_groups else OpKind.LAYER_NORM

    @property
    def _has_groups(self) -> bool:
        """Whether it reduces `[..., *pixels, groups, channels]` over pixels and channels."""
        rank, axes = len(self.squares.shape), self.squares.axes
        return rank > 3 and len(axes) > 1 and axes == (*range(axes[0], rank - 2), rank - 1)

    def miss(self, reason: str) -> Miss:
        return Miss(self.kind, self.anchor, reason)

    def rewrite(self, root: Node, others: list[Factor]) -> Rewrite:
        """Returns the rewrite of the product `root`, whose other factors are `others`."""
        if self.squares.operand.op == "select_n":
            raise self.miss("its statistics are masked, and the kernel's are of every value")
        epsilon, variance = self._epsilon()
        x = self._data(variance)
        shape, axes = self.squares.shape, self.squares.axes
        kept = len(shape) - len(axes)
        # The kernel reduces the last axis. Several trailing axes can be merged into one.
        is_trailing = axes == tuple(range(kept, len(shape))) and (kept > 0 or len(axes) == 1)
        if self.kind != OpKind.GROUP_NORM and not is_trailing:
            raise self.miss(f"it reduces axes {list(axes)} of {list(shape)}, not each row")
        rest = next((rest for t, sign, rest in among(others) if sign == 1 and self._is(t, x)), None)
        if rest is None:
            raise self.miss("the statistics are not those of the array that they scale")

        aval = root.outputs[0].aval
        options = {"kind": self.kind, "epsilon": epsilon, "groups": None, "dtype": aval.dtype}
        if self.kind == OpKind.GROUP_NORM:
            samples, pixels = math.prod(shape[: axes[0]]), shape[axes[0] : -2]
            options["groups"], shape = shape[-2], (samples, *pixels, shape[-2] * shape[-1])
        else:
            shape = (*shape[:kept], self.squares.count)
        options["signs"] = tuple(sign for _, sign in rest)
        operands = [Operand(x, shape), *(Operand(t, aval.shape, aval.dtype) for t, _ in rest)]
        mark = Mark("raised", self.kind, f"raised from a plain {self.kind.replace('_', ' ')}")
        return Rewrite(root, _build, operands, options, mark, anchor=self.anchor)

    def _epsilon(self) -> tuple[float, Term]:
        """Splits the radicand into epsilon, which may be absent, and the variance."""
        for variance, epsilon in self.radicand.either_way("add"):
            if _sum_of_squares(variance):
                if epsilon.number is None or not 0 <= epsilon.number < math.inf:
                    raise self.miss("epsilon is not a constant of 0 or more")
                return epsilon.number, variance
        return 0.0, self.radicand

    def _data(self, variance: Term) -> Term:
        """Returns the array whose variance or mean square this is."""
        # Flax clamps its variance at 0 against rounding, which the kernel's own does not need.
        for inner, floor in variance.either_way("max"):
            if floor.number == 0:
                variance = inner
        if variance.op == "sub":
            x = _base_of_square(self._mean_operand(variance.args[0]))
            mean = _base_of_square(variance.args[1])
            if x is None or mean is None or self._mean_operand(mean) != x:
                raise self.miss("its variance is not mean(x²) - mean(x)²")
            return x
        base = _base_of_square(self._mean_operand(variance))
        if base is None:
            raise self.miss("epsilon is inside the mean")
        if self.kind == OpKind.RMS_NORM:
            return base
        if not _is_centred(base) or self._mean_operand(base.args[1]) != base.args[0]:
            raise self.miss("what it subtracts is not the array's own mean")
        return base.args[0]

    def _mean_operand(self, mean: Term) -> Term:
        """Returns the array of which a term is the mean, over the same axes as the squares."""
        factor, total = split_constant(mean)
        if total.op != "reduce_sum":
            raise self.miss("what is under the square root is not a variance plus epsilon")
        reduction = as_broadcast_reduction(total, "reduce_sum")
        if reduction is None or reduction.groups != self.squares.groups:
            raise self.miss("its statistics and the array do not line up along the same axes")
        # This refuses an unbiased variance, and a plain sum as in an L2 norm.
        if not is_near(factor * reduction.count, 1, mean.inner.dtype):
            raise self.miss(f"it divides a sum of {reduction.count} values by {1 / factor:.6g}")
        return reduction.operand

    def _is(self, t: Term, x: Term) -> bool:
        """Returns whether `t` is `x`, centred if this norm centres."""
        if self.kind == OpKind.RMS_NORM:
            return t == x
        return _is_centred(t) and t.args[0] == x and self._mean_operand(t.args[1]) == x


def _build(
    x: Array,
    *others: Array,
    kind: OpKind,
    groups: int | None,
    signs: tuple[int, ...],
    **options: Any,
) -> Array:
    """Calls the norm with no weights, and applies the product's other factors to its result."""
    if groups:
        y = group_norm(x, num_groups=groups, **options)
    else:
        y = (rms_norm if kind == OpKind.RMS_NORM else layer_norm)(x, **options)
    for other, sign in zip(others, signs, strict=True):
        y = y.reshape(other.shape) * other if sign == 1 else y.reshape(other.shape) / other
    return y
