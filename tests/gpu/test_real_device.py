"""What the fake device cannot show: mmcv's CUDA op, NCCL, and forecasts with trained weights."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from occ4d import Inferencer
from occ4d.commands.train import train
from occ4d.configuration.resolver import resolve_config
from occ4d.engine.checkpoints import read_checkpoint
from occ4d.ops import mmcv_op, sampling
from occ4d.synthetic import write_world
from tests.gpu.conftest import DEVICE, requires_real_gpu
from tests.ops.test_ops import assert_same_with_gradients
from tests.support.small import (
    generate_drive,
    get_small_model_overrides,
    write_config,
)

pytestmark = requires_real_gpu
DIST_TRAIN = Path(__file__).parents[2] / "tools" / "dist_train.sh"


@pytest.mark.skipif(not mmcv_op.EXTENSION, reason="needs mmcv's CUDA ops: `make ops`")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
# mmcv's backward kernel depends on the depth, and loops beyond 4096 blocks of queries.
@pytest.mark.parametrize(("batch", "depth"), [(1, 11), (3, 32), (2, 96), (66, 128)])
def test_mmcvs_op_equals_grid_sample(batch, depth, dtype, monkeypatch):
    values = torch.randn(batch, 7, 5, 2, depth, device=DEVICE).to(dtype)
    # Some fall outside, and none on a cell's centre, where the gradient jumps.
    cells = torch.randint(-2, 8, (batch, 1100, 2, 3, 2), device=DEVICE)
    positions = (cells + 0.55 + 0.9 * torch.rand(cells.shape, device=DEVICE)) / cells.new([7, 5])
    weights = torch.rand(cells.shape[:-1], device=DEVICE)
    inputs = [tensor.requires_grad_() for tensor in (values, positions, weights)]
    calls, call = [], mmcv_op._call
    monkeypatch.setattr(
        mmcv_op, "_call", lambda *arguments: calls.append(arguments[0]) or call(*arguments)
    )
    with torch.autocast("cuda", dtype, dtype != torch.float32):
        fast = sampling.sample(*inputs, tuned=True)
    plain = sampling._sample_plain(values.float(), positions, weights).to(dtype)
    rounding = max(1e-4, 2 * torch.finfo(dtype).eps)
    assert_same_with_gradients(fast, plain, inputs, atol=2e-3, rtol=rounding)
    assert calls[-2:] == ["forward", "backward"]


@pytest.mark.parametrize("amp", [[], ["--amp"]], ids=["fp32", "amp"])
@pytest.mark.parametrize("name", ["gast", "lightrocc"])
def test_the_published_sizes_train_validate_and_resume_on_nccl(name, amp, tmp_path):
    parts = ["occ3d"] if name == "gast" else ["cameras", "lidar"]
    write_world(tmp_path / "world", train_scenes=1, val_scenes=1, frames=11, parts=parts)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    logs = []
    for epochs in (1, 2):
        command = [DIST_TRAIN, name, "1", "--data-root", "world", "--work-dir", "run", "--resume"]
        command += [*amp, "--cfg-options", f"train_cfg.max_epochs={epochs}"]
        if name == "lightrocc":
            command.append("model.encoder.backbone.pretrained=None")
        variables = os.environ | dict(PATH=path, NCCL_DEBUG="VERSION")
        logs.append(subprocess.check_output(command, env=variables, text=True, timeout=900))
        assert f"Epoch(val) [{epochs}]" in logs[-1] and "NCCL version" in logs[-1]
    assert "resumed epoch: 1" in logs[1] and "Epoch(train) [1]" not in logs[1]
    first, second = (read_checkpoint(f"run/epoch_{n}.pth")["state_dict"] for n in (1, 2))
    assert all(weight.isfinite().all() for weight in second.values())
    assert any(not first[key].equal(second[key]) for key in first)


@pytest.mark.parametrize("name", ["gast-tiny", "gast-vp-tiny"])
def test_a_forecast_and_its_queries_equal_those_on_the_cpu(name, root):
    path = write_config(root / "config.py", name)
    options = get_small_model_overrides(resolve_config(path)) | {"train_cfg.max_iters": 20}
    train(resolve_config(path, options, root, work_dir="."))
    labels, poses = generate_drive(4, 1)
    expected, actual = (
        Inferencer("iter_20.pth", device=device, precision="fp32").forecast(
            occupancy=labels, poses=poses
        )
        for device in ("cpu", DEVICE)
    )
    assert (actual.labels == expected.labels).mean() > 0.999
    assert (abs(actual.probabilities - expected.probabilities) < 1e-3).mean() > 0.999
    assert actual.first_collision(actual.poses) == expected.first_collision(expected.poses)
