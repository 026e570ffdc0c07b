"""`Spec`: all that the tests and the benchmarks need to know about one op.

A new op needs one, in the `SPECS` list of a module in `specs/`. The least that will do is:

    Spec(
        rlx.softplus,
        reference=lambda x: namespace(x).log1p(namespace(x).exp(x)),
        cases={"small": Case([(4, 3, 10)]), "ragged": Case([(130, 5003)])},
        random_case=lambda draw: Case([draw.rows()]),
    )

The conformance tests then run it on each of its backends, and `compare`, `compile` and `tune` take
its name.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import numpy as np
from jax import ShapeDtypeStruct

from rlx_jax.bench.case import Case, Draw
from rlx_jax.bench.workload import Benchmark, Function, Shape, Sizes, Workload
from rlx_jax.core.kernel import KERNELS, Kernel

REQUIRED_CASES = {
    "small": "has a batch of 4 and few elements, since tests shard it and take its Hessian",
    "ragged": "spans several of the kernels' blocks, and ends in a partial one",
}


@dataclasses.dataclass(frozen=True)
class Tiny:
    """The "small" case at another shape, for an interpreter that calls back for every access."""

    shape: Shape
    dtype: str
    options: Mapping[str, object] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False)
class Spec:
    """An op's reference, test cases and benchmark."""

    op: Function
    """This is the public function, whose name is that of its `Kernel`."""
    _: dataclasses.KW_ONLY
    reference: Function
    """This is the textbook formula, with the op's arguments. `formulas` says how to write one."""
    cases: Mapping[str, Case]
    """The cases go by name, and must include those of `REQUIRED_CASES`."""
    random_case: Callable[[Draw], Case]
    """It makes a case of random sizes and options, for the stress tests."""
    workload: Callable[..., Workload] | None = None
    """It builds a workload from a dtype and a size. By default the op races its reference."""
    sizes: Sizes | None = None
    """By default these are the required cases' own. With no `workload`, `Sizes.of_shapes` gives
    the shapes to which the "small" case is resized."""
    tiny: Mapping[str, Tiny] = dataclasses.field(default_factory=dict)
    """Mosaic GPU's slow interpreter runs these in place of the cases. One is named "usual", and the
    others are extended tests. With none, it runs the "small" case."""
    widens_result: bool = False
    """Set this if the result of 16-bit operands is float32."""
    compiles_slowly: bool = False
    """Set this if the op takes seconds to compile. Most of its tests are then extended ones."""
    is_differentiable: bool = True
    """Clear this if the result is an integer. Only its values are then checked, and none timed."""

    def __post_init__(self) -> None:
        for name, role in REQUIRED_CASES.items():
            if name not in self.cases:
                raise ValueError(f"The spec of {self.name} needs a case {name!r}, which {role}.")
        if self.workload and not self.sizes:
            raise ValueError(f"The spec of {self.name} has a workload, so it needs sizes too.")

    @property
    def name(self) -> str:
        return self.op.__name__

    @property
    def kernel(self) -> Kernel:
        return KERNELS[self.name]

    def functions(self, case: Case | str) -> tuple[Function, Function]:
        """Returns the op and its reference, as functions of the operands of a case or its name."""
        own = self.cases[case] if isinstance(case, str) else case
        ours, reference = (
            own.adapt(functools.partial(f, **own.options)) for f in (self.op, self.reference)
        )
        return ours, reference

    @property
    def benchmark(self) -> Benchmark:
        of_cases = Sizes({"case": "small"}, {"case": "ragged"}, {"case": "ragged"})
        return Benchmark(self.workload or self._against_reference, self.sizes or of_cases)

    def _against_reference(
        self, dtype: str, case: str = "small", shape: Shape | None = None
    ) -> Workload:
        own = self.cases[case].resize(shape) if shape else self.cases[case]
        ours, reference = map(own.without_absent, self.functions(own))

        def values() -> list[np.ndarray]:
            return [operand for operand in own.operands(dtype) if operand is not None]

        # The dtypes come from the case at its own size, so that `compile` draws no large array.
        types = tuple(
            ShapeDtypeStruct(size, operand.dtype)
            for size, operand in zip(own.shapes, self.cases[case].operands(dtype), strict=True)
            if operand is not None
        )
        return Workload(str(list(types[0].shape)), types, ours, reference, values=values)
