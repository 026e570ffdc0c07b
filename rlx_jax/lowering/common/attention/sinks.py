"""Attention with sinks, on top of any lowering of attention without them.

A sink is a logit that takes part in the softmax and has no value. So it only adds to each query's
total, and scales its output down. Given that output and that total, the usual backward finds the
right gradients. The sinks are the last operand, and broadcast against `ROWS`.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.attention.operands import OUTPUT, ROWS, Operands, Options, arrange
from rlx_jax.lowering.common.attention.passes import JAX_FILL, Results
from rlx_jax.lowering.contract import Body, Launch, LazyLowering, Lowering, Question

_COUNT = len(Operands._fields)


def forward_with(run: Body, *operands: Any, options: Options, **more: object) -> Results:
    """Adds the sinks to the results of `run`. A query that sees no key gets 0."""
    _, (output, top, total) = run(*operands[:-1], options=options, **more)
    sinks, is_empty = operands[-1].astype(top.dtype), total == 0
    top = jnp.where(is_empty, jnp.finfo(top.dtype).min, lax.stop_gradient(top))
    higher = jnp.maximum(top, lax.stop_gradient(sinks))
    of_keys = total * jnp.exp(top - higher)
    total = of_keys + jnp.exp(sinks - higher)
    divisor = jnp.where(total == 0, 1.0, total)  # That takes a sink of -inf too.
    scaled = (output * arrange(of_keys / divisor, ROWS, OUTPUT)).astype(output.dtype)
    output = jnp.where(arrange(is_empty, ROWS, OUTPUT), 0, scaled)
    # The backward knows a row with no key by its total of 0.
    saved = output, higher, jnp.where(is_empty, 0.0, total)
    if not options.with_logsumexp:
        return output, saved
    logsumexp = jnp.where(total == 0, JAX_FILL, higher + jnp.log(divisor))
    return (output, arrange(logsumexp, ROWS, "btkg").astype(output.dtype)), saved


def backward_with(run: Body, *inputs: Any, options: Options) -> tuple[Array | None, ...]:
    """Returns the gradients that `run` finds, and then that of the sinks."""
    sinks, saved, cotangent, *more = inputs[_COUNT:]
    output, top, total = saved
    is_empty, wide = total == 0, top.dtype
    cotangent = jnp.where(arrange(is_empty, ROWS, OUTPUT), 0, cotangent)
    gradients = run(*inputs[:_COUNT], saved, cotangent, *more, options=options)
    # This is any score's gradient, for a value of 0.
    weights = jnp.where(is_empty, sinks > -jnp.inf, jnp.exp(sinks.astype(wide) - top) / total)
    overlap = (output.astype(wide) * cotangent.astype(wide)).sum(-1)
    overlap -= more[0].astype(wide) if options.with_logsumexp else 0
    dsinks = -weights * arrange(overlap, "btkg", ROWS)
    shared = [axis for axis, size in enumerate(sinks.shape) if size == 1]
    return *gradients, dsinks.sum(shared, keepdims=True)


def native(plain: LazyLowering) -> LazyLowering:
    """Returns a backend's attention with sinks."""
    return dataclasses.replace(plain, load=functools.cache(lambda: _wrap(plain.load())))


def _wrap(plain: Any) -> Lowering:
    def without_sinks(launch: Launch) -> Launch:
        # The core applies any source around this lowering, so the one inside must not.
        return dataclasses.replace(launch, wanted=launch.wanted[:_COUNT], source=None)

    def forward(launch: Launch, *operands: Any, options: Options) -> Results:
        def run(*operands: Any, options: Options) -> Results:
            # Outside training, a kernel keeps its statistics only if the logsumexp is asked for.
            options = dataclasses.replace(options, with_logsumexp=not launch.training)
            return plain.forward(without_sinks(launch), *operands, options=options)

        return forward_with(run, *operands, options=options)

    def backward(launch: Launch, *inputs: Any, options: Options) -> tuple[Array | None, ...]:
        run = functools.partial(plain.backward, without_sinks(launch))
        return backward_with(run, *inputs, options=options)

    def ask(question: Question) -> Question:
        return lambda launch, *operands, **attrs: question(
            without_sinks(launch), *operands[:-1], **attrs
        )

    questions = "unsupported_reason", "slower_reason", "note"
    asked = {name: ask(getattr(plain, name)) for name in questions}
    return dataclasses.replace(
        plain, forward=forward, backward=backward, applies_source=False, **asked
    )
