"""The spec of the short causal convolution, whose stock form is a grouped convolution."""

from types import ModuleType

import numpy as np
from jax import Array, lax

import rlx_jax as rlx
from rlx_jax.bench.case import Case, Draw, layer_case
from rlx_jax.bench.formulas import AnyArray, activate, affine, namespace, or_zeros, run_steps
from rlx_jax.bench.spec import Spec
from rlx_jax.bench.specs.state_spaces import going_on, random_segments
from rlx_jax.bench.workload import Function, Shape, Sizes, Tensor, Workload, layer_workload


def causal_conv_1d(
    x: AnyArray,
    kernel: AnyArray,
    bias: AnyArray | None = None,
    *,
    activation: str | None = None,
    initial_state: AnyArray | None = None,
    segment_ids: np.ndarray | None = None,
) -> tuple[AnyArray, AnyArray]:
    """Slides a window along time, and empties it where a segment starts."""

    def step(earlier: AnyArray, x: AnyArray, goes_on: AnyArray) -> tuple[AnyArray, AnyArray]:
        window = namespace(x).concatenate([earlier * goes_on[:, None, None], x[:, None]], 1)
        return activate(affine((window * kernel).sum(1), None, bias), activation), window[:, 1:]

    state = or_zeros(initial_state, len(x), len(kernel) - 1, x.shape[2])
    return run_steps(step, state, x, going_on(x, segment_ids))


def conv_case(x: Shape, taps: int, *, has_state: bool = True, **options: object) -> Case:
    def call(f: Function, x: AnyArray, *others: AnyArray) -> object:
        return f(x, *others[has_state:], initial_state=others[0] if has_state else None)

    data = [x] + [(x[0], taps - 1, x[2])] * has_state
    return layer_case(data, [(taps, x[2]), x[2:]], options, call)


def _random_case(d: Draw) -> Case:
    x = d.few(), d.size(), d.size()
    options = {"activation": d.activation(), "segment_ids": random_segments(d, x)}
    return conv_case(x, d.few() + 1, has_state=d.flag(), **options)


def _workload(dtype: str, shape: Shape, taps: int = 4) -> Workload:
    def stock(x: Array, kernel: Array) -> Array:
        return lax.conv_general_dilated(
            x,
            kernel[:, None],
            (1,),
            [(taps - 1, 0)],
            dimension_numbers=("NWC", "WIO", "NWC"),
            feature_group_count=shape[2],
        )

    def pytorch(torch: ModuleType, x: Tensor, kernel: Tensor) -> Tensor:
        convolve = torch.nn.functional.conv1d
        y = convolve(x.mT, kernel.T[:, None], padding=taps - 1, groups=shape[2])
        return y[..., : shape[1]].mT

    def ours(x: Array, kernel: Array) -> Array:
        return rlx.causal_conv_1d(x, kernel)[0]

    return layer_workload(dtype, [shape], [(taps, shape[2])], ours, stock, pytorch)


_SEGMENTS = np.arange(150) // [[64], [2]]

SPECS = [
    Spec(
        rlx.causal_conv_1d,
        reference=causal_conv_1d,
        cases={
            "small": conv_case((4, 5, 6), 4, activation="silu"),
            "ragged": conv_case((2, 150, 531), 4, segment_ids=_SEGMENTS),
            "shorter than its state": conv_case(
                (2, 2, 19), 7, segment_ids=np.array([[0, 0], [0, 1]])
            ),
        },
        random_case=_random_case,
        workload=_workload,
        sizes=Sizes.of_shapes((1, 64, 32), (2, 1024, 1536), (8, 4096, 4096)),
    )
]
