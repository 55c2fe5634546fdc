import copy
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch

from occ4d.apis.loading import build_model, build_windows
from occ4d.configuration.resolver import resolve_config
from occ4d.errors import Occ4dError
from occ4d.models.data_preprocessor import CameraPreprocessor
from occ4d_lightrocc.backbones import TimmResNet
from occ4d_lightrocc.lifting import lift
from tests.support.small_cameras import STEPS, build_batch, build_model_and_windows, compute_losses

LOSSES = {"confidence", "centre", "depth", "attention", "occupancy", "trajectory"}
BOTH = pytest.mark.parametrize("name", ["lightrocc", "lightrocc-tiny"])


def compute_queries(model, batch):
    with torch.no_grad():
        return model.compute_queries(model.data_preprocessor(batch)["inputs"])


def test_the_published_size():
    model = build_model(resolve_config("lightrocc"))
    assert sum(p.numel() for p in model.parameters()) == pytest.approx(12.6e6, rel=0.01)
    assert model.decoder.initial.shape == (200, 128) and len(model.decoder.layers) == 3
    assert model.lifting.depths[[0, 63]].tolist() == [2 + 0.875 * 0.5, 2 + 0.875 * 63.5]
    assert model.shape_head(torch.zeros(128)).means.shape == (48, 3)


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize(
    "images",
    [dict(size=(1600, 896)), dict(size=(704, 256), extra_width=(-96, 176))],
    ids=["full", "augmented"],
)
def test_lifting_one_hot_attention_returns_the_true_centre(samples, images, hard):
    """A cell is a pixel here. The hard peak is off by up to half of one; the soft mean is not."""
    pipeline = [dict(type="LoadImages", **images), *STEPS]
    config = resolve_config("lightrocc-tiny", data_root=samples / "nuscenes")
    batch = CameraPreprocessor()(build_batch(build_windows(config, pipeline=pipeline), 20))
    rig, truth = batch["inputs"].cameras, batch["data_samples"][0].gt_instances
    rows, columns = rig.image_size
    checked = set()
    for frame, camera in np.ndindex(3, 6):
        centres = torch.from_numpy(truth.centres[:, frame])
        pixels, depths = rig[0, frame, camera].project(centres)
        inside = (pixels >= 0).all(-1) & (pixels < torch.tensor([columns, rows]) - 1).all(-1)
        for n in (inside & (depths > 2)).nonzero()[:1, 0]:
            attention = torch.zeros(1, 1, 1, 6, rows, columns)
            (u, v), (du, dv) = pixels[n].long(), pixels[n].frac()
            weights = torch.outer(torch.stack([1 - dv, dv]), torch.stack([1 - du, du]))
            attention[..., camera, v : v + 2, u : u + 2] = weights
            found = lift(attention, depths[n].view(1, 1, 1), rig[:, frame : frame + 1], hard)
            half_a_pixel = 0.71 * depths[n] / rig.focal[0, frame, camera, 0]
            assert (found[0, 0, 0] - centres[n]).norm() < 1e-3 + hard * half_a_pixel
            checked.add((frame, camera))
    assert len(checked) >= 12


def test_lifting_by_hand(camera_world):
    """Cells of 16 pixels, and a second camera that has the peak but less of the mass."""
    model, windows = build_model_and_windows(camera_world)
    rig = model.data_preprocessor(build_batch(windows, 0))["inputs"].cameras[:, :1]
    attention = torch.zeros(1, 1, 1, 6, 4, 8)
    attention[..., 1, 2, 3], attention[..., 1, 2, 5], attention[..., 4, 0, 0] = 0.35, 0.25, 0.4
    for hard, column in ((False, (0.35 * 55.5 + 0.25 * 87.5) / 0.6), (True, 55.5)):
        ray = np.linalg.inv(rig.intrinsics[0, 0, 1].numpy()) @ [column, 39.5, 1]
        expected = rig.present_from_camera[0, 0, 1].numpy() @ [*(20 * ray), 1]
        found = lift(attention, torch.full((1, 1, 1), 20.0), rig, hard)
        np.testing.assert_allclose(found[0, 0, 0], expected[:3], atol=1e-4)


@pytest.mark.parametrize(
    "name", ["lightrocc", "lightrocc-hard", "lightrocc-direct", "lightrocc-tiny"]
)
@pytest.mark.parametrize("objects", [True, False], ids=["objects", "empty"])
def test_every_weight_gets_a_finite_gradient(camera_world, name, objects):
    model, windows = build_model_and_windows(camera_world, name)
    batch = build_batch(windows, 0)
    sample = batch["data_samples"][0]
    assert len(sample.gt_instances) > 3
    sample.gt_instances = sample.gt_instances.select(slice(None if objects else 0))
    losses = compute_losses(model.train(), batch)
    paper = {key.removeprefix("loss_") for key in losses if "vote" not in key} - {"tracking"}
    assert paper == LOSSES - ({"depth"} if "direct" in name else set())
    assert all(loss.isfinite() for loss in losses.values())
    # The tracking loss is 0 unless an untrained seed happens to lie near an object.
    assert not objects or all(loss > 0 for key, loss in losses.items() if key != "loss_tracking")
    sum(losses.values()).backward()
    frozen = {key.split("net.")[-1] for key, p in model.named_parameters() if p.grad is None}
    assert frozen == (set() if "tiny" in name else {"conv1.weight", "bn1.weight", "bn1.bias"})
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


@BOTH
def test_a_batch_is_its_samples_and_labels_do_not_leak(camera_world, name):
    model, windows = build_model_and_windows(camera_world, name)
    together = model.test_step(build_batch(windows, 0, 1))
    for index, sample in enumerate(together):
        (single,) = model.test_step(dict(inputs=build_batch(windows, index)["inputs"]))
        for key in ("scores", "centres"):
            np.testing.assert_allclose(
                single.pred_queries[key], sample.pred_queries[key], atol=2e-3
            )
    assert together[0].pred_instances.masks.counts.shape == (24, 5)


@BOTH
def test_a_missing_camera_is_ignored(camera_world, name):
    model, windows = build_model_and_windows(
        camera_world, name, dict(missing_cameras=["CAM_FRONT"])
    )
    batch = build_batch(windows, 0)
    masked = compute_queries(model, batch)
    assert masked.attention[:, :, 1].max() == 0
    batch["inputs"]["images"][0][:, 1] = 200
    torch.testing.assert_close(compute_queries(model, batch).centres, masked.centres)
    assert sum(compute_losses(model.train(), batch).values()).isfinite()


@BOTH
@pytest.mark.parametrize("cameras", [["CAM_BACK"], ["CAM_FRONT", "CAM_BACK", "CAM_BACK_LEFT"]])
def test_any_number_of_cameras(camera_world, name, cameras):
    model, windows = build_model_and_windows(
        camera_world, name, dict(cameras=cameras), layout__cameras=cameras
    )
    attention = compute_queries(model, build_batch(windows, 0)).attention
    assert attention.shape[2] == len(cameras)
    torch.testing.assert_close(attention.sum((2, 3, 4)), torch.ones(1, 24))
    assert sum(compute_losses(model.train(), build_batch(windows, 0)).values()).isfinite()


def test_queries_propagate_only_forward_in_time(camera_world):
    model, windows = build_model_and_windows(camera_world)
    batch = build_batch(windows, 0)
    before = compute_queries(model, batch).states
    batch["inputs"]["images"][0][1] //= 2
    changed = (compute_queries(model, batch).states - before).abs().amax((0, 2, 3))
    assert changed[0] == 0 and changed[1] > 1e-3 and changed[2] > 1e-5


def test_tuned_is_plain_in_forecasts_and_gradients(camera_world):
    tuned, windows = build_model_and_windows(camera_world)
    plain = copy.deepcopy(tuned)
    plain.set_execution("plain")
    actual_queries, expected_queries = (
        compute_queries(model, build_batch(windows, 0)) for model in (tuned, plain)
    )
    torch.testing.assert_close(actual_queries.centres, expected_queries.centres, atol=5e-3, rtol=0)
    for model in (tuned, plain):
        sum(compute_losses(model.train(), build_batch(windows, 0)).values()).backward()
    actual, expected = (
        torch.cat([p.grad.flatten() for p in m.parameters() if p.requires_grad])
        for m in (tuned, plain)
    )
    assert (actual - expected).norm() < 0.01 * expected.norm()


@BOTH
def test_reduced_precision_keeps_the_geometry_in_fp32(camera_world, name):
    model, windows = build_model_and_windows(camera_world, name, precision="bf16")
    (sample,) = model.test_step(build_batch(windows, 0))
    centres = torch.from_numpy(sample.pred_queries["centres"])
    assert centres.dtype == torch.float32 and (centres.bfloat16() != centres).float().mean() > 0.5
    with model.autocast():  # as under --amp, and mmengine's `test_cfg.fp16`
        assert len(model.test_step(build_batch(windows, 0))[0].pred_instances) == 24
        assert sum(compute_losses(model.train(), build_batch(windows, 0)).values()).isfinite()


@pytest.mark.parametrize("tuned", [False, True])
def test_the_backbone_is_timms_with_weights_from_a_file(tuned):
    reference = timm.create_model("resnet18", zero_init_last=False)
    reference(torch.randn(4, 3, 64, 64) + 1)  # moves the statistics
    torch.save(reference.state_dict(), "resnet.pth")
    backbone = TimmResNet(pretrained="resnet.pth").train()
    backbone.init_weights()
    for module in backbone.modules():
        module.tuned = tuned
    images = torch.randn(2, 3, 64, 96)
    with torch.no_grad():
        expected_maps = reference.eval().forward_intermediates(images, intermediates_only=True)[1:]
        for actual, expected in zip(backbone(images), expected_maps, strict=True):
            assert (actual - expected).norm() < 1e-4 * expected.norm()
    with pytest.raises(Occ4dError, match=r"absent\.safetensors"):
        TimmResNet(pretrained="absent.safetensors").init_weights()


def test_the_three_motions(camera_world):
    model, windows = build_model_and_windows(camera_world)
    queries = compute_queries(model, build_batch(windows, 0))
    queries = replace(
        queries, centres=torch.tensor([[0.0, 0, 1], [1, 1, 1], [3, 2, 0]]).expand(1, 24, 3, 3)
    )
    last = model.trajectory_head.mlp[-1]
    last.weight.data.zero_()
    last.bias.data = torch.atanh(torch.tensor([1.0, 0, 0, 1, 1, 0, 0, 1]) / 15)
    paths = {
        "static": [[3, 2]] * 5,
        "constant-velocity": [[3, 2], [5, 3], [7, 4], [9, 5], [11, 6]],
        "learned": [[3, 2], [4, 2], [4, 3], [5, 3], [5, 4]],
    }
    for model.motion, path in paths.items():
        with torch.no_grad():
            (forecast,) = (result.instances for result in model.rasterise(model.predict(queries)))
        np.testing.assert_allclose(forecast.centres[0], np.pad(path, ((0, 0), (0, 1))), atol=1e-5)
        first, final = (
            model.layout.grid.compute_voxel_centres(forecast.masks.get_voxels(0, t)) for t in (0, 4)
        )
        np.testing.assert_allclose(
            (final.mean(0) - first.mean(0))[:2], np.subtract(path[4], path[0]), atol=0.02
        )


def test_only_confident_queries_become_instances(camera_world):
    model, windows = build_model_and_windows(camera_world, min_confidence=0.9, max_instances=2)
    queries = compute_queries(model, build_batch(windows, 0))
    for scores, expected in (([0.89, 0.95, 0.1, 0.2], [1]), ([0.91, 0.95, 0.1, 0.99], [3, 1])):
        probabilities = torch.tensor([*scores, *[0.5] * 20])
        rated = replace(
            queries,
            confidence_logits=torch.stack([1 - probabilities, probabilities], -1).log()[None],
        )
        with torch.no_grad():
            (forecast,) = model.rasterise(model.predict(rated))
        assert forecast.instances.ids.tolist() == expected


def test_teacher_forcing_gives_matched_queries_the_true_steps(camera_world):
    model, windows = build_model_and_windows(camera_world)
    recorded, batch = [], build_batch(windows, 0)
    model.trajectory_head.register_forward_pre_hook(lambda _, inputs: recorded.append(inputs[0]))
    truth = np.diff(batch["data_samples"][0].gt_instances.centres[:, :3, :2], axis=1)
    for model.teacher_forcing in (0.0, 1.0):
        compute_losses(model.train(), batch)
    observed = (
        15 * features[:, -4:].detach().numpy().reshape(-1, 1, 2, 2) for features in recorded
    )
    free, forced = (np.isclose(steps, truth).all((2, 3)).any(1).sum() for steps in observed)
    assert free == 0 and forced == min(24, len(truth))


def test_one_frame_of_history_stands_still(camera_world):
    options = dict(layout__history=1, motion="constant-velocity")
    model, windows = build_model_and_windows(camera_world, data=dict(history=1), **options)
    centres = model.test_step(build_batch(windows, 0))[0].pred_instances.centres
    assert (centres == centres[:, :1]).all()


def test_an_image_size_that_the_backbone_cannot_take(camera_world):
    pipeline = [dict(type="LoadImages", size=(160, 90)), *STEPS]
    model, windows = build_model_and_windows(camera_world, data=dict(pipeline=pipeline))
    with pytest.raises(Occ4dError, match="multiples of 32"):
        model.test_step(build_batch(windows, 0))
