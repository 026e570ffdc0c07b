"""Starts the programs of a Mosaic GPU kernel, on a GPU or in the interpreter."""

import contextvars
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.ir.compat import mosaic_gpu_interpreter
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.pallas import Ref, Trees, unravel

THREADS = 128
"""The number of threads in a warpgroup."""

_fast_math = contextvars.ContextVar("fast_math", default=False)


def unsupported_reason(
    launch: Launch, *operands: ShapeDtypeStruct | None, **attrs: Any
) -> str | None:
    """Says why the GPU cannot hold the dtypes of the operands or the result, if it cannot."""
    dtypes = [operand.dtype for operand in operands if operand is not None]
    dtypes += [attrs["spec"].dtype] if "spec" in attrs else []
    if launch.target.compute_capability < 80 and jnp.bfloat16 in dtypes:
        return f"{launch.target.device_kind} has no bfloat16"
    return None


def uses_fast_math() -> bool:
    """Returns whether the kernel that is being traced was launched with `fast_math`."""
    return _fast_math.get()


def warpgroup() -> Array:
    """Returns the number of the calling warpgroup, in a program that has several."""
    return lax.axis_index("warpgroup")


def launch_kernel(
    launch: Launch,
    kernel: Callable[..., None],
    inputs: Sequence[object],
    outputs: Sequence[object],
    *,
    name: str,
    grid: tuple[int, ...],
    shared: Sequence[object] = (),
    warpgroups: int = 1,
    fast_math: bool = False,
) -> list[Any]:
    """Runs `kernel(*place_in_grid, *input_refs, *output_refs, *shared_refs)` for each place.

    Args:
        launch: The circumstances of the call.
        kernel: The body of one warpgroup.
        inputs: Each is a pytree of arrays, and so may be None.
        outputs: Each is a pytree of types.
        name: What a profile calls the kernel.
        grid: The last axis varies fastest, so neighbours along it run at the same time.
        shared: Pytrees of buffers and barriers in the program's shared memory.
        warpgroups: How many of those a program has.
        fast_math: Whether `exp` is the hardware's instruction, which is right to 2 units in the
            last place and flushes denormals. Mosaic's `tanh` and `log` then lose half their digits.
    """
    trees = Trees(inputs, outputs)
    threads = {"num_threads": warpgroups, "thread_name": "warpgroup"} if warpgroups > 1 else {}

    def body(*refs: Ref) -> None:
        def run(*buffers: object) -> None:
            place, token = unravel(lax.axis_index("program"), grid), _fast_math.set(fast_math)
            try:
                kernel(*place, *trees.references(refs), *buffers)
            finally:
                _fast_math.reset(token)

        if shared:
            pl.run_scoped(run, *shared, collective_axes=threads.get("thread_name", ()))
        else:
            run()

    # Pallas names the kernel after its function.
    body.__name__ = name
    options: dict[str, Any] = {
        "out_type": trees.types,
        # The grid has one axis, because CUDA limits the others to 65,535.
        "grid": (math.prod(grid),),
        "grid_names": ("program",),
        "compiler_params": plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            approx_math=fast_math,
        ),
        **threads,
    }
    if not launch.interpret:
        return trees.results(plgpu.kernel(body, **options)(*trees.arrays))

    # The interpreter's own callbacks are ordered, which a primitive's lowering cannot hold.
    run = mosaic_gpu_interpreter(lambda params: plgpu.kernel(body, interpret=params, **options))
    return trees.results(
        jax.pure_callback(run, trees.types, *trees.arrays, vmap_method="sequential")
    )
