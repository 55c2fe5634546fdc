"""Pose errors are rejected with their cause, and correct or inconclusive data is accepted."""

import csv
import json
import pickle
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from occ4d.datasets.checks import poses as pose_checks
from occ4d.datasets.checks.pose_plausibility import describe_implausible_motion
from occ4d.datasets.occ3d_dataset import Occ3DDataset
from occ4d.datasets.readers.waymo import Occ3DWaymoDataset
from occ4d.datasets.recordings import RecordingWriter
from occ4d.datasets.recordings.datasets import RecordingCameraDataset, RecordingDataset
from occ4d.errors import Occ4dError
from occ4d.structures import UNKNOWN_LABEL
from tests.commands.test_check import check
from tests.support import small, small_nuscenes
from tests.support.small import FREE, build_pose, build_pose_record, write_root

GRID = dict(shape=(48, 40, 4), voxel_size=0.5, origin=(-10.0, -10.0, -0.5))
CLASSES = [*map(str, range(FREE)), "free"]
OPTIONS = dict(serialize_data=False)  # serialising runs the garbage collector, which is slow
EGO_FROM_CAMERA = np.array([[0.0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
CAMERA = dict(size=(64, 32), intrinsics=np.diag([32, 32, 1]), ego_from_camera=EGO_FROM_CAMERA)


def build_poses(step=(2.0, 0, 0), yaw_step=5, frame_count=10, heading=35):
    poses = [build_pose(300, -200, 0, yaw=heading)]
    while len(poses) < frame_count:
        poses.append(poses[-1] @ build_pose(*step, yaw=yaw_step))
    return np.array(poses)


def render_grids(poses):
    """Labels of a static world: flat ground, and pillars on a 1.5 m lattice."""
    pillars = np.random.default_rng(0).integers(0, 80, (97, 89)).clip(max=FREE)
    centres = (np.moveaxis(np.indices(GRID["shape"]), 0, -1) + 0.5) * 0.5 + GRID["origin"]
    points = np.array([centres @ matrix[:3, :3].T + matrix[:3, 3] for matrix in poses])
    x, y, z = np.moveaxis(points // 1.5, -1, 0).astype(int)
    return np.where(z < 0, 11, pillars[x % 97, y % 89]).astype(np.uint8)


def scale_translations(factor):
    return lambda poses: np.array([build_pose(*m[:3, 3] * (factor - 1)) @ m for m in poses])


def reorder_quaternions(order):
    """`order` is what the file contains where w, x, y, z belong."""

    def corrupt(poses):
        parts = dict(zip("xyzw", Rotation.from_matrix(poses[:, :3, :3]).as_quat().T, strict=True))
        quaternions, corrupted = np.transpose([parts[name] for name in order]), poses.copy()
        corrupted[:, :3, :3] = Rotation.from_quat(quaternions, scalar_first=True).as_matrix()
        return corrupted

    return corrupt


def transpose_rotations(poses):
    return np.array(
        [build_pose(*m[:3, 3]) @ np.linalg.inv(build_pose(*-m[:3, 3]) @ m) for m in poses]
    )


MIRROR = np.diag([1, -1, 1, 1])
# A part of the expected message → the corruption
ERRORS = {
    "inverted": np.linalg.inv,
    "in feet": scale_translations(1 / 0.3048),
    "order x, y, z, w were read": reorder_quaternions("xyzw"),
    "LiDAR axes": lambda poses: EGO_FROM_CAMERA @ poses @ EGO_FROM_CAMERA.T,
    "in centimetres": scale_translations(100),
    "in millimetres": scale_translations(1000),
    "in kilometres": scale_translations(0.001),
    "camera axes": lambda poses: poses @ EGO_FROM_CAMERA,
    "y forward": lambda poses: poses @ build_pose(yaw=-90),
    "left-handed": lambda poses: MIRROR @ poses @ MIRROR,
    "order w, x, y, z were read": reorder_quaternions("zwxy"),
    "transposed": transpose_rotations,
}
MAIN_ERRORS = list(ERRORS)[:4]
POSES = build_poses()
get_grids = cache(lambda: render_grids(POSES))


def open_occ3d(grids, poses, **options):
    root = write_root(Path("root"), {}, dict(a=(grids, poses)))
    return Occ3DDataset(root, metainfo=dict(grid=GRID), **OPTIONS, **options)


def write_recording(drives, with_grids=True, **description):
    writer = RecordingWriter("recording", GRID, CLASSES, frame_rate=2, **description)
    for name, poses in drives.items():
        with writer.scene(name, "val") as scene:
            for grid, matrix in zip(get_grids(), poses, strict=False):
                scene.add(matrix, labels=grid if with_grids else None)
    return writer.root


def open_cameras(poses, with_grids=False):
    root = write_recording(dict(a=poses), with_grids, cameras=dict(front=CAMERA))
    return RecordingCameraDataset(root, **OPTIONS)


@pytest.mark.parametrize("cause", ERRORS)
def test_a_pose_error_is_rejected_with_its_cause(cause):
    with pytest.raises(Occ4dError, match=rf"annotations\.json \(scene a\).*cause: .*{cause}"):
        open_occ3d(get_grids(), ERRORS[cause](POSES))


def test_the_check_can_be_disabled():
    assert len(open_occ3d(get_grids(), np.linalg.inv(POSES), check_poses=False)) == 1


@pytest.mark.parametrize(
    "poses",
    [
        POSES,
        build_poses(step=(0, 0, 0), yaw_step=0),
        build_poses(step=(0, 0, 0), yaw_step=20),
        build_poses(step=(0.05, 0, 0), yaw_step=0),
        build_poses(step=(-3, 0, 0)),
        build_poses(step=(0, 2, 0)),
        build_poses(step=(15, 0, 0)),
        build_pose(roll=180) @ POSES,
    ],
    ids=["forward", "parked", "spinning", "slow", "reverse", "sideways", "fast", "world z down"],
)
def test_correct_poses_pass_despite_noise(poses):
    rng = np.random.default_rng(0)
    grids = render_grids(poses if poses[0, 2, 2] > 0 else POSES)
    grids = np.where(rng.random(grids.shape) < 0.2, rng.integers(0, FREE + 1, grids.shape), grids)
    noise = [build_pose(*rng.normal(0, [0.1, 0.1, 0.05, 0.5, 0.3, 0.3])) for _ in poses]
    open_occ3d(grids, poses @ noise)


def test_content_that_moves_with_the_ego_is_no_evidence_for_a_smaller_unit():
    open_occ3d(get_grids()[[0] * 10], POSES)


def test_a_localisation_jump_passes():
    poses = POSES.copy()
    poses[5:, 0, 3] += 50
    open_occ3d(get_grids(), poses)


@pytest.mark.parametrize("class_count", [1, FREE])
def test_random_labels_pass_with_any_poses(class_count):
    rng, shape = np.random.default_rng(0), get_grids().shape
    drives = {
        f"{index}-": (
            np.where(rng.random(shape) < 0.2, rng.integers(0, class_count, shape), FREE),
            corrupt(POSES),
        )
        for index, corrupt in enumerate(ERRORS.values())
    }
    Occ3DDataset(write_root(Path("root"), {}, drives), metainfo=dict(grid=GRID), **OPTIONS)


def test_unknown_voxels_are_not_evidence(monkeypatch):
    """They move with the ego here, so as a class they would hide the error."""
    grids = get_grids().copy()
    grids[:, np.random.default_rng(0).random(GRID["shape"][:2]) < 0.6] = UNKNOWN_LABEL
    dataset = open_occ3d(get_grids(), np.linalg.inv(POSES), check_poses=False)
    monkeypatch.setattr(pose_checks, "_read_frame", lambda *arguments: grids[arguments[-1]])
    with pytest.raises(Occ4dError, match="inverted"):
        dataset.validate_poses()
    dataset.scenes[0].world_from_ego[:] = POSES
    dataset.validate_poses()


def test_info_pickles_are_checked():
    root = write_root(Path("root"), {}, dict(a=(get_grids(), POSES)))
    records = [
        dict(token=f"a{frame}", timestamp=frame / 2, ego2global=np.linalg.inv(matrix))
        for frame, matrix in enumerate(POSES)
    ]
    (root / "infos.pkl").write_bytes(pickle.dumps(dict(data_list=records)))
    with pytest.raises(Occ4dError, match=r"infos\.pkl.*inverted"):
        Occ3DDataset(root, ann_file="infos.pkl", metainfo=dict(grid=GRID))


def test_waymo_is_checked_at_10_hz():
    poses = build_poses(step=(0.3, 0, 0), yaw_step=1, frame_count=20)
    Path("validation/000").mkdir(parents=True)
    for frame, grid in enumerate(render_grids(poses)):
        np.savez(f"validation/000/{frame:03d}_04.npz", voxel_label=np.where(grid > 14, 23, grid))
    infos = [dict(timestamp=100_000 * frame, image=dict(image_idx=frame)) for frame in range(20)]
    Path("waymo_infos_val.pkl").write_bytes(pickle.dumps(infos))
    cameras = {0: [{0: dict(ego2global=matrix)} for matrix in ERRORS["in feet"](poses)]}
    Path("cam_infos_vali.pkl").write_bytes(pickle.dumps(cameras))
    with pytest.raises(Occ4dError, match=r"cam_infos_vali\.pkl.*in feet"):
        Occ3DWaymoDataset(".", metainfo=dict(grid=GRID))


@pytest.mark.parametrize(
    "command",
    [
        ("test", "rigid-warp"),
        ("train", "gast-tiny"),
        ("forecast", "rigid-warp", "--scene", "c", "--out", "forecasts"),
    ],
    ids=lambda command: command[0],
)
def test_commands_reject_one_wrong_scene_of_a_recording(command, fails, quick_runner):
    root = write_recording(dict.fromkeys("abde", POSES) | dict(c=ERRORS["in feet"](POSES)))
    split = ("--split", "val") if command[0] == "train" else ()
    fails(r"val/c/poses\.csv.*in feet", *command, *split, "--data-root", root)


def test_a_run_reads_a_bounded_sample_and_check_reads_every_scene(monkeypatch):
    monkeypatch.setattr(pose_checks, "CHECKED_SCENE_RANGE", (8, 8))
    drives = {f"{index:02d}": POSES for index in range(24)}
    dataset = RecordingDataset(root := write_recording(drives), **OPTIONS)
    paths, read_labels = [], pose_checks.read_labels
    monkeypatch.setattr(
        pose_checks,
        "read_labels",
        lambda path, *rest: paths.append(path) or read_labels(path, *rest),
    )
    dataset.validate_poses()
    assert 0 < len(paths) <= 2 * 8

    for cause in MAIN_ERRORS:  # each is an outlier in speed or direction, so it is sampled
        dataset.scenes[13].world_from_ego[:] = ERRORS[cause](POSES)
        with pytest.raises(Occ4dError, match=f"scene 13.*{cause}"):
            dataset.validate_poses()

    write_recording({f"wrong-{index}": np.linalg.inv(POSES) for index in range(9)})
    status, errors, _ = check("--data-root", root)
    assert status == 1 and len(errors) == 9 and all("wrong-" in subject for subject in errors)


@pytest.mark.parametrize(
    ("poses", "message"),
    [
        (ERRORS["LiDAR axes"](POSES), "drives sideways.*LiDAR axes"),
        (
            reorder_quaternions("xyzw")(build_poses(heading=176, yaw_step=1)),
            "z axis down.*x, y, z, w",
        ),
        (np.linalg.inv(np.linalg.inv(POSES[0]) @ POSES), "backwards.*inverted"),
        (build_pose(pitch=90) @ POSES @ EGO_FROM_CAMERA, "vertically.*camera axes"),
        (ERRORS["in centimetres"](POSES), "400 m/s.*metres"),
    ],
    ids=["sideways", "z down", "backwards", "vertical", "fast"],
)
def test_a_camera_recording_is_checked_without_grids(poses, message):
    with pytest.raises(Occ4dError, match=rf"val/a/poses\.csv.*{message}"):
        open_cameras(poses)


@pytest.mark.parametrize("step", [(2, 0, 0), (0, 0, 0), (-1, 0, 0), (0, 0.3, 0), (20, 1, 1)])
def test_a_camera_recording_may_park_and_manoeuvre(step):
    open_cameras(build_poses(step))


@pytest.mark.parametrize("noise", [0.05, 0.2, 1.0])
def test_localisation_noise_and_jumps_are_not_motion(noise):
    rng, times = np.random.default_rng(0), np.arange(100) / 10
    for jump, speed in [(0, 0), (50, 0), (0, 10), (50, 10)] * 5:
        path = np.transpose([speed * (times - 8).clip(0), jump * (times > 3), 0 * times])
        poses = np.array([build_pose(*position) for position in rng.normal(path, noise)])
        assert describe_implausible_motion(times, poses) is None


def test_a_camera_recording_with_grids_is_checked_against_them():
    with pytest.raises(Occ4dError, match="in feet"):
        open_cameras(ERRORS["in feet"](POSES), with_grids=True)


def test_nuscenes_tables_are_checked_without_grids():
    root = small_nuscenes.write_root(Path("root"), egos=list(reorder_quaternions("xyzw")(POSES)))
    with pytest.raises(Occ4dError, match=r"ego_pose\.json.*x, y, z, w"):
        small_nuscenes.open_root(root)


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("cause", [None, *MAIN_ERRORS])
def test_real_drives(samples, split, cause):
    dataset = Occ3DDataset(samples / "occ3d", split=split, **OPTIONS)
    if cause is None:
        return
    (scene,) = dataset.scenes
    index = json.loads((samples / "occ3d/annotations.json").read_text())
    for token, matrix in zip(scene.tokens, ERRORS[cause](scene.world_from_ego), strict=True):
        index["scene_infos"][scene.name][token]["ego_pose"] = build_pose_record(matrix)
    Path("annotations.json").write_text(json.dumps(index))
    Path("gts").symlink_to(samples / "occ3d/gts")
    with pytest.raises(Occ4dError, match=f"{scene.name}.*{cause}"):
        Occ3DDataset(".", split=split)


def test_no_real_ego_path_is_implausible(samples):
    tracks = defaultdict(list)
    with (samples / "traffic/frames.csv").open() as file:
        for row in csv.DictReader(file):
            tracks[row["scene"]].append([float(row[key]) for key in ("time", "x", "y", "yaw")])
    for track in tracks.values():
        poses = np.array([small.build_pose(x, y, yaw=np.degrees(yaw)) for _, x, y, yaw in track])
        assert describe_implausible_motion(np.array(track)[:, 0], poses) is None
