"""Races `grouped_matmul` against one dense matmul of the same size, forward + backward.

python benchmarks/grouped.py
"""

import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import rlx_jax as rlx
from rlx_jax.timing import keep_freed_memory

ROWS, EXPERTS, INPUTS, OUTPUTS, ROUNDS = 4096, 32, 512, 1024, 15


def timer(f: Callable[..., Array], x: Array, kernel: Array, routing: Array) -> Callable[[], float]:
    @jax.jit
    def step(x: Array, kernel: Array, routing: Array, cotangent: Array) -> object:
        y, pull_back = jax.vjp(lambda x, kernel: f(x, kernel, routing), x, kernel)
        return y, pull_back(cotangent)

    cotangent = jax.random.normal(jax.random.key(2), (ROWS, OUTPUTS))

    def seconds() -> float:
        begin = time.perf_counter()
        jax.block_until_ready(step(x, kernel, routing, cotangent))
        return time.perf_counter() - begin

    seconds()
    return seconds


def main() -> None:
    keep_freed_memory()
    x = jax.random.normal(jax.random.key(0), (ROWS, INPUTS))
    kernel = jax.random.normal(jax.random.key(1), (EXPERTS, INPUTS, OUTPUTS))
    experts = jnp.asarray(np.random.default_rng(0).integers(EXPERTS, size=ROWS))
    sizes = jnp.bincount(experts, length=EXPERTS)
    timers = {
        "dense": timer(lambda x, kernel, _: x @ kernel, x, kernel[0], experts),
        "grouped_matmul": timer(rlx.grouped_matmul, x, kernel, experts),
        "ragged_dot under fuse": timer(rlx.fuse(lax.ragged_dot), x, kernel, sizes),
    }
    rounds = [{name: run() for name, run in timers.items()} for _ in range(ROUNDS)]
    for name in timers:
        seconds = statistics.median(each[name] for each in rounds)
        share = statistics.median(each["dense"] / each[name] for each in rounds)
        print(f"{name}: {1e3 * seconds:.0f} ms, {share:.0%} of the dense speed")


if __name__ == "__main__":
    main()
