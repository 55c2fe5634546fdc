"""`test --save-predictions` and `score`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from occ4d.errors import Occ4dError
from occ4d.fileio.archives import write_archive
from occ4d.geometry.grid import Grid
from occ4d.structures import Layout
from occ4d.tasks import INSTANCES
from tests.commands.test_commands import read, run_occ4d
from tests.support.small import FREE, GRID, generate_drive, write_config, write_root

LAYOUT = Layout(Grid((40, 24, 6), 0.2, (-4.0, -2.4, -1.0)), 2, 3, 2, ("CAM_FRONT",))


@pytest.fixture
def two_scenes(tmp_path):
    return write_root(
        tmp_path / "two", train={}, val={"b": generate_drive(14, 2), "c": generate_drive(13, 3)}
    )


@pytest.fixture
def third_party_command(two_scenes, tmp_path):
    """The arguments that score another method's perfect forecasts of scene b."""
    labels = generate_drive(14, 2)[0]
    Path("theirs/b").mkdir(parents=True)
    for frame in range(3, 8):
        np.savez(f"theirs/b/b{frame}.npz", semantics=labels[frame + 1 : frame + 7].astype(np.int64))
    config = write_config(tmp_path / "copy.py", "copy-last")
    return "score", "theirs", "--data-root", two_scenes, "--config", config, "--out", "r.json"


def test_rescored_grids_give_exactly_the_live_result(two_scenes, tmp_path, fails):
    config = write_config(tmp_path / "warp.py", "rigid-warp")
    live = ["test", config, "--data-root", two_scenes, "--save-predictions", "saved"]
    options = ["--cfg-options", "model.trajectory=predicted", "--ray-iou"]
    run_occ4d(*live, *options, "--out", "live.json")
    run_occ4d("score", "saved", "--data-root", two_scenes, "--out", "again.json")
    assert read("again.json") == read("live.json")
    assert {"RayIoU", "L2"} <= set(read("again.json")["scores"]["dome"])
    fails("forecasts of another model", *live)


@pytest.mark.parametrize("bbox_aware", [False, True])
def test_rescored_instances_give_exactly_the_live_result(camera_world, bbox_aware, fails):
    common = ["--data-root", camera_world, "--out"]
    options = ["test_dataloader.num_workers=0", f"labels.bbox_aware={bbox_aware}"]
    options += ["labels.source=lidar"] * bbox_aware
    live = ["test", "constant-velocity-boxes", "--save-predictions", "saved"]
    run_occ4d(*live, *common, "live.json", "--cfg-options", *options)
    run_occ4d("score", "saved", *common, "again.json")
    assert read("again.json") == read("live.json")
    assert 0 < read("again.json")["scores"]["lightrocc"]["AP"]["fut"] < 100
    fails("--ray-iou is for semantic grids", "score", "saved", "--ray-iou")


def test_a_directory_keeps_its_input_and_its_widest_windows(two_scenes, tmp_path, fails):
    for name in ("seen", "other"):
        shutil.copytree(two_scenes / "gts", two_scenes / name)
    live = ["test", write_config(tmp_path / "copy.py", "copy-last"), "--data-root", two_scenes]
    live += ["--save-predictions", "saved", "--out", "live.json", "--cfg-options"]
    for scenes, windows in ("b", 5), ("c", 9), ("bc", 9), ("b", 9):
        run_occ4d(*live, "history_root=seen", "--scenes", *scenes)
        run_occ4d("score", "saved", "--data-root", two_scenes, "--out", "again.json")
        assert read("again.json")["scores"]["strict"]["windows"] == windows
    assert read("again.json")["data"]["history_root"] == "seen"
    fails("forecasts of another model, setting or input", *live, "history_root=other")


def test_missing_cameras_stay_on_record_under_another_config(camera_world):
    options = ["--cfg-options", "missing_cameras=CAM_FRONT", "test_dataloader.num_workers=0"]
    run_occ4d(
        "test", "static-boxes", "--data-root", camera_world, "--save-predictions", "p", *options
    )
    run_occ4d(
        "score", "p", "--config", "static-boxes", "--data-root", camera_world, "--out", "r.json"
    )
    assert read("r.json")["data"]["missing_cameras"] == ["CAM_FRONT"]


def test_another_methods_forecasts(third_party_command, fails):
    fails(r"theirs/c/c3.npz is missing, as are 3 more.*--scenes", *third_party_command)
    assert not Path("r.json").exists()
    run_occ4d(*third_party_command, "--scenes", "b")
    result = read("r.json")
    assert {result[key] for key in ("method", "input", "trajectory")} == {"unknown"}
    assert result["scores"]["strict"]["mIoU"]["avg"] == 100 and not result["data"]["whole"]

    # OccWorld's own code forecasts only the windows of its protocol.
    for frame in (3, 6, 7):
        Path(f"theirs/b/b{frame}.npz").unlink()
    manifest = dict(method="Theirs", input="occupancy", trajectory=True)
    manifest |= dict(model="OccWorld", dataset="nuscenes", metrics=["mIoU"])  # not in our sense
    Path("theirs/manifest.json").write_text(json.dumps(manifest), encoding="utf-8-sig")
    run_occ4d(*third_party_command, "--scenes", "b", "--protocols", "occworld", "--method", "Mine")
    result = read("r.json")
    assert (result["method"], result["trajectory"]) == ("Mine", "true") and "model" not in result
    fails("so it is kept", *third_party_command[:-1], "theirs/manifest.json")
    assert {name: scores["windows"] for name, scores in result["scores"].items()} == dict(
        occworld=2
    )


def test_a_misshapen_forecast_is_named(third_party_command, fails):
    good = np.load("theirs/b/b5.npz")["semantics"]
    for message, arrays in [
        (r"shape \(5, 24, 16, 4\), where \(6, 24, 16, 4\)", dict(semantics=good[1:])),
        ("as float64", dict(semantics=good / 1)),
        ("from 1 to 18", dict(semantics=good + 1)),
        ("from 0 to 16", dict(semantics=np.minimum(good, FREE - 1))),
        ("no array named `semantics`", dict(pred=good)),
        ("not finite", dict(semantics=good, waypoints=np.full((6, 2), np.nan))),
        ("differ in their optional arrays", dict(semantics=good, waypoints=np.zeros((6, 2)))),
    ]:
        np.savez("theirs/b/b5.npz", **arrays)
        fails(f"theirs/b/b5.npz.*{message}", *third_party_command, "--scenes", "b")
    Path("theirs/b/b5.npz").write_bytes(b"PK")
    fails("b5.npz is truncated", *third_party_command, "--scenes", "b")
    fails("holds no <scene>/<token>.npz", "score", "theirs/b")


def test_saving_spares_forecasts_that_have_no_manifest(third_party_command, two_scenes, fails):
    test = [
        "test",
        third_party_command[5],
        "--data-root",
        two_scenes,
        "--save-predictions",
        "theirs",
    ]
    fails("forecasts of another model", *test)
    assert np.load("theirs/b/b3.npz")["semantics"].dtype == np.int64


@pytest.mark.parametrize(
    "change",
    [
        dict(dataset=dict(type="os.mkdir")),
        dict(metrics=[dict(type="os.mkdir", path="ran")]),
        dict(metrics=[dict(type="OccupancyMetric", metrics=[dict(type="os.mkdir", path="ran")])]),
        dict(windows=dict(pipeline=[dict(type="os.mkdir", path="ran")])),
        dict(windows=dict(metainfo=dict(classes="theirs/manifest.json"))),
    ],
)
def test_a_manifest_names_no_code(third_party_command, change, fails):
    manifest = dict(dataset=dict(type="Occ3DDataset"), windows={}, versions=dict(occ4d="0.2.0"))
    manifest["metrics"] = [dict(type="OccupancyMetric")]
    Path("theirs/manifest.json").write_text(json.dumps(manifest | change))
    fails("names a data set or metric that occ4d lacks", *third_party_command[:4])
    assert not Path("ran").exists()


def test_a_directory_of_the_first_release_is_scored_but_not_extended(two_scenes, tmp_path, fails):
    config = write_config(tmp_path / "copy.py", "copy-last")
    forecast = ["forecast", config, "--data-root", two_scenes, "--out", "old", "--frame", 3]
    run_occ4d(*forecast, "--scene", "b")
    added = ("tuned_on_val", "dataset", "windows", "metrics", "inputs_hashes")
    manifest = {k: v for k, v in read("old/manifest.json").items() if k not in added}
    Path("old/manifest.json").write_text(json.dumps(manifest))
    shutil.copytree("old", "copy")
    fails("does not record their input data", *forecast, "--scene", "c")
    options = [
        "--cfg-options",
        *(f"test_dataloader.dataset.metainfo.grid.{k}={GRID[k]}" for k in GRID),
    ]
    options += ["--scenes", "b", "--protocols", "dome", "--out", "r.json"]
    run_occ4d("score", "copy", "--data-root", two_scenes, *options)
    assert (read("r.json")["method"], read("r.json")["trajectory"]) == ("copy", "predicted")


def read_instances(**arrays):
    write_archive("w.npz", arrays)
    return INSTANCES.read_forecast(Path("w.npz"), LAYOUT).instances


def test_sparse_voxels_may_come_in_any_order():
    cells = [[3, 2, 1], [1, 2, 1], [3, 2, 1], [0, 0, 5]]
    arrays = dict(voxels=cells, voxel_counts=[[3, 0, 0], [0, 0, 1]], confidences=[0.5, 1])
    found = read_instances(**arrays)
    assert found.masks.counts.tolist() == [[2, 0, 0], [0, 0, 1]]
    assert found.masks.get_voxels(0, 0).tolist() == [1 * 144 + 2 * 6 + 1, 3 * 144 + 2 * 6 + 1]
    np.testing.assert_allclose(found.centres[0, 0], [-3.5, -1.9, -0.7], atol=1e-6)
    for message, change in [
        ("don't add up", dict(voxels=cells[1:])),
        ("outside the grid", dict(voxels=[*cells[1:], [40, 0, 0]])),
        ("outside 0 to 1", dict(confidences=[3.2, -1])),
        (r"shape \(2, 2\), where \(any, 3\)", dict(voxel_counts=[[3, 0], [0, 1]])),
        ("another `grid_voxel_size`", dict(grid_voxel_size=0.4)),
    ]:
        with pytest.raises(Occ4dError, match=f"w.npz.*{message}"):
            read_instances(**arrays | change)
    empty = dict(voxels=np.zeros((0, 3), int), voxel_counts=np.zeros((0, 3), int), confidences=[])
    assert len(read_instances(**empty)) == 0


@pytest.mark.parametrize(("stride", "noise"), [(1, 0), (1, 0.2), (2, 0.1)])
def test_dense_flow_is_grouped_into_the_objects_that_made_it(stride, noise):
    # Two boxes that touch and move apart, and a third that appears in the last frame.
    corners = {0: [(-2, 0), (0, 0), (2, 0), (4, 0)], 1: [(0, 10), (0, 10), (0, 12), (0, 14)]}
    corners[2] = [None, None, (30, 0), (30, 0)]
    owner, flow = np.full((3, 40, 24, 6), -1), np.zeros((3, 40, 24, 6, 3))
    for number, path in corners.items():
        for step in range(3):
            if path[step] is not None:
                x, y = path[step + 1]
                owner[step, x : x + 10, y : y + 10, :4] = number
                cells = np.argwhere(owner[step] == number)
                before = cells.mean(0) + np.subtract([*path[step], 0], [x, y, 0])
                flow[step][owner[step] == number] = 0.2 * (before - cells)
    flow = flow.reshape(3, 40 // stride, stride, 24 // stride, stride, 6, 3).mean((2, 4))
    flow += np.random.default_rng(0).normal(0, noise, flow.shape)
    probabilities = np.array([0.9, 0.8, 0.6, 0.4])[owner]
    found = read_instances(occupancy=probabilities.astype(np.float16), flow=flow)
    assert len(found) == 3
    for number, index in enumerate(np.argsort(-found.scores)):
        assert found.scores[index] == pytest.approx([0.9, 0.8, 0.6][number], abs=1e-3)
        for step in range(3):
            assert (
                found.masks.get_voxels(index, step).tolist()
                == np.flatnonzero(owner[step] == number).tolist()
            )
    assert len(read_instances(occupancy=owner > 5, flow=flow)) == 0
    with pytest.raises(Occ4dError, match="no divisor"):
        read_instances(occupancy=owner >= 0, flow=flow[:, 1:])
