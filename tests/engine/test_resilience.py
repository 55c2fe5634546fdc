"""Runs that are stopped, starved or misconfigured. `tests/cluster` does it to real processes."""

import os
import resource
import shutil
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.runner import Runner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tests.support.data_errors  # noqa: F401
from occ4d.commands.train import train
from occ4d.configuration.resolver import resolve_config
from occ4d.engine.saving import find_last_checkpoint
from occ4d.errors import Occ4dError
from tests.commands.test_commands import run_occ4d
from tests.support.small_cameras import get_small_camera_overrides

pytestmark = pytest.mark.usefixtures("quick_runner")
STEPS = ["LoadOccupancy", "NoteLoads", "RandomMirror", "PackOccupancyInputs"]
BY_EPOCH = {  # three iterations an epoch, with dropout, mirroring and drawn frames
    "train_dataloader.batch_size": 1,
    "train_dataloader.dataset.pipeline": [dict(type=step) for step in STEPS],
    "val_dataloader.dataset.indices": 2,
    "model.supervised_frames": (1, 1),
}
BY_ITERATION = BY_EPOCH | {
    "train_cfg": dict(_delete_=True, by_epoch=False, max_iters=6, val_interval=3),
    "default_hooks.checkpoint": dict(by_epoch=False, interval=3),
}


def run(config, root, work_dir, options, *hooks, resume=False):
    config = resolve_config(
        config, options | dict(custom_hooks=list(hooks)), root, work_dir=work_dir
    )
    config.resume = resume
    return train(config)


def run_until_sigterm(*arguments, **options):
    with pytest.raises(SystemExit, match="143"):
        run(*arguments, **options)


def assert_same_end(first, second):
    ends = [torch.load(find_last_checkpoint(work_dir)) for work_dir in (first, second)]
    for part in lambda end: end["state_dict"], lambda end: end["optimizer"]["state"]:
        torch.testing.assert_close(*map(part, ends), rtol=0, atol=0)
    names = [
        sorted(path.name for path in Path(work_dir).glob("*.pth")) for work_dir in (first, second)
    ]
    assert names[0] == names[1]


@pytest.mark.parametrize("options", [BY_EPOCH, BY_ITERATION], ids=["epochs", "iterations"])
def test_a_run_stopped_by_sigterm_ends_as_an_uninterrupted_one(options, config, root):
    run(config, root, "whole", options)
    loads = Path("loads.txt").read_text()
    Path("loads.txt").unlink()
    run_until_sigterm(config, root, "parts", options, dict(type="Terminate", at=2))
    assert find_last_checkpoint("parts") == "parts/interrupted.pth"
    in_validation = dict(type="Terminate", at=3, validating=True)
    run_until_sigterm(config, root, "parts", options, in_validation, resume=True)
    assert not list(Path("parts").glob("best_*"))  # half a validation counts for nothing
    run_until_sigterm(config, root, "parts", options, dict(type="Terminate", at=4), resume=True)
    assert list(Path("parts").glob("best_*"))
    run(config, root, "parts", options, resume=True)
    assert_same_end("whole", "parts")
    assert Path("loads.txt").read_text() == loads  # and no window was loaded to be skipped


def test_a_checkpoint_in_the_middle_of_an_update_keeps_its_gradients(config, root):
    options = BY_EPOCH | {"optim_wrapper.accumulative_counts": 2}
    run(config, root, "whole", options)
    shutil.copytree("whole", "parts", ignore=shutil.ignore_patterns("*_2.pth", "last_*"))
    Path("parts/.epoch_2.4711.pth").write_text("what a killed save leaves")
    run(config, root, "parts", options, resume=True)
    assert_same_end("whole", "parts")


def test_lightrocc_resumes_its_teacher_forcing(camera_world):
    options = get_small_camera_overrides("lightrocc-tiny") | {
        "train_cfg.max_iters": 4,
        "val_cfg": None,
    }
    options |= dict(val_dataloader=None, val_evaluator=None)
    options = {k: v for k, v in options.items() if not k.startswith("val_dataloader.")}
    options["default_hooks.teacher_forcing"] = dict(interval=1, chances=(1, 1, 0, 1))
    run("lightrocc-tiny", camera_world, "whole", options)
    run_until_sigterm(
        "lightrocc-tiny", camera_world, "parts", options, dict(type="Terminate", at=2)
    )
    run("lightrocc-tiny", camera_world, "parts", options, resume=True)
    assert_same_end("whole", "parts")


def test_another_batch_size_resumes_at_the_same_fraction_of_the_epoch(config, root):
    run_until_sigterm(config, root, "run", BY_EPOCH, dict(type="Terminate", at=5))
    runner = run(config, root, "run", BY_EPOCH | {"train_dataloader.batch_size": 2}, resume=True)
    assert runner.iter == 4 and len(Path("loads.txt").read_text().split()) == 5 + 1


def test_a_validation_that_beats_itself_keeps_the_best_file_and_the_seed_is_restored(config, root):
    run(config, root, "run", BY_EPOCH | {"train_cfg.max_epochs": 1})
    saved = torch.load("run/epoch_1.pth")
    saved["message_hub"]["runtime_info"]["best_score"] = -1.0
    torch.save(saved, "run/epoch_1.pth")
    options = BY_EPOCH | {"train_cfg.max_epochs": 1, "randomness.seed": 5}
    ema = dict(type="EMAHook", momentum=0.01, strict_load=False)  # it passes its keywords on
    resolve_config(config, dict(custom_hooks=[ema]))
    assert run(config, root, "run", options, resume=True).train_dataloader.sampler.seed == 1
    assert len(list(Path("run").glob("best_*"))) == 1


def test_a_full_disk_leaves_the_last_checkpoint(config, root):
    options = BY_EPOCH | {"default_hooks.checkpoint.max_keep_ckpts": 1}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(Occ4dError, match=r"Can't write .*epoch_2.pth.*--resume"):
            run(config, root, "run", options, dict(type="FillDisk", at=4))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert torch.load(find_last_checkpoint("run"))["meta"]["epoch"] == 1
    assert not list(Path("run").glob(".*"))


def test_the_second_of_two_runs_in_one_directory_stops(config, root):
    from occ4d.engine.launch import build_runner

    second = build_runner(resolve_config(config, BY_EPOCH, root, work_dir="run"))
    rival = torch.nn.Module()
    second.model.register_forward_hook(lambda *_: torch.save(rival.state_dict(), "run/epoch_1.pth"))
    with pytest.raises(Occ4dError, match="earlier run's checkpoints"):
        second.train()
    assert not torch.load("run/epoch_1.pth")


@pytest.mark.parametrize(("backward", "what"), [(False, "The loss"), (True, "A gradient")])
def test_an_update_that_is_not_finite_is_skipped_and_named(backward, what, config, root):
    options = BY_ITERATION | {"default_hooks.checkpoint.interval": 1, "train_cfg.max_iters": 3}
    runner = run(config, root, "run", options, dict(type="Poison", at=[2], backward=backward))
    first, second, third = (torch.load(f"run/iter_{step}.pth") for step in (1, 2, 3))
    torch.testing.assert_close(first["state_dict"], second["state_dict"], rtol=0, atol=0)
    assert torch.tensor(third["message_hub"]["log_scalars"]["train/loss"][0]).isfinite().all()
    assert not all(map(torch.equal, second["state_dict"].values(), third["state_dict"].values()))
    window = Path("loads.txt").read_text().split()[1]
    log = next(Path(runner.log_dir).glob("*.log")).read_text()
    assert f"{what} is not finite at iteration 2, on a/{window}" in log


def test_batchnorm_forgets_a_bad_step_and_a_run_of_them_stops(camera_world):
    options = get_small_camera_overrides("lightrocc-tiny") | {"train_cfg.patience": 1}
    options["default_hooks.checkpoint.interval"] = 1
    poison = dict(type="Poison", at=[2, 3], layer="BatchNorm2d")
    with pytest.raises(Occ4dError, match=r"iteration 3, on demo-train-0000/\w+. That makes 2 in a"):
        run("lightrocc-tiny", camera_world, "run", options, poison)
    weights = (torch.load(f"run/iter_{step}.pth")["state_dict"] for step in (1, 2))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_weights_that_are_not_finite_are_never_saved(config, root):
    options = BY_ITERATION | {"default_hooks.checkpoint.interval": 1}
    with pytest.raises(Occ4dError, match="weights are not finite"):
        run(config, root, "run", options | {"optim_wrapper.optimizer.lr": float("inf")})
    assert not list(Path("run").glob("*.pth"))


def test_the_stock_runner_rejects_a_checkpoint_that_would_run_code(config, root):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    stock = Config.fromfile(config)
    stock.test_dataloader.dataset.data_root = str(root)
    for zipped in True, False:
        torch.save(dict(meta=Payload()), "bad.pth", _use_new_zipfile_serialization=zipped)
        stock.update(work_dir=".", load_from="bad.pth")
        with pytest.raises(Occ4dError, match=r"bad\.pth"):
            Runner.from_cfg(stock).test()
    assert not Path("ran").exists()


def test_accumulation_counts_in_the_scaled_rate_and_tensorboard_gets_the_curves(config, root):
    options = [
        "optim_wrapper.accumulative_counts=2",
        "param_scheduler=None",
        "train_cfg.max_epochs=1",
    ]
    board = (
        "visualizer = dict(type='Visualizer', vis_backends=[dict(type='TensorboardVisBackend')])"
    )
    Path("board.py").write_text(f"{config.read_text()}\n{board}")
    flags = ["--auto-scale-lr", "--sync_bn", "torch", "--work-dir", "run", "--data-root", root]
    run_occ4d("train", "board.py", *flags, "--cfg-options", *options)
    events = EventAccumulator(str(next(Path("run").glob("*/vis_data")))).Reload()
    assert events.Scalars("lr")[0].value == pytest.approx(1e-3 * 2 * 2 / 8)
    assert events.Scalars("strict/mIoU")


@pytest.mark.parametrize(
    ("name", "wrong", "right"),
    [
        ("gast", "model.chanels", "model.channels"),
        ("gast", "model.encoder.width", "model.encoder.widths"),
        ("gast", "model.precison", "model.precision"),
        ("gast", "model.layout.grid.voxelsize", "model.layout.grid.voxel_size"),
        ("gast", "layout.future", "model.layout.future"),
        ("gast", "max_epochs", "train_cfg.max_epochs"),
        ("gast", "train_cfg.max_epoch", "train_cfg.max_epochs"),
        ("gast", "train_dataloader.batchsize", "train_dataloader.batch_size"),
        ("gast", "val_dataloader.dataset.splt", "val_dataloader.dataset.split"),
        ("gast", "val_dataloader.dataset.metainfo.grd", "val_dataloader.dataset.metainfo.grid"),
        ("gast", "optim_wrapper.optimizer.weightdecay", "optim_wrapper.optimizer.weight_decay"),
        ("gast", "optim_wrapper.accumulative_count", "optim_wrapper.accumulative_counts"),
        ("gast", "param_scheduler.1.etamin", "param_scheduler.1.eta_min"),
        ("gast", "default_hooks.checkpoint.intervall", "default_hooks.checkpoint.interval"),
        ("gast", "default_hooks.checkpoints.interval", "default_hooks.checkpoint"),
        ("gast", "randomness.sead", "randomness.seed"),
        ("gast", "auto_scale_lr.enabled", "auto_scale_lr.enable"),
        ("gast", "env_cfg.cudnn_bench", "env_cfg.cudnn_benchmark"),
        ("gast", "test_evaluator.protocol", "test_evaluator.protocols"),
        (
            "gast",
            "optim_wrapper.paramwise_cfg.custom_keys.a.lr_mul",
            "paramwise_cfg.custom_keys.a.lr_mult",
        ),
        ("lightrocc", "labels.sorce", "train_dataloader.dataset.labels.source"),
        ("lightrocc", "optim_wrapper.clip_grad.maxnorm", "optim_wrapper.clip_grad.max_norm"),
    ],
)
def test_a_key_that_nothing_would_read_gets_a_suggestion(name, wrong, right):
    with pytest.raises(Occ4dError, match=rf"Unknown config key .* Did you mean \S*{right[5:]}\?"):
        resolve_config(name, {wrong: 1})


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--ceph"], "--ceph has no meaning here: occ4d reads local files"),
        (["--tta"], "no protocol allows"),
        (["--task", "lidar_det"], "the config says what is drawn"),
        (["--show"], "opens no window"),
        (["--score-thr", "0.3"], "model.min_confidence"),
        (["--launcher", "slurm"], "needs SLURM_PROCID. Start it with tools/slurm_train.sh"),
    ],
)
def test_a_flag_without_meaning_is_rejected_with_the_reason(flags, reason, fails, monkeypatch):
    monkeypatch.delenv("SLURM_PROCID", raising=False)
    fails(reason, "test", "copy-last", "none", *flags)
