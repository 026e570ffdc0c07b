"""The table's FUSED kinds: each is a kernel and comes apart."""

import jax
import pytest
from support import assert_same_function, kinds_of, param

import rlx_jax as rlx
from rlx_jax.bench.specs import SPECS
from rlx_jax.core.kernel import KERNELS

UNFUSED = [kind for kind in rlx.OpKind if not kind.is_fused and kind != "custom"]
NAMES = {kernel.kind: name for name, kernel in KERNELS.items()}


def unfused(kind):
    spec = SPECS[NAMES[kind]]
    f, _ = spec.functions("small")
    return f, rlx.rewrite_for_backend(f, UNFUSED), spec.cases["small"].operands()


@pytest.mark.parametrize("kind", rlx.fused_kinds())
def test_each_can_be_unfused(kind):
    f, rewritten, operands = unfused(kind)
    assert NAMES[kind] in rlx.__all__
    assert kinds_of(f, *operands)[0] == kind
    assert not any(each.is_fused for each in kinds_of(rewritten, *operands))
    rlx.legalize(rewritten, *operands, supported=UNFUSED)


@pytest.mark.parametrize(
    "kind", [param(k, extended=k not in ("gru", "lora_matmul")) for k in rlx.fused_kinds()]
)
def test_unfused_it_is_the_same_function(kind):
    f, rewritten, operands = unfused(kind)
    assert_same_function(rewritten, f, *operands)


@pytest.mark.triton
def test_the_parts_of_a_layer_are_dispatched():
    f, rewritten, operands = unfused("fused_transformer_layer")
    assert kinds_of(rewritten, *operands) == ["attention", "layer_norm", "layer_norm"]
    with rlx.dispatch("force_native"):
        forward = rlx.explain(f, *operands)
        training = rlx.explain(jax.grad(lambda *o: f(*o).sum()), *operands, device="h100")
    natives = [entry.kind for entry in forward if entry.path == "native" and not entry.kind.is_blas]
    assert natives == ["attention", "fused_residual_ln", "fused_residual_ln"]
    assert [entry.path for entry in training] == ["native"] * 6
