"""For each kernel, a function that draws a `Case` of random sizes and options."""

import cases as c
import numpy as np
from cases import Case

ACTIVATIONS = [None, "relu", "silu", "gelu"]


class Draw:
    def __init__(self, *seed):
        self.rng = np.random.default_rng(seed)

    def one_of(self, options):
        return options[self.rng.integers(len(options))]

    def flag(self):
        return self.one_of([False, True])

    def few(self):
        return self.one_of([1, 2, 3, 5])

    def size(self):
        """On either side of the kernels' block sizes."""
        return self.one_of([1, 3, 7, 8, 17, 33, 64, 65, 130])

    def rows(self):
        return (self.few(), *[self.few()] * self.flag(), self.size() + 2)


def _row_norm(d):
    return c._norm("", d.rows(), d.flag(), d.flag(), d.flag(), epsilon=d.one_of([1e-3, 0.5]))


def _group_norm(d):
    groups, pixels = d.few(), [d.few() + 1 for _ in range(d.one_of([1, 2, 3]))]
    shape = (d.few(), *pixels, groups * (d.few() + 1))
    options = {"num_groups": groups, "activation": d.one_of(ACTIVATIONS), "epsilon": 0.01}
    return c._norm("", shape, d.flag(), d.flag(), **options)


def _adaptive(d):
    shape = d.rows()
    weights = [(*(d.one_of([1, n]) for n in shape[:-1]), shape[-1]) for _ in range(2)]
    return Case("", (shape, *weights), {"rms": d.flag(), "epsilon": 0.01})


def _attention(d):
    batch, heads, size = d.few(), d.few(), d.one_of([4, 8, 24])
    query, key = (
        (batch, d.size(), heads * d.one_of([1, 2]), size),
        (batch, d.size() + 1, heads, size),
    )
    options = {"is_causal": d.flag(), "logit_softcap": d.one_of([None, 2.0])}
    options["local_window_size"] = d.one_of([None, (d.few(), d.few())])
    return c._attention("", query, key, d.one_of([None, 6]), d.one_of([None, key[1:2]]), **options)


def _reduce(d):
    shape = (d.few(), d.size(), d.few())
    options = {"op": d.one_of(["sum", "mean", "max", "min"]), "keepdims": d.flag()}
    return Case("", (shape,), {"axis": d.one_of([0, 1, -1, (0, 2), (1, 2)]), **options})


def _conv(d):
    groups, channels = d.one_of([(1, 3), (1, 48), (2, 2), (4, 1)])
    window, dilation, strides = (
        (d.one_of(sizes), d.one_of(sizes)) for sizes in ([1, 2, 3, 3], [1, 1, 2], [1, 1, 2])
    )
    padding = tuple((d.one_of([-1, 0, 1, 2]), d.one_of([0, 1, 3])) for _ in range(2))
    image, kernel = (
        (2, 8 + d.few(), 12 + d.few(), groups * channels),
        (*window, channels, groups * channels),
    )
    options = {"strides": strides, "kernel_dilation": dilation, "feature_group_count": groups}
    return c._conv("", image, kernel, padding, activation=d.one_of(ACTIVATIONS), **options)


def _product(d, *weights, **options):
    x, n = d.rows(), d.size()
    sizes = {"k": x[-1], "n": n, "r": d.few()}
    return c._weighted("", [x], [tuple(map(sizes.get, dims)) for dims in weights], options)


def _residual_product(d):
    x, n = d.rows(), d.size()
    return c._weighted("", [x, (*x[:-1], n)], [(x[-1], n)], call=lambda f, x, r, w: f(x, w, r))


def _selective_scan(d):
    batch, steps, channels, size = d.few(), d.size() + 1, d.size(), d.few()
    ids = d.one_of([None, d.rng.integers(2, size=(batch, steps)).cumsum(1) // 4])
    state = d.one_of([None, (batch, channels, size)])
    return c._scan("", (batch, steps, channels), (batch, steps, size), state, segment_ids=ids)


def _mamba2(d):
    x, size = (d.few(), d.size() + 1, d.few(), d.few()), d.few()
    state = d.one_of([None, (x[0], *x[2:], size)])
    return c._scan("", x, (*x[:2], d.one_of([1, x[2]]), size), state)


def _cell(gates):
    def draw(d):
        x, size = (d.few(), d.few() + 1, d.size()), d.size()
        weights = [(x[2], gates * size), (size, gates * size), *[(gates * size,)] * d.flag()]
        return c._weighted("", [x], weights, {"reverse": d.flag()})

    return draw


def _block(d):
    heads, width = d.few(), d.few() + 2
    options = {"num_heads": heads, "is_causal": d.flag(), "rope_theta": d.one_of([None, 9.0])}
    return c._weighted(
        "", [(d.few(), d.size(), width)], [(width, 12 * heads), (4 * heads, width)], options
    )


def _layer(d):
    options = {"num_heads": d.one_of([1, 2, 4]), "epsilon": (0.1, 0.2), "is_causal": d.flag()}
    return c._weighted("", [(d.few(), d.size(), 8)], c._LAYER, options)


def _scene(make, **options):
    return lambda d: make("", 1, d.size(), d.size(), d.few() * 5, size=0.8, **options)


GENERATORS = {
    "rms_norm": _row_norm,
    "layer_norm": _row_norm,
    "group_norm": _group_norm,
    "resize_nearest_2x": lambda d: Case("", ((d.few(), d.few(), d.size(), d.size()),)),
    "residual_rms_norm": lambda d: c._residual("", d.rows(), d.flag()),
    "residual_layer_norm": lambda d: c._residual("", d.rows(), d.flag()),
    "ada_layer_norm": _adaptive,
    "swiglu": lambda d: Case("", (d.rows(),) * 2),
    "gated_residual": lambda d: Case("", (shape := d.rows(), shape, shape[d.flag() :])),
    "rope": lambda d: Case(
        "", ((d.few(), d.size(), d.few(), 2 * d.few()),), {"interleaved": d.flag()}
    ),
    "softmax_cross_entropy": lambda d: Case("", (d.rows(),) * 2),
    "softmax_cross_entropy_with_integer_labels": lambda d: c._integer_labels("", d.rows()),
    "linear_cross_entropy": lambda d: c._projected("", d.rows(), d.size() + 1),
    "dot_product_attention": _attention,
    "fft": lambda d: Case("", ((d.few(), 2 * d.size()),), {"inverse": d.flag()}),
    "reduce": _reduce,
    "fused_matmul_bias_act": lambda d: _product(d, "kn", "n", activation=d.one_of(ACTIVATIONS)),
    "fused_matmul_residual": _residual_product,
    "lora_matmul": lambda d: _product(d, "kn", "kr", "rn", scale=0.5),
    "grouped_matmul": lambda d: c._weighted(
        "", [(d.size(), 5)], [(d.few() + 1, 5, d.size())], call=c._by_expert
    ),
    "fused_conv_bias_act": _conv,
    "partitioned_conv": lambda d: c._weighted("", [d.rows()], [(d.size(),)], {"block": d.size()}),
    "selective_scan": _selective_scan,
    "mamba2": _mamba2,
    "gated_delta_net": lambda d: c._delta(
        "", (d.few(), d.size() + 1, d.few(), 4), d.few(), d.flag(), d.flag()
    ),
    "lstm": _cell(4),
    "gru": _cell(3),
    "rnn": _cell(1),
    "fused_attention_block": _block,
    "fused_transformer_layer": _layer,
    "gaussian_splat_render": _scene(c._viewed),
    "gaussian_splat_prepare": _scene(c._viewed, background=False),
    "gaussian_splat_rasterize": _scene(c._on_screen),
}
