"""A user's op as a `Kernel`, with adapters that call their functions as the core calls ours."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.sharding import AbstractMesh

from rlx_jax.core.autodiff import FromBody, WithResiduals
from rlx_jax.core.kernel import Attrs, Kernel
from rlx_jax.core.signature import Signature
from rlx_jax.ir.equations import Role
from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.ir.plain_tracing import trace_unchecked
from rlx_jax.ir.shapes import Shaped
from rlx_jax.lowering.common.numerics import retype
from rlx_jax.lowering.contract import Launch, LazyLowering, Lowering
from rlx_jax.policy.backends import BACKENDS
from rlx_jax.primitives.custom import results
from rlx_jax.primitives.custom.adoption import run_adopting

ShapeAndDtype = tuple[tuple[int, ...], np.dtype]
ForwardResult = list[Array] | tuple[list[Array], tuple[Array, ...]]
Function = Callable[..., Any]
"""One of the user's functions, whose arguments and results only they know."""


@dataclasses.dataclass(frozen=True)
class Native:
    """A custom op's implementation for one backend, to pass to `register_op` as `native`.

    Attributes:
        forward: `forward(*inputs, **attrs)` gives the outputs.
        backward: `backward(inputs, outputs, cotangents, **attrs)` gives a gradient for each input.
            Without one, the op's `vjp` or the derivative of its `common` is used.
        supports: `supports(target, *types, **attrs)` gives None, or the reason why this lowering
            cannot take the call. `target` has `platform`, `device_kind` and `compute_capability`.
    """

    forward: Function
    backward: Function | None = None
    supports: Callable[..., str | None] | None = None


@dataclasses.dataclass(frozen=True)
class Options:
    """Everything that is static in one call of a custom op."""

    items: tuple[tuple[str, tuple[type, str], object], ...]
    """The name, identity and value of each attribute. The identity is the value's type and text,
    since `1 == 1.0 == True` and `(0.0,) == (-0.0,)` would otherwise share a trace.
    """
    weak: tuple[bool, ...]
    """Which inputs are weakly typed, as Python numbers are. Lowerings are not told."""
    packed: ShapeAndDtype | None = None
    """The output's shape and dtype, if the caller gave them."""

    @property
    def attrs(self) -> dict[str, object]:
        return {name: value for name, _, value in self.items}

    def as_given(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        """Returns the inputs with the weak types that the caller gave them."""
        pairs = zip(inputs, self.weak, strict=True)
        return tuple(retype(x, x.dtype, weak=True) if weak else x for x, weak in pairs)

    def __repr__(self) -> str:
        return repr(self.attrs)


@dataclasses.dataclass(frozen=True, eq=False)
class CustomOp:
    """The arguments that `register_op` was given."""

    name: str
    num_inputs: int
    common: Function | None
    infer_shape: Function | None
    vjp: Function | None
    natives: dict[str, Native]
    caps: OpCaps

    def output_types(self, operands: Sequence[Shaped], options: Options) -> Any:
        """Returns the types of the op's outputs, as a pytree of `ShapeDtypeStruct`s."""
        types = tuple((operand.shape, operand.dtype) for operand in operands)
        return _output_types(self, types, options, jax.config.read("jax_enable_x64"))

    @property
    def saves_outputs(self) -> bool:
        """Whether the user gave a backward, which takes the outputs and so needs them saved."""
        return bool(self.vjp) or any(native.backward for native in self.natives.values())

    def run(self, what: str, f: Function, inputs: Sequence[Array], options: Options) -> list[Array]:
        """Calls one of the user's forwards, and returns its outputs checked and flattened."""
        expected = self.output_types(inputs, options)
        got = f(*options.as_given(inputs), **options.attrs)
        return results.outputs(f"{self.name}: {what}", got, expected)

    def pull_back(self, what: str, f: Function, *arguments: Any, options: Options) -> list[Array]:
        """Calls one of the user's backwards on `(*inputs, outputs, *cotangents)`."""
        inputs, (outputs, *cotangents) = arguments[: self.num_inputs], arguments[self.num_inputs :]
        tree = jax.tree.structure(self.output_types(inputs, options))
        inputs = options.as_given(inputs)
        gradients = f(inputs, tree.unflatten(outputs), tree.unflatten(cotangents), **options.attrs)
        return results.gradients(f"{self.name}: {what}", gradients, inputs)

    def with_residuals(self, outputs: list[Array]) -> ForwardResult:
        """Returns what a forward owes the core: the outputs, and them again if they are saved."""
        return (outputs, tuple(outputs)) if self.saves_outputs else outputs


@functools.lru_cache(maxsize=1024)
def _output_types(
    op: CustomOp, types: tuple[ShapeAndDtype, ...], options: Options, x64: bool
) -> Any:
    """Finds the output types from `out_shape`, from `infer_shape`, or else by tracing."""
    operands = [ShapeDtypeStruct(*t, weak_type=w) for t, w in zip(types, options.weak, strict=True)]
    if options.packed:
        return ShapeDtypeStruct(*options.packed)
    if op.infer_shape:
        return results.check_types(op.name, op.infer_shape(*operands, **options.attrs))
    f = op.common or next((native.forward for native in op.natives.values()), None)
    if f is None:
        return operands[0]  # Nothing can run it, and legalization will say so.
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        _, traced = trace_unchecked(lambda *inputs: f(*inputs, **options.attrs), *operands)
    return results.check_types(op.name, traced)


@dataclasses.dataclass(frozen=True)
class _Adapter:
    """Calls a user's `Native` as the core calls a `Lowering`."""

    op: CustomOp
    backend: str

    def unsupported_reason(
        self, launch: Launch, *types: ShapeDtypeStruct, options: Options
    ) -> str | None:
        supports = self.op.natives[self.backend].supports
        reason = supports(launch.target, *types, **options.attrs) if supports else None
        if not isinstance(reason, str | None) or reason == "":
            raise TypeError(
                f"{self.op.name}: the {self.backend} `supports` must return None, or the reason "
                f"why not as a string, but returned {reason!r}."
            )
        return reason

    def forward(self, launch: Launch, *inputs: Array, options: Options) -> ForwardResult:
        f = self._adopt(launch, self.op.natives[self.backend].forward)
        return self.op.with_residuals(
            self.op.run(f"the {self.backend} forward", f, inputs, options)
        )

    def backward(
        self, launch: Launch, *arguments: Array | tuple[Array, ...], options: Options
    ) -> list[Array]:
        backward = self.op.natives[self.backend].backward
        assert backward, "a native with no backward does not have that role"
        f = self._adopt(launch, backward)
        return self.op.pull_back(f"the {self.backend} backward", f, *arguments, options=options)

    def _adopt(self, launch: Launch, f: Function) -> Function:
        return lambda *args, **attrs: run_adopting(launch, self.backend, lambda: f(*args, **attrs))


def _lazy_lowering(op: CustomOp, backend: str) -> LazyLowering:
    adapter = _Adapter(op, backend)
    lowering = Lowering(
        adapter.forward,
        adapter.backward,
        unsupported_reason=adapter.unsupported_reason,
        dtypes=None,
    )
    has_backward = op.natives[backend].backward
    return LazyLowering(
        backend, lambda: lowering, ("forward", "backward") if has_backward else ("forward",)
    )


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CustomKernel(Kernel):
    """The kernel of a custom op, whose signature and types are worked out for each call."""

    op: CustomOp

    @property
    def caps(self) -> OpCaps:
        return self.op.caps

    def dimensions(self, operands: Sequence[Any], attrs: Attrs) -> Signature:
        """Returns a signature in which only an ELEMENTWISE op has axes that can be sharded.

        In any other op, an array of the first input's shape is placed as that input is.
        """
        options: Options = attrs["options"]
        outputs = jax.tree.leaves(self.op.output_types(operands, options))
        arrays = [*operands, *outputs]
        if OpCaps.ELEMENTWISE in self.caps and not options.packed:
            shape = results.elementwise_shape(self.op.name, operands, outputs)
            dims = [
                tuple(f"axis{a}*" if x.shape[a] == shape[a] else "1" for a in range(-x.ndim, 0))
                for x in arrays
            ]
        else:
            owners = [0 if x.shape == operands[0].shape else i for i, x in enumerate(arrays)]
            dims = [tuple(f"array{i}_{axis}" for axis in range(arrays[i].ndim)) for i in owners]
        produced = tuple(dims[len(operands) :])
        return Signature(tuple(dims[: len(operands)]), produced, produced * self.op.saves_outputs)

    def result_types(
        self, operands: Sequence[ShapeDtypeStruct], attrs: Attrs
    ) -> list[ShapeDtypeStruct]:
        outputs = jax.tree.leaves(self.op.output_types(operands, attrs["options"]))
        return outputs * (1 + self.op.saves_outputs)

    def missing_common(self, role: Role) -> str | None:
        op = self.op
        if op.common or (op.vjp and role != "forward"):
            return None
        given = f"rlx.register_op({op.name!r}, ..."
        if role != "forward":
            return f"{op.name} has no portable derivative. Register one with {given}, vjp=...)."
        return (
            f"{op.name} has lowerings for {list(op.natives) or 'no backend'}. Register one that "
            f"runs anywhere with {given}, common=...), or one for this backend with "
            "native={backend: rlx.Native(...)}."
        )

    def has_users_backward(self, attrs: Attrs) -> bool:
        return self.op.saves_outputs

    def check_differentiable(self) -> None:
        if not (self.op.common or self.op.saves_outputs):
            raise TypeError(
                f"The custom op {self.op.name!r} is being differentiated, but has no derivative. "
                "Give register_op a vjp= or a common=, or put the inputs in jax.lax.stop_gradient."
            )


def declare(op: CustomOp) -> CustomKernel:
    """Returns the kernel for `op`. Derivatives of every order follow its `vjp`, if it has one."""

    def forward(*inputs: Array, options: Options) -> ForwardResult:
        def plain(*inputs: Array) -> list[Array]:
            if op.common:
                return op.run("common", op.common, inputs, options)
            # With no common body, a derivative gets the outputs from a native.
            return jax.tree.leaves(kernel(*inputs, options=options))

        if op.vjp is None:
            return op.with_residuals(plain(*inputs))
        body = jax.custom_jvp(plain)
        body.defjvp(
            functools.partial(_transposed_vjp, body, functools.partial(backward, options=options))
        )
        return op.with_residuals(body(*inputs))

    def backward(*arguments: Array | Sequence[Array], options: Options) -> list[Array]:
        assert op.vjp
        return op.pull_back("vjp", op.vjp, *arguments, options=options)

    kernel = CustomKernel(
        OpKind.CUSTOM,
        "",
        forward=forward,
        autodiff=WithResiduals(backward) if op.vjp else FromBody(),
        natives=[_lazy_lowering(op, backend) for backend in BACKENDS if backend in op.natives],
        public_options=lambda options: {"options": repr(options.attrs)},
        alias=op.name,
        is_public=False,
        op=op,
    )
    return kernel


def _transposed_vjp(
    body: Function, backward: Function, inputs: Sequence[Array], tangents: Sequence[Array]
) -> tuple[list[Array], list[Array]]:
    """Returns the JVP that a user's VJP implies, by transposing it in its cotangents."""
    outputs = body(*inputs)
    zeros = [jnp.zeros_like(output) for output in outputs]
    _, transposed = jax.vjp(lambda cotangents: backward(*inputs, outputs, *cotangents), zeros)
    return outputs, transposed(list(tangents))[0]
