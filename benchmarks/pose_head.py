"""Train GAST's pose head on real ego paths, from the past alone, beside two classic predictors.

The CSV file has the columns split, scene, frame, x, y (metres) and yaw (radians), at 2 Hz.
"""

import csv
from argparse import ArgumentParser
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from occ4d.configuration.resolver import resolve_config
from occ4d.geometry.poses import (
    accumulate_steps,
    build_pose_matrix,
    compose,
    compute_future_steps,
    invert,
)
from occ4d.registry import MODELS
from occ4d.structures import Layout, Observation
from occ4d_gast.axes import EgoAxes
from occ4d_gast.pose_head import PoseHead

HISTORY, FUTURE, BATCH = 4, 6, 256
MIRROR = torch.diag(torch.tensor([1.0, -1.0, 1.0, 1.0]))


def read_windows(path: Path, split: str) -> Tensor:
    """Return (N, 10, 4, 4) poses in the present frame, for every window with no missing frame."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == split]
    windows = []
    for _, scene_rows in groupby(rows, lambda row: row["scene"]):
        table = [[float(row[key]) for key in ("frame", "x", "y", "yaw")] for row in scene_rows]
        frame, x, y, yaw = torch.tensor(table, dtype=torch.float64).T
        zero = torch.zeros_like(x)
        quaternions = torch.stack([(yaw / 2).cos(), zero, zero, (yaw / 2).sin()], dim=-1)
        poses = build_pose_matrix(torch.stack([x, y, zero], dim=-1), quaternions)
        for start in range(len(poses) - HISTORY - FUTURE + 1):
            window = slice(start, start + HISTORY + FUTURE)
            if (frame[window].diff() == 1).all():
                windows.append(compose(invert(poses[start + HISTORY - 1]), poses[window]))
    return torch.stack(windows).float()


def train_head(windows: Tensor, steps: int, seed: int) -> PoseHead:
    """Train the pose head of `gast` with its loss, on zero latents instead of a scene."""
    torch.manual_seed(seed)
    model = resolve_config("gast-predicted").model
    layout = Layout.from_config(model.layout)
    head = MODELS.build(dict(model.pose_head, layout=layout, channels=model.channels))
    loss = MODELS.build(model.loss_trajectory)
    optimiser = torch.optim.AdamW(head.parameters(), weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, total_steps=steps)
    windows = torch.cat([windows, MIRROR @ windows @ MIRROR])
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        optimiser.zero_grad()
        losses = loss(predict(head, batch), compute_future_steps(batch[:, HISTORY:]))
        torch.autograd.backward(list(losses.values()))
        optimiser.step()
        schedule.step()
    return head


def predict(head: PoseHead, windows: Tensor) -> Tensor:
    blank = torch.zeros(len(windows), 1, head.to_query.out_features, 1, 1)
    return head(blank, EgoAxes(Observation(blank, windows[:, :HISTORY])))


def build_linear_inputs(windows: Tensor) -> Tensor:
    past = windows[:, : HISTORY - 1].double()
    headings = torch.atan2(past[..., 1, 0], past[..., 0, 0])
    return torch.cat([past[..., :2, 3].flatten(1), headings, torch.ones_like(past[:, 0, 0, :1])], 1)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("tracks", type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    args = parser.parse_args()
    train, val = (read_windows(args.tracks, split) for split in ("train", "val"))

    def report(name: str, waypoints: Tensor) -> None:
        errors = (waypoints - val[:, HISTORY:, :2, 3]).norm(dim=-1).mean(0)[1::2]
        print(f"{name:<20}" + "".join(f"{m:7.3f}" for m in [*errors, errors.mean()]), flush=True)

    print(f"L2 in metres at 1, 2 and 3 s and their mean, on {len(val)} val windows")
    last_step = -val[:, HISTORY - 2, None, :2, 3]
    report("constant velocity", last_step * torch.arange(1, FUTURE + 1)[:, None])
    targets = train[:, HISTORY:, :2, 3].flatten(1).double()
    weights = torch.linalg.lstsq(build_linear_inputs(train), targets).solution
    report("linear fit", (build_linear_inputs(val) @ weights).view(-1, FUTURE, 2))
    for seed in args.seeds:
        head = train_head(train, args.steps, seed)
        with torch.no_grad():
            report(f"pose head, seed {seed}", accumulate_steps(predict(head, val))[..., :2, 3])


if __name__ == "__main__":
    main()
