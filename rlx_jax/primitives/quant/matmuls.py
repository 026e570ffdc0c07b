"""Matmuls with packed weights."""

from typing import Any

from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core.autodiff import WithResiduals
from rlx_jax.core.kernel import Kernel
from rlx_jax.core.sizes import Sizes
from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.lowering.common.quant import matmul as common
from rlx_jax.lowering.common.quant.matmul import PackedMap
from rlx_jax.lowering.natives import llvm, mosaic_gpu
from rlx_jax.policy.options import checked_options
from rlx_jax.primitives.quant.packed import Packed, check_activations, require_packed


def _options(*, linear_map: PackedMap) -> dict[str, object]:
    return linear_map.options()


DEQUANT_MATMUL = Kernel(
    OpKind.DEQUANT_MATMUL,
    "... k, panels rows lanes -> ... n",
    forward=common.forward,
    autodiff=WithResiduals(common.backward),
    natives=(llvm.dequant_matmul, mosaic_gpu.dequant_matmul),
    absorbs=OpCaps.ELEMENTWISE,
    public_options=_options,
)


def _grouped_kernel(kind: OpKind) -> Kernel:
    return Kernel(
        kind,
        "m* k, e panels rows lanes, m* -> m* n",
        forward=common.grouped_forward,
        autodiff=WithResiduals(common.grouped_backward),
        natives=(llvm.dequant_grouped_matmul,),
        public_options=_options,
        maps_in_a_loop=True,
    )


DEQUANT_GROUPED_MATMUL = _grouped_kernel(OpKind.DEQUANT_GROUPED_MATMUL)
_grouped_mlx = _grouped_kernel(OpKind.DEQUANT_GROUPED_MATMUL_MLX)


def _linear_map(sizes: Sizes, packed: Any, dims: str, activations: Any) -> PackedMap:
    form = require_packed(sizes.op, packed).form
    sizes.array("packed", packed, dims)
    if len(form.shape) != 2:
        raise ValueError(
            f"{sizes.op}: the weights must have one axis of inputs and one of outputs, but those "
            f"are {form.inputs} and {form.outputs}. Use jnp.einsum under rlx.fuse."
        )
    check_activations(sizes.op, activations)
    if activations and form.is_transposed:
        raise ValueError(
            f"{sizes.op}: activations='int8' needs weights whose blocks lie along the inputs, but "
            f"{packed} is transposed. Leave the option out."
        )
    own = None if form.is_transposed else form.activations
    return PackedMap(form.layout, form.is_transposed, activations or own)


@checked_options
def dequant_matmul(x: ArrayLike, packed: Packed, *, activations: str | None = None) -> Array:
    """Computes `x @ unpack(packed)`, and never stores the dense matrix.

    It is differentiable in `x`, so adapters such as LoRA train on top of packed weights.

    Args:
        x: `[..., K]`.
        packed: `[K, N]`, from `rlx.quant.pack` or `rlx.quant.load_gguf`.
        activations: With `"int8"`, every 32 inputs are rounded to 8 bits first, as in llama.cpp.
            That is faster on a CPU, and changes results by about 0.5%. The gradient ignores it.

    Returns:
        `[..., N]`, in the dtype of `x`.

    Examples:
        >>> from rlx_jax.quant import pack
        >>> packed = pack(jnp.full((32, 2), 0.5), "q4_0")
        >>> dequant_matmul(jnp.ones(32), packed).tolist()
        [16.0, 16.0]
    """
    sizes = Sizes("dequant_matmul")
    x = sizes.real("x", x, "... K")
    linear_map = _linear_map(sizes, packed, "K N", activations)
    return DEQUANT_MATMUL(x, packed.words, linear_map=linear_map)


def _grouped(kernel: Kernel, x: Any, packed: Any, experts: Any, activations: str | None) -> Array:
    sizes = Sizes(kernel.name)
    x = sizes.real("x", x, "M K")
    linear_map = _linear_map(sizes, packed, "E K N", activations)
    return kernel(x, packed.words, sizes.integers("experts", experts, "M"), linear_map=linear_map)


@checked_options
def dequant_grouped_matmul(
    x: ArrayLike, packed: Packed, experts: ArrayLike, *, activations: str | None = None
) -> Array:
    """Multiplies each row by its own expert's packed matrix, as `grouped_matmul` does dense ones.

    An expert that has no row is not read.

    Args:
        x: `[M, K]`.
        packed: `[E, K, N]`.
        experts: Integers, `[M]`, in any order. One that is out of range gives a row of NaN.
        activations: As in `dequant_matmul`.

    Returns:
        `[M, N]`, in the dtype of `x`.
    """
    return _grouped(DEQUANT_GROUPED_MATMUL, x, packed, experts, activations)


@checked_options
def dequant_grouped_matmul_mlx(
    x: ArrayLike,
    words: ArrayLike,
    scales: ArrayLike,
    biases: ArrayLike,
    experts: ArrayLike,
    *,
    bits: int = 4,
) -> Array:
    """Is `dequant_grouped_matmul` for experts as MLX stores them.

    It rearranges them at every call. For weights that you use again, call `Packed.from_mlx` once.

    Args:
        x: `[M, K]`.
        words: uint32 `[E, N, K · bits / 32]`.
        scales: `[E, N, K / group]`.
        biases: Likewise.
        experts: Integers, `[M]`.
        bits: 2, 3, 4, 5, 6 or 8.

    Returns:
        `[M, N]`, in the dtype of `x`.
    """
    return _grouped(
        _grouped_mlx, x, Packed.from_mlx(words, scales, biases, bits=bits), experts, None
    )
