"""The commands, as users type them."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.runner import Runner
from PIL import Image

from occ4d.cli import main
from occ4d.configuration.accessors import iter_dataset_configs
from occ4d.configuration.catalogue import list_shipped_configs
from occ4d.configuration.resolver import resolve_config
from occ4d.errors import Occ4dError
from tests.support.small import FREE, generate_drive, write_config, write_root

TOOLS = Path(__file__).parents[2] / "tools"


def run_occ4d(*arguments):
    assert main(list(map(str, arguments))) == 0


def read(path):
    return json.loads(Path(path).read_text())


@pytest.fixture(scope="module")
def run(tmp_path_factory, config):
    """A work dir after four epochs, with its data root in `root`."""
    directory = tmp_path_factory.mktemp("run")
    write_root(
        directory / "root", train={"a": generate_drive(12, 1)}, val={"b": generate_drive(12, 2)}
    )
    options = ["--cfg-options", "train_cfg.max_epochs=4"]
    run_occ4d("train", config, "--data-root", directory / "root", "--work-dir", directory, *options)
    return directory


def test_training_logs_validates_and_keeps_checkpoints(run):
    assert sorted(p.name for p in run.glob("epoch_*")) == [f"epoch_{n}.pth" for n in (2, 3, 4)]
    assert len(list(run.glob("best_strict_mIoU_epoch_*.pth"))) == 1
    log = next(run.glob("*/*.log")).read_text()
    assert re.search("loss_ce: .*loss_lovasz: .*loss_translation: .*loss_rotation: ", log)
    assert len(re.findall(r"Epoch\(val\).*strict/mIoU.*ego/L2", log)) == 4
    assert log.count("deformable attention uses the") == 1
    assert "WARNING - Failed to search registry" not in log


def test_checkpoints_are_versioned_and_hold_only_data(run):
    stamp = torch.load(run / "epoch_4.pth", weights_only=True)["meta"]["occ4d"]
    assert stamp["format_version"] == 1
    assert json.loads(stamp["model"])["encoder"]["type"] == "BEVEncoder"


def test_a_longer_run_in_another_directory_uses_its_schedule_and_preserves_the_first(run, config):
    saved = torch.load(run / "epoch_4.pth")
    saved["message_hub"]["runtime_info"]["best_score"] = -1.0  # so that it is sure to be beaten
    torch.save(saved, "start.pth")
    options = ["--cfg-options", "train_cfg.max_epochs=6", "--work-dir", "longer"]
    run_occ4d("train", config, "--data-root", run / "root", "--resume", "start.pth", *options)
    assert len(list(run.glob("best_*"))) == len(list(Path("longer").glob("best_*"))) == 1
    rate = torch.load("longer/epoch_5.pth")["optimizer"]["param_groups"][0]["lr"]
    assert rate == pytest.approx(1e-3 * (1 + np.cos(np.pi * 5 / 6)) / 2)


def test_a_run_overwrites_nothing_of_anothers(run, config, root, fails):
    train = ["train", config, "--data-root", root, "--work-dir"]
    fails("earlier run's checkpoints", *train, run)
    Path("copies").mkdir()
    shutil.copy(run / "epoch_2.pth", "copies")
    fails("earlier run's checkpoints", *train, "copies")
    fails("earlier run's checkpoints", *train, run, "--resume", "copies/epoch_2.pth")
    shutil.copy(config, "mine.py")
    run_occ4d("train", "mine.py", "--data-root", root, "--work-dir", ".")
    assert Path("mine.py").read_text() == config.read_text()
    test = ["test", config, "copies/epoch_2.pth", "--data-root", root, "--work-dir", run]
    fails("so it is kept", *test, "--out", "copies/epoch_2.pth")
    fails("so it is kept", *test, "--out", "copies")
    trained_with = (run / config.name).read_text()
    run_occ4d(*test)
    assert (run / config.name).read_text() == trained_with
    fails("saved by a test", "train", run / "test" / config.name)


def test_the_result_file(run, config):
    checkpoint = run / "epoch_4.pth"
    run_occ4d(
        "test",
        config,
        checkpoint,
        "--data-root",
        run / "root",
        "--out",
        "new/r.json",
        "--reconstruction",
    )
    result = read("new/r.json")
    assert (result["input"], result["trajectory"]) == ("occupancy", "true")
    assert result["checkpoint"]["file"] == "epoch_4.pth" and not result["data"]["synthetic"]
    assert {"reconstruction", "ego_l2", "per_frame"} <= set(result)
    strict = result["scores"]["strict"]
    assert strict["windows"] == 3 and list(strict["mIoU"]) == ["1s", "2s", "3s", "avg"]
    scalars = next(run.glob("*/vis_data/scalars.json")).read_text().splitlines()
    assert strict["IoU"]["avg"] == pytest.approx(json.loads(scalars[-1])["strict/IoU"])


def test_the_stock_runner_runs_a_config_with_the_same_guards(run, config):
    stock = Config.fromfile(config)
    stock.work_dir = "."
    stock.test_dataloader.dataset.data_root = str(run / "root")
    with pytest.raises(Occ4dError, match="weights are random"):
        Runner.from_cfg(stock).test()
    stock.load_from = str(run / "epoch_4.pth")
    assert Runner.from_cfg(stock).test()["strict/IoU"] > 0
    stock.data_root = "unread"
    with pytest.raises(Occ4dError, match="top-level data_root"):
        Runner.from_cfg(stock).test()


def test_mmdet3ds_registry_builds_occ4d_models(config):
    from mmdet3d.registry import MODELS

    assert (
        type(MODELS.build(dict(resolve_config(config).model, _scope_="occ4d"))).__name__ == "GAST"
    )


def test_forecast_files_and_images(root, tmp_path, fails):
    baseline = write_config(tmp_path / "copy.py", "copy-last")
    common = ["forecast", baseline, "none", "--data-root", root, "--out", "out", "--scene"]
    run_occ4d(*common, "a", "--frame", 5)
    saved = np.load("out/a/a5.npz")["semantics"]
    assert saved.dtype == np.uint8
    np.testing.assert_array_equal(saved, [generate_drive(12, 1)[0][5]] * 6)
    assert Image.open("out/a/a5.gif").n_frames == 10 and Image.open("out/a/a5.png").width > 6 * 32
    assert read("out/manifest.json")["trajectory"] == "predicted"
    run_occ4d(*common, "b", "--cfg-options", "visualizer.size=32")
    assert sorted(path.stem for path in Path("out/b").glob("*.npz")) == sorted(
        f"b{frame}" for frame in range(3, 12)
    )
    # Without a future there is no row of truth.
    assert Image.open("out/b/b6.png").height < Image.open("out/b/b5.png").height - 50
    fails("--frame 3 to 11", *common, "a", "--frame", 2)
    fails("no scene 'c'.*such as a, b", *common, "c")
    common[1] = write_config(tmp_path / "warp.py", "rigid-warp")
    fails("forecasts of another model", *common, "a")


def test_benchmark(run, config):
    options = ["--data-root", run / "root", "--cfg-options", "model.precision=fp32"]
    run_occ4d(
        "benchmark",
        config,
        run / "epoch_4.pth",
        "--train",
        "--repeats",
        1,
        "--out",
        "b.json",
        *options,
    )
    result = read("b.json")
    assert 0 < result["gmac"] < result["gmac_plain"] and result["agreement"] > 0.999
    assert set(result["ms"]) == {"plain", "tuned", "stream"}
    assert set(result["train_ms"]) == set(result["train_peak_mb"]) == {"plain", "tuned"}


def test_damaged_labels_end_in_a_short_error(root, config, tmp_path, fails):
    baseline = ["test", write_config(tmp_path / "copy.py", "copy-last"), "--data-root", root]
    in_a_worker = [*baseline, "--cfg-options", "test_dataloader.num_workers=1"]
    path = root / "gts/b/b7/labels.npz"
    path.write_bytes(path.read_bytes()[:300])
    fails("b7/labels.npz is truncated", *baseline)
    fails("b7/labels.npz is truncated", *in_a_worker)
    np.savez(path, semantics=np.full((24, 16, 8), FREE))
    fails(r"b7/labels.npz contains `semantics` of shape \(24, 16, 8\)", *in_a_worker)
    path.unlink()
    fails("b7/labels.npz is missing", *baseline)
    fails("b7/labels.npz is missing", "train", config, "--data-root", root)
    assert not list(tmp_path.rglob("result.json"))


@pytest.mark.parametrize("command", [["test"], ["forecast", "--scene", "b", "--out", "out"]])
def test_a_wrong_checkpoint_ends_in_a_short_error(command, run, config, fails):
    def check(message, name, checkpoint, *options):
        fails(
            message,
            command[0],
            name,
            checkpoint,
            *command[1:],
            "--data-root",
            run / "root",
            *options,
        )

    good = run / "epoch_4.pth"
    check("needs a checkpoint", config, "none")
    check("absent.pth does not exist", config, "absent.pth")
    check("another config: model.channels is 32 in the checkpoint, but 128 in", "gast", good)
    check(
        "another config: model.type is GAST in the checkpoint, but CopyLast in", "copy-last", good
    )
    check("model.warp.sampling", config, good, "--cfg-options", "model.warp.sampling=nearest")
    check("model.trajectory is true", config, good, "--cfg-options", "model.trajectory=predicted")
    check("is a directory", config, run)
    Path("cut.pth").write_bytes(good.read_bytes()[:5000])
    check("cut.pth is truncated", config, "cut.pth")
    saved = torch.load(good)
    torch.save(saved["state_dict"], "bare.pth")
    check("not written by occ4d", config, "bare.pth")
    saved["meta"]["occ4d"]["format_version"] = 99
    torch.save(saved, "newer.pth")
    check("Upgrade", config, "newer.pth")


def test_fine_tuning_may_change_a_setting_but_not_a_shape(run, config, fails):
    common = ["train", config, "--data-root", run / "root", "--cfg-options"]
    common += [f"load_from={run / 'epoch_4.pth'}", "train_cfg.max_epochs=1"]
    fails("weight decoder", *common, "model.channels=16")
    run_occ4d(*common, "model.warp.sampling=nearest", "--work-dir", "tuned", "--resume")
    assert f"Load checkpoint from {run}" in next(Path("tuned").glob("*/*.log")).read_text()


def test_checkpoints_never_run_code(run, config, fails):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save(dict(meta=Payload()), "pickled.pth")
    fails("could run code", "test", config, "pickled.pth")
    saved = torch.load(run / "epoch_4.pth")
    saved["meta"]["config"] = saved["meta"]["cfg"] = "__import__('os').mkdir('ran')"
    torch.save(saved, "stored.pth")
    run_occ4d("train", config, "--data-root", run / "root", "--resume", "stored.pth")
    assert not Path("ran").exists()


def test_other_mistakes_are_named(config, root, fails):
    fails("Did you mean gast-tiny", "train", "gast_tiny")
    fails("no schedule to train", "train", "copy-last")
    options = ["--data-root", root, "--cfg-options"]
    fails("model.layout.future is 3", "train", config, *options, "model.layout.future=3")
    fails("chanels", "train", config, *options, "model.chanels=3")
    fails("Encodr", "train", config, *options, "model.encoder.type=Encodr")


def test_every_way_to_set_the_data_root():
    Path("mine.py").write_text(
        f"_base_ = [{str(list_shipped_configs()['gast'])!r}]\n"
        "data_root = 'top'\nval_dataloader = dict(dataset=dict(data_root='own'))"
    )
    for config, expected in [
        (resolve_config("mine.py"), ["top", "own", "top"]),
        (resolve_config("mine.py", {"data_root": "option"}), ["option"] * 3),
        (resolve_config("mine.py", data_root="flag"), ["flag"] * 3),
    ]:
        assert [dataset.data_root for dataset in iter_dataset_configs(config)] == expected


def test_list(capsys):
    run_occ4d("list")
    assert "configs/gast/gast_4xb2-30e_occ3d-nus.py" in capsys.readouterr().out


def test_doctor(capsys):
    run_occ4d("doctor")
    assert re.search(
        r"mmdet3d +1\.4.*attention +\w+ kernel.*forecast +runs", capsys.readouterr().out, re.S
    )


def test_help_does_not_load_torch():
    code = "import sys, occ4d.cli as c; c.build_parser(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_demo_from_nothing_to_a_table_and_an_animation(capsys):
    small = ["demo.world.train_scenes=1", "demo.world.val_scenes=1", "demo.world.frames=13"]
    small += ["demo.scene=demo-val-0000"]
    run_occ4d("demo", "--cfg-options", *small, "demo.frame=3", "train_cfg.max_iters=3")
    report = capsys.readouterr().out
    assert "(synthetic), split val: 2 windows" in report and "rigid-warp" in report
    assert Image.open(re.search("Animation: (.*)", report)[1]).n_frames == 10
    for name in ("gast-demo", "copy-last"):
        result = read(f"work_dirs/demo/gast/{name}.json")
        assert result["data"]["synthetic"] and result["scores"]["strict"]["windows"] == 2


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(script, *arguments, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = dict(PORT=find_free_port(), PATH=path, CUDA_VISIBLE_DEVICES="") | variables
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.Popen([TOOLS / script, *map(str, arguments)], env=environment)


def launch(script, *arguments):
    assert start(script, *arguments).wait(900) == 0


def test_two_processes_train_and_count_each_window_once(config, root):
    common = ["--data-root", root, "--work-dir", "two", "--cfg-options", "model.precision=fp32"]
    # Starved, a thread of gloo's outlives the run and aborts the process unless it is joined.
    hook = "custom_hooks = [dict(type='tests.support.starved_gloo.StarveGlooHook')]"
    Path("starved.py").write_text(f"{config.read_text()}\n{hook * (sys.platform == 'linux')}")
    launch("dist_train.sh", "starved.py", 2, *common)
    launch("dist_test.sh", config, "two/epoch_2.pth", 2, "--out", "two.json", *common)
    run_occ4d("test", config, "two/epoch_2.pth", "--out", "one.json", *common)
    one, two = (read(name)["scores"]["strict"] for name in ("one.json", "two.json"))
    assert two["windows"] == 3 and two["IoU"] == pytest.approx(one["IoU"], abs=0.05)


def test_a_test_prints_little_and_logs_its_config(run, capsys):
    run_occ4d("test", run / "epoch_4.pth", "--work-dir", "tested")
    output = capsys.readouterr()
    assert len((output.out + output.err).splitlines()) <= 30
    result = Path(output.out.rpartition("Result: ")[2].strip())
    assert read(result)["method"] == "small" and read(result)["scores"]["strict"]["windows"] == 3
    assert "test_dataloader = dict(" in next(result.parent.glob("*.log")).read_text()


@pytest.mark.parametrize(
    "text",
    [
        "test_dataloader = __import__('os').mkdir('ran')",
        "test_dataloader = dict(dataset=dict(type='os.mkdir', path='ran')); test_evaluator = []",
    ],
)
def test_a_checkpoints_stored_config_runs_no_code(text, run, fails):
    checkpoint = torch.load(run / "epoch_4.pth")
    checkpoint["meta"]["cfg"] = text
    torch.save(checkpoint, "edited.pth")
    fails("Give its config", "test", "edited.pth")
    assert not Path("ran").exists()
