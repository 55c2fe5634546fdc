import json
import shutil
from dataclasses import asdict

import numpy as np
import pytest
from mmengine.dataset import pseudo_collate

from occ4d.datasets.checks.label_geometry import compute_free_space, compute_surface_distances
from occ4d.datasets.checks.labels import check_labels, format_label_table
from occ4d.datasets.labels import observed
from occ4d.datasets.labels.instances import FILTERS, SOURCES, SPARSE_SOURCES
from occ4d.datasets.transforms.cameras import LoadBoxes, LoadInstances, PackCameraInputs
from occ4d.errors import Occ4dError
from occ4d.geometry.grid import Grid
from occ4d.instances import Masks
from occ4d.models.box_baselines import ConstantVelocityBoxes, StaticBoxes
from occ4d.ops.masks import (
    add_shape_voxels,
    downsample_masks,
    fill_boxes,
    resolve_overlaps,
    sort_and_deduplicate,
    voxelise,
)
from tests.support import small_nuscenes as small
from tests.support.small_nuscenes import (
    GRID,
    Thing,
    build_occupancy_rows,
    build_parked_object,
    build_pose,
    open_root,
    write_root,
)

ODD_GRID = Grid((23, 14, 9), 0.3, (-3.0, -2.5, -1.0))
CENTRES = ODD_GRID.compute_voxel_centres(np.arange(23 * 14 * 9))


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    world = small.generate_traffic(0)
    return write_root(tmp_path_factory.mktemp("crowd"), **world), world


def build_labels(root, **labels):
    dataset = open_root(root, labels=labels)
    return dataset.labels(*small.get_window_arguments(dataset))


def group_voxels_by_id(instances):
    masks = instances.masks
    return {
        track: {
            t: masks.get_voxels(n, t).tolist() for t in np.flatnonzero(masks.counts[n]).tolist()
        }
        for n, track in enumerate(instances.ids.tolist())
    }


def build_track_along_x(*xs, y=0.0, **options):
    return Thing([None if x is None else build_pose(x, y) for x in xs], **options)


@pytest.mark.parametrize("filter_name", FILTERS)
@pytest.mark.parametrize("source", SOURCES)
def test_labels_equal_their_reference(crowd, source, filter_name):
    root, world = crowd
    instances = build_labels(root, source=source, filter=filter_name)
    expected = small.compute_reference_labels(source, filter_name, **world)
    assert len(expected) > 2 and instances.ids.tolist() == list(expected)
    assert group_voxels_by_id(instances) == expected
    boxes = small.compute_reference_boxes(world["things"], world["egos"], filter_name)
    for centres, (n, frames) in zip(instances.centres, expected.items(), strict=True):
        true = [boxes[n][t][:3, 3] if t in frames else [np.nan] * 3 for t in range(7)]
        np.testing.assert_allclose(centres, true, atol=1e-5)


def test_cam4doccs_four_rules(tmp_path):
    things = [
        build_track_along_x(
            *[0] * 7, visibility=(1, 2, 1, 1, 1, 1, 1)
        ),  # enters when visible, and stays
        build_track_along_x(*[0] * 7, visibility=(1, 1, 1, 4, 4, 4, 4)),  # too late
        build_track_along_x(-4, None, -2, 0, None, None, None),  # gaps repeat the pose
        build_track_along_x(0, 0.6, 1.2, 1.8, 2.4, 3.0, 3.6),  # slow, so it jumps
        build_track_along_x(3, 4.5, 6, 7.5, 6, 4.5, 3),  # at 7.5 a corner is out of range
        build_track_along_x(11, 9.5, 7.5, 6, 4.5, 3, 1.5),  # never drawn in an observed frame
    ]
    instances = build_labels(write_root(tmp_path, things), filter="cam4docc")
    assert instances.ids.tolist() == [2, 3, 4, 0]
    expected = [
        [-4, -4, -2, 0, 0, 0, 0],
        [0, 0, 1.2, 1.2, 2.4, 2.4, 3.6],
        [3, 4.5, 6, np.nan, 6, 4.5, 3],
        [np.nan, 0, 0, 0, 0, 0, 0],
    ]
    np.testing.assert_allclose(instances.centres[..., 0], expected, atol=1e-6)


def test_overlapping_voxels_are_assigned_by_priority(tmp_path):
    things = [
        build_parked_object(0),
        build_parked_object(1),
        build_parked_object(1, category="vehicle.truck"),
    ]
    cars = build_occupancy_rows([(x, 0.1, 0.1) for x in (-0.5, 0.5, 1.5, 2.1, 2.3)], 4)
    root = write_root(
        tmp_path, things, voxels=[np.vstack([cars, build_occupancy_rows([0.7, 0, 0], 10)])] * 7
    )
    assert build_labels(root).masks.counts[:, 0].tolist() == [10 * 6 * 4] * 3
    inflated = build_labels(root, source="inflated").masks.counts[:, 0]
    assert inflated.tolist() == [5 * 7 * 5, 0, 11 * 7 * 5]
    # 2.1 is only in the inflated box, and 2.3 is in none.
    assert build_labels(root, source="occupancy").masks.counts[:, 0].tolist() == [2, 2, 1]


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.float16, np.float32, np.float64])
def test_occupancy_files_of_seven_columns_and_any_type(crowd, tmp_path, dtype):
    root, world = crowd
    voxels = [np.insert(rows, [3] * 3, 10, axis=1).astype(dtype) for rows in world["voxels"]]
    other = write_root(tmp_path, **world | dict(voxels=voxels))
    assert group_voxels_by_id(build_labels(other, source="occupancy")) == group_voxels_by_id(
        build_labels(root, source="occupancy")
    )


@pytest.mark.parametrize("filter_name", ["visible", "observed"])
@pytest.mark.parametrize("source", SPARSE_SOURCES)
def test_supplementation_keeps_every_observed_voxel(crowd, source, filter_name):
    before, after = (
        build_labels(crowd[0], source=source, filter=filter_name, shapes=s)
        for s in (None, "procedural")
    )
    assert len(after.masks.voxels) > 2 * len(before.masks.voxels)
    for n, t in np.ndindex(before.masks.counts.shape):
        assert np.isin(before.masks.get_voxels(n, t), after.masks.get_voxels(n, t)).all()
    if filter_name == "observed":
        assert ((after.masks.counts > 0) == (before.masks.counts > 0)).all()


def test_boxed_ignores_the_filter(tmp_path):
    root = write_root(
        tmp_path, [build_parked_object(0), build_parked_object(4, visibility=(1,) * 7)]
    )
    record = open_root(root, labels=dict(bbox_aware=True), pipeline=[LoadInstances()])[0]
    assert len(record["instances"]) == 1 and record["boxed"].counts.tolist() == [[240] * 7] * 2


@pytest.mark.parametrize(
    "things", [[], [build_parked_object(40), build_parked_object(0, category="animal")]]
)
@pytest.mark.parametrize("source", SOURCES)
def test_no_objects(tmp_path, source, things):
    root = write_root(tmp_path, things, points=[[1, 1, 1]] * 7, voxels=np.zeros((7, 0, 4), int))
    for filter_name in FILTERS:
        shapes = "procedural" if filter_name == "observed" else None
        labels = dict(source=source, filter=filter_name, shapes=shapes, bbox_aware=True)
        dataset = open_root(root, labels=labels, pipeline=[LoadInstances(), LoadBoxes()])
        instances = dataset[0]["instances"]
        assert instances.centres.shape == (0, 7, 3) and instances.masks.counts.shape == (0, 7)
    report = check_labels(dataset)
    assert report["density"]["before"]["all"] is None and "0 boxes" in format_label_table(report)


@pytest.mark.parametrize(
    "labels", [dict(source="box"), dict(filter=None), dict(classes=["van"]), dict(classes=[])]
)
def test_a_wrong_setting_is_named(crowd, labels):
    with pytest.raises(Occ4dError, match=f"labels.{next(iter(labels))}"):
        build_labels(crowd[0], **labels)


def to_sparse(dense):
    return Masks.from_voxel_lists(
        [[np.flatnonzero(mask) for mask in row] for row in dense], dense.shape[1]
    )


def is_equal_to_dense(masks, dense):
    expected = to_sparse(dense)
    return np.array_equal(masks.counts, expected.counts) and np.array_equal(
        masks.voxels, expected.voxels
    )


def test_filled_shapes_equal_their_dense_reference():
    rng = np.random.default_rng(0)
    poses = np.array(
        [[build_pose(*rng.uniform(-3, 3, 5) * (1.5, 1, 0.5, 1, 1)) for _ in "ab"] for _ in range(9)]
    )
    sizes, exists = rng.uniform(0.1, 4, (9, 3)), rng.random((9, 2)) < 0.8
    volumes, choices = rng.random((2, 5, 3, 2)) < 0.6, rng.integers(0, 2, 9)
    boxes, shapes = np.zeros((2, 9, 2, len(CENTRES)), bool)
    for n, t in np.argwhere(exists):
        unit = small.move(np.linalg.inv(poses[n, t]), CENTRES) / sizes[n] + 0.5
        boxes[n, t] = inside = ((unit >= 0) & (unit < 1)).all(1)
        shapes[n, t, inside] = volumes[choices[n]][tuple((unit[inside] * (5, 3, 2)).astype(int).T)]
    assert shapes.any() and is_equal_to_dense(fill_boxes(ODD_GRID, poses, sizes, exists), boxes)
    assert is_equal_to_dense(fill_boxes(ODD_GRID, poses, sizes, exists, volumes, choices), shapes)


def test_mask_ops_equal_their_dense_references():
    rng = np.random.default_rng(0)
    observed_mask, shapes = rng.random((2, 4, 3, len(CENTRES))) < 0.2
    observed_mask[1, 1] = False
    runs = [
        [rng.permutation([-1, *np.flatnonzero(m).repeat(2)]) for m in row] for row in observed_mask
    ]
    assert (
        is_equal_to_dense(sort_and_deduplicate(Masks.from_voxel_lists(runs, 3)), observed_mask)
        and not sort_and_deduplicate(Masks.from_voxel_lists([[[-1]]], 1)).counts.any()
    )

    def keep_first(dense):
        return dense & (dense.cumsum(0) == 1)

    assert is_equal_to_dense(resolve_overlaps(to_sparse(observed_mask)), keep_first(observed_mask))
    assert is_equal_to_dense(
        resolve_overlaps(to_sparse(observed_mask), np.arange(4)[::-1]),
        keep_first(observed_mask[::-1])[::-1],
    )
    united = keep_first(observed_mask) | keep_first(shapes) & ~observed_mask.any(0)
    assert is_equal_to_dense(
        add_shape_voxels(to_sparse(keep_first(observed_mask)), to_sparse(shapes)), united
    )
    few = rng.random((4, 3, *ODD_GRID.shape)) < 0.02
    blocks = np.pad(few, [(0, 0), (0, 0), (0, 1), (0, 1), (0, 1)]).reshape(4, 3, 6, 4, 5, 3, 5, 2)
    assert is_equal_to_dense(
        downsample_masks(to_sparse(few), ODD_GRID, (4, 3, 2)), blocks.any((3, 5, 7))
    )

    transform, far = build_pose(1, 2, 0, 0.7, 0.2), [(-3.01, 0, 0), (0, 1.71, 0), (np.nan, 0, 0)]
    points = np.vstack([CENTRES + rng.uniform(-0.14, 0.14, CENTRES.shape), far])
    voxels = voxelise(ODD_GRID, small.move(np.linalg.inv(transform), points), transform)
    assert voxels.tolist() == [*range(len(CENTRES)), -1, -1, -1]


@pytest.mark.parametrize(("baseline", "speed"), [(StaticBoxes, 0), (ConstantVelocityBoxes, 1)])
def test_box_baselines(tmp_path, baseline, speed):
    things = [
        build_track_along_x(
            -3, -1, 0, 0, 0, 0, 0
        ),  # its stop is in the future, so no baseline knows of it
        build_track_along_x(None, None, 2, 3, 4, 5, 6, y=2.0),  # has just appeared
        build_track_along_x(5, 5, None, 5, 5, 5, 5),  # not there now
    ]
    root = write_root(tmp_path, things, egos=[build_pose(0.4 * (t - 2)) for t in range(7)])
    dataset = open_root(root, pipeline=[LoadBoxes(), PackCameraInputs()])
    model = baseline(layout=asdict(dataset.layout))
    forecast = model.test_step(pseudo_collate([dataset[0]] * 2))[1].pred_instances
    assert forecast.ids.tolist() == [0, 1]
    expected = [[(speed * t, 0, 0) for t in range(5)], [(2, 2, 0)] * 5]
    np.testing.assert_allclose(forecast.centres, expected, atol=1e-6)
    for n, t in np.ndindex(2, 5):
        voxels = GRID.compute_voxel_centres(forecast.masks.get_voxels(n, t))
        assert len(voxels) == 240 and np.allclose(voxels.mean(0), expected[n][t])


def test_distances_to_a_surface():
    step = np.ones((8, 4, 4), bool)
    step[4:, :, 2:] = False  # 4 x 2 x 2 m, without the top of its front half
    points = np.array([(-1, 0, 0.7), (1.1, 0.1, 0.4), (0.2, 0, 0.9), (2.3, 1.4, -0.5), (-2, 0, 0)])
    distances = compute_surface_distances(points, step, np.array([4.0, 2, 2]))
    np.testing.assert_allclose(distances, [0.3, 0.4, 0.2, 0.5, 0], atol=1e-9)


@pytest.mark.parametrize("grid", [ODD_GRID, Grid(ODD_GRID.shape, 0.3, (1.0, -2.5, -1.0))])
def test_free_space_equals_its_reference(grid):
    points = np.random.default_rng(0).uniform(-5, 5, (60, 3)) * (1.5, 0.7, 0.4)
    centres = grid.compute_voxel_centres(np.arange(len(CENTRES)))
    walls = (centres[:, None] + np.reshape([-0.15, 0.15], (2, 1, 1, 1))) / points
    enters, leaves = walls.min(0).max(-1).clip(min=0), walls.max(0).min(-1).clip(max=1)
    returns = (abs(centres[:, None] - points) < 0.15).all(-1).any(1)
    expected = (leaves - enters > 1e-9).any(1) & ~returns
    assert (compute_free_space(grid, np.vstack([points, [np.nan] * 3])) == expected).all()
    assert not compute_free_space(grid, np.zeros((1, 3))).any()


@pytest.fixture
def two_cars(tmp_path):
    """Boxes of 240 voxels. Three are labelled in the near one, and one just outside the far one."""
    things = [build_parked_object(5), build_parked_object(0, 25, visibility=(4, 4, 2, 4, 4, 4, 4))]
    cars = [(4.1, 0.1, 0.1), (4.3, 0.1, 0.1), (4.5, 0.1, 0.1), (1.1, 25.1, 0.1)]
    # One ray runs the length of the near car, along the row of its labelled voxels.
    return write_root(
        tmp_path, things, points=[[9, 0.1, 0.1]] * 7, voxels=[build_occupancy_rows(cars, 4)] * 7
    )


def test_checks_of_two_cars(two_cars):
    labels = dict(source="occupancy", shapes="procedural")
    dataset = open_root(two_cars, observed.FILE_GRID, labels=labels)
    dataset.labels.shapes.volumes[:] = False
    dataset.labels.shapes.volumes[:, :32] = True  # the rear half of the box
    report = json.loads(json.dumps(check_labels(dataset), allow_nan=False))
    before, after = report["density"]["before"], report["density"]["after"]
    assert (report["windows"], report["boxes"], report["sweeps"]) == (1, 2, 1)
    assert (before["all"], after["all"]) == (100 * 3 / 480, 50)
    assert list(before["distance"].values()) == [1.25, None, 0, None, None, None]
    assert before["visibility"] == {"1": None, "2": 0, "3": None, "4": 1.25}
    gaps = dict(mean=(0.1 + 0.3 + 0.3 + 1.1) / 4, p90=1.1)
    assert report["surface_distance"] == pytest.approx(gaps)
    assert report["free_space"] == pytest.approx(dict(before=75, after=500 / 241, added=200 / 237))
    assert 0 < report["ms"]["median"] <= report["ms"]["max"]
    table = format_label_table(report)
    assert "0-10 m 1.25 50.00 28.07 74.06" in " ".join(table.split())
    assert "Quoted" in table and "nuScenes-Occupancy" in table


@pytest.mark.parametrize("source", ["boxes", "inflated"])
def test_checks_that_do_not_apply_are_null(two_cars, source):
    shutil.rmtree(two_cars / "samples")
    report = check_labels(open_root(two_cars, labels=dict(source=source, shapes="procedural")))
    assert report["density"]["before"]["all"] == 100 and report["density"]["after"] is None
    assert report["surface_distance"] is None and report["free_space"] is None
    assert "all 100.00 - 17.62 71.51" in " ".join(format_label_table(report).split())


def test_the_timed_pass_reads_the_sweeps_again(crowd, monkeypatch):
    paths, read = [], observed.read_sweep
    monkeypatch.setattr(observed, "read_sweep", lambda path: paths.append(path) or read(path))
    check_labels(open_root(crowd[0], labels=dict(source="lidar")))
    assert len(paths) == 2 * 7  # once to warm up, and once timed
