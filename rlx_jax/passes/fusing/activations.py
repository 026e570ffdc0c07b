"""Recognising the activations that kernels have by name."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax

from rlx_jax.lowering.common.chains import Chain
from rlx_jax.lowering.common.numerics import ACTIVATIONS
from rlx_jax.passes.fusing import chains
from rlx_jax.passes.matching.graph import Graph, Node, Value


def after(value: Value, names: Iterable[str]) -> tuple[Node, str] | None:
    """If one of these alone reads `value`: its last node, and its name."""
    spellings = {_spelling(name, value.aval.dtype): name for name in names}
    longest = max(len(chain.steps) for chain in spellings)
    for members in itertools.takewhile(lambda run: len(run) <= longest, chains.runs(value)):
        chain, inputs = chains.chain_of(members, value)
        if not inputs and chain in spellings:
            return members[-1], spellings[chain]
    return None


def spelt(name: str) -> Callable[[Any], Any]:
    """The function as `jax.nn` writes it."""
    return getattr(jax.nn, name, ACTIVATIONS[name])


@functools.cache
def _spelling(name: str, dtype: Any) -> Chain:
    graph = Graph(jax.make_jaxpr(spelt(name))(jax.ShapeDtypeStruct((2,), dtype)))
    members = [node for node in graph.nodes if not node.outputs[0].known and node.op != "copy"]
    x = next(value for value in members[0].inputs if not value.known)
    return chains.chain_of(members, x)[0]
