"""Matmuls, with the epilogues that usually follow them."""

from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.autodiff import AsPlainCode, WithResiduals
from rlx_jax.core.kernel import Kernel
from rlx_jax.core.sizes import Sizes
from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.lowering.common import affine, grouped, lora
from rlx_jax.lowering.contract import LazyLowering
from rlx_jax.lowering.natives import llvm, mosaic_gpu, mosaic_tpu, triton
from rlx_jax.policy.options import checked_options


def _signature(*, linear_map: affine.Matmul, activation: str | None) -> str:
    kernel = "n* k" if linear_map.is_transposed else "k n*"
    # With an activation, its input is saved as a residual for the backward.
    return f"... k, {kernel}, n*, ... n* -> ... n*" + " | ... n*" * bool(activation)


def _public_options(*, linear_map: affine.Matmul, activation: str | None) -> dict[str, object]:
    return {"activation": activation, "transposed": linear_map.is_transposed}


def _matmul_kernel(kind: OpKind, *natives: LazyLowering, is_public: bool = True) -> Kernel:
    return Kernel(
        kind,
        _signature,
        forward=affine.forward,
        autodiff=AsPlainCode(affine.backward),
        natives=natives,
        absorbs=OpCaps.ELEMENTWISE,
        public_options=_public_options,
        is_public=is_public,
    )


_bias_act = _matmul_kernel(
    OpKind.FUSED_MATMUL_BIAS_ACT, llvm.matmul, mosaic_gpu.matmul, triton.matmul
)
_residual = _matmul_kernel(
    OpKind.FUSED_MATMUL_RESIDUAL, llvm.matmul, mosaic_gpu.matmul, triton.matmul
)
# With nothing to take in, only a CPU has a kernel that beats XLA's own matmul.
_alone = _matmul_kernel(OpKind.MATMUL, llvm.matmul, is_public=False)
MATMULS = {kernel.kind: kernel for kernel in (_alone, _bias_act, _residual)}
"""The kernels that `fuse` forms. Each takes `(x, kernel, bias, residual)`."""

_lora = Kernel(OpKind.LORA_MATMUL, "... k, k n*, k r, r n* -> ... n*", forward=lora.forward)
_grouped = Kernel(
    OpKind.GROUPED_MATMUL,
    "m* k, e k n*, m* -> m* n*",
    forward=grouped.forward,
    autodiff=WithResiduals(grouped.backward),
    natives=(llvm.grouped_matmul, mosaic_gpu.grouped_matmul, mosaic_tpu.grouped_matmul),
    maps_in_a_loop=True,
)


@checked_options
def fused_matmul_bias_act(
    x: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None = None, *, activation: str | None = None
) -> Array:
    """Computes a dense layer as one kernel: `activation(x @ kernel + bias)`.

    Args:
        x: `[..., K]`.
        kernel: `[K, N]`.
        bias: `[N]`.
        activation: None, `"relu"`, `"silu"`, `"gelu"` (the tanh form, as `jax.nn.gelu`),
            `"gelu_exact"` or `"tanh"`.

    Returns:
        `[..., N]`, in the dtype of `x`.
    """
    sizes = Sizes("fused_matmul_bias_act")
    x, kernel = sizes.real("x", x, "... K"), sizes.real("kernel", kernel, "K N")
    bias, activation = sizes.optional("bias", bias, "N"), checks.activation(sizes.op, activation)
    return _bias_act(x, kernel, bias, None, linear_map=affine.Matmul(), activation=activation)


@checked_options
def fused_matmul_residual(x: ArrayLike, kernel: ArrayLike, residual: ArrayLike) -> Array:
    """Computes a matmul and a residual connection as one kernel: `x @ kernel + residual`.

    Args:
        x: `[..., K]`.
        kernel: `[K, N]`.
        residual: `[..., N]`.

    Returns:
        `[..., N]`, in the dtype of `x`.
    """
    sizes = Sizes("fused_matmul_residual")
    x, kernel = sizes.real("x", x, "... K"), sizes.real("kernel", kernel, "K N")
    residual = sizes.real("residual", residual, "... N")
    return _residual(x, kernel, None, residual, linear_map=affine.Matmul(), activation=None)


@checked_options
def lora_matmul(
    x: ArrayLike, kernel: ArrayLike, a: ArrayLike, b: ArrayLike, *, scale: float = 1.0
) -> Array:
    """Computes a matmul with a low-rank update: `x @ kernel + scale · (x @ a) @ b`.

    This is LoRA ([Hu et al., 2021](https://arxiv.org/abs/2106.09685)). The `[K, N]` update is never
    formed.

    Args:
        x: `[..., K]`.
        kernel: `[K, N]`.
        a: `[K, R]`.
        b: `[R, N]`.
        scale: Multiplies the update. It is usually `alpha / R`.

    Returns:
        `[..., N]`, in the dtype of `x`.
    """
    sizes = Sizes("lora_matmul")
    x, kernel = sizes.real("x", x, "... K"), sizes.real("kernel", kernel, "K N")
    a, b = sizes.real("a", a, "K R"), sizes.real("b", b, "R N")
    return _lora(x, kernel, a, b, scale=checks.number(sizes.op, "scale", scale))


@checked_options
def grouped_matmul(x: ArrayLike, kernel: ArrayLike, experts: ArrayLike) -> Array:
    """Multiplies each row by its own expert's matrix: `y[i] = x[i] @ kernel[experts[i]]`.

    This is the matmul of a mixture of experts. No row meets another expert's weights.

    Args:
        x: `[M, K]`.
        kernel: `[E, K, N]`.
        experts: Integers, `[M]`, in any order. One that is out of range gives a row of NaN, and
            adds to no gradient.

    Returns:
        `[M, N]`, in the dtype of `x`.
    """
    sizes = Sizes("grouped_matmul")
    x, kernel = sizes.real("x", x, "M K"), sizes.real("kernel", kernel, "E K N")
    sizes.require_some("E")
    return _grouped(x, kernel, sizes.integers("experts", experts, "M"))
