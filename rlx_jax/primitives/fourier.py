"""The discrete Fourier transform."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.autodiff import Linear
from rlx_jax.core.kernel import Kernel
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common import fft as common
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.policy.options import checked_options

_fft = Kernel(
    OpKind.FFT, "... parts -> ... parts", forward=common.forward, autodiff=Linear(common.backward)
)


@checked_options
def fft(x: ArrayLike, axis: int = -1, *, inverse: bool = False) -> Array:
    """Computes the discrete Fourier transform of complex numbers that are stored as real ones.

    It is `Z[k] = Σ z[n] · exp(∓2πi · nk / N)`, where `axis` holds N real parts and then N imaginary
    ones. Neither direction is scaled, so a round trip gives `N · x`.

    Args:
        x: Floating-point, of even length along `axis`.
        axis: The axis to transform.
        inverse: Whether the exponent is positive.

    Returns:
        The transform, with the shape and layout of `x`, in float32 or wider.

    Raises:
        TypeError: If `x` is complex.
        ValueError: If the axis has an odd or a symbolic length.

    Examples:
        >>> fft(jnp.array([1.0, 2.0, 0.0, 0.0])).tolist()
        [3.0, -1.0, 0.0, 0.0]
    """
    op = "fft"
    if jnp.iscomplexobj(x):
        raise TypeError(
            f"{op}: x must be real, but has dtype {jnp.result_type(x)}. Pass "
            "jnp.concatenate([x.real, x.imag], axis)."
        )
    x = checks.floating(op, "x", x, least_rank=1)
    axis = checks.axis(op, axis, x)
    length = x.shape[axis]
    if not isinstance(length, int) or length % 2:
        raise ValueError(
            f"{op}: the axis must have a static, even length, N real parts and then N imaginary "
            f"ones, but axis {axis} of shape {x.shape} has {length}. "
            + ("Append N zeros to a real signal." if isinstance(length, int) else "Fix its size.")
        )
    x = x.astype(accumulator(x))
    if length == 0:
        return x
    return jnp.moveaxis(_fft(jnp.moveaxis(x, axis, -1), inverse=inverse), -1, axis)
