import pickle

import numpy as np
import pytest
import torch
from shapely import affinity, box

from occ4d.datasets.labels import driving
from occ4d.datasets.occ3d_dataset import Occ3DDataset
from occ4d.datasets.readers.nuscenes_index import to_pose_matrices
from occ4d.evaluation.semantic import planning, rays
from occ4d.evaluation.semantic.metric import OccupancyMetric
from occ4d.geometry.grid import Grid
from occ4d.structures import LEFT, RIGHT, STRAIGHT
from occ4d.synthetic import write_world
from tests.support.small import FREE, GRID, build_pose, generate_drive

SMALL = Grid(**GRID)
STEPS = [dict(type="LoadOccupancy"), dict(type="PackOccupancyInputs")]


def test_the_rays_are_sparseoccs():
    pitches = np.unique(np.arcsin(rays.DIRECTIONS[:, 2]).round(9))
    assert rays.DIRECTIONS.shape == (14040, 3) and len(pitches) == 39
    assert pitches[[0, 1, -1]] == pytest.approx([-np.pi / 4, -np.arctan(0.5), 0.219], abs=1e-4)
    positions = np.column_stack([np.arange(-50.0, 50, 5), np.zeros(20), np.ones(20)])
    chosen = rays.choose_origins(positions, Grid((200, 200, 16), 0.4, (-40, -40, -1)))
    assert chosen[:, 0].tolist() == [-35, -25, -15, -5, 5, 15, 25, 35]
    assert len(rays.choose_origins(positions[9:12], SMALL)) == 2


@pytest.mark.parametrize("origin", [(0.31, -0.77, 0.13), (2.2, 1.4, 1.84)])  # the last is above
def test_casting_matches_intersecting_every_voxel(origin):
    labels = generate_drive(1, 0)[0][0]
    labels[9:13, 5:8] = FREE
    classes, lengths = rays.cast_rays(labels, np.array([origin]), SMALL, FREE)
    occupied = np.flatnonzero(labels != FREE)
    corners = (
        SMALL.compute_voxel_centres(occupied) + np.array([-0.25, 0.25])[:, None, None] - origin
    )
    with np.errstate(divide="ignore"):
        faces = corners[:, None] / rays.DIRECTIONS[::7, None]
    enter, leave = faces.min(0).max(-1), faces.max(0).min(-1)
    enter = np.where((enter < leave) & (leave > 0), enter, np.inf)
    first, hit = enter.argmin(1), np.isfinite(enter.min(1))
    assert 0.05 < hit.mean() < 1
    np.testing.assert_array_equal(classes[::7], np.where(hit, labels.flat[occupied[first]], FREE))
    np.testing.assert_allclose(lengths[::7][hit], leave[hit, first[hit]])


def test_ray_counts_by_hand():
    truth = np.array([0, 0, 0, 1, 2], np.uint8), np.array([5.0, 5, 5, 5, 0])
    predicted = np.array([0, 0, 1, 2, 0], np.uint8), np.array([5.5, 7.0, 5, 0, 5])
    counts = rays.count_rays(truth, predicted, 3)  # the last ray is free in the labels
    assert counts[:, 0, 0].tolist() == [1, 1, 2]  # 2 m off is not within 2 m
    assert counts[0, 1:, :2].tolist() == [[3, 1], [2, 1]]


def test_ray_iou_of_a_wall_that_is_too_far():
    truth, far = np.full((2, 6, *SMALL.shape), FREE, np.uint8)
    truth[:, 12], far[:, 12] = 15, FREE
    far[:, 15] = 15  # 1.5 m further, and so at least as much along any ray
    far[:, :, :, 0] = far[:, :, :, -1] = far[:, :, 0] = far[:, :, -1] = FREE
    far[5] = truth[5]
    metric = OccupancyMetric(["strict"], ray_iou=True)
    metric.dataset_meta = Occ3DDataset.METAINFO | dict(grid=GRID, history=4, future=6)
    sample = dict(scene="a", frame=3, unbroken=(3, 6), gt_lidar_positions=np.full((6, 1, 3), 0.1))
    metric.process(
        None, [sample | dict(gt_future=torch.tensor(truth), pred_future=torch.tensor(far))]
    )
    metric.evaluate(1)
    scores = metric.report["scores"]["strict"]
    at_1s = [scores[f"RayIoU@{metres}m"]["1s"] for metres in (1, 2, 4)]
    assert 0 == at_1s[0] < at_1s[1] <= at_1s[2] < 100 and scores["RayIoU"]["3s"] == 100
    assert scores["RayIoU"]["1s"] == pytest.approx(np.mean(at_1s))


def test_ray_origins_are_the_drives_lidar_positions(root):
    data = Occ3DDataset(root, metainfo=dict(grid=GRID), pipeline=STEPS, test_mode=True)
    poses, positions = generate_drive(12, 2)[1], data[1]["data_samples"].gt_lidar_positions
    assert positions.shape == (6, 12, 3)
    expected = np.linalg.inv(poses[7]) @ poses[2] @ [0.986, 0, 1.84, 1]
    np.testing.assert_allclose(positions[2, 2], expected[:3], atol=1e-9)


def test_collisions_match_shapely():
    rng = np.random.default_rng(0)
    waypoints = rng.uniform([30, -5], [52, 5], (300, 2))  # some leave the raster
    positions = waypoints + rng.normal([1.5, 0], 2, (300, 2))
    shapes = rng.uniform([-3, 0.3, 0.3], [3, 5, 2], (300, 3))
    footprints = np.column_stack([np.arange(300), positions, shapes])
    centres = np.arange(-49.75, 50, 0.5)
    expected = []
    for (x, y), (_, *position, heading, length, width) in zip(waypoints, footprints, strict=True):
        other = affinity.rotate(
            box(-length / 2, -width / 2, length / 2, width / 2), heading, use_radians=True
        )
        other = affinity.translate(other, position[0] - 1, position[1])
        expected.append(
            any(
                other.intersects(box(a - 0.25, b - 0.25, a + 0.25, b + 0.25))
                for a in centres[abs(centres - x - 0.5) <= 4.084 / 2]
                for b in centres[abs(centres - y) <= 1.85 / 2]
            )
        )
    assert 0.3 < np.mean(expected) < 0.8
    assert planning.detect_collisions(waypoints, footprints, (1, 0, 2)).tolist() == expected
    assert not planning.detect_collisions(waypoints, footprints[:0], (1, 0, 2)).any()


def test_footprints_lie_on_the_labelled_vehicles(tmp_path):
    write_world(tmp_path / "w", train_scenes=1, val_scenes=1, frames=10, parts=["occ3d", "cameras"])
    window = Occ3DDataset(tmp_path / "w", pipeline=STEPS, test_mode=True)[0]
    sample, poses = window["data_samples"], window["inputs"]["world_from_ego"].numpy()
    grid = Grid(**Occ3DDataset.METAINFO["grid"])
    cars = grid.compute_voxel_centres(np.flatnonzero(sample.gt_future[5] == 4))
    cars = (np.linalg.inv(poses[3]) @ poses[9] @ np.c_[cars, np.ones(len(cars))].T)[:2].T
    _, x, y, heading, length, width = sample.gt_footprints[sample.gt_footprints[:, 0] == 5].T
    local = (cars[:, :1] - x + 1j * (cars[:, 1:] - y)) * np.exp(-1j * heading)
    inside = (abs(local.real) < length / 2 + 0.3) & (abs(local.imag) < width / 2 + 0.3)
    assert len(cars) > 200 and inside.any(1).mean() > 0.98


def test_commands_by_hand():
    def build_path(yaw):
        step = build_pose(x=2, yaw=yaw)
        return np.stack([build_pose(yaw=130) @ np.linalg.matrix_power(step, n) for n in range(9)])

    # At 6° a step, the offset is 2.06 m five steps ahead and 1.25 m four steps ahead.
    assert (
        driving.compute_commands(build_path(6), 0.5, (0, 0, 0)).tolist()
        == [LEFT] * 4 + [STRAIGHT] * 5
    )
    assert driving.compute_commands(build_path(-6), 0.5, (0, 0, 0))[0] == RIGHT
    assert driving.compute_commands(build_path(3), 0.5, (0, 0, 0))[0] == STRAIGHT
    assert (
        driving.compute_commands(build_path(3), 0.1, (0, 0, 0))[0] == LEFT
    )  # three seconds are then more frames


def test_commands_match_a_real_info_pickle(samples):
    file = samples / "infos/world-nuscenes_mini_infos_val.pkl"
    infos = pickle.loads(file.read_bytes())["infos"]
    for scene in {info["scene_token"] for info in infos}:
        scene_infos = [info for info in infos if info["scene_token"] == scene]
        poses = to_pose_matrices(
            [[*i["ego2global_translation"], *i["ego2global_rotation"]] for i in scene_infos]
        )
        actual = driving.compute_commands(poses, 0.5, Occ3DDataset.METAINFO["lidar"])
        assert actual.tolist() == [np.argmax(info["gt_ego_fut_cmd"]) for info in scene_infos]
    assert len(infos) == 81
