"""The kernel language's arithmetic, against NumPy and SciPy at each vector width."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from guarded import LAUNCH, every_width, needs_llvm, on_lanes
from jax import lax
from support import normal

from rlx_jax.lowering.llvm.elementwise import Formula, on_floats
from rlx_jax.lowering.llvm.language import spans
from rlx_jax.lowering.llvm.runtime.launch import launch_kernel, like

pytestmark = needs_llvm
SPECIAL = [np.inf, -np.inf, np.nan, 0.0, -0.0, 1.0, -1.0, 3e38, -3e38]


def _apply(program, x, *results, f):
    for _ in program.tasks(1):
        for span in spans(len(x)):
            for result, value in zip(results, f(x[span]), strict=True):
                result[span] = value


def generated(functions, x, dtype="float32"):
    formula = on_floats(lambda x: [f(x).astype("f4") for f in functions], 1)
    assert not formula.lacking
    types = [like(x, jnp.dtype(dtype))] * len(functions)
    return jax.jit(lambda x: launch_kernel(LAUNCH, _apply, [x], types, work=1, f=formula))(x)


FUNCTIONS = {
    lax.exp: np.exp,
    lax.expm1: np.expm1,
    lax.log: np.log,
    lax.log1p: np.log1p,
    lax.tanh: np.tanh,
    lax.logistic: scipy.special.expit,
    lax.erf: scipy.special.erf,
    lax.erfc: scipy.special.erfc,
    lax.sqrt: np.sqrt,
    lax.rsqrt: lambda x: 1 / np.sqrt(x),
}


@every_width
def test_functions_are_good_to_a_few_units_in_the_last_place(lanes):
    sizes = np.logspace(-30, 30, 2001)
    parts = np.linspace(-110, 110, 20001), np.linspace(-3, 3, 20001), sizes, -sizes, SPECIAL
    x = np.concatenate(parts).astype("f4")
    with on_lanes(lanes):
        results = generated(FUNCTIONS, x)
    with np.errstate(all="ignore"):
        for (f, exact), got in zip(FUNCTIONS.items(), results, strict=True):
            # Far out, erfc magnifies the rounding of x² by x².
            tolerance = 5e-6 if f is lax.erfc else 4e-7
            want = exact(x.astype("f8")).astype("f4")
            np.testing.assert_allclose(got, want, tolerance, 3e-38, err_msg=f.__name__)
    assert np.asarray(results[0])[-9:-4].tolist()[1::2] == [0, 1]


def test_the_other_steps_are_exactly_xlas():
    functions = [jnp.floor, jnp.ceil, jnp.sign, jnp.abs, jnp.negative, jnp.square, jax.nn.relu]
    functions += [
        lambda x: jnp.maximum(x, 0.5) + jnp.minimum(0.25, x),
        lambda x: jnp.maximum(0.5, x) + jnp.minimum(x, 0.25),
        lambda x: x**3,
        lambda x: x**-2,
        lambda x: ((x > 0) & (x <= 1)) | ~((x < 2) | (x >= 3)) | (x == -1),
        lambda x: x != x,
        lambda x: x.astype(bool),
        lambda x: abs(x.astype(jnp.int32) * 3 - 1),
        lambda x: jnp.sign(x.astype(jnp.int32)),
        lambda x: x.astype(jnp.bfloat16),
        lambda x: x.astype(jnp.float16),
    ]
    x = np.float32([*(3 * normal(50)), *SPECIAL])
    for index, (f, got) in enumerate(zip(functions, generated(functions, x), strict=True)):
        np.testing.assert_array_equal(got, f(jnp.asarray(x)).astype("f4"), f"function {index}")


@every_width
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_store_rounds_to_the_nearest_even(lanes, dtype):
    bits = np.arange(2**15 + 3, dtype=np.uint32) * 2**17 + 2**15
    x = np.concatenate([bits - 1, bits, bits + 1, bits + 2**16, bits + 2**12]).view("f4")
    x = np.where(abs(x) < 2e-38, 0, x).astype("f4")  # Subnormals are flushed.
    with on_lanes(lanes), np.errstate(all="ignore"):
        (got,) = generated([lambda x: x], x, dtype)
        np.testing.assert_array_equal(np.float32(got), np.float32(x.astype(got.dtype)))


def test_a_formula_names_what_cannot_be_generated():
    assert on_floats(lambda x: jnp.sin(x) + x**x, 1).lacking == ["pow", "sin"]
    assert Formula.of(functools.partial(jnp.asarray, dtype="i1"), "f4").lacking == ["int8"]
