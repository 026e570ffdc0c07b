"""Swaps the layers of an NNX model for ours."""

import functools

import jax
from flax import nnx

from rlx_jax.flax_common.pickling import pickling_members
from rlx_jax.flax_common.subclassing import quiet_subclass
from rlx_jax.nnx.attention import MultiHeadAttention
from rlx_jax.nnx.copying import Uncopyable, make_faithful
from rlx_jax.nnx.methods import set_fusion
from rlx_jax.nnx.norms import GroupNorm, LayerNorm, RMSNorm

_REPLACEMENTS: dict[type, type] = {
    nnx.LayerNorm: LayerNorm,
    nnx.RMSNorm: RMSNorm,
    nnx.GroupNorm: GroupNorm,
    nnx.MultiHeadAttention: MultiHeadAttention,
}


def swap_layers(model: nnx.Module) -> nnx.Module:
    """Returns a clone of `model`, in which each layer that we have is of our class."""
    clone = _clone(model)
    for _, node in nnx.iter_graph(clone, graph=True):
        if isinstance(node, tuple(_REPLACEMENTS)):
            object.__setattr__(node, "__class__", _replacement(type(node)))
    return clone


def restore(model: nnx.Module) -> nnx.Module:
    """Returns a clone of `model` that has Flax's layers for ours, and fuses nothing."""
    clone = _clone(model)
    stock = {ours: theirs for theirs, ours in _REPLACEMENTS.items()}
    for _, node in nnx.iter_graph(clone, graph=True):
        if isinstance(node, nnx.Module):
            cls = type(set_fusion(node, fuse=False))
            if cls.__module__ == __name__:  # `_replacement` derived it from a user's layer.
                cls = cls.__bases__[0]
            object.__setattr__(node, "__class__", stock.get(cls, cls))
    return clone


def _clone(model: nnx.Module) -> nnx.Module:
    clone = nnx.clone(model, graph=True)
    try:
        make_faithful(model, clone)
    except Uncopyable as error:
        raise ValueError(f"accelerate cannot copy this {type(model).__name__}: {error}") from None
    return clone


@functools.cache
def _replacement(cls: type) -> type:
    """Returns our class for a Flax one. Released pickles name this function.

    A user's subclass keeps its methods, and gets ours as its `super()`.
    """
    if cls in _REPLACEMENTS:
        return _REPLACEMENTS[cls]
    ours = next(ours for stock, ours in _REPLACEMENTS.items() if issubclass(cls, stock))
    if issubclass(cls, ours):
        return cls
    members, is_pytree = pickling_members(_replacement, cls), jax.tree_util.is_tree_node(cls)
    return quiet_subclass(cls, ours, members, nnx.Module, pytree=is_pytree)
