"""Keeping the inputs that each kernel call gets while a program runs, for tuning to time it on."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from rlx_jax.core.call import Call
from rlx_jax.core.call_site import CallSite
from rlx_jax.core.programs import Program


@dataclasses.dataclass(eq=False)
class Recording:
    calls: dict[str, tuple[Call, list[np.ndarray]]] = dataclasses.field(default_factory=dict)
    """By `CallSite.key`: the first such call, and one device's part of its inputs."""


# In jit's cache key, so that no lowering that records is ever used again.
_recording = jax.make_user_context(None)


@contextlib.contextmanager
def recording() -> Iterator[Recording]:
    """Programs that are compiled in this block record their calls when they run."""
    with _recording(record := Recording()):
        yield record


def with_recording(site: CallSite, program: Program) -> Program:
    record: Recording | None = _recording.value
    if record is None or not site.is_tunable:
        return program
    key, call = site.key, site.call

    def keep(*inputs: Any) -> list[Any]:
        if key not in record.calls:
            record.calls[key] = call, [np.array(array) for array in inputs]
        return list(inputs)

    def run(*inputs: Array) -> list[Array]:
        types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in inputs]
        return program(*jax.pure_callback(keep, types, *inputs))

    return run
