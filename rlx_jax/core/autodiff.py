"""The ways in which a kernel can be differentiated. A `Kernel` names one as its `autodiff`.

Whichever it names, a native's backward takes the place of the common one where it can, and tangents
and higher derivatives come from the common body.
"""

import dataclasses

from rlx_jax.lowering.contract import Body


@dataclasses.dataclass(frozen=True)
class FromBody:
    """JAX differentiates the common body. The backward keeps the operands, and runs it again."""


@dataclasses.dataclass(frozen=True)
class Linear:
    """The kernel is linear in its one operand. It is its own tangent, and saves nothing."""

    transpose: Body
    """Takes the cotangents, and returns the operand's gradient."""


@dataclasses.dataclass(frozen=True)
class WithResiduals:
    """The kernel has a backward of its own, which reads the operands and any saved residuals."""

    backward: Body
    _: dataclasses.KW_ONLY
    reversible: Body | None = None
    """The body in a form that JAX can differentiate in reverse, for second derivatives. It is
    needed only if `forward` has a loop whose trip count depends on the data."""
    takes_wanted: bool = False
    """If set, `backward` gets `wanted=`, which marks the operands whose gradients are read."""
    has_exact_jvp: bool = False
    """Whether forward mode through `forward` and `backward` together is exact. If so, it takes the
    place of `reversible` in Hessian-vector products."""


@dataclasses.dataclass(frozen=True)
class AsPlainCode(WithResiduals):
    """A call that a pass made is differentiated as the plain code that it replaced.

    Checkpoint policies then see the matmul in it, and the gradient's program is the one that the
    user had. The call stays whole, and uses `backward`, if the user made it or if a native with
    both passes takes it on the default device.
    """


@dataclasses.dataclass(frozen=True)
class FromParts:
    """The body calls other kernels, each of which is dispatched and differentiated as usual."""


Autodiff = FromBody | Linear | WithResiduals | FromParts
