"""Calling a kernel from JAX."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import DTypeLike

from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.llvm import machine
from rlx_jax.lowering.llvm.language import Program
from rlx_jax.lowering.llvm.language.builder import Builder
from rlx_jax.lowering.llvm.language.program import TASK_PARAMETERS
from rlx_jax.lowering.llvm.runtime import compiler, scheduler

_WORK_PER_THREAD = 2**16  # A thread takes about as long to wake as this many elements to stream.


@dataclasses.dataclass(frozen=True)
class KernelSpec:
    """Everything that a kernel's code depends on."""

    body: Callable[..., None]
    options: tuple[tuple[str, Hashable], ...]
    structure: Any
    """The pytree structure of the pair `(operands, results)`."""
    operands: tuple[ShapeDtypeStruct, ...]
    results: tuple[ShapeDtypeStruct, ...]
    machine: machine.Machine
    cores: int
    work: int
    vmaps: tuple[tuple[int, tuple[bool, ...]], ...] = ()
    """Holds each `vmap`'s size and which operands it maps, with the outermost first."""

    def __repr__(self) -> str:
        return f"{self.label}({', '.join(f'{name}={value}' for name, value in self.options)})"

    @property
    def label(self) -> str:
        """The kernel's name in profiles."""
        return f"{self.body.__module__.rpartition('.')[2]}_{self.body.__name__.strip('_')}"

    @property
    def mapped(self) -> tuple[int, ...]:
        return tuple(size for size, _ in self.vmaps)


def launch_kernel(
    launch: Launch,
    body: Callable[..., None],
    operands: Sequence[object],
    results: Sequence[object],
    *,
    work: int,
    **options: Hashable,
) -> Any:
    """Runs `body(program, *operands, *results, **options)`, with a `Ref` for each array.

    Args:
        launch: The circumstances of the call.
        body: A function of a module, which writes every element of every result.
        operands: A sequence of pytrees of arrays. None stays None.
        results: A sequence of pytrees of `ShapeDtypeStruct`s. Arrays are returned in their place.
        work: About how many elements could be streamed from memory in the kernel's time. Small
            kernels use fewer threads.
        **options: Static arguments of `body`. They are part of the key that caches its code.
    """
    arrays = jax.tree.leaves(operands)
    kernel = KernelSpec(
        body,
        tuple(options.items()),
        jax.tree.structure((tuple(operands), tuple(results))),
        tuple(map(like, arrays)),
        tuple(map(like, jax.tree.leaves(results))),
        machine.current(),
        launch.target.cores,
        work,
    )
    return jax.tree.unflatten(jax.tree.structure(results), _kernel_p.bind(*arrays, kernel=kernel))


@overload
def like(array: Array | ShapeDtypeStruct, dtype: DTypeLike | None = None) -> ShapeDtypeStruct: ...
@overload
def like(array: None, dtype: DTypeLike | None = None) -> None: ...
def like(
    array: Array | ShapeDtypeStruct | None, dtype: DTypeLike | None = None
) -> ShapeDtypeStruct | None:
    """Returns the type of an array, perhaps with another dtype. None stays None."""
    return None if array is None else ShapeDtypeStruct(array.shape, dtype or array.dtype)


def floats(*shape: int) -> ShapeDtypeStruct:
    """Returns the type of a float32 array of this shape."""
    return ShapeDtypeStruct(shape, np.float32)


def generate(kernel: KernelSpec) -> tuple[str, list[int]]:
    """Returns the text of the kernel's module, and the size in floats of each scratch buffer."""
    module, program = Builder(kernel.machine), Program(kernel.mapped, kernel.cores)
    parameters = ", ".join(f"{kind} %{name}" for name, kind in TASK_PARAMETERS.items())
    with module.function(f"internal void @task({parameters})"):
        refs = [
            program.buffer(array.dtype, array.shape, [on[index] for _, on in kernel.vmaps])
            for index, array in enumerate(kernel.operands)
        ]
        refs += [program.buffer(array.dtype, array.shape) for array in kernel.results]
        operands, results = jax.tree.unflatten(kernel.structure, refs)
        kernel.body(program, *operands, *results, **dict(kernel.options))
        program.finish()
    samples = math.prod(kernel.mapped)
    busy = math.ceil(samples * kernel.work / _WORK_PER_THREAD)
    workers = max(min(kernel.cores, samples * program.task_count, busy), 1)
    counts = workers, program.task_count, program.round_count, samples
    scheduler.write_handler(module, compiler.HANDLER, program.buffer_count, *counts)
    # Private scratch has a copy for each thread, and shared scratch has one for each sample.
    sizes = [size * (workers if own else samples) for size, own in program.scratch.values()]
    return module.text(), sizes


@functools.lru_cache(maxsize=4096)
def compile_kernel(kernel: KernelSpec) -> tuple[str, list[int]]:
    """Compiles a kernel once, and returns the name of its FFI target and its scratch sizes."""
    text, sizes = generate(kernel)
    return compiler.register(kernel.label, text, kernel.machine), sizes


def _result_types(*operands: ShapedArray, kernel: KernelSpec) -> list[ShapedArray]:
    sharding = jax.NamedSharding(operands[0].sharding.mesh, jax.P())
    return [
        ShapedArray((*kernel.mapped, *result.shape), result.dtype, sharding=sharding)
        for result in kernel.results
    ]


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, kernel: KernelSpec
) -> tuple[list[Array], list[int]]:
    """Records a `vmap` in the kernel, which goes over the samples with no slice or broadcast."""
    pairs = list(zip(operands, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    moved = [array if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in pairs]
    vmaps = (size, tuple(axis is not None for axis in axes)), *kernel.vmaps
    results = _kernel_p.bind(*moved, kernel=dataclasses.replace(kernel, vmaps=vmaps))
    return results, [0] * len(results)


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, kernel: KernelSpec) -> Any:
    """Lowers a kernel to an FFI call."""
    name, sizes = compile_kernel(kernel)
    # Scratch is a further result, which XLA allocates, reuses and counts as a temporary.
    results = [*ctx.avals_out, *(ShapedArray((size,), np.float32) for size in sizes)]
    called: Any = jax.ffi.ffi_lowering(name)(ctx.replace(avals_out=results), *operands)
    return called[: len(kernel.results)]


_kernel_p = Primitive("llvm_kernel")
_kernel_p.multiple_results = True
_kernel_p.def_abstract_eval(_result_types)
batching.primitive_batchers[_kernel_p] = _batch
mlir.register_lowering(_kernel_p, _lower)
