"""What `compare` measures and `compile` compiles, for each kernel."""

from rlx_jax.bench.workloads import (
    arrays,
    attention,
    convolutions,
    norms,
    products,
    recurrences,
    splats,
    transformer,
)
from rlx_jax.policy.targets import Target

FAMILIES = {
    name: family
    for module in (
        norms,
        transformer,
        attention,
        products,
        convolutions,
        recurrences,
        arrays,
        splats,
    )
    for name, family in module.FAMILIES.items()
}


def training_dtype(target: Target) -> str:
    """What models usually train in on this device. A T4 has no bfloat16."""
    if target.platform == "cuda":
        return "bfloat16" if target.compute_capability >= 80 else "float16"
    return "bfloat16" if target.platform == "tpu" else "float32"
