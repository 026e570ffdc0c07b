"""Registers users' ops by name, and calls them."""

import numbers
import warnings
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from rlx_jax.ir.kinds import OpCaps
from rlx_jax.policy.backends import BACKENDS
from rlx_jax.primitives.custom import results
from rlx_jax.primitives.custom.kernel import (
    CustomKernel,
    CustomOp,
    Native,
    Options,
    ShapeAndDtype,
    declare,
)

_registered: dict[str, CustomKernel] = {}


def register_op(
    name: str,
    *,
    num_inputs: int,
    common: Callable[..., object] | None = None,
    infer_shape: Callable[..., object] | None = None,
    vjp: Callable[..., object] | None = None,
    native: Mapping[str, Native] | None = None,
    caps: OpCaps = OpCaps.NONE,
) -> None:
    """Registers your own op, which `custom_op(name, ...)` then calls.

    It works under every JAX transform, and takes part in dispatch, `explain` and fusion as the
    library's ops do.

    Registering a name again replaces the op, with a warning. Functions that are already traced keep
    the old one.

    Args:
        name: The op's name in calls and reports.
        num_inputs: How many arrays it takes.
        common: `common(*inputs, **attrs)` gives the outputs, in jnp. It runs wherever no native
            does, and JAX differentiates it if there is no `vjp`.
        infer_shape: `infer_shape(*types, **attrs)` gives a `jax.ShapeDtypeStruct` for each output.
            By default they come from tracing `common`, or else a native.
        vjp: `vjp(inputs, outputs, cotangents, **attrs)` gives a gradient or None for each input.
            `inputs` is a tuple, and the other two have the structure of the op's result.
        native: A `Native` for each of some backends: "xla_cpu", "triton" and so on.
        caps: What the passes may assume of it, such as `OpCaps.ELEMENTWISE`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a key of `native` is not the name of a backend.

    Examples:
        >>> register_op("twice", num_inputs=1, common=lambda x: 2 * x)
        >>> custom_op("twice", jnp.arange(2.0)).tolist()
        [0.0, 2.0]
    """

    def require(holds: bool, rule: str, got: object) -> None:
        if not holds:
            raise TypeError(f"register_op: {rule}, but got {got!r}.")

    require(isinstance(name, str) and bool(name), "name must be a non-empty string", name)
    is_count = isinstance(num_inputs, numbers.Integral) and num_inputs >= 1
    require(is_count, "num_inputs must be an integer of at least 1", num_inputs)
    require(isinstance(caps, OpCaps), "caps must be rlx.OpCaps flags, joined with |", caps)
    for role, f in {"common": common, "infer_shape": infer_shape, "vjp": vjp}.items():
        require(f is None or callable(f), f"{role} must be a function or None", f)
    require(isinstance(native, Mapping | None), "native must be {backend: rlx.Native}", native)
    for backend, lowering in (native or {}).items():
        if backend not in BACKENDS:
            raise ValueError(
                f"register_op: a native's backend must be one of {tuple(BACKENDS)}, but got "
                f"{backend!r}. Pass a body that runs anywhere as common=."
            )
        is_native = isinstance(lowering, Native) and callable(lowering.forward)
        require(is_native, f"native[{backend!r}] must be an rlx.Native(forward)", lowering)
        for role, f in {"backward": lowering.backward, "supports": lowering.supports}.items():
            require(f is None or callable(f), f"a Native's {role} must be a function or None", f)
    if name in _registered:
        warnings.warn(f"The custom op {name!r} is registered again, and replaced.", stacklevel=2)
    op = CustomOp(name, int(num_inputs), common, infer_shape, vjp, dict(native or {}), caps)
    _registered[name] = declare(op)


def custom_op(name: str, /, *inputs: ArrayLike, **attrs: object) -> Any:
    """Calls an op that `register_op` has registered.

    Args:
        name: The op's name.
        *inputs: Its arrays, as many as its `num_inputs`.
        **attrs: Static, hashable options, which are passed to each of the op's functions.

    Returns:
        The op's outputs: an array, or a pytree of them, as its `infer_shape` or its body gives.

    Raises:
        ValueError: If no op has that name.
        TypeError: If the number of inputs is wrong, or an attribute is not static and hashable.
    """
    return _call(name, inputs, attrs, None)


def custom_op_packed(
    name: str, /, *inputs: ArrayLike, out_shape: ShapeDtypeStruct, **attrs: object
) -> Array:
    """Calls a registered op that has one output, whose type the caller gives.

    This suits a kernel that packs several results into one buffer.

    Args:
        name: The op's name.
        *inputs: Its arrays, as many as its `num_inputs`.
        out_shape: The shape and dtype of the output. It takes the place of `infer_shape`.
        **attrs: Static, hashable options, which are passed to each of the op's functions.

    Returns:
        An array of the type `out_shape`.

    Raises:
        ValueError: If no op has that name.
        TypeError: If `out_shape` has no shape and dtype, or for the reasons that `custom_op` gives.
    """
    if not results.is_type(out_shape):
        raise TypeError(
            f"{name}: out_shape must be a jax.ShapeDtypeStruct, but got {out_shape!r}. Pass "
            "jax.ShapeDtypeStruct(shape, dtype)."
        )
    out_shape = results.check_types(name, out_shape)
    return _call(name, inputs, attrs, (out_shape.shape, out_shape.dtype))


def _call(
    name: str, inputs: tuple[ArrayLike, ...], attrs: dict[str, object], packed: ShapeAndDtype | None
) -> Any:
    if not isinstance(name, str) or name not in _registered:
        close = get_close_matches(str(name), _registered, n=1)
        fix = f"Did you mean {close[0]!r}?" if close else "Call rlx.register_op first."
        raise ValueError(f"No custom op is registered as {name!r}. {fix}")
    kernel = _registered[name]
    if len(inputs) != kernel.op.num_inputs:
        raise TypeError(
            f"{name}: the op was registered with num_inputs={kernel.op.num_inputs}, but got "
            f"{len(inputs)} input(s). Pass arrays by position and attributes by keyword."
        )
    for key, value in attrs.items():
        if not _is_static(value):
            raise TypeError(
                f"{name}: attributes must be static and hashable, but {key} is {value!r}. Pass an "
                "array as an input, and a list as a tuple."
            )
    items = tuple((key, (type(value), repr(value)), value) for key, value in sorted(attrs.items()))
    arrays = [jnp.asarray(x) for x in inputs]
    options = Options(items, tuple(jax.typeof(x).weak_type for x in arrays), packed)
    tree = jax.tree.structure(kernel.op.output_types(arrays, options))
    return tree.unflatten(jax.tree.leaves(kernel(*arrays, options=options)))


def _is_static(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return not any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value))
