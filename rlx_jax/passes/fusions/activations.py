"""Recognising the chains that the public ops have by name, as in `activation="silu"`.

Any chain fuses. These get their names only so that such a call is the same call as the public op's,
with its tuned timings and its hand-written derivative.
"""

import functools
import itertools
from collections.abc import Callable, Iterable

import jax
import numpy as np
from jax import Array

from rlx_jax.lowering.common.chains import Chain, Step
from rlx_jax.lowering.common.numerics import ACTIVATIONS
from rlx_jax.passes.fusions import chains
from rlx_jax.passes.fusions.chain_steps import chain_of
from rlx_jax.passes.matcher.graph import Graph, Node, Value
from rlx_jax.passes.matcher.table import Neighbours


def find_after(
    value: Value, names: Iterable[str], neighbours: Neighbours
) -> tuple[Node, str] | None:
    """If one of these activations alone reads `value`, returns its last node and its name."""
    spellings = {_spelling(name, value.aval.dtype): name for name in names}
    longest = max(len(chain.steps) for chain in spellings)
    runs = chains.runs_after(value, neighbours)
    for members in itertools.takewhile(lambda run: len(run) <= longest, runs):
        chain, _ = chain_of(members, value)
        if chain in spellings:
            return members[-1], spellings[chain]
    return None


def jax_function(name: str) -> Callable[[Array], Array]:
    """Returns the activation as `jax.nn` writes it, which is the form that `find_after` knows."""
    return getattr(jax.nn, name, ACTIVATIONS[name])


def as_step(name: str) -> Step:
    """Returns a named activation as a chain's first step."""
    return Step(name, jax_function(name), (0,))


@functools.cache
def _spelling(name: str, dtype: np.dtype) -> Chain:
    """Traces JAX's own function, so that this follows any change to how JAX writes it."""
    graph = Graph(jax.make_jaxpr(jax_function(name))(jax.ShapeDtypeStruct((2,), dtype)))
    members = [node for node in graph.nodes if not node.outputs[0].known and node.op != "copy"]
    x = next(value for value in members[0].inputs if not value.known)
    return chain_of(members, x)[0]
