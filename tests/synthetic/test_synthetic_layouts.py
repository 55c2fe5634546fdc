"""The demo world's Waymo and STC layouts."""

import pickle
import shutil

import numpy as np
import pytest

from occ4d.datasets.occ3d_dataset import Occ3DDataset
from occ4d.datasets.readers.waymo import Occ3DWaymoDataset
from occ4d.errors import Occ4dError
from occ4d.synthetic import generate_scene, world, write_world
from tests.synthetic.test_synthetic import compute_speeds, get_centres, get_labels_at, move
from tests.synthetic.test_synthetic_directory import read_contents

TINY = {"train_scenes": 1, "val_scenes": 1, "frames": 2}
BOTH = ["waymo", "stc"]
BUILDING = 10


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    out = tmp_path_factory.mktemp("world")
    write_world(out, **TINY, parts=BOTH)
    return out


def test_waymo_files_line_up_under_their_poses(root):
    infos = pickle.loads((root / "waymo_infos_val.pkl").read_bytes())
    poses = pickle.loads((root / "cam_infos_vali.pkl").read_bytes())[0]
    assert [info["image"]["image_idx"] for info in infos] == list(range(1_000_000, 1_000_010))
    assert np.abs(np.diff([info["timestamp"] for info in infos]) - 100_000).max() < 5_000
    first, last = (np.load(root / f"validation/000/00{frame}_04.npz") for frame in (0, 9))
    assert set(first) == {"voxel_label", "origin_voxel_state", "final_voxel_state", "infov"}
    assert first["final_voxel_state"].sum() < first["origin_voxel_state"].sum()
    assert {1, 10, 11, 13, 14, 23} <= set(np.unique(first["voxel_label"])) <= {*range(15), 23}
    last_from_first = np.linalg.inv(poses[9][0]["ego2global"]) @ poses[0][0]["ego2global"]
    walls = get_centres(first["voxel_label"] == BUILDING)
    warped = get_labels_at(last["voxel_label"], move(last_from_first, walls)) == BUILDING
    assert warped.mean() > 0.65 > (get_labels_at(last["voxel_label"], walls) == BUILDING).mean()


def test_a_drive_at_10_hz_has_real_speeds():
    scene = generate_scene(0, "val", 0, frames=100, period=0.1)
    speed = compute_speeds(scene, scene.town_from_ego)
    assert 3 < speed.max() < 13.5 and np.abs(np.diff(speed)).max() / 0.1 < 5


@pytest.mark.parametrize(("rate", "count"), [(10, 9), (2, 1)])
def test_waymo_scenes_last_as_long_as_the_others(root, rate, count):
    dataset = Occ3DWaymoDataset(root, rate=rate, history=1, future=1, test_mode=True)
    assert len(dataset) == count
    expected = {"dataset": "demo-world", "format": "occ3d-waymo", "synthetic": True, "whole": True}
    assert dataset.describe().items() >= expected.items()


@pytest.mark.parametrize("split", ["train", "val"])
def test_predicted_history_is_like_the_labels_and_worse_far_away(root, split):
    options = dict(history=1, future=1, pipeline=[dict(type="LoadOccupancy")])
    record = Occ3DDataset(root, history_root="stc-results", split=split, **options)[0]
    truth, predicted = record["occupancy"][0], record["history"][0]
    near = np.linalg.norm(get_centres(truth != 17), axis=1) < 15
    right = (truth == predicted)[truth != 17]
    assert 0.99 > right[near].mean() > right[~near].mean() + 0.1 > 0.3


def test_an_older_world_is_extended_and_then_not_rewritten(root, tmp_path, monkeypatch):
    for part in ("occ3d", "stc", "waymo"):
        write_world(tmp_path, **TINY, parts=[part])
    assert read_contents(tmp_path) == read_contents(root)
    next(tmp_path.glob("stc-results/*/*/labels.npz")).unlink()
    (tmp_path / "cam_infos.pkl").unlink()
    write_world(tmp_path, **TINY, parts=BOTH)
    assert read_contents(tmp_path) == read_contents(root)
    monkeypatch.setattr(world, "reserve_directory", None)
    write_world(tmp_path, **TINY, parts=BOTH)


def test_a_waymo_only_world_records_its_settings_and_survives_an_interruption(root, tmp_path):
    ignored = shutil.ignore_patterns("gts", "stc-results", "annotations.json")
    out = shutil.copytree(root, tmp_path / "copy", ignore=ignored)
    with pytest.raises(Occ4dError, match="Delete it"):
        write_world(out, seed=1, **TINY, parts=["occ3d"])
    (out / "waymo-synthetic.json").replace(out / ".unfinished-demo-world")
    write_world(out, seed=1, **TINY, parts=["occ3d"])
    assert {path.name for path in out.iterdir()} == {"gts", "maps", "boxes.csv", "annotations.json"}


@pytest.mark.parametrize("manifest", ["waymo-synthetic.json", "stc-results/synthetic.json"])
def test_a_users_files_in_these_layouts_are_never_replaced(root, tmp_path, manifest):
    out = shutil.copytree(root, tmp_path / "copy")
    (out / manifest).unlink()
    before = read_contents(out)
    with pytest.raises(Occ4dError, match="new or empty directory"):
        write_world(out, **TINY, parts=BOTH)
    assert read_contents(out) == before
