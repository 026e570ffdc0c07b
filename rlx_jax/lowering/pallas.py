"""What the Pallas backends share."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.core import eval_jaxpr
from jax.experimental import pallas as pl
from jax.extend.core import JaxprEqn
from jax.sharding import ManualAxisType

from rlx_jax.ir.compat import AnyJaxpr, has_pallas_triton, with_equations
from rlx_jax.ir.plain_tracing import traced_plainly
from rlx_jax.ir.walk import with_bodies
from rlx_jax.lowering.contract import Launch


def unravel(index: Any, sizes: Sequence[int]) -> list[Any]:
    """The position of `index` in a grid whose last axis varies fastest."""
    position = []
    for size in reversed(sizes):
        position.append(lax.rem(index, size))
        index = lax.div(index, size)
    return position[::-1]


def call_with_optionals(
    launch: Launch,
    kernel: Callable[..., None],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    *,
    name: str,
    **options: Any,
) -> Any:
    """`pallas_call` for inputs and output types that are pytrees, in which None stays None.

    Block specifications, if any, follow the order of the leaves.
    """
    arrays, input_tree = jax.tree.flatten(list(inputs))
    types, output_tree = jax.tree.flatten(list(outputs))
    count = len(arrays) + len(types)

    def flat_kernel(*refs: Any) -> None:
        input_refs = jax.tree.unflatten(input_tree, refs[: len(arrays)])
        output_refs = jax.tree.unflatten(output_tree, refs[len(arrays) : count])
        kernel(*input_refs, *output_refs, *refs[count:])

    # Inside shard_map, Pallas insists on being told over which axes its outputs vary.
    plain = [
        jax.ShapeDtypeStruct(t.shape, t.dtype, manual_axis_type=ManualAxisType()) for t in types
    ]
    call = pl.pallas_call(flat_kernel, plain, name=name, interpret=launch.interpret, **options)
    return jax.tree.unflatten(output_tree, call(*arrays))


def adopted(launch: Launch, backend: str, f: Callable[[], Any]) -> Any:
    """`f()`, with the `pallas_call`s in a user's function set up as ours are.

    They are interpreted if the launch is, and go to Triton if that is the backend that they were
    registered for, whichever compiler JAX would choose for a GPU.
    """

    def adopt(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive.name != "pallas_call":
            return with_bodies(eqn, visit)
        params = dict(eqn.params, interpret=launch.interpret or eqn.params["interpret"])
        if backend == "triton" and has_pallas_triton() and not params["compiler_params"]:
            triton: Any = importlib.import_module("jax.experimental.pallas.triton")
            params["compiler_params"] = triton.CompilerParams()
        return eqn.replace(params=params)

    def visit(jaxpr: AnyJaxpr) -> AnyJaxpr:
        return with_equations(jaxpr, map(adopt, jaxpr.eqns))

    closed, types = traced_plainly(f)
    closed = visit(closed)
    return jax.tree.structure(types).unflatten(eval_jaxpr(closed.jaxpr, closed.consts))
