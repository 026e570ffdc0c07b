"""The matmul `activation(x @ kernel + bias + residual)` and its gradients.

The sums come from `few_rows` or `gemm`. Everything after them is applied to each row of sums while
that is still in the cache, so the result is written to memory only once.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common import affine
from rlx_jax.lowering.common.chains import Attached
from rlx_jax.lowering.common.numerics import ACTIVATIONS, activation_gradient
from rlx_jax.lowering.contract import ANY_SIDES, FLOAT8, FLOATS, Inlining, Launch, Lowering
from rlx_jax.lowering.llvm import chains
from rlx_jax.lowering.llvm.elementwise import GENERATED, Formula, on_floats
from rlx_jax.lowering.llvm.few_rows import few_rows
from rlx_jax.lowering.llvm.gemm import Blocking, gemm, with_adjacent_rows
from rlx_jax.lowering.llvm.language import Index, Program, Ref, spans
from rlx_jax.lowering.llvm.row_loops import as_rows, each_row_with_sums
from rlx_jax.lowering.llvm.runtime.launch import floats, launch_kernel, like
from rlx_jax.policy.configs import Config, grid


def unsupported_reason(
    launch: Launch, x: ShapeDtypeStruct, *others: object, **attrs: object
) -> str | None:
    return "takes float8 weights, but no float8 rows" if x.dtype.name in FLOAT8 else None


def slower_reason(launch: Launch, x: Any, kernel: Any, *_: Any, **attrs: Any) -> str | None:
    depth = x.shape[-1]
    if not affine.is_large_for_cpu(depth, kernel.size // depth):
        return f"XLA is as fast for weights of {kernel.shape[0]} × {kernel.shape[1]}"
    return None


def _multiply(
    program: Program,
    left: Ref,
    right: Ref,
    bias: Ref | None,
    residual: Ref | None,
    sides: list[Ref],
    y: Ref,
    z: Ref | None,
    *,
    transposed: tuple[bool, bool],
    activation: Formula | None,
    config: Config,
) -> None:
    left, right = (m.T if on else m for m, on in zip((left, right), transposed, strict=True))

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

    if len(left) <= affine.FEW_ROWS and not transposed[0]:
        few_rows(program, left, right, finish, config)
    else:
        left = with_adjacent_rows(program, left, right.shape[1])
        gemm(program, left, right, finish, Blocking.of(left, right, program.cores, config))


def _matmul(
    launch: Launch,
    left: Array,
    right: Array,
    dtype: Any,
    *,
    transposed: tuple[bool, bool],
    addends: tuple[Array | None, Array | None] = (None, None),
    activation: str | None = None,
    epilogue: Attached | None = None,
) -> tuple[Array, Array | None]:
    """Returns the result, and what went into its activation if a backward will need that."""
    rows, columns = left.shape[transposed[0]], right.shape[not transposed[1]]
    if rows <= affine.FEW_ROWS and not transposed[0]:
        # These few values are read again for every weight, so they are widened once.
        left = left.astype(jnp.float32)
    z = ShapeDtypeStruct((rows, columns), dtype)
    is_saved = launch.training and affine.has_residual(activation, epilogue)
    return launch_kernel(
        launch,
        _multiply,
        (left, right, *addends, chains.side_operands(epilogue)),
        (like(z, epilogue.chain.dtype) if epilogue else z, z if is_saved else None),
        work=right.size * (1 + rows // 32) + z.size,
        transposed=transposed,
        activation=chains.formula(epilogue) or _activation(activation),
        config=launch.config,
    )


@functools.cache
def _activation(name: str | None) -> Formula | None:
    return on_floats(ACTIVATIONS[name], 1) if name else None


def cast_weights(kernel: Array, x: Array) -> Array:
    """Rounds the weights to the dtype of `x`, which costs a copy, only if that can change them."""
    return (
        kernel if x.dtype == jnp.float32 or kernel.dtype.name in FLOAT8 else kernel.astype(x.dtype)
    )


def forward(
    launch: Launch,
    x: Array,
    kernel: Array,
    bias: Array | None,
    residual: Array | None,
    *,
    linear_map: affine.Matmul,
    activation: str | None,
    epilogue: Attached | None = None,
) -> Any:
    results = _matmul(
        launch,
        as_rows(x),
        cast_weights(kernel, x),
        x.dtype,
        transposed=(False, linear_map.is_transposed),
        addends=(bias, as_rows(residual)),
        activation=activation,
        epilogue=epilogue,
    )
    y, z = (None if a is None else a.reshape(*x.shape[:-1], -1) for a in results)
    return (y, (z,)) if affine.has_residual(activation, epilogue) else y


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
    """Writes the gradient of the matmul's own result, and sums it over the rows for the bias."""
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


@functools.cache
def _activation_gradient(name: str | None) -> Formula | None:
    return on_floats(lambda dy, z: activation_gradient(name, z, dy), 2) if name else None


def backward(
    launch: Launch,
    *inputs: Any,
    linear_map: affine.Matmul,
    activation: str | None,
    epilogue: Attached | None = None,
) -> tuple[Array | None, ...]:
    x, kernel, dz = as_rows(inputs[0]), inputs[1], as_rows(inputs[-1])
    dbias, dsides = floats(dz.shape[1]) if launch.wanted[2] else None, []
    pull_back = chains.formula(epilogue, gradient=True) or _activation_gradient(activation)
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
    # Both gradients are matmuls with `dz`, on transposed views.
    dx = dkernel = None
    if launch.wanted[0]:
        flipped = False, not linear_map.is_transposed
        dx, _ = _matmul(launch, dz, cast_weights(kernel, x), x.dtype, transposed=flipped)
        dx = dx.reshape(inputs[0].shape)
    if launch.wanted[1]:
        factors = (dz, x) if linear_map.is_transposed else (x, dz)
        # The language cannot round to float8, so that is left to the core.
        dtype = jnp.float32 if kernel.dtype.name in FLOAT8 else kernel.dtype
        dkernel, _ = _matmul(launch, *factors, dtype, transposed=(True, False))
    return (
        dx,
        dkernel,
        dbias,
        dz.reshape(inputs[-1].shape),
        *chains.shape_gradients(epilogue, dsides),
    )


LOWERING = Lowering(
    forward,
    backward,
    unsupported_reason=unsupported_reason,
    slower_reason=slower_reason,
    dtypes=(*FLOATS, *FLOAT8),
    configs=grid(slab_per_lane=(2048, 8192)) + grid(task_bytes=(2**16, 2**18)),
    inlining=Inlining(GENERATED, backward_sides=ANY_SIDES),
)
