"""`activation(x @ kernel + bias + residual)`, and its gradients."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common import affine
from rlx_jax.lowering.common.numerics import ACTIVATIONS, activation_gradient
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.llvm.elementwise import Formula, on_floats
from rlx_jax.lowering.llvm.few_rows import few_rows
from rlx_jax.lowering.llvm.gemm import Blocking, gemm, with_adjacent_rows
from rlx_jax.lowering.llvm.language import Index, Program, Ref, spans
from rlx_jax.lowering.llvm.row_loops import as_rows, each_row_with_sums
from rlx_jax.lowering.llvm.runtime.launch import floats, launch_kernel, like


def drawback(launch: Launch, x: Any, kernel: Any, *_: Any, **attrs: Any) -> str | None:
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
    y: Ref,
    z: Ref | None,
    *,
    transposed: tuple[bool, bool],
    activation: Formula | None,
    scale: float,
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
            y[row, columns] = activation(value)[0] if activation else value

    if len(left) <= affine.FEW_ROWS and not transposed[0]:
        few_rows(program, left, right, finish, scale)
    else:
        left = with_adjacent_rows(program, left, right.shape[1])
        gemm(program, left, right, finish, Blocking.of(left, right, program.cores, scale))


def _product(
    launch: Launch,
    left: Array,
    right: Array,
    dtype: Any,
    *,
    transposed: tuple[bool, bool],
    addends: tuple[Array | None, Array | None] = (None, None),
    activation: str | None = None,
) -> tuple[Array, Array | None]:
    """The result, and what went into its activation if a backward will need that."""
    rows, columns = left.shape[transposed[0]], right.shape[not transposed[1]]
    if rows <= affine.FEW_ROWS and not transposed[0]:
        left = left.astype(jnp.float32)
    y = ShapeDtypeStruct((rows, columns), dtype)
    return launch_kernel(
        launch,
        _multiply,
        (left, right, *addends),
        (y, y if activation and launch.training else None),
        work=right.size * (1 + rows // 32) + y.size,
        transposed=transposed,
        activation=_activation(activation),
        scale=launch.block_scale,
    )


@functools.cache
def _activation(name: str | None) -> Formula | None:
    return on_floats(ACTIVATIONS[name], 1) if name else None


def as_multiplied(kernel: Array, x: Array) -> Array:
    """The product is in the dtype of `x`. A kernel is converted only if that changes its values."""
    return kernel if x.dtype == jnp.float32 else kernel.astype(x.dtype)


def forward(
    launch: Launch,
    x: Array,
    kernel: Array,
    bias: Array | None,
    residual: Array | None,
    *,
    product: affine.Matmul,
    activation: str | None,
) -> Any:
    results = _product(
        launch,
        as_rows(x),
        as_multiplied(kernel, x),
        x.dtype,
        transposed=(False, product.is_transposed),
        addends=(bias, as_rows(residual)),
        activation=activation,
    )
    y, z = (None if a is None else a.reshape(*x.shape[:-1], -1) for a in results)
    return (y, (z,)) if activation else y


def _before_activation(
    program: Program,
    dy: Ref,
    z: Ref | None,
    dz: Ref | None,
    dbias: Ref | None,
    *,
    slope: Formula | None,
) -> None:
    """The gradient of the product, and its sum over the rows."""
    for row, add in each_row_with_sums(program, len(dy), dy.shape[1], [dbias]):
        for span in spans(dy.shape[1]):
            value = dy[row, span]
            if slope and z and dz:
                (value,) = slope(z[row, span], value)
                dz[row, span] = value
            add(span, [value])


def backward(launch: Launch, *inputs: Any, product: affine.Matmul, activation: str | None) -> Any:
    x, kernel, dz = as_rows(inputs[0]), inputs[1], as_rows(inputs[-1])
    dbias = floats(dz.shape[1]) if launch.wanted[2] else None
    if activation or dbias is not None:
        slope = (
            on_floats(functools.partial(activation_gradient, activation), 2) if activation else None
        )
        own, dbias = launch_kernel(
            launch,
            _before_activation,
            (dz, as_rows(inputs[-2][0]) if activation else None),
            (like(dz) if activation else None, dbias),
            work=dz.size * (3 if activation else 1),
            slope=slope,
        )
        dz = own if activation else dz
    dx = dkernel = None
    if launch.wanted[0]:
        flipped = False, not product.is_transposed
        dx, _ = _product(launch, dz, as_multiplied(kernel, x), x.dtype, transposed=flipped)
        dx = dx.reshape(inputs[0].shape)
    if launch.wanted[1]:
        factors = (dz, x) if product.is_transposed else (x, dz)
        dkernel, _ = _product(launch, *factors, kernel.dtype, transposed=(True, False))
    return dx, dkernel, dbias, dz.reshape(inputs[-1].shape)
