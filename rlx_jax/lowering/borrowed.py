"""Splits one of JAX's own attention functions into our forward and backward.

Such a function keeps its residuals to itself, but they are the leaves of what `jax.vjp` returns.
Our forward takes the logsumexp from there, and our backward puts it back, so the forward runs once.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array
from jax.core import eval_jaxpr
from jax.interpreters import partial_eval

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class Linearized:
    """An attention function's output, and the VJP that holds its logsumexp."""

    output: Array
    logsumexp: Array
    vjp: Callable[[Array], tuple[Array, ...]]

    @classmethod
    def of(cls, f: Callable[..., Array], *args: Array, rows: tuple[int, ...]) -> "Linearized":
        """Runs `f`. The logsumexp is known by its type: float32, with the shape `rows`."""
        output, vjp = jax.vjp(f, *args)
        leaves = jax.tree.leaves(vjp)
        found = [leaf for leaf in leaves if (leaf.shape, leaf.dtype) == (rows, "f4")]
        if len(found) != 1 or not any(leaf is output for leaf in leaves):
            raise NotImplementedError(
                f"JAX {jax.__version__} keeps attention's residuals in a form that rlx_jax does "
                "not know. Upgrade rlx_jax, or pass implementation='xla'."
            )
        return cls(output, found[0], vjp)

    def pull_back(self, output: Array, logsumexp: Array, cotangent: Array) -> tuple[Array, ...]:
        """Runs the VJP on a saved output and logsumexp, which leaves this forward dead."""

        def saved(leaf: Any) -> Any:
            return output if leaf is self.output else logsumexp if leaf is self.logsumexp else leaf

        return jax.tree.map(saved, self.vjp)(cotangent)


def without_dead_code(f: Callable[..., _Result], *args: object) -> _Result:
    """Returns `f(*args)`, leaving out of the program every step that the result does not need."""
    closed, types = jax.make_jaxpr(f, return_shape=True)(*args)
    jaxpr, _ = partial_eval.dce_jaxpr(closed.jaxpr, True, instantiate=True)
    results = eval_jaxpr(jaxpr, closed.consts, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(types), results)
