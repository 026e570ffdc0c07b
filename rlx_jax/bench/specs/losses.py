"""The specs of the cross-entropy losses."""

import functools
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import rlx_jax as rlx
from rlx_jax.bench.case import MATMUL_TOLERANCES, Case, Draw, as_indices
from rlx_jax.bench.formulas import AnyArray, namespace, widen
from rlx_jax.bench.spec import Spec, Tiny
from rlx_jax.bench.workload import Function, Shape, Sizes, Tensor, Workload, array_types

# References


def softmax_cross_entropy(logits: AnyArray, labels: AnyArray) -> AnyArray:
    xp = namespace(logits)
    return (labels * (xp.log(xp.exp(logits).sum(-1, keepdims=True)) - logits)).sum(-1)


def softmax_cross_entropy_with_integer_labels(
    logits: AnyArray, labels: AnyArray, *, label_smoothing: float = 0.0, z_loss: float = 0.0
) -> AnyArray:
    xp, classes = namespace(logits), logits.shape[-1]
    one_hot = labels[..., None] == np.arange(classes)
    loss = softmax_cross_entropy(
        logits, (1 - label_smoothing) * one_hot + label_smoothing / classes
    )
    return loss + z_loss * xp.log(xp.exp(logits).sum(-1)) ** 2 if z_loss else loss


def linear_cross_entropy(
    hidden: AnyArray,
    kernel: AnyArray,
    labels: AnyArray,
    *,
    bias: AnyArray | None = None,
    logit_softcap: float | None = None,
    **terms: float,
) -> AnyArray:
    logits = hidden @ kernel + (0 if bias is None else bias)
    if logit_softcap:
        logits = logit_softcap * namespace(logits).tanh(logits / logit_softcap)
    return softmax_cross_entropy_with_integer_labels(logits, labels, **terms)


# Cases


def integer_labels_case(shape: Shape, **options: object) -> Case:
    """Returns a case whose labels are the `argmax` of a second floating-point operand."""
    return Case(
        [shape, shape], options, adapt=lambda f: lambda logits, votes: f(logits, votes.argmax(-1))
    )


def linear_loss_case(hidden: Shape, classes: int, **options: object) -> Case:
    """Returns a case whose kernel is flat, so that tests do not take its depth for the batch."""

    def adapt(f: Function) -> Function:
        def run(hidden: AnyArray, bias: AnyArray, kernel: AnyArray) -> AnyArray:
            labels = as_indices(hidden[..., 0], classes)
            return f(hidden / 4, kernel.reshape(-1, classes), labels, bias=bias)

        return run

    shapes = (hidden, (classes,), (hidden[-1] * classes,))
    return Case(shapes, options, adapt=adapt, tolerances=MATMUL_TOLERANCES)


def _random_terms(d: Draw) -> dict[str, float]:
    return {"label_smoothing": d.one_of([0.0, 0.2]), "z_loss": d.one_of([0.0, 0.1])}


TERMS = {"label_smoothing": 0.3, "z_loss": 0.1}
_LOGITS = {"small": (4, 3, 10), "ragged": (130, 5003)}
_NARROW, _WIDE = Tiny((3, 128), "bfloat16"), Tiny((2, 2100), "float32")

# Workloads


def _soft_labels_workload(dtype: str, shape: Shape) -> Workload:
    """The stock formula is optax's, on logits widened as a training loop widens them."""
    return Workload(
        str(list(shape)),
        array_types(dtype, shape, shape),
        rlx.softmax_cross_entropy,
        lambda logits, labels: -(labels * jax.nn.log_softmax(widen(logits))).sum(-1),
        lambda torch, logits, labels: torch.nn.functional.cross_entropy(
            logits.float(), labels.float(), reduction="none"
        ),
    )


def _label_losses(logits: Array, labels: np.ndarray) -> Array:
    wide = widen(logits)
    return jax.nn.logsumexp(wide, -1) - jnp.take_along_axis(wide, labels[:, None], -1)[:, 0]


def _torch_label_losses(torch: ModuleType, logits: Tensor, labels: np.ndarray) -> Tensor:
    targets = torch.from_numpy(labels).to(logits.device)
    return torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")


def _integer_labels_workload(dtype: str, shape: Shape) -> Workload:
    labels = np.random.default_rng(0).integers(shape[1], size=shape[0])
    return Workload(
        str(list(shape)),
        array_types(dtype, shape),
        functools.partial(rlx.softmax_cross_entropy_with_integer_labels, labels=labels),
        functools.partial(_label_losses, labels=labels),
        functools.partial(_torch_label_losses, labels=labels),
    )


def _linear_workload(dtype: str, shape: Shape) -> Workload:
    """The hidden states are scaled down, so that the logits have unit variance."""
    tokens, depth, classes = shape
    labels, scale = np.random.default_rng(0).integers(classes, size=tokens), depth**-0.5
    return Workload(
        " × ".join(map(str, shape)),
        array_types(dtype, (tokens, depth), (depth, classes)),
        lambda hidden, kernel: rlx.linear_cross_entropy(hidden * scale, kernel, labels),
        lambda hidden, kernel: _label_losses(hidden * scale @ kernel, labels),
        lambda torch, hidden, kernel: _torch_label_losses(torch, hidden * scale @ kernel, labels),
        model_axes=(None, 1),
    )


_SIZES = Sizes.of_shapes((16, 500), (256, 32000), (2048, 128256), (1000, 50257))

SPECS = [
    Spec(
        rlx.softmax_cross_entropy,
        reference=softmax_cross_entropy,
        cases={name: Case([shape, shape]) for name, shape in _LOGITS.items()},
        random_case=lambda d: Case([d.rows()] * 2),
        tiny={"usual": _NARROW, "wide": _WIDE},
        workload=_soft_labels_workload,
        sizes=_SIZES,
        widens_result=True,
    ),
    Spec(
        rlx.softmax_cross_entropy_with_integer_labels,
        reference=softmax_cross_entropy_with_integer_labels,
        cases={
            "small": integer_labels_case(_LOGITS["small"]),
            "ragged": integer_labels_case(_LOGITS["ragged"], **TERMS),
            "ragged, plain": integer_labels_case(_LOGITS["ragged"]),
        },
        random_case=lambda d: integer_labels_case(d.rows(), **_random_terms(d)),
        tiny={"usual": _WIDE, "narrow": _NARROW, "smoothed": Tiny((2, 2100), "float32", TERMS)},
        workload=_integer_labels_workload,
        sizes=_SIZES,
        widens_result=True,
    ),
    Spec(
        rlx.linear_cross_entropy,
        reference=linear_cross_entropy,
        cases={
            "small": linear_loss_case((4, 3, 8), 10, logit_softcap=3.0),
            "ragged": linear_loss_case((1030, 72), 2200, **TERMS),
            "ragged, plain": linear_loss_case((1030, 72), 2200),
        },
        random_case=lambda d: linear_loss_case(d.rows(), d.size() + 1, **_random_terms(d)),
        workload=_linear_workload,
        sizes=Sizes.of_shapes(
            (16, 32, 500), (2048, 512, 32000), (16384, 4096, 128256), (1000, 576, 50257)
        ),
        widens_result=True,
    ),
]
