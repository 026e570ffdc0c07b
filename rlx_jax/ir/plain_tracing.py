"""Traces a user's function that knows nothing of `shard_map`, even when called inside one."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, use_abstract_mesh

from rlx_jax.ir.compat import AnyJaxpr


def trace_unchecked(f: Callable[..., object], *types: jax.ShapeDtypeStruct) -> tuple[AnyJaxpr, Any]:
    """Returns the jaxpr of `f` and its result's types, with no checks of varying axes.

    A `pallas_call` fails those unless it was written for them, and only a `shard_map` of our own
    can turn them off.
    """
    mesh, no_mesh, results = jax.sharding.get_abstract_mesh(), AbstractMesh((), ()), []

    def trace() -> None:
        with use_abstract_mesh(no_mesh), use_abstract_mesh(mesh):
            results.append(jax.make_jaxpr(f, return_shape=True)(*types))

    # This one-device `shard_map` is entered only for its `check_vma=False`, and its jaxpr is thrown
    # away. `trace` restores the caller's mesh inside it.
    with use_abstract_mesh(no_mesh):
        single = AbstractMesh((1,), ("rlx_unchecked",))
        jax.make_jaxpr(
            jax.shard_map(trace, mesh=single, in_specs=(), out_specs=None, check_vma=False)
        )()
    return results[0]
