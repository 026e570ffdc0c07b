"""Traces a user's function as it would be called, for `explain`, `legalize` and `tune`."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rlx_jax.core.call import merge, select
from rlx_jax.ir.compat import AnyJaxpr


def check_callable(f: object) -> None:
    if not callable(f):
        raise TypeError(
            f"Expected a function, but got {type(f).__name__}. Pass the function itself, without "
            "calling it."
        )


def trace(
    f: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[AnyJaxpr, list[Any]]:
    """Returns the jaxpr of `f(*args, **kwargs)`, and the arrays that are its inputs.

    Everything else stays static. `f` may itself hold arrays, as an NNX module does. It is then
    called on a traced copy, so one that updates its state can be traced, and is left as it was. The
    jaxpr returns the new state too, since the code that leads only to it would otherwise be dead.
    """
    check_callable(f)
    if inspect.ismethod(f):
        f = jax.tree_util.Partial(f.__func__, f.__self__)
    leaves, tree = jax.tree.flatten((f, args, kwargs))
    arrays = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    traced = tuple(isinstance(leaf, arrays) for leaf in leaves)

    def flat(*values: jax.Array) -> list[jax.Array]:
        f, args, kwargs = jax.tree.unflatten(tree, merge(leaves, values, traced))
        results, given = jax.tree.leaves(f(*args, **kwargs)), set(map(id, values))
        results += [leaf for leaf in jax.tree.leaves((f, args, kwargs)) if id(leaf) not in given]
        return [leaf for leaf in results if isinstance(leaf, jax.Array)]

    inputs = select(leaves, traced)
    return jax.make_jaxpr(flat)(*inputs), inputs
