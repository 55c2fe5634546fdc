"""The workarounds for upstream releases, each through the upstream interface that needs it."""

import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from mmcv.utils.ext_loader import check_ops_exist
from mmengine.model import MMDistributedDataParallel
from mmengine.optim import AmpOptimWrapper
from mmengine.utils import get_installed_path, is_installed
from mmengine.utils.dl_utils import mmcv_full_available

from occ4d.compatibility import patch_mmcv_setup


def test_mmengine_and_mmcv_detect_the_compiled_ops():
    assert mmcv_full_available() == check_ops_exist() == (find_spec("mmcv._ext") is not None)


@pytest.mark.parametrize("imports", ["occ4d, mmengine", "mmengine, occ4d"])
def test_a_config_inherits_from_mmdet3d_in_either_import_order(imports):
    Path("config.py").write_text('_base_ = ["mmdet3d::_base_/models/dgcnn.py"]')
    code = (
        f"import sys; sys.modules['pkg_resources'] = None; import {imports}; "
        "print(mmengine.Config.fromfile('config.py').model.backbone.type)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "DGCNNBackbone\n"


def test_a_directory_is_not_an_installed_package(monkeypatch):
    Path("mmyolo").mkdir()
    monkeypatch.syspath_prepend(Path.cwd())
    assert is_installed("mmdet3d") and not is_installed("mmyolo")
    with pytest.raises(ModuleNotFoundError, match="mmyolo is not installed"):
        get_installed_path("mmyolo")


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("argument", ["broadcast_buffers", "forward_sync_buffers"])
def test_the_ddp_wrapper_accepts_both_names_of_buffer_synchronisation(argument):
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        for enabled in False, True:
            wrapper = MMDistributedDataParallel(torch.nn.BatchNorm1d(2), **{argument: enabled})
            assert wrapper.will_sync_module_buffers() == enabled
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("error::FutureWarning", "ignore:.*CUDA is not available")
def test_mixed_precision_uses_the_current_gradient_scaler(monkeypatch):
    monkeypatch.setattr(f"{AmpOptimWrapper.__module__}.is_cuda_available", lambda: True)
    wrapper = AmpOptimWrapper(optimizer=torch.optim.SGD(torch.nn.Linear(1, 1).parameters()))
    assert type(wrapper.loss_scaler) is torch.amp.GradScaler


def test_the_patched_setup_script_runs():
    """A script with the three constructs. `make test-ops` builds the real one."""
    path = Path("setup.py")
    path.write_text(
        "from pkg_resources import DistributionNotFound, get_distribution, parse_version\n"
        "def read_version():\n"
        "    exec(compile('__version__ = \"2.1.0\"', 'version.py', 'exec'))\n"
        "    return locals()['__version__']\n"
        "result = parse_version(read_version()).minor, ['-std=c++17']\n"
    )
    for _ in range(2):  # pip starts the build backend several times
        patch_mmcv_setup(path)
        assert runpy.run_path(str(path))["result"] == (1, [])
