"""A kernel with a chain before it (a prologue) or after it (an epilogue), on any backend.

It computes `epilogue(kernel(prologue(x, *sides), *others), *sides)`. Its operands are the kernel's
own, then the prologue's side inputs, then the epilogue's. A native runs the chains that its
`Inlining` allows, and XLA runs the others around it. The choice is made apart for the forward and
the backward, which is sound because the residuals are the same either way.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from rlx_jax.ir.shapes import Shaped
from rlx_jax.lowering.common.chains import Attached, Chain
from rlx_jax.lowering.contract import Body, Inlining, Launch, Lowering, Question

T = TypeVar("T", bound=Shaped)
_ENDS = ("prologue", "epilogue")


@dataclasses.dataclass(frozen=True)
class Host:
    """What the chains must know of the kernel that carries them."""

    has_residuals: bool
    recompute: Body | None
    """See `Kernel.recompute`."""

    def saves_output(self, epilogue: Chain | None) -> bool:
        """Returns whether the kernel's own output becomes a last residual."""
        return bool(epilogue and not self.recompute and epilogue.gradient_reads_input)


@dataclasses.dataclass(frozen=True)
class Parts(Generic[T]):
    """A call's operands and attributes, divided between the kernel and its chains."""

    operands: list[Any]
    """The kernel's own. An absent one is None."""
    attrs: dict[str, Any]
    chains: dict[str, Chain]
    """By "prologue" and "epilogue", for those that the call has."""
    sides: dict[str, list[T]]

    @classmethod
    def of(cls, operands: Sequence[Any], attrs: dict[str, Any]) -> "Parts[Any]":
        chains: dict[str, Chain] = {end: attrs[end] for end in _ENDS if attrs.get(end)}
        own, sides = list(operands), {}
        for end in reversed(chains):
            split = len(own) - chains[end].side_count
            own, sides[end] = own[:split], own[split:]
        return cls(own, {n: value for n, value in attrs.items() if n not in _ENDS}, chains, sides)


def _attach(parts: Parts[Array], ends: Sequence[str]) -> dict[str, Attached]:
    return {end: Attached(parts.chains[end], parts.sides[end]) for end in ends}


def _first(outputs: Any) -> Array:
    return outputs[0] if isinstance(outputs, tuple) else outputs


def forward(host: Host, run: Body, inlined: Sequence[str], /, *operands: Any, **attrs: Any) -> Any:
    """Runs the kernel's forward `run`, which takes the `inlined` ends, and the other chains."""
    parts = Parts.of(operands, attrs)
    x, *others = parts.operands
    if (prologue := parts.chains.get("prologue")) and "prologue" not in inlined:
        x = prologue(x, *parts.sides["prologue"])
    result = run(x, *others, **parts.attrs, **_attach(parts, inlined))
    epilogue = parts.chains.get("epilogue")
    if not epilogue or "epilogue" in inlined:
        return result
    outputs, residuals = result if host.has_residuals else (result, ())
    y = epilogue(_first(outputs), *parts.sides["epilogue"])
    residuals = (*residuals, *[_first(outputs)] * host.saves_output(epilogue))
    outputs = (y, *outputs[1:]) if isinstance(outputs, tuple) else y
    return (outputs, residuals) if host.has_residuals or residuals else outputs


def _vjp(
    chain: Chain, inputs: Sequence[Array], wanted: Sequence[bool]
) -> tuple[Array, Callable[[Array], list[Array | None]]]:
    """Differentiates a chain for its wanted inputs alone. A custom op may have no other way."""

    def run(varied: dict[int, Array]) -> Array:
        return chain(*(varied.get(index, array) for index, array in enumerate(inputs)))

    result, pull_back = jax.vjp(run, {i: array for i, array in enumerate(inputs) if wanted[i]})
    return result, lambda cotangent: list(map(pull_back(cotangent)[0].get, range(len(inputs))))


def backward(
    host: Host,
    run: Body,
    inlined: Sequence[str],
    wanted: Sequence[bool],
    /,
    *inputs: Any,
    **attrs: Any,
) -> tuple[Array | None, ...]:
    """Runs the kernel's backward `run` likewise. `wanted` has a flag for each operand."""
    parts, rest = Parts.of(inputs[: len(wanted)], attrs), list(inputs[len(wanted) :])
    flags = Parts.of(wanted, attrs)
    (x, *others), prologue = parts.operands, parts.chains.get("prologue")
    epilogue = parts.chains.get("epilogue")
    residuals = list(rest.pop(0)) if host.has_residuals or host.saves_output(epilogue) else []
    gradients: dict[str, Sequence[Array | None]] = {
        end: [None] * chain.side_count for end, chain in parts.chains.items()
    }
    before = [flags.operands[0], *flags.sides.get("prologue", ())]
    needs_kernel = any(before) or any(flags.operands)
    argument, pull_back = x, None
    if prologue:
        argument, pull_back = _vjp(prologue, [x, *parts.sides["prologue"]], before)
    if epilogue and "epilogue" not in inlined:
        # XLA forms the kernel's output again in the very loop that differentiates the chain.
        if host.recompute:
            y = host.recompute(argument, *others, tuple(residuals), **parts.attrs)
        elif host.saves_output(epilogue):
            y = residuals.pop()
        else:
            y = jnp.zeros_like(rest[0])  # The chain's gradient does not read it.
        operands = [y.astype(epilogue.input_dtypes[0]), *parts.sides["epilogue"]]
        _, after = _vjp(epilogue, operands, [needs_kernel, *flags.sides["epilogue"]])
        rest[0], *gradients["epilogue"] = after(rest[0])
    own: list[Array | None] = [None] * len(parts.operands)
    if needs_kernel or "epilogue" in inlined:
        first = x if "prologue" in inlined else argument
        saved = [tuple(residuals)] if residuals else []
        own = list(run(first, *others, *saved, *rest, **parts.attrs, **_attach(parts, inlined)))
        for end in reversed(inlined):
            split = len(own) - parts.chains[end].side_count
            own, gradients[end] = own[:split], own[split:]
    if pull_back and any(before) and "prologue" not in inlined:
        assert own[0] is not None, "the kernel was asked for this gradient"
        own[0], *gradients["prologue"] = pull_back(own[0].astype(argument.dtype))
    return *own, *(gradient for end in parts.chains for gradient in gradients[end])


def _obstacle(inlining: Inlining, parts: Parts[Any], end: str, is_backward: bool) -> str | None:
    """Returns why a native cannot run one of the chains inside its kernel, if it cannot."""
    allowed = inlining.backward_sides if is_backward else inlining.sides
    if allowed is None or (end == "prologue" and not inlining.takes_prologue):
        return "the kernel takes none"
    needs = parts.chains[end].needs(gradient=is_backward)
    if end == "prologue":  # Its result is not saved, so a backward forms that again too.
        needs |= parts.chains[end].needs()
    if lacking := sorted(needs - inlining.steps):
        return f"the kernel has no {', '.join(lacking)}"
    if any(("vector" if side.ndim == 1 else "full") not in allowed for side in parts.sides[end]):
        return "the kernel cannot read its side inputs"
    return None


def with_chains(host: Host, native: Lowering) -> Lowering:
    """Returns the lowering that runs a kernel's `native` with chains."""

    def is_free(end: str, parts: Parts[Any], is_backward: bool) -> bool:
        """A gradient that needs nothing saved is best left to XLA, which may not even store it."""
        is_unsaved = not host.recompute and not host.saves_output(parts.chains[end])
        return is_backward and end == "epilogue" and is_unsaved

    def inlined(parts: Parts[Any], is_backward: bool) -> list[str]:
        return [
            end
            for end in parts.chains
            if native.inlining
            and not is_free(end, parts, is_backward)
            and not _obstacle(native.inlining, parts, end, is_backward)
        ]

    def run_forward(launch: Launch, *operands: Any, **attrs: Any) -> Any:
        assert native.forward
        ends = inlined(Parts.of(operands, attrs), False)
        return forward(host, functools.partial(native.forward, launch), ends, *operands, **attrs)

    def run_backward(launch: Launch, *inputs: Any, **attrs: Any) -> tuple[Array | None, ...]:
        assert native.backward
        ends = inlined(Parts.of(inputs[: len(launch.wanted)], attrs), True)
        wanted = Parts.of(launch.wanted, attrs)
        # The gradients of a prologue's side inputs pass through that of the kernel's first operand.
        first = wanted.operands[0] or any(wanted.sides.get("prologue", ()))
        flags = first, *wanted.operands[1:], *(on for end in ends for on in wanted.sides[end])
        run = functools.partial(native.backward, dataclasses.replace(launch, wanted=flags))
        return backward(host, run, ends, launch.wanted, *inputs, **attrs)

    def about_the_kernel(question: Question) -> Question:
        def ask(launch: Launch, *operands: ShapeDtypeStruct | None, **attrs: Any) -> str | None:
            parts = Parts.of(operands, attrs)
            x, *others = parts.operands
            if prologue := parts.chains.get("prologue"):
                x = ShapeDtypeStruct(x.shape, prologue.dtype)
            ends = _attach(
                parts, inlined(parts, bool(launch.wanted))
            )  # It may care that it has one.
            return question(launch, x, *others, **parts.attrs, **ends)

        return ask

    def note(launch: Launch, *operands: ShapeDtypeStruct | None, **attrs: Any) -> str | None:
        parts, is_backward = Parts.of(operands, attrs), bool(launch.wanted)
        verb = "differentiates" if is_backward else "runs"
        notes = [
            f"XLA {verb} the {end}, as {why}"
            for end in parts.chains
            if native.inlining and not is_free(end, parts, is_backward)
            if (why := _obstacle(native.inlining, parts, end, is_backward))
        ]
        own = about_the_kernel(native.note)(launch, *operands, **attrs)
        return "; ".join(filter(None, [own, *notes])) or None

    return dataclasses.replace(
        native,
        forward=run_forward,
        backward=run_backward,
        unsupported_reason=about_the_kernel(native.unsupported_reason),
        slower_reason=about_the_kernel(native.slower_reason),
        note=note,
    )
