"""Turns a `Kernel` into JAX primitives that work under every transform.

A kernel has three primitives: forward, tangent and backward. The forward's JVP binds the tangent,
and tangent and backward transpose to each other. Unlike `custom_vjp`, that keeps forward mode and
every higher order. A rule only records a step in the `Call`, and the arithmetic is built once, at
lowering, when the device is known. Only a composite is differentiated as its parts.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import ad, batching, mlir, partial_eval

from rlx_jax.core import emit
from rlx_jax.core.autodiff import AsPlainCode
from rlx_jax.core.call import Call, Derivative, Mask, merge, select
from rlx_jax.core.call_site import CallSite
from rlx_jax.core.checkpointing import split_matmul
from rlx_jax.core.sharding import shard_like, vary_together
from rlx_jax.core.signature import has_batch
from rlx_jax.ir.equations import KernelPrimitive, Role
from rlx_jax.lowering.contract import Source
from rlx_jax.policy.choice import Choice
from rlx_jax.policy.config import current_scope
from rlx_jax.policy.targets import expected_target

if TYPE_CHECKING:
    from rlx_jax.core.kernel import Kernel


T = TypeVar("T")
Tangent = Array | ad.Zero
"""A tangent or a cotangent, as JAX passes it to a rule: zeros are symbolic."""


def create(kernel: "Kernel") -> dict[Role, KernelPrimitive]:
    """Returns a kernel's three primitives, with all their rules registered."""
    return {role: _create_primitive(kernel, role) for role in get_args(Role)}


def _create_primitive(kernel: "Kernel", role: Role) -> KernelPrimitive:
    primitive = KernelPrimitive(kernel.kind, role, lambda: kernel.caps)
    primitive.def_impl(_run_eagerly)
    primitive.def_abstract_eval(emit.abstract_eval)
    ad.primitive_jvps[primitive] = _forward_jvp if role == "forward" else _derivative_jvp
    ad.primitive_transposes[primitive] = _transpose
    batching.fancy_primitive_batchers[primitive] = _batch
    # Where such a kernel stays whole in a derivative, checkpoint policies must see its matmul.
    if role == "forward" and isinstance(kernel.autodiff, AsPlainCode):
        partial_eval.partial_eval_jaxpr_custom_rules[primitive] = split_matmul
    mlir.register_lowering(primitive, functools.partial(emit.lower, "other"))
    for platform in ("cpu", "cuda", "rocm", "tpu"):
        mlir.register_lowering(primitive, functools.partial(emit.lower, platform), platform)
    return primitive


def apply(
    kernel: "Kernel",
    operands: Sequence[Array | None],
    attrs: dict[str, object],
    source: Source | None = None,
) -> Array | tuple[Array, ...]:
    """Describes a call under the current policy, mesh and precision, and makes it."""
    arrays = vary_together([operand for operand in operands if operand is not None])
    signature = kernel.dimensions(operands, attrs)
    first = signature.operands[0]
    call = Call(
        kernel,
        tuple(sorted(attrs.items())),
        given_operands=tuple(operand is not None for operand in operands),
        signature=signature,
        batch_rank=arrays[0].ndim - len(first) + has_batch(first),
        scope=current_scope(),
        mesh=jax.sharding.get_abstract_mesh(),
        precision=getattr(jax.config, "jax_default_matmul_precision", None),
        source=source,
    )
    outputs = bind(call, arrays)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def bind(call: Call, inputs: Sequence[Any]) -> list[Array]:
    """Binds the primitive of a call that is already described, and returns its results."""
    return call.kernel.primitives[call.role].bind(*inputs, call=call)


@functools.lru_cache(maxsize=512)
def _jit(call: Call) -> Callable[..., list[Array]]:
    def run(*inputs: Array) -> list[Array]:
        return bind(call, inputs)

    run.__name__ = f"rlx_{call.kernel.name}_{call.role}"
    return jax.jit(run)


def _run_eagerly(*inputs: Array, call: Call) -> list[Array]:
    """Runs a call outside every transform, by compiling it alone."""
    # On finding a NaN, jit runs its function again eagerly, which would lead straight back here.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _jit(call)(*inputs)
    for name, found in (("nan", jnp.isnan), ("inf", jnp.isinf)):
        if getattr(jax.config, f"jax_debug_{name}s") and any(found(r).any() for r in results):
            raise FloatingPointError(
                f"invalid value ({name}) encountered in {call.kernel.name} {call.role}"
            )
    return results


def _batch(
    axis_data: object, inputs: Sequence[Array], axes: Sequence[int | None], *, call: Call
) -> tuple[list[Array], list[int | None]]:
    """Implements `vmap`: moves each mapped axis to the front, and records it in the call."""
    mapped = tuple(axis is not None for axis in axes)
    if not any(mapped):
        outputs = bind(call, inputs)
        return outputs, [None] * len(outputs)
    pairs = zip(inputs, axes, strict=True)
    inputs = [array if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in pairs]
    is_plain_forward = call.role == "forward" and not call.vmaps
    if is_plain_forward and mapped == tuple(map(has_batch, call.signature.operands)):
        # Only the data is mapped, which just makes the batch larger.
        outputs = bind(call.replace(batch_rank=call.batch_rank + 1), inputs)
    else:
        outputs = bind(call.replace(vmaps=(*call.vmaps, mapped)), inputs)
    return outputs, [0] * len(outputs)


def _is_live(tangent: Tangent) -> bool:
    """Returns whether a tangent may be other than zero."""
    return not isinstance(tangent, ad.Zero) and jax.typeof(tangent).dtype != jax.dtypes.float0


def _varying(call: Call, tangents: Sequence[Tangent]) -> Mask:
    """Marks the inputs whose tangents matter. Every primitive's inputs start with the operands."""
    operands = call.kernel.differentiable_operands(call.given_operands, call.attrs)
    return tuple(
        _is_live(t) and (i >= len(operands) or operands[i]) for i, t in enumerate(tangents)
    )


def _zeros(arrays: Sequence[Array]) -> list[Tangent]:
    return [ad.Zero(jax.typeof(array).to_tangent_aval()) for array in arrays]


def _tangents(call: Call, inputs: Sequence[Tangent]) -> list[Tangent]:
    """Makes a call whose results are tangents, and gives an integer output a symbolic zero.

    A program returns integer zeros there, which JAX does not accept.
    """
    return [
        t if jnp.issubdtype(t.dtype, jnp.inexact) else _zeros([t])[0] for t in bind(call, inputs)
    ]


def _instantiate(tangent: Tangent, primal: Array) -> Array:
    is_real = jnp.issubdtype(primal.dtype, jnp.inexact)
    return ad.instantiate_zeros(tangent) if is_real else jnp.zeros_like(primal)


def _is_plain_code(call: Call, operands: Sequence[Array]) -> bool:
    """Returns whether to differentiate a call as the code that it replaced. See `AsPlainCode`."""
    if not (isinstance(call.kernel.autodiff, AsPlainCode) and call.scope.implicit):
        return False
    saving, avals = call.replace(returns_residuals=True), list(map(jax.typeof, operands))
    site = CallSite(saving, avals, emit.abstract_eval(*avals, call=saving), 1)
    choice = site.select(expected_target())
    return not (isinstance(choice, Choice) and choice.backend in call.kernel.backends("backward"))


def _forward_jvp(
    operands: Sequence[Array], tangents: Sequence[Tangent], *, call: Call
) -> tuple[list[Array], list[Tangent]]:
    """Implements a forward's JVP: a forward that saves residuals, then the tangent primitive."""
    wrt = _varying(call, tangents)
    if not any(wrt):
        results = bind(call, operands)
        return results, _zeros(results)
    call.kernel.check_differentiable()
    if call.kernel.is_composite or _is_plain_code(call, operands):
        body = emit.as_body(call, list(map(jax.typeof, operands)))
        return jax.jvp(
            lambda *varied: body(*merge(operands, varied, wrt)),
            select(operands, wrt),
            select(tangents, wrt),
        )
    count = len(call.signature.outputs)
    results = bind(call.replace(returns_residuals=True), operands)
    # The name lets a checkpoint policy such as `save_only_these_names` keep them.
    residuals = [checkpoint_name(r, f"{call.kernel.name}_residuals") for r in results[count:]]

    def inputs(of_operands: Sequence[T], of_residuals: Sequence[T], varied: Iterable[T]) -> list[T]:
        """Orders the tangent primitive's inputs. It serves the arrays and their `vmap` masks."""
        saved = [] if call.kernel.is_linear else [*of_operands, *of_residuals]
        return saved + select(varied, wrt)

    tangent = call.replace(
        returns_residuals=False,
        derivatives=(Derivative(wrt),),
        vmaps=tuple(tuple(inputs(on, [True] * len(residuals), on)) for on in call.vmaps),
    )
    tangents_out = _tangents(tangent, inputs(operands, residuals, tangents))
    if call.returns_residuals:
        return results, tangents_out + _zeros(residuals)
    return results[:count], tangents_out


def _derivative_jvp(
    inputs: Sequence[Array], tangents: Sequence[Tangent], *, call: Call
) -> tuple[list[Array], list[Tangent]]:
    """Implements the JVP of a tangent or backward primitive, by recording one more derivative."""
    results, fixed = bind(call, inputs), call.fixed_inputs
    # Higher derivatives are functions of the operands alone, so a residual's tangent is ignored.
    wrt = tuple(
        on and i not in call.residual_inputs for i, on in enumerate(_varying(call, tangents))
    )
    if not any(wrt):
        return results, _zeros(results)
    if not any(wrt[:fixed]):  # It is linear in what varies.
        linear = map(_instantiate, tangents[fixed:], inputs[fixed:])
        return results, _tangents(call, [*inputs[:fixed], *linear])
    higher = call.replace(
        derivatives=(*call.derivatives, Derivative(wrt)),
        vmaps=tuple((*mapped, *select(mapped, wrt)) for mapped in call.vmaps),
    )
    return results, _tangents(higher, [*inputs, *select(tangents, wrt)])


def _transpose_body(
    cotangents: Sequence[Tangent], inputs: Sequence[Any], unknown: Mask, call: Call
) -> list[Array | None]:
    """Transposes a forward through its common body, as for a matmul in one of its operands.

    If the kernel is not linear in the `unknown` inputs, JAX itself refuses the body.
    """
    avals = [x.aval if on else jax.typeof(x) for x, on in zip(inputs, unknown, strict=True)]
    body = emit.as_body(call, avals)
    transposed = jax.linear_transpose(
        lambda *linear: body(*merge(inputs, linear, unknown)), *select(avals, unknown)
    )
    gradients = transposed(list(map(ad.instantiate_zeros, cotangents)))
    return merge([None] * len(inputs), gradients, unknown)


def _transpose(cotangents: Sequence[Tangent], *inputs: Any, call: Call) -> list[Array | None]:
    """Implements transposition, which turns a tangent into a backward and the reverse."""
    # A linear kernel is its own tangent.
    if not call.derivatives and call.kernel.is_linear:
        call = call.replace(returns_residuals=False, derivatives=(Derivative((True,)),))
    unknown: Mask = tuple(map(ad.is_undefined_primal, inputs))
    if not call.derivatives and (call.scope.implicit or call.kernel.kind.is_blas):
        return _transpose_body(cotangents, inputs, unknown, call)
    if not call.derivatives or any(unknown[: call.fixed_inputs]):
        raise TypeError(
            f"Only a linear function can be transposed, and {call.kernel.name} is not linear in "
            "this operand. Use jax.vjp."
        )
    fixed, (*inner, last) = call.fixed_inputs, call.derivatives
    transposed = call.replace(
        derivatives=(*inner, Derivative(last.wrt, not last.transposed)),
        vmaps=tuple(mapped[:fixed] + (True,) * len(cotangents) for mapped in call.vmaps),
    )
    results = bind(transposed, [*inputs[:fixed], *map(ad.instantiate_zeros, cotangents)])

    gradients = []
    for index, result in select(enumerate(results, fixed), unknown[fixed:]):
        # An input that a `vmap` did not map is shared by every entry, so its gradient is their sum.
        shared = [axis for axis, mapped in enumerate(reversed(call.vmaps)) if not mapped[index]]
        total = result.sum(shared) if shared else result
        gradients.append(shard_like(total, inputs[index].aval.to_ct_aval()))
    return merge([None] * len(inputs), gradients, unknown)
