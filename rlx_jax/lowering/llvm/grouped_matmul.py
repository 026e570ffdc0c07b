"""`y[i] = x[i] @ kernel[experts[i]]`, as one `gemm` for each expert over its own rows."""

import dataclasses

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.llvm.affine import cast_weights
from rlx_jax.lowering.llvm.experts import ExpertRows, sort_by_expert
from rlx_jax.lowering.llvm.gemm import Blocking, multiply_block
from rlx_jax.lowering.llvm.language import Index, Program, Ref, ceil_div, fill, loop, spans, when
from rlx_jax.lowering.llvm.runtime.launch import launch_kernel, like
from rlx_jax.policy.configs import Config, grid


def _by_expert(
    program: Program,
    x: Ref,
    kernel: Ref,
    sorting: tuple[Ref, Ref],
    y: Ref,
    *,
    is_transposed: bool,
    missing: float,
    config: Config,
) -> None:
    """Gives each block of each expert's columns a task, which goes down all that expert's rows."""
    kernel = kernel.transpose(0, 2, 1) if is_transposed else kernel
    count, depth, columns = kernel.shape
    # Blocks have room for twice an expert's share, so that most experts' weights are packed once.
    tallest = min(max(2 * ceil_div(len(x), count), 24), len(x))
    blocking = Blocking.fit(tallest, depth, columns, 1, config, is_short=not is_transposed)
    if min(count, len(x)) < 2 * program.cores:  # So few experts must be cut to be shared.
        narrow = blocking.tile.pad_columns(ceil_div(columns, 2 * program.cores))
        blocking = dataclasses.replace(blocking, columns=min(blocking.columns, narrow))
    for expert, across in program.tasks(count, ceil_div(columns, blocking.columns)):
        rows = ExpertRows.of(sorting, expert)
        operands, sizes = (rows.of_matrix(x), kernel[expert]), (rows.count, depth, columns)
        for down in loop(ceil_div(rows.count, blocking.rows)):
            multiply_block(
                program, *operands, rows.scatter(y), blocking, (across, down), sizes, depth
            )
    ExpertRows.fill_the_rest(program, sorting, y, missing)


def _kernel_gradient(
    program: Program, x: Ref, dy: Ref, sorting: tuple[Ref, Ref], dkernel: Ref, *, config: Config
) -> None:
    """Sums `xᵀ @ dy` over each expert's rows."""
    count, depth, columns = dkernel.shape
    cores = program.cores if count < 2 * program.cores else 1
    blocking = Blocking.fit(depth, min(len(x), 256), columns, cores, config)
    for expert, across, down in program.tasks(count, *blocking.grid(depth, columns)):
        rows, own = ExpertRows.of(sorting, expert), dkernel[expert]

        def finish(row: Index, first: Index, length: Index, sums: Ref, own: Ref = own) -> None:
            for span in spans(length):
                own[row, span + first] = sums[span]

        operands = rows.of_matrix(x, is_transposed=True), rows.of_matrix(dy)
        sizes = depth, rows.count, columns
        multiply_block(program, *operands, finish, blocking, (across, down), sizes, len(x))
        with when(
            (rows.count + across + down).equals(0)
        ):  # The first task of an expert with no rows.
            fill(own, 0.0)


def _multiply(
    launch: Launch, x: Array, kernel: Array, sorting: object, *, is_transposed: bool
) -> Array:
    (y,) = launch_kernel(
        launch,
        _by_expert,
        (x, cast_weights(kernel, x), sorting),
        [ShapeDtypeStruct((len(x), kernel.shape[1 if is_transposed else 2]), x.dtype)],
        work=kernel.size // len(kernel) * (min(len(x), len(kernel)) + len(x) // 32),
        is_transposed=is_transposed,
        missing=0.0 if is_transposed else jnp.nan,
        config=launch.config,
    )
    return y


def forward(launch: Launch, x: Array, kernel: Array, experts: Array) -> Array:
    return _multiply(launch, x, kernel, sort_by_expert(experts, len(kernel)), is_transposed=False)


def backward(
    launch: Launch, x: Array, kernel: Array, experts: Array, dy: Array
) -> tuple[Array | None, Array | None, None]:
    sorting, dx, dkernel = sort_by_expert(experts, len(kernel)), None, None
    if launch.wanted[0]:
        dx = _multiply(launch, dy, kernel, sorting, is_transposed=True)
    if launch.wanted[1]:
        options = {"work": kernel.size + x.size * dy.shape[1] // 32, "config": launch.config}
        (dkernel,) = launch_kernel(
            launch, _kernel_gradient, (x, dy, sorting), [like(kernel)], **options
        )
    return dx, dkernel, None


LOWERING = Lowering(forward, backward, configs=grid(slab_per_lane=(2048, 8192)))
