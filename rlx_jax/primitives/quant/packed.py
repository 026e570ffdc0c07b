"""`Packed`, a matrix of weights in a few bits each, and the ways into and out of it."""

import dataclasses
import functools
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.typing import ArrayLike, DTypeLike

from rlx_jax.core import checks
from rlx_jax.core.kernel import Kernel
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common.quant import decoding, foreign
from rlx_jax.lowering.common.quant.layout import PANEL, VERSION, Layout
from rlx_jax.lowering.common.quant.matmul import Activations
from rlx_jax.lowering.common.quant.packing import pack_columns
from rlx_jax.lowering.common.quant.schemes import SCHEMES, Scheme

_SLAB = 2**17  # This many weights are packed at a time, so that the search stays in the cache.


def _unpack_signature(*, shape: tuple[int, ...], **attrs: object) -> str:
    return "... panels rows lanes -> ... " + " ".join(f"axis{i}" for i in range(len(shape)))


UNPACK = Kernel(
    OpKind.DEQUANT_MOE_WEIGHTS,
    _unpack_signature,
    forward=decoding.unpack,
    public_options=lambda layout, **attrs: {"scheme": layout.scheme.name, **attrs},
)


@dataclasses.dataclass(frozen=True)
class Form:
    """All that is static about a `Packed`: its scheme, and the array that it stands for."""

    scheme: Scheme
    inputs: tuple[int, ...]
    """The axes that make up the depth, along which the scheme's blocks lie."""
    outputs: tuple[int, ...]
    is_transposed: bool = False
    """Whether the outputs' axes come first, as in a table of embeddings."""
    dtype: np.dtype = np.dtype(np.float32)  # noqa: RUF009
    activations: Activations = None
    """What every matmul along the depth rounds its inputs to."""

    @property
    def layout(self) -> Layout:
        return Layout(self.scheme, math.prod(self.inputs), math.prod(self.outputs))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.outputs + self.inputs if self.is_transposed else self.inputs + self.outputs

    @property
    def key(self) -> str:
        """The leaf's name. With it, a checkpoint in another scheme cannot be misread."""
        return f"packed{VERSION}_{self.scheme.name}_{self.layout.depth}x{self.layout.columns}"


def _on_dense(f: Callable[..., Any], *, is_swapped: bool = False) -> Callable[..., Any]:
    """Returns a method that applies `f` to the unpacked array."""
    if is_swapped:
        return lambda self, other: f(other, self.__jax_array__())
    return lambda self, *args, **kwargs: f(self.__jax_array__(), *args, **kwargs)


@jax.tree_util.register_pytree_with_keys_class
class Packed:
    """A matrix of weights, or a stack of them, in a few bits each. It is a pytree of one array.

    Make one with `pack`, `load_gguf`, or a `from_` method. It stands for its dense array in
    `jax.numpy` and in Flax's and Equinox's layers. Under `rlx.fuse`, a matmul or a lookup of
    embeddings then reads the packed weights themselves, and the dense array is never formed.

    Examples:
        >>> packed = pack(jnp.ones((64, 128)), "q4_0")
        >>> packed.shape, packed.scheme, packed.nbytes
        ((64, 128), 'q4_0', 4608)
    """

    __module__ = "rlx_jax.quant"  # Unpickling then imports that, which introduces it to Linen.
    __array_ufunc__ = None  # NumPy's operators then leave the work to ours.

    def __init__(self, words: Any, form: Form) -> None:
        self.words, self.form = words, form

    @classmethod
    def from_gguf(cls, blocks: ArrayLike, scheme: str) -> "Packed":
        """Returns the `[in, out]` matrix of a GGUF tensor.

        Args:
            blocks: uint8 `[out, bytes of a row]`, as the `gguf` package reads it. Experts have a
                further axis in front.
            scheme: The tensor's type in lower case, such as `"q4_k"`.
        """
        return cls._of(*foreign.from_gguf(np.asarray(blocks), named_scheme("from_gguf", scheme)))

    @classmethod
    def from_int8(
        cls, codes: ArrayLike, scale: ArrayLike, zero_point: ArrayLike | None = None
    ) -> "Packed":
        """Returns the matrix `(codes - zero_point) · scale`.

        Args:
            codes: int8 `[..., in, out]`.
            scale: `[..., in / block, out]`.
            zero_point: Likewise.
        """
        return cls._of(*foreign.from_int8(*jax.tree.map(jnp.asarray, (codes, scale, zero_point))))

    @classmethod
    def from_mlx(
        cls, words: ArrayLike, scales: ArrayLike, biases: ArrayLike, *, bits: int = 4
    ) -> "Packed":
        """Returns the `[in, out]` matrix `code · scale + bias` of MLX's affine quantisation.

        Args:
            words: uint32 `[..., out, in · bits / 32]`, which the codes fill from the low bits up.
            scales: `[..., out, in / group]`.
            biases: Likewise.
            bits: 2, 3, 4, 5, 6 or 8.
        """
        return cls._of(*foreign.from_mlx(*map(jnp.asarray, (words, scales, biases)), bits=bits))

    @classmethod
    def _of(cls, words: Any, layout: Layout) -> "Packed":
        return cls(jnp.asarray(words), Form(layout.scheme, (layout.depth,), (layout.columns,)))

    @property
    def scheme(self) -> str:
        """The name of its scheme."""
        return self.form.scheme.name

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense array."""
        return *self.words.shape[:-3], *self.form.shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the dense array, which is that of the array that was packed."""
        return self.form.dtype

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return 4 * math.prod(self.words.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        """The transpose. That of a matrix is a `Packed` with the same memory."""
        if self.ndim != 2:
            return self.__jax_array__().T
        return self._replace(is_transposed=not self.form.is_transposed)

    def astype(self, dtype: DTypeLike) -> "Packed":
        """Returns a `Packed` with the same memory, that stands for an array of this dtype."""
        return self._replace(dtype=_float_dtype("astype", dtype))

    def with_activations(self, activations: str | None) -> "Packed":
        """Returns the same weights, with that option of `dequant_matmul` for every matmul."""
        check_activations("with_activations", activations)
        return self._replace(activations=activations)

    def _replace(self, **changes: Any) -> "Packed":
        return Packed(self.words, dataclasses.replace(self.form, **changes))

    def __getitem__(self, index: Any) -> Any:
        """Indexes the dense array. One matrix of a stack stays packed."""
        is_scalar = isinstance(index, numbers.Integral) or (
            isinstance(index, Array) and not index.ndim and jnp.issubdtype(index.dtype, jnp.integer)
        )
        if is_scalar and self.words.ndim > 3:
            return Packed(self.words[index], self.form)
        return self if index is ... else self.__jax_array__()[index]

    def __len__(self) -> int:
        return self.shape[0]

    def __jax_array__(self) -> Array:
        return unpack(self, self.dtype)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.__jax_array__(), dtype)

    def __repr__(self) -> str:
        if not hasattr(self.words, "shape"):  # A tree of shardings or flags may have this form.
            return f"Packed({self.scheme}, {self.words!r})"
        return f"Packed({self.scheme}, {self.dtype}{list(self.shape)})"

    reshape = _on_dense(lambda array, *shape: array.reshape(*shape))
    transpose = _on_dense(lambda array, *axes: array.transpose(*axes))
    swapaxes, mT = _on_dense(jnp.swapaxes), property(_on_dense(jnp.matrix_transpose))
    __matmul__, __rmatmul__ = (_on_dense(operator.matmul, is_swapped=on) for on in (False, True))
    __add__, __radd__ = (_on_dense(operator.add, is_swapped=on) for on in (False, True))
    __sub__, __rsub__ = (_on_dense(operator.sub, is_swapped=on) for on in (False, True))
    __mul__, __rmul__ = (_on_dense(operator.mul, is_swapped=on) for on in (False, True))
    __truediv__, __neg__ = _on_dense(operator.truediv), _on_dense(operator.neg)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, Any]], Form]:
        return [(jax.tree_util.DictKey(self.form.key), self.words)], self.form

    @classmethod
    def tree_unflatten(cls, form: Form, leaves: Any) -> "Packed":
        return cls(leaves[0], form)

    # Linen takes it for a box around a parameter, and so unpacks it only where a layer reads it.

    def unbox(self) -> Array:
        return self.__jax_array__()

    def add_axis(self, index: int, params: object) -> "Packed":
        return self

    remove_axis = add_axis


def is_packed(value: object) -> bool:
    return isinstance(value, Packed)


def named_scheme(op: str, name: object) -> Scheme:
    """Returns the scheme of this name, or raises."""
    if not isinstance(name, str) or name.lower() not in SCHEMES:
        raise ValueError(
            f"{op}: the scheme must be one of {', '.join(SCHEMES)}, but got {name!r}. A mixture "
            "such as llama.cpp's Q4_K_M is not one scheme: pass 'q4_k'."
        )
    return SCHEMES[name.lower()]


def require_packed(op: str, value: object) -> Packed:
    if not isinstance(value, Packed):
        raise TypeError(
            f"{op}: the weights must be a Packed, but got {type(value).__name__}. Make one with "
            "rlx.quant.pack(kernel, scheme)."
        )
    if value.words.shape[-3:] != value.form.layout.shape or value.words.dtype != jnp.int32:
        raise ValueError(
            f"{op}: {value.form.key} must hold int32{list(value.form.layout.shape)}, but holds "
            f"{value.words.dtype}{list(value.words.shape)}. A map over the parameters has changed "
            "it: pass that is_leaf=lambda leaf: isinstance(leaf, rlx.quant.Packed)."
        )
    return value


def check_activations(op: str, activations: object) -> None:
    if activations not in (None, "int8"):
        raise ValueError(f"{op}: activations must be None or 'int8', but got {activations!r}.")


def _float_dtype(op: str, dtype: DTypeLike) -> np.dtype:
    own = jax.dtypes.canonicalize_dtype(dtype)
    if not jnp.issubdtype(own, jnp.floating):
        raise TypeError(f"{op}: the dtype must be floating-point, but got {own}. Pass 'float32'.")
    return own


@functools.partial(jax.jit, static_argnums=0)
def _pack_matrices(layout: Layout, matrices: Array) -> Array:
    panels = min(max(_SLAB // (layout.depth * PANEL), 1), layout.panels)

    def one_slab(matrix: Array, first: Array) -> Array:
        # A column past the end is zeros, and so then are its scales.
        columns = first * PANEL + jnp.arange(panels * PANEL)
        slab = matrix.at[:, columns].get(mode="fill", fill_value=0, indices_are_sorted=True)
        return pack_columns(layout, slab.astype(jnp.float32))

    def one_matrix(matrix: Array) -> Array:
        slabs = lax.map(functools.partial(one_slab, matrix), jnp.arange(0, layout.panels, panels))
        return lax.collapse(slabs, 0, 2)[: layout.panels]

    return lax.map(one_matrix, matrices)


def pack_as(op: str, array: Array, form: Form) -> Packed:
    """Packs an array whose last axes have the shape of `form`."""
    layout, leading = form.layout, array.shape[: array.ndim - len(form.shape)]
    if array.size == 0:
        raise ValueError(f"{op}: the array must not be empty, but has shape {array.shape}.")
    if layout.depth % layout.scheme.multiple:
        raise ValueError(
            f"{op}: {layout.scheme} needs a depth that {layout.scheme.multiple} divides, but got "
            f"{layout.depth}. Use {fitting_scheme(layout.scheme, layout.depth)}."
        )
    if not isinstance(array, Tracer):
        _check_range(
            op, layout.scheme, float(abs(array).max()) if jnp.isfinite(array).all() else math.inf
        )
    sides = (layout.columns, layout.depth) if form.is_transposed else (layout.depth, layout.columns)
    matrices = lax.stop_gradient(array).reshape(-1, *sides)
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        words = _pack_matrices(layout, matrices.mT if form.is_transposed else matrices)
    return Packed(words.reshape(*leading, *layout.shape), form)


def _check_range(op: str, scheme: Scheme, largest: float) -> None:
    # The search squares its errors, and the first field must hold the largest scale and bias.
    limit = 65504.0 if scheme.scales[0].format == "f16" else 1e18
    if not largest <= limit:
        raise ValueError(
            f"{op}: {scheme} takes finite weights of up to {limit:g}, but got "
            f"{'NaN or inf' if largest == math.inf else largest}. Mend or rescale the weights."
        )


def fitting_scheme(scheme: Scheme, depth: int) -> Scheme:
    """Returns `scheme`, or else the nearest whose blocks divide the depth."""
    return fitting_scheme(SCHEMES[scheme.fallback], depth) if depth % scheme.multiple else scheme


def pack(kernel: ArrayLike, scheme: str) -> Packed:
    """Quantises a matrix of weights.

    Args:
        kernel: `[in, out]`, or `[experts, in, out]`. The scheme's blocks lie along `in`.
        scheme: One of llama.cpp's types in lower case: `"q8_0"`, `"q4_0"`, `"q4_1"`, `"q5_0"`,
            `"q5_1"`, `"q2_k"` to `"q6_k"`, `"iq4_nl"`, `"iq4_xs"` or `"mxfp4"`. Or `"nvfp4"`,
            `"int8"`, or MLX's `"mlx2"` to `"mlx8"`.

    Raises:
        ValueError: If the scheme's blocks do not divide `in`, or a weight is not finite.
    """
    array, chosen = (
        checks.floating("pack", "kernel", kernel, least_rank=2),
        named_scheme("pack", scheme),
    )
    return pack_as(
        "pack", array, Form(chosen, array.shape[-2:-1], array.shape[-1:], False, array.dtype)
    )


def unpack(packed: Packed, dtype: DTypeLike = "float32") -> Array:
    """Returns the dense array of packed weights.

    Examples:
        >>> unpack(pack(jnp.full((32, 1), 0.5), "q4_0"))[:2].tolist()
        [[0.5], [0.5]]
    """
    form = require_packed("unpack", packed).form
    view: dict[str, object] = {"shape": form.shape, "is_transposed": form.is_transposed}
    view["activations"] = form.activations  # Only `fuse` reads this, when it joins a matmul to it.
    return UNPACK(packed.words, layout=form.layout, dtype=_float_dtype("unpack", dtype), **view)


def dequant_moe_weights(packed: Packed, dtype: DTypeLike = "float32") -> Array:
    """Returns the dense `[experts, in, out]` weights of a stack, as `unpack` does."""
    return unpack(packed, dtype)
