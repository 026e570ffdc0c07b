"""`accelerate`, which moves a whole Flax model onto rlx kernels."""

import sys
from typing import Any, TypeVar, cast

from rlx_jax.policy.options import flag

Model = TypeVar("Model")


def accelerate(model: Model, *, fuse: bool = True) -> Model:
    """Returns a copy of a Flax model that runs on rlx kernels.

    Its norm and attention layers are replaced, and under `jit` or `grad` its calls go through
    `rlx.fuse`. The parameter tree is the same, so checkpoints load both ways. The original is left
    as it was.

    Args:
        model: An instance of `flax.nnx.Module` or `flax.linen.Module`.
        fuse: Whether to fuse the model's calls too. Pass False for a model that stores traced
            arrays outside itself, such as in a global list.

    Returns:
        The copy. A Linen one takes the same variables. An NNX one has new Variables that hold the
            same arrays, so donating either model's state deletes both.

    Raises:
        TypeError: If `model` is not an instance of a Flax module.
        ValueError: If an attribute points back at the model and cannot be made to point at the
            copy.
    """
    # Whichever API made the model is loaded already. The other need not even be importable.
    linen, nnx = sys.modules.get("flax.linen"), sys.modules.get("flax.nnx")
    module: Any = model
    fuse = flag("accelerate", "fuse", fuse)
    if nnx and isinstance(module, nnx.Module):
        from rlx_jax.nnx.methods import set_fusion
        from rlx_jax.nnx.swap import swap_layers

        return cast(Model, set_fusion(swap_layers(module), fuse))
    if linen and isinstance(module, linen.Module):
        from rlx_jax.linen.intercept import with_interception

        return cast(Model, with_interception(module, fuse))
    got = f"the class {module.__name__}" if isinstance(module, type) else type(module).__name__
    raise TypeError(
        f"accelerate takes an instance of flax.nnx.Module or flax.linen.Module, but got {got}. "
        "Build the model first and pass that, not its class, parameters or apply function."
    )
