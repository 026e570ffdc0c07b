"""Every op × backend × dtype against its spec's reference in float64: values and gradients."""

import functools

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import Literal
from support import (
    COMMON_ON_GPU,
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

from rlx_jax.bench.specs import DIFFERENTIABLE, SPECS
from rlx_jax.core.call_site import CallSite
from rlx_jax.core.programs import native_program
from rlx_jax.ir.equations import KernelPrimitive
from rlx_jax.policy.backends import BACKENDS

ARGUMENTS = ("kind", "case", "backend", "dtype")


def dtypes_for(spec, case, backend):
    """The small case runs in every dtype. Of the others, mixed-precision ones run in bfloat16."""
    if case == "small" and backend == "common":
        return ["float32", "bfloat16", "float16", "float64"]
    if case == "small" and not spec.compiles_slowly:
        return ["float32", "bfloat16", "float16"]
    return ["bfloat16" if spec.cases[case].wide_weights else "float32"]


def is_usual(spec, case, dtype):
    """Each backend gets the ragged case, and the small one in bfloat16. The rest are extended."""
    if case != "small" or spec.compiles_slowly:
        return case == "ragged"
    # The small case adds nothing in float32, unless the ragged one is of mixed precision.
    return dtype == "bfloat16" or (dtype == "float32" and spec.cases["ragged"].wide_weights)


def every(specs, backends=None, dtype=None, only=None):
    """Returns each case of each spec on each backend, or only those that the arguments name."""
    return [
        param(
            *(kind, case, backend, name),
            extended=not is_usual(spec, case, name),
            id=f"{kind}-{case}-{backend}-{name}",
        )
        for kind, spec in specs.items()
        for case in ([only] if only else spec.cases)
        for backend in ("common", *runnable(spec.kernel.backends()))
        for name in ([dtype] if dtype else dtypes_for(spec, case, backend))
        if backends is None or backend in backends
    ]


WITH_GRADIENTS = every(DIFFERENTIABLE)
WITHOUT_GRADIENTS = every({kind: s for kind, s in SPECS.items() if not s.is_differentiable})


def native_roles(kind, backend):
    roles = ["forward", "backward"]
    return [role for role in roles if backend in SPECS[kind].kernel.backends(role)] or roles


def arguments(kind, case, dtype):
    """Returns a cotangent, and the operands."""
    operands = SPECS[kind].cases[case].operands(dtype)
    return like(jax.eval_shape(jitted(kind, case), *operands)), *operands


@functools.lru_cache(maxsize=1)
def jitted(kind, case):
    """Under `jit`, the op is traced once for its result's type and for both of its passes."""
    return jax.jit(SPECS[kind].functions(case)[0])


@functools.cache
def expected(kind, case, dtype):
    """Returns the result from NumPy, and the gradients of the same formula in float64."""
    cotangent, *operands = arguments(kind, case, dtype)
    _, reference = SPECS[kind].functions(case)
    gradients = in_float64(lambda *args: with_gradients(reference)(*args)[1], cotangent, *operands)
    return reference(*widen(operands)), gradients


@pytest.mark.parametrize(ARGUMENTS, WITH_GRADIENTS)
def test_values_and_gradients(kind, case, backend, dtype):
    if dtype == "float64" and jax.default_backend() == "tpu":
        pytest.skip("a TPU has no float64")
    spec, ours = SPECS[kind], jitted(kind, case)

    # A forward that saves no residuals may be another kernel, so both are checked.
    @jax.jit
    def both_forwards(cotangent, *operands):
        return ours(*operands), *with_gradients(ours)(cotangent, *operands)

    with jax.enable_x64(dtype == "float64"), on_backend(backend):
        _, *operands = args = arguments(kind, case, dtype)
        want, want_gradients = expected(kind, case, dtype)
        roles = native_roles(kind, backend)
        used = {name for role, name in backends_used(both_forwards, *args) if role in roles}
        assert used == {backend}
        alone, result, gradients = both_forwards(*args)

    result_dtype = "float32" if spec.widens_result and "16" in dtype else dtype
    assert alone.dtype == result.dtype == result_dtype
    assert [g.dtype for g in jax.tree.leaves(gradients)] == [
        o.dtype for o in jax.tree.leaves(operands)
    ]
    tolerances = spec.cases[case].tolerances
    assert_close([alone, result], [want, want], tolerances.get(result_dtype))
    assert_close(gradients, want_gradients, tolerances.get(dtype))


@pytest.mark.parametrize(
    ("kind", "case"),
    [
        param(kind, case, extended=case != "ragged")
        for kind in (
            *("dot_product_attention", "group_norm", "softmax_cross_entropy"),
            *("fused_matmul_bias_act", "fused_matmul_residual", "fused_conv_bias_act"),
        )
        for case in SPECS[kind].cases
    ],
)
def test_common_on_gpu(kind, case):
    """These are the ops whose common lowering has another form there."""
    with on_backend(COMMON_ON_GPU):
        got = jax.jit(with_gradients(jitted(kind, case)))(*arguments(kind, case, "float32"))
    tolerance = SPECS[kind].cases[case].tolerances.get("float32")
    assert_close(got, expected(kind, case, "float32"), tolerance)


@pytest.mark.parametrize(ARGUMENTS, WITHOUT_GRADIENTS)
def test_integer_results(kind, case, backend, dtype):
    if dtype == "float64" and jax.default_backend() == "tpu":
        pytest.skip("a TPU has no float64")
    ours, operands = jitted(kind, case), SPECS[kind].cases[case].operands(dtype)
    with jax.enable_x64(dtype == "float64"), on_backend(backend):
        assert backends_used(ours, *operands) == [("forward", backend)]
        got = ours(*operands)
    np.testing.assert_array_equal(got, SPECS[kind].functions(case)[1](*widen(operands)))


@pytest.mark.parametrize(ARGUMENTS, every(DIFFERENTIABLE, ("triton", "mosaic_tpu"), "bfloat16"))
def test_natives_lower_for_their_device(kind, case, backend, dtype):
    """The interpreters accept much that Triton and Mosaic do not."""
    with jax.enable_x64(case == "small"):
        f = with_gradients(SPECS[kind].functions(case)[0])
        calls = native_calls(backend, f, *arguments(kind, case, dtype))
    assert calls >= len(native_roles(kind, backend))


@pytest.mark.extended
@pytest.mark.parametrize(ARGUMENTS, every(DIFFERENTIABLE, ["mosaic_tpu"], "float32", "ragged"))
def test_tpu_kernels_stay_in_bounds_and_read_nothing_unwritten(kind, case, backend, dtype, capfd):
    """This interpreter cannot run inside a primitive, so each kernel is called in its place."""
    checking = pltpu.InterpretParams(
        detect_races=True, uninitialized_memory="nan", num_cores_or_threads=2
    )
    ours, _ = SPECS[kind].functions(case)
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
    tolerance = SPECS[kind].cases[case].tolerances.get(dtype)
    assert_close(jax.jit(evaluate)(*jax.tree.leaves(args)), want, tolerance)
    assert "RACE" not in capfd.readouterr().out
