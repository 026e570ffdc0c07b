"""Running a user's Pallas kernels as ours are run."""

import importlib
from collections.abc import Callable
from typing import Any

import jax
from jax.core import eval_jaxpr
from jax.extend.core import JaxprEqn

from rlx_jax.ir.compat import AnyJaxpr, has_pallas_triton, with_equations
from rlx_jax.ir.plain_tracing import traced_plainly
from rlx_jax.ir.walk import with_bodies
from rlx_jax.lowering.contract import Launch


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
