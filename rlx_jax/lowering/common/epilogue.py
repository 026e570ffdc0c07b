"""A row norm that ends in a chain of elementwise steps, built on any backend's row norm."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from rlx_jax.lowering.common import row_norm
from rlx_jax.lowering.common.chains import Chain
from rlx_jax.lowering.common.row_norm import RowNorm, Stats
from rlx_jax.lowering.contract import Launch

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Finished:
    """Takes `(x, scale, bias, *sides)`, and gives `chain(norm(x, scale, bias), *sides)`.

    The norm's own result is never stored. The backward has XLA form it again from the statistics,
    in the loop that differentiates the chain.
    """

    norm_forward: Function
    norm_backward: Function
    has: frozenset[str] | None = None
    """What a chain may need if the norm's forward is to run it. None: XLA fuses the two itself."""
    refusal: Function | None = None
    drawback: Function | None = None

    def remark(self, launch: Launch, *operands: Any, chain: Chain, **attrs: Any) -> str | None:
        if self.has is not None and (lacking := sorted(chain.needs - self.has)):
            return f"XLA runs the epilogue, as the kernel has no {', '.join(lacking)}"
        return None

    def forward(self, *arguments: Any, spec: RowNorm, chain: Chain, **_: Any) -> tuple[Any, Stats]:
        launch, (x, scale, bias, *sides) = _split(arguments)
        if self.has and chain.needs <= self.has:
            options = {"epilogue": chain, "sides": sides}
            return self.norm_forward(*launch, x, scale, bias, spec=spec, **options)
        y, stats = self.norm_forward(*launch, x, scale, bias, spec=spec)
        return chain(y, *sides), stats

    def backward(self, *arguments: Any, spec: RowNorm, chain: Chain, **_: Any) -> tuple[Any, ...]:
        launch, (x, scale, bias, *sides, stats, cotangent) = _split(arguments)
        columns = [stat[..., None] for stat in stats]
        y: Array = row_norm.output(x.astype(stats[0].dtype), columns, scale, bias, spec)
        dy, *dsides = jax.vjp(chain, y.astype(spec.dtype), *sides)[1](cotangent)
        launch = [dataclasses.replace(item, wanted=item.wanted[:3]) for item in launch]
        return *self.norm_backward(*launch, x, scale, bias, stats, dy, spec=spec), *dsides


def _split(arguments: tuple[Any, ...]) -> tuple[tuple[Launch, ...], tuple[Any, ...]]:
    count = isinstance(arguments[0], Launch)
    return arguments[:count], arguments[count:]


FINISHED = Finished(row_norm.forward, row_norm.backward)
