"""The questions that fusion puts to the capability table. No pattern asks the table itself.

A pattern is registered with the flags that it starts from, and those of the neighbours that it may
take in. The driver offers it nodes, and judges its matches, by those flags alone. So a change to a
row of the table changes what fuses, with no change to any pattern.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Iterable

from rlx_jax.ir.equations import KernelPrimitive, caps_of, kind_of
from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.passes.matcher.graph import JAX_ACTIVATIONS, Graph, Node
from rlx_jax.passes.matcher.rewrites import Miss, Rewrite
from rlx_jax.passes.matcher.terms import as_view

Candidates = Iterable[Rewrite | Miss | None]
"""What a pattern finds at one node, best first."""

_KEPT_APART = OpCaps.FUSION_BOUNDARY | OpCaps.NONDETERMINISTIC


@dataclasses.dataclass(frozen=True, eq=False)
class Pattern:
    """A way to rewrite code, and the flags on which it rests."""

    match: Callable[[Node, "Neighbours"], Candidates]
    starts_from: OpCaps
    """A match must hold an op with each of these. With NONE, it starts from a kernel or a view."""
    takes_in: OpCaps
    """Any other op in a match must have this flag, and a kernel that grows must absorb it. With
    NONE the pattern is one fixed formula, all of whose ops it names."""
    may_contain: OpCaps = OpCaps.NONE
    """Flags of further ops that the formula names in some of its spellings."""
    names: frozenset[OpKind] = frozenset()
    """Kinds that are parts of the formula, and so need not have the flag that it takes in."""


def pattern(
    *,
    starts_from: OpCaps = OpCaps.NONE,
    takes_in: OpCaps = OpCaps.NONE,
    may_contain: OpCaps = OpCaps.NONE,
) -> Callable[[Callable[[Node], Candidates]], Pattern]:
    """Registers a function that gives the candidates at a node. See `Pattern` for the flags."""
    return lambda match: Pattern(lambda node, _: match(node), starts_from, takes_in, may_contain)


def chain_pattern(
    *, starts_from: OpCaps = OpCaps.NONE, takes_in: OpCaps, names: Iterable[OpKind] = ()
) -> Callable[[Callable[[Node, "Neighbours"], Candidates]], Pattern]:
    """Like `pattern`, for one that has no fixed formula and so must ask how far it may reach."""
    return lambda match: Pattern(match, starts_from, takes_in, names=frozenset(names))


class Flags:
    """The table's rows for the nodes of one graph."""

    def __init__(self, graph: Graph) -> None:
        self.own = {node: _row(node) for node in graph.nodes}
        self.upstream: dict[Node, int] = {}
        """The flags of each node and of all that it depends on. Integers are faster than enums."""
        for node, own in self.own.items():
            sources = (self.upstream[value.node] for value in node.inputs if value.node)
            self.upstream[node] = functools.reduce(operator.or_, sources, own.value)
        kernels = (own for node, own in self.own.items() if node.call)
        self.of_kernels = functools.reduce(operator.or_, kernels, OpCaps.NONE)
        self.boundaries: dict[Node, Miss] = {}
        """The nodes at which a chain stopped because they are fusion boundaries."""

    def offers(self, node: Node, pattern: Pattern) -> bool:
        """Returns whether `node` is, or comes after, the ops from which the pattern starts."""
        wanted = pattern.starts_from.value
        return self.upstream[node] & wanted == wanted

    def permits(self, pattern: Pattern, rewrite: Rewrite, cone: Collection[Node]) -> bool:
        """Returns whether the flags on which a match rests are all there."""
        found = functools.reduce(operator.or_, (self.own[node] for node in cone))
        if pattern.starts_from not in found:
            return False
        if rewrite.host and not _absorbs(rewrite.host, pattern.takes_in):
            return False
        others = self._others(pattern, rewrite, cone)
        return all(pattern.takes_in in self.own[node] for node in others)

    def boundary_in(self, pattern: Pattern, rewrite: Rewrite, cone: Collection[Node]) -> str | None:
        """Returns why a match is refused, if it crosses a boundary that is not one of its parts."""
        others = self._others(pattern, rewrite, cone)
        crossed = [node for node in others if self.own[node] & _KEPT_APART]
        return self.why_apart(min(crossed, key=lambda node: node.position)) if crossed else None

    def why_apart(self, node: Node) -> str:
        flag = next(iter(self.own[node] & _KEPT_APART))
        return f"the table marks {node.name} as {flag.name}, so it is left outside"

    def _others(self, pattern: Pattern, rewrite: Rewrite, cone: Collection[Node]) -> list[Node]:
        """Returns the nodes that compute something, but for the host and the pattern's matmuls.

        Every BLAS kind is a boundary, so a matmul is in a match only if the pattern is built on it.
        """
        named = (pattern.starts_from | pattern.may_contain) & OpCaps.BLAS
        return [
            node
            for node in cone
            if node is not rewrite.host and not self.own[node] & named
            if not (pattern.names and kind_of(node.eqn) in pattern.names)
            if not as_view(node) and not all(value.known for value in node.outputs)
        ]


def flags_of(graph: Graph) -> Flags:
    """Reads the table once for a graph, which sweeps that change nothing go on sharing."""
    if Flags not in graph.facts:
        graph.facts[Flags] = Flags(graph)
    return graph.facts[Flags]


@dataclasses.dataclass(frozen=True)
class Neighbours:
    """Tells a pattern which ops it may take in at one node."""

    flags: Flags
    takes_in: OpCaps
    start: Node

    def may_take_in(self, node: Node) -> bool:
        """Returns whether the table lets `node` join. A boundary is noted, for `explain`."""
        own, call = self.flags.own[node], self.start.call
        is_like = self.takes_in in own
        # Nearly every kernel has a matmul beside it, which nobody expects it to take in.
        is_worth_telling = is_like or (call and OpCaps.BLAS not in own)
        if OpCaps.FUSION_BOUNDARY in own and is_worth_telling and node is not self.start:
            kind = call.kernel.kind if call else OpKind.ELEMENTWISE_REGION
            self.flags.boundaries.setdefault(node, Miss(kind, node, self.flags.why_apart(node)))
        return is_like and not own & _KEPT_APART

    @property
    def are_absorbed(self) -> bool:
        """Whether the start is a call of a kernel that absorbs what the pattern takes in."""
        return _absorbs(self.start, self.takes_in)

    @property
    def include_kernels(self) -> bool:
        """Whether any kernel call in the graph has the flag that the pattern takes in."""
        return self.takes_in in self.flags.of_kernels

    def is_fused_by_xla(self, node: Node | None) -> bool:
        """Returns whether XLA would compute `node` inside its reader's loop, and never store it."""
        if node is None or isinstance(node.eqn.primitive, KernelPrimitive):
            return False
        return OpCaps.ELEMENTWISE in self.flags.own[node]


def _row(node: Node) -> OpCaps:
    return OpKind.ACTIVATION.caps if node.op in JAX_ACTIVATIONS else caps_of(node.eqn)


def _absorbs(node: Node, flag: OpCaps) -> bool:
    return bool(node.call) and flag in node.eqn.params["call"].kernel.absorbs
