"""Streaming, activation checkpointing and compilation."""

import copy

import numpy as np
import pytest
import torch
from mmengine.dataset import pseudo_collate

from occ4d.commands.test import evaluate
from occ4d.commands.train import train
from occ4d.configuration.resolver import resolve_config
from occ4d.datasets.occ3d_dataset import Occ3DDataset
from occ4d.datasets.samplers import ContiguousSampler
from occ4d.datasets.transforms import cameras as camera_transforms
from occ4d.datasets.transforms import occupancy as transforms
from occ4d.models.execution import compile_stage
from tests.support.small import (
    GRID,
    build_batch,
    build_small_model,
    generate_drive,
    write_config,
    write_root,
)
from tests.support.small_cameras import build_batch as camera_batch
from tests.support.small_cameras import build_model_and_windows, compute_losses

STEPS = [dict(type="LoadOccupancy"), dict(type="PackOccupancyInputs")]


def record_inputs(module):
    """Return a list that records the first input of each call to `module`."""
    inputs = []
    module.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    return inputs


def copy_without_stream(model):
    model = copy.deepcopy(model)
    model.stream = False
    return model


@pytest.fixture
def windows(tmp_path):
    root = write_root(
        tmp_path / "two", train={}, val={"b": generate_drive(12, 2), "c": generate_drive(11, 3)}
    )
    return Occ3DDataset(root, metainfo=dict(grid=GRID), pipeline=STEPS, test_mode=True)


@pytest.mark.parametrize("name", ["gast", "gast-tiny"])
@pytest.mark.parametrize("size", [1, 2])
def test_a_stream_encodes_each_frame_once_and_forecasts_the_same(name, size, windows):
    model = build_small_model(name)
    unstreamed = copy_without_stream(model)
    frames, actual, expected = (
        record_inputs(model.encoder),
        record_inputs(model.decoder),
        record_inputs(unstreamed.decoder),
    )
    for start in range(0, 5, size):
        batch = pseudo_collate([windows[index] for index in range(5)[start : start + size]])
        model.test_step(batch), unstreamed.test_step(batch)
    assert sum(labels.shape[0] * labels.shape[1] for labels in frames) == 6 + 5
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_a_stream_gives_the_same_bits_wherever_it_starts(windows):
    model, late = build_small_model(), build_small_model()
    late.load_state_dict(model.state_dict())
    actual, expected = record_inputs(model.decoder), record_inputs(late.decoder)
    for index in range(3):
        model.test_step(pseudo_collate([windows[index]]))
    late.test_step(pseudo_collate([windows[2]]))
    assert actual[-1].equal(expected[-1])


def test_a_stream_follows_changed_weights_and_changed_frames(windows):
    model = build_small_model()
    latents, batch = record_inputs(model.decoder), pseudo_collate([windows[0]])

    def check(batch):
        unstreamed = copy_without_stream(model)  # a copy, whose hook records too
        model.test_step(batch), unstreamed.test_step(batch)
        torch.testing.assert_close(latents[-1], latents[-7], atol=1e-4, rtol=0)

    check(batch)
    with torch.no_grad():
        model.embedding.weight.neg_()
    check(batch)
    model.encoder.layers[0].weight.data.neg_()  # as an EMA hook does, before the loop's eval()
    model.eval()
    check(batch)
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.AdamW(model.parameters(), lr=0.01, fused=True).step()
    check(batch)
    batch["inputs"]["occupancy"][0][2, :9] = 4
    check(batch)


@pytest.mark.parametrize("name", ["lightrocc", "lightrocc-tiny"])
def test_a_camera_stream_decodes_and_encodes_each_image_once(name, camera_world, monkeypatch):
    model, windows = build_model_and_windows(camera_world, name)
    unstreamed, views, files = copy_without_stream(model), record_inputs(model.encoder), []
    read = camera_transforms._read_into
    monkeypatch.setattr(camera_transforms, "_read_into", lambda *a: (files.append(a[1]), read(*a)))
    for index in range(2):
        batch = camera_batch(windows, index)
        actual, expected = (
            m.test_step(copy.deepcopy(batch))[0].pred_queries for m in (model, unstreamed)
        )
        for key in actual:
            np.testing.assert_allclose(actual[key], expected[key], atol=2e-3)
    assert sum(view.images.shape[1] for view in views) == 4 and len(files) == len(set(files)) == 24
    uncached = build_model_and_windows(camera_world, name)[1]
    assert uncached[1]["inputs"]["images"].equal(batch["inputs"]["images"][0])


def test_a_stream_takes_a_frame_without_cameras(camera_world):
    model, windows = build_model_and_windows(camera_world)
    batch = camera_batch(windows, 0)
    batch["inputs"]["valid"][0][0] = False
    actual, expected = (
        m.test_step(batch)[0].pred_queries["scores"] for m in (model, copy_without_stream(model))
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize(("device", "calls"), [("cpu", [1] * 10), ("cuda", [4, 4, 1, 1])])
def test_a_stream_caches_interleaved_drives(device, calls, monkeypatch):
    model, sizes = build_small_model("copy-last"), []
    monkeypatch.setattr(type(model), "device", torch.device(device))
    model.stream_count, model.requested_precision = 2, "fp32"
    for first in (0, 100, 1, 101):
        frames = torch.arange(first, first + 4).view(1, 4, 1)

        def encode(index, frames=frames):
            sizes.append(frames[index].shape[1])
            return -frames[index]

        with torch.no_grad():
            assert model.encode_history(encode, [frames]).equal(-frames)
    assert sizes == calls


def test_resuming_follows_the_configs_execution(config, root):
    def resume(name, *executions):
        for epochs, execution in enumerate(executions, start=1):
            options = {"model.execution": execution, "train_cfg.max_epochs": epochs, "resume": True}
            options |= dict.fromkeys(["val_cfg", "val_dataloader", "val_evaluator"])
            optimiser = train(
                resolve_config(config, options, root, work_dir=name)
            ).optim_wrapper.optimizer
        assert all(s["exp_avg"].stride() == p.stride() for p, s in optimiser.state.items())
        return optimiser.param_groups[0]["fused"]

    assert resume("a", "plain", "tuned") and not resume("b", "tuned", "plain")


def test_a_test_reads_each_label_file_once(root, tmp_path, monkeypatch):
    files, read = [], transforms.read_labels
    monkeypatch.setattr(transforms, "read_labels", lambda p, **k: files.append(p) or read(p, **k))
    evaluate(resolve_config(write_config(tmp_path / "copy.py", "copy-last"), data_root=root))
    assert len(files) == len(set(files)) == 12


def test_each_worker_gets_consecutive_windows():
    assert list(ContiguousSampler(range(7), workers=3)) == [0, 3, 5, 1, 4, 6, 2]
    assert list(ContiguousSampler(range(7), workers=2, batch_size=2)) == [0, 1, 4, 5, 2, 3, 6]
    assert list(ContiguousSampler(range(1), workers=4, batch_size=2)) == [0]


def compute_gradients_and_saved_bytes(model, batch):
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    torch.manual_seed(0)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        losses = compute_losses(model.train(), batch)
    sum(losses.values()).backward()
    return [p.grad for p in model.parameters() if p.requires_grad], sum(kept.values())


def test_checkpointing_saves_memory_and_changes_no_gradient(camera_world):
    camera_model, windows = build_model_and_windows(camera_world)
    for model, batch in (
        (build_small_model(), build_batch(generate_drive(10, 0))),
        (camera_model, camera_batch(windows, 0)),
    ):
        checkpointed = copy.deepcopy(model)
        checkpointed.with_cp = True
        checkpointed.set_execution("tuned")
        baseline, recomputed = (
            compute_gradients_and_saved_bytes(m, batch) for m in (model, checkpointed)
        )
        torch.testing.assert_close(recomputed[0], baseline[0])
        assert recomputed[1] < baseline[1]


def test_tuned_training_has_the_gradients_of_plain_training():
    stages = ("refinement", "spatial_context", "fusion", "self_attention")
    tuned = build_small_model(**{f"{stage}__dropout": 0 for stage in stages})
    plain = copy.deepcopy(tuned)
    plain.set_execution("plain")
    actual, expected = (
        torch.cat(
            [
                g.flatten()
                for g in compute_gradients_and_saved_bytes(m, build_batch(generate_drive(10, 0)))[0]
            ]
        )
        for m in (tuned, plain)
    )
    assert (actual - expected).norm() < 0.01 * expected.norm()


@pytest.fixture
def graphs(monkeypatch):
    """Record the graphs that `torch.compile` captures. A graph break would add one."""
    captured, real = [], torch.compile

    def backend(graph, _):
        captured.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend=backend, **options))
    yield captured
    compile_stage.cache_clear()
    torch.compiler.reset()


def test_gast_compiles_to_three_graphs(graphs, windows):
    model = build_small_model(compiled=True)
    eager = copy.deepcopy(model)
    eager.compiled = False
    for index in range(2):
        batch = pseudo_collate([windows[index]])
        actual, expected = (
            m.test_step(copy.deepcopy(batch))[0].pred_future for m in (model, eager)
        )
        assert (actual != expected).float().mean() < 1e-3
    assert len(graphs) == 3


def test_lightrocc_compiles_to_two_graphs(graphs, camera_world):
    model, windows = build_model_and_windows(camera_world, compiled=True)
    eager = copy.deepcopy(model)
    eager.compiled = False
    for index in range(2):
        actual, expected = (m.test_step(camera_batch(windows, index))[0] for m in (model, eager))
        np.testing.assert_allclose(
            actual.pred_queries["scores"], expected.pred_queries["scores"], atol=1e-3
        )
    assert len(graphs) == 2
