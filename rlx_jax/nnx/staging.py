"""Stages a call that takes NNX objects, so that its updates to their state reach them."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import nnx

from rlx_jax.nnx.copying import Uncopyable, make_faithful
from rlx_jax.passes.nesting import Pass
from rlx_jax.passes.staging import Untraceable, check_unchanged, flatten, stage_call, unflatten

T = TypeVar("T")


def is_object(node: object) -> bool:
    """Returns whether a node is an NNX module or Variable."""
    return isinstance(node, nnx.Pytree | nnx.Variable)


def stage_with_state(f: Callable[..., T], change: Pass, *args: object) -> T:
    """Does what `stage_call` does, on copies of the NNX objects among `args`.

    Only the state that `f` changes is written back.
    """
    leaves, structure = flatten(args, is_object)
    objects = [leaf for leaf in leaves if is_object(leaf)]
    if not objects:
        return stage_call(f, change, *args)
    try:
        graph, state = nnx.split(objects, graph=True)
    except Exception as error:
        raise Untraceable(f"nnx.split raises {type(error).__name__} for its modules") from error
    values, outline = jax.tree.flatten(state)

    def pure(values: list[object], others: list[object]) -> tuple[T, dict[int, object]]:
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
    result, updates = stage_call(pure, change, values, others)
    if updates:
        _write_back(objects, outline, values, updates)
    return result


def _write_back(
    objects: list[object], outline: Any, values: list[object], updates: dict[int, object]
) -> None:
    """Updates only the Variables that changed.

    The others may belong to an outer trace, which forbids setting them.
    """
    state = outline.unflatten(updates.get(index, value) for index, value in enumerate(values))
    flags = dict(nnx.to_flat_state(outline.unflatten(i in updates for i in range(len(values)))))
    changed = [item for item in nnx.to_flat_state(state) if any(jax.tree.leaves(flags[item[0]]))]
    nnx.update(objects, nnx.from_flat_state(changed))
