import codecs
import json
import shutil
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from occ4d.datasets import samplers
from occ4d.datasets.labels.semantic import read_labels
from occ4d.datasets.occ3d_dataset import Occ3DDataset
from occ4d.datasets.readers import occ3d
from occ4d.datasets.readers.occ3d import read_split
from occ4d.errors import Occ4dError
from occ4d.fileio import caches
from occ4d.structures import Layout
from tests.support.small import (
    FREE,
    GRID,
    LAYOUT,
    build_batch,
    build_small_model,
    edit_annotations,
    generate_drive,
    write_root,
)

LOAD, MIRROR, PACK = (
    dict(type=t) for t in ("LoadOccupancy", "RandomMirror", "PackOccupancyInputs")
)


def build_dataset(root, pipeline=(LOAD, PACK), **options):
    return Occ3DDataset(root, metainfo=dict(grid=GRID), pipeline=list(pipeline), **options)


def get_present_tokens(dataset):
    return [dataset.get_data_info(index)["token"] for index in range(len(dataset))]


def test_a_window_contains_its_frames_in_order(root):
    labels, poses = generate_drive(12, 2)
    dataset = build_dataset(root)
    assert get_present_tokens(dataset) == ["b3", "b4", "b5"]
    for start in range(3):
        item = dataset[start]
        np.testing.assert_array_equal(item["inputs"]["occupancy"], labels[start : start + 4])
        np.testing.assert_array_equal(item["data_samples"].gt_future, labels[start + 4 :][:6])
        np.testing.assert_allclose(item["inputs"]["world_from_ego"], poses[start:][:10], atol=1e-12)


def test_windows_cross_neither_scenes_nor_missing_frames(tmp_path):
    root = write_root(
        tmp_path, {}, dict(a=generate_drive(9, 0), b=generate_drive(22, 1), c=generate_drive(10, 2))
    )
    edit_annotations(root, lambda index: index["scene_infos"]["b"].pop("b10"))
    assert get_present_tokens(build_dataset(root)) == ["b3", "b14", "b15", "c3"]


def test_without_the_future_every_observed_frame_is_a_window(root):
    labels, poses = generate_drive(12, 2)
    for frame in (10, 11):  # a planned path
        (root / f"gts/b/b{frame}/labels.npz").unlink()
    (root / "gts/b/b9/labels.npz").write_bytes(b"only its own window reads this")
    dataset = build_dataset(root, with_future=False, test_mode=True, mask="camera")
    assert get_present_tokens(dataset) == [f"b{frame}" for frame in range(3, 10)]
    for start in range(6):
        inputs, sample = dataset[start].values()
        np.testing.assert_array_equal(inputs["occupancy"], labels[start:][:4])
        np.testing.assert_allclose(inputs["world_from_ego"], poses[start:][:10], atol=1e-12)
        assert "gt_future" not in sample
    (root / "gts/b/b1/labels.npz").unlink()
    with pytest.raises(Occ4dError, match=r"b1/labels\.npz is missing\."):
        build_dataset(root, with_future=False)


def test_a_description_is_made_once_for_each_choice_of_windows(root, monkeypatch):
    dataset = build_dataset(root)
    complete, part = dataset.describe(), dataset.get_subset(2).describe()
    assert complete["every_window"] and not part["every_window"]
    monkeypatch.setattr(dataset, "get_window", None)
    assert dataset.describe() == complete


def test_jitter_is_no_gap(root):
    def add_jitter(index):
        for number, frame in enumerate(index["scene_infos"]["b"].values()):
            frame["timestamp"] = int(frame["timestamp"]) + (-1) ** number * 75_000

    edit_annotations(root, add_jitter)
    assert len(build_dataset(root)) == 3


def test_a_root_with_format_variations_reads_like_a_canonical_one(root, tmp_path):
    clean = build_dataset(root)[1]

    def perturb_index(index):
        frames = index["scene_infos"]["b"]
        for frame in frames.values():
            frame["gt_path"] = frame["gt_path"].replace("/", "\\")
            frame["ego_pose"]["rotation"] = [-q for q in frame["ego_pose"]["rotation"]]
        index["scene_infos"]["b"] = dict(reversed(frames.items()))
        index["val_split"] *= 2

    edit_annotations(root, perturb_index)
    index = root / "annotations.json"
    index.write_bytes(codecs.BOM_UTF8 + index.read_bytes())
    for path in root.glob("gts/b/*/labels.npz"):
        np.savez(path, extra=[1], semantics=np.asfortranarray(np.load(path)["semantics"], np.int64))
    dataset = build_dataset(root.rename(tmp_path / "données [brutes]"))
    assert len(dataset) == 3
    torch.testing.assert_close(dataset[1]["inputs"], clean["inputs"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.pop("ego_pose"), "frame b5 of b: it has no 'ego_pose'"),
        (lambda f: f["ego_pose"].update(rotation=[0, 0, 0, 0]), "b5 of b.*unit quaternion"),
        (lambda f: f["ego_pose"].update(translation=[0, float("nan"), 0]), "b5 of b.*not finite"),
        (lambda f: f.update(timestamp="soon"), "frame b5 of b"),
        (lambda f: f.update(timestamp=1_530_000_000_000_000), "share a timestamp"),
    ],
)
def test_a_bad_frame_is_named(root, change, message):
    edit_annotations(root, lambda index: change(index["scene_infos"]["b"]["b5"]))
    with pytest.raises(Occ4dError, match=message):
        build_dataset(root)


def test_a_token_cannot_escape_its_directory(root):
    edit_annotations(root, lambda i: (f := i["scene_infos"]["b"]).update({"../x": f.pop("b5")}))
    with pytest.raises(Occ4dError, match="can't be paths"):
        build_dataset(root)


def test_timestamps_in_other_units_are_rejected(root):
    def to_milliseconds(index):
        for frame in index["scene_infos"]["b"].values():
            frame["timestamp"] = int(frame["timestamp"]) / 1e3

    edit_annotations(root, to_milliseconds)
    with pytest.raises(Occ4dError, match="microseconds"):
        build_dataset(root)


def test_a_wrong_root_or_split_is_named(root):
    for directory, split, message in [
        (root / "nowhere", "val", "does not exist"),
        (root / "gts", "val", "neither annotations.json nor"),
        (root, "test", "these splits: train, val"),
    ]:
        with pytest.raises(Occ4dError, match=message):
            build_dataset(directory, split=split)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (dict(semantics=np.full((16, 24, 4), FREE)), r"shape \(16, 24, 4\)"),
        (dict(semantics=np.full((24, 16, 4), 256 + FREE)), "labels from 273"),
        (dict(semantics=np.full((24, 16, 4), 17.0)), "float64"),
        (dict(semantics=np.full((24, 16, 4), None)), "object"),
        (dict(voxel_label=np.full((24, 16, 4), FREE)), "no array named"),
    ],
)
def test_bad_labels_are_named(arrays, message):
    np.savez("bad.npz", **arrays)
    with pytest.raises(Occ4dError, match=f"bad.npz.*{message}"):
        read_labels("bad.npz", Layout.from_config(LAYOUT))


def test_real_labels_are_read_and_openocc_labels_are_rejected(samples):
    layout = Occ3DDataset(samples / "occ3d").layout
    path = samples / "occ3d_frames/labels.npz"
    np.testing.assert_array_equal(read_labels(str(path), layout), np.load(path)["semantics"])
    with pytest.raises(Occ4dError, match=r"seems to be OpenOcc's.*labels from 0 to 16"):
        read_labels(str(path.with_name("openocc_flow.npz")), layout)


@pytest.fixture
def tables_root(samples, tmp_path):
    """Real nuScenes tables, with the same label file for every frame."""
    root = tmp_path / "nuscenes"
    shutil.copytree(
        samples / "nuscenes/v1.0-mini", root / "v1.0-mini", copy_function=shutil.copyfile
    )
    (root / "v1.0-mini").chmod(0o755)
    for sample in json.loads((root / "v1.0-mini/sample.json").read_text()):
        (directory := root / "gts/scene-0916" / sample["token"]).mkdir(parents=True)
        (directory / "labels.npz").symlink_to(samples / "occ3d_frames/labels.npz")
    return root


def test_poses_from_the_tables_equal_the_devkits(tables_root, samples):
    from nuscenes import NuScenes
    from nuscenes.utils.geometry_utils import transform_matrix
    from pyquaternion import Quaternion

    dataset = Occ3DDataset(tables_root, pipeline=[LOAD, PACK])
    assert len(dataset) == 32  # 41 keyframes, one of them 0.1 s early
    assert dataset[0]["inputs"]["occupancy"].shape == (4, 200, 200, 16)
    assert (
        dataset.describe().items() >= dict(release="v1.0-mini", scenes=1, scenes_listed=2).items()
    )

    devkit, (scene,) = NuScenes("v1.0-mini", str(samples / "nuscenes"), False), dataset.scenes
    token = devkit.scene[0]["first_sample_token"]
    for actual_token, world_from_ego in zip(scene.tokens, scene.world_from_ego, strict=True):
        sample = devkit.get("sample", token)
        sweep = devkit.get("sample_data", sample["data"]["LIDAR_TOP"])
        ego = devkit.get("ego_pose", sweep["ego_pose_token"])
        expected = transform_matrix(ego["translation"], Quaternion(ego["rotation"]))
        np.testing.assert_allclose(world_from_ego, expected, atol=1e-9)
        assert actual_token == token
        token = sample["next"]


def test_releases_and_their_custom_splits(tables_root):
    shutil.copytree(tables_root / "v1.0-mini", tables_root / "v2")
    (tables_root / "v2/splits.json").write_text('{"mine": ["scene-0916"]}')
    with pytest.raises(Occ4dError, match=r"v1.0-mini, v2. Choose one with --release"):
        read_split(tables_root, "val")
    assert read_split(tables_root, "mini_val", "v1.0-mini").scenes[0].name == "scene-0916"
    assert read_split(tables_root, "mine", "v2").scenes[0].name == "scene-0916"
    (tables_root / "v2/ego_pose.json").unlink()
    with pytest.raises(Occ4dError, match=r"ego_pose.json is missing"):
        read_split(tables_root, "mine", "v2")


@pytest.mark.parametrize(("size", "ranks"), [(10, 1), (10, 3), (2, 4)])
def test_the_test_sampler_is_contiguous_and_unpadded(size, ranks, monkeypatch):
    partitions = []
    for rank in range(ranks):
        monkeypatch.setattr(samplers, "get_dist_info", lambda rank=rank: (rank, ranks))
        partitions.append(list(samplers.ContiguousSampler(range(size))))
    assert [index for partition in partitions for index in partition] == list(range(size))
    assert max(map(len, partitions)) - min(map(len, partitions)) <= 1


def test_augmentation_depends_only_on_seed_epoch_and_window(tmp_path):
    dataset = build_dataset(
        write_root(tmp_path, {}, dict(a=generate_drive(40, 0))), (LOAD, MIRROR, PACK)
    )

    def get_mirrored_frames(seed=0, epoch=0, workers=0, shuffle=True):
        sampler = samplers.SeededSampler(dataset, shuffle, seed)
        sampler.set_epoch(epoch)
        loader = DataLoader(dataset, sampler=sampler, num_workers=workers, collate_fn=list)
        return {
            item["data_samples"].frame
            for (item,) in loader
            if item["inputs"]["world_from_ego"][0, 1, 3]
            * dataset.scenes[0].world_from_ego[item["data_samples"].frame - 3, 1, 3]
            < 0
        }

    assert 5 < len(get_mirrored_frames()) < 26
    assert get_mirrored_frames() == get_mirrored_frames(workers=2, shuffle=False)
    assert get_mirrored_frames(epoch=1) != get_mirrored_frames() != get_mirrored_frames(seed=1)


def test_an_infinite_sampler_chains_the_epochs():
    expected, sampler = [], samplers.SeededSampler(range(5), seed=3)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        expected += [index.seed for index in sampler]
    infinite = samplers.SeededSampler(range(5), seed=3, endless=True)
    assert [index.seed for index in islice(infinite, 15)] == expected


def test_padded_windows_repeat_the_ends_of_a_run(root):
    labels, poses = generate_drive(12, 2)
    edit_annotations(root, lambda index: index["scene_infos"]["b"].pop("b8"))
    dataset = build_dataset(root, pad_edges=True)
    assert get_present_tokens(dataset) == [f"b{frame}" for frame in range(12) if frame != 8]
    for index, frames in [
        (0, [0, 0, 0, 0, 1, 2, 3, 4, 5, 6]),
        (6, [3, 4, 5, 6, 7, 7, 7, 7, 7, 7]),
        (9, [9, 9, 9, 10, 11, 11, 11, 11, 11, 11]),
    ]:
        inputs, sample = dataset[index].values()
        np.testing.assert_array_equal(inputs["occupancy"], labels[frames[:4]])
        np.testing.assert_array_equal(sample.gt_future, labels[frames[4:]])
        np.testing.assert_allclose(inputs["world_from_ego"], poses[frames], atol=1e-12)


@pytest.mark.parametrize("name", ["b/b{}/labels.npz", "b/b{}.npz"])
def test_predicted_history_replaces_only_the_input(root, tmp_path, name):
    (labels, _), (predicted, _) = generate_drive(12, 2), generate_drive(12, 9)
    for frame, grid in enumerate(predicted):
        (path := root / "stc" / name.format(frame)).parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, semantics=grid.astype(np.int64))
    for directory, mirror, y in [("stc", 0, np.s_[:]), (root / "stc", 1, np.s_[::-1])]:
        dataset = build_dataset(
            root, (LOAD, MIRROR | dict(probability=mirror), PACK), history_root=directory
        )
        for start in range(3):
            inputs, sample = dataset[start].values()
            np.testing.assert_array_equal(inputs["occupancy"], predicted[start:][:4, :, y])
            np.testing.assert_array_equal(sample.gt_past, labels[start:][:4, :, y])
            np.testing.assert_array_equal(sample.gt_future, labels[start + 4 :][:6, :, y])
        assert json.loads(json.dumps(dataset.describe()))["history_root"] == str(directory)
    (root / "stc" / name.format(2)).unlink()
    with pytest.raises(Occ4dError, match=f"{name.format(2)} is missing.*history_root=results"):
        build_dataset(root, history_root="stc")


@pytest.mark.parametrize("sensor", ["camera", "lidar"])
def test_masks_are_those_of_the_future_frames(root, sensor):
    with pytest.raises(Occ4dError, match=f"no array named `mask_{sensor}`.*without --mask"):
        build_dataset(root, mask=sensor)[0]
    labels, _ = generate_drive(12, 2)
    masks = dict(camera=(labels % 2).astype(np.uint8), lidar=labels % 3 == 0)
    for frame, grid in enumerate(labels):
        arrays = {f"mask_{name}": mask[frame] for name, mask in masks.items()}
        np.savez(root / f"gts/b/b{frame}/labels.npz", semantics=grid, **arrays)
    for mirror, y in enumerate([np.s_[:], np.s_[::-1]]):
        dataset = build_dataset(root, (LOAD, MIRROR | dict(probability=mirror), PACK), mask=sensor)
        observed = dataset[1]["data_samples"].gt_observed
        assert observed.dtype == bool
        np.testing.assert_array_equal(observed, masks[sensor][5:11, :, y])
    assert "gt_observed" not in build_dataset(root)[0]["data_samples"]
    with pytest.raises(Occ4dError, match="camera or lidar"):
        build_dataset(root, mask="radar")


def test_mirroring_keeps_grids_and_poses_consistent(root):
    model, (labels, poses) = build_small_model("rigid-warp"), generate_drive(12, 2)
    inputs = build_dataset(root, (LOAD, MIRROR | dict(probability=1), PACK))[0]["inputs"]
    (mirrored,) = model.test_step(dict(inputs={key: [value] for key, value in inputs.items()}))
    (original,) = model.test_step(build_batch((labels[:10], poses[:10])))
    assert torch.equal(mirrored.pred_future, original.pred_future.flip(2))


def test_a_large_index_is_parsed_once_until_it_changes(root, monkeypatch):
    monkeypatch.setattr(caches, "MIN_BYTES", 0)
    parsed, parse = [], occ3d._parse_annotations
    monkeypatch.setattr(
        occ3d, "_parse_annotations", lambda path: parsed.append(path) or parse(path)
    )
    first, second = (occ3d.read_split(root, "val").scenes[0] for _ in range(2))
    assert len(parsed) == 1 and (first.world_from_ego == second.world_from_ego).all()
    edit_annotations(root, lambda index: index["scene_infos"]["b"].pop("b11"))
    assert len(occ3d.read_split(root, "val").scenes[0].tokens) == 11
    next(caches.get_cache_directory(root / "annotations.json").iterdir()).write_text("[")
    assert len(occ3d.read_split(root, "val").scenes[0].tokens) == 11
    # A file blocks the creation of the cache directory.
    monkeypatch.setenv("OCC4D_CACHE", str(root / "annotations.json"))
    assert len(occ3d.read_split(root, "val").scenes[0].tokens) == 11
