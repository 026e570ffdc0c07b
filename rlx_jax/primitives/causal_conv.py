"""The short causal convolution of Mamba and delta-rule blocks."""

from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.kernel import Kernel
from rlx_jax.core.sizes import Sizes
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common import causal_conv as common
from rlx_jax.lowering.natives import llvm
from rlx_jax.policy.options import checked_options
from rlx_jax.primitives.state_spaces import find_restarts

_causal_conv = Kernel(
    OpKind.CAUSAL_CONV_1D,
    "b* t c*, taps c*, c*, b* earlier c*, b* t -> b* t c*, b* earlier c*",
    forward=common.forward,
    natives=(llvm.causal_conv,),
)


@checked_options
def causal_conv_1d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    initial_state: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Convolves each channel along time with a short filter of its own that sees no later step.

    It is `y[t] = activation(Σ kernel[j] · x[t - (taps - 1) + j] + bias)`, which is Flax's `Conv`
    with `padding="CAUSAL"` and a group for each channel. The sum is in float32 or wider.

    Args:
        x: `[B, T, C]`.
        kernel: `[taps, C]`, with at most 128 taps. The last meets the present step.
        bias: `[C]`.
        activation: None, or a name that `fused_matmul_bias_act` takes.
        initial_state: The inputs before the first, `[B, taps - 1, C]`, or None for zeros. They are
            read in the dtype of `x`.
        segment_ids: Integers, `[B, T]`. A step sees no input from before a change of the id.

    Returns:
        The pair `(y, state)`. `y` has the shape and dtype of `x`. The state, from which the last
            segment can go on, has the initial one's dtype, or else that of `x`.

    Examples:
        >>> x, kernel = jnp.array([1.0, 2.0, 3.0]).reshape(1, 3, 1), jnp.array([[10.0], [1.0]])
        >>> y, state = causal_conv_1d(x, kernel)
        >>> y.ravel().tolist(), state.ravel().tolist()
        ([1.0, 12.0, 23.0], [3.0])
    """
    op = "causal_conv_1d"
    sizes = Sizes(op)
    x, kernel = sizes.real("x", x, "B T C"), sizes.real("kernel", kernel, "taps C")
    if not 0 < len(kernel) <= common.MOST_TAPS:
        raise ValueError(
            f"{op}: kernel must have 1 to {common.MOST_TAPS} taps, but has shape {kernel.shape}. "
            "For a long filter, use partitioned_conv."
        )
    sizes["taps-1"] = len(kernel) - 1
    bias, state = (
        sizes.optional("bias", bias, "C"),
        sizes.optional("initial_state", initial_state, "B taps-1 C"),
    )
    restarts, activation = find_restarts(sizes, segment_ids), checks.activation(op, activation)
    if sizes["T"] == 0:
        return x, common.earlier_inputs(x, None, len(kernel)) if state is None else state
    return _causal_conv(x, kernel, bias, state, restarts, activation=activation)
