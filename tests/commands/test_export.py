"""ONNX graphs, run on other inputs than those that they were traced and checked with."""

from pathlib import Path

import numpy as np
import pytest
import torch

from occ4d.commands import export as exporting
from occ4d.commands.train import train
from occ4d.configuration.resolver import resolve_config
from occ4d.engine.saving import find_last_checkpoint
from tests.commands.test_commands import run_occ4d
from tests.support.small import (
    LAYOUT,
    build_batch,
    generate_drive,
    get_small_model_overrides,
    write_config,
)
from tests.support.small_cameras import get_small_camera_overrides

pytestmark = pytest.mark.usefixtures("quick_runner")
ONE_STEP = dict(val_cfg=None, val_dataloader=None, val_evaluator=None)


def export_after_one_step(config):
    """The model after a step, and its graph in a session."""
    import onnxruntime

    config.update(ONE_STEP)
    model = train(config).model.eval()
    report = exporting.export(
        config, find_last_checkpoint(config.work_dir), Path("model.onnx"), True
    )
    assert min(report["agreement"]) >= 0.999
    assert str(Path(exporting.__file__).parents[1]).encode() not in Path("model.onnx").read_bytes()
    return model, onnxruntime.InferenceSession("model.onnx")


@pytest.mark.parametrize("name", ["gast", "gast-vp-tiny"])
def test_a_model_of_grids(name, root):
    path = write_config(root / "small.py", name)
    options = get_small_model_overrides(resolve_config(path)) | {
        "model.precision": "fp32",
        "model.probabilities": True,
    }
    future = 6 if name == "gast" else 1  # each of GAST-VP's frames takes long to trace
    if name != "gast":
        options |= {"train_cfg.max_iters": 5, "model.layout.future": 1}
        options["test_dataloader.dataset.future"] = 1
    model, session = export_after_one_step(resolve_config(path, options, root))
    labels, poses = generate_drive(10, 9)
    batch = build_batch((labels, poses[: 4 + future]))
    batch["inputs"]["times"] = [torch.arange(-3, future + 1) * 0.4]
    inputs = model.graph_inputs(model.data_preprocessor(batch)["inputs"])
    actual = session.run(["labels", "probabilities"], {k: t.numpy() for k, t in inputs.items()})
    (expected,) = model.test_step(batch)
    assert (actual[0][0] == expected.pred_future.numpy()).mean() > 0.999
    np.testing.assert_allclose(actual[1][0], expected.pred_probabilities, atol=1e-3)


def test_lightrocc(camera_world):
    options = get_small_camera_overrides("lightrocc-tiny") | {
        "train_cfg.max_iters": 1,
        "model.min_occupancy": 0.2,
    }
    _, session = export_after_one_step(resolve_config("lightrocc-tiny", options, camera_world))
    shapes = {output.name: output.shape for output in session.get_outputs()}
    assert shapes["centres"] == [1, 24, 5, 3]


def test_a_graph_that_disagrees_is_not_written(root, monkeypatch, fails):
    config = write_config(root / "copy.py", "copy-last")
    command = ["export", config, "--data-root", root, "--out", "model.onnx"]
    with monkeypatch.context() as patch:
        patch.setattr(
            exporting._Graph, "forward", lambda _, past, __: past[:, [0] * LAYOUT["future"]]
        )
        fails("agrees with PyTorch on only", *command)
    assert not list(Path().glob("*.onnx*"))
    run_occ4d(*command)
    fails("needs a checkpoint", "export", "gast", "--out", "model.onnx")
    fails("no graph to export", "export", "static-boxes", "--out", "model.onnx")
