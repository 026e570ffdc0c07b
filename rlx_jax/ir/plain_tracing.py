"""Tracing a user's function that knows nothing of `shard_map`, inside one."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, use_abstract_mesh

from rlx_jax.ir.compat import AnyJaxpr


def traced_plainly(f: Callable[..., Any], *types: Any) -> tuple[AnyJaxpr, Any]:
    """The jaxpr of `f` and the types of its result, without the checks of varying axes.

    A `pallas_call` fails those unless it was written for them, and only a `shard_map` of our own
    can turn them off.
    """
    mesh, no_mesh, results = jax.sharding.get_abstract_mesh(), AbstractMesh((), ()), []

    def trace() -> None:
        with use_abstract_mesh(no_mesh), use_abstract_mesh(mesh):
            results.append(jax.make_jaxpr(f, return_shape=True)(*types))

    with use_abstract_mesh(no_mesh):
        single = AbstractMesh((1,), ("rlx_unchecked",))
        jax.make_jaxpr(
            jax.shard_map(trace, mesh=single, in_specs=(), out_specs=None, check_vma=False)
        )()
    return results[0]
