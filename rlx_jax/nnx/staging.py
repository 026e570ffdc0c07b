"""Staging a call that takes NNX objects, so that its updates to their state reach them."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from rlx_jax.nnx.copying import Uncopyable, make_faithful
from rlx_jax.passes.nesting import Pass
from rlx_jax.passes.staging import Untraceable, check_unchanged, flatten, staged, unflatten


def is_object(node: Any) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def staged_with_state(f: Callable[..., Any], change: Pass, *args: Any) -> Any:
    """`staged`, on copies of the objects among `args`. Only what `f` changes is written back."""
    leaves, structure = flatten(args, is_object)
    objects = [leaf for leaf in leaves if is_object(leaf)]
    if not objects:
        return staged(f, change, *args)
    try:
        graph, state = nnx.split(objects, graph=True)
    except Exception as error:
        raise Untraceable(f"nnx.split raises {type(error).__name__} for its modules") from error
    values, outline = jax.tree.flatten(state)

    def pure(values: list[Any], others: list[Any]) -> tuple[Any, dict[int, Any]]:
        copies = nnx.merge(graph, outline.unflatten(values), copy=True)
        try:
            make_faithful(objects, copies)
        except Uncopyable as error:
            raise Untraceable("an attribute points back at its module") from error
        before, fresh = nnx.graphdef(copies, graph=True), iter(copies)
        given = [next(fresh) if is_object(a) else b for a, b in zip(leaves, others, strict=True)]
        arguments = unflatten(structure, given)
        result = f(*arguments)
        check_unchanged(flatten(arguments, is_object), (given, structure))
        if any(map(is_object, flatten(result, is_object)[0])):
            raise Untraceable("it returns a module or a Variable")
        new_graph, new_state = nnx.split(copies, graph=True)
        new_values, new_outline = jax.tree.flatten(new_state)
        if new_graph != before or new_outline != outline:
            raise Untraceable("it changes a module's attributes, as sowing does")
        pairs = enumerate(zip(new_values, values, strict=True))
        return result, {index: new for index, (new, old) in pairs if new is not old}

    others = [None if is_object(leaf) else leaf for leaf in leaves]
    result, updates = staged(pure, change, values, others)
    if updates:
        _write_back(objects, outline, values, updates)
    return result


def _write_back(
    objects: list[Any], outline: Any, values: list[Any], updates: dict[int, Any]
) -> None:
    """Variables that did not change may belong to an outer trace, which forbids setting them."""
    state = outline.unflatten(updates.get(index, value) for index, value in enumerate(values))
    flags = dict(nnx.to_flat_state(outline.unflatten(i in updates for i in range(len(values)))))
    changed = [item for item in nnx.to_flat_state(state) if any(jax.tree.leaves(flags[item[0]]))]
    nnx.update(objects, nnx.from_flat_state(changed))
