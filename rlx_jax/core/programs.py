"""The array function that a `Call` stands for, built from the common body or from a native."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rlx_jax.core.autodiff import WithResiduals
from rlx_jax.core.call import Call, Derivative, Mask, merge, select
from rlx_jax.lowering.contract import Body, Launch, Lowering
from rlx_jax.policy.config import in_scope

Program = Callable[..., list[Array]]
"""A function from a primitive's inputs to its outputs."""


@contextlib.contextmanager
def tracing_context(call: Call) -> Iterator[None]:
    """Enters the settings that held when the call was made, whatever they are by lowering."""
    is_composite = call.kernel.is_composite  # The user did not make the calls in it.
    with (
        in_scope(dataclasses.replace(call.scope, implicit=True) if is_composite else call.scope),
        jax.default_matmul_precision(call.precision),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def common_program(call: Call) -> Program:
    """Returns a call, or a derivative of it of any order, in portable jnp."""
    kernel = call.kernel
    if not call.derivatives:
        program = _forward(call, kernel.forward)
    elif call.role == "backward" and len(call.derivatives) == 1 and kernel.backward:
        backward = kernel.backward
        if isinstance(kernel.autodiff, WithResiduals) and kernel.autodiff.takes_wanted:
            wanted = tuple(map(bool, call.operands(call.derivatives[0].wrt)))
            backward = functools.partial(backward, wanted=wanted)
        program = _backward(call, backward)
    else:
        program = _derive_from_body(call)
    return _apply_vmaps(call, program)


def native_program(call: Call, native: Lowering, launch: Launch) -> Program:
    """Returns a forward or a first backward on a native lowering."""
    if native.applies_source:
        call = call.replace(source=None)
    wrap, body = (_backward, native.backward) if call.derivatives else (_forward, native.forward)
    assert body, "`CallSite.select` offers a native only the roles that it has"
    return _apply_vmaps(call, wrap(call, functools.partial(body, launch)))


def _as_list(arrays: Array | tuple[Array, ...] | list[Array]) -> list[Array]:
    return list(arrays) if isinstance(arrays, tuple | list) else [arrays]


def _forward(call: Call, function: Body, *, reversible: bool = False) -> Program:
    """Adapts a lowering's forward to the primitive's flat lists of inputs and outputs."""
    if source := call.source:
        function = functools.partial(
            source.differentiable if reversible else source.forward, function
        )

    def program(*operands: Array) -> list[Array]:
        result = function(*call.operands(operands), **call.attrs)
        if call.signature.residuals and not _is_outputs_and_residuals(result):
            raise TypeError(
                f"The signature of {call.kernel.name} has residuals, so a forward must return "
                f"(outputs, (residual, ...)), but one returned {jax.tree.map(jax.typeof, result)}. "
                "Put even a lone residual in a tuple."
            )
        outputs, residuals = result if call.signature.residuals else (result, ())
        return _as_list(outputs) + (list(residuals) if call.returns_residuals else [])

    return program


def _is_outputs_and_residuals(result: object) -> bool:
    return isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], tuple | list)


def _backward(call: Call, function: Body) -> Program:
    """Adapts a lowering's backward, keeping only the gradients that the call asks for."""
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


def _derive_from_body(call: Call) -> Program:
    """Returns the call's derivatives as JAX takes them of the common body.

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
    # Only the innermost derivative is a VJP, as in a Hessian-vector product. Forward mode can then
    # run through the kernel's own backward.
    if reversed_orders == [0] and own and own.has_exact_jvp:
        program, steps = _with_fresh_residuals(call, own.backward), steps[1:]
    for order, step in steps:
        program = _differentiate(program, step, 0 if order else len(call.residual_inputs))
    return program


def _with_fresh_residuals(call: Call, backward: Body) -> Program:
    """Returns the backward, with its residuals recomputed so that they follow the operands."""
    span = call.residual_inputs

    def program(*inputs: Array) -> list[Array]:
        operands = inputs[: span.start]
        residuals = call.kernel.forward(*call.operands(operands), **call.attrs)[1]
        return _backward(call, backward)(*operands, *residuals, *inputs[span.stop :])

    return program


def _as_cotangent(cotangent: Array, output: Array) -> Array | np.ndarray:
    """Returns the cotangent, or the `float0` one that JAX wants for an integer or a boolean."""
    is_inexact = jnp.issubdtype(output.dtype, jnp.inexact)
    return cotangent if is_inexact else np.zeros(output.shape, jax.dtypes.float0)


def _differentiate(function: Program, step: Derivative, ignored: int) -> Program:
    """Returns one JVP or VJP of a program. It skips `ignored` residuals after the primals."""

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


def _apply_vmaps(call: Call, program: Program) -> Program:
    """Wraps a program in each of the call's `vmap`s, innermost first."""
    for mapped in call.vmaps:
        if call.kernel.maps_in_a_loop:
            program = _map_in_a_loop(program, mapped)
        else:
            program = jax.vmap(program, in_axes=tuple(0 if on else None for on in mapped))
    return program


def _map_in_a_loop(program: Program, mapped: Mask) -> Program:
    def run(*inputs: Array) -> list[Array]:
        return lax.map(lambda own: program(*merge(inputs, own, mapped)), select(inputs, mapped))

    return run
