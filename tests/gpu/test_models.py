"""Every shipped model trains, resumes and forecasts on the device."""

import pytest
import torch

from occ4d.commands.test import evaluate
from occ4d.commands.train import train
from occ4d.configuration.resolver import resolve_config
from occ4d.engine.checkpoints import read_checkpoint
from tests import FAKE_GPU
from tests.support.small import (
    GRID,
    LAYOUT,
    build_batch,
    build_small_model,
    generate_drive,
    get_small_model_overrides,
    write_root,
)
from tests.support.small_cameras import get_small_camera_overrides

pytestmark = pytest.mark.usefixtures("quick_runner")


@pytest.fixture(autouse=True)
def skipped_triton_kernels(monkeypatch):
    """The interpreter is slow, and `test_kernels` covers the values."""
    if FAKE_GPU:
        monkeypatch.setattr(FAKE_GPU, "skips_triton", True)


@pytest.mark.parametrize(
    "name", ["gast", "gast-release", "gast-vp", "occworld-tiny", "lightrocc", "lightrocc-tiny"]
)
def test_a_model_trains_resumes_and_is_tested(name, request, tmp_path):
    config = resolve_config(name)
    if name.startswith("lightrocc"):
        root, options = request.getfixturevalue("camera_world"), get_small_camera_overrides(name)
    else:
        drives = dict(train=dict(a=generate_drive(12, 1)), val=dict(b=generate_drive(12, 2)))
        root, options = write_root(tmp_path / "root", **drives), get_small_model_overrides(config)
        options["model.layout.grid"] = LAYOUT["grid"]
        for stage in "train", "val", "test":
            options[f"{stage}_dataloader.num_workers"] = 0
            options[f"{stage}_dataloader.dataset.metainfo"] = dict(grid=GRID)
    options = {key: value for key, value in options.items() if not key.startswith("val_")}
    options |= dict.fromkeys(["val_cfg", "val_dataloader", "val_evaluator", "param_scheduler"])
    options |= {
        "load_from": None,
        "default_hooks.checkpoint": dict(by_epoch=False, interval=1, save_best=None),
        "train_dataloader.batch_size": 1,
        "optim_wrapper.type": "AmpOptimWrapper",
        "optim_wrapper.dtype": "bfloat16",
        "model.precision": "auto",
    }
    for step_count in 1, 2:
        loop = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=step_count)
        config = resolve_config(
            name, options | dict(train_cfg=loop, resume=True), root, work_dir="."
        )
        assert next(train(config).model.parameters()).is_cuda
    first, second = (read_checkpoint(f"iter_{n}.pth")["state_dict"] for n in (1, 2))
    assert all(weight.isfinite().all() for weight in second.values())
    assert any(not first[key].equal(second[key]) for key in first)
    assert evaluate(resolve_config(config, dict(resume=False)), "iter_2.pth")["scores"]


@pytest.mark.parametrize("name", ["copy-last", "rigid-warp", "tracked-warp"])
def test_a_baseline_equals_itself_on_the_cpu(name):
    model, drive = build_small_model(name), generate_drive(10, 1)
    (actual,), (expected,) = (model.to(d).test_step(build_batch(drive)) for d in ("cuda", "cpu"))
    assert actual.pred_future.is_cuda
    assert torch.mean((actual.pred_future.cpu() == expected.pred_future).float()) > 0.98
