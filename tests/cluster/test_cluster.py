"""Real processes, signals and disks. Too slow for `make test`: run `pytest tests/cluster -s`."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from occ4d.commands.test import evaluate
from occ4d.commands.train import train
from occ4d.configuration.catalogue import list_shipped_configs
from occ4d.configuration.resolver import resolve_config
from occ4d.engine.hooks import SetupCheckHook
from occ4d.engine.saving import find_last_checkpoint
from occ4d.synthetic import write_world
from tests.commands.test_commands import TOOLS, find_free_port, launch, read, run_occ4d, start
from tests.configuration.test_configs import build_one_step_config, grids  # noqa: F401
from tests.engine.test_resilience import BY_EPOCH, assert_same_end
from tests.support.small import generate_drive, write_config, write_root
from tests.support.small_cameras import get_small_camera_overrides

KILLS = 20


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def save_config(config, name, *hooks):
    config.custom_imports.imports.append("tests.support.data_errors")
    config.custom_hooks = list(hooks)
    config.dump(name)
    return name


def read_logs(work_dir):
    return "".join(path.read_text() for path in sorted(Path(work_dir).glob("*/*.log")))


def test_every_config_trains_on_two_processes(grids, camera_world):  # noqa: F811
    """One launch runs `train` for each, and the first rank's camera windows hold no object."""
    names = [name for name in list_shipped_configs() if "train_cfg" in resolve_config(name)]
    for name in names:
        config = build_one_step_config(name, grids, camera_world, ranks=2)
        length = "max_epochs" if "max_epochs" in config.train_cfg else "max_iters"
        config.train_cfg[length] = 2  # an unused weight shows in the second step
        config.update(work_dir=name, val_cfg=None, val_dataloader=None, val_evaluator=None)
        if "labels" in config.train_dataloader.dataset:
            config.train_dataloader.dataset.pipeline.insert(-1, dict(type="RemoveObjects"))
        assert not config.get("find_unused_parameters")
        save_config(config, f"{name}.py")
    script = os.path.relpath(Path(__file__).with_name("train_each.py"), TOOLS)
    launch("torchrun.sh", 2, script, *(f"{name}.py" for name in names))
    assert all(torch.load(find_last_checkpoint(name))["meta"]["iter"] == 2 for name in names)
    print(f"\n{len(names)} configs trained on two processes")


def test_two_nodes_equal_two_processes_and_skip_a_bad_step_together(config, root):
    name = save_config(
        resolve_config(config, BY_EPOCH, root), "run.py", dict(type="Poison", at=[2])
    )
    launch("dist_train.sh", name, 2, "--work-dir", "one-node")
    port = find_free_port()
    nodes = [
        start("dist_train.sh", name, 1, "--work-dir", "two-nodes", NNODES=2, NODE_RANK=n, PORT=port)
        for n in (0, 1)
    ]
    assert [node.wait(240) for node in nodes] == [0, 0]
    assert_same_end("one-node", "two-nodes")
    assert "The loss is not finite at iteration 2, on a/" in read_logs("two-nodes")


def test_sigterm_to_every_process_saves_and_the_run_ends_the_same(config, root):
    options = BY_EPOCH | {"train_cfg.max_epochs": 8, "train_dataloader.num_workers": 1}
    name = save_config(resolve_config(config, options, root), "run.py")
    launch("dist_train.sh", name, 2, "--work-dir", "whole")
    job = start("dist_train.sh", name, 2, "--work-dir", "parts")
    while not Path("parts/epoch_2.pth").exists():
        assert job.poll() is None
        time.sleep(0.01)
    for process in psutil.Process(job.pid).children(recursive=True):  # as Slurm does
        process.terminate()
    assert job.wait(60) != 0 and "Stopped by SIGTERM" in read_logs("parts")
    launch("dist_train.sh", name, 2, "--work-dir", "parts", "--resume")
    assert_same_end("whole", "parts")


def test_twenty_kills_change_no_bit(config, root, monkeypatch):
    monkeypatch.setenv(
        "PYTHONPATH", str(TOOLS.parent), prepend=os.pathsep
    )  # for tests.support.data_errors
    options = BY_EPOCH | {"train_cfg.max_epochs": 30, "optim_wrapper.accumulative_counts": 2}
    options["default_hooks.checkpoint"] = dict(by_epoch=False, interval=1, max_keep_ckpts=1)
    name = save_config(resolve_config(config, options, root), "run.py")
    command = [sys.executable, "-m", "occ4d", "train", name, "--resume", "--work-dir"]
    subprocess.run([*command, "whole"], check=True, stdout=subprocess.DEVNULL)
    rng, in_a_save, reached = random.Random(0), 0, []
    for kill in range(KILLS):
        earlier, loads = set(Path("parts").glob(".*.pth")), Path("loads.txt").stat().st_size
        loads += 3 * rng.randint(1, 5)  # each window that is loaded adds three bytes
        job = subprocess.Popen([*command, "parts"], stdout=subprocess.DEVNULL)
        while Path("loads.txt").stat().st_size < loads and job.poll() is None:
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.4))
        while kill % 2 and not set(Path("parts").glob(".*.pth")) - earlier and job.poll() is None:
            pass
        job.kill()
        assert job.wait() == -signal.SIGKILL
        in_a_save += bool(set(Path("parts").glob(".*.pth")) - earlier)
        reached.append((last := find_last_checkpoint("parts")) and torch.load(last)["meta"]["iter"])
    subprocess.run([*command, "parts"], check=True, stdout=subprocess.DEVNULL)
    print(f"\n{in_a_save} of {KILLS} kills fell in a save; they left iterations {reached}")
    assert in_a_save >= 3
    assert_same_end("whole", "parts")


def test_a_disk_that_really_fills(config, root, fails):
    Path("disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", "disk"]).returncode:
        pytest.skip("a small disk can't be mounted here")
    try:
        command = ["train", config, "--data-root", root, "--work-dir", "disk", "--resume"]
        command += ["--cfg-options", "default_hooks.checkpoint.max_keep_ckpts=1"]
        run_occ4d(*command, "train_cfg.max_epochs=1")
        original_bytes = Path("disk/epoch_1.pth").read_bytes()
        Path("disk/ballast").write_bytes(
            bytes(shutil.disk_usage("disk").free - len(original_bytes) // 2)
        )
        fails("No space left on device", *command)
        assert Path(find_last_checkpoint("disk")).read_bytes() == original_bytes
        Path("disk/ballast").unlink()
        run_occ4d(*command)
    finally:
        subprocess.run(["umount", "--lazy", "disk"], check=True)


@pytest.mark.parametrize("name", ["rigid-warp", "gast", "static-boxes", "lightrocc-tiny"])
def test_one_two_and_three_processes_score_the_same(name, tmp_path_factory):
    if name in ("rigid-warp", "gast"):
        val = {"b": generate_drive(13, 2), "c": generate_drive(12, 3)}
        root = write_root(Path("root"), train={"a": generate_drive(12, 1)}, val=val)
        config = resolve_config(write_config(Path("small.py"), name), data_root=root)
    else:
        root = tmp_path_factory.getbasetemp() / "seven-windows"
        write_world(root, train_scenes=1, val_scenes=1, frames=13, parts=["cameras"])
        learns = name != "static-boxes"
        config = resolve_config(
            name,
            get_small_camera_overrides(name) | {"train_cfg.max_iters": 30} if learns else {},
            root,
        )
    config.model.precision = "fp32"
    checkpoint = "train_cfg" in config and find_last_checkpoint(train(config).work_dir)
    config.dump("run.py")
    for ranks in 1, 2, 3:
        launch("dist_test.sh", "run.py", checkpoint or "none", ranks, "--out", f"{ranks}.json")
    one, two, three = (read(f"{ranks}.json")["scores"] for ranks in (1, 2, 3))
    assert next(iter(one.values()))["windows"] == 7 and one == two == three


class Memory:
    def __init__(self):
        self.megabytes = []

    def record_memory(self, *_, **__):
        self.megabytes.append(psutil.Process().memory_info().rss / 1e6)

    def compute_growth(self):
        """From the second fifth of the run to the last."""
        assert len(self.megabytes) >= 1000
        return max(self.megabytes[-200:]) - max(self.megabytes[200:400])


@pytest.mark.parametrize("name", ["gast", "lightrocc-tiny"])
def test_memory_is_flat(name, config, camera_world):
    if name == "gast":
        root = write_root(
            Path("root"), train={"a": generate_drive(1009, 1)}, val={"b": generate_drive(1009, 2)}
        )
        run = resolve_config(
            config, {"train_dataloader.batch_size": 1, "train_cfg.max_epochs": 1}, root
        )
    else:
        run = resolve_config(
            name, get_small_camera_overrides(name) | {"train_cfg.max_iters": 1000}, camera_world
        )
        run.test_dataloader.dataset.indices = [0, 1] * 500
    run.update(val_cfg=None, val_dataloader=None, val_evaluator=None, log_level="WARNING")
    run.default_hooks.checkpoint.save_best = None
    for stage in "training", "testing":
        memory = Memory()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(SetupCheckHook, "_after_iter", staticmethod(memory.record_memory))
            train(run) if stage == "training" else evaluate(run, find_last_checkpoint(run.work_dir))
        print(f"\n{name}, {stage}: {memory.compute_growth():+.1f} MB of {memory.megabytes[-1]:.0f}")
        assert memory.compute_growth() < 0.02 * memory.megabytes[-1]
