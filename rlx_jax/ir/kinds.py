"""The capability table: the one place where a kind of operation is classified."""

import enum
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Self


class OpCaps(enum.Flag):
    """The capabilities of a kind of operation: what the passes may assume about it.

    Flags combine with `|`. Each has a predicate on `OpKind`, such as `is_elementwise`, and
    `register_op` takes them as `caps`.

    Attributes:
        NONE: Nothing may be assumed.
        ELEMENTWISE: Each element of the result depends on one element of each operand. `fuse` may
            run such an op inside the kernel beside it.
        BLAS: It is a matmul, a convolution or the like. The patterns for epilogues, attention and
            the linear loss start from these.
        FUSION_BOUNDARY: It is fused only as a named part of a pattern, and never as a neighbour.
        REDUCTION: It combines the elements along an axis. The patterns for norms, softmax and
            losses start from these.
        LEAF: It has no operands, so a backend need not claim it.
        CONST_FOLDABLE: It may be evaluated while tracing if all its operands are constants.
        FUSED: It is a composite, which a backend either runs whole or has decomposed.
        TRANSFORM: It is a resampling step, and adjacent ones may become one kernel.
        NESTED_BODY: It holds sub-programs, which the passes enter.
        NONDETERMINISTIC: It draws random numbers, so it is never folded or merged.
    """

    NONE = 0
    ELEMENTWISE = enum.auto()
    BLAS = enum.auto()
    FUSION_BOUNDARY = enum.auto()
    REDUCTION = enum.auto()
    LEAF = enum.auto()
    CONST_FOLDABLE = enum.auto()
    FUSED = enum.auto()
    TRANSFORM = enum.auto()
    NESTED_BODY = enum.auto()
    NONDETERMINISTIC = enum.auto()


class Classified(enum.StrEnum):
    """A string enum whose members cannot be defined without their capabilities."""

    _caps: OpCaps

    def __new__(cls, name: str, caps: OpCaps | None = None) -> Self:
        if not isinstance(caps, OpCaps):
            raise TypeError(
                f"Every kind must be classified, but {name!r} has {caps!r} for its capabilities. "
                "Give it OpCaps flags, or OpCaps.NONE."
            )
        member = str.__new__(cls, name)
        member._value_ = name
        member._caps = caps
        return member

    @property
    def caps(self) -> OpCaps:
        """The kind's row of the capability table."""
        return self._caps

    @property
    def is_elementwise(self) -> bool:
        """Whether each element of the result depends on one element of each operand."""
        return OpCaps.ELEMENTWISE in self._caps

    @property
    def is_blas(self) -> bool:
        """Whether it is a matmul or a convolution, of the sort that vendor libraries run."""
        return OpCaps.BLAS in self._caps

    @property
    def is_fusion_boundary(self) -> bool:
        """Whether fusion must stop at it, unless a pattern names it as one of its parts."""
        return OpCaps.FUSION_BOUNDARY in self._caps

    @property
    def is_reduction(self) -> bool:
        """Whether it combines the elements along an axis."""
        return OpCaps.REDUCTION in self._caps

    @property
    def is_leaf(self) -> bool:
        """Whether it has no operands."""
        return OpCaps.LEAF in self._caps

    @property
    def is_const_foldable(self) -> bool:
        """Whether it may be evaluated ahead of time when all its operands are constants."""
        return OpCaps.CONST_FOLDABLE in self._caps

    @property
    def is_fused(self) -> bool:
        """Whether it is a composite, which a backend either runs whole or has decomposed."""
        return OpCaps.FUSED in self._caps

    @property
    def is_transform_eligible(self) -> bool:
        """Whether it is a resampling step that may join a transform region."""
        return OpCaps.TRANSFORM in self._caps

    @property
    def has_nested_body(self) -> bool:
        """Whether it holds sub-programs, as a loop or a branch does."""
        return OpCaps.NESTED_BODY in self._caps

    @property
    def is_nondeterministic(self) -> bool:
        """Whether it draws random numbers, and so is never folded or merged."""
        return OpCaps.NONDETERMINISTIC in self._caps


_C = OpCaps


@enum.unique
class OpKind(Classified):
    """A kind of operation, which is one row of the capability table.

    A member equals its lower-case name, so any function that takes a kind takes that string too.
    Its `caps` property holds its `OpCaps` flags.

    Examples:
        >>> OpKind.MATMUL == "matmul", OpKind.MATMUL.is_fusion_boundary
        (True, True)
    """

    # Leaves
    INPUT = "input", _C.LEAF
    PARAM = "param", _C.LEAF
    CONSTANT = "constant", _C.LEAF

    # Elementwise
    ACTIVATION = "activation", _C.ELEMENTWISE | _C.CONST_FOLDABLE
    CAST = "cast", _C.ELEMENTWISE | _C.CONST_FOLDABLE
    STOP_GRADIENT = "stop_gradient", _C.ELEMENTWISE
    BINARY = "binary", _C.ELEMENTWISE | _C.CONST_FOLDABLE
    COMPARE = "compare", _C.ELEMENTWISE | _C.CONST_FOLDABLE
    WHERE = "where", _C.ELEMENTWISE
    FMA = "fma", _C.ELEMENTWISE
    ELEMENTWISE_REGION = "elementwise_region", _C.ELEMENTWISE
    BATCH_ELEMENTWISE_REGION = "batch_elementwise_region", _C.ELEMENTWISE
    CLAMP = "clamp", _C.NONE
    RELU_BACKWARD = "relu_backward", _C.NONE
    ACTIVATION_BACKWARD = "activation_backward", _C.NONE
    COMPLEX_NORM_SQ = "complex_norm_sq", _C.NONE
    COMPLEX_NORM_SQ_BACKWARD = "complex_norm_sq_backward", _C.NONE
    CONJUGATE = "conjugate", _C.NONE
    SPLINE_ACTIVATION = "spline_activation", _C.NONE
    SPLINE_ACTIVATION_BACKWARD_X = "spline_activation_backward_x", _C.NONE
    SPLINE_ACTIVATION_BACKWARD_COEFF = "spline_activation_backward_coeff", _C.NONE
    FUSED_SWIGLU = "fused_swiglu", _C.FUSED
    GATED_RESIDUAL = "gated_residual", _C.FUSED
    GATED_RESIDUAL_BACKWARD = "gated_residual_backward", _C.NONE

    # Quantisation
    QUANTIZE = "quantize", _C.NONE
    DEQUANTIZE = "dequantize", _C.NONE
    FAKE_QUANTIZE = "fake_quantize", _C.NONE
    FAKE_QUANTIZE_LSQ = "fake_quantize_lsq", _C.NONE
    FAKE_QUANTIZE_LSQ_BACKWARD_X = "fake_quantize_lsq_backward_x", _C.NONE
    FAKE_QUANTIZE_LSQ_BACKWARD_SCALE = "fake_quantize_lsq_backward_scale", _C.NONE
    FAKE_QUANTIZE_BACKWARD = "fake_quantize_backward", _C.NONE
    DEQUANT_GROUPED_MATMUL = "dequant_grouped_matmul", _C.BLAS | _C.FUSION_BOUNDARY
    DEQUANT_GROUPED_MATMUL_MLX = "dequant_grouped_matmul_mlx", _C.BLAS | _C.FUSION_BOUNDARY
    DEQUANT_MOE_WEIGHTS = "dequant_moe_weights", _C.BLAS | _C.FUSION_BOUNDARY
    SCALED_GROUPED_MATMUL = "scaled_grouped_matmul", _C.BLAS | _C.FUSION_BOUNDARY
    DEQUANT_MATMUL = "dequant_matmul", _C.BLAS | _C.FUSION_BOUNDARY
    SYNTH_MATMUL = "synth_matmul", _C.BLAS | _C.FUSION_BOUNDARY
    SYNTH_MATMUL_BACKWARD = "synth_matmul_backward", _C.NONE
    SYNTH_RECONSTRUCT = "synth_reconstruct", _C.NONE
    Q_MATMUL = "q_matmul", _C.BLAS | _C.FUSION_BOUNDARY
    Q_CONV_2D = "q_conv_2d", _C.BLAS | _C.FUSION_BOUNDARY
    SCALED_MATMUL = "scaled_matmul", _C.BLAS | _C.FUSION_BOUNDARY
    SCALED_QUANTIZE = "scaled_quantize", _C.NONE
    SCALED_QUANT_SCALE = "scaled_quant_scale", _C.NONE
    SCALED_DEQUANTIZE = "scaled_dequantize", _C.NONE

    # Shapes and indexing
    TRANSFORM_REGION = "transform_region", _C.NONE
    RESIZE_NEAREST_2X = "resize_nearest_2x", _C.TRANSFORM
    INTERPOLATE_3D = "interpolate_3d", _C.NONE
    RESHAPE = "reshape", _C.CONST_FOLDABLE
    TRANSPOSE = "transpose", _C.NONE
    NARROW = "narrow", _C.NONE
    CONCAT = "concat", _C.NONE
    EXPAND = "expand", _C.CONST_FOLDABLE
    GATHER = "gather", _C.NONE
    REVERSE = "reverse", _C.NONE
    PAD = "pad", _C.NONE
    SLICE = "slice", _C.NONE
    TILE = "tile", _C.NONE
    TRILU = "trilu", _C.NONE
    GATHER_BACKWARD = "gather_backward", _C.NONE
    SCATTER_ADD = "scatter_add", _C.NONE
    SCATTER_ND = "scatter_nd", _C.NONE
    SCATTER_ELEMENTS = "scatter_elements", _C.NONE
    GATHER_ND = "gather_nd", _C.NONE
    GATHER_ELEMENTS = "gather_elements", _C.NONE

    # Matmuls
    MATMUL = "matmul", _C.BLAS | _C.FUSION_BOUNDARY
    DOT_GENERAL = "dot_general", _C.BLAS | _C.FUSION_BOUNDARY
    GROUPED_MATMUL = "grouped_matmul", _C.BLAS | _C.FUSION_BOUNDARY
    LORA_MATMUL = "lora_matmul", _C.BLAS | _C.FUSION_BOUNDARY | _C.FUSED
    FUSED_MATMUL_BIAS_ACT = "fused_matmul_bias_act", _C.BLAS | _C.FUSION_BOUNDARY | _C.FUSED
    FUSED_MATMUL_RESIDUAL = "fused_matmul_residual", _C.BLAS | _C.FUSION_BOUNDARY

    # Linear algebra
    DENSE_SOLVE = "dense_solve", _C.BLAS | _C.FUSION_BOUNDARY
    BATCHED_DENSE_SOLVE = "batched_dense_solve", _C.BLAS | _C.FUSION_BOUNDARY
    CHOLESKY = "cholesky", _C.NONE
    TRIANGULAR_SOLVE = "triangular_solve", _C.NONE
    DET = "det", _C.NONE
    LOGDET = "logdet", _C.NONE
    SVD = "svd", _C.NONE
    QR = "qr", _C.NONE
    EIGH = "eigh", _C.NONE
    EIGH_BACKWARD = "eigh_backward", _C.NONE
    EIGH_BATCH = "eigh_batch", _C.NONE
    EIGH_BATCH_BACKWARD = "eigh_batch_backward", _C.NONE

    # Reductions
    SORT = "sort", _C.NONE
    ARGSORT = "argsort", _C.NONE
    REDUCE = "reduce", _C.REDUCTION
    HISTOGRAM = "histogram", _C.NONE
    SOFTMAX = "softmax", _C.REDUCTION
    CUMSUM = "cumsum", _C.NONE
    CUMPROD = "cumprod", _C.NONE
    CUMMAX = "cummax", _C.NONE
    ARGMAX = "argmax", _C.NONE
    ARGMIN = "argmin", _C.NONE
    TOP_K = "top_k", _C.REDUCTION
    CUMSUM_BACKWARD = "cumsum_backward", _C.NONE

    # Norms
    LAYER_NORM = "layer_norm", _C.NONE
    LAYER_NORM_2D = "layer_norm_2d", _C.NONE
    GROUP_NORM = "group_norm", _C.NONE
    BATCH_NORM_INFERENCE = "batch_norm_inference", _C.NONE
    RMS_NORM = "rms_norm", _C.NONE
    LAYER_NORM_BACKWARD_INPUT = "layer_norm_backward_input", _C.NONE
    LAYER_NORM_BACKWARD_GAMMA = "layer_norm_backward_gamma", _C.NONE
    RMS_NORM_BACKWARD_INPUT = "rms_norm_backward_input", _C.NONE
    RMS_NORM_BACKWARD_GAMMA = "rms_norm_backward_gamma", _C.NONE
    RMS_NORM_BACKWARD_BETA = "rms_norm_backward_beta", _C.NONE
    GROUP_NORM_BACKWARD_INPUT = "group_norm_backward_input", _C.NONE
    GROUP_NORM_BACKWARD_GAMMA = "group_norm_backward_gamma", _C.NONE
    GROUP_NORM_BACKWARD_BETA = "group_norm_backward_beta", _C.NONE
    BATCH_NORM_INFERENCE_BACKWARD_INPUT = "batch_norm_inference_backward_input", _C.NONE
    BATCH_NORM_INFERENCE_BACKWARD_GAMMA = "batch_norm_inference_backward_gamma", _C.NONE
    BATCH_NORM_INFERENCE_BACKWARD_BETA = "batch_norm_inference_backward_beta", _C.NONE
    FUSED_RESIDUAL_LN = "fused_residual_ln", _C.FUSED
    FUSED_RESIDUAL_RMS_NORM = "fused_residual_rms_norm", _C.FUSED
    ADA_LAYER_NORM = "ada_layer_norm", _C.FUSED
    ADA_LAYER_NORM_BACKWARD = "ada_layer_norm_backward", _C.NONE

    # Attention
    ATTENTION = "attention", _C.NONE
    ROPE = "rope", _C.NONE
    AXIAL_ROPE_2D = "axial_rope_2d", _C.NONE
    KV_APPEND = "kv_append", _C.NONE
    ATTENTION_BACKWARD = "attention_backward", _C.NONE
    ATTENTION_BACKWARD_ALL = "attention_backward_all", _C.NONE
    ROPE_BACKWARD = "rope_backward", _C.NONE
    FUSED_ATTENTION_BLOCK = "fused_attention_block", _C.FUSED
    FUSED_TRANSFORMER_LAYER = "fused_transformer_layer", _C.FUSED

    # Random numbers
    SAMPLE = "sample", _C.NONDETERMINISTIC
    RNG_NORMAL = "rng_normal", _C.NONDETERMINISTIC
    RNG_UNIFORM = "rng_uniform", _C.NONDETERMINISTIC

    # Convolution and pooling
    CONV = "conv", _C.BLAS | _C.FUSION_BOUNDARY
    IM2COL = "im2col", _C.BLAS | _C.FUSION_BOUNDARY
    CONV_TRANSPOSE_2D = "conv_transpose_2d", _C.BLAS | _C.FUSION_BOUNDARY
    CONV_3D = "conv_3d", _C.BLAS | _C.FUSION_BOUNDARY
    CONV_TRANSPOSE_3D = "conv_transpose_3d", _C.BLAS | _C.FUSION_BOUNDARY
    POOL = "pool", _C.NONE
    MAX_POOL_2D_BACKWARD = "max_pool_2d_backward", _C.NONE
    CONV_2D_BACKWARD_INPUT = "conv_2d_backward_input", _C.NONE
    CONV_2D_BACKWARD_WEIGHT = "conv_2d_backward_weight", _C.NONE
    MAX_POOL_3D_BACKWARD = "max_pool_3d_backward", _C.NONE
    CONV_3D_BACKWARD_INPUT = "conv_3d_backward_input", _C.NONE
    CONV_3D_BACKWARD_WEIGHT = "conv_3d_backward_weight", _C.NONE
    CAUSAL_CONV_1D = "causal_conv_1d", _C.BLAS | _C.FUSION_BOUNDARY
    FUSED_CONV_BIAS_ACT = "fused_conv_bias_act", _C.BLAS | _C.FUSION_BOUNDARY | _C.FUSED

    # Losses
    SOFTMAX_CROSS_ENTROPY = "softmax_cross_entropy", _C.NONE
    SOFTMAX_CROSS_ENTROPY_WITH_LOGITS = "softmax_cross_entropy_with_logits", _C.NONE
    SOFTMAX_CROSS_ENTROPY_BACKWARD = "softmax_cross_entropy_backward", _C.NONE
    LINEAR_CROSS_ENTROPY = "linear_cross_entropy", _C.BLAS | _C.FUSION_BOUNDARY

    # Signal processing
    PARTITIONED_CONV = "partitioned_conv", _C.FUSED
    FFT = "fft", _C.NONE
    FFT_BUTTERFLY_STAGE = "fft_butterfly_stage", _C.NONE
    LOG_MEL = "log_mel", _C.NONE
    LOG_MEL_BACKWARD = "log_mel_backward", _C.NONE
    WELCH_PEAKS = "welch_peaks", _C.NONE

    # Recurrences
    SELECTIVE_SCAN = "selective_scan", _C.FUSED
    GATED_DELTA_NET = "gated_delta_net", _C.FUSED
    LSTM = "lstm", _C.FUSED
    GRU = "gru", _C.FUSED
    RNN = "rnn", _C.FUSED
    MAMBA2 = "mamba2", _C.FUSED

    # Control flow
    IF = "if", _C.NESTED_BODY
    WHILE = "while", _C.NESTED_BODY
    SCAN = "scan", _C.NESTED_BODY
    SCAN_BACKWARD = "scan_backward", _C.NESTED_BODY
    SCAN_BACKWARD_XS = "scan_backward_xs", _C.NESTED_BODY

    # Gaussian splats
    GAUSSIAN_SPLAT_RENDER = "gaussian_splat_render", _C.FUSION_BOUNDARY
    GAUSSIAN_SPLAT_RENDER_BACKWARD = "gaussian_splat_render_backward", _C.FUSION_BOUNDARY
    GAUSSIAN_SPLAT_PREPARE = "gaussian_splat_prepare", _C.FUSION_BOUNDARY
    GAUSSIAN_SPLAT_RASTERIZE = "gaussian_splat_rasterize", _C.FUSION_BOUNDARY

    # Extensions
    CUSTOM = "custom", _C.NONE
    CUSTOM_FN = "custom_fn", _C.NESTED_BODY

    # Symmetric positive-definite matrices
    BI_MAP = "bi_map", _C.NONE
    RE_EIG = "re_eig", _C.NONE
    LOG_EIG = "log_eig", _C.NONE
    SPD_BATCH_NORM = "spd_batch_norm", _C.NONE
    SPD_KARCHER_MEAN = "spd_karcher_mean", _C.NONE
    RE_EIG_BACKWARD = "re_eig_backward", _C.NONE
    LOG_EIG_BACKWARD = "log_eig_backward", _C.NONE
    SPD_BATCH_NORM_BACKWARD_X = "spd_batch_norm_backward_x", _C.NONE
    SPD_BATCH_NORM_BACKWARD_G = "spd_batch_norm_backward_g", _C.NONE
    SPD_KARCHER_MEAN_WEIGHTED = "spd_karcher_mean_weighted", _C.NONE
    SPD_LOG_MAP = "spd_log_map", _C.NONE
    SPD_EXP_MAP = "spd_exp_map", _C.NONE
    SPD_PARALLEL_TRANSPORT = "spd_parallel_transport", _C.NONE
    SPD_MATRIX_FN_BATCH = "spd_matrix_fn_batch", _C.NONE
    SPD_LOG_MAP_BACKWARD = "spd_log_map_backward", _C.NONE
    SPD_EXP_MAP_BACKWARD = "spd_exp_map_backward", _C.NONE
    SPD_PARALLEL_TRANSPORT_BACKWARD = "spd_parallel_transport_backward", _C.NONE
    SPD_MATRIX_FN_BATCH_BACKWARD = "spd_matrix_fn_batch_backward", _C.NONE


KindNames = Iterable[OpKind | str] | OpKind | str
"""One kind or several, each given as an `OpKind` or by name."""


def fused_kinds() -> tuple[OpKind, ...]:
    """Returns the composite kinds, which a backend either runs whole or has decomposed.

    Returns:
        Every kind that has `OpCaps.FUSED`, in the table's order.
    """
    return tuple(kind for kind in OpKind if kind.is_fused)


def as_kind(name: OpKind | str) -> OpKind:
    """Looks a kind up by name, and suggests a spelling when there is none."""
    try:
        return OpKind(name)
    except ValueError:
        close = get_close_matches(str(name).lower(), [kind.value for kind in OpKind], n=1)
        fix = f"Did you mean {close[0]!r}?" if close else "`list(rlx.OpKind)` has them all."
        raise ValueError(f"A kind is an OpKind or its name, but got {name!r}. {fix}") from None


def as_kinds(names: KindNames) -> frozenset[OpKind]:
    """Returns the set of kinds that one name, or several, stand for."""
    return frozenset(map(as_kind, [names] if isinstance(names, str) else names))
