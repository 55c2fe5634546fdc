"""Detection and tracking against SciPy and hand-computed scenes, and `tracked-warp`."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from occ4d import ArgumentError, Inferencer
from occ4d.geometry.grid import Grid
from occ4d.tracking.motion import draw_objects, estimate_velocities
from occ4d.tracking.objects import MAX_OBJECTS, detect_objects, find_footprints
from occ4d.tracking.tracks import Tracker
from tests.support.small import FREE, build_batch, build_pose, build_small_model
from tests.support.street import CAR, PEDESTRIAN, STREET, draw_street

GRID = Grid(**STREET["grid"])


def track(labels, poses, ages=(1.0, 2, 3)):
    """Return the tracks and velocities, and a function from a present centre to its row."""
    labels, poses = torch.from_numpy(labels), torch.from_numpy(poses).float()
    tracker, ages = Tracker(labels[3], GRID, [CAR, PEDESTRIAN], max_distance=8), torch.tensor(ages)
    tracks, standing = tracker.track_history(labels[:3].flip(0), poses[:3].flip(0), ages)
    velocities = estimate_velocities(tracker.objects, tracks, standing, ages)
    rows = {tuple(centre): row for row, centre in enumerate(tracker.objects.centres.tolist())}
    return tracker, tracks, velocities, rows


def draw_box(centre, yaw=0.0, size=(9.3, 4.1)):
    """Rasterise a box at a real-valued position, in voxels."""
    x, y = (np.indices(GRID.shape[:2]).T - centre).T
    along, across = x * np.cos(yaw) + y * np.sin(yaw), y * np.cos(yaw) - x * np.sin(yaw)
    frame = np.full(GRID.shape, FREE, np.uint8)
    frame[(abs(along) < size[0] / 2) & (abs(across) < size[1] / 2), 1] = CAR
    return frame


def test_objects_are_scipys_connected_columns():
    frame = np.full((48, 32, 1), FREE, np.uint8)
    frame[np.random.default_rng(0).random(frame.shape) < 0.25] = CAR
    frame[2:46, 7] = CAR  # as long as a lorry with its trailer
    objects = detect_objects(find_footprints(torch.from_numpy(frame), [CAR]))
    groups, count = ndimage.label(frame[..., 0] == CAR, np.ones((3, 3)))
    x, y, _ = objects.voxels.T
    pairs = {*zip(groups[x, y].tolist(), objects.voxel_owners.tolist(), strict=True)}
    assert len(pairs) == count == len(objects.areas)


def test_only_the_largest_objects_are_kept():
    frame = torch.full((80, 80, 1), FREE, dtype=torch.uint8)
    frame[::2, 10::2], frame[:9, :4] = CAR, CAR
    assert (frame == CAR).sum() > 4 * MAX_OBJECTS
    areas = detect_objects(find_footprints(frame, [CAR])).areas
    assert sorted(areas.tolist()) == [1] * (MAX_OBJECTS - 1) + [36]


def test_a_car_that_passes_identical_parked_cars_keeps_its_track():
    parked = [(CAR, x, 10, 9, 4, 0) for x in (30, 41, 52)]
    drive = draw_street([(CAR, 45, 4, 9, 4, 11), (PEDESTRIAN, 40, 20, 2, 2, -1), *parked], 5)
    tracker, tracks, velocities, rows = track(*drive)
    assert tracks.shifts[rows[49, 5.5]].tolist() == [[-11, 0], [-22, 0], [-33, 0]]
    expected = {(49, 5.5): 11, (40.5, 20.5): -1, (34, 11.5): 0, (45, 11.5): 0, (56, 11.5): 0}
    assert {centre: velocities[row, 0].item() for centre, row in rows.items()} == expected

    labels, poses = torch.from_numpy(drive[0]), torch.from_numpy(drive[1]).float()
    future = tracker.track_future(labels[4:], poses[4:], torch.arange(1.0, 7), 0.8 * velocities)
    assert future.shifts[rows[49, 5.5], :, 0].tolist() == [11, 22, 33, 44, 55, 66]


def test_velocities_and_turns_are_finer_than_a_voxel():
    velocity = np.array([3.37, 1.21])
    yaws = 0.35 + 0.1 * np.arange(-3, 1)
    frames = np.stack([draw_box((50, 16) + velocity * t, yaws[t + 3]) for t in range(-3, 1)])
    _, tracks, velocities, _ = track(frames, np.stack([build_pose()] * 4))
    np.testing.assert_allclose(velocities[0], velocity, atol=0.25)
    np.testing.assert_allclose(tracks.shifts[0, 2], -3 * velocity, atol=0.2)
    np.testing.assert_allclose(tracks.turns[0], [-0.1, -0.2, -0.3], atol=0.08)  # a voxel is 0.11


def test_a_parked_car_that_comes_into_range_stands():
    _, tracks, velocities, _ = track(*draw_street([(CAR, 85, 10, 9, 4, 0)], ego_step=5))
    assert tracks.visibility[0].tolist() == pytest.approx([6 / 9, 1 / 9, 0])
    assert not velocities.any()


def test_flicker_rarely_passes_for_motion():
    rng, moving_count = np.random.default_rng(0), 0
    for _ in range(20):
        frames = np.stack(
            [draw_box(rng.normal((50, 16), 0.5), size=rng.normal((9, 4), 0.5)) for _ in range(4)]
        )
        frames[rng.random(frames.shape) < 0.15] = FREE
        moving_count += track(frames, np.stack([build_pose()] * 4))[2].any()
    assert moving_count <= 1  # random shifts can line up


def test_tracking_bridges_a_lost_frame():
    labels, poses = draw_street([(CAR, 50, 4, 9, 4, 5)])
    _, tracks, velocities, _ = track(labels[[0, 0, 1, 3]], poses, ages=(2.0, 3, 3))
    assert tracks.shifts.tolist() == [[[-10, 0], [-15, 0], [-15, 0]]]
    assert velocities.tolist() == [[5, 0]]


def test_a_turned_object_has_no_holes():
    present = torch.from_numpy(draw_box((50, 16), size=(15, 7)))
    objects, empty = detect_objects(find_footprints(present, [CAR])), torch.full_like(present, FREE)
    motions = torch.tensor([[10.0, 0, 0.7]])
    drawn = draw_objects(
        empty, present, objects, torch.tensor([True]), motions, torch.eye(4), GRID, 0.01
    )
    inner, outer = (draw_box((60, 16), 0.7, size) == CAR for size in ((15, 7), (15.03, 7.03)))
    assert (drawn.numpy()[inner] == CAR).all() and (drawn.numpy()[~outer] == FREE).all()


@pytest.mark.parametrize("name", ["tracked-warp", "gast-vp-tiny"])
def test_constant_velocities_are_forecast_exactly_without_training(name):
    boxes = [(CAR, 20, 4, 9, 4, 7), (CAR, 70, 20, 9, 4, -3), (CAR, 50, 11, 9, 4, 0)]
    drive = draw_street(boxes, ego_step=2)
    (sample,) = build_small_model(name, layout=STREET).test_step(build_batch(drive))
    is_car = sample.gt_future == CAR
    assert (sample.pred_future[is_car] == CAR).all()
    # An untrained trust head also keeps what the rigid warp leaves behind.
    assert name != "tracked-warp" or (sample.pred_future == CAR).equal(is_car)


def test_one_forecast_in_the_present_frame_answers_many_paths():
    labels = np.full((4, 200, 200, 16), FREE, np.uint8)
    labels[..., 2] = 11
    for time, frame in enumerate(labels):  # it crosses x = 12 m at 5 m/s, and is at y = 0 in 2 s
        frame[128:132, 51 + 6 * time : 61 + 6 * time, 3:7] = CAR
    window = dict(occupancy=labels, poses=np.stack([build_pose()] * 4))
    forecast = Inferencer("tracked-warp").forecast(**window, frame="present")
    np.testing.assert_array_equal(forecast.poses, np.stack([np.eye(4)] * 6))
    paths = [[(speed * t, 0, 0) for t in forecast.times] for speed in (0, 5, 12)]
    assert np.isfinite(forecast.assess_paths(paths).first_collision_time).tolist() == [
        False,
        True,
        False,
    ]
    with pytest.raises(ArgumentError, match="`frame` is 'present', but"):
        Inferencer("copy-last").forecast(**window, frame="present")


@pytest.mark.parametrize("lost_frame", [1, 2])
def test_a_stream_keeps_speeds_when_a_frame_is_lost(lost_frame):
    labels, poses = draw_street([(CAR, 30, 4, 9, 4, 2)])
    stream = Inferencer("tracked-warp", layout=STREET).stream()
    for frame in sorted({0, 1, 2, 3} - {lost_frame}):
        forecast = stream(time=frame / 2, pose=poses[frame], occupancy=labels[frame])
    np.testing.assert_array_equal(forecast.labels, labels[4:])


@pytest.mark.parametrize(("ahead", "step"), [(FREE, 5), (255, 0)])
def test_an_object_moves_only_into_space_that_was_observed_free(ahead, step):
    """With unknown space ahead, the frames may as well show parts of one long, parked object."""
    labels, poses = draw_street([(CAR, 50, 4, 4, 4, 5)])
    labels[:3, 50:54, 4:8, 1:3], labels[0, 53, 4, 1] = ahead, 255
    (sample,) = build_small_model("tracked-warp", layout=STREET).test_step(
        build_batch((labels, poses))
    )
    assert (sample.pred_future[1] == CAR).nonzero()[:, 0].min() == 50 + 2 * step
