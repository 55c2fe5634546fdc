"""The demo world's cameras, LiDAR and tables, read back through nuscenes-devkit."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from nuscenes import NuScenes
from nuscenes.eval.detection.utils import category_to_detection_name
from nuscenes.utils.color_map import get_colormap
from nuscenes.utils.geometry_utils import points_in_box, transform_matrix, view_points
from nuscenes.utils.splits import get_scenes_of_custom_split
from PIL import Image
from pyquaternion import Quaternion
from scipy.spatial import Delaunay, KDTree

from occ4d.datasets.readers.occ3d_classes import CLASSES
from occ4d.errors import Occ4dError
from occ4d.synthetic import generate_scene, nuscenes_writer, stage, world, write_world
from occ4d.synthetic.scene import Actor, Body, Solid

SMALL = {"train_scenes": 1, "val_scenes": 1, "frames": 3, "parts": ["occ3d", "cameras", "lidar"]}
PIXELS = np.moveaxis(np.indices((270, 480))[::-1], 0, -1)


def read_contents(root):
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


def get_file_signatures(root):
    return {p: (p.stat().st_ino, p.stat().st_mtime_ns) for p in root.rglob("*") if p.is_file()}


def parse_pose(row):
    return transform_matrix(row["translation"], Quaternion(row["rotation"]))


def load_lidar(nusc, sample):
    """Return a sample's (n, 5) points, and its boxes in the LiDAR frame."""
    path, boxes, _ = nusc.get_sample_data(sample["data"]["LIDAR_TOP"])
    return np.fromfile(path, np.float32).reshape(-1, 5), boxes


def load_voxels(nusc, sample):
    """Return the (n, 3) centres and (n,) classes of a sample's occupancy file."""
    directory = Path(nusc.dataroot, f"nuScenes-Occupancy/scene_{sample['scene_token']}/occupancy")
    rows = np.load(directory / f"{sample['data']['LIDAR_TOP']}.npy")
    assert rows.dtype == np.int16 and ((rows >= 0) & (rows < (40, 512, 512, 17))).all()
    assert len(np.unique(rows[:, :3], axis=0)) == len(rows)
    return (rows[:, 2::-1] + 0.5) * 0.2 + (-51.2, -51.2, -5), rows[:, 3]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    out = tmp_path_factory.mktemp("world")
    write_world(out, **SMALL)
    return out


@pytest.fixture(scope="module")
def nusc(root):
    return NuScenes("v1.0-demo", str(root), verbose=False)


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    """Six magenta blocks round an ego that turns at 12 m/s. At the end, one is half behind a wall
    and one wholly."""
    scene = generate_scene(0, "val", 0, frames=2)
    town_from_ego = scene.terrain.compute_ground_poses(np.array([(-6.0, -0.6), (0, 0)]), [0.25, 0])
    body = Body("barrier", (2, 1.5, 2.5), (Solid("barrier", (0, 0, 1.25), (2, 1.5, 2.5)),))
    spots = [(14, 0), (9, 11), (9, -11), (-3, 12), (-3, -12), (-14, 0), (30, -5), (30, -9)]
    scene = replace(
        scene,
        town_from_ego=town_from_ego,
        solids=(Solid("manmade", (27, -9.5, 0), (0.2, 10, 20)),),
        actors=tuple(
            Actor(body, scene.terrain.compute_ground_poses(np.array([xy] * 2), [0, 0]))
            for xy in spots
        ),
    )
    out = tmp_path_factory.mktemp("blocks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stage, "_sample_colour", lambda _: (1, 0, 1))
        patch.setattr(nuscenes_writer, "_QUALITY", 100)
        tables = nuscenes_writer.write_sensors(out, scene, ["cameras", "tables"])
    nuscenes_writer.write_tables(out, [tables], {}, {})
    return NuScenes("v1.0-demo", str(out), verbose=False)


def test_tables_match_the_occ3d_annotations(root, nusc):
    annotations = json.loads((root / "annotations.json").read_text())
    for split in ("train", "val"):
        assert get_scenes_of_custom_split(split, nusc) == annotations[f"{split}_split"]
    for scene in nusc.scene:
        token = scene["first_sample_token"]
        for expected, info in annotations["scene_infos"][scene["name"]].items():
            sample = nusc.get("sample", token)
            row = nusc.get("sample_data", sample["data"]["LIDAR_TOP"])
            assert token == expected and row["timestamp"] == int(info["timestamp"])
            assert info["ego_pose"].items() < nusc.get("ego_pose", row["ego_pose_token"]).items()
            assert len(sample["data"]) == 7
            token = sample["next"]
        assert token == ""
    assert {row["name"] for row in nusc.category} < set(get_colormap())
    assert len({row["ego_pose_token"] for row in nusc.sample_data}) == len(nusc.sample_data)


def test_tracks_link_consecutive_samples(nusc):
    for instance in nusc.instance:
        row, count = nusc.get("sample_annotation", instance["first_annotation_token"]), 1
        while row["next"]:
            before, row, count = row, nusc.get("sample_annotation", row["next"]), count + 1
            assert row["prev"] == before["token"] and row["instance_token"] == instance["token"]
            assert row["sample_token"] == nusc.get("sample", before["sample_token"])["next"]
        assert row["token"] == instance["last_annotation_token"]
        assert count == instance["nbr_annotations"]


def test_cameras_fire_on_the_way_to_the_keyframe(blocks):
    first, last = (blocks.get("ego_pose", s["data"]["LIDAR_TOP"]) for s in blocks.sample)
    for token in blocks.sample[1]["data"].values():
        row = blocks.get("ego_pose", blocks.get("sample_data", token)["ego_pose_token"])
        early = (last["timestamp"] - row["timestamp"]) / (last["timestamp"] - first["timestamp"])
        assert 0 <= early < 0.09 and (early == 0) == (row is last)
        assert np.allclose(
            parse_pose(row), early * parse_pose(first) + (1 - early) * parse_pose(last), atol=3e-3
        )


def test_projected_boxes_land_on_their_pixels(blocks):
    errors = []
    for channel, token in blocks.sample[1]["data"].items():
        if channel == "LIDAR_TOP":
            continue
        path, boxes, intrinsic = blocks.get_sample_data(token)
        red, green, _ = np.asarray(Image.open(path), float).transpose(2, 0, 1)
        box = min(boxes, key=lambda box: abs(box.center[0] / box.center[2]))
        box.wlh -= (0.12, 0.12, 0.06)  # the margin
        box.translate(-0.015 * box.rotation_matrix[:, 2])
        box.wlh[2] -= 0.03  # the foot, which its shadow covers
        corners = view_points(box.corners(), intrinsic, normalize=True)[:2].T
        expected = Delaunay(corners).find_simplex(PIXELS) >= 0
        close = ((corners.min(0) - 8 < PIXELS) & (corners.max(0) + 8 > PIXELS)).all(axis=-1)
        painted = close & (red - green > np.median((red - green)[expected]) / 2)
        assert (painted & expected).sum() / (painted | expected).sum() > 0.93
        errors.append(PIXELS[painted].mean(axis=0) - PIXELS[expected].mean(axis=0))
    assert len(errors) == 6 and np.abs(np.mean(errors, axis=0)).max() < 0.25


def test_visibility_levels_reflect_occlusion(blocks):
    rows = [blocks.get("sample_annotation", token) for token in blocks.sample[1]["anns"]]
    assert [row["visibility_token"] for row in rows] == [*"444444", "2", "1"]
    assert rows[6]["num_lidar_pts"] > 0 == rows[7]["num_lidar_pts"]


def test_scans_have_the_beams_and_the_counts_of_the_tables(nusc):
    for sample in nusc.sample:
        points, boxes = load_lidar(nusc, sample)
        ranges = np.linalg.norm(points[:, :3], axis=1)
        elevations = np.degrees(np.arcsin(points[:, 2] / ranges))
        assert np.allclose(elevations, -30 + 40 / 31 * points[:, 4], atol=0.01)
        assert len(points) > 12_000 and ranges.max() < 70.1
        assert abs(np.median(points[points[:, 4] == 0, 2]) + 1.84) < 0.03
        counted = [points_in_box(box, points[:, :3].T).sum() for box in boxes]
        listed = [nusc.get("sample_annotation", box.token)["num_lidar_pts"] for box in boxes]
        # Poses are rounded to a micrometre, which can move a point across a face.
        assert np.abs(np.subtract(counted, listed)).sum() <= 1 and sum(counted) > 50


def test_voxels_lie_in_boxes_of_their_class_or_on_the_scan(nusc):
    for sample in nusc.sample:
        (points, boxes), (centres, classes) = load_lidar(nusc, sample), load_voxels(nusc, sample)
        boxed = np.zeros(len(centres), bool)
        for box in boxes:
            box.wlh += 0.35  # a voxel's diagonal
            label = CLASSES.index(category_to_detection_name(box.name) or "others")
            boxed |= points_in_box(box, centres.T) & (classes == label)
        actor = classes <= CLASSES.index("truck")
        assert actor.sum() > 100 and boxed[actor].all()
        scanned = KDTree(points[:, :3]).query(centres, p=np.inf)[0] < 0.101
        # Actors include other frames' returns.
        assert scanned[~actor].all() and not scanned[actor].all()


def test_scans_agree_with_the_occ3d_labels(root, nusc):
    agree = []
    for sample in nusc.sample:
        centres, classes = load_voxels(nusc, sample)
        row = nusc.get("sample_data", sample["data"]["LIDAR_TOP"])
        ego_from_lidar = parse_pose(nusc.get("calibrated_sensor", row["calibrated_sensor_token"]))
        semantics = np.load(next(root.glob(f"gts/*/{sample['token']}/labels.npz")))["semantics"]
        xyz = centres @ ego_from_lidar[:3, :3].T + ego_from_lidar[:3, 3]
        cells = np.floor((xyz - (-40, -40, -1)) / 0.4).astype(int)
        near = (np.hypot(*xyz.T[:2]) < 20) & (cells[:, 2] >= 0) & (cells[:, 2] < 16)
        agree.append(semantics[tuple(cells[near].T)] == classes[near])
    assert np.concatenate(agree).mean() > 0.7


@pytest.mark.parametrize("order", [("occ3d", "lidar", "cameras"), ("cameras", "lidar", "occ3d")])
def test_parts_add_up_to_the_same_world(root, tmp_path, order):
    for part in order:
        before = get_file_signatures(tmp_path)
        write_world(tmp_path, **SMALL | {"parts": [part]})
        assert before.items() < get_file_signatures(tmp_path).items()
        assert any(tmp_path.rglob("*.jpg")) == ("cameras" in order[: order.index(part) + 1])
        if part != "occ3d":
            NuScenes("v1.0-demo", str(tmp_path), verbose=False)
        with pytest.raises(Occ4dError, match="Delete it"):
            write_world(tmp_path, seed=1, **SMALL)
    assert read_contents(tmp_path) == read_contents(root)


def test_a_complete_world_is_not_rewritten(root, monkeypatch):
    monkeypatch.setattr(world, "generate_scene", None)
    write_world(root, **SMALL)


@pytest.mark.parametrize("pattern", ["*.jpg", "*.npy", "sample_data.json", "instance.json"])
def test_a_missing_file_is_restored(root, tmp_path, pattern):
    out = shutil.copytree(root, tmp_path / "copy")
    lost = next(out.rglob(pattern))
    lost.rename(lost.with_name(f".{lost.stem}.123{lost.suffix}"))  # as a killed write leaves it
    labels = get_file_signatures(out / "gts")
    write_world(out, **SMALL)
    assert read_contents(out) == read_contents(root) and get_file_signatures(out / "gts") == labels


def test_an_interrupted_world_is_replaced(root, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(nuscenes_writer, "write_json", interrupt)
        write_world(tmp_path, 5, 1, 1, frames=1, parts=["cameras", "lidar"])
    write_world(tmp_path, **SMALL)
    assert read_contents(tmp_path) == read_contents(root)


@pytest.mark.parametrize(
    "name",
    [
        "samples/CAM_FRONT/n015__CAM_FRONT__1538984233512470.jpg",
        f"nuScenes-Occupancy/scene_{'a' * 32}/occupancy/{'b' * 32}.npy",
        "v1.0-demo/notes.json",
        "maps/town.png",
    ],
)
def test_other_data_in_an_unfinished_world_is_never_touched(root, tmp_path, name):
    out = shutil.copytree(root, tmp_path / "copy")
    for index in ("annotations.json", "v1.0-demo/synthetic.json"):
        (out / index).replace(out / ".unfinished-demo-world")
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    (out / name).write_text("user data")
    before = get_file_signatures(out)
    with pytest.raises(Occ4dError, match="new or empty directory"):
        write_world(out, **SMALL)
    assert get_file_signatures(out) == before
