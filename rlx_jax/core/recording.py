"""Keeps the inputs that each kernel call gets while a program runs, for `tune` to time it on."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array

from rlx_jax.core.call import Call
from rlx_jax.core.call_site import CallSite
from rlx_jax.core.programs import Program


@dataclasses.dataclass(eq=False)
class Recording:
    """The calls that a program made while it ran."""

    calls: dict[str, tuple[Call, list[np.ndarray]]] = dataclasses.field(default_factory=dict)
    """For each `CallSite.key`, the first such call and one device's part of its inputs."""


# A user context is in jit's cache key, so no lowering that records is ever used again.
_recording = jax.make_user_context(None)


@contextlib.contextmanager
def recording() -> Iterator[Recording]:
    """Makes the programs that are compiled in this block record their calls when they run."""
    with _recording(record := Recording()):
        yield record


def with_recording(site: CallSite, program: Program) -> Program:
    """Returns `program`, made to record its inputs if this is inside `recording`."""
    record: Recording | None = _recording.value
    if record is None or not site.is_tunable:
        return program
    key, call = site.key, site.call

    def keep(*inputs: Array) -> list[Array]:
        if key not in record.calls:
            record.calls[key] = call, [np.array(array) for array in inputs]
        return list(inputs)

    def run(*inputs: Array) -> list[Array]:
        types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in inputs]
        # The inputs pass through the callback, so that XLA cannot drop it as dead code.
        return program(*jax.pure_callback(keep, types, *inputs))

    return run
