"""What follows the sums of a matmul or a convolution: its bias, residual and activation.

They are applied to each row of sums while that is still in the cache, so the result is written to
memory only once.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common import affine
from rlx_jax.lowering.common.chains import Attached
from rlx_jax.lowering.contract import FLOAT8, Launch
from rlx_jax.lowering.llvm import chains
from rlx_jax.lowering.llvm.elementwise import Formula
from rlx_jax.lowering.llvm.gemm import FinishRow
from rlx_jax.lowering.llvm.language import Index, Program, Ref, spans
from rlx_jax.lowering.llvm.row_loops import as_rows, each_row_with_sums
from rlx_jax.lowering.llvm.runtime.launch import floats, launch_kernel, like


class Tail(NamedTuple):
    """The steps of a call that come after its sums."""

    bias: Array | None = None
    residual: Array | None = None
    activation: str | None = None
    epilogue: Attached | None = None


def cast_weights(kernel: Array, x: Array) -> Array:
    """Rounds the weights to the dtype of `x`, which costs a copy, only if that can change them."""
    is_exact = x.dtype == jnp.float32 or kernel.dtype.name in FLOAT8
    return kernel if is_exact else kernel.astype(x.dtype)


def launch_with_tail(
    launch: Launch,
    body: Callable[..., None],
    factors: tuple[Array, Array],
    sums: ShapeDtypeStruct,
    tail: Tail,
    *,
    work: int,
    **options: Hashable,
) -> tuple[Array, Array | None]:
    """Runs `body(program, *factors, finish, config=, **options)`, which forms a matrix of sums.

    It returns the result, and what went into its activation if a backward will need that.
    """
    epilogue, is_saved = tail.epilogue, affine.has_residual(tail.activation, tail.epilogue)
    return launch_kernel(
        launch,
        _with_tail(body),
        (factors, tail.bias, as_rows(tail.residual), chains.side_operands(epilogue)),
        (
            like(sums, epilogue.chain.dtype) if epilogue else sums,
            sums if launch.training and is_saved else None,
        ),
        work=work + sums.size,
        activation=chains.formula(epilogue) or chains.named_activation(tail.activation),
        config=launch.config,
        **options,
    )


@functools.cache
def _with_tail(body: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(body)
    def kernel(program: Program, factors: list[Ref], *refs: Any, **options: Any) -> None:
        finish = _finisher(*refs, activation=options.pop("activation"))
        body(program, *factors, finish, **options)

    return kernel


def _finisher(
    bias: Ref | None,
    residual: Ref | None,
    sides: list[Ref],
    y: Ref,
    z: Ref | None,
    *,
    activation: Formula | None,
) -> FinishRow:
    def finish(row: Index, first: Index, count: Index, sums: Ref) -> None:
        for span in spans(count):
            value, columns = sums[span], span + first
            if bias:
                value += bias[columns]
            if residual:
                value += residual[row, columns]
            if z:
                z[row, columns] = value
            if activation:
                (value,) = activation(value, *chains.load_sides(sides, row, columns))
            y[row, columns] = value

    return finish


def as_outputs(results: tuple[Array, Array | None], rows: Sequence[int], tail: Tail) -> Any:
    """Returns the results of `launch_with_tail` as a forward does, with the rows' own axes."""
    y, z = (None if array is None else array.reshape(*rows, -1) for array in results)
    return (y, (z,)) if affine.has_residual(tail.activation, tail.epilogue) else y


def _before_activation(
    program: Program,
    dy: Ref,
    z: Ref | None,
    sides: list[Ref],
    dz: Ref | None,
    dbias: Ref | None,
    dsides: list[Ref | None],
    *,
    pull_back: Formula | None,
) -> None:
    """Writes the gradient of the sums, and sums it over the rows for the bias."""
    totals = [dbias, *chains.summed_gradients(dsides)]
    for row, add in each_row_with_sums(program, len(dy), dy.shape[1], totals):
        for span in spans(dy.shape[1]):
            value, others = dy[row, span], []
            if pull_back and z and dz:
                value, *others = pull_back(
                    value, z[row, span], *chains.load_sides(sides, row, span)
                )
                dz[row, span] = value
                chains.store_gradients(dsides, row, span, others)
            add(span, [value, *others])


def tail_gradients(
    launch: Launch, inputs: Sequence[Any], activation: str | None, epilogue: Attached | None
) -> tuple[Array, list[Array | None]]:
    """Returns the gradient of the sums as rows, and those of the operands after the weights.

    `inputs` are a backward's, which end in any residuals and the cotangent.
    """
    dz = as_rows(inputs[-1])
    dbias, dsides = floats(dz.shape[1]) if launch.wanted[2] else None, []
    pull_back = chains.formula(epilogue, gradient=True) or chains.named_activation(
        activation, gradient=True
    )
    if pull_back or dbias is not None:
        z = as_rows(inputs[-2][0]) if pull_back else None
        own, dbias, dsides = launch_kernel(
            launch,
            _before_activation,
            (dz, z, chains.side_operands(epilogue)),
            (like(z), dbias, chains.gradient_types(epilogue, launch.wanted[4:])),
            work=dz.size * (3 if pull_back else 1),
            pull_back=pull_back,
        )
        dz = own if pull_back else dz
    others: list[Any] = [dbias, dz.reshape(inputs[-1].shape)]
    return dz, others + chains.shape_gradients(epilogue, dsides)
