"""Class shapes, against analytic volumes."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import trimesh
from pytest import approx

from occ4d.datasets.labels import mesh_shapes as shapes_meshes
from occ4d.datasets.labels import shapes
from occ4d.datasets.labels.shapes import CELLS, CLASSES, ShapeSet
from occ4d.errors import Occ4dError

X, Y, Z = np.meshgrid(*((np.arange(n) + 0.5) / n for n in CELLS), indexing="ij")
ROOT = Path("meshes")  # each test runs in a separate temporary directory


def build_box(low=(0, 0, 0), high=(1, 1, 1)):
    return trimesh.creation.box(bounds=[low, high])


def write_file(name, content):
    path = ROOT / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content) if isinstance(content, str) else content.export(path)


def voxelise_mesh(mesh, name="car/mesh.ply"):
    """Return the volume of a mesh whose axes are already front, left and up."""
    write_file("axes.json", json.dumps(dict(up="+z", front="+x")))
    write_file(name, mesh)
    (volume,) = ShapeSet(str(ROOT)).volumes
    return volume


def test_procedural_shapes_span_their_boxes_and_are_symmetric():
    shape_set = ShapeSet("procedural")
    shape_set.require(CLASSES)
    assert len(CLASSES) == 8 and shape_set.volumes.shape[1:] == CELLS
    assert shape_set.volumes.dtype == bool and shape_set.volumes.flags.c_contiguous
    for volume in shape_set.volumes:
        assert all(volume.take(end, axis).any() for axis in range(3) for end in (0, -1))
        assert (volume == volume[:, ::-1]).all() and 0.05 < volume.mean() < 0.95
    assert shape_set.describe() == ShapeSet("procedural").describe()


def test_procedural_shapes_follow_the_box_and_face_forward():
    shape_set = ShapeSet("procedural")
    pickup, lorry = (
        shape_set.choose("truck", (5.6, 2, 1.9)),
        shape_set.choose("truck", (7, 2.4, 3.4)),
    )
    assert pickup != lorry and shape_set.classes[pickup] == shape_set.classes[lorry] == "truck"
    top = shape_set.volumes[lorry, ..., -1]
    assert top[:32].any() and not top[-8:].any()  # the cab is lower than the load
    with pytest.raises(Occ4dError, match=r"'tram'.*bicycle"):
        shape_set.require(["car", "tram"])


@pytest.mark.parametrize("suffix", shapes_meshes.SUFFIXES)
def test_a_box_is_full_in_any_format_unit_and_position(suffix):
    assert voxelise_mesh(
        build_box((900, -50, 7), (5400, 1800, 1500)), f"car/a/b{suffix.upper()}"
    ).all()


def test_a_sphere_is_unbiased():
    volume = voxelise_mesh(trimesh.creation.icosphere(4))
    assert volume.mean() == approx(np.pi / 6, rel=0.005)
    assert (volume != (np.square([X - 0.5, Y - 0.5, Z - 0.5]).sum(0) < 0.25)).mean() < 0.002


@pytest.mark.parametrize(
    ("name", "axes", "to_mesh"),
    [
        ("car", {}, lambda front, left, up: (-left, up, -front)),  # ShapeNet
        ("pedestrian", {}, lambda front, left, up: (left, up, front)),  # SMPL
        ("bus", {"": ("+y", "+x"), "bus/": ("+z", "-y")}, lambda f, left, up: (left, -f, up)),
    ],
)
def test_a_wedge_points_the_right_way(name, axes, to_mesh):
    corners = np.array([(0, 0, 0), (4, 0, 0), (0, 2, 0), (0, 0, 1)])
    faces = [(0, 1, 2), (0, 1, 3), (0, 2, 3), (1, 2, 3)]
    write_file(f"{name}/wedge.obj", trimesh.Trimesh(np.stack(to_mesh(*corners.T), 1), faces))
    for directory, (up, front) in axes.items():
        write_file(f"{directory}axes.json", json.dumps(dict(up=up, front=front)))
    assert (ShapeSet(str(ROOT)).volumes[0] == (X + Y + Z < 1)).all()


@pytest.mark.parametrize(
    "missing",
    [
        lambda x, y, z: (y > 0.999) & (abs(x - 0.5) < 1 / 16) & (abs(z - 0.5) < 1 / 16),
        lambda x, y, z: z < 0.001,
    ],
    ids=["small hole", "no floor"],
)
def test_an_open_mesh_is_filled(missing):
    mesh = build_box().subdivide().subdivide().subdivide().subdivide()
    mesh.update_faces(~missing(*mesh.triangles_center.T))
    assert not mesh.is_watertight and voxelise_mesh(mesh).all()


def test_overlapping_inverted_and_inner_parts_make_one_solid():
    cabin = build_box((0.25, 0, 0.25), (0.75, 1, 1))
    cabin.invert()
    scene = trimesh.Scene(
        [build_box(high=(1, 1, 0.5)), build_box((0.1, 0.1, 0.1), (0.4, 0.9, 0.4))]
    )
    lift = trimesh.transformations.translation_matrix((0, 0, 5))
    scene.add_geometry(cabin.apply_translation((0, 0, -5)), transform=lift)
    assert (voxelise_mesh(scene, "car/a.glb") == ((Z < 0.5) | (abs(X - 0.5) < 0.25))).all()


def test_real_openings_stay_open():
    ring = trimesh.creation.annulus(0.25, 0.5, height=1, sections=128)
    assert voxelise_mesh(ring).mean() == approx(np.pi * (0.5**2 - 0.25**2), rel=0.02)


def test_materials_and_unused_vertices_are_ignored():
    corners = "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nv 9 9 9\nvt 0 0\n"
    faces = "usemtl a\nf 1/1 2/1 3/1\nf 1/1 2/1 4/1\nusemtl b\nf 1 3 4\nf 2 3 4\n"
    assert (
        voxelise_mesh(f"mtllib gone.mtl\n{corners}{faces}", "car/a.obj") == (X + Y + Z < 1)
    ).all()


def test_shapes_of_a_directory_are_chosen_by_proportions_and_described_by_content():
    write_file("car/a.stl", build_box(high=(2000, 1400, 5000)))
    write_file("car/b.stl", build_box(high=(0.2, 0.2, 0.4)))
    write_file("bus/c.stl", build_box(high=(2, 2, 4)))
    for unrelated_name in ("notes.txt", "loose.obj", "car/a.mtl", "car/._a.stl", ".git/a.obj"):
        write_file(unrelated_name, "litter")
    shape_set = ShapeSet(str(ROOT))
    assert [shape_set.choose("car", size) for size in [(4.8, 1.9, 1.4), (4.2, 2, 2)]] == [1, 2]
    with pytest.raises(Occ4dError, match=r"'truck'.*meshes/truck"):
        shape_set.require(["car", "truck"])
    described = shape_set.describe()
    assert (described["name"], described["meshes"]) == ("meshes", 3)
    assert ShapeSet(shutil.copytree(ROOT, "copy")).describe() == described | dict(name="copy")
    write_file("car/b.stl", build_box(high=(0.2, 0.3, 0.4)))
    assert ShapeSet(str(ROOT)).describe() != described


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("car/bad.glb", "not a mesh", "bad.glb can't be read"),
        ("car/bad.ply", "not a mesh", "bad.ply can't be read"),
        ("car/bad.off", "OFF\n3 1 0\n0 0 0\n1 0 0\n0 1 1\n3 0 1 7\n", "bad.off can't be read"),
        ("car/bad.obj", "", "bad.obj has no faces"),
        ("car/bad.obj", "v 0 0 0\nv 1 1 1\n", "bad.obj has no faces"),
        ("car/bad.obj", "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n", "bad.obj is flat"),
        ("car/bad.obj", "v 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 2 3\n", "bad.obj is flat"),
        ("car/bad.obj", "v nan 0 0\nv 0 1 0\nv 0 0 1\nf 1 2 3\n", "bad.obj.*not finite"),
        ("cars/a.obj", "", "cars is not named after a class"),
        ("axes.json", '{"up": "+y", "front": "-y"}', "axes.json must give"),
        ("car/axes.json", '{"up": "+y"}', "car/axes.json must give"),
        ("axes.json", "[", "axes.json must give"),
    ],
)
def test_bad_files_are_named(name, content, message):
    write_file("car/good.stl", build_box())
    write_file(name, content)
    with pytest.raises(Occ4dError, match=message):
        ShapeSet(str(ROOT))


def test_missing_things_are_named(monkeypatch):
    with pytest.raises(Occ4dError, match="not a directory"):
        ShapeSet(str(ROOT))
    write_file("car/notes.txt", "")
    with pytest.raises(Occ4dError, match="contains no meshes"):
        ShapeSet(str(ROOT))
    (ROOT / "car/link.obj").symlink_to("gone.obj")
    with pytest.raises(Occ4dError, match="broken link"):
        ShapeSet(str(ROOT))
    monkeypatch.setitem(sys.modules, "trimesh", None)
    with pytest.raises(Occ4dError, match="pip install trimesh"):
        ShapeSet(str(ROOT))


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [
        (shapes, "MAX_MESHES", "at most 0"),
        (shapes_meshes, "MAX_MEGABYTES", "a.stl is over 0 MB"),
        (shapes_meshes, "MAX_TRIANGLES", "a.stl has over 0 triangles"),
    ],
)
def test_limits_are_enforced(monkeypatch, module, limit, message):
    write_file("car/a.stl", build_box())
    monkeypatch.setattr(module, limit, 0)
    with pytest.raises(Occ4dError, match=message):
        ShapeSet(str(ROOT))
