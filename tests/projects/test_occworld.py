"""OccWorld's cache, its two training stages and its planning output."""

import numpy as np
import pytest
import torch

from occ4d import ArgumentError, Inferencer
from occ4d.commands.train import train
from occ4d.configuration.resolver import resolve_config
from occ4d.engine.checkpoints import read_checkpoint
from occ4d_occworld.planner import StepPlanner
from occ4d_occworld.quantiser import VectorQuantiser
from tests.support.small import GRID, build_batch, build_pose, build_small_model, generate_drive


def test_the_cached_roll_out_equals_the_plain_one_in_fewer_frame_passes():
    model, results = build_small_model("occworld-tiny", transformer__copy_logit=0.0), []
    model.quantiser.codebook.weight.data.normal_()
    frame_counts = []
    model.transformer.down[0].register_forward_hook(
        lambda _, inputs, __: frame_counts.append(inputs[0].maps.shape[1])
    )
    for execution, expected_count in ("tuned", 9 + 6), ("plain", 2 * 39):
        model.set_execution(execution)
        frame_counts.clear()
        results.append(model.test_step(build_batch(generate_drive(10, 1), generate_drive(10, 2))))
        assert sum(frame_counts) == expected_count  # as memories and as queries
    for tuned, plain in zip(*results, strict=True):
        assert (tuned.pred_future == plain.pred_future).float().mean() > 0.999
        torch.testing.assert_close(tuned.pred_poses, plain.pred_poses, atol=1e-4, rtol=0)


@pytest.mark.parametrize("trajectory", ["predicted", "true"])
def test_labels_never_depend_on_the_future_and_the_path_only_if_it_is_given(trajectory):
    model, (labels, poses) = (
        build_small_model("occworld-tiny", trajectory=trajectory),
        generate_drive(10, 1),
    )
    other_poses = np.concatenate([poses[:4], poses[4:] @ build_pose(y=3)])
    first, second = (model.test_step(build_batch((labels, p)))[0] for p in (poses, other_poses))
    assert first.pred_future.equal(second.pred_future)
    assert first.pred_poses.equal(second.pred_poses) == (trajectory == "predicted")


def test_lidar_steps_accumulate_to_the_arc_that_they_came_from():
    planner, radius, angles = StepPlanner(4), 30.0, 0.1 * np.arange(7)
    arc = np.stack(
        [
            build_pose(radius * np.sin(a), radius * (1 - np.cos(a)), yaw=np.degrees(a))
            for a in angles
        ]
    )
    lidars = arc @ planner.ego_from_lidar.numpy()
    steps = (np.linalg.inv(lidars[:-1]) @ lidars[1:])[:, :2, 3]
    np.testing.assert_allclose(
        planner.accumulate(torch.tensor(steps[None]).float())[0], arc[1:], atol=0.1
    )


def test_idle_codes_move_to_the_data():
    quantiser, latents = VectorQuantiser(3, 8, max_idle_steps=1), torch.randn(1, 1, 3, 9, 9) + 9
    assert len(quantiser.encode(latents).unique()) <= 3
    losses = [quantiser(latents)[1].item() for _ in range(3)]
    assert len(quantiser.encode(latents).unique()) >= 6 and losses[-1] < 0.1 * losses[0]


@pytest.mark.usefixtures("quick_runner")
def test_the_second_stage_starts_from_the_first_and_leaves_it_unchanged(root):
    options = {"model.layout.grid": GRID, "train_cfg.max_iters": 2}
    options |= {f"{s}_dataloader.dataset.metainfo": dict(grid=GRID) for s in ("train", "val")}
    train(resolve_config("occworld-tiny-vae", options, root, work_dir="first"))
    options["load_from"] = "first/iter_2.pth"
    train(resolve_config("occworld-tiny", options, root, work_dir="second"))
    first, second = (read_checkpoint(f"{n}/iter_2.pth")["state_dict"] for n in ("first", "second"))
    assert all(second[key].equal(tensor) for key, tensor in first.items())
    assert {key.split(".")[0] for key in second.keys() - first.keys()} == {"planner", "transformer"}

    inferencer, (labels, poses) = Inferencer("second/iter_2.pth"), generate_drive(10, 1)
    window = dict(occupancy=labels[:4], poses=poses[:4])
    forecast = inferencer.forecast(**window, future_poses=poses[4:])
    assert not np.allclose(poses[3] @ forecast.poses, poses[4:], atol=0.1)  # it keeps its own path
    with pytest.raises(ArgumentError, match="its own path"):
        inferencer.what_if([forecast.poses], **window)
