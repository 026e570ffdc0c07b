"""Takes a gradient past the narrow dtype in which codes are stored.

JAX gives a cotangent the dtype of its array. One that passed through float4 or float8 codes would
be rounded to that dtype, which for most gradients means to 0. So traced codes are noted beside the
wide array from which they were cast, and the ops that read them take that one, which is equal.
"""

import weakref
from collections.abc import Callable

import numpy as np
from jax import Array
from jax.core import Tracer
from jax.interpreters import partial_eval

from rlx_jax.core.forbid_derivative import forbid_derivative

# The keys are ids, since tracers are not hashable. An entry goes when its codes do.
_wide: dict[int, Callable[[], Array | None]] = {}


def narrow(wide: Array, dtype: np.dtype) -> Array:
    """Casts codes to a dtype that holds them exactly, in a way that `widest` can undo."""
    codes = wide.astype(dtype)
    if isinstance(codes, Tracer) and codes is not wide:
        # A jaxpr that is being built keeps its tracers alive, and they it. A strong reference to
        # one of them would keep the codes, and so this entry, for ever.
        is_staged = isinstance(codes, partial_eval.DynamicJaxprTracer)
        _wide[id(codes)] = weakref.ref(wide) if is_staged else lambda: wide
        weakref.finalize(codes, _wide.pop, id(codes))
    return codes


def widest(op: str, name: str, codes: Array) -> Array:
    """Returns the codes in a form that carries a gradient, or that raises if it is given one."""
    if (wide := _wide.get(id(codes), lambda: None)()) is not None:
        return wide
    if codes.dtype.itemsize > 1 or not isinstance(codes, Tracer):
        return codes
    return forbid_derivative(
        codes,
        f"{op}: {name} of dtype {codes.dtype} can be differentiated only if they come straight "
        "from scaled_quantize, since their gradient would be rounded to that dtype. Give "
        "scaled_quantize dtype=jnp.float32, or freeze them with jax.lax.stop_gradient.",
    )
