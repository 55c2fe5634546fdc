"""Workarounds for OpenMMLab and PyTorch releases that predate the Python and torch they run on.

`import occ4d` registers them. Each is applied when its target module is imported, so they also
cover mmengine's own `Config` and `Runner`, and every worker process. Each comment names the
upstream release that makes the workaround unnecessary. Conflicts between dependency bounds are
resolved at install time, in pyproject.toml.
"""

import os
import pkgutil
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from wrapt import when_imported, wrap_function_wrapper

# Python 3.12 deprecated it, and 3.14 removed it. Unnecessary with the first mmengine after
# 0.11.0rc3 and the first mmcv after 2.2.0 that stop calling it; neither exists yet.
vars(pkgutil)["find_loader"] = lambda name: getattr(find_spec(name), "loader", None)


def _is_installed(package: str) -> bool:
    spec = find_spec(package)
    return spec is not None and spec.origin is not None  # a bare directory has no origin


def _get_installed_path(package: str) -> str:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"The package {package} is not installed.", name=package)
    return str(Path(spec.origin).parent)


# setuptools 82 removed pkg_resources, with which mmengine resolves `mmdet3d::` in a config's
# `_base_`. Unnecessary with mmengine 0.11.
@when_imported("mmengine.config.config")
@when_imported("mmengine.hub.hub")
@when_imported("mmengine.utils")
@when_imported("mmengine.utils.package_utils")
def _replace_package_lookups(module: ModuleType) -> None:
    replacements = dict(is_installed=_is_installed, get_installed_path=_get_installed_path)
    vars(module).update({name: replacements[name] for name in replacements.keys() & vars(module)})


# torch 2.4 deprecated torch.cuda.amp.GradScaler. Unnecessary with the first mmengine after
# 0.11.0rc3 whose AmpOptimWrapper uses torch.amp.GradScaler; none exists yet.
@when_imported("mmengine.optim.optimizer.amp_optimizer_wrapper")
def _replace_gradient_scaler(module: Any) -> None:
    import torch

    if module.GradScaler is torch.cuda.amp.GradScaler:  # an NPU or MLU has a different class
        module.GradScaler = torch.amp.GradScaler


# DDP's `broadcast_buffers` is deprecated in favour of `forward_sync_buffers`, which torch 2.11
# lacks. mmengine passes the old name and occ4d the new one. Unnecessary once the minimum torch
# has the new name, and an mmengine after 0.11.0rc3 passes it.
@when_imported("mmengine.model.wrappers.distributed")
def _rename_buffer_synchronisation_argument(module: Any) -> None:
    from inspect import signature

    names = "forward_sync_buffers", "broadcast_buffers"
    parameters = signature(module.DistributedDataParallel.__init__).parameters
    supported_name = next(name for name in names if name in parameters)

    def rename_argument(initialise: Any, _: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        initialise(*args, **{supported_name if k in names else k: v for k, v in kwargs.items()})

    wrap_function_wrapper(module.MMDistributedDataParallel, "__init__", rename_argument)


# A data loader worker polls `os.getppid()` to detect that the training process has died. Under
# `forkserver` that is the server, which lives as long as any worker, so the workers of a killed
# run never exit. Unnecessary with the first torch after 2.16 that polls the training process.
@when_imported("torch.utils.data._utils.worker")
def _replace_worker_watchdog(module: Any) -> None:
    from multiprocessing import parent_process

    class ParentWatchdog:
        def is_alive(self) -> bool:
            if (parent := parent_process()) and not parent.is_alive():
                os._exit(1)  # a normal exit would wait to flush a queue that has no reader
            return True

    module.ManagerWatchdog = ParentWatchdog


# Unnecessary once mmdet and mmdet3d accept an mmcv after 2.2.0 whose setup.py has these fixes.
_MMCV_SETUP_REPLACEMENTS = {
    # setuptools 82 removed pkg_resources.
    "from pkg_resources import DistributionNotFound, get_distribution, parse_version": (
        "from importlib.metadata import PackageNotFoundError as DistributionNotFound\n"
        "from importlib.metadata import distribution as get_distribution\n"
        "from packaging.version import parse as parse_version"
    ),
    # Since Python 3.13, `exec` does not write to a function's `locals()`.
    "'exec'))\n    return locals()[": "'exec'), globals())\n    return globals()[",
    # Without this flag torch adds the standard that its headers need, which is C++20 from 2.14.
    "['-std=c++17']": "[]",
}


def patch_mmcv_setup(path: Path) -> None:
    """Make the `setup.py` of mmcv 2.1.0's source distribution run. Idempotent."""
    source = path.read_text()
    for original, replacement in _MMCV_SETUP_REPLACEMENTS.items():
        source = source.replace(original, replacement)
    path.write_text(source)
