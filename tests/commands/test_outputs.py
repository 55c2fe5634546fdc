"""A command replaces its own earlier output, and no other file."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import occ4d as api
from tests.commands.test_commands import read, run_occ4d
from tests.support.small import GRID, LAYOUT, generate_drive, write_config, write_root

pytestmark = pytest.mark.usefixtures("quick_runner")


@pytest.fixture
def baseline(root):
    return write_config(root.parent / "warp.py", "rigid-warp"), "--data-root", root


def read_tree(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_no_report_replaces_an_input_or_another_report(root, baseline, fails):
    run_occ4d("test", *baseline, "--save-predictions", "saved", "--out", "result.json")
    run_occ4d("check", *baseline, "--out", "check.json")
    Path("notes.json").write_text('{"scores": {"mine": 1}}')
    before = read_tree(root) | read_tree("saved")
    commands = [("test", *baseline), ("score", "saved", "--config", *baseline)]
    for command in *commands, ("check", *baseline), ("benchmark", *baseline):
        other_report = "result.json" if command not in commands else "check.json"
        for path in root / "annotations.json", "saved/manifest.json", "notes.json", other_report:
            fails("so it is kept", *command, "--out", path)
        fails("reads a file named recording.json", *command, "--out", root / "recording.json")
    assert read_tree(root) | read_tree("saved") == before

    Path("empty.json").touch()  # as mktemp leaves it
    for path in "result.json", "empty.json":
        run_occ4d("test", *baseline, "--out", path)
    run_occ4d("check", *baseline, "--out", "check.json")


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".gif", ".mp4", ".rrd"])
def test_a_visualization_replaces_only_an_earlier_one(suffix, baseline, fails):
    command = "show", "--config", *baseline, "--scene", "b", "--frame", 3, "--size", 128, "--out"
    for _ in range(2):
        run_occ4d(*command, f"drawn{suffix}")
    Image.new("RGB", (8, 8)).save(f"camera{suffix}", "PNG")
    before = Path(f"camera{suffix}").read_bytes()
    fails("so it is kept", *command, f"camera{suffix}")
    assert Path(f"camera{suffix}").read_bytes() == before


@pytest.mark.parametrize("name", ["board.md", "board.csv", "board.html"])
def test_a_leaderboard_replaces_only_an_earlier_one(name, fails):
    for _ in range(2):
        run_occ4d("leaderboard", "--out", name)
    Path(name).write_text("# Leaderboard\n")
    fails("so it is kept", "leaderboard", "--out", name)


def test_an_export_keeps_another_tools_model(baseline, fails):
    Path("model.onnx").write_bytes(b"\x08\x09\x12\x07pytorch")
    fails("so it is kept", "export", *baseline, "--out", "model.onnx")
    for _ in range(2):
        run_occ4d("export", *baseline, "--out", "exported.onnx")


def test_forecasts_of_another_root_are_kept(root, baseline, fails):
    run_occ4d("test", *baseline, "--save-predictions", "saved")
    before = read_tree("saved")
    other = write_root(
        Path("other"), train={"a": generate_drive(12, 1)}, val={"b": generate_drive(12, 3)}
    )
    options = baseline[0], "--data-root", other
    fails("scene b had other input data", "test", *options, "--save-predictions", "saved")
    fails("scene b had other input data", "forecast", *options, "--scene", "b", "--out", "saved")
    assert read_tree("saved") == before

    moved = shutil.copytree(root, "moved")  # the same content, and then a further scene
    run_occ4d("test", baseline[0], "--data-root", moved, "--save-predictions", "saved")
    run_occ4d("test", *baseline, "--split", "train", "--save-predictions", "saved")
    assert sorted(read("saved/manifest.json")["inputs_hashes"]) == ["a", "b"]


def test_a_directory_of_labels_or_with_another_manifest_gets_no_forecasts(root, baseline, fails):
    fails("does not record", "test", *baseline, "--save-predictions", root / "gts")
    Path("site").mkdir()
    Path("site/manifest.json").write_text(json.dumps(dict(name="a web page")))
    fails("so it is kept", "test", *baseline, "--save-predictions", "site")


def test_an_ablation_keeps_other_files_in_its_work_directory(baseline, fails):
    Path("work/warp").mkdir(parents=True)
    for name in "run.json", "result.json":
        Path("work/warp", name).write_text("[1]")
        fails("so it is kept", "ablate", *baseline, "--work-dir", "work")
        Path("work/warp", name).unlink()


def test_the_python_api_keeps_labels_and_data_sets(root):
    labels, poses = generate_drive(4, 1)
    prediction = api.Inferencer("copy-last", layout=LAYOUT).forecast(occupancy=labels, poses=poses)
    before = read_tree(root)
    with pytest.raises(api.Occ4dError, match="so it is kept"):
        prediction.save(root / "gts/b/b0/labels.npz")
    with pytest.raises(api.Occ4dError, match="belongs to another data set"):
        api.RecordingWriter(root, GRID, ["wall", "free"], 2)
    assert read_tree(root) == before
    for _ in range(2):
        prediction.save("forecast.npz")

    Path("recording/train/a").mkdir(parents=True)
    Path("recording/train/a/notes.txt").touch()
    writer = api.RecordingWriter("recording", GRID, ["wall", "free"], 2)
    with pytest.raises(api.Occ4dError, match="train/a exists"), writer.scene("a") as scene:
        scene.add(np.eye(4))
