"""Functions of one symmetric matrix."""

from typing import Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.kernel import Kernel
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.spd import functions as common
from rlx_jax.lowering.common.spd.differences import Scalar
from rlx_jax.lowering.natives import llvm
from rlx_jax.policy.options import checked_options

_FUNCTIONS = ("log", "exp", "sqrt", "inv_sqrt")

# The decomposition is a call of its own, and an operand of each function. So no backward repeats
# it, and XLA keeps one for all the functions of a matrix.
decompose = Kernel(
    OpKind.EIGH_BATCH,
    "... n m -> ... n, ... n m",
    forward=common.decompose,
    natives=(llvm.eigh,),
    is_public=False,
)


def _kernel(kind: OpKind, backward: OpKind, alias: str | None = None) -> Kernel:
    return Kernel(
        kind,
        "... n m, ... n, ... n m -> ... n m",
        forward=common.forward,
        public_options=lambda function: {"kind": function.name, "epsilon": function.floor},
        alias=alias,
        backward_kinds=(backward,),
    )


_re_eig = _kernel(OpKind.RE_EIG, OpKind.RE_EIG_BACKWARD)
_log_eig = _kernel(OpKind.LOG_EIG, OpKind.LOG_EIG_BACKWARD)
_matrix_fn = _kernel(OpKind.SPD_MATRIX_FN_BATCH, OpKind.SPD_MATRIX_FN_BATCH_BACKWARD, "matrix_fn")


def apply_each(x: Array, *functions: Scalar, kernel: Kernel = _matrix_fn) -> list[Array]:
    """Returns some functions of a matrix, from one decomposition."""
    values, rows = decompose(lax.stop_gradient(x))
    return [kernel(x, values, rows, function=function) for function in functions]


def apply(x: Array, function: Scalar) -> Array:
    return apply_each(x, function)[0]


def matrices(op: str, **named: ArrayLike) -> list[Array]:
    """Checks square matrices of one size, and returns them in one dtype, float32 or wider."""
    arrays = {name: checks.floating(op, name, value) for name, value in named.items()}
    side = next(iter(arrays.values())).shape[-1:]
    for name, array in arrays.items():
        if array.ndim < 2 or array.shape[-2:] != side * 2 or side == (0,):
            shapes = " and ".join(f"{key} {a.shape}" for key, a in arrays.items())
            raise ValueError(
                f"{op}: {name} must end in two axes of one size n > 0, the same for every matrix, "
                f"but got {shapes}. Put any batch axes first."
            )
    return [jnp.asarray(array, accumulator(*arrays.values())) for array in arrays.values()]


@checked_options
def re_eig(x: ArrayLike, *, epsilon: float = 1e-4) -> Array:
    """Raises the eigenvalues of symmetric matrices to at least `epsilon`.

    It is the ReLU of an SPDNet ([Huang and Van Gool, 2017](https://arxiv.org/abs/1608.04233)).

    Args:
        x: `[..., n, n]`. Only its symmetric part counts.
        epsilon: The floor.

    Returns:
        `[..., n, n]`, in float32 or wider.

    Examples:
        >>> re_eig(jnp.diag(jnp.array([2.0, -1.0])), epsilon=0.5).tolist()
        [[2.0, 0.0], [0.0, 0.5]]
    """
    function = Scalar("identity", checks.number("re_eig", "epsilon", epsilon, least=0))
    return apply_each(matrices("re_eig", x=x)[0], function, kernel=_re_eig)[0]


@checked_options
def log_eig(x: ArrayLike, *, epsilon: float = 1e-4) -> Array:
    """Computes the matrix logarithm, with the eigenvalues first raised to at least `epsilon`.

    Args:
        x: `[..., n, n]`. Only its symmetric part counts.
        epsilon: The floor. It is absolute, so lower it for data of a small scale.

    Returns:
        `[..., n, n]`, in float32 or wider.

    Examples:
        >>> log_eig(jnp.diag(jnp.array([1.0, 0.0])), epsilon=0.5).astype("f2").tolist()
        [[0.0, 0.0], [0.0, -0.693359375]]
    """
    function = Scalar("log", checks.number("log_eig", "epsilon", epsilon, least=0))
    return apply_each(matrices("log_eig", x=x)[0], function, kernel=_log_eig)[0]


@checked_options
def matrix_fn(x: ArrayLike, kind: Literal["log", "exp", "sqrt", "inv_sqrt"]) -> Array:
    """Applies a function to the eigenvalues of symmetric matrices, with no floor.

    Args:
        x: `[..., n, n]`. Only its symmetric part counts. Except under `"exp"`, a negative
            eigenvalue makes its matrix NaN.
        kind: `"log"`, `"exp"`, `"sqrt"` or `"inv_sqrt"`.

    Returns:
        `[..., n, n]`, in float32 or wider.

    Examples:
        >>> matrix_fn(jnp.array([[5.0, 4.0], [4.0, 5.0]]), "sqrt").round(4).tolist()
        [[2.0, 1.0], [1.0, 2.0]]
    """
    if not isinstance(kind, str) or kind not in _FUNCTIONS:
        raise ValueError(f"matrix_fn: kind must be one of {_FUNCTIONS}, but got {kind!r}.")
    return apply(matrices("matrix_fn", x=x)[0], Scalar(kind))
