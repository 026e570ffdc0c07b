"""The abstract evaluation and MLIR lowering rules that all kernel primitives share."""

import contextlib
import dataclasses
import functools
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, ManualAxisType, NamedSharding

from rlx_jax.core.call import Call, select
from rlx_jax.core.call_site import CallSite, unsupported_error
from rlx_jax.core.programs import Program, common_program, native_program, tracing_context
from rlx_jax.core.recording import with_recording
from rlx_jax.core.sharding import Placement
from rlx_jax.core.signature import named_sizes
from rlx_jax.ir import compat
from rlx_jax.ir.walk import Node
from rlx_jax.policy.choice import COMMON, Choice, Unsupported
from rlx_jax.policy.config import report
from rlx_jax.policy.targets import Target, describe, platform_of, tracing_for

_Type = tuple[tuple[int, ...], np.dtype]  # A shape and a dtype.
_warning_filters = threading.RLock()


def abstract_eval(*avals: ShapedArray, call: Call) -> list[ShapedArray]:
    """Returns the types of a call's results.

    Shapes and dtypes come from the common body, and shardings from the signature.
    """
    placement = Placement.of(call, avals)
    shapes = [aval.shape for aval in avals]
    types = zip(call.shapes_inside_vmaps(shapes), (aval.dtype for aval in avals), strict=True)
    results = _result_types(call.replace(vmaps=()), tuple(types), jax.config.read("jax_enable_x64"))
    varying = frozenset().union(*(aval.mat.varying for aval in avals))
    sizes = dict(named_sizes(placement.inputs, shapes))
    return [
        ShapedArray(
            (*(sizes[dim] for dim in dims[: len(call.vmaps)]), *shape),
            dtype,
            sharding=NamedSharding(placement.mesh, placement.spec(dims)),
            manual_axis_type=ManualAxisType(varying=varying),
        )
        for (shape, dtype), dims in zip(results, placement.outputs, strict=True)
    ]


@functools.lru_cache(maxsize=2048)
def _result_types(call: Call, types: tuple[_Type, ...], x64: bool) -> list[_Type]:
    """Returns the shape and dtype of each result. `x64` serves only as part of the cache's key."""
    # A derivative has the types of its function's inputs or outputs, so it is not traced.
    if call.derivatives and not call.kernel.is_linear:
        *inner, last = call.derivatives
        if last.transposed:
            return select(types, last.wrt)
        return _result_types(call.replace(derivatives=tuple(inner)), types[: len(last.wrt)], x64)
    operands = [jax.ShapeDtypeStruct(*t) for t in types]
    if (results := call.kernel.result_types(operands, call.attrs)) is not None:
        results = results[: None if call.returns_residuals else len(call.signature.outputs)]
    else:
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), tracing_context(call):
            results = jax.eval_shape(common_program(call), *operands)
        named = call.dims()[1]
        if [result.ndim for result in results] != list(map(len, named)):
            raise TypeError(
                f"The results of {call.kernel.name} must have the axes that its signature names, "
                f"{named}, but have the shapes {[result.shape for result in results]}. Correct the "
                "signature, or the body: a statistic for each row keeps no axis of size 1."
            )
    return [(result.shape, result.dtype) for result in results]


def as_body(call: Call, avals: Sequence[ShapedArray]) -> Program:
    """Returns the common body as a function that can be called in the caller's own trace."""
    program, placement = common_program(call), Placement.of(call, avals)
    if call.kernel.is_composite:
        program = placement.distribute(program, 1)

    def body(*inputs: jax.Array) -> list[jax.Array]:
        with tracing_context(call):
            return program(*inputs)

    return body


def lower(platform: str, ctx: mlir.LoweringRuleContext, *args: mlir.ir.Value, call: Call) -> Any:
    """Chooses a lowering for the device at hand, and emits it."""
    device_count = getattr(ctx.module_context.axis_context, "num_devices", 1)
    avals: Sequence[Any] = ctx.avals_in
    site = CallSite(
        call, avals, ctx.avals_out, device_count, ctx.module_context.lowering_parameters.for_export
    )
    choice = site.select(_target(platform, ctx, site.placement.mesh))
    if isinstance(choice, Unsupported):
        raise unsupported_error([(Node(str(ctx.primitive)), call.kernel.kind, choice)])
    first = avals[0].str_short(True)
    report(f"{call.kernel.label} {call.role} {first}: {choice.backend} ({choice.reason})")
    program = site.placement.distribute(
        with_recording(site, _wide_program(site, choice)), device_count
    )

    # Programs are written for plain arrays, so they are not told what varies in a shard_map.
    plain = [aval.update(manual_axis_type=ManualAxisType(), weak_type=False) for aval in avals]
    if choice.backend == "cudnn":
        ctx = ctx.replace(module_context=_with_devices(ctx.module_context, site.placement.mesh))
    with lowering_context(call, choice):
        return mlir.lower_fun(build_program(site, choice, program))(
            ctx.replace(avals_in=plain), *args
        )


def build_program(site: CallSite, choice: Choice, program: Program | None = None) -> Program:
    """Returns the chosen lowering as a function whose results have the primitive's dtypes.

    The cast comes last, so that gradients stay wide until they are summed across devices.
    """
    wide = program or _wide_program(site, choice)

    def run(*inputs: jax.Array) -> list[jax.Array]:
        pairs = zip(wide(*inputs), site.avals_out, strict=True)
        return [result.astype(aval.dtype) for result, aval in pairs]

    return run


def _target(platform: str, ctx: mlir.LoweringRuleContext, mesh: AbstractMesh) -> Target:
    """Returns the device being compiled for: the one that a mesh names, or else the backend's."""
    backend: Any = ctx.module_context.backend
    present = [d for d in (backend.devices() if backend else ()) if platform_of(d) == platform]
    named = mesh.abstract_device or jax.sharding.get_abstract_mesh().abstract_device
    if named and named.platform in (platform, {"cuda": "gpu", "rocm": "gpu"}.get(platform)):
        present = [device for device in present if device.device_kind == named.device_kind]
    else:
        named = None
    target = describe(platform, present[0] if present else named)
    return dataclasses.replace(target, absent=platform_of(jax.local_devices()[0]) != platform)


def _with_devices(context: mlir.ModuleContext, mesh: AbstractMesh) -> mlir.ModuleContext:
    """Returns the context with a device assignment, which cuDNN's lowering needs.

    JAX names a program's devices only if it sees a primitive that asks, and ours hide cuDNN's. Its
    partitioning uses them only as labels for the places in the mesh, so any devices will do.
    """
    axes: Any = context.axis_context
    if getattr(axes, "device_assignment", ()) is not None:
        return context
    backend: Any = context.backend
    devices = tuple(backend.devices()[: axes.num_devices])
    known = dataclasses.replace(
        axes, device_assignment=devices, abstract_mesh=None if mesh.empty else mesh
    )
    return context.replace(axis_context=known)


def _wide_program(site: CallSite, choice: Choice) -> Program:
    """Returns the chosen lowering for one shard. Its gradients may be wider than their operands."""
    call = site.call
    # No lowering ever sees an empty batch.
    if site.is_empty:
        return lambda *inputs: [
            jnp.zeros(result.shape, result.dtype)
            for result in jax.eval_shape(common_program(call), *inputs)
        ]
    if choice.backend == COMMON:
        return common_program(call)
    launch = site.launch(choice.target, choice.interpreted)
    launch = dataclasses.replace(launch, config=choice.config)
    return native_program(call, call.kernel.lowering(choice.backend), launch)


@contextlib.contextmanager
def lowering_context(call: Call, choice: Choice) -> Iterator[None]:
    """Enters the settings under which the chosen lowering must be traced and lowered."""
    with tracing_context(call), tracing_for(choice.target), contextlib.ExitStack() as stack:
        if choice.backend == "mosaic_gpu" and choice.target.absent:
            stack.enter_context(compat.mosaic_gpu_building_for(choice.target.compute_capability))
        if choice.backend != COMMON and call.kernel.lowering(choice.backend).dtypes:
            stack.enter_context(jax.enable_x64(False))  # Pallas needs 32-bit indices.
        if choice.backend == "triton" and not choice.interpreted:
            # Users can do nothing about this warning. Filters are global, hence the lock.
            stack.enter_context(_warning_filters)
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*Pallas Triton backend is deprecated")
        yield
