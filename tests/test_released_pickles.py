"""Accelerated models as release a3c3b68 pickled them, on JAX 0.10.2 and Flax 0.12.8."""

import functools
import pickle
import pkgutil
from pathlib import Path

import jax
import pytest
from released_models import LinenModel, NnxModel
from support import assert_close, normal

import rlx_jax as rlx

X = normal(3, 4)


@pytest.mark.parametrize("fusion", ["fused", "unfused"])
@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_it_opens_as_the_same_accelerated_model(api, fusion):
    model = pickle.loads((Path(__file__).parent / "data" / f"{api}_{fusion}.pkl").read_bytes())
    stock = NnxModel() if api == "nnx" else LinenModel(0.5)
    assert isinstance(model, type(stock))
    fresh = rlx.accelerate(stock, fuse=fusion == "fused")
    if api == "linen":
        variables = stock.init(jax.random.key(0), X)
        model, stock, fresh = (functools.partial(m.apply, variables) for m in (model, stock, fresh))
    assert_close(jax.jit(lambda x: model(x))(X), stock(X))
    got, want = (rlx.explain(f, X) for f in (model, fresh))
    assert [entry.kind for entry in got] == [entry.kind for entry in want] != []
    assert bool(got.fusions) == (fusion == "fused")


def test_a_pickled_reference_to_any_public_name_still_finds_it():
    """A model may hold one, as in `attention_fn=rlx.dot_product_attention`."""
    for line in (Path(__file__).parent / "data" / "released_paths.txt").read_text().splitlines():
        module, name, public = line.split()
        reference = f"c{module}\n{name}\n.".encode()
        assert pickle.loads(reference) is pkgutil.resolve_name(public), line
