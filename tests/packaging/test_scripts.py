"""The command lines that the launch scripts make, seen by a stand-in for `srun` and `python`."""

import os
import subprocess
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / "tools"


@pytest.fixture
def run(tmp_path):
    for name in ("srun", "python"):
        (tmp_path / name).write_text('#!/bin/sh\nprintf "%s\\n" "$PYTHONPATH" "$@"\n')
        (tmp_path / name).chmod(0o755)

    def run(script, *arguments, **variables):
        variables |= dict(PATH=f"{tmp_path}:{os.environ['PATH']}", PYTHONPATH="own")
        command = [TOOLS / script, *arguments]
        path, *words = subprocess.check_output(command, env=variables, text=True).splitlines()
        assert path == f"{TOOLS}/..:own"
        return words

    return run


def test_slurm_train_has_mmdetection3ds_defaults(run):
    assert run("slurm_train.sh", "big", "my job", "a b.py", "my run", "--amp") == [
        *("--partition=big", "--job-name=my job", "--gres=gpu:8", "--ntasks-per-node=8"),
        *("--ntasks=8", "--cpus-per-task=5", "--kill-on-bad-exit=1", "python", "-u"),
        *(f"{TOOLS}/train.py", "a b.py", "--work-dir", "my run", "--amp", "--launcher", "slurm"),
    ]


def test_slurm_test_may_ask_for_no_gpu(run):
    variables = dict(GPUS="2", GPUS_PER_NODE="0", CPUS_PER_TASK="1", SRUN_ARGS="--time=5 -N1")
    assert run("slurm_test.sh", "cpu", "job", "gast", "last.pth", "--out", "a b", **variables) == [
        *("--partition=cpu", "--job-name=job", "--ntasks=2", "--cpus-per-task=1"),
        *("--kill-on-bad-exit=1", "--time=5", "-N1", "python", "-u", f"{TOOLS}/test.py"),
        *("gast", "last.pth", "--out", "a b", "--launcher", "slurm"),
    ]


def test_dist_test_runs_the_active_python_on_several_nodes(run):
    variables = dict(NNODES="2", NODE_RANK="1", MASTER_ADDR="head", PORT="1234")
    assert run("dist_test.sh", "gast", "last.pth", "4", "--out", "a b", **variables) == [
        *("-m", "torch.distributed.run", "--nnodes=2", "--node_rank=1", "--nproc_per_node=4"),
        *("--master_addr=head", "--master_port=1234", f"{TOOLS}/test.py", "gast", "last.pth"),
        *("--out", "a b", "--launcher", "pytorch"),
    ]


@pytest.mark.parametrize("script", ["slurm_train.sh", "slurm_test.sh"])
def test_a_missing_argument_starts_no_job(run, script, capfd):
    with pytest.raises(subprocess.CalledProcessError):
        run(script, "big", "job", "gast")
    assert "usage:" in capfd.readouterr().err
