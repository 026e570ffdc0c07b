"""Recovers a splat scene, and then a camera's pose, by gradient descent on rendered views.

python examples/recover_scene.py plant.splat
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.scipy.linalg import expm
from jax.scipy.special import logit

import rlx_jax as rlx
from rlx_jax.splat import Camera, Scene

Draw = Callable[[Scene, Camera], Array]


def unconstrained(scene: Scene) -> Scene:
    """With logarithms for scales and logits for opacities, so that any step is valid."""
    opacities = logit(scene.opacities.clip(1e-4, 1 - 1e-4))
    return scene._replace(scales=jnp.log(scene.scales), opacities=opacities)


def constrained(params: Scene) -> Scene:
    return params._replace(
        scales=jnp.exp(params.scales), opacities=jax.nn.sigmoid(params.opacities)
    )


def psnr(got: Array, want: Array) -> float:
    return float(-10 * jnp.log10(jnp.mean((got - want) ** 2)))


def descend(loss: Callable[[Any, int], Array], params: Any, rates: Any, steps: int) -> Any:
    """Adam, with a learning rate for each leaf. `loss` also takes the number of the step."""
    optimizer = optax.adam(optax.cosine_decay_schedule(1.0, steps), b1=0.8, eps=1e-12)

    @jax.jit
    def step(params: Any, state: Any, index: int) -> Any:
        updates, state = optimizer.update(jax.grad(loss)(params, index), state)
        return optax.apply_updates(params, jax.tree.map(jnp.multiply, rates, updates)), state

    state = optimizer.init(params)
    for index in range(steps):
        params, state = step(params, state, index)
    return params


def recover_scene(draw: Draw, truth: Scene, seen: Camera, unseen: Camera, steps: int) -> Scene:
    params = unconstrained(truth)
    noise = Scene(2 * jnp.median(truth.scales.max(1)), 0.2, 0.4, 1.0, 0.2)
    keys = Scene(*jax.random.split(jax.random.key(0), len(params)))
    start = jax.tree.map(lambda p, s, k: p + s * jax.random.normal(k, p.shape), params, noise, keys)
    views = jax.jit(jax.vmap(draw, (None, 0)))
    targets = views(truth, seen)

    def loss(params: Scene, index: int) -> Array:
        camera, target = jax.tree.map(lambda a: a[5 * index % len(a)], (seen, targets))
        return jnp.mean((draw(constrained(params), camera) - target) ** 2)

    end = descend(loss, start, jax.tree.map(lambda size: size / 12, noise), steps)
    for name, cameras, want in (("training", seen, targets), ("new", unseen, views(truth, unseen))):
        before, after = (psnr(views(constrained(p), cameras), want) for p in (start, end))
        print(f"scene, on {len(want)} {name} views: PSNR {before:.1f} dB -> {after:.1f} dB")
    return constrained(end)


def recover_pose(draw: Draw, scene: Scene, truth: Camera, steps: int) -> None:
    middle = truth.viewmat[:3, :3] @ jnp.median(scene.means, 0) + truth.viewmat[:3, 3]

    def moved(twist: Array) -> Camera:
        """Turned about the scene's middle, and shifted by a share of its distance."""
        turn = expm(jnp.cross(jnp.eye(3), twist[:3]))
        shift = middle - turn @ middle + middle[2] * twist[3:]
        motion = jnp.eye(4).at[:3].set(jnp.column_stack([turn, shift]))
        return truth._replace(viewmat=motion @ truth.viewmat)

    target, start = draw(scene, truth), jnp.array([0.06, -0.08, 0.04, 0.015, -0.01, 0.04])
    end = descend(lambda t, _: jnp.mean((draw(scene, moved(t)) - target) ** 2), start, 0.01, steps)
    before, after = (psnr(draw(scene, moved(twist)), target) for twist in (start, end))
    angles = [float(jnp.degrees(jnp.linalg.norm(twist[:3]))) for twist in (start, end)]
    print(
        f"pose: PSNR {before:.1f} dB -> {after:.1f} dB, error {angles[0]:.2f}° -> {angles[1]:.2f}°"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene", help="a .ply, .splat or .spz file")
    parser.add_argument("--steps", type=int, default=120, help="for the scene; the pose takes half")
    parser.add_argument("--size", type=int, default=192, help="of each view, in pixels")
    parser.add_argument("--save", metavar="FILE", help="write the recovered scene")
    options = parser.parse_args()
    size = {"width": options.size, "height": options.size}

    @jax.jit
    def draw(scene: Scene, camera: Camera) -> Array:
        return rlx.gaussian_splat_render(*scene, *camera, **size, background=jnp.ones(3)).color

    truth = rlx.splat.load(options.scene)
    seen = rlx.splat.orbit(truth, 12, **size)
    unseen = rlx.splat.orbit(truth, 12, **size, azimuth=15, elevation=20)
    recovered = recover_scene(draw, truth, seen, unseen, options.steps)
    if options.save:
        rlx.splat.save(options.save, recovered)
    recover_pose(draw, truth, jax.tree.map(lambda a: a[0], seen), max(options.steps // 2, 1))


if __name__ == "__main__":
    main()
