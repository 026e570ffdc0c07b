"""The natives of the `xla_cpu` backend, each of which is imported on first use."""

from rlx_jax.lowering.contract import Lowering, lazy


@lazy("xla_cpu")
def adaptive_norm() -> Lowering:
    from rlx_jax.lowering.xla_cpu.row_norm import ADAPTIVE

    return ADAPTIVE


@lazy("xla_cpu")
def attention() -> Lowering:
    from rlx_jax.lowering.xla_cpu.attention import LOWERING

    return LOWERING


@lazy("xla_cpu", roles=("backward",))
def convolution() -> Lowering:
    from rlx_jax.lowering.xla_cpu.convolution import LOWERING

    return LOWERING


@lazy("xla_cpu")
def group_norm() -> Lowering:
    from rlx_jax.lowering.xla_cpu.group_norm import LOWERING

    return LOWERING


@lazy("xla_cpu")
def residual_norm() -> Lowering:
    from rlx_jax.lowering.xla_cpu.row_norm import RESIDUAL

    return RESIDUAL


@lazy("xla_cpu")
def resize() -> Lowering:
    from rlx_jax.lowering.xla_cpu.resize import LOWERING

    return LOWERING


@lazy("xla_cpu")
def row_norm() -> Lowering:
    from rlx_jax.lowering.xla_cpu.row_norm import LOWERING

    return LOWERING
