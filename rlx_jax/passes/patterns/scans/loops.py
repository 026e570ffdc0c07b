"""Terms that cross the edge of a scan's body.

Every frame here has time as its first axis. A term that reaches one of the body's inputs goes on as
a term of the array outside, so a product reads the same whichever side of the edge it is formed on.

Take a scan of 5 steps over `xs` of shape `[5, 3]`. In the body, `x` has the frame `[3]`.
`each_step` gives it the frame `[5, 3]`, where it is `Term(xs, ((15, 1),))`. A `w` of `[3]` that the
body closes over is `Term(w, ((5, 0), (3, 1)))`: the same at every step.
"""

import functools
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np
from jax.extend.core import Literal, Var

from rlx_jax.ir.compat import AnyJaxpr
from rlx_jax.ir.walk import sub_jaxprs
from rlx_jax.passes.matcher import layouts, matmuls
from rlx_jax.passes.matcher.graph import Graph, Node, Value
from rlx_jax.passes.matcher.layouts import Layout
from rlx_jax.passes.matcher.terms import Term, is_float, scalar, term

_DEEPEST = 5  # Nested products may share factors, so a deeper search could be exponential.


class Loop:
    """A scan, and the graph of its body."""

    def __init__(self, node: Node) -> None:
        self.node, self.length = node, int(node.eqn.params["length"])
        outer = node.eqn.params["jaxpr"]
        body, variables = _without_remat(outer)
        self.body = Graph(body)
        # JAX's versions count the operands in different parameters, but stacking always shows.
        count = sum(map(_has_same_rank, node.outputs, outer.jaxpr.outvars))
        fixed = sum(map(_has_same_rank, node.inputs, outer.jaxpr.invars))
        # A scan takes constants, carries and sequences, and returns carries and stacked results.
        self.results, self.stacked = self.body.results[:count], self.body.results[count:]
        self.carries, self.initial = variables[fixed - count : fixed], node.inputs[fixed - count :]
        self._constants = dict(zip(variables[: fixed - count], node.inputs, strict=False))
        self._sequences = dict(zip(variables[fixed:], node.inputs[fixed:], strict=True))
        values = [value for each in self.body.nodes for value in (*each.inputs, *each.outputs)]
        self._inner = {value for value in values if not isinstance(value.atom, Literal)}
        read = {value.atom for value in self._inner}
        self.unread = [
            value
            for variable, value in (self._constants | self._sequences).items()
            if variable not in read
        ]

    def each_step(self, t: Term) -> Term:
        """Returns a term of the body with time added to its frame."""
        return self._lift(t.along([(self.length, 0), (t.size, 1)]))

    def over_time(self, t: Term) -> Layout:
        """Returns the layout that a term of the body has in its value, stacked over the steps."""
        step = layouts.compose([(t.size // self.length, 1)], t.layout)
        return layouts.canonical([(self.length, t.value.aval.size), *step])

    def _lift(self, t: Term) -> Term:
        """Returns the term outside the scan that a term of the body reads, or else that term."""
        inner = t.inner
        if _is_input(inner.value) and inner.value.atom in self._sequences:
            return term(self._sequences[inner.value.atom], self.over_time(inner))
        if _is_input(inner.value) and inner.value.atom in self._constants:
            return term(self._constants[inner.value.atom], inner.layout)
        return (inner.op == "dynamic_slice" and self._lift_slice(inner)) or t

    def _lift_slice(self, t: Term) -> Term | None:
        """Returns the array outside, if `t` is `array[:, i]` and `i` counts the steps."""
        source, *starts = t.node.inputs
        if not is_float(source):
            return None
        shape, whole = source.aval.shape, term(source)
        # The slice must take one entry of one axis, from an array that the body closes over.
        cut = [axis for axis, size in enumerate(t.value.aval.shape) if size != shape[axis]]
        if len(cut) != 1 or not _is_input(whole.value) or whole.value.atom not in self._constants:
            return None
        (axis,), digits = cut, layouts.axes_of(shape)
        is_one_step = (shape[axis], t.value.aval.shape[axis]) == (self.length, 1)
        if not is_one_step or not self._counts_steps(starts[axis]):
            return None
        time_first = layouts.canonical([digits.pop(axis), *digits])
        return self._lift(whole.along(layouts.compose(self.over_time(t), time_first)))

    def _counts_steps(self, index: Value) -> bool:
        """Returns whether an index of the body is scanned from `arange(length)`."""
        if (wrap := index.node) and wrap.op == "select_n":
            # Indexing wraps negative numbers around, and a count has none.
            test, index = wrap.inputs[0].node, wrap.inputs[1]
            if not test or test.op != "lt" or test.inputs[0] is not index:
                return False
            if scalar(test.inputs[1]) != 0:
                return False
        given = self._sequences.get(index.atom) if isinstance(index.atom, Var) else None
        numbers = given.known.array if given and given.known else None
        return numbers is not None and np.array_equal(numbers, np.arange(self.length))

    def is_carry(self, t: Term) -> bool:
        """Returns whether a term is what the step before has left."""
        return _is_input(t.inner.value) and t.inner.value.atom in self.carries

    def is_inside(self, t: Term) -> bool:
        """Returns whether a term's value exists only in the body."""
        return t.value in self._inner

    def changes(self, t: Term) -> bool:
        """Returns whether a term differs from step to step."""
        if self.is_inside(t):
            return t.value in self._changing or self.is_carry(t)
        return t.varies((self.length, t.size // self.length))

    @functools.cached_property
    def _changing(self) -> set[Value]:
        """The values of the body that depend on a sequence or on a carry."""
        changing, given = set[Value](), {*self._sequences, *self.carries}
        for node in self.body.nodes:
            if any(v in changing or (_is_input(v) and v.atom in given) for v in node.inputs):
                changing.update(node.outputs)
        return changing

    def args(self, t: Term) -> list[Term]:
        """Returns the operands of an elementwise node."""
        return list(map(self._lift, t.args))

    def factors(self, t: Term) -> list[Term]:
        """Returns the two factors of an elementwise or outer product, and else nothing."""
        if t.op not in ("mul", "neg", "dot_general") or not all(map(is_float, t.node.inputs)):
            return []
        # A `dot_general` that contracts nothing is an outer product, as `einsum` writes one.
        if t.op == "dot_general":
            return [self._lift(side.term) for side in matmuls.operands(t) if side.size == 1]
        return self.args(t) if t.op == "mul" else [*self.args(t), _minus_one(t.size)]

    def split(
        self, parts: Iterable[Term], is_whole: Callable[[Term], bool], depth: int = _DEEPEST
    ) -> list[Term]:
        """Takes the parts of a product apart, until each `is_whole` or is not a product."""
        found = []
        for part in parts:
            factors = self.factors(part) if depth and not is_whole(part) else []
            found += self.split(factors, is_whole, depth - 1) if factors else [part]
        return found

    def among(self, parts: list[Term], depth: int = _DEEPEST) -> Iterator[tuple[Term, list[Term]]]:
        """Yields each way to write a product as one factor and the others."""
        for index, part in enumerate(parts):
            others = parts[:index] + parts[index + 1 :]
            yield part, others
            for found, rest in self.among(self.factors(part) if depth else [], depth - 1):
                yield found, rest + others


def _is_input(value: Value) -> bool:
    return value.node is None and not isinstance(value.atom, Literal)


def _has_same_rank(value: Value, variable: Var | Literal) -> bool:
    return getattr(value.aval, "ndim", 0) == getattr(variable.aval, "ndim", 0)


def _without_remat(body: AnyJaxpr) -> tuple[AnyJaxpr, list[Var]]:
    """Returns a body behind its `jax.checkpoint`, and the variable there of each of its inputs.

    The kernel's backward recomputes the states anyway.
    """
    outer = body.jaxpr
    if len(outer.eqns) == 1 and (eqn := outer.eqns[0]).primitive.name in ("checkpoint", "remat2"):
        same_inputs = len(eqn.invars) == len(outer.invars) and all(
            variable in eqn.invars for variable in outer.invars
        )
        if same_inputs and list(eqn.outvars) == list(outer.outvars):
            (inner,) = sub_jaxprs(eqn)
            return inner, [inner.invars[eqn.invars.index(variable)] for variable in outer.invars]
    return body, list(outer.invars)


def _minus_one(size: int) -> Term:
    """Returns the constant -1 as a term, so that a negation can count as a product."""
    number = np.float32(-1)
    aval = jax.typeof(number)
    return Term(Value(aval, atom=Literal(number, aval)), layouts.canonical([(size, 0)]))
