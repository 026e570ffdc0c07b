"""Every kernel on four virtual devices."""

import functools

import jax
import numpy as np
import pytest
import references
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import (
    INTERPRETER,
    assert_close,
    in_float64,
    like,
    normal,
    param,
    widen,
    with_gradients,
)

import rlx_jax as rlx
from rlx_jax.bench.case import LAYER_TOLERANCES
from rlx_jax.bench.specs import DIFFERENTIABLE, SPECS
from rlx_jax.bench.specs.losses import TERMS
from rlx_jax.core.kernel import KERNELS

EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto
INTERPRETED = [
    kind for kind, kernel in KERNELS.items() if INTERPRETER in kernel.backends("backward")
]
# On an Auto mesh.
GATHERED_BY_XLA = ("grouped_matmul", "scaled_grouped_matmul", "fft", "partitioned_conv")
GATHERED_BY_XLA += ("dequant_grouped_matmul", "dequant_grouped_matmul_mlx", "welch_peaks")
USUAL = ("rms_norm", "group_norm", "dot_product_attention", "softmax_cross_entropy")
# With `interpret=None`, a call gets this CPU's native.
every_native = pytest.mark.parametrize(
    ("kind", "interpret"),
    [param(kind, INTERPRETER, extended=kind not in USUAL) for kind in INTERPRETED]
    + [(kind, None) for kind in (*USUAL, "layer_norm")]
    + [("layer_norm", "mosaic_tpu")] * (INTERPRETER == "triton"),
)
two_natives = pytest.mark.parametrize("interpret", [None, INTERPRETER])


def make_mesh(shape, *types):
    devices = np.array(jax.devices("cpu")[: np.prod(shape)]).reshape(shape)
    return Mesh(devices, ("data", "model")[: len(shape)], axis_types=types)


def arguments(kind):
    operands = SPECS[kind].cases["small"].operands()
    return like(jax.eval_shape(SPECS[kind].functions("small")[0], *operands)), *operands


@functools.cache
def expected(kind):
    return in_float64(with_gradients(SPECS[kind].functions("small")[1]), *arguments(kind))


def run(kind, mesh, data=("data",), weight=(), wrap=lambda f, specs: f):
    """Checks values and gradients, and returns the report and the compiled program."""
    ours, args = SPECS[kind].functions("small")[0], arguments(kind)
    want = expected(kind)
    specs = [P(*data) if arg.ndim > 1 else P(*weight) for arg in args]
    placed = [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(args, specs, strict=True)]
    f = jax.jit(with_gradients(wrap(ours, specs[1:])))
    with jax.set_mesh(mesh):
        report, compiled = rlx.explain(f, *placed), f.lower(*placed).compile()
        result, gradients = compiled(*placed)
    is_layer = SPECS[kind].cases["small"].tolerances is LAYER_TOLERANCES
    assert_close((result, gradients), want, 2e-5 if is_layer else None)
    if mesh.explicit_axes:
        assert [jax.typeof(g) for g in gradients] == [jax.typeof(p) for p in placed[1:]]
    return report, compiled.as_text()


def paths(report):
    return [entry.path for entry in report]


def manual(f, specs):
    return jax.shard_map(f, in_specs=tuple(specs), out_specs=P("data"), axis_names={"data"})


@every_native
def test_explicit_mesh_stays_native(kind, interpret):
    with rlx.dispatch(interpret=interpret):
        report, hlo = run(kind, make_mesh((2, 2), EXPLICIT, EXPLICIT), data=[("data", "model")])
    assert paths(report) == ["native"] * 2
    assert "all-gather" not in hlo


@pytest.mark.extended
@every_native
def test_shard_map_stays_native(kind, interpret):
    with rlx.dispatch(interpret=interpret):
        report, hlo = run(kind, make_mesh((4,), AUTO), wrap=manual)
    assert paths(report) == ["native"] * 2
    assert "all-gather" not in hlo


@pytest.mark.parametrize(
    ("kind", "mesh", "interpret"),
    [("fused_attention_block", "explicit", None)]
    + [
        param(kind, mesh, INTERPRETER, extended=mesh != "explicit" or "attention" not in kind)
        for kind in DIFFERENTIABLE
        if kind not in INTERPRETED and not SPECS[kind].compiles_slowly
        for mesh in ("explicit", "auto", "manual")
    ],
)
def test_every_other_kernel(kind, mesh, interpret):
    wrap = {"wrap": manual} if mesh == "manual" else {}
    with rlx.dispatch(interpret=interpret):
        _, hlo = run(kind, make_mesh((4,), EXPLICIT if mesh == "explicit" else AUTO), **wrap)
    assert "all-gather" not in hlo or (mesh == "auto" and kind in GATHERED_BY_XLA)


@two_natives
def test_partly_manual_mesh_stays_native(interpret):
    with rlx.dispatch(interpret=interpret):
        report, _ = run("group_norm", make_mesh((2, 2), EXPLICIT, EXPLICIT), wrap=manual)
    assert paths(report) == ["native"] * 2


@pytest.mark.parametrize(
    ("kind", "types"),
    [param(kind, (AUTO, AUTO), extended=kind not in USUAL) for kind in INTERPRETED]
    + [("group_norm", (EXPLICIT, AUTO))],
)
def test_auto_mesh_goes_common(kind, types):
    # No native runs here, but one must be on offer for the mesh to be the reason that is given.
    with rlx.dispatch(interpret=None if kind in USUAL else INTERPRETER):
        report, hlo = run(kind, make_mesh((2, 2), *types))
    assert paths(report) == ["common"] * 2
    assert all("Auto" in entry.reason for entry in report)
    assert "all-gather" not in hlo or KERNELS[kind].maps_in_a_loop


@two_natives
@pytest.mark.parametrize(("shape", "types"), [((1,), [AUTO]), ((4, 1), [EXPLICIT, AUTO])])
def test_an_auto_axis_of_size_one_is_no_sharding(shape, types, interpret):
    with rlx.dispatch(interpret=interpret):
        report, _ = run("group_norm", make_mesh(shape, *types))
    assert paths(report) == ["native"] * 2


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        ("rms_norm", ("data", None, "model")),
        ("layer_norm", ("data", None, "model")),
        ("group_norm", ("data", None, "model")),
        ("group_norm", ("data", None, None, "model")),
    ],
)
def test_sharded_reduction_axis_goes_common(kind, data):
    report, _ = run(kind, make_mesh((2, 2), EXPLICIT, EXPLICIT), data)
    assert paths(report) == ["common"] * 2
    assert all("sharded over ('model',)" in entry.reason for entry in report)


@pytest.mark.parametrize("key_heads", [1, 2])
def test_attention_splits_over_heads(key_heads):
    """What the batch or the heads share is not split, and its gradient is summed."""
    mesh, heads = make_mesh((2, 2), EXPLICIT, EXPLICIT), P("data", None, "model")
    query, key, bias = normal(2, 3, 4, 8), normal(2, 5, key_heads, 8), normal(4, 1, 5)
    args, of_keys = (
        (like(query), query, key, like(key), bias),
        heads if key_heads > 1 else P("data"),
    )
    want = in_float64(with_gradients(references.dot_product_attention), *args)
    f = jax.jit(with_gradients(rlx.dot_product_attention))
    with jax.set_mesh(mesh):
        placed = jax.device_put(args, (heads, heads, of_keys, of_keys, P("model")))
        assert paths(rlx.explain(f, *placed)) == ["native"] * 2
        compiled = f.lower(*placed).compile()
        assert_close(compiled(*placed), want)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.extended
@pytest.mark.interpreter
@pytest.mark.parametrize("kind", ["selective_scan", "mamba2", "gated_delta_net"])
def test_scans_split_over_heads_or_channels(kind):
    ours, reference = (with_gradients(getattr(module, kind)) for module in (rlx, references))
    heads, args = P("data", None, "model"), list(arguments(kind)[1:6])
    specs = [heads] * 5
    if kind != "gated_delta_net":
        is_first = kind == "selective_scan"
        args = [*args[:2], -abs(normal(6, 3) if is_first else normal(2)), *args[2:4]]
        specs[2:] = P("model"), *[P("data") if is_first else heads] * 2
    cotangent = like(jax.eval_shape(getattr(rlx, kind), *args))
    want = in_float64(reference, cotangent, *args)
    with jax.set_mesh(make_mesh((2, 2), EXPLICIT, EXPLICIT)), rlx.dispatch(interpret=INTERPRETER):
        placed = jax.device_put([cotangent, *args], [(heads, P("data", "model")), *specs])
        compiled = jax.jit(ours).lower(*placed).compile()
        assert_close(compiled(*placed), want, 2e-5)
    assert "all-gather" not in compiled.as_text()


def test_attention_loops_on_an_auto_mesh_gather_nothing():
    mesh, x = make_mesh((2, 2), AUTO, AUTO), normal(2, 300, 2, 8)
    options = {"is_causal": True, "key_value_seq_lengths": np.int32([300, 20])}
    ours, reference = (
        with_gradients(functools.partial(module.dot_product_attention, **options))
        for module in (rlx, references)
    )
    args = like([x] * 4)
    placed = jax.device_put(args, NamedSharding(mesh, P("data", None, "model")))
    compiled = jax.jit(ours).lower(*placed).compile()
    assert_close(compiled(*placed), in_float64(reference, *args))
    assert "all-gather" not in compiled.as_text()


def vocabulary_loss(labels, axis_name=None, **options):
    options = {"logit_softcap": 9.0, **options}

    def reference(hidden, kernel, bias):
        loss = references.linear_cross_entropy(hidden, kernel, labels, bias=bias, **options)
        return loss * (labels >= 0)

    def ours(hidden, kernel, bias, labels=labels):
        return rlx.linear_cross_entropy(
            hidden, kernel, labels, bias=bias, axis_name=axis_name, **options
        )

    return ours, reference


SPLIT = P("data"), P("data"), P(None, "model"), P("model")


@pytest.mark.parametrize(
    ("is_manual", "interpret", "options"),
    [
        (False, None, {**TERMS, "logit_softcap": None}),
        (True, None, TERMS),
        param(True, None, {}, extended=True),
        param(False, INTERPRETER, {}, extended=True),
    ],
)
def test_a_vocabulary_is_never_gathered(is_manual, interpret, options):
    labels = np.arange(12).reshape(4, 3) * 5 % 24
    labels[1, 1] = -100
    ours, reference = vocabulary_loss(labels, "model" if is_manual else None, **options)
    if is_manual:
        ours = jax.shard_map(ours, in_specs=(*SPLIT[1:], P("data")), out_specs=P("data"))
    args = normal(4, 3), normal(4, 3, 8), normal(8, 24), normal(24)
    want = in_float64(with_gradients(reference), *args)
    args[1][1, 1] = np.nan  # The ignored token.
    with jax.set_mesh(make_mesh((2, 2), EXPLICIT, EXPLICIT)), rlx.dispatch(interpret=interpret):
        placed = jax.device_put(args, SPLIT)
        labels, invalid = jax.device_put((labels, np.tile([24, -1, 0], (4, 1))), P("data"))
        f = jax.jit(with_gradients(lambda *operands: ours(*operands, labels)))
        calls = 2 if options is TERMS else 1  # The mean of capped logits takes a pass of its own.
        assert paths(rlx.explain(f, *placed)) == ["native"] * 2 * calls
        compiled = f.lower(*placed).compile()
        assert_close(compiled(*placed), want, 2e-5)
        invalid = jax.jit(ours)(*placed[1:], invalid)
    assert "all-gather" not in compiled.as_text()
    assert np.isnan(invalid).tolist() == [[True, True, False]] * 4


@pytest.mark.parametrize("classes", [1100, param(1024, extended=True), param(1102, extended=True)])
def test_nor_is_a_vocabulary_of_several_pieces_on_an_auto_mesh(classes):
    labels = np.arange(2048).reshape(4, 512) * 7 % classes
    ours, reference = map(with_gradients, vocabulary_loss(labels))
    args = normal(4, 512), normal(4, 512, 8), normal(8, classes), normal(classes)
    mesh = make_mesh((2, 2), AUTO, AUTO)
    placed = jax.device_put(args, tuple(NamedSharding(mesh, spec) for spec in SPLIT))
    compiled = jax.jit(ours).lower(*placed).compile()
    assert_close(compiled(*placed), in_float64(reference, *args), 2e-5)
    assert "while" in compiled.as_text()
    assert "all-gather" not in compiled.as_text()


def test_axis_name_needs_a_shard_map():
    with pytest.raises(ValueError, match="enclosing shard_map, but got 'model'"):
        rlx.linear_cross_entropy(normal(2, 4), normal(4, 6), np.int32([0, 1]), axis_name="model")


MASK, LABELS = normal(4, 4, 8) > -1, np.arange(16).reshape(4, 4) % 8
PREPARED_IN_JNP = {
    "ada_layer_norm": (rlx.ada_layer_norm, normal(4, 4, 8), normal(4, 1, 8), normal(8)),
    "rope": (rlx.rope, normal(4, 4, 4, 8), LABELS),
    "soft": (
        lambda x, y, m: rlx.softmax_cross_entropy(x, y, -1, m),
        normal(4, 4, 8),
        MASK / 8,
        MASK,
    ),
    "integer": (
        lambda x, y, m: rlx.softmax_cross_entropy_with_integer_labels(x, y, -1, m),
        *(normal(4, 4, 8), LABELS, MASK),
    ),
}


@pytest.mark.parametrize("name", PREPARED_IN_JNP)
@pytest.mark.parametrize(
    "places",
    [
        (0, 2, 0, -1),
        param((0, None, None, 0), extended=True),
        param((None, 1, -1, 0), extended=True),
    ],
)
def test_operands_that_are_sharded_in_other_ways(name, places):
    """The first operand has its own axes on "data" and "model", and the others have theirs."""

    def placed(array, data, model):
        spec = [None] * array.ndim
        for axis, mesh_axis in ((data, "data"), (model, "model")):
            if axis is not None:
                spec[axis] = mesh_axis
        return jax.device_put(array, P(*spec))

    op, x, *others = PREPARED_IN_JNP[name]
    f = jax.jit(jax.value_and_grad(lambda x, *others: jax.numpy.sin(op(x, *others)).sum()))
    want = f(x, *others)
    with jax.set_mesh(make_mesh((2, 2), EXPLICIT, EXPLICIT)):
        got = f(placed(x, *places[:2]), *(placed(array, *places[2:]) for array in others))
    assert_close(got, want)


@two_natives
def test_resize_splits_over_rows(interpret):
    with rlx.dispatch(interpret=interpret):
        report, hlo = run(
            "resize_nearest_2x", make_mesh((2, 2), EXPLICIT, EXPLICIT), ("data", "model")
        )
    assert paths(report) == ["native"] * 2
    assert "all-gather" not in hlo


@pytest.mark.parametrize("kind", ["layer_norm", "group_norm"])
def test_weights_sharded_over_the_data_axis_are_gathered(kind):
    report, _ = run(kind, make_mesh((4,), EXPLICIT), weight=["data"])
    assert paths(report) == ["native"] * 2


def test_jit_shardings_alone_go_common():
    sharding = NamedSharding(make_mesh((4,), AUTO), P("data"))
    f, x = jax.jit(rlx.rms_norm, in_shardings=sharding), normal(8, 16)
    assert paths(rlx.explain(f, x)) == ["common"]
    assert "all-gather" not in f.lower(x).compile().as_text()
    with rlx.dispatch("force_native"), pytest.raises(rlx.LegalizeError, match="shard_map"):
        f(x)


@pytest.mark.parametrize("axis_type", [EXPLICIT, AUTO])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_per_example_hessian_products(axis_type, wrap):
    def products(f):
        def one(x, scale):
            gradient = jax.grad(lambda scale: (f(x, scale) ** 3).sum())
            return jax.jvp(gradient, (scale,), (scale,))[1]

        return jax.vmap(one, (0, None))

    ours, reference = SPECS["layer_norm"].functions("small")
    x, scale, _ = SPECS["layer_norm"].cases["small"].operands()
    mesh = make_mesh((4,), axis_type)
    placed = jax.device_put((x, scale), (NamedSharding(mesh, P("data")), NamedSharding(mesh, P())))
    with jax.set_mesh(mesh):
        got = wrap(products(ours))(*placed)
    assert_close(got, in_float64(products(reference), x, scale), 1e-4)


@pytest.mark.parametrize("axis_type", [EXPLICIT, AUTO])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_sharded_arrays_with_no_mesh_in_context(axis_type, wrap):
    ours, reference = map(with_gradients, SPECS["layer_norm"].functions("small"))
    x, scale, _ = SPECS["layer_norm"].cases["small"].operands()
    mesh = make_mesh((4,), axis_type)
    rows, whole = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
    args = like(x), x, scale
    assert_close(
        wrap(ours)(*jax.device_put(args, (rows, rows, whole))), in_float64(reference, *args)
    )


@pytest.mark.parametrize(("axis_type", "path"), [(EXPLICIT, "native"), (AUTO, "common")])
def test_unplaced_arrays_follow_the_mesh_in_context(axis_type, path, monkeypatch, capsys):
    monkeypatch.setenv("RLX_DISPATCH_REPORT", "1")
    f, x = jax.jit(lambda x: rlx.rms_norm(x)), normal(8, 16)
    with jax.set_mesh(make_mesh((4,), axis_type)):
        (entry,) = rlx.explain(f, x)
        assert_close(f(x), references.rms_norm(widen(x)))
    assert entry.path == path
    assert entry.reason in capsys.readouterr().err


def test_explain_counts_the_devices_that_jit_does():
    mesh, x = make_mesh((4,), AUTO), normal(8, 16)
    after = jax.shard_map(lambda y: y, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    assert paths(rlx.explain(lambda x: after(rlx.rms_norm(x)), x)) == ["common"]
    unused = jax.device_put(x, NamedSharding(mesh, P("data")))
    assert paths(rlx.explain(lambda x, unused: rlx.rms_norm(x), x, unused)) == ["native"]


def test_weight_gradients_are_rounded_after_the_sum_across_devices():
    mesh, x = make_mesh((4,), EXPLICIT), np.ones((8, 16), "f2")
    cotangent = x * np.float16([40000, 40000, -40000, -40000, 0, 0, 0, 0])[:, None]
    with jax.set_mesh(mesh):
        placed = jax.device_put((cotangent, x), P("data"))
        _, (_, dscale) = jax.jit(with_gradients(rlx.rms_norm))(*placed, x[0])
    np.testing.assert_allclose(dscale, 0, atol=0.1)
