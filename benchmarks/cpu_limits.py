"""What this CPU can do at best: multiply-adds in registers, and reading from memory.

Each is a contender to race beside a kernel, so that both meet the same machine.
"""

import jax
import jax.numpy as jnp

from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.llvm import machine
from rlx_jax.lowering.llvm.language import Program, Ref, Span, Variable, fma, loop, splat
from rlx_jax.lowering.llvm.runtime.launch import floats, launch_kernel
from rlx_jax.policy.targets import named_target
from rlx_jax.timing import Runner, runner

_LAUNCH = Launch(named_target("cpu"))
_TASKS = 16 * _LAUNCH.target.cores
_CHAINS = 12  # Of dependent instructions, which is enough to hide their latency.
_STREAMS = 8


def _multiply_add(program: Program, x: Ref, y: Ref, *, steps: int) -> None:
    for task in program.tasks(len(y)):
        factor, sums = x[Span(0)], [Variable(splat(x[index])) for index in range(_CHAINS)]
        for _ in loop(steps):
            for total in sums:
                total.value = fma(factor, factor, total.value)
        for index, total in enumerate(sums):
            y[task, index, Span(0)] = total.value


def arithmetic(flops: float) -> Runner:
    """Does this many float32 operations, and touches no memory."""
    lanes = machine.host().lanes
    options = {"work": 2**40, "steps": round(flops / (2 * lanes * _CHAINS * _TASKS))}
    results = [floats(_TASKS, _CHAINS, lanes)]
    f = jax.jit(lambda x: launch_kernel(_LAUNCH, _multiply_add, [x], results, **options))
    return runner(f, jax.random.normal(jax.random.key(0), (16,)))


def _read(program: Program, x: Ref, y: Ref) -> None:
    for task in program.tasks(len(x)):
        sums = [Variable(splat(0.0)) for _ in range(_STREAMS)]
        for start in loop(0, x.shape[2], y.shape[2]):
            for index, total in enumerate(sums):
                total.value += x[task, index, Span(start)]
        for index, total in enumerate(sums):
            y[task, index, Span(0)] = total.value


def reading(size: int) -> Runner:
    """Reads this many bytes once, in several streams a core."""
    x = jnp.ones((_TASKS, _STREAMS, size // (64 * _TASKS * _STREAMS) * 16))
    results = [floats(_TASKS, _STREAMS, machine.host().lanes)]
    return runner(jax.jit(lambda x: launch_kernel(_LAUNCH, _read, [x], results, work=2**40)), x)
