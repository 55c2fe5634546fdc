"""User recordings: from the writer and from files, to windows, models and scores."""

import json
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.dataset import pseudo_collate
from PIL import Image

from occ4d.apis.loading import build_model, build_windows
from occ4d.cli import main
from occ4d.configuration.accessors import get_image_crop
from occ4d.configuration.recordings import SHIPPED_CROPS
from occ4d.configuration.resolver import resolve_config
from occ4d.datasets.recordings import RecordingWriter, read_csv_poses, read_kitti_poses
from occ4d.datasets.recordings.description import DESCRIPTION
from occ4d.errors import Occ4dError
from occ4d.geometry.grid import Grid
from occ4d.models.data_preprocessor import CameraPreprocessor
from tests.commands.test_check import check
from tests.support.small import build_pose

GRID = dict(shape=(120, 80, 12), voxel_size=0.25, origin=(-10.0, -8.0, -0.5))
CLASSES = ["ground", "wall", "post", "cart", "free"]
INTRINSICS = np.array([[40.0, 0, 47.5], [0, 44, 30], [0, 0, 1]])
EGO_FROM_CAMERA = np.array([[0.0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
RIG = {
    name: dict(
        size=(96, 64),
        intrinsics=INTRINSICS,
        ego_from_camera=build_pose(z=1, yaw=yaw) @ EGO_FROM_CAMERA,
    )
    | dict(format="png" if yaw else "jpg")
    for name, yaw in dict(tail=180, nose=0, port=90, starboard=-90).items()
}
BLACK = {name: np.zeros((64, 96, 3), np.uint8) for name in RIG}
CART, SIZE = build_pose(102, 206, 1, yaw=50), (3.0, 1.5, 1.0)  # it stands still, in the world
BOX = dict(track=1, label="cart", centre=SIZE, size=SIZE, yaw=0)
FRAMES = 11


def build_ego_pose(frame):
    return build_pose(100 + 0.3 * frame, 200, 0, yaw=2 * frame)


def build_semantics(frame):
    rng = np.random.default_rng(frame)
    return rng.integers(0, 40, GRID["shape"]).clip(max=4)


def create_writer(root, **changes):
    options = dict(grid=GRID, classes=CLASSES, frame_rate=10, movable=["cart"], cameras=RIG)
    return RecordingWriter(root, **options | changes)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    writer = create_writer(tmp_path_factory.mktemp("own") / "my recordé")
    for name, split in ("a", "train"), ("b", "val"):
        with writer.scene(name, split) as scene:
            for frame in range(FRAMES):
                centre = (np.linalg.inv(build_ego_pose(frame)) @ CART)[:3, 3]
                box = dict(centre=centre, size=SIZE, yaw=np.radians(50 - 2 * frame))
                boxes = [dict(box, track=7, label="cart"), dict(box, track="x", label="post")]
                images = {
                    name: np.full((64, 96, 3), 50 * n, np.uint8) for n, name in enumerate(RIG)
                }
                scene.add(build_ego_pose(frame), None, build_semantics(frame), images, boxes)
    return writer.root


@pytest.fixture
def copy(recording, tmp_path):
    return shutil.copytree(recording, tmp_path / "copy")


def run_command(*arguments):
    assert main(list(map(str, arguments))) == 0


def build_dataset(root, name, **changes):
    return build_windows(resolve_config(name, data_root=root), serialize_data=False, **changes)


def test_grids_and_poses_round_trip(recording):
    dataset = build_dataset(recording, "copy-last")
    inputs, sample = dataset[1].values()
    assert len(dataset) == 2 and dataset.metainfo["frame_period"] == 0.1
    assert len(set(dataset.metainfo["palette"])) == 5
    np.testing.assert_array_equal(
        sample.gt_future, [build_semantics(frame) for frame in range(5, 11)]
    )
    np.testing.assert_allclose(
        inputs["world_from_ego"], list(map(build_ego_pose, range(1, 11))), atol=1e-9
    )


def test_boxes_and_cameras_are_placed_in_the_present_frame(recording):
    item = build_dataset(recording, "lightrocc-tiny")[1]
    present_from_cart, truth = (
        np.linalg.inv(build_ego_pose(3)) @ CART,
        item["data_samples"].gt_instances,
    )
    centres = Grid(**GRID).compute_voxel_centres(np.arange(np.prod(GRID["shape"])))
    local = (centres - present_from_cart[:3, 3]) @ present_from_cart[:3, :3]
    inside = np.flatnonzero((abs(local) < np.divide(SIZE, 2)).all(-1))
    assert len(truth) == 1 and len(inside) > 200  # the post isn't movable
    assert all(truth.masks.get_voxels(0, frame).tolist() == inside.tolist() for frame in range(7))

    views = CameraPreprocessor()(pseudo_collate([item]))["inputs"]
    assert views.images[0, 0, :, 32, 48, 0].tolist() == [50, 100, 150, 0]  # by name
    pixel, _ = views.cameras[0, 0, 1].project(torch.from_numpy(truth.centres[0, 0]))
    forward, left, _ = (np.linalg.inv(build_ego_pose(1)) @ CART)[
        :3, 3
    ]  # it is at the cameras' height
    np.testing.assert_allclose(pixel, (47.5 + 40 * forward / left, 30), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "protocol", "score", "horizons"),
    [
        ("gast-tiny", "strict", "mIoU", ["0.2s", "0.4s", "0.6s"]),
        ("lightrocc-tiny", "lightrocc", "AP", ["0.1s", "0.2s", "0.3s", "0.4s"]),
    ],
)
def test_a_shipped_config_trains_and_scores(recording, name, protocol, score, horizons):
    root = ["--data-root", recording]
    run_command("train", name, *root, "--work-dir", "run", "--cfg-options", "train_cfg.max_iters=2")
    run_command(
        "test", name, "run/iter_2.pth", *root, "--out", "a.json", "--save-predictions", "saved"
    )
    run_command("score", "saved", *root, "--out", "b.json")
    tested, scored = (json.loads(Path(f"{file}.json").read_text()) for file in "ab")
    assert [key for key in tested["scores"][protocol][score] if key[-1] == "s"] == horizons
    assert scored["scores"][protocol]["IoU"] == tested["scores"][protocol]["IoU"]
    assert tested["data"]["dataset"] == "recording" and any(Path("run").glob("best_*.pth"))


@pytest.mark.parametrize("name", ["gast-tiny", "gast-vp-tiny"])
def test_other_classes_are_rejected_in_testing_and_reinitialised_in_training(
    recording, copy, name, fails, quick_runner
):
    def train_one_step(root, directory, *options):
        short = "train_cfg.max_iters=1", "val_cfg=None", "val_dataloader=None", "val_evaluator=None"
        common = "--data-root", root, "--work-dir", directory, "--cfg-options", *short
        run_command("train", name, *common, *options)
        return torch.load(f"{directory}/iter_1.pth")["state_dict"]

    first = train_one_step(recording, "first")
    description = json.loads((copy / DESCRIPTION).read_text())
    description["classes"][:2] = "wall", "ground"
    (copy / DESCRIPTION).write_text(json.dumps(description))
    test = "test", name, "first/iter_1.pth", "--data-root", copy
    fails("learnt the class 'ground' where this recording has 'wall'", *test)

    frozen = "load_from=first/iter_1.pth", "optim_wrapper.optimizer.lr=0", "randomness.seed=5"
    second = train_one_step(copy, "second", *frozen)
    changed = {key for key in first if not torch.equal(first[key], second[key])}
    # Two runs that start within a second share mmengine's logger, and with it one file.
    _, named = "".join(map(Path.read_text, Path().glob("*/*/*.log"))).split("are reinitialised: ")
    assert "embedding.weight" in changed and len(changed) < len(first) / 4
    assert changed <= set(named.splitlines()[0].rstrip(".").split(", "))


def test_other_windows_get_a_protocol_and_each_recording_a_separate_table(recording, copy, capsys):
    longer = {"model.layout.future": 7, "model.layout.history": 2}
    config = resolve_config("gast-tiny", longer, recording)
    assert config.default_hooks.checkpoint.save_best == "own/mIoU"
    poses = copy / "val/b/poses.csv"
    poses.write_text(poses.read_text().replace("103.0,", "103.5,"))
    for number, root in enumerate([recording, copy]):
        options = [f"{key}={value}" for key, value in longer.items()]
        run_command(
            "test",
            "copy-last",
            "--data-root",
            root,
            "--out",
            f"{number}.json",
            "--cfg-options",
            *options,
        )
    scores = json.loads(Path("0.json").read_text())["scores"]["own"]
    assert list(scores["mIoU"]) == ["0.3s", "0.5s", "0.7s", "avg"] and scores["windows"] == 3
    capsys.readouterr()
    run_command("leaderboard", "0.json", "1.json", "--no-published")
    board = capsys.readouterr().out
    assert board.count("fingerprint") == 2 and "Recording val, 10 Hz, own (1 scene)" in board
    assert "nuScenes" not in board


def test_overrides_are_preserved(recording):
    weights = {"model.loss_occupancy.class_weights": [1, 2, 3, 4, 5]}
    config = resolve_config(
        "gast-tiny", weights | {"test_evaluator.protocols": ["dome"]}, recording
    )
    assert config.model.loss_occupancy.class_weights == [1, 2, 3, 4, 5]
    assert config.test_evaluator.protocols == ["dome"]
    assert resolve_config("gast-vp", data_root=recording).model.movable == (3,)

    grid = dict(GRID, shape=(16, 12, 4))
    options = {"model.layout.cameras": ["tail"], "model.layout.grid": grid}
    options |= {"labels.classes": ["post"], "model.lifting.depth_range": (1, 9)}
    options["test_dataloader.dataset.pipeline"] = [dict(type="LoadImages", size=(64, 32))]
    config = resolve_config("lightrocc-tiny", options, recording)
    dataset = build_windows(config)
    assert dataset.layout == build_model(config).layout and dataset.layout.grid == Grid(**grid)
    assert (dataset.layout.cameras, dataset.labels.classes) == (("tail",), ["post"])
    assert config.model.lifting.depth_range == (1, 9)
    assert [get_image_crop(config, stage)["size"] for stage in ("train", "test")] == [
        [96, 64],
        [64, 32],
    ]


def test_the_shipped_crops_are_known():
    crops = [
        get_image_crop(resolve_config(n), "test")
        for n in ("lightrocc", "lightrocc-704", "lightrocc-tiny")
    ]
    assert {(*crop["size"], crop["bottom"]) for crop in crops} == SHIPPED_CROPS


def test_forecasts_need_no_boxes_or_later_images(copy):
    (copy / "val/b/boxes.csv").unlink()
    with pytest.raises(Occ4dError, match=r"boxes\.csv is missing"):
        build_dataset(copy, "lightrocc-tiny")
    assert len(build_dataset(copy, "lightrocc-tiny", with_future=False)) == FRAMES - 2
    for image in copy.glob("val/b/images/*/000010.*"):
        image.unlink()
    dataset = build_dataset(copy, "lightrocc-tiny", with_future=False)
    inputs, sample = dataset[len(dataset) - 1].values()
    assert sample.frame == 9 and "gt_instances" not in sample
    np.testing.assert_allclose(
        inputs["world_from_ego"], list(map(build_ego_pose, (7, 8, 9))), atol=1e-9
    )


def test_every_issue_of_a_recording_is_listed(copy):
    (copy / "val/b/._poses.csv").write_bytes(b"\0")
    assert check("--data-root", copy) == (0, {}, {})
    (copy / "train/a/poses.csv").unlink()
    damaged = [copy / "val/b/labels/000004.npz", copy / "val/b/images/port/000002.png"]
    damaged[0].unlink()
    damaged[1].write_bytes(damaged[1].read_bytes()[:60])
    with (boxes := copy / "val/b/boxes.csv").open("a") as file:
        file.write("1,7,cart,0,0,0,1,1,1,0\n1,8,bus,0,0,0,1,1,1,0\n1,9,cart,0,0,0,1,1,1,90\n")
        file.write("99,7,cart,0,0,0,1,1,1,0\n1,10,cart,0,0,0,1,0,1,0\n1,11,cart,0,5,0,0,1,1,1,3\n")
    expected = [
        *damaged,
        copy / "train/a/poses.csv",
        *(f"line {n} of {boxes}" for n in range(24, 30)),
    ]
    assert set(check("--data-root", copy)[1]) == set(map(str, expected))


def test_a_drive_behind_broken_links_is_not_left_out(copy):
    (copy / "val/c").symlink_to("unmounted")
    (copy / "val/d").mkdir()
    (copy / "val/d/poses.csv").symlink_to("unmounted")
    assert set(check("--data-root", copy)[1]) == {f"{copy}/val/{name}/poses.csv" for name in "cd"}
    with pytest.raises(Occ4dError, match=r"val/c/poses\.csv is missing"):
        build_dataset(copy, "copy-last")


def test_labels_are_measured_without_sweeps(recording):
    run_command("labels", "lightrocc-tiny", "--data-root", recording, "--out", "labels.json")
    report = json.loads(Path("labels.json").read_text())
    assert (report["boxes"], report["sweeps"], report["free_space"]) == (FRAMES - 6, 0, None)
    assert report["density"]["before"]["all"] == 100


def test_a_16_bit_image_is_not_read_as_white(copy):
    Image.fromarray(np.full((64, 96), 3000, np.uint16)).save(copy / "val/b/images/port/000002.png")
    (message,) = check("--data-root", copy)[1].values()
    assert "000002.png has more than 8 bits" in message


def test_many_classes_have_a_colour_each(tmp_path):
    classes = [*map(str, range(40)), *CLASSES]
    assert (
        len(set(create_writer(tmp_path, classes=classes).description.get_metainfo()["palette"]))
        == 45
    )


def test_points_vote(tmp_path):
    rng, grid = np.random.default_rng(0), dict(shape=(5, 4, 3), voxel_size=0.5, origin=(-1, 0, 1))
    points, labels = rng.uniform((-2, -1, 0), (2, 3, 3), (900, 3)), rng.integers(0, 5, 900)
    votes, expected = defaultdict(Counter), np.full(grid["shape"], 4)
    for cell, label in zip(((points - grid["origin"]) // 0.5).astype(int), labels, strict=True):
        if label != 4 and (cell >= 0).all() and (cell < grid["shape"]).all():
            votes[tuple(cell)][label] += 1
    for cell, label_counts in votes.items():
        expected[cell] = max(sorted(label_counts), key=label_counts.get)
    writer, points = create_writer(tmp_path, grid=grid), np.vstack([points, [np.nan, 1, 2]])
    np.testing.assert_array_equal(writer.voxelise(points, [*labels, 0]), expected)
    assert (writer.voxelise(np.zeros((0, 3)), []) == 4).all()


def test_kitti_poses_are_turned_into_the_ego_frame():
    # KITTI's camera drives 5 m along its z and 1 m up, and turns left, which is about its -y.
    Path("00.txt").write_text("1 0 0 0 0 1 0 0 0 0 1 0\n0 0 -1 0 0 1 0 -1 1 0 0 5\n\n")
    np.testing.assert_allclose(
        read_kitti_poses("00.txt"), [build_pose(), build_pose(5, 0, 1, 90)], atol=1e-12
    )
    # A LiDAR 2 m behind it ends 2 m to its right.
    Path("calib.txt").write_text("P0: 1 2 3\nTr: 0 -1 0 0 0 0 -1 0 1 0 0 -2\n")
    lidar = read_kitti_poses("00.txt", "calib.txt")
    np.testing.assert_allclose(lidar[1], build_pose(7, -2, 1, 90), atol=1e-12)
    with pytest.raises(Occ4dError, match=r"Line 1 of calib\.txt is no pose"):
        read_kitti_poses("calib.txt")


def test_csv_poses_as_a_spreadsheet_saves_them():
    text = '\ufeffYaw;Time;X;Y;Z;roll;pitch;note\r\n0.3; 2.5;"1";2;3;0.1;0.2;é\r\n'
    text += ";;\r\n0;2;0;0;0;0;0;\r\n"
    Path("a.csv").write_bytes(text.encode())
    times, poses = read_csv_poses("a.csv")
    assert times.tolist() == [2, 2.5]
    np.testing.assert_allclose(
        poses[1], build_pose(1, 2, 3, *np.degrees([0.3, 0.2, 0.1])), atol=1e-12
    )
    for old, new, message in (
        ("2.5", "2,5", "time '2,5'"),
        ("0.3", "17", "radians"),
        ("X", "E", "x y"),
    ):
        Path("a.csv").write_bytes(text.replace(old, new).encode())
        with pytest.raises(Occ4dError, match=message):
            read_csv_poses("a.csv")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(world_from_ego=2 * np.eye(4)), "`world_from_ego`"),
        (dict(world_from_ego=build_pose(np.nan)), "`world_from_ego`"),
        (dict(time=0.1), "`time` is 0.1 after 0.1"),
        (dict(labels=build_semantics(0).T), "`labels` is"),
        (dict(labels=build_semantics(0) + 1), "`labels` runs from 1 to 5"),
        (dict(labels=build_semantics(0) // 2), "no free voxel"),
        (dict(images=dict(nose=0)), "`images` has"),
        (dict(images=BLACK | dict(tail=np.zeros((96, 64, 3), np.uint8))), "`images.'tail'.`"),
        (dict(images=BLACK, boxes=[]), "with all images or with none"),
        (dict(boxes=[dict(track=1)]), "`boxes` of frame 2"),
        (dict(boxes=[BOX | dict(label="bus")]), r"`boxes\[0\]` of frame 2 has class 'bus'"),
        (dict(boxes=[BOX | dict(yaw=90)]), r"`boxes\[0\]` of frame 2 has yaw"),
        (dict(boxes=[BOX | dict(track=None)]), r"`boxes\[0\]` of frame 2 has track"),
        (dict(boxes=[BOX, BOX]), r"`boxes\[1\]` of frame 2 repeats a track"),
    ],
)
def test_a_bad_frame_is_named_and_leaves_no_scene(tmp_path, change, message):
    with pytest.raises(Occ4dError, match=message), create_writer(tmp_path).scene("a") as scene:
        scene.add(build_pose(), images=BLACK)
        scene.add(build_pose())
        scene.add(**dict(world_from_ego=build_pose()) | change)
    assert not any(tmp_path.glob("*/*"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(classes=CLASSES[:-1]), "classes: .*the last of which is 'free'"),
        (dict(movable={"cart"}), "movable: .*list"),
        (dict(movable=["bus"]), "'bus', which is no class"),
        (dict(movable=["free"]), "'free', which is free space"),
        (dict(grid=dict(GRID, shape=(4096,) * 3)), "more than 134,217,728 voxels"),
        (
            dict(cameras=dict(a=RIG["nose"] | dict(intrinsics=INTRINSICS.T))),
            "cameras.a: its intrinsics",
        ),
        (dict(frame_rate=5), "another description"),
    ],
)
def test_a_bad_description_is_named(recording, change, message):
    with pytest.raises(Occ4dError, match=message):
        create_writer(recording, **change)


def test_a_taken_name_and_a_wrong_rate_are_rejected(copy):
    with pytest.raises(Occ4dError, match="train/a exists"), create_writer(copy).scene("a", "val"):
        pass
    with (
        pytest.raises(Occ4dError, match="frame_rate is 10 Hz"),
        create_writer(copy).scene("c") as scene,
    ):
        for time in np.arange(5) / 8:
            scene.add(build_pose(), time)
