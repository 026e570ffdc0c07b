"""Runs a user's Pallas kernels with the settings that ours get."""

import importlib
from collections.abc import Callable
from typing import TypeVar

import jax
from jax.core import eval_jaxpr
from jax.extend.core import JaxprEqn

from rlx_jax.ir.compat import AnyJaxpr, has_pallas_triton, with_equations
from rlx_jax.ir.plain_tracing import trace_unchecked
from rlx_jax.ir.walk import with_bodies
from rlx_jax.lowering.contract import Launch

T = TypeVar("T")


def run_adopting(launch: Launch, backend: str, f: Callable[[], T]) -> T:
    """Returns `f()`, with the `pallas_call`s in that user's function set up as ours are.

    They are interpreted if the launch is, and go to Triton if that is the backend that they were
    registered for, whichever compiler JAX would choose for a GPU.
    """

    def adopt(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive.name != "pallas_call":
            return with_bodies(eqn, visit)
        params = dict(eqn.params, interpret=launch.interpret or eqn.params["interpret"])
        if backend == "triton" and has_pallas_triton() and not params["compiler_params"]:
            triton = importlib.import_module("jax.experimental.pallas.triton")
            params["compiler_params"] = triton.CompilerParams()
        return eqn.replace(params=params)

    def visit(jaxpr: AnyJaxpr) -> AnyJaxpr:
        return with_equations(jaxpr, map(adopt, jaxpr.eqns))

    closed, types = trace_unchecked(f)
    closed = visit(closed)
    return jax.tree.structure(types).unflatten(eval_jaxpr(closed.jaxpr, closed.consts))
