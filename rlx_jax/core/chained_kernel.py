"""The variant of a kernel that carries a prologue or an epilogue. Only the passes call one.

Any kernel that `absorbs` ELEMENTWISE steps gets this variant, with all its natives, for nothing.
`lowering/common/chained.py` says how it is computed.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jax import Array

from rlx_jax.core.autodiff import WithResiduals
from rlx_jax.core.call import Mask
from rlx_jax.core.kernel import Attrs, Kernel
from rlx_jax.core.signature import Dims, Signature
from rlx_jax.ir.shapes import Shaped
from rlx_jax.lowering.common import chained
from rlx_jax.lowering.common.chained import Host, Parts
from rlx_jax.lowering.contract import LazyLowering


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ChainedKernel(Kernel):
    """Takes its host's attributes, and a `Chain` as `prologue`, as `epilogue`, or as both."""

    host: Kernel
    traits: Host

    def dimensions(self, operands: Sequence[Shaped | None], attrs: Attrs) -> Signature:
        parts = Parts.of(operands, attrs)
        own = self.host.dimensions(parts.operands, parts.attrs)
        frames: dict[str, Dims] = {"prologue": own.operands[0], "epilogue": own.outputs[0]}
        sides = [
            frames[end][-1:] if side.ndim == 1 else frames[end]
            for end in parts.chains
            for side in parts.sides[end]
        ]
        saved = own.outputs[: self.traits.saves_output(parts.chains.get("epilogue"))]
        return Signature((*own.operands, *sides), own.outputs, own.residuals + saved)

    def differentiable_operands(self, given: Mask, attrs: Attrs) -> Mask:
        parts = Parts.of(given, attrs)
        own = [True] * sum(parts.operands)
        if prologue := parts.chains.get("prologue"):
            own[0], *sides = prologue.differentiable_inputs
            own += sides
        if epilogue := parts.chains.get("epilogue"):
            reaches_kernel, *sides = epilogue.differentiable_inputs
            own = [on and reaches_kernel for on in own] + sides
        return tuple(own)


def chained_variant(host: Kernel, operands: Sequence[Shaped | None], attrs: Attrs) -> ChainedKernel:
    """Returns the variant of `host` for a call with these operands and attributes."""
    parts = Parts.of(operands, attrs)
    own = host.dimensions(parts.operands, parts.attrs)
    return _variant(host, bool(own.residuals))


@functools.cache
def _variant(host: Kernel, has_residuals: bool) -> ChainedKernel:
    autodiff, traits = host.autodiff, Host(has_residuals, host.recompute)
    if not isinstance(autodiff, WithResiduals) or autodiff.reversible:
        raise TypeError(
            f"A kernel that absorbs ELEMENTWISE steps needs a plain WithResiduals(backward), but "
            f"{host.name} has {autodiff}. Give it one, or leave `absorbs` out."
        )

    def backward(*inputs: Any, wanted: Mask, **attrs: Any) -> tuple[Array | None, ...]:
        return chained.backward(traits, autodiff.backward, (), wanted, *inputs, **attrs)

    def decomposed(*operands: Array | None, **attrs: Any) -> Array | tuple[Array, ...]:
        """Calls the host itself between the chains, as the program did before it was fused."""
        return chained.forward(Host(False, host.forward), host, (), *operands, **attrs)

    def public_options(**attrs: Any) -> Mapping[str, object]:
        chains = {end: repr(attrs.pop(end)) for end in ("prologue", "epilogue") if end in attrs}
        return {**host.public_options(**attrs), **chains}

    def load_with_chains(native: LazyLowering) -> LazyLowering:
        return dataclasses.replace(native, load=lambda: chained.with_chains(traits, native.load()))

    return ChainedKernel(
        host.kind,
        host.signature,
        forward=functools.partial(chained.forward, traits, host.forward, ()),
        autodiff=dataclasses.replace(autodiff, backward=backward, takes_wanted=True),
        natives=tuple(map(load_with_chains, host.natives)),
        absorbs=host.absorbs,
        public_options=public_options,
        alias=host.alias,
        is_public=False,
        backward_kinds=host.backward_kinds,
        decomposed=decomposed,
        host=host,
        traits=traits,
    )
