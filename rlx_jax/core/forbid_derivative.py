"""An annotation on an array whose derivative would be wrong, which makes taking it an error."""

from typing import NoReturn

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def _refuse(primals: object, tangents: object, *, message: str) -> NoReturn:
    raise TypeError(message)


_primitive = Primitive("rlx_forbid_derivative")
_primitive.def_impl(lambda x, message: x)
_primitive.def_abstract_eval(lambda x, message: x)
mlir.register_lowering(_primitive, lambda ctx, x, message: [x])
batching.defvectorized(_primitive)
ad.primitive_jvps[_primitive] = _refuse


def forbid_derivative(x: Array, message: str) -> Array:
    """Returns `x` unchanged, but makes differentiating it raise a `TypeError` with this message."""
    return _primitive.bind(x, message=message)


def without_derivative(x: Array, name: str) -> Array:
    """Returns `x` unchanged, but makes differentiating it raise an error that names `name`."""
    return forbid_derivative(
        x,
        f"rewrite_for_backend removed the custom derivative of {name}, so its result cannot be "
        'differentiated. Rewrite the differentiated function, or add "custom_fn" to `supported`.',
    )
