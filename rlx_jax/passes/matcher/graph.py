"""A jaxpr as a graph in which small calls are open to view.

jnp wraps much of what it does in `jit`, so patterns have to see through calls. Nothing is inlined
here: a call stays one in the rewritten program unless a rewrite reaches into it.
"""

import contextlib
import contextvars
import dataclasses
import gc
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.extend.source_info_util import SourceInfo

from rlx_jax.core.call import Call
from rlx_jax.ir.compat import AnyJaxpr, as_jaxpr, known_constants, open_jaxpr
from rlx_jax.ir.equations import KernelPrimitive, kind_of
from rlx_jax.ir.shapes import Atom, aval_of
from rlx_jax.ir.walk import user_line
from rlx_jax.passes.matcher.constants import Constants, Known

_SMALL = 128  # A body of more equations stays closed, and gets the passes on its own.
# These functions of JAX's have a custom derivative that equals their body's, so they can be opened.
_SMOOTH = ("_softmax", "_logsumexp_impl")
JAX_ACTIVATIONS: dict[str, Callable[..., jax.Array]] = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "logaddexp": jnp.logaddexp,
}
"""JAX's elementwise functions that have a custom derivative. Each is one node, under its name."""
_JAX = os.path.join(jax.__path__[0], "")


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An array in the graph: a result of a node, an input of the program, or a literal."""

    aval: ShapedArray
    """Its type. A token or a reference has another class, so patterns ask `is_float` first."""
    node: "Node | None" = None
    atom: Atom | None = None
    """The input variable or literal that it is, if no node makes it."""
    known: Known | None = None
    """Its contents, if they are known while tracing."""
    users: list["Node"] = dataclasses.field(default_factory=list)
    """The live nodes that read it, once each."""
    is_result: bool = False
    """Whether the program returns it."""
    behind: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    """A cache of what `terms` found behind it, since patterns walk the same values many times."""

    @property
    def sole_user(self) -> "Node | None":
        """The node that reads it, if there is only one and the program does not return it."""
        return self.users[0] if len(self.users) == 1 and not self.is_result else None


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """An equation, with its operands and results as values."""

    eqn: JaxprEqn
    op: str
    """The primitive's name, or one of `JAX_ACTIVATIONS`."""
    inputs: list[Value]
    parent: "Node | None"
    """The call in whose body it stands."""
    outputs: list[Value] = dataclasses.field(default_factory=list)
    body: list["Node"] | None = None
    """The nodes inside it, if it is a call that is open to view. Its outputs are then theirs."""
    position: int = 0
    """Its place in program order, with the open calls inlined."""

    @property
    def call(self) -> Call | None:
        """Its kernel call, if it is one that no derivative or `vmap` has wrapped."""
        if not isinstance(self.eqn.primitive, KernelPrimitive):
            return None
        call: Call = self.eqn.params["call"]
        return None if call.returns_residuals or call.derivatives or call.vmaps else call

    @property
    def name(self) -> str:
        """The name by which reports call it."""
        is_kernel = isinstance(self.eqn.primitive, KernelPrimitive)
        return self.eqn.params["call"].kernel.name if is_kernel else self.op

    @property
    def ancestors(self) -> list["Node"]:
        """The calls that enclose it, outermost first."""
        return [*self.parent.ancestors, self.parent] if self.parent else []

    @property
    def source_info(self) -> SourceInfo:
        """Its source line and name scopes, as they would be with the calls around it inlined."""
        own = self.eqn.source_info
        if self.parent is None:
            return own
        outer = self.parent.source_info
        traceback = own.traceback if user_line(self.eqn) else outer.traceback
        return own.replace(traceback=traceback, name_stack=outer.name_stack + own.name_stack)


class Graph:
    """The nodes and values of one jaxpr, with each value's readers and known contents.

    JAX's softmax and logsumexp are open to view like small `jit` calls, unless `only_jit` is set.
    """

    def __init__(self, jaxpr: AnyJaxpr, *, only_jit: bool = False) -> None:
        self._only_jit = only_jit
        self.facts: dict[type, Any] = {}
        """What other modules have worked out about the graph, by its class."""
        inner = open_jaxpr(jaxpr)
        self.jaxpr, self._constants = jaxpr, Constants()
        given = known_constants(jaxpr)
        values = {var: Value(aval_of(var), atom=var) for var in (*inner.constvars, *inner.invars)}
        for var, constant in given.items():
            values[var].known = self._constants.read(constant, aval_of(var))
        self.top, self.results = self._read(inner, values, None)
        self.nodes = self._live(list(_leaves(self.top)))
        """The live nodes that are not open calls, in program order."""

    def _read(
        self, jaxpr: Jaxpr, values: dict[Var, Value], parent: Node | None
    ) -> tuple[list[Node], list[Value]]:
        """Returns a jaxpr's nodes and results, given the values of its inputs."""

        def read(atom: Atom) -> Value:
            if isinstance(atom, Literal):
                aval = aval_of(atom)
                return Value(aval, atom=atom, known=self._constants.read(atom.val, aval))
            return values[atom]

        nodes = []
        for eqn in jaxpr.eqns:
            function = _jax_function(eqn)
            op = function if function in JAX_ACTIVATIONS else eqn.primitive.name
            node = Node(eqn, op, list(map(read, eqn.invars)), parent)
            if (body := _visible_body(eqn, None if self._only_jit else function)) is not None:
                # The body reads the caller's own values, so a pattern never notices the call's
                # edge.
                bound = dict(zip(body.invars, node.inputs, strict=True))
                node.body, node.outputs = self._read(body, bound, node)
            else:
                node.outputs = [Value(aval_of(var), node) for var in eqn.outvars]
                operands = [value.known for value in node.inputs if value.known]
                if node.outputs and len(operands) == len(node.inputs):
                    node.outputs[0].known = self._constants.derive(eqn, operands)
            values.update(zip(eqn.outvars, node.outputs, strict=True))
            nodes.append(node)
        return nodes, list(map(read, jaxpr.outvars))

    def _live(self, nodes: Sequence[Node]) -> list[Node]:
        """Numbers the nodes, records each value's readers, and returns the nodes that matter."""
        for value in self.results:
            value.is_result = True
        live = []
        # Going backwards, only a live node counts as a reader, so dead code blocks no match.
        for position, node in reversed(list(enumerate(nodes))):
            node.position = position
            if node.eqn.effects or any(v.users or v.is_result for v in node.outputs):
                live.append(node)
                for value in dict.fromkeys(node.inputs):
                    value.users.append(node)
        return live[::-1]


_recent: contextvars.ContextVar[list[Graph] | None] = contextvars.ContextVar("graph", default=None)


def graph_of(jaxpr: AnyJaxpr) -> Graph:
    """Returns a jaxpr's graph. In a `workspace`, passes that change nothing share one."""
    recent = _recent.get()
    if recent is None:
        return Graph(jaxpr)
    if not recent or recent[0].jaxpr is not jaxpr:
        recent[:] = [Graph(jaxpr)]
    return recent[0]


@contextlib.contextmanager
def workspace() -> Iterator[None]:
    """Encloses a run of passes, so that they share graphs and the garbage collector waits.

    The collector would otherwise take most of their time: their many short-lived nodes set off
    scans of the whole heap.
    """
    token, was_collecting = _recent.set([]), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        _recent.reset(token)
        if was_collecting:
            gc.enable()


def _leaves(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.body is None:
            yield node
        else:
            yield from _leaves(node.body)


def _jax_function(eqn: JaxprEqn) -> str | None:
    """Returns the name of a function with a custom derivative, if it is one of JAX's own."""
    if eqn.primitive.name != "custom_jvp_call":
        return None
    name, _, place = (eqn.params["call_jaxpr"].jaxpr.debug_info.func_src_info or "").partition(
        " at "
    )
    return name if place.startswith(_JAX) else None


def has_plain_derivative(eqn: JaxprEqn) -> bool:
    """Returns whether an equation has a custom derivative that is known to equal its body's."""
    return _jax_function(eqn) in _SMOOTH


def is_plain_call(eqn: JaxprEqn) -> bool:
    """Returns whether an equation is a `jit` that does nothing but call its body."""
    params = eqn.params
    if kind_of(eqn) is not None or "in_shardings" not in params or eqn.effects:
        return False
    # Inlining would lose any sharding, layout, donation or compiler option that the call sets.
    placed = (*params["in_shardings"], *params["out_shardings"])
    options = (*params["in_layouts"], *params["out_layouts"], *params["donated_invars"])
    is_unplaced = all(type(sharding).__name__ == "UnspecifiedValue" for sharding in placed)
    return is_unplaced and not any(options) and not params["compiler_options_kvs"]


def _visible_body(eqn: JaxprEqn, function: str | None) -> Jaxpr | None:
    """Returns the body of a call that patterns may see through, and else None."""
    if function in _SMOOTH:
        body = as_jaxpr(eqn.params["call_jaxpr"])
    else:
        body = (
            as_jaxpr(eqn.params["jaxpr"]) if "jaxpr" in eqn.params and is_plain_call(eqn) else None
        )
    return body if body is not None and len(body.eqns) <= _SMALL and not body.constvars else None
