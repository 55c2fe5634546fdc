"""From scans to grids: rays, classes, earlier scans, the mounting, and the stream."""

from dataclasses import replace

import numpy as np
import pytest

import occ4d
from occ4d import ArgumentError, Mounting, Occ4dError
from occ4d.datasets.lidar.calibration import infer_mounting
from occ4d.datasets.lidar.log import Cloud, Log, ReaderOptions, Scan
from occ4d.datasets.lidar.segmentation import GROUND_THICKNESS, compute_heights
from occ4d.datasets.lidar.sources import find_logs
from occ4d.datasets.lidar.voxeliser import FREE, GROUND, OBJECT, STRUCTURE, Voxeliser
from occ4d.datasets.readers.occ3d_classes import GRID
from occ4d.geometry.grid import Grid
from occ4d.ops.voting import find_majority_points
from tests.support import lidar_logs
from tests.support.lidar_logs import (
    HEIGHT,
    build_pose,
    cast_reference_rays,
    get_states,
    simulate_scans,
)

MOUNTING = Mounting("x", HEIGHT, extent=(1, 1.2, 0.8, 0.8))
SMALL_GRID = Grid((23, 18, 7), 0.5, (-5.0, -4.0, -1.25))


def remove_labels(scans):
    return [replace(scan, labels=None) for scan in scans]


def infer(scans, **known):
    poses = np.array([scan.world_from_sensor for scan in scans])
    times = np.array([scan.time for scan in scans])
    log = Log("drive", times, poses, lambda rows: (Cloud("", scans[n].points) for n in rows))
    return infer_mounting(log, np.arange(len(scans)), known)


@pytest.mark.parametrize("height", [0.75, 1.1, 4.0])  # on a face, in a voxel, above the grid
def test_free_occupied_and_unknown_equal_the_reference(height):
    points = np.random.default_rng(0).normal(0, (6, 5, 2), (300, 3)).astype("f4")
    points[:3] = np.diag([3.1, -2.2, -0.9])  # along the axes
    frame = Voxeliser(SMALL_GRID, Mounting("x", height))(Scan(0, np.eye(4), points))
    expected = cast_reference_rays(SMALL_GRID, (0, 0, height), frame.points)
    assert min((expected == state).sum() for state in (0, 1, 255)) > 10
    np.testing.assert_array_equal(get_states(frame.labels), expected)


def test_real_rays_equal_the_reference(samples):
    ((_, read_log),) = find_logs(samples / "semantic_kitti", ReaderOptions(no_labels=True))
    scan = next(read_log().iter_scans([0]))
    frame = Voxeliser(GRID, MOUNTING)(replace(scan, points=scan.points[::41]))
    expected = cast_reference_rays(GRID, (0, 0, HEIGHT), frame.points)
    np.testing.assert_array_equal(get_states(frame.labels), expected)


def test_majority_points_match_a_count():
    voxels, labels = np.random.default_rng(0).integers((-1, 0), (40, 4), (300, 2)).T
    rows = find_majority_points(voxels.astype("i4"), labels.astype("u1"), 40)
    masks = [voxels == voxel for voxel in set(voxels) - {-1}]
    expected = [(m & (labels == np.bincount(labels[m]).argmax())).argmax() for m in masks]
    assert sorted(rows) == sorted(expected)


def test_geometry_separates_ground_structures_and_the_car():
    (scan,) = simulate_scans(1, azimuths=360)
    labels = Voxeliser(GRID, MOUNTING)(replace(scan, labels=None)).labels
    points = np.add(scan.points, (0, 0, HEIGHT))
    is_clear = GRID.contains(points) & ((scan.labels == lidar_logs.ROAD) | (points[:, 2] > 0.6))
    found = labels[*np.floor((points[is_clear] - GRID.origin) / 0.4).astype(int).T]
    ids, is_wall = scan.labels[is_clear], points[is_clear, 1] > 7
    assert (found[ids == lidar_logs.ROAD] == GROUND).mean() > 0.98
    assert (found[ids == lidar_logs.CAR] == OBJECT).all()
    assert (found[is_wall & (ids == lidar_logs.BUILDING)] == STRUCTURE).mean() > 0.95
    assert (found[ids == 0] >= FREE).all() and (ids == 0).any()  # the roof


def test_ground_follows_a_slope_and_ignores_a_reflection():
    x = np.arange(3, 30, 0.7)
    points = np.c_[[*x, 2.4, 10.2, 20.1], np.full(len(x) + 3, 0.01), [*0.08 * x, -0.4, -3, 2.6]]
    heights = compute_heights(points.astype("f4"))
    assert (heights[:-1] < GROUND_THICKNESS).all()
    assert heights[-1] == pytest.approx(1, abs=0.1)


def test_earlier_scans_fill_only_what_is_unknown_and_expire():
    def observe(time, x, rows):
        """Return the labels along y = 0.2 at z = 1.2 and z = 0, from x = 0 to 8 m."""
        points = np.array([row[:3] for row in rows], "f4") - (x, 0, 1.2)
        scan = Scan(time, build_pose((x, 0, 1.2)), points, np.array([r[3] for r in rows], "u1"))
        return voxeliser(scan).labels[100:120].swapaxes(0, 2)

    voxeliser = Voxeliser(GRID, Mounting("x", 1.2))
    wall, car, road = (7, 0.1, 1.2, STRUCTURE), (5, -0.1, 1.2, OBJECT), (3, 0.1, 0.1, GROUND)
    observe(0, 0, [wall, car, road])
    labels = observe(0.5, 0.8, [(-5, 3, 1.2, STRUCTURE)])  # two voxels on, looking elsewhere
    assert labels[5, 100, :17].tolist() == [FREE] * 15 + [STRUCTURE, 255]
    assert labels[5, 99, :12].tolist() == [FREE] * 10 + [255, 255]  # the car may have left
    assert labels[2, 100, 5] == GROUND
    labels = observe(1, 0.8, [(8.6, 0.1, 1.2, STRUCTURE), (3.3, 0.1, -0.1, GROUND)])
    assert labels[5, 100, 15] == FREE  # a later ray has passed through the wall
    assert labels[2, 100, 5] == GROUND  # but one that grazes the ground leaves it
    assert (observe(3.5, 0.8, [(-5, 3, 1.2, STRUCTURE)])[..., 1:] == 255).all()
    assert len(voxeliser.history) == 1


def test_drift_in_the_poses_height_leaves_the_road_flat():
    voxeliser = Voxeliser(GRID, MOUNTING)
    for scan in remove_labels(simulate_scans(3)):
        pose = build_pose((0, 0, scan.time)) @ scan.world_from_sensor
        labels = voxeliser(replace(scan, world_from_sensor=pose)).labels
    assert set(np.nonzero(labels[80:120, 95:105] == GROUND)[2]) == {2}


@pytest.mark.parametrize(
    "degrees, known",
    [({}, {}), (dict(z=-90, x=3), {}), (dict(z=140, y=-8), {}), (dict(x=180), dict(up="-z"))],
)
def test_mounting_is_inferred(degrees, known):
    mounting = infer(simulate_scans(**degrees), **known)
    expected = build_pose((0, 0, HEIGHT), **degrees)
    np.testing.assert_allclose(mounting.ego_from_sensor, expected, atol=0.015)
    margins = np.subtract(mounting.extent, (0.9, 1.1, 0.7, 0.7))
    assert (margins > 0).all() and (margins < 0.45).all()


def test_near_wall_is_not_the_vehicle(monkeypatch):
    wall = (-30, 1.3, 0), (60, 2, 3), lidar_logs.BUILDING
    monkeypatch.setattr(lidar_logs, "STREET", [wall, *lidar_logs.STREET])
    assert infer(simulate_scans(azimuths=720)).extent[2] < 1.3


def test_ambiguous_mounting_names_its_option():
    with pytest.raises(Occ4dError, match="Give --forward and --vehicle-extent"):
        infer(parked := simulate_scans(speed=0))
    assert infer(parked, forward="x", extent=(1, 1, 1, 1)).height == HEIGHT
    scans = simulate_scans()
    with pytest.raises(Occ4dError, match=r"no single direction.*--forward"):
        infer(scans + scans[-2::-1])
    with pytest.raises(Occ4dError, match=r"no ground.*--sensor-height.*--up"):
        infer(simulate_scans(x=180))


@pytest.mark.parametrize(
    "fields", [dict(forward="z"), dict(up="w"), dict(height=-1), dict(extent=(1, 2))]
)
def test_invalid_mounting_names_its_field(fields):
    with pytest.raises(ArgumentError, match=f"^`{next(iter(fields))}`"):
        Mounting(**dict(forward="x", height=1) | fields)


def test_stream_moves_the_car_and_survives_an_invalid_call():
    scans = remove_labels(simulate_scans(4, azimuths=360, z=-90))
    mounting = replace(MOUNTING, forward="y")
    model, voxeliser = occ4d.Inferencer("tracked-warp"), Voxeliser(GRID, mounting)
    stream = model.stream(mounting)
    for scan in scans:
        arguments = dict(time=scan.time, pose=scan.world_from_sensor, frame="present")
        if scan is scans[-1]:
            with pytest.raises(ArgumentError, match="`points` is NaN"):
                stream(**arguments, points=scan.points * np.nan)
            with pytest.raises(ArgumentError, match="`horizons`"):
                stream(**arguments, points=scan.points / 2, horizons=[1])
            assert len(stream.voxeliser.history) == 3
        forecast = stream(**arguments, points=np.pad(scan.points, [(0, 0), (0, 1)]))
        np.testing.assert_array_equal(forecast.history.labels[-1], voxeliser(scan).labels)
    present, future = (
        np.nonzero(labels[:, 104:113] == OBJECT)[0].mean() * GRID.voxel_size
        for labels in (forecast.history.labels[-1], forecast.labels[1])
    )
    assert future - present == pytest.approx(lidar_logs.CAR_SPEED, abs=1.5)
    with pytest.raises(ArgumentError, match=r"stream\(mounting\)"):
        model.stream()(time=0, pose=np.eye(4), points=scans[0].points)
