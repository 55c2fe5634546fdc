"""What needs mmcv's compiled ops. `make test-ops` builds them and runs this."""

import re
import subprocess
import sys
from pathlib import Path

import mmdet3d
import pytest
import torch
from mmengine.config import Config
from mmengine.optim import OptimWrapper

from occ4d.cli import main
from occ4d.configuration.catalogue import find_config
from occ4d.tasks import STAGES
from tests.support.small_cameras import (
    build_batch,
    build_model_and_windows,
    get_small_camera_overrides,
)

THEIR_TOOLS = Path(mmdet3d.__file__).parent / ".mim" / "tools"


def run_mmdet3d_tool(script, *arguments):
    command = [sys.executable, THEIR_TOOLS / script, *arguments, "--work-dir", "run"]
    return subprocess.check_output(command, text=True, timeout=600)


@pytest.mark.parametrize(
    ("name", "score"), [("gast", "strict/IoU"), ("lightrocc", "lightrocc/IoU")]
)
def test_their_tools_train_resume_and_test(name, score, config, root, camera_world):
    data = root if name == "gast" else camera_world
    # Their tools pass no top-level key on, so each data set is given its root.
    changes = {f"{stage}_dataloader.dataset.data_root": str(data) for stage in STAGES}
    changes |= {f"{stage}_dataloader.persistent_workers": False for stage in STAGES}
    if name == "lightrocc":
        config = "lightrocc"
        changes |= get_small_camera_overrides()
    user_config = Config.fromfile(find_config(config))
    user_config.merge_from_dict(changes)
    user_config.dump("own.py")

    run_mmdet3d_tool("train.py", "own.py", "--cfg-options", "train_cfg.max_epochs=1")
    log = run_mmdet3d_tool(
        "train.py", "own.py", "--resume", "--cfg-options", "train_cfg.max_epochs=2"
    )
    assert "resumed epoch: 1" in log
    tested = run_mmdet3d_tool("test.py", "own.py", "run/epoch_2.pth")
    scores = [re.findall(rf"{score}: ([\d.]+)", text)[-1] for text in (log, tested)]
    assert scores[0] == scores[1]


def test_an_mmdet_backbone_trains(camera_world):
    backbone = dict(_delete_=True, type="mmdet.ResNet", depth=18, base_channels=8)
    model, windows = build_model_and_windows(
        camera_world, "lightrocc-tiny", encoder__backbone=backbone
    )
    resnet = model.encoder.backbone
    assert type(resnet).__module__.startswith("mmdet.") and model.encoder.strides == [4, 8, 16, 32]
    before = resnet.conv1.weight.clone()
    optimiser = OptimWrapper(torch.optim.SGD(model.parameters(), lr=0.01))
    assert model.train().train_step(build_batch(windows, 0), optimiser)["loss"].isfinite()
    assert not resnet.conv1.weight.equal(before)


def test_the_doctor_finds_the_ops(capsys):
    assert main(["doctor"]) == 0
    assert re.search("mmcv ops +built for (the CPU|CUDA)", capsys.readouterr().out)
