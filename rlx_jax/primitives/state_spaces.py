"""State-space scans and linear attention."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core.autodiff import WithResiduals
from rlx_jax.core.kernel import Kernel
from rlx_jax.core.sizes import Sizes
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.recurrences import delta_net
from rlx_jax.lowering.common.recurrences import mamba2 as common_mamba2
from rlx_jax.lowering.common.recurrences import selective_scan as common_scan
from rlx_jax.lowering.natives import llvm, mosaic_gpu, mosaic_tpu, triton
from rlx_jax.policy.options import checked_options

# Each of these saves only the state at the start of each chunk of steps, and its backward computes
# the states within a chunk again.
SELECTIVE_SCAN = Kernel(
    OpKind.SELECTIVE_SCAN,
    "b* t d*, b* t d*, d* n, b* t n, b* t n, b* d* n, b* t -> b* t d*, b* d* n | chunks b* n d*",
    forward=common_scan.forward,
    autodiff=WithResiduals(common_scan.backward),
    natives=(
        llvm.selective_scan,
        mosaic_gpu.selective_scan,
        triton.selective_scan,
        mosaic_tpu.selective_scan,
    ),
)

MAMBA2 = Kernel(
    OpKind.MAMBA2,
    "b* t h* p, b* t h*, h*, b* t h* n, b* t h* n, b* h* p n, b* t"
    " -> b* t h* p, b* h* p n | chunks b* h* n p",
    forward=common_mamba2.forward,
    autodiff=WithResiduals(common_mamba2.backward),
    natives=(llvm.mamba2,),
)

# The values come first, so that the queries and keys may have one head that all of them share.
GATED_DELTA_NET = Kernel(
    OpKind.GATED_DELTA_NET,
    "b* t h* e, b* t h* n, b* t h* n, b* t h* n, b* t h*, b* t, b* h* n e"
    " -> b* t h* e, b* h* n e | chunks b* h* n e",
    forward=delta_net.forward,
    autodiff=WithResiduals(delta_net.backward),
    natives=(llvm.gated_delta_net,),
)


def _without_steps(y: Array, state: Array | None, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Returns the result for sequences of length 0, which leave the state as it was."""
    return y, jnp.zeros(shape, accumulator(y)) if state is None else state


def find_restarts(sizes: Sizes, segment_ids: ArrayLike | None) -> Array | None:
    """Checks `segment_ids`, and returns the steps whose id is not that of the step before."""
    if segment_ids is None:
        return None
    ids = sizes.integers("segment_ids", segment_ids, "B T")
    return ids != jnp.concatenate([ids[:, :1], ids[:, :-1]], 1)


def _for_each_head(sizes: Sizes, arrays: tuple[Array, Array], fix: str) -> list[Array]:
    """Repeats each of `G` groups for its heads. The kernels broadcast a single group themselves."""
    if sizes["G"] in (1, sizes["H"]):
        return list(arrays)
    sizes.divides("G", "H", fix)
    return [jnp.repeat(array, sizes["H"] // sizes["G"], 2) for array in arrays]


@checked_options
def selective_scan(
    x: ArrayLike,
    dt: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike,
    *,
    initial_state: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Runs Mamba's selective state-space scan over a batch of sequences.

    A step is `h = exp(dt · a) · h + dt · b · x`, and gives `y = Σ c · h` over the state axis ([Gu
    and Dao, 2023](https://arxiv.org/abs/2312.00752)).

    No softplus, skip term or gate is applied. The backward keeps one state in 32.

    Args:
        x: `[B, T, D]`.
        dt: The step sizes, `[B, T, D]`.
        a: The rates of decay, `[D, N]`, which are usually negative.
        b: The weights of the input, `[B, T, N]`.
        c: The weights of the output, `[B, T, N]`.
        initial_state: `[B, D, N]`, or None for zeros.
        segment_ids: Integers, `[B, T]`. The state starts from zeros wherever the id changes.

    Returns:
        The pair `(y, state)`. `y` has the shape and dtype of `x`. The last state has the initial
            one's dtype, or else is float32 or wider.

    Examples:
        >>> ones = jnp.ones((1, 3, 1))
        >>> selective_scan(ones, ones, jnp.zeros((1, 1)), ones, ones)[0].ravel().tolist()
        [1.0, 2.0, 3.0]
    """
    sizes = Sizes("selective_scan")
    x, dt = sizes.real("x", x, "B T D"), sizes.real("dt", dt, "B T D")
    a, b, c = sizes.real("a", a, "D N"), sizes.real("b", b, "B T N"), sizes.real("c", c, "B T N")
    state = sizes.optional("initial_state", initial_state, "B D N")
    restarts = find_restarts(sizes, segment_ids)
    if sizes["T"] == 0:
        return _without_steps(x, state, sizes.shape("B D N"))
    return SELECTIVE_SCAN(x, dt, a, b, c, state, restarts)


@checked_options
def mamba2(
    x: ArrayLike,
    dt: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike,
    *,
    initial_state: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Runs Mamba-2's state-space scan over a batch of sequences.

    For each head, a step is `S = exp(dt · a) · S + dt · outer(x, b)`, and gives `y = S @ c` ([Dao
    and Gu, 2024](https://arxiv.org/abs/2405.21060)).

    Args:
        x: `[B, T, H, P]`.
        dt: The step sizes, `[B, T, H]`, which must not be negative.
        a: Each head's rate of decay, `[H]`.
        b: The weights of the input, `[B, T, G, N]`. Each group serves `H // G` adjacent heads.
        c: The weights of the output, `[B, T, G, N]`.
        initial_state: `[B, H, P, N]`, or None for zeros.
        segment_ids: Integers, `[B, T]`. The state starts from zeros wherever the id changes.

    Returns:
        The pair `(y, state)`. `y` has the shape and dtype of `x`. The last state has the initial
            one's dtype, or else is float32 or wider.

    Examples:
        >>> ones, ids = jnp.ones((1, 4, 1, 1)), jnp.array([[0, 0, 1, 1]])
        >>> y, _ = mamba2(ones, ones[..., 0], jnp.zeros(1), ones, ones, segment_ids=ids)
        >>> y.ravel().tolist()
        [1.0, 2.0, 1.0, 2.0]
    """
    sizes = Sizes("mamba2")
    x, dt, a = sizes.real("x", x, "B T H P"), sizes.real("dt", dt, "B T H"), sizes.real("a", a, "H")
    b, c = sizes.real("b", b, "B T G N"), sizes.real("c", c, "B T G N")
    state = sizes.optional("initial_state", initial_state, "B H P N")
    b, c = _for_each_head(sizes, (b, c), "Give b and c one group, or one for each head.")
    restarts = find_restarts(sizes, segment_ids)
    if sizes["T"] == 0:
        return _without_steps(x, state, sizes.shape("B H P N"))
    return MAMBA2(x, dt, a, b, c, state, restarts)


@checked_options
def gated_delta_net(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    *,
    initial_state: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Runs Gated DeltaNet's linear attention over a batch of sequences.

    For each head, a step is `S = exp(g) · S`, then `S += beta · outer(k, v - Sᵀk)`, and gives
    `Sᵀq / sqrt(N)` ([Yang et al., 2024](https://arxiv.org/abs/2412.06464)).

    Args:
        query: `[B, T, G, N]`. Each of its heads serves `H // G` adjacent heads of the values.
        key: `[B, T, G, N]`. Normalise it, and the query, beforehand.
        value: `[B, T, H, E]`.
        g: The logarithm of the decay: `[B, T, H]`, or `[B, T, H, N]` for each row of the state.
        beta: The strength of each step's update, `[B, T, H]`.
        initial_state: `[B, H, N, E]`, or None for zeros.
        segment_ids: Integers, `[B, T]`. The state starts from zeros wherever the id changes.

    Returns:
        The pair `(y, state)`. `y` is `[B, T, H, E]`. The last state has the initial one's dtype, or
            else is float32 or wider.

    Examples:
        >>> ones, g, ids = jnp.ones((1, 4, 1, 1)), jnp.zeros((1, 4, 1)), jnp.array([[0, 0, 1, 1]])
        >>> gated_delta_net(ones, ones, ones, g, g + 0.5, segment_ids=ids)[0].ravel().tolist()
        [0.5, 0.75, 0.5, 0.75]
    """
    sizes = Sizes("gated_delta_net")
    query, key = sizes.real("query", query, "B T G N"), sizes.real("key", key, "B T G N")
    value, beta = sizes.real("value", value, "B T H E"), sizes.real("beta", beta, "B T H")
    g = (
        sizes.real("g", g, "B T H N")
        if jnp.ndim(g) == 4
        else sizes.real("g", g, "B T H")[..., None]
    )
    state = sizes.optional("initial_state", initial_state, "B H N E")
    query, key = _for_each_head(
        sizes, (query, key), "Give the values a multiple of the keys' heads."
    )
    restarts = find_restarts(sizes, segment_ids)
    if sizes["T"] == 0:
        return _without_steps(value.astype(query.dtype), state, sizes.shape("B H N E"))
    return GATED_DELTA_NET(value, query, key, g, beta, restarts, state)
