"""Races the lowerings of one call against each other."""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_jax.core import emit
from rlx_jax.core.call import Call
from rlx_jax.core.call_site import CallSite
from rlx_jax.policy.backends import BACKENDS
from rlx_jax.policy.choice import COMMON, Choice, choose
from rlx_jax.policy.configs import DEFAULT_CONFIG, Config
from rlx_jax.policy.targets import Target
from rlx_jax.policy.tuning_file import Measurement
from rlx_jax.timing import race, runner, speedup

_LEAST_GAIN = 1.03  # A smaller gain over the untuned choice could be noise.


def fastest(
    call: Call, inputs: Sequence[Array], target: Target, seconds: float, log: Callable[[str], None]
) -> Measurement | None:
    """Returns the measurement of a call's fastest lowering, or None if there is no choice."""
    call = call.replace(mesh=jax.sharding.AbstractMesh((), ()))
    avals = list(map(jax.typeof, inputs))
    site = CallSite(call, avals, emit.abstract_eval(*avals, call=call), 1)
    choices, inputs = list(_choices(site, target)), _with_noisy_cotangents(call, inputs)
    built = _compile_agreeing(site, choices, inputs, log) if len(choices) > 1 else {}
    if not built:
        return None
    times = race({name: runner(built[name], *inputs) for name in built}, seconds)
    for (backend, config), own in times.items():
        log(f"  {backend} {config}".rstrip() + f": {np.median(own) * 1e3:.3g} ms")
    usual = choose(site, "prefer_native", target, call.scope)
    assert isinstance(usual, Choice), "prefer_native falls back on the common body"
    default = (
        (usual.backend, DEFAULT_CONFIG)
        if (usual.backend, DEFAULT_CONFIG) in built
        else (COMMON, DEFAULT_CONFIG)
    )
    gains = {name: speedup(times[default], own) for name, own in times.items()}
    winner = max(gains, key=lambda name: gains[name] * (_LEAST_GAIN if name == default else 1))
    medians = (float(np.median(times[name])) for name in (winner, (COMMON, DEFAULT_CONFIG)))
    return Measurement(*winner, *medians)


def _with_noisy_cotangents(call: Call, inputs: Sequence[Array]) -> list[Array]:
    """Returns the inputs with a backward's cotangents scaled at random.

    A real cotangent, like that of `layer_norm(x).sum()`, may leave only rounding errors to compare.
    """
    fixed = call.fixed_inputs if call.role == "backward" else len(inputs)
    random = np.random.default_rng(0)

    def noisy(array: Array) -> Array:
        if not jnp.issubdtype(array.dtype, jnp.inexact):
            return array
        return array * (2 * random.random(array.shape, np.float32) - 1).astype(array.dtype)

    return [*inputs[:fixed], *map(noisy, inputs[fixed:])]


def _choices(site: CallSite, target: Target) -> Iterator[Choice]:
    """Yields the common body, and then each config of each native that can run the call."""
    yield Choice(COMMON, "", target)
    for backend in BACKENDS.values():
        if site.can_take(backend, target):
            configs = DEFAULT_CONFIG, *site.call.kernel.lowering(backend.name).configs
            yield from (Choice(backend.name, "", target, config=config) for config in configs)


def _compile_agreeing(
    site: CallSite, choices: list[Choice], inputs: Sequence[Array], log: Callable[[str], None]
) -> dict[tuple[str, Config], jax.stages.Compiled]:
    """Compiles the choices, and returns those that run and agree with the first."""
    built, programs, expected = {}, set(), None
    for choice in choices:
        name = f"{choice.backend} with {str(choice.config) or 'its default sizes'}"
        try:
            with emit.lowering_context(site.call, choice):
                traced = jax.jit(emit.build_program(site, choice)).trace(*inputs)
                # Configs that give the same program for these shapes are timed only once.
                if (text := str(traced.jaxpr)) in programs:
                    continue
                programs.add(text)
                compiled = traced.lower().compile()
            # Residuals are left out: one backend may split a sum between two of them differently.
            count = len(site.call.signature.outputs) if site.call.returns_residuals else None
            results = jax.device_get(compiled(*inputs)[:count])
        except Exception as error:  # Blocks may not fit, and compilers raise many types.
            log(f"{name} is left out: {type(error).__name__}: {str(error).partition(chr(10))[0]}")
            if expected is None:
                return {}
            continue
        expected = expected or results
        if all(map(functools.partial(_agrees, _tolerance(site, choice.target)), results, expected)):
            built[choice.backend, choice.config] = compiled
        else:
            log(f"{name} is left out: it disagrees with common")
    return built


def _tolerance(site: CallSite, target: Target) -> float:
    """Returns the relative error within which a native counts as agreeing with the common body."""
    floats = [aval.dtype for aval in site.avals_in if jnp.issubdtype(aval.dtype, jnp.floating)]
    is_short = any(dtype.itemsize < 4 for dtype in floats)
    # An accelerator's float32 matmuls round their operands, unless more precision is asked for.
    is_exact = target.platform == "cpu" or site.call.precision in ("highest", "float32")
    return 1e-3 if is_exact and not is_short else 2e-2


def _agrees(tolerance: float, got: np.ndarray, want: np.ndarray) -> bool:
    """Returns whether two results are close in norm, and not finite in the same places."""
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
