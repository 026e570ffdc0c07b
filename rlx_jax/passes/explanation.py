"""`explain`, which reports the lowering that each kernel call in a function gets, and why."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.core import Tracer
from jax.extend.core import JaxprEqn
from jax.interpreters import partial_eval
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from rlx_jax.core.call import select
from rlx_jax.core.call_site import CallSite, unsupported_error
from rlx_jax.core.emit import as_body
from rlx_jax.ir.compat import AnyJaxpr
from rlx_jax.ir.equations import KernelPrimitive
from rlx_jax.ir.kinds import OpKind
from rlx_jax.ir.shapes import aval_of
from rlx_jax.ir.walk import Visit, is_library, walk
from rlx_jax.passes.marks import Mark, marks_in, marks_of
from rlx_jax.passes.report import Entry, Fusion, NearMiss, Report
from rlx_jax.passes.summary import summarize
from rlx_jax.passes.tracing import trace
from rlx_jax.policy.choice import Unsupported
from rlx_jax.policy.targets import Target, default_device, device_target, named_target, tracing_for


def explain(
    f: Callable[..., object],
    /,
    *args: object,
    device: Any = None,
    **kwargs: object,
) -> Report:
    """Reports which lowering each kernel call in `f(*args, **kwargs)` gets, and why.

    The function is traced, and nothing is run. For a function that went through `fuse` or
    `accelerate`, the report also says what was fused and what nearly was.

    Args:
        f: The function, or an NNX module. Pass `jax.grad(f)` to see backward kernels.
        *args: Its arguments. A `jax.ShapeDtypeStruct` may stand for an array.
        device: None for the device that would run the call; a `jax.Device`; or one of "cpu",
            "t4", "l4", "a100", "h100", "v5e" and "v6e", which need not be present.
        **kwargs: Its keyword arguments.

    Returns:
        A `Report`, which is a sequence of one `Entry` for each call and prints as a table.

    Raises:
        LegalizeError: If the call itself would raise it, as under `force_native` with no native.
    """
    return report_on(f, args, kwargs, device)


def report_on(
    f: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    device: object = None,
) -> Report:
    """Does what `explain` does, for a function that may have a `device` argument of its own."""
    with tracing_for(_target(device, [])):
        return _report(f, args, kwargs, device)


def _report(
    f: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    device: object,
) -> Report:
    try:
        jaxpr, arrays = trace(f, args, kwargs)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        # A fused function that cannot be traced still runs, which is all that can be said of it.
        if not (marks := marks_in("".join(getattr(error, "__notes__", ())))):
            raise
        miss = NearMiss(None, marks[0].reason, _raised_at(error))
        return Report(_target(device, []).device_kind, [], [miss])
    visits = list(_with_parts(jaxpr))
    _, used = partial_eval.dce_jaxpr(jaxpr.jaxpr, True)  # jit ignores an unused argument.
    shardings = _shardings([select(arrays, tuple(used)), jaxpr.consts], visits)
    target = _target(device, shardings)
    device_count = max((sharding.num_devices for sharding in shardings), default=1)

    entries, refused, fusions = [], [], []
    for visit in visits:
        eqn = visit.eqn
        if not isinstance(eqn.primitive, KernelPrimitive):
            continue
        kind, role, call = eqn.primitive.kind, eqn.primitive.role, eqn.params["call"]
        inputs, outputs = (list(map(aval_of, side)) for side in (eqn.invars, eqn.outvars))
        choice = CallSite(call, inputs, outputs, device_count).select(target)
        if isinstance(choice, Unsupported):
            refused.append((visit.node, kind, choice))
            continue
        first, source = inputs[0].str_short(True), visit.node.source
        name = call.kernel.name if kind == OpKind.CUSTOM else kind.value
        entries.append(
            Entry(kind, role, choice.path, choice.backend, choice.reason, first, source, name)
        )
        if role == "forward" and (steps := [m.reason for m in marks_of(eqn) if m.is_fusion]):
            fusions.append(Fusion(kind, "; ".join(steps), source))
    if refused:
        raise unsupported_error(refused)
    return Report(target.device_kind, entries, _near_misses(visits), fusions, summarize(visits))


def _with_parts(jaxpr: AnyJaxpr, parents: tuple[JaxprEqn, ...] = ()) -> Iterator[Visit]:
    """Yields every equation, and after a composite kernel those of its body."""
    for visit in walk(jaxpr, enter_opaque=True, parents=parents):
        yield visit
        eqn = visit.eqn
        if isinstance(eqn.primitive, KernelPrimitive) and eqn.params["call"].kernel.is_composite:
            avals = list(map(aval_of, eqn.invars))
            with eqn.ctx.manager:
                body = jax.make_jaxpr(as_body(eqn.params["call"], avals))(*avals)
            yield from _with_parts(body, (*visit.parents, eqn))


def _near_misses(visits: Sequence[Visit]) -> list[NearMiss]:
    """Returns the near misses that the marks record, once for each reason and source line."""
    misses: dict[tuple[Mark, str | None], None] = {}
    raised_after_all, unfused = set(), set()
    for visit in visits:
        marks = [mark._replace(place=None) for mark in marks_of(visit.eqn)]
        for mark in marks:
            if mark.is_fusion or mark in unfused:
                continue
            misses[mark, visit.node.source] = None
            if mark.sort == "unfused":  # It is on every line of the function.
                unfused.add(mark)
            # A layer left this call to Flax, but `fuse` then found the kernel in Flax's code.
            if mark.sort == "left_to_flax" and any(each.sort == "raised" for each in marks):
                raised_after_all.add((mark, visit.node.source))
    return [
        NearMiss(mark.kind, "left to Flax: " * (mark.sort == "left_to_flax") + mark.reason, source)
        for mark, source in misses
        if (mark, source) not in raised_after_all
    ]


def _raised_at(error: Exception) -> str | None:
    """Returns the innermost line of the user's code in an error's traceback."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return next((f"{f.filename}:{f.lineno}" for f in frames if not is_library(f.filename)), None)


def _shardings(values: object, visits: Sequence[Visit]) -> list[Sharding]:
    """Returns the shardings that place a program: of committed arrays, constraints and meshes."""
    placed = [
        getattr(leaf, "sharding", None)
        for leaf in jax.tree.leaves(values)
        if not isinstance(leaf, Tracer) and getattr(leaf, "committed", True)
    ]
    for visit in visits:
        for value in visit.eqn.params.values():
            placed += value if isinstance(value, tuple) else [value]
    placed = [
        NamedSharding(p, PartitionSpec()) if isinstance(p, Mesh | AbstractMesh) else p
        for p in placed
    ]
    return [
        sharding
        for sharding in placed
        if isinstance(sharding, Sharding)
        and not (isinstance(sharding, NamedSharding) and sharding.mesh.empty)
    ]


def _target(device: Any, shardings: Sequence[Sharding]) -> Target:
    """Returns the device that was asked for, or else the one on which jit would run the program."""
    if device is not None:
        return (
            device_target(device) if isinstance(device, jax.Device) else named_target(str(device))
        )
    for sharding in shardings:
        if not isinstance(getattr(sharding, "mesh", None), AbstractMesh):
            return device_target(next(iter(sharding.device_set)))
    return device_target(default_device())
