"""Matches a norm: an array times the inverse root of its own variance.

The match starts at a product, and looks among its factors for these parts:

- The inverse root: `* rsqrt(v)`, `/ sqrt(v)` or `* v ** -0.5`, where `v` may have epsilon added.
- The variance: `mean(x²)` for RMS norm, and else `mean((x - mean(x))²)` or Flax's
  `mean(x²) - mean(x)²`, which may be clamped at 0. A mean is a sum times any spelling of `1 / n`.
- The data: `x` itself for RMS norm, and else `x - mean(x)`.

The axes decide whether it is a layer, group, instance or batch norm, and `plans` chooses the
kernel. Any other factors, such as a scale, are multiplied in after the kernel. `fusions.weights`
takes those in, with the bias, in a later sweep.
"""

import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.lowering.common.group_norm import GroupNorm
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher import layouts, storage
from rlx_jax.passes.matcher.driver import cone_of
from rlx_jax.passes.matcher.graph import Node, Value
from rlx_jax.passes.matcher.rewrites import Miss, Operand, Rewrite, attempt, leaves
from rlx_jax.passes.matcher.table import pattern
from rlx_jax.passes.matcher.terms import (
    Factor,
    Reduction,
    Term,
    among,
    factors,
    is_cast,
    is_float,
    is_near,
    power,
    split_constant,
    term,
)
from rlx_jax.passes.patterns.norms import plans
from rlx_jax.passes.patterns.norms.plans import Plan
from rlx_jax.passes.patterns.norms.sums import (
    as_sum,
    base_of_square,
    is_centred,
    shared_sum_of_squares,
    sum_of_squares,
)
from rlx_jax.primitives.norms import GROUP_NORM, layer_norm, rms_norm

_MEAN, _VARIANCE = range(2)  # This is their order among the kernel's further results.


@pattern(starts_from=OpCaps.REDUCTION)
def match(node: Node) -> Iterator[Rewrite | Miss | None]:
    if node.op not in ("mul", "div") or not is_float(node.outputs[0]):
        return
    for factor, sign, others in factors(term(node.outputs[0])):
        root = power(factor)
        # Multiplying by the power -1/2 is the same as dividing by the power 1/2.
        if root and root[1] * sign == -0.5:
            if squares := sum_of_squares(root[0]):
                yield attempt(_Norm(factor.node, root[0], squares).rewrite, node, others)
            elif squares := shared_sum_of_squares(root[0]):
                why = "its statistics are averaged over a named axis, as `axis_name` asks"
                yield _Norm(factor.node, root[0], squares).miss(why)
        elif sign == -1 and factor.op in ("add", "max"):
            # `x / (std + eps)` and `x / max(norm, eps)` are other functions, but worth reporting.
            for deviation in factor.args:
                root = power(deviation)
                if root and root[1] == 0.5 and (squares := sum_of_squares(root[0])):
                    why = "epsilon is outside the square root"
                    yield _Norm(deviation.node, root[0], squares).miss(why)


class _Norm:
    """One attempt to match a norm, given the term under the square root."""

    def __init__(self, anchor: Node, radicand: Term, squares: Reduction) -> None:
        self.anchor, self.radicand, self.squares = anchor, radicand, squares
        self.statistics: dict[Term, int] = {}
        """The means and the variance that the match has met, each with which of the two it is."""
        self.excess = 1.0
        """How many times its mean square the code takes. For an L2 norm it is the row's length."""
        terms = squares.operand, *squares.operand.args_if("select_n")
        base = next(filter(None, map(base_of_square, terms)), None)
        stages = [
            radicand,
            *(arg for t in radicand.args_if("add") for arg in (t, *t.args_if("max"))),
        ]
        # The kind is settled first, so that a near miss can name it. A norm centres if it squares
        # `x - mean(x)`, or if its variance is a difference.
        self.centres = bool(base and is_centred(base)) or any(
            t.op == "sub" for t in stages + radicand.args_if("max")
        )
        self.kind = OpKind.RMS_NORM
        if self.centres:
            is_one_axis = len(squares.axes) == 1 and squares.axes != (0,)
            is_whole = len(squares.axes) == len(squares.shape)
            is_layer_norm = is_one_axis or is_whole or plans.has_rows(squares)
            self.kind = OpKind.LAYER_NORM if is_layer_norm else OpKind.GROUP_NORM

    def miss(self, reason: str) -> Miss:
        return Miss(self.kind, self.anchor, reason)

    def rewrite(self, root: Node, others: list[Factor]) -> Rewrite:
        """Returns the rewrite of the product `root`, whose other factors are `others`."""
        if self.squares.operand.op == "select_n":
            raise self.miss("its statistics are masked, and the kernel's are of every value")
        epsilon, variance = self._epsilon()
        self.statistics[variance] = _VARIANCE
        x = self._data(variance)
        rest = next((rest for t, sign, rest in among(others) if sign == 1 and self._is(t, x)), None)
        if rest is None:
            raise self.miss("the statistics are not those of the array that they scale")
        weights = [t for t, _ in rest] + _next_factor(root)
        weights = [t for t in weights if layouts.repeats(t.layout)]
        plan = plans.choose(x, self.squares, weights, centres=self.centres)
        if isinstance(plan, str):
            raise self.miss(plan)

        aval, is_in_order = root.outputs[0].aval, plan.order == layouts.whole(x.size)
        # The other factors stay in the root's own shape if they can, which a sharding may need.
        shape = aval.shape if is_in_order else plan.shape
        operands = [Operand(x.along(plan.order), plan.shape)]
        operands += [Operand(t.along(plan.order), shape, aval.dtype) for t, _ in rest]
        moments = {} if plan.has_batch else self._moments_read(root, operands, plan)
        options = {
            "plan": plan,
            # `rsqrt(k · m + eps)` is `rsqrt(k) · rsqrt(m + eps / k)`.
            "epsilon": epsilon / self.excess,
            "gain": self.excess**-0.5,
            "dtype": aval.dtype,
            "signs": tuple(sign for _, sign in rest),
            "moments": tuple(moments.values()),
        }
        build, options = storage.transposing(
            _build, options, layouts.inverse(plan.order), aval.shape
        )
        name = plan.name if self.excess == 1 else "L2 norm"
        mark = Mark("raised", plan.kind, f"raised from a plain {name}")
        return Rewrite(root, build, operands, options, mark, also=[*moments], anchor=self.anchor)

    def _moments_read(self, root: Node, operands: list[Operand], plan: Plan) -> dict[Value, int]:
        """Returns the statistics that other code reads, as for a batch norm's running averages.

        The kernel gives them to readers that come after it, as `passes.ordering` arranges. The
        driver refuses a match that leaves any other reader.
        """
        channels, each = plan.shape[-1], layouts.reduction_result(plan.shape, (0,))
        known = {
            t.inner.value: which
            for t, which in self.statistics.items()
            if layouts.compose(plan.order, t.inner.layout) == each
        }
        cone, found = cone_of(root, leaves(operands)), {}
        for node in sorted(cone - {root}, key=lambda node: node.position):
            for value in filter(is_float, node.outputs):
                readers, t = [user for user in value.users if user not in cone], term(value).inner
                is_statistic = t.value in known and t.layout == layouts.whole(channels)
                is_read_later = all(user.position > root.position for user in readers)
                if is_statistic and is_read_later and (readers or value.is_result):
                    found[value] = known[t.value]
        return found

    def _epsilon(self) -> tuple[float, Term]:
        """Splits the radicand into epsilon, which may be absent, and the variance."""
        for variance, epsilon in self.radicand.either_way("add"):
            if sum_of_squares(variance):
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
            x = base_of_square(self._mean_operand(variance.args[0]))
            mean = base_of_square(variance.args[1])
            if x is None or mean is None or not self._is_mean(mean, x):
                raise self.miss("its variance is not mean(x²) - mean(x)²")
            return x
        base = base_of_square(self._mean_operand(variance))
        if base is None:
            raise self.miss("epsilon is inside the mean")
        if not self.centres:
            return base
        if not is_centred(base) or not self._is_mean(base.args[1], base.args[0]):
            raise self.miss("what it subtracts is not the array's own mean")
        return base.args[0]

    def _mean_operand(self, mean: Term) -> Term:
        """Returns the array of which a term is the mean, over the same axes as the squares."""
        factor, total = split_constant(mean)
        if not (found := as_sum(total)):
            raise self.miss("what is under the square root is not a variance plus epsilon")
        factor, reduction = factor * found[0], found[1]
        # The sum must be broadcast back over its own operand, as `keepdims=True` does.
        if not total.inner.layout == reduction.groups == self.squares.groups:
            raise self.miss("its statistics and the array do not line up along the same axes")
        if not is_near(factor * reduction.count, 1, mean.inner.dtype):
            # An RMS norm has one sum, so any other divisor is a constant scale. This refuses an
            # unbiased variance.
            if self.centres or not 0 < factor <= 1:
                raise self.miss(f"it divides a sum of {reduction.count} values by {1 / factor:.6g}")
            self.excess = factor * reduction.count
        return reduction.operand

    def _is_mean(self, t: Term, x: Term) -> bool:
        """Returns whether `t` is the mean of `x`, and notes it among the statistics if so."""
        if self._mean_operand(t) != x:
            return False
        self.statistics[t] = _MEAN
        return True

    def _is(self, t: Term, x: Term) -> bool:
        """Returns whether `t` is `x`, centred if this norm centres."""
        if not self.centres:
            return t == x
        return is_centred(t) and t.args[0] == x and self._is_mean(t.args[1], x)


def _next_factor(root: Node) -> list[Term]:
    """Returns the factors of the product that reads this one next, if there is one."""
    y = root.outputs[0]
    while (user := y.sole_user) and is_cast(user):
        y = user.outputs[0]
    if not user or user.op != "mul" or user.outputs[0].aval.shape != y.aval.shape:
        return []
    return term(user.outputs[0]).args


def _build(
    x: Array,
    *others: Array,
    plan: Plan,
    epsilon: float,
    gain: float,
    dtype: np.dtype,
    signs: tuple[int, ...],
    moments: tuple[int, ...],
) -> tuple[Array, ...]:
    """Calls the norm, and applies the product's other factors to its result."""
    statistics = []
    if plan.groups:
        spec = GroupNorm(
            plan.groups, x.ndim - 1 - plan.has_batch, None, epsilon, dtype, bool(moments)
        )
        results = GROUP_NORM(x, None, None, spec=spec)
        y, *statistics = results if moments else (results,)
    else:
        scale = None if gain == 1 else jnp.full(x.shape[-1:], gain, accumulator(x, dtype))
        norm = rms_norm if plan.kind == OpKind.RMS_NORM else layer_norm
        y = norm(x, scale, epsilon=epsilon, dtype=dtype)
    for other, sign in zip(others, signs, strict=True):
        y = y.reshape(other.shape) * other if sign == 1 else y.reshape(other.shape) / other
    return y, *(statistics[which] for which in moments)
