"""The parts of JAX that we know only by a string. Each test fails if JAX renames its part."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import native_calls, normal, two_devices

import rlx_jax as rlx
from rlx_jax.ir import compat
from rlx_jax.ir.walk import user_line, walk
from rlx_jax.passes.marks import is_differentiated
from rlx_jax.passes.matcher.graph import has_plain_derivative, is_plain_call

X = normal(2, 4)


def equations(f, *args):
    return [visit.eqn for visit in walk(jax.make_jaxpr(f)(*args))]


@pytest.mark.parametrize("f", [jax.nn.softmax, jax.nn.logsumexp])
def test_the_custom_derivatives_of_softmax_and_logsumexp(f):
    with jax.softmax_custom_jvp(True):
        custom = [eqn for eqn in equations(f, X) if eqn.primitive.name == "custom_jvp_call"]
    # Before JAX 0.12, logsumexp has no custom derivative.
    assert custom or (f is jax.nn.logsumexp and jax.__version_info__ < (0, 12))
    assert all(map(has_plain_derivative, custom))


def test_a_jit_with_no_shardings():
    assert is_plain_call(equations(jax.jit(jnp.sin), X)[0])
    placed = jax.jit(jnp.sin, out_shardings=jax.NamedSharding(two_devices(), jax.P()))
    assert not is_plain_call(equations(placed, X)[0])


def test_autodiff_marks_its_equations():
    assert not any(map(is_differentiated, equations(jax.lax.sin, X)))
    assert all(map(is_differentiated, equations(lambda x: jax.jvp(jax.lax.sin, [x], [x]), X)))


def test_the_error_for_a_sharding_that_cannot_be_merged():
    with jax.set_mesh(two_devices()), pytest.raises(Exception, match="reshape") as raised:
        jax.eval_shape(jnp.ravel, jax.device_put(X, jax.P(None, "data")))
    assert raised.typename == "ShardingTypeError"


def test_the_frame_at_which_a_cached_trace_begins():
    call, inner, *_ = equations(lambda x: jax.nn.silu(x), normal(3, 7))
    assert __file__ in user_line(call)
    assert user_line(inner) is None


def test_the_version_of_cudnn():
    version = compat.cudnn_version()
    assert version is None or version >= (8, 0, 0)


def test_the_limit_on_shared_memory_for_mosaic_gpu():
    heads = [np.zeros((1, 256, 1, 64), "f2")] * 3
    if not compat.MOSAIC_GPU_HAS_MMA:
        pytest.skip("no kernel then takes much shared memory")
    with compat.mosaic_gpu_shared_memory(1024), pytest.raises(ValueError, match="shared memory"):
        native_calls("mosaic_gpu", rlx.dot_product_attention, *heads)
