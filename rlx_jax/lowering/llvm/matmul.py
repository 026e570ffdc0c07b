"""The matmul `activation(x @ kernel + bias + residual)` and its gradients.

The sums come from `few_rows` or `gemm`, and `affine` applies everything after them.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common import affine
from rlx_jax.lowering.common.chains import Attached
from rlx_jax.lowering.contract import ANY_SIDES, FLOAT8, FLOATS, Inlining, Launch, Lowering
from rlx_jax.lowering.llvm.affine import (
    Tail,
    as_outputs,
    cast_weights,
    launch_with_tail,
    tail_gradients,
)
from rlx_jax.lowering.llvm.elementwise import GENERATED
from rlx_jax.lowering.llvm.few_rows import few_rows
from rlx_jax.lowering.llvm.gemm import Blocking, FinishRow, gemm, with_adjacent_rows
from rlx_jax.lowering.llvm.language import Program, Ref
from rlx_jax.lowering.llvm.row_loops import as_rows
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
    finish: FinishRow,
    *,
    transposed: tuple[bool, bool],
    config: Config,
) -> None:
    left, right = (m.T if on else m for m, on in zip((left, right), transposed, strict=True))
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
    transposed: tuple[bool, bool],
    tail: Tail | None = None,
) -> tuple[Array, Array | None]:
    rows, columns = left.shape[transposed[0]], right.shape[not transposed[1]]
    if rows <= affine.FEW_ROWS and not transposed[0]:
        # These few values are read again for every weight, so they are widened once.
        left = left.astype(jnp.float32)
    sums, work = ShapeDtypeStruct((rows, columns), dtype), right.size * (1 + rows // 32)
    return launch_with_tail(
        launch, _multiply, (left, right), sums, tail or Tail(), work=work, transposed=transposed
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
    tail, transposed = Tail(bias, residual, activation, epilogue), (False, linear_map.is_transposed)
    results = _matmul(launch, as_rows(x), cast_weights(kernel, x), x.dtype, transposed, tail)
    return as_outputs(results, x.shape[:-1], tail)


def backward(
    launch: Launch,
    *inputs: Any,
    linear_map: affine.Matmul,
    activation: str | None,
    epilogue: Attached | None = None,
) -> tuple[Array | None, ...]:
    x, kernel = as_rows(inputs[0]), inputs[1]
    dz, others = tail_gradients(launch, inputs, activation, epilogue)
    # Both gradients are matmuls with `dz`, on transposed views.
    dx = dkernel = None
    if launch.wanted[0]:
        flipped = False, not linear_map.is_transposed
        dx = _matmul(launch, dz, cast_weights(kernel, x), x.dtype, flipped)[0]
        dx = dx.reshape(inputs[0].shape)
    if launch.wanted[1]:
        factors = (dz, x) if linear_map.is_transposed else (x, dz)
        # The language cannot round to float8, so that is left to the core.
        dtype = jnp.float32 if kernel.dtype.name in FLOAT8 else kernel.dtype
        dkernel = _matmul(launch, *factors, dtype, (True, False))[0]
    return dx, dkernel, *others


LOWERING = Lowering(
    forward,
    backward,
    unsupported_reason=unsupported_reason,
    slower_reason=slower_reason,
    dtypes=(*FLOATS, *FLOAT8),
    configs=grid(slab_per_lane=(2048, 8192)) + grid(task_bytes=(2**16, 2**18)),
    inlining=Inlining(GENERATED, backward_sides=ANY_SIDES),
)
