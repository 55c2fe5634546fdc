"""`occ4d import`, from each kind of log, through interruptions and invalid files."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from occ4d import Mounting
from occ4d.cli import main
from occ4d.datasets.lidar.log import ReaderOptions
from occ4d.datasets.lidar.sources import find_logs
from occ4d.datasets.lidar.voxeliser import Voxeliser
from occ4d.datasets.readers.occ3d_classes import CLASSES, GRID
from occ4d.datasets.recordings import read_csv_poses
from occ4d.datasets.recordings.datasets import RecordingDataset
from occ4d.datasets.recordings.description import read_description
from occ4d.datasets.recordings.reader import read_split
from occ4d.datasets.transforms.occupancy import LoadOccupancy, PackOccupancyInputs, RandomMirror
from occ4d.fileio.files import read_json
from occ4d.synthetic import write_world
from tests.support.lidar_logs import (
    HEIGHT,
    SPEED,
    build_pose,
    simulate_scans,
    write_bag,
    write_sequence,
)

SCANS = simulate_scans(4, z=-90)
ARGUMENTS = "import", "drive", "--out", "recording"


def run_import(source, root, *options):
    assert main(["import", str(source), "--out", str(root), *options]) == 0
    return root


def read_frames(root, scene="val/drive"):
    paths = sorted(Path(root, scene).glob("labels/*"))
    return np.array([np.load(path)["semantics"] for path in paths])


def assert_same_scene(actual, expected, scene="val/drive"):
    assert read_description(actual) == read_description(expected)
    assert np.array_equal(read_frames(actual, scene), read_frames(expected, scene))
    (times, poses), (expected_times, expected_poses) = (
        read_csv_poses(Path(root, scene, "poses.csv")) for root in (actual, expected)
    )
    np.testing.assert_allclose(np.diff(times), np.diff(expected_times), atol=1e-5)
    np.testing.assert_allclose(poses, expected_poses, atol=1e-6)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lidar")
    return run_import(write_sequence(directory / "drive", SCANS), directory / "recording")


@pytest.fixture
def drive():
    return write_sequence("drive", SCANS)


def test_frames_are_those_of_the_scans_so_far(expected):
    mounting = Mounting.load(expected / "val/drive")
    assert (mounting.forward, mounting.height) == ("y", HEIGHT)
    voxeliser = Voxeliser(GRID, mounting)
    for labels, scan in zip(read_frames(expected), SCANS, strict=True):
        assert np.array_equal(labels, voxeliser(replace(scan, labels=None)).labels)
    last_pose = read_csv_poses(expected / "val/drive/poses.csv")[1][-1]
    np.testing.assert_allclose(last_pose, build_pose((1.5 * SPEED, 0, 0)), atol=0.01)
    names = {path.name for path in (expected / "val/drive").iterdir()}
    assert names == {"import.json", "labels", "poses.csv", "scans"}


def test_scored_rays_end_in_occupied_voxels_of_their_frame(expected):
    pipeline = [LoadOccupancy(), RandomMirror(1), PackOccupancyInputs()]
    dataset = RecordingDataset(expected, history=2, future=2, test_mode=True, pipeline=pipeline)
    sample = dataset[0]["data_samples"]
    rays = sample.gt_lidar_rays[GRID.contains(sample.gt_lidar_rays[:, 4:])]
    voxels = np.floor((rays[:, 4:].astype(float) - GRID.origin) / GRID.voxel_size)
    labels = sample.gt_future.numpy()[*np.c_[rays[:, 0], voxels].astype(int).T]
    assert set(rays[:, 0]) == {0, 1} and (labels < CLASSES.index("free")).mean() > 0.999
    np.testing.assert_allclose(rays[:, 1:4] - (0, 0, HEIGHT), 0, atol=1e-6)


@pytest.mark.parametrize("name, poses", [("drive.bag", "tf"), ("drive", "odometry")])
def test_bag_gives_the_recording_of_its_files(expected, name, poses):
    assert_same_scene(run_import(write_bag(name, SCANS, poses), "recording"), expected)


def test_real_bag_gives_the_recording_of_its_files(samples):
    sequence = samples / "semantic_kitti/sequences/08"
    ((_, read_log),) = find_logs(sequence, ReaderOptions())
    scans = [
        replace(scan, labels=np.fromfile(sequence / f"labels/{frame:06d}.label", "u4"))
        for frame, scan in enumerate(read_log().iter_scans(range(10)))
    ]
    run_import(write_bag("08.bag", scans, has_labels=True), "bag", "--rate", "2")
    assert_same_scene("bag", run_import(sequence, "files", "--rate", "2"), "val/08")
    assert CLASSES.index("vegetation") in read_frames("bag", "val/08")


def test_bag_errors_name_the_option(fails):
    def check(message, name, *options, **content):
        fails(message, "import", write_bag(name, SCANS, **content), "--out", "recording", *options)

    check("are: /a, /b. Choose one with --topic", "a.bag", topics=("/a", "/b"))
    check(r"tf of b\.bag has no pose for frame 1", "b.bag", pose_frames=(0, 3))
    content = Path("b.bag").read_bytes()
    for damaged in content[:50_000], content[:50_000] + bytes(50_000) + content[100_000:]:
        Path("b.bag").write_bytes(damaged)
        fails(r"Can't read b\.bag.*reindex", "import", "b.bag", "--out", "recording")
    assert not Path("recording").exists()


def test_scan_before_the_first_pose_is_left_out(capsys):
    run_import(write_bag("drive.bag", SCANS, pose_frames=(1, 2, 3)), "recording")
    assert "3 frames at 2 Hz, from 4 scans, of which 1 precede" in capsys.readouterr().out


@pytest.mark.parametrize("has_transform", [True, False])
def test_camera_poses_become_the_lidars(has_transform):
    scans = simulate_scans(3)
    camera_from_lidar = build_pose((0, -0.1, -0.3) if has_transform else (0, 0, 0), y=-90, x=90)
    poses = [camera_from_lidar @ s.world_from_sensor @ build_pose(z=3 * s.time) for s in scans]
    cameras = poses @ np.linalg.inv(camera_from_lidar)
    directory = write_sequence("sequences/00", scans)
    (directory / "poses.txt").unlink()
    Path("poses").mkdir()
    np.savetxt("poses/00.txt", cameras[:, :3].reshape(-1, 12))
    row = " ".join(map(str, camera_from_lidar[:3].ravel()))
    (directory / "calib.txt").write_text(f"{'Tr' if has_transform else 'P0'}: {row}\n")
    ((_, read_log),) = find_logs(Path(), ReaderOptions())
    expected = np.linalg.inv(camera_from_lidar) @ poses
    np.testing.assert_allclose(read_log().world_from_sensor, expected, atol=1e-9)


def test_point_labels_and_no_labels(expected):
    scans = [replace(scan, labels=np.where(scan.labels == 10, 18, scan.labels)) for scan in SCANS]
    drive = write_sequence("drive", scans, has_labels=True)
    labels = set(np.unique(read_frames(run_import(drive, "labelled"))[-1])) - {255}
    assert {CLASSES[n] for n in labels} == {"driveable_surface", "truck", "manmade", "free"}
    assert_same_scene(run_import(drive, "unlabelled", "--no-labels"), expected)


def test_nuscenes_points_take_the_classes_of_their_boxes(camera_world):
    ((_, read_log), _) = find_logs(camera_world, ReaderOptions())
    log = read_log()
    mounting = Mounting(**log.calibration)
    np.testing.assert_allclose(mounting.ego_from_sensor, build_pose((0, 0, 1.84), z=-90), atol=1e-3)
    scan = next(log.iter_scans([3]))
    boxes = log.get_boxes(3, np.linalg.inv(scan.world_from_sensor))
    cars = np.array([box["centre"] for box in boxes if box["label"] == "car"])
    points = scan.points[scan.labels == CLASSES.index("car")]
    assert len(points) > 20
    assert np.linalg.norm(points[:, None] - cars, axis=-1).min(1).max() < 3.2


def test_rate_and_second_calls(expected, fails, capsys):
    shutil.copytree(expected, "recording")
    run_import(write_sequence("drive", SCANS), "recording")
    assert "already imported" in capsys.readouterr().out
    fails("exists, from another log, other options.*--name", *ARGUMENTS, "--sensor-height", "2")
    fast = "import", write_sequence("fast", simulate_scans(11, rate=10)), "--out", "recording"
    fails("has 2 frames a second.*Pass --rate 2", *fast)
    fails("Use one of 10, 5, 3.3, 2.5, 2", *fast, "--rate", "4")
    run_import("fast", "recording", "--rate", "2", "--split", "train")
    assert read_csv_poses("recording/train/fast/poses.csv")[0].tolist() == [0, 0.5, 1]
    assert_same_scene("recording", expected)


def test_import_resumes_and_redoes_what_has_changed(drive, expected, monkeypatch):
    times, original = [], Voxeliser.__call__

    def voxelise(voxeliser, scan):
        times.append(scan.time)
        if len(times) == 4:
            raise KeyboardInterrupt
        return original(voxeliser, scan)

    monkeypatch.setattr(Voxeliser, "__call__", voxelise)
    content = (path := drive / "velodyne/000002.bin").read_bytes()
    np.frombuffer(content, "f4").reshape(-1, 4)[::-1].tofile(path)
    assert main(ARGUMENTS) == 130 and not Path("recording/val/drive").exists()
    path.write_bytes(content)
    files = sorted(Path("recording/val/.drive.unfinished/labels").iterdir())
    inodes = [path.stat().st_ino for path in files]
    files[0].with_name(".000003.77.npz").touch()  # as a killed process leaves it
    assert_same_scene(run_import(drive, "recording"), expected)
    files = sorted(Path("recording/val/drive/labels").iterdir())
    is_kept = [path.stat().st_ino == inode for path, inode in zip(files, inodes, strict=False)]
    assert is_kept == [True, True, False]


def test_invalid_files_are_named_with_their_frame(drive, expected, fails):
    content = (path := drive / "velodyne/000003.bin").read_bytes()
    path.write_bytes(content[:-6])
    fails(r"000003\.bin \(frame 3\) is truncated", *ARGUMENTS)
    path.write_bytes(content + np.float32([1, np.nan, 1, 1]).tobytes())
    fails(r"000003\.bin \(frame 3\) has 1 NaN.*--drop-nan", *ARGUMENTS)
    assert_same_scene(run_import(drive, "recording", "--drop-nan"), expected)
    lines = (path := drive / "poses.txt").read_text().splitlines()
    path.write_text("\n".join(lines[:-1]))
    fails(r"poses\.txt has 3 rows, and so no pose for .*000003\.bin \(frame 3\)", *ARGUMENTS)
    (drive / "times.txt").write_text("0\n1\n1\n2\n")
    fails(r"times\.txt, frame 2 is not later", *ARGUMENTS)
    (drive / "times.txt").unlink()
    fails(r"times\.txt is missing.*--scan-rate", *ARGUMENTS)
    fails("--topic has no effect", *ARGUMENTS, "--topic", "/points")
    fails("is no LiDAR log", "import", "recording", "--out", "other")


def test_odometry_finds_missing_poses(fails, monkeypatch):
    (write_sequence("drive", simulate_scans(4, azimuths=360)) / "poses.txt").unlink()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "small_gicp", None)
        fails("has no poses.*pip install small-gicp.*--poses", *ARGUMENTS)
    pytest.importorskip("small_gicp")
    poses = read_csv_poses(Path(run_import("drive", "recording"), "val/drive/poses.csv"))[1]
    np.testing.assert_allclose(np.diff(poses[:, :3, 3], axis=0), [(SPEED / 2, 0, 0)] * 3, atol=0.1)


def test_demo_log_imports_and_is_scored_by_depth(quick_runner, capsys):
    write_world(Path("world"), train_scenes=1, val_scenes=1, frames=1, parts=["logs"])
    assert {path.name for path in Path("world").iterdir()} == {"logs"}
    run_import("world/logs/val", "recording", "--forward", "y", "--vehicle-extent", "1,1,1,1")
    assert Mounting.load("recording/val/demo-val-0000").height == pytest.approx(1.84, abs=0.03)
    layout = "model.layout.history=2", "model.layout.future=3", "test_dataloader.num_workers=0"
    options = "--data-root", "recording", "--out", "result.json", "--cfg-options", *layout
    assert main(["test", "rigid-warp", *options]) == 0
    assert "depth error 0.1s" in capsys.readouterr().out
    assert 0.1 < read_json(Path("result.json"))["scores"]["own"]["depth_L1"]["avg"] < 3


def test_scans_that_are_named_by_unpadded_timestamps_keep_their_order(drive, expected):
    paths = sorted(Path("drive/velodyne").iterdir())
    for path, time in zip(paths, ["9.125", "9.6", "10.125", "10.6"], strict=True):
        path.rename(path.with_name(f"{time}.bin"))
    assert_same_scene(run_import("drive", "recording"), expected)


def test_rows_are_ambiguous_for_fewer_scans_that_are_numbered_from_one(drive, fails):
    Path("drive/velodyne/000000.bin").unlink()
    fails("000001.bin may belong to its first or its second row", *ARGUMENTS)


def test_a_scene_from_the_demo_world_is_synthetic(drive, expected):
    root = run_import("drive", "recording", "--name", "demo-val-0000")
    splits = (read_split(Path(r), "val", read_description(r)) for r in (root, expected))
    assert [split.synthetic for split in splits] == [True, False]


def test_a_finished_scene_whose_scan_has_changed_is_not_skipped(drive, fails, capsys):
    for _ in range(2):
        run_import("drive", "recording")
    assert "is already imported" in capsys.readouterr().out
    path = Path("drive/velodyne/000003.bin")
    points = np.fromfile(path, np.float32)
    points[0] += 0.01
    points.tofile(path)
    fails("exists, from another log", *ARGUMENTS)
