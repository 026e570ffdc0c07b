"""Maps a cuDNN call by making the mapped axis part of its batch.

JAX's own rule for that fails on some mixes of mapped operands, and on others sums the bias's
gradient over the mapped axis. So `vmap` never reaches it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from rlx_jax.lowering.common.attention.operands import Operands

LARGEST_BATCH = 65535


def folding_vmap(f: Callable[..., Any], *, has_dbias: bool = False) -> Callable[..., Any]:
    """Returns `f(call, *others)` with that rule. Every array's first axis is the batch, or 1.

    With `has_dbias`, `f` returns `Operands` of gradients, of which the bias's is wanted.
    """
    wrapped = custom_vmap(f)

    @wrapped.def_vmap
    def rule(size: int, is_mapped: Any, call: Operands, *others: Any) -> tuple[Any, Any]:
        def spread(array: Array, mapped: bool) -> Array:
            return array if mapped else jnp.broadcast_to(array, (size, *array.shape))

        def fold(array: Array) -> Array:
            return lax.collapse(jnp.broadcast_to(array, (size, batch, *array.shape[2:])), 0, 2)

        arguments = jax.tree.map(spread, [call, *others], list(is_mapped))
        batch = arguments[0].query.shape[1]
        if size * batch > LARGEST_BATCH:
            results = lax.map(lambda own: wrapped(*own), arguments)
            return results, jax.tree.map(lambda _: True, results)

        folded, *rest = jax.tree.map(fold, arguments)
        # A bias or a mask that every sequence shares needs no copies, unless each has a gradient.
        for name in ("mask", *["bias"] * (not has_dbias)):
            array = getattr(call, name)
            if array is not None and len(array) == 1 and not getattr(is_mapped[0], name):
                folded = folded._replace(**{name: array})
        results = jax.tree.map(
            lambda a: a.reshape(size, batch, *a.shape[1:]), wrapped(folded, *rest)
        )
        if has_dbias and arguments[0].bias.shape[1] == 1:
            dbias = results.bias.sum(1, jnp.float32, keepdims=True)
            results = results._replace(bias=dbias.astype(results.bias.dtype))
        return results, jax.tree.map(lambda _: True, results)

    return wrapped
