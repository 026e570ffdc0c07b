"""Turns a call of a user's function or model into a pure function of all the arrays in it."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.core import Tracer

from rlx_jax.api.accelerate import accelerate, restore
from rlx_jax.api.fuse import fuse, unfuse
from rlx_jax.api.libraries import advise, is_torch, library_of
from rlx_jax.passes.staging import flatten, unflatten
from rlx_jax.third_party.programs import is_array

Arrays = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class PureCall:
    """A call whose every array is an argument, and which changes nothing of the user's."""

    function: Callable[[Arrays], tuple[Arrays, Arrays]]
    """Takes `arrays`, and returns the arrays in the result and the NNX state that changed."""
    arrays: list[Any]
    is_parameter: tuple[bool, ...]
    """For each array, whether `grad=True` differentiates with respect to it."""


def both_calls(
    f: Any, args: tuple[object, ...], kwargs: dict[str, object], save_memory: bool
) -> tuple[PureCall, PureCall]:
    """Returns the stock and the fused form of `f(*args, **kwargs)`, which take the same arrays."""
    first = 0  # This is the position of the first argument that the user passed to `f` itself.
    while type(f) is functools.partial:
        f, args, kwargs, first = f.func, f.args + args, f.keywords | kwargs, first + len(f.args)
    f, was_saving_memory = unfuse(f)
    save_memory |= was_saving_memory
    if method := _as_method(f):
        model, name = method
        stock, is_accelerated = restore(model)
        if save_memory or not is_accelerated:
            model = accelerate(stock, save_memory=save_memory)
        return _model_call(stock, name, args, kwargs), _model_call(model, name, args, kwargs)
    if is_torch(f) or isinstance(f, type) or not callable(f):
        got = f"the class {f.__name__}" if isinstance(f, type) else type(f).__name__
        fix = advise(f) if is_torch(f) else "Pass a built model, or the function that runs one."
        raise TypeError(f"compare takes a JAX function or a model, but got {got}. {fix}")

    def function_call(args: tuple[object, ...], kwargs: dict[str, object], fused: bool) -> PureCall:
        def call(target: tuple[object, ...], rest: Any) -> object:
            f, before, after, kwargs = rest  # `f` may be a pytree that holds arrays.
            f = fuse(f, save_memory=save_memory) if fused else f
            return f(*before, *target, *after, **kwargs)

        return _purify(call, args[first : first + 1], (f, args[:first], args[first + 1 :], kwargs))

    # A loss function's model may be accelerated, and the stock side must not gain from that.
    leaves, structure = flatten((args, kwargs), lambda node: library_of(node) is not None)
    stock_leaves = {id(leaf): restore(leaf)[0] for leaf in leaves}
    stock_arguments = unflatten(structure, (stock_leaves[id(leaf)] for leaf in leaves))
    return function_call(*stock_arguments, fused=False), function_call(args, kwargs, fused=True)


def _as_method(f: Any) -> tuple[object, str] | None:
    """Returns the model and the method that calling `f` runs, if `f` is one or the other."""
    if library := library_of(f):
        return f, "apply" if library in ("linen", "diffusers") else "__call__"
    model = getattr(f, "__self__", None)
    if not library_of(model):
        return None
    # A decorated method need not know the name that its class has for it.
    function = getattr(f, "__func__", None)
    names = (k for cls in type(model).__mro__ for k, v in vars(cls).items() if v is function)
    return model, next(names, None) or f.__name__


def _model_call(
    model: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, object]
) -> PureCall:
    """Returns the call of a model's method, wherever its library keeps the parameters."""
    library = library_of(model)
    if not callable(getattr(model, name, None)):
        raise TypeError(
            f"compare calls the model, but {type(model).__name__} has no {name}. Pass one of its "
            "methods, as in compare(model.encode, x)."
        )
    if library in ("linen", "diffusers") and name == "apply":
        if not args or not isinstance(args[0], Mapping):
            raise TypeError(
                "A Linen model takes the arguments of apply, but the first is "
                f"{type(args[0]).__name__ if args else 'missing'}. Pass the variables first: "
                "compare(model, variables, x)."
            )
        others = dict(args[0])
        params = {"params": others.pop("params")} if "params" in others else {}
        return _purify(
            lambda params, rest: model.apply(params | rest[0], *rest[1], **rest[2]),
            params,
            (others, args[1:], kwargs),
        )
    if library == "transformers" and "params" in inspect.signature(getattr(model, name)).parameters:
        others = dict(kwargs)
        params = dict(cast(Any, others.pop("params", None)) or model.params)
        # A model with batch norms keeps their statistics among its parameters.
        statistics = {"batch_stats": params.pop("batch_stats")} if "batch_stats" in params else {}
        return _purify(
            lambda params, rest: getattr(model, name)(*rest[1], params=params | rest[0], **rest[2]),
            params,
            (statistics, args, others),
        )
    return _purify(
        lambda model, rest: getattr(model, name)(*rest[0], **rest[1]), model, (args, kwargs)
    )


def _purify(call: Callable[[Any, Any], object], target: object, rest: object) -> PureCall:
    """Returns `call(target, rest)` as a pure call, whose parameters are those in `target`."""
    leaves, structure = flatten((target, rest), _is_nnx)
    count = len(flatten(target, _is_nnx)[0])
    nnx_state = _NnxState(leaves, count)
    # Each leaf stands for the arrays that it holds. NNX objects may share theirs, so go together.
    held = [flatten(None if _is_nnx(leaf) else _contents(leaf)) for leaf in leaves]
    values = [value for inner, _ in held for value in inner] + nnx_state.values
    in_target = [index < count for index, (inner, _) in enumerate(held) for _ in inner]
    in_target += nnx_state.is_parameter
    for value in values:
        if isinstance(value, jax.ShapeDtypeStruct | Tracer):
            raise TypeError(
                f"compare runs the call, so it needs real arrays, but got a {type(value).__name__}."
                " Call it outside jit, or use rlx.explain, which only traces."
            )

    def function(arrays: Arrays) -> tuple[Arrays, Arrays]:
        fresh = iter(arrays)
        given = iter([next(fresh) if is_array(value) else value for value in values])
        contents = [unflatten(outline, given) for _, outline in held]
        objects, changed_state = nnx_state.merge(list(given))
        copies = (
            next(objects) if _is_nnx(leaf) else _with_contents(leaf, content)
            for leaf, content in zip(leaves, contents, strict=True)
        )
        result = call(*unflatten(structure, copies))
        return _arrays_in(result), _arrays_in(changed_state())

    is_parameter = (
        is_wanted and jnp.issubdtype(value.dtype, jnp.inexact)
        for value, is_wanted in zip(values, in_target, strict=True)
        if is_array(value)
    )
    return PureCall(function, list(filter(is_array, values)), tuple(is_parameter))


def _arrays_in(tree: object) -> Arrays:
    return [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree) if is_array(leaf)]


def _contents(leaf: object) -> object:
    """Returns the parameters of a model of transformers, which is no pytree, or any other leaf."""
    if library_of(leaf) != "transformers":
        return leaf
    from rlx_jax.third_party.transformers import params_of

    return params_of(leaf)


def _with_contents(leaf: object, contents: object) -> object:
    """Undoes `_contents`."""
    if library_of(leaf) != "transformers":
        return contents
    from rlx_jax.third_party.transformers import with_params

    return with_params(leaf, contents)


def _is_nnx(node: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Pytree | nnx.Variable)


class _NnxState:
    """The state of the NNX objects among some leaves. The first `count` leaves hold parameters."""

    def __init__(self, leaves: list[object], count: int) -> None:
        self.objects = list(filter(_is_nnx, leaves))
        self.values: list[Any] = []
        self.is_parameter: list[bool] = []
        if not self.objects:
            return
        from flax import nnx

        self.graph, state = nnx.split(self.objects, graph=True)
        targets = sum(map(_is_nnx, leaves[:count]))
        variables, _ = jax.tree.flatten_with_path(state, _is_nnx)
        self.values, self.outline = jax.tree.flatten(state)
        for path, variable in variables:
            is_wanted = isinstance(variable, nnx.Param) and path[0].key < targets
            self.is_parameter += [is_wanted] * len(jax.tree.leaves(variable))

    def merge(self, values: list[Any]) -> tuple[Iterator[object], Callable[[], object]]:
        """Returns copies of the objects with these values, and a function that finds new ones."""
        if not self.objects:
            return iter(()), list
        from flax import nnx

        from rlx_jax.nnx.copying import make_faithful

        copies = nnx.merge(self.graph, self.outline.unflatten(values), copy=True)
        make_faithful(self.objects, copies)
        old = set(map(id, values))

        def changed_state() -> object:
            state = nnx.state(copies, graph=True)
            return [leaf for leaf in jax.tree.leaves(state) if id(leaf) not in old]

        return iter(copies), changed_state
