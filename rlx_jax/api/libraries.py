"""Tells which library a model is from, and what to do with one that `accelerate` cannot take."""

import inspect
import sys
from collections.abc import Mapping
from typing import Literal

Library = Literal["nnx", "diffusers", "linen", "transformers", "equinox"]

# A model of diffusers is a Linen module too, so it comes first.
_BASE_CLASSES: dict[Library, tuple[str, str]] = {
    "nnx": ("flax.nnx", "Module"),
    "diffusers": ("diffusers.models.modeling_flax_utils", "FlaxModelMixin"),
    "linen": ("flax.linen", "Module"),
    "transformers": ("transformers.modeling_flax_utils", "FlaxPreTrainedModel"),
    "equinox": ("equinox", "Module"),
}


def library_of(model: object) -> Library | None:
    """Returns the library of a model that `accelerate` takes, or None for anything else."""
    if _is_instance(model, "equinox", "Module") and hasattr(model, "__func__"):
        return None  # Equinox's bound methods are modules too.
    return next((name for name, base in _BASE_CLASSES.items() if _is_instance(model, *base)), None)


def is_torch(value: object) -> bool:
    """Returns whether a value is a PyTorch module."""
    return _is_instance(value, "torch.nn", "Module")


def advise(value: object) -> str:
    """Returns what to do with a value that is not a model, with the line that works for it."""
    if is_torch(value):
        return (
            "rlx works on JAX programs, so neither accelerate nor rlx.fuse can take a PyTorch "
            "module. Load a JAX version of the model, such as FlaxAutoModel.from_pretrained(name)."
        )
    if isinstance(value, type):
        line = "rlx.accelerate" if _is_model_class(value) else "rlx.fuse"
        return f"Build the model first, and pass that: model = {line}({value.__name__}(...))"
    if _is_instance(value, "diffusers.pipelines.pipeline_flax_utils", "FlaxDiffusionPipeline"):
        return "Accelerate its models, as in: pipeline.unet = rlx.accelerate(pipeline.unet)"
    if callable(getattr(value, "apply", None)):  # Such as a Haiku transform.
        return "Fuse the function that runs it: apply = rlx.fuse(model.apply)"
    if callable(getattr(value, "apply_fn", None)):
        return (
            "Fuse the function that it holds: "
            "state = state.replace(apply_fn=rlx.fuse(state.apply_fn))"
        )
    if library_of(getattr(value, "__self__", None)):
        name = getattr(value, "__name__", "method")
        return f"Pass the model itself, or fuse this one method: f = rlx.fuse(model.{name})"
    if inspect.isroutine(value) or (callable(value) and hasattr(value, "__wrapped__")):
        return "Fuse a function, and call the result under jax.jit: f = rlx.fuse(f)"
    if callable(value):
        return "Fuse its call, and make that under jax.jit: call = rlx.fuse(model)"
    if isinstance(value, Mapping):
        return (
            "Parameters need no change. Pass the model, or fuse the function that takes them: "
            "apply = rlx.fuse(apply)"
        )
    return "Fuse the function that runs the model: f = rlx.fuse(f)"


def _base_class(module: str, name: str) -> type | tuple[()]:
    # Whichever library made a value is loaded already. The others need not even be installed.
    return getattr(sys.modules.get(module), name, ())


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, _base_class(module, name))


def _is_model_class(cls: type) -> bool:
    return any(issubclass(cls, _base_class(*base)) for base in _BASE_CLASSES.values())
