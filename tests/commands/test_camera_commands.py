"""LighTROcc and the box baselines, through the commands."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from occ4d.apis.loading import build_windows, load_model
from occ4d.commands.train import train
from occ4d.configuration.resolver import resolve_config
from tests.commands.test_commands import launch, read, run_occ4d
from tests.support.small_cameras import build_batch, get_small_camera_overrides


def build_overrides(name, **more):
    return get_small_camera_overrides(name) | {
        key.replace("__", "."): value for key, value in more.items()
    }


def write_config(path, base, **more):
    """A user's config file, with every dotted override spelt out."""
    config = resolve_config(base, build_overrides(base, **more))
    config.dump(path)
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory, camera_world):
    """The published config, narrowed, after one epoch on supplemented nuScenes-Occupancy."""
    directory = tmp_path_factory.mktemp("trained")
    config = write_config(directory / "narrow.py", "lightrocc", train_cfg__max_epochs=1)
    run_occ4d("train", config, "--data-root", camera_world, "--work-dir", directory / "run")
    return config, directory / "run/epoch_1.pth", "--data-root", camera_world


def test_a_result_records_its_labels(trained, capsys):
    run_occ4d("test", *trained, "--out", "result.json", "--cfg-options", "labels.classes=[car,bus]")
    result = read("result.json")
    assert (result["input"], result["trajectory"]) == ("cameras", "predicted")
    scores, labels = result["scores"]["lightrocc"], result["data"]["labels"]
    assert scores["windows"] == 2 and result["data"]["synthetic"]
    assert all(0 <= scores[m][h] <= 100 for m in ("IoU", "AP") for h in ("cur", "fut", "avg"))
    assert (labels["source"], labels["filter"]) == ("occupancy", "observed")
    assert labels["classes"] == ["bus", "car"] and labels["shapes"]["name"] == "procedural"
    assert "labels: occupancy with procedural shapes" in capsys.readouterr().out


def test_saved_instances_are_the_models_and_rebuild_from_their_gaussians(trained):
    run_occ4d("forecast", *trained, "--scene", "demo-val-0000", "--frame", 2, "--out", "out")
    (path,) = Path("out/demo-val-0000").glob("*.npz")
    saved, config = np.load(path), resolve_config(trained[0], data_root=trained[-1])
    (sample,) = load_model(config, trained[1]).test_step(build_batch(build_windows(config), 0))
    assert saved["ids"].tolist() == sample.pred_instances.ids.tolist()
    assert saved["centres"].shape == (24, 5, 3) and saved["voxel_counts"].sum() == len(
        saved["voxels"]
    )

    start, end = saved["voxel_counts"].cumsum()[[3, 4]]  # the first instance at 2 s
    points = (saved["voxels"][start:end] + 0.5) * saved["grid_voxel_size"] + saved["grid_origin"]
    offsets = points[:, None] - saved["centres"][0, 4] - saved["gaussian_means"][0]
    local = np.einsum("vgi,gij->vgj", offsets, saved["gaussian_rotations"][0])
    density = np.exp(-0.5 * np.square(local / saved["gaussian_scales"][0]).sum(-1))
    occupancy = 1 - np.prod(1 - saved["gaussian_opacities"][0] * density, axis=-1)
    assert len(points) > 20 and 0.7499 < occupancy.min() < 0.76
    assert Image.open(path.with_suffix(".gif")).n_frames == 5
    assert path.with_suffix(".jpg").exists() and path.with_suffix(".png").exists()
    assert path.with_name(f"{path.stem}-queries.jpg").exists()


def test_motion_and_thresholds_may_change_after_training_but_not_the_lifting(trained, fails):
    free = "model.motion=constant-velocity", "model.min_occupancy=0.9", "model.max_instances=3"
    run_occ4d("test", *trained, "--out", "result.json", "--cfg-options", *free)
    assert read("result.json")["model"]["motion"] == "constant-velocity"
    hard = "--cfg-options", "model.lifting.argmax=hard"
    fails("model.lifting.argmax is soft in the checkpoint, but hard in", "test", *trained, *hard)


def test_a_directory_contains_the_forecasts_of_one_setting(trained, fails):
    run = ["forecast", *trained, "--scene", "demo-val-0000", "--frame", "2", "--out", "f"]
    run_occ4d(*run)
    run_occ4d(*run, "--cfg-options", "model.execution=plain")
    for other in ("model.motion=static", "missing_cameras=CAM_BACK"):
        fails("Choose another directory", *run, "--cfg-options", other)


def test_a_run_resumes_on_its_original_labels_only(trained, fails):
    config, checkpoint, *root = trained
    other = "--cfg-options", "labels.source=lidar", "train_cfg.max_epochs=2"
    resume = "train", config, *root, "--resume", checkpoint, "--work-dir", "w"
    fails("labels.source is occupancy in the checkpoint, but lidar in", *resume, *other)


def test_baselines_and_label_checks_need_no_images(camera_world, capsys):
    root = shutil.copytree(camera_world, "root", ignore=shutil.ignore_patterns("*.jpg"))
    run_occ4d("labels", "lightrocc", "--data-root", root)
    short = "model.layout.future=2", "test_dataloader.dataset.future=2", "labels.filter=observed"
    run_occ4d(
        "test", "static-boxes", "--data-root", root, "--out", "r.json", "--cfg-options", *short
    )
    assert read("r.json")["scores"]["lightrocc"]["AP"]["cur"] == 100
    assert "AP 1s" in capsys.readouterr().out
    last = "--scene", "demo-val-0000", "--frame", 7  # which has no future
    run_occ4d("forecast", "static-boxes", "--data-root", root, *last, "--out", "f")
    assert {path.suffix for path in Path("f").glob("*/*")} == {".npz", ".png", ".gif"}


def test_the_recipe(camera_world, tmp_path):
    """Two windows an epoch. The pretrained file is read when a run starts, and not to resume."""
    reference = timm.create_model("resnet18").state_dict()
    torch.save(reference, "resnet.pth")
    options = build_overrides("lightrocc", model__encoder__backbone__pretrained="resnet.pth")
    options |= {"train_cfg.max_epochs": 1, "default_hooks.teacher_forcing.chances": (1, 0.25)}
    config = resolve_config("lightrocc", options, camera_world, work_dir=tmp_path / "run")
    config.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
    runner = train(config)
    weights = runner.model.encoder.backbone.net.state_dict()
    moved = {key for key in weights if not torch.equal(weights[key], reference[key])}
    assert "layer1.0.bn1.bias" in moved and all("layer" in k and "running" not in k for k in moved)
    rates = {group["initial_lr"] for group in runner.optim_wrapper.optimizer.param_groups}
    assert sorted(rates) == pytest.approx([3e-5, 3e-4]) and runner.model.teacher_forcing == 1

    Path("resnet.pth").unlink()
    config.merge_from_dict({"resume": True, "train_cfg.max_epochs": 2})
    assert train(config).model.teacher_forcing == 0.25


def test_benchmark(trained):
    run_occ4d("benchmark", trained[0], "--repeats", 1, "--out", "speed.json")
    result = read("speed.json")
    # ResNet-18 takes 1.81 GMAC at 224 x 224, and there are 18 images of 128 x 64.
    assert 5.3 < result["gmac"] == result["gmac_plain"] < 5.5 and result["agreement"] > 0.99


def test_the_box_baselines_know_the_present(samples):
    for name in ("static-boxes", "constant-velocity-boxes"):
        few = "test_dataloader.dataset.window_stride=9", "test_dataloader.num_workers=0"
        run_occ4d(
            "test",
            name,
            "none",
            "--data-root",
            samples / "nuscenes",
            "--out",
            "r.json",
            "--cfg-options",
            *few,
        )
        result = read("r.json")
        scores = result["scores"]["lightrocc"]
        assert (result["input"], result["data"]["labels"]["source"]) == ("true-boxes", "boxes")
        assert scores["IoU"]["cur"] == scores["AP"]["cur"] == 100 > scores["IoU"]["2s"] > 50


@pytest.mark.parametrize(
    ("damage", "options", "named"),
    [
        ("samples/CAM_BACK/*", [], r"CAM_BACK.*\.jpg is missing"),
        ("v1.0-demo/ego_pose.json", [], r"ego_pose\.json is missing"),
        ("nuScenes-Occupancy/*/*/*", [], r"\.npy is missing.*labels\.source"),
        (None, ["labels.source=box"], "labels.source can't be 'box'"),
        (None, ["labels.sorce=lidar"], "sorce"),
        (None, ["test_dataloader.dataset.cameras=[CAM_BACK]"], "model.layout.cameras"),
        (None, ["model.motion=fast"], "model.motion"),
        (None, ["model.decoder.pooling=(4,2,2)"], "End it with 1"),
        (None, ["labels=lidar"], "labels.source=lidar"),
        (None, ["test_dataloader.dataset.pipeline.0.size=(256,64)"], r"size is \[128, 64\] in the"),
        (None, ["test_dataloader.dataset.pipeline.0.bottom=0.2"], "bottom is 0.0 in the"),
    ],
)
def test_mistakes_take_one_line(trained, fails, damage, options, named):
    root = Path(shutil.copytree(trained[-1], "root"))
    for path in root.glob(damage) if damage else ():
        path.unlink()
    arguments = [*trained[:2], "--data-root", root, *(["--cfg-options", *options] * bool(options))]
    fails(named, "test", *arguments)


def test_the_demo(capsys):
    world = [f"demo.world.{setting}" for setting in ("train_scenes=1", "val_scenes=1", "frames=8")]
    short = "train_cfg.max_iters=2", "demo.scene=demo-val-0000", "demo.frame=2"
    run_occ4d("demo", "lightrocc", "--cfg-options", *world, *short)
    report = capsys.readouterr().out
    assert "(synthetic)" in report and "static-boxes: from true boxes" in report
    assert Image.open(re.search("Cameras: +(.*)", report)[1]).width > 1900


def test_two_processes_train_and_count_each_window_once(camera_world):
    config = write_config(
        Path("tiny.py"),
        "lightrocc-tiny",
        train_cfg__max_iters=3,
        val_dataloader__dataset__window_stride=1,
    )
    common = "--data-root", camera_world, "--work-dir", "two"
    launch("dist_train.sh", config, 2, *common)
    run_occ4d("test", config, "two/best_lightrocc_AP_iter_3.pth", "--out", "one.json", *common)
    (log,) = Path("two").glob("*/vis_data/scalars.json")
    logged = float(re.search(r'"lightrocc/IoU": ([^,]*)', log.read_text())[1])
    assert logged == pytest.approx(read("one.json")["scores"]["lightrocc"]["IoU"]["avg"], abs=0.02)
