"""A small task on a grid whose sides all differ, so that swapped axes show."""

import json

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from occ4d.apis.loading import build_model
from occ4d.configuration.catalogue import find_config
from occ4d.configuration.resolver import resolve_config
from occ4d.structures import OccupancySample

FREE = 17
GRID = dict(shape=(24, 16, 4), voxel_size=0.5, origin=(-5.0, -4.0, -1.0))
LAYOUT = dict(grid=GRID, num_classes=18, history=4, future=6)


def build_pose(x=0.0, y=0.0, z=0.0, yaw=0.0, pitch=0.0, roll=0.0):
    """Metres and degrees."""
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler("ZYX", [yaw, pitch, roll], degrees=True).as_matrix()
    matrix[:3, 3] = x, y, z
    return matrix


def generate_drive(frames, seed):
    """Random sparse labels and a winding, rocking path: (labels, world_from_ego)."""
    rng = np.random.default_rng(seed)
    shape = (frames, *GRID["shape"])
    labels = np.where(rng.random(shape) < 0.2, rng.integers(0, FREE, shape), FREE).astype(np.uint8)
    poses = [build_pose(30, -20, 1, yaw=40)]
    for _ in range(frames - 1):
        poses.append(
            poses[-1] @ build_pose(*rng.normal([0.7, 0, 0, 4, 0, 0], [0.2, 0.1, 0.02, 3, 1, 1]))
        )
    return labels, np.stack(poses)


def build_pose_record(matrix):
    x, y, z, w = Rotation.from_matrix(matrix[:3, :3]).as_quat()
    return dict(translation=matrix[:3, 3].tolist(), rotation=[w, x, y, z])


def write_root(root, train, val):
    infos = {}
    for name, (labels, poses) in {**train, **val}.items():
        infos[name] = {}
        for index, (frame, matrix) in enumerate(zip(labels, poses, strict=True)):
            path = f"gts/{name}/{name}{index}/labels.npz"
            (root / path).parent.mkdir(parents=True)
            np.savez_compressed(root / path, semantics=frame)
            infos[name][f"{name}{index}"] = dict(
                timestamp=str(1_530_000_000_000_000 + 500_000 * index),
                ego_pose=build_pose_record(matrix),
                gt_path=path,
            )
    index = dict(train_split=list(train), val_split=list(val), scene_infos=infos)
    (root / "annotations.json").write_text(json.dumps(index))
    return root


def edit_annotations(root, change):
    index = json.loads((root / "annotations.json").read_text())
    change(index)
    (root / "annotations.json").write_text(json.dumps(index))


def write_config(path, base="gast"):
    """A user's config: it inherits from a shipped one and states what differs."""
    loader = dict(num_workers=0, dataset=dict(metainfo=dict(grid=GRID)))
    lines = [f"_base_ = [{str(find_config(base))!r}]"]
    lines += [f"{stage}_dataloader = {loader}" for stage in ("val", "test")]
    model = dict(layout=LAYOUT)
    if base == "gast":
        model |= dict(channels=32, encoder=dict(widths=(8, 16, 32), blocks=1))
        lines += ["train_cfg = dict(max_epochs=2)"]
    if base.startswith("gast"):
        lines += [f"train_dataloader = {loader}", "default_hooks = dict(logger=dict(interval=1))"]
    path.write_text("\n".join([*lines, f"model = {model}"]))
    return path


def get_small_model_overrides(config):
    """Overrides that make a GAST of the published size small."""
    if config.model.type == "GASTVP" and config.train_dataloader:
        steps = config.train_dataloader.dataset.pipeline  # the small grid isn't centred
        return {"train_dataloader.dataset.pipeline": [s for s in steps if s.type != "RandomTurn"]}
    if config.model.get("encoder", {}).get("type") != "BEVEncoder":
        return {}
    layers = [stage for stage in ("refinement", "self_attention") if config.model.get(stage)]
    widths = {"model.channels": 32, "model.encoder.widths": (8, 16, 32)}
    if config.model.type == "OccWorld":
        widths["model.decoder.widths"] = (8, 16, 32)
    if config.model.get("transformer"):
        widths |= {"model.transformer.widths": (16, 16, 32), "model.transformer.time_depth": 1}
    return widths | {f"model.{stage}.hidden": 16 for stage in layers}


def build_small_model(name="gast", **options):
    """A shipped config's model on the small grid, in fp32; option keys use __ for dots."""
    config = resolve_config(name)
    changes = {"model.layout": LAYOUT, "model.precision": "fp32"} | get_small_model_overrides(
        config
    )
    changes |= {f"model.{key.replace('__', '.')}": value for key, value in options.items()}
    config.merge_from_dict(changes)
    return build_model(config)


def build_batch(*drives):
    """A loader's batch from drives of ten frames."""
    labels = [torch.from_numpy(frames) for frames, _ in drives]
    return dict(
        inputs=dict(
            occupancy=[frames[:4] for frames in labels],
            world_from_ego=[torch.from_numpy(poses) for _, poses in drives],
            world_from_previous=[torch.from_numpy(poses[0]) for _, poses in drives],
            times=[torch.arange(-3, 7) / 2 for _ in drives],
            commands=[torch.arange(6) % 3 for _ in drives],
        ),
        data_samples=[OccupancySample(gt_past=f[:4], gt_future=f[4:]) for f in labels],
    )
