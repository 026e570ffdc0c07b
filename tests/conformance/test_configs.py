"""Every config that `tune` may choose, and the scales of old tuning files, against float64."""

import dataclasses

import jax
import pytest
from support import assert_close, in_float64, like, on_backend, runnable, with_gradients

from rlx_jax.bench.specs import DIFFERENTIABLE, SPECS
from rlx_jax.core.call_site import CallSite
from rlx_jax.policy.configs import Config


def configs_of(kernel, backend):
    try:
        own = kernel.lowering(backend).configs
    except ImportError:  # The newest JAX has no Triton.
        return []
    # The least and the greatest of each size are where a tiling would go wrong.
    return [*own[:1], *own[-1:], Config(scale=0.5), Config(scale=2.0)] if own else []


@pytest.mark.extended
@pytest.mark.parametrize(
    ("kind", "backend", "config"),
    [
        pytest.param(kind, backend, config, id=f"{kind}-{backend}-{config}")
        for kind, spec in DIFFERENTIABLE.items()
        for backend in runnable(spec.kernel.backends())
        for config in configs_of(spec.kernel, backend)
    ],
)
def test_other_block_sizes_give_the_same_results(kind, backend, config, monkeypatch):
    select = CallSite.select
    monkeypatch.setattr(
        CallSite, "select", lambda *args: dataclasses.replace(select(*args), config=config)
    )
    ours, reference = SPECS[kind].functions("ragged")
    operands = SPECS[kind].cases["ragged"].operands()
    args = like(jax.eval_shape(ours, *operands)), *operands
    with on_backend(backend):
        got = jax.jit(with_gradients(ours))(*args)
    assert_close(got, in_float64(with_gradients(reference), *args), 2e-5)
