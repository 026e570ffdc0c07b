"""The short causal convolution, with channels along the lanes. Each pass reads its arrays once.

A task takes some steps of some channels, so that the rows and weights in use stay in the first
cache. The backward computes the activation's input again.
"""

import dataclasses
import functools
from typing import Any

from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common import causal_conv as common
from rlx_jax.lowering.common.numerics import activate, activation_gradient
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.llvm.elementwise import on_floats
from rlx_jax.lowering.llvm.language import (
    Index,
    Program,
    Ref,
    Span,
    Value,
    block_length,
    ceil_div,
    fill,
    fma,
    loop,
    minimum,
    round_up,
    spans,
    splat,
    when,
    where,
)
from rlx_jax.lowering.llvm.row_loops import add_parts
from rlx_jax.lowering.llvm.runtime.launch import floats, launch_kernel, like
from rlx_jax.policy.configs import Config, grid

_MOST_TAPS = 32  # The taps are unrolled.
_STEPS, _CHANNELS = 128, 512  # The size of a task.
_AHEAD = 2  # Steps are prefetched this far ahead.


def unsupported_reason(
    launch: Launch, x: ShapeDtypeStruct, kernel: ShapeDtypeStruct, *_: object, **__: object
) -> str | None:
    taps = kernel.shape[0]
    return None if 1 < taps <= _MOST_TAPS else f"takes 2 to {_MOST_TAPS} taps, not {taps}"


@dataclasses.dataclass(frozen=True)
class _Sequence:
    """One sample's inputs, and the weights."""

    x: Ref
    state: Ref
    ages: Ref | None
    kernel: Ref
    bias: Ref | None

    def row(self, step: Index) -> Ref:
        """Returns the input of a step, which is in the state if it is before the first."""
        earlier = self.state[step + len(self.state)]
        pointer = where(step < 0, earlier.pointer, self.x[step].pointer)
        return dataclasses.replace(earlier, pointer=pointer)

    def hide(self, vector: Value, step: Index, tap: int) -> Value:
        """Returns 0 if this tap of a step falls in another segment, and else the vector."""
        lag = len(self.state) - tap
        return where(self.ages[step] < lag, 0.0, vector) if self.ages and lag else vector

    def convolve(self, rows: list[Ref], step: Index, span: Span) -> tuple[Value, list[Value]]:
        """Returns a step's sum, and the input that each tap meets."""
        self.x.prefetch(step + _AHEAD, span.start)
        seen = [self.hide(row[span], step, tap) for tap, row in enumerate(rows)]
        z = self.bias[span] if self.bias else splat(0.0)
        for tap, vector in enumerate(seen):
            z = fma(vector, self.kernel[tap, span], z)
        return z, seen

    def window(self, step: Index) -> list[Ref]:
        return [self.row(step + (tap - len(self.state))) for tap in range(len(self.kernel))]


def _task_sizes(x: Ref, config: Config) -> tuple[int, int]:
    width = round_up(config.size("channels", _CHANNELS), 16)
    return min(config.size("steps", _STEPS), x.shape[1]), min(width, round_up(x.shape[2], 16))


def _convolve(
    program: Program, operands: list[Any], y: Ref, *, activation: str | None, config: Config
) -> None:
    x, kernel, bias, state, ages = operands
    (batches, steps, channels), (height, width) = x.shape, _task_sizes(x, config)
    bend = on_floats(functools.partial(activate, activation), 1)
    grid = batches, ceil_div(steps, height), ceil_div(channels, width)
    for batch, down, across in program.tasks(*grid):
        own = _Sequence(x[batch], state[batch], ages and ages[batch], kernel, bias)
        top, left = down * height, across * width
        for step in loop(top, top + block_length(steps, top, height)):
            rows = own.window(step)
            for span in spans(block_length(channels, left, width), left):
                y[batch, step, span] = bend(own.convolve(rows, step, span)[0])[0]


def _differentiate(
    program: Program,
    operands: list[Any],
    dy: Ref,
    dx: Ref,
    dweights: Ref,
    *,
    activation: str | None,
    config: Config,
) -> None:
    """Generates the backward. `dweights` has a row for each tap, and then one for the bias."""
    x, kernel, bias, state, ages = operands
    (batches, steps, channels), (height, width) = x.shape, _task_sizes(x, config)
    taps, parts = len(kernel), program.shared(batches, ceil_div(steps, height), *dweights.shape)
    slope = activation and on_floats(functools.partial(activation_gradient, activation), 2)
    for batch, down, across in program.tasks(*parts.shape[:2], ceil_div(channels, width)):
        own = _Sequence(x[batch], state[batch], ages and ages[batch], kernel, bias)
        top, left = down * height, across * width
        stop, count = top + block_length(steps, top, height), block_length(channels, left, width)
        # `ring` has the gradients of the latest steps' sums. An input's gradient is complete once
        # the last step that reads it is there, so a task goes a few steps past its own.
        ring, sums = program.private(taps, width), program.private(taps + 1, width)
        fill(sums, 0.0)
        for step in loop(top, stop + (taps - 1)):
            inside = minimum(step, steps - 1)
            rows, newest = own.window(inside), ring[step % taps]
            for span in spans(count):
                dy.prefetch(batch, step + _AHEAD, span.start + left)
                z, seen = own.convolve(rows, inside, span + left)
                dz = dy[batch, inside, span + left]
                newest[span] = dz = slope(z, dz)[0] if slope else dz
                with when(step < stop):
                    for tap, vector in enumerate(seen):
                        sums[tap, span] = fma(vector, dz, sums[tap, span])
                    sums[taps, span] += dz
            with when(step >= top + (taps - 1)):
                readers = [step - tap for tap in range(taps)]
                lines = [ring[reader % taps] for reader in readers]
                for span in spans(count):
                    total = splat(0.0)
                    for tap, (reader, line) in enumerate(zip(readers, lines, strict=True)):
                        term = own.hide(
                            line[span] * kernel[tap, span + left], minimum(reader, steps - 1), tap
                        )
                        total += where(reader < steps, term, 0.0)
                    dx[batch, step - (taps - 1), span + left] = total
        for tap in loop(taps + 1):
            for span in spans(count):
                parts[batch, down, tap, span + left] = sums[tap, span]
    add_parts(program, parts.reshape(batches * parts.shape[1], -1), dweights.reshape(-1))


def forward(launch: Launch, *operands: Any, activation: str | None) -> tuple[Array, Array]:
    def convolve(x: Array, *others: Any) -> Array:
        options = {"activation": activation, "config": launch.config}
        arrays = [[x, *others[:-1]]]
        return launch_kernel(launch, _convolve, arrays, [like(x)], work=2 * x.size, **options)[0]

    return common.forward_with(convolve, *operands, activation=activation)


def backward(launch: Launch, *inputs: Any, activation: str | None) -> tuple[Array | None, ...]:
    def differentiate(x: Array, kernel: Array, *others: Any) -> tuple[Array, Array, Array]:
        bias, state, ages, dy, _ = others
        dx, dweights = launch_kernel(
            launch,
            _differentiate,
            ([x, kernel, bias, state, ages], dy),
            (like(x), floats(len(kernel) + 1, x.shape[2])),
            work=4 * x.size,
            activation=activation,
            config=launch.config,
        )
        return dx, dweights[:-1], dweights[-1]

    return common.backward_with(differentiate, *inputs, activation=activation)


LOWERING = Lowering(
    forward,
    backward,
    unsupported_reason=unsupported_reason,
    configs=grid(channels=(256, 2048)) + grid(steps=(32,)),
)
