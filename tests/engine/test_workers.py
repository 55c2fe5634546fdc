"""Data loader workers: their start, their results, and their exit."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import cv2
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from occ4d.configuration.resolver import resolve_config
from occ4d.engine.saving import find_last_checkpoint
from occ4d.engine.workers import configure_workers
from tests.engine.test_resilience import BY_EPOCH, assert_same_end, run

TIMEOUT = 120  # seconds
WORKERS = {
    f"{stage}_dataloader.{key}": value
    for stage in ("train", "val")
    for key, value in dict(num_workers=2, persistent_workers=True).items()
}
OCC4D_TRAIN = [Path(__file__).parents[2] / "tools/train.py", "run.py"]
STOCK_RUNNER_SCRIPT = """
from mmengine.config import Config
from mmengine.runner import Runner

if __name__ == "__main__":
    Runner.from_cfg(Config.fromfile("run.py")).train()
"""


@contextmanager
def start_training(arguments, config, root, epoch_count, workers=WORKERS, work_dir="actual"):
    """Train in a new process group, whose standard error goes to stderr.txt."""
    options = BY_EPOCH | workers | {"train_cfg.max_epochs": epoch_count}
    config = resolve_config(config, options, root, work_dir=work_dir)
    config.custom_imports.imports.append("tests.support.data_errors")
    config.train_dataloader.dataset.pipeline.insert(0, dict(type="StartThreadInWorker"))
    config.dump("run.py")
    with Path("stderr.txt").open("w") as stderr:
        process = subprocess.Popen(
            [sys.executable, "-W", "always::DeprecationWarning", *arguments],
            env=os.environ
            | dict(PYTHONPATH=str(Path(__file__).parents[2])),  # for tests.support.data_errors
            stderr=stderr,
            process_group=0,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, Path("stderr.txt").read_text()
        time.sleep(0.05)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    "arguments", [OCC4D_TRAIN, ["scripts/train.py"]], ids=["command", "stock runner"]
)
def test_training_with_workers_exits_with_the_same_weights(arguments, config, root):
    Path("scripts").mkdir()
    Path("scripts/train.py").write_text(STOCK_RUNNER_SCRIPT)
    Path("socket.py").write_text("raise SystemExit('the working directory is on sys.path')")
    # A Numba kernel rounds differently in the process that compiles it, so both runs load it.
    run(config, root, "fill_kernel_cache", BY_EPOCH)
    with start_training(arguments, config, root, 2, workers={}, work_dir="expected") as process:
        assert process.wait(TIMEOUT) == 0
    with start_training(arguments, config, root, epoch_count=2) as process:
        assert process.wait(TIMEOUT) == 0
    stderr = Path("stderr.txt").read_text()
    assert "multi-threaded" not in stderr and "Traceback" not in stderr
    assert_same_end("expected", "actual")


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name)
def test_no_process_outlives_a_terminated_run(signal_number, config, root):
    with start_training(OCC4D_TRAIN, config, root, epoch_count=1000) as process:
        # After the first validation, both loaders have workers.
        wait_until(lambda: process.poll() is not None or list(Path("actual").glob("best_*")))
        descendants = psutil.Process(process.pid).children(recursive=True)
        assert len(descendants) >= 5  # the fork server and four workers
        if signal_number == signal.SIGTERM:
            for descendant in descendants:  # as Slurm does
                descendant.terminate()
            time.sleep(0.5)
            assert all(map(is_running, descendants))
        process.send_signal(signal_number)
        status = process.wait(TIMEOUT)
        wait_until(lambda: not any(map(is_running, descendants)))
    if signal_number == signal.SIGTERM:
        assert status == 143 and find_last_checkpoint("actual").endswith("interrupted.pth")


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_an_unpicklable_transform_ends_in_a_short_error(config, root, fails, quick_runner):
    overrides = (
        "train_dataloader.num_workers=1",
        "train_dataloader.dataset.pipeline.1.type=StoreLambda",
    )
    arguments = "train", config, "--data-root", root, "--cfg-options", *overrides
    fails("StoreLambda.*num_workers=0", *arguments)


def set_seed(worker_id):
    torch.manual_seed(worker_id)


def get_worker_state(_):
    return cv2.getNumThreads(), torch.initial_seed()


def test_a_worker_has_the_opencv_thread_count_and_runs_its_init_function(monkeypatch):
    monkeypatch.setattr(cv2, "getNumThreads", lambda: 3)
    loader = DataLoader(
        range(2),
        num_workers=2,
        collate_fn=get_worker_state,
        worker_init_fn=set_seed,
        multiprocessing_context="forkserver",
    )
    initialiser = configure_workers(loader).worker_init_fn
    assert configure_workers(loader).worker_init_fn is initialiser
    assert list(loader) == [(3, 0), (3, 1)]
