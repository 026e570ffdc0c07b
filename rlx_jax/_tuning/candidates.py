"""Racing the lowerings of one call."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_jax._tuning.timing import race, runner, speedup
from rlx_jax.policy.backends import BACKENDS
from rlx_jax.policy.choice import COMMON, Choice, choose
from rlx_jax.policy.measurements import Measurement
from rlx_jax.policy.targets import Target
from rlx_jax.primitives import emit
from rlx_jax.primitives.call import Call
from rlx_jax.primitives.selection import Site

_BLOCK_SCALES = (1.0, 0.5, 2.0)
_LEAST_GAIN = 1.03  # Over the untuned choice. Less could be noise.


def fastest(
    call: Call, inputs: Sequence[Array], target: Target, seconds: float, log: Callable[[str], None]
) -> Measurement | None:
    """None if there is nothing to choose between."""
    call = call.replace(mesh=jax.sharding.AbstractMesh((), ()))
    avals = list(map(jax.typeof, inputs))
    site = Site(call, avals, emit.abstract_eval(*avals, call=call), 1)
    choices, inputs = list(_choices(site, target)), _with_noisy_cotangents(call, inputs)
    built = _agreeing(site, choices, inputs, log) if len(choices) > 1 else {}
    if not built:
        return None
    times = race({name: runner(built[name], *inputs) for name in built}, seconds)
    usual: Any = choose(site, "prefer_native", target, call.scope)
    default = (usual.backend, 1.0) if (usual.backend, 1.0) in built else (COMMON, 1.0)
    gains = {name: speedup(times[default], own) for name, own in times.items()}
    winner = max(gains, key=lambda name: gains[name] * (_LEAST_GAIN if name == default else 1))
    medians = (float(np.median(times[name])) for name in (winner, (COMMON, 1.0)))
    return Measurement(*winner, *medians)


def _with_noisy_cotangents(call: Call, inputs: Sequence[Array]) -> list[Array]:
    """A real one, like that of `layer_norm(x).sum()`, may leave only rounding errors to compare."""
    fixed = call.fixed_inputs if call.role == "backward" else len(inputs)
    random = np.random.default_rng(0)

    def noisy(array: Array) -> Array:
        if not jnp.issubdtype(array.dtype, jnp.inexact):
            return array
        return array * (2 * random.random(array.shape, np.float32) - 1).astype(array.dtype)

    return [*inputs[:fixed], *map(noisy, inputs[fixed:])]


def _choices(site: Site, target: Target) -> Iterator[Choice]:
    yield Choice(COMMON, "", target)
    for backend in BACKENDS.values():
        if site.can_take(backend, target):
            yield from (Choice(backend.name, "", target, block_scale=s) for s in _BLOCK_SCALES)


def _agreeing(
    site: Site, choices: list[Choice], inputs: Sequence[Array], log: Callable[[str], None]
) -> dict[tuple[str, float], Any]:
    """The distinct programs that run and give what the first does, compiled."""
    built, programs, expected = {}, set(), None
    for choice in choices:
        name = f"{choice.backend} with blocks ×{choice.block_scale:g}"
        try:
            with emit.contexts(site.call, choice):
                traced = jax.jit(emit.rounded(site, choice)).trace(*inputs)
                if (text := str(traced.jaxpr)) in programs:
                    continue
                programs.add(text)
                compiled = traced.lower().compile()
            # Residuals are left out: one backend may split a sum between two of them differently.
            count = len(site.call.signature.outputs) if site.call.saves else None
            results = jax.device_get(compiled(*inputs)[:count])
        except Exception as error:  # Blocks may not fit, and compilers raise many types.
            log(f"{name} is left out: {type(error).__name__}: {str(error).partition(chr(10))[0]}")
            if expected is None:
                return {}
            continue
        expected = expected or results
        if all(map(functools.partial(_agrees, _tolerance(site, choice.target)), results, expected)):
            built[choice.backend, choice.block_scale] = compiled
        else:
            log(f"{name} is left out: it disagrees with common")
    return built


def _tolerance(site: Site, target: Target) -> float:
    """An accelerator's float32 products have 16-bit operands, unless more is asked for."""
    is_short = any(aval.dtype in (jnp.float16, jnp.bfloat16) for aval in site.avals_in)
    is_exact = target.platform == "cpu" or site.call.precision in ("highest", "float32")
    return 1e-3 if is_exact and not is_short else 2e-2


def _agrees(tolerance: float, got: np.ndarray, want: np.ndarray) -> bool:
    if not jnp.issubdtype(want.dtype, jnp.inexact):
        return np.array_equal(got, want)
    got, want = (
        a.astype(np.complex128 if a.dtype.kind == "c" else np.float64) for a in (got, want)
    )
    finite = np.isfinite(want)
    is_close = np.linalg.norm(got[finite] - want[finite]) <= tolerance * np.linalg.norm(
        want[finite]
    )
    return bool(is_close) and not np.isfinite(got[~finite]).any()
