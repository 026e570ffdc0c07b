"""`rlx.tune`, which times the lowerings of a function's kernel calls and stores the winners."""

import functools
import sys
from collections.abc import Callable

import jax
from jax.core import Tracer, eval_jaxpr
from jax.sharding import AbstractMesh

from rlx_jax.core.recording import recording
from rlx_jax.passes.explanation import report_on
from rlx_jax.passes.report import Report
from rlx_jax.passes.tracing import trace
from rlx_jax.policy import measurements
from rlx_jax.policy.targets import default_device, device_target
from rlx_jax.tuning.candidates import fastest

SECONDS = 1.0
"""How long the lowerings of each call are raced for."""


def tune(f: Callable[..., object], /, *args: object, **kwargs: object) -> Report:
    """Times every lowering of each kernel call in `f(*args, **kwargs)`, and keeps the fastest.

    `f` runs once, on a copy of any state, so that each call is timed on its real inputs. Natives
    that disagree with the common body are left out. From then on `prefer_native` takes the winners
    for calls of the same shapes and options, in later processes too. JAX's caches are cleared, so
    that functions which are already jitted follow. Progress goes to standard error.

    Args:
        f: The function, or an NNX module. Pass a whole training step to tune its backward too.
        *args: Its arguments, as real arrays.
        **kwargs: Its keyword arguments.

    Returns:
        The `Report` that `explain` now gives for the call, on this device.

    Raises:
        TypeError: If an argument is traced, or is a `jax.ShapeDtypeStruct`.
    """
    jaxpr, arrays = trace(f, args, kwargs)
    if abstract := [a for a in arrays if isinstance(a, Tracer | jax.ShapeDtypeStruct)]:
        raise TypeError(
            f"tune runs the function, so it needs real arrays, but got {abstract[0]!r}. Call it "
            "outside jax.jit, with a typical batch."
        )
    with recording() as record:
        run = jax.jit(functools.partial(eval_jaxpr, jaxpr.jaxpr))
        # A reference that the function closes over is copied, so that this run does not update it.
        constants = [jax.new_ref(c[...]) if isinstance(c, jax.Ref) else c for c in jaxpr.consts]
        results = jax.block_until_ready(run(constants, *arrays))
    device = results[0].addressable_shards[0].device if results else default_device()
    target, total = device_target(device), len(record.calls)
    del results

    found = {}
    try:
        for number, key in enumerate(sorted(record.calls), 1):
            call, inputs = record.calls.pop(key)
            first = jax.typeof(inputs[0]).str_short(True)
            _log(f"tuning {number} of {total}: {call.kernel.label} {call.role} {first}")
            with jax.set_mesh(None), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                best = fastest(call, jax.device_put(inputs, device), target, SECONDS, _log)
            _log(str(best or "nothing to choose between"))
            found |= {key: best} if best else {}
    finally:  # What was measured before an interruption is kept.
        if found:
            measurements.record(target, found)
            jax.clear_caches()
    if not total:
        _log("nothing to tune: no call has a choice of lowerings under prefer_native")
    return report_on(f, args, kwargs)


def _log(line: str) -> None:
    print(f"rlx: {line}", file=sys.stderr, flush=True)
