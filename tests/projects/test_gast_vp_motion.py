"""GAST-VP's objects, raster maps and shipped weights."""

import numpy as np
import pytest
import torch
from PIL import Image

from occ4d import ArgumentError, Inferencer, Occ4dError, RasterMap
from occ4d.configuration.catalogue import find_shipped_weights
from occ4d.datasets.readers.maps import read_map
from occ4d.datasets.transforms.augmentations import RandomPoseNoise
from occ4d.datasets.transforms.maps import LoadMap
from occ4d.datasets.transforms.occupancy import RandomMirror
from occ4d.ops.splatting import Splat
from occ4d.structures import Layout
from occ4d_gastvp.prior import COMPLETED, MATCH, MOVED, TRAVEL, VoxelPrior
from occ4d_gastvp.window import MapCrop
from tests.support.small import FREE, build_batch, build_pose, build_small_model
from tests.support.street import CAR, ROAD, STREET, WALKWAY, draw_street


def predict_movement(model, drive):
    inputs = model.data_preprocessor(build_batch(drive))["inputs"]
    (window,) = model.split_windows(model.build_observation(model.graph_inputs(inputs)))
    return model.predict_movement(window)


def test_an_object_stays_in_the_labels_however_improbable_its_voxels_are():
    model = build_small_model("gast-vp-tiny", layout=STREET, probabilities=True)
    model.trust.mlp[-1].bias.data.fill_(-10)
    (sample,) = model.test_step(build_batch(draw_street([(CAR, 20, 4, 9, 4, 7)])))
    assert (sample.pred_future != FREE).equal(sample.gt_future == CAR)
    assert sample.pred_probabilities.max() < 0.01


def test_the_mixture_spreads_over_time_and_keeps_the_objects_mass():
    model = build_small_model("gast-vp-tiny", layout=STREET)
    movement = predict_movement(model, draw_street([(CAR, 20, 4, 9, 4, 7), (CAR, 50, 20, 9, 4, 0)]))
    deviations = []
    for frame in 0, 5:
        (points,) = movement.build_evidence(frame)
        masses = {s: points.weights[points.channels == s].sum() for s in (MOVED, TRAVEL, MATCH)}
        assert masses[MOVED] == 144 == pytest.approx((masses[TRAVEL] + masses[MATCH]).item())
        is_moving_car = (points.channels != MOVED) & (points.positions[:, 1] < 13)
        assert masses[TRAVEL] >= 72 - 1e-3
        deviations.append(points.positions[is_moving_car, 0].std())
    assert deviations[1] > 2 * deviations[0]


def test_expected_iou_thresholds_by_hand():
    trust = build_small_model("gast-vp-tiny").trust
    sums = torch.zeros(5, 10)
    sums[3:, 4 + TRAVEL] = 1
    pairs = Splat(None, torch.full((5,), CAR), sums, None, None)
    thresholds = trust.compute_thresholds(pairs, torch.tensor([0.9, 0.8, 0.1, 0.4, 0.1]))
    standing, moving = 1.7 / (1.8 + 2), 0.75 * 0.4 / (0.5 + 1)
    assert thresholds.tolist() == pytest.approx([standing] * 3 + [moving] * 2)


def build_prior(labels, poses):
    past, is_movable = torch.from_numpy(poses[:4]).float(), torch.arange(18) == CAR
    return VoxelPrior(torch.from_numpy(labels[:4]), past, Layout.from_config(STREET), is_movable)


def test_disagreement_counts_static_voxels_that_do_not_line_up():
    labels, poses = draw_street([(CAR, 20, 4, 9, 4, 7), (15, 50, 12, 4, 4, 0)], ego_step=3)
    assert build_prior(labels, poses).measure_disagreement() == 0
    poses[2] = poses[2] @ build_pose(x=0.5)  # a quarter of the wall's 32 voxels miss; no road does
    assert build_prior(labels, poses).measure_disagreement() == pytest.approx(8 / 532)


def test_the_map_proposes_the_ground_of_unobserved_columns():
    labels, poses = draw_street([])
    labels[:, :, 20:, :2] = FREE, WALKWAY
    present_values = torch.ones(96, 32).long()
    present_values[:, 20:] = 2
    values, is_unobserved = present_values.flip(1), torch.zeros(96, 32, dtype=torch.bool)
    values[95, 5], is_unobserved[95, [0, 5, 31]] = 3, True  # the present shows no crossing
    points = (
        build_prior(labels, poses)
        .find_map_voxels(present_values)
        .build_points(values, is_unobserved)
    )
    assert points.positions.tolist() == [[95, 0, 1], [95, 31, 0]]
    assert points.classes.tolist() == [WALKWAY, ROAD] and (points.channels == COMPLETED).all()


def write_map(root, values, row="a,500000,4000000,2"):
    (root / "maps").mkdir(exist_ok=True)
    (values if isinstance(values, Image.Image) else Image.fromarray(values)).save(
        root / "maps/a.png"
    )
    (root / "maps/maps.csv").write_text(f"scene,x,y,pixels_per_metre\n{row}\n")


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_a_map_is_read_in_the_present_frame(is_mirrored, tmp_path):
    values = np.zeros((60, 40), np.uint8)
    values[30:34, 24:28] = 3  # x from 15 to 17 m, and y from 12 to 14 m
    write_map(tmp_path, values)
    poses = np.stack([build_pose(x=500020, y=4000005, yaw=90)] * 10)
    record = dict(source=str(tmp_path), scene="a", world_from_ego=poses, commands=np.zeros(6, int))
    record |= dict(layout=Layout.from_config(STREET), rng=np.random.default_rng(0))
    record = RandomMirror(float(is_mirrored))(LoadMap()(record))
    pixel_from_present = torch.tensor(record["pixel_from_world"] @ record["world_from_ego"][3])
    crop = MapCrop(torch.from_numpy(record["raster_map"]), pixel_from_present.float())
    found = crop.look_up(torch.tensor([[8.0, 4, 0], [8, -4, 0], [9.3, 4, 0], [500, 0, 0]]))
    assert found.tolist() == ([0, 3, 0, 0] if is_mirrored else [3, 0, 0, 0])


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA", "I;16"])
def test_a_map_saved_in_any_mode_has_the_same_values(mode, tmp_path):
    values = (np.arange(12, dtype=np.uint8) % 6).reshape(3, 4)
    write_map(tmp_path, Image.fromarray(values).convert(mode))
    np.testing.assert_array_equal(read_map(tmp_path, "a").values, values)


@pytest.mark.parametrize(
    ("value", "row", "message"),
    [
        (255, "a,0,0,2", r"a\.png.*values from 255"),
        (1, "b,0,0,2", r"maps\.csv has no row for a"),
        (1, "a,0,0,0", "positive `pixels_per_metre`"),
        (1, "a,0,0,2\na,1,1,2", "a second time"),
    ],
)
def test_a_bad_map_is_named(value, row, message, tmp_path):
    write_map(tmp_path, np.full((3, 4), value, np.uint8), row)
    with pytest.raises(Occ4dError, match=message):
        read_map(tmp_path, "a")


def test_pose_noise_spares_the_present_pose():
    poses = draw_street([], ego_step=2)[1]
    record = dict(world_from_ego=poses, layout=Layout.from_config(STREET))
    noisy = RandomPoseNoise(probability=1)(record | dict(rng=np.random.default_rng(0)))
    assert (noisy["world_from_ego"] == poses).all((1, 2)).tolist() == [n == 3 for n in range(10)]


def test_the_shipped_weights_move_a_car_with_no_training():
    assert find_shipped_weights("gast-vp-tiny").stat().st_size < 3e6
    labels = np.full((4, 200, 200, 16), FREE, np.uint8)
    labels[..., 2] = ROAD
    for time, frame in enumerate(labels):
        frame[30 + 10 * time : 41 + 10 * time, 108:113, 3:7] = CAR
    inferencer, window = Inferencer("gast-vp-tiny"), dict(occupancy=labels, poses=[np.eye(4)] * 4)
    forecast = inferencer.forecast(**window, frame="present", horizons=[1, 3])
    centres = [np.argwhere(frame == CAR)[:, 0].mean() for frame in forecast.labels]
    assert centres[0] == pytest.approx(85, abs=2) and centres[1] == pytest.approx(125, abs=10)
    with pytest.raises(ArgumentError, match="`raster_map` is not read"):
        inferencer.forecast(**window, raster_map=RasterMap(np.ones((2, 2), int), 0, 0, 1))
