"""Installing into other people's environments. `benchmarks/install.sh` does so for real."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from mmengine.config import Config

from occ4d import build_ops
from occ4d.commands import doctor
from occ4d.errors import Occ4dError
from occ4d.ops import mmcv_op
from tests.manual.pages import read_blocks

CHECKOUT = Path(__file__).parents[2]


def test_the_documented_command_has_the_overrides_and_python_bound_of_pyproject():
    pyproject = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    (command,) = (
        b.text for b in read_blocks("docs/how-to/install.md") if "uv pip install" in b.text
    )
    overrides = re.findall(r'"([^"]+)"', command.partition("printf")[2])
    assert overrides == pyproject["tool"]["uv"]["override-dependencies"]
    (minor_version,) = re.findall(r"version_info < \(3, (\d+)\)", command)
    assert pyproject["project"]["requires-python"].endswith(f",<3.{minor_version}")


def test_the_ops_are_built_once_for_each_torch_and_gpu(tmp_path, monkeypatch):
    built, installed = [], []

    def build(directory):
        directory.mkdir()
        built.append(directory / "mmcv-2.1.0.whl")
        built[-1].touch()

    monkeypatch.setenv("OCC4D_CACHE", str(tmp_path))
    monkeypatch.setattr(build_ops, "_build_wheel", build)
    monkeypatch.setattr(build_ops, "_run_pip", lambda *arguments: installed.append(arguments[-1]))
    monkeypatch.setattr(build_ops, "_get_cuda_home", lambda: "cuda")
    monkeypatch.setenv("FORCE_CUDA", "1")
    for version, gpus in [("2.11", "8.0"), ("2.16", "8.0"), ("2.11", "9.0"), ("2.11", "8.0")]:
        monkeypatch.setattr(torch, "__version__", version)
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", gpus)
        build_ops.install_ops()
    assert len(built) == 3 and installed == [*built, built[0]]


def test_the_doctor_finds_an_mmcv_that_was_overwritten(monkeypatch):
    ops = SimpleNamespace(get_compiling_cuda_version=lambda: "11.8")
    monkeypatch.setattr(mmcv_op, "import_compiled_ops", lambda: ops)
    monkeypatch.setattr(
        doctor.metadata, "distributions", lambda name: [SimpleNamespace(version="2.0.0")]
    )
    with pytest.raises(Occ4dError, match=r"pip install --no-deps mmcv-lite==2\.0\.0"):
        doctor._describe_mmcv_ops()


@pytest.mark.parametrize(
    "code", ["import occ4d.plugin", "import occ4d; occ4d.Inferencer", "import occ4d.visualization"]
)
def test_without_libgl_python_names_the_fix(code):
    Path("cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    run = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert b"opencv-python-headless" in run.stderr.splitlines()[-1]


@pytest.mark.parametrize("name", ["gast-tiny", "_base_/default_runtime.py"])
def test_mmengine_lets_a_config_inherit_from_a_shipped_one(name):
    Path("own.py").write_text(f"_base_ = [__import__('occ4d').config_path({name!r})]\nresume = 1")
    config = Config.fromfile("own.py")
    assert config.default_scope == "occ4d" and config.resume == 1
