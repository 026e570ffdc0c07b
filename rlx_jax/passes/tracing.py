"""Tracing a user's function as it would be called."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rlx_jax.core.call import merge, select
from rlx_jax.ir.compat import AnyJaxpr


def check_callable(f: Any) -> None:
    if not callable(f):
        raise TypeError(
            f"Expected a function, but got {type(f).__name__}. Pass the function itself, without "
            "calling it."
        )


def trace(
    f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[AnyJaxpr, list[Any]]:
    """The jaxpr of `f(*args, **kwargs)`, and the arrays that are its inputs.

    Everything else stays static.

    `f` may itself hold arrays, as an NNX module does. It is then called on a traced copy, so one
    that updates its state can be traced, and is left as it was. The jaxpr returns the new state
    too, or what only leads to it would be dead code.
    """
    check_callable(f)
    if inspect.ismethod(f):
        f = jax.tree_util.Partial(f.__func__, f.__self__)
    leaves, tree = jax.tree.flatten((f, args, kwargs))
    arrays = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    traced = tuple(isinstance(leaf, arrays) for leaf in leaves)

    def flat(*values: Any) -> list[jax.Array]:
        f, args, kwargs = jax.tree.unflatten(tree, merge(leaves, values, traced))
        results, given = jax.tree.leaves(f(*args, **kwargs)), set(map(id, values))
        results += [leaf for leaf in jax.tree.leaves((f, args, kwargs)) if id(leaf) not in given]
        return [leaf for leaf in results if isinstance(leaf, jax.Array)]

    inputs = select(leaves, traced)
    return jax.make_jaxpr(flat)(*inputs), inputs
