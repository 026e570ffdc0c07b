"""Every declared kernel × backend × dtype against float64: values and gradients."""

import functools

import jax
import pytest
from cases import CASES, DIFFERENTIABLE, is_layer, is_splat
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import Literal
from support import (
    assert_close,
    backends_used,
    in_float64,
    like,
    native_calls,
    on_backend,
    param,
    runnable,
    widen,
    with_gradients,
)

from rlx_jax.core.call_site import CallSite
from rlx_jax.core.programs import native_program
from rlx_jax.ir.equations import KernelPrimitive
from rlx_jax.policy.backends import BACKENDS

DTYPES = ("float32", "bfloat16", "float16")
RAGGED = slice(1, 2)


def dtypes_for(kind, index, case, backend):
    """The first case runs in every dtype. Of the others, mixed-precision ones run in bfloat16."""
    if index == 0 and not (is_splat(kind) and backend != "common"):  # Those get only float32.
        return DTYPES + ("float64",) * (backend == "common")
    return ["bfloat16" if case.wide_weights else "float32"]


def every(backends=None, dtype=None, cases=slice(None)):
    def is_extended(kind, index, backend, name):
        if is_splat(kind):
            return index != 1 or (kind != "gaussian_splat_render" and backend != "common")
        if dtype:
            return index > 1
        if is_layer(kind) and index == 0 and backend != "common" and len(CASES[kind]) > 1:
            return True
        if (index, name) == (0, "float32"):  # The second case is float32 too, and harder.
            return any(not case.wide_weights for case in CASES[kind][RAGGED])
        return index > 1 or name in ("float16", "float64")

    return [
        param(
            *(kind, case, backend, name),
            extended=is_extended(kind, index, backend, name),
            id=f"{kind}-{case.name}-{backend}-{name}",
        )
        for kind, kernel in DIFFERENTIABLE.items()
        for index, case in enumerate(CASES[kind][cases])
        for backend in ("common", *runnable(kernel.backends()))
        for name in ([dtype] if dtype else dtypes_for(kind, index, case, backend))
        if backends is None or backend in backends
    ]


def native_roles(kind, backend):
    return [r for r in ("forward", "backward") if backend in DIFFERENTIABLE[kind].backends(r)] or [
        "forward",
        "backward",
    ]


@functools.cache
def expected(kind, case, dtype):
    """The result from NumPy, and the gradients from differentiating the formula in float64."""
    cotangent, *operands = arguments(kind, case, dtype)
    reference = case.functions(kind)[1]
    return reference(*widen(operands)), in_float64(with_gradients(reference), cotangent, *operands)[
        1
    ]


def arguments(kind, case, dtype):
    operands = case.operands(dtype)
    return like(jax.eval_shape(case.functions(kind)[0], *operands)), *operands


@pytest.mark.parametrize(("kind", "case", "backend", "dtype"), every())
def test_values_and_gradients(kind, case, backend, dtype):
    if dtype == "float64" and jax.default_backend() == "tpu":
        pytest.skip("a TPU has no float64")
    ours, _ = case.functions(kind)

    def both_forwards(cotangent, *operands):
        return ours(*operands), *with_gradients(ours)(cotangent, *operands)

    with jax.enable_x64(dtype == "float64"), on_backend(backend):
        _, *operands = args = arguments(kind, case, dtype)
        want, want_gradients = expected(kind, case, dtype)
        roles = native_roles(kind, backend)
        used = {name for role, name in backends_used(both_forwards, *args) if role in roles}
        assert used == {backend}
        alone, result, gradients = jax.jit(both_forwards)(*args)

    is_loss = "cross_entropy" in kind
    is_widened = (is_loss or kind == "fft") and "16" in dtype
    assert alone.dtype == result.dtype == ("float32" if is_widened else dtype)
    assert [g.dtype for g in jax.tree.leaves(gradients)] == [
        o.dtype for o in jax.tree.leaves(operands)
    ]
    tolerance = case.tolerances.get(dtype)
    assert_close([alone, result], [want, want], None if is_loss else tolerance)
    assert_close(gradients, want_gradients, tolerance)


@pytest.mark.parametrize(
    ("kind", "case", "backend", "dtype"), every(("triton", "mosaic_tpu"), "bfloat16")
)
def test_natives_lower_for_their_device(kind, case, backend, dtype):
    """The interpreters accept much that Triton and Mosaic do not."""
    with jax.enable_x64(case is CASES[kind][0]):
        f = with_gradients(case.functions(kind)[0])
        assert native_calls(backend, f, *arguments(kind, case, dtype)) >= len(
            native_roles(kind, backend)
        )


@pytest.mark.extended
@pytest.mark.parametrize(
    ("kind", "case", "backend", "dtype"), every(["mosaic_tpu"], "float32", RAGGED)
)
def test_tpu_kernels_stay_in_bounds_and_read_nothing_unwritten(kind, case, backend, dtype, capfd):
    """This interpreter cannot run inside a primitive, so each kernel is called in its place."""
    checking = pltpu.InterpretParams(
        detect_races=True, uninitialized_memory="nan", num_cores_or_threads=2
    )
    ours, _ = case.functions(kind)
    args = arguments(kind, case, dtype)
    closed = jax.make_jaxpr(with_gradients(ours))(*args)

    def evaluate(*leaves):
        values = dict(
            zip(
                [*closed.jaxpr.constvars, *closed.jaxpr.invars],
                [*closed.consts, *leaves],
                strict=True,
            )
        )
        for eqn in closed.jaxpr.eqns:
            inputs = [v.val if isinstance(v, Literal) else values[v] for v in eqn.invars]
            if isinstance(eqn.primitive, KernelPrimitive):
                site = CallSite(
                    eqn.params["call"], *([v.aval for v in s] for s in (eqn.invars, eqn.outvars)), 1
                )
                launch = site.launch(BACKENDS[backend].interpreted_as, checking)
                outputs = native_program(site.call, site.call.kernel.lowering(backend), launch)(
                    *inputs
                )
            else:
                outputs = jax.tree.leaves(eqn.primitive.bind(*inputs, **eqn.params))
            values.update(zip(eqn.outvars, outputs, strict=True))
        return [v.val if isinstance(v, Literal) else values[v] for v in closed.jaxpr.outvars]

    want = jax.tree.leaves(expected(kind, case, dtype))
    assert_close(jax.jit(evaluate)(*jax.tree.leaves(args)), want, case.tolerances.get(dtype))
    assert "RACE" not in capfd.readouterr().out
