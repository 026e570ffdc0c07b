"""Each drop-in against the Flax layer that it replaces."""

import inspect
import pickle

import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from support import assert_close, like, normal, with_gradients

import rlx_jax as rlx

IMAGE = normal(2, 3, 4, 8)
NAMES = ("LayerNorm", "RMSNorm", "GroupNorm")


def build(library, name, options):
    """`(parameters, apply)` for a layer of NNX, Linen, or our version of either."""
    options = ({"num_groups": 2} if name == "GroupNorm" else {}) | options
    if library in (nnx, rlx.nnx):
        graph, state = nnx.split(getattr(library, name)(8, rngs=nnx.Rngs(0), **options))
        return state, lambda state, x, **kw: nnx.merge(graph, state)(x, **kw)
    layer = getattr(library, name)(**options)
    return layer.init(jax.random.key(0), IMAGE), layer.apply


@pytest.fixture(params=[(nnx, rlx.nnx), (nn, rlx.linen)], ids=["nnx", "linen"])
def pair(request):
    return request.param


def compare(pair, name, options, x=IMAGE, **arguments):
    """Checks parameters, result and gradients, and returns our report."""
    (params, stock), (our_params, ours) = (build(library, name, options) for library in pair)
    assert_close(our_params, params)
    params = like(params)
    cotangent = like(jax.eval_shape(lambda: stock(params, x, **arguments)))
    want, got = (
        jax.jit(with_gradients(lambda p, x, f=f: f(p, x, **arguments)))(cotangent, params, x)
        for f in (stock, ours)
    )
    assert jax.tree.map(lambda a: a.dtype, got) == jax.tree.map(lambda a: a.dtype, want)
    narrow = any(leaf.dtype.itemsize < 4 for leaf in jax.tree.leaves(want))
    assert_close(got, want, 2**-6 if narrow else 2e-5)
    return rlx.explain(ours, params, x, **arguments)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {"epsilon": 0.1}),
        ("float32", {"use_scale": False, "use_fast_variance": False}),
        ("bfloat16", {}),
        ("bfloat16", {"param_dtype": jnp.bfloat16}),
        ("float32", {"dtype": jnp.bfloat16}),
    ],
)
def test_covered_calls(pair, name, dtype, options):
    report = compare(pair, name, options, IMAGE.astype(jnp.dtype(dtype)))
    assert (len(report), report.near_misses) == (1, [])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LayerNorm", {"use_bias": False, "reduction_axes": (3,), "feature_axes": [-1]}),
        ("GroupNorm", {"num_groups": None, "group_size": 2, "reduction_axes": (-3, -2, -1)}),
    ],
)
def test_other_spellings_of_covered_calls(pair, name, options):
    assert len(compare(pair, name, options)) == 1


@pytest.mark.parametrize(
    ("name", "options", "arguments", "reason"),
    [
        *((name, {}, {"mask": IMAGE > -1}, "mask") for name in NAMES),
        ("LayerNorm", {"reduction_axes": (1, 2, 3)}, {}, "reduction_axes"),
        ("RMSNorm", {"reduction_axes": 1}, {}, "reduction_axes"),
    ],
)
def test_uncovered_calls_go_to_flax_and_say_why(pair, name, options, arguments, reason):
    report = compare(pair, name, options, **arguments)
    (miss,) = report.near_misses
    assert len(report) == 0
    assert reason in miss.reason
    assert reason in str(report)


def test_axis_name_goes_to_flax():
    def run(library):
        layer = library.LayerNorm(8, axis_name="shard", rngs=nnx.Rngs(0))
        return jax.vmap(layer, axis_name="shard")(IMAGE)

    np.testing.assert_array_equal(run(rlx.nnx), run(nnx))


@pytest.mark.parametrize(
    "x", [np.arange(16).reshape(2, 8), IMAGE + 1j * IMAGE[::-1]], ids=["int", "complex"]
)
def test_other_dtypes_follow_flax(pair, x):
    want, got = (apply(params, x) for params, apply in (build(m, "LayerNorm", {}) for m in pair))
    np.testing.assert_allclose(got, want, atol=1e-5, strict=True)


def test_constructors_are_flaxs(pair):
    for name in NAMES:
        stock, ours = (inspect.signature(getattr(library, name).__init__) for library in pair)
        assert list(ours.parameters) == list(stock.parameters)
    for library in pair:
        with pytest.raises(ValueError, match="does not divide"):
            build(library, "GroupNorm", {"num_groups": 3})


class ShiftedNorm(nnx.LayerNorm):
    def __call__(self, x):
        return super().__call__(x) + 1


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.first = self.shared = nnx.RMSNorm(8, rngs=rngs)
        self.rest = nnx.List(
            [nnx.GroupNorm(8, 2, rngs=rngs), nnx.Linear(8, 8, rngs=rngs), ShiftedNorm(8, rngs=rngs)]
        )
        self.stacked = nnx.vmap(lambda key: nnx.LayerNorm(8, rngs=nnx.Rngs(key)))(
            jax.random.split(rngs(), 3)
        )

    def __call__(self, x):
        for layer in (self.first, *self.rest, self.shared):
            x = layer(x)
        return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.stacked)


def test_accelerate_nnx():
    stock = NnxModel(nnx.Rngs(0))
    nnx.update(stock, jax.tree.map(jnp.asarray, like(nnx.state(stock))))
    fast = rlx.accelerate(stock)
    assert fast.first.scale.get_value() is stock.first.scale.get_value()
    expected = ["rms_norm", "group_norm", "fused_matmul_bias_act"]
    expected += ["layer_norm", "rms_norm", "layer_norm"]
    assert [entry.kind for entry in rlx.explain(fast, IMAGE)] == expected
    assert len(rlx.explain(rlx.accelerate(fast), IMAGE)) == 6
    assert len(rlx.explain(stock, IMAGE)) == 0

    step = nnx.jit(nnx.value_and_grad(lambda model: (model(IMAGE) * like(IMAGE)).sum()))
    assert_close(step(fast), step(stock), 1e-4)
    assert (isinstance(fast, NnxModel), type(fast).__name__) == (True, "NnxModel")
    assert fast.first is fast.shared
    assert fast.first.scale is not stock.first.scale
    assert "RMSNorm" in repr(fast)


def test_nnx_checkpoints_load_both_ways():
    for save, load in [(rlx.accelerate, lambda m: m), (lambda m: m, rlx.accelerate)]:
        saved, loaded = save(NnxModel(nnx.Rngs(0))), load(NnxModel(nnx.Rngs(1)))
        data = flax.serialization.msgpack_serialize(jax.tree.leaves(nnx.state(saved)))
        structure = jax.tree.structure(nnx.state(loaded))
        assert structure == jax.tree.structure(nnx.state(saved))
        nnx.update(loaded, structure.unflatten(flax.serialization.msgpack_restore(data)))
        assert_close(
            nnx.jit(NnxModel.__call__)(loaded, IMAGE),
            nnx.jit(NnxModel.__call__)(saved, IMAGE),
            1e-4,
        )


def test_accelerate_a_bare_layer():
    assert len(rlx.explain(rlx.accelerate(nnx.LayerNorm(8, rngs=nnx.Rngs(0))), IMAGE)) == 1
    layer = rlx.accelerate(nn.LayerNorm(epsilon=0.5))
    assert len(rlx.explain(layer.apply, layer.init(jax.random.key(0), IMAGE), IMAGE)) == 1
    assert layer.epsilon == 0.5


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return nn.Dense(8)(nn.RMSNorm()(x)), None


class LinenModel(nn.Module):
    groups: int

    def setup(self):
        self.norm = nn.GroupNorm(self.groups)
        self.jitted = nn.jit(Step)()
        self.recomputed = nn.remat(nn.LayerNorm)()
        self.loop = nn.scan(
            Step, variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )()
        self.ours = rlx.linen.LayerNorm()

    def __call__(self, x):
        return self.ours(self.loop(self.recomputed(self.jitted(self.encode(x))[0]), None)[0])

    def encode(self, x):
        return self.norm(x)


def test_accelerate_linen():
    stock = LinenModel(2)
    fast = rlx.accelerate(stock)
    params = jax.jit(stock.init)(jax.random.key(0), IMAGE)
    assert_close(jax.jit(fast.init)(jax.random.key(0), IMAGE), params)
    params = flax.serialization.from_bytes(params, flax.serialization.to_bytes(like(params)))

    counts = [len(rlx.explain(model.apply, params, IMAGE)) for model in (stock, fast, stock)]
    assert counts == [1, 7, 1]
    want, got = (
        jax.jit(with_gradients(m.apply))(like(IMAGE), params, IMAGE) for m in (stock, fast)
    )
    assert_close(got, want, 1e-4)
    assert isinstance(fast, LinenModel)
    assert rlx.accelerate(fast) == fast


def test_every_way_into_a_linen_model_is_accelerated():
    fast = rlx.accelerate(LinenModel(2))
    params = fast.init(jax.random.key(0), IMAGE, method="encode")
    for f in (
        lambda x: fast.apply(params, x, method="encode"),
        lambda x: fast.apply(params, x, method=LinenModel.encode),
        lambda x: fast.apply(params, x, method=lambda model, x: model.norm(x)),
        lambda x: fast.bind(params).encode(x),
        lambda x: fast.clone(groups=4).apply(params, x, method=fast.encode),
    ):
        assert len(rlx.explain(f, IMAGE)) == 1


def test_an_accelerated_linen_module_keeps_its_name_in_a_parent():
    class Parent(nn.Module):
        wrap: object

        @nn.compact
        def __call__(self, x):
            return self.wrap(Step())(x)[0] + self.wrap(Step(name="named"))(x)[0]

    stock, fast = Parent(lambda module: module), Parent(rlx.accelerate)
    params = stock.init(jax.random.key(0), IMAGE)
    assert_close(fast.init(jax.random.key(0), IMAGE), params)
    assert len(rlx.explain(fast.apply, params, IMAGE)) == 2


def test_accelerated_models_pickle():
    fast = pickle.loads(pickle.dumps(rlx.accelerate(LinenModel(2))))
    assert len(rlx.explain(fast.init, jax.random.key(0), IMAGE, method="encode")) == 1
    layer = pickle.loads(pickle.dumps(rlx.accelerate(ShiftedNorm(8, rngs=nnx.Rngs(0)))))
    assert len(rlx.explain(layer, IMAGE)) == 1


@pytest.mark.parametrize("thing", [nn.LayerNorm, {"params": {}}, jnp.sin])
def test_accelerate_takes_only_models(thing):
    with pytest.raises(TypeError, match=r"but got .*rlx\.(accelerate|fuse)\("):
        rlx.accelerate(thing)


def test_a_linen_model_keeps_its_own_constructor_and_hash():
    class Custom(nn.Module):
        table: dict
        gain = 1

        def __init__(self, table, parent=None, name=None):
            for key, value in {
                "table": table,
                "gain": table["gain"],
                "parent": parent,
                "name": name,
            }.items():
                object.__setattr__(self, key, value)
            self.__post_init__()

        def __hash__(self):
            return 7

        @nn.compact
        def __call__(self, x):
            return nn.LayerNorm()(x) * self.gain

    stock = Custom({"gain": 3})
    fast, params = rlx.accelerate(stock), stock.init(jax.random.key(0), IMAGE)
    assert_close(fast.apply(params, IMAGE), stock.apply(params, IMAGE))
    assert hash(fast) == hash(stock)


def test_a_call_left_to_linen_is_captured_once():
    layer = rlx.linen.LayerNorm(use_bias=False, use_scale=False)
    _, state = layer.apply({}, IMAGE, mask=IMAGE > -1, capture_intermediates=True)
    assert len(state["intermediates"]["__call__"]) == 1


def test_an_nnx_subclass_that_is_no_pytree():
    class Plain(nnx.LayerNorm, pytree=False):
        pass

    stock = Plain(8, rngs=nnx.Rngs(0))
    assert_close(nnx.jit(lambda layer: layer(IMAGE))(rlx.accelerate(stock)), stock(IMAGE))
