"""Which kernel each call in a function gets, and why."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import Tracer
from jax.interpreters import partial_eval
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from rlx_jax.ir.equations import KernelPrimitive
from rlx_jax.ir.walk import Visit, walk
from rlx_jax.passes.handover import handover_of
from rlx_jax.passes.report import Entry, NearMiss, Report
from rlx_jax.passes.tracing import trace
from rlx_jax.policy.choice import Refusal
from rlx_jax.policy.targets import Target, default_device, device_target, named_target
from rlx_jax.primitives.call import select
from rlx_jax.primitives.selection import Site, forced_native_error


def explain(f: Callable[..., Any], /, *args: Any, device: Any = None, **kwargs: Any) -> Report:
    """Reports the lowering that each kernel call in `f(*args, **kwargs)` gets. Nothing is run.

    Args:
        f: The function, or an NNX module. Pass `jax.grad(f)` to see backward kernels.
        *args: Its arguments. A `jax.ShapeDtypeStruct` may stand for an array.
        device: None for the device that would run the call; a `jax.Device`; or one of "cpu",
            "t4", "l4", "a100", "h100", "v5e" and "v6e", which need not be present.
        **kwargs: Its keyword arguments.

    Raises:
        LegalizeError: Where `force_native` is set and the call itself would raise.
    """
    jaxpr, arrays = trace(f, args, kwargs)
    visits = list(walk(jaxpr, enter_opaque=True))
    _, used = partial_eval.dce_jaxpr(jaxpr.jaxpr, True)  # jit ignores an unused argument.
    shardings = _shardings([select(arrays, tuple(used)), jaxpr.consts], visits)
    target = _target(device, shardings)
    device_count = max((sharding.num_devices for sharding in shardings), default=1)

    entries, refused, misses = [], [], {}
    for visit in visits:
        eqn: Any = visit.eqn
        if mark := handover_of(eqn):
            misses[NearMiss(mark[0], f"left to Flax: {mark[1]}", visit.node.source)] = None
        if not isinstance(eqn.primitive, KernelPrimitive):
            continue
        kind, role = eqn.primitive.kind, eqn.primitive.role
        inputs, outputs = ([atom.aval for atom in side] for side in (eqn.invars, eqn.outvars))
        choice = Site(eqn.params["call"], inputs, outputs, device_count).select(target)
        if isinstance(choice, Refusal):
            refused.append((visit.node, kind, choice))
            continue
        first, source = inputs[0].str_short(True), visit.node.source
        entries.append(Entry(kind, role, choice.path, choice.backend, choice.reason, first, source))
    if refused:
        raise forced_native_error(refused)
    return Report(target.device_kind, entries, list(misses))


def _shardings(values: Any, visits: Sequence[Visit]) -> list[Sharding]:
    """What decides where jit runs a program: its committed arrays, constraints and meshes."""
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
    if device is not None:
        return (
            device_target(device) if isinstance(device, jax.Device) else named_target(str(device))
        )
    for sharding in shardings:
        if not isinstance(getattr(sharding, "mesh", None), AbstractMesh):
            return device_target(next(iter(sharding.device_set)))
    return device_target(default_device())
