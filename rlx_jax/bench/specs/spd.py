"""The specs of the ops on positive-definite matrices, whose stock form is the plain `eigh`."""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

import rlx_jax as rlx
from rlx_jax.bench.case import LAYER_TOLERANCES, Case, normal
from rlx_jax.bench.formulas import AnyArray, namespace, widen
from rlx_jax.bench.spec import Spec
from rlx_jax.bench.workload import Function, Shape, Sizes, Workload, array_types

# References. Their derivatives are those of `eigh`, so they need distinct eigenvalues.


def _symmetric(x: AnyArray) -> AnyArray:
    return (x + x.mT) / 2


def _apply(f: Function, x: AnyArray) -> AnyArray:
    values, vectors = namespace(x).linalg.eigh(_symmetric(x))
    return vectors * f(values)[..., None, :] @ vectors.mT


def matrix_fn(x: AnyArray, kind: str) -> AnyArray:
    return _apply((lambda v: v**-0.5) if kind == "inv_sqrt" else getattr(namespace(x), kind), x)


def re_eig(x: AnyArray, *, epsilon: float = 1e-4) -> AnyArray:
    return _apply(lambda values: values.clip(min=epsilon), x)


def log_eig(x: AnyArray, *, epsilon: float = 1e-4) -> AnyArray:
    return _apply(lambda values: namespace(x).log(values.clip(min=epsilon)), x)


def bi_map(weight: AnyArray, x: AnyArray) -> AnyArray:
    return weight @ _symmetric(x) @ weight.mT


def batch_norm(x: AnyArray, mean: AnyArray, bias: AnyArray) -> AnyArray:
    return bi_map(matrix_fn(bias, "sqrt") @ matrix_fn(mean, "inv_sqrt"), x)


def _at_point(kind: str, p: AnyArray, x: AnyArray) -> AnyArray:
    return bi_map(matrix_fn(p, "sqrt"), matrix_fn(bi_map(matrix_fn(p, "inv_sqrt"), x), kind))


log_map, exp_map = (functools.partial(_at_point, kind) for kind in ("log", "exp"))


def parallel_transport(p: AnyArray, q: AnyArray, v: AnyArray) -> AnyArray:
    return bi_map(_at_point("sqrt", p, q) @ namespace(p).linalg.inv(_symmetric(p)), v)


def karcher_mean(x: AnyArray, weights: AnyArray | None = None, *, steps: int = 40) -> AnyArray:
    """Takes unit steps, which converge for matrices as near each other as those of the cases."""
    given = namespace(x).ones(x.shape[:-2], x.dtype) if weights is None else weights
    shares = (given / given.sum(-1, keepdims=True))[..., None, None]

    def step(_: object, mean: AnyArray) -> AnyArray:
        whitened = bi_map(matrix_fn(mean, "inv_sqrt")[..., None, :, :], x)
        mean_log = (matrix_fn(whitened, "log") * shares).sum(-3)
        # Near the mean this is about 0, where `eigh` has no derivative. The series has.
        series = term = namespace(x).eye(x.shape[-1], dtype=x.dtype)
        for order in (1, 2, 3):
            term = term @ mean_log / order
            series = series + term
        return bi_map(matrix_fn(mean, "sqrt"), series)

    mean = (x * shares).sum(-3)
    if namespace(x) is jnp:
        return lax.fori_loop(0, steps, step, mean)
    return functools.reduce(lambda mean, _: step(None, mean), range(steps), mean)


# Cases


def positive_definite(x: AnyArray) -> AnyArray:
    """Returns a well-conditioned matrix for any square one, so that tests may vary `x` freely."""
    identity = np.eye(x.shape[-1], dtype=x.dtype)[(None,) * (x.ndim - 2)]
    return (x[..., None, :] * x[..., None, :, :]).sum(-1) / (2 * x.shape[-1]) + identity / 2


def _case(shapes: Sequence[Shape], roles: str, **options: object) -> Case:
    """Returns a case. Each operand is p (positive definite), w (weights) or v (anything)."""
    prepare = {"p": positive_definite, "v": lambda x: x / 4, "w": lambda w: w * w + 1}

    def adapt(f: Function) -> Function:
        return lambda *given: f(*(prepare[r](widen(x)) for r, x in zip(roles, given, strict=True)))

    return Case(shapes, options, adapt=adapt, tolerances=LAYER_TOLERANCES)


def _workload(op: Function, stock: Function, roles: str, dtype: str, shape: Shape) -> Workload:
    def values() -> list[AnyArray]:
        drawn = [normal(*shape, seed=seed) for seed in range(len(roles))]
        matrices = (
            x @ x.mT / (2 * shape[-1]) + np.eye(shape[-1]) / 2 if role == "p" else x / shape[-1]
            for role, x in zip(roles, drawn, strict=True)
        )
        return [matrix.astype(jnp.dtype(dtype)) for matrix in matrices]

    def plain(*operands: AnyArray) -> AnyArray:
        return stock(*map(widen, operands))

    types = array_types(dtype, *[shape] * len(roles))
    return Workload(str(list(shape)), types, op, plain, values=values)


def _spec(op: Function, reference: Function, roles: str, **options: object) -> Spec:
    def case(shape: Shape, shared: Shape | None = None) -> Case:
        return _case([shared or shape, *[shape] * (len(roles) - 1)], roles, **options)

    ours, stock = (functools.partial(f, **options) for f in (op, reference))
    return Spec(
        op,
        reference=reference,
        cases={"small": case((4, 3, 3)), "ragged": case((2, 19, 7, 7), (19, 7, 7))},
        random_case=lambda d: case((d.size(), *[d.few() + 1] * 2)),
        workload=functools.partial(_workload, ours, stock, roles),
        sizes=Sizes.of_shapes((8, 4, 4), (256, 22, 22), (4096, 22, 22)),
        widens_result=True,
    )


def _with_cases(spec: Spec, **cases: Case) -> Spec:
    return dataclasses.replace(spec, cases={**spec.cases, **cases})


SPECS = [
    _spec(rlx.spd.re_eig, re_eig, "p", epsilon=0.8),
    _spec(rlx.spd.log_eig, log_eig, "p", epsilon=0.6),
    _with_cases(
        _spec(rlx.spd.matrix_fn, matrix_fn, "p", kind="inv_sqrt"),
        exp=_case([(9, 5, 5)], "v", kind="exp"),
    ),
    _with_cases(_spec(rlx.spd.bi_map, bi_map, "vp"), ragged=_case([(5, 7), (19, 7, 7)], "vp")),
    _spec(rlx.spd.batch_norm, batch_norm, "ppp"),
    _spec(rlx.spd.log_map, log_map, "pp"),
    _spec(rlx.spd.exp_map, exp_map, "pv"),
    _spec(rlx.spd.parallel_transport, parallel_transport, "ppv"),
    Spec(
        rlx.spd.karcher_mean,
        reference=karcher_mean,
        cases={
            "small": _case([(4, 3, 2, 2)], "p"),
            "ragged": _case([(2, 19, 5, 5), (2, 19)], "pw"),
        },
        random_case=lambda d: _case([(d.few(), d.size(), *[d.few() + 1] * 2)], "p"),
        # Six unit steps reach float32's precision on these matrices, so stock takes no more.
        workload=functools.partial(
            _workload, rlx.spd.karcher_mean, functools.partial(karcher_mean, steps=6), "p"
        ),
        sizes=Sizes.of_shapes((8, 4, 4), (256, 22, 22), (4096, 22, 22)),
        widens_result=True,
        compiles_slowly=True,
    ),
]
