"""Build mmcv's compiled ops for the installed torch, and install them: what `make ops` runs."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from argparse import ArgumentParser
from pathlib import Path

import torch

from occ4d.errors import Occ4dError
from occ4d.fileio.caches import get_cache_directory
from occ4d.fileio.files import atomic_path

MMCV_VERSION = "2.1.0"
# pip runs a source distribution's setup.py even to download it, so the patch is applied when the
# build backend's interpreter starts, in the unpacked source directory.
_SITECUSTOMIZE = """
from pathlib import Path
from occ4d.compatibility import patch_mmcv_setup

if Path("mmcv/version.py").exists():
    patch_mmcv_setup(Path("setup.py"))
"""


def install_ops() -> None:
    """Install the cached wheel, after building it if there is none."""
    wheel_directory = get_cache_directory(Path()).with_name(get_build_key())
    if not any(wheel_directory.glob("mmcv-*.whl")):
        if _is_cuda_build() and _get_cuda_home() is None:
            raise Occ4dError(
                f"There is no nvcc. Install CUDA {torch.version.cuda}'s toolkit, or set CUDA_HOME."
            )
        _build_wheel(wheel_directory)
    # Over mmcv-lite, whose record stays, so that pip never has a reason to install it again.
    _run_pip("install", "--no-deps", "--force-reinstall", *wheel_directory.glob("mmcv-*.whl"))


def get_build_key() -> str:
    """Return the cache key of a build: mmcv, Python and torch versions, and GPU architectures."""
    target = "cpu"
    if _is_cuda_build():
        gpus = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
        visible = " ".join(sorted({f"{major}.{minor}" for major, minor in gpus}))
        target = f"cuda{torch.version.cuda}-{os.environ.get('TORCH_CUDA_ARCH_LIST') or visible}"
    python_abi = sysconfig.get_config_var("SOABI")
    key = f"mmcv-{MMCV_VERSION}-{python_abi}-torch{torch.__version__}-{target}"
    return key.replace(" ", "_").replace(";", "_")


def _is_cuda_build() -> bool:
    return torch.cuda.is_available() or os.environ.get("FORCE_CUDA") == "1"  # as mmcv decides


def _get_cuda_home() -> str | None:
    from torch.utils.cpp_extension import CUDA_HOME  # without a GPU, this import logs a warning

    return CUDA_HOME


def _build_wheel(wheel_directory: Path) -> None:
    print(f"Building {wheel_directory.name}. This takes many minutes, once.", flush=True)
    with tempfile.TemporaryDirectory() as build_directory:
        Path(build_directory, "sitecustomize.py").write_text(_SITECUSTOMIZE)
        _run_pip(
            *("wheel", f"mmcv=={MMCV_VERSION}", "--wheel-dir", build_directory),
            # The build must use this environment's torch, which pip's wheel cache disregards.
            *("--no-deps", "--no-binary=mmcv", "--no-build-isolation", "--no-cache-dir"),
            PYTHONPATH=_build_search_path("PYTHONPATH", build_directory),
            PATH=_build_search_path("PATH", sysconfig.get_path("scripts")),  # for ninja
        )
        (wheel,) = Path(build_directory).glob("*.whl")
        with atomic_path(wheel_directory / wheel.name) as temporary_path:
            shutil.copyfile(wheel, temporary_path)


def _build_search_path(name: str, directory: str) -> str:
    return os.pathsep.join(filter(None, [directory, os.environ.get(name)]))


def _run_pip(*arguments: str | Path, **variables: str) -> None:
    command = [sys.executable, "-m", "pip", *arguments]
    if subprocess.run(command, env=os.environ | variables).returncode:
        raise Occ4dError(
            f"`pip {arguments[0]}` failed, as shown above. The build needs a C++ compiler, and for "
            "a GPU the nvcc of torch's CUDA version. occ4d also runs without these ops."
        )


if __name__ == "__main__":
    parser = ArgumentParser(prog="python -m occ4d.build_ops", description=__doc__)
    parser.add_argument("--if-gpu", action="store_true", help="only with a CUDA GPU and nvcc")
    try:
        if not parser.parse_args().if_gpu or (torch.cuda.is_available() and _get_cuda_home()):
            install_ops()
    except Occ4dError as error:
        sys.exit(f"occ4d: error: {error}")
