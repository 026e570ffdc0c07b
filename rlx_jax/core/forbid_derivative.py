"""An annotation on the inputs of a function that has lost its custom derivative."""

from typing import NoReturn

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def _refuse(primals: object, tangents: object, *, name: str) -> NoReturn:
    raise TypeError(
        f"rewrite_for_backend removed the custom derivative of {name}, so its result cannot be "
        'differentiated. Rewrite the differentiated function, or add "custom_fn" to `supported`.'
    )


_primitive = Primitive("rlx_forbid_derivative")
_primitive.def_impl(lambda x, name: x)
_primitive.def_abstract_eval(lambda x, name: x)
mlir.register_lowering(_primitive, lambda ctx, x, name: [x])
batching.defvectorized(_primitive)
ad.primitive_jvps[_primitive] = _refuse


def without_derivative(x: Array, name: str) -> Array:
    """Returns `x` unchanged, but makes differentiating it raise an error that names `name`."""
    return _primitive.bind(x, name=name)
