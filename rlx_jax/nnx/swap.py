"""Swapping the layers of an NNX model for ours."""

import functools
from typing import Any

import jax
from flax import nnx

from rlx_jax._layers.pickling import pickled_through
from rlx_jax.nnx.attention import MultiHeadAttention
from rlx_jax.nnx.norms import GroupNorm, LayerNorm, RMSNorm

_REPLACEMENTS: dict[type, type] = {
    nnx.LayerNorm: LayerNorm,
    nnx.RMSNorm: RMSNorm,
    nnx.GroupNorm: GroupNorm,
    nnx.MultiHeadAttention: MultiHeadAttention,
}


def swap_layers(model: nnx.Module) -> nnx.Module:
    """A clone of `model`, in which each layer that we have is of our class."""
    clone = nnx.clone(model, graph=True)
    for _, node in nnx.iter_graph(clone, graph=True):
        if isinstance(node, tuple(_REPLACEMENTS)):
            object.__setattr__(node, "__class__", _replacement(type(node)))
    return clone


@functools.cache
def _replacement(cls: type) -> type:
    """Our class for a Flax one. A user's subclass keeps its methods, with ours as its `super()`."""
    if cls in _REPLACEMENTS:
        return _REPLACEMENTS[cls]
    ours = next(ours for stock, ours in _REPLACEMENTS.items() if issubclass(cls, stock))
    if issubclass(cls, ours):
        return cls
    metaclass: Any = type(cls)
    members = pickled_through(_replacement, cls)
    return metaclass(cls.__name__, (cls, ours), members, pytree=jax.tree_util.is_tree_node(cls))
