"""Matrix products with what usually follows them."""

from collections.abc import Callable

from jax import Array
from jax.typing import ArrayLike

from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common import affine, grouped, products
from rlx_jax.policy.options import checked_options
from rlx_jax.primitives import checks
from rlx_jax.primitives.declaration import Declaration
from rlx_jax.primitives.factory import define
from rlx_jax.primitives.sizes import Sizes


def _signature(*, product: affine.Matmul, activation: str | None) -> str:
    kernel = "n* k" if product.is_transposed else "k n*"
    return f"... k, {kernel}, n*, ... n* -> ... n*" + " | ... n*" * bool(activation)


def _define_affine(kind: OpKind, *, listed: bool = True) -> Callable[..., Array]:
    kernel = Declaration(
        kind,
        _signature,
        affine.forward,
        affine.backward,
        dict.fromkeys(("llvm", "triton") if listed else ("llvm",), "matmul"),
        only_roles={"triton": "forward"},
        dissolves=True,
    )
    return define(kernel, listed=listed)


_bias_act = _define_affine(OpKind.FUSED_MATMUL_BIAS_ACT)
_residual = _define_affine(OpKind.FUSED_MATMUL_RESIDUAL)
MATMULS = {
    OpKind.MATMUL: _define_affine(OpKind.MATMUL, listed=False),
    OpKind.FUSED_MATMUL_BIAS_ACT: _bias_act,
    OpKind.FUSED_MATMUL_RESIDUAL: _residual,
}
"""The kernels that `fuse` forms. Each takes `(x, kernel, bias, residual)`."""
_lora = define(Declaration(OpKind.LORA_MATMUL, "... k, k n*, k r, r n* -> ... n*", products.lora))
_grouped = define(
    Declaration(
        OpKind.GROUPED_MATMUL,
        "m* k, e k n*, m* -> m* n*",
        grouped.forward,
        grouped.backward,
        maps_in_a_loop=True,
    )
)


@checked_options
def fused_matmul_bias_act(
    x: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None = None, *, activation: str | None = None
) -> Array:
    """`activation(x @ kernel + bias)`, in the dtype of `x`.

    Args:
        x: `[..., K]`.
        kernel: `[K, N]`.
        bias: `[N]`.
        activation: None, `"relu"`, `"silu"`, `"gelu"` (the tanh form, as `jax.nn.gelu`),
            `"gelu_exact"` or `"tanh"`.
    """
    sizes = Sizes("fused_matmul_bias_act")
    x, kernel = sizes.real("x", x, "... K"), sizes.real("kernel", kernel, "K N")
    bias, activation = sizes.optional("bias", bias, "N"), checks.activation(sizes.op, activation)
    return _bias_act(x, kernel, bias, None, product=affine.Matmul(), activation=activation)


@checked_options
def fused_matmul_residual(x: ArrayLike, kernel: ArrayLike, residual: ArrayLike) -> Array:
    """`x @ kernel + residual`, for `[..., K]`, `[K, N]` and `[..., N]`, in the dtype of `x`."""
    sizes = Sizes("fused_matmul_residual")
    x, kernel = sizes.real("x", x, "... K"), sizes.real("kernel", kernel, "K N")
    residual = sizes.real("residual", residual, "... N")
    return _residual(x, kernel, None, residual, product=affine.Matmul(), activation=None)


@checked_options
def lora_matmul(
    x: ArrayLike, kernel: ArrayLike, a: ArrayLike, b: ArrayLike, *, scale: float = 1.0
) -> Array:
    """`x @ kernel + scale · (x @ a) @ b`, in the dtype of `x`.

    Args:
        x: `[..., K]`.
        kernel: `[K, N]`.
        a: `[K, R]`.
        b: `[R, N]`.
        scale: Usually `alpha / R`.
    """
    sizes = Sizes("lora_matmul")
    x, kernel = sizes.real("x", x, "... K"), sizes.real("kernel", kernel, "K N")
    a, b = sizes.real("a", a, "K R"), sizes.real("b", b, "R N")
    return _lora(x, kernel, a, b, scale=checks.number(sizes.op, "scale", scale))


@checked_options
def grouped_matmul(x: ArrayLike, kernel: ArrayLike, experts: ArrayLike) -> Array:
    """`y[i] = x[i] @ kernel[experts[i]]`, for a mixture of experts.

    Args:
        x: `[M, K]`.
        kernel: `[E, K, N]`.
        experts: Integers, `[M]`, in any order. One that is out of range gives a row of NaN, and
            adds to no gradient.
    """
    sizes = Sizes("grouped_matmul")
    x, kernel = sizes.real("x", x, "M K"), sizes.real("kernel", kernel, "E K N")
    sizes.require_some("E")
    return _grouped(x, kernel, sizes.integers("experts", experts, "M"))
