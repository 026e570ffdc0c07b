"""Writes a graph out as a jaxpr again, with its rewrites made.

Only a rewrite's root is replaced. The rest of the matched code is copied, and then dropped as dead.
"""

import functools
import itertools
from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Literal, Var

from rlx_jax.ir.compat import AnyJaxpr, with_equations
from rlx_jax.ir.equations import KernelPrimitive
from rlx_jax.ir.shapes import Atom
from rlx_jax.passes.cleanup import drop_dead_code
from rlx_jax.passes.marks import Mark, add_mark, marks_of, with_mark
from rlx_jax.passes.matcher.graph import Graph, Node, Value
from rlx_jax.passes.matcher.rewrites import Rewrite, leaves


def calls_around(value: Value) -> list[Node]:
    """Returns the calls that have to be inlined before a value has a name."""
    calls = value.node.ancestors if value.node else []
    return list(itertools.takewhile(lambda call: value not in call.outputs, calls))


def write_jaxpr(
    graph: Graph, rewrites: Sequence[tuple[Rewrite, AnyJaxpr]], misses: dict[Node, Mark]
) -> AnyJaxpr:
    """Returns the graph's jaxpr, with each rewrite's root replaced and the misses marked."""
    writer = _Writer(rewrites)
    for node, mark in misses.items():
        if not any(_is_explained(each) for each in (*node.ancestors, node)):
            # A call's body is shared by all its callers, so a miss inside one is marked on the
            # call, unless that is inlined.
            bearer = next((call for call in node.ancestors if call not in writer.inlined), node)
            writer.misses.setdefault(bearer, []).append(mark)
    if not rewrites and not writer.misses:
        return graph.jaxpr
    writer.write(graph.top)
    return drop_dead_code(with_equations(graph.jaxpr, writer.eqns, map(writer.name, graph.results)))


def _is_explained(node: Node) -> bool:
    """Returns whether a node already says why it is not a kernel."""
    return any(mark.sort in ("near_miss", "left_to_flax") for mark in marks_of(node.eqn))


class _Writer:
    """Collects the new equations. It inlines only the calls that a rewrite reaches into."""

    def __init__(self, rewrites: Sequence[tuple[Rewrite, AnyJaxpr]]) -> None:
        self.rewrites = {rewrite.root: (rewrite, jaxpr) for rewrite, jaxpr in rewrites}
        self.inlined = {call for root in self.rewrites for call in root.ancestors}
        for rewrite, _ in rewrites:
            self.inlined.update(*map(calls_around, [*leaves(rewrite.operands), *rewrite.also]))
        self.misses: dict[Node, list[Mark]] = {}
        self.names: dict[Value, Atom] = {}
        self.eqns: list[JaxprEqn] = []

    def name(self, value: Value) -> Atom:
        """Returns the variable or literal that stands for a value in the new jaxpr."""
        return self.names[value] if value.atom is None else value.atom

    def write(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node in self.rewrites:
                self._replace(*self.rewrites[node])
            elif node in self.inlined:
                self.write(node.body or ())
            else:
                self._copy(node)

    def _copy(self, node: Node) -> None:
        eqn, inputs = node.eqn, list(map(self.name, node.inputs))
        if node.parent:
            # One body may be inlined many times, so each copy needs variables of its own.
            outputs = [Var(var.aval) for var in eqn.outvars]
            eqn = eqn.replace(invars=inputs, outvars=outputs, source_info=node.source_info)
        elif any(a is not b for a, b in zip(inputs, eqn.invars, strict=True)):
            eqn = eqn.replace(invars=inputs)
        # A call that returns its own input gives a value that already has a name.
        for value, var in zip(node.outputs, eqn.outvars, strict=True):
            self.names.setdefault(value, var)
        self.eqns.append(functools.reduce(add_mark, self.misses.get(node, ()), eqn))

    def _replace(self, rewrite: Rewrite, replacement: AnyJaxpr) -> None:
        inputs = map(self.name, leaves(rewrite.operands))
        names = dict(zip(replacement.jaxpr.invars, inputs, strict=True))

        def rename(atom: Atom) -> Atom:
            return atom if isinstance(atom, Literal) else names[atom]

        # Only the kernel call carries the mark, and not the reshapes and casts around it.
        source = (rewrite.host or rewrite.source or rewrite.root).source_info
        noted = with_mark(source, rewrite.mark) if rewrite.mark else source
        for eqn in replacement.jaxpr.eqns:
            outputs = [Var(var.aval) for var in eqn.outvars]
            names.update(zip(eqn.outvars, outputs, strict=True))
            self.eqns.append(
                eqn.replace(
                    invars=list(map(rename, eqn.invars)),
                    outvars=outputs,
                    source_info=noted if isinstance(eqn.primitive, KernelPrimitive) else source,
                )
            )
        results = map(rename, replacement.jaxpr.outvars)
        self.names.update(zip((*rewrite.root.outputs, *rewrite.also), results, strict=True))
