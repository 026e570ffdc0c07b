"""The specs of the Gaussian splat renderer and of its two stages."""

import functools

import rlx_jax as rlx
from rlx_jax.bench.spec import Spec
from rlx_jax.bench.specs.splats import reference
from rlx_jax.bench.specs.splats.cases import on_screen_case, scene_case
from rlx_jax.bench.specs.splats.workloads import View, cloud_workload
from rlx_jax.bench.workload import Size, Sizes


def _sizes(*awkward: Size) -> Sizes:
    return Sizes(
        small={"count": 200, "size": (40, 24), "color": (4, 3)},
        cpu={"count": 20_000, "size": (256, 192)},
        accelerator={"count": 1_000_000, "size": (1920, 1080)},
        awkward=awkward,
    )


SPECS = [
    Spec(
        rlx.gaussian_splat_render,
        reference=reference.gaussian_splat_render,
        cases={
            "small": scene_case(4, 6, 7, 5, coefficients=4, size=0.8),
            "ragged": scene_case(1, 300, 53, 37, coefficients=16),
            "plain colours on a column": scene_case(2, 40, 1, 70, size=2.0),
        },
        random_case=lambda d: scene_case(1, d.size(), d.size(), d.few() * 5, size=0.8),
        workload=functools.partial(cloud_workload, View.render),
        sizes=_sizes(),
        compiles_slowly=True,
    ),
    Spec(
        rlx.gaussian_splat_prepare,
        reference=reference.gaussian_splat_prepare,
        cases={
            "small": scene_case(4, 6, 7, 5, background=False, coefficients=4),
            "ragged": scene_case(1, 300, 53, 37, background=False, coefficients=9),
            "degree 0": scene_case(1, 30, 53, 37, background=False, coefficients=1),
        },
        random_case=lambda d: scene_case(
            1, d.size(), d.size(), d.few() * 5, background=False, size=0.8
        ),
        workload=functools.partial(cloud_workload, View.prepare),
        sizes=_sizes(),
        compiles_slowly=True,
    ),
    Spec(
        rlx.gaussian_splat_rasterize,
        reference=reference.gaussian_splat_rasterize,
        cases={
            "small": on_screen_case(4, 6, 7, 5, size=0.8),
            "ragged": on_screen_case(1, 300, 53, 37),
        },
        random_case=lambda d: on_screen_case(1, d.size(), d.size(), d.few() * 5, size=0.8),
        workload=functools.partial(cloud_workload, View.rasterize),
        sizes=_sizes({"count": 138_766, "size": (1297, 840), "color": (3,)}),
        compiles_slowly=True,
    ),
]
