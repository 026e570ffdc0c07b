"""Elementwise ops that JAX has no function for."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.autodiff import WithResiduals
from rlx_jax.core.kernel import Kernel
from rlx_jax.core.sizes import Sizes
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common import spline
from rlx_jax.lowering.natives import llvm
from rlx_jax.policy.options import checked_options

_spline = Kernel(
    OpKind.SPLINE_ACTIVATION,
    "... channels*, channels* bumps -> ... channels*",
    forward=spline.forward,
    autodiff=WithResiduals(spline.backward),
    natives=(llvm.spline,),
    public_options=lambda grid: {"grid_min": grid.first, "spacing": grid.spacing},
    backward_kinds=(OpKind.SPLINE_ACTIVATION_BACKWARD_X, OpKind.SPLINE_ACTIVATION_BACKWARD_COEFF),
)
_norm_sq = Kernel(
    OpKind.COMPLEX_NORM_SQ,
    "... -> ...",
    forward=lambda z: jnp.square(z.real) + jnp.square(z.imag),
    backward_kinds=(OpKind.COMPLEX_NORM_SQ_BACKWARD,),
)


@checked_options
def spline_activation(
    x: ArrayLike, coefficients: ArrayLike, *, grid_min: float = -1.0, grid_max: float = 1.0
) -> Array:
    """Applies a learnt function to each channel, as in a Kolmogorov-Arnold network.

    It is `Σ coefficients[c, g] · exp(-((x - centre[g]) / h)²)`, where `G` centres lie `h` apart
    from `grid_min` to `grid_max` ([Li, 2024](https://arxiv.org/abs/2405.06721)). Neither pass
    stores `[..., C, G]`.

    Args:
        x: `[..., C]`.
        coefficients: `[C, G]`, with at least two for each channel.
        grid_min: The first centre.
        grid_max: The last centre.

    Returns:
        An array of the shape and dtype of `x`.

    Examples:
        >>> spline_activation(jnp.array([-1.0, 1.0]), jnp.array([[2.0, 0.0], [0.0, 3.0]])).tolist()
        [2.0, 3.0]
    """
    op = "spline_activation"
    sizes = Sizes(op)
    x, coefficients = sizes.real("x", x, "... C"), sizes.real("coefficients", coefficients, "C G")
    first, last = checks.number(op, "grid_min", grid_min), checks.number(op, "grid_max", grid_max)
    if sizes["G"] < 2 or first >= last:
        raise ValueError(
            f"{op}: the grid needs at least 2 centres and grid_min below grid_max, but got "
            f"coefficients of shape {coefficients.shape} from {first} to {last}. Pass them as "
            "[channels, centres], and the lower bound first."
        )
    return _spline(x, coefficients, grid=spline.Grid(first, (last - first) / (sizes["G"] - 1)))


@checked_options
def complex_norm_sq(z: ArrayLike) -> Array:
    """Computes `real(z)² + imag(z)²`, with none of the rounding of the root in `abs(z) ** 2`.

    Its gradient follows JAX's convention, and is `2 · conj(z)`.

    Args:
        z: Complex, of any shape.

    Returns:
        Real numbers of the same shape: float32 for complex64, and float64 for complex128.

    Examples:
        >>> float(complex_norm_sq(jnp.array(3 + 4j)))
        25.0
    """
    z = jnp.asarray(z)
    if not jnp.iscomplexobj(z):
        raise TypeError(
            f"complex_norm_sq: z must be complex, but has dtype {z.dtype}. For real numbers use "
            "jnp.square, or join two parts with jax.lax.complex."
        )
    return _norm_sq(z)
