"""Starting a `Runner`, on GPUs or on CPUs."""

import atexit
import gc
import os
import subprocess
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import all_reduce, init_dist
from mmengine.model import is_model_wrapper
from mmengine.registry import MODEL_WRAPPERS

from occ4d.configuration.resolver import resolve_runner_config
from occ4d.engine.runner import Runner
from occ4d.engine.workers import apply_start_method
from occ4d.errors import Occ4dError

# Each launcher's command, and its names for RANK, WORLD_SIZE and LOCAL_RANK.
_LAUNCHERS = dict(
    pytorch=("tools/dist_train.sh or torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK"),
    slurm=("tools/slurm_train.sh or srun", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
    mpi=("mpirun", *(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK"))),
)


@MODEL_WRAPPERS.register_module()  # the runner looks wrappers up in the root registry only
class NoWrapper:
    """Returns the model unwrapped. Testing needs no synchronisation, and DDP rejects a baseline."""

    def __new__(cls, module: torch.nn.Module) -> torch.nn.Module:  # type: ignore[misc]
        return module


def init_distributed(config: Config) -> None:
    """Initialise the process group for the config's `launcher`. A runner then reuses it."""
    launcher = config.get("launcher", "none")
    if launcher == "none" or torch.distributed.is_initialized():
        return
    command, *variables = _LAUNCHERS[launcher]
    if missing_variables := [name for name in variables if name not in os.environ]:
        raise Occ4dError(
            f"--launcher {launcher} needs {missing_variables[0]}. Start it with {command}."
        )
    rank, world_size, os.environ["LOCAL_RANK"] = (os.environ[name] for name in variables)
    options = config.get("env_cfg", {}).get("dist_cfg", {})
    if torch.cuda.is_available():
        init_dist(launcher, **options)
        return
    # mmengine's launchers all assume CUDA.
    if launcher == "slurm" and "MASTER_ADDR" not in os.environ:
        nodes = ["scontrol", "show", "hostnames", os.environ["SLURM_NODELIST"]]
        os.environ["MASTER_ADDR"] = subprocess.check_output(nodes, text=True).split()[0]
    os.environ.setdefault("MASTER_PORT", str(options.get("port", 29500)))
    torch.distributed.init_process_group("gloo", rank=int(rank), world_size=int(world_size))
    atexit.register(_stop_gloo)


def is_true_on_any_rank(flag: bool) -> bool:
    """Return whether `flag` is True on any rank. A collective operation: all ranks must call it."""
    true_count = torch.tensor(float(flag))
    all_reduce(true_count)
    return bool(true_count)


def build_runner(config: Config) -> Runner:
    apply_start_method(config)  # the fork server's imports overlap with building the runner
    init_distributed(config)
    return Runner.from_cfg(resolve_runner_config(config))


def _stop_gloo() -> None:
    """Join gloo's threads. One that frees a tensor while Python shuts down aborts the process."""
    # The runner is a cycle, and its DDP wrapper refers to the group. That reference must not be the
    # last: DDP's destructor would join the threads while it holds the GIL, which they may need.
    gc.collect()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def get_model(runner: Runner) -> Any:
    """Return the runner's model without its distributed wrapper."""
    return runner.model.module if is_model_wrapper(runner.model) else runner.model
