"""Weights that are stored as indices into a codebook."""

from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core.autodiff import WithResiduals
from rlx_jax.core.kernel import Kernel
from rlx_jax.core.sizes import Sizes
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common.quant import codebooks
from rlx_jax.policy.options import checked_options
from rlx_jax.primitives.quant.arguments import of_dtype

_reconstruct = Kernel(OpKind.SYNTH_RECONSTRUCT, "n* j, e d -> k n*", forward=codebooks.reconstruct)
_matmul = Kernel(
    OpKind.SYNTH_MATMUL,
    "... k, n* j, e d -> ... n*",
    forward=codebooks.matmul,
    autodiff=WithResiduals(codebooks.matmul_backward),
    backward_kinds=(OpKind.SYNTH_MATMUL_BACKWARD,),
)


def _weights(sizes: Sizes, indices: ArrayLike, codebook: ArrayLike) -> tuple[Array, Array]:
    indices = of_dtype(sizes, "indices", indices, "N J", "uint8")
    codebook = sizes.real("codebook", codebook, "E D")
    sizes.require_some("E", "D")
    if sizes["E"] > 256:
        raise ValueError(
            f"{sizes.op}: uint8 indices reach at most 256 entries, but the codebook has shape "
            f"{codebook.shape}. Put the entries on its first axis, or use fewer."
        )
    return indices, codebook


@checked_options
def synth_reconstruct(indices: ArrayLike, codebook: ArrayLike) -> Array:
    """Looks a weight matrix up in a codebook: `W[k, n] = codebook[indices[n, k // D], k % D]`.

    Args:
        indices: uint8, `[N, K // D]`. One that is out of range gives weights of NaN.
        codebook: `[E, D]`, with at most 256 entries. It gets a gradient.

    Returns:
        `[K, N]`, in the dtype of the codebook.

    Examples:
        >>> synth_reconstruct(jnp.uint8([[1, 0]]), jnp.array([[1.0, 2.0], [3.0, 4.0]])).tolist()
        [[3.0], [4.0], [1.0], [2.0]]
    """
    return _reconstruct(*_weights(Sizes("synth_reconstruct"), indices, codebook))


@checked_options
def synth_matmul(x: ArrayLike, indices: ArrayLike, codebook: ArrayLike) -> Array:
    """Computes `x @ synth_reconstruct(indices, codebook)` without storing the dense matrix.

    Both passes decode 256 columns at a time, and sum in float32 or wider.

    Args:
        x: `[..., K]`.
        indices: uint8, `[N, K // D]`. One that is out of range gives a column of NaN.
        codebook: `[E, D]`, with at most 256 entries. It gets a gradient, as `x` does.

    Returns:
        `[..., N]`, in the dtype of `x`.

    Examples:
        >>> codebook = jnp.array([[1.0, 2.0], [3.0, 4.0]])
        >>> synth_matmul(jnp.ones(4), jnp.uint8([[1, 0], [1, 1]]), codebook).tolist()
        [10.0, 14.0]
    """
    sizes = Sizes("synth_matmul")
    x = sizes.real("x", x, "... K")
    indices, codebook = _weights(sizes, indices, codebook)
    if sizes["J"] * sizes["D"] != sizes["K"]:
        raise ValueError(
            f"{sizes.op}: the entries of a row of indices must hold one weight for each feature "
            f"of x, but x is {x.shape}, indices {indices.shape} and the codebook {codebook.shape}. "
            "Pass indices as [N, K // D], for entries of a length D that divides K."
        )
    return _matmul(x, indices, codebook)
