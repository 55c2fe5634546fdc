"""The Occ3D-Waymo reader, on files written here from the format's description."""

import pickle
import shutil

import numpy as np
import pytest

from occ4d.datasets.readers.waymo import Occ3DWaymoDataset
from occ4d.errors import Occ4dError
from tests.support.small import GRID, generate_drive

WAYMO = np.array([*range(15), 23, 23, 23], np.uint8)  # for each random label of a `drive`
NUSCENES = np.array([0, 4, 7, 15, 2, 15, 15, 8, 2, 6, 15, 16, 16, 11, 13, 17, 17, 17])
DRIVES = {0: generate_drive(14, 0), 7: generate_drive(52, 1)}
STARTS = {0: 1_550_000_000_000_000, 7: 1_560_000_000_000_000}


def write_split(root, directory, infos_name, poses_name, prefix):
    infos, poses = [], {}
    for scene, (labels, matrices) in DRIVES.items():
        (root / directory / f"{scene:03d}").mkdir(parents=True)
        poses[scene] = [{0: dict(ego2global=matrix)} for matrix in matrices]
        for frame, grid in enumerate(labels):
            masks = dict(final_voxel_state=grid % 2, origin_voxel_state=grid < 9)
            path = root / directory / f"{scene:03d}/{frame:03d}_04.npz"
            np.savez(path, voxel_label=WAYMO[grid], **masks)
            image = dict(image_idx=prefix + 1000 * scene + frame)
            infos.append(dict(timestamp=np.int64(STARTS[scene] + 100_000 * frame), image=image))
    (root / infos_name).write_bytes(pickle.dumps(infos[::-1]))
    (root / poses_name).write_bytes(pickle.dumps(poses))


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path, "validation", "waymo_infos_val.pkl", "cam_infos_vali.pkl", 1_000_000)
    return tmp_path


def build_dataset(root, **options):
    pipeline = [dict(type="LoadOccupancy"), dict(type="PackOccupancyInputs")]
    return Occ3DWaymoDataset(root, metainfo=dict(grid=GRID), pipeline=pipeline, **options)


# At 2 Hz, the first scene has 14 frames, so the second scene starts at its frame 1.
@pytest.mark.parametrize(
    ("rate", "period", "count", "frames"),
    [(10, 0.1, 5 + 43, np.s_[42:52]), (2, 0.5, 2, np.s_[6:52:5])],
)
def test_windows_at_both_rates(root, rate, period, count, frames):
    labels, poses = (values[frames] for values in DRIVES[7])
    dataset = build_dataset(root, rate=rate, mask="camera")
    assert len(dataset) == count
    inputs, sample = dataset[count - 1].values()
    np.testing.assert_array_equal(inputs["occupancy"], NUSCENES[labels[:4]])
    np.testing.assert_array_equal(sample.gt_future, NUSCENES[labels[4:]])
    np.testing.assert_array_equal(sample.gt_observed, labels[4:] % 2)
    np.testing.assert_allclose(inputs["world_from_ego"], poses, atol=1e-12)
    lidar = build_dataset(root, rate=rate, mask="lidar")[count - 1]["data_samples"].gt_observed
    np.testing.assert_array_equal(lidar, labels[4:] < 9)
    expected = dict(dataset="occ3d-waymo", frame_period=period, scenes_official=202, whole=False)
    assert dataset.describe().items() >= expected.items()


def test_ten_classes_are_labelled(root):
    meta = build_dataset(root).metainfo
    assert meta["labelled"] == tuple(meta["classes"][i] for i in sorted(set(NUSCENES) - {17}))
    assert len(meta["labelled"]) == 10


def test_splits_and_padding(root):
    assert len(build_dataset(root, split=None, pad_edges=True)) == 66
    with pytest.raises(Occ4dError, match="no scene in training/"):
        build_dataset(root, split="train")
    write_split(root, "training", "waymo_infos_train.pkl", "cam_infos.pkl", 0)
    assert build_dataset(root, split="train").get_window(0)["scene"] == "training-000"
    assert len({scene.name for scene in build_dataset(root, split=None).scenes}) == 4


def test_a_partial_download_keeps_the_same_frames(root):
    tokens = build_dataset(root, rate=2).scenes[1].tokens
    shutil.rmtree(root / "validation/000")
    dataset = build_dataset(root, rate=2)
    assert dataset.scenes[0].tokens == tokens and dataset.split.scenes_listed == 2
    (root / "validation/007/006_04.npz").unlink()
    with pytest.raises(Occ4dError, match=r"006_04.npz is missing.*remove its directory"):
        build_dataset(root, rate=2)


def test_nuscenes_tables_in_the_root_are_not_read(root):
    (root / "v1.0-mini").mkdir()
    for table in ("scene", "sample_annotation"):
        (root / f"v1.0-mini/{table}.json").write_text("{")
    assert "gt_footprints" not in build_dataset(root, test_mode=True)[0]["data_samples"]


def test_bad_input_is_named(root):
    for options in (dict(rate=5), dict(split="test"), dict(ann_file="a.pkl")):
        with pytest.raises(Occ4dError, match=next(iter(options))):
            build_dataset(root, **options)
    for labels, message in [((0, 15), "labels from 0 to 15"), ((16, 23), "label 16")]:
        np.savez(root / "validation/000/000_04.npz", voxel_label=np.resize(labels, GRID["shape"]))
        with pytest.raises(Occ4dError, match=f"000_04.npz has {message}"):
            build_dataset(root)[0]
    (root / "cam_infos_vali.pkl").write_bytes(pickle.dumps({}))
    with pytest.raises(Occ4dError, match=r"1000000 of validation-000: cam_infos_vali.pkl has no"):
        build_dataset(root)
    (root / "waymo_infos_val.pkl").write_bytes(pickle.dumps(dict(data_list=[])))
    with pytest.raises(Occ4dError, match=r"waymo_infos_val.pkl is incomplete or of another"):
        build_dataset(root)
