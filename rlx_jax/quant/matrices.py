"""Finds the matrices among a model's parameters, and the axes that each one's layer sums over.

A wrong guess costs only speed: the weights are then unpacked for that layer, and `explain` says so.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Path = tuple[Any, ...]


class Axes(NamedTuple):
    """How many of an array's last axes are its layer's inputs and outputs. Others are a stack."""

    inputs: int = 1
    outputs: int = 1
    is_transposed: bool = False
    """Whether the outputs come first."""


_EMBEDDINGS = Axes(is_transposed=True)
Found = Axes | str
"""The axes, or the reason why an array is left as it is."""


def is_candidate(leaf: Any) -> bool:
    return getattr(leaf, "ndim", 0) >= 2 and jnp.issubdtype(leaf.dtype, jnp.floating)


def of_nnx_layer(layer: Any, name: object, array: Any) -> Found:
    nnx = sys.modules["flax.nnx"]
    if isinstance(layer, nnx.Conv | nnx.ConvTranspose):
        return "a convolution"
    if isinstance(layer, nnx.LoRA):
        return "an adapter"
    if name == "kernel" and isinstance(layer, nnx.LinearGeneral):
        return Axes(len(layer.in_features), len(layer.out_features))
    if name == "kernel" and isinstance(layer, nnx.Linear):
        return Axes()
    return of_name((name,), array, {})


def of_equinox_layer(layer: Any, name: object, array: Any) -> Found:
    layers = sys.modules["equinox"].nn
    if isinstance(layer, layers.Conv | layers.ConvTranspose):
        return "a convolution"
    if isinstance(layer, layers.LayerNorm | layers.RMSNorm):
        return "not a matrix"
    return Axes(is_transposed=True) if name == "weight" else of_name((name,), array, {})


def of_name(path: Path, array: Any, arrays: Mapping[Path, Any]) -> Found:
    """Goes by Flax's names for parameters, and by the shape of the bias among `arrays`."""
    name, owner = str(path[-1]) if path else "", str(path[-2]) if len(path) > 1 else ""
    if any(
        word in name.lower()
        for word in ("bias", "scale", "cls", "token", "pos_", "position", "log")
    ):
        return "not a matrix"
    if "lora" in name.lower():
        return "an adapter"
    if name == "embedding":
        return _EMBEDDINGS
    bias = getattr(arrays.get((*path[:-1], "bias")), "shape", None)
    if array.ndim > 2 and owner in ("query", "key", "value"):
        return Axes(1, 2)
    if array.ndim > 2 and owner == "out" and (*path[:-2], "query", name) in arrays:
        return Axes(2, 1)
    if array.ndim == 3 and bias == array.shape[1:]:
        return Axes(1, 2)
    if array.ndim > 3 or (array.ndim == 3 and (bias == array.shape[2:] or "conv" in owner.lower())):
        return "a convolution, or a layer whose inputs cannot be told"
    return Axes(is_transposed=any(_transposed_neighbours(path, arrays)))


def _transposed_neighbours(path: Path, arrays: Mapping[Path, Any]) -> Iterator[bool]:
    """Yields whether each layer beside this one, and it too, has a bias for its kernel's rows.

    transformers stores GPT-2's kernels so. Its square ones show that only by their company.
    """
    shape, bias = arrays[path].shape if path in arrays else (), arrays.get((*path[:-1], "bias"))
    if bias is not None and len(shape) == 2 and shape[0] != shape[1]:
        yield bias.shape == shape[:1]
    elif bias is not None and len(shape) == 2:
        for other, array in arrays.items():
            if (
                other[:-2] == path[:-2]
                and other[-1] == "kernel"
                and len(set(array.shape)) == array.ndim == 2
            ):
                yield from _transposed_neighbours(other, arrays)


def plain_path(keys: jax.tree_util.KeyPath) -> Path:
    """Returns the names in a path, without the `value` by which Flax's boxes hold an array."""
    names = tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
    is_boxed = bool(keys) and keys[-1] == jax.tree_util.GetAttrKey("value")
    return names[:-1] if is_boxed else names
