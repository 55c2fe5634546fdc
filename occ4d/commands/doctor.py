"""Checking the install."""

import platform
from argparse import Namespace
from importlib import import_module, metadata
from typing import Any

from occ4d import __version__
from occ4d.errors import Occ4dError

STACK = ("torch", "numpy", "numba", "cv2", "mmengine", "mmcv", "mmdet", "mmdet3d", "timm")


def run_command(args: Namespace) -> None:
    _print_row("occ4d", f"{__version__} on Python {platform.python_version()}")
    for name in STACK:
        try:
            _print_row(name, import_module(name).__version__)
        except (ModuleNotFoundError, AssertionError) as error:  # mmdet asserts mmcv's version
            raise Occ4dError(f"Can't import {name}: {error} Run `make install`.") from None

    import torch

    from occ4d.apis.loading import build_model
    from occ4d.configuration.resolver import resolve_config
    from occ4d.ops.mmcv_op import BUILD_COMMAND
    from occ4d.ops.sampling import get_kernel_name

    _print_row("mmcv ops", _describe_mmcv_ops())
    model = build_model(resolve_config("gast-tiny"))
    on_gpu = model.device.type == "cuda"
    _print_row(
        "device",
        torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads",
    )
    _print_row("precision", model.precision)
    kernel = get_kernel_name(model.device, model.tuned)
    hints = dict(
        mmcv="Without mmcv's ops it would be grid_sample.",
        grid_sample=f"For mmcv's CUDA kernel, run {BUILD_COMMAND}.",
        numba=f"mmcv's needs a CUDA GPU, and {BUILD_COMMAND}.",
    )
    _print_row("attention", f"{kernel} kernel. {hints[kernel]}")

    if on_gpu:
        _check_kernels(torch.device("cuda", torch.cuda.current_device()))

    layout = model.layout
    empty = torch.full((layout.history, *layout.grid.shape), layout.free, dtype=torch.uint8)
    at_rest = torch.eye(4, dtype=torch.float64).expand(layout.history + layout.future, 4, 4)
    model.test_step(dict(inputs=dict(occupancy=[empty], world_from_ego=[at_rest])))
    _print_row("forecast", "runs")


def _check_kernels(device: Any) -> None:
    """Compare each Triton kernel with its reference, the projects' too."""
    from occ4d.configuration.catalogue import import_projects
    from occ4d.ops.gpu import KERNELS

    import_projects()
    faults = {kernel.name: kernel.find_fault(device) for kernel in KERNELS}
    for name, fault in faults.items():
        _print_row("kernel", f"{name}: {fault or 'equals its reference'}")
    if any(faults.values()):
        raise Occ4dError(
            "A GPU kernel fails, so its slower reference will run. Triton needs a C compiler, and "
            "a GPU from Ampere on."
        )


def _describe_mmcv_ops() -> str:
    import mmcv

    from occ4d.ops.mmcv_op import BUILD_COMMAND, import_compiled_ops

    try:
        cuda = import_compiled_ops().get_compiling_cuda_version()
    except ModuleNotFoundError:
        return "none (mmcv-lite)"
    except ImportError as error:
        return f"built for another torch ({error}). Run {BUILD_COMMAND}."
    for built in metadata.distributions(name="mmcv"):
        if built.version != mmcv.__version__:
            raise Occ4dError(
                f"mmcv-lite {mmcv.__version__} has overwritten mmcv {built.version}, whose ops it "
                f"may not fit. Run `pip install --no-deps mmcv-lite=={built.version}`."
            )
    return "built for the CPU only" if cuda == "not available" else f"built for CUDA {cuda}"


def _print_row(topic: str, value: str) -> None:
    print(f"{topic:<11}{value}")
