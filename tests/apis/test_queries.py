"""Point and path queries, on hand-computed scenes."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import occ4d
from occ4d.instances import Instances, Masks
from tests.support.query_scenes import (
    CAR,
    FREE,
    MANMADE,
    MOTORCYCLE,
    ROAD,
    TIMES,
    Obstacle,
    World,
    build_straight_path,
)
from tests.support.small import LAYOUT, build_pose


def build_parked_obstacle(x, y=0.0, size=(4.0, 2.0, 1.6), label=CAR, **options):
    return Obstacle(x, y, size, label, **options)


@pytest.mark.parametrize("grade", [0.0, 0.07, 0.1, -0.03])
def test_a_path_follows_the_ground(grade):
    path = build_straight_path(9)
    assert not World(grade=grade).build_prediction().collides(path)
    blocked = World([build_parked_obstacle(27)], grade=grade).build_prediction()
    # The bumper at 3.2 m reaches the car's rear at 25 m; the margin is at most 0.7 m.
    assert blocked.first_collision(path) == pytest.approx((25 - 3.2 - 0.35) / 9, abs=0.04)
    assert blocked.collides([build_pose(x, y) for x, y, _ in path])


def test_a_road_that_descends_out_of_every_frame_is_unknown():
    assert not World(grade=-0.1).build_prediction(ego_speed=9).collides(build_straight_path(9))
    prediction = World(grade=-0.1).build_prediction()
    assessment = prediction.assess_paths([build_straight_path(9), build_straight_path(2)])
    assert 1 < assessment.first_unknown_time[0] < 2 and assessment.risk.tolist() == [1, 0]


@pytest.mark.parametrize("crossing_time", np.linspace(0.1, 2.9, 30))
def test_a_crossing_motorcycle_is_swept_between_frames(crossing_time):
    motorcycle = Obstacle(
        5 * crossing_time + 2, -15 * crossing_time, (2, 0.8, 1.4), MOTORCYCLE, np.pi / 2, speed=15
    )
    prediction = World([motorcycle]).build_prediction()
    assert prediction.collides(build_straight_path(5), unknown="free")
    assert prediction.occupied([5 * crossing_time + 2, 0, 0.8], crossing_time)


def test_a_head_on_car_and_the_first_quarter_second():
    head_on = World([build_parked_obstacle(38, yaw=np.pi, speed=28)]).build_prediction()
    assert head_on.first_collision(build_straight_path(12)) == pytest.approx(32.8 / 40, abs=0.04)
    leaving = World(
        [build_parked_obstacle(4, size=(2, 0.8, 1.4), label=MOTORCYCLE, yaw=np.pi / 2, speed=20)]
    )
    assert leaving.build_prediction().first_collision(build_straight_path(5)) == 0
    assert leaving.build_prediction().label_at([4, 0, 0.8], 0.0) == MOTORCYCLE


def test_a_vehicle_ahead_at_the_same_speed_is_no_collision():
    prediction = World([build_parked_obstacle(9, speed=9)]).build_prediction()
    assessment = prediction.assess_paths([build_straight_path(9), build_straight_path(11)])
    assert assessment.risk.tolist() == [0, 1]
    assert assessment.clearance.tolist() == pytest.approx([9 - 2 - 3.2, 0], abs=0.4)


def test_a_passing_car_is_not_linked_to_a_parked_one():
    passing, parked = (
        build_parked_obstacle(-10, 3.5, speed=20),
        [build_parked_obstacle(x, 7) for x in (-5, 5, 15, 25)],
    )
    prediction = World([passing, *parked, build_parked_obstacle(15, -3.5)]).build_prediction()
    assessment = prediction.assess_paths([build_straight_path(8)])
    assert assessment.clearance[0] == pytest.approx(3.5 - 1 - 0.95, abs=0.4)


@pytest.mark.parametrize("layer", [2, 3, 6])
def test_one_voxel_blocks_at_any_height_of_the_vehicle(layer):
    prediction = World().build_prediction()
    assert not prediction.collides(build_straight_path(5))
    prediction.semantics[:, 130, 100, layer] = MANMADE  # in place, after a cached query
    assert prediction.collides(build_straight_path(5))


def test_a_bridge_is_clear_unless_the_path_or_the_box_reaches_it():
    prediction, path = World().build_prediction(), build_straight_path(5)
    prediction.semantics[:, 125:135, :, 12] = MANMADE  # from 3.8 m up
    assert not prediction.collides(path)
    assert prediction.collides([build_pose(x, z=2.5) for x, _, _ in path])
    for box in [(-1, -1, 0), (3, 1, 4)], [(3, 1, 4), (-1, -1, 0)], [(3, -1, 0), (-1, 1, 4)]:
        assert prediction.collides(path, box=box)
    assert not prediction.collides(path, box=[(-1, -1, 0), (3, 1, 4)], ignore=["manmade"])
    prediction.semantics[:, 125:135, :, 13] = ROAD  # a deck, which is not the vehicle's ground
    assert not prediction.collides(path)


def test_space_outside_the_history_or_the_forecast_is_unknown():
    following = World().build_prediction(ego_speed=15)  # its last grid reaches 85 m
    assessment = following.assess_paths(
        [build_straight_path(15), build_straight_path(12), build_straight_path(0)]
    )
    # The history ends at 40 m. The last grid starts at 5 m, and the one before at -2.5 m.
    expected = [(40 - 3.2) / 15, np.inf, 3]
    assert assessment.first_unknown_time.tolist() == pytest.approx(expected, abs=0.02)
    assert assessment.first_collision_time.tolist() == assessment.first_unknown_time.tolist()
    assert not following.collides(build_straight_path(15), unknown="free")
    assert following.collides([(500, 0, 0), (501, 0, 0)], times=[0, 1])

    points = [(39, 0, 1), (41, 0, 1), (39, 0, 9)]
    assert following.label_at(points, 3).tolist() == [FREE, -1, -1]
    assert following.occupied(points, 3).tolist() == [False, True, True]
    assert not following.occupied(points, 3, unknown="free").any()


def test_voxels_that_are_labelled_unknown_block_only_above_the_ground():
    prediction = World(grade=0.05).build_prediction()
    for labels in prediction.semantics, prediction.history.labels:
        labels[(labels == ROAD).cumsum(-1) == 0] = 255  # as a LiDAR leaves them
    assert not prediction.collides(build_straight_path(9))
    prediction.history.labels[:, 150, 100, 7:] = 255  # 20 m ahead, and observed in no frame
    assert prediction.first_collision(build_straight_path(9)) == pytest.approx(16.8 / 9, abs=0.03)
    prediction.history.labels[0, 150, 100, 7:] = FREE
    assert not prediction.collides(build_straight_path(9))
    prediction.semantics[4, 150, 100, 7] = 255
    assert (
        prediction.collides(build_straight_path(9))
        and prediction.label_at([20.2, 0.2, 2], 2.5) == -1
    )


def test_risk_is_the_highest_probability_on_the_path():
    prediction = World().build_prediction()
    probabilities = (prediction.labels != FREE).astype(np.float32)
    probabilities[..., 3] = 0.4  # that the road is one voxel higher
    for row, probability in (100, 0.1), (110, 0.3), (120, 0.7):
        probabilities[:, 140, row, 3:7] = probability
    paths = [build_straight_path(9, y) for y in (0, 4, 8, -4)]
    assessment = replace(prediction, probabilities=probabilities).assess_paths(paths, TIMES - 0.5)
    assert assessment.risk.tolist() == pytest.approx([0.1, 0.3, 0.7, 0])
    assert np.isfinite(assessment["first_collision_time"]).tolist() == [False, True, True, False]
    assert len(assessment[assessment.risk < 0.2]) == 2


@pytest.mark.parametrize("grade", [0.0, 0.05])
def test_a_ground_class_with_another_name_is_inferred(grade):
    prediction = World([build_parked_obstacle(20, 5, label=ROAD)], grade=grade).build_prediction()
    classes = [f"class {label}" for label in range(FREE)]
    renamed = replace(prediction, meta=dict(prediction.meta, classes=[*classes, "free"]))
    assert not renamed.collides(build_straight_path(9))
    assert renamed.collides(
        build_straight_path(9, y=5), TIMES - 0.5
    )  # a wall of the ground's class


def test_instances_are_swept_by_id_and_have_their_scores_as_risk():
    meta = occ4d.Inferencer("static-boxes").meta  # y is forward, and the road is at z = -1.8
    shape, times = meta["grid"]["shape"], np.arange(5) / 2
    # One voxel crosses at 20 m/s, 15 m ahead and 1 m higher than a level road's obstacle.
    voxels = [[np.ravel_multi_index((181 + 50 * step, 331, 29), shape)] for step in range(5)]
    instances = Instances(
        np.arange(1), np.float32([0.6]), np.zeros((1, 5, 3)), Masks.from_voxel_lists([voxels], 5)
    )
    prediction = occ4d.Prediction(
        meta, times, np.tile(np.eye(4), (5, 1, 1)), np.eye(4), instances=instances
    )
    paths = [[(0, speed * time, 0) for time in times[1:]] for speed in (20, 10)]
    assert prediction.assess_paths(paths).risk.tolist() == pytest.approx([0.6, 0])


def test_a_saved_or_pickled_prediction_gives_the_same_answers():
    prediction = World([build_parked_obstacle(4, yaw=np.pi / 2, speed=20)]).build_prediction()
    paths = [build_straight_path(speed) for speed in (0, 5, 20)]
    expected = prediction.assess_paths(paths).to_dict()
    prediction.save("prediction.npz")
    for copy in occ4d.Prediction.load("prediction.npz"), pickle.loads(pickle.dumps(prediction)):
        np.testing.assert_equal(copy.assess_paths(paths).to_dict(), expected)
    assert len(prediction.assess_paths(np.empty((0, 6, 3)))) == 0


def test_without_a_history_an_object_is_extrapolated_to_the_present():
    world = World(
        [build_parked_obstacle(4, size=(2, 0.8, 1.4), label=MOTORCYCLE, yaw=np.pi / 2, speed=20)]
    )
    assert (
        replace(world.build_prediction(), history=None).first_collision(build_straight_path(5)) == 0
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(paths=np.zeros((6, 3))), r"`paths` has shape \(6, 3\)"),
        (dict(paths=np.full((1, 6, 3), 5e5)), "`paths` has a coordinate above"),
        (dict(times=TIMES + 1), "`times` has 4 s"),
        (dict(times=TIMES - 1), "`times` has -0.5 s"),
        (dict(unknown=True), "`unknown` is True"),
        (dict(ignore=["grass"]), "`ignore` names 'grass'"),
        (dict(min_probability=0), "`min_probability` is 0"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(occ4d.ArgumentError, match=message):
        World().build_prediction().assess_paths(**dict(paths=[build_straight_path(1)]) | options)


def rename_classes(prediction, label_map, classes):
    """Return the prediction with other labels and classes, none of which is declared movable."""
    table = np.full(256, len(classes) - 1, np.uint8)
    table[list(label_map)] = list(label_map.values())
    return replace(
        prediction,
        meta=dict(prediction.meta, classes=classes, movable=()),
        semantics=table[prediction.semantics],
        history=prediction.history._replace(labels=table[prediction.history.labels]),
    )


def test_a_wall_of_a_ground_class_blocks_but_a_kerb_does_not():
    for height, is_blocked in (0.5, False), (0.9, True):
        prediction = World(
            [build_parked_obstacle(20, size=(4, 9, height), label=ROAD)]
        ).build_prediction()
        assert prediction.collides(build_straight_path(9)) == is_blocked


@pytest.mark.parametrize("form", ["others", "one class", "probabilities"])
def test_an_object_without_a_movable_label_is_swept(form):
    crossing = Obstacle(7.5, -25, (2, 0.8, 1.4), 0, np.pi / 2, speed=20)  # at y = 0 after 1.25 s
    prediction, risk = World([crossing]).build_prediction(), 1
    if form == "one class":
        prediction = rename_classes(prediction, {0: 0, ROAD: 0}, ["occupied", "free"])
    elif form == "probabilities":
        is_object, risk = prediction.semantics == 0, 0.45
        prediction.semantics[is_object] = FREE
        prediction = replace(prediction, probabilities=np.float32(risk) * is_object)
    assessment = prediction.assess_paths([build_straight_path(5), build_straight_path(0)])
    assert assessment.risk.tolist() == pytest.approx([risk, 0])


def test_with_one_class_a_slope_is_clear_and_a_low_obstacle_is_not():
    for obstacles in [], [build_parked_obstacle(15.4, 0.2, size=(0.4, 0.4, 0.7))]:
        prediction = World(obstacles, grade=0.04).build_prediction()
        prediction = rename_classes(prediction, {CAR: 0, ROAD: 0}, ["occupied", "free"])
        assert prediction.collides(build_straight_path(9)) == bool(obstacles)


@pytest.mark.parametrize("speed", [0, 6])
def test_a_grid_that_starts_at_an_elevated_sensor_has_an_open_road(speed):
    grid = dict(shape=(100, 60, 20), voxel_size=0.4, origin=(0, -12, -2.0))
    model = occ4d.Inferencer("rigid-warp", layout=dict(LAYOUT, grid=grid))
    occupancy = np.full((4, 100, 60, 20), FREE)
    occupancy[..., 0], occupancy[..., 8] = ROAD, MANMADE  # a ceiling, 2.8 m above the road
    poses = [build_pose(x=speed * step / 2) for step in range(-3, 7)]
    prediction = model.forecast(occupancy=occupancy, poses=poses[:4], future_poses=poses[4:])
    assert not prediction.collides(build_straight_path(speed))
