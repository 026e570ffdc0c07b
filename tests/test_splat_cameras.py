"""Cameras, and `rlx-jax render`."""

import jax
import numpy as np
import pytest
from PIL import Image
from support import widen

import rlx_jax as rlx
from rlx_jax.bench.specs.splats import reference
from rlx_jax.bench.specs.splats.cases import random_scene
from rlx_jax.cli import main
from rlx_jax.splat import Scene, look_at, orbit

SIZE = {"width": 40, "height": 30}
SCENE = Scene(*random_scene(500, size=0.05))


def pixels(camera, points):
    viewmat, intrinsics = widen(camera)
    projected = (np.array(points) @ viewmat[:3, :3].T + viewmat[:3, 3]) @ intrinsics.T
    assert (projected[..., 2] > 0).all()
    return projected[..., :2] / projected[..., 2:]


def test_look_at():
    camera = look_at([5, 1, 1], [1, 1, 1], up=[0.3, 0, 2], **SIZE, fov=90)
    got = pixels(camera, [[1, 1, 1], [1, 1, 5], [1, 3, 1]])
    np.testing.assert_allclose(got, [[20, 15], [20, 0], [27.5, 15]], atol=1e-4)
    np.testing.assert_allclose(look_at([0, 0, 0], [0, 0, 1], **SIZE).viewmat, np.eye(4))


def test_look_at_is_differentiable():
    def distance(eye):
        return look_at(eye, [0, 0, 0], **SIZE).viewmat[2, 3]

    np.testing.assert_allclose(
        jax.jit(jax.grad(distance))(np.float32([3, 0, 4])), [0.6, 0, 0.8], 1e-5
    )


@pytest.mark.parametrize("up", [(0, -1, 0), (0, 0, 2), (1, 1, 0)])
def test_an_orbit_frames_the_scene_and_not_its_strays(up):
    means = SCENE.means.copy()
    means[:2], means[2] = 1e6, np.nan
    cameras = orbit(SCENE._replace(means=means), 4, up, **SIZE, elevation=30)
    for camera in zip(*cameras, strict=True):
        spread = abs(pixels(camera, means[3:]) - [20, 15])
        assert 7 < spread.max() < 15.5
    forwards = np.asarray(cameras.viewmat[:, 2, :3])
    np.testing.assert_allclose(forwards @ up / np.linalg.norm(up), -0.5, atol=1e-5)
    np.testing.assert_allclose((forwards * np.roll(forwards, 1, 0)).sum(1), 0.25, atol=1e-5)


@pytest.mark.parametrize("count", [0, 1])
def test_an_orbit_of_next_to_nothing(count):
    few = Scene(*(array[:count] for array in SCENE))
    assert np.isfinite(orbit(few, 4, **SIZE).viewmat).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: look_at([0, 1, 0], [0, 0, 0], **SIZE), "not parallel"),
        (lambda: look_at([1, 1, 1], [1, 1, 1], **SIZE), "non-zero"),
        (lambda: look_at([1, 1], [0, 0, 0], **SIZE), r"eye must be \[3\]"),
        (lambda: look_at([1, 1, 1], [0, 0, 0], **SIZE, fov=180), "between 0 and 180"),
        (lambda: orbit(SCENE, 0, **SIZE), "at least 1"),
        (lambda: orbit(SCENE, 1, **SIZE, elevation=90), "elevation"),
    ],
)
def test_bad_cameras(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.fixture
def path(tmp_path):
    rlx.splat.save(tmp_path / "scene.ply", SCENE._replace(scales=4 * SCENE.scales))
    return str(tmp_path / "scene.ply")


def test_the_command_draws_an_orbit(path, tmp_path, capsys):
    options = ["--size", "40x30", "--orbit", "3", "--up=-z", "--background", "#ff0000"]
    assert main(["render", path, "-o", str(tmp_path / "a.PNG"), *options]) == 0
    assert "500 Gaussians, drawn by the common kernel" in capsys.readouterr().out
    scene = rlx.splat.load(path)
    with Image.open(tmp_path / "a.PNG") as image:
        assert image.n_frames == 3
        for frame, camera in enumerate(zip(*orbit(scene, 3, (0, 0, -1), **SIZE), strict=True)):
            image.seek(frame)
            want = reference.gaussian_splat_render(
                *widen((*scene, *camera)), **SIZE, background=np.eye(3)[0]
            )
            assert want[1].max() > 0.9
            np.testing.assert_allclose(np.asarray(image), 255 * want[0], atol=1)


@pytest.mark.extended
@pytest.mark.parametrize(("name", "frames"), [("a.jpg", 1), ("a.gif", 2), ("a.webp", 2)])
def test_other_picture_formats(path, tmp_path, name, frames):
    options = ["--size", "24", *["--orbit", "2"] * (frames > 1)]
    assert main(["render", path, "-o", str(tmp_path / name), *options]) == 0
    with Image.open(tmp_path / name) as image:
        assert (image.size, getattr(image, "n_frames", 1)) == ((24, 24), frames)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.ply"], "No such file"),
        (["scene.obj"], "must end in one of .ply, .splat, .spz"),
        (["scene.ply", "-o", "a.txt"], "must end in one of .png"),
        (["scene.ply", "-o", "a.jpg", "--orbit"], "must end in one of .png, .gif, .webp:"),
        (["scene.ply", "--size", "0x4"], "from 1 up"),
        (["scene.ply", "--up", "w"], "one of x, y, z"),
        (["scene.ply", "--fov", "200"], "between 0 and 180"),
        (["scene.ply", "--background", "plaid"], "#rrggbb"),
        (["scene.ply", "--background", "#00000000"], "#rrggbb"),
    ],
)
def test_bad_usage(path, tmp_path, arguments, message, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(main(["render", *arguments]))
    assert message in capsys.readouterr().err
    assert [file.name for file in tmp_path.iterdir()] == ["scene.ply"]


def test_constant_vectors_are_checked_under_jit():
    with pytest.raises(ValueError, match="not parallel"):
        jax.jit(lambda: look_at([0, -3, 0], [0, 0, 0], **SIZE))()


@pytest.mark.extended
def test_the_command_draws_a_tiny_scene(tmp_path):
    scene, picture = str(tmp_path / "tiny.ply"), str(tmp_path / "a.png")
    rlx.splat.save(scene, SCENE._replace(means=SCENE.means / 1e4, scales=SCENE.scales / 3e3))
    assert main(["render", scene, "-o", picture, "--size", "24"]) == 0
    with Image.open(picture) as image:
        assert np.asarray(image).std() > 10


def test_the_command_refuses_an_empty_scene(tmp_path, capsys):
    (tmp_path / "a.splat").touch()
    assert main(["render", str(tmp_path / "a.splat"), "-o", str(tmp_path / "a.png")]) == 2
    assert "no Gaussian" in capsys.readouterr().err
