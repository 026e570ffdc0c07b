"""The forward and the backward of a convolution, and which calls they take."""

import math
from types import ModuleType
from typing import Any

from jax import Array, ShapeDtypeStruct

from rlx_jax.ir.shapes import Shaped
from rlx_jax.lowering.common.affine import Convolution, Matmul
from rlx_jax.lowering.common.chains import Attached
from rlx_jax.lowering.contract import ANY_SIDES, Inlining, Launch, Lowering
from rlx_jax.lowering.llvm import matmul
from rlx_jax.lowering.llvm.affine import (
    Tail,
    as_outputs,
    cast_weights,
    launch_with_tail,
    tail_gradients,
)
from rlx_jax.lowering.llvm.convolution import dense, depthwise
from rlx_jax.lowering.llvm.elementwise import GENERATED
from rlx_jax.lowering.llvm.runtime.launch import launch_kernel, like
from rlx_jax.policy.configs import grid

_FEWEST_PRODUCTS = 2**20  # A smaller convolution takes too little time to repay compiling.
_FEWEST_CHANNELS = 8  # `benchmarks/floors.py` has convolutions on both sides of these floors.


def unsupported_reason(
    launch: Launch, *operands: object, linear_map: Convolution, **attrs: object
) -> str | None:
    pairs = zip(linear_map.strides, linear_map.dilation, strict=True)
    if launch.wanted[:1] == (True,) and any(min(pair) > 1 for pair in pairs):
        return "has no gradient for an image with both a stride and a dilation along one axis"
    return None


def slower_reason(
    launch: Launch, x: Shaped, kernel: Shaped, *_: object, linear_map: Convolution, **__: object
) -> str | None:
    if (products := _products(x, kernel, linear_map)) < _FEWEST_PRODUCTS:
        return f"XLA is as fast for {products:,} multiplications"
    # The lanes hold the channels that a pass writes. With groups, XLA is far slower even so.
    written = kernel.shape[2] if launch.wanted else kernel.shape[3]
    is_image_written = not launch.wanted or launch.wanted[0]
    if is_image_written and linear_map.groups == 1 and written < _FEWEST_CHANNELS:
        return f"writing {written} channels would leave most lanes idle"
    return None


def _products(x: Shaped, kernel: Shaped, conv: Convolution) -> int:
    pixels = x.shape[0] * math.prod(conv.result_size(x.shape[1:3], kernel.shape[:2]))
    return pixels * math.prod(kernel.shape)


def _is_matmul(kernel: Array, conv: Convolution) -> bool:
    """Returns whether each pixel of the result is one pixel of the image times a matrix."""
    is_plain = (conv.strides, conv.padding, conv.groups) == ((1, 1), ((0, 0), (0, 0)), 1)
    return is_plain and kernel.shape[:2] == (1, 1)


def _kernels(kernel: Array, conv: Convolution) -> ModuleType:
    return depthwise if kernel.shape[2:] == (1, conv.groups) and conv.groups > 1 else dense


def _work(x: Array, kernel: Array, conv: Convolution) -> int:
    return x.size + kernel.size + _products(x, kernel, conv) // 32


def forward(
    launch: Launch,
    x: Array,
    kernel: Array,
    *addends: Any,
    linear_map: Convolution,
    activation: str | None,
    epilogue: Attached | None = None,
) -> Any:
    if _is_matmul(kernel, linear_map):
        tail = {"activation": activation, "epilogue": epilogue}
        return matmul.forward(launch, x, kernel[0, 0], *addends, linear_map=Matmul(), **tail)
    rows = len(x), *linear_map.result_size(x.shape[1:3], kernel.shape[:2])
    tail = Tail(addends[0], addends[1], activation, epilogue)
    results = launch_with_tail(
        launch,
        _kernels(kernel, linear_map).convolve,
        (x, cast_weights(kernel, x)),
        ShapeDtypeStruct((math.prod(rows), kernel.shape[3]), x.dtype),
        tail,
        work=_work(x, kernel, linear_map),
        conv=linear_map,
    )
    return as_outputs(results, rows, tail)


def backward(
    launch: Launch,
    x: Array,
    kernel: Array,
    *rest: Any,
    linear_map: Convolution,
    activation: str | None,
    epilogue: Attached | None = None,
) -> tuple[Array | None, ...]:
    if _is_matmul(kernel, linear_map):
        dx, dmatrix, *others = matmul.backward(
            launch,
            x,
            kernel[0, 0],
            *rest,
            linear_map=Matmul(),
            activation=activation,
            epilogue=epilogue,
        )
        return dx, None if dmatrix is None else dmatrix[None, None], *others
    dz, others = tail_gradients(launch, rest, activation, epilogue)
    dz, kernels = dz.reshape(rest[-1].shape), _kernels(kernel, linear_map)

    def run(body: Any, factors: tuple[Array, Array], of: Array) -> Array:
        work, options = _work(x, kernel, linear_map), {"conv": linear_map, "config": launch.config}
        return launch_kernel(launch, body, factors, [like(of)], work=work, **options)[0]

    dx = run(kernels.input_gradient, (dz, cast_weights(kernel, x)), x) if launch.wanted[0] else None
    dkernel = run(kernels.kernel_gradient, (x, dz), kernel) if launch.wanted[1] else None
    return dx, dkernel, *others


LOWERING = Lowering(
    forward,
    backward,
    unsupported_reason=unsupported_reason,
    slower_reason=slower_reason,
    configs=grid(slab_per_lane=(2048, 8192)),
    inlining=Inlining(GENERATED, backward_sides=ANY_SIDES),
)
