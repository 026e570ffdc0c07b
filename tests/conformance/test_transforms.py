"""Every kernel under JAX's transforms, against the same transforms of its formula."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    CPU_NATIVE,
    INTERPRETER,
    assert_close,
    backends_used,
    in_float64,
    like,
    on_backend,
    param,
    runnable,
    with_gradients,
)

import rlx_jax as rlx
from rlx_jax.bench.specs import DIFFERENTIABLE, SPECS
from rlx_jax.core.autodiff import WithResiduals
from rlx_jax.ir.equations import KernelPrimitive
from rlx_jax.ir.walk import walk


def scalar(f):
    """A loss that is curved even where `f` is linear, and whose cotangent is not constant."""

    def loss(*operands):
        y = f(*operands)
        return jnp.sum(jnp.sin(y) * np.cos(np.arange(y.size)).reshape(y.shape))

    return loss


def gradient(f):
    return lambda *operands: jax.grad(scalar(f), range(len(operands)))(*operands)


def stack(x, count=2):
    return jnp.stack([x * (1 + i / 2) + i for i in range(count)])


def directional(f):
    return lambda *operands: jax.jvp(f, operands, tuple(jnp.cos(3 * o) for o in operands))[1]


def flat(f):
    return lambda *operands: jnp.concatenate([g.ravel() for g in f(*operands)])


def over_data(f):
    return lambda x, *weights: jax.vmap(lambda x: f(x, *weights), 1)(jnp.moveaxis(stack(x), 0, 1))


def over_last_operand(f):
    return lambda *operands: jax.vmap(lambda last: f(*operands[:-1], last))(stack(operands[-1], 3))


def over_everything(f):
    return lambda *operands: jax.vmap(f)(*map(stack, operands))


def scanned(f):
    def run(x, *weights):
        return lax.scan(lambda carry, x: (carry + 1, f(x + carry, *weights)), x, stack(x))[1]

    return run


def branched(f):
    return lambda *o: lax.cond(o[0].sum() < 1e9, f, lambda *o: 2 * f(*o), *o)


def transposed_twice(f):
    def run(*operands):
        y, pull_back = jax.vjp(f, *operands)
        return jax.linear_transpose(pull_back, y)(operands)

    return run


TRANSFORMS = {
    "grad": gradient,
    "grad of the last operand": lambda f: jax.grad(scalar(f), -1),
    "jvp": directional,
    "linearize": lambda f: lambda *o: jax.linearize(f, *o)[1](*o),
    "hessian": lambda f: jax.hessian(scalar(f), -1),
    "forward over reverse": lambda f: directional(gradient(f)),
    "reverse over reverse": lambda f: gradient(flat(gradient(f))),
    "reverse over forward": lambda f: gradient(directional(f)),
    "third order": lambda f: gradient(directional(flat(gradient(f)))),
    "transposed twice": transposed_twice,
    "grad of vmap": lambda f: gradient(over_data(f)),
    "vmap of grad": lambda f: over_data(gradient(f)),
    "vmap of weights": lambda f: gradient(over_last_operand(f)),
    "nested vmap": lambda f: gradient(over_data(over_last_operand(over_everything(f)))),
    "second order under vmap": lambda f: gradient(over_last_operand(flat(gradient(over_data(f))))),
    "scan": lambda f: gradient(scanned(f)),
    "cond": lambda f: gradient(branched(f)),
    "checkpoint": lambda f: gradient(scanned(jax.checkpoint(f))),
    "hessian of checkpoint": lambda f: directional(gradient(jax.checkpoint(jax.jit(f)))),
}
# The rules are shared, so one kernel of each sort takes them all. The others take those that
# exercise their own code: what a backend is given, and whether the body differentiates.
FOR_EVERY_BACKEND = ("grad of the last operand", "vmap of weights")
FOR_EVERY_KERNEL = (*FOR_EVERY_BACKEND, "reverse over forward")
TAKE_THEM_ALL = ("rms_norm", "resize_nearest_2x")


def combinations():
    for kind, spec in DIFFERENTIABLE.items():
        natives = runnable(spec.kernel.backends())
        any_one = INTERPRETER if INTERPRETER in natives else "common"
        for name in TRANSFORMS if kind in TAKE_THEM_ALL else FOR_EVERY_KERNEL:
            # The default run has no interpreter, so one op takes every transform on the CPU too.
            others = [any_one] + [CPU_NATIVE] * (kind == "rms_norm")
            for backend in natives if name in FOR_EVERY_BACKEND else others:
                is_usual = name == "vmap of weights" and backend == any_one
                is_usual = kind == "rms_norm" or (is_usual and not spec.compiles_slowly)
                yield param(kind, name, backend, extended=not is_usual)


def small(kind):
    """Returns the op, its reference, and the operands of its small case."""
    return *SPECS[kind].functions("small"), SPECS[kind].cases["small"].operands()


@functools.cache
def expected(kind, name):
    _, reference, operands = small(kind)
    return in_float64(TRANSFORMS[name](reference), *operands)


@pytest.mark.parametrize(("kind", "name", "backend"), list(combinations()))
def test_transform(kind, name, backend):
    ours, _, operands = small(kind)
    with on_backend(backend):
        got = jax.jit(TRANSFORMS[name](ours))(*operands)
    assert_close(got, expected(kind, name), 5e-4 if "order" in name else 1e-4)


@pytest.mark.parametrize("kind", TAKE_THEM_ALL)
@pytest.mark.parametrize("disable_jit", [False, True])
def test_eager(kind, disable_jit):
    ours, reference, operands = small(kind)
    cotangent = like(jax.eval_shape(ours, *operands))
    with jax.disable_jit(disable_jit):
        got = with_gradients(ours)(cotangent, *operands)
    assert_close(got, in_float64(with_gradients(reference), cotangent, *operands))


@pytest.mark.parametrize("kind", [param(k, extended=k != "rms_norm") for k in DIFFERENTIABLE])
def test_strict_promotion_settings(kind):
    ours, reference = SPECS[kind].functions("small")
    operands = SPECS[kind].cases["small"].operands("bfloat16")
    args = like(jax.eval_shape(ours, *operands)), *operands
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = jax.jit(with_gradients(ours))(*args)
    tolerance = SPECS[kind].cases["small"].tolerances.get("bfloat16")
    assert_close(got, in_float64(with_gradients(reference), *args), tolerance)


@pytest.mark.parametrize("kind", [param(k, extended=k != "rms_norm") for k in DIFFERENTIABLE])
def test_symbolic_batch_goes_common(kind):
    ours, reference, operands = small(kind)
    batch = jax.export.symbolic_shape("b")
    symbolic = [
        jax.ShapeDtypeStruct((*batch, *o.shape[1:]), o.dtype) if o.ndim > 1 else o for o in operands
    ]
    cotangent = like(jax.eval_shape(ours, *operands))
    types = jax.eval_shape(ours, *symbolic), *symbolic
    report = rlx.explain(with_gradients(ours), *types, device="h100")
    assert {e.path for e in report} == {"common"}
    if "triton" in (kernel := SPECS[kind].kernel).backends():
        reasons = [e.reason for e in report if "triton" in kernel.backends(e.role)]
        assert {"symbolic" in r or "no Pallas Triton" in r for r in reasons} == {True}
    exported = jax.export.export(jax.jit(with_gradients(ours)), platforms=["cpu"])(*types)
    want = in_float64(with_gradients(reference), cotangent, *operands)
    assert_close(exported.call(cotangent, *operands), want)


@pytest.mark.parametrize(
    "kind", [k for k, spec in SPECS.items() if isinstance(spec.kernel.autodiff, WithResiduals)]
)
def test_saving_residuals_by_name_runs_the_forward_once(kind):
    ours, _, operands = small(kind)
    ours = jax.jit(ours)  # It is then traced only once.
    visits = walk(jax.make_jaxpr(ours)(*operands))
    (call,) = (v.eqn.params["call"] for v in visits if isinstance(v.eqn.primitive, KernelPrimitive))

    def forwards(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        f = gradient(jax.checkpoint(ours, policy=policy))
        return [role for role, _ in backends_used(f, *operands)].count("forward")

    # A backward that reads only the operands has no need of a second forward.
    unsaved = 2 if call.signature.residuals else 1
    assert (forwards(), forwards(f"{kind}_residuals")) == (unsaved, 1)


def test_only_linear_kernels_transpose():
    x = SPECS["resize_nearest_2x"].cases["small"].operands()[0]
    cotangent = like(jax.eval_shape(rlx.resize_nearest_2x, x))
    (got,) = jax.linear_transpose(rlx.resize_nearest_2x, x)(cotangent)
    assert_close(got, cotangent.reshape(4, 2, 2, 3, 2, 5).sum((2, 4)))
    with pytest.raises(TypeError, match="rms_norm is not linear"):
        jax.linear_transpose(rlx.rms_norm, x)(x)
