"""The array function that a `Call` stands for, built from the common body or from a native."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rlx_jax.core.autodiff import WithResiduals
from rlx_jax.core.call import Call, Derivative, Mask, merge, select
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.policy.config import in_scope

Program = Callable[..., list[Array]]
"""From a primitive's inputs to its outputs."""


@contextlib.contextmanager
def tracing_context(call: Call) -> Iterator[None]:
    """The settings under which a program is traced, whatever they are by the time of lowering."""
    is_composite = call.kernel.is_composite  # The user did not make the calls in it.
    with (
        in_scope(dataclasses.replace(call.scope, implicit=True) if is_composite else call.scope),
        jax.default_matmul_precision(call.precision),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def common_program(call: Call) -> Program:
    """`call` in portable jnp."""
    kernel = call.kernel
    if not call.derivatives:
        program = _forward(call, kernel.forward)
    elif call.role == "backward" and len(call.derivatives) == 1 and kernel.backward:
        program = _backward(call, kernel.backward)
    else:
        program = _differentiated(call)
    return _mapped(call, program)


def native_program(call: Call, native: Lowering, launch: Launch) -> Program:
    """Returns a forward or a first backward on a native lowering."""
    if native.applies_source:
        call = call.replace(source=None)
    wrap, body = (_backward, native.backward) if call.derivatives else (_forward, native.forward)
    assert body, "`CallSite.select` offers a native only the roles that it has"
    return _mapped(call, wrap(call, functools.partial(body, launch)))


def _as_list(arrays: Array | Sequence[Any]) -> list[Any]:
    return list(arrays) if isinstance(arrays, tuple | list) else [arrays]


def _forward(call: Call, function: Callable[..., Any], *, reversible: bool = False) -> Program:
    if source := call.source:
        function = functools.partial(
            source.differentiable if reversible else source.forward, function
        )

    def program(*operands: Array) -> list[Array]:
        result = function(*call.operands(operands), **call.attrs)
        outputs, residuals = result if call.signature.residuals else (result, ())
        return _as_list(outputs) + (list(residuals) if call.returns_residuals else [])

    return program


def _backward(call: Call, function: Callable[..., Any]) -> Program:
    span, wrt = call.residual_inputs, call.derivatives[0].wrt
    if call.source:
        function = functools.partial(call.source.backward, function)

    def program(*inputs: Array) -> list[Array]:
        operands, cotangents = inputs[: span.start], inputs[span.stop :]
        if call.kernel.is_linear:
            return _as_list(function(*cotangents, **call.attrs))
        residuals = [inputs[span.start : span.stop]] if span else []
        gradients = function(*call.operands(operands), *residuals, *cotangents, **call.attrs)
        return select(select(_as_list(gradients), call.given_operands), wrt)

    return program


def _differentiated(call: Call) -> Program:
    """JAX's own derivatives of the body.

    They are functions of the operands alone and ignore the residuals, which therefore need no
    derivatives of their own at any order.
    """
    kernel, steps = call.kernel, list(enumerate(call.derivatives))
    reversed_orders = [order for order, step in steps if step.transposed]
    own = kernel.autodiff if isinstance(kernel.autodiff, WithResiduals) else None
    body = own.reversible if own and reversed_orders else None
    program = _forward(call, body or kernel.forward, reversible=bool(reversed_orders))
    if kernel.is_linear:
        return program
    if reversed_orders == [0] and own and own.has_exact_jvp:
        program, steps = _with_fresh_residuals(call, own.backward), steps[1:]
    for order, step in steps:
        program = _differentiate(program, step, 0 if order else len(call.residual_inputs))
    return program


def _with_fresh_residuals(call: Call, backward: Callable[..., Any]) -> Program:
    span = call.residual_inputs

    def program(*inputs: Array) -> list[Array]:
        operands = inputs[: span.start]
        residuals = call.kernel.forward(*call.operands(operands), **call.attrs)[1]
        return _backward(call, backward)(*operands, *residuals, *inputs[span.stop :])

    return program


def _as_cotangent(cotangent: Any, output: Array) -> Any:
    """JAX wants an empty one for an output that is not a real or complex number."""
    is_inexact = jnp.issubdtype(output.dtype, jnp.inexact)
    return cotangent if is_inexact else np.zeros(output.shape, jax.dtypes.float0)


def _differentiate(function: Program, step: Derivative, ignored: int) -> Program:
    def program(*inputs: Array) -> list[Array]:
        primals, linear = inputs[: len(step.wrt)], list(inputs[len(step.wrt) + ignored :])
        varied = select(primals, step.wrt)

        def restricted(*values: Array) -> list[Array]:
            return function(*merge(primals, values, step.wrt))

        if step.transposed:
            outputs, pull_back = jax.vjp(restricted, *varied)
            return list(pull_back(list(map(_as_cotangent, linear, outputs))))
        pairs = zip(*jax.jvp(restricted, varied, linear), strict=True)
        return [jnp.zeros_like(y) if t.dtype == jax.dtypes.float0 else t for y, t in pairs]

    return program


def _mapped(call: Call, program: Program) -> Program:
    for mapped in call.vmaps:
        if call.kernel.maps_in_a_loop:
            program = _looped(program, mapped)
        else:
            program = jax.vmap(program, in_axes=tuple(0 if on else None for on in mapped))
    return program


def _looped(program: Program, mapped: Mask) -> Program:
    def run(*inputs: Array) -> list[Array]:
        return lax.map(lambda own: program(*merge(inputs, own, mapped)), select(inputs, mapped))

    return run
