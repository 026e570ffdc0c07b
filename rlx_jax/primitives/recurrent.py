"""LSTM, GRU and Elman layers."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.autodiff import WithResiduals
from rlx_jax.core.kernel import Kernel
from rlx_jax.core.sizes import Sizes
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common.recurrences import cells
from rlx_jax.policy.options import checked_options


def _define(kind: OpKind, cell: cells.Cell, gates: int, parts: int) -> Callable[..., Any]:
    """A layer with that many gates, and that many arrays in its state."""
    state, saved = ", b* h" * parts, ", t b* h" * parts
    signature = f"b* t i, i g, h g, g, g{state} -> b* t h{state} | t b* z{saved}"
    kernel = Kernel(kind, signature, forward=cell.forward, autodiff=WithResiduals(cell.backward))

    def layer(
        x: Any, weights: dict[str, Any], state: Any, reverse: bool, both: bool, **attrs: Any
    ) -> tuple[Array, list[Array]]:
        sizes, each = Sizes(kind), "2 " * bool(both)
        x = sizes.real("x", x, "B T I")
        width = f"{gates}H" if gates > 1 else "H"
        dims = {"recurrent_kernel": f"H {width}", "input_kernel": f"I {width}"}
        given = {name: sizes.real(name, weights[name], each + dims[name]) for name in dims}
        arrays = [given["input_kernel"], given["recurrent_kernel"]]
        arrays += [
            sizes.optional(n, weights.get(n), each + width) for n in ("bias", "recurrent_bias")
        ]
        arrays += [sizes.optional("initial_state", part, f"{each}B H") for part in state]
        if not both:
            y, *last = kernel(x, *arrays, reverse=reverse, **attrs)
            return y, last
        if reverse:
            raise ValueError(
                f"{kind}: a bidirectional layer runs both ways, but got reverse=True too. Leave "
                "one of the two out."
            )
        runs = [
            kernel(x, *(None if a is None else a[way] for a in arrays), reverse=bool(way), **attrs)
            for way in (0, 1)
        ]
        ys, *lasts = zip(*runs, strict=True)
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
) -> tuple[Array, tuple[Array, Array]]:
    """One LSTM layer. Its gates are, in order, input, forget, candidate and output.

    Args:
        x: `[B, T, I]`. The products are in its dtype.
        input_kernel: `[I, 4H]`.
        recurrent_kernel: `[H, 4H]`.
        bias: `[4H]`.
        initial_state: `(c, h)`, as in Flax, each `[B, H]`; or None for zeros.
        reverse: Whether to go from the last step to the first. The output keeps the order of `x`.
        bidirectional: Whether to run both ways. Weights and states then have a leading axis of 2,
            forwards first, and the two outputs are joined on the last axis.

    Returns:
        Every `h`, as `[B, T, H]`, and the last state, which has the initial one's dtype or else is
        float32 or wider.
    """
    state = (None, None) if initial_state is None else initial_state
    if not isinstance(state, tuple | list) or len(state) != 2:
        raise TypeError(
            f"lstm: initial_state must be a pair (c, h), but got {type(state).__name__}. Pass the "
            "state that an earlier call returned, or None."
        )
    weights = {"input_kernel": input_kernel, "recurrent_kernel": recurrent_kernel, "bias": bias}
    y, (c, h) = _lstm(x, weights, state, reverse, bidirectional)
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
) -> tuple[Array, Array]:
    """One GRU layer, as in Flax and PyTorch. Its gates are reset, update and candidate.

    Kernels are `[I, 3H]` and `[H, 3H]`, biases `[3H]`, and the state `[B, H]`. The reset gate
    scales the recurrent product together with `recurrent_bias`. The rest is as in `lstm`.
    """
    weights = {"input_kernel": input_kernel, "recurrent_kernel": recurrent_kernel}
    weights |= {"bias": bias, "recurrent_bias": recurrent_bias}
    y, (h,) = _gru(x, weights, [initial_state], reverse, bidirectional)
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
) -> tuple[Array, Array]:
    """One Elman layer: `h = activation(x @ input_kernel + h @ recurrent_kernel + bias)`.

    Kernels are `[I, H]` and `[H, H]`, and the state is `[B, H]`. The rest is as in `lstm`.
    """
    weights = {"input_kernel": input_kernel, "recurrent_kernel": recurrent_kernel, "bias": bias}
    activation = checks.activation("rnn", activation)
    y, (h,) = _rnn(x, weights, [initial_state], reverse, bidirectional, activation=activation)
    return y, h
