"""Scene files. PLY is written and read by `plyfile`, and the packed formats from their specs."""

import gzip
import os
import struct
import tracemalloc

import numpy as np
import pytest
import zstandard
from plyfile import PlyData, PlyElement
from scenes import real_file
from support import assert_close, normal, widen

from rlx_jax.bench.specs.splats import reference
from rlx_jax.bench.specs.splats.cases import camera, random_scene
from rlx_jax.splat import Scene, load, save

C0 = 0.28209479177387814


def fields(rest=9, count=5):
    names = [*"xyz", "f_dc_0", "f_dc_1", "f_dc_2", *(f"f_rest_{i}" for i in range(rest)), "opacity"]
    names += ["scale_0", "scale_1", "scale_2", "rot_0", "rot_1", "rot_2", "rot_3"]
    return dict(zip(names, normal(len(names), count), strict=True))


def element(name, columns, dtype="f4"):
    rows = np.rec.fromarrays(list(columns.values()), [(key, dtype) for key in columns])
    return PlyElement.describe(rows, name)


def meaning(columns):
    def stacked(*names):
        return np.stack([columns[name] for name in names], -1).astype("f8")

    each = sum(name.startswith("f_rest") for name in columns) // 3
    rest = [stacked(*(f"f_rest_{k + c * each}" for c in range(3))) for k in range(each)]
    return Scene(
        stacked(*"xyz"),
        stacked("rot_0", "rot_1", "rot_2", "rot_3"),
        np.exp(stacked("scale_0", "scale_1", "scale_2")),
        1 / (1 + np.exp(-stacked("opacity")[:, 0])),
        np.stack([stacked("f_dc_0", "f_dc_1", "f_dc_2"), *rest], 1),
    )


@pytest.fixture
def ply(tmp_path):
    def write(*elements, name="scene.ply", **options):
        PlyData(elements, **options).write(tmp_path / name)
        return tmp_path / name

    return write


@pytest.mark.parametrize("rest", [0, 9, 24, 45])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("options", [{"text": True}, {"byte_order": "<"}, {"byte_order": ">"}])
def test_ply_in_any_order_and_encoding(ply, rest, dtype, options):
    columns = fields(rest) | {"extra": np.ones(5)}
    shuffled = {name: columns[name] for name in np.random.default_rng(0).permutation(list(columns))}
    faces = PlyElement.describe(np.array([([0, 1, 2],)], [("vertex_indices", "i4", 3)]), "face")
    elements = element("before", {"a": [1, 2]}, "u1"), element("vertex", shuffled, dtype), faces
    path = ply(*elements, name="A.PLY", comments=["end_header"], obj_info=["x"], **options)
    assert_close(load(str(path)), meaning(columns), 1e-6)


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize("count", [0, 1, 5])
def test_ply_with_crlf(ply, text, count):
    path = ply(element("vertex", fields(count=count)), text=text)
    header, end, body = path.read_bytes().partition(b"end_header\n")
    body = body.replace(b"\n", b"\r\n") + b"\r\n" if text else body
    path.write_bytes((header + b"comment caf\xe9\n" + end).replace(b"\n", b"\r\n") + body)
    assert_close(load(path), meaning(fields(count=count)), 1e-6)


@pytest.mark.parametrize("text", [False, True])
def test_ply_with_more_than_it_declares_warns(ply, text):
    path = ply(element("vertex", fields()), text=text)
    path.write_bytes(path.read_bytes().replace(b"vertex 5", b"vertex 4"))
    with pytest.warns(UserWarning, match="than its header declares"):
        assert len(load(path).means) == 4


@pytest.mark.parametrize("text", [True, False])
@pytest.mark.parametrize("comment", [b"comment\xc2\xa0by me", b"comment\xa0\x85", b"comment x"])
def test_ply_with_cr_alone_and_any_comment(ply, text, comment):
    columns = fields()
    columns["x"][0] = np.frombuffer(b"\n\0\x80?", "<f4")[0]  # Binary data starts like a line end.
    path = ply(element("vertex", columns), text=text, byte_order="<")
    header, end, rows = path.read_bytes().partition(b"end_header\n")
    header = (header + comment + b"\n" + end).replace(b"\n", b"\r")
    path.write_bytes(header + (rows.replace(b"\n", b"\r") if text else rows))
    assert_close(load(path), meaning(columns))


def test_ply_with_a_cr_inside_a_comment(ply):
    path = ply(element("vertex", fields()))
    path.write_bytes(path.read_bytes().replace(b"end_header", b"comment a\rb\nend_header"))
    assert_close(load(path), meaning(fields()))


def test_2d_gaussians_load_flat_with_a_warning(ply):
    columns = fields() | {"scale_2": np.full(5, -np.inf)}
    path = ply(element("vertex", {k: v for k, v in columns.items() if k != "scale_2"}))
    with pytest.warns(UserWarning, match="2D Gaussians.* approximate"):
        scene = load(path)
    assert_close(scene, meaning(columns))


def test_harmonics_of_degree_4_are_dropped_with_a_warning(ply):
    with pytest.warns(UserWarning, match="degree 4"):
        scene = load(ply(element("vertex", fields(72))))
    assert_close(scene.colors, meaning(fields(72)).colors[:, :16])


def test_a_point_cloud_is_refused(ply):
    with pytest.raises(ValueError, match=r"scene.ply.*lacks f_dc_0, .*opacity.*rot_3.*point cloud"):
        load(ply(element("vertex", dict.fromkeys("xyz", (1, 2)))))


@pytest.mark.parametrize(
    ("text", "edit", "message"),
    [
        (False, lambda data: data[:-7], "need 460 bytes, but it holds 453, so 7 are missing"),
        (False, lambda data: data[:90], "no end_header"),
        (False, lambda data: b"", "not a PLY file"),
        (False, lambda data: data.replace(b"vertex 5", b"vertex -5"), "bad or repeated line"),
        (False, lambda data: data.replace(b"float y", b"float x"), "property float x"),
        (False, lambda data: data.replace(b"float y", b"quad y"), "property quad y"),
        (False, lambda data: data.replace(b"f_rest_8", b"other"), "8 f_rest fields"),
        (False, lambda data: data.replace(b"f_rest_8", b"f_rest_9"), "lacks f_rest_8"),
        (False, lambda data: data.replace(b"float y", b"list uchar int y"), "has a list"),
        (True, lambda data: data[: data.rindex(b" ")], "row 5 of vertex has 22 values"),
        (True, lambda data: data.replace(b"vertex 5", b"vertex 6"), "need 6 lines"),
        (True, lambda data: data[:-1] + b"?", "not all numbers"),
    ],
)
def test_damaged_ply(ply, text, edit, message):
    path = ply(element("vertex", fields()), text=text)
    path.write_bytes(edit(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        load(path)


def covariances(scene):
    roots = reference.rotations(widen(scene.quats)) * widen(scene.scales)[:, None]
    return roots @ roots.mT


def smallest_three(quats):
    """The place of each one's largest entry, and the others, scaled to run from -1 to 1."""
    quats = quats / np.linalg.norm(quats, axis=1, keepdims=True)
    places = abs(quats).argmax(1)
    others = [np.delete(q, i) * np.sign(q[i]) for q, i in zip(quats, places, strict=True)]
    return places, np.array(others) * 2**0.5


def packed(shares, *widths, high=0):
    for share, width in zip(shares.T, widths, strict=True):
        high = high << width | np.round(share * (2**width - 1)).astype(int)
    return high


@pytest.mark.parametrize("color_bounds", [False, True])
def test_compressed_ply(ply, color_bounds):
    scene = widen(Scene(*random_scene(300, coefficients=4)))
    rgb = np.random.default_rng(0).uniform(0, 1 + color_bounds, (300, 3))
    scene.colors[:, 0], scene.colors[:, 1:] = (rgb - 0.5) / C0, scene.colors[:, 1:].clip(-3.9, 3.9)
    chunks = {}

    def shares(values, names):
        low, high = (ufunc.reduceat(values, [0, 256]) for ufunc in (np.minimum, np.maximum))
        for end, bounds in (("min", low), ("max", high)):
            chunks.update({f"{end}_{name}": bounds[:, i] for i, name in enumerate(names)})
        return (values - low[np.arange(300) // 256]) / (high - low)[np.arange(300) // 256]

    places, others = smallest_three(scene.quats)
    rgba = np.column_stack([shares(rgb, "rgb") if color_bounds else rgb, scene.opacities])
    logs = shares(np.log(scene.scales), ["scale_x", "scale_y", "scale_z"])
    vertices = {
        "packed_position": packed(shares(scene.means, "xyz"), 11, 10, 11),
        "packed_rotation": packed(others / 2 + 0.5, 10, 10, 10, high=places),
        "packed_scale": packed(logs, 11, 10, 11),
        "packed_color": packed(rgba, 8, 8, 8, 8),
    }
    rest = {f"f_rest_{i}": scene.colors[:, 1 + i % 3, i // 3] * 32 + 128 for i in range(9)}
    tables = element("chunk", chunks), element("vertex", vertices, "u4"), element("sh", rest, "u1")
    got = load(ply(*tables, name="a.compressed.ply"))
    assert_close(covariances(got).astype("f4"), covariances(scene), 0.02)
    for name, step in {"means": 0.005, "opacities": 0.002, "colors": 0.016}.items():
        np.testing.assert_allclose(getattr(got, name), getattr(scene, name), atol=step)
    with pytest.raises(ValueError, match="300 splats need 2 rows of chunk, not 1"):
        load(ply(element("chunk", {k: v[:1] for k, v in chunks.items()}), *tables[1:]))


def spz_parts(scene, version):
    def as_bytes(values):
        return np.round(values).clip(0, 255).astype("u1").tobytes()

    fixed = np.round(scene.means * 4096).astype("<i4").view("u1").reshape(-1, 4)[:, :3]
    xyzw = np.roll(scene.quats / np.linalg.norm(scene.quats, axis=1, keepdims=True), -1, 1)
    places, others = smallest_three(xyzw)
    signed = np.stack([others < 0, abs(others)], -1).reshape(-1, 6)
    words = packed(signed, 1, 9, 1, 9, 1, 9, high=places).astype("<u4")
    return [
        (scene.means.astype("<f2") if version == 1 else fixed).tobytes(),
        as_bytes(scene.opacities * 255),
        as_bytes((scene.colors[:, 0] * 0.15 + 0.5) * 255),
        as_bytes((np.log(scene.scales) + 10) * 16),
        words.tobytes()
        if version > 2
        else as_bytes((xyzw * np.sign(xyzw[:, 3:]) + 1)[:, :3] * 127.5),
        as_bytes(scene.colors[:, 1:] * 128 + 128),
    ]


def spz(scene, version, *, count=None, flags=0, extensions=b"", tail=b""):
    parts = [part for part in spz_parts(scene, version) if part]
    degree, flags = round(scene.colors.shape[1] ** 0.5) - 1, flags | 2 * bool(extensions)
    header = b"NGSP" + struct.pack("<IIBBB", version, count or len(scene.means), degree, 12, flags)
    if version < 4:
        return gzip.compress(b"".join([header, b"\0", *parts, extensions, tail]), 1)
    streams = [zstandard.compress(part + tail) for part in parts]
    sizes = [struct.pack("<QQ", len(a), len(b)) for a, b in zip(streams, parts, strict=True)]
    header += struct.pack("<BI12x", len(parts), 32 + len(extensions))
    return b"".join([header, extensions, *sizes, *streams])


def storable(coefficients=16):
    scene = widen(Scene(*random_scene(40, coefficients=coefficients)))
    scene.quats[:, 0] += 3 * np.sign(scene.quats[:, 0])  # Before version 3, a small w is coarse.
    return scene._replace(opacities=scene.opacities.clip(0.2), colors=np.tanh(scene.colors) * 0.9)


@pytest.mark.parametrize(
    ("version", "coefficients", "axes"),
    [(1, 1, None), (2, 4, None), (3, 16, None), (4, 1, None), (4, 9, 7), (3, 16, 12)],
)
def test_spz_looks_the_same_from_a_camera_turned_with_it(tmp_path, version, coefficients, axes):
    scene, size = storable(coefficients), {"width": 64, "height": 48}
    unknown = struct.pack("<II3x", 99, 3)
    extensions = unknown + struct.pack("<III", 0xADBE0003, 4, axes) if axes else b""
    (tmp_path / "a.spz").write_bytes(spz(scene, version, extensions=extensions))
    # From right, down, forward to the file's axes: RUB, LUF and RFU.
    change = {None: np.diag([1, -1, -1]), 7: np.diag([-1, -1, 1])}.get(axes)
    change = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]]) if change is None else change
    viewmat, intrinsics = widen(camera(**size))
    turned = np.column_stack([viewmat[:3, :3] @ change, viewmat[:3, 3]])
    got = reference.gaussian_splat_prepare(
        *widen(load(tmp_path / "a.spz")), turned, intrinsics, **size
    )
    want = reference.gaussian_splat_prepare(*scene, viewmat, intrinsics, **size)
    for a, b, tolerance in zip(got[:5], want, (0.002, 0.05, 0.001, 0.03, 0.005), strict=False):
        assert_close(a, b, tolerance)


def test_spz_with_more_than_it_declares_warns(tmp_path):
    (tmp_path / "a.spz").write_bytes(gzip.compress(gzip.decompress(spz(storable(), 3)) + bytes(9)))
    with pytest.warns(UserWarning, match="9 bytes more"):
        load(tmp_path / "a.spz")


def test_antialiased_spz_warns(tmp_path):
    (tmp_path / "a.spz").write_bytes(spz(storable(), 3, flags=1))
    with pytest.warns(UserWarning, match="antialiasing"):
        load(tmp_path / "a.spz")


def header_claiming(count, encoding):
    lines = ["ply", f"format {encoding} 1.0", f"element vertex {count}"]
    return "\n".join([*lines, *(f"property float {name}" for name in fields()), "end_header\n"])


DAMAGED = {
    "binary.ply": (lambda: header_claiming(10**9, "binary_big_endian").encode(), "cut short"),
    "ascii.ply": (lambda: header_claiming(10**30, "ascii").encode(), "cut short"),
    "endless.ply": (lambda: b"ply\ncomment " + b"x" * 2**24, "no end_header"),
    "claim.spz": (lambda: spz(storable(), 3, count=10**7), "cut short: 10,000,000 splats"),
    "small claim.spz": (lambda: spz(storable(), 3, count=41), "65 are missing"),
    "claim 4.spz": (lambda: spz(storable(), 4, count=10**5), "its splats need"),
    "bomb.spz": (lambda: spz(storable(), 3, tail=bytes(2**26)), "past the limit of 33,554,432"),
    "honest bomb.spz": (lambda: spz(storable(), 3, count=10**6, tail=bytes(2**26)), "max_bytes"),
    "bomb 4.spz": (lambda: spz(storable(1), 4, tail=bytes(2**26)), "past the 360 bytes"),
    "cut.spz": (lambda: spz(storable(), 3)[:-5], "cut short or damaged"),
    "cut 4.spz": (lambda: spz(storable(), 4)[:-5], "5 are missing"),
    "checksum.spz": (lambda: spz(storable(), 3)[:-8] + bytes(8), "CRC"),
    "future.spz": (lambda: spz(storable(), 5), "version 5"),
    "axes.spz": (lambda: spz(storable(), 3, extensions=b"\3\0\xbe\xad" + bytes(4)), "coordinate"),
    "other.spz": (lambda: gzip.compress(bytes(99)), "not an SPZ file"),
    "page.splat": (lambda: b"<!doctype html>".ljust(64), "another format"),
    "empty.spz": (bytes, "cut short"),
    "cut.splat": (lambda: bytes(70), "3 splats need 96 bytes, but it holds 70"),
    "other.splat": (lambda: b"ply\n" * 8, "Check its extension"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_is_refused_in_little_memory(tmp_path, name):
    make, message = DAMAGED[name]
    (tmp_path / name).write_bytes(make())
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            load(tmp_path / name, max_bytes=2**25)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("coefficients", [None, 1, 16])
@pytest.mark.parametrize("count", [0, 20])
def test_saved_ply_is_standard(tmp_path, coefficients, count):
    scene = Scene(*random_scene(count, coefficients=coefficients))
    scene.opacities[:1], scene.opacities[1:2], scene.scales[:1] = 1, 0, 0
    save(tmp_path / "a.Ply", scene)
    rows = PlyData.read(tmp_path / "a.Ply", mmap=False)["vertex"].data
    standard = list(fields(3 * (coefficients or 1) - 3))
    assert list(rows.dtype.names) == [*standard[:3], "nx", "ny", "nz", *standard[3:]]
    assert np.isfinite(rows.view("<f4")).all()
    want = scene if coefficients else scene._replace(colors=(scene.colors[:, None] - 0.5) / C0)
    assert_close(meaning({name: rows[name] for name in standard}), want, 1e-6)
    assert_close(load(tmp_path / "a.Ply"), want, 1e-6)


def test_dot_splat(tmp_path):
    colors = np.zeros((2, 4, 3))
    colors[0, 0], colors[1, 3] = np.array([-0.3, 0.1, 9]) / C0, np.nan
    scene = Scene([[1.0, 2, 3]] * 2, [[0.0, 3, 0, -4]] * 2, [[4.0, 5, 6]] * 2, [0.8, 1], colors)
    save(tmp_path / "a.splat", scene)
    first, second = struct.iter_unpack("<6f8B", (tmp_path / "a.splat").read_bytes())
    assert first == (1, 2, 3, 4, 5, 6, 51, 153, 255, 204, 128, 205, 128, 26)
    assert second[9] == 0
    want = [1, 2, 3], [0, 77 / 128, 0, -102 / 128], [4, 5, 6], 0.8, [0.2, 0.6, 1]
    assert_close([array[0] for array in load(tmp_path / "a.splat")], list(map(np.array, want)))


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    (tmp_path / "a.ply").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        save(tmp_path / "a.ply", random_scene(3))
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a.ply", "old")]


def test_saving_keeps_links_and_modes(tmp_path):
    (tmp_path / "a.splat").touch(0o600)
    (tmp_path / "link.splat").symlink_to("a.splat")
    save(tmp_path / "link.splat", random_scene(3))
    status = (tmp_path / "a.splat").stat()
    assert (status.st_size, status.st_mode & 0o777) == (96, 0o600)


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("a.spz", {}, ValueError, "must end in one of .ply, .splat,"),
        ("a.compressed.ply", {}, ValueError, "only read"),
        ("no/a.ply", {}, FileNotFoundError, "no/a.ply"),
        ("a.ply", {"opacities": np.float32([0, -2, 3])}, ValueError, "2 are not, such as -2"),
        ("a.ply", {"scales": np.ones((2, 3))}, ValueError, r"save: scales must be \[N, 3\]"),
    ],
)
def test_bad_saves(tmp_path, name, changes, error, message):
    with pytest.raises(error, match=message):
        save(tmp_path / name, Scene(*random_scene(3))._replace(**changes))
    assert not list(tmp_path.iterdir())


def test_one_real_scene_in_three_formats():
    rows = PlyData.read(real_file("train3.ply"), mmap=False)["vertex"].data
    want = meaning({name: rows[name] for name in rows.dtype.names})
    assert_close(load(real_file("train3.ply")), want, 1e-6)
    for name, colors in (("splat", want.colors[:, 0] * C0 + 0.5), ("spz", want.colors)):
        got = load(real_file(f"train3.{name}"))
        np.testing.assert_allclose(got.means, want.means, atol=2e-4)
        np.testing.assert_allclose(got.opacities, want.opacities, atol=0.004)
        np.testing.assert_allclose(got.colors, colors, atol=0.07)
        assert_close(covariances(got), covariances(want), 0.07)


def test_a_real_compressed_scene_survives_saving(tmp_path):
    guitar = load(real_file("guitar.compressed.ply"))
    assert (len(guitar.means), (np.asarray(guitar.opacities) == 1).sum()) == (90_854, 667)
    save(tmp_path / "a.ply", guitar)
    assert_close(load(tmp_path / "a.ply"), guitar, 2e-6)
