"""`accelerate`, which moves a whole model onto rlx kernels."""

from typing import Any, TypeVar, cast

from rlx_jax.api.libraries import advise, library_of
from rlx_jax.policy.options import flag

Model = TypeVar("Model")


def accelerate(model: Model, *, fuse: bool = True, save_memory: bool = False) -> Model:
    """Returns a copy of a model that runs on rlx kernels.

    Flax's norm and attention layers are replaced, and under `jit` or `grad` the model's calls go
    through `rlx.fuse`. A model of transformers also compiles the calls that you make with no `jit`.
    The parameters are the same, so checkpoints load both ways. The original is left as it was.

    Args:
        model: An instance of `flax.nnx.Module`, `flax.linen.Module`, `equinox.Module` or
            `transformers.FlaxPreTrainedModel`. The Flax models of diffusers are Linen modules.
        fuse: Whether to fuse the model's calls too. Pass False for a model that stores traced
            arrays outside itself, such as in a global list.
        save_memory: Whether to take every trade of time for memory, as in `rlx.fuse`.

    Returns:
        The copy. A Linen one takes the same variables. Any other holds the same arrays as the
            original, so donating either model's state deletes both.

    Raises:
        TypeError: If `model` is none of these. The message shows how to fuse what was given.
        ValueError: If an attribute points back at the model and cannot be made to point at the
            copy, or if `save_memory` is set without `fuse`.
    """
    fuse = flag("accelerate", "fuse", fuse)
    save_memory = flag("accelerate", "save_memory", save_memory)
    if save_memory and not fuse:
        raise ValueError(
            "accelerate saves memory by fusing, but got save_memory=True with fuse=False. Leave "
            "one of them out."
        )
    return cast(Model, _accelerate(model, fuse, save_memory))


def _accelerate(model: Any, fuse: bool, save_memory: bool) -> object:
    match library_of(model):
        case "nnx":
            from rlx_jax.nnx import methods, swap

            return methods.set_fusion(swap.swap_layers(model), fuse, save_memory)
        case "linen":
            from rlx_jax.linen import intercept

            return intercept.with_interception(model, fuse, save_memory)
        case "diffusers":
            from rlx_jax.third_party import diffusers

            return diffusers.accelerate(model, fuse, save_memory)
        case "transformers":
            from rlx_jax.third_party import transformers

            return transformers.accelerate(model, fuse, save_memory)
        case "equinox":
            from rlx_jax.third_party import equinox

            return equinox.accelerate(model, fuse, save_memory)
    got = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
    raise TypeError(
        "accelerate takes an instance of flax.nnx.Module, flax.linen.Module, equinox.Module or "
        f"transformers.FlaxPreTrainedModel, but got {got}. {advise(model)}"
    )


def restore(model: Any) -> tuple[object, bool]:
    """Returns the stock form of a model, and whether `accelerate` is known to have made it.

    Anything that is not a model comes back as it is.
    """
    match library_of(model):
        case "nnx":
            from rlx_jax.nnx import methods, swap

            return swap.restore(model), methods.is_fusing(model)
        case "linen" | "diffusers":
            from rlx_jax.linen import intercept

            stock = intercept.restore(model)
        case "transformers":
            from rlx_jax.third_party import transformers

            stock = transformers.restore(model)
        case "equinox":
            from rlx_jax.third_party import equinox

            stock = equinox.restore(model)
        case None:
            stock = model
    return stock, type(stock) is not type(model)
