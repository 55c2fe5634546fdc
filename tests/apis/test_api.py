"""The Python API, against the commands and against hand-worked scenes."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import occ4d as api
from occ4d.apis.loading import build_windows
from occ4d.apis.streams import Tracker
from occ4d.commands.train import train
from occ4d.configuration.resolver import resolve_config
from occ4d.engine.saving import find_last_checkpoint
from occ4d.instances import Instances, Masks
from tests.commands.test_commands import run_occ4d
from tests.support.small import FREE, GRID, LAYOUT, build_pose, generate_drive, write_root
from tests.support.small_cameras import get_small_camera_overrides

LABELS, POSES = generate_drive(12, 2)
WINDOW = dict(occupancy=LABELS[:4], poses=POSES[:4], future_poses=POSES[4:10])
CAR, ROAD = 4, 11
UNVALIDATED = dict(val_cfg=None, val_dataloader=None, val_evaluator=None)


def train_checkpoint(config):
    config.update(UNVALIDATED)
    return find_last_checkpoint(train(config).work_dir)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, config):
    directory = tmp_path_factory.mktemp("api")
    root = write_root(
        directory / "root", train={"a": generate_drive(12, 1)}, val={"b": (LABELS, POSES)}
    )
    return train_checkpoint(resolve_config(config, data_root=root, work_dir=directory))


@pytest.fixture(scope="module")
def camera_options():
    return get_small_camera_overrides("lightrocc-tiny") | {
        "train_cfg.max_iters": 1,
        "model.min_occupancy": 0.2,
    }


@pytest.fixture(scope="module")
def camera_checkpoint(tmp_path_factory, camera_world, camera_options):
    directory = tmp_path_factory.mktemp("camera-api")
    return train_checkpoint(
        resolve_config("lightrocc-tiny", camera_options, camera_world, work_dir=directory)
    )


@pytest.fixture(scope="module")
def warp():
    return api.Inferencer("rigid-warp", layout=LAYOUT)


def build_camera_window(dataset, index):
    """A data set's window as a program would have it: files, calibration and poses."""
    record, names = dataset.get_data_info(index), dataset.layout.cameras
    scene, frames = record["drive"], slice(record["frames"].start, record["frame"] + 1)
    poses = record["world_from_ego"][:3]
    intrinsics, world_from_camera = (
        np.stack([scene.get_sensor_field(name, field)[frames] for name in names], axis=1)
        for field in ("intrinsics", "world_from_sensor")
    )
    return record, dict(
        images=list(zip(*(scene.get_files(name)[frames] for name in names), strict=True)),
        intrinsics=intrinsics,
        ego_from_camera=np.linalg.inv(poses)[:, None] @ world_from_camera,
        poses=poses,
    )


def test_a_checkpoint_without_config_forecasts_as_the_test_command_does(checkpoint, config):
    root = Path(checkpoint).parent / "root"
    run_occ4d("test", config, checkpoint, "--data-root", root, "--save-predictions", "saved")
    tensors = {key: torch.tensor(value) for key, value in WINDOW.items()}
    for model in api.Inferencer(checkpoint), api.Inferencer(config, checkpoint):
        for window in WINDOW, tensors:
            forecast = model.forecast(**window)
            np.testing.assert_array_equal(forecast.labels, np.load("saved/b/b3.npz")["semantics"])
    np.testing.assert_allclose(forecast.poses, np.linalg.inv(POSES[3]) @ POSES[4:10], atol=1e-9)
    assert forecast.times.tolist() == [0.5, 1, 1.5, 2, 2.5, 3] and forecast.classes[CAR] == "car"


def test_the_real_drive_gives_the_test_commands_forecast(samples):
    options = {"train_cfg.max_iters": 5, "train_dataloader.dataset.future": 6}
    config = resolve_config("gast-vp-tiny", options, samples / "occ3d")
    weights = train_checkpoint(config)
    one = ["--cfg-options", "test_dataloader.dataset.indices=[7]"]
    run_occ4d(
        "test",
        "gast-vp-tiny",
        weights,
        "--data-root",
        config.data_root,
        *one,
        "--save-predictions",
        "s",
    )
    record = build_windows(config).get_data_info(7)
    forecast = api.Inferencer(weights).forecast(
        occupancy=[np.load(path)["semantics"] for path in record["label_paths"][:4]],
        poses=record["world_from_ego"][:4],
        future_poses=record["world_from_ego"][4:],
    )
    saved = np.load(f"s/{record['scene']}/{record['token']}.npz")
    np.testing.assert_array_equal(forecast.labels, saved["semantics"])


def test_the_real_cameras_give_the_test_commands_forecast(
    samples, camera_checkpoint, camera_options
):
    options = camera_options | {"test_dataloader.dataset.indices": [5], "model.precision": "auto"}
    config = resolve_config("lightrocc-tiny", options, samples / "nuscenes")
    config.test_dataloader.dataset.split = "mini_val"
    config.dump("real.py")
    run_occ4d("test", "real.py", camera_checkpoint, "--save-predictions", "s")
    record, window = build_camera_window(build_windows(config), 0)
    saved, model = (
        np.load(f"s/{record['scene']}/{record['token']}.npz"),
        api.Inferencer(camera_checkpoint),
    )
    model.forecast(**window).save("own.npz")
    assert len(saved["voxels"]) > 1000
    for key in "ids", "confidences", "centres", "voxels", "voxel_counts":
        np.testing.assert_array_equal(np.load("own.npz")[key], saved[key])
    # A JPEG shrinks as it is decoded, and an array afterwards.
    path, outs = window["images"][0][1], np.zeros((2, 64, 128, 3), np.uint8)
    maps = model.crop.fit(path, outs[0]), model.crop.fit(np.asarray(Image.open(path)), outs[1])
    assert np.array_equal(*maps) and np.abs(np.diff(outs.astype(int), axis=0)).mean() < 2


def test_openmmlabs_call_and_the_files(checkpoint, config):
    model = api.Inferencer(weights=checkpoint, probabilities=True)
    results = model([WINDOW, WINDOW], out_dir="out", return_vis=True)
    forecast, loaded = results["predictions"][1], api.Prediction.load("out/preds/1.npz")
    for name in "labels", "probabilities", "times", "poses", "world_from_present":
        np.testing.assert_array_equal(getattr(loaded, name), getattr(forecast, name))
    assert loaded.grid == forecast.grid and loaded.classes == forecast.classes
    assert Image.open("out/vis/0.png").size == results["visualization"][0].shape[1::-1]
    assert (forecast.labels[forecast.probabilities < 0.5] == FREE).all()
    assert "gast" in model.list_models()
    np.savez("other.npz", semantics=forecast.labels)
    with pytest.raises(api.Occ4dError, match=r"other\.npz has no array"):
        api.Prediction.load("other.npz")


def test_what_if_encodes_the_past_once(checkpoint):
    model, encoded = api.Inferencer(checkpoint), []
    model.model.encoder.register_forward_hook(lambda *_: encoded.append(1))
    paths = [
        [(step * speed, 0.1 * step, 0.02 * step) for step in range(1, 7)] for speed in (0, 1, 2)
    ]
    forecasts = model.what_if(paths, occupancy=LABELS[:4], poses=POSES[:4])
    assert len(encoded) == 4 and not np.array_equal(forecasts[0].labels, forecasts[2].labels)
    future = [POSES[3] @ build_pose(x, y, yaw=np.degrees(yaw)) for x, y, yaw in paths[2]]
    expected = api.Inferencer(checkpoint).forecast(**WINDOW | dict(future_poses=future))
    np.testing.assert_array_equal(forecasts[2].labels, expected.labels)


def test_a_stream_pads_its_start_fills_a_drop_and_picks_from_a_faster_rate(checkpoint, warp):
    model = api.Inferencer(checkpoint)
    stream = model.stream()
    for frame in range(5):
        pushed = stream(time=100 + frame / 2, pose=POSES[frame], occupancy=LABELS[frame])
        seen = np.arange(frame - 3, frame + 1).clip(0)
        expected = model.forecast(occupancy=LABELS[seen], poses=POSES[seen])
        np.testing.assert_array_equal(pushed.labels, expected.labels)
    with pytest.raises(ValueError, match=r"`time` is 101\.0, but the last frame's was 102"):
        stream(time=101, pose=POSES[0], occupancy=LABELS[0])

    with pytest.raises(ValueError, match=r"`time` has jumped .* Give seconds"):
        stream(time=5e5, pose=POSES[0], occupancy=LABELS[0])

    # At 1 m/s, whichever frames arrive, constant velocity ends 3 m ahead.
    for times in [0, 0.5, 1, 2], np.arange(21) / 10:
        stream = warp.stream()
        for time in times:
            forecast = stream(time=time, pose=build_pose(x=time), occupancy=LABELS[0])
        assert forecast.poses[-1, 0, 3] == pytest.approx(3)
    assert stream(time=60, pose=build_pose(x=60), occupancy=LABELS[0]).poses[-1, 0, 3] == 0


def test_track_ids_follow_objects_and_not_queries(warp):
    def get_ids_at(tracker, time, *objects):
        """The ego drives at 10 m/s; each object is its x at time 0, its y and its speed."""
        ahead = np.arange(5) / 2
        centres = [[(x + v * (time + t) - 10 * time, y, 0) for t in ahead] for x, y, v in objects]
        count = len(objects)
        masks = Masks.from_voxel_lists([[[]] * 5] * count, 5)
        found = Instances(np.arange(count), np.ones(count), np.reshape(centres, (-1, 5, 3)), masks)
        forecast = api.Prediction(warp.meta, ahead, None, build_pose(x=10 * time), instances=found)
        return tracker(forecast, time).instances.ids.tolist()

    tracker, parked, fast, oncoming = Tracker(), (20, 0, 0), (12, 1, 16), (40, 4, -12)
    assert get_ids_at(tracker, 0, parked, fast) == [0, 1]
    # `fast` is beside `parked`.
    assert get_ids_at(tracker, 0.5, oncoming, fast, parked) == [2, 1, 0]
    assert get_ids_at(tracker, 1) == []
    assert get_ids_at(tracker, 2, fast, oncoming) == [1, 2]
    assert get_ids_at(tracker, 9, parked) == [3]


def test_a_camera_stream_and_a_missing_camera(camera_checkpoint, camera_world, camera_options):
    dataset = build_windows(resolve_config("lightrocc-tiny", camera_options, camera_world))
    model, (_, window) = api.Inferencer(camera_checkpoint), build_camera_window(dataset, 0)
    stream, frames = model.stream(), zip(*window.values(), strict=True)
    for step, frame in enumerate(frames):
        *sensors, frame_pose = frame
        pushed = stream(time=step / 2, pose=frame_pose, **dict(zip(window, sensors, strict=False)))
    expected = model.forecast(**window)
    np.testing.assert_array_equal(pushed.instances.centres, expected.instances.centres)
    pushed.save("f.npz")
    loaded = api.Prediction.load("f.npz")
    assert loaded.instances.ids.tolist() == pushed.instances.ids.tolist()
    centre = loaded.grid.compute_voxel_centres(loaded.instances.masks.voxels[:1])[0]
    assert loaded.occupied(centre, 0) and not loaded.occupied([0, 0, 2.9], 0)
    window["images"] = [[None, *frame_images[1:]] for frame_images in window["images"]]
    assert not np.array_equal(
        model.forecast(**window).instances.centres, expected.instances.centres
    )


def test_a_box_baseline_on_plain_rows():
    poses = [build_pose(x=100 + 2 * step, yaw=90) for step in range(3)]
    boxes = [[[7, 10 + step, 5, -1, 4, 2, 1.6, 0]] for step in range(3)]
    forecast = api.Inferencer("constant-velocity-boxes").forecast(boxes=boxes, poses=poses)
    # In the world it gains 1 m along its own ego frame's x and 2 m along the world's x a frame.
    np.testing.assert_allclose(forecast.instances.centres[0, 2], [12 + 2, 5 - 4, -1], atol=1e-5)
    assert forecast.instances.ids.tolist() == [7] and forecast.occupied([15.5, 1, -1], 1.0)


@pytest.fixture
def street(warp):
    """A road, and a car over x 4 to 5 m and y 0 to 1 m. The ego drives at 1 m/s."""
    labels = np.full((4, *GRID["shape"]), FREE)
    labels[..., 2], labels[:, 18:20, 8:10, 3] = ROAD, CAR
    poses = [build_pose(x=step / 2) for step in range(-3, 7)]
    return warp.forecast(occupancy=labels, poses=poses[:4], future_poses=poses[4:])


def test_points_are_queried_in_the_present_frame(street):
    points = [(4.2, 0.2, 0.7), (3.9, 0.2, 0.7), (4.2, 0.2, 0.2), (4.2, 0.2, 9)]
    for time in 0.5, 1.2, 3:
        assert street.label_at(points, time).tolist() == [CAR, FREE, ROAD, -1]
        assert street.occupied(points, time).tolist() == [True, False, True, True]
    turned = replace(
        street, poses=np.stack([build_pose(x=4, yaw=90)] * 6)
    )  # its x is the present's y
    assert turned.label_at([(3.8, 3.7, 0.7), (4.2, -3.7, 0.7)], 0.5).tolist() == [CAR, FREE]
    with pytest.raises(ValueError, match="`time` has 4 s"):
        street.occupied(points, 4)


def test_a_path_collides_when_its_box_reaches_a_solid_voxel(street):
    def build_straight_path(speed, y=0.0):
        return [(speed * time, y, 0) for time in street.times]

    # The bumper is at 3.2 m. Contact starts 1.21 voxels before the first centre, at 4.25 m.
    assert not street.collides(build_straight_path(0.1))
    assert street.first_collision(build_straight_path(0.5)) == pytest.approx(0.446 / 0.5, abs=0.01)
    assert not street.collides(build_straight_path(1, y=-1.5), box=[(-1, -0.9, 0.2), (1, 0.9, 1.5)])
    assert not street.collides(build_straight_path(0.5), ignore=["car"])
    small = [(-0.1, -0.1, 0.6), (0.1, 0.1, 0.9)]
    assert street.collides([(3, 0.5, 0), (6, 0.5, 0)], [1, 2], box=small)  # between two waypoints
    assert not street.collides([(0, 0, np.pi / 2)], [1], box=[(0, -0.1, 0.6), (3.4, 0.1, 0.9)])
    moving = replace(street, semantics=street.labels.copy())
    moving.semantics[2:][moving.semantics[2:] == CAR] = FREE  # it has left by 1.5 s
    assert street.collides(build_straight_path(0.25)) and not moving.collides(
        build_straight_path(0.25)
    )


def replace_element(array, index, value):
    array = array.astype(type(value) if isinstance(value, float) else int)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(occupancy=LABELS[:3]), r"`occupancy` has shape \(3, 24, 16, 4\).*4 frames"),
        (dict(occupancy=LABELS[:4, :, :8]), r"`occupancy` has shape \(24, 8, 4\)"),
        (
            dict(occupancy=replace_element(LABELS[:4], (1, 2, 3, 0), 18)),
            "`occupancy` has labels .* to 18",
        ),
        (
            dict(occupancy=replace_element(LABELS[:4], (1, 2, 3, 0), -1)),
            "`occupancy` has labels from -1",
        ),
        (dict(occupancy=LABELS[:4] * 1.0), "`occupancy` holds float64"),
        (dict(occupancy=None), "`occupancy` is missing"),
        (dict(images=LABELS), "`images` is no input"),
        (dict(poses=POSES[:4, :3]), r"`poses` has shape \(4, 3, 4\)"),
        (dict(poses=POSES[:4].swapaxes(1, 2)), r"`poses\[0\]` is not a rigid pose"),
        (dict(poses=POSES[:4] @ np.diag([1, -1, 1, 1])), r"`poses\[0\]` is not a rigid pose"),
        (
            dict(future_poses=replace_element(POSES[4:10], (2, 0, 0), 2.0)),
            r"`future_poses\[2\]` is not a",
        ),
        (
            dict(future_poses=replace_element(POSES[4:10], (2, 0, 3), np.nan)),
            "`future_poses` is NaN",
        ),
        (dict(times=[0, 0.5, 0.4, 1]), "`times` must rise"),
        (dict(times=np.arange(4) * 5e5), "`times` are .* apart"),
        (dict(horizons=[1, 8]), "`horizons` are fixed"),
        (dict(commands=[2] * 6), "`commands` are not read"),
    ],
)
def test_a_bad_argument_is_named(change, message, warp):
    with pytest.raises(api.ArgumentError, match=message):
        warp.forecast(**WINDOW | change)


@pytest.mark.parametrize(
    "stage",
    [
        dict(type="os.mkdir", path="ran"),
        dict(type="GeometricWarp", _scope_="os"),
        dict(type="TimmResNet", name="local-dir:ran"),
    ],
)
def test_stored_settings_name_only_registered_types(stage, checkpoint):
    saved = torch.load(checkpoint)
    settings = json.loads(saved["meta"]["occ4d"]["model"]) | dict(warp=stage)
    saved["meta"]["occ4d"]["model"] = json.dumps(settings)
    saved["meta"]["cfg"] = "__import__('os').mkdir('ran')"
    torch.save(saved, "forged.pth")
    with pytest.raises(api.Occ4dError, match=r"not registered|Use resnet18"):
        api.Inferencer("forged.pth")
    assert not os.path.lexists("ran")
