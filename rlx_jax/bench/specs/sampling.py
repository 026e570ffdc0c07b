"""The spec of `sample`.

A draw has no one right value, so these cases keep only the likeliest class. The frequencies of real
draws have tests of their own.
"""

import jax
from jax import Array

import rlx_jax as rlx
from rlx_jax.bench.case import Case
from rlx_jax.bench.formulas import AnyArray
from rlx_jax.bench.spec import Spec
from rlx_jax.bench.workload import Shape


def sample(key: Array, logits: AnyArray, *, top_p: float) -> AnyArray:
    """Returns the class that is drawn when `top_p` is 0."""
    return logits.argmax(-1)


def _greedy_case(shape: Shape) -> Case:
    return Case([shape], {"top_p": 0.0}, adapt=lambda f: lambda x: f(jax.random.key(0), x))


SPECS = [
    Spec(
        rlx.sample,
        reference=sample,
        cases={"small": _greedy_case((4, 3, 10)), "ragged": _greedy_case((13, 503))},
        random_case=lambda d: _greedy_case(d.rows()),
        is_differentiable=False,
    )
]
