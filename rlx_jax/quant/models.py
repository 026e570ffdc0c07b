"""`pack_weights`, which quantises every matrix of a model or of a tree of parameters."""

import dataclasses
import math
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.core import Tracer
from rich.console import Console
from rich.table import Table

from rlx_jax.api.accelerate import accelerate
from rlx_jax.api.libraries import advise, is_torch, library_of
from rlx_jax.lowering.common.quant.schemes import Scheme
from rlx_jax.policy.options import flag
from rlx_jax.primitives.quant.packed import (
    Form,
    check_activations,
    fitting_scheme,
    is_packed,
    named_scheme,
    pack_as,
    unpack,
)
from rlx_jax.quant import matrices
from rlx_jax.quant.matrices import Found, Path

Model = TypeVar("Model")
Where = Callable[[str, Any], bool | str]

_MIB = 2**20


@jax.jit
def _relative_error(packed: Any, array: jax.Array) -> jax.Array:
    wide = array.astype(jnp.float32)
    return jnp.sqrt(
        jnp.square(unpack(packed) - wide).sum() / jnp.maximum(jnp.square(wide).sum(), 1e-30)
    )


@dataclasses.dataclass
class _Packer:
    """Packs arrays one at a time, and keeps a row of the report for each."""

    scheme: Scheme
    where: Where | None
    activations: Any
    rows: list[list[str]] = dataclasses.field(default_factory=list)
    before: int = 0
    after: int = 0

    def __call__(self, path: Path, array: Any, found: Found) -> Any:
        name = "/".join(map(str, path))
        wish = self.where(name, array) if self.where else True
        wanted = named_scheme("pack_weights", wish) if isinstance(wish, str) else self.scheme
        size = array.size * array.dtype.itemsize
        result, words = array, found if wish else "left out by `where`"
        if not isinstance(words, str):
            result, words = self._pack(name, array, words, wanted, size)
        is_known = is_packed(result) and not isinstance(result.words, Tracer)
        error = f"{float(_relative_error(result, array)):.2%}" if is_known else ""
        now = result.nbytes if is_packed(result) else size
        self.rows.append(
            [name, " × ".join(map(str, array.shape)), words, f"{now / _MIB:.3f}", error]
        )
        self.before, self.after = self.before + size, self.after + now
        return result

    def _pack(
        self, name: str, array: Any, axes: matrices.Axes, wanted: Scheme, size: int
    ) -> tuple[Any, str]:
        own, split = (
            array.shape[-axes.inputs - axes.outputs :],
            axes.outputs if axes.is_transposed else axes.inputs,
        )
        inputs, outputs = (
            (own[split:], own[:split]) if axes.is_transposed else (own[:split], own[split:])
        )
        scheme = fitting_scheme(wanted, math.prod(inputs))
        form = Form(
            scheme,
            inputs,
            outputs,
            axes.is_transposed,
            jax.dtypes.canonicalize_dtype(array.dtype),
            self.activations,
        )
        if 4 * math.prod(form.layout.shape) * (array.size // max(math.prod(own), 1)) >= size:
            return array, "too small to gain"
        note = f" ({wanted} needs a multiple of {wanted.multiple} inputs)" * (scheme != wanted)
        return pack_as(f"pack_weights: {name}", jnp.asarray(array), form), scheme.name + note

    def show(self) -> None:
        table = Table("Weights", "Shape", "Scheme", "MiB", "Error", box=None)
        for row in self.rows:
            table.add_row(*row)
        screen = Console(stderr=True, markup=False, width=None if sys.stderr.isatty() else 200)
        screen.print(
            table, f"{self.before / _MIB:.1f} MiB of matrices now take {self.after / _MIB:.1f}."
        )


def _is_new(leaf: Any) -> bool:
    return not is_packed(leaf) and matrices.is_candidate(leaf)


def _pack_tree(tree: Any, packer: _Packer) -> Any:
    leaves, structure = jax.tree.flatten_with_path(tree, is_packed)
    paths = [matrices.plain_path(keys) for keys, _ in leaves]
    arrays = {
        path: leaf for path, (_, leaf) in zip(paths, leaves, strict=True) if hasattr(leaf, "shape")
    }
    # Linen's variables have other collections, such as a cache, beside the parameters.
    has_collections = any(path[:1] == ("params",) for path in paths)

    def visit(path: Path, leaf: Any) -> Any:
        if not _is_new(leaf) or (has_collections and path[0] != "params"):
            return leaf
        return packer(path, leaf, matrices.of_name(path, leaf, arrays))

    return structure.unflatten(
        visit(path, leaf) for path, (_, leaf) in zip(paths, leaves, strict=True)
    )


def _pack_nnx(model: Any, packer: _Packer) -> Any:
    nnx, clone = sys.modules["flax.nnx"], accelerate(model)
    nodes = dict(nnx.iter_graph(clone, graph=True))
    for path, node in nodes.items():
        if isinstance(node, nnx.Param) and _is_new(array := node.get_value()):
            is_adapter = isinstance(node, nnx.LoRAParam)
            found = (
                "an adapter"
                if is_adapter
                else matrices.of_nnx_layer(nodes.get(path[:-1]), path[-1], array)
            )
            node.set_value(packer(path, array, found))
    return clone


def _pack_equinox(model: Any, packer: _Packer, prefix: Path = ()) -> Any:
    def is_layer(node: object) -> bool:
        return is_packed(node) or (node is not model and library_of(node) == "equinox")

    def visit(keys: jax.tree_util.KeyPath, leaf: Any) -> Any:
        path = prefix + matrices.plain_path(keys)
        if library_of(leaf) == "equinox":
            return _pack_equinox(leaf, packer, path)
        return (
            packer(path, leaf, matrices.of_equinox_layer(model, path[-1], leaf))
            if _is_new(leaf)
            else leaf
        )

    return jax.tree.map_with_path(visit, model, is_leaf=is_layer)


def _pack_any(model: Any, packer: _Packer) -> Any:
    match library_of(model):
        case "nnx":
            return _pack_nnx(model, packer)
        case "equinox":
            return accelerate(_pack_equinox(model, packer))
        case "transformers":
            from rlx_jax.third_party.transformers import params_of, with_params

            if params_of(model) is not None:
                clone = accelerate(model)
                return with_params(clone, _pack_tree(params_of(clone), packer))
        case None if any(map(matrices.is_candidate, jax.tree.leaves(model, is_packed))):
            return _pack_tree(model, packer)
    fix = (
        advise(model)
        if is_torch(model)
        else ("Pass the parameters, and run the model on them under rlx.accelerate or rlx.fuse.")
    )
    raise TypeError(
        f"pack_weights takes a model that holds its weights, or a tree with some matrices, but got "
        f"{type(model).__name__}. {fix}"
    )


def pack_weights(
    model_or_params: Model,
    scheme: str,
    *,
    where: Where | None = None,
    activations: str | None = None,
    verbose: bool = True,
) -> Model:
    """Returns a copy of a model, or of its parameters, with every matrix packed.

    Embeddings are packed too. Convolutions, adapters and vectors stay as they are. A matrix whose
    number of inputs does not suit the scheme gets the nearest scheme that fits.

    Args:
        model_or_params: An NNX, Equinox or transformers model, which comes back accelerated. Or a
            tree of parameters such as Linen's, to run under `rlx.accelerate` or `rlx.fuse`.
        scheme: As in `pack`.
        where: `where(path, array)` says whether to pack a matrix, or names a scheme for it. A path
            looks like `"layers/0/mlp/up_proj/kernel"`.
        activations: As in `rlx.dequant_matmul`, for every matmul with these weights.
        verbose: Whether to print each matrix's scheme, size and relative error to standard error.

    Raises:
        TypeError: If it is given no weights.
        ValueError: If a weight is not finite.
    """
    if where is not None and not callable(where):
        raise TypeError(
            f"pack_weights: where must be a function of a path and an array, but got {where!r}. "
            "Write, for example: where=lambda path, array: 'embed' not in path"
        )
    check_activations("pack_weights", activations)
    verbose = flag("pack_weights", "verbose", verbose)
    packer = _Packer(named_scheme("pack_weights", scheme), where, activations)
    result = _pack_any(model_or_params, packer)
    if verbose:
        packer.show()
    return cast(Model, result)
