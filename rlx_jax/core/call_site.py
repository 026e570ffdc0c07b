"""Decides which lowering a call gets. `explain` and the real lowering both ask here, so
they agree.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jax.core import ShapedArray

from rlx_jax.core.call import Call
from rlx_jax.core.sharding import Placement
from rlx_jax.core.signature import is_parallel, named_sizes
from rlx_jax.core.tuning_key import tuning_key
from rlx_jax.ir.kinds import OpKind
from rlx_jax.ir.shapes import is_static
from rlx_jax.ir.walk import Node
from rlx_jax.lowering.contract import Launch, Question
from rlx_jax.policy import measurements
from rlx_jax.policy.backends import BACKENDS, Backend
from rlx_jax.policy.choice import COMMON, Choice, Unsupported, choose
from rlx_jax.policy.config import policy_for
from rlx_jax.policy.errors import LegalizeError
from rlx_jax.policy.targets import Target


@dataclasses.dataclass
class CallSite:
    """A call with the types of its inputs and outputs. It is the policy's `Request`."""

    call: Call
    avals_in: Sequence[ShapedArray]
    avals_out: Sequence[ShapedArray]
    device_count: int
    exporting: bool = False

    def __post_init__(self) -> None:
        self.placement = Placement.of(self.call, self.avals_in)
        self.exporting |= self.call.scope.exportable

    def select(self, target: Target) -> Choice | Unsupported:
        """Returns the lowering that the call gets on `target`, or why none can run it."""
        call, kernel = self.call, self.call.kernel
        if call.role == "tangent" or len(call.derivatives) > 1:
            choice = Choice(COMMON, "tangents and higher derivatives use the common body", target)
            fix = kernel.missing_common("tangent")
            return Unsupported(choice.reason, fix) if fix else choice
        if kernel.is_composite:
            return Choice(COMMON, "its parts are dispatched as kernels of their own", target)
        # The natives that may lack this pass are this device's, or if it has none, the others'.
        here = {name for name in kernel.backends() if self._runs_on(name, target)}
        natives = here or set(kernel.backends())
        lacks_role = bool(natives) and natives.isdisjoint(self.backends)
        if lacks_role and kernel.kind != OpKind.CUSTOM:
            return Choice(COMMON, f"it has no native {call.role}, as XLA's is as fast", target)
        kinds, policy = self._kinds, policy_for(call.scope.config, *self._kinds)
        # A custom op with no common body has nothing to fall back on, so the policy has no say.
        if fix := kernel.missing_common(call.role):
            choice = choose(self, "prefer_native", target, call.scope)
            is_native = isinstance(choice, Choice) and choice.backend != COMMON
            return choice if is_native else Unsupported(choice.reason, fix)
        choice = self._tuned_choice(target) or choose(self, policy, target, call.scope)
        if isinstance(choice, Unsupported):
            # Plain code would have run, so a call that a pass made is refused only if the user
            # forced its kind by name.
            unasked = call.scope.implicit and call.scope.config.force_native.isdisjoint(kinds)
            left_out = self.backends != kernel.backends()  # A native lacks this pass.
            return Choice(COMMON, choice.reason, target) if unasked or left_out else choice
        return choice if choice.backend == COMMON or self.is_empty else self._with_note(choice)

    def _runs_on(self, backend: str, target: Target) -> bool:
        interpreted = self.call.scope.interpret if target.platform == "cpu" else None
        return (
            backend == interpreted if interpreted else BACKENDS[backend].platform == target.platform
        )

    @property
    def _kinds(self) -> tuple[OpKind, ...]:
        """The kinds whose override applies to the call, the most specific first."""
        kernel = self.call.kernel
        return *(kernel.backward_kinds if self.call.role == "backward" else ()), kernel.kind

    @property
    def is_tunable(self) -> bool:
        """Whether the policy is free to choose between the common body and a native."""
        call, scope = self.call, self.call.scope
        is_first_order = call.role != "tangent" and len(call.derivatives) < 2
        has_both = is_first_order and self.backends and not call.kernel.missing_common(call.role)
        is_free = policy_for(scope.config, *self._kinds) == "prefer_native" and not scope.interpret
        is_plain = all(
            is_static(aval) and not jnp.issubdtype(aval.dtype, jax.dtypes.extended)
            for aval in self.avals_in
        )
        is_local = not self.placement.obstacle(self.device_count) and not self.is_empty
        return bool(has_both) and is_free and is_plain and is_local and not self.exporting

    @property
    def key(self) -> str:
        """The text under which a tuning file keeps the call's timing."""
        dtypes = (aval.dtype for aval in self.avals_in)
        return tuning_key(self.call, list(map(ShapeDtypeStruct, self._shard_shapes()[0], dtypes)))

    def can_take(self, backend: Backend, target: Target) -> bool:
        """Returns whether a backend is able to run the call, however slowly."""
        is_offered = backend.name in self.backends and self.call.scope.only in (None, backend.name)
        is_here = is_offered and backend.platform == target.platform
        return is_here and not (
            backend.unsupported_reason(target) or self.unsupported_reason(backend, target)
        )

    def _tuned_choice(self, target: Target) -> Choice | None:
        """Returns the choice that `tune` stored for this call, if that can still run it."""
        if not (measurements.has_any() and self.is_tunable):
            return None
        found = measurements.lookup(target, self.key)
        if not found or found.backend == COMMON:
            return found and Choice(COMMON, str(found), target)
        if found.backend not in BACKENDS or not self.can_take(BACKENDS[found.backend], target):
            return None
        # Sizes that the native does not offer could take it outside its arrays.
        offered = self.call.kernel.lowering(found.backend).configs
        if found.config.sizes and found.config not in offered:
            reason = f"{found}; it no longer offers those sizes, so it has its default ones"
            return Choice(found.backend, reason, target)
        return Choice(found.backend, str(found), target, config=found.config)

    def _with_note(self, choice: Choice) -> Choice:
        note = self._ask(self.call.kernel.lowering(choice.backend).note, choice.target)
        return dataclasses.replace(choice, reason=f"{choice.reason}; {note}") if note else choice

    @property
    def backends(self) -> list[str]:
        """The backends that have a native for the call's role, best first."""
        return self.call.kernel.backends(self.call.role)

    @property
    def is_empty(self) -> bool:
        """Whether the batch is empty, so that every output is empty or a sum of nothing."""
        sizes = named_sizes(self.placement.inputs, (aval.shape for aval in self.avals_in))
        return any(is_parallel(dim) and size == 0 for dim, size in sizes)

    def launch(self, target: Target, interpret: bool = False) -> Launch:
        """Returns what a native is told about the circumstances of this call."""
        call = self.call
        wanted = call.operands(call.derivatives[0].wrt) if call.derivatives else ()
        training = call.returns_residuals or bool(call.derivatives)
        wanted = tuple(map(bool, wanted))
        return Launch(target, interpret, training, wanted, call.precision, source=call.source)

    def unsupported_reason(self, backend: Backend, target: Target) -> str | None:
        """Returns why a backend's native cannot run the call, if it cannot.

        The limits that all natives share are checked here, so that no native has to repeat them.
        """
        avals = [*self.avals_in, *self.avals_out]
        if not all(map(is_static, avals)):
            return "the shapes are symbolic"
        if self.exporting and backend.in_process:
            return "its code exists only in this process, so jax.export cannot take it"
        is_partitioned = backend.partitions and self.call.scope.only == backend.name
        if not is_partitioned and (obstacle := self.placement.obstacle(self.device_count)):
            return obstacle
        try:
            native = self.call.kernel.lowering(backend.name)
        except ImportError as error:
            return f"cannot be imported ({error})"
        # Any other integer operand is an index or a mask, whose dtype the public function fixes.
        floats = [aval.dtype for aval in avals if jnp.issubdtype(aval.dtype, jnp.inexact)]
        for dtype in (avals[0].dtype, *floats):
            if native.dtypes and dtype.name not in native.dtypes:
                return f"takes {', '.join(native.dtypes)}, not {dtype.name}"
        sizes = [math.prod(shape) for shapes in self._shard_shapes() for shape in shapes]
        if backend.element_limit and max(sizes) >= backend.element_limit:
            return f"an array of {max(sizes):,} elements is too large for 32-bit offsets"
        mapped = math.prod(self._shard_shapes()[1][0][: len(self.call.vmaps)])
        if backend.mapped_limit and mapped > backend.mapped_limit:
            return f"takes a vmap of up to {backend.mapped_limit:,}, not {mapped:,}"
        if self.is_empty:
            return None
        if 0 in sizes:
            return "an axis that the kernel works along is empty"
        return self._ask(native.unsupported_reason, target)

    def slower_reason(self, backend: Backend, target: Target) -> str | None:
        """Returns why `prefer_native` should pass over a native that could run the call."""
        if self.exporting and not backend.exportable:
            return "its kernels have no stable serialised form for jax.export"
        question = self.call.kernel.lowering(backend.name).slower_reason
        return None if self.is_empty else self._ask(question, target)

    def _shard_shapes(self) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
        """Returns the shapes of the inputs and of the outputs on one device."""
        place = self.placement
        inputs, outputs = (
            [place.shard_shape(dims, aval.shape) for dims, aval in zip(*side, strict=True)]
            for side in ((place.inputs, self.avals_in), (place.outputs, self.avals_out))
        )
        return inputs, outputs

    def _ask(self, question: Question, target: Target) -> str | None:
        """Puts a question to a native, about the operands as one device's kernel sees them."""
        call = self.call
        inputs, outputs = self._shard_shapes()
        shapes = call.shapes_inside_vmaps(inputs)[: sum(call.given_operands)]
        # Its only input is the cotangent, but its gradient has the operand's shape.
        if call.kernel.is_linear and call.role == "backward":
            shapes = [outputs[0][len(call.vmaps) :]]
        dtypes = (aval.dtype for aval in self.avals_in)
        operands = call.operands(map(ShapeDtypeStruct, shapes, dtypes))
        return question(self.launch(target), *operands, **call.attrs)


def unsupported_error(refused: Sequence[tuple[Node, OpKind, Unsupported]]) -> LegalizeError:
    """Returns the error for calls that need a native, where none can run."""
    forced = "Use prefer_native and no implementation=, or list these kinds in force_common."
    fixes = dict.fromkeys(why.fix or forced for _, _, why in refused)
    message = [
        "force_native or implementation= asks for a native kernel, but none can run:"
        if forced in fixes
        else "No lowering can run these calls:",
        *(f"  {kind} ({node}): {why.reason}" for node, kind, why in refused),
        *fixes,
    ]
    return LegalizeError("\n".join(message), [(node, kind) for node, kind, _ in refused])
