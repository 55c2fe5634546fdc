"""Label 255 and training masks: losses and scores leave those voxels out."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import occ4d as api
from occ4d.evaluation.counts import count_voxels
from occ4d.models.losses import OccupancyLoss
from occ4d.structures import Layout
from tests.commands.test_commands import read, run_occ4d
from tests.support.small import (
    FREE,
    GRID,
    LAYOUT,
    build_batch,
    build_small_model,
    generate_drive,
    write_config,
    write_root,
)

pytestmark = pytest.mark.usefixtures("quick_runner")


def test_counts_by_hand():
    truth, prediction = np.uint8([[0, 0, 255, 255, 2, 1], [0, 255, 0, 255, 0, 1]])[
        :, None, None, None
    ]
    # Hits, labels and predictions of class 0, class 1, and both.
    assert count_voxels(truth, prediction, 3)[0].tolist() == [[1, 1, 2], [2, 1, 3], [2, 1, 3]]


@pytest.mark.parametrize("known_fraction", [0.0, 0.6])
@pytest.mark.parametrize("path", ["sorted", "kernel"])
def test_a_loss_equals_that_of_only_the_known_voxels(path, known_fraction):
    loss = OccupancyLoss(Layout.from_config(LAYOUT), list(range(1, 19)), lovasz_bins=1024)
    loss.tuned = path != "sorted"
    features, embedding = torch.randn(900, 4).requires_grad_(), torch.randn(18, 4).requires_grad_()
    labels, is_known = torch.randint(18, (900,)).byte(), torch.rand(900) < known_fraction
    actual = sum(loss(features, embedding, labels.where(is_known, 255)).values())
    expected = 0 * (features @ embedding.T).sum()
    if known_fraction:
        expected = sum(loss(features[is_known], embedding, labels[is_known]).values())
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(value, [features, embedding]) for value in (actual, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("name", ["gast-tiny", "gast-vp-tiny"])
def test_targets_outside_a_mask_do_not_affect_a_loss(name):
    def compute_loss(is_masked, label):
        batch = build_batch(generate_drive(10, 1))
        (sample,) = batch["data_samples"]
        for key in "gt_past", "gt_future":
            sample.set_data({key: sample.get(key).clone()})
            sample.get(key)[:, 12:] = label
        if is_masked:
            mask = np.broadcast_to(np.arange(24)[:, None, None] < 12, (10, *GRID["shape"])).copy()
            sample.gt_past_observed, sample.gt_observed = mask[:4], mask[4:]
        torch.manual_seed(0)
        return sum(model(**model.data_preprocessor(batch, True), mode="loss").values()).item()

    model = build_small_model(name)
    assert compute_loss(True, 4) == compute_loss(True, FREE) == compute_loss(False, 255)
    assert compute_loss(False, 4) != compute_loss(False, FREE) != compute_loss(False, 255)


def test_a_root_with_unknown_voxels_scores_as_one_with_a_mask():
    labels, poses = generate_drive(12, 2)
    is_known = np.ones(labels.shape, bool)
    is_known[6:, :9] = False  # in no window's history
    write_root(Path("unknown"), {}, dict(b=(np.where(is_known, labels, 255), poses)))
    write_root(Path("masked"), {}, dict(b=(labels, poses)))
    for index, (frame, mask) in enumerate(zip(labels, is_known, strict=True)):
        np.savez(f"masked/gts/b/b{index}/labels.npz", semantics=frame, mask_lidar=mask)
    config = write_config(Path("warp.py"), "rigid-warp")
    run_occ4d(
        "test", config, "--data-root", "unknown", "--out", "unknown.json", "--show-dir", "images"
    )
    run_occ4d("test", config, "--data-root", "masked", "--out", "masked.json", "--mask", "lidar")
    assert read("unknown.json")["scores"] == read("masked.json")["scores"]


def test_a_recording_with_unknown_voxels_trains_and_logs_a_validation_loss():
    classes = [*map(str, range(FREE)), "free"]
    writer, (labels, poses) = (
        api.RecordingWriter("recording", GRID, classes, 2),
        generate_drive(12, 1),
    )
    labels[:, :6] = 255
    for split in "train", "val":
        with writer.scene(split, split) as scene:
            for frame, pose in zip(labels, poses, strict=True):
                scene.add(pose, labels=frame)
    points = [(0.1, 0.1, 0.1), (0.1, 0.1, 0.1), (1.1, 0.1, 0.1)]
    assert writer.voxelise(points, [255, 3, 255])[[10, 12], 8, 2].tolist() == [3, 255]

    losses = []
    for batch_size in 1, 2:
        options = ["train_cfg.max_iters=2", f"val_dataloader.batch_size={batch_size}"]
        options += [f"{stage}_dataloader.num_workers=0" for stage in ("train", "val")]
        arguments = "--data-root", "recording", "--work-dir", batch_size
        run_occ4d("train", "gast-tiny", *arguments, "--cfg-options", *options)
        log = next(Path(str(batch_size)).glob("*/*.log")).read_text()
        losses += re.findall(r"Iter\(val\).* loss: ([\d.]+)", log)
    assert len(losses) == 2 and losses[0] == losses[1]

    run_occ4d(
        "test",
        "gast-tiny",
        "1/iter_2.pth",
        "--data-root",
        "recording",
        "--calibration",
        "--ray-iou",
    )
    window = dict(occupancy=labels[:4], poses=np.tile(np.eye(4), (4, 1, 1)))
    for model in api.Inferencer("1/iter_2.pth"), api.Inferencer("rigid-warp", layout=LAYOUT):
        assert model.forecast(**window).label_at([-4, 0, 0.2], 0.5) == -1
