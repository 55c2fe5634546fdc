"""Moving IoU and the vehicles kept, from each source of boxes."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from occ4d.cli import main
from occ4d.datasets.occ3d_dataset import Occ3DDataset
from occ4d.datasets.readers import boxes as box_reader
from occ4d.datasets.recordings import RecordingWriter
from occ4d.errors import Occ4dError
from occ4d.evaluation.semantic.motion import count_motion
from occ4d.synthetic import write_world
from tests.commands.test_check import check
from tests.support.small import build_pose, edit_annotations, write_root

pytestmark = pytest.mark.usefixtures("quick_runner")

GRID = dict(shape=(80, 40, 2), voxel_size=0.5, origin=(-10.0, -10.0, 0.0))
CLASSES = ["wall", "cart", "person", "free"]
# Track: class, centre in frame 0, metres along x per frame, length and width. The ego stands still.
OBJECTS = dict(
    slow=("cart", (0, 0), 0.5, (4, 2)),
    fast=("cart", (-3, -8), 3, (4, 2)),
    parked=("cart", (24, 8), 0, (4, 2)),
    standing=("person", (-8, 8), 0, (1, 1)),
)


def write_drive(writer, name, has_boxes=True):
    x, y = np.meshgrid(np.arange(-9.75, 30, 0.5), np.arange(-9.75, 10, 0.5), indexing="ij")
    with writer.scene(name, "val") as scene:
        for frame in range(10):
            labels, boxes = np.full(GRID["shape"], 3), []
            for track, (label, start, speed, (length, width)) in OBJECTS.items():
                centre = (start[0] + speed * frame, start[1], 0.5)
                is_inside = (abs(x - centre[0]) < length / 2) & (abs(y - centre[1]) < width / 2)
                labels[is_inside, frame % 2] = CLASSES.index(label)
                size = (length, width, 1)
                boxes.append(dict(track=track, label=label, centre=centre, size=size, yaw=0))
            scene.add(build_pose(50, 70, yaw=30), labels=labels, boxes=boxes * has_boxes)


def test_the_scores_of_a_recording_equal_hand_computed_ones(tmp_path, capsys):
    writer = RecordingWriter(tmp_path / "root", GRID, CLASSES, 2, movable=["cart", "person"])
    write_drive(writer, "a")
    write_drive(writer, "b", has_boxes=False)
    data = ["--data-root", str(writer.root)]
    options = ["--save-predictions", "saved", "--cfg-options", "test_dataloader.num_workers=0"]
    assert main(["test", "copy-last", "none", *data, "--out", "test.json", *options]) == 0
    assert main(["score", "saved", *data, "--out", "score.json"]) == 0
    line = (
        "moving IoU 1s 23.08, 2s 14.29, 3s 6.67, avg 14.68; vehicles kept 50.00 % of 2 (in the 1 "
    )
    assert capsys.readouterr().out.count(line) == 2
    # The slow cart overlaps its present position by 3, 2 and 1 m, and the fast one never does.
    expected = [100 * overlap / (4 * 4 - overlap) for overlap in (3, 2, 1)]
    for name in "test.json", "score.json":
        scores = json.loads(Path(name).read_text())["scores"]["strict"]
        assert list(scores["IoU_moving"].values()) == pytest.approx([*expected, np.mean(expected)])
        # The fast cart ends at (24, -8): 16 m from the parked one, and further from the others.
        assert (scores["vehicles_kept"], scores["moving_vehicles"]) == (50, 2)
        assert (scores["windows_with_boxes"], scores["windows"]) == (1, 2)
    assert main(["compare", "test.json", "score.json"]) == 0
    assert "14.68" in capsys.readouterr().out


def test_margins_unknown_voxels_and_masks_are_left_out():
    meta = dict(grid=GRID, classes=CLASSES, movable=["cart", "person"])
    truth = np.full((1, *GRID["shape"]), 3, np.uint8)
    prediction = np.full_like(truth, 2)
    sample = dict(
        gt_stationary_boxes=np.array([[0, 0, 0, np.pi / 2, 4, 2]]),  # 6 x 10 cells with its margin
        gt_moving_vehicles=np.array([[0, 20.0, 0]]),
        gt_vehicle_labels=np.array([1]),
        gt_observed=np.ones(truth.shape, bool),
    )
    truth[0, 17:23, 14], truth[0, 17:23, 15] = 1, 1  # outside and inside the margin
    truth[0, 79], sample["gt_observed"][0, 78] = 255, False
    prediction[0, 60, :5] = 1  # below 1.6 m²
    union = 78 * 40 - 6 * 10
    assert count_motion(truth, prediction, sample, meta).tolist() == [[6, union, 0, 1]]
    prediction[0, 60, 20:26] = 1
    assert count_motion(truth, prediction, sample, meta).tolist() == [[6, union, 1, 1]]


def read_first_window(root, **options):
    return Occ3DDataset(root, test_mode=True, **options).get_data_info(0)


def test_the_demo_worlds_table_of_boxes_agrees_with_its_nuscenes_tables(camera_world, tmp_path):
    root = tmp_path / "world"
    write_world(root, train_scenes=1, val_scenes=1, frames=8, parts=["occ3d"])
    from_csv = read_first_window(root, split="train", history=2)
    (root / "boxes.csv").unlink()
    assert "stationary_boxes" not in read_first_window(root, history=2)
    shutil.copytree(camera_world / "v1.0-demo", root / "v1.0-demo")
    from_tables = read_first_window(root, split="train", history=2)
    for key, tolerance in ("stationary_boxes", 0.13), ("moving_vehicles", 0.01):
        actual, expected = (
            rows[np.hypot(rows[:, 1], rows[:, 2]) < 40]
            for rows in (from_csv[key], from_tables[key])
        )
        assert len(expected) > 5
        assert abs(actual[:, None] - expected).max(-1).min(0).max() < tolerance
        assert len(actual) == len(expected)


@pytest.fixture
def table_root(tmp_path):
    """The ego drives along the world's y at 1 m a frame. One car is parked and one keeps pace."""
    poses = [build_pose(0, frame, yaw=90) for frame in range(10)]
    root = write_root(tmp_path / "root", {}, dict(a=(np.full((10, 1), 17), poses)))
    rows = [["scene", "frame", "track", "class", "x", "y", "yaw", "length", "width", "height"]]
    for frame in range(10):
        rows.append(["a", frame, "parked", "car", 20 - frame, 3, 0, 4, 2, 1.5])
        rows.append(["a", frame, "leader", "car", 10, 0, 0, 4, 2, 1.5])
        rows.append(["another split", frame, "never parsed"])
    with (root / "boxes.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(rows)
    return root


def edit_boxes(root, old, new):
    (root / "boxes.csv").write_text((root / "boxes.csv").read_text().replace(old, new))


def test_a_roots_boxes_move_in_the_world_and_are_cached(table_root, monkeypatch):
    window = read_first_window(table_root, check_poses=False)
    expected = [[step, 16 - step, 3, 0, 4, 2] for step in range(6)]
    np.testing.assert_allclose(window["stationary_boxes"], expected, atol=1e-9)
    np.testing.assert_allclose(window["moving_vehicles"], [[n, 10, 0] for n in range(6)], atol=1e-9)
    with monkeypatch.context() as patch:
        patch.setattr(box_reader, "read_csv", None)
        np.testing.assert_equal(read_first_window(table_root, check_poses=False), window)
    edit_boxes(table_root, ";10;0;", ";100;0;")
    assert not len(read_first_window(table_root, check_poses=False)["moving_vehicles"])


def test_numbered_tokens_name_the_frames(table_root):
    def drop_first_frame(index):
        frames = list(index["scene_infos"]["a"].values())
        index["scene_infos"]["a"] = {f"a-{n:02d}": frames[n] for n in range(1, 10)}

    edit_annotations(table_root, drop_first_frame)
    edit_boxes(table_root, "a;0;", "b;0;")
    window = read_first_window(table_root, check_poses=False, history=3)
    assert window["stationary_boxes"][0, 1] == pytest.approx(16)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("a;9;", "a;10;", "frame 10, which a does not have"), ("car;10", "Car;10", "class 'Car'")],
)
def test_invalid_boxes_are_reported_also_after_a_check(table_root, old, new, message):
    edit_boxes(table_root, old, new)
    assert any(message in error for error in check("--data-root", table_root)[1].values())
    with pytest.raises(Occ4dError, match=rf"boxes\.csv .*{message}"):
        read_first_window(table_root, check_poses=False)
