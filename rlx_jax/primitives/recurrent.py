"""LSTM, GRU and Elman layers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.autodiff import WithResiduals
from rlx_jax.core.kernel import Kernel
from rlx_jax.core.sizes import Sizes
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common.numerics import wide_index
from rlx_jax.lowering.common.recurrences import cells
from rlx_jax.policy.options import checked_options


def _define(
    kind: OpKind, cell: cells.Cell, gates: int, parts: int
) -> Callable[..., tuple[Array, list[Array]]]:
    """Declares a cell's kernel, and returns a function that checks its arguments and calls it.

    The cell has `gates` gates, and `parts` arrays in its state.
    """
    # The operands are `x`, two kernels, two biases, the live steps and the state. The residuals are
    # every step's gates and the state before it, with time first.
    state, saved = ", b* h" * parts, ", t b* h" * parts
    signature = f"b* t i, i g, h g, g, g, b* t{state} -> b* t h{state} | t b* z{saved}"
    kernel = Kernel(kind, signature, forward=cell.forward, autodiff=WithResiduals(cell.backward))

    def layer(
        x: ArrayLike,
        weights: dict[str, Any],
        state: Sequence[ArrayLike | None],
        lengths: ArrayLike | None,
        reverse: bool,
        both: bool,
        **attrs: object,
    ) -> tuple[Array, list[Array]]:
        # A bidirectional layer's weights and states have a leading axis of 2.
        sizes, each = Sizes(kind), "2 " * bool(both)
        x = sizes.real("x", x, "B T I")
        width = f"{gates}H" if gates > 1 else "H"
        dims = {"recurrent_kernel": f"H {width}", "input_kernel": f"I {width}"}
        given = {name: sizes.real(name, weights[name], each + dims[name]) for name in dims}
        arrays = [given["input_kernel"], given["recurrent_kernel"]]
        arrays += [
            sizes.optional(n, weights.get(n), each + width) for n in ("bias", "recurrent_bias")
        ]
        first = [sizes.optional("initial_state", part, f"{each}B H") for part in state]
        live = None
        if lengths is not None:
            lengths = wide_index(sizes.integers("seq_lengths", lengths, "B"))
            live = jnp.arange(x.shape[1], dtype=lengths.dtype)[None] < lengths[:, None]
        if not both:
            y, *last = kernel(x, *arrays, live, *first, reverse=reverse, **attrs)
            return y, last
        if reverse:
            raise ValueError(
                f"{kind}: a bidirectional layer runs both ways, but got reverse=True too. Leave "
                "one of the two out."
            )

        def run(way: int) -> tuple[Array, ...]:
            weights, state = jax.tree.map(lambda array: array[way], (arrays, first))
            return kernel(x, *weights, live, *state, reverse=bool(way), **attrs)

        ys, *lasts = zip(run(0), run(1), strict=True)
        return jnp.concatenate(ys, -1), list(map(jnp.stack, lasts))

    return layer


_lstm = _define(OpKind.LSTM, cells.LSTM, gates=4, parts=2)
_gru = _define(OpKind.GRU, cells.GRU, gates=3, parts=1)
_rnn = _define(OpKind.RNN, cells.RNN, gates=1, parts=1)


@checked_options
def lstm(
    x: ArrayLike,
    input_kernel: ArrayLike,
    recurrent_kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    initial_state: tuple[ArrayLike, ArrayLike] | None = None,
    reverse: bool = False,
    bidirectional: bool = False,
    seq_lengths: ArrayLike | None = None,
) -> tuple[Array, tuple[Array, Array]]:
    """Runs one LSTM layer over a batch of sequences.

    The gates are, in order, input, forget, candidate and output (Hochreiter and Schmidhuber, 1997;
    Gers et al., 2000).

    Args:
        x: `[B, T, I]`. The matmuls are in its dtype.
        input_kernel: `[I, 4H]`.
        recurrent_kernel: `[H, 4H]`.
        bias: `[4H]`.
        initial_state: `(c, h)`, as in Flax, each `[B, H]`; or None for zeros.
        reverse: Whether to go from the last step to the first. The output keeps the order of `x`.
        bidirectional: Whether to run both ways. Weights and states then have a leading axis of 2,
            forwards first, and the two outputs are joined on the last axis.
        seq_lengths: Integers, `[B]`. Later steps are padding, which may hold NaN and outputs 0. As
            in Flax, the last state is that of the last real step, and a reversed run starts there.

    Returns:
        The pair `(y, (c, h))`. `y` holds every step's `h`, as `[B, T, H]`. The last state has the
            initial one's dtype, or else is float32 or wider.
    """
    state = (None, None) if initial_state is None else initial_state
    if not isinstance(state, tuple | list) or len(state) != 2:
        raise TypeError(
            f"lstm: initial_state must be a pair (c, h), but got {type(state).__name__}. Pass the "
            "state that an earlier call returned, or None."
        )
    weights = {"input_kernel": input_kernel, "recurrent_kernel": recurrent_kernel, "bias": bias}
    y, (c, h) = _lstm(x, weights, state, seq_lengths, reverse, bidirectional)
    return y, (c, h)


@checked_options
def gru(
    x: ArrayLike,
    input_kernel: ArrayLike,
    recurrent_kernel: ArrayLike,
    bias: ArrayLike | None = None,
    recurrent_bias: ArrayLike | None = None,
    *,
    initial_state: ArrayLike | None = None,
    reverse: bool = False,
    bidirectional: bool = False,
    seq_lengths: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Runs one GRU layer over a batch of sequences.

    The gates are, in order, reset, update and candidate ([Cho et al.,
    2014](https://arxiv.org/abs/1406.1078)). As in Flax and PyTorch, the reset gate scales the
    result of the recurrent matmul, together with `recurrent_bias`.

    Args:
        x: `[B, T, I]`. The matmuls are in its dtype.
        input_kernel: `[I, 3H]`.
        recurrent_kernel: `[H, 3H]`.
        bias: `[3H]`, added to the input's projection.
        recurrent_bias: `[3H]`, added to the state's projection.
        initial_state: `[B, H]`, or None for zeros.
        reverse: Whether to go from the last step to the first. The output keeps the order of `x`.
        bidirectional: Whether to run both ways, with weights and states stacked as in `lstm`.
        seq_lengths: Integers, `[B]`. Later steps are padding, as in `lstm`.

    Returns:
        The pair `(y, h)`. `y` holds every step's state, as `[B, T, H]`. The last state has the
            initial one's dtype, or else is float32 or wider.
    """
    weights = {"input_kernel": input_kernel, "recurrent_kernel": recurrent_kernel}
    weights |= {"bias": bias, "recurrent_bias": recurrent_bias}
    y, (h,) = _gru(x, weights, [initial_state], seq_lengths, reverse, bidirectional)
    return y, h


@checked_options
def rnn(
    x: ArrayLike,
    input_kernel: ArrayLike,
    recurrent_kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = "tanh",
    initial_state: ArrayLike | None = None,
    reverse: bool = False,
    bidirectional: bool = False,
    seq_lengths: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Runs one Elman RNN layer over a batch of sequences.

    A step is `h = activation(x @ input_kernel + h @ recurrent_kernel + bias)` (Elman, 1990).

    Args:
        x: `[B, T, I]`. The matmuls are in its dtype.
        input_kernel: `[I, H]`.
        recurrent_kernel: `[H, H]`.
        bias: `[H]`.
        activation: None, or a name that `fused_matmul_bias_act` takes.
        initial_state: `[B, H]`, or None for zeros.
        reverse: Whether to go from the last step to the first. The output keeps the order of `x`.
        bidirectional: Whether to run both ways, with weights and states stacked as in `lstm`.
        seq_lengths: Integers, `[B]`. Later steps are padding, as in `lstm`.

    Returns:
        The pair `(y, h)`. `y` holds every step's state, as `[B, T, H]`. The last state has the
            initial one's dtype, or else is float32 or wider.
    """
    weights = {"input_kernel": input_kernel, "recurrent_kernel": recurrent_kernel, "bias": bias}
    activation = checks.activation("rnn", activation)
    y, (h,) = _rnn(
        x, weights, [initial_state], seq_lengths, reverse, bidirectional, activation=activation
    )
    return y, h
