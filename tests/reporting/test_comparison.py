"""`occ4d compare`, against hand-computed cases, simulations and the commands that it prints."""

import csv
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pytest import approx

from occ4d.cli import main
from occ4d.evaluation.bootstrap import compute_difference_interval, sample_scene_counts
from occ4d.evaluation.instance.metric import InstanceMetric
from occ4d.evaluation.packed_arrays import pack_array
from occ4d.reporting.comparison import write_comparison
from occ4d.reporting.comparison.differences import Key
from tests.evaluation.test_instance_scores import SHAPE, build_window
from tests.evaluation.test_scores import BUS, CAR, FREE, META, build_static_sample, score_samples
from tests.reporting.test_leaderboard import PARTIAL
from tests.support import simulated_scenes
from tests.support.small import generate_drive, write_config, write_root

# Four voxels whose centres are 0.5, 1.5, 2.5 and 3.5 m ahead: one in each range.
GRID = dict(shape=(4, 1, 1), voxel_size=1.0, origin=(0, -0.5, 0))
LABELS = [CAR, CAR, CAR, BUS]


def write_result(name, report, **changes):
    result = dict(method=name, input="occupancy", trajectory="true", data=PARTIAL)
    path = Path(f"{len(list(Path().glob('*.json')))}.json")
    path.write_text(json.dumps(result | report | changes))
    return path


def write_semantic_result(name, scenes, **changes):
    """`scenes` has the forecast of each window, from frame 9, by scene."""
    samples = [
        build_static_sample(LABELS, forecast, scene=scene, frame=frame, token=f"t{frame}")
        for scene, forecasts in scenes.items()
        for frame, forecast in enumerate(forecasts, 9)
    ]
    report = score_samples(*samples, meta=META | dict(grid=GRID), protocols=["strict", "gast"])[1]
    return write_result(name, report, **dict(locations=dict(forecasts="saved")) | changes)


def read_rows(*paths, **options):
    write_comparison(paths, Path("out.csv"), **options)
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        return {(row["group"], row["metric"], row["name"]): row for row in csv.DictReader(file)}


def get_numbers(row, names=("reference_score", "score", "difference")):
    return [float(row[name]) for name in names]


@pytest.fixture
def pair():
    """A perfect method, and one that misses 2 of 4 far cars and 1 of 4 buses."""
    worse = dict(a=[LABELS, [CAR, CAR, FREE, BUS]], b=[[CAR, CAR, FREE, FREE], LABELS])
    perfect = dict.fromkeys("ab", (LABELS, LABELS))
    return write_semantic_result("perfect", perfect), write_semantic_result("worse", worse)


def test_semantic_differences_by_hand(pair):
    rows = read_rows(*pair)
    car, bus = 100 * 10 / 12, 75
    for key, score in {
        ("overall", "mIoU", "avg"): (car + bus) / 2,
        ("overall", "IoU", "avg"): 100 * 13 / 16,
        ("horizon", "IoU", "2s"): 100 * 13 / 16,
        ("class", "IoU", "car"): car,
        ("class", "IoU", "bus"): bus,
        ("range", "IoU", "1-2 m"): 100,
        ("range", "mIoU", "2-3 m"): 50,
        ("range", "IoU", "3+ m"): 75,
        ("scene", "mIoU", "b"): 100 * (5 / 6 + 1 / 2) / 2,
    }.items():
        assert get_numbers(rows[key]) == approx([100, score, score - 100], abs=1e-3), key
    assert ("class", "IoU", "tree") not in rows
    # Both scenes lose the same cars, so no resample changes that difference.
    assert get_numbers(rows["class", "IoU", "car"], ["low", "high"]) == approx([-100 / 6] * 2, 1e-4)
    losses = [(key[2], row["frame"]) for key, row in rows.items() if key[0] == "scene"]
    assert losses == [("b", "9"), ("a", "10")]
    assert rows["scene", "mIoU", "a"]["command"].startswith("occ4d show saved/a/t10.npz ")
    assert ("scene", "mIoU", "a") not in read_rows(*pair, max_scene_count=1)
    assert "perfect scores below worse in no scene" in write_comparison(pair[::-1])
    gast_rows = read_rows(*pair, protocol="gast")  # which counts the absent tree as 0
    assert float(gast_rows["overall", "mIoU", "avg"]["score"]) == approx((car + bus) / 3, abs=1e-3)


def test_instance_differences_by_hand():
    row_size = SHAPE[1] * SHAPE[2]
    near, far = range(10), range(35 * row_size, 35 * row_size + 30)

    def write_instance_result(name, *forecasts):
        metric, grid = InstanceMetric(), dict(shape=SHAPE, voxel_size=1.0, origin=(0, 0, 0))
        metric.dataset_meta = dict(grid=grid, history=2, future=2, frame_period=0.5)
        for scene, forecast in zip("ab", forecasts, strict=True):
            metric.process(None, [build_window([near, far], forecast, scene=scene, frame=2)])
        metric.evaluate(2)
        return write_result(name, metric.report)

    paths = (
        write_instance_result("perfect", [near, far], [near, far]),
        write_instance_result("worse", [near, far], [near]),
    )
    rows = read_rows(*paths)
    for key, score in {
        ("overall", "IoU", "avg"): (100 + 25) / 2,
        ("horizon", "AP", "1s"): 75,
        ("range", "IoU", "0-10 m"): 100,
        ("range", "IoU", "30+ m"): 50,
        ("scene", "IoU", "b"): 25,
    }.items():
        assert get_numbers(rows[key]) == approx([100, score, score - 100]), key
    assert float(rows["horizon", "AP", "1s"]["low"]) < -25
    rows = read_rows(*paths, protocol="cam4docc")
    assert float(rows["overall", "IoU", "fut"]["score"]) == 100 * 50 / 80
    assert float(rows["range", "IoU", "30+ m"]["score"]) == 50
    assert "Instance forecasts have no classes" in write_comparison(paths)


def test_the_interval_of_a_mean_is_that_of_the_paired_t_test():
    differences = np.array([1.0, 2, 3, 4, 5, 6, 7, 8, 9, 10])
    resampled = sample_scene_counts(10) @ differences / 10
    margin = 2.262 * 3.028 / 10**0.5  # t with 9 degrees of freedom, times the standard error
    interval = compute_difference_interval(5.5, resampled, np.ones(10))
    assert interval == approx((5.5 - margin, 5.5 + margin), abs=0.1)
    assert compute_difference_interval(5.5, resampled, np.eye(10)[0]) is None


@pytest.mark.parametrize("scene_count", [8, 150])
def test_the_interval_covers_the_true_difference(scene_count):
    simulate = simulated_scenes.simulate_semantic_counts
    true_differences = simulated_scenes.compute_true_differences(simulate)
    coverage = simulated_scenes.measure_coverage(simulate, true_differences, scene_count, 400)
    for metric in "mIoU", "IoU":
        assert 92 <= coverage[Key("overall", metric, "avg")] <= 98


def test_few_scenes_are_reported(pair):
    assert "With only 2 scenes" in write_comparison(pair)
    paths = [write_semantic_result(name, dict(a=[LABELS])) for name in "ab"]
    text = write_comparison(paths)
    assert "One scene gives no interval" in text and "[" not in text


def test_results_of_one_name_are_named_by_path(pair):
    third = write_semantic_result("worse", dict.fromkeys("ab", (LABELS, LABELS)))
    lines = write_comparison([*pair, third]).splitlines()
    titles = [line for line in lines if "against" in line]
    assert titles == ["1.json against 0.json", "2.json against 0.json"]


def test_released_results_give_differences_without_intervals():
    directory = Path(os.environ.get("OCC4D_RELEASED_FILES", ""), "0.3.0")
    if not directory.is_dir():
        pytest.skip("OCC4D_RELEASED_FILES has no directory 0.3.0")
    paths = [directory / f"{name}.json" for name in ("gast-tiny", "gast-vp-tiny")]
    expected = [json.loads(path.read_text())["scores"]["strict"]["mIoU"]["avg"] for path in paths]
    row = read_rows(*paths)["overall", "mIoU", "avg"]
    assert get_numbers(row)[:2] == approx(expected, abs=1e-4) and row["low"] == ""
    assert "gast-tiny.json has no per-scene counts" in write_comparison(paths)
    assert "AP_ctr" in write_comparison([directory / "lightrocc-tiny.json"] * 2)


def test_results_that_do_not_compare_are_rejected(pair, fails):
    stored = json.loads(pair[1].read_text())
    hashed = write_result("", stored, data=PARTIAL | dict(labels_hash="a"))
    for changes, message in (
        (dict(trajectory="predicted"), "the trajectory is predicted, not true. .* --mixed-inputs"),
        (dict(pose_noise=0.1), "the pose noise is 0.1, not 0.0"),
        (dict(input="unknown"), "compares with no other result: unknown input"),
        (dict(data=PARTIAL | dict(mask="camera")), "the mask is camera, not none"),
        (dict(data=PARTIAL | dict(fingerprint="two")), "the fingerprint is two, not one"),
        (dict(data=PARTIAL | dict(fingerprint=None)), "which windows it scored"),
        (dict(data=PARTIAL | dict(labels_hash="b")), "label content is labels b, not labels a"),
        (
            dict(scores=dict(dome=stored["scores"]["gast"])),
            "protocols dome, but not strict or gast",
        ),
    ):
        fails(message, "compare", hashed, write_result("", stored, **changes))
    other_scenes = write_semantic_result("other", dict.fromkeys("ac", (LABELS, LABELS)))
    fails("per_scene has other scenes", "compare", pair[0], other_scenes)
    mixed = [pair[0], write_result("", stored, trajectory="predicted")]
    assert "inputs differ: the trajectory is predicted" in write_comparison(
        mixed, mixed_inputs=True
    )
    masked = write_result("", stored, data=PARTIAL | dict(mask="camera"))
    fails("the mask is camera", "compare", pair[0], masked, "--mixed-inputs")


def test_bad_files_and_outputs_are_named(pair, fails):
    for key, value, message in (
        ("counts", dict(dtype="<i4", shape=[1], data="AAAA"), "strict.counts' .*packed array"),
        ("counts", pack_array(np.zeros(9, int)) | dict(shape=[2]), "packed array"),
        ("counts", pack_array(np.zeros((2, 3), int)), "counts should have the axes"),
        ("counts", pack_array(np.full((2, 3, 4, 3, 4), -1)), "not negative"),
        ("window_scenes", pack_array(np.full(4, 7)), "index of each scene"),
    ):
        stored = json.loads(pair[1].read_text())
        stored["per_scene"]["protocols"]["strict"][key] = value
        fails(f"json has a bad 'per_scene.*{message}", "compare", pair[0], write_result("", stored))
    fails("absent.json is missing", "compare", pair[0], "absent.json")
    fails("but not dome", "compare", *pair, "--protocol", "dome")
    fails(r"Name a \.md, \.csv or \.tex", "compare", *pair, "--out", "out.pdf")
    for name in "out.md", "out.csv", "out.tex":
        assert [write_comparison(pair, Path(name)) for _ in range(2)] == [f"Wrote {name}."] * 2
        Path(name).write_text("The user's paper")
        fails("not an earlier comparison", "compare", *pair, "--out", name)


def test_names_stay_text_in_every_format():
    name, scene = "=<b>|_&%$\\input{x}\x1b", "-a b'$(touch injected)\n```"
    paths = (
        write_semantic_result("perfect", {scene: [LABELS]}),
        write_semantic_result(name, {scene: [[FREE] * 4]}, locations=dict(config="-c.py")),
    )
    texts = {"": write_comparison(paths)}
    for suffix in ".md", ".tex":
        write_comparison(paths, Path(f"out{suffix}"))
        texts[suffix] = Path(f"out{suffix}").read_text()
    assert not any("\x1b" in text for text in texts.values())
    assert r"## =&lt;b>\|\_&%\$\\input{x}  against perfect" in texts[".md"]
    assert sum(line.startswith("```") for line in texts[".md"].splitlines()) == 2
    assert r"\textbar{}\_\&\%\$\textbackslash{}input\{x\}  against the" in texts[".tex"]
    assert r"mIoU avg & $100.00$ & $0.00$ & $-100.00$ \\" in texts[".tex"]
    (row,) = (row for key, row in read_rows(*paths).items() if key[0] == "scene")
    assert (row["method"][:2], row["name"][:2], row["difference"]) == ("'=", "'-", "-100.0000")
    script = f'occ4d() {{ printf "%s\\0" "$@"; }}; {row["command"]}'
    words = subprocess.check_output(["bash", "-c", script], text=True).split("\0")
    assert words[:3] == ["forecast", "./-c.py", f"--scene={scene}"]
    assert not Path("injected").exists()


def test_the_printed_commands_draw_the_scene(capsys):
    drives = {"it's b": generate_drive(10, 2)}
    write_root(Path("my root"), train={"a": generate_drive(10, 1)}, val=drives)
    # Each drive is noise, so either method may be the worse one.
    common = ["test", str(write_config(Path("warp.py"), "rigid-warp")), "--data-root", "my root"]
    assert main([*common, "--out", "a.json", "--save-predictions", "my forecasts"]) == 0
    assert main([*common, "--out", "b.json", "--cfg-options", "model.trajectory=predicted"]) == 0
    capsys.readouterr()
    for paths in ("a.json", "b.json"), ("b.json", "a.json"):
        assert main(["compare", *paths, "--mixed-inputs"]) == 0
    commands = [line for line in capsys.readouterr().out.splitlines() if line.startswith("occ4d ")]
    assert [main(shlex.split(command)[1:]) for command in commands] == [0, 0]
    images = [np.asarray(Image.open(path)) for path in Path("work_dirs/compare").rglob("*.png")]
    assert len(images) == 2 and not np.array_equal(*images)
    manifest = json.loads(next(Path("work_dirs/compare/b").glob("*/manifest.json")).read_text())
    assert manifest["trajectory"] == "predicted"  # so the command has the test's overrides


def test_it_runs_without_the_heavy_libraries(pair):
    code = "import sys, occ4d.cli; occ4d.cli.main(); print({'torch', 'numba'} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", code, "compare", *pair], text=True)
    assert "worse against perfect" in output and output.endswith("set()\n")
